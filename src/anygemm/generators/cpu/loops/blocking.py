"""Turns a micro-kernel and block sizes into the record of numbers that drives the loops of `nest.py`.

This module decides how operands are packed, where the sums are kept, what is prefetched, and how the result is divided
into tasks for the threads. It also lays out each thread's scratch buffer:

    | packed B | packed A | sums | ... unused ... | buffers for scattered matrices | split-K partial sums |

The last region is used only in the calling thread's scratch, where all threads share it. `nest.py` defines tasks,
blocks and chunks, and `packers.py` defines lines and panels.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from anygemm.core import rewrite
from anygemm.core.axes import OUT
from anygemm.core.encoding import SLAB, Coded
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cpu.ir.code import CACHE_LINE, padded
from anygemm.generators.cpu.isa import GENERIC, InstructionSet
from anygemm.generators.cpu.launch import SCRATCH_BYTES, RecordHead, Routine, Words, make_record
from anygemm.generators.cpu.loops.epilogue import STAGED_BYTES
from anygemm.generators.cpu.loops.mirror import Mirror
from anygemm.generators.cpu.loops.nest import IN_RESULT, IN_SCRATCH, IN_SHARED, AddSlices, Loops, Nest, ShortLoops
from anygemm.generators.cpu.loops.packers import Packer, Packing
from anygemm.generators.cpu.loops.scatter import LIST_BYTES, GatheredBlock, run_in_place, words_of_runs
from anygemm.generators.cpu.loops.segments import store_for
from anygemm.generators.cpu.loops.small import Style
from anygemm.generators.cpu.microkernels import amx
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic
from anygemm.generators.cpu.microkernels.outer import OuterProducts
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, power_of_two_above, round_up

# The most bytes that each region of the scratch may take. A product touches only the part that it needs.
PACKED_B_BYTES = 2 << 20
PACKED_A_BYTES = 9 << 19  # 4.5 MiB
SHARED_BYTES = 3 << 19  # 1.5 MiB, for the partial sums of split-K
# The sums get the rest, which they share with the buffers for scattered matrices.
SUMS_BYTES = SCRATCH_BYTES - PACKED_B_BYTES - PACKED_A_BYTES - SHARED_BYTES

DEPTH_UNIT = 64  # the depth of an AMX tile of bytes; blocks and slices of K that need whole tiles are multiples of it
# A product of bools with fewer sums than this stays on one thread: it may end early, before a worker has woken.
SETTLED_SUMS_FOR_THREADS = 2048
# In a block with no more steps than this, converting the sums takes about as long as computing them. The block's sums
# are then kept few, so that they stay near the core.
FEW_STEPS = 32
_NEAR_BYTES = 1 << 18  # a matrix no larger than this is assumed to be in cache, and is not prefetched
_FAR_BYTES = 1 << 23  # an unpacked A larger than this is assumed to come from main memory
# For each style of micro-kernel, the depth of the first block of K in a product of bools. It is enough to settle most
# tiles if half of the elements are true.
_SETTLING_DEPTHS = {"outer": 32, "dot": 16, "axpy": 16}
_MIRRORING_VECTORS = 4  # mirroring one element takes about as long as this many vector multiply-adds
_PAGE = 4096
_TILES_IN_CHUNK = 32  # a chunk's height in tiles if A is read down its columns, so that whole cache lines are used
_TILES_IN_SHALLOW_CHUNK = 4  # its height with `FEW_STEPS`, when those lines stay in L1 from one chunk to the next


def is_stored_as(matrix: Matrix, dtype: DType) -> bool:
    """Whether a kernel that reads `dtype` can read the matrix's bytes as they are."""
    same_integer = matrix.dtype.kind in "iu" and dtype.kind in "iu" and matrix.dtype.itemsize == dtype.itemsize > 1
    return (matrix.dtype == dtype or (same_integer and matrix.dtype.isnative)) and not matrix.conjugate


def _is_in_rows(out: Matrix) -> bool:
    """Whether a micro-kernel can write its tiles straight to this result."""
    return out.row_major and not (out.scatter or out.reduction)


def runs_along_k(lines: Matrix) -> bool:
    """Whether A, or a transposed B, is best read along K, because K has the smaller stride."""
    line, k = lines.strides[2:]
    return lines.shape[2] == 1 or (lines.shape[3] > 1 and (line == 0 or (k != 0 and abs(k) <= abs(line))))


def settles_early(problem: Problem) -> bool:
    """Whether each sum is *settled* by its first true term: A and B are bools, and the sum is only cast to bool."""
    nodes = problem.epilogue.nodes
    readers = [node for node in nodes if any(nodes[position].op == "sum" for position in node.inputs)]
    asks_truth = readers and all((node.op, node.dtype) == ("cast", dtypes.BOOL) for node in readers)
    are_bools = problem.a.dtype == problem.b.dtype == dtypes.BOOL
    return bool(asks_truth) and are_bools and problem.accumulator.itemsize == 4 and not problem.algebra


def slice_bytes(problem: Problem, is_amx: bool) -> int:
    """Returns the bytes of scratch that the partial sums of one split-K slice take."""
    rows = round_up(problem.m, amx.TILE) if is_amx else problem.m
    return rows * padded(round_up(problem.n, 2 * amx.TILE) * problem.accumulator.itemsize)


@dataclass(frozen=True)
class CacheBlocking:
    """A micro-kernel and its block sizes for one problem, with all that follows from them."""

    problem: Problem
    isa: InstructionSet
    arithmetic: Arithmetic
    kernel: Routine  # the micro-kernel
    tile_rows: int  # MR
    width: int  # NR
    block_depth: int  # KC, in elements
    block_columns: int  # NC
    split_k: int
    pack_a: bool
    pack_b: bool
    style: Style = "outer"
    streams: bool = False  # whether the micro-kernel prefetches B's next block, as `OuterProducts.streams` says
    # The original problem, if any of its matrices is scattered. `problem` then describes A and B as the packers or the
    # micro-kernel find them: see `scatter.as_read`.
    scattered: Problem | None = None
    run: int = 0  # if not 0, no block of K crosses a multiple of this, so that scattered operands can be read in place
    a_packer: Routine | None = None  # replaces the usual packer of A, and must write no more bytes for each row

    @property
    def is_amx(self) -> bool:
        return self.arithmetic.unit == "amx"

    @property
    def word(self) -> int:
        """The bytes in a word, which is as wide as an accumulator."""
        return self.arithmetic.accumulator.itemsize

    @cached_property
    def settles(self) -> bool:
        """Whether the loops check, between blocks of K, for sums of bools that are already true."""
        return self.problem.k > self.block_depth and self.split_k == 1 and settles_early(self.problem)

    @cached_property
    def is_triangle(self) -> bool:
        """Whether only the lower triangle is computed, and then mirrored."""
        problem, lanes = self.problem, self.arithmetic.lanes(self.isa)
        if not problem.is_symmetric or self.style != "outer" or self.settles:
            return False
        # `vectors` is the cost of one element in vector multiply-adds, with AMX counted as 8 times as fast. Strips end
        # on multiples of 16 columns, so about 16 of the N columns are not saved.
        vectors = problem.k * self.arithmetic.parts / (lanes * self.arithmetic.group * (8 if self.is_amx else 1))
        return problem.n > 16 + self.tile_rows and vectors * (problem.n - 16) / problem.n >= _MIRRORING_VECTORS

    @property
    def task_depth(self) -> int:
        """The elements of K in one split-K slice."""
        return round_up(ceil_div(max(self.problem.k, 1), self.split_k), DEPTH_UNIT)

    @cached_property
    def padded_steps(self) -> int:
        """The words along K in one block, rounded up to whole AMX tiles."""
        return round_up(ceil_div(min(self.block_depth, max(self.problem.k, 1)), self.arithmetic.group), amx.TILE)

    @cached_property
    def a_in_panels(self) -> bool:
        """Whether A is packed into panels rather than lines.

        The packer keeps A's own orientation, to avoid transposing it, unless the micro-kernel can only read lines.
        """
        wants_lines = self.is_amx or self.style != "outer" or self.arithmetic.flips_b
        return self.pack_a and not wants_lines and not runs_along_k(self.problem.a)

    @cached_property
    def chunk_rows(self) -> int:
        """The rows of A that are gathered or packed at once: a multiple of MR."""
        # A gather lists its moves once for each chunk, and a chunk of several tiles spreads that cost.
        if self.scattered and not self.a_in_panels:
            tiles = _TILES_IN_CHUNK // (8 if runs_along_k(self.problem.a) and self.block_depth > 32 else 2)
            return math.lcm(self.tile_rows * tiles, amx.TILE if self.pack_a else 1)
        if not self.pack_a or runs_along_k(self.problem.a):
            return self.tile_rows
        if self.a_in_panels and self.padded_steps <= FEW_STEPS:
            return self.tile_rows * _TILES_IN_SHALLOW_CHUNK
        return self.tile_rows * (
            _TILES_IN_CHUNK if self.a_in_panels else amx.TILE // math.gcd(amx.TILE, self.tile_rows)
        )

    @cached_property
    def buffers(self) -> list[GatheredBlock]:
        """Where a block of A and a block of B are found: in a gather buffer if scattered, and otherwise in place."""
        problem, depth = self.scattered or self.problem, min(self.block_depth, self.problem.k)
        shapes = (min(self.chunk_rows, problem.m), depth), (depth, min(self.block_columns, problem.n))
        return [
            GatheredBlock.of(matrix, shape, self.isa, in_place=bool(self.run and run_in_place(matrix, k_axis)))
            for matrix, shape, k_axis in zip(problem.matrices, shapes, (3, 2), strict=False)
        ]

    @property
    def room_bytes(self) -> int:
        """The bytes of all the buffers for scattered matrices, which lie just below the scratch's shared region."""
        if not self.scattered:
            return 0
        staged = (1 + len(self.problem.operands)) * STAGED_BYTES
        return LIST_BYTES + staged + sum(buffer.byte_count for buffer in self.buffers)

    @cached_property
    def a_lanes(self) -> int:
        """The words in each vector that A's packer writes."""
        lanes = self.arithmetic.lanes(self.isa)
        return min(lanes, power_of_two_above(self.tile_rows)) if self.a_in_panels else lanes

    @cached_property
    def a_packing(self) -> Packing:
        step = round_up(self.tile_rows, self.a_lanes) * self.word if self.a_in_panels else self.word
        return Packing(*self.buffers[0].strides, self.tile_rows, step, padded(self.padded_steps * step))

    @cached_property
    def b_packing(self) -> Packing:
        step = self.width * self.word
        return Packing(
            self.buffers[1].strides[1], self.buffers[1].strides[0], self.width, step, padded(self.padded_steps * step)
        )

    @cached_property
    def packs_edge(self) -> bool:
        """Whether only B's last panel is packed, because it ends within a vector and masked loads are not cheap."""
        is_in_place = self.style == "outer" and not (self.pack_b or self.problem.b.encoding)
        return is_in_place and not self.isa.has_masks and self.problem.n % self.arithmetic.lanes(self.isa) > 0

    @property
    def packed_b_bytes(self) -> int:
        panels = ceil_div(min(self.block_columns, self.problem.n), self.width) if self.pack_b else self.packs_edge
        return panels * self.b_packing.pitch

    @property
    def chunk_bytes(self) -> int:
        """The bytes in one packed chunk of A, or 0 if A is not packed."""
        return self.pack_a * self.a_packing.pitch * (self.chunk_rows // (self.tile_rows if self.a_in_panels else 1))

    @cached_property
    def sums_in(self) -> int:
        """Where the micro-kernel writes its sums: `IN_RESULT`, `IN_SCRATCH` or `IN_SHARED`."""
        problem = self.problem
        if self.split_k > 1:
            return IN_SHARED
        if self.rounds_sums:
            return IN_RESULT
        is_result = problem.epilogue.is_plain and is_stored_as(problem.out, self.arithmetic.accumulator)
        # With many shallow blocks of K, each sum is updated often. It then pays to keep the sums in the scratch, whose
        # rows are aligned and do not compete for cache sets. The thresholds are empirical.
        is_busy = self.block_depth <= min(128, problem.k // 8)
        return IN_RESULT if is_result and _is_in_rows(problem.out) and not (self.is_amx or is_busy) else IN_SCRATCH

    @cached_property
    def rounds_sums(self) -> bool:
        """Whether the micro-kernel rounds its sums and writes a bfloat16 result itself. K must then be one block."""
        problem, out = self.problem, self.problem.out
        is_able = self.style == "outer" and self.arithmetic.unit == "bfloat16 pairs"
        is_one_block = problem.k <= self.block_depth and self.split_k == 1 and not self.run
        return (
            is_able and is_one_block and problem.epilogue.is_plain and out.dtype == dtypes.BFLOAT16 and _is_in_rows(out)
        )

    @property
    def keeps_sums(self) -> bool:
        """Whether a task's sums wait in the scratch for later blocks of K."""
        return self.sums_in == IN_SCRATCH and self.problem.k > self.block_depth

    def sums_pitch(self, columns: int) -> int:
        return padded(round_up(columns, 2 * amx.TILE) * self.word)

    def overflow(self) -> str | None:
        """Returns the reason why the blocks do not fit in the scratch, or None if they fit."""
        if self.packed_b_bytes > PACKED_B_BYTES or self.chunk_bytes > PACKED_A_BYTES:
            return f"a packed block of B may take {PACKED_B_BYTES} bytes, and one of A {PACKED_A_BYTES}"
        if self.chunk_rows * self.sums_pitch(min(self.block_columns, self.problem.n)) + self.room_bytes > SUMS_BYTES:
            return f"a block's sums may take {SUMS_BYTES} bytes"
        if self.split_k > 1 and self.split_k * slice_bytes(self.problem, self.is_amx) > SHARED_BYTES:
            return f"the sums of all slices may take {SHARED_BYTES} bytes"
        return None

    def _most_rows(self, columns: int) -> int:
        """Returns the most rows for which a task of this many columns has room in the scratch. That may be 0."""
        most = round_up(self.problem.m, self.chunk_rows)
        if self.pack_a and columns > self.block_columns:
            most = min(most, PACKED_A_BYTES // self.chunk_bytes * self.chunk_rows)
        if self.keeps_sums:
            most = min(
                most, (SUMS_BYTES - self.room_bytes) // self.sums_pitch(columns) // self.chunk_rows * self.chunk_rows
            )
        return most

    def _square_share(self, threads: int) -> tuple[int, int]:
        """Returns the rows and columns of a task, which is square, when only a triangle is computed.

        A task on the diagonal has half the work of the others. With an even number along each side, those pair up.
        """
        n, unit = self.problem.n, max(self.width, 16)
        wanted = ceil_div(threads * (1 if threads <= 2 else 2), self.problem.batch_count * self.split_k)
        for count in itertools.count(1 if wanted == 1 else round_up(math.ceil(math.sqrt(2 * wanted)), 2)):
            side = round_up(ceil_div(n, count), unit)
            if side == unit or self._most_rows(min(side, n)) >= min(side, n):
                break
        return side, side

    def _share(self, threads: int) -> tuple[int, int]:
        """Returns the rows and columns of a task: of several grids, the one whose last thread should finish soonest."""
        problem, panels = self.problem, self.problem.b.encoding
        column_unit = math.lcm(self.width, panels.width) if panels else max(self.width, 16)
        column_unit = math.lcm(column_unit, problem.out.reduction.width) if problem.out.reduction else column_unit
        others = problem.batch_count * self.split_k
        # The costs below are empirical, in units of the time to compute one element of the result. A task pays
        # `row_cost` to fetch each row of A, `column_cost` for each column of B, and `reread_cost` to read a row of A
        # again for each further block of B. AMX computes faster, so fetching weighs more.
        per_sum = 8 if self.is_amx else 1
        if self.style == "axpy":
            row_cost = _PAGE // self.word  # B arrives at full speed only in long runs
        elif self.a_packer:
            row_cost = 64  # this packer rounds each row to int8, which is slow beside a sum of bytes
        else:
            row_cost = per_sum * (16 if self.pack_a else 12 if problem.a.byte_count > _FAR_BYTES else 4)
        column_cost = per_sum * (16 if self.pack_b else 6)
        reread_cost = per_sum * (12 if self.pack_a else 4)
        # Where two tasks meet in a row of the result, their cores contend for one cache line (false sharing).
        seam = 3000 // max(problem.k, 8) * (threads > 1 and self.sums_in != IN_SHARED)
        least = ceil_div(problem.n, self.block_columns)
        counts = {1, *(least >> shift for shift in range(5))}  # the numbers of tasks to try along N
        if threads > 1:
            counts |= {*range(2, min(threads, 8)), threads // 2, 2 * threads, 4 * threads}
            counts |= {round_up(count, threads) for count in counts}
        options = []
        for count in counts - {0}:
            columns = round_up(ceil_div(problem.n, count), column_unit)
            if columns > self.block_columns and count > threads:
                columns = round_up(columns, self.block_columns)
            if not (most := self._most_rows(min(columns, problem.n))):
                continue
            across, fewest = ceil_div(problem.n, columns) * others, ceil_div(problem.m, most)
            even = threads // math.gcd(threads, across)
            for down in {fewest, max(fewest, threads // across), *(round_up(fewest, even << n) for n in range(3))}:
                rows = round_up(ceil_div(problem.m, down), self.tile_rows)
                height, width = min(rows, problem.m), min(columns, problem.n)
                per_row = row_cost + (width - 1) // self.block_columns * reread_cost + seam * (width < problem.n)
                task = height * (width + per_row) + width * column_cost
                # Threads never run at quite the same speed. The extra part of a round favours small tasks, which even
                # that out.
                rounds = ceil_div(ceil_div(problem.m, rows) * across, threads) + min(0.25, 0.08 * (threads - 1))
                options.append((rounds * task, -columns, rows))
        _, columns, rows = min(options)
        return rows, -columns

    def _packer(self, lines: Matrix, target: DType, *, width: int, lanes: int, flip: bool = False) -> Packer:
        """Returns a packer of `lines` (A, or B transposed) into panels of this width, or into lines if `width` is 0."""
        # Strided elements are loaded lane by lane, so a vector across only a few lines would waste most of its loads.
        is_few = not (width or lines.column_major) and lines.shape[2] <= lanes // 2
        along_k, panels = runs_along_k(lines) or is_few, lines.encoding
        return Packer(
            self.isa,
            source=lines.dtype,
            conjugate=lines.conjugate,
            reads_lines=along_k,
            contiguous=not panels and (lines.row_major if along_k else lines.column_major),
            target=target,
            group=self.arithmetic.group,
            writes_lines=not width,
            lanes=lanes,
            panel_vectors=0 if along_k or panels else ceil_div(width, lanes),
            tiled=self.is_amx,
            flip=flip,
            encoding=panels.coding if isinstance(panels, Coded) else panels,
            padding=SLAB if self.style == "decoding" else 1,
        )

    @property
    def packer_of_a(self) -> Routine:
        width = self.tile_rows * self.a_in_panels
        return self.a_packer or self._packer(self.problem.a, self.arithmetic.a, width=width, lanes=self.a_lanes)

    @property
    def packer_of_b(self) -> Routine:
        lines, arithmetic = self.problem.b.transposed(), self.arithmetic
        return self._packer(
            lines, arithmetic.b, width=self.width, lanes=arithmetic.lanes(self.isa), flip=arithmetic.flips_b
        )

    def record(self, threads: int) -> Words:
        """Returns the launch's record for this many threads. `nest.Nest` describes the fields."""
        problem, arithmetic, groups, ends = self.problem, self.arithmetic, self.problem.groups, self.problem.ends
        rows, columns = self._square_share(threads) if self.is_triangle else self._share(threads)
        row_tasks, column_tasks = ceil_div(problem.m, rows), ceil_div(problem.n, columns)
        split_k = ceil_div(max(problem.k, 1), self.task_depth)
        # A batch is cut into about 8 tasks for each thread, to balance the load.
        task_batch = max(1, problem.batch_count // (8 * threads)) if threads > 1 else problem.batch_count
        tasks = ceil_div(problem.batch_count, task_batch) * split_k * row_tasks * column_tasks

        a, b = self.buffers
        a_row, a_step = a.strides[0], a.strides[1] * arithmetic.group
        a_tile = a_row * self.tile_rows
        if self.pack_a:
            a_row, a_step = self.word if self.a_in_panels else self.a_packing.pitch, self.a_packing.step_bytes
            a_tile = self.a_packing.pitch if self.a_in_panels else a_row * self.tile_rows
        b_step, b_panel = b.strides[0] * arithmetic.group, b.strides[1] * self.width
        if self.style != "outer":
            b_step, b_panel = b.strides
        elif self.pack_b:
            b_step, b_panel = self.b_packing.step_bytes, self.b_packing.pitch

        # B is prefetched 8 steps ahead in the same panel. If the block is shallow and B's rows are far apart, the panel
        # would end too soon for that, so B is prefetched 4 panels ahead instead.
        b_ahead = 4 * b_panel if abs(b_step) > 4 * abs(b_panel) and self.block_depth <= 64 else 8 * b_step
        # The dot kernel prefetches 16 columns ahead, but only if the columns are short and have gaps between them. Each
        # then ends before the hardware prefetcher has detected it.
        if self.style == "dot":
            column_bytes = min(self.block_depth, problem.k) * abs(b_step)
            b_ahead = 16 * b_panel * (column_bytes <= _PAGE // 4 and 2 * column_bytes <= abs(b_panel))

        streams = ceil_div(min(rows, problem.m), self.tile_rows) * self.streams
        a_ahead = a_tile if abs(a_row) > abs(a_step) or self.pack_a else 2 * CACHE_LINE
        is_near = problem.batch_count * problem.k * self.word * max(problem.m, problem.n) <= _NEAR_BYTES

        reuses_a = min(columns, problem.n) > self.block_columns
        packed_a_bytes = self.chunk_bytes * (ceil_div(min(rows, problem.m), self.chunk_rows) if reuses_a else 1)
        sums, pitch = self.packed_b_bytes + packed_a_bytes, problem.out.strides[2]
        if self.sums_in == IN_SHARED:
            sums, pitch = SCRATCH_BYTES - SHARED_BYTES, self.sums_pitch(problem.n)
        elif self.sums_in == IN_SCRATCH:
            pitch = self.sums_pitch(min(problem.n, columns if self.keeps_sums else self.block_columns))
        spread = self.keeps_sums or self.sums_in != IN_SCRATCH  # whether each chunk and block has sums of its own

        result_bytes = problem.batch_count * problem.m * problem.n * self.word
        has_slow_rows = problem.out.layout == "row" and result_bytes > _NEAR_BYTES and columns * problem.k >= 1 << 16
        store = 0 if self.sums_in == IN_RESULT else store_for(problem, self.isa)
        # Prefetching the sums (`far`) and sharing out page faults (`page_sharers`) pay only if the result is large and
        # each row has enough work. The thresholds are empirical.
        nest = Nest(
            kernel=replace(cast(OuterProducts, self.kernel), rounds=True) if self.rounds_sums else self.kernel,
            pack_a=self.packer_of_a if self.pack_a else 0,
            pack_b=self.packer_of_b if self.pack_b else 0,
            pack_edge=self.packer_of_b if self.packs_edge else 0,
            store=store,
            mirror=Mirror(self.isa, problem.out.dtype.itemsize, problem.out.row_major) if self.is_triangle else 0,
            m=problem.m,
            n=problem.n,
            k=problem.k,
            batch=problem.batch_count,
            inner_batch=problem.batch[1],
            task_batch=task_batch,
            task_depth=self.task_depth,
            task_rows=rows,
            task_columns=columns,
            split_k=split_k,
            row_tasks=row_tasks,
            column_tasks=column_tasks,
            block_depth=self.block_depth,
            run=self.run,
            first_depth=(DEPTH_UNIT if self.is_amx else _SETTLING_DEPTHS[self.style])
            if self.settles
            else self.block_depth,
            settles=self.settles,
            block_columns=self.block_columns,
            chunk_rows=self.chunk_rows,
            tile_rows=self.tile_rows,
            width=self.width,
            far=spread and self.padded_steps >= 128 and result_bytes > _NEAR_BYTES,
            page_sharers=min(_PAGE // (columns * problem.out.dtype.itemsize), column_tasks, threads) * has_slow_rows,
            a_row=a_row,
            a_step=a_step,
            a_tile=a_tile,
            b_step=b_step,
            b_panel=b_panel,
            tile_panels=1 if self.style == "outer" else self.width,
            a_ahead=0 if is_near else a_ahead,
            b_ahead=0 if is_near else b_ahead,
            b_drift=b_panel // streams - b_panel if streams else 0,
            b_block=problem.b.coded.coding.block_bytes if problem.b.coded else 0,
            streams=streams,
            packed_a=self.packed_b_bytes,
            packed_a_chunk=self.chunk_bytes * reuses_a,
            sums_in=self.sums_in,
            sums=sums,
            sums_pitch=pitch,
            sums_row=pitch * spread,
            sums_column=problem.out.dtype.itemsize if self.rounds_sums else self.word * spread,
            slice_bytes=slice_bytes(problem, self.is_amx),
            ends=len(problem.matrices) if ends else 0,
            ends_size=ends.dtype.itemsize if ends else 0,
            groups=groups.count if groups else 0,
            group_stride=groups.stride if groups else 0,
            store_zeros=store_for(rewrite.zeros(problem), self.isa) if groups and problem.operands else store,
            gather_a=a.routine,
            gather_b=b.routine,
            a_buffer=SCRATCH_BYTES - SHARED_BYTES - a.byte_count,
            b_buffer=SCRATCH_BYTES - SHARED_BYTES - a.byte_count - b.byte_count,
            a_pitch=a.pitch,
            b_pitch=b.pitch,
            room=SCRATCH_BYTES - SHARED_BYTES - self.room_bytes,
        )
        finish = AddSlices(GENERIC) if self.sums_in == IN_SHARED else 0
        is_one_block = (
            row_tasks == column_tasks == 1 and problem.n <= self.block_columns and problem.k <= self.block_depth
        )
        is_plain = not (self.pack_a or ends or self.is_triangle or self.scattered)
        is_short = is_one_block and self.sums_in == IN_RESULT and is_plain
        head = RecordHead((ShortLoops if is_short else Loops)(GENERIC), tasks, min(threads, tasks), finish)
        runs = words_of_runs(self.scattered.matrices) if self.scattered else []
        arrays = problem.a, problem.b, *(each.stacked() for each in problem.arrays[OUT:])
        return make_record(head, (*nest, *self.a_packing, *self.b_packing, *runs), arrays)
