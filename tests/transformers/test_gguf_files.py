"""GGUF files, written by the gguf package, against transformers' own dequantising loader."""

import copy
import itertools

import numpy as np
import pytest

from tests.support.models import logits, new_model, torch, transformers
from tests.support.quantised import GGUF, gguf_tensor

from anygemm.torch.weight import is_packed  # isort: skip
from anygemm.transformers import gguf_attention, load  # isort: skip

gguf = pytest.importorskip("gguf")
ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def write_gguf(path, name="llama", types=tuple(GGUF), change=lambda tensors: None, tokens=96, fields=(), **changes):
    """Writes random tensors for a tiny model. Its matrices take the `types` in turn."""
    layers = 6 if name == "gemma3_text" else 2  # only its sixth layer attends to the whole text
    model = new_model(
        name, hidden_size=256, intermediate_size=512, num_key_value_heads=1, num_hidden_layers=layers, **changes
    )
    config, architecture = model.config, ARCHITECTURES.get(name, name)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    tensors, turns, random = {}, itertools.cycle(types), np.random.default_rng(0)
    for seed, (key, each) in enumerate(model.named_parameters()):
        label = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if each.ndim == 1:
            tensors[label] = random.uniform(0.2, 0.4, each.shape).astype("f4"), None
        elif (kind := next(turns)) in ("F16", "BF16"):
            kind = gguf.GGMLQuantizationType[kind]
            tensors[label] = gguf.quantize(each.detach().numpy(), kind), kind
        else:
            tensor, _ = gguf_tensor(kind, *each.shape, seed)
            tensors[label] = tensor.data, tensor.tensor_type
    change(tensors)
    writer = gguf.GGUFWriter(path, changes.get("architecture", architecture))
    writer.add_name(f"tiny {name}")
    writer.add_block_count(layers), writer.add_context_length(64), writer.add_layer_norm_rms_eps(1e-5)
    writer.add_embedding_length(256), writer.add_feed_forward_length(512), writer.add_rope_freq_base(5000.0)
    writer.add_head_count(config.num_attention_heads), writer.add_head_count_kv(1), writer.add_key_length(128)
    writer.add_rope_dimension_count(128), writer.add_tokenizer_model("gpt2"), writer.add_eos_token_id(2)
    writer.add_bos_token_id(1), writer.add_pad_token_id(0)
    writer.add_token_list([f"token {number}" for number in range(tokens)]), writer.add_token_types([1] * tokens)
    for key, value in dict(fields).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key if key.startswith("general.") else f"{architecture}.{key}", value, kind)
    for label, (data, kind) in tensors.items():
        writer.add_tensor(label, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def assert_as_transformers_has_it(model, path):
    expected = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    assert type(model) is type(expected) and model.config.eos_token_id == 2
    for name, weight in expected.named_parameters(remove_duplicate=False):
        assert model.get_parameter(name).cpu().equal(weight), name
    assert (logits(model).cpu() - logits(expected)).norm() < 1e-4 * logits(expected).norm()


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"])
def test_the_logits_are_those_of_the_dequantised_model(name, tmp_path, place):
    model = load(path := write_gguf(tmp_path / "model.gguf", name), device_map=place)
    assert all(is_packed(each) for each in model.parameters() if each.ndim == 2)
    assert_as_transformers_has_it(model, path)


def test_floats_a_long_vocabulary_and_a_file_within_a_folder(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", types=("Q8_0", "F16", "BF16"), tokens=5000, vocab_size=5000)
    assert_as_transformers_has_it(load(tmp_path, gguf_file=path.name), path)
    assert load(path, dtype=torch.bfloat16).lm_head.weight.dtype is torch.bfloat16


def test_a_widened_type_is_announced_and_saving_keeps_every_type(tmp_path):
    with pytest.warns(UserWarning, match="IQ2_XS in 8 bits, IQ3_S in 5 bits"):
        model = load(path := write_gguf(tmp_path / "model.gguf", types=("IQ3_S", "IQ2_XS", *GGUF)))
    model.save_pretrained(tmp_path / "saved")
    assert_as_transformers_has_it(load(tmp_path / "saved"), path)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
SHORT, LONG = np.linspace(1, 3, 48, dtype="f4"), np.linspace(1, 9, 48, dtype="f4")
SCALINGS = {  # a model, its scaling in transformers, and the fields and tensors in which llama.cpp writes that
    "llama3": ("llama", {"rope_type": "llama3", **LLAMA3}, {}, None),
    "another llama3": ("llama", {"rope_type": "llama3", **LLAMA3, "original_max_position_embeddings": 32}, {}, None),
    "linear": ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, {"type": "linear", "factor": 8.0}, {}),
    "yarn": (
        "qwen2",
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        {"type": "yarn", "factor": 4.0, "original_context_length": 16},
        {},
    ),
    "longrope": (
        "phi3",
        {
            "rope_type": "longrope",
            "short_factor": SHORT.tolist(),
            "long_factor": LONG.tolist(),
            "attention_factor": 1.25,
        }
        | {"original_max_position_embeddings": 4, "partial_rotary_factor": 0.75, "factor": 16.0},
        {"original_context_length": 4, "attn_factor": 1.25},
        {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG},
    ),
}


@pytest.mark.parametrize("case", SCALINGS)
def test_positions_are_scaled_as_in_the_original_model(case, tmp_path):
    name, scaling, fields, tensors = SCALINGS[case]
    unscaled = load(write_gguf(tmp_path / "unscaled.gguf", name))
    config = copy.deepcopy(unscaled.config)
    config.rope_parameters.get("full_attention", config.rope_parameters).update(scaling)
    fields = {f"rope.scaling.{key}": value for key, value in fields.items()}
    if name == "phi3":
        config.original_max_position_embeddings, fields["rope.dimension_count"] = 4, 96
    expected = load(tmp_path / "unscaled.gguf", config=config)
    if tensors is None:
        tensors = {
            "rope_freqs.weight": (unscaled.model.rotary_emb.inv_freq / expected.model.rotary_emb.inv_freq).numpy()
        }
    added = {label: (values, None) for label, values in tensors.items()}
    model = load(write_gguf(tmp_path / "scaled.gguf", name, change=lambda t: t.update(added), fields=fields))
    model.save_pretrained(tmp_path / "saved")
    assert case != "llama3" or model.config.rope_parameters["rope_type"] == "llama3"
    for each in (model, load(tmp_path / "saved")):
        assert (logits(each) - logits(expected)).norm() < 0.1 * (logits(unscaled) - logits(expected)).norm()


@pytest.mark.parametrize(
    ("fields", "factor"),
    [
        ({"rope.scale_linear": 4.0}, 4),
        ({"rope.scaling.factor": 4.0}, 4),
        ({"rope.scaling.type": "linear", "rope.scale_linear": 4.0}, 4),
        ({"rope.scaling.type": "linear"}, 1),
        ({"rope.scaling.factor": 0.0}, 1),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, 1),
    ],
)
@pytest.mark.parametrize("tensors", [{}, {"rope_freqs.weight": (np.ones(64, "f4"), None)}])
def test_linear_scaling_has_the_defaults_of_llama_cpp(fields, factor, tensors, tmp_path):
    model = load(write_gguf(tmp_path / "model.gguf", fields=fields, change=lambda t: t.update(tensors)))
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, 5000 ** -(torch.arange(64) / 64) / factor)


def test_unreadable_fields_are_skipped(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", fields={"general.author": b"caf\xe9", "nested": [[1, 2], [3]]})
    path.write_bytes(path.read_bytes().replace(b"tiny llama", b"t\xedny llama"))
    assert logits(load(path)).equal(logits(load(write_gguf(tmp_path / "plain.gguf"))))


def test_each_part_of_a_split_file_is_refused(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=1)
    for name in ("token_embd.weight", "output.weight"):
        writer.add_tensor(name, np.zeros((2, 2), "f4"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    for part in (1, 2):
        with pytest.raises(ValueError, match="llama-gguf-split --merge"):
            load(tmp_path / f"model-0000{part}-of-00002.gguf")


def test_the_largest_gemma_has_its_own_attention_scale():
    config = transformers.Gemma2Config(num_hidden_layers=46, hidden_size=4608, num_attention_heads=32, head_dim=128)
    gguf_attention.complete(config, {}, {})
    assert config.query_pre_attn_scalar == 144


UP, NORM = "blk.1.ffn_up.weight", "output_norm.weight"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda t: t.pop(UP)}, "lacks model.layers.1.mlp.up_proj.weight"),
        ({"change": lambda t: t.pop("token_embd.weight")}, "lacks the tensor token_embd.weight"),
        (
            {"change": lambda t: t.update({UP: (t[UP][0][:-16], t[UP][1])})},
            r"up_proj.weight has shape \(496, 256\)",
        ),
        ({"change": lambda t: t.update({"blk.1.ffn_up.scale": t[NORM]})}, "has a tensor blk.1.ffn_up.scale"),
        ({"fields": {"rope.scaling.type": "unheard_of"}}, "rope.scaling.type is 'unheard_of'"),
        ({"architecture": "unheard_of"}, "architecture 'unheard_of'"),
    ],
)
def test_a_bad_file_is_named(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(write_gguf(tmp_path / "model.gguf", **options))


@pytest.mark.parametrize("kept", [0, 3, 30, 600, 40_000, 200_000, -40])
def test_a_truncated_file_is_named(kept, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", tokens=5000)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.gguf is truncated"):
        load(path)


def write_experts(path, name, types):
    """Writes a tiny model with experts, as llama.cpp's converter lays it out. Returns the model with those values."""
    model = new_model(name, intermediate_size=64, moe_intermediate_size=96, norm_topk_prob=True, sliding_window=4)
    model.config.sliding_window = 4 if name == "gpt_oss" else None
    config, architecture = model.config, {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}[name]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper().replace("-", "_")], 1)
    writer, turns = gguf.GGUFWriter(path, architecture), itertools.cycle(types)
    for key, each in model.named_parameters():
        values = each.detach().normal_(std=0.1).numpy()
        if ".experts." not in key:
            if name == "mixtral" and key.endswith(("q_proj.weight", "k_proj.weight")):
                values = values.reshape(-1, 2, 16, 64).swapaxes(1, 2).reshape(values.shape)
            label = names.get_name(key + ".weight" * key.endswith("sinks"), try_suffixes=(".weight", ".bias"))
            writer.add_tensor(label, values)
            continue
        values = values.mT if name == "gpt_oss" and values.ndim == 3 else values
        gate, up = (values[:, ::2], values[:, 1::2]) if name == "gpt_oss" else np.split(values, 2, 1)
        for half, own in ({"gate": gate, "up": up} if "gate_up" in key else {"down": values}).items():
            kind = gguf.GGMLQuantizationType[next(turns) if own.ndim == 3 else "F32"]
            data = gguf.quantize(np.ascontiguousarray(own), kind)
            own[:] = gguf.dequantize(data, kind)
            writer.add_tensor(f"blk.0.ffn_{half}_exps.{'weight' if own.ndim == 3 else 'bias'}", data, raw_dtype=kind)
    writer.add_block_count(1), writer.add_context_length(config.max_position_embeddings), writer.add_key_length(32)
    writer.add_embedding_length(64), writer.add_feed_forward_length(64), writer.add_expert_feed_forward_length(96)
    writer.add_head_count(2), writer.add_head_count_kv(1), writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"]), writer.add_token_list(["token"] * 96)
    writer.add_expert_count(len(model.model.layers[0].mlp.experts.down_proj)), writer.add_expert_used_count(2)
    if name == "gpt_oss":
        writer.add_sliding_window(4), writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(32.0), writer.add_rope_scaling_orig_ctx_len(4096)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return model


@pytest.mark.filterwarnings("ignore:.*held as floats")
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("types", "packed"), [(["MXFP4", "MXFP4", "Q8_0"], 2), (["Q4_0", "Q8_0"], 1), (["F16"], 0)], ids=str
)
def test_experts_stay_packed_where_their_halves_have_one_type(name, types, packed, tmp_path, place):
    expected = write_experts(tmp_path / "model.gguf", name, types)
    model = load(tmp_path / "model.gguf", device_map=place)
    assert type(model) is type(expected) and sum(map(is_packed, model.parameters())) == packed
    for key, weight in expected.named_parameters():
        assert model.get_parameter(key).cpu().equal(weight), key
    assert (logits(model).cpu() - logits(expected)).norm() < 1e-4 * logits(expected).norm()
