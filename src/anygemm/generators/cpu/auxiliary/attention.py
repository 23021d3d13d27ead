"""The loops of attention, softmax(scale * Q @ K.T + mask) @ V, around the ordinary packers and micro-kernels.

A task takes some rows of Q, which are the *queries*, for one head:

    pack the queries
    for each block of keys                      pack the block's K and V, which stay in L2
        for each strip of MR queries
            scores = Q @ K.T                    the micro-kernel; the strip's scores stay in L1
            weights = exp(scores - greatest)    `greatest` is each query's greatest score so far
            sums += weights @ V                 the micro-kernel, after scaling the sums down for a new `greatest`
    result = sums / the total of the weights

So no more than a strip of scores exists at once. This is the online softmax of Milakov and Gimelshein, as in
FlashAttention. The results do not depend on how the queries are divided into tasks.
"""

import itertools
import math
import operator
import struct
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.attention import AttentionProblem
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families.blocked import CpuBlocked
from anygemm.generators.cpu.ir import elements, functions
from anygemm.generators.cpu.ir.code import F32, I16, I32, WORD, Code, Record, Value, padded, vector
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, JobReader, RecordHead, Routine, Words, make_record
from anygemm.generators.cpu.loops.blocking import CacheBlocking
from anygemm.generators.cpu.loops.packers import Packing
from anygemm.generators.cpu.loops.segments import across_lanes
from anygemm.generators.cpu.microkernels import amx
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic
from anygemm.generators.cpu.microkernels.outer import Strip
from anygemm.support.dtypes import FLOAT32, DType
from anygemm.support.sizes import ceil_div, even_blocks, round_up

_Q, _K, _V, _OUT, _LOG_TOTALS, _MASK = range(6)  # the positions of the launch's matrices
_MOST_KEYS = 512  # in a block
_MOST_TASK_ROWS = 1024
_PACKING_ROWS = 24  # packing a head's K and V takes about as long as this many queries do; empirical


class _Fields(NamedTuple):
    """The record's own fields, which a `Packing` for each of Q, K and V follows. Distances are in bytes."""

    kernel: Routine  # the micro-kernel
    pack_q: Routine
    pack_k: Routine
    pack_v: Routine
    heads: int
    group: int  # the heads of Q that share a head of K and V
    queries: int
    keys: int
    depth: int  # the elements of a query, a key and a value
    scale: int  # the bits of a float32
    is_causal: int
    task_rows: int
    head_count: int  # in the whole batch
    row_tasks: int
    block_keys: int
    tile_rows: int  # MR
    # The offsets of the scratch's regions, which start with packed Q, and the strides of their rows.
    packed_k: int
    packed_v: int
    scores: int
    weights: int
    sums: int
    states: int  # for each query, a vector of partial totals of its weights, and then a vector of its greatest score
    scores_pitch: int
    weights_pitch: int
    sums_pitch: int


@dataclass(frozen=True)
class AttentionLoops(Routine):
    """Generates one task. The entry takes (job, task, scratch)."""

    arithmetic: Arithmetic
    stored: DType  # the type of the result
    mask: tuple[DType, bool] | None  # the mask's type, and whether its rows are contiguous

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            _Task(self, code).run()


class _Task:
    """Generates the body of `AttentionLoops`. A query's `row` counts within its task, and `strip_row` in its strip."""

    def __init__(self, routine: AttentionLoops, code: Code) -> None:
        job, task, self.scratch = code.arguments
        self.routine, self.code, self.reader = routine, code, JobReader(job)
        self.fields = fields = self.reader.fields(_Fields)
        self.lanes = routine.arithmetic.lanes(routine.isa)
        self.outer, self.inner = task % fields.head_count // fields.heads, task % fields.heads
        # The last queries come first, as under a causal mask they have the most keys.
        self.first = (fields.row_tasks - 1 - task // fields.head_count) * fields.task_rows
        self.rows = (fields.queries - self.first).at_most(fields.task_rows)

    def packing(self, matrix: int) -> Record:
        return Record(self.fields.address + WORD * (len(_Fields._fields) + matrix * len(Packing._fields)), Packing)

    def line(self, matrix: int, number: Value) -> Value:
        """Returns the address of one row of this head's matrix."""
        place = self.reader.place(matrix)
        inner = self.inner // self.fields.group if matrix in (_K, _V) else self.inner
        return self.reader.origin(place, self.outer, inner) + number * place.row

    def visible(self, rows: Value) -> Value:
        """Returns how many keys the task's first `rows` queries see between them."""
        return self.fields.is_causal.differs(0).select((self.first + rows).at_most(self.fields.keys), self.fields.keys)

    def state(self, row: Value) -> tuple[Value, Value]:
        """Returns the addresses of a query's totals and of its greatest score."""
        totals = self.scratch + self.fields.states + row * (8 * self.lanes)
        return totals, totals + 4 * self.lanes

    def floats(self, number: float) -> Value:
        return self.code.constant(number, vector(F32, self.lanes))

    def run(self) -> None:
        code, fields, scratch = self.code, self.fields, self.scratch
        code.call(fields.pack_q, self.packing(_Q).address, self.line(_Q, self.first), scratch, self.rows, fields.depth)
        with code.loop(0, self.rows) as row:
            for address, start in zip(self.state(row), (0, -math.inf), strict=True):
                address.store(self.floats(start))
        with code.loop(0, keys := self.visible(self.rows), fields.block_keys) as key:
            count, (k, v) = (keys - key).at_most(fields.block_keys), (self.packing(each).address for each in (_K, _V))
            code.call(fields.pack_k, k, self.line(_K, key), scratch + fields.packed_k, count, fields.depth)
            code.call(fields.pack_v, v, self.line(_V, key), scratch + fields.packed_v, fields.depth, count)
            with code.loop(0, self.rows, fields.tile_rows) as row:
                height = (self.rows - row).at_most(fields.tile_rows)
                with code.when((width := (self.visible(row + height) - key).at_most(count)) > 0):
                    self.add_strip(row, height, key, width)
            with code.when(self.reader.is_stopped(scratch)):
                code.leave()
        with code.loop(0, self.rows) as row:
            self.store(row)

    def add_strip(self, first_row: Value, height: Value, key: Value, width: Value) -> None:
        """Emits the work of `height` queries on the `width` keys from `key`."""
        code, fields, scratch, q_pitch = self.code, self.fields, self.scratch, self.packing(_Q).pitch

        def multiply(matrix: int, **own: Value | int) -> None:
            panels = self.packing(matrix)
            strip = code.record(Strip, a_step=4, b_edge=0, far=0, a_ahead=0, b_drift=0, rows=height, **own)
            strip.update(
                b_step=panels.step_bytes, b_panel=panels.pitch, width=panels.width, b_ahead=8 * panels.step_bytes
            )
            code.call(fields.kernel, strip.address)

        multiply(
            _K, a=scratch + first_row * q_pitch, a_row=q_pitch, b=scratch + fields.packed_k, accumulate=0,
            sums=scratch + fields.scores, sums_pitch=fields.scores_pitch, columns=width, depth=fields.depth,
        )  # fmt: skip
        with code.loop(0, height) as strip_row:
            self.scale_scores(first_row + strip_row, strip_row, key, width)
        with code.loop(0, height) as strip_row:
            self.find_weights(first_row + strip_row, strip_row, width)
        multiply(
            _V, a=scratch + fields.weights, a_row=fields.weights_pitch, b=scratch + fields.packed_v,
            sums=self.sums(first_row), sums_pitch=fields.sums_pitch, columns=fields.depth, depth=width, accumulate=key,
        )  # fmt: skip

    def sums(self, row: Value) -> Value:
        return self.scratch + self.fields.sums + row * self.fields.sums_pitch

    def scores(self, strip_row: Value) -> Value:
        return (self.scratch + self.fields.scores + strip_row * self.fields.scores_pitch).pointer()

    def scale_scores(self, row: Value, strip_row: Value, key: Value, width: Value) -> None:
        """Emits the scaling and masking of a query's scores, and updates its state.

        Scores past the query's last key become minus infinity, up to the end of a vector of weights.
        """
        code, fields, lanes, scores = self.code, self.fields, self.lanes, self.scores(strip_row)
        totals, greatest_at = self.state(row)
        greatest = code.variable(before := greatest_at.load(vector(F32, lanes)))
        scale = fields.field("scale").load(F32).splat(lanes)
        seen = (self.visible(row + 1) - key).at_most(width).at_least(0)
        if self.routine.mask:
            (mask_type, is_dense), step = self.routine.mask, self.reader.place(_MASK).column
            step = code.integer(mask_type.itemsize) if is_dense else step
            first_term = self.line(_MASK, self.first + row) + key * step
        span = lanes * self.routine.arithmetic.group
        for start, stop, is_edge in ((0, seen & -lanes, False), (seen & -lanes, (width + (span - 1)) & -span, True)):
            with code.loop(start, stop, lanes) as column:
                count = elements.MaskedCount(seen - column, FLOAT32, lanes) if is_edge else None
                score = (scores + 4 * column).load(vector(F32, lanes)) * scale
                if self.routine.mask:
                    terms = elements.load(
                        first_term + column * step, mask_type, lanes, count, None if is_dense else step
                    )
                    score += elements.convert(terms, mask_type, FLOAT32)
                score = count.mask.select(score, -math.inf) if count is not None else score
                (scores + 4 * column).store(score)
                greatest.set(greatest.get().at_least(score))  # this ignores NaN, which reaches the totals instead
        greatest_at.store(after := across_lanes(greatest.get(), Value.at_least).shuffle([0] * lanes))
        with code.when(key > 0):
            factor = functions.decay(before - _finite(after), precise=True)
            totals.store(totals.load(factor.type) * factor)
            with code.loop(self.sums(row), self.sums(row) + 4 * fields.depth, 4 * lanes) as address:
                address.store(address.load(factor.type) * factor)

    def find_weights(self, row: Value, strip_row: Value, width: Value) -> None:
        """Emits the exponentials of a query's scores, stored as the micro-kernel reads a row of A."""
        code, lanes, arithmetic, scores = self.code, self.lanes, self.routine.arithmetic, self.scores(strip_row)
        totals, greatest_at = self.state(row)
        total, greatest = code.variable(totals.load(kind := vector(F32, lanes))), _finite(greatest_at.load(kind))
        pitch, stride = self.fields.weights_pitch, self.routine.isa.vector_bytes
        if arithmetic.unit == "amx":  # it reads squares of 16 rows by 16 words
            offset, stride = (strip_row & -amx.TILE) * pitch + strip_row % amx.TILE * stride, amx.TILE * stride
        else:
            offset = strip_row * pitch
        target = code.variable((self.scratch + self.fields.weights + offset).pointer())
        with code.loop(0, width, lanes * arithmetic.group) as column:
            parts = ((scores + 4 * (column + part * lanes)).load(kind) for part in range(arithmetic.group))
            weights = [functions.decay(part - greatest, precise=self.routine.stored == FLOAT32) for part in parts]
            total.add(sum(weights[1:], weights[0]))
            if len(weights) > 1:
                name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"  # it takes the upper half first
                weights = [code.intrinsic(name, vector(I16, 2 * lanes), *weights[::-1])]
            target.get().store(weights[0])
            target.add(stride)
        totals.store(total.get())

    def store(self, row: Value) -> None:
        """Emits a query's result, and the logarithm of its total. Both are 0 if all its keys are masked."""
        code, lanes, stored, depth = self.code, self.lanes, self.routine.stored, self.fields.depth
        totals, greatest = (address.load(vector(F32, lanes)) for address in self.state(row))
        total = across_lanes(totals, operator.add)
        total = total.equals(0).select(1, total)
        logarithm = _finite(greatest.shuffle([0])) + functions.log(total)
        self.line(_LOG_TOTALS, self.first + row).store(logarithm.viewed(I32))
        factor, target = (1 / total).shuffle([0] * lanes), self.line(_OUT, self.first + row)
        with code.loop(0, depth, lanes) as column:
            values = elements.convert((self.sums(row) + 4 * column).load(factor.type) * factor, FLOAT32, stored)
            elements.store(target + column * stored.itemsize, values, stored, depth - column)


def _finite(greatest: Value) -> Value:
    """Returns what to subtract from the scores: the greatest of them, or 0 while all are minus infinity."""
    return greatest.equals(-math.inf).select(0, greatest)


def _task_rows(problem: AttentionProblem, tile_rows: int, threads: int) -> int:
    """Returns the queries in a task, so that the last thread should finish soonest."""
    queries, heads = problem.scores.m, problem.scores.batch_count
    fewest = ceil_div(queries, _MOST_TASK_ROWS)
    options = {round_up(ceil_div(queries, parts), tile_rows) for parts in range(fewest, fewest + 2 * threads)}
    slack = 0.3 * (threads > 1)  # threads never run at quite the same speed, which small tasks even out
    return min(
        options, key=lambda rows: (ceil_div(ceil_div(queries, rows) * heads, threads) + slack) * (rows + _PACKING_ROWS)
    )


def attending(device: CpuDevice, problem: AttentionProblem) -> CpuLaunch:
    """Returns the launch that computes attention."""
    scores, mask, family = problem.scores, problem.mask, CpuBlocked(device)
    # A block's K and V together take at most half of L2.
    most_keys = min(max(device.level2_bytes // (16 * scores.k), 64), _MOST_KEYS)
    keys = even_blocks(scores.n, most_keys, 64)
    scoring = family.packed_blocks(scores, scores.k, keys)
    weighing = family.packed_blocks(
        Problem(scores.out, problem.v, problem.out, FLOAT32, scores.epilogue), keys, scores.k
    )
    mask_form = (mask.dtype, mask.row_major) if mask else None
    loops = AttentionLoops(device.isa, scoring.arithmetic, problem.out.dtype, mask_form)
    matrices = scores.a, scores.b.transposed(), problem.v, problem.out, problem.log_totals, *filter(None, [mask])

    def record(threads: int) -> Words:
        fields = _fields(problem, scoring, weighing, _task_rows(problem, scoring.tile_rows, threads))
        tasks = fields.head_count * fields.row_tasks
        packings = *scoring.a_packing, *scoring.b_packing, *weighing.b_packing
        return make_record(RecordHead(loops, tasks, min(threads, tasks)), (*fields, *packings), matrices)

    summary = f"attention in strips of {scoring.tile_rows} queries, on blocks of {keys} keys"
    # A core does about two vector multiply-adds in a cycle, and there are two products.
    return CpuLaunch(summary, record, scores.flops / 2 / scoring.arithmetic.lanes(device.isa), matrices)


def _fields(problem: AttentionProblem, scoring: CacheBlocking, weighing: CacheBlocking, task_rows: int) -> _Fields:
    scores, tile_rows, keys = problem.scores, scoring.tile_rows, scoring.block_columns
    pitches = scoring.sums_pitch(keys), weighing.a_packing.pitch, weighing.sums_pitch(scores.k)
    sizes = (
        task_rows * scoring.a_packing.pitch,
        scoring.packed_b_bytes,
        weighing.packed_b_bytes,
        *(rows * pitch for rows, pitch in zip((tile_rows, tile_rows, task_rows), pitches, strict=True)),
    )
    routines = scoring.kernel, scoring.packer_of_a, scoring.packer_of_b, weighing.packer_of_b
    counts = scores.batch[1], problem.group, scores.m, scores.n, scores.k
    settings = struct.unpack("i", struct.pack("f", problem.scale))[0], problem.is_causal
    tasks = task_rows, scores.batch_count, ceil_div(scores.m, task_rows), keys, tile_rows
    return _Fields._make((*routines, *counts, *settings, *tasks, *itertools.accumulate(map(padded, sizes)), *pitches))
