"""Defines `Layer`, which gives `Linear` and `Conv1D` their forward pass and their handling of quantised weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from anygemm.api.matmul import gemm
from anygemm.core.options import options_of
from anygemm.core.problem import Precision, plain_precision
from anygemm.frameworks.torch.autocast import autocast
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.frameworks.torch.routing import is_foreign
from anygemm.ops.matmul.torch.linear import eager_linear, quantised_linear
from anygemm.ops.quantised.weights import Quantized, header_of
from anygemm.torch import operators, owners
from anygemm.torch.parameters import Parameters, watch
from anygemm.torch.weight import QuantizedWeight, is_packed
from anygemm.torch.weight_storage import WeightStorage

_PLAIN = (Tensor, nn.Parameter)  # the exact types of tensors that have no behaviour of their own


class Layer:
    """A mixin for a module that has a `weight` and a `bias`. It must come first among the base classes."""

    weight: Any
    bias: Any
    _parameters: Any
    _link: Any = None  # the `WeightLink` of `_parameters`, if those are `Parameters`
    precision: Precision = "ieee"
    batch_invariant = False
    is_in_quantised_model = False
    _has_inputs_last = True  # the weight is (outputs, inputs), and not the reverse
    _saves_bytes = False  # `state_dict` holds packed bytes. `owners.give` sets this, with a quantised weight.

    def forward(self, x: Tensor) -> Tensor:
        """Applies the layer to `x` (..., inputs), and returns a tensor (..., outputs)."""
        if is_dynamo_compiling() and not _is_exporting() and isinstance(own := self._parameters, Parameters):
            held = self._link.attributes.get("held")
            if held is not None and held.content is not None and held.is_transposed != self._has_inputs_last:
                # Reading `self.bias` would add a guard that runs in Python.
                return self._forward_by_operator(x, held, own["bias"] if "bias" in own else self.bias)  # noqa: SIM401
        weight, bias = self.weight, self.bias
        if type(weight) is not nn.Parameter:
            if self._saves_bytes and weight.dtype is torch.int8:  # `functional_call` has put a state_dict's bytes here
                weight = self._weight_from_state(weight, self.weight_format.tolist())  # type: ignore[attr-defined]
            if isinstance(weight, QuantizedWeight):
                if weight.content is not None and weight.is_transposed != self._has_inputs_last:
                    return self._forward_quantised(x, weight, bias)
                weight = weight.dequantize() if self.batch_invariant else weight
        precision = plain_precision(self.precision)
        if type(x) in _PLAIN and type(weight) in _PLAIN and (bias is None or type(bias) in _PLAIN):
            options = options_of(None, None, None, precision, None, self.batch_invariant)
            if (result := eager_linear(x, weight, bias, self._has_inputs_last, options)) is not None:
                return result
        if belongs_to_pytorch(x, weight, bias):
            return self._forward_in_pytorch(x, weight, bias)
        if getattr(x, "is_nested", False):
            return self._forward_nested(x)
        b = weight.T if self._has_inputs_last else weight
        return gemm(x, b, bias=bias, precision=precision, batch_invariant=self.batch_invariant)

    def _forward_by_operator(self, x: Tensor, held: WeightStorage | QuantizedWeight, bias: Tensor | None) -> Tensor:
        options = self.precision, self.batch_invariant
        return operators.linear(autocast(x), held.content, held.header, bias, False, *options)

    def _forward_quantised(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        content, precision, batch_invariant = weight.content, self.precision, self.batch_invariant
        if is_recording(torch) or content.is_meta:
            return self._forward_by_operator(x, weight, bias)
        b, options = weight.held.operand(), options_of(None, None, None, precision, None, batch_invariant)
        is_dense = type(x) in _PLAIN and not x.is_nested and x.layout is torch.strided
        if is_dense and (result := quantised_linear(x, b, bias, options)) is not None:
            return result
        if belongs_to_pytorch(x, content, bias):
            # This storage leaves out a tied embedding's floats, so that the product uses the quantised values.
            packed = WeightStorage.around(content, weight.header, weight.is_transposed)
            return self._forward_in_pytorch(x, QuantizedWeight.over(packed, x.dtype), bias)
        if getattr(x, "is_nested", False):
            return self._forward_nested(x)
        return gemm(x, b, bias=bias, precision=precision, batch_invariant=batch_invariant)

    def _forward_in_pytorch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.batch_invariant and not weight.is_meta:
            raise NotImplementedError(
                "a layer cannot keep batch_invariant under torch.func, in forward mode, on sparse, jagged or "
                "subclassed tensors, or on this device, because PyTorch's own linear runs there; swap it with "
                "batch_invariant=False"
            )
        return nn.functional.linear(x, weight if self._has_inputs_last else weight.T, bias)

    def _forward_nested(self, x: Tensor) -> Tensor:
        """Runs one product for the rows of all parts of a nested tensor, such as `nn.TransformerEncoder` passes."""
        parts = x.unbind()
        rows = [torch.atleast_2d(part).flatten(0, -2) for part in parts]
        results = Layer.forward(self, torch.cat(rows)).split([len(each) for each in rows])
        shaped = [each.reshape(*part.shape[:-1], each.shape[-1]) for each, part in zip(results, parts, strict=True)]
        return torch.nested.as_nested_tensor(shaped)

    def _weight_from_state(
        self, content: Tensor, header: list[int], dtype: torch.dtype = torch.float32
    ) -> QuantizedWeight:
        """Returns a frozen weight over packed bytes and their header, as a `state_dict` holds them."""
        return owners.frozen(WeightStorage.around(content, header, not self._has_inputs_last), dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        """Lets `layer.weight` be assigned a `Quantized`, and gives the layer the hooks that such a weight needs."""
        if name == "weight" and isinstance(value, Quantized):
            value = self._weight_from_quantized(value)
        super().__setattr__(name, value)
        if name == "weight" and isinstance(value, QuantizedWeight):
            owners.give(self, name, value, is_linear=True)
        elif name == "_parameters":
            watch(self)

    def _weight_from_quantized(self, weights: Quantized) -> QuantizedWeight:
        old = self.weight
        if weights.shape != tuple(old.shape) or weights._coded.is_sideways != self._has_inputs_last:
            form = "the Quantized of shape (outputs, inputs)" + ", transposed by its .T" * (not self._has_inputs_last)
            raise ValueError(f"the weight has shape {tuple(old.shape)} and takes {form}; this one has {weights.shape}")
        with torch.inference_mode(False):
            content = torch.tensor(weights._content().view(np.int8), device="cpu" if old.is_meta else old.device)
        return self._weight_from_state(content, header_of(weights), old.dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any, **named: Any) -> None:
        """Decodes a quantised entry for a layer that a quantised model keeps in floats, such as a router."""
        is_plain = not isinstance(self.weight, QuantizedWeight)
        if is_plain and (header := state.pop(f"{prefix}weight_format", None)) is not None and header.numel():
            if not self.is_in_quantised_model:
                raise ValueError(
                    f"{prefix}weight is quantised; call swap_linears(model, weights=...) before loading it"
                )
            key = f"{prefix}weight"
            state[key] = self._weight_from_state(state[key], header.tolist(), self.weight.dtype).dequantize()
        super()._load_from_state_dict(state, prefix, *others, **named)  # type: ignore[misc]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also opens a layer from an earlier release, whose pickle holds a quantised weight as two buffers.

        Such a pickle does not record the weight's dtype, so the bias's is used, or else float32.
        """
        header, rounding, *_ = (state.pop(name, None) for name in ("_header", "_quantised_as", "_transposed", "int8"))
        super().__setstate__(state)  # type: ignore[misc]
        if header:
            content, _ = (state["_buffers"].pop(name) for name in ("weight", "weight_format"))
            held = WeightStorage(content, tuple(header), rounding, not self._has_inputs_last)
            self.weight = owners.frozen(held, torch.float32 if self.bias is None else self.bias.dtype)
        watch(self)

    def _options_text(self) -> str:
        # Entry 5 of the header is the number of bits in a code.
        packing = f"weights in {self.weight.header[5]} bits, " if is_packed(self.weight) else ""
        return f"{packing}precision={self.precision!r}, batch_invariant={self.batch_invariant}"


def _is_exporting() -> bool:
    """Whether `torch.export` is tracing, whose program must take the weight itself as its parameter."""
    return torch.compiler.is_exporting()


# The compiler is to run this function, because PyTorch 2.11 traces `is_exporting` as always true.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_readable(tensor: Any) -> bool:
    """Whether anygemm can take the tensor: it is strided, on the CPU or CUDA, and has no product of its own."""
    if type(tensor) not in _PLAIN and (not isinstance(tensor, Tensor) or is_foreign(tensor)):
        return not isinstance(tensor, Tensor)  # for any other array, `gemm` either takes it or says why not
    return (tensor.is_cuda or tensor.is_cpu) and tensor.layout == torch.strided


def belongs_to_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether only PyTorch's own operators can serve the call, because of its tensors or an active transform."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not (is_readable(x) and is_readable(weight)) or (type(bias) not in _PLAIN and is_foreign(bias))
