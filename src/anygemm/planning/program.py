"""A `Program` is a list of steps that share one workspace. Lowerings add the steps.

A program names arrays by slot and holds no addresses, so it can run again on other arrays that are laid out alike.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anygemm.core.axes import BatchLoop, turn_count
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.generators.family import Device, Launch, Workspace
from anygemm.planning.choice import Choice, best_within, choose
from anygemm.planning.movers import Mover
from anygemm.planning.steps import Compute, Loop, Step, Turn, computes_in
from anygemm.runtimes.runtime import Address, Runtime, Stream, shifted

# A function that is called after each block. It receives the block's multiply-adds, and the address below which a
# contiguous, row-major result is finished.
Progress = Callable[[int, Address], None]


class Program(Step):
    """The steps of one call, or of one part of it. Nothing is compiled until the program first runs.

    The call's arrays lie on the device `home`, and the device `runtime` multiplies them. The two differ when host
    arrays are streamed through a GPU.

    Only a program sets its `choice`, which is the kernel of the first product given to `emit`.
    """

    def __init__(
        self,
        options: Options,
        lowering: Callable[["Program", Problem], None],
        home: Runtime,
        runtime: Runtime,
        first_slot: int,
        progress: Progress | None = None,
    ) -> None:
        self.options, self.home, self.runtime, self.progress = options, home, runtime, progress
        self._lowering = lowering
        self.steps: list[Step] = []
        self.workspace = Workspace(first_slot)  # the caller allocates its buffers, on `home`
        self.remote: dict[int, int] = {}  # the size of each slot of the workspace that lies on `runtime` instead
        self.mover: type[Mover] | None = None  # the class that carries out the transfers, if there are any
        self.notes: list[str] = []  # lines for `str(plan)`
        # The seconds that `choice` should take over all blocks. A lowering may add those of its other launches.
        self.estimate = 0.0
        self.is_frugal = False  # whether kernels that need no workspace are preferred, here and in all branches
        self.is_loaded = False
        self._choice: Choice | None = None

    @property
    def choice(self) -> Choice | None:
        """The kernel that does the call's multiplying, which `Plan.kernel` shows. None if the result is empty."""
        return self._choice

    @property
    def is_remote(self) -> bool:
        """Whether the arrays lie elsewhere than on the device that multiplies them."""
        return self.runtime is not self.home

    def lower(self, problem: Problem) -> None:
        """Adds the steps for any problem, by the operation's rules."""
        self._lowering(self, problem)

    def choose(self, problem: Problem) -> Choice:
        """Returns the best kernel for a problem, among those that the caller's `kernel` option allows."""
        return self._best(problem, self.runtime.device, self.options.kernel)

    def choose_auxiliary(self, problem: Problem, on: Runtime | None = None) -> Choice:
        """Returns the best kernel for a problem that only serves the product. The `kernel` option does not apply."""
        return self._best(problem, (on or self.runtime).device, None)

    def _best(self, problem: Problem, device: Device, kernel: str | None) -> Choice:
        frugal = best_within(problem, device, kernel, 0) if self.is_frugal else None
        return frugal or choose(problem, device, kernel)

    def emit(self, problem: Problem, choice: Choice | None = None, on: Runtime | None = None) -> None:
        """Adds the launches for the call's product, or a part of it, which a kernel can take as it stands."""
        choice = choice or self.choose(problem)
        self.emit_auxiliary(problem, choice, on)
        self._offer(choice, choice.estimate)

    def emit_auxiliary(self, problem: Problem, choice: Choice | None = None, on: Runtime | None = None) -> None:
        """Adds the launches for a problem that only serves the product, such as a copy. It may take any kernel."""
        choice = choice or self.choose_auxiliary(problem, on)
        for launch in choice.family.emit(problem, choice.config, self.workspace):
            self.launch(launch, on)

    def launch(self, launch: Launch, on: Runtime | None = None) -> None:
        """Adds one launch. Like the two methods above, it uses the device that multiplies unless `on` is given."""
        runtime = on or self.runtime
        self.steps.append(Compute(runtime, launch, runtime is not self.home))

    def add_steps(self, steps: Sequence[Step], typical: "Program") -> None:
        """Adds steps that were put together from branches, such as a loop.

        If the program has no `choice` yet, it takes the choice and the estimate of the branch `typical`.
        """
        self.steps += steps
        self._offer(typical.choice, typical.estimate)

    def _offer(self, choice: Choice | None, estimate: float) -> None:
        if not self._choice:
            self._choice, self.estimate = choice, estimate

    def reserve(self, byte_count: int) -> int:
        """Adds a buffer on the device that multiplies, and returns its slot."""
        if not self.is_remote:
            return self.workspace.reserve(byte_count)
        self.remote[slot := self.workspace.reserve(0)] = byte_count
        return slot

    @property
    def memory(self) -> int:
        """The bytes in the workspace, on both devices together."""
        return sum(self.workspace.sizes) + sum(self.remote.values())

    def branch(self) -> "Program":
        """Returns an empty program whose workspace slots follow this program's.

        A branch is used to try out a lowering, or to make the body of a loop. `extend` adds it to this program.
        """
        branch = Program(self.options, self._lowering, self.home, self.runtime, self.workspace.next_slot, self.progress)
        branch.is_frugal = self.is_frugal
        return branch

    def extend(self, branch: "Program") -> None:
        """Adds a branch's steps, buffers and notes. This program must have reserved no buffer since it branched."""
        assert branch.workspace.first_slot == self.workspace.next_slot
        self.add_steps(branch.steps, branch)
        self.workspace.sizes += branch.workspace.sizes
        self.remote |= branch.remote
        self.notes += branch.notes
        self.mover = self.mover or branch.mover

    @contextlib.contextmanager
    def repeated(self, loops: Sequence[BatchLoop]) -> Iterator["Program"]:
        """Yields a branch. When the `with` block ends, adds the branch's steps, repeated for each turn of `loops`."""
        yield (body := self.branch())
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
        self.extend(body)

    def load(self) -> None:
        """Compiles the launches, or takes them from a cache, unless that has been done already."""
        for step in () if self.is_loaded else computes_in(self.steps):
            step.load()
        self.is_loaded = True

    def run(self, addresses: list[Address], scalars: Sequence[Any], stream: Stream, mover: Any = None) -> None:
        """Runs the steps. `addresses` has an address for each slot: the call's arrays, and then the workspace."""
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
            mover.settle()  # the allocations are ordered on the kernels' stream, so the copies must wait for that
            for step in self.steps:
                step.run(addresses, scalars, stream, mover)

    @property
    def source(self) -> str:
        """The generated code of every distinct kernel in the program."""
        return "\n\n".join(dict.fromkeys(step.launch.source for step in computes_in(self.steps)))

    def describe(self) -> list[str]:
        if not (choice := self.choice):
            return ["kernel: none, as the result is empty"]
        lines = [f"kernel: {choice.name}", f"why: {choice.reason}", f"estimate: {self.estimate * 1e6:.1f} us"]
        return [*lines, *self.notes, *(line for step in self.steps for line in step.describe())]
