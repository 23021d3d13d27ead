"""What the families that run the blocked loops have in common."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from anygemm.core import rewrite
from anygemm.core.encoding import BLOCK
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families import cost
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CYCLES_PER_SECOND, CpuLaunch, with_traffic
from anygemm.generators.cpu.loops import small
from anygemm.generators.cpu.loops.blocking import (
    SETTLED_SUMS_FOR_THREADS,
    SHARED_BYTES,
    CacheBlocking,
    settles_early,
    slice_bytes,
)
from anygemm.generators.cpu.loops.nest import IN_RESULT
from anygemm.generators.cpu.loops.scatter import as_read, common_run
from anygemm.generators.family import Family, Workspace
from anygemm.support.sizes import ceil_div, even_blocks, round_up

LEVEL1_BYTES = 32 << 10
_MAX_SLICES = 64


@dataclass(frozen=True)
class LoopConfig:
    depth: int  # of a block, in elements
    split_k: int = 1  # of K, summed apart
    transposed: bool = False  # computes out.T = b.T @ a.T


ConfigT = TypeVar("ConfigT", bound=LoopConfig)


def block_depth(problem: Problem, split_k: int, most: int, unit: int) -> int:
    """Sums that can be settled early need more than one block."""
    most = min(most, ceil_div(problem.k, 2)) if problem.k > 64 and settles_early(problem) else most
    return even_blocks(ceil_div(problem.k, split_k), most, BLOCK if problem.b.coded else unit)


def least_slice_depth(problem: Problem) -> int:
    """The shallowest slice of K whose products far outweigh storing and adding up its partial sums."""
    return max(4 * max(problem.m, problem.n), 512)


def slice_count(problem: Problem, least_depth: int, is_amx: bool = False) -> int:
    """A small result with a deep K is shared out by cutting K. The cut ignores the thread count, so the bits do too."""
    if problem.batch_count > 1 or problem.batch_invariant or problem.groups or settles_early(problem):
        return 1
    if problem.b.coded or problem.out.reduction:
        return 1
    if small.is_small(1, problem.m, problem.n, problem.k):
        return 1  # its order of summation is fixed by rule
    deep_enough = max(least_depth, (1 << 16) // (problem.m + problem.n))
    most = min(problem.k // deep_enough, SHARED_BYTES // slice_bytes(problem, is_amx), _MAX_SLICES)
    return 1 << max(most.bit_length() - 1, 0)


def _may_transpose(problem: Problem) -> bool:
    return problem.b.is_strided and not (problem.batch_invariant or problem.out.reduction)


def _run_taken(problem: Problem, config: LoopConfig) -> int:
    """Blocks that are no deeper than a run of a scattered K are read in place. Gives its length then, and else 0."""
    run = common_run(problem)
    return run if config.depth <= round_up(run, 4) else 0


def _oriented(problem: Problem, config: LoopConfig) -> Problem:
    return rewrite.transposed(problem) if config.transposed else problem


def orientations(problem: Problem, is_promising: bool) -> Iterator[tuple[bool, Problem]]:
    """The problem as it is, and transposed if that is allowed and promising."""
    yield False, problem
    if is_promising and _may_transpose(problem):
        yield True, rewrite.transposed(problem)


class LoopFamily(Family[ConfigT]):
    style: small.Style

    def __init__(self, device: CpuDevice) -> None:
        self.device, self.isa = device, device.isa

    @abstractmethod
    def _configs(self, problem: Problem) -> Iterator[ConfigT]:
        """For a problem whose scattered factors are as they will be read."""

    @abstractmethod
    def _blocking(self, problem: Problem, config: ConfigT) -> CacheBlocking:
        """Likewise, and it is already transposed if the configuration says so."""

    @abstractmethod
    def _mismatch(self, problem: Problem, config: ConfigT) -> str | None:
        """The family's own part of `config_refusal`, for a problem likewise."""

    def config_refusal(self, problem: Problem, config: ConfigT) -> str | None:
        if config.transposed and not _may_transpose(problem):
            return "a grouped, packed, quantised, reduced or batch-invariant product cannot be transposed"
        if not 0 < config.depth <= 1 << 20 or config.depth % 4:
            return "depth must be a multiple of 4, up to 2^20"
        if not 0 < config.split_k <= _MAX_SLICES:
            return f"split_k must be from 1 to {_MAX_SLICES}"
        if config.split_k > 1 and (
            problem.batch_count > 1 or problem.batch_invariant or problem.groups or problem.out.reduction
        ):
            return "a batched, grouped, reduced or batch-invariant product cannot be sliced"
        if problem.b.coded and (config.split_k > 1 or config.depth % BLOCK):
            return f"quantised weights cannot be sliced, and need a depth that is a multiple of {BLOCK}"
        oriented = as_read(_oriented(problem, config), bool(_run_taken(problem, config)))
        return self._mismatch(oriented, config) or self._oriented_blocking(problem, config).overflow()

    def configs(self, problem: Problem) -> Iterator[ConfigT]:
        yield from (each for each in self._configs(as_read(problem, False)) if not _run_taken(problem, each))
        for config in self._configs(as_read(problem, True)) if (run := common_run(problem)) else ():
            yield replace(config, depth=even_blocks(run, config.depth, 64 if config.depth % 64 == run % 64 == 0 else 4))

    def is_default(self, problem: Problem, config: ConfigT) -> bool:
        if not small.has_fixed_order(problem, self.isa):
            return True
        return self.style == small.style_of(problem) and (self.style == "outer" or not config.transposed)

    def _oriented_blocking(self, problem: Problem, config: ConfigT) -> CacheBlocking:
        problem, run = _oriented(problem, config), _run_taken(problem, config)
        blocking = self._blocking(as_read(problem, bool(run)), config)
        if reduction := problem.out.reduction:  # a block holds whole segments
            unit = math.lcm(reduction.width, blocking.width, problem.b.encoding.width if problem.b.encoding else 1)
            return replace(blocking, block_columns=max(blocking.block_columns // unit, 1) * unit)
        if not problem.is_scattered:
            return blocking
        # A gathered block of B, and the sums on their way to a scattered result, must stay in the second cache.
        blocking = replace(blocking, scattered=problem, run=run)
        b_bytes = min(config.depth, problem.k) * problem.b.dtype.itemsize * bool(problem.b.scatter)
        sums_bytes = 2 * min(blocking.chunk_rows, problem.m) * blocking.word * (blocking.sums_in != IN_RESULT)
        most = self.device.level2_bytes // 2 // max(b_bytes, sums_bytes, 64)
        return replace(
            blocking, block_columns=min(blocking.block_columns, even_blocks(problem.n, most, max(blocking.width, 16)))
        )

    def estimate(self, problem: Problem, config: ConfigT) -> float:
        return cost.cycles(self._oriented_blocking(problem, config)) / CYCLES_PER_SECOND

    def emit(self, problem: Problem, config: ConfigT, workspace: Workspace) -> Sequence[CpuLaunch]:
        blocking = self._oriented_blocking(problem, config)
        arithmetic = blocking.arithmetic
        unit = arithmetic.accumulator.name if arithmetic.unit == "plain" else arithmetic.unit
        unit = "int8" if blocking.a_packer else unit
        packed = " and ".join(name for name, packs in (("A", blocking.pack_a), ("B", blocking.pack_b)) if packs)
        summary = (
            f"{self.isa.name} {unit}, {blocking.tile_rows} x {blocking.width} tiles, packing {packed or 'nothing'}"
        )
        summary = summary if problem.k else "the epilogue alone, as K is 0"
        if reduction := problem.out.reduction:
            summary += f"; {reduction}"
        cycles = with_traffic(cost.cycles(blocking), blocking.problem)
        may_be_brief = blocking.settles and problem.batch_count * problem.m * problem.n < SETTLED_SUMS_FOR_THREADS
        return [CpuLaunch(summary, blocking.record, cycles, problem.arrays, is_serial=may_be_brief)]
