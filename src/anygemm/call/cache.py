"""Keeps plans in memory, so that a repeated call finds its plan with one look-up."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anygemm.call import in_numpy
from anygemm.call.operation import Call
from anygemm.call.overlap import overlaps
from anygemm.core.slots import A_SLOT, B_SLOT
from anygemm.frameworks import ADAPTERS
from anygemm.runtimes.runtime import Address
from anygemm.support.fork_safety import preparing

if TYPE_CHECKING:
    from anygemm.call.plan import CallPlan

MAX_PLANS = 2048  # the most entries in a table that `remember` fills, which bounds memory when shapes keep changing

# A plan's key is the call, each array's signature, whether A starts where B does, and whether `out` overlaps an input.
plans: dict[tuple[Any, ...], CallPlan | None] = {}
# The table of `fast_path.py`. Its keys are built by generated code, and its values are `NativeEntry`s.
fast_calls: dict[bytes, Any] = {}


def plan_for(call: Call, arrays: Sequence[Any], out_overlaps: bool = False) -> tuple[CallPlan | None, list[Address]]:
    """Finds or makes the plan for a call whose arrays all have adapters. Returns the plan and the arrays' addresses.

    The plan is None if the product goes to NumPy (see `in_numpy.py`). If the addresses show that `out` overlaps an
    input, the result is a second plan, which computes into a scratch buffer.
    """
    signatures: list[Any] = [call]
    addresses = []
    for array in arrays:
        signature, address = ADAPTERS[type(array)].describe(array)
        signatures.append(signature)
        addresses.append(address)
    factors_coincide = addresses[A_SLOT] == addresses[B_SLOT]
    key = (*signatures, factors_coincide, out_overlaps)
    try:
        plan, is_known = plans[key], True
    except (KeyError, TypeError):  # an option that cannot be hashed gets its own error from `checked`
        is_known = False
    if not is_known:
        plan = _new_plan(call, arrays, factors_coincide, out_overlaps)
        remember(plans, key, plan)
    if plan and plan.hazards and overlaps(plan.hazards, addresses):
        return plan_for(call, arrays, out_overlaps=True)
    return plan, addresses


@preparing
def _new_plan(call: Call, arrays: Sequence[Any], factors_coincide: bool, out_overlaps: bool) -> CallPlan | None:
    if arrays[0] is None or arrays[1] is None:
        raise ValueError(f"{'a' if arrays[0] is None else 'b'} is None, and must be an array")
    from anygemm.call.plan import CallPlan  # imported here so that `import anygemm` loads no generator

    call = call.checked()
    return None if in_numpy.takes(call, arrays) else CallPlan(call, arrays, factors_coincide, out_overlaps)


def remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    """Adds an entry to a cache. If the cache is full, its oldest entry is dropped first."""
    with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # another thread is making room as well
        while len(table) >= MAX_PLANS:
            del table[next(iter(table))]
    table[key] = value


def forget_plans() -> None:
    """Drops every plan, so that later calls choose their kernels again. Call this when the tuning has changed."""
    plans.clear()
    fast_calls.clear()
