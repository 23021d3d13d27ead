"""Finds the quantised layers in another tool's safetensors checkpoint, and imports each from its tensors.

A layer is known by the names of its tensors. The checkpoint's `quantization_config` supplies what their shapes leave
open, such as the size of a group. Scales for a layer's inputs are ignored, as the inputs are not quantised.
"""

import collections
import functools
import json
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from anygemm.ops.quantised import formats
from anygemm.ops.quantised.encoded import Encoded, require
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div
from anygemm.torch.expert_modules import is_experts
from anygemm.torch.quantising import has_inputs_first
from anygemm.torch.weight import QuantizedWeight
from anygemm.transformers.tensors import Deferred, Safetensors, weight_around, weight_from

METHODS = ("awq", "bitsandbytes", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "modelopt", "mxfp4")
# A layer is quantised if it has one of these tensors.
_MARKS = {"qweight", "qzeros", "weight.absmax", "weight.quant_map"}
_MARKS |= {"weight_format", "weight_packed", "weight_scale", "weight_scale_inv"}
# The next tensors are for quantising a layer's inputs or outputs, or the cache of keys and values.
_IGNORED = {"activation_scale", "input_global_scale", "input_scale", "input_scale_ub", "input_zero_point"}
_IGNORED |= {"k_scale", "output_scale", "prob_scale", "q_scale", "v_scale"}
_STACK_PART = re.compile(r"(.*_proj)(|_blocks|_format|_scale|_scale_2|_scale_inv|_scales)")

Settings = dict[str, Any]  # a checkpoint's `quantization_config`
Imported = Encoded | list[Encoded]  # a matrix, or a stack of experts


class _Layer:
    """The tensors of one layer. It notes which are read, since one that is not understood may change the weights."""

    def __init__(self, files: Safetensors, name: str, parts: set[str]) -> None:
        self.files, self.name, self.parts = files, name, parts
        self.unread = parts - _IGNORED

    def __getitem__(self, part: str) -> NDArray[Any]:
        self.unread.discard(part)
        return self.files.array(self.key_of(part))

    def key_of(self, part: str) -> str:
        return f"{self.name}.{part}"

    def get(self, part: str) -> NDArray[Any] | None:
        return self[part] if part in self.parts else None

    def check_all_read(self) -> None:
        require(not self.unread, f"anygemm does not know how to apply its {', '.join(sorted(self.unread))}")


class _Stack(_Layer):
    """The tensors of one product of all a layer's experts. The parameter's name stands where a layer has "weight"."""

    def key_of(self, part: str) -> str:
        return self.name + part.removeprefix("weight")


def quantised_layers(files: Safetensors) -> set[str]:
    """Returns the names of the quantised linear layers, and of the parameters that are quantised stacks of experts."""
    layers = {key.removesuffix(f".{mark}") for key in files.files for mark in _MARKS if key.endswith(f".{mark}")}
    return layers | {found[1] for found in map(_STACK_PART.fullmatch, files.files) if found and found[2]}


def check_settings(settings: Settings) -> None:
    """Raises ValueError if the configuration names a method, or a variant of one, that cannot be imported."""
    implied = "bitsandbytes" if "load_in_4bit" in settings else "modelopt" if "quant_algo" in settings else None
    method = settings.get("quant_method", implied)
    require(method in METHODS, f"the checkpoint's quant_method is {method!r}; anygemm opens {', '.join(METHODS)}")
    require(not settings.get("load_in_8bit"), "the checkpoint is bitsandbytes' load_in_8bit; only its NF4 is imported")
    if allowed := {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}.get(str(method)):
        packing = _packing(settings) or allowed[0]
        require(packing in allowed, f"the checkpoint's {method} format is {packing!r}, and not {' or '.join(allowed)}")
    require(not settings.get("transform_config"), "the checkpoint has a transform_config, which anygemm cannot apply")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    require(sparsity == "dense", f"the checkpoint is stored as {sparsity}, which anygemm cannot read")


def _packing(settings: Settings) -> str:
    names = ("version", "format") if settings["quant_method"] == "awq" else ("checkpoint_format", "format")
    return str(next(filter(None, map(settings.get, names)), "")).lower()


def state_dict_of(files: Safetensors, settings: Settings, outline: Callable[[], Any]) -> dict[str, Deferred]:
    """Returns the checkpoint's entries, with one weight in place of the tensors of each quantised layer.

    `outline` gives the model on the meta device.
    """
    quantised, state = quantised_layers(files), {}
    layers: dict[str, set[str]] = collections.defaultdict(set)
    stacks: dict[str, set[str]] = collections.defaultdict(set)
    for key in files.files:
        layer, _, rest = key.partition(".weight.")  # bitsandbytes' names go on after "weight"
        layer, part = (layer, f"weight.{rest}") if rest else key.rpartition(".")[::2]
        if layer in quantised and part != "bias":
            layers[layer].add(part)
        elif (match := _STACK_PART.fullmatch(key)) and match[1] in quantised:
            stacks[match[1]].add(f"weight{match[2]}")
        elif not (part in _IGNORED or part.partition("_proj_")[2] in _IGNORED):
            state[key] = Deferred(key, functools.partial(_unquantised, files, key))
    found = {f"{name}.weight": _Layer(files, name, parts) for name, parts in layers.items()}
    found |= {name: _Stack(files, name, parts) for name, parts in stacks.items()}
    for key, tensors in found.items():
        importer = _mxfp4_stack if tensors.parts & {"weight_blocks", "weight_scales"} else _imported
        state[key] = Deferred(tensors.name, functools.partial(importer, tensors, settings))
        is_scaled_stack = "weight" in tensors.parts and len(files.files[key].get_slice(key).get_shape()) == 3
        if is_scaled_stack and any(map(has_inputs_first, filter(is_experts, outline().modules()))):
            # The scales' groups run along the outputs, where no kernel can apply them.
            state[key] = Deferred(tensors.name, QuantizedWeight.dequantize, [state[key]])
    return state


def _unquantised(files: Safetensors, key: str) -> Tensor:
    tensor = files.tensor(key)
    is_scaled = tensor.itemsize == 1 and (tensor.is_floating_point() or key.endswith("weight"))
    require(tensor.ndim < 2 or not is_scaled, f"it is {tensor.dtype}, with no scale that anygemm can apply")
    return tensor


def _imported(layer: _Layer, settings: Settings) -> Imported | Tensor:
    if "weight_format" in layer.parts:  # anygemm's own `state_dict`, saved as it is
        if header := layer["weight_format"].tolist():
            return weight_around(layer["weight"].view(np.uint8), header)
        return layer.files.tensor(layer.key_of("weight"))  # an empty header marks floats
    importer: Callable[[_Layer, Settings], Imported] = _scaled
    if layer.parts & {"qweight", "qzeros"}:
        importer = _awq if settings.get("quant_method") == "awq" else _gptq
    elif layer.parts & {"weight.absmax", "weight.quant_map"}:
        importer = _nf4
    elif "weight_shape" in layer.parts or "weight_packed" in layer.parts:
        importer = _compressed
    encoded = importer(layer, settings)
    layer.check_all_read()
    return encoded


def _mxfp4_stack(stack: _Layer, _: Settings) -> Tensor:
    """Imports gpt-oss's experts, whose blocks have the axes (expert, output, group, byte)."""
    blocks, scales = stack["weight_blocks"], stack["weight_scales"]
    stack.check_all_read()
    require(blocks.ndim == 4 and blocks.shape[:3] == scales.shape, f"its blocks {blocks.shape} do not fit its scales")
    experts = formats.for_each_expert(formats.from_float4, blocks.reshape(*blocks.shape[:2], -1), scales, None)
    return weight_from(experts, is_transposed=True)


def _gptq(layer: _Layer, settings: Settings) -> Encoded:
    require(
        settings.get("quant_method") == "gptq", "it has a qweight, but the configuration names neither gptq nor awq"
    )
    qweight, qzeros, scales = layer["qweight"], layer["qzeros"], layer["scales"]
    bits, group = settings.get("bits", 4), settings.get("group_size")
    if settings.get("dynamic"):  # each layer may have settings of its own
        bits, group = 32 * qzeros.shape[-1] // scales.shape[-1], None
    version = 2 if _packing(settings) == "gptq_v2" else 1
    require(settings.get("desc_act") is not True or "g_idx" in layer.parts, "desc_act is set, but it has no g_idx")
    return formats.from_gptq(qweight, qzeros, scales, layer.get("g_idx"), bits, version, group)


def _awq(layer: _Layer, settings: Settings) -> Encoded:
    require(settings.get("bits", 4) == 4, f"only AWQ's 4 bits can be imported, not {settings.get('bits')}")
    return formats.from_awq(layer["qweight"], layer["qzeros"], layer["scales"], settings.get("group_size"))


def _nf4(layer: _Layer, _: Settings) -> Imported:
    """Rebuilds bitsandbytes' `QuantState`, whose numbers are saved as JSON in a tensor of bytes."""
    kind = "fp4" if "weight.quant_state.bitsandbytes__fp4" in layer.parts else "nf4"
    numbers = json.loads(layer[f"weight.quant_state.bitsandbytes__{kind}"].tobytes())
    state = SimpleNamespace(**numbers, absmax=layer["weight.absmax"], code=layer["weight.quant_map"])
    state.nested = "nested_offset" in numbers
    if state.nested:
        absmax, code = layer["weight.nested_absmax"], layer["weight.nested_quant_map"]
        state.state2 = SimpleNamespace(absmax=absmax, code=code, blocksize=state.nested_blocksize)
        state.offset = state.nested_offset
    return formats.from_quant_state(layer["weight"], state, lambda array, _: array)


def _compressed(layer: _Layer, settings: Settings) -> Encoded:
    """Imports the packed formats of compressed-tensors: integers in int32, or 4-bit floats in bytes."""
    packed, scales = layer["weight_packed"], layer["weight_scale"]
    if packed.dtype == dtypes.UINT8:
        layer.unread.discard("weight_shape")
        is_nvfp4 = "weight_global_scale" in layer.parts or scales.dtype == dtypes.FLOAT8_E4M3
        return formats.from_float4(packed, scales, 1 / layer["weight_global_scale"].item() if is_nvfp4 else None)
    k = int(layer["weight_shape"][-1])
    schemes = {
        (each["num_bits"], each.get("group_size") or -1, each.get("symmetric", True))
        for each in _schemes(settings)
        if each.get("type", "int") == "int"
    }
    if len(schemes) > 1:  # the layers differ, and each one's tensors show which scheme it has
        schemes = {
            (bits, group, is_symmetric)
            for bits, group, is_symmetric in schemes
            if (ceil_div(k * bits, 32), ceil_div(k, group) if group > 0 else 1) == (packed.shape[-1], scales.shape[-1])
            and is_symmetric != ("weight_zero_point" in layer.parts)
        }
    require(len(schemes) == 1, f"{len(schemes)} of the configuration's config_groups fit it, where one should")
    bits, group, is_symmetric = schemes.pop()
    layer.unread.discard("weight_zero_point")  # a symmetric layer may have saved zeros
    zeros = None if is_symmetric else layer["weight_zero_point"]
    return formats.from_packed_integers(packed, scales, zeros, layer.get("weight_g_idx"), k, bits, group)


def _schemes(settings: Settings) -> list[Settings]:
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _scaled(layer: _Layer, settings: Settings) -> Imported:
    """Imports a `weight` that has a scale beside it: float8, int8, or NVFP4 as NVIDIA's ModelOpt saves it."""
    weight, scales = layer["weight"], layer["weight_scale_inv" if "weight_scale_inv" in layer.parts else "weight_scale"]
    if weight.dtype == dtypes.UINT8:
        factor = layer["weight_scale_2"].item() if scales.dtype == dtypes.FLOAT8_E4M3 else None
        return formats.for_each_expert(formats.from_float4, weight, scales, factor)
    if (zeros := layer.get("weight_zero_point")) is not None:
        require(not zeros.view(np.uint8).any(), "its bytes have zero points, which anygemm cannot import")
    blocks = [settings.get("weight_block_size")]
    blocks += [each.get("block_structure") or (1, each.get("group_size") or -1) for each in _schemes(settings)]
    named = [(int(block[0]), int(block[1])) for block in blocks if block and block[1] > 0]
    counts = scales.shape[weight.ndim == 3 :]
    fitting = {block for block in named if counts == tuple(map(ceil_div, weight.shape[-2:], block))}
    require(len(fitting) < 2, f"its scales fit blocks of {' and of '.join(map(str, sorted(fitting)))}")
    importer = functools.partial(formats.from_bytes, block=fitting.pop() if fitting else None)
    return formats.for_each_expert(importer, weight, scales)
