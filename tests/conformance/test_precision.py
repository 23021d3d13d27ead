"""Cases in which a needless rounding would show, on every evaluator of epilogues."""

import ml_dtypes
import mpmath
import numpy as np
import pytest

import anygemm as ag
from anygemm.generators.triton import interpreting
from anygemm.support import dtypes
from tests.support import random_values, require, small_integers

f32, f64 = np.float32, np.float64
ONE = np.ones((1, 1), f32)


@pytest.fixture(params=["cpu", "cuda", "opencl", "webgpu", "triton"])
def route(request):
    """The options that send host arrays to one evaluator."""
    if request.param != "triton":
        return {"device": require(request.param)}
    pytest.importorskip("triton")
    return {"device": "cpu" if interpreting() else require("cuda"), "kernel": "triton.pointer"}


@pytest.fixture(params=[f32, f64])
def real(request, route):
    if (route["device"], request.param) == ("webgpu", f64):
        pytest.skip("WebGPU has no float64")
    return request.param


@pytest.fixture
def apply(route, real):
    """Applies a function to rows of values, as the epilogue of a product with K = 0."""

    def run(function, *rows):
        rows = tuple(np.array(each, real) for each in rows)
        a, b = np.zeros((1, 0), real), np.zeros((0, rows[0].size), real)
        return ag.gemm(a, b, epilogue=lambda _, *values: function(*values), operands=rows, **route)[0]

    return run


def test_powers_of_two_are_exact(apply, real, route):
    info = np.finfo(real)
    exponents = np.arange(info.minexp - info.nmant * (route["device"] != "webgpu"), info.maxexp)
    powers = np.ldexp(real(1), exponents)
    np.testing.assert_array_equal(apply(np.exp2, exponents), powers)
    np.testing.assert_array_equal(apply(lambda x: 2**x, exponents), powers)
    np.testing.assert_array_equal(apply(np.log2, powers), exponents)


def test_the_logarithms_of_powers_of_ten_are_whole(apply, real):
    exponents = np.arange(most := int(np.log10(np.finfo(real).max)), 1 - most, -1)
    np.testing.assert_array_equal(apply(np.log10, [float(f"1e{each}") for each in exponents]), exponents)


def test_a_power_that_the_type_holds_is_exact(apply, real):
    most = 2 ** (np.finfo(real).nmant + 1)
    x, y, powers = np.array([(x, y, x**y) for x in range(-12, 100) for y in range(54) if abs(x**y) <= most]).T
    np.testing.assert_array_equal(apply(np.power, x, y), powers)
    np.testing.assert_array_equal(apply(np.power, x * x, y / 2), abs(powers))


def test_powers_and_logarithms_are_within_a_few_ulp(apply, real, route):
    random, info = np.random.default_rng(0), np.finfo(real)
    exponents = random.uniform(info.minexp + 2, info.maxexp - 2, 300).astype(real)
    x = np.concatenate([2 ** exponents[:150], random.uniform(0.5, 2, 150)], dtype=real)
    for function, reference, *rows in [
        (np.exp2, lambda x: 2**x, exponents),
        (np.log2, lambda x: mpmath.log(x, 2), x),
        (np.log10, mpmath.log10, x),
        (np.power, mpmath.power, x, exponents[::-1] / np.log2(x)),
        (lambda x: x**63, lambda x: x**63, x[150:]),
    ]:
        with mpmath.workprec(80):
            exact = [reference(*map(mpmath.mpf, values)) for values in np.transpose(rows).tolist()]
            pairs = zip(apply(function, *rows).tolist(), exact, strict=True)
            ulps = max(abs(got - want) / float(np.spacing(real(abs(want)))) for got, want in pairs)
        assert ulps <= (3 if route["device"] != "webgpu" else 16), function


def test_powers_and_logarithms_of_special_values(apply, real):
    values = real([-np.inf, -3e38, -3, -1, -0.5, -0.0, 0, 1e-30, 0.5, 1, 2, 2000, 3e38, np.inf, np.nan])
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    for function, *rows in [(np.power, x, y), (np.exp2, values), (np.log2, values), (np.log10, values)]:
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(apply(function, *rows), function(*rows), rtol=1e-6, atol=1e-37)


def test_the_sign_of_a_nan_is_read_and_written(apply, real):
    values = real([np.nan, -np.nan, 0, -0.0, 2, -np.inf])
    np.testing.assert_array_equal(apply(np.signbit, values), [0, 1, 0, 1, 0, 1])
    np.testing.assert_array_equal(apply(lambda x: np.copysign(3, x), values), [3, -3] * 3)
    assert np.signbit(apply(np.copysign, values, values[::-1])).tolist() == [True, False] * 3


def test_float64_arrays_are_read_whole(route):
    late, early = np.array([1.7e9 + 1]), np.array([1.7e9])
    result = ag.gemm(ONE, ONE, epilogue=lambda s, u, v: s * (u - v), operands=(late, early), **route)
    assert result == 1 and result.dtype == f32
    assert ag.gemm(ONE * 1e9, ONE, alpha=0.1, bias=np.array([1 - 1e8]), **route) == 1


@pytest.mark.parametrize("kernel", ["cuda.mma", "cuda.*"])
@pytest.mark.parametrize("real", [f32, f64])
def test_a_power_after_a_product_on_tensor_cores(kernel, real):
    a, b = (abs(small_integers(shape, np.float16)) for shape in ((1000, 64), (64, 1000)))
    bias = np.arange(1000, dtype=real)
    result = ag.gemm(a, b, bias=bias, epilogue=lambda x: x**1.5, dtype=f32, device=require("cuda"), kernel=kernel)
    np.testing.assert_allclose(result, (a.astype(f64) @ b + bias) ** 1.5, rtol=2e-7)


def test_a_reduction_reads_float64_arrays_whole(device):
    a, b, bias = ONE * 1e8, np.ones((1, 2), f32), np.array([1 - 1e8, 2 - 1e8])
    assert [ag.gemm(a, b, bias=bias, reduce=op, device=device) for op in ("sum", "argmax")] == [3, 1]


def test_only_a_float64_array_that_is_read_widens_the_epilogue():
    def types(**arguments):
        problem = ag.plan(ONE, ONE, **arguments)._planned.product.problem
        return problem.accumulator, dtypes.FLOAT64 in [node.dtype for node in problem.epilogue.nodes]

    assert types(bias=np.ones(1)) == (f32, True)
    assert types(alpha=0.1, bias=f64(0.1)) == types(c=np.ones((1, 1)), beta=0) == (f32, False)


@pytest.mark.parametrize("dtype", [dtypes.FLOAT16, dtypes.BFLOAT16, *dtypes.FLOAT8S], ids=str)
def test_a_float64_is_rounded_once_to_a_narrow_float(route, dtype):
    codes = np.arange(
        np.array(ml_dtypes.finfo(dtype).max, dtype).view(f"u{dtype.itemsize}"), dtype=f"u{dtype.itemsize}"
    )
    codes = codes[:: 1 if dtype.itemsize == 1 else 127]
    below, above = (each.view(dtype).astype(f64) for each in (codes, codes + 1))
    ties = (below + above) / 2
    values = np.concatenate([ties * (1 - 2**-40), ties, ties * (1 + 2**-40), [1e-300, 1e300, np.inf, np.nan]])
    overflow = f32(np.inf).astype(dtype).astype(f64)
    expected = np.concatenate([below, np.where(codes % 2, above, below), above, [0, overflow, overflow, np.nan]])
    values, expected = (np.concatenate([each, -each]) for each in (values, expected))
    zeros = np.zeros((1, values.size), f32)
    stored = ag.gemm(ONE, zeros, bias=values, dtype=dtype, **route)
    cast = ag.gemm(ONE, zeros, epilogue=lambda _, x: x.astype(dtype), operands=(values,), **route)
    np.testing.assert_array_equal([stored[0].astype(f64), cast[0]], [expected, expected])


def test_a_long_sum_of_bytes_is_exact_before_it_is_scaled(device):
    a = random_values((4, 300_000), np.uint8)
    expected = (a.astype(np.int64) @ a.T / 2).astype(f32)
    np.testing.assert_array_equal(ag.gemm(a, a.T.copy(), alpha=0.5, device=device), expected, strict=True)


@pytest.mark.parametrize("dtype", [f32, f64])
def test_integer_sums_past_53_bits_are_exact(device, dtype):
    a, b = np.full((1, 4001), 2**31 - 1, np.int32), np.full((4001, 1), 2**15 - 1, np.int16)
    a[0, 2000], b[2000], b[2001:] = 1, 1, 1 - 2**15
    assert ag.gemm(a, b, alpha=0.5, dtype=dtype, device=device) == 0.5


def test_int32_sums_do_not_wrap_on_their_way_to_a_float_function(device):
    a = np.full((1, 4), 100_000, np.int32)
    assert ag.gemm(a, a.T, epilogue=lambda s: s * 1.0, device=device) == 4e10
