"""The public functions `nearest` and `distances`. docs/reference/nearest.md gives their rules in full."""

import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from anygemm import frameworks
from anygemm.api.keywords import AnyA, AnyB, AnyOut, DeviceLike, KernelLike, OptionKeywords, single_out
from anygemm.api.torch_loader import torch_routes
from anygemm.core.options import DEFAULT_OPTIONS, Options, options_of
from anygemm.core.problem import Precision
from anygemm.frameworks.meaning import check_labels, refuse_mask
from anygemm.frameworks.torch.autograd import needs_operator
from anygemm.ops.matmul.packing import Packed
from anygemm.ops.search import running
from anygemm.ops.search.metrics import QUICK_METRICS, Metric
from anygemm.ops.search.operation import Search
from anygemm.support.fork_safety import preparing


@overload
def nearest(
    x: NDArray[Any],
    y: NDArray[Any] | Packed,
    k: int = 1,
    *,
    metric: Metric = "euclidean",
    **options: Unpack[OptionKeywords],
) -> tuple[NDArray[Any], NDArray[Any]]: ...
@overload
def nearest(
    x: AnyA, y: AnyB | Packed, k: int = 1, *, metric: Metric = "euclidean", **options: Unpack[OptionKeywords]
) -> tuple[Any, Any]: ...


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
    """Finds the `k` nearest rows of `y` for each row of `x`, without storing all the distances.

    The search is exhaustive, and ranks the rows as a float64 comparison of every pair would. Ties go to the lower
    index, and a row with a NaN ranks last. A Euclidean distance has a relative error of at most 1e-4, or 1e-9 in
    float64, and two rows whose distances are that close may swap places.

    Args:
        x: The queries: a matrix (M, D) of real numbers, or a vector (D,) for one query.
        y: The rows to search: a matrix (N, D). To search it many times, pass `pack(y)`, which keeps the rows' norms.
        k: The number of neighbours, from 1 to N.
        metric: "euclidean", "sqeuclidean" (its square), "cosine" (1 - cos), "inner" (the inner product, for which the
            largest is best), "manhattan" or "chebyshev". "hamming" and "jaccard" take bools, or uint8 rows of bits
            that `numpy.packbits` has packed.
        dtype, device, kernel, precision, memory, batch_invariant: As in `matmul`. None changes the ranking.
            `dtype` is the type of the distances: by default float64 for float64 data, int32 for "hamming", and
            otherwise float32.

    Returns:
        The distances and the indices into `y`. Each is an array (M, k), or (k,) for one query, with the best first.
        The indices are int64, or int32 for arrays on WebGPU.

    Raises:
        ValueError: The shapes do not fit, `k` is out of range, or `metric` is unknown.
        TypeError: `k` is not an integer, or the metric does not take the data's type or `dtype`.
        RuntimeError: A tensor requires a gradient.

    Example:
        >>> rows = np.array([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
        >>> found, indices = ag.nearest(np.array([[6.0, 8.0]]), rows, k=2)
        >>> found.round(6).tolist(), indices.tolist()
        ([[0.0, 5.0]], [[2, 1]])
    """
    options = options_of(dtype, device, kernel, precision, memory, False)  # no answer depends on the other queries
    if type(x) is type(y) is np.ndarray and type(k) is int and type(metric) is str and options is DEFAULT_OPTIONS:
        return running.nearest_in_numpy(metric, k, x, y)
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be a whole number of neighbours, not {k!r}")
    _check_meaning(x, y)
    search = Search(metric, operator.index(k), has_squares=isinstance(y, Packed) and metric in QUICK_METRICS)
    if frameworks.is_lazy(x) or frameworks.is_lazy(y):
        return _dask_graph().nearest(search, options, x, y)
    return _run(running.nearest, search, options, x, y)


@overload
def distances(
    x: NDArray[Any],
    y: NDArray[Any] | Packed | None = None,
    *,
    metric: Metric = "euclidean",
    out: NDArray[Any] | None = None,
    **options: Unpack[OptionKeywords],
) -> NDArray[Any]: ...
@overload
def distances(
    x: AnyA,
    y: AnyB | Packed | None = None,
    *,
    metric: Metric = "euclidean",
    out: AnyOut | None = None,
    **options: Unpack[OptionKeywords],
) -> Any: ...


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
    """Returns the distance from each row of `x` to each row of `y`.

    A Euclidean distance has a relative error of at most 1e-4, or 1e-9 in float64, however far the rows are from the
    origin, and equal rows are exactly 0 apart. Cosines and inner products have the absolute error of a product.

    Args:
        x: A matrix (M, D) of real numbers, or a vector (D,) if `y` is given.
        y: A matrix (N, D), or `pack(y)`. By default `x` is compared with itself, and the result is exactly symmetric.
        metric: As in `nearest`.
        out: An array to store the result in: float32 or float64, or for "hamming" also int32.
        dtype, device, kernel, precision, memory, batch_invariant: As in `matmul`. By default `dtype` is the type of
            `out`, or else as in `nearest`.

    Returns:
        `out`, or else a new array (M, N), or (N,) if `x` is a vector.

    Raises:
        ValueError: The shapes do not fit, or `metric` is unknown.
        TypeError: The metric does not take the data's type, or the result's.
        RuntimeError: A tensor requires a gradient.

    Example:
        >>> points = np.array([[0.0, 0.0], [3.0, 4.0]])
        >>> ag.distances(points).round(6).tolist()
        [[0.0, 5.0], [5.0, 0.0]]
        >>> ag.distances(points, np.array([[3.0, 0.0]]), metric="sqeuclidean").round(6).tolist()
        [[9.0], [16.0]]
    """
    # Without y, `batch_invariant` is turned on: it fixes the order of each sum, which makes the result symmetric.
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
    """Refuses masked elements, and columns of x and y whose labels (as in pandas) do not line up."""
    if not (type(x) is type(y) is np.ndarray or needs_operator((x, y), casts=False)):
        refuse_mask(x, "x")  # done here as well, since a call with a Dask array skips the later check
        refuse_mask(y, "y")
        check_labels([("x", x, ["K"]), ("y", y, ["K"])])


def _run(function: Callable[..., Any], search: Search, options: Options, *arrays: Any) -> Any:
    if needs_operator(arrays, casts=False):
        return torch_routes().without_operator(functools.partial(function, search, options), arrays, "a search")
    return function(search, options, *arrays)
