"""A list of steps over one workspace. Lowerings add to it, and it runs on any addresses."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anygemm.core.axes import BatchLoop, turn_count
from anygemm.core.problem import Problem
from anygemm.core.recipe import Recipe
from anygemm.generators.family import Launch, Workspace
from anygemm.planning.blocks.movers import Mover
from anygemm.planning.choice import Choice, choose
from anygemm.planning.steps import Compute, Loop, Step, Turn, computes_in
from anygemm.runtimes.runtime import Address, Runtime, Stream, shifted

# Is told, after each block, its multiply-adds and the address below which a compact result is finished.
Progress = Callable[[int, Address], None]


class Program(Step):
    """The arrays lie on `home`, and `runtime` multiplies them. Nothing is compiled until it first runs."""

    def __init__(
        self, recipe: Recipe, home: Runtime, runtime: Runtime, first_slot: int, progress: Progress | None = None
    ) -> None:
        self.recipe, self.home, self.runtime, self.progress = recipe, home, runtime, progress
        self.steps: list[Step] = []
        self.workspace = Workspace(first_slot)  # which the caller allocates, beside the arrays
        self.remote: dict[int, int] = {}  # the bytes of those of its slots that lie on `runtime` instead
        self.mover: type[Mover] | None = None
        self.choice: Choice | None = None  # of the kernel that multiplies
        self.notes: list[str] = []
        self.is_loaded = False

    def emit(self, problem: Problem, runtime: Runtime, kernel: str | None = None) -> None:
        """Adds the launches of the best kernel for a problem that the device can take as it stands."""
        self.add(problem, runtime, choose(problem, runtime.device, kernel))

    def add(self, problem: Problem, runtime: Runtime, choice: Choice) -> None:
        launches = choice.family.emit(problem, choice.config, self.workspace)
        self.steps += [Compute(runtime, launch, runtime is not self.home) for launch in launches]
        self.choice = self.choice or choice

    def launch(self, launch: Launch) -> None:
        """One that is no product, on the device that multiplies."""
        self.steps.append(Compute(self.runtime, launch, self.runtime is not self.home))

    def reserve(self, byte_count: int) -> int:
        """Adds a buffer on the device that multiplies, and returns its slot."""
        if self.runtime is self.home:
            return self.workspace.reserve(byte_count)
        self.remote[slot := self.workspace.reserve(0)] = byte_count
        return slot

    @property
    def memory(self) -> int:
        return sum(self.workspace.sizes) + sum(self.remote.values())

    def branch(self) -> "Program":
        """An empty one whose slots follow these: to try a lowering, or to make the body of a loop."""
        return Program(self.recipe, self.home, self.runtime, self.workspace.next_slot, self.progress)

    def extend(self, branch: "Program") -> None:
        assert branch.workspace.first_slot == self.workspace.next_slot
        self.steps += branch.steps
        self.workspace.sizes += branch.workspace.sizes
        self.remote |= branch.remote
        self.notes += branch.notes
        self.mover, self.choice = self.mover or branch.mover, self.choice or branch.choice

    def load(self) -> None:
        for step in () if self.is_loaded else computes_in(self.steps):
            step.load()
        self.is_loaded = True

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any = None) -> None:
        """`addresses` are those of the arrays, and then those of the workspace."""
        if not self.is_loaded:
            self.load()
        if self.mover:
            return self._run_with_transfers(addresses, scalars, stream, self.mover(self.runtime))
        for step in self.steps:
            step.run(addresses, scalars, stream, None)

    def _run_with_transfers(
        self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Mover
    ) -> None:
        memory = {slot: self.runtime.allocate(size, self.runtime.stream) for slot, size in self.remote.items()}
        addresses = [memory[slot].address if slot in memory else given for slot, given in enumerate(addresses)]
        with contextlib.closing(mover):
            mover.settle()  # the buffers were allocated in the order of the kernels' stream
            for step in self.steps:
                step.run(addresses, scalars, stream, mover)

    @property
    def source(self) -> str:
        return "\n\n".join(dict.fromkeys(step.launch.source for step in computes_in(self.steps)))

    def describe(self) -> list[str]:
        if not (choice := self.choice):
            return ["kernel: none, as the result is empty"]
        lines = [f"kernel: {choice.name}", f"why: {choice.reason}", f"estimate: {choice.estimate * 1e6:.1f} us"]
        return [*lines, *self.notes, *(line for step in self.steps for line in step.describe())]


@contextlib.contextmanager
def repeated(program: Program, loops: Sequence[BatchLoop]) -> Iterator[Program]:
    """Gives a branch, whose steps the program then repeats along some axes."""
    yield (body := program.branch())
    steps = body.steps

    def turns(addresses: list[Address]) -> Iterator[Turn]:
        for indices in itertools.product(*(range(loop.turns) for loop in loops)):
            moved = list(addresses)
            for index, loop in zip(indices, loops, strict=True):
                for slot, stride in loop.strides.items():
                    moved[slot] = shifted(moved[slot], loop.start(index) * stride)
            yield steps, moved

    if loops:
        is_cut = any(loop.piece > 1 for loop in loops)
        reason = "to keep the copies small" if is_cut else "over batch axes that do not merge"
        body.steps = [Loop(f"repeated {turn_count(loops)} times, {reason}:", [steps], turns)]
    program.extend(body)
