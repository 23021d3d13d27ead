"""Defines `Quantized`, and the functions that make one and move it between devices.

The packed bytes, which core/encoding.py describes, are the *content*. The *header*, which stored.py describes, is saved
beside it. Weights are *sideways* when they have the shape (N, K), as the user gets them. Kernels read their transpose,
as a B of shape (K, N).
"""

import functools
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from anygemm import frameworks
from anygemm.core.encoding import LINES, Coded
from anygemm.core.views import View
from anygemm.frameworks.adapter import Allocator
from anygemm.frameworks.array import Array, OwnAdapter, OwnArray, upload
from anygemm.frameworks.meaning import labels_of
from anygemm.ops.quantised import formats, gguf_types, layout, rounding, stored
from anygemm.ops.quantised.either_library import viewed
from anygemm.ops.quantised.encoded import Encoded
from anygemm.ops.quantised.stacks import Content
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes
from anygemm.support.memory import aligned_zeros

WeightFormat = Literal["int8", "int4", "nf4", "mxfp4", "nvfp4", "fp8"]  # the formats that `quantize` makes
# Converts a NumPy array to the array type and the device of the array that the weights were made from.
Delivery = Callable[[NDArray[Any]], Any]


class Quantized(OwnArray):
    """A read-only matrix (N, K) of 2- to 8-bit weights, which kernels decode as they multiply.

    It may also be a stack (E, N, K), with a matrix for each expert of a layer. `w[e]` is then one expert, and `w.mT`
    is the `b` of `grouped_matmul`. Each importer takes such a stack as arrays with one more axis in front.

    `quantize` makes one from floats, and `from_gguf`, `from_gptq`, `from_awq` and `from_nf4` import one without
    changing any weight. It is on the device of the array that it was made from, and `to_device` moves it. It can be
    pickled. Its `dtype` is float32, the type that `dequantize` returns.

    Pass `w.T` as the `b` of `matmul`, `gemm`, `dot`, `plan` or `@`. The other factor must be float16, bfloat16, float32
    or float64, and the result has its type. `x @ w` works too, but first decodes all of `w` into scratch memory.

    Example:
        >>> w = ag.quantize(np.full((16, 256), 15.0), "int4")
        >>> w.shape, w.nbytes
        ((16, 256), 2176)
        >>> (np.ones((1, 256), np.float32) @ w.T).shape
        (1, 16)
    """

    __rmatmul__: ClassVar[Callable[["Quantized", Any], Any]]  # api/matmul.py sets it
    _anygemm_labels: Sequence[Any] = ()  # the labels of the original's axes, if it had any, as a pandas frame does

    def __init__(self, content: Any, view: View, deliver: Delivery) -> None:
        """The constructor is private. `content` is an array of bytes, of any library that has an adapter."""
        adapter = frameworks.adapter_of(content)
        super().__init__(adapter.runtime(content), content, adapter.describe(content)[1], view)
        self._deliver = deliver

    @staticmethod
    def from_gguf(tensor: Any) -> "Quantized":
        """Imports a matrix from a GGUF file, the format of llama.cpp.

        Args:
            tensor: An item of `gguf.GGUFReader(path).tensors`, of a quantised type. The types IQ1, IQ2, IQ3 and TQ
                are held in wider codes, which take more memory. `pip install gguf` installs the reader.

        Returns:
            The weights (N, K), on the CPU. GGUF lists the same shape as (K, N).

        Raises:
            ValueError: The tensor is not quantised, is not a matrix or a stack, or is from a big-endian file.
            TypeError: `tensor` is not a `gguf.ReaderTensor`.

        Example:
            >>> import gguf
            >>> kind = gguf.GGMLQuantizationType.Q8_0
            >>> data = gguf.quants.quantize(np.full((2, 32), 127, np.float32), kind)
            >>> tensor = gguf.ReaderTensor("w", kind, np.array([32, 2]), 64, data.nbytes, 0, data, None)  # as if read
            >>> w = ag.Quantized.from_gguf(tensor)
            >>> w.shape, w.dequantize()[:, 0].tolist()
            ((2, 32), [127.0, 127.0])
        """
        return laid_out(gguf_types.from_gguf(tensor), np.asarray)

    @staticmethod
    def from_gptq(
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        bits: int = 4,
        version: int = 1,
        group: int | None = None,
    ) -> "Quantized":
        """Imports the weights of a GPTQ layer from its arrays.

        Args:
            qweight: The codes, packed along K into int32: (K * bits / 32, N).
            qzeros: The zero points, packed along N into int32: (groups, N * bits / 32).
            scales: The scales (groups, N), in float16, bfloat16 or float32.
            g_idx: The group of each position along K: (K,). An array of all zeros counts as none.
            bits: 2, 4 or 8.
            version: The checkpoint's format, 1 or 2. Version 1 stores each zero point less one.
            group: The checkpoint's `group_size`. It is needed only if there is no `g_idx` and the shapes allow more
                than one size.

        Returns:
            The weights (N, K), on the device of `qweight`.

        Raises:
            ValueError: The shapes do not agree or leave the group size open, or `bits` or `version` is not supported.
            TypeError: An array has the wrong type.

        Example:
            >>> qweight = np.full((1, 8), 0x76543210, np.int32)  # each of 8 outputs has the codes 0 to 7
            >>> qzeros = np.full((1, 1), 0x33333333, np.int32)  # in version 1, zero points of 4
            >>> w = ag.Quantized.from_gptq(qweight, qzeros, np.full((1, 8), 0.5, np.float16))
            >>> w.dequantize()[0].tolist()
            [-2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5]
        """
        arrays = _on_host(qweight, "qweight"), _on_host(qzeros, "qzeros"), _on_host(scales, "scales")
        groups = None if g_idx is None else _on_host(g_idx, "g_idx")
        importer = functools.partial(formats.from_gptq, bits=bits, version=version, group=group)
        return laid_out(formats.for_each_expert(importer, *arrays, groups), _delivery_like(qweight))

    @staticmethod
    def from_awq(qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> "Quantized":
        """Imports the weights of a 4-bit AWQ layer from its arrays, which must be in the "gemm" layout.

        Args:
            qweight: The codes, packed along N into int32: (K, N / 8).
            qzeros: The zero points, packed in the same way: (groups, N / 8).
            scales: The scales (groups, N), in float16, bfloat16 or float32.
            group: The checkpoint's `group_size`. It is needed only if the shapes allow more than one size.

        Returns:
            The weights (N, K), on the device of `qweight`.

        Raises:
            ValueError: The shapes do not agree, or leave the group size open.
            TypeError: An array has the wrong type.

        Example:
            >>> qweight = np.array([[0x11111111], [0x77777777]], np.int32)  # each of 8 outputs has the codes 1 and 7
            >>> qzeros = np.array([[0x44444444]], np.int32)
            >>> w = ag.Quantized.from_awq(qweight, qzeros, np.full((1, 8), 0.5, np.float16))
            >>> w.shape, w.dequantize()[0].tolist()
            ((8, 2), [-1.5, 1.5])
        """
        arrays = _on_host(qweight, "qweight"), _on_host(qzeros, "qzeros"), _on_host(scales, "scales")
        encoded = formats.for_each_expert(functools.partial(formats.from_awq, group=group), *arrays)
        return laid_out(encoded, _delivery_like(qweight))

    @staticmethod
    def from_nf4(packed: Any, absmax: Any, shape: Sequence[int] | None = None, *, block: int = 64) -> "Quantized":
        """Imports NF4 weights, as bitsandbytes' `quantize_4bit` returns them for `quant_type="nf4"`.

        Args:
            packed: The codes, two in each byte, or a layer's `Params4bit`.
            absmax: The `QuantState`, which may be nested. Or a flat array with the scale of each block, in which case
                nothing can check that the codes are NF4.
            shape: The weights' shape (N, K). A `QuantState` supplies it.
            block: The number of weights that share a scale. A `QuantState` supplies it.

        Returns:
            The weights (N, K), on the device of `packed`.

        Raises:
            ValueError: The sizes do not agree, or the `QuantState` is for "fp4" or has been repacked by a forward pass
                on the CPU.
            TypeError: `absmax` is an array and `shape` is missing, or an array has the wrong type.

        Example:
            >>> packed = np.array([0x0F, 0x7F], np.uint8)  # the codes 0, 7 and 15 stand for -1, 0 and 1
            >>> ag.Quantized.from_nf4(packed, np.array([3], np.float32), (1, 4)).dequantize().tolist()
            [[-3.0, 3.0, 0.0, 3.0]]
        """
        state = absmax if hasattr(absmax, "quant_type") else getattr(packed, "quant_state", None)
        packed = packed.data if hasattr(packed, "quant_state") else packed  # a layer's `Params4bit`
        if state is not None:
            encoded = formats.from_quant_state(_on_host(packed, "packed"), state, _on_host)
            if shape is not None and tuple(shape) != tuple(state.shape):
                raise ValueError(f"shape is {tuple(shape)}, but the QuantState's is {tuple(state.shape)}")
        elif shape is None:
            raise TypeError("from_nf4 needs the weights' shape beside absmax, or a QuantState in place of both")
        else:
            encoded = formats.from_nf4(_on_host(packed, "packed"), _on_host(absmax, "absmax"), shape, block)
        return laid_out(encoded, _delivery_like(packed))

    @property
    def ndim(self) -> int:
        """The number of axes: 2, or 3 for a stack of experts."""
        return len(self.shape)

    @functools.cached_property
    def T(self) -> "Quantized":
        """A view of the same memory with the two axes reversed, to pass as the `b` of a product."""
        if self.ndim > 2:
            raise ValueError("a stack of quantised experts has no .T; use .mT, which transposes each expert")
        return self.mT

    @functools.cached_property
    def mT(self) -> "Quantized":
        """A view of the same memory with each matrix transposed, to pass as the `b` of `grouped_matmul`."""
        turned = Quantized(self._owner, view_of(self._coded, self._sizes, not self._coded.is_sideways), self._deliver)
        turned._anygemm_labels = self._anygemm_labels[::-1]
        return turned

    def __getitem__(self, expert: int) -> "Quantized":
        """Returns one expert of a stack, as a view of the same memory."""
        if self.ndim == 2 or isinstance(expert, bool) or not hasattr(expert, "__index__"):
            raise TypeError("only a stack of quantised experts can be indexed, and only by the number of one expert")
        (count, *sizes), number = self._sizes, operator.index(expert)
        if not -count <= number < count:
            raise IndexError(f"there is no expert {number} among {count}")
        start = number % count * self._view.strides[0]
        place = slice(start, start + layout.byte_count(self._coded, *sizes))
        content = frameworks.adapter_of(self._owner).part(self._owner, 0, place)
        return Quantized(content, view_of(self._coded, tuple(sizes), self._coded.is_sideways), self._deliver)

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the weights take, including their scales and any padding."""
        return layout.total_bytes(self._coded, self._sizes)

    def dequantize(self) -> Any:
        """Returns the weights in float32, on their device, as the kind of array that they were made from."""
        if _is_cuda_tensor(self._owner):
            weights = Content(viewed(self._owner, dtypes.UINT8), self._coded, self._sizes).decoded()
            return weights if self._coded.is_sideways else weights.mT.contiguous()
        weights = Content(self._content(), self._coded, self._sizes).decoded()
        return self._deliver(weights if self._coded.is_sideways else weights.swapaxes(-1, -2))

    def __repr__(self) -> str:
        return f"anygemm.Quantized(shape={self.shape}, coding={str(self._coded.coding)!r}, device={self.device!r})"

    def __deepcopy__(self, memo: object) -> "Quantized":
        return self

    @functools.cached_property
    def _summary(self) -> bytes:
        """The address and a hash of the layout, which the compiled fast path reads in place of the object.

        The address is given as 0 if it is not an integer, or if the content is an `Array` on a GPU. The fast path
        could not make a CUDA graph that is being captured keep such an array alive.
        """
        is_plain = self._runtime.device.is_host or type(self._owner) is not Array
        return struct.pack("Qq", self._address if is_plain and type(self._address) is int else 0, hash(self._signature))

    @property
    def _coded(self) -> Coded:
        return self._view.encoding  # type: ignore[return-value]

    @property
    def _sizes(self) -> tuple[int, ...]:
        """(N, K) or (E, N, K), whether or not this view is transposed."""
        return self.shape if self._coded.is_sideways else _last_swapped(self.shape)

    def _content(self) -> NDArray[np.uint8]:
        """Returns the packed bytes on the host, which is a copy if they are on a GPU."""
        return frameworks.to_numpy(self._owner).reshape(-1).view(np.uint8)


class _QuantizedAdapter(OwnAdapter):
    precedence = -1  # the lowest, so that the result is always of A's kind

    def allocator(self, like: Quantized, view: View) -> Allocator:
        raise TypeError("a is quantised, and only b may be")

    def stream(self, like: Quantized, arrays: Sequence[Any]) -> Any:
        """Returns the leader's stream. The bytes were written when the object was made, so it need not wait."""
        if type(like._owner) is Array:
            like._runtime.current_stream([like._owner._owner])  # a graph being captured must keep the bytes alive
        leader = arrays[frameworks.leader_of(arrays)]
        return frameworks.adapter_of(leader).stream(leader, arrays)


frameworks.ADAPTERS[Quantized] = _QuantizedAdapter()


def rounded(weight: Any, format: str, group: int | None) -> Quantized:
    """Quantises a matrix (N, K) or a stack (E, N, K): on its GPU if it is a CUDA tensor, and otherwise on the host."""
    group, deliver = rounding.checked_group(format, group), _delivery_like(_computed(weight, "weight"))
    values = weight.detach() if _is_cuda_tensor(weight) else _on_host(weight, "weight")
    encoded = formats.for_each_expert(lambda matrix: rounding.rounded(matrix, format, group), values)
    if _is_cuda_tensor(weight):
        memory, coded, shape = Content.of(encoded, values)
        sys.modules["torch"].cuda.current_stream(weight.device).synchronize()  # a product may be on any stream
        return Quantized(memory, view_of(coded, shape, True), deliver)
    weights = laid_out(encoded, deliver)
    weights._anygemm_labels = labels_of(weight) if values.ndim == 2 else ()
    return weights


def _is_cuda_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and type(array) in (torch.Tensor, torch.nn.Parameter) and array.is_cuda)


def _computed(array: Any, name: str) -> Any:
    if frameworks.is_lazy(array):
        raise TypeError(f"{name} is a Dask array; compute it first")
    return array


def _on_host(array: Any, name: str) -> NDArray[Any]:
    return frameworks.to_numpy(frameworks.native(_computed(array, name), name))


def _delivery_like(array: Any) -> Delivery:
    """Returns a function that converts NumPy arrays to the type and device of `array`.

    That function holds a one-byte array of the same library, so it does not keep `array` itself alive. Packed bytes
    stay native arrays, since `Quantized` needs an adapter for them.
    """
    if isinstance(array, np.ndarray):
        return np.asarray
    native, convert, _ = frameworks.guest_of(array, "weight")
    adapter = frameworks.adapter_of(native)
    runtime, (like, _) = adapter.runtime(native), adapter.allocator(native, View.dense(dtypes.UINT8, (1,)))(native)

    def deliver(host: NDArray[Any]) -> Any:
        made, address = adapter.allocator(like, View.dense(host.dtype, host.shape))(like)
        if host.size:
            runtime.upload(
                address, np.ascontiguousarray(host).reshape(-1).view(np.uint8), adapter.stream(like, (like,))
            )
        return convert(made) if convert and host.dtype != dtypes.UINT8 else made

    return np.asarray if type(native) is np.ndarray and not convert else deliver


@functools.lru_cache(maxsize=256)
def view_of(coded: Coded, shape: tuple[int, ...], is_sideways: bool) -> View:
    """Returns the view of weights (N, K) or (E, N, K), with its last two axes swapped unless `is_sideways`.

    The stride along N is the average number of bytes in a line, and the stride along K is 0.
    """
    strides = (layout.expert_stride(coded, *shape[-2:]), coded.panel_bytes // LINES, 0)[-len(shape) :]
    if not is_sideways:
        shape, strides = _last_swapped(shape), _last_swapped(strides)
    return View(dtypes.FLOAT32, shape, strides, writable=False, encoding=replace(coded, is_sideways=is_sideways))


def _last_swapped(axes: tuple[int, ...]) -> tuple[int, ...]:
    return *axes[:-2], axes[-1], axes[-2]


def _held(content: Any, view: View, deliver: Delivery) -> Quantized:
    """Wraps newly written bytes, and marks them as exposed, since a product may read them on any stream."""
    weights = Quantized(content, view, deliver)
    weights._runtime.expose(getattr(content, "_owner", None))
    return weights


def laid_out(encoded: Encoded | list[Encoded], deliver: Delivery) -> Quantized:
    """Packs weights on the host, and has `deliver` put the bytes on their device."""
    memory, coded, shape = Content.of(encoded, like=np.empty(0))
    return _held(deliver(memory), view_of(coded, shape, True), deliver)


def moved(weights: Quantized, runtime: Runtime) -> Quantized:
    """Returns the weights on a device: the same object if they are there already, and otherwise a copy."""
    if runtime is weights._runtime:
        return weights
    if not runtime.device.is_host:
        deliver: Delivery = functools.partial(upload, runtime)
        return _held(deliver(weights._content()), weights._view, deliver)
    memory = aligned_zeros((weights.nbytes,), dtypes.UINT8)
    memory[:] = weights._content()
    return Quantized(memory, weights._view, np.asarray)


def header_of(weights: Quantized) -> list[int]:
    return stored.header_for(weights._coded, weights._sizes)


def outline_of(shape: Sequence[int], format: str, group: int) -> tuple[list[int], int]:
    """Returns the header and the number of bytes that `quantize` would give for weights of this shape."""
    k = shape[-1]
    coded = layout.coded_for(rounding.FORMATS[format].coding, k, layout.Grouping.of(rounding.groups_along(k, group)))
    return stored.header_for(coded, shape), layout.total_bytes(coded, shape)


@functools.lru_cache(maxsize=256)
def view_from(header: tuple[int, ...], byte_count: int) -> View:
    """Returns the view that a saved header describes. It checks the header, because kernels trust it."""
    coded, shape = stored.described_by(header)
    stored.check_size(header, byte_count, layout.total_bytes(coded, shape))
    return view_of(coded, shape, True)


def around(content: Any, header: Sequence[int]) -> Quantized:
    """Returns a `Quantized` over saved bytes, without copying them."""
    frameworks.has_adapter(content)  # loads the adapter, if this is the first array of its type
    return Quantized(content, view_from(tuple(header), content.nbytes), lambda host: _delivery_like(content)(host))
