"""The forward pass of every layer that runs on anygemm's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from anygemm import api
from anygemm.errors import warn_once
from anygemm.problem.problem import Precision
from anygemm.torch import int8 as in_int8
from anygemm.torch_ops.linear import eager_linear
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

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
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

    def _forward_nested(self, x: Tensor) -> Tensor:
        """One product for the rows of all the parts. `nn.TransformerEncoder` passes its layers such tensors."""
        parts = x.unbind()
        rows = [torch.atleast_2d(part).flatten(0, -2) for part in parts]
        results = Layer.forward(self, torch.cat(rows)).split([len(each) for each in rows])
        shaped = [each.reshape(*part.shape[:-1], each.shape[-1]) for each, part in zip(results, parts, strict=True)]
        return torch.nested.as_nested_tensor(shaped)

    def _options_text(self) -> str:
        return f"int8={self.int8}, precision={self.precision!r}, batch_invariant={self.batch_invariant}"


def is_readable(tensor: Any) -> bool:
    if type(tensor) not in _PLAIN and (not isinstance(tensor, Tensor) or is_foreign(tensor)):
        return not isinstance(tensor, Tensor)  # `matmul` takes other arrays too, or says why not
    return (tensor.is_cuda or tensor.is_cpu) and tensor.layout == torch.strided


def _belongs_to_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the call is on tensors, or inside a transform, that only PyTorch's own operators serve."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not (is_readable(x) and is_readable(weight)) or (type(bias) not in _PLAIN and is_foreign(bias))
