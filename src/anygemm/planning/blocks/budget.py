"""Keeps a problem within the memory that it may use, by lowering it to a loop over blocks that fit.

Each public function serves one kind of lowering, and describes its needs as a `Demand`. Two limits appear throughout.
The *budget* bounds all the memory that the steps use. The *room* is the limit given to `plan_blocks`, which does not
know the kernels' own workspace, so the room is reduced until the total fits the budget.
"""

import math
from dataclasses import replace

from anygemm.core.problem import COLUMNS, DEPTH, ROWS, Problem
from anygemm.generators.family import Device
from anygemm.generators.gpu import GpuDevice
from anygemm.planning.blocks.blocking import Blocking, BudgetError, Demand, least_memory, plan_blocks
from anygemm.planning.blocks.epilogues import narrowed
from anygemm.planning.blocks.loop import BlockLowering, emit_blocks
from anygemm.planning.blocks.sources import BlockSource, sources_of
from anygemm.planning.choice import best_within
from anygemm.planning.costs import seconds_for_blocks
from anygemm.planning.movers import OVERLAPPING
from anygemm.planning.program import Program
from anygemm.support import dtypes

# The budget in bytes if the caller sets none. On a GPU it is at most half of the memory. A larger budget would save few
# copies, and other programs may want the memory.
_DEFAULT_BUDGET = 4 << 30
# The most scratch bytes that `lower_blocks` aims to give a block, when the matrices are used where they lie.
_GPU_SCRATCH, _HOST_SCRATCH = 256 << 20, 16 << 20
_FEW_ROWS = 256  # with no budget, `lower_blocks` leaves N uncut if its scratch memory holds this many whole rows
_WORK_PER_REPORT = 1 << 36  # one core's multiply-adds between two reports of progress: about a second's worth


def stream_blocks(program: Program, problem: Problem, lower: BlockLowering) -> None:
    """Lowers a product of host arrays, whose blocks pass through buffers on the device that multiplies them."""
    device = program.runtime.device
    epilogue, operand_types = narrowed(problem, device.lacking)
    sources = sources_of(problem, operand_types)
    demand = replace(
        _demand(problem, sources, device, whole_groups=(ROWS, COLUMNS, DEPTH)),
        sums_in_result=dtypes.native(problem.out.dtype) == problem.accumulator,
        overlaps=device.kind in OVERLAPPING,
        most_work=_WORK_PER_REPORT * device.cores if program.progress and device.is_host else math.inf,
    )
    budget = _budget(device, program.options.memory)
    branch, _ = _fitted(program, replace(problem, epilogue=epilogue), sources, demand, budget, budget, lower)
    program.extend(branch)


def bound_workspace(program: Program, problem: Problem) -> None:
    """Lowers a product whose arrays are already on their GPU, with a workspace that fits the budget.

    If the best kernel needs too much, this takes a kernel that needs less or cuts the product into blocks, whichever is
    expected to be faster.
    """
    runtime, budget = program.runtime, program.options.memory or 0
    (best := program.branch()).emit(problem)
    if best.memory <= budget:
        return program.extend(best)
    options: list[tuple[float, Program]] = []
    if choice := best_within(problem, runtime.device, program.options.kernel, budget):
        (leaner := program.branch()).emit(problem, choice)
        options.append((choice.estimate, leaner))
    sources = sources_of(problem, [operand.dtype for operand in problem.operands])
    demand = _demand(problem, sources, runtime.device, whole_groups=(ROWS, DEPTH))
    try:
        room = Blocking(demand, demand.sizes).memory
        blocked, blocking = _fitted(
            program, problem, sources, demand, room, budget, lambda body, part, *_: body.emit(part)
        )
        options.append((seconds_for_blocks(blocked, blocking.count), blocked))
    except BudgetError:
        if not options:
            raise
    program.extend(min(options, key=lambda option: option[0])[1])


def lower_blocks(
    program: Program,
    problem: Problem,
    lower: BlockLowering,
    scratch: float,
    is_chained: bool = False,
    most_columns: float = math.inf,
) -> Blocking:
    """Lowers a reduction or a search in blocks, and returns the blocking. `lower` adds the steps of a block.

    K is never cut, and a block needs `scratch` bytes for each element of its result. With `is_chained`, the blocks
    along N form a chain, in which each block updates the result that the block before it left.
    """
    device, memory, is_at_home = program.runtime.device, program.options.memory, not program.is_remote
    has_panels = bool(problem.b.encoding and not problem.b.coded)
    in_place = is_at_home and (not device.is_host or memory is None or has_panels)
    epilogue, operand_types = narrowed(problem, () if is_at_home else device.lacking)
    sources = sources_of(problem, operand_types)
    if not in_place:
        room: float = _budget(device, memory)
        budget = room
    else:
        room = min(memory or math.inf, _HOST_SCRATCH if device.is_host else _GPU_SCRATCH)
        budget = (memory or math.inf) - program.memory
    fixes_order = problem.batch_invariant and is_chained
    # Blocks of whole rows make the fewest records (see `core/reduction.py`), so N is cut only if few rows fit.
    has_whole_rows = in_place and memory is None and problem.n * min(problem.m, _FEW_ROWS) * scratch <= room
    has_whole_rows = has_panels or fixes_order or (has_whole_rows and problem.n <= most_columns)
    demand = replace(
        _demand(problem, sources, device, ()),
        whole=(DEPTH, *[COLUMNS] * has_whole_rows),
        overlaps=device.kind in OVERLAPPING and not in_place,
        most_columns=most_columns,
        # Under a budget, a token amount lets `_fitted` shrink a block that has no other memory. That also shrinks the
        # workspace that the block needs for each of its rows and columns.
        scratch=max(scratch, 1e-3 * (memory is not None)),
        in_place=in_place,
        chain=COLUMNS if is_chained else DEPTH,
    )
    try:
        branch, blocking = _fitted(
            program, replace(problem, epilogue=epilogue), sources, demand, int(room), budget, lower
        )
    except BudgetError as error:
        raise BudgetError(memory or int(room), error.least + program.memory * in_place) from None
    program.extend(branch)
    return blocking


def blocks_for_byte_planes(program: Program, problem: Problem, lower: BlockLowering, most_depth: int) -> Blocking:
    """Lowers a product in blocks whose K is at most `most_depth`, and returns the blocking.

    The arrays may be on the device that multiplies or on the host. A block's byte planes take several times the memory
    of its matrices, and by default may use up to an eighth of a GPU's memory.
    """
    device, memory, is_at_home = program.runtime.device, program.options.memory, not program.is_remote
    sources = sources_of(problem, [dtypes.native(operand.dtype) for operand in problem.operands])
    overlaps = not is_at_home and device.kind in OVERLAPPING
    demand = replace(_demand(problem, sources, device, ()), whole=(DEPTH,), most_depth=most_depth, overlaps=overlaps)
    usual = min(_DEFAULT_BUDGET, device.memory // 8) if isinstance(device, GpuDevice) else None
    budget = _budget(device, memory or usual)
    branch, blocking = _fitted(program, problem, sources, demand, 2**62 if is_at_home else budget, budget, lower)
    program.extend(branch)
    return blocking


def _fitted(
    program: Program,
    problem: Problem,
    sources: list[BlockSource],
    demand: Demand,
    room: int,
    budget: float,
    lower: BlockLowering,
) -> tuple[Program, Blocking]:
    """Returns a branch with the steps for all the blocks, and its blocking. Raises BudgetError if no block fits.

    The blocks are first planned for `room` bytes. They are then made smaller until the branch's whole memory, which
    includes the kernels' workspace, is within `budget`. If even the smallest need too much, the search is repeated with
    kernels that have no workspace.
    """
    least_room, needs = least_memory(demand), []
    for is_frugal in (False, True):
        size = max(room, least_room)
        while True:
            (trial := program.branch()).is_frugal |= is_frugal
            emit_blocks(trial, problem, sources, blocking := plan_blocks(demand, size), lower)
            if trial.memory <= budget:
                return trial, blocking
            if size == least_room:
                break
            # Shrink in proportion to the excess, but by at least a tenth and by at most three quarters.
            size = max(int(blocking.memory * min(max(budget / (trial.memory or 1), 0.25), 0.9)) - 1, least_room)
        needs.append(trial.memory)
    raise BudgetError(int(budget), min(needs))


def _budget(device: Device, memory: int | None) -> int:
    """Returns the bytes that blocks may use: the caller's `memory`, up to 90% of a GPU's, or else the default."""
    if not isinstance(device, GpuDevice):
        return memory or _DEFAULT_BUDGET
    return min(memory, device.memory * 9 // 10) if memory else min(_DEFAULT_BUDGET, device.memory // 2)


def _demand(problem: Problem, sources: list[BlockSource], device: Device, whole_groups: tuple[int, ...]) -> Demand:
    """Returns the demand that all lowerings start from. A grouped product is not cut along the axes `whole_groups`."""
    return Demand(
        sizes=problem.sizes,
        parts=tuple(source.part for source in sources),
        sum_size=problem.accumulator.itemsize,
        whole=whole_groups if problem.groups else (DEPTH,) * bool(problem.batch_invariant or problem.b.coded),
        reread_cost=0.25 if device.is_host else 0.05,
        most_buffer=getattr(device, "max_binding", None) or math.inf,
    )
