"""The adapter for CuPy arrays. Work is queued on CuPy's current stream."""

from collections.abc import Hashable, Sequence
from typing import Any

import cupy

from anygemm.core.matrix import MAX_ALIGNMENT, alignment_of
from anygemm.core.views import View
from anygemm.frameworks.adapter import Adapter, Allocator
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime


class CupyAdapter(Adapter):
    def describe(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data
        address = memory.ptr
        return (array.dtype, array.shape, array.strides, address % MAX_ALIGNMENT, "cupy", memory.device_id), address

    def view(self, array: Any) -> View:
        return View(array.dtype, array.shape, array.strides, alignment_of(array.data.ptr))

    def runtime(self, array: Any) -> Runtime:
        return runtime_for(f"cuda:{array.data.device_id}")

    def allocator(self, like: Any, view: View) -> Allocator:
        def allocate(like: Any) -> tuple[Any, int]:
            with like.device:
                array = cupy.empty(view.shape, view.dtype)
            return array, array.data.ptr

        return allocate

    def stream(self, like: Any, arrays: Sequence[Any]) -> int:
        return cupy.cuda.get_current_stream(like.data.device_id).ptr
