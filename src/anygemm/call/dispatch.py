"""The path of every call: hand on those that are another library's, and run the plan of the rest."""

from collections.abc import Sequence
from typing import Any

from anygemm import frameworks
from anygemm.call import fast_path
from anygemm.call.cache import plan_for
from anygemm.core.recipe import DEFAULTS, Recipe, first_equal
from anygemm.core.slots import OUT_SLOT
from anygemm.epilogue.formula import PLAIN
from anygemm.frameworks import ADAPTERS
from anygemm.frameworks.meaning import defers_in_numpy
from anygemm.ops.matmul import in_numpy
from anygemm.support.fork_safety import import_whole


def run(recipe: Recipe, arrays: tuple[Any, ...], scalars: Sequence[Any] = ()) -> Any:
    """Computes one call. `arrays` is a, b, out or None, and then whatever else the recipe reads."""
    outcome = fast_path.call(recipe, arrays, scalars)
    if type(outcome) is not tuple:
        return outcome
    if outcome[0] and (first := first_equal(recipe)) is not recipe:  # the shortcut knows a recipe by its identity
        return run(first, arrays, scalars)
    for array in arrays:
        if type(array) not in ADAPTERS:
            return _run_guests(recipe, arrays, scalars)
    plan, addresses = plan_for(recipe, arrays)
    if not plan:
        return in_numpy.product(recipe.checked(), arrays, scalars)
    if plan.is_one_launch and fast_path.learn(recipe, plan, arrays, outcome):
        return run(recipe, arrays, scalars)
    if not plan.program.is_loaded:
        import_whole("anygemm.call.precompile").anticipate(plan)
    return plan.run(arrays, addresses, scalars)


def _run_guests(recipe: Recipe, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
    if any(map(frameworks.is_lazy, arrays)):
        whole = recipe.checked()._replace(reduce=None)
        product = import_whole("anygemm.ops.matmul.dask_graph").lazy_product(whole, arrays, scalars, run)
        return (
            import_whole("anygemm.ops.search.dask_graph").reduced(product, recipe.reduce) if recipe.reduce else product
        )
    if any(map(frameworks.is_traced, arrays)) and not (recipe.is_grouped or recipe.reduce):
        return import_whole("anygemm.ops.matmul.jax_gradient").traced_product(recipe.checked(), arrays, scalars)
    if recipe._replace(dtype=None) == DEFAULTS and any(map(defers_in_numpy, arrays)):
        given = {"out": arrays[OUT_SLOT], "dtype": recipe.dtype}
        return in_numpy.MATMUL(*arrays[:2], **{name: value for name, value in given.items() if value is not None})
    is_matmul = recipe.formula is PLAIN and not (recipe.is_grouped or recipe.reduce)
    natives, restore = frameworks.naturalise(arrays, recipe.array_names, follows_numpy=is_matmul)
    return restore(run(recipe, tuple(natives), scalars))
