"""One small adapter for each array library. A library is imported only after one of its arrays has been seen."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygemm.core.slots import OUT_SLOT
from anygemm.frameworks import dlpack
from anygemm.frameworks.adapter import Adapter
from anygemm.frameworks.array import Array, ArrayAdapter, Borrowed
from anygemm.frameworks.guests import Guest, admit
from anygemm.frameworks.meaning import check_product_labels, has_own_product
from anygemm.frameworks.numpy import NumpyAdapter
from anygemm.runtimes.runtime import Runtime
from anygemm.support.fork_safety import preparing


class _Absent:
    """Describes the None that stands in a call with no `out`."""

    @staticmethod
    def describe(_: None) -> tuple[None, None]:
        return None, None


# By exact type, so that a warm call is one look-up.
ADAPTERS: dict[type, Any] = {np.ndarray: NumpyAdapter(), Array: ArrayAdapter(), type(None): _Absent}


# The array classes whose adapters are loaded on first sight, each by its library and its name.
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
    """Also loads the adapter, the first time that its library is seen."""
    if type(array) not in ADAPTERS:
        for base in type(array).__mro__:
            if (name := (_library_of(base), base.__name__)) in _ARRAY_CLASSES and not has_own_product(array):
                ADAPTERS[type(array)] = ADAPTERS.setdefault(base, _new_adapter(name[0]))
    return type(array) in ADAPTERS


def is_lazy(array: Any) -> bool:
    return _library_of(type(array)) == "dask"


def is_traced(array: Any) -> bool:
    """By JAX, inside `jit`, `grad` or `vmap`."""
    return _library_of(type(array)) == "jax" and isinstance(array, sys.modules["jax"].core.Tracer)


def is_deferred(array: Any) -> bool:
    """Whether it has no values yet."""
    return is_lazy(array) or is_traced(array)


def leader_of(arrays: Sequence[Any]) -> int:
    """The slot of the array whose library allocates and supplies the stream: `out`, else the leading operand."""
    if arrays[OUT_SLOT] is not None and adapter_of(arrays[OUT_SLOT]).precedence > ArrayAdapter.precedence:
        return OUT_SLOT
    return max((0, 1), key=lambda slot: adapter_of(arrays[slot]).precedence)


def views_of(arrays: Sequence[Any]) -> list[Any]:
    """A `View` of each, and None for None."""
    return [None if array is None else adapter_of(array).view(array) for array in arrays]


def home_of(arrays: Sequence[Any], names: Sequence[str]) -> Runtime:
    """The one device that a call's arrays are on."""
    home = adapter_of(arrays[0]).runtime(arrays[0])
    for name, array in zip(names, arrays, strict=True):
        if array is not None and (other := adapter_of(array).runtime(array)) is not home:
            if other.device == home.device:
                raise ValueError(f"a and {name} are in different contexts of {home.device}; all must share one")
            raise ValueError(f"a is on {home.device} but {name} is on {other.device}; all must be on one device")
    return home


def guest_of(array: Any, name: str, call: Sequence[Any] = (), follows_numpy: bool = False) -> Guest:
    """`call` and `follows_numpy` are as in `admit`."""
    if array is None:
        raise TypeError(f"{name} is None, and must be an array")
    if not has_adapter(array):
        return admit(array, name, call, follows_numpy)
    return Guest(array, precedence=0.5 if type(array) is np.ndarray else adapter_of(array).precedence)


def native(array: Any, name: str) -> Any:
    """The array itself if it has an adapter, else a view of it that has one."""
    return guest_of(array, name).native


def naturalise(
    arrays: Sequence[Any], names: Sequence[str], follows_numpy: bool = False
) -> tuple[list[Any], Callable[[Any], Any]]:
    """A call's arrays as ones that have adapters, and the function that turns their result into the caller's kind."""
    check_product_labels(arrays, names)
    guests = [
        Guest(None) if array is None else guest_of(array, name, arrays[:OUT_SLOT], follows_numpy and name != "out")
        for array, name in zip(arrays, names, strict=True)
    ]

    def restore(result: Any) -> Any:
        return in_leading_kind(result, guests[:OUT_SLOT]) if arrays[OUT_SLOT] is None else arrays[OUT_SLOT]

    return [guest.native for guest in guests], restore


def in_leading_kind(result: Any, guests: Sequence[Guest]) -> Any:
    """A native result, as the kind of the guest with the highest precedence."""
    leader = max(guests, key=lambda guest: (guest.precedence, guest.convert is not None), default=Guest(None))
    return leader.convert(result) if leader.convert else result


def as_array(array: Any) -> Array:
    """Any array that has an adapter, as an Array over the same memory and after the work now queued on it."""
    if type(array) is Array:
        return array
    adapter = adapter_of(array)
    view, runtime = adapter.view(array), adapter.runtime(array)
    if view.encoding:
        raise TypeError("a packed or quantised array can only be the b of a product")
    if view.conjugate or view.negate:
        return as_array(array.resolve_conj().resolve_neg())
    runtime.order(adapter.stream(array, (array,)), runtime.stream)
    return Array(runtime, Borrowed(array), adapter.describe(array)[1], view)


def to_numpy(array: Any) -> np.typing.NDArray[Any]:
    """Any array that has an adapter, on the host: the same memory if it is there already."""
    if type(array) is np.ndarray:
        return array
    own = as_array(array)
    return dlpack.host_array(own._address, own._view, own) if own.device == "cpu" else own.numpy()
