"""A quantised layer's `weight` behaves as the float tensor that it stands for."""

import copy
import io
import pickle

import pytest

import anygemm as ag
from tests.support import on_linux, require
from tests.support.cpu import run_python
from tests.support.quantised import weights_of

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from anygemm.torch import operators, swap_linears  # noqa: E402


class ReadsItsWeight(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def new_layer(place="cpu", weights="int4", kind=nn.Linear, seed=0, dtype=None):
    torch.manual_seed(seed)
    return swap_linears(kind(256, 24, dtype=dtype).to(place), weights=weights)


def rounded(values, name="int4"):
    return ag.quantize(values, name, {"int4": 32, "nf4": 64}.get(name)).dequantize()


def values_used(layer):
    """By its forward pass."""
    with torch.no_grad():
        identity = torch.eye(layer.in_features, device=layer.weight.device, dtype=layer.weight.dtype)
        return (layer(identity) - layer.bias).T


def assert_holds(layer, values):
    assert layer.weight.content is not None and layer.weight.dequantize().equal(values)
    assert_close(values_used(layer), values)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_reads_as_its_dequantised_values(place, mode):
    torch.manual_seed(0)
    values, weight = rounded(nn.Linear(256, 24).to(place).weight), new_layer(place).weight
    assert isinstance(weight, nn.Parameter) and not weight.requires_grad and weight.nbytes < values.nbytes / 5
    assert (weight.shape, weight.dtype, weight.device) == (values.shape, values.dtype, values.device)
    x, rows = torch.randn(2, 256, 3, device=place), torch.tensor([3, 1], device=place)
    for read in [
        lambda w: w + 1,
        lambda w: w.T[5:, ::2].clone(),
        lambda w: w.double().norm(dim=1),
        lambda w: torch.cat(w.split(5)[::-1]),
        lambda w: nn.functional.embedding(rows, w),
        lambda w: w @ x,
        lambda w: w @ x[0],
        lambda w: w[:7] @ x[0],
        lambda w: w @ x[0, :, 0],
        lambda w: x[0, :24].T @ w,
        lambda w: w @ w.T,
        lambda w: nn.functional.linear(x.mT, w, x[0, :24, 0]),
        lambda w: torch.addmm(x[0, :24, 0], x[0].T, w.T, alpha=2),
        lambda w: torch.tensor(w.cpu().numpy()),
        lambda w: w.to(torch.int32),
        lambda w: float(f"{w[1, 2]:.4f}"),
        lambda w: ag.matmul(x.mT, w.T),
    ]:
        with mode():
            assert_close(read(weight), read(values))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_its_products_do_not_dequantise_it(place, mode, monkeypatch):
    layer, x = new_layer(place, kind=ReadsItsWeight), torch.randn(2, 3, 256, device=place, requires_grad=True)
    values = layer.weight.dequantize()
    monkeypatch.delattr(operators, "dequantize")
    with mode():
        results = layer(x), x @ values.T + layer.bias
        assert_close(*results)
        assert_close(layer.weight @ x.mT, values @ x.mT)
        with torch.autocast(place, torch.bfloat16):
            assert_close(layer(x), results[1], atol=0.05, rtol=0)
    if mode is torch.enable_grad:
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


def add_to_data(weight):
    weight.data += 0.01


WRITES = {
    "data +=": add_to_data,
    "mul_": lambda weight: weight.mul_(-1.7),
    "data replaced": lambda weight: setattr(weight, "data", weight.data * 3),
    "one element": lambda weight: weight.data[3, 5].add_(9),
    "rows": lambda weight: weight.data.__setitem__(slice(2, 4), 0.5),
    "a mask": lambda weight: weight.__setitem__(weight > 0, 0),
    "a column of the transpose": lambda weight: weight.T[7].zero_(),
    "rows swapped": lambda weight: weight.copy_(weight.flip(0)),
    "out": lambda weight: torch.neg(weight, out=weight),
    "a list": lambda weight: torch._foreach_mul_([weight], 2.5),
    "init": lambda weight: nn.init.constant_(weight, 0.25),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_quantises_again(place, write, mode):
    layer = new_layer(place)
    values, weight = layer.weight.dequantize(), layer.weight
    values_used(layer)
    with mode():
        write(layer.weight), write(values)
    assert layer.weight is weight
    assert_holds(layer, rounded(values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["int8", "int4", "nf4"])
def test_a_write_leaves_the_other_rows_as_they_were(name, dtype):
    layer = new_layer(weights=name, dtype=dtype)
    before = layer.weight.float().dequantize()
    layer.weight.data[0] = 1
    assert layer.weight.float()[1:].equal(before[1:])


SMALL_EDITS = {
    "data +=": lambda weight, change: weight.data.add_(change),
    "data replaced": lambda weight, change: setattr(weight, "data", weight.data + change),
    "out": lambda weight, change: torch.add(weight, change, out=weight),
    "copied": lambda weight, change: weight.copy_(weight + change),
    "rows copied": lambda weight, change: weight[:3].copy_((weight + change)[:3]),
    "one element": lambda weight, change: weight.T[5, 3].add_(change[0, 0]),
}


@pytest.mark.parametrize("edit", SMALL_EDITS.values(), ids=SMALL_EDITS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_a_write_that_rounding_would_lose_turns_the_weight_into_floats(place, edit, mode, name):
    layer, change = new_layer(place, name), 1e-4 * torch.randn(24, 256, device=place)
    values, weight = layer.weight.dequantize(), layer.weight
    values_used(layer)
    with mode():
        edit(layer.weight, change), edit(values, change)
    assert layer.weight is weight and weight.content is None and not weight.requires_grad and weight.equal(values)
    assert_close(values_used(layer), values)
    layer(torch.ones(2, 256, device=place, requires_grad=True)).sum().backward()
    assert_holds(swap_linears(layer, weights=name), rounded(values, name))


@pytest.mark.parametrize("skip", [(), "0"])
def test_views_tied_layers_and_compiled_code_see_the_floats(skip):
    model, tokens = nn.Sequential(nn.Embedding(24, 256), nn.Linear(256, 24, bias=False)), torch.arange(24)
    model[1].weight = model[0].weight
    weight = swap_linears(model, weights="int4", skip=skip)[1].weight
    view, values = weight.T, weight + (change := 1e-4 * torch.randn(24, 256))
    torch.compiler.reset()
    (compiled := torch.compile(model, fullgraph=True, backend="aot_eager"))(tokens)
    weight.data += change
    assert view.equal(values.T) and model[0](tokens).equal(values)
    assert_close(compiled(tokens), values @ values.T)


def test_new_data_leaves_an_earlier_view_as_it_was():
    layer = new_layer()
    earlier, values = layer.weight.data, layer.weight.dequantize()
    for change in (0, 1e-4):
        layer.weight.data = earlier + change
        layer.weight.mul_(2)
        layer.weight.data = earlier
        assert_holds(layer, values)


@pytest.mark.parametrize("value", [0.01, 1000.0])
@pytest.mark.parametrize("name", ["Q4_1", "Q5_K", "Q6_K", "gptq4"])
def test_writing_one_imported_weight_changes_no_other(name, value):
    (weights, values), layer = weights_of(name), swap_linears(nn.Linear(512, 40))
    layer.weight, values = weights, torch.tensor(values)
    content = layer.weight.content.clone()
    layer.weight.data = layer.weight.data + 0
    assert layer.weight.content.equal(content)
    layer.weight.data[0, 0] = values[0, 0] = value
    assert layer.weight.equal(values)


REPLACEMENTS = {
    "loaded": lambda layer, floats: layer.load_state_dict(floats.state_dict()),
    "assigned": lambda layer, floats: layer.load_state_dict(floats.state_dict(), assign=True),
    "initialised": lambda layer, _: (torch.manual_seed(0), layer.reset_parameters()),
    "drawn": lambda layer, _: (torch.manual_seed(0), layer.weight.data.uniform_(-1 / 16, 1 / 16)),
}


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_replacing_a_weight_with_its_original_floats_quantises_them(replace):
    layer, _, floats = new_layer(), torch.manual_seed(0), nn.Linear(256, 24).requires_grad_(False)
    replace(layer, floats)
    assert_holds(layer, rounded(floats.weight))


def test_a_write_on_the_meta_device_keeps_the_weight_packed():
    weight = new_layer("meta").weight
    weight.data += 1e-4
    weight.data = weight.data + 1e-4
    assert weight.content is not None


def test_a_write_that_cannot_be_quantised_changes_nothing():
    layer = new_layer()
    before = layer.weight.dequantize()
    with pytest.raises(ValueError, match="is nan"):
        layer.weight.data[1, 1] = torch.nan
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 0
    assert_holds(layer, before)


@pytest.mark.parametrize("kind", [nn.Linear, ReadsItsWeight])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_weight_that_is_unfrozen_trains_as_floats(place, kind, batch_invariant):
    layer, twin = swap_linears(new_layer(place, kind=kind), batch_invariant=batch_invariant), nn.Linear(256, 24)
    twin.to(place).load_state_dict({"weight": layer.weight.dequantize(), "bias": layer.bias})
    x, optimisers = (
        torch.randn(5, 256, device=place),
        [torch.optim.SGD(m.parameters(), 1e-3, 0.9) for m in (layer, twin)],
    )
    layer.requires_grad_(True)
    for model, optimiser in [*zip((layer, twin), optimisers, strict=True)] * 3:
        optimiser.zero_grad(), model(x).square().sum().backward(), optimiser.step()
    assert_close(layer.state_dict(), twin.state_dict())
    assert_close(layer.double().weight.grad, twin.double().weight.grad, rtol=1e-4, atol=1e-5)
    assert swap_linears(layer, weights="int4").weight.content is not None


@pytest.mark.parametrize("kind", [nn.Linear, ReadsItsWeight])
def test_it_stays_packed_through_conversions_and_copies(place, kind):
    layer = new_layer(kind=kind)
    values, weight, x = layer.weight.dequantize(), layer.weight, torch.randn(2, 256)
    torch.compiler.reset()
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))
    assert layer.half().weight.dtype is torch.float16 and layer.type(torch.float32).share_memory().weight is weight
    torch.save(layer.weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).equal(values)
    for each in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer):
        assert_holds(each.to(place), values.to(place))
        assert each.state_dict()["weight"].dtype is torch.int8
        each.weight.zero_()


def test_a_layer_that_was_made_in_inference_mode_works_outside_it():
    saved, x = new_layer(seed=1), torch.randn(2, 256, requires_grad=True)
    with torch.inference_mode():
        layer = new_layer().half().float()
        layer.load_state_dict(saved.state_dict())
    assert_holds(layer, saved.weight.dequantize())
    assert_close(*(torch.autograd.grad((x @ each.weight.T).sum(), x) for each in (layer, saved)))


def test_a_layer_on_the_meta_device_can_be_emptied_and_loaded(place):
    saved, layer = new_layer(place, "nf4"), new_layer("meta")
    assert layer(torch.empty(2, 256, device="meta")).shape == (2, 24)
    layer.to_empty(device=place).load_state_dict(saved.state_dict())
    assert_holds(layer, saved.weight.dequantize())


@pytest.mark.parametrize("state_of", [nn.Module.state_dict, lambda layer: dict(layer.named_parameters())])
def test_a_state_brings_its_own_format(place, state_of):
    layer, other, x = new_layer(place), new_layer(place, "nf4", seed=1), torch.randn(2, 256, device=place)
    before = layer(x)
    assert torch.func.functional_call(layer, state_of(other), x).equal(other(x)) and layer(x).equal(before)
    layer.load_state_dict(state_of(other))
    assert layer(x).equal(other(x))


def test_a_quantized_can_be_assigned(place):
    (weights, values), layer = weights_of("Q5_K"), swap_linears(nn.Linear(512, 40).to(place))
    layer.weight = weights
    assert_holds(layer, torch.from_numpy(values).to(place))
    layer.weight.mul_(1)
    assert_holds(layer, torch.from_numpy(values).to(place))
    with pytest.raises(ValueError, match=r"has shape \(40, 512\)"):
        layer.weight = weights.T


def test_a_captured_graph_sees_a_write():
    layer, x = new_layer(require("cuda")).bfloat16(), torch.randn(2, 256).to("cuda", torch.bfloat16)
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = layer(x)
        layer.weight.mul_(-2)
        graph.replay()
        assert result.equal(layer(x))


@on_linux
def test_distributed_data_parallel_sends_the_weights_once(tmp_path):
    script = f"""
import os, torch
from anygemm.torch import swap_linears
rank = int(not (child := os.fork()))
torch.distributed.init_process_group("gloo", "file://{tmp_path / "meeting"}", rank=rank, world_size=2)
def new_model(seed, has_bias):
    torch.manual_seed(seed)
    return swap_linears(torch.nn.Linear(256, 24, has_bias), weights="int8")
verdicts, x = [], torch.ones(2, 256)
for has_bias in (True, False):  # a parameter that has a dtype to itself is sent where it lies
    model = torch.nn.Sequential(new_model(rank, has_bias))
    model.register_parameter("trained", torch.nn.Parameter(torch.ones(1, dtype=torch.float64)))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    verdicts += [wrapped(x).equal(new_model(0, has_bias)(x)), not wrapped.modules_buffers]
torch.distributed.barrier()
if rank:
    os._exit(not all(verdicts))
print(all(verdicts), os.waitpid(child, 0)[1])
"""
    assert run_python(script, GLOO_SOCKET_IFNAME="lo").endswith("True 0")
