"""This module checks a product, element by element, against a reference that shares no code with the kernels.

The reference is computed in 64-bit arithmetic. Integer results must match it exactly, and floating-point results must
lie within an error bound. For a large product, only a sample of the elements is checked.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from anygemm.support import dtypes
from anygemm.support.dtypes import DType

Values: TypeAlias = NDArray[Any]
Positions: TypeAlias = tuple[NDArray[np.intp], ...]  # one array of indices for each axis of the result
Epilogue: TypeAlias = Callable[..., Any]  # NumPy code that takes the sums, then each operand, and returns results

WHOLE_LIMIT = 2**28  # the most multiply-adds for which every element is checked
_CHUNK = 2**18  # the most terms that are held in memory at once while a sample is summed


@dataclass(frozen=True)
class Verdict:
    passed: bool
    error: float  # the largest difference from the reference, divided by the largest reference value
    message: str = ""  # on failure: how many elements are wrong, and the first of them
    right: Values | None = field(default=None, compare=False)  # on failure: a flag for each element that was checked

    def __bool__(self) -> bool:
        return self.passed


class Sums(NamedTuple):
    """Reference values for some elements of a product, and the quantities that their error bound depends on."""

    total: Values  # the elements of A @ B, in 64-bit arithmetic
    magnitude: Values  # the same elements of |A| @ |B|
    k: int
    operand_types: tuple[DType, DType]
    is_quantised: bool = False  # whether B is quantised, in which case a kernel may round its values to A's type


def check_product(
    result: Values,
    a: Values,
    b: Values,
    *,
    precision: str = "ieee",
    epilogue: Epilogue | None = None,
    operands: Sequence[Any] = (),
    whole_limit: float = WHOLE_LIMIT,
    is_quantised: bool = False,
) -> Verdict:
    """Checks that `result` is `epilogue(a @ b, *operands)`. A and B have two axes or more, and batches broadcast.

    If the product has more than `whole_limit` multiply-adds, only the elements from `sample_positions` are checked.
    """
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if result.shape != shape:
        return Verdict(False, math.inf, f"the result has shape {result.shape}, not {shape}")
    positions = None if result.size * a.shape[-1] <= whole_limit else sample_positions(shape)
    chosen = ... if positions is None else positions
    operands = [np.broadcast_to(operand, shape)[chosen] for operand in operands]
    sums = reference_sums(a, b, positions)._replace(is_quantised=is_quantised)
    return judge(result[chosen], sums, precision, epilogue, operands, positions)


def sample_positions(shape: tuple[int, ...], least: int = 2048, most: int = 2**17) -> Positions:
    """Chooses the elements to check: all of them if there are at most `least`, and otherwise a sample.

    The sample is the corners plus between `least` and `most` other elements. It includes every index of each axis whose
    length is at most `most`.
    """
    if math.prod(shape) <= least:
        return tuple(np.indices(shape).reshape(len(shape), -1))
    count, random = min(max(least, *shape), most), np.random.default_rng(0)
    corners = np.indices((2,) * len(shape)).reshape(len(shape), -1)
    return tuple(
        np.concatenate([corner * (size - 1), random.permutation(count) * size // count])
        for corner, size in zip(corners, shape, strict=True)
    )


def reference_sums(a: Values, b: Values, positions: Positions | None = None) -> Sums:
    """Computes the whole of `a @ b`, or only its elements at `positions`, in 64-bit arithmetic."""
    wide, k = np.result_type(wide_type(a.dtype), wide_type(b.dtype)), a.shape[-1]
    with np.errstate(all="ignore"):
        if positions is None:
            total, magnitude = _multiply(a.astype(wide), b.astype(wide))
        else:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            rows, columns = (np.broadcast_to(each, batch + each.shape[-2:]) for each in (a, b.mT))
            total, magnitude = np.empty(len(positions[0]), wide), np.empty(len(positions[0]))
            step = max(1, _CHUNK // max(k, 1))
            for start in range(0, len(total), step):
                part = slice(start, start + step)
                *outer, row, column = (index[part] for index in positions)
                terms = rows[(*outer, row)].astype(wide) * columns[(*outer, column)].astype(wide)
                total[part], magnitude[part] = terms.sum(axis=-1), np.abs(terms).sum(axis=-1, dtype=float)
    return Sums(total, magnitude, k, (a.dtype, b.dtype))


def _multiply(a: Values, b: Values) -> tuple[Values, Values]:
    """Returns A @ B and |A| @ |B|."""
    if not dtypes.is_exact(a.dtype):
        return a @ b, np.abs(a) @ np.abs(b)
    total, magnitude = _multiply(a.astype(float), b.astype(float))
    # NumPy's integer product is slow, so the float64 product is used wherever it is exact: for sums below 2**53.
    return total.astype(a.dtype) if magnitude.max(initial=0) < 2**53 else a @ b, magnitude


def wide_type(dtype: DType) -> DType:
    """Returns the type in which the reference is computed for a bool, integer, real or complex operand."""
    return (dtypes.INT64, dtypes.INT64, dtypes.FLOAT64, dtypes.COMPLEX128)[dtypes.rank(dtype)]


def judge(
    result: Values,
    sums: Sums,
    precision: str = "ieee",
    epilogue: Epilogue | None = None,
    operands: Sequence[Values] = (),
    positions: Positions | None = None,
) -> Verdict:
    """Compares some elements of a result with the reference.

    `result`, `sums` and the epilogue's `operands` all hold the same elements. `positions` says where those lie in the
    whole result, and is used only in the message.
    """
    expected, bound = expectation(sums, result.dtype, precision, epilogue, operands)
    with np.errstate(all="ignore"):
        right = result == expected if bound is None else _is_within(result, expected, bound)
        difference = np.abs(result.astype(complex) - expected.astype(complex))
        error = _largest(difference) / (_largest(expected.astype(complex)) or 1)
    if right.all():
        return Verdict(True, error)
    if not np.isfinite(difference[~right]).all():
        error = math.inf
    wrong = np.argwhere(~right)
    first = tuple(wrong[0])
    place = tuple(int(index) for index in (first if positions is None else [axis[first] for axis in positions]))
    counts = f"{len(wrong)} of {right.size} checked elements are wrong"
    return Verdict(False, error, f"{counts}; at {place} there is {result[first]}, not {expected[first]}", right)


@np.errstate(all="ignore")
def expectation(
    sums: Sums, result: DType, precision: str, epilogue: Epilogue | None, operands: Sequence[Values]
) -> tuple[Values, Values | None]:
    """Returns the reference for some elements of a result, and how far each may lie from it before it is stored.

    The second is None if the elements must equal the reference.
    """
    operands = [operand.astype(wide_type(operand.dtype)) for operand in operands]

    def finish(total: Values) -> Values:
        return np.asarray(epilogue(total, *operands)) if epilogue else total

    expected = finish(sums.total)
    if dtypes.is_exact(expected.dtype) and dtypes.is_exact(result):
        return expected.astype(result), None
    bound = _sum_bound(sums, result, precision)
    if epilogue:
        bound = _epilogue_bound(finish, sums.total, expected, bound, _roundoff(sums, result))
    return expected, bound


def _largest(values: Values) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _roundoff(sums: Sums, result: DType) -> float:
    """Returns the unit roundoff of the narrowest accumulator that a kernel may use: float64 or float32."""
    types = (dtypes.promote(*sums.operand_types), dtypes.native(result))
    return 2.0**-53 if dtypes.FLOAT64 in types or dtypes.COMPLEX128 in types else 2.0**-24


def _sum_bound(sums: Sums, result: DType, precision: str) -> Values:
    """Returns how far each correctly computed sum may lie from the reference.

    The textbook bound, K unit roundoffs times |A| @ |B|, is so loose that a kernel which wrongly rounded its inputs to
    TF32 would pass. Rounding errors pile up in one direction only as far as the sum itself does, so only |A @ B| is
    multiplied by K, and |A| @ |B| by the square root of K. The small factors (8, 1/4 and 1/2) are chosen margins, not a
    proven bound: larger ones would let more faults pass, and smaller ones would fail correct kernels.
    """
    size, unit = np.abs(sums.total.astype(complex)), _roundoff(sums, result)
    bound = unit * ((8 + math.sqrt(sums.k) / 4) * sums.magnitude + sums.k / 2 * size)
    if precision == "split" or any(dtype.itemsize < 4 or dtype.kind == "c" for dtype in sums.operand_types):
        bound *= 2  # tensor cores truncate instead of rounding, and a complex term is the sum of two real terms
    if precision == "tf32":
        bound += 2.0**-9 * sums.magnitude  # both factors of a term are cut to 10 fraction bits, losing up to 2**-10
    # With quantised weights each term has its own rounding error, of either sign, so the errors partly cancel as K
    # grows. The precisions int8 and fp8 also round A.
    if sums.is_quantised:
        roundoff = {"int8": 2.0**-6, "fp8": 2.0**-4}.get(precision, float(ml_dtypes.finfo(sums.operand_types[0]).eps))
        bound += roundoff * min(1, 8 / math.sqrt(sums.k or 1)) * sums.magnitude
    if precision == "fp8" or any(dtype in dtypes.FLOAT8S for dtype in sums.operand_types):
        # Float8 tensor cores may sum up to 128 terms at a time in an accumulator of only 14 bits.
        bound += 2.0**-10 * sums.magnitude + 2.0**-7 * size
    return bound


def _epilogue_bound(
    finish: Callable[[Values], Values], total: Values, expected: Values, bound: Values, unit: float
) -> Values:
    """Carries a bound on the sums through the epilogue, and adds 16 unit roundoffs for the epilogue's own rounding."""
    below, above = (np.abs(finish(total + shift) - expected) for shift in (-bound, bound))
    return np.fmax(below, above) + 16 * unit * _largest(expected)


def _is_within(result: Values, expected: Values, bound: Values) -> NDArray[np.bool_]:
    """Tells for each element whether some value within `bound` of `expected`, once stored, would give `result`."""
    if result.dtype == dtypes.BOOL:
        return (result == (expected != 0)) | (np.abs(expected) <= bound)
    if dtypes.is_exact(result.dtype):
        limits = np.iinfo(result.dtype)
        saturated = np.clip(np.nan_to_num(expected), limits.min, limits.max)
        return np.abs(result - saturated) <= np.nan_to_num(bound, posinf=0) + 0.5
    if result.dtype.kind == "c":  # which part of a complex infinity is NaN depends on the order of operations
        parts = _is_within(result.real, expected.real, bound) & _is_within(result.imag, expected.imag, bound)
        return np.where(np.isfinite(expected), parts, ~np.isfinite(result))
    bound = np.where(np.isfinite(expected), bound, 0)
    lowest, highest = ((expected + shift).astype(result.dtype).astype(float) for shift in (-bound, bound))
    value, tiny = result.astype(float), float(ml_dtypes.finfo(dtypes.native(result.dtype)).smallest_subnormal)
    # `lowest` or `highest` is NaN if the reference is NaN, or if the limit overflows a type that has no infinity.
    inside = ~((value < lowest - tiny) | (value > highest + tiny) | np.isnan(lowest) & np.isnan(highest))
    return np.where(np.isnan(value), np.isnan(lowest) | np.isnan(highest), inside)
