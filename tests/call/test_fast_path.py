"""A product that generated code runs from start to finish must be indistinguishable from a planned one."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.call import cache
from anygemm.planning import tuning
from anygemm.runtimes.registry import runtime_for
from tests.support import Guarded, random_values, require, small_integers


@pytest.fixture
def plans_made(monkeypatch):
    made, new_plan = [], cache._new_plan
    cache.forget_plans()
    monkeypatch.setattr(cache, "_new_plan", lambda *call: made.append(call) or new_plan(*call))
    return made


def bits(result):
    return type(result), result.dtype, result.shape, result.tobytes()


def laid_out(shape, dtype, layout, seed):
    if layout == "shared" and len(shape) > 2:
        return np.broadcast_to(random_values(shape[-2:], dtype, seed), shape)
    if layout == "columns" and len(shape) > 1:
        return random_values((*shape[:-2], *shape[:-3:-1]), dtype, seed).mT
    if layout == "strided":
        return random_values((*shape[:-1], 2 * shape[-1]), dtype, seed)[..., ::-2]
    return random_values(shape, dtype, seed)


@st.composite
def small_calls(draw, dtype):
    m, n, k = (draw(st.sampled_from([1, 1, 2, 3, 7, 16, 17, 33, 64, 130, 257])) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 4), max_size=2))
    shapes = [[*(draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, 2)) :])] for _ in range(2)]
    a_shape = (k,) if draw(st.integers(0, 7)) == 7 else (*shapes[0], m, k)
    b_shape = (k,) if draw(st.integers(0, 7)) == 7 else (*shapes[1], k, n)
    layouts = st.sampled_from(["rows", "columns", "strided", "shared"])
    a, b = laid_out(a_shape, dtype, draw(layouts), 1), laid_out(b_shape, dtype, draw(layouts), 2)
    whole = (a @ b).shape
    if not whole or draw(st.booleans()):
        return a, b, {}
    c_shape = [draw(st.sampled_from([size, 1])) for size in whole[draw(st.integers(0, len(whole) - 1)) :]]
    return a, b, {"c": laid_out(tuple(c_shape), dtype, draw(layouts), 3), "alpha": 3}


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@settings(max_examples=6 * settings().max_examples)
@given(data=st.data())
def test_a_product_has_the_same_bits_with_and_without_a_plan(dtype, data):
    a, b, terms = data.draw(small_calls(dtype))
    result, plan = ag.gemm(a, b, **terms), ag.plan(a, b, **terms)
    assert bits(result) == bits(plan(a, b, **terms))
    np.testing.assert_allclose(result, terms.get("alpha", 1) * (a @ b) + terms.get("c", 0), atol=2e-3)
    if result.ndim:
        out = Guarded(np.zeros_like(result), "cpu")
        assert bits(ag.gemm(a, b, **terms, out=out.array)) == bits(result)
        out.read()


@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16"])
@pytest.mark.parametrize("shapes", [((300, 3, 3), (300, 3, 3)), ((40, 200), (200, 50)), ((60, 90), (90,))])
def test_a_product_that_is_repeated_gets_a_plan_and_keeps_its_bits(plans_made, dtype, shapes):
    a, b = (random_values(shape, dtype) for shape in shapes)
    ag.matmul(a[1:], b[1:] if b.ndim == 3 else b)
    first = ag.matmul(a, b)
    assert len(plans_made) == 1
    for _ in range(20000):
        if len(plans_made) == 1:
            ag.matmul(a, b)
    assert len(plans_made) == 2 and bits(ag.matmul(a, b)) == bits(first)


def test_new_shapes_are_not_planned(plans_made):
    for m, n, k in np.random.default_rng(0).integers(2, 65, (50, 3)):
        for batch in ((), (m,)) if max(n, k) < 20 else ((),):
            a, b = small_integers((*batch, m, k), "float32"), small_integers((*batch, k, n), "float32", 1)
            assert (ag.matmul(a, b) == a @ b).all()
            assert (ag.matmul(a, b, dtype="float64") == a @ b).all()
            assert (ag.gemm(a, b, bias=b[..., :1, :], activation="relu") == np.maximum(a @ b + b[..., :1, :], 0)).all()
    assert len(plans_made) == 3


def test_new_shapes_of_tensors_are_not_planned(plans_made):
    torch = pytest.importorskip("torch")
    from anygemm.torch import Linear

    layer = Linear(40, 24)
    for rows in range(2, 30):
        x = torch.randn(2, rows, 40, requires_grad=True)
        results = layer(x), torch.nn.Linear.forward(layer, x)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, layer.weight)) for y in results))
    assert len(plans_made) == 3


def test_a_tensor_that_cannot_be_read_as_it_stands_is_noticed_after_one_that_can():
    torch = pytest.importorskip("torch")
    z = torch.randn(6, 6, dtype=torch.complex64)
    for x in (z, z.conj(), z.imag, z.conj().imag):
        torch.testing.assert_close(ag.matmul(x, x.resolve_conj().resolve_neg()), x @ x)
    x = torch.ones(7, 6)[1:]
    ag.matmul(x, x)
    x.untyped_storage().resize_(40 * 4)
    with pytest.raises(ValueError, match="no storage"):
        ag.matmul(x, x)


def test_a_bad_call_is_refused_after_a_good_one_of_its_kind():
    x = np.ones((4, 5, 5), np.float32)
    for good, bad, message in [
        ({}, {"b": x[:, 1:]}, "summed dimension"),
        ({}, {"b": x[1:]}, "batch axes"),
        ({"bias": x[0, 0]}, {"bias": x[0, 0, 1:]}, "bias has shape"),
        ({"bias": x[0, 0]}, {"bias": x[None]}, "bias has shape"),
        ({"scale_b": x[0, 0]}, {"scale_b": x[0]}, "scale_b must be"),
        ({"out": x.copy()}, {"out": x[:1].copy()}, "out has"),
        ({"out": x.copy()}, {"out": np.broadcast_to(x.copy(), x.shape)}, "read-only"),
        ({"out": x.copy()}, {"out": np.lib.stride_tricks.as_strided(x.copy(), strides=(0, 20, 4))}, "overlaps itself"),
    ]:
        ag.gemm(x, x, **good)
        with pytest.raises(ValueError, match=message):
            ag.gemm(**{"a": x, "b": x, **bad})


def test_sums_that_need_a_wider_type_only_when_k_is_long_get_it():
    for k in (2, 200):
        a, b = np.full((2, k), -(2**15), np.int16), np.full((k, 2), -(2**15), np.int16)
        assert (ag.gemm(a, b, alpha=0.5) == k * 2**29).all()
    for k in (2, 257):
        a, b = np.full((2, k), -(2**15), np.int16), np.full((k, 2), 255, np.uint8)
        assert (ag.gemm(a, b, alpha=0.5, dtype="float64") == -k * 255 * 2**14).all()


def test_a_tuned_kernel_is_not_bypassed(plans_made, tmp_path, monkeypatch):
    a, b = random_values((20, 60), "float32"), random_values((20, 60), "float32", 1).T
    problem, kernel = ag.plan(a, b)._planned.product.problem, ag.plan(a, b, kernel="cpu.dot").kernel
    untuned = ag.matmul(a, b)
    monkeypatch.setattr(tuning, "user_path", lambda: tmp_path / "tuning.jsonl")
    device = tuning.device_key(runtime_for("cpu").device)
    tuning.append(tuning.user_path(), [tuning.Entry(device, tuning.problem_key(problem), kernel)])
    cache.forget_plans()
    assert bits(ag.matmul(a, b)) == bits(ag.matmul(a, b)) == bits(ag.matmul(a, b, kernel=kernel)) != bits(untuned)
    cache.forget_plans()


@pytest.mark.parametrize("shapes", [((4, 4), (4, 4)), ((9,), (9,)), ((30, 3, 3), (3,)), ((200, 300), (300, 100))])
@pytest.mark.parametrize("dtype", ["float32", ">f8", "int16"])
def test_a_repeat_runs_no_python_but_the_function_that_was_called(shapes, dtype):
    a, b = (random_values(shape, dtype) for shape in shapes)
    first, a, b, called = ag.matmul(a, b), a.copy(), b.copy(), []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    again = ag.matmul(a, b)
    sys.setprofile(None)
    assert "matmul" in called and "run" not in called
    assert type(again) is type(a @ b) and bits(again) == bits(first)


def test_types_strides_and_subclasses_are_told_apart():
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    for a in [x, x.T, x[::-1], x.view(np.int32), x.astype(">f4"), x[None], np.ma.array(x), x.tolist()] * 2:
        result, expected = ag.matmul(a, x), np.matmul(a, x)
        assert (type(result), result.dtype, result.shape) == (type(expected), expected.dtype, expected.shape)
        np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("size", [50, 300])
def test_a_remembered_out_is_still_checked(plans_made, size):
    x, out = np.ones((size, size)), np.empty((size, size))
    assert ag.matmul(x, x, out) is out
    cache.plans.clear()
    assert ag.matmul(x, x, out) is out and len(plans_made) == 1
    assert (ag.matmul(x, x, x) == size).all()
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ag.matmul(x, x, out)


def test_an_operand_that_partly_overlaps_a_remembered_out_is_noticed():
    x, memory = np.ones((50, 50)), np.ones((51, 50))
    assert ag.matmul(x, x, memory[1:]).base is memory
    for _ in range(2):
        memory[:] = np.arange(51)[:, None]
        assert (ag.gemm(x, x, memory[:-1], out=memory[1:])[:, 0] == 50 + np.arange(50)).all()


def test_no_reference_is_leaked_or_lost():
    x, vector, out, large = np.ones((3, 3)), np.ones(3), np.empty((3, 3)), np.ones((8, 300))
    cache.forget_plans()

    def products():
        out[:] = 1
        ag.matmul(x, x), ag.matmul(x, x, out), ag.matmul(vector, vector), ag.matmul(out, x, out)
        ag.gemm(x, x, alpha=2.0), ag.matmul(large, large.T)

    def counts():
        entries = list(cache.fast_calls.values())
        return [sys.getrefcount(each) for each in (x, vector, out, x.dtype, *entries, *(e.launch for e in entries))]

    for _ in range(2500):  # which fills Python's lists of free objects
        products()
    before, blocks = counts(), sys.getallocatedblocks()
    for _ in range(200):
        products()
    assert counts() == before and sys.getallocatedblocks() < blocks + 100
    result, fresh = ag.matmul(x, x), np.empty(1)
    assert sys.getrefcount(result) == sys.getrefcount(fresh)


def test_the_table_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 5)
    for size in range(300, 310):
        assert ag.matmul(np.ones(size), np.ones(size)) == size
    assert len(cache.fast_calls) == 5


def test_a_repeated_call_on_cuda_keeps_its_bits_its_stream_and_its_numbers(plans_made):
    torch = pytest.importorskip("torch")
    require("cuda")
    for dtype, (m, n, k) in [(torch.bfloat16, (200, 264, 128)), (torch.float32, (9, 33, 70)), (torch.int32, (64,) * 3)]:
        with torch.cuda.stream(torch.cuda.Stream()):
            kept = []
            for turn in range(2, 7):
                a, b, bias = (torch.full(s, turn, dtype=dtype, device="cuda") for s in ((m, k), (k, n), (n,)))
                torch.cuda._sleep(10**6)
                a -= 1
                if turn > 4:
                    cache.plans.clear()  # only generated code knows the call now
                kept += [a, b, result := ag.gemm(a, b, bias=bias, alpha=turn)]
                assert (result == torch.tensor(turn * (k * turn * (turn - 1) + 1)).to(dtype).item()).all()
    assert len(plans_made) == 3
