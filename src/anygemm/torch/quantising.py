"""Chooses the layers of a model whose weights are to be quantised, and gives them their new weights."""

import collections
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from anygemm.ops.quantised import rounding
from anygemm.torch import owners
from anygemm.torch.layer import Layer, is_readable
from anygemm.torch.weight import QuantizedWeight, is_packed
from anygemm.torch.weight_storage import WeightStorage


def original_conv1d() -> Any:
    """Returns Hugging Face's `Conv1D`, or an empty tuple, which `isinstance` never matches, if it is not imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


def quantise_layers(model: nn.Module, format: str, group: int) -> None:
    """Quantises the weights of a model's linear layers in place. An error leaves the model as it was.

    A weight that several modules share stays one parameter. It also keeps its floats, unless all those modules are
    layers to be quantised and read it with the same order of axes.
    """
    group = rounding.checked_group(format, group)
    if others := {each.held.rounding for each in model.parameters() if is_packed(each)} - {(format, group)}:
        raise ValueError(f"the weights are already quantised as {others.pop()}, and the float ones are gone")
    layers, users = _layers_to_quantise(model), collections.defaultdict(list)
    for module in model.modules():
        for attribute, parameter in module._parameters.items():
            users[id(parameter)].append((module, attribute))
    made = {}
    for layer, name in layers.items():
        if (key := id(layer.weight)) not in made:
            is_conv1d = not isinstance(layer, nn.Linear)
            alike = [user in layers and isinstance(user, nn.Linear) != is_conv1d for user, _ in users[key]]
            try:
                with torch.inference_mode(False):
                    values = layer.weight if all(alike) and type(layer.weight) is nn.Parameter else layer.weight.clone()
                    held = WeightStorage.of(values, (format, int(group)), is_conv1d, keeps_floats=not all(alike))
            except ValueError as error:
                raise ValueError(f"{name or 'the model'}: {error}") from None
            made[key] = owners.frozen(held, values.dtype), alike
    for key, (weight, alike) in made.items():
        for (user, attribute), is_linear in zip(users[key], alike, strict=True):
            owners.give(user, attribute, weight, is_linear)


def _layers_to_quantise(model: nn.Module) -> dict[Any, str]:
    """Maps each layer that is to be quantised to its name."""
    layers, adapters = {}, _adapters(model)
    for name, layer in model.named_modules():
        if not isinstance(layer, (nn.Linear, original_conv1d())) or isinstance(layer, NonDynamicallyQuantizableLinear):
            continue
        weight = layer._parameters.get("weight")
        if layer in adapters or "forward" in vars(layer) or is_packed(weight):
            continue
        if _is_float_matrix(weight):
            layers[layer] = name
        elif isinstance(layer, Layer) or type(layer) in (nn.Linear, original_conv1d()):
            raise TypeError(f"the weight of {name or 'the model'} is not a plain parameter, so it cannot be quantised")
    # If most of the weights are frozen, the others are being trained, as adapters or a new head, and stay floats.
    frozen = {layer: name for layer, name in layers.items() if not layer.weight.requires_grad}
    frozen_count, count = (sum(layer.weight.numel() for layer in each) for each in (frozen, layers))
    return frozen if 2 * frozen_count > count else layers


def _is_float_matrix(weight: Any) -> bool:
    if not isinstance(weight, nn.Parameter) or nn.parameter.is_lazy(weight):
        return False
    is_plain = isinstance(weight, QuantizedWeight) or weight.is_meta or is_readable(weight)
    return is_plain and weight.ndim == 2 and weight.is_floating_point()


def _adapters(model: nn.Module) -> set[nn.Module]:
    """Returns the modules inside peft's adapters, whether or not they are being trained."""
    holders = [
        getattr(each, name, None) for each in model.modules() for name in getattr(each, "adapter_layer_names", ())
    ]
    return {module for holder in holders if isinstance(holder, nn.Module) for module in holder.modules()}
