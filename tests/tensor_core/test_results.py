"""Runs the tensor-core kernels' own paths: each tile, cluster and way of storing. Needs a CUDA GPU."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm.profiler.check import check_product
from anygemm.runtimes.runtime import shifted

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
LAYOUTS = ("rr", "rc", "cr", "cc")
FAMILIES = ("cuda.wgmma", "cuda.mma")


def wgmma(tile_m, tile_n, stages=3, cluster_m=1, cluster_n=1, cluster_k=1, slices=1):
    return "cuda.wgmma" + "".join(f":{name}={value}" for name, value in locals().items())


def mma(tile_m, tile_n, stages=3, slices=1):
    return "cuda.mma" + "".join(f":{name}={value}" for name, value in locals().items())


def require(kernel):
    family = kernel.partition(":")[0]
    if "cuda:0" not in map(str, ag.devices()) or family not in map(str, ag.kernels("cuda")):
        pytest.skip(f"no GPU here runs {family}")


def random(shape, dtype, layout="r", seed=0):
    generator = np.random.default_rng([seed, *shape])
    stored = shape if layout == "r" else (*shape[:-2], shape[-1], shape[-2])
    values = generator.integers(-128, 128, stored) if np.dtype(dtype).kind in "iu" else generator.normal(size=stored)
    return values.astype(dtype) if layout == "r" else values.astype(dtype).mT


def on_gpu(array):
    """A copy with the same strides, and the same offset into a copy of the array that it is a view of."""
    base = array if array.base is None else array.base
    whole = ag.to_device(base.ravel("K"), "cuda")
    view = replace(whole._view, shape=array.shape, strides=array.strides)
    return ag.Array(whole._runtime, whole, shifted(whole._address, array.ctypes.data - base.ctypes.data), view)


def multiply(kernel, a, b, dtype=None, margin=16, function=ag.gemm, **options):
    """The product, stored `margin` elements inside a frame that must come back untouched."""
    require(kernel)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if function is ag.gemm else ()
    frame = np.full((*batch, a.shape[-2] + 2, b.shape[-1] + 2 * margin), 112, dtype or a.dtype)
    inside = (..., slice(1, -1), slice(margin, -margin))
    out = on_gpu(frame[inside])
    options = {name: on_gpu(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}
    function(on_gpu(a), on_gpu(b), out=out, kernel=kernel, **options)
    written = out._owner.numpy().reshape(frame.shape)
    result = written[inside].copy()
    written[inside] = 112
    assert (written == frame).all(), "wrote outside the result"
    return result


def check(kernel, a, b, dtype=None, margin=16, precision="ieee"):
    verdict = check_product(multiply(kernel, a, b, dtype, margin, precision=precision), a, b, precision=precision)
    assert verdict, verdict.message


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "kernel",
    [
        wgmma(64, 16),
        wgmma(64, 32, cluster_k=3),
        wgmma(64, 64, cluster_m=2, cluster_n=2),
        wgmma(128, 160, cluster_n=2),
        wgmma(128, 256, cluster_m=2),
        wgmma(192, 192),
        mma(32, 64, slices=3),
        mma(128, 128),
    ],
)
def test_partial_tiles_in_every_layout(kernel, layout):
    for m, n, k in ((264, 328, 456), (8, 24, 200), (129, 264, 193)):
        check(kernel, random((m, k), np.float16, layout[0]), random((k, n), np.float16, layout[1]))


@pytest.mark.parametrize("kernel", [wgmma(64, 64), wgmma(128, 256, cluster_m=2), wgmma(128, 64, cluster_m=4)])
def test_a_block_takes_many_tiles(kernel):
    check(kernel, random((4500, 136), BF16), random((136, 2600), BF16))


@pytest.mark.parametrize("tile", [(64, 64), (128, 256)])
@pytest.mark.parametrize(("cluster_k", "slices"), [(2, 1), (5, 1), (8, 1), (1, 7), (2, 9)])
def test_split_k_is_right_and_repeatable(tile, cluster_k, slices):
    kernel = wgmma(*tile, cluster_k=cluster_k, slices=slices)
    a, b = random((2, 3, 70, 1208), np.float16), random((3, 1208, 131), np.float16, "c")
    check(kernel, a, b)
    assert multiply(kernel, a, b).tobytes() == multiply(kernel, a, b).tobytes()


@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize("layout", ["rc", "cr"])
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
    for m, n, k in ((144, 272, 400), (17, 35, 131)):
        check(kernel, random((m, k), a_type, layout[0]), random((k, n), b_type, layout[1]), result, precision=precision)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float64_tensor_cores(layout, dtype):
    for kernel in (mma(128, 128), mma(64, 32, slices=2)):
        check(kernel, random((131, 77), dtype, layout[0]), random((77, 140), dtype, layout[1]))


@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize("margin", [1, 2, 4])
def test_unaligned_operands_and_results(kernel, margin):
    a, b = random((150, 211), np.float16)[::-1, margin:], random((211, 312), np.float16)[margin:, margin:-margin]
    check(kernel, a, b, margin=margin)


@pytest.mark.parametrize(
    "kernel", [wgmma(128, 256), wgmma(64, 64, cluster_k=2), wgmma(64, 64, slices=3), mma(64, 64), mma(64, 64, slices=2)]
)
@pytest.mark.parametrize("n", [264, 77])
def test_epilogue_with_every_kind_of_operand(kernel, n):
    a, b = random((2, 140, 200), BF16), random((200, n), BF16)
    c, bias, scale = random((2, 140, n), BF16, "c"), random((1, n), np.float32), random((140, 1), np.float32)
    gate = random((140, n), BF16, seed=1)
    require(kernel)
    options = {"c": c, "beta": 0.5, "bias": bias, "scale_a": scale, "activation": "relu"}
    result = multiply(kernel, a, b, epilogue=lambda x, g: x * g, operands=[on_gpu(gate)], **options)

    def expected(total, c, bias, scale, gate):
        return np.maximum(scale * total + 0.5 * c + bias, 0) * gate

    verdict = check_product(result, a, b, epilogue=expected, operands=[c, bias, scale, gate])
    assert verdict, verdict.message


@pytest.mark.parametrize("kernel", [wgmma(64, 128), wgmma(128, 256, cluster_m=2), mma(64, 64)])
@pytest.mark.parametrize("ends", [[0, 5, 5, 140, 300], [300, 20, -7, 310, 2**31 - 1]])
def test_groups_clamp_their_ends_and_zero_the_rest(kernel, ends):
    a, b = random((330, 136), BF16), random((5, 136, 264), BF16)
    result = multiply(kernel, a, b, function=ag.grouped_matmul, offsets=np.array(ends, np.int32))
    bounds = np.maximum.accumulate(np.clip([0, *ends], 0, len(a)))
    for group, weights in enumerate(b):
        rows = slice(bounds[group], bounds[group + 1])
        assert check_product(result[rows], a[rows], weights)
    assert not result[bounds[-1] :].any()


@pytest.mark.parametrize("kernel", FAMILIES)
@pytest.mark.parametrize(("dtype", "precision"), [(BF16, "ieee"), (E4M3, "ieee"), (np.float32, "split")])
def test_batch_invariant_rows_do_not_depend_on_tile_or_layout(kernel, dtype, precision):
    a, b = random((1500, 1000), dtype), random((1000, 2048), dtype)
    options = {"dtype": np.float32, "batch_invariant": True, "precision": precision}
    whole = multiply(kernel, a, b, **options)
    for rows in (1, 17, 200):
        assert (multiply(kernel, a[-rows:], np.asfortranarray(b), **options) == whole[-rows:]).all()


@pytest.mark.parametrize("kernel", [wgmma(128, 128), wgmma(64, 64, cluster_k=2)])
def test_split_precision_survives_bad_scales_and_special_values(kernel):
    generator = np.random.default_rng(0)
    a, b = random((130, 200), np.float32), random((200, 136), np.float32)
    a *= 2.0 ** generator.integers(-60, 60, (130, 1))
    b *= 2.0 ** generator.integers(-60, 60, (1, 136))
    check(kernel, a, b, precision="split")

    wide = (random((200, 136), np.float32) * 2.0 ** generator.integers(-100, 100, (200, 136))).astype(np.float32)
    check(kernel, np.eye(200, dtype=np.float32), wide, precision="split")

    a[3, 5], a[64, 199], b[0, 135], a[9] = np.inf, np.nan, -np.inf, 0
    check(kernel, a, b, precision="split")
