"""Turns a call's views into one Problem: checks them, merges and folds batch axes, and makes the output row-major."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anygemm.problem import dtypes, rewrite
from anygemm.problem.dtypes import DType
from anygemm.problem.formula import COPY, Formula
from anygemm.problem.problem import Groups, Matrix, Precision, Problem, alignment_of
from anygemm.problem.promotion import Types, decide_types
from anygemm.problem.views import Geometry, View

# A call's arrays, and so a launch's addresses, come in this order. The formula's operands, or a grouped product's
# offsets, follow the result, and a plan's workspaces follow those.
A_SLOT, B_SLOT, OUT_SLOT, FIRST_OPERAND_SLOT = range(4)


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each of a problem's matrices


class Loop(NamedTuple):
    """A batch axis beyond the two that kernels take. The plan repeats its launches along it."""

    size: int
    strides: dict[int, int]  # by slot


@dataclass(frozen=True)
class Product:
    result: View
    problem: Problem | None  # None if the result is empty
    loops: tuple[Loop, ...] = ()


def normalise(
    a: View,
    b: View,
    out: View | None,
    operands: Sequence[View],
    formula: Formula,
    *,
    dtype: DType | None = None,
    precision: Precision = "ieee",
    batch_invariant: bool = False,
    has_float64: bool = True,
    types: Types | None = None,
    groups: Groups | None = None,
) -> Product:
    """`types` are given for a part of a larger product, which has decided them."""
    types = types or decide_types(a, b, out, operands, formula, dtype, has_float64)
    geometry = Geometry.of(a.shape, b.shape, out.shape if out else None)
    if out and not out.writable:
        raise ValueError("out is read-only")
    if out and out.may_overlap_itself:
        raise ValueError(f"out overlaps itself: it has shape {out.shape} and strides {out.strides}")
    result = out or View.dense(types.result, geometry.shape)
    stretched = [geometry.like_result(*named) for named in zip(operands, formula.operand_names, strict=True)]
    if 0 in result.shape:
        return Product(result, None)

    slots = [A_SLOT, B_SLOT, OUT_SLOT, *(FIRST_OPERAND_SLOT + index for index in types.operands_read)]
    views = [geometry.lhs(a), geometry.rhs(b), geometry.like_result(result, "out")]
    views += [stretched[index] for index in types.operands_read]
    *batch, rows, columns = map(Axis, views[OUT_SLOT].shape, zip(*(view.strides for view in views), strict=True))
    # A has no stride along the result's columns, nor B along its rows: what stood there is their stride along K.
    rows = Axis(rows.size, (rows.strides[0], 0, *rows.strides[2:]))
    columns = Axis(columns.size, (0, *columns.strides[1:]))

    batch = _merged(batch)
    rows = _folded(rows, batch, shared=B_SLOT)
    if b.panels is None:
        columns = _folded(columns, batch, shared=A_SLOT)
    batch.sort(key=lambda axis: axis.size)
    *looped, outer, inner = [Axis(1, (0,) * len(views))] * (2 - len(batch)) + batch
    if outer.size > 1 and abs(outer.strides[OUT_SLOT]) < abs(inner.strides[OUT_SLOT]):
        outer, inner = inner, outer

    depth = 0 if formula.skips_product else geometry.k

    def matrix(index: int) -> Matrix:
        view = views[index]
        axes = [(axis.size, axis.strides[index]) for axis in (outer, inner, rows, columns)]
        if index == A_SLOT:
            axes[3] = depth, view.strides[-1]
        elif index == B_SLOT:
            axes[2] = depth, view.strides[-2]
        shape, strides = zip(*axes, strict=True)
        alignment = alignment_of(view.alignment, *(axis.strides[index] for axis in looped))
        conjugate = view.conjugate and index < OUT_SLOT and view.dtype.kind == "c"
        return Matrix(
            slots[index],
            view.dtype,
            shape,
            strides,
            alignment,
            0,
            conjugate,
            view.panels,
            groups if index == B_SLOT else None,
        )

    lhs, rhs, target, *read = map(matrix, range(len(views)))
    problem = Problem(lhs, rhs, target, types.accumulator, types.epilogue, tuple(read), precision, batch_invariant)
    row_stride, column_stride = map(abs, target.strides[2:])
    if rhs.is_strided and problem.m > 1 and (problem.n == 1 or row_stride < column_stride):
        problem = rewrite.transposed(problem)
    loops = tuple(Loop(axis.size, dict(zip(slots, axis.strides, strict=True))) for axis in looped)
    return Product(result, problem, loops)


def _continues(outer: Axis, inner: Axis) -> bool:
    """Whether the two axes are one longer axis, in every matrix."""
    return outer.strides == tuple(stride * inner.size for stride in inner.strides)


def _merged(batch: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that visit the same matrices, innermost first."""
    merged: list[Axis] = []
    for axis in sorted((axis for axis in batch if axis.size > 1), key=lambda axis: abs(axis.strides[OUT_SLOT])):
        if merged and _continues(axis, merged[-1]):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _folded(side: Axis, batch: list[Axis], shared: int) -> Axis:
    """The rows or columns, extended by each batch axis along which the other operand stays put. Takes those out."""
    for axis in list(batch):
        if axis.strides[shared] == 0 and (side.size == 1 or _continues(axis, side)):
            side = axis if side.size == 1 else Axis(side.size * axis.size, side.strides)
            batch.remove(axis)
    return side


def normalise_grouped(a: View, b: View, out: View | None, ends: View, formula: Formula, **options: Any) -> Product:
    """A grouped product is the product with the first B, plus the way to the others."""
    if len(a.shape) != 2 or len(b.shape) != 3:
        raise ValueError(f"a grouped product takes a (rows, K) and b (groups, K, N), not {a.shape} and {b.shape}")
    count = b.shape[0]
    if ends.shape != (count,):
        raise ValueError(f"offsets must hold the end of each of b's {count} groups, but has shape {ends.shape}")
    if ends.dtype not in (dtypes.INT32, dtypes.INT64):
        raise TypeError(f"offsets must be int32 or int64, not {ends.dtype}")
    if out and len(out.shape) != 2:
        raise ValueError(f"out has shape {out.shape}, but the result's is {(a.shape[0], b.shape[2])}")
    alignment = alignment_of(b.alignment, b.strides[0] * (count > 1))
    first = replace(b, shape=b.shape[1:], strides=b.strides[1:], alignment=alignment)
    row = Matrix(
        FIRST_OPERAND_SLOT, ends.dtype, (1, 1, 1, count), (0, 0, 0, ends.strides[0] * (count > 1)), ends.alignment
    )
    product = normalise(a, first, out, (), formula, groups=Groups(count, row, b.strides[0] * (count > 1)), **options)
    if product.problem and not count * product.problem.k:  # all zeros, which is what K = 0 gives
        return replace(product, problem=rewrite.epilogue_only(product.problem))
    return product


def normalise_copy(source: View, target: View) -> Product:
    """A strided copy, as a product with K = 0 whose epilogue returns its one operand. A and B are never read."""
    *batch, rows, columns = (1, 1, *target.shape)[-max(2, len(target.shape)) :]
    dtype = dtypes.native(target.dtype)
    a, b = View.dense(dtype, (*batch, rows, 0)), View.dense(dtype, (0, columns))
    return normalise(a, b, target.broadcast((*batch, rows, columns), "out"), [source], COPY, dtype=dtype)
