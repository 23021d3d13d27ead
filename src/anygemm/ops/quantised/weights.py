"""`Quantized`, and where its bytes live."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from anygemm import frameworks
from anygemm.core.encoding import FACTOR_TYPES, GROUPS, LINES, NORMAL_FLOAT, Coded, Coding
from anygemm.core.views import View
from anygemm.frameworks.adapter import Allocator
from anygemm.frameworks.array import Array, OwnAdapter, OwnArray, upload
from anygemm.frameworks.meaning import labels_of
from anygemm.ops.quantised import formats, layout
from anygemm.ops.quantised.formats import Encoded
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes
from anygemm.support.memory import aligned_zeros

WeightFormat = Literal["int8", "int4", "nf4"]  # those that `quantize` makes
FORMAT_VERSION = 1
_SAVED_LEVELS = (None, NORMAL_FLOAT)  # a header names a table of levels by its position here
Delivery = Callable[[NDArray[Any]], Any]  # gives a host array the kind and the device of the caller's


class Quantized(OwnArray):
    """A matrix (N, K) of 4- to 8-bit weights, from `quantize` or an importer. `w.T` stands for `b` in any product."""

    __rmatmul__: ClassVar[Callable[["Quantized", Any], Any]]  # `api.py` sets it
    ndim = 2
    _anygemm_labels: Sequence[Any] = ()  # of the array that it was made from

    def __init__(self, content: Any, view: View, deliver: Delivery) -> None:
        """Not for users. `content` is an array of bytes, of any library that has an adapter."""
        adapter = frameworks.adapter_of(content)
        super().__init__(adapter.runtime(content), content, adapter.describe(content)[1], view)
        self._deliver = deliver

    @staticmethod
    def from_gguf(tensor: Any) -> "Quantized":
        """From a `gguf.ReaderTensor` of type Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K or Q6_K."""
        return laid_out(formats.from_gguf(tensor), np.asarray)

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
        """From a GPTQ layer's arrays. Version 1 stores each zero point less one.

        `group` is the checkpoint's group size. It is needed if there is no `g_idx` and the shapes allow two sizes.
        """
        arrays = _on_host(qweight, "qweight"), _on_host(qzeros, "qzeros"), _on_host(scales, "scales")
        groups = None if g_idx is None else _on_host(g_idx, "g_idx")
        return laid_out(formats.from_gptq(*arrays, groups, bits, version, group), _delivery_like(qweight))

    @staticmethod
    def from_awq(qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> "Quantized":
        """From the arrays of a 4-bit AWQ layer in the "gemm" layout. `group` is as in `from_gptq`."""
        arrays = _on_host(qweight, "qweight"), _on_host(qzeros, "qzeros"), _on_host(scales, "scales")
        return laid_out(formats.from_awq(*arrays, group), _delivery_like(qweight))

    @staticmethod
    def from_nf4(packed: Any, absmax: Any, shape: Sequence[int] | None = None, *, block: int = 64) -> "Quantized":
        """From what bitsandbytes' `quantize_4bit` gives for "nf4". Its `QuantState` may stand for all but `packed`."""
        state = absmax if hasattr(absmax, "quant_type") else getattr(packed, "quant_state", None)
        packed = packed.data if hasattr(packed, "quant_state") else packed  # a layer's `Params4bit`
        if state is not None:
            encoded = formats.from_quant_state(_on_host(packed, "packed"), state, _on_host)
            if shape is not None and tuple(shape) != encoded.shape:
                raise ValueError(f"shape is {tuple(shape)}, but the QuantState's is {encoded.shape}")
        elif shape is None:
            raise TypeError("from_nf4 needs the weights' shape beside absmax, or a QuantState in place of both")
        else:
            encoded = formats.from_nf4(_on_host(packed, "packed"), _on_host(absmax, "absmax"), shape, block)
        return laid_out(encoded, _delivery_like(packed))

    @functools.cached_property
    def T(self) -> "Quantized":
        """The same memory with the axes reversed."""
        turned = Quantized(self._owner, view_of(self._coded, *self._sizes, not self._coded.is_sideways), self._deliver)
        turned._anygemm_labels = self._anygemm_labels[::-1]
        return turned

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""
        return layout.byte_count(self._coded, *self._sizes)

    def dequantize(self) -> Any:
        """The weights in float32, as the kind of array that they were made from, and on their device."""
        weights = layout.read(self._content(), self._coded, *self._sizes)
        return self._deliver(weights if self._coded.is_sideways else weights.T)

    def __repr__(self) -> str:
        return f"anygemm.Quantized(shape={self.shape}, coding={str(self._coded.coding)!r}, device={self.device!r})"

    def __deepcopy__(self, memo: object) -> "Quantized":
        return self

    @functools.cached_property
    def _summary(self) -> bytes:
        """For generated code. Its address is 0 where that code could not keep a graph's memory alive."""
        is_plain = self._runtime.device.is_host or type(self._owner) is not Array
        return struct.pack("Qq", self._address if is_plain and type(self._address) is int else 0, hash(self._signature))

    @property
    def _coded(self) -> Coded:
        return self._view.encoding  # type: ignore[return-value]

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.shape[:: 1 if self._coded.is_sideways else -1]  # type: ignore[return-value]

    def _content(self) -> NDArray[np.uint8]:
        return frameworks.to_numpy(self._owner).reshape(-1).view(np.uint8)


class _QuantizedAdapter(OwnAdapter):
    precedence = -1  # the result is always of A's kind

    def allocator(self, like: Quantized, view: View) -> Allocator:
        raise TypeError("a is quantised, and only b may be")

    def stream(self, like: Quantized, arrays: Sequence[Any]) -> Any:
        """The bytes were there before the object was, so no stream has to wait for them."""
        if type(like._owner) is Array:
            like._runtime.current_stream([like._owner._owner])  # a graph must keep them
        leader = arrays[frameworks.leader_of(arrays)]
        return frameworks.adapter_of(leader).stream(leader, arrays)


frameworks.ADAPTERS[Quantized] = _QuantizedAdapter()


def rounded(weight: Any, format: str, group: int) -> Quantized:
    """Rounds a matrix (N, K) to "int8", "int4" or "nf4", with a scale for each `group` weights along K."""
    weights = laid_out(formats.rounded(_on_host(weight, "weight"), format, group), _delivery_like(weight))
    weights._anygemm_labels = labels_of(weight)
    return weights


def _on_host(array: Any, name: str) -> NDArray[Any]:
    if frameworks.is_lazy(array):
        raise TypeError(f"{name} is a Dask array; compute it first")
    return frameworks.to_numpy(frameworks.native(array, name))


def _delivery_like(array: Any) -> Delivery:
    """It does not keep the array alive."""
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
def view_of(coded: Coded, n: int, k: int, is_sideways: bool) -> View:
    turned, turn = replace(coded, is_sideways=is_sideways), 1 if is_sideways else -1
    return View(
        dtypes.FLOAT32, (n, k)[::turn], (coded.panel_bytes // LINES, 0)[::turn], writable=False, encoding=turned
    )


def _held(content: Any, view: View, deliver: Delivery) -> Quantized:
    weights = Quantized(content, view, deliver)
    weights._runtime.expose(getattr(content, "_owner", None))  # any stream may come to read it
    return weights


def _coded_for(encoded: Encoded, grouping: layout.Grouping) -> Coded:
    coding, picks = replace(encoded.coding, group=min(grouping.size, encoded.coding.group)), grouping.picks
    return Coded(coding, encoded.shape[1] if picks is None else len(picks), picks is not None)


def laid_out(encoded: Encoded, deliver: Delivery) -> Quantized:
    (n, k), (size, origins, picks) = encoded.shape, (grouping := layout.Grouping.of(encoded.groups))
    coded = _coded_for(encoded, grouping)
    origins = np.repeat(origins, size // coded.coding.group)[: -(-k // coded.coding.group) if picks is None else None]
    memory = aligned_zeros((layout.byte_count(coded, n, k),), dtypes.UINT8)
    for band in layout.bands(n, k) if k else ():
        fields = encoded.band(band)
        codes = fields.pop("codes")
        fields = {name: values if "block" in name else values[:, origins] for name, values in fields.items()}
        layout.write(memory, coded, band, codes if picks is None else codes[:, picks], **fields)
    if picks is not None:
        layout.write_order(memory, coded, n, picks)
    return _held(deliver(memory), view_of(coded, n, k, True), deliver)


def moved(weights: Quantized, runtime: Runtime) -> Quantized:
    if runtime is weights._runtime:
        return weights
    if not runtime.device.is_host:
        deliver: Delivery = functools.partial(upload, runtime)
        return _held(deliver(weights._content()), weights._view, deliver)
    memory = aligned_zeros((weights.nbytes,), dtypes.UINT8)
    memory[:] = weights._content()
    return Quantized(memory, weights._view, np.asarray)


def header_of(weights: Quantized) -> list[int]:
    """What is saved beside the bytes."""
    return _header(weights._coded, *weights._sizes)


def outline_of(shape: Sequence[int], format: str, group: int) -> tuple[list[int], int]:
    """The header and the number of bytes that `quantize` would give for a matrix of this shape."""
    encoded = formats.rounded(np.broadcast_to(np.float32(0), shape), format, group)
    coded = _coded_for(encoded, layout.Grouping.of(encoded.groups))
    return _header(coded, *encoded.shape), layout.byte_count(coded, *encoded.shape)


def _header(coded: Coded, n: int, k: int) -> list[int]:
    coding = coded.coding
    flags = coding.has_zeros, coding.has_minima, coding.is_nested
    factor_type, levels = FACTOR_TYPES.index(coding.factor_type), _SAVED_LEVELS.index(coding.levels)
    described = coding.bits, coding.group, factor_type, *flags, levels
    return [FORMAT_VERSION, n, k, coded.depth, int(coded.is_reordered), *map(int, described)]


@functools.lru_cache(maxsize=256)
def view_from(header: tuple[int, ...], byte_count: int) -> View:
    """Checks what was saved, as kernels trust it."""
    if not header or header[0] != FORMAT_VERSION:
        raise ValueError(
            f"the quantised weights have format version {next(iter(header), None)}, and this anygemm reads version "
            f"{FORMAT_VERSION}; upgrade it"
        )
    damaged = ValueError(f"the quantised weights are damaged: {byte_count} bytes, described as {list(header)}")
    if len(header) != 12 or min(header) < 0:
        raise damaged
    _, n, k, depth, is_reordered, bits, group, factor_type, has_zeros, has_minima, is_nested, levels = header
    if bits not in (4, 5, 6, 8) or group not in GROUPS or factor_type >= len(FACTOR_TYPES):
        raise damaged
    if levels >= len(_SAVED_LEVELS) or (levels and bits > 4):
        raise damaged
    flags = bool(has_zeros), bool(has_minima), bool(is_nested)
    coding = Coding(bits, group, FACTOR_TYPES[factor_type], *flags, _SAVED_LEVELS[levels])
    coded = Coded(coding, depth, bool(is_reordered))
    if layout.byte_count(coded, n, k) != byte_count or (depth != k and not is_reordered):
        raise damaged
    return view_of(coded, n, k, True)


def around(content: Any, header: Sequence[int]) -> Quantized:
    """Over bytes that were saved, where they lie."""
    frameworks.has_adapter(content)
    return Quantized(content, view_from(tuple(header), content.nbytes), lambda host: _delivery_like(content)(host))
