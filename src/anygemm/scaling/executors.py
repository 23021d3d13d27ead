"""Decides how a problem gets to its device and stays within its budget."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from anygemm.forking import unforkable
from anygemm.generators.family import Device, Workspace
from anygemm.generators.gpu import GpuDevice
from anygemm.planning.choice import candidates
from anygemm.planning.program import Executor, Program
from anygemm.planning.recipe import Recipe
from anygemm.problem import dtypes
from anygemm.problem.dtypes import DType
from anygemm.problem.problem import A_AXES, B_AXES, COLUMNS, DEPTH, RESULT_AXES, ROWS, Problem
from anygemm.runtimes.runtime import Runtime
from anygemm.scaling import epilogues
from anygemm.scaling.blocked import Blocked, Progress
from anygemm.scaling.blocks import Blocking, BudgetError, Demand, plan_blocks
from anygemm.scaling.detours import GroupByGroup, HostEpilogue
from anygemm.scaling.movers import OVERLAPPING
from anygemm.scaling.windows import Source

_DEFAULT_BUDGET = 4 << 30  # or half of the GPU's memory. More would save few copies, and others may want it.
_WATCHED_WORK = 1 << 36  # multiply-adds for a core between two reports of progress: about a second's worth
_LAUNCH_SECONDS = 20e-6  # the host's time for one block


@unforkable()
def blocked_executor(
    home: Runtime, runtime: Runtime, problem: Problem, slot_count: int, recipe: Recipe, progress: Progress | None = None
) -> Executor:
    """For a problem whose arrays are on `home`, to be computed on `runtime` within the recipe's `memory`."""
    if home.device.kind != "cpu":
        return _on_their_gpu(runtime, problem, slot_count, recipe)
    lacking = runtime.device.lacking
    epilogue, operand_types = epilogues.narrowed(problem, lacking)

    def again(changed: Problem) -> Executor:
        return blocked_executor(home, runtime, changed, slot_count, recipe, progress)

    if problem.accumulator not in lacking and any(node.dtype in lacking for node in epilogue.nodes):
        return HostEpilogue(home, problem, slot_count, again)
    sources = _sources(problem, operand_types)
    demand = _demand(problem, sources, runtime.device)
    demand = replace(demand, overlaps=runtime.device.kind in OVERLAPPING)
    if progress and home is runtime:
        demand = replace(demand, most_work=_WATCHED_WORK * runtime.device.cores)
    budget = _budget(runtime.device, recipe.memory)

    def build(blocking: Blocking) -> Blocked:
        return Blocked(home, runtime, replace(problem, epilogue=epilogue), sources, blocking, recipe.kernel, progress)

    if not problem.groups:
        return _fitted(demand, budget, budget, build)
    # Under batch_invariant the number of rows must not decide between two routes.
    if not problem.batch_invariant:
        with contextlib.suppress(BudgetError):
            return _fitted(replace(demand, whole=(ROWS, COLUMNS, DEPTH)), budget, budget, build)
    return GroupByGroup(home, problem, again)


def _on_their_gpu(runtime: Runtime, problem: Problem, slot_count: int, recipe: Recipe) -> Executor:
    """Only the workspace counts. It shrinks with smaller blocks or with a leaner kernel, whichever is faster."""
    budget, program = recipe.memory, Program(runtime, problem, slot_count, recipe.kernel)
    if budget is None or sum(program.workspaces) <= budget:
        return program
    options: list[tuple[float, Executor]] = []
    for choice in candidates(problem, runtime.device, recipe.kernel):
        choice.family.emit(problem, choice.config, workspace := Workspace(slot_count))
        if sum(workspace.sizes) <= budget:
            options.append((choice.estimate, Program(runtime, problem, slot_count, choice.name)))
            break
    sources = _sources(problem, [operand.dtype for operand in problem.operands])
    demand = replace(_demand(problem, sources, runtime.device), sums_in_result=False)
    room = Blocking(demand, demand.sizes).memory
    try:
        blocked = _fitted(
            demand, room, budget, lambda blocking: Blocked(runtime, runtime, problem, sources, blocking, recipe.kernel)
        )
        options.append((blocked.blocking.count * max(blocked.main.choice.estimate, _LAUNCH_SECONDS), blocked))
    except BudgetError:
        if not options:
            raise
    return min(options, key=lambda option: option[0])[1]


def _fitted(demand: Demand, room: int, budget: int, build: Callable[[Blocking], Blocked]) -> Blocked:
    """A kernel's workspace is known only once its block is, so the blocks shrink until both fit in the budget."""
    least = None
    while True:
        try:
            blocking = plan_blocks(demand, room)
        except BudgetError as error:
            raise BudgetError(budget, least or error.least) from None
        blocked = build(blocking)
        if (least := sum(blocked.sizes)) <= budget:
            return blocked
        room = int(blocking.memory * min(max(budget / least, 0.25), 0.9)) - 1


def _budget(device: Device, memory: int | None) -> int:
    if not isinstance(device, GpuDevice):
        return memory or _DEFAULT_BUDGET
    return min(memory, device.memory * 9 // 10) if memory else min(_DEFAULT_BUDGET, device.memory // 2)


def _sources(problem: Problem, operand_types: list[DType]) -> list[Source]:
    a, b, out = problem.a, problem.b, problem.out
    b_axes: tuple[int | None, ...] = B_AXES
    others = [Source.of(each, RESULT_AXES, dtype) for each, dtype in zip(problem.operands, operand_types, strict=True)]
    if groups := problem.groups:
        b = b.stacked()
        b_axes = (None, None, DEPTH, COLUMNS)
        others = [Source.of(groups.ends, (None,) * 4, groups.ends.dtype)]
    return [
        Source.of(a, A_AXES, dtypes.native(a.dtype)),
        Source.of(b, b_axes, dtypes.native(b.dtype)),
        Source(out, RESULT_AXES, dtypes.native(out.dtype), by_columns=False),
        *others,
    ]


def _demand(problem: Problem, sources: list[Source], device: Device) -> Demand:
    return Demand(
        sizes=(*problem.batch, problem.m, problem.n, problem.k),
        parts=tuple(source.part for source in sources),
        sum_size=problem.accumulator.itemsize,
        sums_in_result=dtypes.native(problem.out.dtype) == problem.accumulator,
        whole=(ROWS, DEPTH) if problem.groups else (DEPTH,) * problem.batch_invariant,
        reread_cost=0.25 if device.kind == "cpu" else 0.05,
        most_buffer=getattr(device, "max_binding", None) or math.inf,
    )
