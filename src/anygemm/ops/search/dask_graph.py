"""Searches and reductions of Dask arrays. A task takes one chunk of the rows of each."""

import itertools
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from anygemm.core.normalise import normalise
from anygemm.core.recipe import Recipe
from anygemm.core.views import View
from anygemm.support import dtypes


def _in_rows(recipe: Recipe, x: Any, y: Any) -> tuple[da.Array, da.Array, View]:
    """Both, with whole rows in each chunk, and the result's shape and type."""
    x, y = da.asarray(x), da.asarray(y)
    if x.ndim != 2:
        raise ValueError(f"x has shape {x.shape}; beside a Dask array it must have two dimensions")
    views = [View.dense(each.dtype, each.shape) for each in (x, y)]
    assert recipe.search
    indices = View.dense(dtypes.INT64, recipe.search.result_shape(*views))
    result = normalise(recipe.checked(), [*views, None, indices][: len(recipe.array_names)]).result
    return x.rechunk({1: -1}), y.rechunk({1: -1}), result


def distances(run: Callable[..., Any], recipe: Recipe, x: Any, y: Any, out: Any) -> da.Array:
    if out is not None:
        raise TypeError("out cannot be used with Dask arrays, whose result is lazy; pass it to dask.array.store")
    x, y, result = _in_rows(recipe, x, y)
    meta = np.empty((0, 0), result.dtype)
    return da.blockwise(run, "ij", recipe, None, x, "ik", y, "jl", concatenate=True, meta=meta, dtype=result.dtype)


def nearest(run: Callable[..., Any], recipe: Recipe, x: Any, y: Any) -> tuple[da.Array, da.Array]:
    """Each chunk of y gives its best, as pairs of float64, and a stable sort of those keeps ties in order."""
    (x, y, result), search = _in_rows(recipe, x, y), recipe.search
    assert search and search.k
    count, sign = search.k, -1 if search.metric == "inner" else 1

    def best_of(queries: Any, rows: Any, start: int) -> Any:
        part = recipe._replace(dtype=dtypes.FLOAT64, search=search._replace(k=min(count, len(rows))))
        found, indices = run(part, queries, rows)
        return np.stack([found, indices + start], axis=-1)

    def merged(pairs: Any) -> Any:
        return np.take_along_axis(pairs, np.argsort(sign * pairs[..., :1], axis=1, kind="stable")[:, :count], axis=1)

    meta, starts = np.empty((0, 0, 0)), itertools.accumulate(y.chunks[0], initial=0)
    parts = [
        da.blockwise(
            best_of, "inp", x, "ik", rows, "jl", start, None,
            new_axes={"n": min(count, len(rows)), "p": 2}, concatenate=True, meta=meta,
        )
        for rows, start in zip(y.blocks, starts, strict=False)
        if len(rows)
    ]  # fmt: skip
    best = da.concatenate(parts, axis=1).rechunk({1: -1}).map_blocks(merged, chunks=(x.chunks[0], count, 2), meta=meta)
    return best[..., 0].astype(result.dtype), best[..., 1].astype(np.int64)


def reduced(product: da.Array, op: str) -> da.Array:
    if op != "logsumexp":
        return getattr(product, op)(
            axis=-1, **({"dtype": product.dtype} if op == "sum" and product.dtype != bool else {})
        )
    fold, working = np.logaddexp.reduce, dtypes.working(product.dtype)
    return da.reduction(product.astype(working), fold, fold, axis=-1, dtype=working).astype(product.dtype)
