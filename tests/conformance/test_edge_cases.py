"""Ways in which matrix libraries break, on every device, by the default choice of kernel."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import anygemm as ag
from anygemm.core.views import View
from anygemm.runtimes.registry import runtime_for
from anygemm.support.errors import UnsupportedError
from tests.support import Guarded, assert_product, guarded_product, random_values, small_integers

f16, f32, s8, u8, s32 = np.float16, np.float32, np.int8, np.uint8, np.int32


def multiply(a, b, device, **options):
    """Host arrays in and out."""
    return ag.matmul(a, b, device=device, **options)


def has_64_bits(device):
    if not runtime_for(device).device.has_float64:
        with pytest.raises(UnsupportedError, match="64"):
            multiply(np.ones((2, 2)), np.ones((2, 2)), device)
        return False
    return True


@pytest.mark.parametrize("dtype", [f32, f16])
def test_beta_zero_does_not_read_c(device, dtype):
    c = np.full((1, 2, 2), np.nan, dtype)
    assert (guarded_product(np.ones((1, 2, 3), dtype), np.ones((1, 3, 2), dtype), device, c=c, beta=0) == 3).all()


@pytest.mark.parametrize("dtype", [f32, f16, np.complex64])
@pytest.mark.parametrize("zero", [0, 0.0, np.float32(0), np.zeros(1, f32), np.zeros(1, np.complex64)], ids=repr)
def test_a_weight_of_zero_hides_what_it_weighs(device, dtype, zero):
    dtype = np.complex64 if np.iscomplexobj(zero) else dtype
    nan, ones = np.full((3, 3), np.nan, dtype), np.ones((3, 3), dtype)
    if device == "webgpu" and dtype == np.complex64:
        pytest.skip("WebGPU has no complex types")
    assert (guarded_product(nan, nan, device, c=ones, alpha=zero, scale_b=np.full(3, np.inf, f32)) == 1).all()
    assert (guarded_product(ones, ones, device, c=nan, beta=zero) == 3).all()
    assert (ag.gemm(nan, ag.pack(nan), ones, alpha=zero, device=device, memory=1 << 20) == 1).all()


def test_alpha_zero_reads_neither_operand():
    nowhere = ag.Array(runtime_for("cpu"), None, 16, View.dense(np.dtype(f32), (50, 50)))
    assert (ag.gemm(nowhere, nowhere, 2.0, alpha=0).numpy() == 2).all()
    assert ag.gemm(np.full((1, 1), None), np.full((1, 1), None), 2, alpha=0).tolist() == [[2]]
    x, step = np.full((2, 2), np.nan), ag.plan(np.ones((2, 2)), np.ones((2, 2)), alpha=np.array(1.0), bias=3)
    assert (step(x, x, alpha=np.array(0.0)) == 3).all()


def test_numbers_that_the_epilogue_does_not_use(device):
    a = small_integers((5, 5), f32)
    assert (guarded_product(a, a, device, c=0.0, beta=0, bias=1.0) == a @ a + 1).all()
    assert (guarded_product(a, a, device, alpha=2.5, epilogue=lambda x: (x * 1j, 7)[1]) == 7).all()


@pytest.mark.parametrize("dtype", [f32, f16, s8])
def test_k_zero_gives_zeros(device, dtype):
    assert (guarded_product(np.ones((3, 2, 0), dtype), np.ones((3, 0, 3), dtype), device) == 0).all()


def test_k_zero_keeps_beta_times_c(device):
    c = np.full((2, 3), 5, f32)
    assert (guarded_product(np.ones((2, 0), f32), np.ones((0, 3), f32), device, c=c, beta=2) == 10).all()


@pytest.mark.parametrize("shapes", [((0, 3), (3, 4)), ((2, 3), (3, 0)), ((0, 2, 3), (3, 4))])
def test_empty_results(device, shapes):
    a, b = (np.ones(shape, f32) for shape in shapes)
    assert ag.matmul(ag.to_device(a, device), ag.to_device(b, device)).numpy().shape == (a @ b).shape


def test_eight_bit_sums_do_not_saturate(device):
    assert multiply(np.full((1, 2), 255, u8), np.full((2, 1), 127, s8), device, dtype=s32).item() == 64770
    for value, expected in ((127, 516128), (-128, 524288)):
        x = np.full((32, 32), value, s8)
        assert (multiply(x, x, device, dtype=s32) == expected).all()


def test_int8_with_odd_m_and_b_transposed(device):
    a, b = random_values((17, 16), s8), random_values((16, 16), s8, 1)
    assert (guarded_product(a, b, device, ("row", "col")) == a.astype(np.int64) @ b).all()


def test_a_wider_dtype_applies_before_overflow(device):
    a, b = np.diag([30, 4]).astype(s8), np.diag([5, 4]).astype(s8)
    assert multiply(a, b, device, dtype=np.int16).tolist() == [[150, 0], [0, 16]]
    assert multiply(a, b, device).tolist() == (a @ b).tolist() == [[-106, 0], [0, 16]]


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, s32, np.int64])
def test_wide_integers_with_a_float_epilogue_give_float64(device, dtype):
    if dtype is np.int64 and not has_64_bits(device):
        pytest.skip(f"{device} has no 64-bit types")
    a = np.array([[4097, 1]], dtype)  # float32 cannot hold the odd numbers near its square
    for terms, expected in [
        ({"alpha": 1.0, "bias": 1}, 4097**2 + 2),
        ({"bias": np.ones(1, f32), "c": np.ones(1, f16), "beta": 2}, 4097**2 + 4),
        ({"epilogue": lambda x: x + 0.25}, 4097**2 + 1.25),
        ({"bias": 0.25, "reduce": "max"}, 4097**2 + 1.25),
    ]:
        result = ag.gemm(a, a.T, device=device, **terms)
        assert (result.dtype, result.item()) == (np.float64, expected)


def test_8_bit_integers_give_float32_unless_a_term_is_a_float64_array(device):
    a = np.ones((2, 3), s8)
    for terms in ({"alpha": 0.5}, {"scale_a": np.float64(0.1)}, {"bias": np.ones(2, f32)}, {"activation": "gelu"}):
        assert ag.gemm(a, a.T.astype(u8), device=device, **terms).dtype == f32
    assert ag.gemm(a, a.T, bias=np.full(2, 1e-10), device=device).tolist() == [[3 + 1e-10] * 2] * 2
    assert ag.gemm(a, a.T, scale_b=np.full(2, 0.1), device=device).tolist() == [[3 * 0.1] * 2] * 2


def test_the_type_of_an_integer_product_follows_its_epilogue():
    a = np.array([[2**24 + 1]])
    assert ag.gemm(a, [[1]], alpha=1.0).item() == 2**24 + 1 and ag.gemm(a, [[1]], alpha=1j).item() == (2**24 + 1) * 1j
    assert ag.gemm(a, a, epilogue=lambda x: x.astype(f32) * 0.5).dtype == f32


def test_64_bit_integers_do_not_pass_through_floats(device):
    if not has_64_bits(device):
        pytest.skip(f"{device} has no 64-bit types")
    assert multiply(np.array([2**63 + 1], np.uint64), np.array([3], np.uint64), device) == 9223372036854775811


@pytest.mark.parametrize("columns", [7, 8, 10, 20])
def test_leading_columns_of_a_wider_array(device, columns):
    dtype = np.float64 if has_64_bits(device) else f32
    a, b = small_integers((2, 2), dtype), small_integers((2, 100), dtype)
    result = ag.matmul(Guarded(a, device).array, Guarded(b, device).view(lambda x: x[:, :columns]))
    assert (np.asarray(result) == a @ b[:, :columns]).all()


def test_operands_share_a_buffer(device):
    a = Guarded(np.arange(20, dtype=f32).reshape(4, 5), device).array
    assert np.asarray(ag.matmul(a, a.T))[0].tolist() == [30, 80, 130, 180]


def test_concurrent_callers_get_their_own_results(device):
    def work(t):
        return all(
            (multiply(np.full((100_000, 3), t, f32), np.eye(3, dtype=f32).T, device) == t).all() for _ in range(5)
        )

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(12)))


def test_no_floating_point_warnings(device):
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        assert (multiply(np.ones((1, 2), f32), np.ones((2, 784), f32), device) == 2).all()


@pytest.mark.bulk
@pytest.mark.parametrize("shape", [(50, 50), (2, 999, 999)])
@pytest.mark.parametrize("dtype", [f32, f16])
def test_out_is_an_input(device, shape, dtype):
    x = Guarded(np.ones(shape, dtype), device)
    assert ag.matmul(x.array, x.array, out=x.array) is x.array
    assert (x.read() == shape[-1]).all()


def test_out_overlaps_c_out_of_step(device):
    a, values = small_integers((40, 40), f32), small_integers((41, 40), f32, 1)
    whole, operand = Guarded(values, device), Guarded(a, device).array
    ag.gemm(operand, operand, whole.view(lambda x: x[:-1].T), out=whole.view(lambda x: x[1:]))
    assert (whole.read()[1:] == a @ a + values[:-1].T).all()


@pytest.mark.parametrize("dtype", [f32, f16])
def test_c_updates_in_place_once(device, dtype):
    c, ones = Guarded(np.ones((64, 64), dtype), device), Guarded(np.ones((64, 64), dtype), device).array
    assert "overlaps" not in str(ag.plan(ones, ones, c.array, out=c.array))
    ag.gemm(ones, ones, c.array, out=c.array)
    assert (c.read() == 65).all()


def test_out_overlaps_itself(device):
    x, out = Guarded(np.ones((3, 2, 2), f32), device).array, Guarded(np.ones((2, 2), f32), device)
    stacked = out.view(lambda host: np.lib.stride_tricks.as_strided(host, (3, 2, 2), (0, *host.strides)))
    with pytest.raises(ValueError, match="out overlaps itself"):
        ag.matmul(x, x, out=stacked)


@pytest.mark.bulk
def test_bfloat16_is_summed_in_float32(device):
    x = np.ones((1024, 1024), bfloat16)
    assert (multiply(x, x, device).astype(f32) == 1024).all()


def test_float32_is_not_rounded_to_tf32(device):
    b = np.arange(2116, dtype=f32).reshape(46, 46)
    assert (multiply(np.eye(46, dtype=f32), b, device) == b).all()


def test_four_axes(device):
    assert (multiply(np.ones((1, 8, 512, 512), f32), np.ones((1, 8, 512, 32), f32), device) == 512).all()


def test_more_batch_axes_than_a_kernel_takes(device):
    a, b = small_integers((2, 1, 3, 1, 5, 6), f32), small_integers((4, 1, 2, 6, 7), f32, 1)
    a, b = a * np.ones((1, 1, 1, 2, 1, 1), f32), b * np.ones((1, 3, 1, 1, 1), f32)
    lhs, rhs = Guarded(a, device, steps=(1, 1, -2, 1, 1, 1), pad=1).array, Guarded(b, device).array
    assert "repeated" in str(ag.plan(lhs, rhs))
    assert (np.asarray(ag.matmul(lhs, rhs)) == a @ b).all()


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_offsets_past_32_bits(device):
    """No two rows are alike, so an offset that wraps round reads or spoils another's values."""
    rows = np.arange(32769)
    a = np.stack([rows % 128, rows // 128 % 128, rows // 128**2, *[np.ones_like(rows)] * 13], axis=1).astype(s8)
    b = random_values((16, 65536), s8)
    result = ag.matmul(ag.to_device(a, device), ag.to_device(b, device), dtype=s32)
    picked = [0, 1, 8191, 8192, 16383, 16384, 32767, 32768]  # around 2^31 bytes, 2^32 bytes and 2^31 elements
    picker = np.zeros((len(picked), len(rows)), s32)
    picker[range(len(picked)), picked] = 1
    expected = a[picked].astype(s32) @ b
    assert (ag.matmul(ag.to_device(picker, device), result).numpy() == expected).all()
    assert (ag.matmul(result.T, ag.to_device(picker.T, device)).numpy() == expected.T).all()
    for row, values in zip(picked, expected, strict=True):  # and where they lie, by no kernel of ours
        stored = ag.Array(
            result._runtime, result, result._address + row * 4 * 65536, View.dense(result.dtype, (65536,))
        )
        assert (stored.numpy() == values).all()


@pytest.mark.bulk
def test_vector_width_is_not_guessed_from_the_stride(device):
    a, b = (
        Guarded(np.ones((1024, 2048), f32), device, "col"),
        Guarded(np.ones((2048, 1953), f32), device, pad=7920 - 1953),
    )
    assert (np.asarray(ag.matmul(a.array, b.array)) == 2048).all()


def test_odd_k_in_float16(device):
    a, b = np.arange(6, dtype=f16).reshape(3, 2).T, np.arange(12, dtype=f16).reshape(4, 3).T
    assert guarded_product(a, b, device, ("col", "col")).tolist() == [[10, 28, 46, 64], [13, 40, 67, 94]]


@pytest.mark.bulk
@pytest.mark.parametrize("dtype", [f32, f16])
def test_batches_past_a_grid_dimension(device, dtype):
    for count, side, k in ((65536, 16, 8), (65537, 2, 2)):
        a, b = small_integers((count, side, k), dtype), small_integers((count, k, side), dtype, 1)
        assert (guarded_product(a, b, device) == a.astype(f32) @ b.astype(f32)).all()


@pytest.mark.bulk
def test_an_operand_past_a_binding_limit(device):
    a, b = small_integers((1, 8192), f32), small_integers((8192, 4097), f32, 1)
    assert ((ag.to_device(a, device) @ ag.to_device(b, device)).numpy() == a @ b).all()


@pytest.mark.parametrize("dtype", [f32, f16, bfloat16])
@pytest.mark.parametrize("m", [2, 70])
def test_nan_and_infinity_propagate(device, dtype, m):
    a, b = small_integers((m, 45), dtype), small_integers((45, 37), dtype, 1)
    a[0, 44], b[44, :3], b[7, 20], a[1, 7] = np.inf, (0, 1, -1), np.nan, 0
    result = guarded_product(a, b, device)
    assert_product(result, a, b)
    assert str(result[0, :3].astype(f32).tolist()) == "[nan, inf, -inf]"
    assert np.isnan(result[:, 20].astype(f32)).all()
