"""The public functions that compare the rows of two matrices. docs/nearest.md gives their rules in full."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm import frameworks
from anygemm.api.products import DeviceLike, KernelLike, torch_routing
from anygemm.call import dispatch
from anygemm.core.metrics import METRICS
from anygemm.core.problem import Precision
from anygemm.core.recipe import Recipe
from anygemm.core.search import Search
from anygemm.core.views import View
from anygemm.epilogue.formula import PLAIN
from anygemm.frameworks.meaning import check_labels, refuse_mask
from anygemm.frameworks.torch.autograd import needs_operator
from anygemm.ops.matmul import packing
from anygemm.ops.matmul.arguments import single_out
from anygemm.support import dtypes
from anygemm.support.fork_safety import import_whole


def nearest(
    x: Any,
    y: Any,
    k: int = 1,
    *,
    metric: str = "euclidean",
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
    search = Search(_checked(metric), operator.index(k), has_squares=isinstance(y, packing.Packed))
    recipe = Recipe(PLAIN, dtype, device, kernel, precision, memory, search=search)
    if frameworks.is_lazy(x) or frameworks.is_lazy(y):
        return import_whole("anygemm.ops.search.dask_graph").nearest(_nearest, recipe, x, y)
    return _run(_nearest, recipe, x, y)


def distances(
    x: Any,
    y: Any = None,
    *,
    metric: str = "euclidean",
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
    options = dtype, device, kernel, precision, memory, batch_invariant or y is None
    search = Search(_checked(metric), is_symmetric=y is None and not batch_invariant)
    recipe, y = Recipe(PLAIN, *options, search=search), x if y is None else y
    _check_meaning(x, y)
    if frameworks.is_lazy(x) or frameworks.is_lazy(y):
        return import_whole("anygemm.ops.search.dask_graph").distances(_distances, recipe, x, y, out)
    return _run(_distances, recipe, x, y, single_out(out))


def _checked(metric: Any) -> str:
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}")
    return metric


def _check_meaning(x: Any, y: Any) -> None:
    """The elements of a row of x are paired with those of a row of y."""
    if not (type(x) is type(y) is np.ndarray or needs_operator((x, y), casts=False)):
        refuse_mask(x, "x")  # here too, for when the other is a Dask array
        refuse_mask(y, "y")
        check_labels([("x", x, ["K"]), ("y", y, ["K"])])


def _run(search: Callable[..., Any], recipe: Recipe, *arrays: Any) -> Any:
    if needs_operator(arrays, casts=False):
        return torch_routing().without_operator(functools.partial(search, recipe), arrays, "a search")
    return search(recipe, *arrays)


def _guests(x: Any, y: Any) -> list[frameworks.Guest]:
    rows = packing.rows_of(y) if isinstance(y, packing.Packed) else y
    guests = [queries := frameworks.guest_of(x, "x"), queries if rows is x else frameworks.guest_of(rows, "y")]
    # A subclass of NumPy's arrays that would wrap a product cannot wrap these.
    return [
        guest._replace(convert=None) if isinstance(each, np.ndarray) else guest
        for guest, each in zip(guests, (x, rows), strict=True)
    ]


def _nearest(recipe: Recipe, x: Any, y: Any) -> tuple[Any, Any]:
    guests, search = _guests(x, y), recipe.search
    assert search and search.k is not None
    arrays = [guests[0].native, guests[1].native, None]
    queries, rows = frameworks.views_of(arrays[:2])
    shape = search.result_shape(queries, rows)
    adapter = frameworks.adapter_of(like := arrays[frameworks.leader_of(arrays)])
    index_type = dtypes.INT64 if adapter.runtime(like).device.has_int64 else dtypes.INT32
    indices, _ = adapter.allocator(like, View.dense(index_type, shape))(like)
    found = dispatch.run(recipe, (*arrays, indices, *([packing.squares_of(y)] if search.has_squares else [])))
    return frameworks.in_leading_kind(found, guests), frameworks.in_leading_kind(indices, guests)


def _distances(recipe: Recipe, x: Any, y: Any, out: Any = None) -> Any:
    guests = _guests(x, y)
    result = dispatch.run(
        recipe, (guests[0].native, guests[1].native, None if out is None else frameworks.native(out, "out"))
    )
    return frameworks.in_leading_kind(result, guests) if out is None else out
