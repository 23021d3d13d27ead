"""The adapter for PyTorch tensors on the CPU, CUDA and ROCm."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from anygemm.core.matrix import MAX_ALIGNMENT, alignment_of, byte_span
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.frameworks.adapter import Adapter, Allocator
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime
from anygemm.runtimes.torch_stream import stream_reader
from anygemm.support import dtypes, probing
from anygemm.support.errors import UnsupportedError

# On the CPU, kernels borrow PyTorch's OpenMP threads, which are reached through this library. Those threads keep
# spinning after a PyTorch operator ends, so threads of our own would compete with them for the cores.
_OPENMP_LIBRARY = torch._C.__file__ if torch.backends.openmp.is_available() else None


@functools.cache
def empty_function(device: Any) -> Any:
    """Returns a function of (shape, strides, dtype) that allocates an uninitialised tensor on the device.

    Where possible this is the private function that torch.compile's code calls, which is three times faster than
    torch.empty. That function always allocates on the current GPU, so it is used only for the CPU or a sole GPU.
    """
    name = f"_empty_strided_{device.type}"

    def probe() -> bool:
        made = getattr(torch._C._dynamo.guards, name)((2, 3), (1, 2), torch.int16)
        return (made.shape, made.stride(), made.dtype, made.device) == ((2, 3), (1, 2), torch.int16, device)

    if (device.type == "cpu" or torch.cuda.device_count() == 1) and probing.holds(probe):
        return getattr(torch._C._dynamo.guards, name)
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def require_storage(tensor: Any) -> None:
    """Raises if the tensor's storage is too small for it. A storage can be shrunk or freed while in use, as by FSDP."""
    held = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    needed = tensor.nbytes if tensor.is_contiguous() else _reach(tensor.shape, tensor.stride()) * tensor.itemsize
    if held < needed and needed:
        raise _no_storage(tensor)


@functools.lru_cache(maxsize=4096)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Returns the number of elements of storage that a tensor spans, from its first element to its last."""
    return byte_span(shape, strides, 1)[1]


def _no_storage(tensor: Any) -> UnsupportedError:
    return UnsupportedError(
        f"a tensor of shape {tuple(tensor.shape)} has no storage for its elements: it was freed or resized, or is "
        "only a placeholder; give it its values first"
    )


def _kind_of(tensor: Any) -> str:
    """Returns the end of the error message for a tensor that has no plain memory: what it is, and what to do."""
    if tensor.is_nested:
        return "a nested one; multiply the parts that its unbind() gives"
    if tensor.layout != torch.strided:
        return f"one of layout {tensor.layout}; pass its to_dense()"
    return "one inside a torch.func transform; use torch.matmul there"


class TorchAdapter(Adapter):
    questions = (
        torch.Tensor.is_neg, torch.Tensor.is_conj, torch.Tensor.storage_offset, torch.Tensor.untyped_storage,
        torch.UntypedStorage.nbytes,
    )  # fmt: skip

    def describe(self, tensor: Any) -> tuple[Hashable, int]:
        try:
            address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
            require_storage(tensor)
        except RuntimeError:
            raise TypeError(
                f"only dense tensors with their own memory can be multiplied, not {_kind_of(tensor)}"
            ) from None
        if not address and 0 not in shape:
            self.runtime(tensor)  # raises a more specific error for a tensor on the meta device
            raise _no_storage(tensor)
        return (
            tensor.dtype, shape, strides, address % MAX_ALIGNMENT, tensor.device, tensor.is_conj(), tensor.is_neg(),
        ), address  # fmt: skip

    def view(self, tensor: Any) -> View:
        self.describe(tensor)  # raises if the tensor cannot be read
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

        empty = empty_function(device)

        def allocate(_: Any) -> tuple[Any, int]:
            try:
                tensor = empty(shape, strides, dtype)
            except RuntimeError as error:
                if "memory" not in str(error):  # the CPU allocator's failure has no class of its own
                    raise
                raise MemoryError(str(error)) from None
            return tensor, tensor.data_ptr()

        return allocate

    def maker(self, like: Any, view: View) -> tuple[Any, Any]:
        return empty_function(like.device), getattr(torch, view.dtype.name)

    def stream(self, like: Any, arrays: Sequence[Any]) -> int | str | None:
        """Returns the current stream on a GPU. On the CPU, the path of PyTorch's OpenMP library stands for a stream."""
        index = like.get_device()
        return stream_reader(index)() if index >= 0 else _OPENMP_LIBRARY

    def finish(self, result: Any, arrays: Sequence[Any], stream: Any) -> Any:
        if result is arrays[OUT_SLOT] and isinstance(result, torch.Tensor):
            torch.autograd.graph.increment_version(result)  # so that autograd notices if it had saved the old values
        return result
