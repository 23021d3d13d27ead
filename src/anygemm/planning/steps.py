"""The kinds of step that a plan is a list of. Each finds its arrays by slot, among the addresses that it is given."""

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
        """`mover` carries the call's transfers, if it has any."""

    def describe(self) -> list[str]:
        return []


@dataclass
class Compute(Step):
    """One launch: a product, or a copy."""

    runtime: Runtime
    launch: Launch
    is_remote: bool = False  # the call's arrays are elsewhere, so their stream means nothing here

    def load(self) -> None:
        self.launcher = registry.load(self.runtime, self.launch)

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        self.launcher(addresses, scalars, self.runtime.stream if self.is_remote else stream)

    def describe(self) -> list[str]:
        return [f"step: {self.launch.summary}"]


@dataclass
class Transfer(Step):
    """Starts a host matrix on its way to or from a compact buffer."""

    host: Matrix
    buffer: int  # its slot
    dtype: DType  # there
    is_fetch: bool

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        array = host_array(addresses[self.host.slot] + self.host.offset, View.of(self.host), None)
        mover.move(addresses[self.buffer], array, self.dtype, self.is_fetch)

    def describe(self) -> list[str]:
        return [f"step: {'fetch' if self.is_fetch else 'send'} {self.dtype}{list(self.host.shape[2:])}"]


@dataclass
class Wait(Step):
    """For the transfers of some buffers, or for the launches that are queued."""

    buffers: Sequence[int] = ()
    for_launches: bool = False

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        for slot in self.buffers:
            mover.wait(addresses[slot])
        if self.for_launches:
            mover.settle()


Turn = tuple[Sequence[Step], list[Address]]


@dataclass
class Loop(Step):
    """The same few steps at many addresses. They are listed as they run, since there may be millions."""

    summary: str
    bodies: Sequence[Sequence[Step]]  # the steps of each kind of turn, as far as they are known ahead
    turns: Callable[[list[Address]], Iterable[Turn]]

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any) -> None:
        for steps, moved in self.turns(addresses):
            for step in steps:
                step.run(moved, scalars, stream, mover)

    def describe(self) -> list[str]:
        return [self.summary, *(f"  {line}" for body in self.bodies[:1] for step in body for line in step.describe())]


def computes_in(steps: Iterable[Step]) -> Iterator[Compute]:
    for step in steps:
        if isinstance(step, Compute):
            yield step
        elif isinstance(step, Loop):
            yield from computes_in(each for body in step.bodies for each in body)


def launches_in_one_turn(steps: Sequence[Step]) -> int:
    """The number of launches among some steps, where a loop counts as its first kind of turn."""
    bodies = [step.bodies[0] for step in steps if isinstance(step, Loop) and step.bodies]
    return sum(isinstance(step, Compute) for step in steps) + sum(map(launches_in_one_turn, bodies))
