"""A compiled layer reaches its bytes through a `WeightLink`, and must follow every change that an eager one does."""

import copy
import pickle
import random
import weakref

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from anygemm.torch import swap_linears  # noqa: E402
from anygemm.torch.weight import QuantizedWeight  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._dynamo.config.patch(recompile_limit=100), torch.no_grad():
        yield
    torch.compiler.reset()


def new_layer(weights="int4", device="cpu"):
    return swap_linears(nn.Linear(128, 16, device=device), weights=weights)


def call(layer, x):
    return layer(x)


def compiled(function=call, **keywords):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **keywords)


def swap(layer, other):
    if not weakref.getweakrefs(layer.weight):  # PyTorch refuses a tensor that a guard refers to
        torch.utils.swap_tensors(layer.weight, other.weight)


def remove_and_add(remove, add):
    return lambda layer, other: (remove(layer._parameters), add(layer._parameters, dict(other._parameters)))


# Each takes the layer, and another one in any format.
CHANGES = [
    lambda layer, other: setattr(layer, "weight", other.weight),
    lambda layer, other: setattr(layer, "weight", ag.quantize(other.weight.dequantize(), "mxfp4")),
    lambda layer, other: setattr(layer, "weight", nn.Parameter(other.weight.dequantize())),
    lambda layer, other: setattr(layer, "bias", None if layer.bias is not None else other.bias),
    lambda layer, other: setattr(layer, "precision", "int8" if layer.precision == "ieee" else "ieee"),
    lambda layer, other: setattr(layer.weight, "data", other.weight),
    lambda layer, other: layer.register_parameter("weight", other.weight),
    lambda layer, other: layer.weight.copy_(other.weight),
    lambda layer, other: layer.weight.mul_(-2),
    lambda layer, other: layer.weight.data.add_(1e-5),
    lambda layer, other: layer.weight.requires_grad_().requires_grad_(False),
    lambda layer, other: layer.double().float(),
    lambda layer, other: layer._parameters.__setitem__("weight", other.weight),
    lambda layer, other: layer._parameters.__ior__({"weight": other.weight}),
    remove_and_add(lambda own: own.clear(), lambda own, new: own.update(new)),
    remove_and_add(lambda own: own.pop("weight"), lambda own, new: own.setdefault("weight", new["weight"])),
    lambda layer, other: setattr(layer, "_parameters", other._parameters),
    swap,
]


@pytest.mark.parametrize("seed", range(4))
def test_compiled_code_follows_any_sequence_of_changes(seed):
    draw, layer, fast, x = random.Random(seed), new_layer(), compiled(), torch.randn(2, 128)
    for change in draw.sample(CHANGES, len(CHANGES)):
        if getattr(layer.weight, "content", None) is None:
            layer.weight = new_layer().weight
        fast(layer, x)
        change(layer, new_layer(draw.choice(["int4", "int8"])))
        assert_close(fast(layer, x), layer(x))


@pytest.mark.parametrize("assign", [False, True])
def test_compiled_code_follows_a_loaded_format(assign):
    layer, other, fast, x = new_layer(), new_layer("nf4"), compiled(), torch.randn(2, 128)
    fast(layer, x)
    layer.load_state_dict(other.state_dict(), assign=assign)
    assert fast(layer, x).equal(other(x))


def test_compiled_code_follows_a_parametrisation():
    layer, fast, x = new_layer(), compiled(), torch.randn(2, 128)
    fast(layer, x)
    for name in ("bias", "weight"):
        nn.utils.parametrize.register_parametrization(layer, name, nn.ReLU())
        assert_close(fast(layer, x), layer(x))


def test_functional_call_replaces_the_weight_inside_and_outside_compiled_code():
    layer, other, x = new_layer(), new_layer("nf4"), torch.randn(2, 128)
    state, before = dict(other.named_parameters()), layer(x)
    inside = compiled(lambda *arguments: torch.func.functional_call(*arguments))
    outer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert outer(x).equal(before)
        assert torch.func.functional_call(outer, {f"_orig_mod.{name}": state[name] for name in state}, x).equal(
            other(x)
        )
        assert inside(layer, state, x).equal(other(x))


def loaded_on_meta(layer):
    empty = new_layer(device="meta")
    empty.load_state_dict(layer.state_dict(), assign=True)
    return empty


@pytest.mark.parametrize(
    "remake", [lambda layer: layer, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), loaded_on_meta]
)
def test_the_compiler_never_examines_the_weight_and_layers_share_one_graph(remake, monkeypatch):
    layers, x, graphs = [remake(new_layer()) for _ in range(2)], torch.randn(2, 128), []
    monkeypatch.setattr(QuantizedWeight, "__tensor_flatten__", lambda _: pytest.fail("the weight is guarded"))
    fast = torch.compile(call, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True)
    assert all(fast(layer, x).equal(layer(x)) for layer in layers) and len(graphs) == 1
    # A CUDA graph would copy the bytes in each step, unless they are marked as static.
    [content] = [node for node in graphs[0].graph.find_nodes(op="placeholder") if "content" in node.name]
    assert content.meta["tensor_dict"]["_dynamo_static_input_type"]


def test_a_pickle_does_not_hold_the_link():
    assert b"anygemm.torch.parameters" not in pickle.dumps(new_layer())
