"""`gemm(reduce=...)` gives what reducing the stored product would."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.ops.reduce.operation import REDUCTIONS
from anygemm.support.dtypes import BFLOAT16
from tests.support import Guarded, on, random_values, require, small_integers
from tests.support.quantised import weights_of


def assert_reduced(result, values, op, tolerance=1e-5):
    """`values` are exact, so only an order of summation may show."""
    wide = values.astype(complex if values.dtype.kind == "c" else float)
    with np.errstate(all="ignore"):
        expected = np.logaddexp.reduce(wide, -1) if op == "logsumexp" else getattr(wide, op)(-1)
    if op == "logsumexp":
        np.testing.assert_allclose(np.asarray(result, float), expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(np.asarray(result), expected)
    assert np.shape(result) == expected.shape


def factors(m, n, k, dtype="f4"):
    return small_integers((m, k), dtype, 1), small_integers((k, n), dtype, 2)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_each_operation_inside_guards(device, op):
    for m, n, k in ((70, 1100, 40), (3, 9001, 8)):
        (a, b), bias = factors(m, n, k), small_integers(n, "f4")
        out = Guarded(np.zeros(m, "i4" if "arg" in op else "f4"), device, poisoned=True)
        ag.gemm(*on(device, a, b), bias=ag.to_device(bias, device), reduce=op, out=out.array)
        assert_reduced(out.read(), a @ b + bias, op)


@pytest.mark.parametrize("op", ["sum", "argmax", "logsumexp"])
@pytest.mark.parametrize("kernel", ["cpu.blocked", "cpu.dot", "cpu.axpy", "cpu.naive", "cuda.wgmma", "cuda.mma"])
def test_segment_edges_of_each_kernel(kernel, op):
    device = require(kernel.partition(".")[0])
    if kernel not in map(str, ag.kernels(device)):
        pytest.skip(f"this GPU has no {kernel}")
    for m, n in ((1, 1), (5, 15), (17, 255), (65, 257), (200, 1024), (300, 3001)):
        a, b = factors(m, n, 72, BFLOAT16)
        plan = ag.plan(*(arrays := on(device, a, b)), reduce=op, kernel=kernel, dtype="f4")
        assert_reduced(plan(*arrays), a.astype("f4") @ b.astype("f4"), op)


@pytest.mark.parametrize("op", ["argmax", "logsumexp"])
def test_few_rows_whose_quickest_kernel_stores_no_records(op):
    a, b = factors(16, 3001, 600)
    plan = ag.plan(a, b := np.asfortranarray(b), reduce=op)
    assert_reduced(plan(a, b), a @ b, op)


@given(data=st.data())
def test_shapes_batches_and_types(data):
    m, n, k = data.draw(st.integers(0, 9)), data.draw(st.integers(1, 600)), data.draw(st.integers(0, 20))
    dtype, op = data.draw(st.sampled_from([("f4", "argmin"), ("f4", "sum"), ("f8", "argmax"), ("i8", "min")]))
    a_shape = data.draw(st.sampled_from([(m, k), (k,), (2, m, k), (3, 1, 2, m, k)]))
    b_shape = data.draw(st.sampled_from([(k, n), (2, k, n), (2, 1, k, n)] + [(k,)] * (len(a_shape) > 1 and m > 0)))
    a, b = small_integers(a_shape, dtype, 1), small_integers(b_shape, dtype, 2)
    b = Guarded(b, layout=data.draw(st.sampled_from(["row", "col"]))).host if b.ndim > 1 else b
    assert_reduced(ag.gemm(a, b, reduce=op, memory=data.draw(st.sampled_from([None, None, 20_000]))), a @ b, op)


@pytest.mark.parametrize("op", ["argmin", "logsumexp", "max"])
def test_blocks_within_a_budget(device, op):
    a, b = factors(40, 5000, 24)
    for arrays, memory in (((a, b), None), ((a, b), 60_000), (on(device, a, b), 6000)):
        plan = ag.plan(*arrays, reduce=op, device=device, memory=memory)
        assert_reduced(plan(*arrays), a @ b, op)
    assert plan.workspace <= 6000 or device == "cpu"


def test_the_product_is_never_held(device):
    a, b = on(device, np.zeros((40_000, 8), "f4"), np.zeros((8, 100_000), "f4"))
    assert ag.plan(a, b, reduce="argmax").workspace < 280 << 20


@pytest.mark.parametrize("op", REDUCTIONS)
def test_special_values(device, op):
    c = np.zeros((6, 700), "f4")
    c[0, [300, 650]], c[1, 699], c[5, [9, 400]] = np.nan, np.inf, 2.0**100
    c[2], c[3, 5], c[4, :600] = -np.inf, -np.inf, -np.inf
    assert_reduced(ag.gemm(*on(device, np.zeros((6, 8), "f4"), np.zeros((8, 700), "f4"), c), reduce=op), c, op)


def test_types():
    a, b = random_values((5, 300), "i1"), random_values((300, 70), "i1", 1)
    np.testing.assert_array_equal(ag.gemm(a, b, reduce="max"), (a @ b).max(-1), strict=True)  # each wraps first
    np.testing.assert_array_equal(
        ag.gemm(a, b, reduce="argmax", dtype="i4"), (a.astype(int) @ b).argmax(-1), strict=True
    )
    np.testing.assert_array_equal(ag.gemm(a > 110, b > 110, reduce="sum"), ((a > 110) @ (b > 110)).sum(-1), strict=True)
    np.testing.assert_array_equal(ag.gemm(a > 120, b > 126, reduce="max"), ((a > 120) @ (b > 126)).any(-1), strict=True)
    wide = a.astype("u8"), b.astype("u8")
    np.testing.assert_array_equal(ag.gemm(*wide, reduce="argmin"), np.matmul(*wide).argmin(-1))
    a, b = factors(5, 70, 9, "c8")
    np.testing.assert_array_equal(ag.gemm(a, b, reduce="sum"), (a @ b).sum(-1), strict=True)
    ones = np.ones((3000, 1), "f2")
    assert ag.gemm(ones[:1], ones.T, reduce="sum") == 3000  # past where float16 can count


def test_empty_rows():
    a, b = np.ones((2, 3)), np.ones((3, 0))
    assert ag.gemm(a, b, reduce="sum").tolist() == [0, 0]
    assert ag.gemm(a, b, reduce="logsumexp").tolist() == [-np.inf] * 2


def test_packed_and_quantised_weights(device):
    (a, b), (weights, values) = factors(5, 300, 512), weights_of("int4", 300)
    [placed] = on(device, a)
    assert_reduced(ag.gemm(placed, ag.pack(*on(device, b)), reduce="argmax"), a @ b, "argmax")
    assert_reduced(ag.gemm(placed, *on(device, weights.T), reduce="logsumexp"), a @ values.T, "logsumexp", 1e-4)


def test_an_out_that_overlaps():
    a, b = factors(20, 30, 20)
    expected = (a @ b).min(-1)
    np.testing.assert_array_equal(ag.gemm(a, b, reduce="min", out=a[3]), expected)


def test_batch_invariance(device):
    a, b = random_values((150, 200), BFLOAT16), random_values((200, 900), BFLOAT16)
    alone, together = (
        np.asarray(ag.gemm(*on(device, rows, b), reduce="sum", dtype="f4", batch_invariant=True))
        for rows in (a[7:8], a)
    )
    assert alone[0] == together[7]


@pytest.mark.parametrize("op", ["argmax", "logsumexp", "sum"])
def test_dask_arrays(op):
    da, (a, b) = pytest.importorskip("dask.array"), factors(20, 90, 8)
    assert_reduced(ag.gemm(a, da.from_array(b, (4, 40)), reduce=op).compute(), a @ b, op)


def test_tensors(place):
    torch = pytest.importorskip("torch")
    x, weight = torch.randn(9, 64, device=place), torch.randn(500, 64, device=place, requires_grad=True)
    with pytest.raises(RuntimeError, match="has no gradient"):
        ag.gemm(x, weight.T, reduce="logsumexp")
    with torch.no_grad():
        torch.testing.assert_close(ag.gemm(x, weight.T, reduce="logsumexp"), (x @ weight.T).logsumexp(-1))
        compiled = torch.compile(lambda x: ag.gemm(2 * x, weight.T, reduce="max") + 1, backend="eager")
        torch.testing.assert_close(compiled(x), (2 * x @ weight.T).amax(-1) + 1)
        with torch.autocast(place, torch.bfloat16):
            assert ag.gemm(x, weight.T, reduce="max").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: ag.gemm(a, a, reduce="mean"), "unknown reduce 'mean'"),
        (lambda a: ag.gemm(a, a, reduce=["max"]), "unknown reduce"),
        (lambda a: ag.gemm(a[0], a[0], reduce="max"), "no axis"),
        (lambda a: ag.gemm(a, a[:, :0], reduce="argmax"), "an empty row has no argmax"),
        (lambda a: ag.gemm(a * 1j, a, reduce="max"), "complex128 has no max"),
        (lambda a: ag.gemm(a.astype(int), a.astype(int), reduce="logsumexp"), "pass a float dtype"),
        (lambda a: ag.gemm(a, a, reduce="max", out=a.copy()), r"result's shape, \(3,\)"),
        (lambda a: ag.gemm(a, a, reduce="argmax", out=np.empty(3, "i1")), "cannot hold"),
        (lambda a: ag.gemm(a.astype(object), a, reduce="max"), "a has type object"),
        (lambda a: ag.gemm(a, np.broadcast_to(1.0, (3, 2**31)), reduce="argmax"), "rows of up to"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((3, 3)))
