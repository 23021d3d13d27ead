"""The cycles that one core is expected to spend on a blocked product. Only the order of the estimates matters."""

from typing import Any

from anygemm.core.axes import OUT
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.loops.blocking import CacheBlocking, runs_along_k
from anygemm.generators.cpu.loops.epilogue import Access
from anygemm.generators.cpu.loops.nest import IN_RESULT
from anygemm.generators.cpu.loops.packers import SHALLOW_STEPS
from anygemm.generators.cpu.microkernels import amx, axpy
from anygemm.support.sizes import ceil_div, round_up

_LATENCY = 4  # of a multiply-add
_CALL = 40  # of a micro-kernel or a packer, with the loops around it


def average_rows(problem: Problem) -> int:
    """That meet one B."""
    return ceil_div(problem.m, max(problem.groups.count, 1)) if problem.groups else problem.m


def hopeless(problem: Problem) -> float:
    """Seconds that lose to any real estimate, for a kernel whose own is not worth working out."""
    return 1e-3 + 2e-9 * problem.batch_count * problem.m * problem.n * (problem.k + 4)


def _pieces(size: int, unit: int) -> list[tuple[int, int]]:
    """The sizes into which a length is cut, each with its count."""
    return [(piece, count) for piece, count in ((unit, size // unit), (size % unit, 1)) if piece and count]


def _instruction(blocking: CacheBlocking) -> float:
    """Cycles between multiply-adds."""
    arithmetic = blocking.arithmetic
    if arithmetic.unit == "plain" and arithmetic.accumulator.kind == "i":
        return arithmetic.accumulator.itemsize / 8 + 0.1
    return 0.5


def _outer_tile(blocking: CacheBlocking, rows: int, columns: int, steps: int, blocks: int) -> float:
    if blocking.is_amx:
        return ceil_div(rows, amx.TILE) * (ceil_div(steps, amx.TILE) * 56 + blocks * 100)
    rows, vectors = rows * blocking.arithmetic.parts, ceil_div(columns, blocking.arithmetic.lanes(blocking.isa))
    sums = rows * vectors
    step = max(sums * _instruction(blocking), (rows + vectors) / 2 + 0.5, _LATENCY) + 0.08 * (rows + vectors)
    problem = blocking.problem
    if problem.n * problem.k * blocking.word > 1 << 15:
        step = max(step, 1.5 * vectors)  # B comes from the second cache at best
    a_bytes = problem.batch_count * problem.m * problem.k * blocking.word
    if a_bytes > 1 << 20 and not (blocking.pack_a or problem.a.row_major):
        step = max(step, 10)  # each step touches another distant line
    return steps * step + blocks * (12 + sums)


def _dot_tile(blocking: CacheBlocking, rows: int, columns: int, steps: int, blocks: int) -> float:
    vectors = ceil_div(steps, blocking.arithmetic.lanes(blocking.isa))
    if rows * columns == 1 == blocking.problem.n:
        return vectors + blocks * 20
    sums = rows * blocking.arithmetic.parts * blocking.width
    fetching = blocking.width * blocking.isa.vector_bytes / 24  # B comes from the second cache at best
    return vectors * (max(sums * _instruction(blocking), _LATENCY, fetching) + 0.5 * rows) + blocks * (16 + 8 * rows)


def _axpy_tile(blocking: CacheBlocking, rows: int, columns: int, steps: int, blocks: int) -> float:
    sweeps = steps // axpy.SWEEP + steps % axpy.SWEEP + 1
    step = 0.55 + _instruction(blocking) * rows * blocking.arithmetic.parts
    vectors = max(blocking.problem.n / blocking.width, 1.5)  # that share the cost of starting a sweep
    return steps * step + sweeps * (rows + 55 / vectors)


def _decoding_tile(blocking: CacheBlocking, rows: int, columns: int, steps: int, blocks: int) -> float:
    kernel: Any = blocking.kernel
    return steps * blocking.width / kernel.lanes * kernel.cycles(rows) + blocks * (16 + 8 * rows)


def _packing(blocking: CacheBlocking, lines: Matrix, count: int, steps: int, transposes: bool) -> float:
    lanes = blocking.arithmetic.lanes(blocking.isa)
    if lines.coded:
        return ceil_div(count, lanes) * lines.shape[3] * 2.5
    along_k = runs_along_k(lines)
    gathered = 0 if lines.row_major or lines.column_major or lines.encoding else 2 * count * lines.shape[3]
    if transposes and not lines.encoding:
        if steps <= SHALLOW_STEPS:
            return gathered + round_up(count, lanes) * 1.5
        return gathered + ceil_div(count, lanes) * ceil_div(steps, lanes) * lanes * 4
    vectors = count * ceil_div(steps, lanes) if along_k else steps * ceil_div(count, blocking.a_lanes)
    return gathered + vectors * 2 + 2 * (count if along_k else steps)


def _shuttling(blocking: CacheBlocking, problem: Problem) -> float:
    (a, b), (m, n, k) = blocking.buffers, problem.sizes[2:]
    total = m * k * a.cycles * (1 if blocking.pack_a else ceil_div(n, blocking.block_columns)) + n * k * b.cycles
    for matrix in problem.matrices[OUT:]:
        if shuttle := Access.of(matrix, blocking.isa, is_read=True).shuttle:
            total += m * n * shuttle.cycles(matrix, min(blocking.chunk_rows, m), min(blocking.block_columns, n))
    return total


def cycles(blocking: CacheBlocking) -> float:
    problem, arithmetic = blocking.problem, blocking.arithmetic
    m, n, k = average_rows(problem), problem.n, max(problem.k, 1)
    steps, blocks = ceil_div(k, arithmetic.group), ceil_div(k, blocking.block_depth)
    tile = {"outer": _outer_tile, "dot": _dot_tile, "axpy": _axpy_tile, "decoding": _decoding_tile}[blocking.style]
    total = sum(
        down * across * tile(blocking, rows, columns, steps, blocks)
        for rows, down in _pieces(m, blocking.tile_rows)
        for columns, across in _pieces(n, blocking.width)
    )
    total *= min(0.55 + 12 / n, 1) if blocking.is_triangle else 1
    strips, b = ceil_div(m, blocking.tile_rows), problem.b.transposed()
    total += (
        _CALL * blocks * ceil_div(n, blocking.block_columns) * (strips * (1 + blocking.pack_a) + 1 + blocking.pack_b)
    )
    if blocking.pack_a:
        transposes = not blocking.a_in_panels and not runs_along_k(problem.a)
        total += _packing(blocking, problem.a, m, steps, transposes)
    if blocking.pack_b:
        total += _packing(blocking, b, n, steps, runs_along_k(b))
    elif blocking.packs_edge:
        total += _packing(blocking, b, blocking.width, steps, transposes=False) + 8 * steps  # each read in pieces
    elif blocking.style == "dot" and not b.row_major:
        total += strips * n * k * (1 if elements.can_unroll(b.dtype, arithmetic.lanes(blocking.isa)) else 3)
    # An operand that is read in bursts comes from memory while the arithmetic waits.
    is_b_in_bursts = blocking.pack_b or (blocking.style == "dot" and strips > 1)
    b_bytes = b.byte_count if b.coded else n * k * b.dtype.itemsize
    for byte_count in (m * k * problem.a.dtype.itemsize * blocking.pack_a, b_bytes * is_b_in_bursts):
        total += byte_count / 16 if byte_count * problem.batch_count > 1 << 22 else 0
    for matrix in (problem.a, b) if problem.batch[1] > 1 else ():  # a large one that is shared is fetched each time
        total += matrix.byte_count / 16 if not matrix.strides[1] and matrix.byte_count > 1 << 19 else 0
    if blocking.sums_in != IN_RESULT:
        vectors = ceil_div(n, arithmetic.lanes(blocking.isa))
        is_large = problem.batch_count * problem.m * n * blocking.word > 1 << 20
        scatter = (
            0
            if problem.out.row_major or problem.out.scatter or problem.out.reduction
            else n * (2 + is_large) + 4 * vectors
        )
        per_row = 8 + vectors * len(problem.epilogue.nodes) + scatter
        total += m * per_row + strips * _CALL
    total += _shuttling(blocking, blocking.scattered) if blocking.scattered else 0
    return total * problem.batch_count * problem.m / m
