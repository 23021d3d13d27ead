"""Samples the rows of y before a search on the CPU, to find out whether the usual route would be slow on them.

The usual route measures every row that its product cannot rule out. That is a few rows for each neighbour, unless many
rows tie, or lie closer together than the product can resolve. Traits choose a route, and never change a ranking.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.core.measures import real_for
from anygemm.ops.search.metrics import QUICK_METRICS, QuickForm
from anygemm.support import dtypes

# A search with less work than this, counted as M * N * (D + 16), would not repay a sample.
_LEAST_WORK = 1 << 27
_LEAST_QUERIES = 8
_MOST_ROWS, _MOST_ELEMENTS = 256, 1 << 15  # in a sample


class Traits(NamedTuple):
    has_ties: bool = False  # whether ties are likely: rows repeat, are zero, or are floats that hold whole numbers
    is_crowded: bool = False  # whether rows lie close together, compared with their distance from the origin
    is_spread: bool = False  # whether float64 rows lie so far apart that even their int16 roundings rank them


NO_TRAITS = Traits()


def are_worth_finding(x: tuple[int, ...], y: tuple[int, ...]) -> bool:
    """Whether a search of arrays with these shapes is large enough to repay a sample."""
    return len(x) == len(y) == 2 and x[0] >= _LEAST_QUERIES and y[0] > 1 and x[0] * y[0] * (y[1] + 16) >= _LEAST_WORK


@np.errstate(all="ignore")
def traits_of(y: NDArray[Any], metric: str, wants_every_distance: bool) -> Traits:
    count, depth = y.shape
    taken = min(max(_MOST_ELEMENTS // max(depth, 1), 32), _MOST_ROWS, count)
    # Multiples of the golden ratio spread the sample evenly, and follow no period that the rows may have.
    rows = y[np.unique((np.arange(taken) * 0.6180339887 % 1 * count).astype(np.intp))].astype(np.float64)
    is_whole = not dtypes.is_exact(y.dtype) and bool((rows == np.rint(rows)).all())
    squares = np.einsum("ij,ij->i", rows, rows)
    # Sorted along any one direction, rows that are equal or close become neighbours.
    order = np.argsort(np.einsum("ij,j->i", rows, np.sin(np.arange(1.0, depth + 1))))
    rows, squares = rows[order], squares[order]
    repeats = (rows[1:] == rows[:-1]).all(axis=1)
    has_ties = not wants_every_distance and (is_whole or bool(repeats.any() or not squares.all()))
    if metric not in QUICK_METRICS:
        return Traits(has_ties)
    fits_float32 = bool(1e-20 < squares.max() < 1e20)
    if metric == "cosine":
        rows, squares = rows / np.sqrt(squares)[:, np.newaxis], np.ones_like(squares)
    steps = rows[1:] - rows[:-1]
    gaps = np.einsum("ij,ij->i", steps, steps) / squares[1:]

    def is_too_coarse(real: dtypes.DType) -> bool:
        return bool(((gaps < _least_gap(real, depth, wants_every_distance)) & ~repeats).sum() > len(gaps) / 4)

    is_spread = y.dtype == dtypes.FLOAT64 and not wants_every_distance and not is_too_coarse(dtypes.FLOAT32)
    return Traits(has_ties, is_too_coarse(real_for(y.dtype)), is_spread and fits_float32)


def _least_gap(real: dtypes.DType, depth: int, wants_every_distance: bool) -> float:
    """Returns the squared distance, as a share of a row's squared length, below which the quick form is too coarse."""
    if wants_every_distance:
        return 0.02 if real == dtypes.FLOAT32 else QuickForm.of("euclidean", depth, real).doubt(1e-9)
    # The squared distances between random rows vary by about 1 / sqrt(D) of their size.
    return 3 * depth**0.5 * QuickForm.of("euclidean", depth, real, "int16" * (real == dtypes.FLOAT32)).error
