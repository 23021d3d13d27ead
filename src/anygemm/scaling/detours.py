"""Host problems that a device cannot take in blocks as they stand."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from anygemm.generators.family import Workspace
from anygemm.interop.dlpack import host_array
from anygemm.planning.program import Executor, Program
from anygemm.problem import rewrite
from anygemm.problem.problem import Problem
from anygemm.problem.views import View
from anygemm.runtimes.runtime import Address, Runtime, Stream


class GroupByGroup:
    """A grouped product as one plain product for each group, as the ends are on the host and can be read."""

    workspaces: Sequence[int] = ()

    def __init__(self, home: Runtime, problem: Problem, make_executor: Callable[[Problem], Executor]) -> None:
        assert problem.groups
        self._home, self._problem, self._groups, self._make_executor = home, problem, problem.groups, make_executor
        self._executor_for = functools.lru_cache(maxsize=256)(self._plan)
        self._largest = self._executor_for(problem.m, True)  # any refusal comes before anything is written
        self.kernel, self.steps = self._largest.kernel, self._largest.steps

    def _plan(self, rows: int, has_b: bool) -> Executor:
        problem = self._problem
        part = rewrite.moving_window(problem, (1, 1, rows, problem.n, problem.k), (0, 0, 1, 0, 0))
        return self._make_executor(rewrite.first_group(part) if has_b else rewrite.epilogue_only(part))

    def describe(self) -> list[str]:
        return [*self._largest.describe(), f"planned anew for each of {self._groups.count} groups"]

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        problem, groups = self._problem, self._groups
        view = View(groups.ends.dtype, groups.ends.shape[3:], groups.ends.strides[3:])
        ends = host_array(addresses[groups.ends.slot] + groups.ends.offset, view, None).tolist()
        start = 0
        for group, end in enumerate([*ends, problem.m]):
            if (end := min(end, problem.m)) > start:
                moved = list(addresses)
                moved[problem.a.slot] += start * problem.a.strides[2]
                moved[problem.b.slot] += group * groups.stride
                moved[problem.out.slot] += start * problem.out.strides[2]
                self._run_group(self._executor_for(end - start, group < groups.count), moved, scalars)
                start = end

    def _run_group(self, executor: Executor, addresses: list[Address], scalars: Sequence[np.generic]) -> None:
        scratch = [self._home.allocate(size, None) for size in executor.workspaces]
        executor.run([*addresses, *(memory.address for memory in scratch)], scalars, None)


class HostEpilogue:
    """For an epilogue that computes in a type that the device lacks: the sums come back, and the CPU finishes."""

    def __init__(
        self, home: Runtime, problem: Problem, slot_count: int, make_executor: Callable[[Problem], Executor]
    ) -> None:
        workspace = Workspace(slot_count)
        sums = workspace.matrix(problem.accumulator, problem.out.shape)
        self._multiply = make_executor(rewrite.sums_only(problem, sums))
        rest = rewrite.resumed(rewrite.epilogue_only(problem), sums)
        self._finish = Program(home, rest, slot_count + 1)
        self.kernel, self.steps = self._multiply.kernel, [*self._multiply.steps, *self._finish.steps]
        self.workspaces = [*workspace.sizes, *self._finish.workspaces]

    def describe(self) -> list[str]:
        return [*self._multiply.describe(), "step: the epilogue on the CPU, as it needs a type that the device lacks"]

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        self._multiply.run(addresses, (), stream)
        self._finish.run(addresses, scalars, stream)
