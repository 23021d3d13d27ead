"""A *guest* is an array whose type has no adapter, such as a JAX array, a subclass of ndarray or a list.

A guest is viewed as a NumPy array or an `Array` for the call. The result is converted back to the guest's type, where
the guest's library offers a way.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from anygemm.core.matrix import alignment_of
from anygemm.core.views import View
from anygemm.frameworks import dlpack
from anygemm.frameworks.array import Array, Borrowed
from anygemm.frameworks.meaning import is_maskable, refuse_mask, refuse_own_product
from anygemm.runtimes.registry import runtime_for, runtimes_of
from anygemm.support.errors import UnsupportedError


class Guest(NamedTuple):
    native: Any  # the same values, as an array that has an adapter
    convert: Callable[[Any], Any] | None = None  # converts a native result to the guest's own type
    precedence: float = 0  # the highest decides the result's type, on the scale of `Adapter.precedence`


def admit(array: Any, name: str, call: Sequence[Any], follows_numpy: bool) -> Guest:
    """Wraps an array that has no adapter as a `Guest`. `name` is the name of the argument.

    `call` holds the product's a and b, which are passed to a NumPy subclass's `__array_wrap__` along with the result.
    `follows_numpy` is true if the call stands for one of NumPy's functions. A masked array is then treated as that
    function would treat it. Otherwise an array with masked elements is refused.
    """
    refuse_own_product(array, name)
    if not follows_numpy:
        refuse_mask(array, name)
    library = type(array).__module__.partition(".")[0]
    if isinstance(array, np.ndarray):
        return _subclass(array, call)
    if library in ("jax", "jaxlib"):
        return _jax(array, name)
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return _cuda_dlpack(array)._replace(convert=_namespace_converter(array))
    if hasattr(array, "__cuda_array_interface__"):
        return _cuda_interface(array, name)
    if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        if array.__dlpack_device__()[0] not in (dlpack.CPU, dlpack.CUDA_HOST):
            raise ValueError(f"{name} is on DLPack device {array.__dlpack_device__()}, which is not a CPU or CUDA")
        capsule = dlpack.export(array)
        return Guest(dlpack.host_array(*dlpack.read(capsule), capsule), _namespace_converter(array))
    if name == "out":
        raise TypeError(f"out must be an array, not a {type(array).__name__}")
    try:
        numbers = np.asarray(array)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if (
        name.partition(" ")[0] in ("a", "b", "operand")
        and numbers.shape == ()
        and numbers.dtype == object
        and not isinstance(array, Number)
    ):
        raise UnsupportedError(f"{name} is a {type(array).__name__}, which is not an array of numbers")
    return Guest(numbers)


def _subclass(array: np.typing.NDArray[Any], call: Sequence[Any]) -> Guest:
    """Admits an instance of a subclass of ndarray, whose `__array_wrap__` will convert the result."""

    def convert(result: Any) -> Any:
        context = (np._core.umath.matmul, tuple(call), 0)  # type: ignore[attr-defined]
        # A masked array's `__array_wrap__` combines the operands' masks element by element, which works only if they
        # have the result's shape. If they do not, masked elements are refused and the context is left out.
        has_odd_mask = is_maskable(array) and any(np.shape(each) != np.shape(result) for each in call)
        for operand, name in zip(call, "ab", strict=False) if has_odd_mask else ():
            refuse_mask(operand, name)
        return array.__array_wrap__(np.asarray(result), None if has_odd_mask else context, np.ndim(result) == 0)

    # As in NumPy, the subclass with the highest priority wraps the result, and one with a negative priority yields to a
    # plain ndarray. arctan maps every priority to between 0 and 1, with ndarray's at 0.5.
    return Guest(np.asarray(array), convert, precedence=0.5 + np.arctan(array.__array_priority__) / np.pi)


def _namespace_converter(array: Any) -> Callable[[Any], Any] | None:
    """Returns the `from_dlpack` of the array's library, if that library follows the array API standard."""
    return array.__array_namespace__().from_dlpack if hasattr(array, "__array_namespace__") else None


def _jax(array: Any, name: str) -> Guest:
    import jax

    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced by JAX; only matmul with no semiring or modulus, gemm with no reduce, and the "
            "contractions work inside jit, grad and vmap"
        )
    if name == "out":
        raise ValueError("out is read-only, as every JAX array is")
    device, *others = array.devices()
    if others:
        raise ValueError(f"{name} is sharded over several devices; all operands must be on one device")
    if device.platform == "cpu":
        return Guest(np.asarray(array), lambda result: jax.device_put(result, device, may_alias=True), precedence=2)
    return _cuda_dlpack(array)._replace(convert=jax.dlpack.from_dlpack, precedence=2)


def _cuda_dlpack(array: Any) -> Guest:
    runtime = runtime_for(f"cuda:{array.__dlpack_device__()[1]}")
    capsule = dlpack.export(array, stream=runtime.current_stream())
    return Guest(Array(runtime, Borrowed(capsule), *dlpack.read(capsule)), precedence=1)


def _cuda_interface(array: Any, name: str) -> Guest:
    from anygemm.runtimes.cuda import index_owning

    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name} has a mask, which a matrix product cannot honour")
    address, is_read_only = interface["data"]
    view = View.dense(np.dtype(interface["typestr"]), tuple(interface["shape"]))
    strides = tuple(interface.get("strides") or view.strides)
    view = replace(view, strides=strides, alignment=alignment_of(address), writable=not is_read_only)
    if not address and 0 not in view.shape:
        raise ValueError(f"{name} has no memory: its address is null")
    return Guest(Array(runtimes_of("cuda")[index_owning(address)], Borrowed(array), address, view), precedence=1)
