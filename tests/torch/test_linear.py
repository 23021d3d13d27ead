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


def test_the_swap_keeps_keys_parameters_and_hooks(model, x):
    before, parameters, calls = model.state_dict(), list(model.parameters()), []
    model[0].register_forward_hook(lambda *arguments: calls.append(1))
    assert swap_linears(model) is model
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


@pytest.mark.parametrize("options", [{}, {"weights": "int8", "precision": "int8"}])
@torch.no_grad()
def test_a_swapped_model_compiles_and_pickles(model, x, options):
    expected = swap_linears(model, **options)(x)
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)


def test_a_second_swap_keeps_the_options_that_it_does_not_name(model):
    def options():
        return model[0].precision, model[0].batch_invariant

    swap_linears(model, precision="tf32")
    swap_linears(model)
    assert options() == ("tf32", False)
    swap_linears(model, batch_invariant=True)
    assert options() == ("tf32", True)
    swap_linears(model, precision="ieee")
    assert options() == ("ieee", True)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("is_padded", [False, True])
@torch.no_grad()
def test_an_encoder_in_eval_mode_calls_its_swapped_layers(x, place, is_padded, monkeypatch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 2, 32, batch_first=True), 2).to(place).eval()
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=place) if is_padded else None
    expected, calls = encoder(x, src_key_padding_mask=padding), []
    for _ in range(2):
        with pytest.warns(UserWarning, match="still run layers.0.self_attn, layers.1.self_attn"):
            swap_linears(encoder)
    assert len(encoder.layers[0]._forward_pre_hooks) == 1
    from anygemm.ops.matmul.torch.linear import eager_linear

    monkeypatch.setattr(
        "anygemm.torch.layer.eager_linear", lambda *call: calls.append(call[0].is_nested) or eager_linear(*call)
    )
    assert_close(pickle.loads(pickle.dumps(encoder))(x, src_key_padding_mask=padding), expected, rtol=1e-3, atol=1e-3)
    assert calls.count(False) == 4


def test_a_layer_whose_forward_was_replaced_is_named(model):
    model[0].forward = model[0].forward
    with pytest.warns(UserWarning, match="still run 0:"):
        swap_linears(model)


def nested(layout):
    def call(model, x):
        x = x.clone().requires_grad_()
        parts = model(torch.nested.as_nested_tensor([x[0], x[1, :3]], layout=layout)).unbind()
        return parts, torch.autograd.grad(torch.cat(parts).square().sum(), (x, model[0].weight))

    return call


def per_sample_gradients(model, x):
    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, (row,)).square().sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))))


OTHER_CALLS = {
    "nested": nested(torch.strided),
    "jagged": nested(torch.jagged),
    "meta": lambda model, x: model.to("meta")(x.to("meta")),
    "sparse": lambda model, x: model(x[0].to_sparse()),
    "vmap": lambda model, x: torch.func.vmap(model)(x),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "vmap of grad": per_sample_gradients,
    "hessian": lambda model, x: torch.func.hessian(lambda x: model(x).square().sum())(x[0, 0]),
    "functionalize": lambda model, x: torch.func.functionalize(model)(x),
    "forward mode": forward_mode,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("call", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_other_tensors_and_transforms_get_what_pytorch_gives(model, x, call):
    assert_close(call(swap_linears(copy.deepcopy(model)), x), call(model, x), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("name", ["jagged", "sparse", "vmap", "grad", "forward mode"])
def test_batch_invariance_is_never_dropped(model, x, weights, name):
    with pytest.raises(NotImplementedError, match="cannot keep batch_invariant"):
        OTHER_CALLS[name](swap_linears(model, weights=weights, batch_invariant=True), x)


def test_a_layer_refuses_an_unknown_precision_when_it_is_made():
    with pytest.raises(ValueError, match="unknown precision 'x'"):
        Linear(2, 2, precision="x")
