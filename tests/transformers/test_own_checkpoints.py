"""Quantising a model as it loads, saving it, and opening it again."""

import copy
import pickle
import textwrap

import pytest

from tests.support.cpu import run_python
from tests.support.models import TOKENS, logits, new_model, reconfigure, rewrite, torch, transformers
from tests.support.quantised import OWN

from anygemm.torch import Linear, swap_linears  # isort: skip
from anygemm.torch.weight import is_packed  # isort: skip
from anygemm.transformers import AnygemmConfig, load  # isort: skip

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def floats(tmp_path):
    new_model().save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


@pytest.fixture
def packed(tmp_path):
    swap_linears(new_model(), weights="int4").save_pretrained(tmp_path / "packed")
    return tmp_path / "packed"


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert logits(found).equal(logits(expected))
    assert len(list(found.parameters())) == len(list(expected.parameters()))  # so the same weights are tied


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *(("llama", each) for each in OWN),
        *((each, "int4") for each in ("gpt2", "gpt_neox", "bert", "falcon")),
        *((each, "int4") for each in ("mixtral", "qwen3_moe", "deepseek_v3")),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_loading_quantises_as_a_swap_does_and_saving_loses_nothing(name, weights, place, tmp_path):
    new_model(name).save_pretrained(tmp_path / "floats")
    expected = swap_linears(from_pretrained(tmp_path / "floats", device_map=place), weights=weights)
    model = from_pretrained(tmp_path / "floats", quantization_config=AnygemmConfig(weights), device_map=place)
    assert_same(model, expected)
    for number, (saved, opener) in enumerate([(model, from_pretrained), (expected, load)]):
        saved.save_pretrained(tmp_path / str(number), max_shard_size=[10**9, 20_000][number])
        assert_same(opener(tmp_path / str(number), device_map=place), expected)


def test_options_are_saved_and_may_be_changed(floats, tmp_path):
    config = AnygemmConfig("nf4", 32, skip="*.down_proj", precision="int8")
    load(floats, quantization_config=config, dtype=torch.bfloat16).save_pretrained(tmp_path / "saved")
    mlp = load(tmp_path / "saved").model.layers[0].mlp
    assert (mlp.up_proj.weight.held.rounding, mlp.up_proj.weight.dtype) == (("nf4", 32), torch.bfloat16)
    assert (mlp.up_proj.precision, type(mlp.down_proj)) == ("int8", torch.nn.Linear)
    other = load(tmp_path / "saved", dtype=torch.float32, quantization_config=AnygemmConfig(None, precision="ieee"))
    assert (other.lm_head.precision, other.lm_head.weight.dtype) == ("ieee", torch.float32)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss"])
def test_a_checkpoint_and_a_state_dict_open_in_each_others_way(name, tmp_path):
    from safetensors.torch import load_file, save_file

    models = (new_model(name, seed, tie_word_embeddings=False, intermediate_size=64) for seed in (0, 1))
    model, other = (swap_linears(each, weights="int4") for each in models)
    model.config.save_pretrained(tmp_path / "state")
    save_file(model.state_dict(), tmp_path / "state" / "model.safetensors")
    assert_same(load(tmp_path / "state"), model)
    model.save_pretrained(tmp_path / "checkpoint")
    other.load_state_dict(load_file(tmp_path / "checkpoint" / "model.safetensors"))
    assert_same(other, model)


def test_a_float_checkpoint_is_only_swapped(floats):
    model = load(floats, attn_implementation="eager", rms_norm_eps=1e-6)
    assert type(model.lm_head) is Linear and not any(map(is_packed, model.parameters()))
    assert model.config._attn_implementation == "eager"
    torch.testing.assert_close(logits(model), logits(new_model()))


def test_floats_stay_an_ordinary_checkpoint_and_can_be_quantised_later(floats, tmp_path):
    load(floats).float().save_pretrained(tmp_path / "saved")
    assert "anygemm" not in (tmp_path / "saved" / "config.json").read_text()
    load(tmp_path / "saved", quantization_config=AnygemmConfig(skip="*.mlp")).save_pretrained(tmp_path / "partly")
    assert not is_packed(load(tmp_path / "partly").get_parameter(UP))
    model = load(tmp_path / "partly", quantization_config=AnygemmConfig("int8", skip="*.down_proj"))
    assert model.get_parameter(UP).held.rounding == ("int8", 128)
    assert model.model.layers[0].self_attn.q_proj.weight.held.rounding == ("int4", 32)


def test_the_base_model_alone_and_a_configuration_from_elsewhere(floats, packed, tmp_path):
    model = load(packed, config=floats)
    assert_same(model, load(packed))
    model.model.save_pretrained(tmp_path / "base")
    torch.testing.assert_close(load(tmp_path / "base").state_dict(), model.model.state_dict(), rtol=0, atol=0)


def test_floats_that_hide_new_shards_are_named(floats):
    load(floats, quantization_config=AnygemmConfig()).save_pretrained(floats, max_shard_size=20_000)
    with pytest.raises(ValueError, match=r"model\.safetensors is left over"):
        load(floats)


@pytest.mark.parametrize("opener", [load, from_pretrained])
def test_saving_over_a_quantised_checkpoint_never_gives_the_old_model(packed, opener):
    model = swap_linears(new_model(), weights="int8")
    model.save_pretrained(packed, max_shard_size=20_000)
    with pytest.raises(ValueError, match=r"model\.safetensors is left over"):
        opener(packed)
    model.save_pretrained(packed)
    assert_same(opener(packed), model)


def test_shards_need_no_dtype_but_need_their_index(tmp_path):
    model = swap_linears(new_model().bfloat16(), weights="int4")
    model.save_pretrained(tmp_path, max_shard_size=4_000)
    reconfigure(tmp_path, dtype=None)
    torch.testing.assert_close(load(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert from_pretrained(tmp_path).dtype.is_floating_point
    for text in ('{"weight', "[]", "{}"):
        (tmp_path / "model.safetensors.index.json").write_text(text)
        with pytest.raises(ValueError, match=r"index\.json is .*damaged"):
            load(tmp_path)


def test_one_file_of_a_checkpoint_is_refused(packed):
    with pytest.raises(ValueError, match="pass its folder"):
        load(packed / "model.safetensors")


def test_a_model_with_code_of_its_own(floats):
    (floats / "mine.py").write_text("import transformers\n\nclass Mine(transformers.LlamaForCausalLM): ...\n")
    reconfigure(floats, architectures=["Mine"], auto_map={"AutoModelForCausalLM": "mine.Mine"})
    model = load(floats, trust_remote_code=True, quantization_config=AnygemmConfig())
    assert type(model).__name__ == "Mine" and is_packed(model.get_parameter(UP))


def test_a_head_may_get_another_number_of_labels(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    new_model(kind=kind).save_pretrained(tmp_path)
    options = {"num_labels": 5, "quantization_config": AnygemmConfig()}
    with pytest.raises((ValueError, RuntimeError), match=r"shape|mismatch"):
        kind.from_pretrained(tmp_path, **options)
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27):  # 5.17 lets no quantizer replace a head
        assert logits(kind.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **options)).shape == (2, 5)


def test_a_loaded_model_generates_copies_and_trains_adapters(packed, place):
    peft, model = pytest.importorskip("peft"), load(packed, device_map=place)
    tokens = TOKENS.to(place)
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(tokens)}
    assert model.generate(tokens, **options).equal(copy.deepcopy(model).generate(tokens, **options))
    assert_same(pickle.loads(pickle.dumps(model)), model)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    tuned(tokens, labels=tokens).loss.backward()
    assert all(each.grad.any() for name, each in tuned.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("kind", ["floats", "packed"])
def test_a_head_for_a_new_task_is_made_and_can_be_trained(kind, request):
    options = {"quantization_config": AnygemmConfig()} if kind == "floats" else {}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(request.getfixturevalue(kind), **options)
    assert model.score.weight.requires_grad and is_packed(model.get_parameter(UP)) and logits(model).isfinite().all()


def test_without_anygemm_the_checkpoint_is_refused(packed):
    program = f"""
        import sys, transformers
        try:
            transformers.AutoModelForCausalLM.from_pretrained({str(packed)!r})
        except RuntimeError as error:
            print("mismatch" in str(error), "anygemm" in sys.modules)
    """
    assert run_python(textwrap.dedent(program), imports="").split() == ["True", "False"]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        *((kind, lambda t: t.pop(UP), f"lacks {UP}") for kind in ("floats", "packed")),
        *((kind, lambda t: t.pop("model.norm.weight"), "lacks model.norm.weight") for kind in ("floats", "packed")),
        ("packed", lambda t: t.pop("model.embed_tokens.weight"), "lacks model.embed_tokens.weight"),
        ("packed", lambda t: t.pop(f"{UP}_packed"), f"lacks the tensor {UP}_packed"),
        ("packed", lambda t: t.update({f"{UP}_packed": t[f"{UP}_packed"][1:]}), f"{UP}: .* damaged"),
        ("packed", lambda t: t[UP][:1].fill_(2), f"{UP}: .* version 2"),
        ("packed", lambda t: t.update({"model.norm.weight": torch.ones(1)}), r"model.norm.weight has shape \(1,\)"),
        ("floats", lambda t: t.update({UP: t[UP].T}), rf"{UP} has shape \(64, 128\)"),
        ("floats", lambda t: t[UP][3, 4].fill_(torch.nan), rf"{UP}: .*weight\[3, 4\] is nan"),
    ],
)
def test_a_bad_tensor_is_named(kind, change, message, request):
    rewrite(folder := request.getfixturevalue(kind), change)
    with pytest.raises(ValueError, match=message):
        load(folder, quantization_config=AnygemmConfig())


@pytest.mark.parametrize("opener", [load, from_pretrained])
def test_a_truncated_file_is_named(packed, opener):
    path = packed / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        opener(packed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "anygemm", "format_version": 2}}, "format version 2"),
        ({"quantization_config": {"quant_method": "anygemm", "format_version": "1"}}, "format version '1'"),
        ({"quantization_config": None}, "lacks the key quantization_config"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq'"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"vocab_size": 100}, r"embed_tokens.weight has shape"),
        ({"intermediate_size": 256}, r"proj.weight has shape"),
    ],
)
def test_a_bad_configuration_is_named(packed, changes, message):
    reconfigure(packed, **changes)
    with pytest.raises(ValueError, match=message):
        load(packed)


def test_bad_options(floats):
    with pytest.raises(ValueError, match="unknown format 'int3'"):
        AnygemmConfig("int3")
    with pytest.raises(ValueError, match="'head' matches no module"):
        load(floats, quantization_config=AnygemmConfig(skip=["head"]))
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(floats, quantization_config=AnygemmConfig(), device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(TypeError, match="must be an AnygemmConfig"):
        load(floats, quantization_config={"quant_method": "gptq"})
