"""The memory behind a `QuantizedWeight` and all its views."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anygemm.ops.quantised import formats
from anygemm.ops.quantised.weights import Quantized, outline_of, view_from
from anygemm.torch import operators


@dataclass(eq=False)
class WeightStorage:
    """A weight is held as packed bytes, as floats, or as both.

    | the weight | has | an operator sees |
    |---|---|---|
    | of linear layers alone | `content` | the dequantised values |
    | that an embedding shares | `content` for the linear layers, and `floats` | the floats |
    | that has been unfrozen, to be trained | `floats` | the floats |
    """

    content: Tensor | None  # the bytes, as int8
    header: tuple[int, ...]  # which describes them
    rounding: tuple[str, int]  # the format and the group in which a write is quantised
    is_transposed: bool  # the weight's shape is (inputs, outputs), as in GPT-2
    floats: Tensor | None = None  # contiguous, with the weight's shape and dtype
    _operand: Quantized | None = field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, values: Tensor, rounding: tuple[str, int], is_transposed: bool, keeps_floats: bool) -> "WeightStorage":
        values = values.detach()
        lines = values.T if is_transposed else values
        content, header = operators.quantize(lines, *rounding), tuple(outline_of(lines.shape, *rounding)[0])
        return cls(content, header, rounding, is_transposed, values.contiguous() if keeps_floats else None)

    @classmethod
    def around(cls, content: Tensor, header: Sequence[int], is_transposed: bool) -> "WeightStorage":
        """For bytes that were saved or imported. Raises ValueError if the header does not describe them."""
        coded: Any = view_from(tuple(header), content.numel()).coded
        return cls(content, tuple(header), formats.nearest_own(coded.coding), is_transposed)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in (("content", self.content), ("floats", self.floats)) if each is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        if self.floats is not None:
            return tuple(self.floats.shape)
        return operators.shape_in(self.header)[:: -1 if self.is_transposed else 1]

    def operand(self) -> Quantized:
        """The weights as the B of a layer's product. Making that takes longer than a small product, so it is kept."""
        assert self.content is not None
        if self._operand is None or self._operand._address != self.content.data_ptr():
            self._operand = operators.readable(self.content, self.header).T
        return self._operand

    def values(self) -> Tensor:
        """The weight as a contiguous matrix: `floats` itself if there is one, and otherwise a new one in float32."""
        if self.floats is not None:
            return self.floats
        lines = operators.dequantize(self.content, self.header)
        return lines.T.contiguous() if self.is_transposed else lines

    def write(self, values: Tensor) -> None:
        """Values that cannot be quantised raise ValueError, and change nothing."""
        values = values if self.floats is None else values.to(self.floats.dtype)
        if self.content is not None:
            self.take_bytes(WeightStorage.of(values, self.rounding, self.is_transposed, keeps_floats=False))
        if self.floats is not None:
            self.floats.copy_(values)

    def take_bytes(self, other: "WeightStorage") -> None:
        """Copies the other's bytes: in place if the format is the same, as a CUDA graph may hold our address."""
        assert self.content is not None and other.content is not None
        if other.header == self.header:
            self.content.copy_(other.content)
            return
        with torch.inference_mode(False):
            self.content = other.content.to(self.content.device, copy=True)
        self.header, self.rounding, self._operand = other.header, other.rounding, None
