"""Layers with quantised weights."""

import copy
import gc
import io
import weakref

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from anygemm.torch import swap_linears  # noqa: E402

nn = torch.nn


def network(place="cpu", seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(200, 48), nn.GELU(), nn.Linear(48, 9, bias=False)).to(place)


def with_rounded_weights(model, name="int4", group=128):
    twin = copy.deepcopy(model)
    for layer in twin[::2]:
        layer.weight.data = ag.quantize(layer.weight, name, group).dequantize()
    return twin


@pytest.mark.parametrize(("name", "group"), [("int4", 128), ("nf4", 64), ("int8", 40)])
def test_results_and_gradients(place, name, group):
    model, x = network(place), torch.randn(2, 3, 200, device=place, requires_grad=True)
    twin = with_rounded_weights(model, name, group)
    swap_linears(model, weights=name, group=group)
    found, expected = (
        (y := each(x), *torch.autograd.grad(y.square().sum(), (x, each[0].bias))) for each in (model, twin)
    )
    torch.testing.assert_close(found, expected)
    with torch.inference_mode():
        torch.testing.assert_close([model(x), model(x), model(x)], [expected[0].detach()] * 3)


def test_the_float_weights_are_freed():
    model = nn.Sequential(nn.Linear(576, 64), nn.Linear(576, 64))
    model[1].weight = model[0].weight
    floats = weakref.ref(model[0].weight)
    swap_linears(model, weights="int4")
    gc.collect()
    assert floats() is None and model[1].weight is model[0].weight and model[0].weight.nbytes < 576 * 64 * 4 / 6


def test_lora_trains_on_top(place):
    model, x = swap_linears(network(place), weights="nf4"), torch.randn(64, 200, device=place)
    down, up = nn.Linear(200, 4, device=place), nn.Linear(4, 48, device=place)
    optimizer, losses = torch.optim.Adam([*down.parameters(), *up.parameters()], 0.02), []
    for _ in range(30):
        with torch.autocast(place, torch.bfloat16):
            losses.append((model[1:](model[0](x) + up(down(x))) - 1).square().mean())
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    assert losses[-1] < losses[0] / 3


def test_gemm_passes_gradients_through_its_epilogue(place):
    weights = ag.quantize(torch.randn(5, 40, device=place), "int4")
    x, gate = (torch.randn(3, n, device=place, dtype=torch.float64, requires_grad=True) for n in (40, 5))

    def layer(x, gate):
        return ag.gemm(x, weights.T, alpha=0.1, activation="silu", epilogue=lambda y, g: y * g, operands=(gate,))

    assert torch.autograd.gradcheck(layer, (x, gate), fast_mode=True) and (x @ weights.T).requires_grad


def test_state_dicts(place):
    saved, x = swap_linears(network(place), weights="int4"), torch.randn(2, 200, device=place)
    torch.save(saved.state_dict(), file := io.BytesIO())
    with torch.device("meta"):
        empty = swap_linears(network("meta"), weights="int4")
    for model in (
        swap_linears(network(place, 1), weights="int4"),
        swap_linears(network(place, 1), weights="int8"),
        empty,
    ):
        file.seek(0)
        model.load_state_dict(torch.load(file), assign=model is empty)
        assert model(x).equal(saved(x))
    (from_floats := swap_linears(network(place, 1), weights="int4")).load_state_dict(network(place).state_dict())
    assert from_floats(x).equal(saved(x))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state["0.weight_format"][:1].fill_(2), "format version 2"),
        (lambda state: state["0.weight_format"][5:6].fill_(8), "damaged"),
        (lambda state: state.update({"0.weight": state["0.weight"][:-1]}), "damaged"),
        (lambda state: state.update({"0.weight": state["0.weight"].float()}), "must be int8"),
        (
            lambda state: state.update({f"0.{key}": state[f"2.{key}"] for key in ("weight", "weight_format")}),
            "has shape",
        ),
        (lambda state: state.pop("0.weight_format"), "Missing key"),
    ],
)
def test_a_bad_state_dict_is_refused(spoil, message):
    model, x = swap_linears(network(), weights="int4"), torch.randn(2, 200)
    before, state = model(x), copy.deepcopy(model.state_dict())
    spoil(state)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        model.load_state_dict(state)
    assert model(x).equal(before)


def test_a_float_model_says_how_to_load_quantised_weights():
    with pytest.raises(ValueError, match=r"weights=\.\.\.\) before loading"):
        swap_linears(network()).load_state_dict(swap_linears(network(), weights="int4").state_dict())


def test_copying_casting_and_moving(place):
    model, x = swap_linears(network(), weights="int4"), torch.randn(2, 200)
    expected = model(x)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in (copy.deepcopy(model), torch.load(file, weights_only=False), model):
        each.to(place, torch.float64)
        torch.testing.assert_close(each(x.to(place, torch.float64)).float().cpu(), expected)


def test_compiling_and_transforms(place):
    model, x = swap_linears(network(place), weights="int4"), torch.randn(3, 200, device=place, requires_grad=True)
    expected = y, _ = model(x), torch.autograd.grad(model(x).sum(), x)[0]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close((compiled, torch.autograd.grad(compiled.sum(), x)[0]), expected)
    torch.testing.assert_close(torch.func.vmap(model)(x), y)


def test_conv1d():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D(24, 70)
    values, x = ag.quantize(conv1d.weight.T, "int4", 32).dequantize(), torch.randn(2, 70)
    torch.testing.assert_close(swap_linears(conv1d, weights="int4")(x), x @ values.T)
    assert "nx=70" in repr(conv1d)


def test_a_second_swap_keeps_the_weights():
    model, x = swap_linears(network(), weights="int4"), torch.randn(2, 200)
    expected = model(x)
    assert swap_linears(swap_linears(model), weights="int4")(x).equal(expected)
    rounded = swap_linears(model, precision="int8")(x)
    torch.testing.assert_close(rounded, expected, atol=0.01, rtol=0)
    with pytest.raises(ValueError, match="already quantised"):
        swap_linears(model, weights="nf4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "q4"}, "unknown format"),
        ({"precision": "int8"}, "give weights="),
        ({"weights": "int4"}, r"2: weight\[1, 1\] is nan"),
    ],
)
def test_a_refused_swap_changes_nothing(options, message):
    model = network()
    model[2].weight.data[1, 1] = torch.nan
    with pytest.raises(ValueError, match=message):
        swap_linears(model, **options)
    assert type(model[0]) is nn.Linear and model[0].weight.dtype == torch.float32
