"""Builds the graph of a search of Dask arrays. Each task compares one chunk of x's rows with one chunk of y's."""

import functools
import itertools
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from anygemm.core.normalise import CallArrays
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.ops.search import running
from anygemm.ops.search.operation import Search
from anygemm.support import dtypes


def _in_rows(search: Search, options: Options, x: Any, y: Any) -> tuple[da.Array, da.Array, View]:
    """Checks the call. Returns x and y with whole rows in each chunk, and a view with the result's shape and type."""
    x, y = da.asarray(x), da.asarray(y)
    if x.ndim != 2:
        raise ValueError(f"x has shape {x.shape}; beside a Dask array it must have two dimensions")
    views = [View.dense(each.dtype, each.shape) for each in (x, y)]
    indices = View.dense(dtypes.INT64, search.result_shape(*views))
    result = search.normalise(options.checked(), CallArrays([*views, None, indices][: len(search.array_names)])).result
    return x.rechunk({1: -1}), y.rechunk({1: -1}), result


def distances(search: Search, options: Options, x: Any, y: Any, out: Any) -> da.Array:
    if out is not None:
        raise TypeError("out cannot be used with Dask arrays, whose result is lazy; pass it to dask.array.store")
    x, y, result = _in_rows(search, options, x, y)
    meta = np.empty((0, 0), result.dtype)
    task = functools.partial(running.distances, search, options)
    return da.blockwise(task, "ij", x, "ik", y, "jl", concatenate=True, meta=meta, dtype=result.dtype)


def nearest(search: Search, options: Options, x: Any, y: Any) -> tuple[da.Array, da.Array]:
    """Searches each chunk of y separately, and merges the chunks' best rows.

    A task returns (distance, index) pairs in one float64 array. They are merged by a stable sort, so ties still go to
    the lower index.
    """
    x, y, result = _in_rows(search, options, x, y)
    assert search.k
    count, sign = search.k, -1 if search.metric == "inner" else 1

    def best_of(queries: Any, rows: Any, start: int) -> Any:
        part = replace(search, k=min(count, len(rows)))
        found, indices = running.nearest(part, options._replace(dtype=dtypes.FLOAT64), queries, rows)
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
