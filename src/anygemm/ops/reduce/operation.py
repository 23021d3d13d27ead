"""The operation of `gemm(..., reduce=...)`: its checks, its types and its problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from anygemm import frameworks
from anygemm.call.operation import Operation
from anygemm.core import rewrite
from anygemm.core.normalise import (
    CallArrays,
    Product,
    array_names,
    checked_views,
    product_of,
)
from anygemm.core.options import Options
from anygemm.core.problem import COLUMNS, ROWS, Problem
from anygemm.core.promotion import Types, decide_types
from anygemm.core.reduction import MOST_COLUMNS
from anygemm.core.views import Geometry, View
from anygemm.epilogue.builder import Builder
from anygemm.epilogue.formula import Formula
from anygemm.ops.matmul.operation import Matmul
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.fork_safety import preparation

if TYPE_CHECKING:
    from anygemm.planning.rules import Rule

ReduceName = Literal["sum", "max", "min", "argmax", "argmin", "logsumexp"]
REDUCTIONS = get_args(ReduceName)


@dataclass(frozen=True)
class Reduce(Operation):
    """Applies the reduction `op` to each row of `formula(a @ b, *operands)`.

    The problem's `out` has the product's shape, M x N. It is the reduced result, with a stride of 0 along each row.
    """

    formula: Formula
    op: ReduceName

    def __post_init__(self) -> None:
        if not (isinstance(self.op, str) and self.op in REDUCTIONS):
            raise ValueError(f"unknown reduce {self.op!r}; choose from {', '.join(REDUCTIONS)}")

    @property
    def array_names(self) -> tuple[str, ...]:
        return array_names(self.formula)

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        a, b, out, *operands = checked_views(arrays.views, self.array_names, options)
        # An `out` gives the product its type, as it would without `reduce`, unless `out` holds column indices.
        is_typed_by_out = out and options.dtype is None and not self.op.startswith("arg")
        asked = dtypes.native(out.dtype) if is_typed_by_out else options.dtype
        types = decide_types(a, b, None, operands, self.formula, asked, arrays.has_float64)
        geometry = Geometry.of(a.shape, b.shape)
        types, result = _reduced_types(self.op, types, geometry, out, arrays.has_float64)
        # If B is a vector, the product's last axis is M. The problem is then transposed, since kernels reduce along N.
        along = ROWS if geometry.b_is_vector else COLUMNS
        arrays = arrays._replace(views=(a, b, result.with_axis(0), *operands), factors_coincide=False)
        product = product_of(self.formula, options, arrays, types, geometry, kept=along)
        if (problem := product.problem) and along == ROWS:
            if problem.b.encoding:
                raise TypeError("b is a packed vector, whose product cannot be reduced")
            problem = rewrite.transposed(problem)
        return Product(result, problem, product.loops)

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        from anygemm.ops.reduce.lowering import rules_for

        return rules_for(self.op)

    def sum_types(self, problem: Problem) -> list[DType]:
        # The sums are never stored, so the CPU cannot take over just the epilogue.
        return [problem.accumulator, *(node.dtype for node in problem.epilogue.nodes)]

    def delegate(self, options: Options, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
        if not any(map(frameworks.is_lazy, arrays)):
            return NotImplemented
        with preparation():
            from anygemm.ops.reduce.dask_graph import reduced
        return reduced(Matmul(self.formula).delegate(options, arrays, scalars), self.op)


def _reduced_types(op: str, types: Types, geometry: Geometry, out: View | None, is_wide: bool) -> tuple[Types, View]:
    """Checks that the product can be reduced by `op`. Returns the types of the values to reduce, and the result's view.

    An index or a count of bools is int64 if `is_wide`, and otherwise int32.
    """
    dtype, whole = types.result, dtypes.INT64 if is_wide else dtypes.INT32
    if not geometry.shape:
        raise ValueError("the product of two vectors has no axis to reduce")
    if (dtype.kind == "c" and op != "sum") or (op == "logsumexp" and dtypes.is_exact(dtype)):
        raise TypeError(f"a result of {dtype} has no {op}" + "; pass a float dtype" * dtypes.is_exact(dtype))
    *shape, length = geometry.shape
    if not length and op not in ("sum", "logsumexp"):
        raise ValueError(f"the product has shape {geometry.shape}, and an empty row has no {op}")
    if op.startswith("arg") and length > MOST_COLUMNS:
        raise ValueError(f"{op} takes rows of up to {MOST_COLUMNS} elements, not {length}")
    result = View.dense(whole if op.startswith("arg") or (op, dtype) == ("sum", dtypes.BOOL) else dtype, tuple(shape))
    if out and (out.shape != result.shape or out.conjugate or out.negate):
        raise ValueError(f"out must be a plain array of the result's shape, {result.shape}, but has shape {out.shape}")
    if out and (
        dtypes.native(out.dtype) not in dtypes.ALL
        or dtypes.rank(out.dtype) < dtypes.rank(result.dtype)
        or (op.startswith("arg") and out.dtype.itemsize < 4)
    ):
        raise TypeError(f"out has type {out.dtype}, which cannot hold a result of {result.dtype}")
    build = Builder(dtypes.FLOAT32, {})
    value = build.resume(types.epilogue)
    if dtypes.is_exact(dtype):  # integers wrap to the product's type before they are reduced, as if stored
        value = build.cast(value, dtypes.INT32) if dtype == dtypes.BOOL else build.astype(value, dtype)
    return types._replace(epilogue=build.expression(value)[0]), out or result
