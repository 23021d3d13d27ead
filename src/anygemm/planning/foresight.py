"""Compiles, on idle cores, the kernels that a layer would choose for other numbers of rows.

It starts when the same weights need a second kernel, as that shows that M varies. It changes no choice.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

from anygemm.forking import unforkable
from anygemm.generators.family import Workspace
from anygemm.planning.cache import remember
from anygemm.planning.choice import choose
from anygemm.planning.plan import CallPlan
from anygemm.planning.steps import computes_in
from anygemm.problem import rewrite
from anygemm.problem.problem import ROWS, Problem
from anygemm.runtimes.cpu.threads import allowed_cores
from anygemm.runtimes.runtime import Runtime

_ROW_COUNTS = {round(2 ** (step / 6)) for step in range(6 * 14)}

_latest: dict[tuple[Runtime, Problem], Problem | None] = {}  # by its first row. None once the others have been seen to.


def anticipate(plan: CallPlan) -> None:
    """For a plan that is about to run for the first time."""
    problem, program, runtime = plan.product.problem, plan.program, plan.home
    if (
        not problem
        or problem.groups
        or program.recipe.kernel
        or program.recipe.memory
        or program.runtime is not runtime
    ):
        return
    own = {step.launch.source for step in computes_in(program.steps) if runtime.compilation(step.launch)}
    if not own:
        return
    key = runtime, rewrite.along(problem, ROWS, 0, 1)
    earlier = _latest.get(key, problem)
    if earlier and earlier.m != problem.m:
        tallest = max(earlier, problem, key=lambda each: each.m)  # a single row has no stride
        _start(lambda: _compile_others(tallest, runtime, own, program.workspace.first_slot))
    remember(_latest, key, problem if earlier and earlier.m == problem.m else None)


def _compile_others(problem: Problem, runtime: Runtime, known: set[str], first_slot: int) -> None:
    spare_cores = range(allowed_cores() - len(known))
    for _, compilation in zip(spare_cores, _compilations(problem, runtime, known, first_slot), strict=False):
        _start(compilation)


def _compilations(
    problem: Problem, runtime: Runtime, known: set[str], first_slot: int
) -> Iterator[Callable[[], object]]:
    for rows in sorted(_ROW_COUNTS, key=lambda rows: abs(math.log(rows / problem.m))):
        other = rewrite.along(problem, ROWS, 0, rows)
        choice = choose(other, runtime.device)
        for launch in choice.family.emit(other, choice.config, Workspace(first_slot)):
            if launch.source not in known and (compilation := runtime.compilation(launch)):
                known.add(launch.source)
                yield compilation


def _start(work: Callable[[], object]) -> None:
    """Whatever fails here is left for the call that needs it, if one ever does."""

    def run() -> None:
        with unforkable(), contextlib.suppress(ValueError, RuntimeError, MemoryError):
            work()

    with contextlib.suppress(RuntimeError):  # no more threads
        threading.Thread(target=run, name="anygemm compiler", daemon=False).start()
