"""Cuts a product into the jobs of `cuda/schedule.cuh`."""

from dataclasses import dataclass

from anygemm.generators.gpu import Argument
from anygemm.generators.tensor_core.source import Parameters, divisor, ints, view
from anygemm.problem import dtypes
from anygemm.problem.problem import Problem
from anygemm.problem.sizes import ceil_div

_BAND_ROWS = 2048  # with this many, the tiles that a large GPU has in flight cover about a square


def band_height(down: int, height: int) -> int:
    """How many of the `down` rows of jobs make a band. The last band may have fewer."""
    return ceil_div(down, max(1, round(down * height / _BAND_ROWS)))


@dataclass(frozen=True)
class Jobs:
    """Each covers `height` by `width` results over one of `slices` slices of K, which `parts` blocks divide."""

    problem: Problem
    height: int
    width: int
    slices: int = 1
    parts: int = 1
    skipped: int = 0  # the last so many are left to another launch

    @property
    def count(self) -> int:
        """For a grouped product, the most that any ends can give."""
        problem = self.problem
        down = ceil_div(problem.m, self.height) + (problem.groups.count if problem.groups else 0)
        return problem.batch_count * self.slices * down * ceil_div(problem.n, self.width) - self.skipped

    @property
    def parameters(self) -> Parameters:
        groups = self.problem.groups
        return {"GROUPED": groups is not None, "End": groups.ends.dtype if groups else dtypes.INT32}

    def argument(self, steps: int) -> Argument:
        problem, groups = self.problem, self.problem.groups
        down, across = ceil_div(problem.m, self.height), ceil_div(problem.n, self.width)
        band = band_height(down, self.height)
        return (
            *ints(problem.m, problem.n, self.count),
            divisor(self.height),
            *ints(self.width, across),
            *(divisor(value) for value in (down * across, band * across, band, down % band or band)),
            *ints(down // band),
            divisor(self.slices),
            divisor(problem.batch[1]),
            *ints(self.parts, *divmod(steps, self.slices * self.parts), groups.count if groups else 0),
            view(groups.ends if groups else problem.out),
        )
