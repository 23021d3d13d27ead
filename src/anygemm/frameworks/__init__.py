"""Connects anygemm to array libraries. A library is imported only after one of its arrays has been seen.

A *native* array is one whose type has an `Adapter` (adapter.py), through which anygemm reads its layout and allocates
results: a NumPy, PyTorch, CuPy or PyOpenCL array, or one of anygemm's own. Any other array is a *guest* (guests.py),
which is viewed as a native array for the call. The *leader* of a call is the array whose library allocates the result
and supplies the stream.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygemm.core.slots import OUT_SLOT
from anygemm.frameworks import dlpack
from anygemm.frameworks.adapter import Adapter
from anygemm.frameworks.array import Array, ArrayAdapter, Borrowed, OwnArray
from anygemm.frameworks.guests import Guest, admit
from anygemm.frameworks.meaning import check_product_labels, has_own_product
from anygemm.frameworks.numpy import NumpyAdapter
from anygemm.runtimes.runtime import Runtime
from anygemm.support.fork_safety import preparing


class _Absent:
    """The adapter for None, which fills the place of `out` in a call that has none."""

    @staticmethod
    def describe(_: None) -> tuple[None, None]:
        return None, None


# The adapter of each array type. It is keyed by the exact type, so that a repeated call needs only one look-up.
ADAPTERS: dict[type, Any] = {np.ndarray: NumpyAdapter(), Array: ArrayAdapter(), type(None): _Absent}


# The array classes, as (library, class name), whose adapters are loaded when an instance is first seen.
_ARRAY_CLASSES = {("torch", "Tensor"), ("cupy", "ndarray"), ("pyopencl", "Array")}


@preparing
def _new_adapter(library: str) -> Adapter:
    if library == "torch":
        from anygemm.frameworks.torch.adapter import TorchAdapter

        return TorchAdapter()
    if library == "cupy":
        from anygemm.frameworks.cupy import CupyAdapter

        return CupyAdapter()
    from anygemm.frameworks.opencl import OpenClAdapter

    return OpenClAdapter()


def _library_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def adapter_of(array: Any) -> Adapter:
    return ADAPTERS[type(array)]


def has_adapter(array: Any) -> bool:
    """Whether the array is native. The first time that a type is seen, this loads and registers its adapter."""
    if type(array) not in ADAPTERS:
        for base in type(array).__mro__:
            if (name := (_library_of(base), base.__name__)) in _ARRAY_CLASSES and not has_own_product(array):
                ADAPTERS[type(array)] = ADAPTERS.setdefault(base, _new_adapter(name[0]))
    return type(array) in ADAPTERS


def is_lazy(array: Any) -> bool:
    return _library_of(type(array)) == "dask"


def is_traced(array: Any) -> bool:
    """Whether the array is a JAX tracer, as it is inside `jit`, `grad` or `vmap`."""
    return _library_of(type(array)) == "jax" and isinstance(array, sys.modules["jax"].core.Tracer)


def is_deferred(array: Any) -> bool:
    """Whether the array has no values yet, because it is a Dask array or a JAX tracer."""
    return is_lazy(array) or is_traced(array)


def leader_of(arrays: Sequence[Any]) -> int:
    """Returns the slot of the call's leader, whose library allocates memory and supplies the stream.

    The leader is `out` if its adapter outranks that of anygemm's own `Array`, as PyTorch's does. Otherwise it is
    whichever of a and b has the higher precedence.
    """
    if arrays[OUT_SLOT] is not None and adapter_of(arrays[OUT_SLOT]).precedence > ArrayAdapter.precedence:
        return OUT_SLOT
    return max((0, 1), key=lambda slot: adapter_of(arrays[slot]).precedence)


def views_of(arrays: Sequence[Any]) -> list[Any]:
    """Returns a `View` of each native array. An entry that is None stays None."""
    return [None if array is None else adapter_of(array).view(array) for array in arrays]


def home_of(arrays: Sequence[Any], names: Sequence[str]) -> Runtime:
    """Returns the runtime of the device that a call's arrays are on. Raises ValueError if they do not share one."""
    home = adapter_of(arrays[0]).runtime(arrays[0])
    for name, array in zip(names, arrays, strict=True):
        if array is not None and (other := adapter_of(array).runtime(array)) is not home:
            if other.device == home.device:
                raise ValueError(f"a and {name} are in different contexts of {home.device}; all must share one")
            raise ValueError(f"a is on {home.device} but {name} is on {other.device}; all must be on one device")
    return home


def guest_of(array: Any, name: str, call: Sequence[Any] = (), follows_numpy: bool = False) -> Guest:
    """Wraps any array, native or not, as a `Guest`. `call` and `follows_numpy` are explained in `admit`."""
    if array is None:
        raise TypeError(f"{name} is None, and must be an array")
    if not has_adapter(array):
        return admit(array, name, call, follows_numpy)
    # 0.5 puts a plain ndarray above a list, at 0, and midway among its subclasses, which range from 0 to 1.
    return Guest(array, precedence=0.5 if type(array) is np.ndarray else adapter_of(array).precedence)


def native(array: Any, name: str) -> Any:
    """Returns the array itself if it has an adapter, and otherwise a native array of the same values."""
    return guest_of(array, name).native


def naturalise(
    arrays: Sequence[Any], names: Sequence[str], follows_numpy: bool = False
) -> tuple[list[Any], Callable[[Any], Any]]:
    """Returns a call's arrays as native ones, and a function that converts the result to the caller's array type."""
    check_product_labels(arrays, names)
    guests = [
        Guest(None) if array is None else guest_of(array, name, arrays[:OUT_SLOT], follows_numpy and name != "out")
        for array, name in zip(arrays, names, strict=True)
    ]

    def restore(result: Any) -> Any:
        return in_leading_kind(result, guests[:OUT_SLOT]) if arrays[OUT_SLOT] is None else arrays[OUT_SLOT]

    return [guest.native for guest in guests], restore


def in_leading_kind(result: Any, guests: Sequence[Guest]) -> Any:
    """Converts a native result to the array type of the guest that has the highest precedence."""
    leader = max(guests, key=lambda guest: (guest.precedence, guest.convert is not None), default=Guest(None))
    return leader.convert(result) if leader.convert else result


def as_array(array: Any) -> Array:
    """Returns a native array as an `Array` over the same memory, ordered after the work now queued on the original.

    A PyTorch tensor that is lazily conjugated or negated is copied first.
    """
    if type(array) is Array:
        return array
    adapter = adapter_of(array)
    view, runtime = adapter.view(array), adapter.runtime(array)
    if isinstance(array, OwnArray):
        raise TypeError("a packed or quantised array can only be the b of a product")
    if view.conjugate or view.negate:
        return as_array(array.resolve_conj().resolve_neg())
    runtime.order(adapter.stream(array, (array,)), runtime.stream)
    return Array(runtime, Borrowed(array), adapter.describe(array)[1], view)


def to_numpy(array: Any) -> np.typing.NDArray[Any]:
    """Returns a native array as a NumPy array, which shares the memory if that is already on the host."""
    if type(array) is np.ndarray:
        return array
    own = as_array(array)
    return dlpack.host_array(own._address, own._view, own) if own.device == "cpu" else own.numpy()
