"""The adapter for PyOpenCL arrays. Work runs in the arrays' own context and queue, after their pending events."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from anygemm.core.matrix import alignment_of
from anygemm.core.views import View
from anygemm.frameworks.adapter import Adapter, Allocator
from anygemm.runtimes.opencl import is_pending, memory_errors
from anygemm.runtimes.registry import runtimes_of
from anygemm.runtimes.runtime import Region


class OpenClAdapter(Adapter):
    def describe(self, array: Any) -> tuple[Hashable, Region]:
        if array.queue is None:
            raise ValueError("a PyOpenCL array needs a queue: pass array.with_queue(queue)")
        place = array.context, array.queue.device
        return (array.dtype, array.shape, array.strides, _alignment(array), place), _region(array)

    def view(self, array: Any) -> View:
        buffer = _region(array).buffer
        writable = buffer is None or not buffer.flags & cl.mem_flags.READ_ONLY
        return View(array.dtype, array.shape, array.strides, _alignment(array), writable)

    def runtime(self, array: Any) -> Any:
        device = array.queue.device
        runtimes: Any = runtimes_of("opencl")
        for runtime in runtimes:
            if runtime.handle == device:
                return runtime.in_context(array.context)
        raise ValueError(f"the PyOpenCL array is on {device.name}, a sub-device or one with no sound compiler")

    def allocator(self, like: Any, view: View) -> Allocator:
        def allocate(like: Any) -> tuple[Any, Region]:
            with memory_errors():
                array = pyopencl.array.empty(like.queue, view.shape, view.dtype, allocator=like.allocator)
            return array, _region(array)

        return allocate

    def stream(self, like: Any, arrays: Sequence[Any]) -> Any:
        """Returns the queue of `like`, after making it wait for the pending work on all the call's arrays."""
        queue, events = like.queue, list[Any]()
        for array in _own(arrays):
            events += filter(is_pending, array.events)
            if array.queue != queue:
                events.append(cl.enqueue_marker(array.queue))
                array.queue.flush()
        if events:
            cl.enqueue_barrier(queue, wait_for=events)
        return queue

    def finish(self, result: Any, arrays: Sequence[Any], stream: Any) -> Any:
        """Records the end of the work in the result's events, and makes the other arrays' queues wait for it."""
        own = _own([result, *arrays])
        done = self.runtime(own[0]).mark(stream)
        if own[0] is result:
            # `add_event` would block on the oldest event once a few are listed. `done` follows all the listed events,
            # so it can replace them.
            result.events[:] = [done]
        for queue in {array.queue for array in own} - {stream}:  # their next writes must not overtake our reads
            cl.enqueue_barrier(queue, wait_for=[done])
        return result


def _own(arrays: Sequence[Any]) -> list[Any]:
    return [array for array in arrays if isinstance(array, pyopencl.array.Array)]


def _region(array: Any) -> Region:
    """Returns the array's buffer and its offset there. An empty array has no buffer.

    A sub-buffer is given as an offset into its parent, so that an overlap between the two can be detected.
    """
    buffer = array.base_data
    if buffer is None:
        return Region(None, 0)
    if not isinstance(buffer, cl.MemoryObjectHolder):
        raise TypeError("PyOpenCL arrays in shared virtual memory are not supported; allocate them in buffers")
    parent = buffer.associated_memobject
    return Region(buffer, array.offset) if parent is None else Region(parent, buffer.offset + array.offset)


def _alignment(array: Any) -> int:
    """Returns the first element's alignment. A buffer is aligned for any type, unless it wraps the caller's memory."""
    host = getattr(array.base_data, "hostbuf", None)
    return alignment_of(array.offset, 0 if host is None else np.asarray(host).ctypes.data)
