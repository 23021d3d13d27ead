"""The quantizer, through which `from_pretrained` lets anygemm make each weight of a model as it is loaded.

transformers finds the files, renames the tensors, chooses their devices and shows the progress. It then passes each
float parameter's tensor to `Quantizer.convert`. That tensor is one of these:

    floats               They are quantised if the configuration asks for that, and are otherwise left alone.
    a header             The checkpoint is anygemm's own, and the packed bytes are read from it.
    a QuantizedWeight    `load` has imported it from another tool's checkpoint.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from anygemm.ops.quantised import rounding, stored
from anygemm.torch import owners
from anygemm.torch.linear import swap_classes
from anygemm.torch.owners import PACKED
from anygemm.torch.pretrained import METHOD, AnygemmConfig, Saver
from anygemm.torch.quantising import (
    WeightChoice,
    choices,
    has_inputs_first,
    multiplies_by,
    skipped_modules,
    warn_of_floats,
)
from anygemm.torch.weight import QuantizedWeight, is_packed
from anygemm.transformers.merging import keeping_packed
from anygemm.transformers.tensors import Safetensors, shard_names, weight_around

register_quantization_config(METHOD)(AnygemmConfig)


@register_quantizer(METHOD)
class Quantizer(Saver):
    def __init__(self, quantization_config: Any, pre_quantized: bool = True, **others: Any) -> None:
        # transformers calls `convert` only if it takes the checkpoint to be unquantised.
        super().__init__(quantization_config, pre_quantized=False, **others)
        self._is_ours = pre_quantized
        # `load` may leave two more settings in the configuration. The first is the size of an imported checkpoint.
        self._checkpoint_bytes: int = vars(quantization_config).pop("checkpoint_bytes", 0)
        self._quantises_floats: bool = vars(quantization_config).pop("quantises_floats", not pre_quantized)
        self._errors: list[str] = []

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"device_map spreads the model over {', '.join(sorted(places))}, but anygemm's weights cannot be "
                "offloaded; put the model on the CPU or on GPUs"
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Corrects the type that transformers guesses from a first shard that holds only packed weights."""
        return torch.float32 if self._is_ours and not dtype.is_floating_point else dtype

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        """Swaps the layers, whose weights are still on the meta device, and decides which of them to quantise."""
        config = self.quantization_config
        self._files = Safetensors(path for path in checkpoint_files or () if path.endswith(".safetensors"))
        self._expected = {name: (tuple(each.shape), each.dtype) for name, each in model.named_parameters()}
        self._missing = set(model.state_dict())
        self._has_packed_weights = has_own_weights(self._files) if self._is_ours else bool(self._checkpoint_bytes)
        # transformers loads a task's head by itself, so that it can replace one that has another number of labels.
        self._left = set() if self._has_packed_weights else set().union(*_task_heads(model))
        for target, source in model.all_tied_weights_keys.items():  # transformers ties them only after loading
            setattr(*_owner_of(model, target), model.get_parameter_or_buffer(source))
        skipped = skipped_modules(model, config.skip, must_match=not self._is_ours)
        chosen = (
            choices(model, config.weights, config.group, skipped) if config.weights and self._quantises_floats else {}
        )
        parameters = model.named_parameters(remove_duplicate=False)
        self._choices: dict[str, WeightChoice] = {name: chosen[each] for name, each in parameters if each in chosen}
        swap_classes(model, skipped, config.precision, config.batch_invariant)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, f"{PACKED}$"}
        self._checkpoint_bytes += self._is_ours * self._files.byte_count
        self._mean_size = self._checkpoint_bytes / max(sum(each.numel() for each in model.parameters()), 1)

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """Leaves out splitting and merging for anygemm's checkpoints, whose tensors have the model's own shapes."""
        if not self._has_packed_weights:
            return conversions
        if self._is_ours:
            return [each for each in conversions if not isinstance(each, WeightConverter)]
        return [keeping_packed(each) if isinstance(each, WeightConverter) else each for each in conversions]

    def param_element_size(self, model: Any, name: str, parameter: Tensor) -> float:
        """Estimates the bytes of each element, by which transformers divides a model between GPUs."""
        if name in self._choices:
            coding = rounding.FORMATS[self._choices[name].rounding[0]].coding
            return (coding.bits + 0.75) / 8  # with an allowance for the scales
        return self._mean_size or parameter.element_size()

    def param_needs_quantization(self, model: Any, name: str, **_: Any) -> bool:
        """Whether `convert` is to see the tensor. A parameter of another type would be cast to the model's first."""
        shape, dtype = self._expected.get(name, ((), torch.bool))
        return name not in self._left and (dtype == model.config.dtype or (dtype.is_floating_point and len(shape) > 1))

    def get_quantize_ops(self) -> "Quantizer":
        return self

    def convert(
        self, tensors: dict[str, Any], source_patterns: list[str], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        """Gives the model the quantised weights among `tensors`, and returns the rest for transformers to load."""
        self._missing, left = missing_keys, {}
        for name, tensor in tensors.items():
            owner, attribute = _owner_of(model, name)
            try:
                weight = self._weight_for(
                    owner, name, source_patterns[0], tensor[0] if type(tensor) is list else tensor
                )
            except (TypeError, ValueError) as error:  # transformers would only log it, so it is raised later
                self._errors.append(str(error) if str(error).startswith(name) else f"cannot load {name}: {error}")
                continue
            missing_keys.discard(name)
            if isinstance(weight, QuantizedWeight):
                weight._is_hf_initialized = True
                owners.give(owner, attribute, weight, is_linear=multiplies_by(owner, attribute))
            else:
                left[name] = weight
        return left

    def _weight_for(self, owner: nn.Module, name: str, key: str, tensor: Tensor) -> Tensor:
        """Returns the value of the parameter `name`, given the checkpoint's tensor `key`."""
        if self._is_ours and key + PACKED in self._files.files:
            header = self._files.tensor(key).tolist()
            content = stored.expanded(self._files.array(key + PACKED).reshape(-1).view("u1"), header)
            tensor = weight_around(content, header).to(tensor.device, tensor.dtype)
        elif self._is_ours and self._files.is_header(key):
            raise ValueError(f"the checkpoint lacks the tensor {key}{PACKED}")
        if isinstance(tensor, QuantizedWeight):
            if tensor.is_whole and (multiplies_by(owner, name.rpartition(".")[2]) or isinstance(owner, nn.Embedding)):
                tensor = owners.frozen(replace(tensor.held, is_transposed=has_inputs_first(owner)), tensor.dtype)
            else:
                tensor = tensor.dequantize()
        self._check_shape(name, tensor)
        is_chosen = name in self._choices and not isinstance(tensor, QuantizedWeight)
        return self._choices[name].quantised(tensor) if is_chosen else tensor

    def _check_shape(self, name: str, tensor: Tensor) -> None:
        if name in self._expected and tensor.shape != (shape := self._expected[name][0]):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the model needs {shape}")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """Raises any error, and gives a tied weight's other owners their hooks."""
        if self._errors:
            raise ValueError(self._errors[0])
        if missing := _wrongly_missing(model, self._missing):
            raise ValueError(f"the checkpoint lacks {', '.join(missing[:4])}{', and more' * (len(missing) > 4)}")
        for name, weight in list(model.named_parameters(remove_duplicate=False)):
            self._check_shape(name, weight)
            if isinstance(weight, QuantizedWeight):
                owner, attribute = _owner_of(model, name)
                owners.give(owner, attribute, weight, is_linear=multiplies_by(owner, attribute))
        if self._choices:
            warn_of_floats(model, skipped_modules(model, self.quantization_config.skip, must_match=False))
        model.hf_quantizer = Saver(self.quantization_config)  # which holds no file open, and can be pickled
        if not any(map(is_packed, model.parameters())):
            del model.hf_quantizer, model.quantization_method, model.config.quantization_config
            model.is_quantized = False
        return model


def has_own_weights(files: Safetensors) -> bool:
    """Whether the files of a checkpoint whose configuration names anygemm hold any weights that it has packed."""
    for path in map(Path, files.paths):
        index = path.with_name(SAFE_WEIGHTS_INDEX_NAME)
        # Saving shards leaves an older single file. Saving a single file removes older shards, but not their index.
        is_beside_index = path.name == SAFE_WEIGHTS_NAME and index.exists()
        if is_beside_index and all((path.parent / name).exists() for name in shard_names(index)):
            raise ValueError(f"{path} is left over from an earlier checkpoint, and hides the quantised one; remove it")
    return any(name.endswith(PACKED) for name in files.files)


def _owner_of(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _task_heads(model: Any) -> list[list[str]]:
    """Returns the names of the tensors of each module that serves a task other than predicting tokens."""
    base, embeddings = model.base_model, model.get_output_embeddings()
    heads = [each for each in model.children() if base not in (model, each)] + [getattr(base, "pooler", None)]
    return [
        [f"{prefix}.{name}" for name in module.state_dict()]
        for prefix, module in model.named_modules()
        if module in heads and embeddings not in module.modules()
    ]


def _wrongly_missing(model: Any, missing: set[str]) -> list[str]:
    """Returns the tensors that were left with arbitrary values, but for those of a head for a new task."""
    tensors = model.state_dict(keep_vars=True)
    loaded = {id(each) for name, each in tensors.items() if name not in missing}  # a tied weight has several names
    if type(model).__name__ not in (model.config.architectures or [type(model).__name__]):
        missing = missing.difference(*filter(missing.issuperset, _task_heads(model)))
    optional = model._keys_to_ignore_on_load_missing or ()
    return [
        name
        for name, each in tensors.items()
        if name in missing and id(each) not in loaded and not any(re.search(pattern, name) for pattern in optional)
    ]
