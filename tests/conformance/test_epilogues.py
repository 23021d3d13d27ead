"""Fused epilogues on every device, against the same function on NumPy arrays."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support import assert_product, guarded_product, random_values, small_integers

f16, f32, s8, s32 = np.float16, np.float32, np.int8, np.int32
M, N, K = 70, 45, 24

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}
FLOAT_FUNCTIONS = {
    "gated": lambda x, g: x / (1 + np.exp(-x)) * g,
    "selection": lambda x, g: np.where((x > 0) & (g <= 1), np.clip(x, -2, 5), np.minimum(abs(x), g) - (x == g)),
    "functions": lambda x, g: np.log(1 + x**2) + np.sqrt(abs(g)) * np.tanh(x / 8),
    "trigonometry": lambda x, g: np.sin(x) + np.arctan2(x, g) * np.arcsinh(g) + np.hypot(x, g) ** np.tanh(g),
    "rounding": lambda x, g: np.rint(x / 4) + np.floor(x / 8) * 3 - np.ceil(g) + np.trunc(x / 2),
    "casts": lambda x, g: (x * 100.03125).astype(f16).astype(f32) + (x / 4).astype(s8) + g.astype(bfloat16).astype(f32),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [f32, f16])
def test_every_named_term_together(device, dtype, activation):
    a, b = random_values((2, M, K), dtype, 1), random_values((2, K, N), dtype, 2)
    shapes = {"c": (M, N), "bias": (N,), "scale_a": (2, M, 1), "scale_b": (N,)}
    arrays = {name: random_values(shape, dtype if name == "c" else f32, 3) for name, shape in shapes.items()}
    result = guarded_product(a, b, device, alpha=0.25, beta=-1.5, activation=activation, **arrays)

    def reference(x, c, bias, scale_a, scale_b):
        return ACTIVATIONS[activation](0.25 * scale_a * x * scale_b - 1.5 * c + bias)

    assert_product(result, a, b, epilogue=reference, operands=list(arrays.values()))


@pytest.mark.parametrize("function", FLOAT_FUNCTIONS.values(), ids=FLOAT_FUNCTIONS)
def test_traced_functions(device, function):
    a, b, g = small_integers((M, K), f16, 1), small_integers((K, N), f16, 2), random_values((M, N), f32)
    result = guarded_product(a, b, device, dtype=f32, epilogue=function, operands=(g,))
    np.testing.assert_allclose(result, function(a.astype(f32) @ b.astype(f32), g), rtol=1e-5, atol=1e-5)


def test_sines_of_any_size(device):
    x = np.concatenate([[0, 1e-20, np.inf, np.nan], np.geomspace(-1e-3, -3e38, 300), np.arange(100) * 0.11]).astype(f32)
    which = np.array([[True], [False]])
    result = guarded_product(
        np.ones((2, 1), f32),
        x[None],
        device,
        epilogue=lambda x, s: np.where(s, np.sin(x), np.cos(x)),
        operands=(which,),
    )
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(result, [np.sin(x.astype(float)), np.cos(x.astype(float))], rtol=1e-6, atol=2e-7)
    assert result[0, 1] == x[1]


def test_integer_functions_are_exact(device):
    def function(x, g):
        return ((x * 37 + g) >> 3) ^ (x // g + x % g) | (g << 2) & ~x

    a, b, g = random_values((M, K), s8, 1), random_values((K, N), s8, 2), small_integers((N,), s32)
    with np.errstate(divide="ignore"):
        expected = function(a.astype(s32) @ b, g)
    assert (guarded_product(a, b, device, epilogue=function, operands=(g,)) == expected).all()


def test_requantising_int8(device):
    def requantise(x, scale):
        return np.clip(np.rint(x * scale) + 3, -128, 127).astype(s8)

    a, b = random_values((M, K), s8, 1), random_values((K, N), s8, 2)
    scale = (2.0 ** -np.arange(5, 5 + N // 9).repeat(9)).astype(f32)
    result = guarded_product(a, b, device, dtype=s8, epilogue=requantise, operands=(scale,))
    assert (result == requantise(a.astype(s32) @ b, scale)).all()


@pytest.mark.parametrize("dtype", [s8, np.uint8, s32])
def test_floats_round_to_even_and_saturate_into_integers(device, dtype):
    values = np.array([[0.5, 1.5, 2.5, -2.5, 300, -300, 3e9, -3e9, np.inf, np.nan]], f32)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = [0, 2, 2, max(-2, low), min(300, high), max(-300, low), high, low, high, 0]
    assert guarded_product(np.ones((1, 1), f32), values, device, dtype=dtype)[0].tolist() == expected
