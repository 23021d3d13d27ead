"""Finds the settings and the weights of a model's experts in a GGUF file, which transformers reads only in part.

A file has a stack (expert, output, input) for the gate, one for the other half of the first product, and one for the
second product. In transformers, the first two are one parameter.
"""

import functools
import re
from typing import Any

from torch import Tensor

from anygemm.ops.quantised.encoded import require
from anygemm.torch.expert_modules import is_experts
from anygemm.torch.weight import is_packed
from anygemm.transformers.merging import joined
from anygemm.transformers.tensors import Deferred

# For each architecture, the names in transformers of the settings that it does not read, by their names in a file.
_SETTINGS = {
    "llama": {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
    "qwen3moe": {"expert_feed_forward_length": "moe_intermediate_size"},
    "gpt-oss": {"attention.key_length": "head_dim", "attention.sliding_window": "sliding_window"},
}
_HALVES = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def settings(architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns what to add to the configuration, given the file's fields for its architecture."""
    if not fields.get("expert_count"):
        return {}
    found = {ours: fields[name] for name, ours in _SETTINGS.get(architecture, {}).items() if name in fields}
    return found | {"model_type": "mixtral"} if architecture == "llama" else found


def taken_from(entries: dict[str, Deferred], model: Any) -> dict[str, Deferred]:
    """Removes the experts from a file's entries, and returns them under their names in `model`."""
    state = {}
    for path, experts in model.named_modules():
        for attribute in experts._parameters if is_experts(experts) else ():
            layer, kind = re.findall(r"\d+", path)[0], "bias" if attribute.endswith("_bias") else "weight"
            names = [f"blk.{layer}.ffn_{half}_exps.{kind}" for half in _HALVES[attribute.removesuffix("_bias")]]
            whole = f"blk.{layer}.ffn_gate_up_exps.{kind}"
            if len(names) == 2 and experts.is_concatenated and whole in entries:
                names = [whole]
            for name in names:
                require(name in entries, f"the file lacks the tensor {name}")
            key, halves = f"{path}.{attribute}", [entries.pop(name) for name in names]
            state[key] = Deferred(key, functools.partial(_merged, experts), halves)
    return state


def _merged(experts: Any, whole: Tensor, up: Tensor | None = None) -> Tensor:
    if up is not None:
        require(whole.shape == up.shape, f"its halves have the shapes {tuple(whole.shape)} and {tuple(up.shape)}")
        whole = joined(whole, up, is_interleaved=not experts.is_concatenated)
    # A packed weight gets the model's order of axes from the quantizer.
    return whole.mT.contiguous() if experts.is_transposed and whole.ndim == 3 and not is_packed(whole) else whole
