"""Builds the launches that copy operands into the workspace when the tensor cores cannot read them in place.

`stage` converts, transposes or aligns operands with `cuda/copy.cu`. `split` turns a float32 operand into two float16
matrices with `cuda/split.cu`. `round_rows` turns rows into float8 and scales with `cuda/round.cu`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygemm.core.encoding import BLOCK, SLAB
from anygemm.core.matrix import Matrix
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import Argument, GpuLaunch
from anygemm.generators.tensor_core.operands import TensorOperand
from anygemm.generators.tensor_core.source import Parameters, assemble, divisor, ints, read, view
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, round_up

_COPY_THREADS = 256


def _reserve_copy(operand: TensorOperand, workspace: Workspace) -> Matrix:
    return workspace.matrix(operand.dtype, operand.stored.shape, operand.pitch)


def _shift_for(count: int, limit: int) -> int:
    """Returns log2 of `min(count, limit)`, rounded up."""
    return (min(count, limit) - 1).bit_length()


def stage(
    operands: Sequence[TensorOperand], is_gram: bool, workspace: Workspace, early: bool
) -> tuple[list[Matrix], list[GpuLaunch]]:
    """Returns each operand as the main kernel reads it, and the launch, if one is needed, that makes the copies.

    If `is_gram`, B is the transpose of A, so one copy may serve both. If `early`, the launch may start before the one
    ahead of it ends.
    """
    if is_gram and all(each.staged for each in operands) and len({each.k_major for each in operands}) == 1:
        copy, launches = stage(operands[:1], False, workspace, early)
        return 2 * copy, launches
    matrices = [_reserve_copy(each, workspace) if each.staged else each.stored for each in operands]
    copies = [(operand, target) for operand, target in zip(operands, matrices, strict=True) if operand.staged]
    if not copies:
        return matrices, []
    parameters: dict[str, int | DType] = {"THREADS": _COPY_THREADS}
    jobs: list[Argument] = []
    blocks = []
    # The kernel always takes two copies. A single copy is passed twice, and the second gets no thread blocks.
    for position, (operand, target) in (("First", copies[0]), ("Second", copies[-1])):
        source = operand.stored
        parameters |= {
            f"{position}Source": source.dtype,
            f"{position}Target": target.dtype,
            f"{position}Work": dtypes.working(target.dtype),
            f"{position.upper()}_CONTIGUOUS": source.row_major and source.dtype == target.dtype,
        }
        outer, inner, rows, columns = source.shape
        chunks = ceil_div(columns * target.dtype.itemsize, 16)
        # Up to 32 threads share a row. A transposing copy gives a row only 2, so that a warp reads down the columns.
        row_shift = _shift_for(chunks, 2 if 0 < abs(source.strides[2]) < abs(source.strides[3]) else 32)
        across, down = ceil_div(chunks, 1 << row_shift), ceil_div(rows, _COPY_THREADS >> row_shift)
        sizes = (*ints(rows, columns, row_shift), divisor(across), divisor(down), divisor(inner))
        jobs.append((view(source), view(target), *sizes))
        blocks.append(outer * inner * down * across)
    launch = GpuLaunch(
        summary="copy " + " and ".join(_describe_copy(operand) for operand, _ in copies),
        source=assemble(parameters, read("copy.cu")),
        entry="copy",
        grid=(sum(blocks[: len(copies)]), 1, 1),
        block=(_COPY_THREADS, 1, 1),
        arguments=(*jobs, *ints(blocks[0])),
        starts_early=early,
    )
    return matrices, [launch]


def _describe_copy(operand: TensorOperand) -> str:
    if operand.lines.dtype != operand.dtype:
        return f"{operand.name} as {operand.dtype}"
    return f"{operand.name} to align its rows" if operand.stored.row_major else f"{operand.name} to make K contiguous"


class Halves(NamedTuple):
    """A float32 operand as two float16 matrices, and the launch that fills them."""

    high: Matrix
    low: Matrix
    scales: Matrix  # an int32 for each line: twice its exponent, plus 1 if its elements span a very wide range
    launch: GpuLaunch


def split(operand: TensorOperand, workspace: Workspace) -> Halves:
    """Builds the launch that splits a float32 operand into high and low float16 parts and a scale for each line."""
    source = operand.stored
    outer, inner, lines, k = operand.lines.shape
    high, low = _reserve_copy(operand, workspace), _reserve_copy(operand, workspace)
    scales = workspace.matrix(dtypes.INT32, (outer, inner, lines, 1))
    aligned = source.row_major and math.gcd(source.alignment, *source.strides[:3], 4 * source.shape[3]) == 16
    width = 4 if aligned else 1  # the elements in one load
    if operand.k_major:
        # A line gets enough threads for about 8 loads each, up to the whole thread block.
        threads, row_shift = 256, _shift_for(ceil_div(k, 8 * width), 256)
        lines_in_block = threads >> row_shift
    else:
        # Neighbouring lines are neighbours in memory, and 32 of them fill a cache line.
        threads, lines_in_block = 1024, 32
        row_shift = _shift_for(lines_in_block // width, threads)
    blocks = ceil_div(lines, lines_in_block)
    views = (view(matrix) for matrix in (source, high, low, scales))
    launch = GpuLaunch(
        summary=f"split {operand.name} into two float16 halves",
        source=assemble({"THREADS": threads, "K_MAJOR": operand.k_major, "WIDTH": width}, read("split.cu")),
        entry="split",
        grid=(outer * inner * blocks, 1, 1),
        block=(threads, 1, 1),
        arguments=((*views, *ints(lines, k, row_shift), divisor(blocks), divisor(inner)),),
        starts_early=True,
    )
    return Halves(high, low, scales, launch)


class RoundedRows(NamedTuple):
    """An operand as float8 values and their scales, and the launch that fills them."""

    values: Matrix
    ratios: Matrix  # has a row for each BLOCK elements of K and a column for each line: their scale over the line's
    scales: Matrix  # has one row, with the scale of each line, negated if any of its ratios is not 1
    launch: GpuLaunch


def round_rows(operand: TensorOperand, workspace: Workspace) -> RoundedRows:
    source = operand.lines
    outer, inner, rows, k = source.shape
    values = workspace.matrix(dtypes.FLOAT8_E4M3, (outer, inner, rows, round_up(k, BLOCK)), BLOCK)
    ratios = workspace.matrix(dtypes.FLOAT32, (outer, inner, ceil_div(k, BLOCK), rows), 16)
    scales = workspace.matrix(dtypes.FLOAT32, (outer, inner, 1, round_up(rows, 8)), 32)  # read 8 at a time
    threads = max(32, 1 << _shift_for(ceil_div(k, 2 * SLAB), _COPY_THREADS))
    parameters: Parameters = {"THREADS": threads, "ALIGNED": source.has_aligned_rows, "Source": source.dtype}
    launch = GpuLaunch(
        summary=f"round {operand.name} to float8, with a scale for each {BLOCK} elements",
        source=assemble(parameters, read("round.cu")),
        entry="round_rows",
        grid=(outer * inner * rows, 1, 1),
        block=(threads, 1, 1),
        arguments=((*map(view, (source, values, ratios, scales)), *ints(k), divisor(rows), divisor(inner)),),
        starts_early=True,
    )
    return RoundedRows(values, ratios, scales, launch)
