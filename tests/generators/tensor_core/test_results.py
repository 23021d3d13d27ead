"""Runs the tensor-core kernels' own paths: each tile, cluster and way of storing. Needs a CUDA GPU."""

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm.generators.names import format_name
from anygemm.generators.tensor_core.wgmma import Wgmma
from anygemm.generators.tensor_core.wgmma_layout import WgmmaConfig
from tests.support import (
    LAYOUTS,
    Guarded,
    assert_product,
    guarded_product,
    natural_result,
    on,
    quantised,
    random_values,
    require,
    small_integers,
)
from tests.support.einsum import exact_einsum, operands_of

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FAMILIES = ("cuda.wgmma", "cuda.mma")


def wgmma(tile_m, tile_n, **others):
    return format_name(Wgmma, WgmmaConfig(tile_m, tile_n, stages=3, **others))


def mma(tile_m, tile_n, stages=3, split_k=1):
    return "cuda.mma" + "".join(f":{name}={value}" for name, value in locals().items())


@pytest.fixture(autouse=True)
def _skip_without_the_kernel(kernel):
    family = kernel.partition(":")[0]
    if family not in map(str, ag.kernels(require("cuda"))):
        pytest.skip(f"this GPU does not run {family}")


def factors(m, n, k, dtype, b_dtype=None):
    return random_values((m, k), dtype), random_values((k, n), b_dtype or dtype, seed=1)


def check(kernel, a, b, layouts=LAYOUTS[0], precision="ieee", **options):
    result = guarded_product(a, b, "cuda", layouts, kernel=kernel, precision=precision, **options)
    assert_product(result, a, b, precision=precision)
    return result


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "kernel",
    [
        wgmma(64, 16),
        wgmma(64, 32, cluster_k=3),
        wgmma(64, 64, cluster_m=2, cluster_n=2),
        wgmma(128, 160, cluster_n=2),
        wgmma(128, 160, cluster_m=4),
        wgmma(128, 256, cluster_m=2),
        wgmma(192, 192),
        wgmma(192, 192, cluster_n=4),
        wgmma(64, 8, cluster_n=8),
        wgmma(64, 136, cluster_m=4, cluster_n=2),
        wgmma(128, 88, cluster_m=8),
        wgmma(128, 104, cluster_k=2),
        wgmma(192, 200),
        wgmma(64, 48, cluster_m=2, cluster_n=2, split_k=2),
        wgmma(64, 72, whole_rows=1),
        wgmma(128, 184, cluster_m=2, whole_rows=1),
        mma(32, 64, split_k=3),
        mma(128, 128),
    ],
)
def test_partial_tiles_in_every_layout(kernel, layout):
    for shape in ((264, 328, 456), (8, 24, 200), (129, 264, 193)):
        check(kernel, *factors(*shape, np.float16), layout, pad=8)


@pytest.mark.parametrize(
    "kernel",
    [
        wgmma(64, 64),
        wgmma(128, 256, cluster_m=2),
        wgmma(192, 192, cluster_m=4),
        wgmma(128, 192, tail=1),
        wgmma(128, 216, swap=1),
        wgmma(128, 104, cluster_m=2, cluster_n=4),
        wgmma(64, 152, whole_rows=1),
        wgmma(128, 192, cluster_m=2, alternate=1),
    ],
)
@pytest.mark.parametrize(("k", "result"), [(72, BF16), (136, BF16), (648, np.float32)])
def test_a_block_takes_many_tiles(kernel, k, result):
    check(kernel, *factors(4500, 2600, k, BF16), dtype=result)


@pytest.mark.parametrize(
    "kernel",
    [
        wgmma(128, 160, cluster_n=2, swap=1),
        wgmma(192, 88, cluster_m=4, swap=1),
        wgmma(64, 16, cluster_k=2, swap=1),
        wgmma(64, 32, split_k=2, swap=1),
    ],
)
@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, "ieee"), (np.float32, "tf32")])
def test_swapped_operands(kernel, dtype, precision):
    for shape in ((171, 328, 456), (5, 24, 200)):
        check(kernel, *factors(*shape, dtype), precision=precision, pad=8)


@pytest.mark.parametrize(
    "kernel",
    [
        wgmma(*tile, cluster_k=cluster_k, split_k=split_k)
        for tile in ((64, 64), (128, 256))
        for cluster_k, split_k in ((2, 1), (5, 1), (8, 1), (1, 7), (2, 9))
    ],
)
def test_split_k_is_right_and_repeatable(kernel):
    a, b = random_values((2, 3, 70, 1208), np.float16), random_values((3, 1208, 131), np.float16)
    assert check(kernel, a, b, ("row", "col")).tobytes() == check(kernel, a, b, ("row", "col")).tobytes()


@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize("layout", LAYOUTS[1:3])
@pytest.mark.parametrize(
    ("a_type", "b_type", "result", "precision"),
    [
        (BF16, BF16, np.float32, "ieee"),
        (np.int8, np.int8, np.int32, "ieee"),
        (np.uint8, np.int8, np.int64, "ieee"),
        (np.int8, np.uint8, np.int8, "ieee"),
        (E4M3, E5M2, BF16, "ieee"),
        (np.float16, np.int8, np.float16, "ieee"),
        (np.float32, np.float32, np.float32, "tf32"),
        (np.float32, np.float32, np.float32, "split"),
    ],
)
def test_types(kernel, layout, a_type, b_type, result, precision):
    for shape in ((144, 272, 400), (17, 35, 131)):
        check(kernel, *factors(*shape, a_type, b_type), layout, precision, dtype=result)


@pytest.mark.parametrize("kernel", [mma(64, 64), mma(64, 32, split_k=2), mma(128, 64)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float64_tensor_cores(kernel, layout, dtype):
    for shape in ((131, 140, 77), (132, 140, 78)):
        check(kernel, *factors(*shape, dtype), layout)


@pytest.mark.parametrize("kernel", [wgmma(64, 16), wgmma(128, 256)])
def test_a_narrow_result_with_reversed_rows(kernel):
    a, b = factors(100, 16, 64, np.int8)
    out = Guarded(np.empty((100, 16), np.int8), "cuda", steps=(-1, 1), poisoned=True)
    ag.matmul(Guarded(a, "cuda").array, Guarded(b, "cuda").array, out=out.array, kernel=kernel)
    assert (out.read() == a @ b).all()


@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize("offset", [1, 2, 4])
def test_unaligned_operands_and_results(kernel, offset):
    check(kernel, *factors(150, 312, 211, np.float16), offset=offset)


@pytest.mark.parametrize(
    "kernel",
    [
        wgmma(128, 256),
        wgmma(128, 192, alternate=1),
        wgmma(64, 64, cluster_k=2),
        wgmma(64, 64, split_k=3),
        wgmma(128, 120, whole_rows=1),
        mma(64, 64),
        mma(64, 64, split_k=2),
    ],
)
@pytest.mark.parametrize("n", [264, 77])
def test_epilogue_with_every_kind_of_operand(kernel, n):
    a, b = random_values((2, 140, 200), BF16), random_values((2, 200, n), BF16)
    c, gate = random_values((2, 140, n), BF16), random_values((140, n), BF16, seed=1)
    bias, scale = random_values((n,), np.float32), random_values((140, 1), np.float32)
    options = {"c": Guarded(c, "cuda", "col").array, "beta": 0.5, "bias": bias, "scale_a": scale, "activation": "relu"}
    result = guarded_product(a, b, "cuda", kernel=kernel, epilogue=lambda x, g: x * g, operands=(gate,), **options)

    def expected(total, c, bias, scale, gate):
        return np.maximum(scale * total + 0.5 * c + bias, 0) * gate

    assert_product(result, a, b, epilogue=expected, operands=[c, bias, scale, gate])


@pytest.mark.parametrize("kernel", [wgmma(64, 128), wgmma(128, 128, cluster_m=2), mma(64, 64)])
@pytest.mark.parametrize("ends", [[0, 5, 5, 140, 300], [300, 20, -7, 310, 2**31 - 1]])
@pytest.mark.parametrize(("dtype", "layout"), [(BF16, "row"), (BF16, "col"), (np.float32, "col")])
def test_groups_clamp_their_ends_and_zero_the_rest(kernel, ends, dtype, layout):
    a, b = random_values((336, 136), dtype), random_values((5, 136, 264), dtype)
    out = Guarded(np.empty((336, 264), dtype), "cuda", poisoned=True)
    inputs = Guarded(a, "cuda", layout), Guarded(b, "cuda"), Guarded(np.array(ends, np.int32), "cuda")
    ag.grouped_matmul(*(each.array for each in inputs), out=out.array, kernel=kernel, precision="split")
    result, bounds = out.read(), np.maximum.accumulate(np.clip([0, *ends], 0, len(a)))
    for group, weights in enumerate(b):
        rows = slice(bounds[group], bounds[group + 1])
        assert_product(result[rows], a[rows], weights, precision="split")
    assert not result[bounds[-1] :].any()


@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize(("dtype", "precision"), [(BF16, "ieee"), (E4M3, "ieee"), (np.float32, "split")])
def test_batch_invariant_rows_do_not_depend_on_tile_or_layout(kernel, dtype, precision):
    a, b = factors(1500, 2048, 1000, dtype)
    options = {"kernel": kernel, "dtype": np.float32, "batch_invariant": True, "precision": precision}
    whole = guarded_product(a, b, "cuda", **options)
    for rows in (1, 17, 200):
        assert (guarded_product(a[-rows:], b, "cuda", ("row", "col"), **options) == whole[-rows:]).all()


@pytest.mark.parametrize("kernel", [wgmma(128, 128), wgmma(64, 64, cluster_k=2)])
def test_split_precision_survives_bad_scales_and_special_values(kernel):
    generator = np.random.default_rng(0)
    a, b = factors(130, 136, 200, np.float32)
    wide = (b * 2.0 ** generator.integers(-100, 100, b.shape)).astype(np.float32)
    check(kernel, np.eye(200, dtype=np.float32), wide, precision="split")

    a *= 2.0 ** generator.integers(-60, 60, (130, 1))
    b *= 2.0 ** generator.integers(-60, 60, (1, 136))
    check(kernel, a, b, precision="split")

    a[3, 5], a[64, 199], b[0, 135], a[9] = np.inf, np.nan, -np.inf, 0
    check(kernel, a, b, precision="split")


@pytest.mark.parametrize(
    ("kernel", "dtype", "precision"),
    [
        (wgmma(128, 256, cluster_m=2), np.float16, "ieee"),
        (wgmma(64, 64, cluster_k=2), np.float16, "ieee"),
        (wgmma(64, 64, cluster_m=2, cluster_n=2), np.float16, "ieee"),
        (wgmma(64, 40, cluster_m=2, cluster_n=4), np.float16, "ieee"),
        (wgmma(64, 64, split_k=2), np.int8, "ieee"),
        (wgmma(128, 128, cluster_n=2), np.float32, "tf32"),
        (wgmma(64, 32), np.float32, "split"),
        (wgmma(128, 128, alternate=1), BF16, "ieee"),
        (mma(64, 64), np.float16, "ieee"),
        (mma(32, 64, split_k=2), np.float64, "ieee"),
        (mma(64, 16), np.float32, "ieee"),
        (mma(32, 32), np.complex64, "ieee"),
        (mma(64, 32), np.complex128, "ieee"),
    ],
)
def test_edges_of_exact_allocations(kernel, dtype, precision):
    """With no guard borders, so that compute-sanitizer sees any stray access."""
    for shape in ((129, 257, 131), (136, 72, 144)):
        a, b = factors(*shape, dtype)
        a, result = np.asfortranarray(a), np.int32 if dtype == np.int8 else dtype
        on_gpu = (ag.to_device(each, "cuda") for each in (a, b))
        assert_product(ag.matmul(*on_gpu, dtype=result, kernel=kernel, precision=precision), a, b, precision=precision)
    x = Guarded(values := random_values((331, 1100), dtype), "cuda")
    mirrored = ag.matmul(x.array, x.view(np.transpose), dtype=result, kernel=kernel, precision=precision)
    assert_product(mirrored, values, values.T, precision=precision)


@pytest.mark.parametrize("kernel", [mma(32, 32, stages=8), mma(16, 64, stages=6, split_k=2)])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_long_ring_at_the_edges_of_exact_allocations(kernel, dtype):
    for k in (136, 1288):  # too shallow to fill the ring, and deep enough to go round it
        a, b = factors(37, 72, k, dtype)
        assert_product(ag.matmul(ag.to_device(a, "cuda"), ag.to_device(b, "cuda"), kernel=kernel), a, b)


@pytest.mark.parametrize("kernel", [wgmma(128, 104, whole_rows=1), wgmma(128, 88, swap=1)])
def test_stores_at_the_edges_of_exact_allocations(kernel):
    a, b = factors(133, 264, 72, np.float16)
    assert_product(ag.matmul(ag.to_device(a, "cuda"), ag.to_device(b, "cuda"), kernel=kernel), a, b)


@pytest.mark.parametrize("kernel", ["cuda.wgmma", "cuda.mma", mma(32, 32, split_k=2), "cuda.direct", "cuda.naive"])
@pytest.mark.parametrize("name", ["int4", "shuffled"])
def test_quantised_edges_of_exact_allocations(kernel, name):
    weights, values = quantised.weights_of(name, 72, 704)
    for rows in (3, 140):
        x = random_values((rows, 704), BF16)
        result = ag.matmul(ag.to_device(x, "cuda"), ag.to_device(weights.T, "cuda"), kernel=kernel)
        quantised.assert_product(np.asarray(result), x, values.T)


@pytest.mark.parametrize(
    "kernel",
    [wgmma(64, 32), wgmma(128, 256, cluster_m=2), mma(64, 64), "cuda.blocked"],
)
def test_reduced_edges_of_exact_allocations(kernel):
    x, y = small_integers((331, 72), BF16, 1), small_integers((2999, 72), BF16, 2)
    queries, rows = (ag.to_device(each, "cuda") for each in (x, y))
    squared = ((x.astype("f4")[:, None] - y.astype("f4")) ** 2).sum(-1)
    for k in (1, 40):
        np.testing.assert_array_equal(
            ag.nearest(queries, rows, k, kernel=kernel)[1], squared.argsort(1, kind="stable")[:, :k]
        )
    np.testing.assert_allclose(ag.distances(queries, metric="sqeuclidean").numpy().diagonal(), 0)
    largest = ag.gemm(queries, rows.T, reduce="argmax", kernel=kernel)
    np.testing.assert_array_equal(largest, (x.astype("f4") @ y.astype("f4").T).argmax(1))


@pytest.mark.parametrize("kernel", ["cuda.mma", mma(32, 32, split_k=2), "cuda.direct", "cuda.blocked"])
@pytest.mark.parametrize("dtype", [np.float16, np.complex64])
def test_scattered_edges_of_exact_allocations(kernel, dtype):
    for sizes in (
        {"i": 5, "j": 7, "k": 9, "a": 21, "b": 19, "c": 35},
        {"i": 3, "j": 16, "k": 5, "a": 24, "b": 9, "c": 40},
    ):
        operands = operands_of(subscripts := "ikac,kbcj->iabj", sizes, dtype)
        result = ag.einsum(subscripts, *(ag.to_device(each, "cuda") for each in operands), kernel=kernel)
        np.testing.assert_array_equal(result, exact_einsum(subscripts, operands, dtype))


@pytest.mark.parametrize(
    "kernel", [mma(64, 64), mma(64, 32, split_k=2), mma(16, 64), mma(64, 16, stages=2), mma(32, 32)]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers(kernel, layout, dtype):
    check(kernel, *factors(131, 75, 77, dtype), layout)


@pytest.mark.parametrize("kernel", ["cuda.mma"])
@pytest.mark.parametrize(("a_type", "b_type"), [("f4", "c8"), ("c16", "f8"), ("c8", "c16"), ("c8", "i1")])
def test_complex_beside_another_type(kernel, a_type, b_type):
    check(kernel, *factors(70, 75, 77, a_type, b_type), dtype=np.result_type(a_type, b_type))


@pytest.mark.parametrize("kernel", [mma(64, 32)])
@pytest.mark.parametrize("conjugated", [(True, False), (False, True), (True, True)])
def test_lazy_conjugates(kernel, conjugated):
    torch = pytest.importorskip("torch")
    values = factors(70, 75, 77, np.complex64)
    tensors = [torch.from_numpy(each).cuda() for each in values]
    result = ag.matmul(*(x.conj() if flag else x for x, flag in zip(tensors, conjugated, strict=True)), kernel=kernel)
    assert_product(result.cpu(), *(x.conj() if flag else x for x, flag in zip(values, conjugated, strict=True)))


@pytest.mark.parametrize("kernel", [mma(64, 64), mma(64, 16, split_k=2), mma(16, 64, stages=2), mma(32, 32)])
@pytest.mark.parametrize("layout", LAYOUTS[1:3])
@pytest.mark.parametrize(
    ("dtype", "pad", "step"), [(BF16, 0, 1), (BF16, 1, 1), (BF16, 0, -2), ("f4", 0, 1), ("f8", 0, 3)]
)
def test_unaligned_and_strided_operands_are_read_in_place(kernel, layout, dtype, pad, step):
    a, b = factors(131, 75, 333, dtype)
    lhs, rhs = (Guarded(x, "cuda", order, pad=pad, steps=(step, step)) for x, order in zip((a, b), layout, strict=True))
    plan = ag.plan(lhs.array, rhs.array, kernel=f"{kernel}:realign=0")
    assert "copy" not in str(plan)
    assert_product(plan(lhs.array, rhs.array), a, b)


@pytest.mark.parametrize(
    ("kernel", "dtype", "precision"),
    [
        (wgmma(128, 256, cluster_m=2), BF16, "ieee"),
        (wgmma(128, 128), np.int8, "ieee"),
        (wgmma(128, 128, alternate=1), BF16, "ieee"),
        (wgmma(192, 192), np.float32, "tf32"),
        (wgmma(64, 64, cluster_k=2), np.float16, "ieee"),
        (wgmma(64, 64, split_k=3), E4M3, "ieee"),
        (wgmma(64, 32), np.float16, "ieee"),
        (wgmma(64, 32, cluster_k=3), np.float16, "ieee"),
        (wgmma(128, 64), np.float32, "split"),
        (mma(128, 128), np.float16, "ieee"),
        (mma(64, 64, split_k=2), np.float64, "ieee"),
        (mma(64, 32), np.complex64, "ieee"),
        (mma(64, 64), np.complex128, "ieee"),
    ],
)
@pytest.mark.parametrize(("shape", "layout"), [((2, 301, 1100), "row"), ((1, 1416, 1032), "col")])
def test_one_triangle_is_mirrored(kernel, dtype, precision, shape, layout):
    values = random_values(shape, dtype)
    x, result_type = Guarded(values, "cuda", layout), natural_result(dtype)
    out = Guarded(np.empty((*shape[:2], shape[1]), result_type), "cuda", poisoned=True)
    ag.matmul(
        x.array, x.view(lambda host: host.mT), out=out.array, dtype=result_type, kernel=kernel, precision=precision
    )
    assert_product(result := out.read(), values, values.mT, precision=precision)
    assert (result == result.mT).all()


@pytest.mark.parametrize("terms", [(), ("bias",), ("bias", "c")])
@pytest.mark.parametrize("kernel", ["cuda.mma", "cuda.mma:split_k=2"])
def test_a_complex_factor_reaches_the_kernel_after_any_number_of_arrays(kernel, terms):
    """NumPy aligns a complex number to 8 bytes, and the kernel's struct to 16."""
    a, b, c = (
        small_integers(shape, np.complex128, seed) for seed, shape in enumerate([(40, 300), (300, 24), (40, 24)])
    )
    given = {name: each for name, each in {"bias": c[0], "c": c}.items() if name in terms}
    placed = dict(zip(given, on(require("cuda"), *given.values()), strict=True))
    result = ag.gemm(*on("cuda", a, b), alpha=2 - 3j, kernel=kernel, **placed)
    assert np.array_equal(result.numpy(), (2 - 3j) * (a @ b) + sum(given.values()))
