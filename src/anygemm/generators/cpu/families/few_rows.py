"""`cpu.dot` and `cpu.axpy` are the families for products in which A has very few rows.

Such a product spends its time reading B, so both families read B in place and never pack it. A product in which B has
very few columns is transposed first. The two micro-kernels differ in the direction of their vectors:

    family      vectors run along   B is best      the sums are held in
    cpu.dot     K                   column-major   registers, as a tile of up to 4 x 4 (`microkernels/dot.py`)
    cpu.axpy    N                   row-major      L1, as one or two rows of NC (`microkernels/axpy.py`)

`cpu.dot` can read a B with any strides, but `cpu.axpy` needs contiguous rows. The thresholds here are empirical.
"""

from collections.abc import Iterator

from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families import cost
from anygemm.generators.cpu.families.loop_family import (
    LEVEL1_BYTES,
    LoopConfig,
    LoopFamily,
    block_depth,
    least_slice_depth,
    orientations,
    slice_count,
)
from anygemm.generators.cpu.loops.blocking import DEPTH_UNIT, CacheBlocking, is_stored_as
from anygemm.generators.cpu.loops.small import Style
from anygemm.generators.cpu.microkernels import axpy, dot
from anygemm.generators.cpu.microkernels.arithmetic import candidates, plain
from anygemm.support.sizes import even_blocks, round_up

_MANY_COLUMNS = 128  # enough for several threads to share without split-K
_RUN_BYTES = 16 << 10  # a run of this length is read at about full speed


class Dot(LoopFamily[LoopConfig]):
    name = "cpu.dot"
    idea = "few rows or columns: dot products along K, with the large operand read once where it lies"
    config_type = LoopConfig
    style: Style = "dot"
    features = frozenset(
        {
            Feature.GROUPS,
            Feature.REDUCTION,
            Feature.SCATTER,
            Feature.NO_DEPTH,
            Feature.COMPLEX,
            Feature.SYMMETRY,
            Feature.ALGEBRA,
            Feature.COMMON_BITS,
            Feature.LOOSE_ELEMENTS,
        }
    )
    most_rows = 64  # the most rows of A for which the family can be the fastest

    def _can_read(self, problem: Problem) -> bool:
        """Whether the micro-kernel can read B in place. The problem is already transposed, if it is to be."""
        return True

    def _readable(self, problem: Problem) -> list[tuple[bool, Problem]]:
        """Returns those of the problem's `orientations` in which the micro-kernel can read B."""
        is_promising = problem.n <= self.most_rows or not self._can_read(problem)
        return [pair for pair in orientations(problem, is_promising) if self._can_read(pair[1])]

    def limitation(self, problem: Problem) -> str | None:
        return None if any(self.configs(problem)) else "it needs a row-major B or a column-major A"

    def estimate(self, problem: Problem, config: LoopConfig) -> float:
        if (problem.n if config.transposed else cost.average_rows(problem)) > self.most_rows:
            return cost.hopeless(problem)
        return super().estimate(problem, config)

    def _mismatch(self, problem: Problem, config: LoopConfig) -> str | None:
        return None if self._can_read(problem) else "the rows that stream by must be contiguous"

    def _blocking(self, problem: Problem, config: LoopConfig) -> CacheBlocking:
        choices = candidates(problem, self.isa)
        arithmetic = next(each for each in choices if each.unit not in ("amx", "int8 quads"))
        b, rows = problem.b, dot.tile_rows(self.isa, arithmetic)
        # If A has several strips, a block of B must stay in L2 from one strip to the next. With a single strip, B is
        # read only once, and the cache does not limit the block.
        room = self.device.level2_bytes // 8 if problem.m > rows else 1 << 30
        columns = min(room // (min(config.depth, max(problem.k, 1)) * b.dtype.itemsize), 2048)
        return CacheBlocking(
            problem,
            self.isa,
            arithmetic,
            kernel=dot.DotProducts(self.kernel_isa(problem), arithmetic, b.dtype, b.conjugate, b.column_major),
            tile_rows=rows,
            width=dot.WIDTH,
            block_depth=config.depth,
            block_columns=round_up(max(columns, 1), 16),
            split_k=config.split_k,
            pack_a=not (is_stored_as(problem.a, arithmetic.a) and problem.a.row_major),
            pack_b=False,
            style=self.style,
        )

    def _configs(self, problem: Problem) -> Iterator[LoopConfig]:
        for transposed, oriented in self._readable(problem):
            # One row waits only for B, so if threads can divide B's columns instead, slices stay deep for long runs.
            long_run = _RUN_BYTES // oriented.b.dtype.itemsize * (oriented.m == 1 and oriented.n >= _MANY_COLUMNS)
            split_k = slice_count(oriented, max(least_slice_depth(problem), long_run))
            # KC is limited so that a strip of A, which has at most 4 rows, fits in L1.
            most = LEVEL1_BYTES // (min(oriented.m, 4) * oriented.accumulator.itemsize)
            yield LoopConfig(block_depth(problem, split_k, most, DEPTH_UNIT), split_k, transposed)


class Axpy(Dot):
    """Shares `Dot`'s choice of orientation and its limit on rows, but has a micro-kernel and blocks of its own."""

    name = "cpu.axpy"
    idea = "one or two rows or columns: multiples of the large operand's rows are added up as it streams by"
    style = "axpy"
    most_rows = 8

    def _can_read(self, problem: Problem) -> bool:
        return problem.b.row_major

    def _blocking(self, problem: Problem, config: LoopConfig) -> CacheBlocking:
        # NC is limited so that a strip's sums fit in L1.
        arithmetic, rows = plain(problem.accumulator, problem.algebra), axpy.tile_rows(self.isa)
        return CacheBlocking(
            problem,
            self.isa,
            arithmetic,
            kernel=axpy.ScaledRows(self.kernel_isa(problem), arithmetic, problem.b.dtype, problem.b.conjugate),
            tile_rows=rows,
            width=arithmetic.lanes(self.isa),
            block_depth=config.depth,
            block_columns=even_blocks(problem.n, LEVEL1_BYTES // (min(problem.m, rows) * arithmetic.a.itemsize), 16),
            split_k=config.split_k,
            pack_a=not (is_stored_as(problem.a, arithmetic.a) and problem.a.row_major),
            pack_b=False,
            style=self.style,
        )

    def _configs(self, problem: Problem) -> Iterator[LoopConfig]:
        for transposed, oriented in self._readable(problem):
            # Slices may be shallow, because threads that divide K, and not N, each still read B's rows in long runs.
            split_k = slice_count(oriented, 96 * oriented.m)
            # If A has several strips, blocks are shallow, so that B's rows stay in cache from one strip to the next.
            most = 4096 if cost.average_rows(oriented) <= axpy.tile_rows(self.isa) else 16
            yield LoopConfig(block_depth(problem, split_k, most, 16), split_k, transposed)
