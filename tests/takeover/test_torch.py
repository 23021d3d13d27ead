"""With the switch on, PyTorch's calls give what they gave without it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import anygemm as ag
from anygemm.runtimes.cpu.threads import thread_count

torch = pytest.importorskip("torch")

from anygemm.takeover import torch_calls  # noqa: E402

SHAPES = {
    "mm": [(5, 7), (7, 3)],
    "addmm": [(3,), (5, 7), (7, 3)],
    "bmm": [(2, 5, 7), (2, 7, 3)],
    "baddbmm": [(), (2, 5, 7), (2, 7, 3)],
}


def whole(place, dtype, *shape):
    return torch.randint(0, 3, shape, generator=torch.Generator().manual_seed(len(shape))).to(place, dtype)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_results_and_gradients(greedy, place, name, dtype):
    tensors = [whole(place, dtype, *shape).requires_grad_() for shape in SHAPES[name]]
    factors = {"alpha": 2, "beta": 0.5} if len(tensors) == 3 else {}

    def step():
        result = getattr(torch, name)(*tensors, **factors)
        return result, *torch.autograd.grad(result, tensors, torch.ones_like(result))

    expected = step()
    with ag.accelerate() as run:
        torch.testing.assert_close(step(), expected, rtol=0, atol=0, check_stride=True)
    assert (run.taken, run.left) == (3, 0)


def test_autocast_and_inference_mode(greedy, place, run):
    layer = torch.nn.Linear(8, 4, device=place)
    with torch.inference_mode(), torch.autocast(place, torch.bfloat16):
        result = layer(torch.zeros(3, 2, 8, device=place))
    assert result.is_inference() and run.taken == 1
    torch.testing.assert_close(result, layer.bias.bfloat16().expand(3, 2, 4))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int32, torch.int64])
def test_types_that_pytorch_refuses_work(place, run, dtype):
    c, a = whole(place, dtype, 4), whole(place, dtype, 4, 4)
    exact = a.cpu().double() @ a.cpu().double()
    assert (a @ a).cpu().equal(exact.to(dtype)) and (a[None] @ a[None])[0].cpu().equal(exact.to(dtype))
    assert torch.addmm(c, a, a).cpu().equal((exact + c.cpu().double()).to(dtype))
    assert (a[:, :0] @ a[:0]).cpu().equal(torch.zeros(4, 4, dtype=dtype))


@pytest.mark.parametrize(
    "call",
    [
        lambda a: torch.mm(a, a[1:]),
        lambda a: torch.mm(a, a.double()),
        lambda a: torch.mm(a[None], a),
        lambda a: torch.bmm(a.expand(2, -1, -1), a[None]),
        lambda a: torch.addmm(a[1:], a, a),
        lambda a: torch.addmm(a[1:], a, a, beta=0),
        lambda a: torch.addmm(a.expand(2, -1, -1), a, a),
        lambda a: torch.addmm(a.double(), a, a),
        lambda a: torch.addmm(a, a, a, alpha=1j),
    ],
)
@pytest.mark.parametrize("is_taken", [False, True])
def test_errors_are_pytorchs(request, call, is_taken):
    a = torch.ones(150, 150)
    with pytest.raises(RuntimeError) as expected:
        call(a)
    if is_taken:
        request.getfixturevalue("greedy")
    with ag.accelerate(), pytest.raises(RuntimeError) as found:
        call(a)
    assert str(found.value) == str(expected.value)


def test_a_call_that_is_left_keeps_its_bits(place):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(150, 150, device=place), torch.randn(150, 150, device=place)
    expected = layer(x), layer(x[:5, :])
    with ag.accelerate() as run:
        assert all(map(torch.equal, (layer(x), layer(x[:5, :])), expected))
    assert (run.taken, run.left) == (0, 2) and "float32[150, 150]" in str(run)


def test_tf32_follows_pytorchs_switch(greedy, place, run, request):
    x = torch.full((512, 512), 1 + 2**-20, device=place)
    assert (torch.eye(512, device=place) @ x).equal(x)
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    assert (torch.eye(512, device=place) @ x).equal(x) == (place == "cpu")
    assert run.taken == 2


def test_the_thread_count_follows_pytorchs(greedy, run, monkeypatch):
    seen, before, launch = [], torch.get_num_threads(), torch_calls.dispatch.run
    monkeypatch.setattr(torch_calls.dispatch, "run", lambda *call: seen.append(thread_count()) or launch(*call))
    torch.set_num_threads(1)
    try:
        torch.ones(9, 9) @ torch.ones(9, 9)
    finally:
        torch.set_num_threads(before)
    assert set(seen) == {1}


def test_a_long_call_that_is_left_lets_other_threads_run(monkeypatch):
    """Only PyTorch's public function releases the GIL."""
    seen, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *tensors, **out: seen.append(list(out)) or mm(*tensors, **out))
    with ag.accelerate(), ThreadPoolExecutor() as pool:
        pool.submit(torch.matmul, torch.ones(150, 150), torch.ones(150, 150))
    assert seen[-1] == ["out"]


def test_compiled_functions_run(greedy, run):
    a = whole("cpu", torch.float32, 6, 6)
    assert torch.compile(lambda x: print(end="") or x @ x, backend="eager")(a).equal((a[:, :, None] * a).sum(1))
    assert run.taken == 1


def test_stopping_puts_the_kernels_back():
    before = torch._C._dispatch_dump("aten::addmm")
    with ag.accelerate():
        assert torch._C._dispatch_dump("aten::addmm") != before
    assert torch._C._dispatch_dump("aten::addmm") == before


def test_switching_while_other_threads_multiply():
    a, done = torch.ones(64, 64, dtype=torch.int64), threading.Event()

    def stays_right(x):
        return all((x @ x).sum() == 64**3 for _ in iter(done.is_set, True))

    futures = [ThreadPoolExecutor().submit(stays_right, x) for x in (a, a.float(), a.numpy())]
    try:
        for _ in range(20):
            with ag.accelerate():
                assert (a @ a).sum() == 64**3
    finally:
        done.set()
    assert all(future.result() for future in futures)


def test_unaligned_products_on_hopper_are_taken_and_can_be_captured(run):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
    a, b = torch.ones(4096, 256, dtype=torch.bfloat16, device="cuda"), torch.ones(5001, 256).to("cuda", torch.bfloat16)
    a @ b.T, a @ b[:5000].T
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = a @ b.T
    a *= 2
    graph.replay()
    assert (result == 512).all() and (run.taken, run.left) == (2, 1) and "unaligned" in str(run)
