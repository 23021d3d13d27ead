"""Composites (see composites.py) for the trigonometric and hyperbolic functions and their inverses.

All of them take real floats. Only sin, cos and tanh are primitives that the kernel generators implement themselves.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm.epilogue.builder import Builder, Symbol
from anygemm.support.dtypes import FLOAT32

_HUGE = 1e8  # past this, x * x + 1 rounds to x * x even in float64, since 1e16 exceeds 2 ** 53


def is_negative(build: Builder, x: Symbol) -> Symbol:
    """Tests the sign bit of x, which -0.0 and a NaN may have too."""
    return build.apply("less", build.view(x), 0)


def copysign(build: Builder, x: Symbol, y: Symbol) -> Symbol:
    """Works on the bits, because a GPU's float instructions may lose the sign of a NaN."""
    size, sign = build.view(x), build.view(y)
    changes = build.apply("bitwise_and", build.apply("bitwise_xor", size, sign), np.iinfo(size.dtype).max)
    return build.view(build.apply("bitwise_xor", sign, changes))


def _odd(function: Callable[[Builder, Symbol], Symbol]) -> Callable[[Builder, Symbol], Symbol]:
    """Extends a function of x >= 0 to negative x, by f(-x) = -f(x)."""
    return lambda build, x: copysign(build, function(build, build.apply("absolute", x)), x)


def _arctan(build: Builder, x: Symbol) -> Symbol:
    """Builds arctan(x) for x >= 0.

    Subtracting 0, 45 or 90 degrees from the angle leaves at most 22.5 degrees, for which the Taylor series converges
    quickly. The three ranges meet at tan(22.5 degrees) = sqrt(2) - 1 and tan(67.5 degrees) = sqrt(2) + 1.
    """
    is_steep, is_flat = build.apply("less", 1 + math.sqrt(2), x), build.apply("less", x, math.sqrt(2) - 1)

    def by_range(steep: Any, middle: Any, flat: Any) -> Symbol:
        return build.where(
            is_steep, build.cast(steep, x.dtype), build.where(is_flat, build.cast(flat, x.dtype), middle)
        )

    rest, series = by_range(-1, x - 1, x) / by_range(x, x + 1, 1), build.cast(0, x.dtype)
    # As rest ** 2 <= 0.172, the first term left out is below rounding error after 9 terms in float32, or 20 in float64.
    for power in reversed(range(1, 9 if x.dtype == FLOAT32 else 20)):
        series = (series + (-1) ** power / (2 * power + 1)) * (rest * rest)
    return rest * series + rest + by_range(math.pi / 2, math.pi / 4, 0)


def _arctan2(build: Builder, y: Symbol, x: Symbol) -> Symbol:
    rise, run = (build.apply("absolute", each) for each in (y, x))
    # Equal magnitudes are a special case, because 0 / 0 and infinity / infinity are NaN.
    slope = build.where(build.apply("equal", rise, run), build.apply("sign", run), rise / run)
    angle = _arctan(build, slope)
    return copysign(build, build.where(is_negative(build, x), -angle + math.pi, angle), y)


def _half_exp(build: Builder, x: Symbol) -> Symbol:
    """Builds exp(x) / 2 in a way that stays finite for slightly larger x than exp(x) itself does."""
    root = build.apply("exp", x * 0.5)
    return root * 0.5 * root


def _sinh(build: Builder, x: Symbol) -> Symbol:
    """Builds sinh(x) for x >= 0. Below 1 it uses expm1, because exp(x) - exp(-x) would cancel."""
    rise, half = build.apply("expm1", x), _half_exp(build, x)
    far = half - build.apply("divide", 0.25, half)
    return build.where(build.apply("less", x, 1), (rise + rise / (rise + 1)) * 0.5, far)


def _cosh(build: Builder, x: Symbol) -> Symbol:
    half = _half_exp(build, build.apply("absolute", x))
    return half + build.apply("divide", 0.25, half)


def _inverse_hyperbolic(build: Builder, x: Symbol, excess: Symbol) -> Symbol:
    """Builds arcsinh(x) or arccosh(x) as log(1 + excess), where the caller computes `excess` from x.

    For a huge x, where `excess` may overflow, both functions equal log(2x), which is used instead.
    """
    is_huge = build.apply("less", _HUGE, x)
    log = build.apply("log1p", build.where(is_huge, x - 1, excess))
    return build.where(is_huge, log + math.log(2), log)


def _hypot(build: Builder, x: Symbol, y: Symbol) -> Symbol:
    """Builds sqrt(x * x + y * y) from the ratio of the two magnitudes, so that no square overflows."""
    sizes = [build.apply("absolute", each) for each in (x, y)]
    long, short = build.apply("maximum", *sizes), build.apply("minimum", *sizes)
    ratio = build.where(build.apply("equal", short, 0), 0, short / long)
    length = long * build.apply("sqrt", ratio * ratio + 1)
    return build.where(build.apply("isinf", x), sizes[0], build.where(build.apply("isinf", y), sizes[1], length))


TRIGONOMETRY: dict[str, Callable[..., Symbol]] = {
    "tan": lambda build, x: build.apply("sin", x) / build.apply("cos", x),
    "arctan": _odd(_arctan),
    "arctan2": _arctan2,
    "arcsin": _odd(lambda build, x: _arctan(build, x / build.apply("sqrt", (-x + 1) * (x + 1)))),
    "arccos": lambda build, x: _arctan(build, build.apply("sqrt", (-x + 1) / (x + 1))) * 2,
    "sinh": _odd(_sinh),
    "cosh": _cosh,
    "arcsinh": _odd(lambda build, x: _inverse_hyperbolic(build, x, x + x * x / (build.apply("sqrt", x * x + 1) + 1))),
    "arccosh": lambda build, x: _inverse_hyperbolic(
        build, x, x - 1 + build.apply("sqrt", x - 1) * build.apply("sqrt", x + 1)
    ),
    "arctanh": _odd(lambda build, x: build.apply("log1p", x * 2 / (-x + 1)) * 0.5),
    "hypot": _hypot,
    **dict.fromkeys(("deg2rad", "radians"), lambda build, x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda build, x: x * (180 / math.pi)),
}
