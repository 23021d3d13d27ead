"""The launches that run small products (see `loops/small.py`) without a plan.

All small products of one `Kind` share a launch record. That record is made once, for the largest product of the kind.
Each call copies it, and writes its own sizes and strides into the copy.
"""

from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.core.slots import A_SLOT, B_SLOT
from anygemm.generators.cpu.families.blocked import CpuBlocked
from anygemm.generators.cpu.families.few_rows import Axpy, Dot
from anygemm.generators.cpu.ir.code import WORD, Record, Value
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, Place, RecordHead
from anygemm.generators.cpu.loops import small
from anygemm.generators.cpu.loops.nest import IN_RESULT, Nest, packing_of
from anygemm.generators.cpu.loops.packers import Packing
from anygemm.generators.family import Workspace

PLACE_BYTES = WORD * len(Place._fields)


class Lie(IntEnum):
    """The layout of a matrix in memory, as far as the choice of routines depends on it."""

    IN_ROWS = 0  # each row is contiguous
    IN_COLUMNS = 1  # each column is contiguous; used only for A and B
    CONSTANT = 2  # each row repeats one element; used only for the epilogue's operands
    STRIDED = 3  # any other strides


class Kind(NamedTuple):
    """All that the routines of a small product depend on, besides its types and its epilogue."""

    streams_b: bool  # whether the dot or the axpy micro-kernel runs, as `small.streams_b` decides
    is_transposed: bool  # whether the product is transposed, to make a long vector its A
    lies: tuple[int, ...]  # the `Lie` of the matrix in each slot, after any transposition


class Sizes(NamedTuple):
    outer: Value
    inner: Value
    m: Value
    n: Value
    k: Value


def largest_launch(problem: Problem, kind: Kind, device: CpuDevice) -> CpuLaunch:
    """Returns the launch for the largest small product of this kind, with the problem's types and epilogue."""
    side = small.MOST_SIDE
    rows, by_slot = 1 if kind.streams_b else side, {matrix.slot: matrix for matrix in problem.matrices}
    a, b = (B_SLOT, A_SLOT) if kind.is_transposed else (A_SLOT, B_SLOT)
    results = [_largest(matrix, rows, kind) for matrix in problem.matrices[2:]]
    largest = problem.with_matrices(_largest(by_slot[a], rows, kind), _largest(by_slot[b], side, kind), *results)
    if (style := small.style_of(largest)) == "outer":
        blocked = CpuBlocked(device)
        [launch] = blocked.emit(largest, blocked.one_block(largest), Workspace(0))
    else:
        family = (Dot if style == "dot" else Axpy)(device)
        [launch] = family.emit(largest, next(family.configs(largest)), Workspace(0))
    return replace(launch, is_serial=True)


def _largest(matrix: Matrix, rows: int, kind: Kind) -> Matrix:
    """Returns a stand-in for the matrix, with `rows` rows, `MOST_SIDE` columns and strides typical of its layout."""
    side, size = small.MOST_SIDE, matrix.dtype.itemsize
    steps: Mapping[int, tuple[int, int]] = {
        Lie.IN_ROWS: (side, 1),
        Lie.IN_COLUMNS: (1, side),
        Lie.CONSTANT: (1, 0),
        Lie.STRIDED: (2 * side, 2),
    }
    row, column = steps[kind.lies[matrix.slot]]
    return Matrix(matrix.slot, matrix.dtype, (1, 1, rows, side), (0, 0, row * size * (rows > 1), column * size))


def fit(record: Value, end: Value, sizes: Sizes, places: Value, streams_b: Value) -> None:
    """Emits code that writes one call's sizes and strides into a copy of the record of `largest_launch`.

    The copy lies between the addresses `record` and `end`. `places` is the address of the call's `Place` for each slot.
    """
    code, first = record.code, record + Record(record, RecordHead).places
    with code.loop(first, end, PLACE_BYTES) as address:
        code.copy(address, places + Record(address, Place).slot * PLACE_BYTES, PLACE_BYTES)
    a, b, out = (Record(first + number * PLACE_BYTES, Place) for number in range(3))
    nest, batch = Record(record + WORD * len(RecordHead._fields), Nest), sizes.outer * sizes.inner
    nest.update(m=sizes.m, n=sizes.n, k=sizes.k, batch=batch, inner_batch=sizes.inner)
    nest.update(task_batch=batch, task_rows=sizes.m, far=0, a_ahead=0, b_ahead=0)
    Record(packing_of(nest, 0), Packing).update(line_stride=a.row, k_stride=a.column)
    Record(packing_of(nest, 1), Packing).update(line_stride=b.column, k_stride=b.row)
    with code.when(nest.pack_a.equals(0)):
        nest.update(a_row=a.row, a_step=a.column, a_tile=a.row * nest.tile_rows)
    with code.when(nest.pack_b.equals(0)):
        nest.update(b_step=b.row, b_panel=streams_b.select(b.column, nest.b_panel))
    with code.when(nest.sums_in.equals(IN_RESULT)):
        nest.update(sums_pitch=out.row, sums_row=out.row)
