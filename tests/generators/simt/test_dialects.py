"""Each dialect's conversions and functions against NumPy's, element by element."""

import math

import numpy as np
import pytest

import anygemm as ag
from anygemm.support import dtypes

NARROW_FLOATS = [dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT8_E4M3, dtypes.FLOAT8_E5M2]


def apply(gpu, function, values, dtype, **options):
    """A product with K = 0 is its epilogue alone."""
    a, b = (ag.to_device(np.zeros(shape, np.float32), gpu) for shape in ((1, 0), (0, values.size)))
    operands = (ag.to_device(values, gpu),)
    return ag.gemm(a, b, epilogue=lambda _, x: function(x), operands=operands, dtype=dtype, **options).numpy()[0]


def every_value(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def assert_same_numbers(actual, expected):
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_float_widens_exactly(gpu, dtype):
    assert_same_numbers(apply(gpu, lambda x: x, every_value(dtype), np.float32), every_value(dtype))


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrowing_rounds_to_nearest_even_and_overflows_as_numpy_does(gpu, dtype):
    with np.errstate(all="ignore"):
        exact = np.unique(every_value(dtype).astype(np.float64))
        exact = exact[np.isfinite(exact)]
        beyond = exact[-1] + (exact[-1] - exact[-2]) / 2
        ties = np.array([*(exact[1:] + exact[:-1]) / 2, beyond, -beyond], np.float32)
        special = np.float32([np.nan, np.inf, -np.inf, 3e38, 1e-30])
        values = np.concatenate(
            [exact.astype(np.float32), ties, *(np.nextafter(ties, to) for to in special[1:3]), special]
        )
        assert_same_numbers(apply(gpu, lambda x: x, values, dtype), values.astype(dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32"])
def test_floats_saturate_when_stored_as_integers(gpu, dtype):
    values = np.float32([np.nan, np.inf, -np.inf, 2.5, 3.5, -2.5, 2**31, 2**31 - 128, -(2**31), 2**32, 1e20, -1e20])
    limits = np.iinfo(dtype)
    expected = np.clip(np.rint(np.nan_to_num(values.astype(float))), limits.min, limits.max)
    np.testing.assert_array_equal(apply(gpu, lambda x: x, values, dtype), expected)


@pytest.mark.parametrize("function", [np.tanh, np.log], ids=lambda function: function.__name__)
def test_functions_keep_their_relative_accuracy(gpu, function):
    sizes = np.geomspace(1e-12, 100, 2000)
    values = np.float32([*sizes, *(1 + sizes), *(1 - sizes[sizes < 1]), np.nan])
    np.testing.assert_allclose(apply(gpu, function, values, np.float32), function(values.astype(float)), rtol=2e-6)


def test_exact_gelu(gpu):
    values = np.linspace(-8, 8, 2001, dtype=np.float32)[None]
    result = ag.gemm(np.ones((1, 1), np.float32), values, activation="gelu", device=gpu)
    expected = [x / 2 * (1 + math.erf(x / math.sqrt(2))) for x in values[0].tolist()]
    np.testing.assert_allclose(result[0], expected, rtol=1e-6, atol=1e-6)


def test_no_approximation_comes_before_a_step_function(gpu):
    if gpu == "webgpu":
        pytest.skip("WGSL's own division may be off by 2.5 units in the last place")
    values = np.arange(1, 2000, dtype=np.float32)
    np.testing.assert_array_equal(apply(gpu, lambda x: np.floor(3 * x / x), values, np.float16), 3)


def test_an_epilogue_too_long_to_inline(gpu):
    def long(x):
        for step in range(30):
            x = x * 3 + step
        return x

    a = np.arange(-8, 8, dtype=np.int32).reshape(4, 4)
    np.testing.assert_array_equal(ag.gemm(a, a, epilogue=long, device=gpu, kernel=f"{gpu}.blocked"), long(a @ a))
