"""Defines `Array`, anygemm's own array type, for devices and programs that have no array library, and its adapter."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.core.matrix import alignment_of
from anygemm.core.views import View
from anygemm.frameworks import dlpack
from anygemm.frameworks.adapter import Adapter, Allocator
from anygemm.runtimes.runtime import Address, Runtime, Stream, shifted
from anygemm.support import dtypes
from anygemm.support.dtypes import DType


class Borrowed(NamedTuple):
    """The owner of an `Array` over another library's memory. It holds the lender, which keeps that memory alive."""

    lender: object
    is_exposed: bool = True  # another library can reach the memory: see `Memory` in runtimes/runtime.py


class OwnArray:
    """The base of `Array`, `Packed` and `Quantized`: a `View` at an address, in memory that `owner` keeps alive."""

    __array_ufunc__ = None  # makes NumPy leave `ndarray @ self` to our __rmatmul__

    def __init__(self, runtime: Runtime, owner: object, address: Address, view: View) -> None:
        self._runtime, self._owner, self._address, self._view = runtime, owner, address, view
        self._signature = type(self), runtime, *vars(view).values()  # quicker to hash than the view

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._view.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        return self._view.dtype

    @property
    def device(self) -> str:
        """The name of the device that holds the array, such as "cpu" or "cuda:0"."""
        return str(self._runtime.device)

    def __repr__(self) -> str:
        return f"anygemm.{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


class Array(OwnArray):
    """An array on a device, for programs that have no array library for that device.

    `to_device` makes one. Every product takes an `Array` and returns one on the same device, as does `@`, so a chain of
    products needs no copy to the host. There is no indexing or other arithmetic: `numpy()` copies the values back, and
    on the CPU and CUDA another library's `from_dlpack` shares the memory. An `Array` can be pickled.

    Example:
        >>> x = ag.to_device(np.array([[1, 2, 3], [4, 5, 6]], np.float32), "cpu")
        >>> x.T
        anygemm.Array(shape=(3, 2), dtype=float32, device='cpu')
        >>> (x @ x.T).numpy().tolist()
        [[14.0, 32.0], [32.0, 77.0]]
    """

    # api/matmul.py sets these two, because this layer may not import `matmul`.
    __matmul__: ClassVar[Callable[["Array", Any], Any]]
    __rmatmul__: ClassVar[Callable[["Array", Any], Any]]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> "Array":
        """A view of the same memory, with the axes reversed."""
        view = replace(self._view, shape=self.shape[::-1], strides=self._view.strides[::-1])
        return Array(self._runtime, self._owner, self._address, view)

    def numpy(self) -> NDArray[Any]:
        """Waits for the work that is queued on the array, and returns a copy of it as a NumPy array."""
        start, end = self._view.span
        data = np.empty(end - start, np.uint8)
        if _is_exposed(self._owner):
            self._runtime.follow_all(self._runtime.stream)
        if data.size:
            self._runtime.download(data, shifted(self._address, start), self._runtime.stream)
        return np.ndarray(self.shape, self.dtype, data, -start, self._view.strides if data.size else None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._runtime.device
        if device.kind not in ("cpu", "cuda"):
            raise BufferError(f"arrays on {device} have no DLPack form; use .numpy()")
        return (dlpack.CPU, 0) if device.kind == "cpu" else (dlpack.CUDA, device.index)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("an anygemm.Array is only shared as it is; use .numpy() for a copy")
        self._runtime.expose(self._owner)
        if stream != -1:  # in DLPack, -1 asks for no synchronisation
            self._runtime.order(self._runtime.stream, stream or 0)
        return dlpack.write(self._address, self._view, self._owner, device)


def empty(runtime: Runtime, view: View) -> Array:
    memory = runtime.allocate(view.span[1], runtime.stream)
    return Array(runtime, memory, memory.address, view)


def upload(runtime: Runtime, host: NDArray[Any]) -> Array:
    """Copies a host array to a device. The copy's matrices are column-major if the host's are, and else row-major."""
    dtype = dtypes.native(host.dtype)
    if dtype not in dtypes.ALL:
        raise TypeError(f"an array of type {host.dtype} cannot go to a device; use one of {', '.join(dtypes.BY_NAME)}")
    is_transposed = host.ndim > 1 and host.strides[-2] == host.itemsize != host.strides[-1]
    compact = np.asarray(host.mT if is_transposed else host, dtype, order="C")
    view = View.dense(dtype, compact.shape)
    if is_transposed:
        view = replace(view, shape=host.shape, strides=(*view.strides[:-2], view.strides[-1], view.strides[-2]))
    array = empty(runtime, view)
    if compact.size:
        runtime.upload(array._address, compact.reshape(-1).view(np.uint8), runtime.stream)
    return array


class OwnAdapter(Adapter):
    """The methods that the adapters of `Array`, `Packed` and `Quantized` share."""

    def describe(self, array: OwnArray) -> tuple[Hashable, Address]:
        return array._signature, array._address

    def view(self, array: OwnArray) -> View:
        return array._view

    def runtime(self, array: OwnArray) -> Runtime:
        return array._runtime


class ArrayAdapter(OwnAdapter):
    """The adapter of `Array`.

    If another library can reach any of a call's memory, the call is ordered after the work that is already queued on
    every stream (`follow_all`), and before all that is queued later (`lead_all`).
    """

    precedence = 1  # above NumPy's, and below that of other libraries

    def allocator(self, like: Array, view: View) -> Allocator:
        def allocate(like: Array) -> tuple[Array, Address]:
            array = empty(like._runtime, view)
            return array, array._address

        return allocate

    @staticmethod
    def part(array: Array, axis: int, place: slice | int) -> Array:
        view, shape, strides = array._view, list(array.shape), list(array._view.strides)
        shift = strides[axis] * (place.start if isinstance(place, slice) else place)
        if isinstance(place, slice):
            shape[axis] = place.stop - place.start
        else:
            del shape[axis], strides[axis]
        view = replace(view, shape=tuple(shape), strides=tuple(strides), alignment=alignment_of(view.alignment, shift))
        return Array(array._runtime, array._owner, shifted(array._address, shift), view)

    def stream(self, like: Array, arrays: Sequence[Any]) -> Stream:
        runtime, owners = like._runtime, _owners(arrays)
        stream = runtime.current_stream(owners)
        if any(map(_is_exposed, owners)):
            runtime.follow_all(stream)
        return stream

    def release(self, like: Array, arrays: Sequence[Any], stream: Stream) -> None:
        if any(map(_is_exposed, _owners(arrays))):
            like._runtime.lead_all(stream)

    def finish(self, result: Any, arrays: Sequence[Any], stream: Stream) -> Any:
        self.release(arrays[0] if type(arrays[0]) is Array else arrays[1], arrays, stream)
        return result


def _owners(arrays: Sequence[Any]) -> list[object]:
    return [array._owner for array in arrays if type(array) is Array]


def _is_exposed(owner: object) -> bool:
    """Whether another library can reach the memory, and so may use it on streams that we know nothing of."""
    return getattr(owner, "is_exposed", False)
