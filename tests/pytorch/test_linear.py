import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from anygemm.torch import Linear, swap_linears  # noqa: E402


@pytest.fixture
def model(place):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Sequential(nn.Linear(32, 8, bias=False))).to(place)


@pytest.fixture
def x(random):
    return random(2, 5, 24, dtype=torch.float32, grad=False)


def test_a_swapped_model_trains_as_the_original(model, x):
    swapped = swap_linears(copy.deepcopy(model))
    assert type(swapped[0]) is type(swapped[2][0]) is Linear
    results = [each(x) for each in (swapped, model)]
    assert_close(*results)
    for result in results:
        result.square().sum().backward()
    assert_close(*([parameter.grad for parameter in each.parameters()] for each in (swapped, model)))


@pytest.mark.parametrize("int8", [False, True])
def test_the_swap_keeps_keys_parameters_and_hooks(model, x, int8):
    before, parameters, calls = model.state_dict(), list(model.parameters()), []
    model[0].register_forward_hook(lambda *arguments: calls.append(1))
    assert swap_linears(model, int8=int8) is model
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    with torch.no_grad():
        model(x)
    assert calls == [1]


def test_subclasses_are_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(swap_linears(Doubled(2, 2))) is Doubled
    assert type(swap_linears(nn.Linear(2, 2))) is Linear


def test_bad_arguments_change_nothing(model):
    with pytest.raises(ValueError, match="unknown precision"):
        swap_linears(model, precision="fast")
    assert type(model[0]) is nn.Linear
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        swap_linears([model])


@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_a_swapped_model_compiles_and_pickles(model, x, int8):
    expected = swap_linears(model, int8=int8)(x)
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)


@torch.no_grad()
def test_int8_stays_within_its_rounding_error(model, x):
    layer = model[0]
    x[0, 0] = 0
    x[0, 1] *= 1000
    expected = layer(x)
    x_error, weight_error = (each.abs().amax(-1, keepdim=True).expand_as(each) / 254 for each in (x, layer.weight))
    bound = x_error @ layer.weight.abs().T + (x.abs() + x_error) @ weight_error.T
    error = (swap_linears(layer, int8=True)(x) - expected).abs()
    assert (error <= bound).all()
    assert error.max() > 1e-3


@torch.no_grad()
def test_int8_passes_nan_on_and_takes_vectors_and_autocast(model, x, place):
    layer = swap_linears(model[0], int8=True)
    assert torch.equal(layer(x[0, 0]), layer(x)[0, 0])
    x[0, 1, 3] = torch.nan
    assert layer(x).isnan().all(-1).nonzero().tolist() == [[0, 1]]
    with torch.autocast(place, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


@torch.no_grad()
def test_int8_follows_the_weight(x, place):
    layer, other = (Linear(24, 4, bias=False, device=place, int8=True) for _ in range(2))
    before = layer(x)
    layer.weight.mul_(2)
    assert torch.equal(layer(x), 2 * before)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    layer.load_state_dict(other.state_dict())
    assert torch.equal(compiled(x), other(x))


def test_int8_refuses_to_drop_gradients(model, x):
    with pytest.raises(RuntimeError, match="int8 Linear has no gradient"):
        swap_linears(model, int8=True)(x)


def test_int8_under_inference_mode(place):
    with torch.inference_mode():
        layer = Linear(4, 3, bias=False, device=place, int8=True)
        assert_close(layer(torch.eye(4, device=place)), layer.weight.T, rtol=0, atol=0.5 / 254)
