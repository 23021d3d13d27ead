"""The time that one core should take for a product that runs in the blocked loops.

`demands` counts what the product does: steps of the micro-kernel, vectors packed, rows stored. `MODEL` gives the
nanoseconds for one of each, which `benchmarks/fit_cpu_costs.py` fits to timings. The rates are fitted to the
differences between the kernels for one problem, so they leave out what all of them share, such as reading the
operands once.
"""

from typing import Any

from anygemm.core.axes import OUT
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import CostModel
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.launch import CYCLES_PER_SECOND
from anygemm.generators.cpu.loops.blocking import CacheBlocking, runs_along_k, settles_early
from anygemm.generators.cpu.loops.epilogue import Access
from anygemm.generators.cpu.loops.nest import IN_RESULT
from anygemm.generators.cpu.loops.packers import SHALLOW_STEPS
from anygemm.generators.cpu.microkernels import amx, axpy
from anygemm.support.sizes import ceil_div, round_up

MODEL = CostModel(
    {
        "outer_cycles": 0.329,
        "outer_loads": 0.0138,
        "waits_for_b": 0.414,
        "waits_for_a": 0.0783,
        "outer_tiles": 3.45,
        "accumulators": 0.514,
        "amx_steps": 24.6,
        "amx_tiles": 17.6,
        "lone_dot_vectors": 0.305,
        "dot_cycles": 0.28,
        "dot_loads": 0.235,
        "dot_tiles": 3.07,
        "dot_rows": 2.03,
        "axpy_cycles": 0.284,
        "axpy_loads": 0.152,
        "axpy_rows": 0.513,
        "axpy_sweeps": 6.11,
        "decoding_cycles": 0.327,
        "calls": 8.09,
        "copied_vectors": 0.783,
        "copied_lines": 0.762,
        "transposed_vectors": 1.74,
        "shallow_lines": 0.485,
        "gathered_elements": 0.435,
        "decoded_vectors": 0.708,
        "partial_vectors": 2.25,
        "strided_loads": 0.352,
        "looped_loads": 0.423,
        "burst_bytes": 0.0149,
        "reread_bytes": 0.0174,
        "stored_rows": 3.5,
        "epilogue_operations": 0.568,
        "strided_vectors": 0.978,
        "strided_stores": 0.62,
        "far_strided_stores": 0.262,
        "scatter_cycles": 0.286,
    },
    (),
)

# A core starts two vector multiply-adds and two loads in a cycle, and a multiply-add's result is ready 4 cycles later.
_PORTS, _LATENCY = 2, 4
# The sizes past which data is assumed to come from L2, from L3 and from memory.
_PAST_LEVEL1, _PAST_LEVEL2, _PAST_LEVEL3 = 32 << 10, 1 << 20, 4 << 20
_LEVEL2_BYTES_PER_CYCLE = 24  # about what a stream of loads gets
_DISTANT_STEP_CYCLES = 10  # the least for a step that loads from another page, which the prefetcher does not follow
_SETTLING_TERMS = 64  # the terms up to a sum's first true one, on average, if an eighth of each operand is true
_SPARSE_SHARE = 1 / 16  # the share of products of bools that are assumed to be too sparse to end early
_SETTLING_CALLS = 8  # the loops' own time for each product, in calls. Only `cpu.first_true` avoids it.

Counts = dict[str, float]


def average_rows(problem: Problem) -> int:
    """The rows of A that are multiplied by the same B. In a grouped product, it is their mean over the groups."""
    return ceil_div(problem.m, problem.groups.count) if problem.groups else problem.m


def expected_depth(problem: Problem) -> int:
    """The terms of each sum that are expected to be read. A sum of bools may end at its first true term."""
    return min(problem.k, _SETTLING_TERMS + int(_SPARSE_SHARE * problem.k)) if settles_early(problem) else problem.k


def hopeless(problem: Problem) -> float:
    """Seconds that lose to any real estimate, for a kernel whose own is not worth working out."""
    return 1e-3 + 2e-9 * problem.batch_count * problem.m * problem.n * (problem.k + 4)


def cycles(blocking: CacheBlocking) -> float:
    return MODEL.nanoseconds(demands(blocking)) * 1e-9 * CYCLES_PER_SECOND


def demands(blocking: CacheBlocking) -> Counts:
    """How many of each thing in `MODEL` the product does."""
    problem, counts = blocking.problem, dict.fromkeys(MODEL.in_turn, 0.0)
    m, k = average_rows(problem), max(expected_depth(problem) if blocking.settles else problem.k, 1)
    _count_tiles(counts, blocking, m, k)
    _count_reads(counts, blocking, m, k)
    if settles_early(problem):
        counts["calls"] += _SETTLING_CALLS
    if blocking.sums_in != IN_RESULT:
        _count_stores(counts, blocking, m)
    if blocking.scattered:
        counts["scatter_cycles"] = _scatter_cycles(blocking, blocking.scattered)
    products = problem.batch_count * problem.m / m
    return counts if products == 1 else {name: count * products for name, count in counts.items()}


def _pieces(size: int, unit: int) -> list[tuple[int, int]]:
    """The sizes into which a length is cut, each with its count."""
    return [(piece, count) for piece, count in ((unit, size // unit), (size % unit, 1)) if piece and count]


def _count_tiles(counts: Counts, blocking: CacheBlocking, m: int, k: int) -> None:
    """Adds the micro-kernel's work on the whole tiles and on those at the edges, and the calls to it and to packers."""
    n, steps = blocking.problem.n, ceil_div(k, blocking.arithmetic.group)
    blocks = ceil_div(k, blocking.block_depth) + blocking.settles  # the first block of bools is short
    tile = {"outer": _outer_tile, "dot": _dot_tile, "axpy": _axpy_tile, "decoding": _decoding_tile}[blocking.style]
    # A triangle is half of the tiles, plus those on the diagonal and the mirroring.
    share = min(0.55 + 12 / n, 1) if blocking.is_triangle else 1
    for rows, down in _pieces(m, blocking.tile_rows):
        for columns, across in _pieces(n, blocking.width):
            for name, count in tile(blocking, rows, columns, steps, blocks).items():
                counts[name] += share * down * across * count
    calls_in_block = ceil_div(m, blocking.tile_rows) * (1 + blocking.pack_a) + 1 + blocking.pack_b
    counts["calls"] += blocks * ceil_div(n, blocking.block_columns) * calls_in_block


def _issue_cycles(blocking: CacheBlocking) -> float:
    """The cycles from one multiply-add to the next. Plain integers multiply and add apart, and more slowly if wide."""
    arithmetic = blocking.arithmetic
    if arithmetic.algebra:  # each operation of the step counts, and a core runs about three in a cycle
        return (len(arithmetic.algebra.step(arithmetic.accumulator).nodes) - 3) / 3
    if arithmetic.unit == "plain" and arithmetic.accumulator.kind == "i":
        return arithmetic.accumulator.itemsize / 8 + 0.1
    return 1 / _PORTS


def _outer_tile(blocking: CacheBlocking, rows: int, columns: int, steps: int, blocks: int) -> Counts:
    """A step takes as long as the slowest of its multiply-adds, its loads and the wait for its accumulators."""
    if blocking.is_amx:
        tiles = ceil_div(rows, amx.TILE)
        return {"amx_steps": tiles * ceil_div(steps, amx.TILE), "amx_tiles": tiles * blocks}
    problem, arithmetic = blocking.problem, blocking.arithmetic
    rows, vectors = rows * arithmetic.parts, ceil_div(columns, arithmetic.lanes(blocking.isa))
    step = max(rows * vectors * _issue_cycles(blocking), (rows + vectors + 1) / _PORTS, _LATENCY)
    is_b_in_level2 = problem.n * problem.k * blocking.word > _PAST_LEVEL1
    is_a_far = problem.batch_count * problem.m * problem.k * blocking.word > _PAST_LEVEL2
    is_a_distant = is_a_far and not (blocking.pack_a or problem.a.row_major)
    return {
        "outer_cycles": steps * step,
        "outer_loads": steps * (rows + vectors),
        "waits_for_b": steps * max(1.5 * vectors - step, 0) * is_b_in_level2,  # L2 gives a vector in about 1.5 cycles
        "waits_for_a": steps * max(_DISTANT_STEP_CYCLES - step, 0) * is_a_distant,
        "outer_tiles": blocks,
        "accumulators": blocks * rows * vectors,
    }


def _dot_tile(blocking: CacheBlocking, rows: int, columns: int, steps: int, blocks: int) -> Counts:
    vectors = ceil_div(steps, blocking.arithmetic.lanes(blocking.isa))
    if rows * columns == 1 == blocking.problem.n:  # a lone dot product has a loop of its own, with several accumulators
        return {"lone_dot_vectors": vectors, "dot_tiles": blocks}
    sums = rows * blocking.arithmetic.parts * blocking.width
    fetching = blocking.width * blocking.isa.vector_bytes / _LEVEL2_BYTES_PER_CYCLE
    return {
        "dot_cycles": vectors * max(sums * _issue_cycles(blocking), _LATENCY, fetching),
        "dot_loads": vectors * rows,
        "dot_tiles": blocks,
        "dot_rows": blocks * rows,
    }


def _axpy_tile(blocking: CacheBlocking, rows: int, columns: int, steps: int, blocks: int) -> Counts:
    sweeps = steps // axpy.SWEEP + steps % axpy.SWEEP + 1
    vectors = max(blocking.problem.n / blocking.width, 1.5)  # the vectors of a row share the cost of starting a sweep
    return {
        "axpy_cycles": steps * _issue_cycles(blocking) * rows * blocking.arithmetic.parts,
        "axpy_loads": steps,
        "axpy_rows": sweeps * rows,
        "axpy_sweeps": sweeps / vectors,
    }


def _decoding_tile(blocking: CacheBlocking, rows: int, columns: int, steps: int, blocks: int) -> Counts:
    kernel: Any = blocking.kernel
    cycles = steps * blocking.width / kernel.lanes * kernel.cycles(rows)
    return {"decoding_cycles": cycles, "dot_tiles": blocks, "dot_rows": blocks * rows}


def _count_reads(counts: Counts, blocking: CacheBlocking, m: int, k: int) -> None:
    """Adds the packing of A and B, and the fetches from memory that the arithmetic has to wait for."""
    problem, arithmetic = blocking.problem, blocking.arithmetic
    a, b, n = problem.a, problem.b.transposed(), problem.n
    steps, strips = ceil_div(k, arithmetic.group), ceil_div(m, blocking.tile_rows)
    if blocking.pack_a:
        _count_packing(counts, blocking, a, m, steps, transposes=not (blocking.a_in_panels or runs_along_k(a)))
    if blocking.pack_b:
        _count_packing(counts, blocking, b, n, steps, transposes=runs_along_k(b))
    elif blocking.packs_edge:
        _count_packing(counts, blocking, b, blocking.width, steps, transposes=False)
        counts["partial_vectors"] += steps
    elif blocking.style == "dot" and not b.row_major:
        is_unrolled = elements.can_unroll(b.dtype, arithmetic.lanes(blocking.isa))
        counts["strided_loads" if is_unrolled else "looped_loads"] += strips * n * k
    # An operand that is read in bursts, as a packer reads it, comes from memory while the arithmetic waits.
    is_b_in_bursts = blocking.pack_b or (blocking.style == "dot" and strips > 1)
    b_bytes = b.byte_count if b.coded else n * k * b.dtype.itemsize
    for byte_count in (m * k * a.dtype.itemsize * blocking.pack_a, b_bytes * is_b_in_bursts):
        counts["burst_bytes"] += byte_count * (byte_count * problem.batch_count > _PAST_LEVEL3)
    for matrix in (a, b) if problem.batch[1] > 1 else ():  # a large one that the batch shares is fetched each time
        counts["reread_bytes"] += matrix.byte_count * (not matrix.strides[1] and matrix.byte_count > _PAST_LEVEL2 // 2)


def _count_packing(
    counts: Counts, blocking: CacheBlocking, lines: Matrix, count: int, steps: int, transposes: bool
) -> None:
    """Adds the packing of `count` rows of A, or columns of B, which `lines` holds as its rows."""
    lanes = blocking.arithmetic.lanes(blocking.isa)
    if lines.coded:
        counts["decoded_vectors"] += ceil_div(count, lanes) * lines.shape[3]
        return
    if not (lines.row_major or lines.column_major or lines.encoding):
        counts["gathered_elements"] += count * min(lines.shape[3], steps * blocking.arithmetic.group)
    if not transposes or lines.encoding:
        along_k = runs_along_k(lines)
        vectors = count * ceil_div(steps, lanes) if along_k else steps * ceil_div(count, blocking.a_lanes)
        counts["copied_vectors"] += vectors
        counts["copied_lines"] += count if along_k else steps
    elif steps <= SHALLOW_STEPS and runs_along_k(lines):
        counts["shallow_lines"] += round_up(count, lanes)
    elif count <= lanes // 2 and steps >= lanes and not runs_along_k(lines):  # the same, with the axes swapped
        counts["shallow_lines"] += steps * ceil_div(count * blocking.word, 16)
    else:
        counts["transposed_vectors"] += ceil_div(count, lanes) * round_up(steps, lanes)


def _count_stores(counts: Counts, blocking: CacheBlocking, m: int) -> None:
    """Adds the pass that takes the sums from scratch memory, through the epilogue, to the result."""
    problem, out = blocking.problem, blocking.problem.out
    vectors = m * ceil_div(problem.n, blocking.arithmetic.lanes(blocking.isa))
    counts["calls"] += ceil_div(m, blocking.tile_rows)
    counts["stored_rows"] += m
    counts["epilogue_operations"] += vectors * len(problem.epilogue.nodes)
    if not (out.row_major or out.scatter or out.reduction):  # each element is stored alone
        counts["strided_vectors"] += vectors
        counts["strided_stores"] += m * problem.n
        is_far = problem.batch_count * problem.m * problem.n * blocking.word > _PAST_LEVEL2
        counts["far_strided_stores"] += m * problem.n * is_far


def _scatter_cycles(blocking: CacheBlocking, problem: Problem) -> float:
    """The cycles for moving the blocks of scattered matrices to and from compact buffers."""
    (a, b), (m, n, k) = blocking.buffers, problem.sizes[2:]
    total = m * k * a.cycles * (1 if blocking.pack_a else ceil_div(n, blocking.block_columns)) + n * k * b.cycles
    for matrix in problem.matrices[OUT:]:
        if shuttle := Access.of(matrix, blocking.isa, is_read=True).shuttle:
            total += m * n * shuttle.cycles(matrix, min(blocking.chunk_rows, m), min(blocking.block_columns, n))
    return total
