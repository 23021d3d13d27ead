"""Takes scikit-learn's `pairwise_distances`, `pairwise_distances_argmin` and brute-force `kneighbors`.

scikit-learn's rules for arguments and types are not copied here. It first runs a *miniature* of each call, on a few
rows, which raises or warns as the whole call would, and shows the result's type.
"""

import copy
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.ops.search.metrics import Metric, Summing
from anygemm.support.dtypes import FLOAT32, FLOAT64
from anygemm.takeover import distances, rules
from anygemm.takeover.functions import FunctionHooks, Handler, Offer
from anygemm.takeover.rules import Extent


def _are_dense(*tables: Any) -> bool:
    """Whether each is a matrix of NumPy's or a frame of pandas'."""
    is_frame = lambda table: (type(table).__module__.partition(".")[0], type(table).__name__) == ("pandas", "DataFrame")  # noqa: E731
    return all(is_frame(table) or (type(table) is np.ndarray and table.ndim == 2) for table in tables)


def _shown(*tables: Any) -> tuple[Any, ...]:
    return tuple(table for table in tables if type(table) is np.ndarray)


def _rows(table: Any, metric: Metric) -> NDArray[Any]:
    """Returns a table's values as floats. Raises ValueError for any that scikit-learn must deal with."""
    rows = np.asarray(table)
    if rows.dtype not in (FLOAT32, FLOAT64):
        rows = rows.astype(FLOAT64, casting="safe")
    distances.require_ordinary(rows, metric, rows.dtype)
    return rows


def _pairwise_distances(
    original: Callable[..., Any], X: Any, Y: Any = None, metric: Any = "euclidean", *, n_jobs: Any = None
) -> Offer:
    tables = (X,) if Y is None or Y is X else (X, Y)
    if not _are_dense(*tables):
        return Offer(rules.UNUSUAL)
    if not (ours := distances.metric_of(metric)):
        return Offer(rules.OTHER_METRIC, _shown(*tables))

    def run() -> Any:
        rows = [_rows(table, ours) for table in tables]
        dtype = original(*(table[:2] for table in tables), metric=metric, n_jobs=n_jobs).dtype
        # scikit-learn expands the Euclidean distance in float64, and finds cosines in the result's type. It leaves the
        # other metrics to SciPy, which sums differences.
        summing = Summing(dtype if ours == "cosine" else FLOAT64, is_direct=ours == "sqeuclidean")
        return distances.every_distance(rows[0], rows[-1], ours, summing, dtype)

    return Offer(rules.sklearn_distances(Extent(1, len(X), len(tables[-1]), X.shape[1]), ours), _shown(*tables), run)


def _argmin(
    original: Callable[..., Any], X: Any, Y: Any, *, axis: Any = 1, metric: Any = "euclidean", metric_kwargs: Any = None
) -> Offer:
    if not _are_dense(X, Y) or metric_kwargs:
        return Offer(rules.UNUSUAL)
    if not (ours := distances.metric_of(metric)):
        return Offer(rules.OTHER_METRIC, _shown(X, Y))

    def run() -> Any:
        rows = [_rows(table, ours) for table in ((X, Y) if axis else (Y, X))]
        sample = original(X[:1], Y[:1], axis=axis, metric=metric, metric_kwargs=metric_kwargs)
        return distances.best_rows(rows[0], rows[1], ours, 1)[1][:, 0].astype(sample.dtype, copy=False)

    return Offer(rules.sklearn_neighbours(Extent(1, len(X), len(Y), X.shape[1]), 1), _shown(X, Y), run)


def _kneighbors(
    original: Callable[..., Any], self: Any, X: Any = None, n_neighbors: Any = None, return_distance: Any = True
) -> Offer:
    fitted, queries = self._fit_X, self._fit_X if X is None else X
    if not _are_dense(queries, fitted):
        return Offer(rules.UNUSUAL)
    if self._fit_method != "brute":
        return Offer(rules.USES_A_TREE, _shown(queries, fitted))
    if not (ours := distances.metric_of(self.effective_metric_)) or self.effective_metric_params_:
        return Offer(rules.OTHER_METRIC, _shown(queries, fitted))
    wanted = self.n_neighbors if n_neighbors is None else n_neighbors
    if not isinstance(wanted, numbers.Integral):
        return Offer(rules.UNUSUAL)
    count = int(wanted) + (X is None)  # without X, each row finds itself too

    def run() -> Any:
        if int(wanted) < 1 or count > len(fitted):
            raise ValueError("the number of neighbours is out of range")
        rows = _rows(queries, ours), _rows(fitted, ours)
        miniature = copy.copy(self)
        miniature._fit_X, miniature.n_samples_fit_ = fitted[:2], len(fitted[:2])
        samples = original(miniature, None if X is None else X[:1], 1)
        found: Any = distances.best_rows(*rows, ours, count)
        found = _without_selves(*found) if X is None else found
        found = tuple(each.astype(sample.dtype, copy=False) for each, sample in zip(found, samples, strict=True))
        return found if return_distance else found[1]

    extent = Extent(1, len(queries), len(fitted), fitted.shape[1])
    return Offer(rules.sklearn_neighbours(extent, count), _shown(queries, fitted), run)


def _without_selves(found: NDArray[Any], indices: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Drops each row from its own neighbours. If its duplicates have crowded it out, it drops the first of those."""
    place_of_self = (indices == np.arange(len(indices))[:, np.newaxis]).argmax(axis=1, keepdims=True)
    kept = np.arange(indices.shape[1] - 1)
    kept = kept + (kept >= place_of_self)
    return np.take_along_axis(found, kept, 1), np.take_along_axis(indices, kept, 1)


def _pairwise_handlers() -> dict[Any, Handler]:
    from sklearn.metrics import pairwise

    return {pairwise.pairwise_distances: _pairwise_distances, pairwise.pairwise_distances_argmin: _argmin}


def _neighbour_handlers() -> dict[Any, Handler]:
    from sklearn.neighbors import NearestNeighbors

    return {NearestNeighbors.kneighbors: _kneighbors}  # all the estimators of neighbours inherit this one function


PAIRWISE_HOOKS, NEIGHBOUR_HOOKS = (
    FunctionHooks("sklearn", _pairwise_handlers),
    FunctionHooks("sklearn", _neighbour_handlers),
)
