"""Products with quantised weights, by every kernel that decodes them and by every route."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.encoding import NORMAL_FLOAT, Levels
from anygemm.generators.cpu.isa import INSTRUCTION_SETS
from anygemm.ops.quantised.weights import view_of
from anygemm.runtimes.cpu.host import host_features
from anygemm.support.dtypes import BFLOAT16, FLOAT8_E4M3
from tests.support import Guarded, random_values, require
from tests.support.quantised import FORMATS, assert_product, weights_of

# Between them, these have every kind of code and field.
LAYOUTS = ["int4", "nf4", "Q4_K", "Q5_1", "Q6_K", "gptq8", "Q2_K", "Q3_K", "mxfp4", "nvfp4", "fp8"]
KERNELS = [
    *("cpu.decoding", "cpu.blocked", "cuda.wgmma", "cuda.mma", "cuda.blocked", "cuda.direct"),
    *("opencl.direct", "opencl.blocked", "webgpu.direct", "webgpu.blocked"),
]
USABLE = [name for name, isa in INSTRUCTION_SETS.items() if host_features().issuperset(isa.features)]


def product(x, weights, device, **options):
    return np.asarray(ag.matmul(ag.to_device(x, device), ag.to_device(weights, device), **options))


def device_of(kernel):
    device = require(kernel.partition(".")[0])
    if kernel not in map(str, ag.kernels(device)):
        pytest.skip(f"this GPU has no {kernel}")
    return device


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name):
    weights, values = weights_of(name)
    for rows, precision in ((1, "ieee"), (70, "ieee"), (3, "int8"), (3, "fp8")):
        x = random_values((rows, 512), "f4")
        assert_product(ag.matmul(x, weights.T, precision=precision), x, values.T, precision=precision)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_identity_gives_each_weight_back(kernel, name):
    device, (weights, values) = device_of(kernel), weights_of(name, 24, 256)
    for dtype in (BFLOAT16, np.float16) if "mma" in kernel else (np.float32,):
        result = product(np.eye(256, dtype=dtype), weights.T, device, kernel=kernel)
        np.testing.assert_array_equal(result, values.T.astype(dtype), strict=True)


@pytest.mark.parametrize("name", [*LAYOUTS, "int8", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "NVFP4", "block_fp8"])
@pytest.mark.parametrize("kernel", ["cuda.wgmma", "cuda.mma"])
def test_tensor_cores_round_each_weight_to_the_nearest_or_settle_a_near_tie(kernel, name):
    """A few rows make `cuda.wgmma` scale the sums, and many the weights."""
    device, (weights, values) = device_of(kernel), weights_of(name, 24, 256)
    for dtype, step in itertools.product((BFLOAT16, np.float16), (1, 17, 37)):
        result = product(np.eye(256, dtype=dtype)[::step].copy(), weights.T, device, kernel=kernel).astype("f4")
        exact = values.T[::step]
        assert (np.abs(result - exact) <= np.abs(exact.astype(dtype) - exact) + np.abs(exact) * 2.0**-13).all()


@pytest.mark.parametrize("name", ["fp8", "block_fp8"])
def test_rows_rounded_to_float8(name):
    device = device_of("cuda.wgmma")
    for shape, n, layout in (((131, 300), 136, "row"), ((2, 3, 260, 1100), 200, "col"), ((600, 512), 4000, "row")):
        (weights, values), x = weights_of(name, n, shape[-1]), random_values(shape, BFLOAT16)
        x *= (2.0 ** np.random.default_rng(0).integers(-20, 20, (*shape[:-1], 1))).astype(BFLOAT16)
        # In each 128 elements of a row, these float8 values share a power of two and one is 448, so none is rounded.
        exact = random_values(shape, "f4").astype(FLOAT8_E4M3).astype(BFLOAT16)
        exact[..., ::128], powers = 448, [0] * 60 + [-7, -20]
        exact *= (2.0 ** np.random.default_rng(1).choice(powers, (*shape[:-1], 9)).repeat(128, -1))[..., : shape[-1]]
        b = ag.to_device(weights.T, device)
        for tile in (
            "",
            ":tile_m=128:tile_n=256:cluster_k=1",
            ":tile_m=64:tile_n=64:cluster_k=2",
        ):
            options = {"precision": "fp8", "kernel": f"cuda.wgmma{tile}"}
            a = Guarded(x, device, layout=layout).array
            assert "to float8" in str(ag.plan(a, b, **options))
            assert_product(np.asarray(ag.matmul(a, b, **options)), x, values.T, precision="fp8")
            result, wide = product(exact, weights.T, device, dtype="f4", **options), exact.astype(float)
            assert (np.abs(result - wide @ values.T) <= 2.0**-9 * (np.abs(wide) @ np.abs(values.T))).all()


def test_a_small_block_of_a_rounded_row_keeps_its_precision():
    x, weight = random_values((200, 512), BFLOAT16), random_values((64, 512), "f4")
    x[::37, :128] *= BFLOAT16.type(1e7)
    weight[:, :128] = 0
    weights = ag.quantize(weight, "fp8")
    result = product(x, weights.T, device_of("cuda.wgmma"), precision="fp8", kernel="cuda.wgmma")
    assert_product(result, x, weights.dequantize().T, precision="fp8")


def test_special_values_stay_in_their_rows_when_rounded_to_float8():
    x = np.ones((140, 512), BFLOAT16)
    x[0, 3], x[1, 500], x[2] = np.nan, np.inf, 0
    result = product(x, weights_of("fp8")[0].T, device_of("cuda.wgmma"), precision="fp8", kernel="cuda.wgmma")
    assert not np.isfinite(result[:2]).any() and not result[2].any() and np.isfinite(result[3:]).all()


@pytest.mark.parametrize("kernel", KERNELS)
def test_any_table_of_levels_can_be_read(kernel):
    device, codes = device_of(kernel), np.random.default_rng(0).integers(0, 16, (24, 256))
    codes[:, ::128] = 0  # the level -1, so that each group's scale is 1
    weights, squares = ag.quantize(np.float32(NORMAL_FLOAT.values)[codes], "nf4"), np.arange(16) ** 2 - 50
    coded = replace(weights._coded, coding=replace(weights._coded.coding, levels=Levels("sq", tuple(squares.tolist()))))
    other = ag.Quantized(weights._owner, view_of(coded, codes.shape, True), np.asarray)
    np.testing.assert_array_equal(other.dequantize(), squares[codes])
    identity = np.eye(256, dtype=np.float16 if "mma" in kernel else np.float32)
    np.testing.assert_array_equal(product(identity, other.T, device, kernel=kernel), squares[codes].T)


@pytest.mark.parametrize("kernel", KERNELS)
def test_edges_inside_guards(kernel):
    device = device_of(kernel)
    sizes = [(1, 8, 1), (5, 24, 129), (17, 136, 300)] + [(130, 200, 1100), (300, 72, 9000)] * (
        device in ("cpu", "cuda")
    )
    for m, n, k in sizes if kernel == "cuda.wgmma" else [(m, n - 1, k) for m, n, k in sizes]:
        weights, x = ag.quantize(random_values((n, k), "f4"), "int4", 32), random_values((m, k), BFLOAT16)
        a, out = Guarded(x, device), Guarded(np.zeros((m, n), BFLOAT16), device, poisoned=True)
        ag.matmul(a.array, ag.to_device(weights.T, device), out=out.array, kernel=kernel)
        assert_product(out.read(), x, weights.dequantize().T)


@pytest.mark.parametrize("name", LAYOUTS)
def test_whole_pairs_of_slabs_in_registers(device, name):
    if device == "cpu":
        pytest.skip("for the kernel of GPUs")
    (weights, values), x = weights_of(name, 24, 768), random_values((3, 768), "f4")
    kernel = f"{device}.direct:rows=1:columns=2:depth=32:k_lanes=16:split_k=1"
    assert_product(product(x, weights.T, device, kernel=kernel), x, values.T)


@pytest.mark.parametrize("isa", USABLE)
def test_each_instruction_set(isa, pretend):
    pretend("cpu", architecture=isa)
    for name in ("nf4", "Q6_K", "Q8_0", "Q4_K", "IQ4_XS", "mxfp4", "fp8"):
        (weights, values), x = weights_of(name), random_values((11, 512), BFLOAT16 if name == "Q4_K" else "f4")
        for kernel, precision in (("cpu.blocked", "ieee"), ("cpu.decoding", "ieee" if name == "nf4" else "int8")):
            assert_product(
                ag.matmul(x, weights.T, kernel=kernel, precision=precision), x, values.T, precision=precision
            )


@pytest.mark.parametrize("isa", USABLE)
@pytest.mark.parametrize("name", ["IQ4_NL", "NVFP4"])
def test_each_instruction_set_looks_levels_up_exactly(isa, name, pretend):
    pretend("cpu", architecture=isa)
    (weights, values), identity = weights_of(name), np.eye(512, dtype="f4")
    for x, kernel in ((identity, "cpu.decoding"), (identity.astype("f8"), "cpu.decoding"), (identity, "cpu.blocked")):
        np.testing.assert_array_equal(ag.matmul(x, weights.T, kernel=kernel), values.T)
    tolerance = 2**-8 if isa == "amx" else 1e-6  # AMX rounds the weights to bfloat16 for this many rows
    np.testing.assert_allclose(ag.matmul(identity, weights.T, precision="int8"), values.T, rtol=tolerance)


@pytest.mark.parametrize("name", ["int4", "Q5_0", "Q6_K", "Q8_0", "gptq8", "Q2_K", "IQ4_NL", "NVFP4"])
def test_bytes_never_saturate(name):
    """An A that is all 127 or all -127 loses nothing to rounding."""
    weights, values = weights_of(name)
    x = np.float32([[127], [-127]]) * np.ones(512, "f4")
    np.testing.assert_allclose(
        ag.matmul(x, weights.T, precision="int8"), x @ values.T.astype(float), atol=0.05, rtol=1e-4
    )


@given(data=st.data())
def test_shapes_strides_and_types(data):
    m, n, k = (data.draw(st.integers(1, most)) for most in (20, 70, 400))
    weights = ag.quantize(random_values((n, k), "f4"), "int4", data.draw(st.sampled_from([32, 50, 128])))
    batch, dtype = (
        data.draw(st.sampled_from([(), (), (2,), (2, 3)])),
        data.draw(st.sampled_from(["f4", "f4", "f8", ">f2"])),
    )
    is_sideways, precision = data.draw(st.integers(0, 3)) == 3, data.draw(st.sampled_from(["ieee", "int8"]))
    b, steps = weights if is_sideways else weights.T, [data.draw(st.sampled_from([1, 1, -2])) for _ in (*batch, m, k)]
    x = Guarded(
        random_values((*batch, m, b.shape[0]), dtype), layout=data.draw(st.sampled_from(["row", "col"])), steps=steps
    ).host
    result = ag.matmul(x, b, precision=precision)
    assert_product(result, x.astype(result.dtype), b.dequantize(), precision=precision)
    assert result.dtype.itemsize == x.itemsize


@pytest.mark.parametrize("name", ["int4", "shuffled"])
def test_routes(name, device):
    (weights, values), x, y = weights_of(name, 72), random_values((9, 512), "f4"), random_values((9, 72), "f4")
    assert_product(product(x, weights.T, device), x, values.T)
    assert_product(product(y, weights, device), y, values)
    assert_product(product(x, weights.T, device, kernel=f"{device}.naive"), x, values.T)
    assert_product(product(x, weights.T, device, memory=1 << 15), x, values.T)
    assert_product(ag.matmul(x, weights.T, device=device), x, values.T)
    assert_product(ag.matmul(x, weights.T, device=device, memory=20_000), x, values.T)
    assert_product((x[0] @ weights.T)[None], x[:1], values.T)


def test_weights_past_one_binding(pretend):
    pretend("webgpu", max_binding=12_000)
    (weights, values), x = weights_of("int4", 100), random_values((2, 512), "f4")
    assert_product(product(x, weights.T, "webgpu"), x, values.T)


def test_an_epilogue_and_a_plan(device):
    (first, values), (second, others) = (
        weights_of("int4"),
        (w := ag.quantize(np.ones((40, 512)), "int4"), w.dequantize()),
    )
    x, bias = random_values((6, 512), BFLOAT16), random_values(40, "f4")
    a, added, b = (ag.to_device(each, device) for each in (x, bias, first.T))
    plan = ag.plan(a, b, alpha=0.5, bias=added, activation="relu")
    finish = {"epilogue": lambda total, bias: np.maximum(0.5 * total + bias, 0), "operands": [bias]}
    assert_product(np.asarray(plan(a, b, bias=added)), x, values.T, **finish)
    assert_product(np.asarray(plan(a, ag.to_device(second.T, device), bias=added)), x, others.T, **finish)
    assert "q4/128" in str(plan) and "decode the" not in str(plan)
    np.testing.assert_array_equal(ag.gemm(a, b, alpha=0, bias=added), np.tile(bias.astype(BFLOAT16), (6, 1)))


def test_repeated_calls_tell_weights_apart():
    x, pairs = random_values((2, 512), "f4"), [weights_of(name) for name in ("Q4_0", "Q4_1", "int4", "awq")]
    for weights, values in pairs * 3:
        assert_product(x @ weights.T, x, values.T)


@pytest.mark.parametrize("precision", ["ieee", "int8"])
def test_batch_invariance(device, precision):
    weights, x = weights_of("int4", 64, 2048)[0].T, random_values((70, 2048), BFLOAT16)
    options = {"batch_invariant": True, "precision": precision, "dtype": "f4"}
    np.testing.assert_array_equal(
        product(x[:1], weights, device, **options), product(x, weights, device, **options)[:1]
    )


@pytest.mark.parametrize("precision", ["ieee", "int8"])
def test_special_values_stay_in_their_rows(precision):
    x = np.ones((4, 512), "f4")
    x[0, 3], x[1, 500], x[2] = np.nan, np.inf, 0
    result = ag.matmul(x, weights_of("int4")[0].T, precision=precision)
    assert not np.isfinite(result[:2]).any() and not result[2].any() and np.isfinite(result[3]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ag.matmul(w, x.T), "a is quantised"),
        (lambda x, w: x[:, 1:] @ w.T, "mismatch in the summed dimension"),
        (lambda x, w: x.astype(int) @ w.T, "a has type int64"),
        (lambda x, w: ag.einsum("ik,jk", x, w), "quantised array can only be"),
        (lambda x, w: ag.matmul(x, x.T, precision="int8"), "is for a b of quantised weights"),
        (lambda x, w: ag.matmul(x[:, :40], w, memory=1000), "budget of 1000 bytes"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((2, 512), "f4"), weights_of("int4")[0])
