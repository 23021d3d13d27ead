"""Quantised models of transformers, tiny and random, with the tools that people use on them."""

import copy

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.testing import assert_close  # noqa: E402

from anygemm.torch import swap_linears  # noqa: E402
from anygemm.torch.weight import is_packed  # noqa: E402
from tests.support.models import TOKENS, logits, new_model  # noqa: E402


def assert_near(found, expected):
    assert (found - expected).norm() < 0.03 * expected.norm()


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    targets = ["c_attn", "c_fc"] if model.config.model_type == "gpt2" else ["q_proj", "up_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, fan_in_fan_out="c_fc" in targets, **options)
    return peft.get_peft_model(model, config).eval()


def train(model, labels=TOKENS, steps=3, rate=1e-2):
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate)
    for _ in range(steps):
        optimiser.zero_grad(), model(TOKENS, labels=labels).loss.backward(), optimiser.step()


@pytest.mark.parametrize("name", ["llama", "gpt2", "falcon", "mamba", "mamba2"])
def test_a_quantised_model_is_close_to_the_float_one(name, place):
    model = new_model(name).to(place)
    expected, count = logits(model), model.num_parameters()
    swap_linears(model, weights="int8")
    layers = [each for each in model.modules() if isinstance(each, (torch.nn.Linear, transformers.Conv1D))]
    assert all(is_packed(layer.weight) for layer in layers) and model.num_parameters() == count
    assert_near(logits(model), expected)
    assert_near(logits(model.bfloat16()).float(), expected)
    assert_near(logits(model.type(torch.float32)), expected)


@pytest.mark.parametrize(
    ("name", "home", "assign"), [("llama", "cpu", False), ("llama", "cpu", True), ("gpt2", "meta", True)]
)
def test_a_tied_checkpoint_that_omits_the_head(name, home, assign, tmp_path):
    new_model(name).save_pretrained(tmp_path)
    state = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    with torch.device(home):
        model = swap_linears(new_model(name, seed=1), weights="int4")
    assert model.load_state_dict(state, strict=False, assign=assign).missing_keys == ["lm_head.weight"]
    assert logits(model).equal(logits(swap_linears(new_model(name), weights="int4")))


@pytest.mark.parametrize("home", ["cpu", "meta"])
def test_a_tied_models_own_state(home):
    saved = swap_linears(new_model("gpt2"), weights="nf4")
    assert saved.transformer.wte.weight.equal(ag.quantize(new_model("gpt2").lm_head.weight, "int8").dequantize())
    assert saved.lm_head.weight.nbytes < 96 * 128 * 1.1  # a line is padded to 128 weights
    with torch.device(home):
        model = swap_linears(new_model("gpt2", seed=1), weights="int4")
    model.load_state_dict(saved.state_dict(), assign=home == "meta")
    assert logits(model).equal(logits(saved)) and model.lm_head.weight is model.transformer.wte.weight
    assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_tied", [False, True])
def test_tying_and_resizing(is_tied):
    model = swap_linears(new_model(tie_word_embeddings=is_tied), weights="int4")
    expected = logits(model)
    model.tie_weights()
    assert logits(model).equal(expected)
    model.resize_token_embeddings(120)
    assert logits(model).shape[-1] == 120
    assert_close(logits(model)[..., :96], expected)


def test_a_compiled_model(place):
    model = swap_linears(new_model().to(place), weights="int4")
    torch.compiler.reset()
    assert_close(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


def test_a_new_head_trains_beside_lora():
    model = new_model(kind=transformers.AutoModelForSequenceClassification)
    model = with_lora(swap_linears(model, weights="int4"), task_type="SEQ_CLS")
    head = model.score.modules_to_save["default"].weight
    before = head.clone().detach()
    train(model, torch.tensor([0, 1]), steps=1, rate=1e-5)
    assert_close((head.detach() - before).abs().median(), torch.tensor(1e-5), rtol=0.1, atol=0)


@pytest.mark.parametrize("inference_mode", [False, True])
def test_adapters_that_are_there_already_stay_floats(inference_mode):
    model = swap_linears(with_lora(new_model(), inference_mode=inference_mode), weights="int4")
    assert all(is_packed(each) != ("lora" in name) for name, each in model.named_parameters() if each.ndim == 2)
    if not inference_mode:
        before = logits(model)
        train(model)
        assert not logits(model).equal(before)


def test_the_few_trainable_layers_of_a_frozen_model_stay_floats():
    model = new_model().requires_grad_(False)
    model.model.layers[0].add_module("adapter", adapter := torch.nn.Linear(64, 4))
    swap_linears(model, weights="int4")
    assert type(adapter.weight) is torch.nn.Parameter and is_packed(model.model.layers[0].mlp.up_proj.weight)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_lora_trains_and_merges(name, use_dora, safe_merge):
    model = with_lora(swap_linears(new_model(name), weights="int8"), use_dora=use_dora)
    before = logits(model)
    train(model, steps=5)
    trained, merged = logits(model), model.merge_and_unload(safe_merge=safe_merge)
    assert (logits(merged) - trained).norm() < 0.1 * (before - trained).norm()
    assert all(is_packed(each.weight) for each in merged.modules() if isinstance(each, transformers.Conv1D))
    assert logits(copy.deepcopy(merged)).equal(logits(merged))


def test_the_output_layer_keeps_8_bits_and_skipped_modules_stay_as_they_are():
    model = swap_linears(new_model(tie_word_embeddings=False), weights="int4", skip=["*.mlp", "*.k_proj"])
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    assert (model.lm_head.weight.held.rounding, attention.q_proj.weight.held.rounding) == (("int8", 128), ("int4", 32))
    assert {type(each) for each in (attention.k_proj, mlp.up_proj)} == {torch.nn.Linear}
    assert {type(each.weight) for each in (attention.k_proj, mlp.up_proj, model.model.embed_tokens)} == {
        torch.nn.Parameter
    }
    with pytest.raises(ValueError, match="'k_proj' matches no module"):
        swap_linears(new_model(), weights="int4", skip="k_proj")


def test_a_skipped_embedding_keeps_its_floats():
    model = swap_linears(new_model(), weights="int4", skip="*.embed_tokens")
    assert is_packed(model.lm_head.weight) and model.model.embed_tokens(TOKENS).equal(
        new_model().model.embed_tokens(TOKENS)
    )


def test_a_tied_embedding_decodes_only_its_rows(place, monkeypatch):
    embedding = swap_linears(new_model().to(place), weights="int4").model.embed_tokens
    values = embedding.weight.dequantize()
    monkeypatch.setattr(type(embedding.weight.held), "values", None)
    for tokens in (TOKENS.to(place), TOKENS.to(place).int().T, TOKENS[0, 0].to(place), TOKENS[:0].to(place)):
        assert embedding(tokens).equal(values[tokens])
    for token in (96, -1) if place == "cpu" else ():
        with pytest.raises((IndexError, RuntimeError), match=r"range|bounds"):
            embedding(torch.tensor([token]))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_state_with_a_float_embedding_and_a_quantised_head_keeps_both(order, assign):
    def tied(seed, **options):
        torch.manual_seed(seed)
        embedding, head = torch.nn.Embedding(8, 32), torch.nn.Linear(32, 8, bias=False)
        head.weight = embedding.weight
        return swap_linears(torch.nn.ModuleDict([("embedding", embedding), ("head", head)][::order]), **options)

    saved, model = tied(0, weights="int8", group=16, skip="embedding").state_dict(), tied(1, weights="int4")
    model.load_state_dict(saved, assign=assign)
    assert_close(model.state_dict(), saved, rtol=0, atol=0)
    model.load_state_dict(shared := tied(2, weights="int4").state_dict(), assign=assign)
    assert_close(model.state_dict(), shared, rtol=0, atol=0)
