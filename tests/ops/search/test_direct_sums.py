"""The metrics that a product sums in another algebra: Manhattan, Chebyshev, Hamming and Jaccard."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.algebra import Algebra
from anygemm.support import dtypes
from tests.support import Guarded, cpu, on, random_values, require, small_integers
from tests.support.searches import assert_distances, assert_nearest, points, true_distances


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize(("dtype", "depth"), [("u1", 16), ("u1", 133), ("?", 70)])
def test_bit_metrics(device, metric, dtype, depth):
    x, y = points(33, 1500, depth, dtype)
    x[0], y[[5, 900]], y[700] = 0, 0, x[3]
    is_exact = (device, metric) != ("webgpu", "jaccard")  # which divides in float32, and not exactly
    assert_nearest(ag.nearest(*on(device, x, y), 7, metric=metric), x, y, 7, metric, is_exact)
    assert_distances(found := np.asarray(ag.distances(*on(device, x, y), metric=metric)), x, y, metric)
    assert found.dtype == ("i4" if metric == "hamming" else "f4") and found[0, 5] == found[3, 700] == 0


@pytest.mark.parametrize("kernel", ["cuda.wgmma", "cuda.mma", "cuda.dot4", "cuda.blocked", "cuda.direct"])
@pytest.mark.parametrize("depth", [5, 128, 300])
def test_each_cuda_kernel_counts_bits(kernel, depth):
    if kernel not in map(str, ag.kernels(require("cuda"))):
        pytest.skip(f"this GPU has no {kernel}")
    x, y = points(200, 700, depth, "u1")
    found = ag.distances(*on("cuda", x, y), metric="hamming", kernel=kernel)
    np.testing.assert_array_equal(found, true_distances(x, y, "hamming"))
    assert_nearest(ag.nearest(*on("cuda", x, y), 5, metric="hamming", kernel=kernel), x, y, 5, "hamming", True)


@pytest.mark.parametrize("isa", cpu.CODE_PATHS)
@pytest.mark.parametrize("has_population_count", {False, cpu.RUNTIME.device.has_population_count})
def test_each_cpu_kernel_counts_bits(isa, has_population_count):
    x, y = map(cpu.at_page_edge, points(3, 70, 133, "u1"))
    arrays = [x, y.T, out := np.empty((3, 70), "i4")]
    problem = cpu.problem_of(arrays, dtypes.INT32, algebra=Algebra("differing_bits"))
    for family, config in cpu.choices(problem, isa, has_population_count=has_population_count):
        out[...] = -1
        cpu.launch(family, config, problem, arrays)
        np.testing.assert_array_equal(out, true_distances(x, y, "hamming"))


@pytest.mark.parametrize("isa", cpu.CODE_PATHS)
@pytest.mark.parametrize(("pair", "byte"), [("differing_bits", 0), ("common_bits", 255)])
def test_counts_that_are_kept_in_bytes_do_not_overflow(isa, pair, byte):
    for depth in (124, 128, 601):
        arrays = [np.full((7, depth), 255, "u1"), np.full((20, depth), byte, "u1").T, out := np.empty((7, 20), "i4")]
        problem = cpu.problem_of(arrays, dtypes.INT32, algebra=Algebra(pair))
        for family, config in cpu.choices(problem, isa, has_population_count=False):
            out[...] = -1
            cpu.launch(family, config, problem, arrays)
            assert (out == 8 * depth).all()


@pytest.mark.parametrize(("metric", "dtype"), [("manhattan", "i1"), ("chebyshev", "f4"), ("hamming", "u1")])
def test_ties_blocks_and_symmetry(device, metric, dtype):
    x, y = small_integers((33, 5), dtype, 1), small_integers((3000, 5), dtype, 2)
    assert_nearest(ag.nearest(*on(device, x, y), 20, metric=metric), x, y, 20, metric, is_exact=True)
    assert_nearest(ag.nearest(x, y, 20, metric=metric, device=device, memory=40_000), x, y, 20, metric, is_exact=True)
    assert_distances(found := np.asarray(ag.distances(*on(device, y[:200]), metric=metric)), y[:200], y[:200], metric)
    assert (found == found.T).all()


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev"])
def test_nan_and_huge_rows(device, metric):
    x, y = points(33, 900, 40)
    y[[0, 300], 39], y[100], x[2, 0] = np.nan, x[0], np.nan
    assert_nearest(ag.nearest(*on(device, x, y), 7, metric=metric), x, y, 7, metric)
    assert_distances(ag.distances(*on(device, x, y), metric=metric), x, y, metric)
    if device != "webgpu":  # which measures in float32
        x, y = (each * np.float32(5e37) for each in points(33, 900, 40))
        order = np.argsort(true_distances(x, y, metric))[:, :7]
        np.testing.assert_array_equal(ag.nearest(*on(device, x, y), 7, metric=metric)[1], order)


@pytest.mark.parametrize(("metric", "dtype"), [("manhattan", "f8"), ("hamming", "u1"), ("jaccard", "?")])
def test_other_routes(metric, dtype):
    x, y = points(9, 5000, 21, dtype)
    strided = Guarded(y, layout="col").host
    for queries, rows in ((x, ag.pack(y)), (x, strided), (x[:1], y), (x[:1], strided), (x.repeat(5, 0), strided)):
        assert_nearest(ag.nearest(queries, rows, 4, metric=metric), queries, y, 4, metric, is_exact=True)
    da = pytest.importorskip("dask.array")
    lazy = da.from_array(x, (5, 9)), da.from_array(y, (2000, 9))
    assert_nearest(da.compute(*ag.nearest(*lazy, 4, metric=metric)), x, y, 4, metric, is_exact=True)
    assert_distances(ag.distances(*lazy, metric=metric).compute(), x, y, metric)


def test_a_long_manhattan_sum_keeps_its_accuracy():
    x = np.full((2, 200_000), 0.1, "f4")
    assert_distances(ag.distances(x, -x, metric="manhattan", batch_invariant=True), x, -x, "manhattan")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ("f4", "f4", "takes bools, or uint8 rows of packed bits, but x is float32"),
        ("u1", "i8", "but y is int64"),
        ("?", "u1", "both must be bools, or both packed bits"),
    ],
)
def test_bit_metrics_refuse_other_types(x, y, message):
    for search in (ag.nearest, ag.distances):
        with pytest.raises(TypeError, match=message):
            search(random_values((2, 3), x), random_values((2, 3), y), metric="hamming")
