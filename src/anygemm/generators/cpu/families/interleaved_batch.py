"""The kernel for a batch whose matrices are interleaved in memory, so that a batch axis has the smallest stride.

Vectors run along the batch: each lane belongs to a different product, and no element is broadcast or shuffled. A task
takes a *span* (a range of the inner batch axis) and a block of rows and columns of those products. Its sums stay in the
scratch, laid out as [row][column][batch]:

    for each block of K                    pack the blocks of A and B, if `pack` is set
        for each tile of rows and columns
            for each vector of the span    one accumulator register for each element of the tile
                for each k of the block
    store                                  epilogue and conversion

Small matrices are read in place, with a long span. Each of their elements is then a contiguous stream along the batch,
and only a few streams are read at a time. Larger matrices have a span of one cache line, and are packed first.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families import cost
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import CACHE_LINE, Record, Value, padded
from anygemm.generators.cpu.ir.expressions import complex_multiply
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import (
    CYCLES_PER_SECOND,
    CpuLaunch,
    JobReader,
    RecordHead,
    Routine,
    Words,
    make_record,
    with_traffic,
)
from anygemm.generators.cpu.loops import small
from anygemm.generators.cpu.loops.epilogue import BlockOfSums, Store
from anygemm.generators.cpu.microkernels.arithmetic import plain
from anygemm.generators.family import Family, Workspace
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, even_blocks

_SPAN_BYTES = 4096  # the longest span, when the operands are read in place
_STREAMS = 16  # the streams that the hardware prefetcher is assumed to follow at once
_PACKED_DEPTH = 32  # KC, when the operands are packed


class _Blocks(NamedTuple):
    """The record's fields. Distances are in bytes."""

    store: Routine
    batch: int  # the length of the inner batch axis
    m: int
    n: int
    k: int
    span: int  # this and the next two fields are a task's size along the batch, M and N
    rows: int
    columns: int
    depth: int  # KC
    sums_row: int  # this and the next field are the strides of the sums, which start the scratch
    sums_column: int
    packed_a: int  # this and the next field are the offsets of the packed blocks in the scratch
    packed_b: int
    packed_line: int  # from one packed row of A, or column of B, to the next


class _Factor(NamedTuple):
    """The properties of A or B that are compiled into the kernel."""

    dtype: DType
    conjugate: bool
    contiguous: bool  # whether the operand is contiguous along the batch


class _Lines(NamedTuple):
    """A block of lines, which are rows of A or columns of B."""

    form: _Factor
    first: Value  # the address of the first element
    length: Value  # the number of lines
    line: Value  # the stride between lines
    step: Value  # the stride along K
    item: Value  # the stride along the batch

    def start(self, line: Value) -> Value:
        """Returns the address of a line. Lines past the block's edge repeat the last one."""
        return (self.first + line.at_most(self.length - 1) * self.line).pointer()


@dataclass(frozen=True)
class LaneProducts(Routine):
    """Generates a task of the kernel. The entry takes (job, task, scratch)."""

    sum: DType  # the accumulator's type
    factors: tuple[_Factor, _Factor]
    tile: tuple[int, int]  # MR and NR
    packs: bool

    @property
    def _lanes(self) -> int:
        return self.isa.vector_bytes // self.sum.itemsize

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            job, task, scratch = code.arguments
            reader, shares = JobReader(job), []
            blocks = reader.fields(_Blocks)
            for size, share in ((blocks.batch, blocks.span), (blocks.n, blocks.columns), (blocks.m, blocks.rows)):
                count = (size + share - 1) // share
                start, task = task % count * share, task // count
                shares.append((start, (size - start).at_most(share)))
            (item, span), (column, columns), (row, rows) = shares
            a, b = reader.place(0), reader.place(1)
            with code.loop(0, blocks.k, blocks.depth) as k:
                depth = (blocks.k - k).at_most(blocks.depth)
                a_first = reader.origin(a, task, item) + row * a.row + k * a.column
                b_first = reader.origin(b, task, item) + column * b.column + k * b.row
                left = _Lines(self.factors[0], a_first, rows, a.row, a.column, a.inner)
                right = _Lines(self.factors[1], b_first, columns, b.column, b.row, b.inner)
                if self.packs:
                    left = self._packed(left, scratch + blocks.packed_a, blocks, depth, span)
                    right = self._packed(right, scratch + blocks.packed_b, blocks, depth, span)
                with code.loop(0, rows, self.tile[0]) as i, code.loop(0, columns, self.tile[1]) as j:
                    sums = scratch + i * blocks.sums_row + j * blocks.sums_column
                    self._tile((left, right), (i, j), sums, blocks, depth, span, k > 0)
                with code.when(reader.is_stopped(scratch)):
                    code.leave()
            # The store runs along the batch too. It sees M as its inner batch axis, N as its rows, and the batch as its
            # columns.
            with code.loop(0, rows) as i:
                done = code.record(
                    BlockOfSums, first=scratch + i * blocks.sums_row, pitch=blocks.sums_column, split_k=1
                )
                done.update(outer=task, inner=row + i, row=column, column=item, rows=columns, columns=span)
                code.call(blocks.store, job, done.address)

    def _vectors(self, span: Value, is_whole: bool = False) -> Iterable[tuple[Value, Value | None]]:
        """Yields (first item, None) inside a generated loop over whole vectors, then (first item, count) for the rest.

        With `is_whole`, the rest is treated as one more whole vector, which is safe for packed blocks.
        """
        whole = span if is_whole else span & -self._lanes
        with span.code.loop(0, whole, self._lanes) as item:
            yield item, None
        if not is_whole:
            with span.code.when(whole < span):
                yield whole, span - whole

    def _read(self, lines: _Lines, address: Value, count: Value | None) -> Value:
        dtype, conjugate, contiguous = lines.form
        value = elements.load(address, dtype, self._lanes, count, None if contiguous else lines.item)
        return elements.convert(elements.conjugate(value) if conjugate else value, dtype, self.sum)

    def _packed(self, lines: _Lines, room: Value, blocks: Record, depth: Value, span: Value) -> _Lines:
        """Packs a block into `room`, laid out as [line][vector of the span][k][lane], and returns the copy."""
        code, step = room.code, room.code.integer(self.isa.vector_bytes)
        form, item = _Factor(self.sum, False, True), blocks.depth * self.sum.itemsize
        packed = _Lines(form, room, lines.length, blocks.packed_line, step, item)
        with code.loop(0, lines.length) as line, code.loop(0, depth) as k:
            source, target = lines.start(line) + k * lines.step, packed.start(line) + k * step
            for item, count in self._vectors(span):
                (source + (item * lines.item + lines.line)).prefetch(level=2)
                (target + item * packed.item).store(self._read(lines, source + item * lines.item, count))
        return packed

    def _tile(
        self, sides: Sequence[_Lines], corner: Sequence[Value], sums: Value, blocks: Record, *extent: Value
    ) -> None:
        """Emits one tile's loops over the span and over a block of K.

        `extent` is the block's depth, the span's length, and whether the scratch holds sums from an earlier block.
        """
        (depth, span, resumes), code, (left, right) = extent, sums.code, sides
        is_complex = self.sum.kind == "c"
        starts = [
            [lines.start(first + offset) for offset in range(count)]
            for lines, first, count in zip(sides, corner, self.tile, strict=True)
        ]
        cells = {(i, j): sums + i * blocks.sums_row + j * blocks.sums_column for i, j in np.ndindex(self.tile)}
        zeros = code.constant(0, elements.vector_type(self.sum, self._lanes))
        for item, count in self._vectors(span, self.packs):
            totals, offset = {cell: code.variable(zeros) for cell in cells}, item * self.sum.itemsize
            with code.when(resumes):
                for cell, total in totals.items():
                    total.set((cells[cell] + offset).load(zeros.type))
            with code.loop(0, depth) as k:
                a_offset, b_offset = (item * lines.item + k * lines.step for lines in sides)
                ys = [self._read(right, start + b_offset, count) for start in starts[1]]
                for i, start in enumerate(starts[0]):
                    x = self._read(left, start + a_offset, count)
                    for j, y in enumerate(ys):
                        old = totals[i, j].get()
                        totals[i, j].set(old + complex_multiply(x, y) if is_complex else x.multiply_add(y, old))
            for cell, total in totals.items():
                (cells[cell] + offset).store(total.get())


@dataclass(frozen=True)
class InterleavedConfig:
    pack: bool = False


def _oriented(problem: Problem) -> Problem:
    """Swaps the two batch axes if need be, so that A has its smaller stride along the inner one."""
    outer, inner = (abs(stride) or math.inf for stride in problem.a.strides[:2])
    order = (1, 0, 2, 3) if outer < inner else range(4)
    return problem.with_matrices(*(_permuted(matrix, *order) for matrix in problem.matrices))


def _permuted(matrix: Matrix, *order: int) -> Matrix:
    (s0, t0), (s1, t1), (s2, t2), (s3, t3) = (matrix.runs(axis)[0] for axis in order)
    return replace(matrix, shape=(s0, s1, s2, s3), strides=(t0, t1, t2, t3))


class InterleavedBatch(Family[InterleavedConfig]):
    name = "cpu.abreast"
    idea = "matrices that are interleaved in memory: each lane of a vector takes another product of the batch"
    config_type = InterleavedConfig
    features = frozenset({Feature.COMPLEX, Feature.LOOSE_ELEMENTS})
    runs_along_batch = True

    def __init__(self, device: CpuDevice) -> None:
        self.device, self.isa = device, device.isa

    def is_default(self, problem: Problem, config: InterleavedConfig) -> bool:
        return self._is_interleaved(problem) and not small.has_fixed_order(problem, self.isa)

    @staticmethod
    def _is_interleaved(problem: Problem) -> bool:
        return any(factor.dtype.itemsize in factor.strides[:2] for factor in (problem.a, problem.b))

    def configs(self, problem: Problem) -> Iterable[InterleavedConfig]:
        return [InterleavedConfig(pack=min(problem.m, problem.n) > 8 and problem.k > 4)]

    def _routine(self, problem: Problem, config: InterleavedConfig) -> LaneProducts:
        a, b = (_Factor(x.dtype, x.conjugate, x.strides[1] == x.dtype.itemsize) for x in (problem.a, problem.b))
        # Only packed real floats get a large tile. Every other case needs spare registers for its loads or arithmetic.
        is_lean = not (config.pack and problem.accumulator.kind == "f")
        most = (2, 2) if is_lean else (3, 4) if self.isa.registers == 16 else (4, 6)
        tile = min(problem.m, most[0] * (1 + (problem.n == 1))), min(problem.n, most[1] * (1 + (problem.m == 1)))
        return LaneProducts(self.isa, plain(problem.accumulator).accumulator, (a, b), tile, config.pack)

    def _blocks(self, problem: Problem, routine: LaneProducts, threads: int) -> _Blocks:
        """Chooses the sizes of the tasks and blocks, and lays out the scratch."""
        (outer, batch, m, n, k), word, (tile_m, tile_n) = problem.sizes, routine.sum.itemsize, routine.tile
        if routine.packs:
            # Each element's sums take one cache line, and a task's sums fill half of L2, up to 1 MiB.
            side = math.isqrt(min(self.device.level2_bytes // 2, 1 << 20) // CACHE_LINE)
            span, depth = CACHE_LINE // word, even_blocks(k, _PACKED_DEPTH, 1)
        else:
            span = even_blocks(batch, min(_SPAN_BYTES // word, ceil_div(outer * batch, threads)), CACHE_LINE // word)
            # A short span gains nothing from streaming, so it gets larger and deeper blocks instead.
            spans = _SPAN_BYTES // (span * word)
            side = max(16 if min(m, n) == 1 else 4, min(spans, 32))
            depth = even_blocks(k, max(_STREAMS // (tile_m + tile_n), min(spans, 32)), 1)
        rows, columns = even_blocks(m, side, tile_m), even_blocks(n, side, tile_n)
        pitch, line = padded(span * word), padded(depth * span * word)
        row_pitch = padded(columns * pitch)
        store = Store.of(problem.with_matrices(problem.a, problem.b, *self._stored(problem)), self.isa)
        packed = rows * row_pitch, rows * (row_pitch + line), line
        return _Blocks(store, batch, m, n, k, span, rows, columns, depth, row_pitch, pitch, *packed)

    @staticmethod
    def _stored(problem: Problem) -> list[Matrix]:
        """Returns the result and the epilogue's operands with the axes that the store sees: (outer, M, N, batch)."""
        return [_permuted(matrix, 0, 2, 3, 1) for matrix in problem.matrices[2:]]

    def estimate(self, problem: Problem, config: InterleavedConfig) -> float:
        if not self._is_interleaved(problem):
            return cost.hopeless(problem)
        problem, lanes = _oriented(problem), self.isa.vector_bytes // problem.accumulator.itemsize
        routine, (outer, batch, m, n, k) = self._routine(problem, config), problem.sizes
        blocks, (rows, columns) = self._blocks(problem, routine, 1), routine.tile
        # The costs are empirical cycles for one vector of products. A strided vector is loaded lane by lane.
        a_read, b_read = (2 if factor.contiguous else 2 * lanes for factor in routine.factors)
        products = rows * columns * (2.5 if routine.sum.kind == "c" else 0.6)
        step = products if config.pack else max(products, rows * a_read + columns * b_read)
        cycles = (
            ceil_div(m, rows) * ceil_div(n, columns) * (k * step + ceil_div(k, blocks.depth) * (8 + 2 * rows * columns))
        )
        if config.pack:
            cycles += k * (m * ceil_div(n, blocks.columns) * (a_read + 4) + n * ceil_div(m, blocks.rows) * (b_read + 4))
        cycles += m * n * (4 if problem.out.strides[1] == problem.out.dtype.itemsize else 2 * lanes)
        vectors = batch // lanes + (batch % lanes > 0) * (1 if self.isa.has_masks else 3)
        return outer * (vectors * cycles + 100 * m * ceil_div(batch, blocks.span)) / CYCLES_PER_SECOND

    def emit(self, problem: Problem, config: InterleavedConfig, workspace: Workspace) -> Sequence[CpuLaunch]:
        cycles, problem = with_traffic(self.estimate(problem, config) * CYCLES_PER_SECOND, problem), _oriented(problem)
        routine, matrices = self._routine(problem, config), (problem.a, problem.b, *self._stored(problem))

        def record(threads: int) -> Words:
            blocks = self._blocks(problem, routine, threads)
            tasks = math.prod(map(ceil_div, problem.sizes, (1, blocks.span, blocks.rows, blocks.columns)))
            return make_record(RecordHead(routine, tasks, min(threads, tasks)), blocks, matrices)

        summary = f"{self.isa.name}, {'x'.join(map(str, routine.tile))} tiles along the batch{', packed' * config.pack}"
        return [CpuLaunch(summary, record, cycles, matrices)]
