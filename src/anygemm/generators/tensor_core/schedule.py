"""Cuts a product into the jobs of `cuda/schedule.cuh`."""

from dataclasses import dataclass

from anygemm.generators.gpu import Argument
from anygemm.generators.tensor_core.source import Parameters, divisor, ints, view
from anygemm.problem import dtypes
from anygemm.problem.problem import Problem
from anygemm.problem.sizes import ceil_div

_BAND_ROWS = 2048  # with this many, the tiles that a large GPU has in flight cover about a square
_HALVING_BYTES = 1024  # along K


def band_height(down: int, height: int) -> int:
    """How many of the `down` rows of jobs make a band. The last band may have fewer."""
    return ceil_div(down, max(1, round(down * height / _BAND_ROWS)))


def is_worth_halving(problem: Problem, height: int, width: int) -> bool:
    """Whether jobs of this shape save more by leaving out a symmetric result's upper triangle than mirroring costs."""
    return height == width < problem.m and problem.k * problem.a.dtype.itemsize >= _HALVING_BYTES


@dataclass(frozen=True)
class Jobs:
    """Each covers `height` by `width` results over one of `slices` slices of K, which `parts` blocks divide."""

    problem: Problem
    height: int
    width: int
    slices: int = 1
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
        return problem.batch_count * self.slices * down * across - self.skipped

    @property
    def parameters(self) -> Parameters:
        groups = self.problem.groups
        return {
            "GROUPED": groups is not None,
            "End": groups.ends.dtype if groups else dtypes.INT32,
            "MIRRORS": self.mirrors,
        }

    def argument(self, steps: int) -> Argument:
        problem, groups, (down, across) = self.problem, self.problem.groups, self.grid
        band = band_height(down, self.height)
        return (
            *ints(problem.m, problem.n, self.count),
            divisor(self.height),
            *ints(self.width, across),
            *(divisor(value) for value in (down * across, band * across, band, down % band or band)),
            *ints(down // band, self.is_triangle * ceil_div(problem.m, self.height)),
            divisor(self.slices),
            divisor(problem.batch[1]),
            *ints(self.parts, *divmod(steps, self.slices * self.parts), groups.count if groups else 0),
            view(groups.ends if groups else problem.out),
        )
