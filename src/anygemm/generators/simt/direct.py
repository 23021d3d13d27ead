"""The kernel for products that memory limits, templates/direct.c: few rows or columns, tiny matrices, and K = 0."""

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
from anygemm.generators.simt.views import runs_along_rows, widest_chunk, words_in_pair
from anygemm.support.sizes import ceil_div, power_of_two_above

_LINE = 128  # bytes: the cache serves a warp one of these in a cycle
_THIN = 32  # a side up to this leaves tiles too little to share


@dataclass(frozen=True)
class Patch:
    rows: int  # of each thread's results
    columns: int
    depth: int  # elements of K that a thread loads at once
    k_lanes: int = 1  # threads that share a patch
    split_k: int = 1

    @property
    def step(self) -> int:
        """How far along K one trip of the loop goes."""
        return self.depth * self.k_lanes


class Direct(SimtFamily[Patch]):
    idea = "register patches straight from global memory, for few rows or columns, tiny matrices and copies"
    config_type = Patch
    features = frozenset({Feature.CODES, Feature.SCATTER, Feature.NO_DEPTH, Feature.COMPLEX, Feature.SYMMETRY})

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
        words = problem.accumulator.itemsize // 4
        if config.rows * config.columns * (words if problem.k else 1) > 64:
            return f"{config.rows} x {config.columns} sums of {problem.accumulator} do not fit in registers"
        if problem.k and sum(self._staged_words(problem, config)) > 128:
            return "that depth does not fit in registers"
        threads = self._threads(problem, config)
        shared = config.rows * config.columns * (threads + 1) * 4 * words * (config.k_lanes > 1)
        return workgroup_refusal(self.device, max(threads, config.k_lanes), shared)

    def configs(self, problem: Problem) -> Iterator[Patch]:
        if problem.k == 0:
            yield self._copying_patch(problem)
            return
        words = problem.accumulator.itemsize // 4
        general = Patch(4 if problem.m > 1 else 1, max(8 // words, 4) if problem.n > 1 else 1, 2)
        for patch in dict.fromkeys(self._thin_patches(problem)) or [general]:
            if not self._size_refusal(problem, patch):
                options = self.splits_to_try(problem, self._group_count(problem, patch), patch.step)
                # Sharing K within a workgroup is cheaper than a second launch, so that comes first.
                for splits in options if patch.k_lanes >= 32 or self.device.emulated else options[:1]:
                    yield Patch(patch.rows, patch.columns, patch.depth, patch.k_lanes, splits)

    def work(self, problem: Problem, config: Patch) -> Demands:
        if self.device.emulated:
            return self.emulated_work(problem, self._group_count(problem, config) * config.split_k, 0.5)
        sums, threads = config.rows * config.columns, self._threads(problem, config)
        per_core = ceil_div(self._group_count(problem, config) * config.split_k, self.device.cores)
        warps = per_core * threads // 32
        steps = ceil_div(k_share(problem, config.split_k), config.step)
        staged = self._staged_words(problem, config)
        loads, lines, fetched = map(sum, zip(*self._traffic(problem, config), strict=True))
        decoded = sum(side * config.depth * _decoding_slots(matrix) for side, matrix in _sides(problem, config))
        slots = config.depth * sums * self.multiply_add_slots(problem.accumulator) + decoded + 5 * loads + 10
        ending = (
            150 + sums * (3 + len(problem.epilogue.nodes)) + (config.k_lanes > 1) * 3 * max(sums, _gatherers(config))
        )
        registers = sums * problem.accumulator.itemsize // 4 + sum(staged) + 40
        lone_steps = steps * ceil_div(per_core, max(min(CORE_REGISTERS // registers, 2048) // threads, 1))
        run = widest_chunk(problem.out, (1, config.columns))[1] if config.k_lanes == 1 else 1
        side_by_side = min(ceil_div(problem.n, config.columns), 32) * run * problem.out.dtype.itemsize
        stores = sums / run / config.k_lanes * max(32 / side_by_side, 1) ** 0.5  # dearer if they fill no sector
        cycle = 1e9 / self.device.clock
        return {
            "shares": config.k_lanes > 1,
            "code": slots * cycle,
            "first_ending": ending * cycle,
            "issue": warps / 4 * steps * slots * cycle,
            "ending": warps / 4 * ending * cycle,
            "lines": warps * steps * lines * cycle,  # the L1 cache's turns
            "stores": warps * stores * cycle,
            "fetched": per_core * steps * fetched * self.device.cores * 1e9 / self.device.bandwidth,
            "decoding": bool(problem.b.coded) * (warps / 4 * steps * decoded) * cycle,
            "rereads": (min(problem.m, problem.n) > 8) * warps * steps * lines * cycle,
            "straddled": sum(self._straddled(problem, config)) * 1e9 / self.device.bandwidth,
            "steps": lone_steps,
            "lone_issue": lone_steps * slots * cycle,
        }

    def launch(self, kernel: Kernel, config: Patch) -> GpuLaunch:
        problem, rows, columns = kernel.problem, config.rows, config.columns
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
        words = problem.accumulator.itemsize // 4
        if self.device.emulated or min(problem.m, problem.n, problem.k) > _THIN:
            return
        if _reads_pairs(problem):
            rows = min(power_of_two_above(problem.m), 8 // problem.a.dtype.itemsize)
            for columns, depth, k_lanes in itertools.product((1, 2, 4), (PAIR, 2 * PAIR), (1, 8, 16, 32)):
                patch = Patch(rows, columns, depth, k_lanes)
                if patch.step <= problem.k and sum(self._staged_words(problem, patch)) <= 80:
                    yield patch
            return
        most_lanes = power_of_two_above(problem.k) // 8
        lane_counts = [1, *(count for count in (8, 32, 128) if count <= most_lanes)]
        lane_counts += [512] * (
            most_lanes >= 512 and problem.batch_count * problem.m * problem.n <= 4 * self.device.cores
        )
        for rows, columns in itertools.product(_patch_sides(problem.a), _patch_sides(problem.b.transposed())):
            for k_lanes in lane_counts * (rows * columns * words <= 32):
                patch = Patch(rows, columns, min(power_of_two_above(ceil_div(problem.k, k_lanes)), 32), k_lanes)
                while patch.depth > 1 and (
                    sum(self._staged_words(problem, patch)) > 48 or patch.depth * rows * columns > 512
                ):
                    patch = replace(patch, depth=patch.depth // 2)
                yield patch

    def _copying_patch(self, problem: Problem) -> Patch:
        """Enough loads to keep memory busy. Where a source runs down the columns, a square is turned in registers."""
        itemsize = min(matrix.dtype.itemsize for matrix in (problem.out, *problem.operands))
        side = 8 if itemsize < 4 else 4 if itemsize < 16 else 2
        rows, columns = (side, side) if _is_transposing(problem) else (4, max(16 // itemsize, 2))
        if self.device.emulated or len(problem.operands) > 2:
            rows, columns = 1, 4
        if problem.m < rows:
            rows = 1
        return Patch(rows, min(columns, power_of_two_above(problem.n)), 1)

    def _threads(self, problem: Problem, config: Patch) -> int:
        wide = config.k_lanes > 16 and not _lanes_follow_k(problem)  # then it takes more to span a cache line
        least = min(LINES * config.k_lanes, 512) if _reads_pairs(problem) else 256 * wide
        return min(max(least, 128, config.k_lanes), power_of_two_above(self.device.max_threads + 1) // 2)

    @staticmethod
    def _band(problem: Problem, config: Patch) -> int:
        return 4 if problem.k == 0 and _is_transposing(problem) and problem.m >= 4 * config.rows else 1

    def _group_count(self, problem: Problem, config: Patch) -> int:
        band = self._band(problem, config)
        patches = ceil_div(problem.m, config.rows * band) * band * ceil_div(problem.n, config.columns)
        return ceil_div(problem.batch_count * patches * config.k_lanes, self._threads(problem, config))

    @staticmethod
    def _staged_words(problem: Problem, config: Patch) -> list[int]:
        """The registers that one step's loads of A and of B fill."""
        chunks = [
            (side, matrix, widest_chunk(matrix, (side, config.depth))) for side, matrix in _sides(problem, config)
        ]
        return [
            side * config.depth // (rows * run) * _words_in(matrix, rows * run) for side, matrix, (rows, run) in chunks
        ]

    def _traffic(self, problem: Problem, config: Patch) -> Iterator[tuple[float, float, float]]:
        """For A and for B in one step: a thread's loads, a warp's cache lines, and a workgroup's bytes from L2."""
        group = self._extents(problem, config, self._threads(problem, config))
        for index, (side, matrix) in enumerate(_sides(problem, config)):
            (rows, run), itemsize = widest_chunk(matrix, (side, config.depth)), matrix.dtype.itemsize
            loads = side * config.depth // (rows * run)
            if matrix.coding:  # a warp's words lie in the rows of two panels
                loads *= words_in_pair(matrix.coding) if run > 1 else 1 + len(matrix.coding.fields)
                yield loads, 2 * loads, group[index] * group[2] * side * config.depth * matrix.coding.bits / 8
                continue
            together = min(_LINE // (rows * run * itemsize), 32)  # a warp's wide load is served in parts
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

    def _straddled(self, problem: Problem, config: Patch) -> Iterator[float]:
        """The bytes that memory sends in vain, where a workgroup reads short, unaligned pieces of columns."""
        group = self._extents(problem, config, self._threads(problem, config))
        for index, (side, matrix) in enumerate(_sides(problem, config)):
            if not (matrix.coded or runs_along_rows(matrix)) and group[index] * side < matrix.shape[2]:
                piece = group[index] * side * matrix.dtype.itemsize
                yield matrix.byte_count * (32 - math.gcd(32, matrix.strides[3])) / max(piece, 32)

    def _extents(self, problem: Problem, config: Patch, threads: int) -> tuple[int, int, int, int]:
        """How many row lanes, column lanes, lanes of K and products so many consecutive threads cover."""
        if _lanes_follow_k(problem):
            patches = max(threads // config.k_lanes, 1)
        else:
            patches = min(self._threads(problem, config) // config.k_lanes, threads)
        columns = min(patches, ceil_div(problem.n, config.columns))
        rows = min(ceil_div(patches, columns), ceil_div(problem.m, config.rows))
        return rows, columns, threads // patches, min(ceil_div(patches, rows * columns), problem.batch_count)


def _reads_pairs(problem: Problem) -> bool:
    """Whether B is quantised, in whole pairs of slabs."""
    return bool(problem.b.coded) and problem.k % PAIR == 0


def _words_in(matrix: Matrix, chunk: int) -> int:
    if matrix.coding:
        return words_in_pair(matrix.coding) if chunk > 1 else 1
    return max(chunk * matrix.dtype.itemsize // 4, 1)


def _decoding_slots(matrix: Matrix) -> int:
    return (4 if matrix.shape[3] % PAIR == 0 else 20) if matrix.coded else matrix.dtype.itemsize < 4


def _gatherers(config: Patch) -> int:
    """The lanes whose shares one thread adds up. Of very many, these first add up those of the others."""
    return 32 if config.k_lanes > 128 else config.k_lanes


def _sides(problem: Problem, config: Patch) -> tuple[tuple[int, Matrix], ...]:
    return (config.rows, problem.a), (config.columns, problem.b.transposed())


def _patch_sides(matrix: Matrix) -> set[int]:
    """For A, or B transposed: all of a few rows, or else one row, a few, or a whole vector of them."""
    rows, k = matrix.shape[2:]
    if rows == 1 or (rows == 2 and k <= _THIN):  # two long rows share the kernel for four, as memory sets its pace
        return {rows}
    rows, itemsize = max(rows, 4), matrix.dtype.itemsize
    sides = {1, 4, 8} if runs_along_rows(matrix) else {max(8 // itemsize, 4), min(16 // itemsize, 8)}
    return {min(side, power_of_two_above(rows)) for side in sides}


def _is_interleaved_dots(problem: Problem) -> bool:
    """Whether it is a batch of dot products, such as those of columns, whose elements are interleaved."""
    are_interleaved = all(abs(each.strides[1]) == each.dtype.itemsize for each in (problem.a, problem.b))
    return problem.m == problem.n == 1 and problem.batch[1] >= 32 and are_interleaved


def _lanes_follow_k(problem: Problem) -> bool:
    """Whether K is the contiguous axis of the larger factor."""
    if problem.b.coded or _is_interleaved_dots(problem):
        return False
    return runs_along_rows(problem.a if problem.m > problem.n else problem.b.transposed())


def _is_transposing(problem: Problem) -> bool:
    return any(operand.strides[3] and not runs_along_rows(operand) for operand in problem.operands)
