"""A linear layer on anygemm's kernels, and the function that gives a model such layers."""

import sys
import warnings
from typing import Any, TypeVar

from torch import Tensor, nn

from anygemm.preparation import import_whole
from anygemm.problem.problem import Precision
from anygemm.problem.recipe import Recipe
from anygemm.quantised import formats
from anygemm.torch import int8 as in_int8
from anygemm.torch import quantised
from anygemm.torch.layer import Layer, is_readable

ModelT = TypeVar("ModelT", bound=nn.Module)


class Linear(Layer, nn.Linear):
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

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._options_text()}"


def swap_linears(
    model: ModelT,
    *,
    int8: bool | None = None,
    precision: Precision | None = None,
    batch_invariant: bool | None = None,
    weights: str | None = None,
    group: int = 128,
) -> ModelT:
    """Turns every `torch.nn.Linear` of a model into a `Linear`, in place, and returns the model.

    Hugging Face's `Conv1D` is swapped likewise. The layers stay the same objects, so tied weights, hooks and optimisers
    keep working. An option that is not given keeps its value in a layer that is already swapped, and has `Linear`'s
    default in the others. Subclasses are left alone, since they may compute something else. A warning names the layers
    whose products stay with PyTorch.

    Args:
        weights: "int8", "int4" or "nf4": quantises each weight, in groups of `group`, and drops the float one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    Recipe(precision="ieee" if precision is None else precision).checked()
    given = {"int8": int8, "precision": precision, "batch_invariant": batch_invariant}
    layers = {name: layer for name, layer in model.named_modules() if _swapped_class(type(layer))}
    buffers = _quantised_weights(layers, weights, group, int8, precision)  # so that an error leaves the model as it was
    for name, layer in model.named_modules():
        if swapped := _swapped_class(type(layer)):
            options = {option: value for option, value in given.items() if value is not None}
            if weights and name in buffers:
                quantised.install(layer, *buffers[name], (weights, group))
                options["int8"] = False
            if precision == "int8" and not _is_quantised(layer):
                options["precision"] = "ieee"
            _swap(layer, swapped, options)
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


def _quantised_weights(
    layers: dict[str, Any], weights: str | None, group: int, int8: bool | None, precision: Precision | None
) -> dict[str, tuple[Tensor, list[int]]]:
    """The buffers of the layers that are to be quantised now, by name. Tied weights share theirs."""
    earlier = {layer._quantised_as for layer in layers.values() if _is_quantised(layer)}
    if int8 and (weights is not None or earlier):
        raise ValueError("int8=True keeps the float weights, so it does not go with weights=; use precision='int8'")
    if weights is None:
        if precision == "int8" and not earlier:
            raise ValueError("precision='int8' is for quantised weights; give weights= too")
        return {}
    formats.check_own(weights, group)
    if others := earlier - {(weights, group)}:
        raise ValueError(f"the weights are already quantised as {others.pop()}, and the float ones are gone")
    made, buffers = dict[tuple[int, bool], Any](), {}
    for name, layer in layers.items():
        if _is_quantised(layer) or "forward" in vars(layer):
            continue
        if not isinstance(layer.weight, nn.Parameter) or not (layer.weight.is_meta or is_readable(layer.weight)):
            raise TypeError(f"the weight of {name or 'the model'} is not a plain parameter, so it cannot be quantised")
        key = id(layer.weight), isinstance(layer, nn.Linear)
        try:
            buffers[name] = made[key] = made.get(key) or quantised.buffers_of(
                layer.weight if key[1] else layer.weight.T, weights, group
            )
        except ValueError as error:
            raise ValueError(f"{name or 'the model'}: {error}") from None
    return buffers


def _is_quantised(layer: nn.Module) -> bool:
    return "_header" in vars(layer)


def _swapped_class(cls: type) -> type | None:
    if cls in (nn.Linear, Linear):
        return Linear
    original = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    if issubclass(cls, original) and cls in (original, swapped := import_whole("anygemm.torch.conv1d").Conv1D):
        return swapped
    return None


def _swap(layer: Any, swapped: type, options: dict[str, Any]) -> None:
    layer.__class__ = swapped
    vars(layer).update(options)
    if is_readable(layer.weight) and layer.int8:
        in_int8.adopt(layer.weight)
    elif is_readable(layer.weight):
        in_int8.forget(layer.weight)


def _call_the_layers(*_: Any) -> None:
    """An encoder layer that has a hook calls its linear layers. Without one, it passes their weights to one kernel."""


def _is_bypassed(layer: nn.Module) -> bool:
    return isinstance(layer, nn.MultiheadAttention) or (isinstance(layer, Layer) and "forward" in vars(layer))
