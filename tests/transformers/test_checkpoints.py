"""Other tools' safetensors checkpoints. Each is written, or dequantised, by its owner's code where that installs."""

import numpy as np
import pytest

from anygemm.core.encoding import FLOAT4
from tests.support.models import logits, new_model, reconfigure, rewrite, torch, transformers
from tests.support.quantised import awq_arrays, gptq_arrays

from anygemm.torch.weight import is_packed  # isort: skip
from anygemm.transformers import load  # isort: skip

UP = "model.layers.0.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def checkpoint(folder, settings, quantise, name="llama", **changes):
    """Saves a model whose layers `quantise(n, k)` makes, as tensors and values. Returns the model with those values."""
    model = new_model(name, **changes)
    model.save_pretrained(folder)

    def change(tensors):
        for key in [key for key, each in tensors.items() if each.ndim == 2 and (".layers." in key or ".h." in key)]:
            weight = tensors.pop(key)
            parts, values = quantise(*weight.shape[:: -1 if name == "gpt2" else 1])
            tensors |= {
                key.removesuffix("weight") + part: torch.as_tensor(each).clone() for part, each in parts.items()
            }
            model.get_parameter(key).data = torch.as_tensor(values.T if name == "gpt2" else values).contiguous()

    rewrite(folder, change)
    reconfigure(folder, quantization_config=settings)
    return model


def assert_loads_as(folder, expected, tolerance=0, **options):
    model = load(folder, **options)
    assert all(is_packed(each) for name, each in model.named_parameters() if each.ndim == 2 and "proj" in name)
    for name, weight in expected.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).cpu().clone(), weight, rtol=tolerance, atol=0)
    assert (logits(model).cpu() - logits(expected)).norm() < (1e-4 + 4 * tolerance) * logits(expected).norm()
    return model


def gptq(bits=4, version=1, is_shuffled=False):
    def quantise(n, k):
        groups = np.random.default_rng(0).permutation(k) // 32 if is_shuffled else np.arange(k) // 32
        arrays, values = gptq_arrays(n, k, bits, groups, version)
        return dict(zip(("qweight", "qzeros", "scales", "g_idx"), (*arrays, groups.astype("i4")), strict=True)), values

    return quantise


def awq(n, k):
    arrays, values = awq_arrays(n, k, 32)
    return dict(zip(("qweight", "qzeros", "scales"), arrays, strict=True)), values


def modelopt_nvfp4(n, k):
    codes, scales = torch.randint(16, (n, k)), (torch.rand(n, k // 16) * 8).to(torch.float8_e4m3fn)
    parts = {"weight": (codes[:, ::2] | codes[:, 1::2] << 4).byte(), "weight_scale": scales}
    parts |= {"weight_scale_2": torch.tensor(0.003), "input_scale": torch.tensor(1.0)}
    return parts, torch.tensor(FLOAT4.values)[codes] * (scales.float() * 0.003).repeat_interleave(16, 1)


def block_fp8(scale_type):
    def quantise(n, k):
        weight, scales = (torch.randn(n, k) * 20).to(torch.float8_e4m3fn), torch.rand(-(-n // 128), -(-k // 128)) / 200
        scales = scales.to(scale_type)
        values = weight.float() * torch.kron(scales.float(), torch.ones(128, 128))[:n, :k]
        return {"weight": weight, "weight_scale_inv": scales}, values

    return quantise


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CASES = {
    "gptq": (GPTQ, gptq()),
    "gptq in activation order": (GPTQ | {"desc_act": True}, gptq(is_shuffled=True)),
    "gptq version 2, 8 bits": (GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, gptq(8, 2)),
    "gptq with bits for each layer": (GPTQ | {"dynamic": {".*": {"bits": 2}}}, gptq(2)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "modelopt": ({"quant_algo": "NVFP4"}, modelopt_nvfp4),
    "modelopt with no configuration": (None, modelopt_nvfp4),
    "block fp8": (FP8, block_fp8(torch.float32)),
    "block fp8 with powers of two": (FP8, block_fp8(torch.float8_e8m0fnu)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_weight_is_kept(case, tmp_path, place):
    expected = checkpoint(tmp_path, *CASES[case], intermediate_size=320)
    model = assert_loads_as(tmp_path, expected, device_map=place)
    model.save_pretrained(tmp_path / "again")
    assert_loads_as(tmp_path / "again", expected)


def test_settings_in_the_file_of_autogptq(tmp_path):
    expected = checkpoint(tmp_path, None, gptq())
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    assert_loads_as(tmp_path, expected, torch_dtype="auto")


def test_conv1d_layers_and_the_generation_config(tmp_path):
    expected = checkpoint(tmp_path, GPTQ, gptq(), "gpt2")
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(tmp_path)
    model = assert_loads_as(tmp_path, expected)
    assert (model.generation_config.max_new_tokens, model.name_or_path) == (7, str(tmp_path))


def test_block_fp8_as_transformers_dequantises_it(tmp_path):
    checkpoint(tmp_path, FP8, block_fp8(torch.float32), hidden_size=256, intermediate_size=384)
    dequantised = transformers.FineGrainedFP8Config(dequantize=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantised)
    assert_loads_as(tmp_path, expected.float(), tolerance=2**-8)


@pytest.mark.parametrize("is_nested", [False, True])
def test_nf4_as_bitsandbytes_writes_it(is_nested, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    new_model().save_pretrained(tmp_path / "floats")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=is_nested
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "nf4")
    expected = new_model()
    for name, weight in theirs.named_parameters():
        if hasattr(weight, "quant_state"):
            expected.get_parameter(name).data = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    assert_loads_as(tmp_path / "nf4", expected)


@pytest.mark.parametrize(
    "scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"]
)
def test_as_compressed_tensors_writes_and_decompresses_it(scheme, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = new_model(hidden_size=256, intermediate_size=384)
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for name, each in model.named_parameters():
        if name.endswith("global_scale"):
            each.data.fill_(37)
        elif name.endswith("scale"):
            size = {"4": 2.0**-7, "8": 2.0**-11}["4" if "4" in scheme else "8"] * (37 if "NV" in scheme else 1)
            steps = torch.tensor([1, 2] if "MX" in scheme else [1, 1.25, 1.5])
            scales = size * steps[torch.randint(len(steps), each.shape)]
            each.data.copy_(scales.to(torch.float8_e4m3fn).float() if "NV" in scheme else scales)
        elif name.endswith("zero_point"):
            each.data.copy_(torch.randint(-2, 3, each.shape) * ("ASYM" in scheme))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    expected = new_model(hidden_size=256, intermediate_size=384)
    for name, weight in expected.named_parameters():
        weight.data = model.get_parameter(name).data.float()
    assert_loads_as(tmp_path, expected, tolerance=2**-7 * ("FP4" in scheme))  # it decompresses those to bfloat16


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        *(
            ("gptq", lambda t, part=part: t.pop(f"{UP}.{part}"), f"lacks the tensor {UP}.{part}")
            for part in ("qweight", "scales")
        ),
        ("gptq in activation order", lambda t: t.pop(f"{UP}.g_idx"), f"{UP}: desc_act is set"),
        ("awq", lambda t: t.update({f"{UP}.scales": t[f"{UP}.scales"][:, 1:]}), f"{UP}: scales has shape"),
        ("awq", lambda t: [t.pop(key) for key in list(t) if UP in key], f"lacks {UP}.weight"),
        ("awq", lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(128)}), "apply .*mlp.act.scales"),
        ("block fp8", lambda t: t.pop(f"{UP}.weight_scale_inv"), f"{UP}.weight: .* with no scale"),
        ("block fp8", lambda t: t.update({f"{UP}.weight_scale_inv": torch.ones(3, 3)}), f"{UP}: the scale has shape"),
        ("block fp8", lambda t: t[f"{UP}.weight"].view(torch.uint8).fill_(0x7F), f"{UP}: weight holds NaN"),
        ("modelopt", lambda t: t.pop(f"{UP}.weight_scale_2"), f"lacks the tensor {UP}.weight_scale_2"),
        ("modelopt", lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(64)}), "apply its pre_quant_scale"),
    ],
)
def test_a_bad_tensor_is_named(case, change, message, tmp_path):
    checkpoint(tmp_path, *CASES[case])
    rewrite(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq format is 'marlin'"),
        (GPTQ | {"bits": 3}, "not 3"),
        ({"quant_method": "awq", "version": "gemv"}, "awq format is 'gemv'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
        (None, "neither gptq nor awq"),
    ],
)
def test_a_variant_that_cannot_be_imported_is_named(settings, message, tmp_path):
    checkpoint(tmp_path, settings, gptq())
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("qwen3_moe", case) for case in ("gptq", "gptq in activation order", "awq", "modelopt")),
        ("mixtral", "gptq"),
        ("deepseek_v3", "block fp8"),
    ],
)
def test_experts_that_are_saved_apart_stay_packed(name, case, tmp_path, place):
    (settings, quantise), packed, floats = CASES[case], tmp_path / "packed", tmp_path / "floats"
    for folder in (packed, floats):
        new_model(name).save_pretrained(folder)
    values = {}

    def change(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            parts, values[key] = quantise(*tensors.pop(key).shape)
            prefix = key.removesuffix("weight")
            tensors |= {prefix + part: torch.as_tensor(each).clone() for part, each in parts.items()}

    rewrite(packed, change), reconfigure(packed, quantization_config=settings)
    rewrite(floats, lambda tensors: tensors.update({key: torch.as_tensor(each) for key, each in values.items()}))
    expected = transformers.AutoModelForCausalLM.from_pretrained(floats)
    model = assert_experts_load_as(packed, expected, device_map=place)
    model.save_pretrained(tmp_path / "again")
    assert_experts_load_as(tmp_path / "again", expected)


def assert_experts_load_as(folder, expected, are_packed=True, **options):
    model = load(folder, **options)
    assert {is_packed(each) for each in model.parameters() if each.ndim == 3} == {are_packed}
    for name, weight in expected.named_parameters():
        assert model.get_parameter(name).cpu().equal(weight), name
    assert (logits(model).cpu() - logits(expected)).norm() < 1e-4 * logits(expected).norm()
    return model


def test_experts_that_are_stored_unalike_are_held_as_floats(tmp_path):
    new_model("mixtral").save_pretrained(tmp_path)
    key = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    parts, values = gptq()(64, 128)
    parts = {key.removesuffix("weight") + part: torch.as_tensor(each).clone() for part, each in parts.items()}
    rewrite(tmp_path, lambda tensors: (tensors.pop(key), tensors.update(parts)))
    reconfigure(tmp_path, quantization_config=GPTQ)
    with pytest.warns(UserWarning, match="8,192 or more .* held as floats"):
        assert load(tmp_path).model.layers[0].mlp.experts.down_proj[1].equal(torch.as_tensor(values))


@pytest.mark.parametrize(("name", "are_packed"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_experts_in_one_float8_tensor(name, are_packed, tmp_path, recwarn):
    expected = new_model(name, intermediate_size=64, moe_intermediate_size=160)
    expected.save_pretrained(tmp_path, save_original_format=False)

    def change(tensors):
        for key in [key for key, each in tensors.items() if each.ndim == 3]:
            made = [block_fp8(torch.float32)(*each.shape) for each in tensors[key]]
            tensors[key] = torch.stack([parts["weight"] for parts, _ in made])
            tensors[f"{key}_scale_inv"] = torch.stack([parts["weight_scale_inv"] for parts, _ in made])
            expected.get_parameter(key).data = torch.stack([values for _, values in made])

    rewrite(tmp_path, change), reconfigure(tmp_path, quantization_config=FP8)
    assert_experts_load_as(tmp_path, expected, are_packed)
    assert any("held as floats" in str(each.message) for each in recwarn) != are_packed
    rewrite(tmp_path, lambda tensors: tensors.pop("model.layers.0.mlp.experts.down_proj_scale_inv"))
    with pytest.raises(ValueError, match=r"experts\.down_proj: .* no scale"):
        load(tmp_path)


def test_mxfp4_experts_as_transformers_dequantises_them(tmp_path, place):
    new_model("gpt_oss", intermediate_size=64).save_pretrained(tmp_path)  # so that down_proj is square

    def change(tensors):
        for key in [key for key, each in tensors.items() if each.ndim == 3]:
            experts, k, n = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(118, 122, (experts, n, k // 32), dtype=torch.uint8)

    rewrite(tmp_path, change)
    reconfigure(tmp_path, quantization_config={"quant_method": "mxfp4"})
    dequantised = transformers.Mxfp4Config(dequantize=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantised)
    for each in expected.parameters():
        each.data = each.data.float()
    assert_experts_load_as(tmp_path, expected, device_map=place)
