"""The operation of `matmul` with a semiring or a modulus: its checks, and its types. See `core/algebra.py`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from anygemm import frameworks
from anygemm.call import dispatch
from anygemm.call.operation import Call, Operation, first_equal
from anygemm.core.algebra import Algebra, Fold, Pair, limits_of
from anygemm.core.normalise import CallArrays, Product, normalise_matmul
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.promotion import Types
from anygemm.core.views import View
from anygemm.epilogue.builder import Builder
from anygemm.epilogue.formula import PLAIN
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.fork_safety import preparation

if TYPE_CHECKING:
    from anygemm.planning.rules import Rule

Semiring = Literal["min-plus", "max-plus", "max-min", "min-max", "max-times"]
_FOLDS: dict[str, Fold] = {"min": "minimum", "max": "maximum"}
_PAIRS: dict[str, Pair] = {"plus": "add", "times": "multiply", "min": "minimum", "max": "maximum"}


@dataclass(frozen=True)
class AlgebraMatmul(Operation):
    """A product that follows the shape rules of `numpy.matmul`, in a semiring or modulo a number."""

    algebra: Algebra

    @property
    def array_names(self) -> tuple[str, ...]:
        return ("a", "b", "out")

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        a, b, out = arrays.views
        return normalise_matmul(PLAIN, options, arrays, self.types(a, b, out, options.dtype))

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        from anygemm.ops.rules import RULES

        return RULES

    def delegate(self, options: Options, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
        if not any(map(frameworks.is_lazy, arrays)):
            return NotImplemented
        with preparation():
            from anygemm.ops.matmul.dask_graph import lazy_product
        options = options.checked()
        return lazy_product(PLAIN, options, arrays, scalars, lambda a, b: self.types(a, b, None, options.dtype))

    def types(self, a: View, b: View, out: View | None, dtype: DType | None) -> Types:
        """Checks the arrays' types, and returns those of the product."""
        modulus = self.algebra.modulus
        subject = "a product with a modulus" if modulus else "a product in a semiring"
        for name, view in (("a", a), ("b", b), ("out", out)):
            if view and (view.coded or view.negate):
                raise TypeError(f"{name} is quantised or lazily negated, and {subject} needs an array of its values")
        stored = dtypes.native(out.dtype) if out else dtype
        if dtype is not None and dtype != stored:
            raise TypeError(f"dtype is {dtype}, but out has type {stored}; {subject} needs them to agree")
        for name, given in (("a", a.dtype), ("b", b.dtype), ("out" if out else "dtype", stored)):
            if given is not None:
                dtypes.require_number(given, name)
                if dtypes.rank(given) > (1 if modulus else 2):
                    raise TypeError(
                        f"{subject} takes {'integers' if modulus else 'real numbers'}, but {name} is {given}"
                    )
        promoted = dtypes.promote(a.dtype, b.dtype)
        algebra, result, accumulator = (_modular_types if modulus else _semiring_types)(self.algebra, promoted, stored)
        build = Builder(dtypes.FLOAT32, {})
        epilogue = build.pruned(build.for_store(build.node("sum", accumulator), result))
        return Types(result, accumulator, epilogue, (), algebra)


def _modular_types(algebra: Algebra, promoted: DType, asked: DType | None) -> tuple[Algebra, DType, DType]:
    """Returns the algebra, the result's type, and an accumulator that holds the sum of any two residues."""
    largest = algebra.modulus - 1
    if asked is None:
        asked = promoted if dtypes.is_exact(promoted) and limits_of(promoted)[1] >= largest else dtypes.INT64
    if limits_of(asked)[1] < largest:
        raise TypeError(f"a result of {asked} cannot hold {largest}, the largest residue modulo {algebra.modulus}")
    return algebra, asked, dtypes.UINT32 if algebra.modulus < 2**31 else dtypes.UINT64


def _semiring_types(algebra: Algebra, promoted: DType, asked: DType | None) -> tuple[Algebra, DType, DType]:
    """Returns the algebra, the result's type and the accumulator. Integers are paired in the result's type."""
    result = promoted if asked is None else asked
    if not dtypes.is_exact(result):
        return algebra, result, dtypes.FLOAT64 if dtypes.FLOAT64 in (promoted, result) else dtypes.FLOAT32
    if dtypes.promote(promoted, result) != result:
        raise TypeError(
            f"a semiring's result must hold every value of its operands, and {result} cannot hold {promoted}"
        )
    return algebra._replace(integers=result), result, dtypes.working(result) if result.itemsize > 1 else dtypes.INT32


def run(semiring: Any, modulus: Any, options: Options, *arrays: Any) -> Any:
    """Checks `matmul`'s keywords, and computes the product. `arrays` is (a, b, out)."""
    if modulus is None:
        if not isinstance(semiring, str) or semiring not in get_args(Semiring):
            raise ValueError(f"unknown semiring {semiring!r}; choose from {', '.join(get_args(Semiring))}")
        fold, pair = semiring.split("-")
        algebra = Algebra(_PAIRS[pair], _FOLDS[fold])
    elif semiring is not None:
        raise ValueError("a product takes a semiring or a modulus, but not both")
    elif isinstance(modulus, bool) or not hasattr(modulus, "__index__") or getattr(modulus, "shape", None):
        raise TypeError(f"modulus must be an integer, not {modulus!r}")
    elif not 2 <= operator.index(modulus) < 2**63:
        raise ValueError(f"modulus must be from 2 to 2**63 - 1, not {modulus}")
    else:
        algebra = Algebra(modulus=operator.index(modulus))
    result = dispatch.run(first_equal(Call(AlgebraMatmul(algebra), options)), arrays)
    held = getattr(result, "dtype", None)
    if algebra.modulus > 2**31 and isinstance(held, np.dtype) and limits_of(held)[1] < algebra.modulus - 1:
        raise TypeError(f"JAX narrowed the result to {held}, which cannot hold every residue; set jax_enable_x64")
    return result
