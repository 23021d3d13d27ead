"""The formulas of the distance metrics, and the bounds on their rounding errors. Most build epilogue expressions.

Every metric is ranked by a *measure*, which is least for the best row. A measure can be summed directly from two rows,
in float64, which is accurate but slow. The *quick form* instead estimates it from the product p = x . y and one *term*
for each row, which is made from the row's sum of squares:

    metric        measure          term t(x)       estimate
    Euclidean     |x - y|^2 / 2    |x|^2 / 2       t(x) + t(y) - p
    cosine        1 - cos          1 / |x|         1 - p t(x) t(y)
    inner         -(x . y)         sqrt(e) |x|     -(p + t(x) t(y))

Given the relative error e of the product, the estimate is lowered by as much as rounding could have raised it, which
makes it a lower bound. A row's term is NaN if its products might overflow, or for a cosine underflow, so such a row is
always measured directly.

The other metrics have no quick form: see `direct_sums.py`.
"""

from typing import Literal, NamedTuple, get_args

import numpy as np

from anygemm.core.measures import LEAST_KEY
from anygemm.epilogue.builder import Symbol
from anygemm.support.dtypes import DType

Metric = Literal["euclidean", "sqeuclidean", "cosine", "inner", "manhattan", "chebyshev", "hamming", "jaccard"]
METRICS = get_args(Metric)
QUICK_METRICS = METRICS[:4]  # those that have a quick form
# A row whose sum of squares lies between these is well clear of float32's underflow and overflow.
_LEAST_SQUARES, _MOST_SQUARES = 2.0**-80, 2.0**100
# A row is scaled to this Euclidean norm before it is rounded to int16. Each element then fits int16, and by the
# Cauchy-Schwarz inequality the dot product of two rows fits int32.
_UNITS_IN_ROW = 32000


def measure_of(metric: str) -> str:
    """The name by which kernels know a metric's measure. Both Euclidean metrics have the same one."""
    return metric.removeprefix("sq")


class Summing(NamedTuple):
    """Fixes how `distances` sums, for a caller that must be as accurate as another library."""

    real: DType
    is_direct: bool  # whether a Euclidean distance is summed from differences, and not by the quick form


class QuickForm(NamedTuple):
    """The formulas that estimate one metric's measure from a product."""

    metric: str
    # A bound on the error of a product or a sum of squares, as a share of |x| |y|. It holds for any order of addition.
    error: float

    @classmethod
    def of(cls, metric: str, depth: int, real: DType, precision: str = "ieee") -> "QuickForm":
        """Works out the error for rows of `depth` elements that are summed in `real`.

        Each addition loses up to half an ulp of a sum of squares and, on a tensor core, up to 0.75 ulp of a product:
        1.25 in all. The 16 extra additions are a margin. To that is added the error of rounding the operands to
        `precision`.
        """
        # Rounding to int16 moves each of the two rows by up to sqrt(depth) / 2 units. The factor 1.03 is a margin.
        rounding = {"tf32": 2.0**-9, "split": 2.0**-19, "int16": 1.03 * depth**0.5 / _UNITS_IN_ROW}.get(precision, 0)
        return cls(metric, 1.25 * (depth + 16) * float(np.finfo(real).eps) + rounding)

    def term(self, squares: Symbol, error: float) -> Symbol:
        """Returns a row's term, given its sum of squares, or NaN if the row must be measured directly."""
        build = squares.build
        is_safe = build.apply("less", squares, _MOST_SQUARES)
        if self.metric == "cosine":
            is_safe *= build.apply("less", _LEAST_SQUARES, squares)
            term = build.apply("divide", 1.0, build.apply("sqrt", squares))
        elif self.metric == "inner":
            term = build.apply("sqrt", (squares + _LEAST_SQUARES) * error)
        else:
            term = (squares - squares * error) * 0.5
        return build.where(is_safe, term, build.apply("sqrt", -squares - 1.0))  # the root of a negative number is NaN

    def estimate(self, product: Symbol, x: Symbol, y: Symbol, error: float) -> Symbol:
        """Estimates the measure from the product and the terms `x` and `y`.

        The estimate is a lower bound if both this method and `term` are given an `error` of at least `self.error`.
        """
        if self.metric == "cosine":
            return product.build.apply("subtract", 1.0 - error, product * (x * y))
        return -(product + x * y) if self.metric == "inner" else x + y - product

    def doubt(self, tolerance: float) -> float:
        """Returns the threshold below which an estimate is in doubt, so that its pair must be measured directly.

        For the Euclidean metrics the threshold is a share of the sum of the two terms, and an estimate above it gives a
        distance within the relative `tolerance`. A square root halves a relative error, hence the 2, and 0.9 is a
        margin. A cosine need only have a small absolute error, so its estimate is in doubt only within 64 errors of
        zero, or fewer for long rows.
        """
        if self.metric == "cosine":
            return min(64 * self.error, 2 * self.error + 0.005)
        return self.error + self.error / (0.9 * tolerance * (2 if self.metric == "euclidean" else 1))

    def trusted_distance(self, product: Symbol, x: Symbol, y: Symbol, doubt: float) -> Symbol:
        """Returns the distance that the estimate gives, or -1 if the estimate is in doubt and must be measured."""
        build, estimate = product.build, self.estimate(product, x, y, 0.0)
        least = doubt if self.metric == "cosine" else (x + y) * doubt + LEAST_KEY
        estimate = build.apply("minimum", estimate, 2.0) if self.metric == "cosine" else estimate
        return build.where(build.apply("less_equal", least, estimate), distance(self.metric, estimate), -1.0)


def centre_of(real: DType, *values: Symbol) -> Symbol:
    """Returns the median of three values, or 0 if the median is NaN or huge."""
    build = values[0].build
    a, b, c = (build.cast(value, real) for value in values)
    median = build.apply(
        "maximum", build.apply("minimum", a, b), build.apply("minimum", build.apply("maximum", a, b), c)
    )
    return build.where(build.apply("less", build.apply("absolute", median), _MOST_SQUARES), median, 0.0)


def unit_of(squares: Symbol) -> Symbol:
    """Returns the value that the integer 1 stands for when a row with this sum of squares is rounded to int16.

    A tiny number is added to the squares, so that a row of zeros is not divided by zero.
    """
    return squares.build.apply("sqrt", squares + _LEAST_SQUARES / 4096) * (1 / _UNITS_IN_ROW)


def distance(metric: str, measure: Symbol) -> Symbol:
    """Converts a measure to the value that the caller is given for this metric."""
    if measure_of(metric) != "euclidean":
        return measure.build.apply("subtract", 0.0, measure) if metric == "inner" else measure
    return measure + measure if metric == "sqeuclidean" else measure.build.apply("sqrt", measure + measure)
