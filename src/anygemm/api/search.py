"""The public functions that compare the rows of two matrices. docs/nearest.md gives their rules in full."""

import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from anygemm import frameworks
from anygemm.api.keywords import DeviceLike, KernelLike, single_out
from anygemm.api.torch_loader import torch_routes
from anygemm.core.options import Options, options_of
from anygemm.core.problem import Precision
from anygemm.frameworks.meaning import check_labels, refuse_mask
from anygemm.frameworks.torch.autograd import needs_operator
from anygemm.ops.matmul import packing
from anygemm.ops.search import running
from anygemm.ops.search.metrics import Metric
from anygemm.ops.search.operation import Search
from anygemm.support.fork_safety import preparing


def nearest(
    x: Any,
    y: Any,
    k: int = 1,
    *,
    metric: Metric = "euclidean",
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> tuple[Any, Any]:
    """The distances and indices, each (M, k), of the `k` best rows of `y` (N, D) for each row of `x` (M, D).

    The best comes first, and the ranking is that of a float64 search through all of them.

    Args:
        y: It may be `pack(y)`, which keeps what every search needs of it.
        metric: "euclidean", "sqeuclidean", "cosine" (1 - cos) or "inner" (the inner product; the largest is best).
        dtype: That of the distances. The other options are those of `matmul`, and none changes the answer.
    """
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be a whole number of neighbours, not {k!r}")
    _check_meaning(x, y)
    search = Search(metric, operator.index(k), has_squares=isinstance(y, packing.Packed))
    options = options_of(dtype, device, kernel, precision, memory, False)  # no other row changes a query's answer
    if frameworks.is_lazy(x) or frameworks.is_lazy(y):
        return _dask_graph().nearest(search, options, x, y)
    return _run(running.nearest, search, options, x, y)


def distances(
    x: Any,
    y: Any = None,
    *,
    metric: Metric = "euclidean",
    out: Any = None,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """The distance (M, N) from each row of `x` to each of `y`, or of `x` itself. The arguments are as in `nearest`."""
    # Sums whose order is fixed make the result exactly symmetric.
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant or y is None)
    search, y = Search(metric, is_symmetric=y is None and not batch_invariant), x if y is None else y
    _check_meaning(x, y)
    if frameworks.is_lazy(x) or frameworks.is_lazy(y):
        return _dask_graph().distances(search, options, x, y, out)
    return _run(running.distances, search, options, x, y, single_out(out))


@preparing
def _dask_graph() -> ModuleType:
    from anygemm.ops.search import dask_graph

    return dask_graph


def _check_meaning(x: Any, y: Any) -> None:
    """The elements of a row of x are paired with those of a row of y."""
    if not (type(x) is type(y) is np.ndarray or needs_operator((x, y), casts=False)):
        refuse_mask(x, "x")  # here too, for when the other is a Dask array
        refuse_mask(y, "y")
        check_labels([("x", x, ["K"]), ("y", y, ["K"])])


def _run(function: Callable[..., Any], search: Search, options: Options, *arrays: Any) -> Any:
    if needs_operator(arrays, casts=False):
        return torch_routes().without_operator(functools.partial(function, search, options), arrays, "a search")
    return function(search, options, *arrays)
