"""The operation of `nearest` and `distances`: its checks, and the problem that its arrays make."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from anygemm.call.operation import Operation
from anygemm.core.matrix import Matrix
from anygemm.core.measures import BIT_MEASURES, real_for
from anygemm.core.normalise import (
    CallArrays,
    Product,
    check_writable,
)
from anygemm.core.options import Options
from anygemm.core.problem import QUANTISED_PRECISIONS, Problem
from anygemm.core.reduction import MOST_COLUMNS
from anygemm.core.views import Shape, View
from anygemm.epilogue.builder import Builder
from anygemm.ops.search.metrics import METRICS, Metric, Summing
from anygemm.ops.search.traits import NO_TRAITS, Traits
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT32, FLOAT64, INT32

if TYPE_CHECKING:
    from anygemm.planning.program import Program
    from anygemm.planning.rules import Rule

# The limit on k. The lowering treats a query's list as one NumPy element, which at 16 bytes a neighbour is then 1 GiB.
_MOST_NEIGHBOURS = 2**26
_MOST_BIT_BYTES = 2**26  # the limit on a row of a bit metric, so that the bits of two rows can be counted in int32


@dataclass(frozen=True, kw_only=True)
class SearchProduct(Product):
    """A normalised search, whose `problem` is x @ y.T. That problem's operand, if it has one, is y's sums of squares.

    For `nearest`, the problem's `out` is M x N with a stride of 0 along each row. It points at each query's first
    distance.
    """

    indices: Matrix | None  # where `nearest` stores the indices of the best rows
    factors_coincide: bool  # whether x and y start at the same address


@dataclass(frozen=True)
class Search(Operation):
    """Finds the distances from each row of x to every row of y, or to the `k` best. A is x, and B is y transposed."""

    metric: Metric
    k: int | None = None  # the number of best rows. None asks for every distance.
    has_squares: bool = False  # whether the call's last array holds the sum of the squares of each row of y
    # Whether y is x, and `batch_invariant` was set only to make the result exactly symmetric, not by the caller.
    is_symmetric: bool = False
    traits: Traits = NO_TRAITS
    summing: Summing | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or self.metric not in METRICS:
            raise ValueError(f"unknown metric {self.metric!r}; choose from {', '.join(METRICS)}")

    @property
    def array_names(self) -> tuple[str, ...]:
        return ("x", "y", "out", *["the indices"] * (self.k is not None), *["y's squares"] * self.has_squares)

    def result_shape(self, x: View, y: View) -> Shape:
        """Checks x and y, and returns the result's shape. A vector x is one query, and the result is then a vector."""
        for name, view in (("x", x), ("y", y)):
            if dtypes.native(view.dtype) not in (dtypes.BOOL, *dtypes.INTEGERS, *dtypes.FLOATS):
                raise TypeError(f"{name} must hold real numbers, not {view.dtype}")
            if view.encoding or view.negate:
                raise TypeError(f"{name} is packed, quantised or lazily negated; pass an array of its values")
        if self.metric in BIT_MEASURES:
            self._check_bits(x, y)
        if len(x.shape) not in (1, 2) or len(y.shape) != 2:
            raise ValueError(f"x and y must have shapes (M, D) and (N, D), not {x.shape} and {y.shape}")
        if x.shape[-1] != y.shape[1]:
            raise ValueError(f"the rows of x have {x.shape[-1]} elements, but those of y have {y.shape[1]}")
        if not y.shape[0]:
            raise ValueError(f"y has no rows: its shape is {y.shape}")
        if self.k is not None and not 1 <= self.k <= y.shape[0]:
            raise ValueError(f"k must be from 1 to the {y.shape[0]} rows of y, not {self.k}")
        if self.k and (y.shape[0] > MOST_COLUMNS or self.k > _MOST_NEIGHBOURS):
            raise ValueError(f"y may have {MOST_COLUMNS} rows, and k be {_MOST_NEIGHBOURS}; search it in parts")
        return (*x.shape[:-1], self.k or y.shape[0])

    def _check_bits(self, x: View, y: View) -> None:
        for name, view in (("x", x), ("y", y)):
            if view.dtype not in (dtypes.BOOL, dtypes.UINT8):
                raise TypeError(
                    f"the {self.metric} metric takes bools, or uint8 rows of packed bits, but {name} is {view.dtype}; "
                    f"pass {name} != 0, or numpy.packbits of that"
                )
        if x.dtype != y.dtype:
            raise TypeError(f"x is {x.dtype} and y is {y.dtype}; both must be bools, or both packed bits")
        if math.prod(y.shape[1:]) > _MOST_BIT_BYTES:
            raise ValueError(f"a row of bits may take {_MOST_BIT_BYTES} bytes, but y has shape {y.shape}")

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        (x, y, out, *others), asked, precision = arrays.views, options.dtype, options.precision
        check_writable(out)
        shape, is_double = self.result_shape(x, y), FLOAT64 in (dtypes.native(x.dtype), dtypes.native(y.dtype))
        allowed = (INT32, FLOAT32, FLOAT64) if self.metric == "hamming" else (FLOAT32, FLOAT64)
        dtype = out.dtype if out else asked or (FLOAT64 if is_double else allowed[0])
        if asked is not None and asked != dtype:
            raise TypeError(f"dtype is {asked}, but out has type {dtype}; distances need them to agree")
        if dtype not in allowed:
            raise TypeError(f"distances are {' or '.join(map(str, allowed))}, not {dtype}")
        if precision in QUANTISED_PRECISIONS:
            raise ValueError(f"precision={precision!r} is for quantised weights, and not for a search")
        if out and (out.shape != shape or out.negate):
            raise ValueError(f"out must be a plain array of the result's shape, {shape}, but has shape {out.shape}")
        result, m, (n, k) = out or View.dense(dtype, shape), math.prod(shape[:-1]), y.shape
        if not m:
            return Product(result, None)

        def matrix(position: int, view: View, rows: int, columns: int) -> Matrix:
            whole: Any = view.broadcast((1, 1, rows, columns), "")
            return Matrix(arrays.slot(position), view.dtype, whole.shape, whole.strides, view.alignment)

        target, indices = matrix(2, result, m, shape[-1]), matrix(3, others[0], m, self.k) if self.k else None
        if indices:
            target = replace(target, shape=(1, 1, m, n), strides=(*target.strides[:3], 0))
        build = Builder(real := real_for(x.dtype, y.dtype, FLOAT32 if dtype == INT32 else dtype), {})
        epilogue = build.expression(build.for_store(build.node("sum", real), dtype))[0]
        factors = matrix(0, x, m, k), matrix(1, y, n, k).transposed()
        squares = (matrix(len(arrays.views) - 1, others[-1], m, n),) if self.has_squares else ()
        problem = Problem(*factors, target, real, epilogue, squares, precision, options.batch_invariant)
        return SearchProduct(result, problem, indices=indices, factors_coincide=arrays.factors_coincide)

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        from anygemm.ops.rules import RULES

        return RULES

    def lower(self, program: Program, product: Product) -> None:
        from anygemm.ops.search import lowering

        assert isinstance(product, SearchProduct) and product.problem
        if product.indices:
            lowering.lower_nearest(program, product.problem, self.metric, product.indices, self.traits)
        elif self.metric == "inner":
            lowering.lower_inner_products(program, product.problem)
        else:
            is_symmetric = self.is_symmetric and product.factors_coincide
            lowering.lower_distances(program, product.problem, self.metric, is_symmetric, self.traits, self.summing)
