"""This module defines the kinds of step in a `Program`.

A step holds no addresses. It finds its arrays by slot in the list of addresses that it is given: see `core/slots.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from anygemm.core.matrix import Matrix
from anygemm.core.views import View
from anygemm.frameworks.dlpack import host_array
from anygemm.generators.family import Launch
from anygemm.runtimes import registry
from anygemm.runtimes.runtime import Address, Runtime, Stream
from anygemm.support.dtypes import DType


class Step(ABC):
    @abstractmethod
    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        """Runs or queues the step. `scalars` are the epilogue's, and `mover` carries out any transfers."""

    def describe(self) -> list[str]:
        """Returns the step's lines for `str(plan)`."""
        return []


@dataclass
class Compute(Step):
    """Launches one kernel, such as a product or a copy."""

    runtime: Runtime
    launch: Launch
    is_remote: bool = False  # whether the call's arrays are on another device, whose stream cannot be used here

    def load(self) -> None:
        self.launcher = registry.load(self.runtime, self.launch)

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        self.launcher(addresses, scalars, self.runtime.stream if self.is_remote else stream)

    def describe(self) -> list[str]:
        return [f"step: {self.launch.summary}"]


@dataclass
class Transfer(Step):
    """Starts to copy a host matrix to a contiguous buffer, or back. A `Wait` step waits for the copy to end."""

    host: Matrix
    buffer: int  # the buffer's slot
    dtype: DType  # the type of the elements in the buffer
    is_fetch: bool  # whether the copy is from the buffer to the host matrix

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        array = host_array(addresses[self.host.slot] + self.host.offset, View.of(self.host), None)
        mover.move(addresses[self.buffer], array, self.dtype, self.is_fetch)

    def describe(self) -> list[str]:
        return [f"step: {'fetch' if self.is_fetch else 'send'} {self.dtype}{list(self.host.shape[2:])}"]


@dataclass
class Wait(Step):
    """Waits for the transfers of some buffers, or makes later transfers wait for the launches that are queued."""

    buffers: Sequence[int] = ()  # the slots of the buffers
    for_launches: bool = False

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        for slot in self.buffers:
            mover.wait(addresses[slot])
        if self.for_launches:
            mover.settle()


Turn = tuple[Sequence[Step], list[Address]]  # one iteration of a loop: its steps, and the addresses to run them on


@dataclass
class Loop(Step):
    """Runs the same few steps at many addresses. The turns are generated as they run, since there may be millions."""

    summary: str  # the loop's heading in `str(plan)`
    # The steps of each kind of turn, as far as they are known in advance. The program loads their kernels, and
    # `str(plan)` shows the first body.
    bodies: Sequence[Sequence[Step]]
    turns: Callable[[list[Address]], Iterable[Turn]]  # generates the turns from the call's addresses
    # If the turns depend on the arrays' values, these steps give the same result for any values.
    general_steps: Sequence[Step] | None = None

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        for steps, moved in self.turns(addresses):
            for step in steps:
                step.run(moved, scalars, stream, mover)

    def describe(self) -> list[str]:
        return [self.summary, *(f"  {line}" for body in self.bodies[:1] for step in body for line in step.describe())]


def computes_in(steps: Iterable[Step]) -> Iterator[Compute]:
    """Yields every launch among the steps, including those in the bodies of loops."""
    for step in steps:
        if isinstance(step, Compute):
            yield step
        elif isinstance(step, Loop):
            yield from computes_in(each for body in step.bodies for each in body)


def launches_in_one_turn(steps: Sequence[Step]) -> int:
    """Returns the number of launches among the steps. A loop counts as one turn of its first body."""
    bodies = [step.bodies[0] for step in steps if isinstance(step, Loop) and step.bodies]
    return sum(isinstance(step, Compute) for step in steps) + sum(map(launches_in_one_turn, bodies))
