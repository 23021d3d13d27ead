"""A linear layer on anygemm's kernels, and the function that gives a model such layers."""

import warnings
from typing import Any, TypeVar

from torch import nn

from anygemm.core.options import Options
from anygemm.core.problem import Precision
from anygemm.ops.quantised.weights import WeightFormat
from anygemm.support.fork_safety import preparation
from anygemm.torch.layer import Layer
from anygemm.torch.quantising import original_conv1d, quantise_layers
from anygemm.torch.weight import is_packed

ModelT = TypeVar("ModelT", bound=nn.Module)


class Linear(Layer, nn.Linear):
    """`torch.nn.Linear`, with the same parameters and `state_dict`, and the bias fused into the product.

    Args:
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
        precision: Precision = "ieee",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.precision, self.batch_invariant = precision, batch_invariant

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._options_text()}"


def swap_linears(
    model: ModelT,
    *,
    precision: Precision | None = None,
    batch_invariant: bool | None = None,
    weights: WeightFormat | None = None,
    group: int = 128,
) -> ModelT:
    """Turns every `torch.nn.Linear` of a model into a `Linear`, in place, and returns the model.

    Hugging Face's `Conv1D` is swapped likewise. The layers stay the same objects, so tied weights, hooks and optimisers
    keep working. An option that is not given keeps its value in a layer that is already swapped, and has `Linear`'s
    default in the others. Subclasses keep their own `forward`, since they may compute something else. A warning names
    the layers whose products stay with PyTorch.

    Args:
        weights: "int8", "int4" or "nf4": quantises each weight, in groups of `group`, and drops the float one. The
            weights of subclasses are quantised too. Those of adapters such as LoRA's stay floats.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    Options(precision="ieee" if precision is None else precision).checked()
    if weights is not None:
        quantise_layers(model, weights, group)
    elif precision == "int8" and not any(map(is_packed, model.parameters())):
        raise ValueError("precision='int8' is for quantised weights; give weights= too")
    given = {"precision": precision, "batch_invariant": batch_invariant}
    for layer in model.modules():
        if swapped := _swapped_class(type(layer)):
            layer.__class__ = swapped
            vars(layer).update({option: value for option, value in given.items() if value is not None})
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


def _swapped_class(cls: type) -> type | None:
    if cls in (nn.Linear, Linear):
        return Linear
    original = original_conv1d()
    if not issubclass(cls, original):
        return None
    with preparation():
        from anygemm.torch.conv1d import Conv1D
    return Conv1D if cls in (original, Conv1D) else None


def _call_the_layers(*_: Any) -> None:
    """An encoder layer that has a hook calls its linear layers. Without one, it passes their weights to one kernel."""


def _is_bypassed(layer: nn.Module) -> bool:
    return isinstance(layer, nn.MultiheadAttention) or (isinstance(layer, Layer) and "forward" in vars(layer))
