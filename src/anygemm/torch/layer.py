"""The forward pass of every layer that runs on anygemm's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from anygemm import api
from anygemm.errors import warn_once
from anygemm.interop.autograd import is_recording
from anygemm.problem.problem import Precision
from anygemm.torch import int8 as in_int8
from anygemm.torch import quantised
from anygemm.torch_ops.autocast import autocast
from anygemm.torch_ops.linear import eager_linear, quantised_linear
from anygemm.torch_ops.routing import is_foreign

_PLAIN = (Tensor, nn.Parameter)


class Layer:
    """Comes ahead of a module that has a `weight` and a `bias`."""

    weight: Any
    bias: Any
    int8 = False
    precision: Precision = "ieee"
    batch_invariant = False
    _has_inputs_last = True  # among the weight's axes
    # Of a quantised weight:
    _header: tuple[int, ...] = ()
    _quantised_as: tuple[str, int] | None = None
    _transposed: Any = None

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if self._header:
            return self._forward_quantised(x, weight, bias)
        if not self.int8 and type(x) in _PLAIN and type(weight) in _PLAIN and (bias is None or type(bias) in _PLAIN):
            options = None, None, None, self.precision, None, self.batch_invariant
            if (result := eager_linear(x, weight, bias, self._has_inputs_last, options)) is not None:
                return result
        if _belongs_to_pytorch(x, weight, bias):
            if (self.int8 or self.batch_invariant) and not torch.compiler.is_compiling() and not weight.is_meta:
                warn_once(
                    "int8 and batch_invariant do not apply to sparse or subclassed tensors, on other devices, or in "
                    "torch.func and forward mode: PyTorch's own linear runs there"
                )
            return nn.functional.linear(x, weight if self._has_inputs_last else weight.T, bias)
        if getattr(x, "is_nested", False):
            return self._forward_nested(x)
        if self.int8:
            return in_int8.linear(x, weight if self._has_inputs_last else weight.T, bias, self.batch_invariant)
        b = weight.T if self._has_inputs_last else weight
        return api.gemm(x, b, bias=bias, precision=self.precision, batch_invariant=self.batch_invariant)

    def _forward_quantised(self, x: Tensor, content: Tensor, bias: Tensor | None) -> Tensor:
        if is_recording(torch) or content.is_meta:
            return quantised.operator(
                autocast(x), content, self._header, bias, False, self.precision, self.batch_invariant
            )
        weights, options = (
            quantised.transposed_weights(self, content),
            (None, None, None, self.precision, None, self.batch_invariant),
        )
        if (
            type(x) in _PLAIN
            and not x.is_nested
            and x.layout is torch.strided
            and (result := quantised_linear(x, weights, bias, options)) is not None
        ):
            return result
        if _belongs_to_pytorch(x, content, bias):
            with torch._C._DisableFuncTorch():
                weight = weights.dequantize().T
            return nn.functional.linear(x, weight.to(x.dtype), bias)
        if getattr(x, "is_nested", False):
            return self._forward_nested(x)
        return api.gemm(x, weights, bias=bias, precision=self.precision, batch_invariant=self.batch_invariant)

    def _apply(self, *arguments: Any, **named: Any) -> Any:
        self._transposed = None  # it would keep the bytes on the device that the layer leaves
        return super()._apply(*arguments, **named)  # type: ignore[misc]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any, **named: Any) -> None:
        if self._header:
            quantised.prepare_loading(self, state, prefix)
        elif f"{prefix}weight_format" in state:
            raise ValueError(f"{prefix}weight is quantised; call swap_linears(model, weights=...) before loading it")
        super()._load_from_state_dict(state, prefix, *others, **named)  # type: ignore[misc]

    def _forward_nested(self, x: Tensor) -> Tensor:
        """One product for the rows of all the parts. `nn.TransformerEncoder` passes its layers such tensors."""
        parts = x.unbind()
        rows = [torch.atleast_2d(part).flatten(0, -2) for part in parts]
        results = Layer.forward(self, torch.cat(rows)).split([len(each) for each in rows])
        shaped = [each.reshape(*part.shape[:-1], each.shape[-1]) for each, part in zip(results, parts, strict=True)]
        return torch.nested.as_nested_tensor(shaped)

    def _options_text(self) -> str:
        kind = f"weights in {self._header[5]} bits" if self._header else f"int8={self.int8}"
        return f"{kind}, precision={self.precision!r}, batch_invariant={self.batch_invariant}"


def is_readable(tensor: Any) -> bool:
    if type(tensor) not in _PLAIN and (not isinstance(tensor, Tensor) or is_foreign(tensor)):
        return not isinstance(tensor, Tensor)  # `matmul` takes other arrays too, or says why not
    return (tensor.is_cuda or tensor.is_cpu) and tensor.layout == torch.strided


def _belongs_to_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the call is on tensors, or inside a transform, that only PyTorch's own operators serve."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not (is_readable(x) and is_readable(weight)) or (type(bias) not in _PLAIN and is_foreign(bias))
