"""Completes the configuration that transformers reads from a GGUF file, which lacks some settings of the attention.

The chief of those is the scaling of the rotary position embedding (RoPE), with which a model was trained for long
texts. Without it, the model gives other logits than the one that the file was made from.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.ops.quantised.encoded import require

# Each of these tensors holds a divisor for each of RoPE's frequencies.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# The names of settings in transformers, by their names after "rope.scaling." in a file.
_SCALING_NAMES = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# A file does not hold Gemma's attention scale. llama.cpp knows the 27B models, whose scale differs, by their layers.
_GEMMA_27B = {("gemma2", 46), ("gemma3_text", 62)}

Settings = dict[str, Any]


def complete(config: Any, fields: Settings, divisors: dict[str, NDArray[Any]]) -> None:
    """Changes `config`, given the file's fields for its architecture and those of ROPE_TENSORS that it has."""
    if (config.model_type, config.num_hidden_layers) in _GEMMA_27B:
        config.query_pre_attn_scalar = config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)  # Gemma 3 scales only those layers
    if config.model_type == "phi3" and "rope.dimension_count" in fields:
        rope["partial_rotary_factor"] = fields["rope.dimension_count"] * config.num_attention_heads / config.hidden_size
    scaling = {ours: fields[key] for name, ours in _SCALING_NAMES.items() if (key := f"rope.scaling.{name}") in fields}
    # As in llama.cpp, the type defaults to linear, older files have scale_linear, and a factor of 0 means no scaling.
    kind = fields.get("rope.scaling.type", "linear")
    factor = scaling["factor"] = scaling.get("factor", fields.get("rope.scale_linear")) or 1.0
    if divisors:
        divisors = {name: each * (factor if kind == "linear" else 1) for name, each in divisors.items()}
        rope |= _by_divisors(config, rope["rope_theta"], divisors, scaling)
    elif kind != "none" and (kind, factor) != ("linear", 1):
        require(kind in ("linear", "yarn"), f"the file's rope.scaling.type is {kind!r}, which anygemm cannot apply")
        rope |= {"rope_type": kind, **scaling}
    elif config.model_type == "gpt_oss":  # whose configuration has YaRN by default
        config.rope_parameters = rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    if "original_max_position_embeddings" in rope and hasattr(config, "original_max_position_embeddings"):
        config.original_max_position_embeddings = rope["original_max_position_embeddings"]  # Phi-3 reads this copy


def _by_divisors(config: Any, base: float, divisors: dict[str, NDArray[Any]], scaling: Settings) -> Settings:
    """Returns a scaling that divides the frequencies by these numbers.

    "longrope" can hold any, but it tests the text's length in each step, which PyTorch cannot compile into one graph.
    So Llama 3's own scaling is preferred if it gives the same numbers.
    """
    if (only := divisors.get("rope_freqs.weight")) is not None:
        factor, context, low, high = float(only.max()), 8192, 1.0, 4.0
        turns = context / (2 * np.pi) * base ** -(np.arange(len(only)) / len(only))  # of each frequency, in the context
        kept = np.clip((turns - low) / (high - low), 0, 1)
        if np.allclose(only, 1 / (kept + (1 - kept) / factor), rtol=1e-4):
            names = "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
            return {"rope_type": "llama3", **dict(zip(names, (factor, context, low, high), strict=True))}
    short, long = (divisors.get(name, only) for name in ROPE_TENSORS[1:])
    if short is None or long is None:
        raise ValueError(f"the file has only one of {' and '.join(ROPE_TENSORS[1:])}")
    context = scaling.get("original_max_position_embeddings", config.max_position_embeddings)
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": context,
        "factor": config.max_position_embeddings / context,
        "attention_factor": scaling.get("attention_factor", 1.0),
    }
