"""Activations and ufuncs that are written in the few operations that every printer knows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm.problem.builder import Builder, Symbol
from anygemm.problem.dtypes import BOOL


def _logistic_weighted(build: Builder, weight: Any, x: Symbol) -> Symbol:
    return build.apply("divide", weight, build.apply("exp", -x) + 1)


def _gelu_tanh(build: Builder, x: Symbol) -> Symbol:
    # (1 + tanh u) / 2 is the logistic function of 2u, which does not cancel for negative u.
    x, scale = build.real_of(x), 2 * math.sqrt(2 / math.pi)
    return _logistic_weighted(build, x, x * (x * x * (0.044715 * scale) + scale))


def _expm1(build: Builder, x: Symbol) -> Symbol:
    half = build.apply("tanh", x * 0.5)
    is_small = build.apply("less", build.apply("absolute", x), 1)
    return build.where(is_small, half * 2 / (-half + 1), build.apply("exp", x) - 1)


def _log1p(build: Builder, x: Symbol) -> Symbol:
    # Dividing by what 1 + x really added cancels the rounding of that sum.
    total = build.real_of(x) + 1
    log = build.apply("log", total)
    corrected = build.where(build.apply("equal", total, 1), x, log * (x / (total - 1)))
    return build.where(build.apply("less", x, 1), corrected, log)


def _weigh(build: Builder, value: Any, weight: Any) -> Symbol:
    """weight * value, and 0 whatever the value is if the weight is 0."""
    value, weight = build.common(value, weight)
    is_nonzero = weight if weight.dtype == BOOL else build.node("cast", BOOL, weight)
    return build.where(is_nonzero, weight * value, build.cast(0, weight.dtype))


def _skipping_nan(op: str) -> Callable[[Builder, Symbol, Any], Symbol]:
    def extreme(build: Builder, x: Symbol, y: Any) -> Symbol:
        x, y = build.common(x, y)
        return build.where(build.apply("isnan", x), y, build.where(build.apply("isnan", y), x, build.apply(op, x, y)))

    return extreme


def _logical(op: str) -> Callable[[Builder, Symbol, Any], Symbol]:
    return lambda build, x, y: build.apply(op, build.cast(x, BOOL), build.cast(y, BOOL))


COMPOSITES: dict[str, Callable[..., Symbol]] = {
    "relu": lambda build, x: build.apply("maximum", x, 0),
    "gelu": lambda build, x: x * 0.5 * (build.apply("erf", x * math.sqrt(0.5)) + 1),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda build, x: _logistic_weighted(build, x, build.real_of(x)),
    "expit": lambda build, x: _logistic_weighted(build, 1, build.real_of(x)),
    "weigh": _weigh,
    "positive": lambda build, x: x,
    "fabs": lambda build, x: build.apply("absolute", build.real_of(x)),
    "sign": lambda build, x: build.where(build.apply("less", 0, x), 1, build.where(build.apply("less", x, 0), -1, x)),
    "square": lambda build, x: x * x,
    "reciprocal": lambda build, x: build.apply("divide", 1, x),
    "fmin": _skipping_nan("minimum"),
    "fmax": _skipping_nan("maximum"),
    "exp2": lambda build, x: build.apply("exp", x * math.log(2)),
    "expm1": _expm1,
    "log2": lambda build, x: build.apply("log", x) / math.log(2),
    "log10": lambda build, x: build.apply("log", x) / math.log(10),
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
