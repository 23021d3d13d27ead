"""Elementary functions of float32 and float64 vectors, accurate to a few ulp, with no branches and no library calls."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygemm.generators.cpu.code import F32, I32, I64, Value


class _Format(NamedTuple):
    integer: object
    fraction_bits: int
    bias: int
    # How many terms of each series reach the format's precision.
    exp_terms: int
    log_terms: int
    erf_terms: int
    erfc_terms: int
    erf_is_one: float  # from here on


_SINGLE = _Format(I32, 23, 127, exp_terms=7, log_terms=4, erf_terms=11, erfc_terms=6, erf_is_one=4)
_DOUBLE = _Format(I64, 52, 1023, exp_terms=13, log_terms=10, erf_terms=19, erfc_terms=17, erf_is_one=6)

# log(2) in two parts. The first has 9 bits, so that its product with any exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 355 / 512, -2.1219444005469058e-4


def _format(x: Value) -> _Format:
    return _SINGLE if x.element == F32 else _DOUBLE


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _power_of_two(exponent: Value, like: Value) -> Value:
    form = _format(like)
    return ((exponent + form.bias) << form.fraction_bits).viewed(like.element)


def _reduce(x: Value) -> tuple[Value, Value]:
    """Returns an integer n and a small f such that exp(x) = 2^n (1 + f)."""
    form = _format(x)
    rounder = x.like(1.5 * 2.0**form.fraction_bits)  # a sum with this has an integer in its low bits
    shifted = x.multiply_add(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.multiply_add(-_LOG2_LOW, n.multiply_add(-_LOG2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(power) for power in range(2, form.exp_terms + 1)])
    exponent = shifted.viewed(form.integer) - rounder.viewed(form.integer)
    return exponent.with_sign(True), (r * r).multiply_add(series, r)


def exp(x: Value) -> Value:
    form = _format(x)
    reach = (form.bias + form.fraction_bits + 2) * math.log(2)
    n, f = _reduce(x.at_most(reach).at_least(-reach))
    half = n >> 1  # two factors, since 2^n itself may be out of range
    return (f + 1) * _power_of_two(half, x) * _power_of_two(n - half, x)


def tanh(x: Value) -> Value:
    n, f = _reduce(abs(x).at_most(20) * 2)
    scale = _power_of_two(n, x)
    exp_minus_one = f.multiply_add(scale, scale - 1)
    return (exp_minus_one / (exp_minus_one + 2)).apply("copysign", x)


def log(x: Value) -> Value:
    form = _format(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).viewed(form.integer).with_sign(True)
    # x = 2^n m with m between sqrt(1/2) and sqrt(2), and log(m) = 2 atanh(s).
    exponent = (bits - x.like(math.sqrt(0.5)).viewed(form.integer)) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).viewed(x.element) - 1
    n = exponent.resized(I32).cast("sitofp", x.element)
    n = subnormal.select(n - form.fraction_bits, n)
    s = f / (f + 2)
    series = s * s * _polynomial(s * s, [2 / (2 * term + 3) for term in range(form.log_terms)])
    result = n.multiply_add(_LOG2_HIGH, s.multiply_add(series - f, n * _LOG2_LOW) + f)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def erf(x: Value) -> Value:
    form = _format(x)
    size = abs(x).at_most(form.erf_is_one)
    square = size * size
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(form.erf_terms)]
    near = size.multiply_add(_polynomial(square, [taylor[0] - 1, *taylor[1:]]), size)

    # From 1 on, erfc(x) exp(x^2) is a smooth function of t = 1 / (x + 2), interpolated at Chebyshev points.
    def scaled_erfc(t: float) -> float:
        return math.erfc(1 / t - 2) * math.exp((1 / t - 2) ** 2)

    domain = (1 / (form.erf_is_one + 2), 1 / 3)
    target, interpolate = np.vectorize(scaled_erfc), np.polynomial.Chebyshev.interpolate
    rough = interpolate(target, form.erfc_terms - 1, domain)
    fit = rough + interpolate(lambda t: target(t) - rough(t), form.erfc_terms - 1, domain)  # undoes its own rounding
    offset, scale = fit.mapparms()
    factor = _polynomial(scale / (size + 2) + offset, list(np.polynomial.chebyshev.cheb2poly(fit.coef)))
    n, f = _reduce(-square)
    far = (f.multiply_add(factor, factor)).multiply_add(-_power_of_two(n, x), 1)
    return (size < 1).select(near, far).apply("copysign", x)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def rint(x: Value) -> Value:
    if x.code.isa.features:
        return x.apply("rint")
    whole_from = 2.0 ** _format(x).fraction_bits  # baseline x86 has no instruction for it
    return (abs(x) < whole_from).select((abs(x) + whole_from - whole_from).apply("copysign", x), x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return (nearest > x).select(nearest - 1, nearest)


BY_NAME = {function.__name__: function for function in (exp, log, sqrt, tanh, erf, rint, floor)}
