"""Quantises float weights to the formats that `quantize` makes.

Each group's scale is chosen by search. The group is rounded with each of several candidate scales, and the one with the
least squared error wins. A slightly small scale clips the group's extremes, but rounds the rest more finely.

The errors are weighted by column. In a trained network, an input whose values are unusually large tends to have
unusually small weights, and the same error in such a weight does more harm. SINQ (arXiv 2509.22944) makes use of that
by scaling the columns, which costs a pass over the input in every product. Weighted errors cost a product nothing.

Every set of candidates includes one that reproduces weights that are already rounded, so rounding twice changes
nothing. In this file, `groups` has the axes (weight, line, group), so that NumPy's inner loops are long.
"""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from anygemm.core.encoding import BLOCK, FLOAT4, FLOAT8, MXFP4, NORMAL_FLOAT, NVFP4, Coding
from anygemm.ops.quantised import layout
from anygemm.ops.quantised.either_library import Values, cast, library_of, looked_up, viewed, zeros
from anygemm.ops.quantised.encoded import Encoded, check_whole, require
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT32, INT32, UINT8
from anygemm.support.sizes import ceil_div, round_up

_LARGEST = 2.0**126  # the largest weight: a quarter of float32's range, so that no scale or decoded weight overflows
_LARGEST_FLOAT8 = 448.0
# A column whose weights are c times the usual size has an importance of c ** -_IMPORTANCE_POWER, with c at least
# _LEAST_COLUMN. Both are empirical: benchmarks/quality.py measures their effect.
_IMPORTANCE_POWER, _LEAST_COLUMN = 3, 0.1

Candidate = dict[str, Values]  # the "scales" of all the groups, and any "zeros", in float32


def _bfloat16_below(scales: Values) -> Values:
    """Rounds scales down to bfloat16, which is the top half of a float32, but not as far as 0."""
    return viewed((viewed(scales, INT32) & -0x10000).clip(0x10000, None), FLOAT32)


def _power_of_two_above(scales: Values) -> Values:
    """Rounds scales up to a power of two that stays a normal float32 when it is halved."""
    return viewed((viewed(scales.clip(2.0**-125, None), INT32) + 0x7FFFFF) & 0x7F800000, FLOAT32)


def _largest(groups: Values) -> Values:
    return library_of(groups).amax(abs(groups), 0)


def _divided(values: Values, divisor: float) -> Values:
    """Divides exactly. Given a plain number, PyTorch on a GPU would multiply by its rounded reciprocal."""
    return values / library_of(values).full_like(values, divisor)


def _int8_candidates(groups: Values) -> Iterator[Candidate]:
    largest = _largest(groups)
    return ({"scales": _bfloat16_below(_divided(largest, steps))} for steps in (127, 126))


def _int4_candidates(groups: Values) -> Iterator[Candidate]:
    """Cuts each group's range, which always includes 0, into 12 to 17 steps. The 16 levels are centred on it."""
    library = library_of(groups)
    lowest, highest = library.amin(groups, 0).clip(None, 0), library.amax(groups, 0).clip(0, None)
    extents, middles = highest - lowest, (highest + lowest) / 2
    for thirds in range(3 * 12, 3 * 17 + 1):
        scales = _bfloat16_below(_divided(extents, thirds / 3))
        yield {"scales": scales, "zeros": (7.5 - middles / scales).round().clip(0, 15)}


def _nf4_candidates(groups: Values) -> Iterator[Candidate]:
    largest = _largest(groups).clip(2.0**-149, None)
    return ({"scales": largest * share} for share in (1, 1.1, 1.05, 0.95, 0.9, 0.85))


def _mxfp4_candidates(groups: Values) -> Iterator[Candidate]:
    scales = _power_of_two_above(_divided(_largest(groups), 6))
    return ({"scales": scales * share} for share in (1, 0.5))


def _nvfp4_candidates(groups: Values) -> Iterator[Candidate]:
    """Puts each group's largest weight at or near the level 4 or 6. The weights are already divided by their factor."""
    largest = _largest(groups)
    for level in (6, 4, 4.5, 5.5, 6.5, 7):
        scales = _divided(largest, level).clip(2.0**-9, _LARGEST_FLOAT8)
        yield {"scales": cast(cast(scales, dtypes.FLOAT8_E4M3), FLOAT32)}


def _fp8_candidates(groups: Values) -> Iterator[Candidate]:
    yield {"scales": _bfloat16_below(_divided(_largest(groups), _LARGEST_FLOAT8))}


class Format(NamedTuple):
    coding: Coding  # with the default size of a group
    candidates: Callable[[Values], Iterator[Candidate]]


FORMATS = {
    "int8": Format(Coding(8, BLOCK, dtypes.BFLOAT16), _int8_candidates),
    "int4": Format(Coding(4, BLOCK, dtypes.BFLOAT16, has_zeros=True), _int4_candidates),
    "nf4": Format(Coding(4, BLOCK, FLOAT32, levels=NORMAL_FLOAT), _nf4_candidates),
    "mxfp4": Format(MXFP4, _mxfp4_candidates),
    "nvfp4": Format(NVFP4, _nvfp4_candidates),
    "fp8": Format(Coding(8, BLOCK, dtypes.BFLOAT16, levels=FLOAT8), _fp8_candidates),
}


def checked_group(name: object, group: Any) -> int:
    """Checks a format's name and a size of group. Returns that size, or the format's default in place of None."""
    require(isinstance(name, str) and name in FORMATS, f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
    coding = FORMATS[str(name)].coding
    if group is None:
        return coding.group
    check_whole(group)
    require(group > 0, f"group must be 1 or more, not {group}; K gives one for each row")
    require(coding.levels != FLOAT4 or group == coding.group, f"{name} has groups of {coding.group}, not {group}")
    return operator.index(group)


def nearest_format(coding: Coding) -> tuple[str, int]:
    """Returns the format and the group size with which to quantise weights of this coding again after they change."""
    if coding.levels == FLOAT4:
        return "mxfp4" if coding.group == MXFP4.group else "nvfp4", coding.group
    if coding.levels:
        return "fp8" if coding.is_float8 else "nf4", coding.group
    return "int4" if coding.bits <= 4 else "int8", coding.group


def groups_along(k: int, group: int) -> Values:
    """Returns the group of each position along K."""
    return np.arange(k) // min(group, max(k, 1))


def rounded(weight: Values, name: str, group: int) -> Encoded:
    """Quantises a matrix (N, K) to the format `name`. `group` must have been checked."""
    require(weight.ndim == 2, f"weight must have shape (N, K) or (E, N, K), not {tuple(weight.shape)}")
    if dtypes.parse(weight.dtype) not in (*dtypes.FLOATS, *dtypes.INTEGERS):
        raise TypeError(f"weight must hold real numbers, not {weight.dtype}")
    (n, k), (coding, candidates) = weight.shape, FORMATS[name]
    group = min(group, max(k, 1))
    importance = zeros(weight, (round_up(k, group),), FLOAT32)
    importance[:k] = _importance_of_columns(weight)
    importance = importance.reshape(-1, group).T[:, None]

    def band(lines: slice) -> dict[str, Values]:
        count, fields = lines.stop - lines.start, {}
        values = zeros(weight, (count, round_up(k, group)), FLOAT32)
        values[:, :k] = weight[lines]
        if coding.is_nested:
            # Each line's factor is a power of two, and leaves room for the scale that puts its largest weight at 4.
            factors = _power_of_two_above(_divided(_largest(values.T), 4 * _LARGEST_FLOAT8))[:, None]
            values /= factors
            fields["block_scales"] = factors + zeros(weight, (ceil_div(k, BLOCK),), FLOAT32)
        groups = zeros(weight, (group, count, values.shape[1] // group), FLOAT32)
        groups.reshape(group, -1)[...] = values.reshape(-1, group).T
        best = _best(coding, groups, importance, candidates(groups))
        codes = _codes(coding, groups / best["scales"], best).reshape(group, -1).T
        return fields | best | {"codes": codes.reshape(count, -1)[:, :k]}

    return Encoded(coding, (n, k), groups_along(k, group), band)


def _importance_of_columns(weight: Values) -> Values:
    """Returns the factor for each column's squared errors. Raises ValueError if a weight cannot be quantised."""
    library = library_of(weight)

    def relative_squares(lines: slice) -> Values:
        """Sums each column's squares, after scaling each row to a mean square of 1."""
        sizes = abs(cast(weight[lines], FLOAT32))
        largest = library.amax(sizes, 1)[:, None]
        if not largest.max() <= _LARGEST:
            row, column = map(int, library.argwhere(~(sizes <= _LARGEST))[0])
            raise ValueError(
                f"weight[{row + lines.start}, {column}] is {float(weight[row + lines.start, column])}; NaN, infinity "
                f"and values past {_LARGEST:.2g} cannot be quantised"
            )
        squares = (sizes / largest.clip(2.0**-126, None)) ** 2
        return (squares / squares.mean(1)[:, None].clip(2.0**-126, None)).sum(0)

    # One imagined row of ones keeps a matrix with few rows from trusting them too much.
    ones = zeros(weight, (weight.shape[1],), FLOAT32) + 1
    mean_squares = sum(layout.for_each_band(relative_squares, len(weight), len(ones), weight), ones) / (len(weight) + 1)
    return mean_squares.clip(_LEAST_COLUMN**2, 1) ** (-_IMPORTANCE_POWER / 2)


def _best(coding: Coding, groups: Values, importance: Values, candidates: Iterator[Candidate]) -> Candidate:
    """Returns, for each group, the candidate that gives the least weighted squared error."""
    library, best = library_of(groups), next(candidates)
    reference = best["scales"]  # errors are in units of this scale, so that their squares stay within range

    def error_of(candidate: Candidate) -> Values:
        scaled = groups / candidate["scales"]
        errors = _nearest_levels(coding, scaled, candidate)
        errors -= scaled
        errors *= errors
        errors *= importance
        return errors.sum(0) * (candidate["scales"] / reference) ** 2

    least = None
    for candidate in candidates:
        least = error_of(best) if least is None else least
        error = error_of(candidate)
        best = {name: library.where(error < least, values, best[name]) for name, values in candidate.items()}
        least = library.minimum(error, least)
    return best


def _nearest_levels(coding: Coding, scaled: Values, candidate: Candidate) -> Values:
    """Returns each weight's nearest level, less the zero point. `scaled` is the weights over their scales."""
    if coding.levels:
        return looked_up(coding.levels.values, _codes(coding, scaled, candidate))
    library, zero = library_of(scaled), candidate.get("zeros")
    levels = scaled.round()
    if zero is None:
        return library.clip(levels, 1 - coding.fixed_zero, coding.fixed_zero - 1, out=levels)
    library.maximum(levels, -zero, out=levels)
    return library.minimum(levels, 2**coding.bits - 1 - zero, out=levels)


def _codes(coding: Coding, scaled: Values, candidate: Candidate) -> Values:
    """Returns the code of each weight's nearest level. `scaled` is the weights over their scales."""
    if coding.is_float8:
        return viewed(cast(scaled.clip(-_LARGEST_FLOAT8, _LARGEST_FLOAT8), dtypes.FLOAT8_E4M3), UINT8)
    if not coding.levels:
        return cast(_nearest_levels(coding, scaled, candidate) + candidate.get("zeros", coding.fixed_zero), UINT8)
    # A table is in ascending order, except that a float's second half repeats its first with the sign bit set.
    levels, codes = coding.levels.values, zeros(scaled, scaled.shape, UINT8)
    if coding.levels == FLOAT4:
        levels, codes, scaled = levels[:8], viewed(scaled < 0, UINT8) * 8, abs(scaled)
    for below, above in itertools.pairwise(levels):
        codes += viewed(scaled > (below + above) / 2, UINT8)
    return codes
