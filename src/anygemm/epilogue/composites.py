"""A *composite* is an activation or a ufunc that is written in terms of the primitive operations of expression.py.

Kernel generators therefore implement only the primitives. On bool symbols, `+` means or and `*` means and.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm.epilogue.builder import Builder, Symbol
from anygemm.epilogue.powers import POWERS, power
from anygemm.epilogue.trigonometry import TRIGONOMETRY, copysign, is_negative
from anygemm.support.dtypes import BOOL


def _logistic_weighted(build: Builder, weight: Any, x: Symbol) -> Symbol:
    """Builds weight * sigmoid(x), as weight / (1 + exp(-x))."""
    return build.apply("divide", weight, build.apply("exp", -x) + 1)


def _gelu_tanh(build: Builder, x: Symbol) -> Symbol:
    """Builds GELU's tanh approximation: x (1 + tanh u) / 2, where u = sqrt(2 / pi) (x + 0.044715 x^3).

    (1 + tanh u) / 2 is computed as sigmoid(2u), which is equal but does not suffer cancellation for negative u.
    """
    x, scale = build.real_of(x), 2 * math.sqrt(2 / math.pi)
    return _logistic_weighted(build, x, x * (x * x * (0.044715 * scale) + scale))


def _expm1(build: Builder, x: Symbol) -> Symbol:
    """Builds exp(x) - 1. For |x| < 1 it avoids cancellation by using 2t / (1 - t), where t = tanh(x / 2)."""
    half = build.apply("tanh", x * 0.5)
    is_small = build.apply("less", build.apply("absolute", x), 1)
    return build.where(is_small, half * 2 / (-half + 1), build.apply("exp", x) - 1)


def _log1p(build: Builder, x: Symbol) -> Symbol:
    # Rounding makes total - 1 differ from x. Scaling the logarithm by x / (total - 1) cancels that error.
    total = build.real_of(x) + 1
    log = build.apply("log", total)
    corrected = build.where(build.apply("equal", total, 1), x, log * (x / (total - 1)))
    return build.where(build.apply("less", x, 1), corrected, log)


def _weigh(build: Builder, value: Any, weight: Any) -> Symbol:
    """Builds weight * value, except that a weight of 0 gives 0 even if the value is NaN or infinite."""
    value, weight = build.common(value, weight)
    is_nonzero = weight if weight.dtype == BOOL else build.node("cast", BOOL, weight)
    return build.where(is_nonzero, weight * value, build.cast(0, weight.dtype))


def _skipping_nan(op: str) -> Callable[[Builder, Symbol, Any], Symbol]:
    """Makes fmin or fmax from the "minimum" or "maximum" operation: if one input is NaN, the other is the result."""

    def extreme(build: Builder, x: Symbol, y: Any) -> Symbol:
        x, y = build.common(x, y)
        return build.where(build.apply("isnan", x), y, build.where(build.apply("isnan", y), x, build.apply(op, x, y)))

    return extreme


def _logical(op: str) -> Callable[[Builder, Symbol, Any], Symbol]:
    return lambda build, x, y: build.apply(op, build.cast(x, BOOL), build.cast(y, BOOL))


def _cbrt(build: Builder, x: Symbol) -> Symbol:
    size = build.apply("absolute", x)
    rough = build.apply("exp", build.apply("log", size) / 3)
    root = rough + (size / (rough * rough) - rough) / 3  # one step of Newton's method
    return build.where(build.apply("less", 0, size) * build.apply("isfinite", size), copysign(build, root, x), x)


def _log_of_sum(unit: float) -> Callable[[Builder, Symbol, Symbol], Symbol]:
    """Makes logaddexp for the base whose natural logarithm is `unit`."""

    def log_of_sum(build: Builder, x: Symbol, y: Symbol) -> Symbol:
        # Equal inputs are a special case, because x - y is NaN if both are the same infinity.
        gap = build.where(build.apply("equal", x, y), 0, build.apply("absolute", x - y))
        return build.apply("maximum", x, y) + build.apply("log1p", build.apply("exp", gap * -unit)) / unit

    return log_of_sum


def _logit(build: Builder, x: Symbol) -> Symbol:
    """Builds log(x / (1 - x)).

    The result is near 0 around x = 0.5, where only the log1p form is accurate. That form loses digits as x nears 0, so
    the plain one is used up to x = 0.25.
    """
    near_zero = build.apply("log1p", (x * 2 - 1) / (-x + 1))
    return build.where(build.apply("less", 0.25, x), near_zero, build.apply("log", x / (-x + 1)))


def _of_reals(name: str, function: Callable[..., Symbol]) -> Callable[..., Symbol]:
    """Wraps `function` so that its inputs are promoted to one float type, and complex inputs are refused."""
    return lambda build, *values: function(build, *build.ordered(name, *values, least_rank=2))


_OF_REALS: dict[str, Callable[..., Symbol]] = {
    **POWERS,
    **TRIGONOMETRY,
    "cbrt": _cbrt,
    "copysign": copysign,
    "signbit": is_negative,
    "heaviside": lambda build, x, y: build.where(build.apply("equal", x, 0), y, (build.apply("sign", x) + 1) * 0.5),
    "logaddexp": _log_of_sum(1.0),
    "logaddexp2": _log_of_sum(math.log(2)),
    "logit": _logit,
}

COMPOSITES: dict[str, Callable[..., Symbol]] = {
    **{name: _of_reals(name, function) for name, function in _OF_REALS.items()},
    "power": power,
    # The two halves of `clip`. They differ from maximum and minimum only in their gradients at a tie.
    "at_least": lambda build, x, limit: build.apply("maximum", x, limit),
    "at_most": lambda build, x, limit: build.apply("minimum", x, limit),
    "relu": lambda build, x: build.apply("maximum", x, 0),
    "gelu": lambda build, x: x * 0.5 * (build.apply("erf", x * math.sqrt(0.5)) + 1),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda build, x: _logistic_weighted(build, x, build.real_of(x)),
    "expit": lambda build, x: _logistic_weighted(build, 1, build.real_of(x)),
    "weigh": _weigh,
    "positive": lambda build, x: x,
    "as_real": lambda build, x: build.real_of(x),
    "fabs": lambda build, x: build.apply("absolute", build.real_of(x)),
    "sign": lambda build, x: build.where(build.apply("less", 0, x), 1, build.where(build.apply("less", x, 0), -1, x)),
    "square": lambda build, x: x * x,
    "reciprocal": lambda build, x: build.apply("divide", 1, x),
    "fmin": _skipping_nan("minimum"),
    "fmax": _skipping_nan("maximum"),
    "expm1": _expm1,
    "log1p": _log1p,
    "ceil": lambda build, x: -build.apply("floor", -x),
    "trunc": lambda build, x: build.where(build.apply("less", x, 0), build.apply("ceil", x), build.apply("floor", x)),
    "greater": lambda build, x, y: build.apply("less", y, x),
    "greater_equal": lambda build, x, y: build.apply("less_equal", y, x),
    "isnan": lambda build, x: build.apply("not_equal", x, x),
    "isfinite": lambda build, x: build.apply(
        "less_equal", build.apply("absolute", build.real_of(x)), float(np.finfo(build.real_of(x).dtype).max)
    ),
    "isinf": lambda build, x: build.apply("logical_not", build.apply("isfinite", x) + build.apply("isnan", x)),
    "logical_and": _logical("bitwise_and"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "logical_not": lambda build, x: build.apply("bitwise_xor", build.cast(x, BOOL), build.cast(True, BOOL)),
    "invert": lambda build, x: (
        build.apply("logical_not", x) if x.dtype == BOOL else -build.ordered("invert", x, most_rank=1)[0] - 1
    ),
}
