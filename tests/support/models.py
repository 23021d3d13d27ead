"""Tiny, random models of transformers."""

import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {"intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
_DEEPSEEK = {"num_key_value_heads": 2, "first_k_dense_replace": 0, "q_lora_rank": 32, "kv_lora_rank": 32}
_DEEPSEEK |= {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 32,
}
CONFIGS = {
    "llama": {"intermediate_size": 128, "num_attention_heads": 2, "tie_word_embeddings": True},
    **dict.fromkeys(("mistral", "qwen2", "phi3"), _DECODER),
    **dict.fromkeys(("qwen3", "gemma2", "gemma3_text"), _DECODER | {"head_dim": 128}),
    "gpt_oss": _DECODER | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": _DECODER | {"num_local_experts": 2},
    "qwen3_moe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 32},
    "deepseek_v3": _DECODER | _DEEPSEEK,
    "gpt2": {"num_attention_heads": 2},
    "gpt_neox": {"intermediate_size": 128, "num_attention_heads": 2},
    "bert": {"intermediate_size": 128, "num_attention_heads": 2, "is_decoder": True},
    "falcon": {"num_attention_heads": 2},
    "mamba": {},
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 8, "chunk_size": 4},
}
TOKENS = torch.arange(3, 19).view(2, 8)


def new_model(name="llama", seed=0, kind=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(seed)
    return kind.from_config(transformers.AutoConfig.for_model(name, **SIZES | CONFIGS[name] | changes)).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def rewrite(folder, change):
    """Lets `change` alter the dictionary of a checkpoint's tensors."""
    from safetensors.torch import load_file, save_file

    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def reconfigure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
