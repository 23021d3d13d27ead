"""This module orders work between our streams and other libraries', and follows the graphs that they capture.

The device's context must be current. `Runtime` documents `order`, `follow_all` and `lead_all`.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

from anygemm.runtimes.cuda.driver import call, check, cu, entry_point
from anygemm.runtimes.torch_stream import stream_reader


@contextlib.contextmanager
def _event() -> Iterator[Any]:
    event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        yield event
    finally:
        cu.cuEventDestroy(event)


@functools.cache
def has_context_events() -> bool:
    """Whether the driver has events that span a whole context, which came with CUDA 12.5 (written 12050).

    With them, one stream can wait for all the others, or all for one, on the device. Without them the host must wait.
    """
    return call(cu.cuDriverGetVersion) >= 12050


def order(first: int, then: int) -> None:
    with _event() as event:
        call(cu.cuEventRecord, event, first)
        call(cu.cuStreamWaitEvent, then, event, 0)


def follow_all(stream: int) -> None:
    if not has_context_events():
        return call(cu.cuCtxSynchronize)
    with _event() as event:
        call(cu.cuCtxRecordEvent, call(cu.cuCtxGetCurrent), event)
        call(cu.cuStreamWaitEvent, stream, event, 0)


def lead_all(stream: int) -> None:
    if not has_context_events():
        return call(cu.cuStreamSynchronize, stream)
    with _event() as event:
        call(cu.cuEventRecord, event, stream)
        call(cu.cuCtxWaitEvent, call(cu.cuCtxGetCurrent), event)


def is_capturing(stream: int) -> bool:
    state = ctypes.c_int()
    if stream and (status := entry_point("cuStreamIsCapturing")(ctypes.c_void_p(stream), ctypes.byref(state))):
        check(status)
    return state.value != 0


def latest_nodes(stream: int) -> tuple[int, ...]:
    """Returns the ID of the stream's capture, followed by the graph nodes that the next launch will depend on."""
    _, capture, _, nodes, *_ = call(cu.cuStreamGetCaptureInfo, stream)
    return int(capture), *map(int, nodes)


def callers_streams(index: int) -> list[int]:
    """Returns PyTorch's and CuPy's current streams, leaving out the default stream, which cannot be captured."""
    # A library that another thread is still importing may not have its `cuda` attribute yet.
    torch: Any = sys.modules.get("torch")
    cupy = getattr(sys.modules.get("cupy"), "cuda", None)
    found = []
    if hasattr(torch, "cuda") and torch.cuda.is_initialized() and (stream := stream_reader(index)()):
        found.append(stream)
    if cupy and (stream := cupy.get_current_stream(index).ptr):
        found.append(stream)
    return found


class GraphLoan:
    """Keeps objects alive for the graph that a stream is capturing, until the graph and its copies are destroyed."""

    def __init__(self, stream: int, objects: object) -> None:
        self._objects, self._ended_at = objects, ctypes.c_int64(0)
        # The graph is given a CUDA user object. When the last graph lets go of that, the driver calls a C function on a
        # pointer, from a thread of its own. C's `time` serves: it needs no GIL, and it makes `_ended_at` nonzero.
        clock = ctypes.cdll.ucrtbase._time64 if sys.platform == "win32" else ctypes.CDLL(None).time
        report = cu.CUhostFn(ctypes.cast(clock, ctypes.c_void_p).value)
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = call(cu.cuUserObjectCreate, ctypes.addressof(self._ended_at), report, 1, flags)
        graph = call(cu.cuStreamGetCaptureInfo, stream)[2]
        call(cu.cuGraphRetainUserObject, graph, token, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)

    @property
    def is_over(self) -> bool:
        return self._ended_at.value != 0
