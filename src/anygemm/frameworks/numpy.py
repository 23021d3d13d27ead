"""The adapter for NumPy arrays."""

import ctypes
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.matrix import MAX_ALIGNMENT, alignment_of
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.frameworks.adapter import Adapter, Allocator
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime
from anygemm.support import probing

_read_pointer = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts the data pointer straight after the object's header
_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE, read directly as `flags.writeable` warns on results of np.broadcast_arrays


def _address_by_layout(array: NDArray[Any]) -> int:
    return _read_pointer(id(array) + _DATA_FIELD).value


def _layout_holds() -> bool:
    sample = np.empty(3)[1:]
    return sys.implementation.name == "cpython" and _address_by_layout(sample) == sample.ctypes.data


# Reading the data pointer straight from the object is ten times faster than `array.ctypes.data`.
address_of = _address_by_layout if probing.holds(_layout_holds) else lambda array: array.ctypes.data


class NumpyAdapter(Adapter):
    precedence = 0

    def describe(self, array: NDArray[Any]) -> tuple[Hashable, int]:
        address, dtype, writable = address_of(array), array.dtype, array.flags.num & _WRITEABLE
        # `dtype.num` is included because long and longlong compare equal, but their scalars differ in class.
        return (dtype, dtype.num, array.shape, array.strides, address % MAX_ALIGNMENT, writable), address

    def view(self, array: NDArray[Any]) -> View:
        writable = bool(array.flags.num & _WRITEABLE)
        return View(array.dtype, array.shape, array.strides, alignment_of(address_of(array)), writable)

    def runtime(self, array: NDArray[Any]) -> Runtime:
        return runtime_for("cpu")

    def allocator(self, like: Any, view: View) -> Allocator:
        shape, dtype = view.shape, view.dtype

        def allocate(_: Any) -> tuple[NDArray[Any], int]:
            array = np.empty(shape, dtype)
            return array, address_of(array)

        return allocate

    def finish(self, result: NDArray[Any], arrays: Sequence[Any], stream: None) -> Any:
        """Returns a new result of no dimensions as a scalar, as `numpy.matmul` does."""
        return result if result is arrays[OUT_SLOT] or result.ndim else result[()]
