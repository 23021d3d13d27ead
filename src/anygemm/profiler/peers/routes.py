"""The ways in which a peer may compute a case, and the choice among those of an array library on the host."""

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

Function = Callable[..., object]  # takes a, b and out, and c and bias where the case has them, by name
Product = Callable[..., Any]  # as `matmul`: takes a, b and perhaps `out`, and returns the result

REFUSALS = (RuntimeError, TypeError, ValueError, OverflowError)  # how libraries say that they have no such product
_CORNER = 128
_SLOWEST_BLAS = 8e9  # operations a second


class Route(NamedTuple):
    name: str
    work: Work
    checked_work: Work | None = None  # leaves its result in `out`, if `work` makes a new one


def rotating(function: Function, rotation: Sequence[dict[str, Any]]) -> Work:
    """Work that calls a function on each set of arguments in turn."""
    count = len(rotation)
    return lambda turn: function(**rotation[turn % count])


def einsum_route(einsum: Callable[..., Any], case: Any, rotation: Sequence[dict[str, Any]]) -> Route:
    """`einsum` makes a new C-ordered result, as people call it. For the check, that is copied to `out`."""
    turns = [[array for name, array in arrays.items() if name != "out"] for arrays in rotation]

    def work(turn: int) -> Any:
        return einsum(case.einsum.subscripts, *turns[turn % len(turns)])

    def checked_work(turn: int) -> None:
        rotation[turn % len(turns)]["out"][...] = work(turn)

    return Route("einsum", work, checked_work)


def cast_type(operands: Operands) -> DType | None:
    """The BLAS type that the factors could be cast to without a loss, unless they have it already."""
    case = operands.case
    a, b = case.a.dtype, case.b.dtype
    if dtypes.is_exact(a) and dtypes.is_exact(b):
        largest = case.k * operands.largest_term  # anygemm too looks at the values
        return dtypes.FLOAT32 if largest <= 2**24 else dtypes.FLOAT64 if largest <= 2**53 else None
    wide = dtypes.promote(dtypes.promote(dtypes.promote(a, b), case.c.dtype), dtypes.FLOAT32)
    return None if a == b == case.c.dtype == wide else wide


def too_slow(function: Function, arguments: dict[str, Any], case: Case) -> bool:
    """Whether a corner of the case shows a loop without BLAS that would hold up the sweep for seconds."""
    if case.flops < 2**28:
        return False
    corner = {name: _corner(array) for name, array in arguments.items()}
    seconds = []
    with threadpoolctl.threadpool_limits(1):  # one thread's own time, so that a busy machine cannot bar a fast route
        for _ in range(3):
            start = time.thread_time()
            function(**corner)
            seconds.append(time.thread_time() - start)
    flops, best = 2 * math.prod(min(size, _CORNER) for size in (case.m, case.n, case.k)), min(seconds)
    return best > max(2e-4, flops / _SLOWEST_BLAS) and best * case.flops / flops > 0.5


def _corner(array: Any) -> Any:
    """A compact copy in the same layout: some routines refuse a slice."""
    part = array[(slice(1),) * (array.ndim - 2) + (slice(_CORNER),) * 2]
    return part.copy("K") if isinstance(part, np.ndarray) else part.clone()


def ways_to_multiply(matmul: Product, case: Case) -> dict[str, Product]:
    """The library's own product and, for a batch that shares an operand, folding the batch by hand as well."""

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

    return {"": matmul} | ({", folded": folded} if case.batch > 1 and (case.a.shared or case.b.shared) else {})


def host_routes(
    direct: Function, cast: Function | None, operands: Operands, arguments: dict[str, Any], way: str = ""
) -> list[Route]:
    """The library's own call, and casting to a BLAS type and back where that loses nothing."""
    routes = [Route(f"matmul{way}", rotating(direct, [arguments]))]
    if cast is None:
        return routes
    with contextlib.suppress(*REFUSALS):  # whether it refuses the case itself is for the race to find
        if too_slow(direct, arguments, operands.case):
            routes = []
    return [*routes, Route(f"cast to {cast_type(operands)}{way}", rotating(cast, [arguments]))]
