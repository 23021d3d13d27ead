"""Builds the arguments that tell the Hopper kernel what to move: TMA's tensor maps, and the prefetches into L2.

A *box* is the rectangle of a matrix that one TMA instruction copies.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anygemm.core.encoding import LINES, Coded
from anygemm.core.matrix import Matrix
from anygemm.core.norm import Norm
from anygemm.generators.gpu import Argument, Pointer, TensorMap
from anygemm.generators.tensor_core.operands import STEP_BYTES, from_any_row
from anygemm.generators.tensor_core.source import ints
from anygemm.generators.tensor_core.wgmma_layout import Layout
from anygemm.support.sizes import ceil_div, round_up

_Box = tuple[int, int]  # the elements in a row, and the number of rows
# As it starts, the kernel prefetches the first steps of K into L2: about this many cache lines (1 MiB) of A and B
# together, but at least one step and at most _MOST_PREFETCHED_STEPS.
_PREFETCHED_LINES = 8192
_MOST_PREFETCHED_STEPS = 16


def _boxes(layout: Layout) -> tuple[_Box, _Box]:
    """Returns the boxes of A and of B that one thread block loads. Blocks that share a tile divide its rows."""
    config, (problem, arithmetic, a, b, *_) = layout.config, layout.inputs
    step = STEP_BYTES // arithmetic.a.itemsize
    a_box = step, (layout.a_rows if a.k_major else step) // config.cluster_n
    if layout.decodes:
        return a_box, (step, min(config.tile_n, problem.n))
    b_rows = (config.tile_n if b.k_major else step) // config.cluster_m
    return a_box, (layout.b_swizzle // arithmetic.b.itemsize, b_rows)


def operand_maps(layout: Layout, a: Matrix, b: Matrix) -> tuple[TensorMap, TensorMap]:
    (a_box, b_box), is_tf32 = _boxes(layout), layout.inputs.arithmetic.is_tf32
    if layout.inputs.problem.b_parts:
        first = part_maps(layout)[0]
        return (first, _tensor_map(b, b_box)) if layout.config.swap else (_tensor_map(a, a_box), first)
    gate = layout.inputs.problem.out.gate
    in_halves = bool(gate and not gate.is_interleaved)
    if layout.inputs.problem.depth_ends:
        a, b = from_any_row(a), from_any_row(b)
    if a.coded:
        return _map_of_blocks(a, a.coded, layout.config.tile_m, 1 + in_halves), _tensor_map(b, b_box)
    return _tensor_map(a, a_box, is_tf32), _map_of_halves(b, b_box) if in_halves else _tensor_map(b, b_box, is_tf32)


def _stored_parts(layout: Layout) -> list[Matrix]:
    """Returns the arrays of the weights as lines by K, if there are several."""
    return [part.transposed() for part in layout.inputs.problem.b_parts]


def part_maps(layout: Layout) -> tuple[TensorMap, ...]:
    """Returns a tensor map for each array of the weights. With a gate, a box has the kernel's GATED_LINES."""
    config, is_gated, parts = layout.config, bool(layout.inputs.problem.out.gate), _stored_parts(layout)
    if layout.coding:
        return tuple(
            _map_of_blocks(part, part.coded, config.tile_m // (1 + is_gated), 1) for part in parts if part.coded
        )
    width, rows = _boxes(layout)[not config.swap]
    return tuple(_tensor_map(part, (width, 8 if is_gated else rows)) for part in parts)


def parts_argument(layout: Layout) -> tuple[Argument, ...]:
    """Returns the kernel's `part_maps` and `part_starts`, or nothing if the weights are one array."""
    widths = [part.shape[3] for part in layout.inputs.problem.b_parts]
    return (part_maps(layout), ints(0, *itertools.accumulate(widths[:-1]))) if widths else ()


def raw_rows(rows: Matrix, norm: Norm) -> Argument:
    """Returns the kernel's `RawRows` struct."""
    pointers = map(Pointer.to, (rows, *norm.vectors, rows, rows)[:3])
    length = rows.shape[3]
    return (*pointers, *ints(rows.strides[2], 2 * length), np.float32(norm.epsilon), np.float32(1 / length))


def ratios_map(layout: Layout, ratios: Matrix) -> TensorMap:
    """Returns the tensor map of `RoundedRows.ratios`, whose box is one step's ratios for a tile."""
    return replace(_tensor_map(ratios, (layout.config.tile_n, 1)), swizzle=0)


def result_maps(layout: Layout, out: Matrix, stand_in: TensorMap) -> tuple[TensorMap, ...]:
    """Returns the kernel's `ResultMaps`: one map for a whole patch, and another if the last patch is narrower.

    If TMA does not store the result, `stand_in` fills their places and is never used.
    """
    widths = filter(None, (layout.patch_n, layout.config.tile_n % layout.patch_n))
    share = 2 if out.gate else 1  # the columns of sums that give one of the result
    boxes = [(16 * layout.store_warps // share, each) if layout.config.swap else (each // share, 16) for each in widths]
    return tuple(_tensor_map(out.gated, box) if layout.stores_by_tma else stand_in for box in boxes)


def feeds(layout: Layout) -> list[Argument]:
    """Returns the kernel's `Feed` structs for A and for B."""
    (problem, arithmetic, a, b, *_), boxes = layout.inputs, _boxes(layout)
    landing_bytes = [(1 + arithmetic.split) * size for size in (layout.a_bytes, layout.b_lines * STEP_BYTES)]
    if layout.coding:
        of_b = boxes[1][1] * arithmetic.step_bytes if layout.decodes else layout.b_lines * (STEP_BYTES + 4)
        landing_bytes = [layout.config.tile_m // LINES * layout.coding.block_bytes, of_b]
    return [
        ints(rows, landing, *(size > 1 or bool(problem.depth_ends) for size in operand.lines.shape[:2]))
        for (_, rows), landing, operand in zip(boxes, landing_bytes, (a, b), strict=True)
    ]


def lookaheads(layout: Layout, matrices: Sequence[Matrix], blocks: int) -> Argument:
    """Returns a `Lookahead` struct for each array of A and of B. The smaller M and N, the more of K they cover."""
    problem, _, a, b, *_ = layout.inputs
    steps = min(_MOST_PREFETCHED_STEPS, max(1, _PREFETCHED_LINES // (problem.m + problem.n)))
    return tuple(
        _lookahead(array, operand.k_major, steps, blocks * 32 * layout.warps, bool(factor.groups))
        for matrix, operand, factor in zip(matrices, (a, b), problem.matrices, strict=False)
        for array in (operand is layout.inputs.weights and _stored_parts(layout)) or [matrix]
    )


def _lookahead(matrix: Matrix, k_major: bool, steps: int, threads: int, has_groups: bool) -> Argument:
    rows, row_stride, row_bytes = matrix.shape[2], matrix.strides[2], matrix.shape[3] * matrix.dtype.itemsize
    if matrix.picks or has_groups:  # only the device knows which rows, or which experts, come first
        rows = 0
    elif coded := matrix.coded:
        rows, row_stride = ceil_div(rows, LINES), coded.panel_bytes
        row_bytes = min(row_stride, LINES * STEP_BYTES * steps)
    elif k_major:
        # A thread prefetches one cache line. Rows are cut short so that each gets a thread before any gets a second.
        row_bytes = min(row_bytes, STEP_BYTES * steps, 128 << max(threads // rows, 1).bit_length() - 1)
    else:
        rows = min(rows, STEP_BYTES // matrix.dtype.itemsize * steps)
    line_bits = (ceil_div(row_bytes, 128) - 1).bit_length()
    return Pointer.to(matrix), np.int64(row_stride), *ints(rows, row_bytes, line_bits)


def _tensor_map(matrix: Matrix, box: _Box, rounds_to_tf32: bool = False) -> TensorMap:
    """Returns the tensor map of a matrix with contiguous, aligned rows. It swizzles if the box's width allows."""
    row_bytes = box[0] * matrix.dtype.itemsize
    unused = round_up(matrix.shape[3] * matrix.dtype.itemsize, 16)  # an axis of length 1 still needs a stride
    return TensorMap(
        base=Pointer.to(matrix),
        itemsize=matrix.dtype.itemsize,
        shape=matrix.shape[::-1],
        strides=tuple(stride or unused for stride in matrix.strides[2::-1]),
        box=(*box, 1, 1),
        swizzle=row_bytes if row_bytes in (32, 64, 128) else 0,
        rounds_to_tf32=rounds_to_tf32,
    )


def _map_of_halves(lines: Matrix, box: _Box) -> TensorMap:
    """Returns the tensor map of a stack whose gate lines precede its up lines. A box takes from each half in turn."""
    whole = _tensor_map(lines, box)
    (k, count, groups, _), (line, group, _) = whole.shape, whole.strides
    shape, strides = (k, 2, count // 2, groups), (count // 2 * line, line, group)
    return replace(whole, shape=shape, strides=strides, box=(box[0], 2, box[1] // 2, 1))


def _map_of_blocks(lines: Matrix, coded: Coded, tile: int, parts: int) -> TensorMap:
    """Returns the tensor map of quantised weights, whose box is one block of weights from each of a tile's panels.

    A box is at most 256 elements wide, so the map has elements of 8 bytes and treats each block as two rows. Each
    expert counts as `parts` matrices, and a box takes the same panels from each of them.
    """
    half, panels = coded.coding.block_bytes // 2, ceil_div(lines.shape[2], LINES) // parts
    shape = half // 8, coded.panel_bytes // half, panels, lines.shape[1] * parts
    strides = half, coded.panel_bytes, (lines.strides[1] or parts * panels * coded.panel_bytes) // parts
    return TensorMap(Pointer.to(lines), 8, shape, strides, box=(half // 8, 2, tile // LINES // parts, parts), swizzle=0)
