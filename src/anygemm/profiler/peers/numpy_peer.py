"""This peer calls NumPy's `matmul` and `einsum`, and applies any epilogue as separate passes."""

import functools

import numpy as np

from anygemm.generators.family import Device
from anygemm.profiler.cases import ACTIVATIONS
from anygemm.profiler.check import Values
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import (
    Product,
    Route,
    cast_type,
    einsum_route,
    host_routes,
    too_slow,
    ways_to_multiply,
)
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError

# A larger case is refused if NumPy's own loop proves slow and its operands cannot be cast exactly to a BLAS type.
_MOST_FLOPS_WITHOUT_BLAS = 2**33


def absence(device: Device) -> str | None:
    return None


def routes(operands: Operands) -> list[Route]:
    case = operands.case
    if case.activation == "gelu":
        raise UnsupportedError("NumPy has no erf")
    is_uniform = case.a.dtype == case.b.dtype == case.c.dtype
    own = ways_to_multiply(np.matmul if is_uniform else functools.partial(np.matmul, dtype=case.c.dtype), case)
    plain = ways_to_multiply(np.matmul, case)
    return [route for way in own for route in _routes(operands, way, own[way], plain[way])]


def einsum_routes(operands: Operands) -> list[Route]:
    dtype = operands.case.c.dtype

    def einsum(subscripts: str, *arrays: Values) -> Values:
        return np.asarray(
            np.einsum(subscripts, *(x.astype(dtype, copy=False) for x in arrays), optimize=True), order="C"
        )

    return [einsum_route(einsum, operands.case, operands.rotation())]


def _routes(operands: Operands, way: str, own: Product, plain: Product) -> list[Route]:
    """Returns the routes for one of `ways_to_multiply`.

    `own` multiplies in the result's type, for the direct route. `plain` multiplies in its operands' type, for the route
    that casts them first.
    """
    case, wide = operands.case, cast_type(operands)

    def finish(total: Values, c: Values | None = None, bias: Values | None = None) -> Values:
        if case.alpha != 1:
            total *= case.alpha
        if c is not None:
            total += c if case.beta == 1 else case.beta * c
        if bias is not None:
            total += bias
        if case.activation == "relu":
            np.maximum(total, 0, out=total)
        elif case.activation:
            total[...] = ACTIVATIONS[case.activation](total)
        return total

    def direct(a: Values, b: Values, out: Values, **addends: Values) -> None:
        finish(own(a, b, out=out), **addends)

    def cast(a: Values, b: Values, out: Values, **addends: Values) -> None:
        a = a.astype(wide, copy=False)
        total = finish(plain(a, a.mT if case.symmetric else b.astype(wide, copy=False)), **addends)
        # Go through int64, because an out-of-range float does not wrap around when it is cast to a narrow integer.
        out[...] = total.astype(np.int64) if dtypes.is_exact(out.dtype) and out.itemsize < 4 else total

    arguments = operands.rotation()[0]
    if wide is None and case.flops > _MOST_FLOPS_WITHOUT_BLAS and too_slow(direct, arguments, case):
        raise UnsupportedError("it has no BLAS for the type, and would take many seconds")
    bare = case.is_plain and own is np.matmul
    return host_routes("matmul", _matmul if bare else direct, cast if wide else None, operands, arguments, way)


def _matmul(a: Values, b: Values, out: Values) -> None:
    np.matmul(a, b, out=out)
