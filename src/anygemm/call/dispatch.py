"""`run` is the entry point for every call. It tries the fast path, and otherwise finds or makes a plan and runs it."""

from collections.abc import Sequence
from typing import Any

from anygemm import frameworks
from anygemm.call import fast_path, in_numpy
from anygemm.call.cache import plan_for
from anygemm.call.operation import Call, first_equal
from anygemm.frameworks import ADAPTERS
from anygemm.support.fork_safety import preparation


def run(call: Call, arrays: tuple[Any, ...], scalars: Sequence[Any] = ()) -> Any:
    """Computes one call and returns its result.

    `arrays` holds A, B, `out` or None, and then the operation's other arrays. `scalars` holds the epilogue's numbers.
    """
    outcome = fast_path.run(call, arrays, scalars)
    if type(outcome) is not tuple:
        return outcome
    # The fast path did not run the call, and `outcome` holds the keys that it missed. A key contains the `Call`
    # object's address, so the table may yet have an entry for an earlier, equal object.
    if outcome[0] and (first := first_equal(call)) is not call:
        return run(first, arrays, scalars)
    for array in arrays:
        if type(array) not in ADAPTERS:
            return _run_guests(call, arrays, scalars)
    plan, addresses = plan_for(call, arrays)
    if not plan:
        return in_numpy.product(call.checked(), arrays, scalars)
    if plan.is_one_launch and fast_path.learn(call, plan, arrays, outcome):
        return run(call, arrays, scalars)
    if not plan.program.is_loaded:
        with preparation():
            from anygemm.call import precompile
        precompile.compile_ahead(plan)
    return plan.run(arrays, addresses, scalars)


def _run_guests(call: Call, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
    """Computes a call in which some array has no adapter, by delegating it or by viewing such arrays as native ones."""
    operation = call.operation
    if (result := operation.delegate(call.options, arrays, scalars)) is not NotImplemented:
        return result
    for name, array in zip(operation.array_names, arrays, strict=True):
        if frameworks.is_lazy(array):
            raise TypeError(f"{name} is a Dask array, which this function does not take; compute it first")
    natives, restore = frameworks.naturalise(arrays, operation.array_names, operation.wraps_like_numpy)
    return restore(run(call, tuple(natives), scalars))
