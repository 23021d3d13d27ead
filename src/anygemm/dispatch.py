"""The path of every call: hand on those that are another library's, and run the plan of the rest."""

from collections.abc import Sequence
from typing import Any

from anygemm import interop
from anygemm.forking import import_whole
from anygemm.interop import ADAPTERS
from anygemm.interop.meaning import defers_in_numpy
from anygemm.planning import fallback
from anygemm.planning.cache import plan_for, plans
from anygemm.problem.normalise import OUT_SLOT
from anygemm.problem.recipe import DEFAULTS, Recipe


def run(recipe: Recipe, arrays: Sequence[Any], scalars: Sequence[Any] = ()) -> Any:
    """Computes one call. `arrays` is a, b, out or None, and then whatever else the recipe reads."""
    for array in arrays:
        if type(array) not in ADAPTERS:
            return _run_guests(recipe, arrays, scalars)
    plan, addresses = plan_for(recipe, arrays)
    return plan.run(arrays, addresses, scalars) if plan else fallback.product(recipe.checked(), arrays, scalars)


def multiply(a: Any, b: Any) -> Any:
    """`run` for the commonest call, `matmul(a, b)`, with its loops written out."""
    try:
        a_signature, a_address = ADAPTERS[type(a)].describe(a)
        b_signature, b_address = ADAPTERS[type(b)].describe(b)
        plan = plans[DEFAULTS, a_signature, b_signature, None]
    except KeyError:
        plan = None
    return plan.run((a, b, None), [a_address, b_address, None], ()) if plan else run(DEFAULTS, (a, b, None))


def _run_guests(recipe: Recipe, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
    if any(map(interop.is_lazy, arrays)):
        return import_whole("anygemm.scaling.distributed").lazy_product(recipe.checked(), arrays, scalars, run)
    if recipe._replace(dtype=None) == DEFAULTS and any(map(defers_in_numpy, arrays)):
        given = {"out": arrays[OUT_SLOT], "dtype": recipe.dtype}
        return fallback.MATMUL(*arrays[:2], **{name: value for name, value in given.items() if value is not None})
    natives, restore = interop.naturalise(arrays, recipe.array_names)
    return restore(run(recipe, natives, scalars))
