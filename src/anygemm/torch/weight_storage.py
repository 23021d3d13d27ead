"""Defines `WeightStorage`, the memory that a `QuantizedWeight` and all its views share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from anygemm.frameworks.torch.autograd import is_recording
from anygemm.ops.quantised.rounding import nearest_format
from anygemm.ops.quantised.stored import shape_in
from anygemm.ops.quantised.weights import Quantized, outline_of, view_from
from anygemm.torch import operators

_TOLERATED_ERROR = 0.5  # the norm of the error that quantising an edit may add, as a fraction of the edit's norm


@dataclass(eq=False)
class WeightStorage:
    """Holds a weight, or a layer's stack of experts, as packed bytes, as floats, or as both.

    | a weight that | has | an operator sees |
    |---|---|---|
    | only linear layers and embeddings use | `content` | the dequantised values |
    | some other module shares | `content` for the linear layers, and `floats` | the floats |
    | has been unfrozen, or given an edit that quantising would lose | `floats` | the floats |
    """

    content: Tensor | None  # the packed bytes, as int8
    header: tuple[int, ...]  # the integers that describe the bytes: see ops/quantised/weights.py
    rounding: tuple[str, int]  # the format and the group size with which written values are quantised
    is_transposed: bool  # the weight's shape is (inputs, outputs), as in GPT-2
    floats: Tensor | None = None  # contiguous, with the weight's shape and dtype
    last_load: Any = field(default=None, init=False, repr=False)  # see `owners._keep_both_entries`
    _operand: Quantized | None = field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, values: Tensor, rounding: tuple[str, int], is_transposed: bool, keeps_floats: bool) -> "WeightStorage":
        """Quantises a matrix of floats, and keeps those floats as well if `keeps_floats`."""
        values = values.detach()
        lines = values.mT if is_transposed else values
        content, header = operators.quantize(lines, *rounding), tuple(outline_of(lines.shape, *rounding)[0])
        return cls(content, header, rounding, is_transposed, values.contiguous() if keeps_floats else None)

    @classmethod
    def around(cls, content: Tensor, header: Sequence[int], is_transposed: bool) -> "WeightStorage":
        """Wraps bytes that were saved or imported. Raises ValueError if the header does not describe them."""
        coded: Any = view_from(tuple(header), content.numel()).coded
        return cls(content, tuple(header), nearest_format(coded.coding), is_transposed)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in (("content", self.content), ("floats", self.floats)) if each is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        if self.floats is not None:
            return tuple(self.floats.shape)
        *experts, outputs, inputs = shape_in(self.header)
        return (*experts, inputs, outputs) if self.is_transposed else (*experts, outputs, inputs)

    def operand(self) -> Quantized:
        """Returns the weights as the B of a layer's product. It is cached, as making it outlasts a small product."""
        assert self.content is not None
        if self._operand is None or self._operand._address != self.content.data_ptr():
            self._operand = operators.readable(self.content, self.header).mT
        return self._operand

    def values(self) -> Tensor:
        """Returns the weight as a contiguous matrix: `floats` itself if there is one, or else a new float32 one."""
        if self.floats is not None:
            return self.floats
        lines = operators.dequantize(self.content, self.header)
        return lines.mT.contiguous() if self.is_transposed else lines

    def write(self, values: Tensor) -> None:
        """Replaces the weight's values. If they cannot be quantised, it raises ValueError and changes nothing."""
        values = values if self.floats is None else values.to(self.floats.dtype)
        if self.content is not None:
            self.take_bytes(WeightStorage.of(values, self.rounding, self.is_transposed, keeps_floats=False))
        if self.floats is not None:
            self.floats.copy_(values)

    def update(self, old: Tensor, new: Tensor, is_edit: bool) -> None:
        """Stores a write to packed weights. `old` is what `values` gave, and `new` has the weight's dtype.

        An edit turns the weight into floats if quantising would lose much of it, or would change an output that it left
        alone. Any other write is quantised, as is one whose values cannot be read because it is traced or meta.
        """
        # An output whose weights are all unchanged keeps their float32 values, not those rounded to the dtype.
        is_unchanged = (new == old.to(new.dtype)).all(-1 - self.is_transposed, keepdim=True)
        wanted, has_values = torch.where(is_unchanged, old, new), not (is_recording(torch) or new.is_meta)
        if has_values and is_unchanged.all():
            return
        if not (has_values and is_edit):
            return self.write(wanted)
        packed = WeightStorage.of(wanted, self.rounding, self.is_transposed, keeps_floats=False)
        change = wanted.float() - old.float()
        error = packed.values().sub_(old if self.floats is None else replace(self, floats=None).values()).sub_(change)
        if error.norm() > _TOLERATED_ERROR * change.norm() or (error.ne(0) & is_unchanged).any():
            return self.unpack(new)
        self.take_bytes(packed)
        if self.floats is not None:
            self.floats.copy_(wanted)

    def unpack(self, values: Tensor) -> None:
        """Drops the bytes and holds a copy of `values` instead, for every view of the weight."""
        with torch.inference_mode(False):
            self.floats = values.detach().clone(memory_format=torch.contiguous_format)
        self.content = self._operand = None

    def take_bytes(self, other: "WeightStorage") -> None:
        """Copies another storage's bytes. If the headers match it does so in place, as a CUDA graph may read them."""
        assert self.content is not None and other.content is not None
        if other.header == self.header:
            self.content.copy_(other.content)
            return
        with torch.inference_mode(False):
            self.content = other.content.to(self.content.device, copy=True)
        self.header, self.rounding, self._operand = other.header, other.rounding, None
