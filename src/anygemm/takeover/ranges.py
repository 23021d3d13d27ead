"""Tells from the magnitudes in NumPy's operands whether a product could overflow or underflow.

If it cannot, the order of the multiplications changes only the rounding, and NumPy would signal no error.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm.support import dtypes
from anygemm.support.dtypes import DType

_ELEMENTS_AT_ONCE = 1 << 15  # operands are scanned in chunks of this size, so that temporaries stay in L2


class MagnitudeBounds(NamedTuple):
    """Bounds on log2 of the magnitude of any product that takes at most one element from each operand."""

    least: float  # the lower bound, for products that are not 0
    most: float  # the upper bound; infinite if an operand holds infinity or a signalling NaN, but not a quiet NaN

    @classmethod
    def of(cls, operands: Sequence[Any], dtype: DType) -> "MagnitudeBounds":
        """Scans the operands. `dtype` is the float or complex type in which they are multiplied."""
        extremes = [_extremes(operand, dtypes.working(dtype)) for operand in operands]
        return cls(*(sum(map(math.log2, side)) for side in zip(*extremes, strict=True)))

    def may_overflow(self, dtype: DType, terms: int) -> bool:
        """Whether a sum of `terms` products might overflow."""
        return self.most + math.log2(terms) >= np.finfo(dtype).maxexp - 1

    def may_underflow(self, dtype: DType) -> bool:
        return self.least < np.finfo(dtype).minexp


def _extremes(array: Any, dtype: DType) -> tuple[float, float]:
    """Returns the smallest magnitude in an array that is not 0, and the largest.

    The range is widened to include 1, so that the bounds also hold for products that leave this operand out.
    """
    least, most, flags = 1.0, 1.0, ["external_loop", "buffered", "zerosize_ok"]
    try:
        with np.errstate(all="ignore", invalid="raise"):
            for chunk in np.nditer(array, flags, op_dtypes=[dtype], buffersize=_ELEMENTS_AT_ONCE):  # type: ignore[arg-type]
                sizes = np.abs(chunk * 1)  # multiplying makes a signalling NaN raise
                most = max(most, float(np.fmax.reduce(sizes, initial=1)))
                sizes[sizes == 0] = 1
                least = min(least, float(np.fmin.reduce(sizes, initial=1)))
    except FloatingPointError:
        return least, math.inf
    return least, most


def is_finite_product(out: Any, factors: Sequence[Any], terms: int) -> bool:
    """Whether `out` is finite. It holds sums of `terms` products. If the factors are much smaller, they may tell."""
    if out.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and 4 * sum(each.size for each in factors) < out.size:
        # NaN in a factor makes the bound NaN, and the comparison false.
        bound = math.prod(abs(float(each.min())) + abs(float(each.max())) + 1 for each in factors)
        if 2 * terms * bound < float(np.finfo(out.dtype).max):
            return True
    return _is_finite(out)


def _is_finite(array: Any) -> bool:
    if dtypes.is_exact(array.dtype):
        return True
    # NumPy has no vector code for float16, so the bits are compared with those of +inf, 0x7C00, and -inf, 0xFC00.
    if array.dtype == dtypes.FLOAT16:
        return array.view(np.int16).max(initial=0) < 0x7C00 and array.view(np.uint16).max(initial=0) < 0xFC00
    return bool(np.isfinite(array).all())
