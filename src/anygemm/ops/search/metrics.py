"""Distances, in two forms: quickly from a product, with a bound on the error, and exactly from a *measure*.

A measure is summed directly, in float64, and is least for the best row. It is half the squared distance, 1 - cos, or
minus the inner product. The quick form takes one *term* for each row of x and of y, which is made from the sum of its
squares. The term is NaN where the product might overflow or underflow, so such a row is always measured.
"""

from typing import Literal, NamedTuple, get_args

import numpy as np

from anygemm.core.measures import LEAST_KEY
from anygemm.epilogue.builder import Symbol
from anygemm.support.dtypes import DType

Metric = Literal["euclidean", "sqeuclidean", "cosine", "inner"]
METRICS = get_args(Metric)
_LEAST_SQUARES, _MOST_SQUARES = 2.0**-80, 2.0**100
_UNITS_IN_ROW = 32000  # the length of one that is rounded to int16. Its products then fit int32.


def measure_of(metric: str) -> str:
    """The name by which kernels know a metric's measure. Both Euclidean metrics have the same one."""
    return metric.removeprefix("sq")


class QuickForm(NamedTuple):
    metric: str
    error: float  # of a product or a sum of squares, over |x| |y|, in whatever order it is added up

    @classmethod
    def of(cls, metric: str, depth: int, real: DType, precision: str = "ieee") -> "QuickForm":
        """Each addition loses half an ulp of a sum of squares, and a tensor core's up to 0.75 of a product."""
        rounding = {"tf32": 2.0**-9, "split": 2.0**-19, "int16": 1.03 * depth**0.5 / _UNITS_IN_ROW}.get(precision, 0)
        return cls(metric, 1.25 * (depth + 16) * float(np.finfo(real).eps) + rounding)

    def term(self, squares: Symbol, error: float) -> Symbol:
        build = squares.build
        is_safe = build.apply("less", squares, _MOST_SQUARES)
        if self.metric == "cosine":
            is_safe *= build.apply("less", _LEAST_SQUARES, squares)
            term = build.apply("divide", 1.0, build.apply("sqrt", squares))
        elif self.metric == "inner":
            term = build.apply("sqrt", (squares + _LEAST_SQUARES) * error)
        else:
            term = (squares - squares * error) * 0.5
        return build.where(is_safe, term, build.apply("sqrt", -squares - 1.0))

    def estimate(self, product: Symbol, x: Symbol, y: Symbol, error: float) -> Symbol:
        """Of the measure. It is a lower bound if this and the terms are given the error."""
        if self.metric == "cosine":
            return product.build.apply("subtract", 1.0 - error, product * (x * y))
        return -(product + x * y) if self.metric == "inner" else x + y - product

    def doubt(self, tolerance: float) -> float:
        """The least estimate that is good enough. A Euclidean one's is a share of its two terms."""
        if self.metric == "cosine":
            return 64 * self.error
        return self.error + self.error / (0.9 * tolerance * (2 if self.metric == "euclidean" else 1))

    def trusted_distance(self, product: Symbol, x: Symbol, y: Symbol, doubt: float) -> Symbol:
        """Or -1, if it has to be measured."""
        build, estimate = product.build, self.estimate(product, x, y, 0.0)
        least = doubt if self.metric == "cosine" else (x + y) * doubt + LEAST_KEY
        estimate = build.apply("minimum", estimate, 2.0) if self.metric == "cosine" else estimate
        return build.where(build.apply("less_equal", least, estimate), distance(self.metric, estimate), -1.0)


def centre_of(real: DType, *values: Symbol) -> Symbol:
    """The median of three, or 0 if that is NaN or huge."""
    build = values[0].build
    a, b, c = (build.cast(value, real) for value in values)
    median = build.apply(
        "maximum", build.apply("minimum", a, b), build.apply("minimum", build.apply("maximum", a, b), c)
    )
    return build.where(build.apply("less", build.apply("absolute", median), _MOST_SQUARES), median, 0.0)


def unit_of(squares: Symbol) -> Symbol:
    """The value of 1 in a row that is rounded to int16."""
    return squares.build.apply("sqrt", squares + _LEAST_SQUARES / 4096) * (1 / _UNITS_IN_ROW)


def distance(metric: str, measure: Symbol) -> Symbol:
    if metric in ("cosine", "inner"):
        return measure if metric == "cosine" else measure.build.apply("subtract", 0.0, measure)
    return measure + measure if metric == "sqeuclidean" else measure.build.apply("sqrt", measure + measure)
