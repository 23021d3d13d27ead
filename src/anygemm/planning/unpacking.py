"""A B that `pack` laid out in the CPU's panels, on its way to a kernel that can only follow strides."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from anygemm.generators.family import Workspace
from anygemm.planning.program import Executor
from anygemm.problem.problem import Problem
from anygemm.runtimes import registry
from anygemm.runtimes.runtime import Address, Runtime, Stream


class Unpacking:
    """Copies B to its first workspace, and then runs the executor made for that problem and one more slot."""

    def __init__(
        self, home: Runtime, problem: Problem, slot_count: int, make_executor: Callable[[Problem, int], Executor]
    ) -> None:
        from anygemm.generators.cpu.ladder import copy_launch, room_for

        packed, workspace = problem.b.stacked(), Workspace(slot_count)
        plain = room_for(packed, packed.dtype, workspace)
        self._home, self._copy = home, copy_launch(packed, plain)
        self._inner = make_executor(replace(problem, b=problem.b.read_from(plain)), slot_count + 1)
        self.kernel, self.steps = self._inner.kernel, [self._copy, *self._inner.steps]
        self.workspaces = [*workspace.sizes, *self._inner.workspaces]

    def describe(self) -> list[str]:
        return ["step: unpack B, which was packed for the CPU's own kernels", *self._inner.describe()]

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        registry.load(self._home, self._copy)(addresses, (), stream)
        self._inner.run(addresses, scalars, stream)
