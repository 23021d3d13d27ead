"""Adapts the buffers that XLA passes to a JAX callback. They are valid only until the callback returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.core.views import View
from anygemm.frameworks import ADAPTERS, dlpack
from anygemm.frameworks.adapter import Allocator
from anygemm.frameworks.array import OwnAdapter, OwnArray
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Address, Stream


class _OnStream(OwnArray):
    """An XLA buffer on a GPU. `_owner` holds XLA's stream, on which work and allocations must be queued."""


class _StreamAdapter(OwnAdapter):
    def allocator(self, like: _OnStream, view: View) -> Allocator:
        def allocate(like: _OnStream) -> tuple[Any, Address]:
            memory = like._runtime.allocate(view.span[1], like._owner)
            return memory, memory.address

        return allocate

    def stream(self, like: _OnStream, arrays: Sequence[Any]) -> Stream:
        return like._owner


ADAPTERS[_OnStream] = _StreamAdapter()


def arrays_of(context: Any, buffers: Sequence[Any]) -> list[Any]:
    """Returns a callback's buffers as arrays that have adapters, over the same memory."""
    kind, index = buffers[0].__dlpack_device__()
    if kind == dlpack.CPU:
        return [np.asarray(buffer) for buffer in buffers]
    runtime = runtime_for(f"cuda:{index}")
    return [_OnStream(runtime, context.stream, *dlpack.read(buffer.__dlpack__())) for buffer in buffers]
