"""The family for memory-bound products: those with few rows or columns, batches of tiny matrices, and K = 0.

Its kernel, templates/direct.c, stages no tiles in workgroup memory. Each thread keeps a *patch* of rows x columns sums
in registers, and loads A and B straight from global memory, `depth` elements of K in each *step*. When there are too
few patches to fill the GPU, `k_lanes` threads (the *lanes*) share each patch and divide K between them. With K = 0 only
the epilogue runs, which makes this the kernel for copies, transposes and conversions too.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anygemm.core.encoding import LINES, PAIR
from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import Demands
from anygemm.generators.gpu import GpuDevice, GpuLaunch
from anygemm.generators.simt.base import CORE_REGISTERS, SimtFamily, k_share
from anygemm.generators.simt.limits import workgroup_refusal
from anygemm.generators.simt.source import Kernel
from anygemm.generators.simt.views import Chunk, runs_along_rows, widest_chunk, words_in_pair
from anygemm.support.sizes import ceil_div, power_of_two_above

_LINE = 128  # the bytes in an L1 cache line. L1 serves a warp one line in each cycle.
_L2_BYTES = 40e6  # about the L2 cache of a recent large GPU
_THIN = 32  # a product is thin if M, N or K is at most this, which leaves a tiled kernel little to reuse


@dataclass(frozen=True)
class Patch:
    """A configuration of the direct kernel."""

    rows: int  # a thread computes rows x columns results
    columns: int
    depth: int  # the elements of K that a thread loads in one step
    k_lanes: int = 1  # the threads that share a patch, each summing a part of K
    split_k: int = 1

    @property
    def step(self) -> int:
        """The elements of K that a patch's threads consume together in one trip of the main loop."""
        return self.depth * self.k_lanes


class Direct(SimtFamily[Patch]):
    idea = "register patches straight from global memory, for few rows or columns, tiny matrices and copies"
    config_type = Patch
    features = frozenset(
        {
            Feature.CODES,
            Feature.SCATTER,
            Feature.NO_DEPTH,
            Feature.COMPLEX,
            Feature.SYMMETRY,
            Feature.ALGEBRA,
            Feature.COMMON_BITS,
        }
    )

    def __init__(self, device: GpuDevice) -> None:
        super().__init__(device, "direct")

    def limitation(self, problem: Problem) -> str | None:
        if refusal := super().limitation(problem):
            return refusal
        return None if any(self.configs(problem)) else self.config_refusal(problem, Patch(1, 1, 1))

    def config_refusal(self, problem: Problem, config: Patch) -> str | None:
        sides = (config.rows, config.columns, config.depth)
        if any(side < 1 or side & (side - 1) for side in sides) or max(*sides[:2], config.depth // 2) > 32:
            return "rows, columns and depth must be powers of two, from 1 to 32, 32 and 64"
        if config.k_lanes not in (1, 4, 8, 16, 32, 64, 128, 256, 512):
            return "k_lanes must be 1, or a power of two from 4 to 512"
        return self._size_refusal(problem, config) or self.split_refusal(problem, config.split_k, config.step)

    def _size_refusal(self, problem: Problem, config: Patch) -> str | None:
        """Returns why a patch does not fit in registers or workgroup memory, or None if it fits.

        A thread may use 64 registers for its sums and 128 for one step's loads, which leaves room for its addresses.
        """
        words = problem.accumulator.itemsize // 4
        if config.rows * config.columns * (words if problem.k else 1) > 64:
            return f"{config.rows} x {config.columns} sums of {problem.accumulator} do not fit in registers"
        if problem.k and sum(self._staged_words(problem, config)) > 128:
            return "that depth does not fit in registers"
        threads = self._threads(problem, config)
        shared = config.rows * config.columns * (threads + 1) * 4 * words * (config.k_lanes > 1)  # the array `shares`
        return workgroup_refusal(self.device, max(threads, config.k_lanes), shared)

    def configs(self, problem: Problem) -> Iterator[Patch]:
        if problem.k == 0:
            yield self._copying_patch(problem)
            return
        words = problem.accumulator.itemsize // 4
        # If there is no thin patch, use 4 x 8 sums, or 4 x 4 of a wide type.
        general = Patch(4 if problem.m > 1 else 1, max(8 // words, 4) if problem.n > 1 else 1, 2)
        for patch in dict.fromkeys(self._thin_patches(problem)) or [general]:
            if not self._size_refusal(problem, patch):
                options = self.splits_to_try(problem, self._group_count(problem, patch), patch.step)
                # Lanes divide K more cheaply than split-K's second launch, so a GPU tries split-K only with many lanes.
                for splits in options if patch.k_lanes >= 32 or self.device.emulated else options[:1]:
                    yield Patch(patch.rows, patch.columns, patch.depth, patch.k_lanes, splits)

    def work(self, problem: Problem, config: Patch) -> Demands:
        """Returns the busiest core's demands, which `MODEL` in base.py describes.

        The constants in the counts of issue slots and registers are empirical allowances for addresses and control
        flow. A warp has 32 threads, and a core has 4 schedulers and holds at most 2048 threads.
        """
        if self.device.emulated:
            return self.emulated_work(problem, self._group_count(problem, config) * config.split_k, 0.5)
        sums, threads = config.rows * config.columns, self._threads(problem, config)
        per_core = ceil_div(self._group_count(problem, config) * config.split_k, self.device.cores)
        warps = per_core * threads // 32
        steps = ceil_div(k_share(problem, config.split_k), config.step)
        staged = self._staged_words(problem, config)
        loads, lines, fetched = map(sum, zip(*self._traffic(problem, config), strict=True))
        decoded = sum(side * config.depth * _decoding_slots(matrix) for side, matrix in _sides(problem, config))
        # A warp's issue slots for one step, and then for its ending: combining the lanes' sums, the epilogue and the
        # stores.
        slots = config.depth * sums * self.multiply_add_slots(problem) + decoded + 5 * loads + 10
        ending = (
            150 + sums * (3 + len(problem.epilogue.nodes)) + (config.k_lanes > 1) * 3 * max(sums, _gatherers(config))
        )
        registers = sums * problem.accumulator.itemsize // 4 + sum(staged) + 40
        # The steps that run one after another: a workgroup's steps times the waves of resident workgroups.
        lone_steps = steps * ceil_div(per_core, max(min(CORE_REGISTERS // registers, 2048) // threads, 1))
        # A thread stores `run` results at once, and a warp stores `side_by_side` contiguous bytes. Stores cost more if
        # those bytes do not fill a 32-byte sector.
        run = widest_chunk(problem.out, (1, config.columns))[1] if config.k_lanes == 1 else 1
        side_by_side = min(ceil_div(problem.n, config.columns), 32) * run * problem.out.dtype.itemsize
        stores = sums / run / config.k_lanes * max(32 / side_by_side, 1) ** 0.5
        # With few patches across, each of a warp's stores is spread over several rows.
        stored_rows = (sums > run) * sums / run / config.k_lanes * max(32 / ceil_div(problem.n, config.columns), 1)
        cycle = 1e9 / self.device.clock
        return {
            "shares": config.k_lanes > 1,
            "code": slots * cycle,
            "decoding_code": bool(problem.b.coded) * slots * cycle,
            "first_ending": ending * cycle,
            "issue": warps / 4 * steps * slots * cycle,
            "ending": warps / 4 * ending * cycle,
            "lines": warps * steps * lines * cycle,  # L1 serves one line in each cycle
            "stores": warps * stores * cycle,
            "stored_rows": warps * stored_rows * cycle,
            "fetched": per_core * steps * fetched * self.device.cores * 1e9 / self.device.bandwidth,
            "decoding": bool(problem.b.coded) * (warps / 4 * steps * decoded) * cycle,
            "rereads": (min(problem.m, problem.n) > 8) * warps * steps * lines * cycle,
            "bank_conflicts": lone_steps * threads / 32 * sum(self._bank_conflicts(problem, config)) * cycle,
            "short_reads": sum(self._short_reads(problem, config)) * 1e9 / self.device.bandwidth,
            "repeated_reads": self._repeated_reads(problem, config) * 1e9 / self.device.bandwidth,
            "straddled": sum(self._straddled(problem, config)) * 1e9 / self.device.bandwidth,
            "steps": lone_steps,
            "lone_issue": lone_steps * slots * cycle,
        }

    def launch(self, kernel: Kernel, config: Patch) -> GpuLaunch:
        problem, rows, columns = kernel.problem, config.rows, config.columns
        # Lanes that share a patch store single results. A run is the longest vector that any matrix has along an axis.
        views = kernel.bind_result((rows, columns) if config.k_lanes == 1 else (1, 1))
        row_run, column_run = (max(view.chunk[axis] for view in views) for axis in (0, 1))
        k_run = 1
        if problem.k:
            a, b = kernel.bind_factors((rows, config.depth), (columns, config.depth))
            row_run, column_run = max(row_run, a.chunk[0]), max(column_run, b.chunk[0])
            k_run = max(a.chunk[1], b.chunk[1])
        band = self._band(problem, config)
        band_count, column_lanes = ceil_div(problem.m, rows * band), ceil_div(problem.n, columns)
        patch_count = problem.batch_count * band_count * band * column_lanes
        kernel.sizes |= {"band_count": band_count, "column_lanes": column_lanes, "patch_count": patch_count}
        threads = self._threads(problem, config)
        sharing = f", each shared by {config.k_lanes} threads" * (config.k_lanes > 1)
        return kernel.launch(
            "direct.c",
            f"{patch_count} patches of {rows}x{columns}{sharing}" if problem.k else "the epilogue alone, as K is 0",
            self._group_count(problem, config),
            threads,
            rows=rows,
            columns=columns,
            depth=config.depth if problem.k else 0,
            k_lanes=config.k_lanes,
            gatherers=_gatherers(config),
            along_k=_lanes_follow_k(problem),
            band=band,
            row_run=row_run,
            column_run=column_run,
            k_run=k_run,
        )

    def _thin_patches(self, problem: Problem) -> Iterator[Patch]:
        """Yields the patches worth estimating for a thin product, perhaps with repeats. A CPU driver gets none.

        The numbers here are empirical. A larger or deeper patch keeps more loads in flight, but its registers leave
        room for fewer threads.
        """
        words = problem.accumulator.itemsize // 4
        if self.device.emulated or min(problem.m, problem.n, problem.k) > _THIN:
            return
        if _reads_pairs(problem):
            rows = min(power_of_two_above(problem.m), 8 // problem.a.dtype.itemsize)
            for columns, depth, k_lanes in itertools.product((1, 2, 4), (PAIR, 2 * PAIR), (1, 8, 16, 32, 64)):
                patch = Patch(rows, columns, depth, k_lanes)
                if patch.step <= problem.k and sum(self._staged_words(problem, patch)) <= 80:
                    yield patch
            return
        # Each lane should have about 8 elements of K or more, or 4 if a few results leave most of the cores idle.
        has_few_results = problem.batch_count * problem.m * problem.n <= 4 * self.device.cores
        most_lanes = power_of_two_above(problem.k) // (4 if has_few_results else 8)
        lane_counts = [1, *(count for count in (8, 32, 128) if count <= most_lanes)]
        lane_counts += [512] * (most_lanes >= 1024 and has_few_results)
        # In an outer product of wide types, a patch needs many results to repay its addresses and its single loads.
        if problem.k <= 2 and words > 1 and problem.m > 1:
            for rows, columns in ((2, 16 // words), (2, 32 // words), (4, 16 // words)):
                if columns <= problem.n:
                    yield Patch(rows, columns, problem.k)
        for rows, columns in itertools.product(_patch_sides(problem.a), _patch_sides(problem.b.transposed())):
            for k_lanes in lane_counts * (rows * columns * words <= 32):
                patch = Patch(rows, columns, min(power_of_two_above(ceil_div(problem.k, k_lanes)), 32), k_lanes)
                # Limit a step to 48 registers of loads and 512 multiply-adds.
                while patch.depth > 1 and (
                    sum(self._staged_words(problem, patch)) > 48 or patch.depth * rows * columns > 512
                ):
                    patch = replace(patch, depth=patch.depth // 2)
                yield patch

    def _copying_patch(self, problem: Problem) -> Patch:
        """Returns the patch for K = 0, which has enough loads in flight to keep memory busy.

        A patch is usually 4 rows of one 16-byte vector each. If an operand is column-major, the patch is a square that
        the thread transposes in its registers.
        """
        itemsize = min(matrix.dtype.itemsize for matrix in (problem.out, *problem.operands))
        side = 8 if itemsize < 4 else 4 if itemsize < 16 else 2
        rows, columns = (side, side) if _is_transposing(problem) else (4, max(16 // itemsize, 2))
        if self.device.emulated or len(problem.operands) > 2:
            rows, columns = 1, 4
        if problem.m < rows:
            rows = 1
        return Patch(rows, min(columns, power_of_two_above(problem.n)), 1)

    def _threads(self, problem: Problem, config: Patch) -> int:
        """Returns the threads in a workgroup: a power of two, and at least 128 if the device allows.

        If neighbouring threads take different patches, a workgroup with many lanes has few patches, and it needs more
        threads to span a cache line. With quantised weights it has a patch for each of a panel's 16 lines, up to 512
        threads.
        """
        wide = config.k_lanes > 16 and not _lanes_follow_k(problem)
        least = min(LINES * config.k_lanes, 512) if _reads_pairs(problem) else 256 * wide
        return min(max(least, 128, config.k_lanes), power_of_two_above(self.device.max_threads + 1) // 2)

    @staticmethod
    def _band(problem: Problem, config: Patch) -> int:
        """Returns how many patches are numbered down a column before the numbering moves along the row.

        A transposing copy uses bands of 4, so that a warp touches neighbouring addresses along both axes.
        """
        return 4 if problem.k == 0 and _is_transposing(problem) and problem.m >= 4 * config.rows else 1

    def _group_count(self, problem: Problem, config: Patch) -> int:
        """Returns the number of workgroups for one split of K."""
        band = self._band(problem, config)
        patches = ceil_div(problem.m, config.rows * band) * band * ceil_div(problem.n, config.columns)
        return ceil_div(problem.batch_count * patches * config.k_lanes, self._threads(problem, config))

    @staticmethod
    def _staged_words(problem: Problem, config: Patch) -> list[int]:
        """Returns the registers that one step's loads fill, for A and for B."""
        chunks = [
            (side, matrix, widest_chunk(matrix, (side, config.depth))) for side, matrix in _sides(problem, config)
        ]
        return [
            side * config.depth // (rows * run) * _words_in(matrix, rows * run) for side, matrix, (rows, run) in chunks
        ]

    def _traffic(self, problem: Problem, config: Patch) -> Iterator[tuple[float, float, float]]:
        """Yields three counts for one step of A, and then of B.

        The counts are a thread's loads, the L1 lines that a warp reads, and the bytes that a workgroup fetches from L2.
        A short or strided read is charged for up to a whole 32-byte sector, or two sectors if it runs across K.
        """
        group = self._extents(problem, config, self._threads(problem, config))
        for index, (side, matrix) in enumerate(_sides(problem, config)):
            (rows, run), itemsize = widest_chunk(matrix, (side, config.depth)), matrix.dtype.itemsize
            loads = side * config.depth // (rows * run)
            if matrix.coding:  # each load of a warp touches two panels, and so two cache lines
                loads *= words_in_pair(matrix.coding) if run > 1 else 1 + len(matrix.coding.fields)
                yield loads, 2 * loads, group[index] * group[2] * side * config.depth * matrix.coding.bits / 8
                continue
            # L1 serves a warp's vector load in parts, each for as many threads as fill one line.
            together = min(_LINE // (rows * run * itemsize), 32)
            part = self._extents(problem, config, together)
            if _is_interleaved_dots(problem):
                yield loads, loads * 32 / together * part[2], group[2] * config.depth * max(group[3] * itemsize, 64)
                continue
            if runs_along_rows(matrix):
                spacing = min(abs(matrix.strides[3]), _LINE)
                lines = part[index] * min(abs(matrix.strides[2]) / _LINE, 1)
                lines = max(lines, part[2] * spacing / _LINE)
                row_bytes = group[2] * config.depth * max(min(spacing, 32), itemsize)
                fetched = group[index] * side * max(row_bytes, min(32, problem.k * itemsize))
            else:
                lines = part[2]
                line_bytes = max(group[index] * side * itemsize, min(64, abs(matrix.strides[3])))
                fetched = group[2] * config.depth * line_bytes
            yield loads, loads * 32 / together * max(lines, 1) * part[3], fetched * group[3]

    def _bank_conflicts(self, problem: Problem, config: Patch) -> Iterator[float]:
        """Yields the cycles for which a warp's loads of one step occupy L1's busiest bank, for each plain factor.

        Threads whose addresses lie a multiple of a cache line apart read the same bank, one after another.
        """
        factors = list(_plain_factors(problem, config))
        for index, side, matrix, (rows, run) in factors:
            together = min(_LINE // (rows * run * matrix.dtype.itemsize), 32)
            part = self._extents(problem, config, together)
            if runs_along_rows(matrix):
                lines, stride = part[index], matrix.strides[2]
            else:  # neighbouring lanes lie one vector of the other factor apart
                lines, stride = part[2], matrix.strides[3] * max(chunk[1] for *_, chunk in factors)
            loads = side * config.depth // (rows * run) * 32 / together
            yield loads * max(lines * math.gcd(stride, _LINE) / _LINE, 1) * part[3]

    def _short_reads(self, problem: Problem, config: Patch) -> Iterator[float]:
        """Yields the bytes of each plain factor's cache lines that a workgroup touches in a step, but does not use."""
        group = self._extents(problem, config, self._threads(problem, config))
        for index, side, matrix, (rows, _) in _plain_factors(problem, config):
            row_stride, k_stride = map(abs, matrix.strides[2:])
            if runs_along_rows(matrix):
                piece, pitch = group[2] * config.depth * k_stride, row_stride
            elif group[index] * side < matrix.shape[2]:
                piece, pitch = group[index] * rows * row_stride, k_stride
            else:
                continue
            yield matrix.byte_count * max(min(pitch, _LINE) / max(piece, 1) - 1, 0)

    def _repeated_reads(self, problem: Problem, config: Patch) -> float:
        """Returns the bytes of B that memory sends again, for each row of workgroups that finds them gone from L2."""
        patch_rows = self._extents(problem, config, self._threads(problem, config))[0]
        b_bytes, passes = problem.b.byte_count, ceil_div(problem.m, config.rows * patch_rows)
        return (passes - 1) * b_bytes * min(b_bytes / problem.batch_count / _L2_BYTES, 1) ** 2

    def _straddled(self, problem: Problem, config: Patch) -> Iterator[float]:
        """Yields the bytes that memory sends in vain, for each factor that is contiguous across K rather than along it.

        If a workgroup reads only a piece of each contiguous column, an unaligned piece straddles an extra 32-byte
        sector.
        """
        group = self._extents(problem, config, self._threads(problem, config))
        for index, (side, matrix) in enumerate(_sides(problem, config)):
            if not (matrix.coded or runs_along_rows(matrix)) and group[index] * side < matrix.shape[2]:
                piece = group[index] * side * matrix.dtype.itemsize
                yield matrix.byte_count * (32 - math.gcd(32, matrix.strides[3])) / max(piece, 32)

    def _extents(self, problem: Problem, config: Patch, threads: int) -> tuple[int, int, int, int]:
        """Returns how many patch rows, patch columns, lanes and products `threads` consecutive threads cover."""
        if _lanes_follow_k(problem):
            patches = max(threads // config.k_lanes, 1)
        else:
            patches = min(self._threads(problem, config) // config.k_lanes, threads)
        columns = min(patches, ceil_div(problem.n, config.columns))
        rows = min(ceil_div(patches, columns), ceil_div(problem.m, config.rows))
        return rows, columns, threads // patches, min(ceil_div(patches, rows * columns), problem.batch_count)


def _reads_pairs(problem: Problem) -> bool:
    """Returns whether B is quantised and K is a multiple of 32, so that a thread can load whole pairs of slabs."""
    return bool(problem.b.coded) and problem.k % PAIR == 0


def _words_in(matrix: Matrix, chunk: int) -> int:
    """Returns the registers that hold a chunk of `chunk` elements."""
    if matrix.coding:
        return words_in_pair(matrix.coding) if chunk > 1 else 1
    return max(chunk * matrix.dtype.itemsize // 4, 1)


def _decoding_slots(matrix: Matrix) -> int:
    """Estimates the issue slots that converting one element takes.

    A quantised weight takes 4 as part of a pair of slabs, and 20 alone, and 2 more with a table. A type narrower than
    32 bits takes 1.
    """
    if not matrix.coding:
        return matrix.dtype.itemsize < 4
    return (4 if matrix.shape[3] % PAIR == 0 else 20) + 2 * bool(matrix.coding.levels)


def _gatherers(config: Patch) -> int:
    """Returns how many partial sums one thread adds to finish a result.

    There is one from each lane, unless there are over 128 lanes. A first pass then reduces their sums to 32.
    """
    return 32 if config.k_lanes > 128 else config.k_lanes


def _sides(problem: Problem, config: Patch) -> tuple[tuple[int, Matrix], ...]:
    """Returns A and the transpose of B, each with the number of its rows that a patch reads."""
    return (config.rows, problem.a), (config.columns, problem.b.transposed())


def _plain_factors(problem: Problem, config: Patch) -> Iterator[tuple[int, int, Matrix, Chunk]]:
    """Yields the index, the patch's side, the matrix and the chunk of each factor that is read row by row as it is."""
    for index, (side, matrix) in enumerate(_sides(problem, config)):
        if problem.k and not matrix.coded and not _is_interleaved_dots(problem):
            yield index, side, matrix, widest_chunk(matrix, (side, config.depth))


def _patch_sides(matrix: Matrix) -> set[int]:
    """Returns the numbers of rows that a patch might read from `matrix`, which is A or the transpose of B.

    If K is the contiguous axis the choices are 1, 4 and 8, and otherwise they are whole vectors of rows, or one row
    where no vector can be loaded. A matrix with few rows gets smaller choices.
    """
    rows, k = matrix.shape[2:]
    # Two long rows use the kernel that is compiled for four, which is no slower as memory sets the pace.
    if rows == 1 or (rows == 2 and k <= _THIN):
        return {rows}
    rows, itemsize = max(rows, 4), matrix.dtype.itemsize
    sides = {1, 4, 8} if runs_along_rows(matrix) else {max(8 // itemsize, 4), min(16 // itemsize, 8)}
    if widest_chunk(matrix, (4, 1)) == (1, 1):
        sides.add(1)
    return {min(side, power_of_two_above(rows)) for side in sides}


def _is_interleaved_dots(problem: Problem) -> bool:
    """Returns whether the problem is a batch of dot products whose contiguous axis is the batch.

    The sums of squares of a row-major matrix's columns are an example. There must be at least a warp's worth.
    """
    are_interleaved = all(abs(each.strides[1]) == each.dtype.itemsize for each in (problem.a, problem.b))
    return problem.m == problem.n == 1 and problem.batch[1] >= 32 and are_interleaved


def _lanes_follow_k(problem: Problem) -> bool:
    """Returns whether neighbouring threads are lanes of one patch, rather than working on neighbouring patches.

    They are lanes if K is the contiguous axis of the larger factor, so that its loads coalesce.
    """
    if problem.b.coded or _is_interleaved_dots(problem):
        return False
    return runs_along_rows(problem.a if problem.m > problem.n else problem.b.transposed())


def _is_transposing(problem: Problem) -> bool:
    """Returns whether an epilogue operand is laid out down its columns, rather than along its rows."""
    return any(operand.strides[3] and not runs_along_rows(operand) for operand in problem.operands)
