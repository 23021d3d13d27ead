"""Runs a search on arrays of any library. It allocates the indices, and returns results of the caller's kind."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm import frameworks
from anygemm.call import dispatch
from anygemm.call.operation import Call, first_equal
from anygemm.core.measures import real_for
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.ops.einsum.operation import Einsum
from anygemm.ops.einsum.subscripts import Indices
from anygemm.ops.matmul import packing
from anygemm.ops.search import traits
from anygemm.ops.search.metrics import Metric
from anygemm.ops.search.operation import Search
from anygemm.support import dtypes


def _guests(x: Any, y: Any) -> list[frameworks.Guest]:
    """Wraps x and y as guests, each of which gives an array that has an adapter. A packed y stands for its rows."""
    rows = packing.rows_of(y) if isinstance(y, packing.Packed) else y
    guests = [queries := frameworks.guest_of(x, "x"), queries if rows is x else frameworks.guest_of(rows, "y")]
    # A subclass of ndarray gives its class to the result of a matmul, but not to distances or indices.
    return [
        guest._replace(convert=None) if isinstance(each, np.ndarray) else guest
        for guest, each in zip(guests, (x, rows), strict=True)
    ]


def _call(search: Search, options: Options, x: Any, y: Any) -> Call:
    """Returns the call for two native arrays. A large search on the CPU is given the traits of y."""
    shapes = getattr(x, "shape", ()), getattr(y, "shape", ())  # an operand that is None gets its error later
    if options.device in (None, "cpu") and not options.kernel and traits.are_worth_finding(*shapes):
        search.result_shape(*frameworks.views_of((x, y)))
        # The route of `distances` affects its last bits, so there the caller's batch invariance rules traits out.
        may_vary = not options.batch_invariant or (search.is_symmetric and x is y)
        if may_vary and frameworks.home_of((x, y), search.array_names[:2]).device.is_host:
            search = replace(search, traits=traits.traits_of(frameworks.to_numpy(y), search.metric, not search.k))
    return first_equal(Call(search, options))


@functools.lru_cache(maxsize=64)
def _plain_call(metric: Metric, k: int) -> Call:
    return first_equal(Call(Search(metric, k)))


def nearest_in_numpy(metric: Metric, k: int, x: NDArray[Any], y: NDArray[Any]) -> tuple[Any, Any]:
    """Does `nearest` for NumPy's arrays and no options. A small search needs no guests, adapters or traits."""
    call = _plain_call(metric, k)
    if x.ndim > 2 or y.ndim != 2 or not 0 < k <= len(y) or traits.are_worth_finding(x.shape, y.shape):
        return nearest(Search(metric, k), call.options, x, y)
    indices = np.empty((*x.shape[:-1], k), np.int64)
    return dispatch.run(call, (x, y, None, indices)), indices


def nearest(search: Search, options: Options, x: Any, y: Any) -> tuple[Any, Any]:
    guests = _guests(x, y)
    arrays = [guests[0].native, guests[1].native, None]
    queries, rows = frameworks.views_of(arrays[:2])
    shape = search.result_shape(queries, rows)
    adapter = frameworks.adapter_of(like := arrays[frameworks.leader_of(arrays)])
    index_type = dtypes.INT64 if adapter.runtime(like).device.has_int64 else dtypes.INT32
    indices, _ = adapter.allocator(like, View.dense(index_type, shape))(like)
    squares = [_squares_of(y)] if search.has_squares else []
    found = dispatch.run(_call(search, options, *arrays[:2]), (*arrays, indices, *squares))
    return frameworks.in_leading_kind(found, guests), frameworks.in_leading_kind(indices, guests)


def distances(search: Search, options: Options, x: Any, y: Any, out: Any = None) -> Any:
    guests = _guests(x, y)
    arrays = guests[0].native, guests[1].native, None if out is None else frameworks.native(out, "out")
    result = dispatch.run(_call(search, options, *arrays[:2]), arrays)
    return frameworks.in_leading_kind(result, guests) if out is None else out


def _squares_of(packed: packing.Packed) -> Any:
    """Returns the sum of the squares of each row of a packed y. The packed array keeps them for later searches."""
    if packed._squares is not None:
        return packed._squares
    rows, runtime = packing.rows_of(packed), packed._runtime
    dtype = real_for(packed.dtype) if runtime.device.has_float64 else dtypes.FLOAT32
    squares = dispatch.run(Call(Einsum(Indices("ij", "ij", "i")), Options(dtype)), (rows, rows, None))
    # The squares are not kept while a graph is being captured, because only a replay of the graph computes them.
    if runtime.current_stream() == runtime.stream:
        packed._squares = squares
    return squares
