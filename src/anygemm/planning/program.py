"""A problem's launches on one device, ready to run on any addresses."""

import itertools
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from anygemm.generators.family import Launch, Workspace
from anygemm.planning.choice import choose
from anygemm.problem.normalise import Loop
from anygemm.problem.problem import Problem
from anygemm.runtimes import registry
from anygemm.runtimes.runtime import Address, Launcher, Runtime, Stream, shifted


class Executor(Protocol):
    """Whatever computes a problem: a Program, or something made of Programs."""

    @property
    def kernel(self) -> str:
        """The name of the kernel that does the multiplying."""

    @property
    def steps(self) -> Sequence[Launch]: ...

    @property
    def workspaces(self) -> Sequence[int]:
        """The sizes of the scratch buffers whose addresses must follow those of the call's arrays."""

    def describe(self) -> list[str]:
        """Lines for `str(plan)`."""

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None: ...


class Program:
    """One kernel's steps for one problem. Nothing is compiled until they first run."""

    def __init__(self, runtime: Runtime, problem: Problem, slot_count: int, kernel: str | None = None) -> None:
        self.runtime = runtime
        self.choice = choose(problem, runtime.device, kernel)
        self.kernel = self.choice.name
        workspace = Workspace(slot_count)
        self.steps = self.choice.family.emit(problem, self.choice.config, workspace)
        self.workspaces = workspace.sizes
        self._launchers: list[Launcher] = []

    @property
    def launchers(self) -> list[Launcher]:
        self._launchers = self._launchers or [registry.load(self.runtime, step) for step in self.steps]
        return self._launchers

    def describe(self) -> list[str]:
        return [
            f"kernel: {self.kernel}",
            f"why: {self.choice.reason}",
            f"estimate: {self.choice.estimate * 1e6:.1f} us",
            *(f"step: {step.summary}" for step in self.steps),
        ]

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        for launch in self._launchers or self.launchers:
            launch(addresses, scalars, stream)


class Looped:
    """Repeats an executor along the batch axes that did not fit in its problem."""

    def __init__(self, inner: Executor, loops: Sequence[Loop]) -> None:
        self.inner, self.loops = inner, loops
        self.kernel, self.steps, self.workspaces = inner.kernel, inner.steps, inner.workspaces

    def describe(self) -> list[str]:
        repeats = math.prod(loop.size for loop in self.loops)
        return [*self.inner.describe(), f"repeated {repeats} times, over batch axes that do not merge"]

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        for indices in itertools.product(*(range(loop.size) for loop in self.loops)):
            moved = list(addresses)
            for index, loop in zip(indices, self.loops, strict=True):
                for slot, stride in loop.strides.items():
                    moved[slot] = shifted(moved[slot], index * stride)
            self.inner.run(moved, scalars, stream)


class Nothing:
    """For an empty result."""

    kernel = "none"
    steps: Sequence[Launch] = ()
    workspaces: Sequence[int] = ()

    def describe(self) -> list[str]:
        return ["kernel: none, as the result is empty"]

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        pass
