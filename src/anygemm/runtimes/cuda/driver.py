"""This module calls the CUDA driver, and turns its error codes into exceptions."""

import ctypes
import functools
import threading
from typing import Any

from cuda.bindings import driver as cu

__all__ = ["Context", "as_argument", "call", "check", "cu", "entry_point"]

CONFIG_BYTES, STREAM_FIELD = 56, 32  # the size of a CUlaunchConfig, and the offset of its hStream, in bytes
_RELAXED = int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)


def check(status: int) -> None:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the CUDA device is out of memory")
    if status:
        raise RuntimeError(f"the CUDA driver failed with {cu.CUresult(status).name}")


def call(function: Any, *arguments: Any) -> Any:
    """Calls a function of `cu`, and returns what follows its status."""
    status, *results = function(*arguments)
    check(status)
    return results[0] if len(results) == 1 else results


def address_of(name: str) -> int:
    """Returns the address of a driver function, in the version that CUDA 12.0 (written 12000) defines."""
    return int(call(cu.cuGetProcAddress, name.encode(), 12000, 0)[0])


@functools.cache
def entry_point(name: str, may_block: bool = False) -> Any:
    """Returns a driver function as a bare ctypes function, which takes ctypes values and returns the status.

    The launch path uses these, since the conversion of arguments in `cu` costs too much there. A function that
    `may_block` releases the GIL while it runs.
    """
    return (ctypes.CFUNCTYPE if may_block else ctypes.PYFUNCTYPE)(ctypes.c_int)(address_of(name))


def as_argument(address: int) -> Any:
    """Returns a pointer in the form that ctypes passes with no conversion."""
    return ctypes.byref(ctypes.c_char.from_address(address))


class _CaptureModes(threading.local):
    """A thread's stack of the stream capture modes to restore, one for each `with` block of a `Context`."""

    def __init__(self) -> None:
        self.outer: list[Any] = []


class Context:
    """A device's primary context, which PyTorch, CuPy and JAX share.

    A `with` block makes the context current, and restores the previous one at its end. The block also runs in the
    relaxed capture mode, so that loading a kernel or freeing memory does not invalidate a graph that is being captured
    on another stream.
    """

    def __init__(self, index: int) -> None:
        self.value = int(call(cu.cuDevicePrimaryCtxRetain, index))
        self._handle, self._modes = as_argument(self.value), _CaptureModes()
        self._push, self._pop = entry_point("cuCtxPushCurrent"), entry_point("cuCtxPopCurrent")
        self._exchange_mode = entry_point("cuThreadExchangeStreamCaptureMode")

    def __enter__(self) -> None:
        if status := self._push(self._handle):
            check(status)
        mode = ctypes.byref(ctypes.c_int(_RELAXED))
        self._exchange_mode(mode)
        self._modes.outer.append(mode)

    def __exit__(self, *_: object) -> None:
        self._exchange_mode(self._modes.outer.pop())
        self._pop(None)
