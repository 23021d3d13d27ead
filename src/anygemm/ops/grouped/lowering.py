"""Lowers a grouped product.

Kernels read the groups' ends themselves, so the usual rules of `ops/rules.py` apply. The rules here remove a gate or
picked rows where no kernel takes them, and run the groups of host arrays one at a time where that is better.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.problem import Problem
from anygemm.core.views import View
from anygemm.frameworks.dlpack import host_array
from anygemm.generators.registry import row_kernels
from anygemm.ops.gates import GATE_AFTERWARDS, is_taken_whole
from anygemm.ops.rules import RULES, stream_blocks
from anygemm.planning.blocks.blocking import BudgetError
from anygemm.planning.program import Program
from anygemm.planning.rules import Rule
from anygemm.planning.steps import Loop, Turn
from anygemm.runtimes.runtime import Address
from anygemm.support.fork_safety import preparing


def _gather_first(program: Program, problem: Problem) -> Problem:
    """Adds a launch that copies the picked rows of A to scratch."""
    a, device = problem.a, program.home.device
    assert a.picks
    rows = program.workspace.matrix(a.dtype, a.shape, pitch=16)
    program.launch(row_kernels(device).summing_rows(device, a, a.picks.transposed(), None, rows), on=program.home)
    return replace(problem, a=rows)


def _has_experts_to_prepare(program: Program, problem: Problem) -> bool:
    """Whether B is quantised experts on the host, which must be sent, decoded or matched in order before their use."""
    coded = problem.b.coded
    needs_steps = coded and (program.is_remote or coded.is_sideways or coded.is_reordered)
    return bool(problem.groups and needs_steps) and program.home.device.is_host


def _stream_groups(program: Program, problem: Problem) -> None:
    """Multiplies host arrays all at once if all the groups fit the budget, and otherwise one group at a time."""
    if not problem.batch_invariant:  # with batch invariance, the number of rows must not decide the route
        with contextlib.suppress(BudgetError):
            return stream_blocks(program, problem)
    _group_by_group(program, problem)


def _group_by_group(program: Program, problem: Problem) -> None:
    """Adds a loop that runs one plain product for each group.

    The ends are on the host, so each call reads them and plans a product for each group's number of rows. The most
    recently used of those plans are kept.
    """
    groups, start_of_plan = problem.groups, program.branch()
    assert groups

    @functools.lru_cache(maxsize=256)
    @preparing
    def planned(rows: int, has_b: bool) -> Program:
        """Plans a group of this many rows. Rows past the last end have no B, and are stored as zeros."""
        part = rewrite.moving_window(problem, (1, 1, rows, problem.n, problem.k), hops=(0, 0, 1, 0, 0))
        (body := start_of_plan.branch()).lower(rewrite.first_group(part) if has_b else rewrite.zeros(part))
        return body

    def turns(addresses: list[Address]) -> Iterator[Turn]:
        start, ends = 0, host_array(addresses[groups.ends.slot], View.of(groups.ends), None).ravel().tolist()
        for group, end in enumerate([*ends, problem.m]):
            if (end := min(end, problem.m)) > start:
                body = planned(end - start, group < groups.count)
                scratch = [program.home.allocate(size, None) for size in body.workspace.sizes]
                moved = addresses[: body.workspace.first_slot] + [memory.address for memory in scratch]
                for matrix in problem.matrices:
                    moved[matrix.slot] += group * matrix.groups.stride if matrix.groups else start * matrix.strides[2]
                yield [body], moved
                start = end

    typical = planned(problem.m, True)  # planned ahead, so that any refusal comes before anything is written
    program.add_steps([Loop(f"planned anew for each of {groups.count} groups", [], turns)], typical)


GROUPED_RULES: tuple[Rule[Problem], ...] = (
    GATE_AFTERWARDS,
    Rule("gather first", lambda program, own: own.a.picks and not is_taken_whole(program, own), _gather_first),
    Rule("expert by expert", _has_experts_to_prepare, _group_by_group),
    *RULES[:-1],
    Rule("streamed groups", lambda _, problem: problem.groups, _stream_groups),
    RULES[-1],
)
