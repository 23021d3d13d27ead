"""Composites (see composites.py) for powers, and for logarithms to the bases 2 and 10.

Each takes a float's exponent apart from its fraction, so that a power of two is exact. `power` and `log10` also compute
with half as many bits again as the type has, and round once. A result that the type can hold is then exact as well.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from anygemm.epilogue.builder import Builder, Symbol
from anygemm.support.dtypes import FLOAT32, INT32

_LOG_OF_2 = Fraction("0.693147180559945309417232121458")
_LOG_OF_10 = Fraction("2.302585092994045684017991454684")


def _upper_half(x: Symbol) -> Symbol:
    """Clears the lower half of x's significant bits. The product of two such floats is exact."""
    cleared = np.finfo(x.dtype).nmant // 2 + 1
    return x.build.view(x.build.apply("bitwise_and", x.build.view(x), -(1 << cleared)))


@dataclass(frozen=True)
class _Extended:
    """A number with extra precision, held as the sum of two floats. `high` is an upper half, and `low` is far smaller.

    The arithmetic stays right if a compiler fuses a multiplication with an addition.
    """

    high: Symbol
    low: Symbol

    @classmethod
    def of(cls, x: Symbol) -> "_Extended":
        return cls(high := _upper_half(x), x - high)

    @classmethod
    def of_sum(cls, large: Symbol, small: Symbol) -> "_Extended":
        return cls(high := _upper_half(large + small), large - high + small)

    @classmethod
    def constant(cls, number: Fraction, like: Symbol) -> "_Extended":
        unit = Fraction(2) ** (math.frexp(number)[1] - (np.finfo(like.dtype).nmant + 1) // 2)
        return cls(*(like.build.cast(float(part), like.dtype) for part in (number - number % unit, number % unit)))

    @property
    def rounded(self) -> Symbol:
        return self.high + self.low

    def __add__(self, smaller: "_Extended") -> "_Extended":
        high = _upper_half(self.high + smaller.high)
        return _Extended(high, self.high - high + smaller.high + (self.low + smaller.low))

    def __mul__(self, other: "_Extended") -> "_Extended":
        return _Extended.of_sum(self.high * other.high, self.high * other.low + self.low * other.rounded)


def _polynomial(x: _Extended, coefficients: Sequence[Fraction]) -> _Extended:
    """Evaluates a polynomial by Horner's rule, with extra precision for the first two terms, which are the largest."""
    first, second = (_Extended.constant(each, x.high) for each in coefficients[:2])
    rest = x.rounded * float(coefficients[-1])
    for coefficient in reversed(coefficients[2:-1]):
        rest = (rest + float(coefficient)) * x.rounded
    return first + x * _Extended.of_sum(second.high, second.low + rest)


def _exponent_and_fraction(build: Builder, x: Symbol) -> tuple[Symbol, Symbol]:
    """Returns a whole n and an m from sqrt(1/2) to sqrt(2), such that x = 2^n m. x must be positive and finite."""
    info = np.finfo(x.dtype)
    is_subnormal = build.apply("less", x, float(info.smallest_normal))
    bits = build.view(build.where(is_subnormal, x * 2.0**info.nmant, x))
    least, width = build.view(build.cast(math.sqrt(0.5), x.dtype)), build.cast(info.nmant, bits.dtype)
    exponent = build.node("right_shift", bits.dtype, bits - least, width)
    n = build.cast(build.cast(exponent, INT32), x.dtype)
    fraction = build.view(bits - build.node("left_shift", bits.dtype, exponent, width))
    return build.where(is_subnormal, n - info.nmant, n), fraction


def _reach(x: Symbol) -> int:
    """Returns an exponent so large that 2^exponent overflows x's type, and 2^-exponent underflows to 0."""
    return np.finfo(x.dtype).maxexp * 3 // 2


def _scaled(build: Builder, x: Symbol, n: Symbol) -> Symbol:
    """Builds 2^n x for a whole n within `_reach`. 2^n is applied as two factors, as it may itself be out of range."""
    info, half = np.finfo(x.dtype), build.apply("rint", n * 0.5)
    for exponent in (half, n - half):
        bits = build.view(exponent + (2.0**info.nmant + info.maxexp - 1))  # its low bits are the biased exponent
        x *= build.view(build.node("left_shift", bits.dtype, bits, build.cast(info.nmant, bits.dtype)))
    return x


def _exp2(build: Builder, x: Symbol) -> Symbol:
    x = build.apply("minimum", build.apply("maximum", x, -_reach(x)), _reach(x))
    n = build.apply("rint", x)
    return _scaled(build, build.apply("exp", (x - n) * math.log(2)), n)


def _has_finite_log(build: Builder, x: Symbol) -> Symbol:
    return build.apply("less", 0, x) * build.apply("isfinite", x)


def _log2(build: Builder, x: Symbol) -> Symbol:
    n, m = _exponent_and_fraction(build, x)
    return n + build.apply("log", build.where(_has_finite_log(build, x), m, x)) * (1 / math.log(2))


def _extended_log2(build: Builder, x: Symbol) -> _Extended:
    """Builds log2(2^n m) from the series log(m) = 2 (s + s^3 / 3 + s^5 / 5 + ...), where s = (m - 1) / (m + 1)."""
    n, m = _exponent_and_fraction(build, x)
    inverse, divisor = build.apply("divide", 1, m + 1), _Extended.of_sum(build.cast(1, x.dtype), m)
    high = _upper_half((m - 1) * inverse)
    s = _Extended(high, (m - 1 - high * divisor.high - high * divisor.low) * inverse)
    # As s ** 2 <= 0.03, these terms leave an error that stays under an ulp when `power` multiplies it by `_reach`.
    series = [2 / _LOG_OF_2 / (2 * term + 1) for term in range(6 if x.dtype == FLOAT32 else 12)]
    return _Extended(n, build.cast(0, x.dtype)) + s * _polynomial(s * s, series)


def _log10(build: Builder, x: Symbol) -> Symbol:
    log = _extended_log2(build, x) * _Extended.constant(_LOG_OF_2 / _LOG_OF_10, x)
    return build.where(_has_finite_log(build, x), log.rounded, build.apply("log", x))


def _power_of_size(build: Builder, x: Symbol, y: Symbol) -> Symbol:
    """Builds x ** y for x >= 0, as 2^n 2^f, where n is whole and n + f = y log2(x). It does not handle 0 ** 0."""
    exponent = _Extended.of(y) * _extended_log2(build, x)
    n = build.apply("rint", exponent.rounded)
    series = [_LOG_OF_2**term / math.factorial(term) for term in range(9 if x.dtype == FLOAT32 else 15)]
    result = _scaled(build, _polynomial(_Extended.of_sum(exponent.high - n, exponent.low), series).rounded, n)
    rough = y * build.apply("log", x)
    is_in_reach = build.apply("less", build.apply("absolute", rough), _reach(x) * math.log(2))
    # Any other result is 0, infinity or NaN.
    return build.where(is_in_reach, result, build.apply("maximum", rough, 0) * float(np.finfo(x.dtype).max))


def power(build: Builder, *values: Any) -> Symbol:
    """Builds x ** y for floats, with the special cases of C's `pow`.

    The result is 1 if y is 0 or x is 1, even if the other is NaN. A negative x gives a negative result for an odd y. A
    finite negative x gives NaN for a fractional y, and sqrt(x) supplies that NaN.
    """
    x, y = build.ordered("power", *values)
    if x.dtype.kind != "f":
        raise TypeError("an epilogue cannot raise an integer to a computed power; use .astype(np.float32) first")
    size = build.apply("absolute", x)
    is_one = build.apply("equal", y, 0) + build.apply("equal", size, 1) * (
        build.apply("equal", x, 1) + build.apply("equal", y, y)
    )
    result = build.where(is_one, 1, _power_of_size(build, size, y))
    is_whole, is_even = (build.apply("equal", build.apply("floor", each), each) for each in (y, y * 0.5))
    is_odd, is_fraction = build.apply("bitwise_xor", is_whole, is_even), build.apply("logical_not", is_whole)
    is_complex = is_fraction * build.apply("less", x, 0) * build.apply("isfinite", x)
    signed = build.where(is_odd * build.apply("signbit", x), -result, result)
    return build.where(is_complex, build.apply("sqrt", x), signed)


POWERS: dict[str, Callable[..., Symbol]] = {"exp2": _exp2, "log2": _log2, "log10": _log10}
