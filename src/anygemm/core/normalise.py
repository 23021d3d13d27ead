"""Turns a call's views into one Problem: checks them, merges and folds batch axes, and makes the output row-major."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from anygemm.core import rewrite
from anygemm.core.axes import Axis, BatchLoop, in_result_order, two_longest
from anygemm.core.contraction import Contraction
from anygemm.core.matrix import Groups, Matrix, alignment_of
from anygemm.core.problem import COLUMNS, ROWS, Problem
from anygemm.core.promotion import decide_types
from anygemm.core.recipe import Recipe
from anygemm.core.reduced_types import asked_type, reduced_types
from anygemm.core.slots import A_SLOT, B_SLOT, FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.core.subscripts import Indices, broadcast_sizes
from anygemm.core.views import Geometry, View
from anygemm.epilogue.formula import COPY
from anygemm.support import dtypes


@dataclass(frozen=True)
class Product:
    result: View
    problem: Problem | None  # None if the result is empty
    loops: tuple[BatchLoop, ...] = ()
    contraction: Contraction | None = None  # `problem` is then only its outline
    indices: Matrix | None = None  # of a search


def normalise(recipe: Recipe, arrays: Sequence[Any], has_float64: bool = True, slots: Sequence[int] = ()) -> Product:
    """`arrays` holds a view of each of the call's, and `slots` says where they are if that is not in their order."""
    (a, b, out, *operands), names, formula = arrays, recipe.array_names, recipe.formula
    if recipe.search:
        _check_writable(out)
        asked = recipe.dtype, recipe.precision, recipe.batch_invariant
        result, outline, indices = recipe.search.outline(arrays, slots or range(len(arrays)), *asked)
        return Product(result, outline, indices=indices)
    for name, view in zip(names, arrays, strict=True):
        if view and view.encoding and name != "b":
            raise TypeError(f"{name} is {'quantised' if view.coded else 'packed'}, and only b may be")
    b = _as_decoded(b, a, recipe)
    _check_writable(out)
    if recipe.indices:
        return _contraction(recipe, recipe.indices, arrays, has_float64, slots)
    b, groups = _first_of_groups(a, b, out, operands.pop()) if recipe.is_grouped else (b, None)
    stored = None if recipe.reduce else out
    types = recipe.types or decide_types(a, b, stored, operands, formula, asked_type(recipe, out), has_float64)
    geometry = Geometry.of(a.shape, b.shape, stored.shape if stored else None)
    result = target_view = stored or View.dense(types.result, geometry.shape)
    if recipe.reduce:
        types, result = reduced_types(recipe.reduce, types, geometry, out, has_float64)
        target_view = result.with_axis(0)
    stretched = [geometry.like_result(*named) for named in zip(operands, names[FIRST_OPERAND_SLOT:], strict=False)]
    if 0 in result.shape:
        return Product(result, None)

    read = [*types.operands_read, *[len(operands) - 1] * recipe.resumes]
    views = [
        geometry.lhs(a),
        geometry.rhs(b),
        geometry.like_result(target_view, "out"),
        *(stretched[at] for at in read),
    ]
    positions = [A_SLOT, B_SLOT, OUT_SLOT, *(FIRST_OPERAND_SLOT + at for at in read)]
    depth = 0 if formula.skips_product else geometry.k
    kept = (ROWS if geometry.b_is_vector else COLUMNS) if recipe.reduce else None
    positions = [slots[at] for at in positions] if slots else positions
    (lhs, rhs, target, *others), loops = _matrices(views, positions, depth, kept)
    earlier_sums = others.pop() if recipe.resumes else None
    rhs = replace(rhs, groups=groups) if groups else rhs
    is_gram = recipe.factors_coincide and not recipe.batch_invariant and rewrite.are_transposes(lhs, rhs, loops)
    options = recipe.precision, recipe.batch_invariant, is_gram and not recipe.reduce
    problem = Problem(lhs, rhs, target, types.accumulator, types.epilogue, tuple(others), *options)
    if earlier_sums:
        problem = rewrite.resumed(problem, earlier_sums)
    is_all_zeros = groups and not groups.count * depth
    if rhs.coded and not depth:
        problem = replace(problem, b=replace(rhs, encoding=None, strides=(0, 0, 0, 0)))
    if kept == ROWS and rhs.encoding:
        raise TypeError("b is a packed vector, whose product cannot be reduced")
    if kept:
        return Product(result, rewrite.transposed(problem) if kept == ROWS else problem, loops)
    return Product(result, rewrite.epilogue_only(problem) if is_all_zeros else rewrite.upright(problem), loops)


def _as_decoded(b: View, a: View, recipe: Recipe) -> View:
    if not b.coded:
        if recipe.precision == "int8":
            raise ValueError("precision='int8' is for a b of quantised weights; see anygemm.quantize")
        return b
    if (dtype := dtypes.native(a.dtype)) not in dtypes.FLOATS or dtype in dtypes.FLOAT8S:
        raise TypeError(f"a has type {a.dtype}, and quantised weights take float16, bfloat16, float32 or float64")
    return replace(b, dtype=dtype)


def _check_writable(out: View | None) -> None:
    if out and not out.writable:
        raise ValueError("out is read-only")
    if out and out.may_overlap_itself:
        raise ValueError(f"out overlaps itself: it has shape {out.shape} and strides {out.strides}")


def _contraction(
    recipe: Recipe, indices: Indices, arrays: Sequence[Any], has_float64: bool, slots: Sequence[int]
) -> Product:
    """The sizes have been checked. A repeated index walks a diagonal, and a missing one has stride 0."""
    (a, b, out), terms = arrays, (indices.a, indices.b or "", indices.out)
    if b.encoding:
        raise TypeError("a packed or quantised array can only be the b of matmul, gemm or dot")
    sizes = broadcast_sizes(terms[0] + terms[1], a.shape + b.shape)
    summed = [index for index in reversed(sizes) if index not in indices.out and sizes[index] != 1]
    depth = math.prod(sizes[index] for index in summed)
    types = decide_types(replace(a, shape=(depth,)), b, out, (), recipe.formula, recipe.dtype, has_float64)
    result = out or View.dense(types.result, tuple(sizes[index] for index in indices.out))
    if 0 in result.shape:
        return Product(result, None)

    def axis(index: str) -> Axis:
        found = (zip(term, view.shape, view.strides, strict=True) for term, view in zip(terms, views, strict=True))
        strides = (sum(stride for name, size, stride in each if name == index and size > 1) for each in found)
        return Axis(sizes[index], tuple(stride * bool(depth or at == OUT_SLOT) for at, stride in enumerate(strides)))

    views, shapes = (a, b, result), ((1, 1, 1, min(depth, 1)), (1, 1, min(depth, 1), 1), (1, 1, 1, 1))
    lhs, rhs, target = map(_matrix, views, range(3), slots or range(3), shapes, [(0, 0, 0, 0)] * 3)
    options = recipe.precision, recipe.batch_invariant, recipe.factors_coincide and not recipe.batch_invariant
    outline = Problem(lhs, rhs, target, types.accumulator, types.epilogue, (), *options, is_contraction=True)
    kept = tuple(axis(index) for index in indices.out if sizes[index] > 1)
    contraction = Contraction(outline, kept, tuple(map(axis, summed)) if depth else ())
    is_copy = indices.b is None and depth == 1
    return Product(result, outline, contraction=contraction.elementwise(factors=1) if is_copy else contraction)


def _matrix(view: View, position: int, slot: int, shape: Any, strides: Any, hops: Sequence[int] = ()) -> Matrix:
    """`hops` are the strides along which a loop moves it."""
    conjugate = view.conjugate and position < OUT_SLOT and view.dtype.kind == "c"
    return Matrix(slot, view.dtype, shape, strides, alignment_of(view.alignment, *hops), 0, conjugate, view.encoding)


def _matrices(
    views: list[View], slots: list[int], depth: int, kept: int | None
) -> tuple[list[Matrix], tuple[BatchLoop, ...]]:
    """Views that have been broadcast together, each with two batch axes, and the axes that are left over.

    No batch axis is folded into the axis that is `kept`.
    """
    *batch, rows, columns = map(Axis, views[OUT_SLOT].shape, zip(*(view.strides for view in views), strict=True))
    # A has no stride along the result's columns, nor B along its rows: what stood there is their stride along K.
    rows = Axis(rows.size, (rows.strides[0], 0, *rows.strides[2:]))
    columns = Axis(columns.size, (0, *columns.strides[1:]))

    batch = in_result_order(batch)
    if kept != ROWS:
        rows = _folded(rows, batch, shared=B_SLOT)
    if kept != COLUMNS and views[B_SLOT].encoding is None:
        columns = _folded(columns, batch, shared=A_SLOT)
    looped, outer, inner = two_longest(batch, len(views))

    def matrix(index: int, view: View) -> Matrix:
        axes = [(axis.size, axis.strides[index]) for axis in (outer, inner, rows, columns)]
        if index == A_SLOT:
            axes[3] = depth, view.strides[-1]
        elif index == B_SLOT:
            axes[2] = depth, view.strides[-2]
        shape, strides = zip(*axes, strict=True)
        return _matrix(view, index, slots[index], shape, strides, [axis.strides[index] for axis in looped])

    loops = tuple(BatchLoop(axis.size, dict(zip(slots, axis.strides, strict=True))) for axis in looped)
    return [matrix(index, view) for index, view in enumerate(views)], loops


def _folded(side: Axis, batch: list[Axis], shared: int) -> Axis:
    """The rows or columns, extended by each batch axis along which the other operand stays put. Takes those out."""
    for axis in list(batch):
        if axis.strides[shared] == 0 and (side.size == 1 or axis.continues(side)):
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
