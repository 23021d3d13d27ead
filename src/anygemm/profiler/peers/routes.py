"""A `Route` is one way to compute a case. This module also builds the routes that NumPy and PyTorch share.

A peer offers each route that a careful user might take, and is judged by the fastest. Besides its own `matmul`, an
array library can cast the operands to a type that BLAS supports, or fold a batch into one large product. Those two are
*workarounds*, and the library's own call, which a user would type first, is its *plain* route.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from anygemm.profiler.cases import Case
from anygemm.profiler.clock import Work
from anygemm.profiler.operands import Operands
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

Function = Callable[..., object]  # takes a, b and out as keywords, and also c and bias if the case has them
Product = Callable[..., Any]  # like `matmul`: takes a, b and optionally `out`, and returns the result

REFUSALS = (RuntimeError, TypeError, ValueError, OverflowError)  # what libraries raise for an unsupported product
_CORNER = 128  # the side of the top-left block that `too_slow` times
_SLOWEST_BLAS = 8e9  # operations a second on one thread; anything slower is assumed not to be using BLAS
_SAMPLE_FLOPS = 2**25  # the least work in the part of a case from which the time of a slow plain route is estimated
_SAMPLE_LINES = 32  # the fewest rows or columns in that part, so that a library's threads can share them
_CAST, _FOLDED = "cast to ", ", folded"  # the start and the end of a workaround's name
_MODULES = {"numpy": "numpy", "pytorch": "torch"}  # the module that holds each array library's functions


class Route(NamedTuple):
    name: str
    work: Work
    # If `work` allocates a new result, this variant is run for the check instead. It leaves the result in `out`.
    checked_work: Work | None = None
    share: float = 1  # the fraction of the case that `work` computes; under 1 only for a route too slow to run whole


def is_workaround(route_name: str) -> bool:
    return route_name.startswith(_CAST) or route_name.endswith(_FOLDED)


def title_of(peer: str, route_name: str) -> str:
    """Names a peer's route for people: "numpy.matmul" for a plain call, or "numpy, cast to float32"."""
    if is_workaround(route_name):
        return f"{peer}, {route_name}" if route_name.startswith(_CAST) else f"{peer}, batch folded by hand"
    return f"{_MODULES[peer]}.{route_name}" if peer in _MODULES and route_name else peer


def rotating(function: Function, rotation: Sequence[dict[str, Any]]) -> Work:
    """Returns work that calls `function` with each set of arguments in turn."""
    count = len(rotation)
    return lambda turn: function(**rotation[turn % count])


def einsum_route(einsum: Callable[..., Any], case: Any, rotation: Sequence[dict[str, Any]]) -> Route:
    """Returns a route that times `einsum` as people call it, allocating a new C-ordered result.

    Only the call that is checked copies its result to `out`.
    """
    turns = [[array for name, array in arrays.items() if name != "out"] for arrays in rotation]

    def work(turn: int) -> Any:
        return einsum(case.einsum.subscripts, *turns[turn % len(turns)])

    def checked_work(turn: int) -> None:
        rotation[turn % len(turns)]["out"][...] = work(turn)

    return Route("einsum", work, checked_work)


def cast_type(operands: Operands) -> DType | None:
    """Returns a BLAS type in which the case can be computed without loss.

    Returns None if A, B and the result already have that type, or if the integer sums could be too large for float64.
    """
    case = operands.case
    a, b = case.a.dtype, case.b.dtype
    if dtypes.is_exact(a) and dtypes.is_exact(b):
        # The bound uses the actual values, as anygemm itself does. float32 is exact up to 2**24, and float64 to 2**53.
        largest = case.k * operands.largest_term
        return dtypes.FLOAT32 if largest <= 2**24 else dtypes.FLOAT64 if largest <= 2**53 else None
    wide = dtypes.promote(dtypes.promote(dtypes.promote(a, b), case.c.dtype), dtypes.FLOAT32)
    return None if a == b == case.c.dtype == wide else wide


def too_slow(function: Function, arguments: dict[str, Any], case: Case) -> bool:
    """Whether `function` seems to run without BLAS, so slowly that one call would take over half a second.

    The estimate comes from timing the top-left corner of the operands. The thresholds are empirical: a case under 2**28
    operations is never tried, and a corner that takes under 0.2 ms is not counted as slow.
    """
    if case.flops < 2**28:
        return False
    corner = {name: _corner(array) for name, array in arguments.items()}
    seconds = []
    # Use one thread's CPU time rather than the wall clock, so that a busy machine cannot rule out a fast route.
    with threadpoolctl.threadpool_limits(1):
        for _ in range(3):
            start = time.thread_time()
            function(**corner)
            seconds.append(time.thread_time() - start)
    flops, best = 2 * math.prod(min(size, _CORNER) for size in (case.m, case.n, case.k)), min(seconds)
    return best > max(2e-4, flops / _SLOWEST_BLAS) and best * case.flops / flops > 0.5


def _corner(array: Any) -> Any:
    """Copies the top-left block of an array's first matrix, in the same layout. Some routines refuse a mere slice."""
    part = array[(slice(1),) * (array.ndim - 2) + (slice(_CORNER),) * 2]
    return part.copy("K") if isinstance(part, np.ndarray) else part.clone()


def ways_to_multiply(matmul: Product, case: Case) -> dict[str, Product]:
    """Returns the ways to call a library's `matmul`, keyed by a suffix for the route's name.

    The plain call is always one. If a batch shares A or B, the other folds the batch into a single large product.
    """

    def folded(a: Any, b: Any, out: Any = None) -> Any:
        if b.ndim == 2 and out is not None and case.c.layout == "row":
            matmul(a.reshape(-1, a.shape[-1]), b, out=out.reshape(-1, b.shape[-1]))
            return out
        if b.ndim == 2:
            total = matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:2], -1)
        else:
            total = matmul(a, b.swapaxes(0, 1).reshape(a.shape[-1], -1)).reshape(len(a), len(b), -1).swapaxes(0, 1)
        if out is None:
            return total
        out[...] = total
        return out

    return {"": matmul} | ({_FOLDED: folded} if case.batch > 1 and (case.a.shared or case.b.shared) else {})


def host_routes(
    name: str, direct: Function, cast: Function | None, operands: Operands, arguments: dict[str, Any], way: str = ""
) -> list[Route]:
    """Returns a library's routes on the CPU: its `direct` call, which is named, and any `cast` to a BLAS type and back.

    If there is a cast and the direct call is `too_slow`, the plain route computes only a part of the case, and a folded
    one is left out.
    """
    routes = [Route(f"{name}{way}", rotating(direct, [arguments]))]
    if cast is None:
        return routes
    with contextlib.suppress(*REFUSALS):  # if the library refuses the case, that shows when the route is run
        if too_slow(direct, arguments, operands.case):
            part, share = _part(arguments, operands.case)
            routes = [] if way else [Route(name, rotating(direct, [part]), share=share)]
    return [*routes, Route(f"{_CAST}{cast_type(operands)}{way}", rotating(cast, [arguments]))]


def _part(arguments: dict[str, Any], case: Case) -> tuple[dict[str, Any], float]:
    """Returns views that compute a part of the result, and that part's fraction of the case.

    The part is the first products of a batch, and their first rows or columns. A loop without BLAS takes the same time
    for each row, so the views keep their strides and the whole of K.
    """
    wanted, side = _SAMPLE_FLOPS / case.flops, max(case.m, case.n)
    products = min(case.batch, math.ceil(case.batch * wanted))
    lines = min(side, max(_SAMPLE_LINES, math.ceil(side * wanted * case.batch / products)))
    part = {name: array[:products] if array.ndim > 2 else array for name, array in arguments.items()}
    if side == case.m:
        part |= {name: part[name][..., :lines, :] for name in part.keys() - {"b", "bias"}}
    else:
        part |= {name: part[name][..., :lines] for name in part.keys() - {"a"}}
    return part, products * lines / (case.batch * side)
