"""Layers of experts, held to transformers' own loop over the experts in float64."""

import copy
import pickle

import pytest

from tests.support import require
from tests.support.models import logits, new_model, torch, transformers

pytest.importorskip("gguf")
import anygemm as ag
import anygemm.transformers
from anygemm.core.gate import Gate
from anygemm.core.options import Options
from anygemm.ops.experts import layer
from anygemm.torch import swap_linears
from anygemm.torch.expert_modules import is_experts
from anygemm.torch.weight import is_packed

MODELS = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"]


def experts_of(name, place="cpu", dtype=torch.float32, weights=None, hidden=136, inner=80, count=6, **changes):
    """A swapped module, and one in float64 with the same values that runs in PyTorch."""
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_local_experts": count}
    sizes |= {"moe_intermediate_size": inner, "num_experts": count} if name == "qwen3_moe" else {}
    module = next(filter(is_experts, new_model(name, **sizes | changes).modules()))
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)  # large enough to meet gpt-oss's limits
    reference = copy.deepcopy(module.to(place, dtype)).double()
    reference.config._experts_implementation = "eager"
    swap_linears(module, weights=weights, batch_invariant=changes.get("batch_invariant"))
    for own, theirs in zip(module.parameters(), reference.parameters(), strict=True):
        theirs.data.copy_(own.float())
    return module, reference


def routed(module, tokens, top=3, dtype=None, skew=1):
    """Some tokens choose one expert twice, and no token chooses expert 1."""
    count, device = module.down_proj.shape[0], module.down_proj.device
    index = (torch.rand(tokens, top, device=device) ** skew * count).long()
    features = module.down_proj.shape[1 + module.is_transposed]
    hidden = torch.randn(tokens, features, device=device, dtype=dtype or module.down_proj.dtype)
    return hidden, index.masked_fill(index == 1, 0), torch.rand(tokens, top, device=device)


def assert_near(result, expected, dtype):
    assert result.shape == expected.shape
    if expected.numel():
        assert (result - expected).abs().max() <= 4 * max(torch.finfo(dtype).eps, 1e-6) * expected.abs().max()


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("weights", [None, "int4", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_fused_pass(place, name, weights, dtype):
    module, reference = experts_of(name, place, dtype, weights)
    for tokens, skew in ((0, 1), (1, 1), (37, 1), (1500 if place == "cuda" else 200, 4)):
        hidden, index, shares = routed(module, tokens, skew=skew)
        result = module(hidden, index, shares)
        assert result.dtype == dtype and torch.equal(result, module(hidden, index.int(), shares))
        assert_near(result, reference(hidden.double(), index, shares.double()), dtype)


@pytest.mark.parametrize(("hidden", "inner", "count"), [(100, 36, 3), (64, 72, 300), (37, 1, 2)])
@pytest.mark.parametrize("weights", [None, "nf4"])
@torch.no_grad()
def test_sizes_that_no_tile_fits(place, hidden, inner, count, weights):
    module, reference = experts_of("qwen3_moe", place, torch.float16, weights, hidden, inner, count)
    tokens, index, shares = routed(module, 50)
    result = module(tokens.T.contiguous().T, index.T.contiguous().T, shares.half())
    assert_near(result, reference(tokens.double(), index, shares.half().double()), torch.float16)


def wgmma(tile_m, tile_n, **others):
    named = {"tile_m": tile_m, "tile_n": tile_n, "cluster_m": 1, "cluster_n": 1, "cluster_k": 1} | others
    return ":".join(["cuda.wgmma", *(f"{name}={value}" for name, value in named.items())])


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    ("weights", "kernel"),
    [(None, wgmma(*tile)) for tile in ((64, 32), (128, 256), (192, 144))]
    + [("int4", wgmma(*tile)) for tile in ((64, 8), (128, 24), (192, 96), (128, 256))]
    + [("nvfp4", wgmma(64, 16, cluster_k=3)), ("int8", wgmma(128, 48, cluster_k=2))],
)
def test_each_tile_gathers_and_gates(weights, kernel, is_interleaved):
    require("cuda")
    with torch.device("cuda"):
        x, floats, bias = (torch.randn(shape).bfloat16() for shape in ((90, 424), (5, 416, 424), (5, 416)))
        ends, picks = torch.tensor([0, 3, 300, 300, 557]), torch.randint(90, (560,), dtype=torch.int32)
    stack = ag.quantize(floats, weights) if weights else floats
    bias = bias if weights or is_interleaved else None
    gate = Gate("silu", is_interleaved)
    result = layer.Projection(stack.mT, bias, Options(kernel=kernel)).applied(x, ends, picks, gate)
    values = stack.dequantize() if weights else floats
    both = ag.grouped_matmul(x[picks].double(), values.double().mT, ends, bias=bias)
    first, second = (both[:, ::2], both[:, 1::2]) if is_interleaved else both.chunk(2, 1)
    assert_near(result, torch.nn.functional.silu(first) * second, torch.bfloat16)


@pytest.mark.parametrize(("tokens", "top", "experts"), [(1, 8, 128), (300, 3, 5), (70_000, 4, 1000), (0, 2, 3)])
def test_the_gpu_sorts_as_the_host_does(tokens, top, experts):
    require("cuda")
    index = (torch.rand(tokens, top) ** 3 * experts).long()
    assert torch.equal(layer.sorted_choices(index.cuda(), experts).cpu(), layer.sorted_choices(index, experts))


@pytest.mark.parametrize("terms", [1, 2, 3, 9])
@pytest.mark.parametrize("count", [1, 7, 12])
def test_sums_of_rows_in_exact_allocations(place, terms, count):
    """With few terms a GPU's thread takes several rows, of which the last may be missing."""
    rows, weights = (torch.randint(-4, 5, shape).to(place, torch.bfloat16) for shape in ((11, 72), (count, terms)))
    picks = torch.randint(11, (count, terms), dtype=torch.int32).to(place)
    assert torch.equal(layer.summed_rows(rows, picks, None), rows[picks].sum(1))
    assert torch.equal(layer.summed_rows(rows, picks, weights), (rows[picks] * weights[..., None]).sum(1))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("tokens", [0, 45])
def test_gradients(place, name, weights, tokens):
    dtype = torch.bfloat16 if (place, name) == ("cuda", "qwen3_moe") else torch.float32
    module, reference = experts_of(name, place, dtype, weights)
    hidden, index, shares = routed(module, tokens)
    cotangent, gradients = torch.randn_like(hidden), []
    for each, kind in ((module, dtype), (reference, torch.float64))[: 1 + bool(tokens)]:
        inputs = [tensor.to(kind).requires_grad_() for tensor in (hidden, shares.to(dtype))]
        learning = [own for own, ours in zip(each.parameters(), module.parameters(), strict=True) if ours.requires_grad]
        gradients.append(torch.autograd.grad(each(inputs[0], index, inputs[1]), inputs + learning, cotangent.to(kind)))
    assert len(gradients[0]) == 2 + 2 * (weights is None) + 2 * (name == "gpt_oss")
    for own, expected in zip(gradients[0], gradients[-1], strict=True):
        assert_near(own, expected if tokens else torch.zeros_like(own), dtype)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_compiling_gives_one_graph(place, weights):
    module, _ = experts_of("gpt_oss", place, weights=weights)
    hidden, index, shares = routed(module, 9)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
    with torch.no_grad():
        assert torch.equal(compiled(hidden, index, shares), module(hidden, index, shares))
    inputs = hidden.requires_grad_(), shares.requires_grad_(), module.down_proj_bias
    gradients = [torch.autograd.grad(each(hidden, index, shares).square().sum(), inputs) for each in (compiled, module)]
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_a_gate_that_is_not_known_is_still_the_modules_own(place):
    module, reference = experts_of("mixtral", place, weights="int4", hidden_act="mish")
    hidden, index, shares = routed(module, 20)
    assert_near(module(hidden, index, shares), reference(hidden.double(), index, shares.double()), torch.float32)


@pytest.mark.parametrize("weights", [None, "int4"])
@torch.no_grad()
def test_only_the_chosen_experts_are_read(place, weights):
    module, _ = experts_of("gpt_oss", place, torch.bfloat16, weights)
    inputs = routed(module, 30)
    expected = module(*inputs)
    for parameter in module.parameters():
        if is_packed(parameter):
            parameter.content.view(6, -1)[1] = -1  # whose scales are NaN
        else:
            parameter[1] = torch.nan
    assert torch.equal(module(*inputs), expected)


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("wrong", [-1, 6, 2**40])
@torch.no_grad()
def test_an_expert_that_does_not_exist(place, weights, wrong):
    module, _ = experts_of("gpt_oss", place, torch.bfloat16, weights)
    hidden, index, shares = routed(module, 30)
    is_wrong = torch.rand_like(shares) < 0.3
    if place == "cpu":
        with pytest.raises(ValueError, match=f"top_k_index holds {wrong}, but .* 0 to 5"):
            module(hidden, index.masked_fill(is_wrong, wrong), shares)
    else:
        expected = module(hidden, index, shares.masked_fill(is_wrong, 0))
        assert_near(module(hidden, index.masked_fill(is_wrong, wrong), shares), expected, torch.bfloat16)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_graph_replays_with_other_routes(weights):
    module, _ = experts_of("qwen3_moe", require("cuda"), torch.bfloat16, weights)
    hidden, index, shares = routed(module, 16)

    def step():
        with torch.no_grad():
            fused = module(hidden, index, shares)
        learning = [
            tokens := hidden.detach().requires_grad_(),
            *(each for each in module.parameters() if each.requires_grad),
        ]
        return fused, *torch.autograd.grad(module(tokens, index, shares).sum(), learning)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results = step()
        index.copy_(routed(module, 16, skew=3)[1])
        graph.replay()
        assert all(map(torch.equal, results, step()))


@pytest.mark.parametrize("weights", [None, "int4"])
@torch.no_grad()
def test_batch_invariance(place, weights):
    module, _ = experts_of("qwen3_moe", place, torch.bfloat16, weights, batch_invariant=True)
    inputs = routed(module, 300)
    assert torch.equal(module(*(each[-2:] for each in inputs)), module(*inputs)[-2:])


@pytest.mark.parametrize("name", MODELS)
def test_whole_models(place, name):
    model = new_model(name).to(place)
    expected = logits(model)
    model.set_experts_implementation("anygemm")
    torch.testing.assert_close(logits(model), expected)

    swap_linears(model, weights="int4")
    kinds = {key: is_packed(each) for key, each in model.named_parameters()}
    assert all(is_quantised for key, is_quantised in kinds.items() if key.endswith(("up_proj", "down_proj")))
    assert not any(is_quantised for key, is_quantised in kinds.items() if ".gate." in key or ".router." in key)
    reference = new_model(name).to(place)
    for own, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        theirs.data.copy_(own)
    torch.testing.assert_close(logits(model), logits(reference))
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    other = swap_linears(new_model(name, seed=1).to(place), weights="int8")
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))


def test_a_model_of_experts_shrinks():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 32, "num_local_experts": 32}
    model = new_model("qwen3_moe", **sizes).bfloat16()
    before = sum(each.nbytes for each in model.parameters())
    assert sum(each.nbytes for each in swap_linears(model, weights="int4").parameters()) < 0.3 * before


def test_skipped_experts_and_other_models_stay_as_they_were():
    model = new_model("mixtral", num_hidden_layers=2)
    twin = transformers.AutoModelForCausalLM.from_config(model.config)
    swap_linears(model, weights="int4", skip="*.1.mlp")
    first, second, *others = (each for whole in (model, twin) for each in whole.modules() if is_experts(each))
    assert is_packed(first.down_proj) and not is_packed(second.down_proj)
    assert all(each.config._experts_implementation != "anygemm" for each in (second, *others))


def test_a_warning_names_the_floats_that_are_left():
    model = torch.nn.Sequential(torch.nn.Conv1d(64, 64, 9), torch.nn.Linear(64, 64))
    with pytest.warns(UserWarning, match=r"90% of the model's bytes are still floats: 90% in \* \(Conv1d\)"):
        swap_linears(model, weights="int4")


def test_gradients_of_a_grouped_product_with_a_bias(random):
    a, b, bias, ends = random(7, 4), random(3, 4, 5), random(3, 5), [2, 2, 6]
    check = lambda a, b, bias: ag.grouped_matmul(a, b, ends, bias=bias)  # noqa: E731
    assert torch.autograd.gradcheck(check, (a, b, bias)) and torch.autograd.gradgradcheck(check, (a, b, bias))
    stack = ag.quantize(b.detach().mT, "int4")
    assert torch.autograd.gradcheck(lambda a, bias: check(a, stack.mT, bias), (a, bias))


def test_a_compiled_grouped_product_has_the_eager_type_and_takes_quantised_experts():
    ends, bias = torch.tensor([1, 2]), torch.full((2, 3), 0.5)
    for a, b in [
        (torch.ones(2, 40, dtype=torch.int32), torch.ones(2, 40, 3, dtype=torch.int32)),
        (torch.randn(2, 40), ag.quantize(torch.randn(2, 3, 40), "int4").mT),
    ]:

        def doubled(a, b=b):
            return ag.grouped_matmul(a, b, ends, bias=bias) * 2

        torch.testing.assert_close(torch.compile(doubled)(a), doubled(a), rtol=0, atol=0)


def test_a_router_stays_floats_and_opens_a_state_in_which_it_was_quantised():
    def block():
        return torch.nn.ModuleDict({"router": torch.nn.Linear(64, 4), "experts": torch.nn.Linear(64, 256)})

    saved, model = block(), swap_linears(block(), weights="int4")
    for part in saved.values():
        swap_linears(part, weights="int4")
    model.load_state_dict(saved.state_dict())
    assert type(model.router.weight) is torch.nn.Parameter and model.router.weight.equal(saved.router.weight)
