import subprocess
import sys
import types

import numpy as np
import pytest

import anygemm as ag
from tests.support import require
from tests.support.cpu import run_python

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def model(x, weight, bias, experts, offsets):
    hidden = ag.gemm(x, weight.T, bias=bias, alpha=0.5, activation="silu", batch_invariant=True)
    return ag.matmul(ag.grouped_matmul(hidden, experts, offsets), weight, dtype="float64")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_forward_and_backward_match_eager(random, place, backend):
    inputs = random(6, 4), random(3, 4), random(3), random(2, 3, 3)
    offsets = torch.tensor([2, 5], device=place)
    results = [function(*inputs, offsets) for function in (compiled(model, backend), model)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in results))


def test_one_graph_serves_every_number_of_rows(random):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    function = compiled(lambda x, w: ag.matmul(x, w), backend, dynamic=True)
    weight = random(4, 3, grad=False)
    for rows in (5, 6, 9):
        x = random(2, rows, 4, grad=False)
        assert_close(function(x, weight), x @ weight)
    (graph,) = graphs
    assert "anygemm.gemm" in graph.code


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    script = """if True:
        import torch, anygemm
        x = torch.ones(2, 2)
        print(torch.compile(lambda x: anygemm.matmul(x, x), fullgraph=True, backend="eager")(x).sum().item())
    """
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True).stdout == "8.0\n"


@pytest.mark.parametrize(
    ("dtype", "arguments"),
    [
        (torch.int8, {}),
        (torch.int8, {"dtype": np.int32}),
        (torch.int8, {"alpha": 0.5}),
        (torch.float8_e4m3fn, {}),
        (torch.float16, {"activation": "relu"}),
    ],
)
@pytest.mark.parametrize("shapes", [((2, 1, 3, 4), (5, 4, 2)), ((4,), (5, 4, 2)), ((3, 4), (4,))])
def test_the_compiler_knows_the_result(place, dtype, arguments, shapes):
    def call(a, b):
        result = ag.gemm(a, b, **arguments)
        return result, (result.dtype, result.shape, result.stride())

    a, b = (torch.ones(shape, device=place).to(dtype) for shape in shapes)
    assert compiled(call, "eager")(a, b)[1] == call(a, b)[1]


def test_out_and_autocast(random, place):
    def call(x, c):
        ag.gemm(x, x, c, out=c)
        with torch.autocast(place, torch.bfloat16):
            return ag.matmul(x, c)

    x = random(4, 4, dtype=torch.float32, grad=False)
    first, second = x.clone(), x.clone()
    assert torch.equal(compiled(call)(x, first), call(x, second))
    assert torch.equal(first, second)


def test_epilogues_defined_in_the_compiled_function(random):
    def call(x, gate):
        hidden = ag.gemm(x, x, epilogue=lambda v, g, s: v / (1 + np.exp(-v)) * g * s, operands=(gate, 2.5))
        return ag.gemm(hidden, x, epilogue=lambda v: np.maximum(v, 0))

    inputs = random(4, 4, grad=False), random(4, 4, grad=False)
    assert torch.equal(compiled(call)(*inputs), call(*inputs))


def test_a_compiled_epilogue_is_never_stale(random):
    def times(factor):
        return lambda value: value * factor[0]

    x, factor = random(3, 3, grad=False), [2]
    function, first = compiled(lambda x, epilogue: ag.gemm(x, x, epilogue=epilogue)), times(factor)
    assert_close(function(x, first), x @ x * 2)
    assert_close(function(x, times([3])), x @ x * 3)
    factor[0] = 4
    assert_close(function(x, first), x @ x * 4)


def test_an_inline_epilogue_cannot_capture_what_the_compiler_does_not_watch(random):
    function = compiled(lambda x, inner: ag.gemm(x, x, epilogue=lambda value: inner(value)))
    with pytest.raises(Exception, match="may capture only numbers"):
        function(random(3, 3, grad=False), lambda value: value + 1)


class Square(torch.nn.Module):
    def forward(self, x):
        return ag.matmul(x, x)


@pytest.mark.parametrize(
    "record", [lambda x: torch.export.export(Square(), (x,)).module(), make_fx(Square())], ids=["export", "make_fx"]
)
def test_other_tracers_record_the_product(random, record):
    recorded, x = record(random(3, 3, grad=False)), random(3, 3, grad=False)
    assert_close(recorded(x), x @ x)


def test_a_graph_whose_epilogue_is_in_another_process_says_so(tmp_path):
    class Doubled(torch.nn.Module):
        def forward(self, x):
            return ag.gemm(x, x, epilogue=lambda value: value * 2)

    torch.export.save(torch.export.export(Doubled(), (torch.ones(4, 4),)), path := tmp_path / "graph.pt2")
    with pytest.raises(RuntimeError, match=r"ValueError: .*epilogue function of the process that made it"):
        run_python(
            f"torch.export.load({str(path)!r}).module()(torch.ones(4, 4))", imports="import torch, anygemm.torch"
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_fails_rather_than_record_a_constant(random):
    with pytest.raises(RuntimeError, match="unsupported"):
        torch.jit.trace(Square(), random(3, 3, grad=False))


def test_a_mismatch_is_reported_while_compiling(random):
    with pytest.raises(Exception, match="mismatch in the summed dimension"):
        compiled(lambda x: ag.matmul(x, x))(random(5, 4))


def test_gradients_when_every_term_is_a_tensor(random):
    def call(x, alpha, beta):
        return ag.gemm(x, x, x, alpha=alpha, beta=beta).square().sum()

    inputs = random(3, 3), random(), random()
    assert_close(*(torch.autograd.grad(function(*inputs), inputs) for function in (compiled(call), call)))


def test_compiling_does_not_depend_on_what_is_imported(random):
    """The compiler walks through any dictionary that it is shown, and fails if an import changes it meanwhile."""
    inputs = random(6, 4), random(3, 4), random(3), random(2, 3, 3), torch.tensor([2, 5], device=random(1).device)
    guards = torch._dynamo.explain(lambda *inputs: ag.einsum("ij,ij", model(*inputs), inputs[0]))(*inputs).out_guards
    assert guards and not [guard.name for guard in guards if ".modules" in guard.name]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_backward_pass_sees_what_the_epilogue_read_in_its_forward_pass(random, backend):
    state = types.SimpleNamespace(scale=2, squares=False)

    def epilogue(y, gate, shift):
        return (y * y if state.squares else y) * state.scale * gate + shift

    inputs, passes = (random(3, 3), random(3, 3)), []
    function = compiled(lambda x, gate: ag.gemm(x, x, epilogue=epilogue, operands=(gate, 1.5)), backend)
    for state.scale, state.squares in [(2, False), (5, False), (0.25, True)]:
        passes.append((function(*inputs), epilogue(inputs[0] @ inputs[0], inputs[1], 1.5)))
    state.scale, state.squares = 7, False
    for results in passes:
        assert_close(*((y, *torch.autograd.grad(y.square().sum(), inputs)) for y in results))


def test_a_second_derivative_sees_it_too(random):
    x, scale = random(3, 3), [2.0]
    with FlopCounterMode(display=False):  # under which a call is an operator, as if compiled
        result = ag.gemm(x, x, epilogue=lambda y: y**3 * scale[0])
    scale[0] = 5.0
    firsts = [torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y in (result, (x @ x) ** 3 * 2)]
    assert_close(*((first, *torch.autograd.grad(first.square().sum(), x)) for first in firsts))


def test_a_cuda_graph_does_not_replay_an_epilogues_old_numbers():
    require("cuda")
    x, scale = torch.ones(8, 8, device="cuda"), [0]

    def epilogue(y):
        return y * scale[0]

    function = compiled(lambda x: ag.gemm(x + 1, x, epilogue=epilogue) + 1, "inductor", mode="reduce-overhead")
    for scale[0] in range(1, 6):
        assert function(x)[0, 0].item() == 16 * scale[0] + 1


def test_an_old_pytorch_gets_one_message():
    script = """if True:
        import torch, anygemm
        torch.__version__, x = "2.8.0+cpu", torch.ones(2, 2)
        for call in (
            lambda: __import__("anygemm.torch"),
            lambda: anygemm.matmul(x, x.clone().requires_grad_()),
            lambda: torch.compile(lambda x: anygemm.matmul(x, x), fullgraph=True, backend="eager")(x),
        ):
            try:
                call()
            except Exception as error:
                print("needs PyTorch 2.9 or later" in str(error))
        print(anygemm.matmul(x, x).sum().item())
    """
    assert run_python(script).split() == ["True"] * 3 + ["8.0"]
