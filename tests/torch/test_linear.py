import copy
import io
import pickle
import weakref

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from anygemm import errors  # noqa: E402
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


def write_through_numpy(weight):
    if not weight.is_cpu:
        pytest.skip("NumPy sees only the CPU")
    view = weight.detach().numpy()
    return lambda: view.__imul__(-1)


def add_to_data(weight):
    weight.data += 0.5


UPDATES = {
    "data +=": lambda weight: lambda: add_to_data(weight),
    "data.mul_": lambda weight: lambda: weight.data.mul_(-1),
    "one element": lambda weight: lambda: weight.data[3, 5].add_(9),
    "rows swapped": lambda weight: lambda: weight.data.copy_(weight.data.flip(0)),
    "data replaced": lambda weight: lambda: setattr(weight, "data", weight.data * 3),
    "a kept alias": lambda weight: weight.data.neg_,
    "a kept NumPy view": write_through_numpy,
}


def freshly_quantised(layer, x):
    return swap_linears(copy.deepcopy(layer), int8=True)(x)


@pytest.mark.parametrize("home", ["own", "shared", "inference", "compiled"])
@pytest.mark.parametrize("prepare", UPDATES.values(), ids=UPDATES)
def test_int8_sees_every_kind_of_update(x, place, prepare, home):
    with torch.inference_mode() if home == "inference" else torch.no_grad():
        layer, tied = (Linear(24, 4, device=place, int8=True) for _ in range(2))
        tied.weight = (layer.share_memory() if home == "shared" else layer).weight
        torch.compiler.reset()
        run = torch.compile(layer, fullgraph=True, backend="aot_eager") if home == "compiled" else layer
        update = prepare(layer.weight)
        for _ in range(2):
            before = run(x), tied(x)
            update()
            after = run(x), tied(x)
            assert not torch.equal(after[0], before[0])
            assert_close(after, (freshly_quantised(layer, x), freshly_quantised(tied, x)), rtol=0, atol=0)


@pytest.mark.parametrize("home", ["own", "checkpoint", "shared", "compiled"])
@torch.no_grad()
def test_int8_does_not_quantise_an_unchanged_weight_again(x, place, home, tmp_path):
    from anygemm.torch import int8

    layer = nn.Linear(24, 4, device=place)
    if home == "checkpoint":
        torch.save(layer.state_dict(), tmp_path / "weights.pt")
        layer.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    swap_linears(layer.share_memory() if home == "shared" else layer, int8=True)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if home == "compiled" else layer
    run(x)
    copied = int8._copy_of(layer.weight).values
    version = copied._version
    for _ in range(3):
        run(x), nn.functional.embedding(torch.tensor([1], device=place), layer.weight)
    assert int8._copy_of(layer.weight).values is copied and copied._version == version


def test_int8_gives_a_bias_its_gradient(x, place):
    layer = Linear(24, 4, device=place, int8=True)
    layer.weight.requires_grad_(False)
    torch.compiler.reset()
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        assert torch.autograd.grad(run(x).sum(), layer.bias)[0].tolist() == [10] * 4


def test_a_second_swap_keeps_the_options_that_it_does_not_name(model):
    def options():
        return model[0].int8, model[0].precision, model[0].batch_invariant

    swap_linears(model, int8=True, precision="tf32")
    swap_linears(model)
    assert options() == (True, "tf32", False)
    swap_linears(model, batch_invariant=True)
    assert options() == (True, "tf32", True)
    swap_linears(model, int8=False, precision="ieee")
    assert options() == (False, "ieee", True)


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
    from anygemm.torch_ops.linear import eager_linear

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


@torch.no_grad()
def test_an_option_that_cannot_apply_is_named(model, x, monkeypatch):
    monkeypatch.setattr(errors, "_given", set())
    with pytest.warns(UserWarning, match="int8 and batch_invariant do not apply"):
        torch.func.vmap(swap_linears(model, int8=True))(x)


@torch.no_grad()
def test_an_int8_weight_can_be_freed_and_filled_again(x, place):
    layer = Linear(24, 4, bias=False, device=place, int8=True)
    before, values = layer(x), layer.weight.clone()
    layer.weight.untyped_storage().resize_(0)
    layer.weight.untyped_storage().resize_(values.nbytes)
    layer.weight.data.copy_(2 * values)
    assert torch.equal(layer(x), 2 * before)
    torch.save(layer, io.BytesIO())


@torch.no_grad()
def test_the_int8_copy_goes_with_its_layer_or_its_option(place):
    from anygemm.torch import int8

    layers = [Linear(24, 4, device=place, int8=True) for _ in range(2)]
    copies = [weakref.ref(int8._copy_of(layer.weight)) for layer in layers]
    swap_linears(layers[0], int8=False)
    layers.pop()
    assert [each() for each in copies] == [None, None]
