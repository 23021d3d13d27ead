"""Turns a call's views into one Problem: checks them, merges and folds batch axes, and makes the output row-major."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anygemm.problem import dtypes, rewrite
from anygemm.problem.formula import COPY
from anygemm.problem.problem import Groups, Matrix, Problem, alignment_of
from anygemm.problem.promotion import decide_types
from anygemm.problem.recipe import Recipe
from anygemm.problem.views import Geometry, View

# A call's arrays, and so a launch's addresses, come in this order. The formula's operands, or a grouped product's
# offsets, follow the result, and the buffers of a plan's workspace follow those.
A_SLOT, B_SLOT, OUT_SLOT, FIRST_OPERAND_SLOT = range(4)


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each of a problem's matrices


class BatchLoop(NamedTuple):
    """A batch axis beyond the two that kernels take. The plan repeats its launches along it."""

    size: int
    strides: dict[int, int]  # by slot


@dataclass(frozen=True)
class Product:
    result: View
    problem: Problem | None  # None if the result is empty
    loops: tuple[BatchLoop, ...] = ()


def normalise(recipe: Recipe, arrays: Sequence[Any], has_float64: bool = True, slots: Sequence[int] = ()) -> Product:
    """`arrays` holds a view of each of the call's, and `slots` says where they are if that is not in their order."""
    (a, b, out, *operands), names, formula = arrays, recipe.array_names, recipe.formula
    for name, view in zip(names, arrays, strict=True):
        if view and view.panels and name != "b":
            raise TypeError(f"{name} is packed, and only b may be")
    b, groups = _first_of_groups(a, b, out, operands.pop()) if recipe.is_grouped else (b, None)
    types = recipe.types or decide_types(a, b, out, operands, formula, recipe.dtype, has_float64)
    geometry = Geometry.of(a.shape, b.shape, out.shape if out else None)
    if out and not out.writable:
        raise ValueError("out is read-only")
    if out and out.may_overlap_itself:
        raise ValueError(f"out overlaps itself: it has shape {out.shape} and strides {out.strides}")
    result = out or View.dense(types.result, geometry.shape)
    stretched = [geometry.like_result(*named) for named in zip(operands, names[FIRST_OPERAND_SLOT:], strict=False)]
    if 0 in result.shape:
        return Product(result, None)

    read = [*types.operands_read, *[len(operands) - 1] * recipe.resumes]
    views = [geometry.lhs(a), geometry.rhs(b), geometry.like_result(result, "out"), *(stretched[at] for at in read)]
    positions = [A_SLOT, B_SLOT, OUT_SLOT, *(FIRST_OPERAND_SLOT + at for at in read)]
    depth = 0 if formula.skips_product else geometry.k
    (lhs, rhs, target, *others), loops = _matrices(
        views, [slots[at] for at in positions] if slots else positions, depth
    )
    earlier_sums = others.pop() if recipe.resumes else None
    rhs = replace(rhs, groups=groups) if groups else rhs
    is_gram = recipe.factors_coincide and not recipe.batch_invariant and _is_transpose(lhs, rhs, loops)
    options = recipe.precision, recipe.batch_invariant, is_gram
    problem = Problem(lhs, rhs, target, types.accumulator, types.epilogue, tuple(others), *options)
    if earlier_sums:
        problem = rewrite.resumed(problem, earlier_sums)
    is_all_zeros = groups and not groups.count * depth
    return Product(result, rewrite.epilogue_only(problem) if is_all_zeros else rewrite.upright(problem), loops)


def _is_transpose(a: Matrix, b: Matrix, loops: Sequence[BatchLoop]) -> bool:
    """Whether B would be A transposed, if both began at one address."""
    move_together = all(loop.strides[a.slot] == loop.strides[b.slot] for loop in loops)
    return a.shape[2] > 1 and move_together and replace(a, slot=b.slot).transposed() == b


def _matrices(views: list[View], slots: list[int], depth: int) -> tuple[list[Matrix], tuple[BatchLoop, ...]]:
    """Views that have been broadcast together, each with two batch axes, and the axes that are left over."""
    *batch, rows, columns = map(Axis, views[OUT_SLOT].shape, zip(*(view.strides for view in views), strict=True))
    # A has no stride along the result's columns, nor B along its rows: what stood there is their stride along K.
    rows = Axis(rows.size, (rows.strides[0], 0, *rows.strides[2:]))
    columns = Axis(columns.size, (0, *columns.strides[1:]))

    batch = _merged(batch)
    rows = _folded(rows, batch, shared=B_SLOT)
    if views[B_SLOT].panels is None:
        columns = _folded(columns, batch, shared=A_SLOT)
    batch.sort(key=lambda axis: axis.size)
    *looped, outer, inner = [Axis(1, (0,) * len(views))] * (2 - len(batch)) + batch
    if outer.size > 1 and abs(outer.strides[OUT_SLOT]) < abs(inner.strides[OUT_SLOT]):
        outer, inner = inner, outer

    def matrix(index: int, view: View) -> Matrix:
        axes = [(axis.size, axis.strides[index]) for axis in (outer, inner, rows, columns)]
        if index == A_SLOT:
            axes[3] = depth, view.strides[-1]
        elif index == B_SLOT:
            axes[2] = depth, view.strides[-2]
        shape, strides = zip(*axes, strict=True)
        alignment = alignment_of(view.alignment, *(axis.strides[index] for axis in looped))
        conjugate = view.conjugate and index < OUT_SLOT and view.dtype.kind == "c"
        return Matrix(slots[index], view.dtype, shape, strides, alignment, 0, conjugate, view.panels)

    loops = tuple(BatchLoop(axis.size, dict(zip(slots, axis.strides, strict=True))) for axis in looped)
    return [matrix(index, view) for index, view in enumerate(views)], loops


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


def _first_of_groups(a: View, b: View, out: View | None, ends: View) -> tuple[View, Groups]:
    """The first of B's matrices, and the way to the others."""
    if len(a.shape) != 2 or len(b.shape) != 3:
        raise ValueError(f"a grouped product takes a (rows, K) and b (groups, K, N), not {a.shape} and {b.shape}")
    count = b.shape[0]
    if ends.shape != (count,):
        raise ValueError(f"offsets must hold the end of each of b's {count} groups, but has shape {ends.shape}")
    if ends.dtype not in (dtypes.INT32, dtypes.INT64):
        raise TypeError(f"offsets must be int32 or int64, not {ends.dtype}")
    if out and len(out.shape) != 2:
        raise ValueError(f"out has shape {out.shape}, but the result's is {(a.shape[0], b.shape[2])}")
    b_stride, ends_stride = (view.strides[0] * (count > 1) for view in (b, ends))
    first = replace(b, shape=b.shape[1:], strides=b.strides[1:], alignment=alignment_of(b.alignment, b_stride))
    row = Matrix(FIRST_OPERAND_SLOT, ends.dtype, (1, 1, 1, count), (0, 0, 0, ends_stride), ends.alignment)
    return first, Groups(count, row, b_stride)


def copying(target: View) -> tuple[Recipe, View, View]:
    """A strided copy is a product with K = 0 whose epilogue returns its operand. Gives its recipe, A and B."""
    dtype = dtypes.native(target.dtype)
    return Recipe(COPY, dtype), View.dense(dtype, (*target.shape[:-1], 0)), View.dense(dtype, (0, *target.shape[-1:]))
