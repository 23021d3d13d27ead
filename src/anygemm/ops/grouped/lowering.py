"""Lowers a grouped product.

Kernels read the groups' ends themselves, so the usual rules of `ops/rules.py` apply. One rule is added, for host arrays
that are streamed in blocks, because their groups may not all fit the memory budget at once.
"""

import contextlib
import functools
from collections.abc import Iterator

from anygemm.core import rewrite
from anygemm.core.problem import Problem
from anygemm.core.views import View
from anygemm.frameworks.dlpack import host_array
from anygemm.ops.rules import RULES, stream_blocks
from anygemm.planning.blocks.blocking import BudgetError
from anygemm.planning.program import Program
from anygemm.planning.rules import Rule
from anygemm.planning.steps import Loop, Turn
from anygemm.runtimes.runtime import Address
from anygemm.support.fork_safety import preparing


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
    a, b, out, groups, start_of_plan = problem.a, problem.b, problem.out, problem.groups, program.branch()
    assert groups

    @functools.lru_cache(maxsize=256)
    @preparing
    def planned(rows: int, has_b: bool) -> Program:
        """Plans a group of this many rows. Rows past the last end have no B, and are stored as zeros."""
        part = rewrite.moving_window(problem, (1, 1, rows, problem.n, problem.k), hops=(0, 0, 1, 0, 0))
        (body := start_of_plan.branch()).lower(rewrite.first_group(part) if has_b else rewrite.epilogue_only(part))
        return body

    def turns(addresses: list[Address]) -> Iterator[Turn]:
        start, ends = 0, host_array(addresses[groups.ends.slot], View.of(groups.ends), None).ravel().tolist()
        for group, end in enumerate([*ends, problem.m]):
            if (end := min(end, problem.m)) > start:
                body = planned(end - start, group < groups.count)
                scratch = [program.home.allocate(size, None) for size in body.workspace.sizes]
                moved = addresses[: body.workspace.first_slot] + [memory.address for memory in scratch]
                moved[a.slot] += start * a.strides[2]
                moved[b.slot] += group * groups.stride
                moved[out.slot] += start * out.strides[2]
                yield [body], moved
                start = end

    typical = planned(problem.m, True)  # planned ahead, so that any refusal comes before anything is written
    program.add_steps([Loop(f"planned anew for each of {groups.count} groups", [], turns)], typical)


GROUPED_RULES: tuple[Rule[Problem], ...] = (
    *RULES[:-1],
    Rule("streamed groups", lambda _, problem: problem.groups, _stream_groups),
    RULES[-1],
)
