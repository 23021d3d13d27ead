"""`torch.compile(backend="anygemm")` against eager mode.

Each test runs on the CPU, on CUDA, and on the CPU with the decisions that a Hopper GPU would get.
"""

import copy
from types import SimpleNamespace

import pytest

from tests.generators.tensor_core.test_generation import H100

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor.custom_graph_pass import CustomGraphPass  # noqa: E402
from torch.nn import functional  # noqa: E402

from anygemm.compiler import fusion, launches, products  # noqa: E402
from anygemm.compiler.backend import backend  # noqa: E402
from anygemm.runtimes.registry import runtime_for  # noqa: E402
from anygemm.torch import swap_linears  # noqa: E402

EXPLAIN = {"anygemm.explain": True}


@pytest.fixture(params=["cpu", "as on hopper", "cuda"])
def target(request, monkeypatch):
    """Says where tensors go. Small products rarely gain, so every launch is given the benefit of the doubt."""
    if request.param == "cuda" and not (torch.cuda.is_available() and runtime_for("cuda").device.capability == 90):
        pytest.skip("no Hopper GPU")
    if request.param == "as on hopper":
        for module in (products, launches):
            monkeypatch.setattr(module, "runtime_for", lambda _: SimpleNamespace(device=H100))
        monkeypatch.setattr(products.GraphProduct, "is_on_hopper", True)
    gain = fusion._gain
    monkeypatch.setattr(
        fusion, "_gain", lambda launch: gain(launch) + (len(launch.products) + bool(launch.softmax)) ** 2 * 1e-4
    )
    torch.manual_seed(0)
    is_cpu = request.param == "cpu"
    device = "cuda" if request.param == "cuda" else "cpu"
    yield SimpleNamespace(
        is_hopper=not is_cpu, to={"device": device, "dtype": torch.float32 if is_cpu else torch.bfloat16}
    )
    launches._planned.cache_clear()
    torch.compiler.reset()


def compiled(function, **keywords):
    return torch.compile(function, backend=backend, options=EXPLAIN, fullgraph=True, **keywords)


def outputs_and_gradients(model, inputs):
    outputs = torch.utils._pytree.tree_leaves(model(*inputs))
    if not torch.is_grad_enabled():
        return outputs
    loss = sum((each.double() * torch.arange(each.shape[-1], device=each.device).cos()).sum() for each in outputs)
    leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    return [*outputs, *torch.autograd.grad(loss, leaves)]


def assert_as_accurate_as_eager(model, fast, *inputs):
    """Compares both with the model in float64."""
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    exact = outputs_and_gradients(copy.deepcopy(model).double(), wide)
    results = outputs_and_gradients(model, inputs), outputs_and_gradients(fast, inputs)
    for truth, eager, ours in zip(exact, *results, strict=True):
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        allowed = 2 * (eager - truth).norm() + max(torch.finfo(ours.dtype).eps, 2e-6) * truth.norm()
        assert (ours - truth).norm() <= allowed


class Layers(nn.Module):
    """Some linear layers, and a function of them and of the inputs."""

    def __init__(self, function, *sizes, bias=True):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(nn.Linear(*each, bias=bias) for each in sizes)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


class Block(nn.Module):
    """A decoder's block, with a mixing of queries, keys and values that stands for attention."""

    def __init__(self, norm, bias):
        super().__init__()
        self.first, self.second = norm(256), norm(256)
        self.q, self.k, self.v, self.o = (nn.Linear(256, width, bias=bias) for width in (256, 64, 64, 256))
        self.gate, self.up, self.down = (nn.Linear(*each, bias=bias) for each in ((256, 512), (256, 512), (512, 256)))
        for each in (*self.first.parameters(), *self.second.parameters()):
            nn.init.normal_(each, 1, 0.3)

    def forward(self, x):
        rows = self.first(x)
        x = x + self.o(self.q(rows).softmax(-1) * (self.k(rows) * self.v(rows)).sum(-1, keepdim=True))
        rows = self.second(x)
        return x + self.down(functional.silu(self.gate(rows)) * self.up(rows))


def test_the_backend_is_found_by_its_name():
    from importlib.metadata import entry_points

    if not entry_points(group="torch_dynamo_backends", name="anygemm"):
        pytest.skip("anygemm is not installed")
    assert torch._dynamo.lookup_backend("anygemm") is backend


def test_an_mlp_trains_with_its_activation_and_its_gradient_fused(target, capsys):
    model = Layers(lambda up, down, x: x + down(functional.gelu(up(x))), (64, 256), (256, 64)).to(**target.to)
    x = torch.randn(4, 50, 64, **target.to, requires_grad=True)
    assert_as_accurate_as_eager(model, compiled(model), x)
    forward, backward = capsys.readouterr().err.split("anygemm: ")[1:]
    assert "an epilogue of add\n" in forward and "erf" in backward
    assert ("erf" in forward and "a second result" in forward) == target.is_hopper


FUNCTIONS = {
    "tanh gelu": lambda y, x, row, column: functional.gelu(y, approximate="tanh"),
    "broadcasts": lambda y, x, row, column: (y * row - column) / (x.abs() + 1),
    "choices": lambda y, x, row, column: torch.where((y > x + 99) | (x < 0), y.clamp(-1, 1), 0.5) + (x > 0) * y,
    "powers": lambda y, x, row, column: (y**2 + 1).rsqrt() + (1 - y.sigmoid()) ** 3,
    "a part of the rows": lambda y, x, row, column: y.relu() + x[0],
    "two uses": lambda y, x, row, column: (y.exp() * x, y.tanh().view(-1), y),
    "a copy": lambda y, x, row, column: (y, y.clone(), y.float()),
    "used before its operand": lambda y, x, row, column: y * y.sum(-1, keepdim=True) + y.softmax(-1),
    "transposed": lambda y, x, row, column: y.transpose(0, 1).sin() * x.transpose(0, 1),
    "keywords": lambda y, x, row, column: torch.add(y, x, alpha=3) + y.masked_fill(x > 0, -torch.inf).exp(),
}


@torch.no_grad()
def test_element_wise_functions(target, capsys):
    def every(*arguments):
        *layers, x, row, column = arguments
        return [function(layer(x), x, row, column) for layer, function in zip(layers, FUNCTIONS.values(), strict=True)]

    model = Layers(every, *[(40, 40)] * len(FUNCTIONS)).to(**target.to)
    inputs = [torch.randn(shape, **target.to) for shape in ((3, 7, 40), (3, 7, 1), (40,))]
    fast = compiled(model)
    assert_as_accurate_as_eager(model, fast, *inputs)
    report = capsys.readouterr().err
    assert all(name in report for name in ("tanh", "divide", "where", "raise_to")), report
    same, cloned, _ = fast(*inputs)[list(FUNCTIONS).index("a copy")]
    assert same.data_ptr() != cloned.data_ptr()


@torch.no_grad()
@pytest.mark.parametrize(
    ("norm", "bias", "weights"), [(nn.RMSNorm, False, "int4"), (nn.LayerNorm, True, None)], ids=["rms", "layer"]
)
def test_decoding_merges_products_and_folds_norms(target, norm, bias, weights, capsys):
    model = nn.Sequential(Block(norm, bias), Block(norm, bias)).to(**target.to)
    model = swap_linears(model, weights=weights) if weights else model
    assert_as_accurate_as_eager(model, compiled(model), torch.randn(2, 1, 256, **target.to))
    report = capsys.readouterr().err
    for words in (f"{norm.__name__} before it", "2 more of the same input", "its gate's other product"):
        assert (words in report) == target.is_hopper, report


def test_dynamic_shapes_compile_once(target, capsys):
    model = Block(nn.RMSNorm, False).to(**target.to)
    fast = compiled(model, dynamic=True)
    for shape in ((3, 5, 256), (2, 37, 256)):
        assert_as_accurate_as_eager(model, fast, torch.randn(shape, **target.to, requires_grad=True))
    report = capsys.readouterr().err
    assert report.count("anygemm: ") == 2 and "an epilogue" in report


@torch._inductor.config.patch(shape_padding=False)  # for so small a product, Inductor would decide that by timing
def test_a_cross_entropy_over_an_odd_vocabulary(target, capsys):
    def loss(head, x, labels):
        return functional.cross_entropy(head(x).flatten(0, 1).float(), labels).view(1)

    model = Layers(loss, (64, 1237), bias=False).to(**target.to)
    x, labels = torch.randn(2, 24, 64, **target.to, requires_grad=True), torch.arange(48, device=target.to["device"])
    assert_as_accurate_as_eager(model, compiled(model), x, labels)
    assert ("the sums of its softmax, in padded rows" in capsys.readouterr().err) == target.is_hopper


@torch.no_grad()
def test_an_input_that_the_graph_overwrites_is_read_first(target):
    def step(layer, x, total):
        before = layer(x) * total
        total.add_(1)
        return before + layer(x + 1) * total

    model = Layers(step, (32, 32)).to(**target.to)
    x, ours, theirs = torch.randn(8, 32, **target.to), *torch.ones(2, 8, 32, **target.to)
    torch.testing.assert_close(compiled(model)(x, ours.clone()), model(x, theirs), rtol=0.02, atol=0.03)


@torch.library.custom_op("anygemm_tests::scale_both", mutates_args=["first", "second"])
def scale_both(first: torch.Tensor, second: torch.Tensor) -> None:
    first.mul_(2)
    second.mul_(3)


@torch.no_grad()
def test_what_a_rewrite_must_not_disturb(target):
    def function(x, weights, odd):
        query, key, bits, plain, rounded = (functional.linear(x, each) for each in weights)
        scale_both(query, key)
        wide = functional.linear(x, odd)
        scale_both(wide[:, :5], wide[:, 7:9])
        return {
            "mutated": query + key + wide[:, :64],
            "viewed as bits": bits.view(torch.uint8)[:, 1 :: x.itemsize].amax() * 0 + plain,
            "compared after rounding": (rounded == rounded.amax(1, keepdim=True)).sum(1),
            "a lossy cast": functional.linear(functional.rms_norm(x, [64]).to(torch.int8).to(x.dtype), weights[0]),
        }

    x, odd, *weights = (torch.randn(rows, 64, **target.to) for rows in (2, 1237, *[64] * 5))
    inputs = x.sign() * 3 + (x > 1), weights, odd
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs), rtol=0.02, atol=1)


@torch.no_grad()
def test_a_number_is_compared_in_the_tensors_type(target, capsys):
    def function(x, weight, mask):
        return torch.where(mask == 0.1, 0, x @ weight)

    x, weight = torch.ones(2, 64, 64, **target.to)
    assert not compiled(function)(x, weight, torch.full_like(x, 0.1)).any()
    assert "equal" in capsys.readouterr().err


def test_cuda_graphs_replay_training_and_decoding(target):
    if target.to["device"] != "cuda":
        pytest.skip("only CUDA has such graphs")
    model = nn.Sequential(Block(nn.RMSNorm, False), Block(nn.LayerNorm, True)).to(**target.to)
    packed = swap_linears(copy.deepcopy(model), weights="int4")
    torch._dynamo.utils.counters.clear()
    for each, rows, learns in ((model, 200, True), (packed, 1, False)):
        fast = torch.compile(each, backend=backend, mode="reduce-overhead", dynamic=False)
        for _ in range(4):
            with torch.set_grad_enabled(learns):
                assert_as_accurate_as_eager(each, fast, torch.randn(rows, 256, **target.to, requires_grad=learns))
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert manager.roots and not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_checkpointed_product_is_not_saved(target):
    from torch.utils.checkpoint import checkpoint

    def function(up, down, x):
        return checkpoint(lambda x: down(up(x).tanh()).tanh(), x, use_reentrant=False)

    model, saved = Layers(function, (64, 200), (200, 64)).to(**target.to), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        compiled(model)(torch.randn(8, 64, **target.to, requires_grad=True))
    assert (8, 64) in saved and (8, 200) not in saved


@torch.no_grad()
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_stride_that_depends_on_data(capsys):
    def function(weight, count):
        torch._check((width := count.item()) >= 64)
        return functional.linear(weight.new_ones(8, width).cumsum(1)[:, :64], weight)

    inputs = torch.ones(3, 64), torch.tensor(70)
    assert torch.equal(compiled(function)(*inputs), function(*inputs))
    assert "depend on a tensor's values" in capsys.readouterr().err


@torch.no_grad()
def test_attention_on_the_cpu(monkeypatch, capsys):
    from anygemm.takeover import rules

    monkeypatch.setattr(rules, "torch_attention", lambda *_: rules.THIN_FLOAT)

    def attention(x, mask):
        query, key, value = x.transpose(2, 3)
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2) + 1

    model = Layers(attention)
    fast, inputs = compiled(model), (torch.randn(3, 2, 40, 4, 16), torch.rand(2, 1, 1, 40) > 0.3)
    assert_as_accurate_as_eager(model, fast, *inputs)
    with torch.profiler.profile() as profile:
        fast(*inputs)
    assert [event.name for event in profile.events() if "attention" in event.name] == ["anygemm::attention"]
    assert "attention for [2, 4, 40, 16]: taken" in capsys.readouterr().err


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize(
    ("shared", "tokens", "mask_heads", "axis", "dynamic", "changes"),
    [
        (2, 1, 1, 2, False, ("no copies", "stacked")),
        (1, 1, 1, 2, True, ("no copies", "stacked")),
        (2, 5, 1, 2, True, ("no copies",)),
        (2, 1, 6, 2, False, ("no copies",)),
        (2, 1, None, 2, False, ("no copies",)),  # causal
        (2, 1, 1, 1, False, ()),  # the heads are tiled, and not grouped
    ],
)
@torch.no_grad()
def test_grouped_heads_are_not_copied(monkeypatch, capsys, is_ours, shared, tokens, mask_heads, axis, dynamic, changes):
    from anygemm.compiler import attention
    from anygemm.takeover import rules

    monkeypatch.setattr(attention, "_ruling", lambda **_: rules.Ruling(is_ours, "a test"))

    def step(query, cache, new, mask):
        cache[:, :, :, -1] = new
        sizes = [6 // shared if each == axis else -1 for each in range(5)]
        key, value = (each.unsqueeze(axis).expand(sizes).flatten(1, 2) for each in cache)
        options = {"attn_mask": mask} if mask_heads else {"is_causal": True}
        return functional.scaled_dot_product_attention(query.transpose(1, 2), key, value, **options)

    torch.compiler.reset()
    query, cache, new = torch.randn(3, tokens, 6, 16), torch.randn(2, 3, shared, 20, 16), torch.randn(2, 3, shared, 16)
    mask = torch.rand(3, mask_heads or 1, tokens, 20) > 0.3
    found = compiled(step, dynamic=dynamic)(query, cache.clone(), new, mask)
    torch.testing.assert_close(found, step(query, cache, new, mask))
    report = capsys.readouterr().err
    assert tuple(each for each in ("no copies", "stacked") if each in report) == changes


@torch.no_grad()
def test_generated_python_goes_past_the_dispatcher_and_gets_the_operators_bits(target, monkeypatch):
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN
    from torch._inductor.utils import run_and_get_code

    model = Layers(lambda layer, x: ((y := layer(x)).relu(), y), (64, 256)).to(**target.to)
    x = torch.randn(200, 64, **target.to)
    direct, [code] = run_and_get_code(compiled(model), x)
    assert "= extern_kernels.anygemm_fused" in code and "= torch.ops.anygemm" not in code
    for overload in ("default", "several"):
        monkeypatch.delitem(CUSTOM_EXTERN_KERNEL_CODEGEN, f"torch.ops.anygemm.fused.{overload}")
    dispatched, [code] = run_and_get_code(compiled(model), x)
    assert "= torch.ops.anygemm" in code and all(map(torch.equal, direct, dispatched))


def test_a_graph_with_nothing_to_gain_is_inductors_own(capsys):
    from torch._inductor.utils import run_and_get_code

    def function(x):
        return (x @ x).relu(), x.double() @ x.double(), x[None].expand(2, 4, 4) @ torch.stack([x, -x])

    x, calls = torch.randn(4, 4), []
    for fast in (compiled(function), torch.compile(function)):
        [code] = run_and_get_code(fast, x)[1]
        calls.append(
            code[code.index("def call(") : code.index("def get_args" if "def get_args" in code else "def bench")]
        )
    assert calls[0] == calls[1]
    report = capsys.readouterr().err
    assert all(words in report for words in ("no gain is expected", "not in float32", "a batch of products"))


def test_options_reach_inductor_and_a_users_pass_still_runs():
    seen = []

    class Watcher(CustomGraphPass):
        def __call__(self, graph):
            seen.append(torch._inductor.config.triton.cudagraphs)

        def uuid(self):
            return None

    x = torch.ones(2)
    with torch._inductor.config.patch(post_grad_custom_pre_pass=Watcher()):
        torch.compile(lambda x: x + 1, backend=backend)(x)
        torch.compile(lambda x: 1 + x, backend=backend, mode="reduce-overhead")(x)
    assert seen == [False, True]
    with pytest.raises(Exception, match="Unexpected optimization option"):
        torch.compile(lambda x: x * 2, backend=backend, options={"anygemm.explian": True})(x)
