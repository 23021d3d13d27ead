"""`nearest` and `distances` against a float64 search through every pair."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.support.dtypes import BFLOAT16
from tests.support import Guarded, on, random_values, require, small_integers
from tests.support.searches import assert_distances, assert_nearest, points, true_distances


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "inner", "manhattan", "chebyshev"])
def test_each_metric(device, metric):
    x, y = points(33, 3001, 40)
    assert_nearest(ag.nearest(*on(device, x, y), 7, metric=metric), x, y, 7, metric)
    assert_distances(ag.distances(*on(device, x, y), metric=metric), x, y, metric)


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f8", "i1", "u1"])
def test_each_type(device, dtype):
    if (device, dtype) == ("webgpu", "f8"):
        pytest.skip("WebGPU has no float64")
    x, y = points(150, 1000, 72, dtype)
    assert_nearest(ag.nearest(*on(device, x, y), 3), x, y, 3, is_exact=device != "webgpu" or dtype in ("i1", "u1"))
    assert_distances(ag.distances(*on(device, x, y)), x, y)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 700, 700), (2, 5000, 300), (9000, 40, 2), (1, 1, 1)])
def test_ties_go_to_the_lower_index(device, m, n, k):
    x, y = small_integers((m, 3), "f4", 1), small_integers((n, 3), "f4", 2)
    assert_nearest(ag.nearest(*on(device, x, y), k), x, y, k, is_exact=True)


@pytest.mark.parametrize("k", [5, 100])
def test_the_best_rows_may_lie_in_regular_runs(device, k):
    """A few of a GPU's threads then own them all."""
    x, y = small_integers((3, 40), "f4", 1), small_integers((50_000, 40), "f4", 2)
    y[np.arange(len(y)) % 2048 >= 64] += 3
    assert_nearest(ag.nearest(*on(device, x, y), k), x, y, k, is_exact=True)


def test_the_example_far_from_the_origin(device):
    x, y = on(device, np.float32([[512695]]), np.float32([[512804], [512695]]))
    assert np.asarray(ag.distances(x, y)).tolist() == [[109, 0]]
    assert [np.asarray(each).tolist() for each in ag.nearest(x, y, 2)] == [[[0, 109]], [[1, 0]]]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
@pytest.mark.parametrize(("m", "depth"), [(12, 40), (150, 40), (150, 3)])  # plain; in int16 on x86; centred
def test_hard_data(device, metric, m, depth):
    x, y = points(m, 900, depth)
    cases = [
        (x, y),
        (x + 3, y + 3),
        (x + 1e4, y + 1e4),
        (x, x[:12].repeat(75, 0) + 1e-4 * y),
        (x * 0 + 1.1, y * 1e-6 + 1.1),
    ]
    if device != "webgpu":  # which measures in float32
        scales = np.float32(10) ** np.random.default_rng(0).integers(-30, 30, (900, 1))
        cases += (
            [(x * 1e-25, y * 1e-25), (x * 1e18, y * 1e19), (x, y * scales)] if metric != "inner" else [(x, y * scales)]
        )
    for queries, rows in ((a.astype("f4"), b.astype("f4")) for a, b in cases):
        assert_nearest(ag.nearest(*on(device, queries, rows), 7, metric=metric), queries, rows, 7, metric)
        if metric != "inner":
            assert_distances(ag.distances(*on(device, queries, rows), metric=metric), queries, rows, metric)


@pytest.mark.parametrize("metric", ["euclidean", "inner"])
def test_a_lone_query_is_measured_directly(metric):
    x, y = points(1, 3001, 70)
    y[[5, 2000]], y[[7, 8, 3000]] = np.nan, x
    for query, rows in ((x, y), (x + 1e4, y + 1e4), (x * 1e-15, y * 1e-15)):
        for memory in (None, 200_000):
            assert_nearest(ag.nearest(query, rows, 9, metric=metric, memory=memory), query, rows, 9, metric, True)
    x, y = x.astype("f8") * 1e100, y.astype("f8") * 1e100
    assert_nearest(ag.nearest(x, y, 3001, metric=metric), x, y, 3001, metric, is_exact=True)


@pytest.mark.parametrize("metric", ["euclidean", "inner"])
@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e19), ("f8", 1e25), ("f8", 1e100)])
def test_measures_beyond_the_range_of_a_key(device, metric, dtype, scale):
    if device == "webgpu":
        pytest.skip("WebGPU measures in float32")
    x, y = (each * np.dtype(dtype).type(scale) for each in points(33, 3001, 40, dtype))
    order = np.argsort(true_distances(x, y, metric) * (-1 if metric == "inner" else 1))
    np.testing.assert_array_equal(ag.nearest(*on(device, x, y), 7, metric=metric)[1], order[:, :7])


def test_cosines_of_rows_whose_lengths_are_far_apart(device):
    if device == "webgpu":
        pytest.skip("WebGPU has no float64")
    x, y = points(33, 1000, 72, "f8")
    for scale in (1e100, 1e-100):
        arrays = on(device, x * scale, y / scale)
        assert_nearest(ag.nearest(*arrays, 3, metric="cosine"), x, y, 3, "cosine", is_exact=True)
        assert_distances(ag.distances(*arrays, metric="cosine"), x, y, "cosine")


def test_infinite_inner_products_rank_first(device):
    if device == "webgpu":
        pytest.skip("WebGPU need not keep infinities")
    x, y = (abs(each) + 1 for each in points(33, 3001, 40))
    y[[2999, 2, 1500, 3, 700], 5] = np.inf
    found, indices = map(np.asarray, ag.nearest(*on(device, x, y), 3, metric="inner"))
    assert (found == np.inf).all() and (indices == [2, 3, 700]).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_equal_zero_and_nan_rows(device, metric):
    x, y = points(130, 300, 40)
    y[[0, 7, 8, 200]], y[20], y[100], x[1], x[2, 3] = np.nan, x[0], 0, 0, np.nan
    found, indices = map(np.asarray, ag.nearest(*on(device, x, y), 300, metric=metric))
    assert_nearest((found, indices), x, y, 300, metric)
    assert (found[0, 0], indices[0, 0]) == (0, 20) and (indices[0, -4:] == [0, 7, 8, 200]).all()
    assert_nearest(ag.nearest(*on(device, x, y), 7, metric=metric), x, y, 7, metric)
    assert_distances(every := np.asarray(ag.distances(*on(device, x, y), metric=metric)), x, y, metric)
    assert every[0, 20] == 0 and every[1, 100] == (metric == "cosine")


def test_a_set_with_itself_is_symmetric(device):
    for x in (random_values((300, depth), "f4") + 1 for depth in (3, 40)):
        assert_distances(found := np.asarray(ag.distances(*on(device, x))), x, x)
        assert (found == found.T).all() and not found.diagonal().any()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("dtype", "layout"), [("f4", "row"), ("f8", "col"), ("f2", "row")])
def test_long_rows_with_themselves(metric, dtype, layout):
    """On the CPU, their sums of squares are read from the diagonal of the product."""
    x = random_values((70, 300), dtype)
    x[1], x[2], x[3, 5], x[4] = x[0], 0, np.nan, x[4] * (1e20 if dtype != "f2" else 1e3)
    for rows in (x, x[:1]):
        out = Guarded(np.zeros((len(rows),) * 2, np.result_type(dtype, "f4")), layout=layout, poisoned=True)
        ag.distances(rows, metric=metric, out=out.array)
        assert_distances(found := out.read(), rows, rows, metric)
        np.testing.assert_array_equal(found, found.T)
        assert not found[:2, :2].any()


@given(data=st.data())
def test_shapes_and_strides(data):
    m, n, depth = data.draw(st.integers(0, 50)), data.draw(st.integers(1, 700)), data.draw(st.integers(0, 70))
    k, memory = data.draw(st.integers(1, min(n, 40))), data.draw(st.sampled_from([None, None, 40_000]))
    x, y = (
        Guarded(
            each, layout=data.draw(st.sampled_from(["row", "col"])), steps=[data.draw(st.sampled_from([1, 1, -2])), 1]
        ).host
        for each in points(m, n, depth)
    )
    assert_nearest(ag.nearest(x, y, k, memory=memory), x, y, k, is_exact=True)
    out = Guarded(np.zeros((m, n), "f4"), layout=data.draw(st.sampled_from(["row", "col"])), poisoned=True)
    ag.distances(x, y, out=out.array, memory=memory)
    assert_distances(out.read(), x, y)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@given(n=st.integers(1, 150), depth=st.integers(0, 40), data=st.data())
def test_a_small_search_ranks_ties_and_nan_in_any_part_of_y(metric, n, depth, data):
    x, y = small_integers((2, depth), "f4", 1), small_integers((n, depth), "f4", 2)
    rows = st.lists(st.integers(0, n - 1), max_size=6)
    y[data.draw(rows)], y[data.draw(rows), -1:] = x[0], np.nan
    k = data.draw(st.integers(1, n))
    assert_nearest(ag.nearest(x, Guarded(y).host, k, metric=metric), x, y, k, metric, is_exact=True)


def test_a_file_larger_than_the_budget(device, tmp_path):
    x, y = small_integers((33, 40), "f4", 1), np.tile(small_integers((1500, 40), "f4", 2), (3, 1))
    np.save(tmp_path / "y.npy", y)
    mapped, options = np.load(tmp_path / "y.npy", mmap_mode="r"), {"device": device, "memory": 200_000}
    assert_nearest(ag.nearest(x, mapped, 7, **options), x, y, 7, is_exact=True)
    assert_distances(ag.distances(x, mapped, **options), x, y)
    assert_nearest(ag.nearest(*on(device, x, y), 7, memory=30_000), x, y, 7, is_exact=True)


@pytest.mark.parametrize("dtype", ["f4", "i1"])
def test_a_packed_y(device, dtype):
    x, y = points(33, 3001, 40, dtype)
    queries, packed = ag.to_device(x, device), ag.pack(ag.to_device(y, device))
    for metric in ("euclidean", "cosine"):
        assert_nearest(ag.nearest(queries, packed, 7, metric=metric), x, y, 7, metric)
    assert_distances(ag.distances(queries, packed), x, y)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
@pytest.mark.parametrize(
    ("m", "n", "depth", "dtype"), [(5, 20_001, 200, BFLOAT16), (200, 3000, 8, "f2"), (64, 9, 64, "f2")]
)
def test_a_kernel_that_sums_the_squares_of_y_itself(metric, m, n, depth, dtype):
    x, y = points(m, n, depth, dtype)
    y[3], y[-1] = np.nan, x[0]
    assert_nearest(ag.nearest(*on(require("cuda"), x, y), 7, metric=metric), x, y, 7, metric)


@pytest.mark.parametrize("precision", ["tf32", "split"])
def test_quick_products_change_no_answer(device, precision):
    x, y = (each + 2 for each in points(33, 3001, 40))
    assert_nearest(ag.nearest(*on(device, x, y), 7, precision=precision), x, y, 7)


def test_one_query_lists_and_no_queries():
    found, indices = ag.nearest([0, 0], [[3, 4], [0, 1]], 2)
    assert (found.tolist(), indices.tolist(), indices.dtype) == ([1, 5], [1, 0], np.int64)
    assert [each.shape for each in ag.nearest(np.ones((0, 2)), np.ones((3, 2)), 2)] == [(0, 2)] * 2
    x = np.float64([[0, 0], [3, 4]])
    assert ag.distances(x, out=x).tolist() == [[0, 5], [5, 0]]


def test_tensors(place):
    torch = pytest.importorskip("torch")
    x, y = (torch.from_numpy(each).to(place) for each in points(33, 3001, 40))
    for rows in (y, ag.pack(y)):
        found, indices = ag.nearest(x, rows, 7)
        assert (found.device, indices.device, indices.dtype) == (x.device, x.device, torch.int64)
        assert_nearest((found.cpu(), indices.cpu()), *points(33, 3001, 40), 7)
    if place == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            again = ag.nearest(x, y, 7)[1]
        graph.replay()
        assert again.equal(indices)
    with pytest.raises(RuntimeError, match="has no gradient"):
        ag.distances(x.requires_grad_())


def test_a_captured_first_search_leaves_packed_rows_whole(place):
    torch = pytest.importorskip("torch")
    if place != "cuda":
        pytest.skip("graphs are CUDA's")
    x, y = (torch.from_numpy(each).to(place) for each in points(33, 3001, 40))
    ag.nearest(x, ag.pack(y * 3), 7)  # compiles, and leaves no right sums in freed memory
    rows = ag.pack(y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = ag.nearest(x, rows, 7)
    before = ag.nearest(x, rows, 7)
    graph.replay()
    for answer in (before, replayed):
        assert_nearest([each.cpu() for each in answer], *points(33, 3001, 40), 7)


def test_jax_arrays():
    jnp, (x, y) = pytest.importorskip("jax.numpy"), points(33, 3001, 40)
    answer = ag.nearest(jnp.asarray(x), jnp.asarray(y), 7)
    assert all(isinstance(each, jnp.ndarray) for each in answer)
    assert_nearest(answer, x, y, 7)


@pytest.mark.parametrize("metric", ["euclidean", "inner"])
def test_dask_arrays(metric):
    da, x, y = pytest.importorskip("dask.array"), small_integers((9, 4), "f4", 1), small_integers((103, 4), "f4", 2)
    lazy = da.from_array(x, (5, 2)), da.from_array(y, (50, 3))
    assert_nearest(da.compute(*ag.nearest(*lazy, 7, metric=metric)), x, y, 7, metric, is_exact=True)
    assert_distances(ag.distances(*lazy, metric=metric).compute(), x, y, metric)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ag.nearest(x, x[:, 1:]), "x have 3 elements, but those of y have 2"),
        (lambda x: ag.nearest(x, x[:0]), "y has no rows"),
        (lambda x: ag.distances(x, x[:0]), "y has no rows"),
        (lambda x: ag.nearest(x, x, metric="taxi"), "unknown metric 'taxi'"),
        (lambda x: ag.nearest(x, x, 5), "k must be from 1 to the 4 rows of y, not 5"),
        (lambda x: ag.nearest(x, x, 0), "not 0"),
        (lambda x: ag.nearest(x, x, 1.5), "whole number"),
        (lambda x: ag.nearest(x, x[0]), r"shapes \(M, D\) and \(N, D\)"),
        (lambda x: ag.nearest(x * 1j, x), "x must hold real numbers"),
        (lambda x: ag.nearest(x, None), "y is None"),
        (lambda x: ag.nearest(ag.pack(np.ones((40, 40))), x), "x is packed"),
        (lambda x: ag.nearest(x, x, dtype="i4"), "float32 or float64"),
        (lambda x: ag.nearest(x, x, memory=10), "budget of 10 bytes"),
        (lambda x: ag.nearest(x, np.broadcast_to(1.0, (2**31, 3))), "search it in parts"),
        (lambda x: ag.distances(x, out=x), "result's shape"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((4, 3)))


def multiples(count, depth, dtype):
    """Rows of which many point the same way, so that their cosines are measured directly."""
    return random_values((4, depth), dtype)[np.arange(count) % 4] * random_values((count, 1), dtype, 1)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_cosines_of_rows_with_themselves_are_exactly_symmetric(device, dtype):
    if (device, dtype) == ("webgpu", "f8"):
        pytest.skip("WebGPU has no float64")
    x = multiples(20, 16, dtype)
    found = ag.distances(x, metric="cosine", device=device)
    assert_distances(found, x, x, "cosine")
    assert (found == found.T).all() and not found.diagonal().any()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
@pytest.mark.parametrize("depth", [5, 70])
def test_symmetry_survives_blocks(device, metric, depth):
    x = np.concatenate([multiples(150, depth, "f4"), random_values((151, depth), "f4") + 3])
    found = ag.distances(x, metric=metric, device=device, memory=100_000)
    assert_distances(found / 100, x / 10, x / 10, metric) if metric == "inner" else assert_distances(
        found, x, x, metric
    )
    assert (found == found.T).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_symmetry_survives_dask(metric):
    x = np.concatenate([multiples(60, 5, "f4"), random_values((61, 5), "f4") + 3])
    found = ag.distances(pytest.importorskip("dask.array").from_array(x, (50, 5)), metric=metric).compute()
    assert (found == found.T).all()


def test_a_row_of_batch_invariant_distances_has_the_same_bits_alone(device):
    x, y = (each + 3 for each in points(100, 70, 5))
    together, alone = (ag.distances(rows, y, device=device, batch_invariant=True) for rows in (x, x[7:8]))
    assert (together[7] == alone[0]).all()


@pytest.mark.parametrize(("dtype", "large"), [("f4", 2.0**100), (BFLOAT16, 2.0**100), ("f8", 2.0**1000)])
def test_inner_products_whose_terms_overflow(device, dtype, large):
    if (device, dtype) == ("webgpu", "f8"):
        pytest.skip("WebGPU has no float64")
    edge = 2.0 ** (1023 if dtype == "f8" else 127) / large
    x = np.array([[large, large], [1, 1]], dtype)
    y = np.array(
        [[4 * edge, -3 * edge], [-4 * edge, 3 * edge], [-large, 2 * large], [large, -large], [-np.inf, 1]], dtype
    )
    expected = [large * edge, -large * edge, np.inf, 0, -np.inf]
    found = ag.distances(x, y, metric="inner", device=device)
    assert found.tolist() == [expected, [edge, -edge, large, 0, -np.inf]]
    best, indices = ag.nearest(x[0], y, 5, metric="inner", device=device)
    assert best.tolist() == sorted(expected, reverse=True) and indices.tolist() == [2, 0, 3, 1, 4]
