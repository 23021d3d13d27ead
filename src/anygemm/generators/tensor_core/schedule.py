"""Cuts a product into the jobs of `cuda/schedule.cuh`."""

from dataclasses import dataclass

from anygemm.core.problem import Problem
from anygemm.generators.gpu import Argument
from anygemm.generators.tensor_core.source import Parameters, divisor, ints, view
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div

_BAND_ROWS = 2048  # with this many, the tiles that a large GPU has in flight cover about a square
_HALVING_BYTES = 1024  # along K
_SHALLOW_BYTES = 256  # along K
_CACHED_BYTES = 4 << 20  # a B of this size stays in L2 while the result passes through


def is_bound_by_stores(problem: Problem) -> bool:
    """Whether K is so shallow that a tile takes longer to store than to multiply."""
    return problem.k * problem.a.dtype.itemsize <= _SHALLOW_BYTES


def band_height(problem: Problem, height: int) -> int:
    """How many rows of jobs make a band. The last band may have fewer."""
    if is_bound_by_stores(problem) and problem.out.row_major and problem.b.byte_count <= _CACHED_BYTES:
        return 1  # memory takes stores fastest along its rows
    down = ceil_div(problem.m, height)
    return ceil_div(down, max(1, round(down * height / _BAND_ROWS)))


def is_worth_halving(problem: Problem, height: int, width: int) -> bool:
    """Whether jobs of this shape save more by leaving out a symmetric result's upper triangle than mirroring costs."""
    return height == width < problem.m and problem.k * problem.a.dtype.itemsize >= _HALVING_BYTES


@dataclass(frozen=True)
class Jobs:
    """Each covers `height` by `width` results over one of `split_k` slices of K, which `parts` blocks divide."""

    problem: Problem
    height: int
    width: int
    split_k: int = 1
    parts: int = 1
    skipped: int = 0  # the last so many are left to another launch
    mirrors: bool = False  # only sums on or under the diagonal are stored, each on both sides of it

    @property
    def is_triangle(self) -> bool:
        return self.mirrors and self.height == self.width

    @property
    def grid(self) -> tuple[int, int]:
        """The jobs down and across one matrix."""
        down, across = ceil_div(self.problem.m, self.height), ceil_div(self.problem.n, self.width)
        return (ceil_div(down, 2), across | 1) if self.is_triangle else (down, across)

    @property
    def count(self) -> int:
        """For a grouped product, the most that any ends can give."""
        problem, (down, across) = self.problem, self.grid
        down += problem.groups.count if problem.groups else 0
        return problem.batch_count * self.split_k * down * across - self.skipped

    @property
    def parameters(self) -> Parameters:
        groups = self.problem.groups
        return {
            "GROUPED": groups is not None,
            "End": groups.ends.dtype if groups else dtypes.INT32,
            "MIRRORS": self.mirrors,
            "BATCHED": self.problem.batch_count * self.split_k > 1,
            "DIVIDES_K": self.parts > 1,
        }

    def argument(self, steps: int) -> Argument:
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
            view(groups.ends if groups else problem.out),
        )
