"""Cuts a product into jobs, and builds the argument from which `cuda/schedule.cuh` finds each thread block's tiles.

A *job* is one tile for each thread block of a cluster, over one slice of K. A *band* is several rows of jobs. The jobs
run down a band before they move across it, so that those in flight share their operands in L2.
"""

import functools
import math
from dataclasses import dataclass

from anygemm.core.problem import Problem
from anygemm.generators.gpu import Argument
from anygemm.generators.tensor_core.source import Parameters, divisor, ints, view
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div

# The rows of the result in a band. With 2048, the tiles that a large GPU has in flight cover about a square.
_BAND_ROWS = 2048
# These two thresholds on the length of K, in bytes, are empirical.
_HALVING_BYTES = 1024  # from this length, computing one triangle of a symmetric result repays the mirroring
_SHALLOW_BYTES = 256  # up to this length, a tile takes longer to store than to multiply
_LONGEST_GROUP_RUN = 5  # the most groups whose ends one lane reads at once, since each takes a register
_CACHED_BYTES = 4 << 20  # a B of this size stays in L2 while the result passes through


def is_bound_by_stores(problem: Problem) -> bool:
    """Whether K is so shallow that a tile takes longer to store than to multiply."""
    return problem.k * problem.a.dtype.itemsize <= _SHALLOW_BYTES


def band_height(problem: Problem, height: int) -> int:
    """How many rows of jobs make a band. The last band may have fewer."""
    if is_bound_by_stores(problem) and problem.out.row_major and problem.b.byte_count <= _CACHED_BYTES:
        return 1  # the jobs then follow the result's rows, which is the order that memory stores fastest
    down = ceil_div(problem.m, height)
    return ceil_div(down, max(1, round(down * height / _BAND_ROWS)))


@functools.lru_cache(maxsize=256)
def _tiles_in_groups(rows: int, groups: int, height: int) -> float:
    """Returns the expected number of tiles that cover the rows, if each row falls in a group at random.

    A group's size then has a Poisson distribution. If its spread exceeds a tile, half a tile is padding on average.
    """
    mean = rows / groups
    if mean > height**2:
        return rows / height + groups / 2
    sizes = range(max(1, int(mean - 5 * mean**0.5)), int(mean + 5 * mean**0.5) + 4)
    chances = (math.exp(size * math.log(mean) - mean - math.lgamma(size + 1)) for size in sizes)
    return groups * sum(chance * ceil_div(size, height) for size, chance in zip(sizes, chances, strict=True))


def tile_grid(problem: Problem, height: int, width: int) -> tuple[float, float]:
    """Returns the tiles down and across one matrix. Along an axis that has groups, it is the number to expect."""
    down, across = (
        _tiles_in_groups(size, groups.count, tile) if groups and groups.count > 1 else ceil_div(size, tile)
        for size, tile, groups in ((problem.m, height, problem.b.groups), (problem.n, width, problem.a.groups))
    )
    return down, across


def is_worth_halving(problem: Problem, height: int, width: int) -> bool:
    """Whether skipping a symmetric result's upper triangle saves more than mirroring costs, for jobs of this shape."""
    return height == width < problem.m and problem.k * problem.a.dtype.itemsize >= _HALVING_BYTES


@dataclass(frozen=True)
class Jobs:
    """The jobs of one launch. A grouped product's are always described with the groups along M."""

    problem: Problem
    height: int  # the rows of the result that one job covers
    width: int  # the columns of the result that one job covers
    split_k: int = 1  # the slices of K, each of which has jobs of its own
    parts: int = 1  # the thread blocks of a cluster that divide a job's slice of K between them
    skipped: int = 0  # the number of jobs at the end of the schedule that are left to another launch
    mirrors: bool = False  # whether only results on or under the diagonal are stored, each on both sides of it
    is_swapped: bool = False  # whether the kernel computes the transpose of this grouped product

    @property
    def is_triangle(self) -> bool:
        """Whether the jobs above the diagonal are left out."""
        return self.mirrors and self.height == self.width

    @property
    def grid(self) -> tuple[int, int]:
        """The number of jobs down and across one matrix. A triangle is folded into a rectangle of half its height."""
        down, across = ceil_div(self.problem.m, self.height), ceil_div(self.problem.n, self.width)
        return (ceil_div(down, 2), across | 1) if self.is_triangle else (down, across)

    @property
    def count(self) -> int:
        """The number of jobs. For a grouped product it is an upper bound, as only the device knows the groups' ends."""
        problem, (down, across) = self.problem, self.grid
        down = min(down + problem.groups.count, problem.m) if problem.groups else down
        return problem.batch_count * self.split_k * down * across - self.skipped

    def parameters(self, step: int) -> Parameters:
        """Returns the compile-time parameters of `cuda/schedule.cuh`. `step` is the elements of K in a step."""
        ends = self.problem.ends
        return {
            "GROUPED": self.problem.groups is not None,
            "GROUPS_ACROSS": self.is_swapped,
            "GROUP_RUN": min(ends.shape[3] // 32 + 1, _LONGEST_GROUP_RUN) if ends else 1,
            "GROUP_STEP": step if self.problem.depth_ends else 0,
            "End": ends.dtype if ends else dtypes.INT32,
            "MIRRORS": self.mirrors,
            "BATCHED": self.problem.batch_count * self.split_k > 1,
            "DIVIDES_K": self.parts > 1,
        }

    def argument(self, steps: int) -> Argument:
        """Returns the kernel's `Jobs` struct, for a K that is `steps` steps long."""
        problem, groups, (down, across) = self.problem, self.problem.groups, self.grid
        band = min(down, band_height(problem, self.height))
        steps, longer_parts = divmod(steps, self.split_k * self.parts)
        return (
            *ints(self.count, steps, across, down // band),
            *map(divisor, (band * across, band, down % band or band)),
            *ints(self.width),
            divisor(self.height),
            *ints(problem.m, problem.n, self.parts, longer_parts, self.is_triangle * ceil_div(problem.m, self.height)),
            *map(divisor, (down * across, self.split_k, problem.batch[1])),
            *ints(groups.count if groups else 0),
            view(problem.ends or problem.out),  # without groups, a placeholder that is never read
            *ints(problem.k),
        )
