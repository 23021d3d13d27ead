"""A *rewrite* derives one problem from another: a window of it, its transpose, its sums or its epilogue alone.

What they return is an ordinary `Problem`, so kernels need no special support for it. A *window* is a sub-product that
covers a range of each of the five axes. Copies and elementwise functions are problems too, with K = 0.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from anygemm.core.axes import BatchLoop
from anygemm.core.matrix import Groups, Matrix, alignment_of
from anygemm.core.problem import AXES, COLUMNS, DEPTH, MARKED_SIDE, ROWS, Extent, Problem
from anygemm.epilogue.builder import Builder, Symbol
from anygemm.epilogue.composites import COMPOSITES
from anygemm.epilogue.expression import Expression, Node
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

ORIGIN = (0,) * len(AXES)


def window(problem: Problem, start: Extent, shape: Extent) -> Problem:
    """Returns the sub-product that starts at the index `start` and has the sizes `shape`. It keeps the epilogue."""
    assert not (problem.depth_ends or problem.a.picks or problem.out.gate or problem.b_parts or problem.records)
    a, b, *results = (
        _window_of(matrix, axes, start, shape) for matrix, axes in zip(problem.matrices, problem.axes, strict=True)
    )
    if groups := b.groups:
        b = replace(b, groups=replace(groups, rows_skipped=groups.rows_skipped + start[ROWS]))
    is_on_diagonal = (start[ROWS], shape[ROWS]) == (start[COLUMNS], shape[COLUMNS])
    part = problem.with_matrices(a, b, *results, is_gram=problem.is_gram and is_on_diagonal)
    return replace(part, marks=_window_of_marks(problem.marks, start, shape)) if problem.marks else part


def _window_of(matrix: Matrix, axes: Sequence[int], start: Extent, shape: Extent) -> Matrix:
    """Returns one matrix's part of a window. `axes` are the axes of the product that the matrix's own correspond to."""
    part = matrix.window([start[axis] for axis in axes], [shape[axis] for axis in axes])
    if not (encoding := matrix.encoding):
        return part
    across_panels = ROWS if ROWS in axes else COLUMNS
    assert start[DEPTH] % encoding.interleave == start[across_panels] % encoding.width == 0
    if matrix.coded and shape[DEPTH] < matrix.shape[axes.index(DEPTH)]:
        assert shape[DEPTH] == 0  # quantised weights have no stride along K, so a window takes all of K or none
        return replace(part, encoding=None, strides=(0, 0, 0, 0))
    return part


def _window_of_marks(marks: Matrix, start: Extent, shape: Extent) -> Matrix:
    assert start[ROWS] % MARKED_SIDE == start[COLUMNS] % MARKED_SIDE == 0
    first, count = ((*each[:ROWS], *(ceil_div(n, MARKED_SIDE) for n in each[ROWS:DEPTH])) for each in (start, shape))
    return marks.window(first, count)


def along(problem: Problem, axis: int, start: int, length: int) -> Problem:
    """Returns the window that covers `length` indices of one axis, from `start`, and the whole of every other axis."""
    sizes = problem.sizes
    return window(problem, (*ORIGIN[:axis], start, *ORIGIN[axis + 1 :]), (*sizes[:axis], length, *sizes[axis + 1 :]))


def moving_window(problem: Problem, shape: Extent, hops: Extent) -> Problem:
    """Returns a window at the origin, which a loop will move along each axis by multiples of `hops` indices.

    Each matrix claims only the alignment that it has at every such position, so the same kernel serves them all.
    """
    moving, first = [], window(problem, ORIGIN, shape)
    for whole, part, axes in zip(problem.matrices, first.matrices, problem.axes, strict=True):
        distances = (hops[axis] * stride for axis, stride in zip(axes, whole.strides, strict=True))
        moving.append(replace(part, alignment=alignment_of(part.alignment, *distances)))
    return first.with_matrices(*moving, is_gram=first.is_gram and not (hops[ROWS] or hops[COLUMNS]))


def transposed(problem: Problem) -> Problem:
    """Returns the same work, expressed as out.T = b.T @ a.T."""
    assert (problem.b.is_strided or problem.b.coded) and not problem.out.reduction
    a, b, *results = (matrix.transposed() for matrix in problem.matrices)
    swapped = problem.with_matrices(b, a, *results, is_gram=problem.is_gram)
    return replace(swapped, marks=problem.marks.transposed()) if problem.marks else swapped


def are_transposes(a: Matrix, b: Matrix, loops: Sequence[BatchLoop]) -> bool:
    """Whether B would be A transposed in every turn of the loops, if both started at the same address."""
    move_together = all(loop.strides.get(a.slot) == loop.strides.get(b.slot) for loop in loops)
    return a.shape[2] > 1 and move_together and replace(a, slot=b.slot).transposed() == b


def upright(problem: Problem) -> Problem:
    """Returns the problem transposed, if that makes the result row-major. Otherwise returns it unchanged.

    A problem whose B has an encoding or groups is never transposed.
    """
    row_stride, column_stride = map(abs, problem.out.strides[2:])
    is_on_its_side = problem.m > 1 and (problem.n == 1 or row_stride < column_stride)
    return transposed(problem) if is_on_its_side and problem.b.is_strided else problem


def first_group(problem: Problem) -> Problem:
    """Returns the ungrouped product of all of A's rows with the first group's B and operands."""
    return _with_each_stack(problem, lambda matrix, _: replace(matrix, groups=None))


def _with_each_stack(problem: Problem, change: Callable[[Matrix, Groups], Matrix]) -> Problem:
    """Applies `change` to each matrix that has groups."""
    matrices = (change(matrix, matrix.groups) if matrix.groups else matrix for matrix in problem.matrices)
    return problem.with_matrices(*matrices, is_gram=problem.is_gram)


def split_groups(problem: Problem, count: int) -> list[Problem]:
    """Splits a grouped product into one problem for its first `count` groups, and one for the remaining rows."""
    assert problem.groups and 0 < count < problem.groups.matrix_count

    def near(stack: Matrix, groups: Groups) -> Matrix:
        return replace(stack, groups=replace(groups, omitted=groups.count + 1 - groups.first - count))

    def far(stack: Matrix, groups: Groups) -> Matrix:
        return replace(stack.shifted(count * groups.stride), groups=replace(groups, first=groups.first + count))

    return [_with_each_stack(problem, near), _with_each_stack(problem, far)]


def epilogue_only(problem: Problem) -> Problem:
    """Returns the problem with K = 0. It reads neither A nor B, and applies the epilogue to sums of zero."""
    has_stacked_operand = any(operand.groups for operand in problem.operands)
    return along(problem if has_stacked_operand else first_group(problem), DEPTH, 0, 0)


def zeros(problem: Problem) -> Problem:
    """Returns a problem with K = 0 that fills the result with zeros."""
    build = Builder(dtypes.FLOAT32, {})
    epilogue, _ = build.expression(build.cast(0, problem.epilogue.dtype))
    return epilogue_only(replace(problem, epilogue=epilogue, operands=()))


def sums_only(problem: Problem, sums: Matrix) -> Problem:
    """Returns the problem without its epilogue. It stores its raw sums in `sums`, and accumulates in their type."""
    return replace(problem, out=sums, accumulator=sums.dtype, epilogue=Expression.plain(sums.dtype), operands=())


def resumed(problem: Problem, sums: Matrix, factor: int = 1) -> Problem:
    """Returns a problem that folds `factor` times the earlier `sums` into its own, before it applies the epilogue."""
    if not problem.epilogue.reads_sum:
        return problem
    build, dtype = Builder(dtypes.FLOAT32, {}), problem.accumulator
    total, earlier = build.node("sum", dtype), build.node("operand", dtype, detail=len(problem.operands))
    total = problem.algebra.merged(total, earlier if factor == 1 else earlier * factor)
    epilogue = build.pruned(build.resume(problem.epilogue, total))
    return replace(problem, epilogue=epilogue, operands=(*problem.operands, sums))


def copy(source: Matrix, target: Matrix) -> Problem:
    """Returns a problem that copies `source` to `target`, which has the same type. Nothing is conjugated."""
    dtype = source.dtype if source.dtype.itemsize > 4 else np.dtype(f"u{source.dtype.itemsize}")
    source, target = (replace(each, dtype=dtype, conjugate=False) for each in (source, target))
    return mapped(lambda value: value, target, source)


def mapped(function: Callable[..., Symbol], target: Matrix, *sources: Matrix) -> Problem:
    """Returns a problem with K = 0 that stores `function` of the sources' elements, converted to the target's type."""
    outer, inner, m, n = target.shape
    a, b = (replace(sources[0], shape=(outer, inner, *sizes), strides=(0, 0, 0, 0)) for sizes in ((m, 0), (0, n)))
    build = Builder(dtypes.FLOAT32, COMPOSITES)
    values = (build.node("operand", dtypes.working(each.dtype), detail=number) for number, each in enumerate(sources))
    epilogue, read = build.expression(build.for_store(function(*values), dtypes.native(target.dtype)))
    return Problem(a, b, target, epilogue.dtype, epilogue, tuple(sources[number] for number in read))


def squares(rows: Matrix, target: Matrix) -> Problem:
    """Returns a problem that sums the squared magnitudes in each row of `rows`, as a batch of dot products.

    Each matrix along the inner batch axis of `rows` fills one row of `target`. The outer batch axis is ignored.
    """
    (_, matrices, count, k), (_, matrix, row, step) = rows.shape, rows.strides
    a = replace(rows, shape=(matrices, count, 1, k), strides=(matrix, row, 0, step))
    b = replace(a.transposed(), conjugate=a.dtype.kind == "c" and not a.conjugate)
    out = replace(target, shape=(matrices, count, 1, 1), strides=(*target.strides[2:], 0, 0))
    return Problem(a, b, out, target.dtype, Expression.plain(target.dtype))


def summed_in(problem: Problem, accumulator: DType) -> Problem:
    """Returns an integer problem that accumulates in another type, which the caller knows to hold the sums exactly.

    The epilogue converts each sum back to its original type first.
    """
    # Sums are converted by way of a signed integer, because a direct cast from a float would saturate and not wrap.
    signed = np.dtype(f"i{accumulator.itemsize}")

    def rule(node: Node, append: Callable[[Node], int]) -> int:
        if node.op != "sum":
            return append(node)
        position = append(Node("sum", accumulator))
        for source, target in itertools.pairwise((accumulator, signed, node.dtype)):
            position = position if source == target else append(Node("cast", target, (position,)))
        return position

    return replace(problem, accumulator=accumulator, epilogue=problem.epilogue.rewritten(rule))


def elementwise(problem: Problem, factors: int = 2) -> Problem:
    """Turns a problem with K = 1 into one with K = 0, whose epilogue reads A and B as operands and multiplies them.

    If `factors` is 1, B is left out and the epilogue takes A's element as the sum.
    """
    matrices, sum_type = problem.matrices[:factors], problem.accumulator
    assert problem.k == 1 and not problem.operands

    def rule(node: Node, append: Callable[[Node], int]) -> int:
        if node.op != "sum":
            return append(node)
        terms = []
        for number, matrix in enumerate(matrices):
            term = append(Node("operand", working := dtypes.working(matrix.dtype), detail=number))
            term = append(Node("conjugate", working, (term,))) if matrix.conjugate else term
            terms.append(term if working == sum_type else append(Node("cast", sum_type, (term,))))
        return append(Node("multiply", sum_type, tuple(terms))) if factors > 1 else terms[0]

    shape = problem.out.shape
    a, b = (replace(matrix, shape=shape, conjugate=False) for matrix in (problem.a, problem.b))
    operands = replace(a, strides=(*a.strides[:3], 0)), replace(b, strides=(*b.strides[:2], 0, b.strides[3]))
    epilogue = problem.epilogue.rewritten(rule)
    return replace(epilogue_only(problem), epilogue=epilogue, operands=operands[:factors], is_gram=False)


def chained(part: Problem, sums: Matrix, is_first: bool, is_last: bool, factor: int = 1) -> Problem:
    """Adapts `part`, one of several windows along K, so that the windows keep a running total in `sums`.

    Every window but the first adds the total to its own sums. Only the last applies the epilogue and stores the result.
    """
    part = part if is_last else sums_only(part, sums)
    return part if is_first else resumed(part, sums, factor)


def split_k(problem: Problem, length: int, sums: Matrix) -> list[Problem]:
    """Cuts K into parts of at most `length`. Returns problems that, when run in order, compute the whole product."""
    k = problem.k
    return [
        chained(along(problem, DEPTH, start, min(length, k - start)), sums, start == 0, start + length >= k)
        for start in range(0, max(k, 1), length)
    ]
