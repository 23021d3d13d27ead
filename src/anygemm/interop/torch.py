"""PyTorch tensors, on the CPU, CUDA and ROCm."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from anygemm.interop.adapter import Adapter, Allocator
from anygemm.problem import dtypes
from anygemm.problem.normalise import OUT_SLOT
from anygemm.problem.problem import MAX_ALIGNMENT, alignment_of
from anygemm.problem.views import View
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime

# torch.cuda.current_stream() takes a third of a whole call's time. This is what it and Triton call; CPU builds lack it.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# On the CPU, work is queued on PyTorch's own threads: they spin after its operators, and ours would fight them.
_OPENMP_LIBRARY = torch._C.__file__ if torch.backends.openmp.is_available() else None


def _empty_function(device: Any) -> Any:
    """Where it can, what torch.compile's code calls: three times faster than torch.empty, but on the current GPU."""
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


class TorchAdapter(Adapter):
    def describe(self, tensor: Any) -> tuple[Hashable, int]:
        try:
            address = tensor.data_ptr()
            return (
                tensor.dtype, tensor.shape, tensor.stride(), address % MAX_ALIGNMENT, tensor.device, tensor.is_conj(),
                tensor.is_neg(),
            ), address  # fmt: skip
        except RuntimeError as error:
            raise TypeError(f"only dense tensors with their own memory can be multiplied: {error}") from None

    def view(self, tensor: Any) -> View:
        dtype = dtypes.parse(tensor.dtype)
        strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
        alignment = alignment_of(tensor.data_ptr())
        return View(dtype, tuple(tensor.shape), strides, alignment, conjugate=tensor.is_conj(), negate=tensor.is_neg())

    def runtime(self, tensor: Any) -> Runtime:
        if tensor.is_cuda:
            return runtime_for(f"{'rocm' if torch.version.hip else 'cuda'}:{tensor.device.index}")
        if not tensor.is_cpu:
            raise ValueError(
                f"tensors on {tensor.device} are not supported; move them to the CPU or a CUDA or ROCm GPU"
            )
        return runtime_for("cpu")

    def allocator(self, like: Any, view: View) -> Allocator:
        dtype, device, shape = getattr(torch, view.dtype.name), like.device, view.shape
        strides = tuple(max(stride // view.dtype.itemsize, 1) for stride in view.strides)

        empty = _empty_function(device)

        def allocate(_: Any) -> tuple[Any, int]:
            try:
                tensor = empty(shape, strides, dtype)
            except RuntimeError as error:
                if "memory" not in str(error):  # the CPU allocator's failure has no class of its own
                    raise
                raise MemoryError(str(error)) from None
            return tensor, tensor.data_ptr()

        return allocate

    def stream(self, like: Any, arrays: Sequence[Any]) -> int | str | None:
        index = like.get_device()
        return _current_stream(index) if _current_stream and index >= 0 else _OPENMP_LIBRARY

    def finish(self, result: Any, arrays: Sequence[Any], stream: Any) -> Any:
        if result is arrays[OUT_SLOT] and isinstance(result, torch.Tensor):
            torch.autograd.graph.increment_version(result)  # so that autograd notices if it had saved the old values
        return result
