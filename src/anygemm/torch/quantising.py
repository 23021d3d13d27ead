"""Chooses the layers of a model whose weights are to be quantised, and gives them their new weights."""

import collections
import sys
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from anygemm.ops.quantised import rounding
from anygemm.torch import owners
from anygemm.torch.expert_modules import is_experts, routers_of, weight_names
from anygemm.torch.layer import Layer, is_readable
from anygemm.torch.weight import QuantizedWeight, is_packed
from anygemm.torch.weight_storage import WeightStorage

# A model gets smaller groups than a lone matrix does, and its output layer keeps 8 bits. Both choices follow from the
# perplexities in docs/speed/models.md. Experts hold nearly all of a model's bytes, and keep the larger groups.
_GROUPS_IN_MODELS = {"int4": 32, "nf4": 64}
_OUTPUT_ROUNDING = ("int8", 128)


def original_conv1d() -> Any:
    """Returns Hugging Face's `Conv1D`, or an empty tuple, which `isinstance` never matches, if it is not imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


def is_linear_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, original_conv1d()))


def multiplies_by(module: nn.Module, attribute: str) -> bool:
    """Whether the module is a linear layer or holds experts, and its parameter `attribute` is a factor's weights."""
    return (
        attribute in weight_names(module) if is_experts(module) else is_linear_layer(module) and attribute == "weight"
    )


def has_inputs_first(module: Any) -> bool:
    """Whether the module's weights have the axes (inputs, outputs), and not the reverse."""
    return module.is_transposed if is_experts(module) else isinstance(module, original_conv1d())


class WeightChoice(NamedTuple):
    """How one weight of a model is to be quantised."""

    name: str  # of a layer that uses the weight
    rounding: tuple[str, int]  # the format and the group size
    is_transposed: bool  # the weight's shape is (inputs, outputs)
    keeps_floats: bool
    users: list[tuple[nn.Module, str, bool]]  # each module that has the weight, the name, and if it multiplies by it

    def quantised(self, values: Tensor) -> QuantizedWeight:
        try:
            with torch.inference_mode(False):
                values = values.clone() if self.keeps_floats or isinstance(values, QuantizedWeight) else values
                held = WeightStorage.of(values, self.rounding, self.is_transposed, self.keeps_floats)
        except ValueError as error:
            raise ValueError(f"{self.name or 'the model'}: {error}") from None
        return owners.frozen(held, values.dtype)


def globs_in(skip: Any) -> tuple[str, ...]:
    globs = (skip,) if isinstance(skip, str) or not isinstance(skip, Iterable) else tuple(skip)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"skip must hold patterns of module names, such as '*.down_proj', not {skip!r}")
    return globs


def skipped_modules(model: nn.Module, globs: Iterable[str], must_match: bool = True) -> set[nn.Module]:
    """Returns the modules whose names match one of the patterns, and all the modules inside those."""
    skipped: set[nn.Module] = set()
    for glob in globs:
        found = [module for name, module in model.named_modules(remove_duplicate=False) if fnmatchcase(name, glob)]
        if must_match and not found:
            raise ValueError(f"skip={glob!r} matches no module; a pattern must match a whole name, as '*.mlp' may")
        skipped.update(*(module.modules() for module in found))
    return skipped


def quantise_layers(model: nn.Module, format: str, group: int | None, skipped: set[nn.Module]) -> None:
    """Quantises the weights of a model's linear layers and experts in place. An error leaves the model as it was."""
    chosen = choices(model, format, group, skipped)
    made = [(choice, choice.quantised(weight)) for weight, choice in chosen.items()]
    for choice, weight in made:
        for user, attribute, is_linear in choice.users:
            owners.give(user, attribute, weight, is_linear)


def choices(model: nn.Module, format: str, group: int | None, skipped: set[nn.Module]) -> dict[Tensor, WeightChoice]:
    """Says how to quantise each weight that is to be quantised.

    A weight that several modules share stays one parameter. It also keeps its floats, unless each of those modules is a
    plain embedding, or a layer to be quantised that reads the weight with the same order of axes.
    """
    checked = rounding.checked_group(format, group)
    usual = format, _GROUPS_IN_MODELS.get(format, checked) if group is None else checked
    for_output = _OUTPUT_ROUNDING if rounding.FORMATS[format].coding.bits < 8 else usual
    users: dict[Tensor, list[tuple[Any, str]]] = collections.defaultdict(list)
    for module in model.modules():
        for attribute, parameter in module._parameters.items():
            users[parameter].append((module, attribute))
    places, outputs = _weights_to_quantise(model, skipped), _output_layers(model)

    def is_output(weight: Tensor) -> bool:
        return any(user in outputs or isinstance(user, nn.Embedding) for user, _ in users[weight])

    # Weights that have turned into floats can be packed again in any format, beside those that are still packed.
    packs_again = any(isinstance(getattr(*place), QuantizedWeight) for place in places)
    for weight in () if packs_again else filter(is_packed, users):
        is_same = weight.held.rounding == usual or (group is None and weight.held.rounding[0] == format)
        if not (is_same or is_output(weight) or any(user in skipped for user, _ in users[weight])):
            raise ValueError(
                f"the weights are already quantised as {weight.held.rounding}, and the float ones are gone"
            )
    chosen: dict[Tensor, WeightChoice] = {}
    for (layer, attribute), name in places.items():
        weight, is_turned = layer._parameters[attribute], has_inputs_first(layer)
        roles = [(*user, user in places and has_inputs_first(user[0]) == is_turned) for user in users[weight]]
        keeps_floats = any(
            not multiplies and (is_turned or user in skipped or not _is_plain_embedding(user))
            for user, _, multiplies in roles
        )
        how = for_output if is_output(weight) else (format, checked) if is_experts(layer) else usual
        chosen.setdefault(weight, WeightChoice(name, how, is_turned, keeps_floats, roles))
    return chosen


def _is_plain_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.max_norm is None  # with `max_norm`, a look-up writes


def _output_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the layers that give a Hugging Face model's logits."""
    heads = [each.get_output_embeddings() for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    return {module for head in heads if isinstance(head, nn.Module) for module in head.modules()}


def _weights_to_quantise(model: nn.Module, skipped: set[nn.Module]) -> dict[tuple[Any, str], str]:
    """Maps each weight that is to be quantised, given as a module and an attribute, to the name of that module."""
    places, left = {}, _adapters(model) | routers_of(model) | skipped
    for name, layer in model.named_modules():
        if layer in left or "forward" in vars(layer) or isinstance(layer, NonDynamicallyQuantizableLinear):
            continue
        for attribute in weight_names(layer) if is_experts(layer) else ["weight"] * is_linear_layer(layer):
            if is_packed(weight := layer._parameters.get(attribute)):
                continue
            if _is_plain_float(weight) and weight.ndim == 2 + is_experts(layer):
                places[layer, attribute] = name
            elif isinstance(layer, Layer) or type(layer) in (nn.Linear, original_conv1d()):
                raise TypeError(
                    f"the weight of {name or 'the model'} is not a plain parameter, so it cannot be quantised"
                )
    # If most of the weights are frozen, the others are being trained, as adapters or a new head, and stay floats.
    frozen = {place: name for place, name in places.items() if not getattr(*place).requires_grad}
    frozen_count, count = (sum(getattr(*place).numel() for place in each) for each in (frozen, places))
    return frozen if 2 * frozen_count > count else places


def _is_plain_float(weight: Any) -> bool:
    if not isinstance(weight, nn.Parameter) or nn.parameter.is_lazy(weight):
        return False
    is_plain = isinstance(weight, QuantizedWeight) or weight.is_meta or is_readable(weight)
    return is_plain and weight.is_floating_point()


def _adapters(model: nn.Module) -> set[nn.Module]:
    """Returns the modules inside peft's adapters, whether or not they are being trained."""
    holders = [
        getattr(each, name, None) for each in model.modules() for name in getattr(each, "adapter_layer_names", ())
    ]
    return {module for holder in holders if isinstance(holder, nn.Module) for module in holder.modules()}


def warn_of_floats(model: nn.Module, skipped: set[nn.Module]) -> None:
    """Names the modules that hold the most floats, if most of the model's bytes were neither quantised nor skipped."""
    left: collections.Counter[str] = collections.Counter()
    total = 0
    for name, parameter in model.named_parameters():
        path, size = name.rpartition(".")[0], 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        total += size * parameter.itemsize
        if not is_packed(parameter) and (owner := model.get_submodule(path)) not in skipped:
            pattern = ".".join("*" if part.isdigit() else part for part in path.split("."))
            left[f"{pattern or 'the model'} ({type(owner).__name__})"] += size * parameter.itemsize
    if 2 * left.total() > total:
        holders = ", ".join(f"{size / total:.0%} in {name}" for name, size in left.most_common(3) if 20 * size > total)
        warnings.warn(
            f"{left.total() / total:.0%} of the model's bytes are still floats{': ' * bool(holders)}{holders}",
            stacklevel=3,
        )
