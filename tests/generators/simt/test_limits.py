"""Work past a dispatch or binding limit is cut up. The limits are made small here, so that the arrays can be."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.generators.simt import limits
from tests.support import LAYOUTS, Guarded, guarded_product, require, small_integers


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 8, 12, 400), (1, 200, 12, 8), (1, 8, 200, 12), (40, 8, 8, 8), (2, 48, 52, 56)])
def test_operands_past_the_binding_limit(pretend, shape, layouts):
    pretend("webgpu", max_binding=4096)
    batch, m, n, k = shape
    a, b, c = (small_integers((batch, *sides), "float32", seed) for seed, sides in enumerate([(m, k), (k, n), (m, n)]))
    result = guarded_product(a, b, "webgpu", layouts, c=c, alpha=2, beta=3, kernel="webgpu.coalesced")
    np.testing.assert_array_equal(result, 2 * a @ b + 3 * c)


def test_a_cut_along_k_updates_a_narrow_reversed_result_in_place(pretend):
    pretend("webgpu", max_binding=4096)
    a, b, c = (small_integers(sides, "int8", seed) for seed, sides in enumerate([(5, 900), (900, 7), (5, 7)]))
    out = Guarded(c, "webgpu", steps=(-1, 1), offset=1)
    ag.gemm(Guarded(a, "webgpu", steps=(1, -1)).array, ag.to_device(b, "webgpu"), out.array, out=out.array)
    np.testing.assert_array_equal(out.read(), a @ b + c)


@pytest.mark.parametrize(("rows", "k", "offset_type"), [(300, 8, "int32"), (20, 200, "int64")])
def test_grouped_operands_past_the_binding_limit(pretend, rows, k, offset_type):
    pretend("webgpu", max_binding=4096)
    a, b = small_integers((rows, k), "float32"), small_integers((5, k, 32), "float32", 1)
    ends = (np.array([1, 1, 4, 7, 9]) * rows // 10).astype(offset_type)
    out = Guarded(np.empty((rows, 32), np.float32), "webgpu", poisoned=True)
    ag.grouped_matmul(*(ag.to_device(each, "webgpu") for each in (a, b, ends)), out=out.array)
    expected = np.zeros((rows, 32))
    for start, end, weights in zip([0, *ends], ends, b, strict=False):
        expected[start:end] = a[start:end] @ weights
    np.testing.assert_array_equal(out.read(), expected)


@pytest.mark.parametrize("family", ["blocked", "direct"])
def test_more_workgroups_than_one_dimension_holds(pretend, family):
    pretend("webgpu", max_grid=(7, 7, 7))
    a, b = small_integers((23, 32, 8), "float32"), small_integers((23, 8, 28), "float32", 1)
    np.testing.assert_array_equal(guarded_product(a, b, "webgpu", kernel=f"webgpu.{family}"), a @ b)


def test_a_k_longer_than_lavapipe_lets_a_loop_run():
    a = ag.to_device(np.ones((2, 1_200_000), np.float32), require("webgpu"))
    np.testing.assert_array_equal((a @ a.T).numpy(), np.full((2, 2), 1_200_000))


@pytest.mark.parametrize(
    ("search", "metric", "longest"),
    [
        (ag.distances, "euclidean", 524_264),
        (ag.distances, "inner", 262_128),
        (ag.nearest, "manhattan", 260_000),
        (ag.nearest, "inner", 130_000),
    ],
)
def test_a_search_of_long_rows_is_right_or_refused(pretend, search, metric, longest):
    pretend("webgpu", max_loop_trips=65535, emulated=True)

    def found(length, device):
        x, y = np.zeros((1, length), np.float32), np.zeros((2, length), np.float32)
        x[0, -1], y[:, -1] = 2, (1, 3.5)
        x[0, :2], y[:, :2] = 2.0**70, (2.0**70, -(2.0**70) if metric == "inner" else 2.0**70)  # so that sums overflow
        return search(x, y, metric=metric, device=device)

    np.testing.assert_allclose(found(longest, "webgpu"), found(8, "cpu"), rtol=1e-4)
    with pytest.raises(ValueError, match="65535 trips"):
        found(longest + 2000, "webgpu")


def test_what_cannot_be_cut_names_the_limit(pretend):
    pretend("webgpu", max_binding=4096, max_bindings=4, max_loop_trips=1000)
    small, deep = (ag.to_device(np.ones((4, k), np.float32), "webgpu") for k in (4, 2000))
    with pytest.raises(ValueError, match="4096 bytes"):
        ag.matmul(deep, deep.T, batch_invariant=True)
    with pytest.raises(ValueError, match="at most 4"):
        ag.gemm(small, small, small, bias=small)
    with pytest.raises(ValueError, match="1000 trips"):
        ag.matmul(deep, deep.T, kernel="webgpu.naive")


@pytest.mark.parametrize("dtype", ["float64", "int64", "complex64"])
def test_webgpu_names_the_type_that_it_lacks(dtype):
    with pytest.raises(TypeError, match=f"has no {dtype}"):
        ag.matmul(np.ones((2, 2), dtype), np.ones((2, 2), dtype), device=require("webgpu"))


@pytest.mark.parametrize(("kernel", "share"), [("webgpu.blocked", 0.1), ("webgpu.coalesced", 0.01)])
@pytest.mark.parametrize("shape", [(1, 200, 150, 300), (70, 9, 9, 400), (1, 3, 3, 40_000)])
def test_a_product_that_would_outlast_the_watchdog_is_cut(pretend, monkeypatch, shape, kernel, share):
    pretend("webgpu", emulated=True, cores=1, clock=1e3)
    batch, m, n, k = shape
    a, b, c = (small_integers((batch, *sides), "float32", seed) for seed, sides in enumerate([(m, k), (k, n), (m, n)]))
    monkeypatch.setattr(limits, "_MOST_EMULATED_SECONDS", share * batch * m * n * k / 1e3)
    assert str(ag.plan(ag.to_device(a, "webgpu"), ag.to_device(b, "webgpu"), kernel=kernel)).count("step:") > 3
    np.testing.assert_array_equal(guarded_product(a, b, "webgpu", c=c, alpha=2, kernel=kernel), 2 * a @ b + c)
