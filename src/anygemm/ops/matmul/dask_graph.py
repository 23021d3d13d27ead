"""Builds the graph for a product of Dask arrays. Dask schedules it, moves its chunks and recovers from failures.

If one task can hold a whole row of A's chunks and a column of B's, it computes a chunk of the result. Otherwise K is
split between tasks: each returns partial sums, Dask adds those up, and a last task applies any epilogue. The functions
that the tasks run are in `dask_tasks.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from anygemm import frameworks
from anygemm.core.normalise import array_names
from anygemm.core.options import Options
from anygemm.core.problem import A_AXES, B_AXES, DEPTH, RESULT_AXES
from anygemm.core.promotion import Types, decide_types
from anygemm.core.views import FACTORS, Geometry, View
from anygemm.epilogue.formula import Formula
from anygemm.frameworks.meaning import check_product_labels, refuse_own_product
from anygemm.generators.registry import eligible_families
from anygemm.ops.matmul.dask_tasks import ChunkProduct
from anygemm.planning.blocks.blocking import Blocking, Demand, Part, plan_blocks
from anygemm.runtimes.registry import KINDS, runtime_for
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

Chunks = tuple[int, ...]  # the lengths of an array's chunks along one axis

_TASK_BUDGET = 1 << 30  # the bytes of chunks that one task may hold, if the call gives no `memory`
# A task joins chunks only up to a K of this many times its M or N. Its partial sums are then small beside its operands,
# so a deeper task would save little traffic.
_DEPTH_RATIO = 8


def lazy_product(
    formula: Formula,
    options: Options,
    arrays: Sequence[Any],
    scalars: Sequence[Any],
    own_types: Callable[[View, View], Types] | None = None,
) -> da.Array:
    """Checks a call that has at least one Dask array, and returns its result as a Dask array that is yet to be run.

    `own_types` decides the types from A and B, for a product whose algebra is not the ordinary one.
    """
    if arrays[2] is not None:
        raise TypeError("out cannot be used with Dask arrays, whose product is lazy; pass it to dask.array.store")
    check_product_labels(arrays, array_names(formula))
    names = formula.operand_names
    a, b, *operands = map(_checked, (*arrays[:2], *arrays[3:]), ("a", "b", *names))
    _check_device(options, a)
    lhs, rhs, *views = (View.dense(array.dtype, array.shape) for array in (a, b, *operands))
    types = own_types(lhs, rhs) if own_types else decide_types(lhs, rhs, None, views, formula, options.dtype, True)
    geometry = Geometry.of(a.shape, b.shape)
    for view, name in zip(views, names, strict=True):
        geometry.like_result(view, name)

    # From here on a vector is a matrix of one row or column. The last line drops that axis again.
    a = a[np.newaxis] if geometry.a_is_vector else a
    b = b[:, np.newaxis] if geometry.b_is_vector else b
    if formula.skips_product:
        a, b = _without_empty_chunks(a[..., :0]), _without_empty_chunks(b[..., :0, :])
        geometry = replace(geometry, k=0)
    operands = [_as_matrices(operand, name, geometry) for operand, name in zip(operands, names, strict=True)]
    *batch, rows, columns = _result_chunks(a, b, operands, geometry)
    depths = _chunks_along(geometry.k, [(a, -1), (b, -2)])
    shape = (1, math.prod(map(max, batch)), max(rows), max(columns), geometry.k)
    parts = Part(A_AXES, a.dtype.itemsize), Part(B_AXES, b.dtype.itemsize), Part(RESULT_AXES, types.result.itemsize)
    demand = Demand(shape, parts, types.accumulator.itemsize, whole=(DEPTH,) * options.batch_invariant)
    if options.memory:
        plan_blocks(demand, options.memory)  # raises here, and not in a worker, if the budget is too small
    tasks = (geometry.k,) if options.batch_invariant else _task_depths(demand, depths, options.memory or _TASK_BUDGET)
    if len(tasks) > 1 or options.batch_invariant:
        depths = tasks

    product = ChunkProduct(
        formula,
        options,
        types,
        tuple(scalars),
        tuple(dtypes.native(array.dtype) for array in (a, b, *operands)),
        task_count=math.prod(map(len, (*batch, rows, columns, tasks))),
    )
    a, b = _aligned(a, (*batch, rows, depths)), _aligned(b, (*batch, depths, columns))
    operands = [_aligned(operand, (*batch, rows, columns)) for operand in operands]
    result = _graph(product, a, b, operands, splits=len(tasks) > 1)
    return result[..., 0 if geometry.a_is_vector else slice(None), 0 if geometry.b_is_vector else slice(None)]


def _checked(array: Any, name: str) -> Any:
    """Returns an operand as a Dask, NumPy or CuPy array, or raises if it cannot be part of a Dask product."""
    if isinstance(array, da.Array):
        if any(map(math.isnan, array.shape)):
            raise ValueError(f"{name} has unknown chunk sizes; call its compute_chunk_sizes() first")
        refuse_own_product(meta_from_array(array), f"each chunk of {name}")
        return _without_empty_chunks(array)
    if frameworks.is_lazy(array):
        raise TypeError(f"{name} is a Dask {type(array).__name__}, and must be a Dask array")
    if type(array).__module__.partition(".")[0] == "cupy":
        return array
    if frameworks.has_adapter(array) and not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type(array).__name__}; only NumPy and CuPy arrays can go with Dask arrays")
    return frameworks.to_numpy(frameworks.native(array, name))


def _without_empty_chunks(array: Any) -> Any:
    """Drops a Dask array's chunks of length 0, which slicing can leave behind. An empty axis keeps one."""
    if not isinstance(array, da.Array):
        return array
    return _aligned(array, [tuple(filter(None, chunks)) or (0,) for chunks in array.chunks])


def _check_device(options: Options, a: Any) -> None:
    """Checks the device's name and a CPU kernel's. Whether the workers have a GPU shows only when they run."""
    kind = (options.device or ("cpu" if isinstance(meta_from_array(a), np.ndarray) else "cuda")).partition(":")[0]
    if kind not in KINDS:
        raise ValueError(f"unknown device {options.device!r}; choose from {', '.join(KINDS)}")
    if kind == "cpu" and options.kernel:
        eligible_families(runtime_for(kind).device, options.kernel)


def _as_matrices(operand: Any, name: str, geometry: Geometry) -> Any:
    """Reshapes an operand of the epilogue so that it broadcasts against a batch of M x N matrices."""
    if name in FACTORS:
        return operand.reshape(()) if operand.size == 1 else operand
    operand = operand[(np.newaxis,) * (len(geometry.shape) - operand.ndim) + (...,)]
    operand = operand[..., np.newaxis] if geometry.b_is_vector else operand
    return operand[..., np.newaxis, :] if geometry.a_is_vector else operand


def _chunks_along(size: int, axes: Sequence[tuple[Any, int]]) -> Chunks:
    """Chooses the chunks for an axis of length `size`, which `axes` lists as (array, negative axis number) pairs.

    They are those of the largest Dask array that spans the axis, so that the least data is rechunked. If there is no
    such array, the axis is one chunk.
    """
    spanning = [
        (array.nbytes, array.chunks[axis])
        for array, axis in axes
        if isinstance(array, da.Array) and array.ndim >= -axis and array.shape[axis] == size
    ]
    return max(spanning, key=lambda pair: pair[0], default=(0, (size,)))[1]


def _result_chunks(a: Any, b: Any, operands: Sequence[Any], geometry: Geometry) -> list[Chunks]:
    """Returns the chunks of each axis of the result.

    The rows follow A, the columns follow B, and a batch axis follows either. The epilogue's operands decide only where
    the factors in question are not Dask arrays.
    """
    sizes, found = (*geometry.batch, geometry.m, geometry.n), []
    for axis in range(-len(sizes), 0):
        leaders = [each for each in {-1: [b], -2: [a]}.get(axis, [a, b]) if isinstance(each, da.Array)]
        found.append(_chunks_along(sizes[axis], [(array, axis) for array in leaders or operands]))
    return found


def _task_depths(demand: Demand, depths: Chunks, budget: int) -> Chunks:
    """Returns the length of K that each task sums over.

    Neighbouring chunks are joined while one task can hold them, as each cut costs a matrix of partial sums to send.
    """
    whole = Blocking(demand, demand.sizes)
    most = _DEPTH_RATIO * max(demand.sizes[2:DEPTH])
    joined = [depths[0]]
    for depth in depths[1:]:
        if (deeper := joined[-1] + depth) <= most and whole.resized(DEPTH, deeper).fits(budget):
            joined[-1] = deeper
        else:
            joined.append(depth)
    return tuple(joined)


def _aligned(array: Any, chunks: Sequence[Chunks]) -> da.Array:
    """Returns a Dask array with the given chunks, matched from the last axis. A broadcast axis stays one chunk."""
    pairs = zip(array.shape, chunks[len(chunks) - array.ndim :], strict=True)
    own = tuple(along if sum(along) == size else (size,) for size, along in pairs)
    if not array.size:  # Dask does not rechunk an empty array
        return da.empty_like(meta_from_array(array), shape=array.shape, chunks=own)
    return array.rechunk(own) if isinstance(array, da.Array) else da.from_array(array, own, name=False)


def _graph(product: ChunkProduct, a: da.Array, b: da.Array, operands: Sequence[da.Array], splits: bool) -> da.Array:
    """Builds the graph for arrays whose chunks line up. `splits` says whether K is split between tasks."""
    batch = [f"batch {axis}" for axis in range(max(a.ndim, b.ndim) - 2)]

    def indexed(array: da.Array, *last: str) -> tuple[da.Array, tuple[str, ...]]:
        return array, (*batch, *last)[len(batch) + 2 - array.ndim :]

    def layer(function: Any, index: tuple[str, ...], dtype: DType, *arguments: Any, **options: Any) -> da.Array:
        meta = meta_from_array(a, len(index), dtype)
        return da.blockwise(function, index, *arguments, meta=meta, align_arrays=False, token="anygemm", **options)

    factors = (*indexed(a, "m", "k"), *indexed(b, "k", "n"))
    rest = [item for operand in operands for item in indexed(operand, "m", "n")]
    index, dtype = (*batch, "m", "n"), product.types.result
    if not splits:
        return layer(product.whole, index, dtype, *factors, *rest, concatenate=False)
    accumulator = product.types.accumulator
    parts = layer(product.partial, (*batch, "m", "k", "n"), accumulator, *factors, adjust_chunks={"k": 1})
    meta = meta_from_array(a, len(index), accumulator)
    sums = da.reduction(parts, product.fold, product.fold, axis=-2, dtype=accumulator, meta=meta)
    if product.types == product.types.sums_only():  # there is no epilogue to apply and no rounding to do
        return sums
    return layer(product.finish, index, dtype, sums, index, *rest)
