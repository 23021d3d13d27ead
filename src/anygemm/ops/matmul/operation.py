"""The operation of `matmul`, `gemm` and `plan`. Its lowering is the common list of rules, in `ops/rules.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anygemm import frameworks
from anygemm.call import in_numpy
from anygemm.call.operation import Call, Operation, pinned
from anygemm.core.normalise import (
    CallArrays,
    Product,
    array_names,
    normalise_matmul,
)
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.slots import OUT_SLOT
from anygemm.epilogue.formula import PLAIN, Formula
from anygemm.frameworks.meaning import defers_in_numpy
from anygemm.support.fork_safety import preparation

if TYPE_CHECKING:
    from anygemm.planning.rules import Rule


@dataclass(frozen=True)
class Matmul(Operation):
    """`formula(a @ b, *operands)`, where the product follows the rules of `numpy.matmul`."""

    formula: Formula = PLAIN

    @property
    def array_names(self) -> tuple[str, ...]:
        return array_names(self.formula)

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        return normalise_matmul(self.formula, options, arrays)

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        from anygemm.ops.rules import RULES

        return RULES

    @property
    def matmul_formula(self) -> Formula | None:
        return self.formula

    @property
    def wraps_like_numpy(self) -> bool:
        return self.formula is PLAIN

    def delegate(self, options: Options, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
        """Hands over a call with a Dask array or a JAX tracer, or a plain product of arrays that define their own."""
        if any(map(frameworks.is_lazy, arrays)):
            with preparation():
                from anygemm.ops.matmul.dask_graph import lazy_product
            return lazy_product(self.formula, options.checked(), arrays, scalars)
        if any(map(frameworks.is_traced, arrays)):
            with preparation():
                from anygemm.ops.matmul.jax_gradient import traced_product
            return traced_product(Matmul, self.formula, options.checked(), arrays, scalars)
        if self.formula is PLAIN and options._replace(dtype=None) == Options() and any(map(defers_in_numpy, arrays)):
            given = {"out": arrays[OUT_SLOT], "dtype": options.dtype}
            return in_numpy.MATMUL(*arrays[:2], **{name: value for name, value in given.items() if value is not None})
        return NotImplemented


DEFAULT_MATMUL = pinned(Call(Matmul()))  # the call of `a @ b`, with no epilogue and no options
