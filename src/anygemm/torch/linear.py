"""A linear layer on anygemm's kernels, and the function that gives a model such layers."""

import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from anygemm import api
from anygemm.errors import warn_once
from anygemm.problem.problem import Precision
from anygemm.problem.recipe import Recipe
from anygemm.torch import int8 as in_int8
from anygemm.torch_ops.routing import is_foreign

ModelT = TypeVar("ModelT", bound=nn.Module)

_PLAIN = (Tensor, nn.Parameter)


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the same parameters and `state_dict`, and the bias fused into the product.

    Args:
        int8: Multiply in int8, with one scale for each row of the input and of the weight. For inference only.
        precision, batch_invariant: As in `anygemm.matmul`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        int8: bool = False,
        precision: Precision = "ieee",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.int8, self.precision, self.batch_invariant = int8, precision, batch_invariant

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if _belongs_to_pytorch(x, weight, bias):
            if (self.int8 or self.batch_invariant) and not torch.compiler.is_compiling() and not weight.is_meta:
                warn_once(
                    "int8 and batch_invariant do not apply to sparse or subclassed tensors, on other devices, or in "
                    "torch.func and forward mode: PyTorch's own linear runs there"
                )
            return nn.functional.linear(x, weight, bias)
        if getattr(x, "is_nested", False):
            return self._forward_nested(x)
        if self.int8:
            return in_int8.linear(x, weight, bias, self.batch_invariant)
        if bias is None:
            return api.matmul(x, weight.T, precision=self.precision, batch_invariant=self.batch_invariant)
        return api.gemm(x, weight.T, bias=bias, precision=self.precision, batch_invariant=self.batch_invariant)

    def _forward_nested(self, x: Tensor) -> Tensor:
        """One product for the rows of all the parts. `nn.TransformerEncoder` passes its layers such tensors."""
        parts = x.unbind()
        rows = [torch.atleast_2d(part).flatten(0, -2) for part in parts]
        results = Linear.forward(self, torch.cat(rows)).split([len(each) for each in rows])
        shaped = [each.reshape(*part.shape[:-1], self.out_features) for each, part in zip(results, parts, strict=True)]
        return torch.nested.as_nested_tensor(shaped)

    def extra_repr(self) -> str:
        options = f", int8={self.int8}, precision={self.precision!r}, batch_invariant={self.batch_invariant}"
        return super().extra_repr() + options


def _is_readable(tensor: Any) -> bool:
    if type(tensor) not in _PLAIN and (not isinstance(tensor, Tensor) or is_foreign(tensor)):
        return not isinstance(tensor, Tensor)  # `matmul` takes other arrays too, or says why not
    return (tensor.is_cuda or tensor.is_cpu) and tensor.layout == torch.strided


def _belongs_to_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the call is on tensors, or inside a transform, that only PyTorch's own operators serve."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not (_is_readable(x) and _is_readable(weight)) or (type(bias) not in _PLAIN and is_foreign(bias))


def swap_linears(
    model: ModelT, *, int8: bool | None = None, precision: Precision | None = None, batch_invariant: bool | None = None
) -> ModelT:
    """Turns every `torch.nn.Linear` of a model into a `Linear`, in place, and returns the model.

    The layers stay the same objects, so tied weights, hooks and optimisers keep working. An option that is not given
    keeps its value in a layer that is already swapped, and has `Linear`'s default in the others. Subclasses of
    `torch.nn.Linear` are left alone, since they may compute something else. A warning names the layers whose products
    stay with PyTorch.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    Recipe(precision="ieee" if precision is None else precision).checked()
    given = {"int8": int8, "precision": precision, "batch_invariant": batch_invariant}
    for layer in model.modules():
        if type(layer) in (nn.Linear, Linear):
            _swap(layer, {name: value for name, value in given.items() if value is not None})
        elif (
            isinstance(layer, nn.TransformerEncoderLayer) and _call_the_layers not in layer._forward_pre_hooks.values()
        ):
            layer.register_forward_pre_hook(_call_the_layers)
    if bypassed := [name or "the model" for name, layer in model.named_modules() if _is_bypassed(layer)]:
        more = f" and {len(bypassed) - 4} more" * (len(bypassed) > 4)
        warnings.warn(
            f"PyTorch's own kernels still run {', '.join(bypassed[:4])}{more}: nn.MultiheadAttention, and a layer "
            "whose forward was replaced, bypass the swap",
            stacklevel=2,
        )
    return model


def _swap(layer: Any, options: dict[str, Any]) -> None:
    if type(layer) is nn.Linear:
        layer.__class__, layer.int8, layer.precision, layer.batch_invariant = Linear, False, "ieee", False
    vars(layer).update(options)
    if _is_readable(layer.weight) and layer.int8:
        in_int8.adopt(layer.weight)
    elif _is_readable(layer.weight):
        in_int8.forget(layer.weight)


def _call_the_layers(*_: Any) -> None:
    """An encoder layer that has a hook calls its linear layers. Without one, it passes their weights to one kernel."""


def _is_bypassed(layer: nn.Module) -> bool:
    return isinstance(layer, nn.MultiheadAttention) or (type(layer) is Linear and "forward" in vars(layer))
