"""`LoopFamily` is the base of the kernel families that run a micro-kernel in the loops of `loops/nest.py`.

A subclass proposes configurations, and turns each into a `CacheBlocking`, which is a micro-kernel with its block sizes.
The base class does the rest: it checks a configuration, estimates its time with `cost.py`, and emits the launch. It
also handles two choices that every such family has:

- A product may be transposed, to out.T = b.T @ a.T. The *oriented* problem is the one that the loops then compute.
- A scattered operand (see `loops/scatter.py`) may be gathered block by block. If only its K is scattered, it may
  instead be read in place, in blocks that each lie within one run of K. The configuration's depth decides which.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from anygemm.core import rewrite
from anygemm.core.encoding import BLOCK
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import Demands, ModelledFamily
from anygemm.generators.cpu.families import cost
from anygemm.generators.cpu.isa import CpuDevice, InstructionSet
from anygemm.generators.cpu.launch import CpuLaunch, with_traffic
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
from anygemm.generators.family import Workspace
from anygemm.support.sizes import ceil_div, even_blocks, round_up

LEVEL1_BYTES = 32 << 10  # the size that is assumed for the L1 data cache of every CPU
_MAX_SLICES = 64  # the largest `split_k`


@dataclass(frozen=True)
class LoopConfig:
    depth: int  # KC: the elements along K in a block
    split_k: int = 1  # the number of slices of K, which are summed separately and then added up
    transposed: bool = False  # whether to compute out.T = b.T @ a.T


ConfigT = TypeVar("ConfigT", bound=LoopConfig)


def block_depth(problem: Problem, split_k: int, most: int, unit: int) -> int:
    """Returns a KC that cuts each split-K slice into nearly equal blocks of at most about `most` elements.

    KC is a multiple of `unit`, or of `BLOCK` for quantised weights. A product of bools can stop early only between
    blocks, so its K is cut into at least two, unless K is short.
    """
    most = min(most, ceil_div(problem.k, 2)) if problem.k > 64 and settles_early(problem) else most
    return even_blocks(ceil_div(problem.k, split_k), most, BLOCK if problem.b.coded else unit)


def least_slice_depth(problem: Problem) -> int:
    """Returns the least depth at which a split-K slice's arithmetic far outweighs storing and adding its partial sums.

    The numbers are empirical.
    """
    return max(4 * max(problem.m, problem.n), 512)


def slice_count(problem: Problem, least_depth: int, is_amx: bool = False) -> int:
    """Returns the number of split-K slices: a power of two, for which each slice is at least `least_depth` deep.

    Split-K lets threads share a product that has a small result and a deep K. The number of slices does not depend on
    the number of threads, so neither do the result's bits.
    """
    if problem.batch_count > 1 or problem.batch_invariant or problem.ends or settles_early(problem):
        return 1
    if problem.b.coded or problem.out.reduction:
        return 1
    if small.is_small(1, problem.m, problem.n, problem.k):
        return 1  # `loops/small.py` fixes the order in which a small product is summed
    # To be worth a task of its own, a slice must read about 2^16 elements of A and B, or 128 KiB if that is less.
    # Both thresholds are empirical.
    least_elements = min(1 << 16, (128 << 10) // problem.b.dtype.itemsize)
    deep_enough = max(least_depth, least_elements // (problem.m + problem.n))
    most = min(problem.k // deep_enough, SHARED_BYTES // slice_bytes(problem, is_amx), _MAX_SLICES)
    return 1 << max(most.bit_length() - 1, 0)


def _may_transpose(problem: Problem) -> bool:
    return problem.b.is_strided and not (problem.batch_invariant or problem.out.reduction)


def _in_place_run(problem: Problem, config: LoopConfig) -> int:
    """Returns `common_run` if the configuration reads a scattered operand in place, and otherwise 0.

    It does so if KC is no more than that run's length, rounded up to a multiple of 4 as every KC is.
    """
    run = common_run(problem)
    return run if config.depth <= round_up(run, 4) else 0


def _oriented(problem: Problem, config: LoopConfig) -> Problem:
    return rewrite.transposed(problem) if config.transposed else problem


def orientations(problem: Problem, is_promising: bool) -> Iterator[tuple[bool, Problem]]:
    """Yields (False, problem), and then (True, its transpose) if transposing is allowed and `is_promising` is set."""
    yield False, problem
    if is_promising and _may_transpose(problem):
        yield True, rewrite.transposed(problem)


class LoopFamily(ModelledFamily[ConfigT]):
    """A family that runs in the blocked loops. A subclass defines `_configs`, `_blocking` and `_mismatch`."""

    model = cost.MODEL
    style: small.Style  # the kind of micro-kernel

    def __init__(self, device: CpuDevice) -> None:
        self.device, self.isa = device, device.isa

    def kernel_isa(self, problem: Problem) -> InstructionSet:
        """Returns the instruction set of the micro-kernel."""
        return self.device.bit_counting_isa if problem.algebra.counts_bits else self.isa

    @abstractmethod
    def _configs(self, problem: Problem) -> Iterator[ConfigT]:
        """Yields the configurations to consider. The problem has been through `as_read`, and is not yet oriented."""

    @abstractmethod
    def _blocking(self, problem: Problem, config: ConfigT) -> CacheBlocking:
        """Returns the micro-kernel and the block sizes. The problem is oriented, and has been through `as_read`."""

    @abstractmethod
    def _mismatch(self, problem: Problem, config: ConfigT) -> str | None:
        """Returns the subclass's own reason to refuse a configuration, or None. The problem is as for `_blocking`."""

    def config_refusal(self, problem: Problem, config: ConfigT) -> str | None:
        if config.transposed and not _may_transpose(problem):
            return "a grouped, packed, quantised, reduced or batch-invariant product cannot be transposed"
        if not 0 < config.depth <= 1 << 20 or config.depth % 4:
            return "depth must be a multiple of 4, up to 2^20"
        if not 0 < config.split_k <= _MAX_SLICES:
            return f"split_k must be from 1 to {_MAX_SLICES}"
        if config.split_k > 1 and (
            problem.batch_count > 1 or problem.batch_invariant or problem.ends or problem.out.reduction
        ):
            return "a batched, grouped, reduced or batch-invariant product cannot be sliced"
        if problem.b.coded and (config.split_k > 1 or config.depth % BLOCK):
            return f"quantised weights cannot be sliced, and need a depth that is a multiple of {BLOCK}"
        oriented = as_read(_oriented(problem, config), bool(_in_place_run(problem, config)))
        return self._mismatch(oriented, config) or self._oriented_blocking(problem, config).overflow()

    def configs(self, problem: Problem) -> Iterator[ConfigT]:
        """Yields the configurations that gather any scattered operands, and then those that read them in place.

        For the latter, KC cuts a run of K evenly. It stays a multiple of 64, as AMX needs, if the run's length is one.
        """
        yield from (each for each in self._configs(as_read(problem, False)) if not _in_place_run(problem, each))
        for config in self._configs(as_read(problem, True)) if (run := common_run(problem)) else ():
            yield replace(config, depth=even_blocks(run, config.depth, 64 if config.depth % 64 == run % 64 == 0 else 4))

    def is_default(self, problem: Problem, config: ConfigT) -> bool:
        """If `loops/small.py` fixes the order of summation, only the micro-kernel that it prescribes competes.

        The outer-product micro-kernel sums in the same order either way round, so it alone may be transposed.
        """
        if not small.has_fixed_order(problem, self.isa):
            return True
        return self.style == small.style_of(problem) and (self.style == "outer" or not config.transposed)

    def _oriented_blocking(self, problem: Problem, config: ConfigT) -> CacheBlocking:
        """Returns `_blocking` of the oriented problem, with NC adjusted for a reduction or for scattered matrices."""
        problem, run = _oriented(problem, config), _in_place_run(problem, config)
        blocking = self._blocking(as_read(problem, bool(run)), config)
        if reduction := problem.out.reduction:  # NC must be a whole number of the reduction's segments, and of panels
            unit = math.lcm(reduction.width, blocking.width, problem.b.encoding.width if problem.b.encoding else 1)
            return replace(blocking, block_columns=max(blocking.block_columns // unit, 1) * unit)
        if not problem.is_scattered:
            return blocking
        # A gathered block of B, and the sums on their way to a scattered result, must stay in L2. NC is limited
        # so that each takes at most half of it. `b_bytes` and `sums_bytes` are what one column adds to each.
        blocking = replace(blocking, scattered=problem, run=run)
        b_bytes = min(config.depth, problem.k) * problem.b.dtype.itemsize * bool(problem.b.scatter)
        sums_bytes = 2 * min(blocking.chunk_rows, problem.m) * blocking.word * (blocking.sums_in != IN_RESULT)
        most = self.device.level2_bytes // 2 // max(b_bytes, sums_bytes, 64)
        return replace(
            blocking, block_columns=min(blocking.block_columns, even_blocks(problem.n, most, max(blocking.width, 16)))
        )

    def demands(self, problem: Problem, config: ConfigT) -> Demands:
        return cost.demands(self._oriented_blocking(problem, config))

    def emit(self, problem: Problem, config: ConfigT, workspace: Workspace) -> Sequence[CpuLaunch]:
        blocking = self._oriented_blocking(problem, config)
        arithmetic = blocking.arithmetic
        unit = arithmetic.accumulator.name if arithmetic.unit == "plain" else arithmetic.unit
        unit = "int8" if blocking.a_packer else str(arithmetic.algebra or unit)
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
