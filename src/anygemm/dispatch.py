"""The path of every call: describe the arrays, look the plan up or build it, and run it."""

import contextlib
from collections.abc import Sequence
from typing import Any

from anygemm import interop
from anygemm.forking import import_whole, unforkable
from anygemm.interop import ADAPTERS
from anygemm.interop.meaning import defers_in_numpy
from anygemm.planning.call_plan import CallPlan
from anygemm.planning.choice import eligible_families
from anygemm.planning.numpy_plan import NUMPY_MATMUL, NumpyPlan, belongs_to_numpy
from anygemm.planning.program import Executor, Program
from anygemm.planning.recipe import DEFAULTS, Recipe
from anygemm.planning.shortcut import Shortcut
from anygemm.planning.unpacking import Unpacking
from anygemm.problem.normalise import OUT_SLOT
from anygemm.problem.problem import Problem
from anygemm.runtimes.runtime import Address, Runtime

MAX_PLANS = 2048

AnyPlan = CallPlan | NumpyPlan

_plans: dict[tuple[Any, ...], AnyPlan] = {}


def run(recipe: Recipe, arrays: Sequence[Any], scalars: Sequence[Any] = ()) -> Any:
    """Computes one call. `arrays` is a, b, out or None, and then whatever else the recipe reads."""
    for array in arrays:
        if type(array) not in ADAPTERS:
            return _run_guests(recipe, arrays, scalars)
    plan, addresses = plan_for(recipe, arrays)
    return plan.run(arrays, addresses, scalars)


def multiply(a: Any, b: Any) -> Any:
    """`run` for the commonest call, `matmul(a, b)`, with its loops written out."""
    try:
        a_signature, a_address = ADAPTERS[type(a)].describe(a)
        b_signature, b_address = ADAPTERS[type(b)].describe(b)
        plan = _plans[DEFAULTS, a_signature, b_signature, None]
    except KeyError:
        plan = None
    return plan.run((a, b, None), [a_address, b_address, None], ()) if plan else run(DEFAULTS, (a, b, None))


def _run_guests(recipe: Recipe, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
    if any(map(interop.is_lazy, arrays)):
        return import_whole("anygemm.scaling.distributed").lazy_product(recipe.checked(), arrays, scalars, run)
    if recipe._replace(dtype=None) == DEFAULTS and any(map(defers_in_numpy, arrays)):
        given = {"out": arrays[OUT_SLOT], "dtype": recipe.dtype}
        return NUMPY_MATMUL(*arrays[:OUT_SLOT], **{name: value for name, value in given.items() if value is not None})
    natives, restore = interop.naturalise(arrays, recipe.array_names)
    plan, addresses = plan_for(recipe, natives)
    return restore(plan.run(natives, addresses, scalars))


def plan_for(recipe: Recipe, arrays: Sequence[Any]) -> tuple[AnyPlan, list[Address]]:
    """The plan for arrays that all have adapters, and their addresses."""
    signatures: list[Any] = [recipe]
    addresses = []
    for array in arrays:
        signature, address = ADAPTERS[type(array)].describe(array)
        signatures.append(signature)
        addresses.append(address)
    key = tuple(signatures)
    try:
        return _plans[key], addresses
    except (KeyError, TypeError):  # an option that cannot be hashed gets its own error from `checked`
        pass
    if arrays[0] is None or arrays[1] is None:
        raise ValueError(f"{'a' if arrays[0] is None else 'b'} is None, and must be an array")
    checked = recipe.checked()
    with unforkable():
        plan = NumpyPlan(checked, arrays) if belongs_to_numpy(checked, arrays) else CallPlan(checked, arrays, _executor)
    with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # another thread is making room as well
        while len(_plans) >= MAX_PLANS:
            del _plans[next(iter(_plans))]
    _plans[key] = plan
    return plan, addresses


shortcut = Shortcut(lambda arrays: run(DEFAULTS, arrays), lambda arrays: plan_for(DEFAULTS, arrays)[0])


def forget_plans() -> None:
    """For when the tuning has changed."""
    _plans.clear()
    shortcut.forget()


def _executor(home: Runtime, runtime: Runtime, problem: Problem, slot_count: int, recipe: Recipe) -> Executor:
    if problem.b.panels:  # in the CPU's panels, which only its own kernels read; they need no workspace
        if home is runtime and any(not each.refusal(problem) for each in eligible_families(home.device, recipe.kernel)):
            return Program(runtime, problem, slot_count, recipe.kernel)
        return Unpacking(home, problem, slot_count, lambda plain, slots: _executor(home, runtime, plain, slots, recipe))
    if home is runtime and recipe.memory is None:
        return Program(runtime, problem, slot_count, recipe.kernel)
    from anygemm.scaling import blocked_executor

    return blocked_executor(home, runtime, problem, slot_count, recipe)
