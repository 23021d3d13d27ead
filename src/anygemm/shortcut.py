"""The shortest way for a product on the CPU: one call of generated code, which finds what to run in a table.

A call that it does not find goes by the planner, and the table then learns from its plan.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from anygemm import interop, probing
from anygemm.forking import unforkable
from anygemm.interop.adapter import HostAdapter
from anygemm.planning import cache, tuning
from anygemm.planning.plan import CallPlan
from anygemm.problem.normalise import FIRST_OPERAND_SLOT
from anygemm.problem.problem import Problem
from anygemm.problem.promotion import decide_types
from anygemm.problem.recipe import Recipe
from anygemm.problem.views import FACTORS

Keys = tuple[bytes | None, bytes | None]  # exact and general: what the call looked for in vain
_DECLINED: Keys = (None, None)
_BRIEF_SECONDS = 1e-6  # a product that takes less keeps the GIL

_readers: dict[type, Any] = {}
_met: set[type] = {type(None)}


def _declining(caller: Any, arrays: tuple[Any, ...], scalars: Sequence[Any]) -> Any:
    return _DECLINED


# Gives the result, or `Keys`. Nothing is generated until some product has been planned for the CPU.
call: Callable[[Any, tuple[Any, ...], Sequence[Any]], Any] = _declining


def learn(caller: Any, plan: CallPlan, arrays: Sequence[Any], keys: Keys) -> bool:
    """Returns whether the same `call` would now get further. `caller` is the recipe, or a holder of this one plan."""
    exact, general = keys
    if not exact:
        return not _met.issuperset(map(type, arrays)) and _meet(arrays)
    with unforkable():
        if is_general := general and isinstance(caller, Recipe):
            entry = _general_entry(plan, arrays, general)
        elif not (entry := _exact_entry(plan, arrays)):
            return False
    cache.remember(cache.shortcuts, (caller, general if is_general else exact), entry)
    return True


@unforkable()
def _meet(arrays: Sequence[Any]) -> bool:
    from anygemm.runtimes.cpu.native.arrays import layouts_hold, reader_for
    from anygemm.runtimes.cpu.native.call import native_call

    global call
    if call is _declining and probing.holds(layouts_hold):
        call = native_call(cache.shortcuts, _readers, _DECLINED)
    for array in arrays:
        room = getattr(interop.adapter_of(array), "room", None)
        if room and type(array) not in _met and (reader := reader_for(array, room)):
            _readers[type(array)] = reader
        _met.add(type(array))
    return True


def _exact_entry(plan: CallPlan, arrays: Sequence[Any]) -> Any:
    program, launcher = plan.program, plan.sole_launcher()
    if launcher.is_long or not program.choice:
        return None
    launch = functools.partial(launcher.native, plan.adapter.stream(arrays[plan.leader], arrays))
    fixed = launch() if launcher.useful_threads == 1 else b""
    return _entry(plan, arrays, fixed or launch, len(fixed), program.choice.estimate > _BRIEF_SECONDS, launcher)


def _general_entry(plan: CallPlan, arrays: Sequence[Any], key: bytes) -> Any:
    from anygemm.generators.cpu.unplanned import largest_launch
    from anygemm.runtimes.cpu.native.shapes import kind_of

    problem, runtime = plan.product.problem, plan.home
    if not (problem and _needs_no_plan(plan, problem)):
        return _entry(plan, arrays, b"", -1, False, None)
    launcher: Any = runtime.load(largest_launch(problem, kind_of(key), runtime.device))  # type: ignore[arg-type]
    launch = launcher.native(None)
    return _entry(plan, arrays, launch, len(launch), False, launcher)


def _needs_no_plan(plan: CallPlan, problem: Problem) -> bool:
    """Whether every small product of these types would get the same checks and the same bits from a plan."""
    from anygemm.generators.cpu import small

    recipe, device, (a, b, out) = plan.program.recipe, plan.home.device, plan.views[:FIRST_OPERAND_SLOT]
    if recipe.kernel or recipe.memory or recipe.batch_invariant or recipe.is_grouped or recipe.types:
        return False
    others = out, plan.views[FIRST_OPERAND_SLOT:], recipe.formula, recipe.dtype, True
    shallow, deep = (decide_types(replace(a, shape=(k,)), b, *others) for k in (1, small.MOST_SIDE))
    return (
        shallow == deep
        and not recipe.formula.skips_product
        and set(FACTORS).isdisjoint(recipe.formula.operand_names)
        and small.has_one_rounding(problem, device.isa)  # type: ignore[attr-defined]
        and not tuning.covers_work_under(small.MOST_WORK, device)
    )


def _entry(plan: CallPlan, arrays: Sequence[Any], launch: Any, launch_bytes: int, releases_gil: bool, kept: Any) -> Any:
    from anygemm.generators.cpu.launch import packed_scalars
    from anygemm.runtimes.cpu.native.call import NativeEntry, Numbers

    adapter, result, types = plan.adapter, plan.product.result, plan.scalar_types
    assert isinstance(adapter, HostAdapter)

    def pack_scalars(scalars: Sequence[Any]) -> bytes:
        return packed_scalars([convert(value) for convert, value in zip(types, scalars, strict=False)])

    numbers = Numbers(launch_bytes, releases_gil, result.dtype.itemsize)
    return NativeEntry(
        struct.pack(f"{len(numbers)}q", *numbers),
        launch,
        pack_scalars if types else None,
        adapter.empty,
        result.shape,
        adapter.own_type(result.dtype),
        adapter.finish,
        kept=(kept, *map(type, arrays)),
    )
