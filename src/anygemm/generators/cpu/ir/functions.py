"""Generates elementary functions of float32 and float64 vectors, accurate to a few ulp, with no library calls."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.generators.cpu.ir.code import F32, F64, I32, I64, WORD, Value


class _Format(NamedTuple):
    """The constants of one floating-point format."""

    integer: object  # the LLVM integer type of the same width
    fraction_bits: int
    bias: int  # the exponent's bias
    # The number of terms that each series needs to reach the format's precision.
    exp_terms: int
    log_terms: int
    erf_terms: int
    erfc_terms: int
    sine_terms: int
    erf_is_one: float  # erf(x) rounds to 1 for every x from this value up


_SINGLE = _Format(I32, 23, 127, exp_terms=7, log_terms=4, erf_terms=11, erfc_terms=6, sine_terms=5, erf_is_one=4)
_DOUBLE = _Format(I64, 52, 1023, exp_terms=13, log_terms=10, erf_terms=19, erfc_terms=17, sine_terms=8, erf_is_one=6)

# The natural logarithm of 2, as a sum of two parts. The first has 9 bits, so its product with any exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 355 / 512, -2.1219444005469058e-4
_PI_BITS = 1196  # 46 pieces of 26 bits: enough of pi to reduce the largest float64 modulo 2 pi


def _format(x: Value) -> _Format:
    return _SINGLE if x.element == F32 else _DOUBLE


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The coefficients start with that of the lowest power."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _power_of_two(exponent: Value, like: Value) -> Value:
    """Returns 2^exponent in the type of `like`. The integer exponent must be that of a normal number."""
    form = _format(like)
    return ((exponent + form.bias) << form.fraction_bits).viewed(like.element)


def _reduce(x: Value) -> tuple[Value, Value]:
    """Returns an integer n and a small f such that exp(x) = 2^n (1 + f)."""
    form = _format(x)
    rounder = x.like(1.5 * 2.0**form.fraction_bits)  # adding this rounds to an integer, held in the sum's low bits
    shifted = x.multiply_add(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.multiply_add(-_LOG2_LOW, n.multiply_add(-_LOG2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(power) for power in range(2, form.exp_terms + 1)])
    exponent = shifted.viewed(form.integer) - rounder.viewed(form.integer)
    return exponent.with_sign(True), (r * r).multiply_add(series, r)


def exp(x: Value) -> Value:
    form = _format(x)
    reach = (form.bias + form.fraction_bits + 2) * math.log(2)  # past this, exp gives infinity or 0
    n, f = _reduce(x.at_most(reach).at_least(-reach))
    half = n >> 1  # 2^n is applied as two factors, since it may itself be out of range
    return (f + 1) * _power_of_two(half, x) * _power_of_two(n - half, x)


def decay(x: Value, precise: bool) -> Value:
    """Computes exp(x) of float32 that is not positive, in half the steps of `exp`. It is for a softmax.

    The relative error is about 2e-7 if `precise`, and otherwise 1e-4. A result under 2^-115 becomes 0, so that
    multiplying by it meets no subnormal numbers, which are slow on some CPUs.
    """
    rounder = x.like(1.5 * 2.0**23 + _SINGLE.bias)  # leaves the biased exponent in the sum's low bits
    shifted = x.multiply_add(1 / math.log(2), rounder)
    fraction = x.multiply_add(1 / math.log(2), rounder - shifted)
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, 5 if precise else 3, (-0.5, 0.5))
    power = _polynomial(fraction, list(fit.convert(kind=np.polynomial.Polynomial).coef))
    return (x < -80).select(0, power * (shifted.viewed(I32) << 23).viewed(F32))


def tanh(x: Value) -> Value:
    # tanh(x) = (exp(2x) - 1) / (exp(2x) + 1), which rounds to 1 from x = 20 up, even in float64.
    n, f = _reduce(abs(x).at_most(20) * 2)
    scale = _power_of_two(n, x)
    exp_minus_one = f.multiply_add(scale, scale - 1)
    return (exp_minus_one / (exp_minus_one + 2)).apply("copysign", x)


def log(x: Value) -> Value:
    form = _format(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).viewed(form.integer).with_sign(True)
    # Write x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Then log(1 + f) = 2 atanh(s), for s = f/(f + 2).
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
    """Computes erf(x) from its Taylor series where |x| < 1, and as 1 - erfc(x) elsewhere."""
    form = _format(x)
    size = abs(x).at_most(form.erf_is_one)
    square = size * size
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(form.erf_terms)]
    near = size.multiply_add(_polynomial(square, [taylor[0] - 1, *taylor[1:]]), size)

    # For x >= 1, erfc(x) exp(x^2) is a smooth function of t = 1 / (x + 2). It is interpolated at Chebyshev points.
    def scaled_erfc(t: float) -> float:
        return math.erfc(1 / t - 2) * math.exp((1 / t - 2) ** 2)

    domain = (1 / (form.erf_is_one + 2), 1 / 3)
    target, interpolate = np.vectorize(scaled_erfc), np.polynomial.Chebyshev.interpolate
    rough = interpolate(target, form.erfc_terms - 1, domain)
    # A second fit, to the residual, corrects the rounding errors of the first.
    fit = rough + interpolate(lambda t: target(t) - rough(t), form.erfc_terms - 1, domain)
    offset, scale = fit.mapparms()
    factor = _polynomial(scale / (size + 2) + offset, list(np.polynomial.chebyshev.cheb2poly(fit.coef)))
    n, f = _reduce(-square)
    far = (f.multiply_add(factor, factor)).multiply_add(-_power_of_two(n, x), 1)
    return (size < 1).select(near, far).apply("copysign", x)


@functools.cache
def _pi(bits: int) -> int:
    """Returns pi * 2^bits as an integer, by Machin's formula. The last few bits are wrong."""

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** term * ((1 << bits) // ((2 * term + 1) * n ** (2 * term + 1))) for term in range(bits // 4))

    return 16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """Returns a whole number n and a small r such that x = r + n pi / 2, modulo 2 pi. All three are float64.

    This is Cody and Waite's reduction, with pi / 2 in three parts. The first two have 33 bits each, so their products
    with n are exact for |x| up to 2^19. A vector with any larger lane also goes through `_quarter_turns_of_huge`.
    """
    code, pi, quarter = x.code, _pi(_PI_BITS), _pi(_PI_BITS) >> _PI_BITS - 127  # `quarter` is pi / 2 times 2^128
    parts = quarter >> 96 << 96, quarter % 2**96 >> 63 << 63, quarter % 2**63
    n, r = rint(x * (2 / math.pi)), x
    for part in parts:
        r = n.multiply_add(-part / 2**128, r)
    turns, rest, is_huge = code.variable(n), code.variable(r), abs(x) > 2**19
    with code.when(Value(code, code.builder.bitcast(is_huge.ir, ir.IntType(x.lanes))).differs(0)):
        n, r = _quarter_turns_of_huge(x, (2 << 2 * _PI_BITS) // pi)
        turns.set(is_huge.select(n, turns.get()))
        rest.set(is_huge.select(r, rest.get()))
    return turns.get(), rest.get()


def _quarter_turns_of_huge(x: Value, inverse: int) -> tuple[Value, Value]:
    """Reduces an x of any size as `_quarter_turns` does, after Payne and Hanek. `inverse` is 2 / pi times 2^_PI_BITS.

    x is split into halves of 26 and 27 bits, and 2 / pi into pieces of 26 bits. The product of a half and a piece then
    fits in float64's 53 bits, so it is exact, and so is its remainder modulo 4. Those remainders are summed: `n`
    collects the whole part, `high` the fraction, and `low` the rounding errors.
    """
    code, count = x.code, _PI_BITS // 26 - 1
    table = code.room(count * WORD)
    for index in range(count):
        (table + index * WORD).store(code.constant((inverse >> _PI_BITS - 26 * (index + 1)) % 2**26 / 2**26, F64))
    upper = (x.viewed(I64) & -(1 << 27)).viewed(F64)
    halves = [code.variable(upper), code.variable(x - upper)]
    n, high, low = (code.variable(x.like(0)) for _ in range(3))
    with code.loop(table, table + count * WORD, WORD) as address:
        for half in halves:
            product = half.get() * address.load(F64).splat(x.lanes)
            term = product - rint(product * 0.25) * 4
            total = high.get() + term
            taken = total - high.get()
            # The rounding error of `total`, by Knuth's two-sum.
            low.add((high.get() - (total - taken)) + (term - taken))
            n.add(rint(total))
            high.set(total - rint(total))
            half.set(half.get() * 2.0**-26)
    return n.get(), (high.get() + low.get()) * (math.pi / 2)


def _sine(x: Value, quarters_ahead: int) -> Value:
    """Computes sin(x + quarters_ahead * pi / 2). The argument is reduced in float64, even if x is float32."""
    form, is_single = _format(x), x.element == F32
    n, r = _quarter_turns(x.cast("fpext", F64) if is_single else x)
    # Adding 1.5 * 2^52 leaves the whole number in the low bits of the float64.
    quadrant = (n + (1.5 * 2.0**52 + quarters_ahead)).viewed(I64).resized(form.integer)
    r = r.cast("fptrunc", F32) if is_single else r
    odd, even = (
        r * r * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + extra) for n in range(1, form.sine_terms + 1)])
        for extra in (1, 0)
    )
    value = (quadrant & 1).equals(0).select(r.multiply_add(odd, r), even + 1)
    return (quadrant & 2).equals(0).select(value, -value)


def sin(x: Value) -> Value:
    return x.equals(0).select(x, _sine(x, 0))  # keeps the sign of a zero


def cos(x: Value) -> Value:
    return _sine(x, 1)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def rint(x: Value) -> Value:
    """Rounds to the nearest whole number, with ties to even."""
    if x.code.isa.features:
        return x.apply("rint")
    # Baseline x86 has no rounding instruction. Every float from `whole_from` up is whole, so adding that and
    # subtracting it again rounds a smaller one.
    whole_from = 2.0 ** _format(x).fraction_bits
    return (abs(x) < whole_from).select((abs(x) + whole_from - whole_from).apply("copysign", x), x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return (nearest > x).select(nearest - 1, nearest)


BY_NAME = {function.__name__: function for function in (exp, log, sqrt, tanh, erf, sin, cos, rint, floor)}
