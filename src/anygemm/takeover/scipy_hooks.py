"""Takes SciPy's `cdist` and `pdist`. Like SciPy, it sums differences in float64, so the last digits are as good."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.ops.search.metrics import Metric, Summing
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT64
from anygemm.support.sizes import ceil_div
from anygemm.takeover import distances, rules
from anygemm.takeover.functions import FunctionHooks, Handler, Offer
from anygemm.takeover.rules import Extent

_SUMMING = Summing(FLOAT64, is_direct=True)
_TYPES = (dtypes.FLOAT32, FLOAT64, *dtypes.INTEGERS)
_BAND_DISTANCES = 1 << 19  # `pdist` computes about this many distances at once, beside its result
_BAND_WIDTHS = 8  # each shape needs a plan, so a band's width is rounded up to one of this many


def _offer(
    original: Callable[..., Any], arrays: tuple[Any, ...], metric: Any, out: Any, compute: Callable[..., Any]
) -> Offer:
    if any(type(each) is not np.ndarray or each.ndim != 2 or each.dtype not in _TYPES for each in arrays):
        return Offer(rules.UNUSUAL)
    if not (ours := distances.metric_of(metric)):
        return Offer(rules.OTHER_METRIC, arrays)
    (m, depth), n = arrays[0].shape, len(arrays[-1])
    shape = (m, n) if len(arrays) == 2 else (m * (m - 1) // 2,)

    def run() -> Any:
        # SciPy first runs the call on two rows, and so checks the metric's name and the rows' lengths.
        sample = original(*(each[:2] for each in arrays), metric)
        is_plain_out = type(out) is np.ndarray and (out.shape, out.dtype) == (shape, FLOAT64) and out.flags.carray
        if sample.dtype != FLOAT64 or not (out is None or is_plain_out):
            raise TypeError("the result is unusual")
        for rows in arrays:
            distances.require_ordinary(rows, ours, FLOAT64)
            if out is not None and np.may_share_memory(out, rows):
                raise ValueError("out overlaps the rows")
        return compute(*arrays, ours, np.empty(shape) if out is None else out)

    return Offer(rules.scipy_distances(Extent(1, m, n if len(arrays) == 2 else m // 2, depth)), arrays, run)


def _cdist(original: Callable[..., Any], XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None) -> Offer:
    return _offer(
        original,
        (XA, XB),
        metric,
        out,
        lambda x, y, ours, result: distances.every_distance(x, y, ours, _SUMMING, FLOAT64, result),
    )


def _pdist(original: Callable[..., Any], X: Any, metric: Any = "euclidean", *, out: Any = None) -> Offer:
    return _offer(original, (X,), metric, out, _upper_triangle)


def _upper_triangle(rows: NDArray[Any], metric: Metric, out: NDArray[Any]) -> NDArray[Any]:
    """Stores the distance from each row to each later one, a band of rows at a time."""
    count, stored = len(rows), 0
    width_step = ceil_div(count, _BAND_WIDTHS)
    height = max(min(_BAND_DISTANCES // count, width_step), 1)
    scratch = np.empty(height * count)
    for first in range(0, count - 1, height):
        band, start = rows[first : first + height], first // width_step * width_step
        found = scratch[: len(band) * (count - start)].reshape(len(band), -1)
        distances.every_distance(band, rows[start:], metric, _SUMMING, FLOAT64, found)
        for number, line in enumerate(found, first):
            out[stored : (stored := stored + count - 1 - number)] = line[number + 1 - start :]
    return out


def _handlers() -> dict[Any, Handler]:
    from scipy.spatial import distance

    return {distance.cdist: _cdist, distance.pdist: _pdist}


HOOKS = FunctionHooks("scipy", _handlers)
