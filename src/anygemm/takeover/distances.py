"""What the handlers of SciPy's, scikit-learn's and PyTorch's distances share: the checks, and the search itself."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.options import Options
from anygemm.ops.search import running
from anygemm.ops.search.metrics import Metric, Summing
from anygemm.ops.search.operation import Search
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

# Our name for each metric that is taken, by the libraries' names for it.
METRICS: dict[str, Metric] = {
    "euclidean": "euclidean",
    "l2": "euclidean",
    "sqeuclidean": "sqeuclidean",
    "cosine": "cosine",
    "cityblock": "manhattan",
    "manhattan": "manhattan",
    "l1": "manhattan",
    "chebyshev": "chebyshev",
}


def metric_of(name: Any) -> Metric | None:
    return METRICS.get(name) if type(name) is str else None


def require_ordinary(rows: Any, metric: Metric, real: DType) -> None:
    """Raises ValueError if the rows hold values that the libraries treat in ways of their own, such as NaN.

    `real` is the type in which the library squares them.
    """
    most, least = (float(limit) ** 0.4 for limit in (np.finfo(real).max, np.finfo(real).tiny))
    if not -most < float(rows.min()) <= float(rows.max()) < most:
        raise ValueError("a value is huge or NaN")
    if metric == "cosine" and np.einsum("ij,ij->i", rows, rows, dtype=real, casting="unsafe").min() < least:
        raise ValueError("a row is zero, or nearly")


def every_distance(x: Any, y: Any, metric: Metric, summing: Summing, dtype: DType, out: Any = None) -> Any:
    """As `anygemm.distances`. If `y` is `x`, the result is exactly symmetric."""
    search = Search(metric, is_symmetric=x is y, summing=summing)
    return running.distances(search, Options(dtype, batch_invariant=x is y), x, y, out)


def best_rows(x: NDArray[Any], y: NDArray[Any], metric: Metric, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """As `anygemm.nearest`, with distances in float64."""
    return running.nearest(Search(metric, count), Options(dtypes.FLOAT64), x, y)
