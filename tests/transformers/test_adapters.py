"""peft's adapters on a quantised model: merging them, and opening them again."""

import pickle

import pytest

from tests.support.models import TOKENS, logits, new_model, torch, transformers
from tests.support.quantised import weights_of

peft = pytest.importorskip("peft")
from safetensors.torch import load_file, save_file  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from anygemm.torch import swap_linears  # noqa: E402
from anygemm.torch.weight import is_packed  # noqa: E402
from anygemm.transformers import load  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*still floats")


def quantised(name="llama", seed=0, **changes):
    return swap_linears(new_model(name, seed, **changes), weights="int4")


def trained(model, target_modules="all-linear", **options):
    """With changes that are far smaller than a step of int4."""
    is_gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(r=4, target_modules=target_modules, fan_in_fan_out=is_gpt2, **options)
    model = peft.get_peft_model(model, config).eval()
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)
    for _ in range(3):
        optimiser.zero_grad(), model(TOKENS, labels=TOKENS).loss.backward(), optimiser.step()
    return model


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_keeps_the_training_and_unmerging_removes_it(name, use_dora, safe_merge):
    before, model = logits(quantised(name)), trained(quantised(name), use_dora=use_dora)
    expected = logits(model)
    assert (expected - before).abs().max() > 1e-3
    model.merge_adapter(safe_merge=safe_merge)
    assert_close(logits(model), expected)
    model.unmerge_adapter()
    with model.disable_adapter():
        assert_close(logits(model), before)
    assert_close(logits(model.merge_and_unload(safe_merge=safe_merge)), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe", "everything"])
def test_a_merged_model_compiles_and_is_stored_without_loss(name, tmp_path):
    if name in ("llama", "gpt2"):
        model = trained(quantised(name)).merge_and_unload()
    else:  # the experts, or a tied embedding, turn into floats too
        model = quantised(name := name.replace("everything", "llama"))
        for weight in filter(is_packed, model.parameters()):
            weight.data += 1e-5 * torch.randn(weight.shape)
        assert not any(map(is_packed, model.parameters()))
    expected = logits(model)
    torch.compiler.reset()
    assert_close(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), expected)
    assert logits(pickle.loads(pickle.dumps(model))).equal(expected)

    model.save_pretrained(tmp_path / "checkpoint")
    model.config.save_pretrained(tmp_path)
    save_file({key: each.clone() for key, each in model.state_dict().items()}, tmp_path / "model.safetensors")
    assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint")), expected)
    for folder in (tmp_path / "checkpoint", tmp_path):
        assert_close(logits(load(folder)), expected)
    for assign in (False, True):
        (other := quantised(name, seed=1)).load_state_dict(load_file(tmp_path / "model.safetensors"), assign=assign)
        assert_close(logits(other), expected)

    swap_linears(model, weights="int4")
    assert [is_packed(each) for each in model.parameters()] == [*map(is_packed, quantised(name).parameters())]


def test_a_merged_layer_is_packed_again_beside_imported_ones():
    model = quantised(hidden_size=512, intermediate_size=40)
    mlp, (weights, values) = model.model.layers[0].mlp, weights_of("Q6_K")
    mlp.gate_proj.weight = mlp.up_proj.weight = weights
    model = trained(model, ["up_proj"]).merge_and_unload()
    assert not is_packed(mlp.up_proj.weight)
    swap_linears(model, weights="int8")
    assert mlp.up_proj.weight.held.rounding == ("int8", 128) and mlp.gate_proj.weight.equal(torch.tensor(values))


@pytest.mark.parametrize("module", ["down_proj", "mlp", "lm_head"])
def test_an_adapter_that_saves_a_quantised_module_opens(module, tmp_path):
    model = trained(quantised(tie_word_embeddings=False), ["q_proj"], modules_to_save=[module])
    model.save_pretrained(tmp_path)
    opened = peft.PeftModel.from_pretrained(quantised(tie_word_embeddings=False), tmp_path, is_trainable=True)
    assert_close(logits(opened), logits(model))


def test_load_says_how_to_open_an_adapter(tmp_path):
    trained(quantised()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is a peft adapter.*PeftModel\.from_pretrained"):
        load(tmp_path)
