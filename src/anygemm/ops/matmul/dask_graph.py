"""Products of Dask arrays. This builds the graph; Dask schedules it, moves its chunks and recovers from failures."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from anygemm import frameworks
from anygemm.core.normalise import array_names
from anygemm.core.options import Options
from anygemm.core.problem import A_AXES, B_AXES, DEPTH, RESULT_AXES
from anygemm.core.promotion import decide_types
from anygemm.core.views import FACTORS, Geometry, View
from anygemm.epilogue.formula import Formula
from anygemm.frameworks.meaning import check_product_labels, refuse_own_product
from anygemm.generators.registry import eligible_families
from anygemm.ops.matmul.dask_tasks import ChunkProduct
from anygemm.planning.blocks.blocking import Blocking, Demand, Part, plan_blocks
from anygemm.runtimes.registry import KINDS, runtime_for
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

Chunks = tuple[int, ...]  # along one axis

_TASK_BUDGET = 1 << 30  # for the chunks that one task holds, if the call gives no `memory`
_DEPTH_RATIO = 8  # a task this many times deeper than wide has sums that are small beside its operands


def lazy_product(formula: Formula, options: Options, arrays: Sequence[Any], scalars: Sequence[Any]) -> da.Array:
    """A call with at least one Dask array, checked now and computed later."""
    if arrays[2] is not None:
        raise TypeError("out cannot be used with Dask arrays, whose product is lazy; pass it to dask.array.store")
    check_product_labels(arrays, array_names(formula))
    names = formula.operand_names
    a, b, *operands = map(_checked, (*arrays[:2], *arrays[3:]), ("a", "b", *names))
    _check_device(options, a)
    lhs, rhs, *views = (View.dense(array.dtype, array.shape) for array in (a, b, *operands))
    types = decide_types(lhs, rhs, None, views, formula, options.dtype, has_float64=True)
    geometry = Geometry.of(a.shape, b.shape)
    for view, name in zip(views, names, strict=True):
        geometry.like_result(view, name)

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
        plan_blocks(demand, options.memory)  # a budget that is too small is refused now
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
    """Slicing leaves them."""
    if not isinstance(array, da.Array):
        return array
    return _aligned(array, [tuple(filter(None, chunks)) or (0,) for chunks in array.chunks])


def _check_device(options: Options, a: Any) -> None:
    """Checks what can be checked here. Whether the workers have a GPU shows only when they run."""
    kind = (options.device or ("cpu" if isinstance(meta_from_array(a), np.ndarray) else "cuda")).partition(":")[0]
    if kind not in KINDS:
        raise ValueError(f"unknown device {options.device!r}; choose from {', '.join(KINDS)}")
    if kind == "cpu" and options.kernel:
        eligible_families(runtime_for(kind).device, options.kernel)


def _as_matrices(operand: Any, name: str, geometry: Geometry) -> Any:
    """An operand of the epilogue, so that it broadcasts against a batch of M x N matrices."""
    if name in FACTORS:
        return operand.reshape(()) if operand.size == 1 else operand
    operand = operand[(np.newaxis,) * (len(geometry.shape) - operand.ndim) + (...,)]
    operand = operand[..., np.newaxis] if geometry.b_is_vector else operand
    return operand[..., np.newaxis, :] if geometry.a_is_vector else operand


def _chunks_along(size: int, axes: Sequence[tuple[Any, int]]) -> Chunks:
    """The chunks of the largest Dask array that has this axis, so that the least data is cut again."""
    spanning = [
        (array.nbytes, array.chunks[axis])
        for array, axis in axes
        if isinstance(array, da.Array) and array.ndim >= -axis and array.shape[axis] == size
    ]
    return max(spanning, key=lambda pair: pair[0], default=(0, (size,)))[1]


def _result_chunks(a: Any, b: Any, operands: Sequence[Any], geometry: Geometry) -> list[Chunks]:
    """A and B decide, and the epilogue's operands only along an axis that no Dask array among those has."""
    sizes, found = (*geometry.batch, geometry.m, geometry.n), []
    for axis in range(-len(sizes), 0):
        leaders = [each for each in {-1: [b], -2: [a]}.get(axis, [a, b]) if isinstance(each, da.Array)]
        found.append(_chunks_along(sizes[axis], [(array, axis) for array in leaders or operands]))
    return found


def _task_depths(demand: Demand, depths: Chunks, budget: int) -> Chunks:
    """Joins neighbouring chunks of K while one task can hold them: each cut costs a matrix of sums to send."""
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
    """With the given chunks along its last axes, except where it is broadcast."""
    pairs = zip(array.shape, chunks[len(chunks) - array.ndim :], strict=True)
    own = tuple(along if sum(along) == size else (size,) for size, along in pairs)
    if not array.size:  # Dask declines to cut an empty array again
        return da.empty_like(meta_from_array(array), shape=array.shape, chunks=own)
    return array.rechunk(own) if isinstance(array, da.Array) else da.from_array(array, own, name=False)


def _graph(product: ChunkProduct, a: da.Array, b: da.Array, operands: Sequence[da.Array], splits: bool) -> da.Array:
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
    sums = parts.sum(axis=-2, dtype=accumulator)
    if product.types == product.types.sums_only():
        return sums
    return layer(product.finish, index, dtype, sums, index, *rest)
