"""This peer calls CLBlast, an OpenCL BLAS, with the tuning that it ships with. The constants are from clblast_c.h."""

import ctypes
import ctypes.util
import functools
from ctypes import byref, c_double, c_float, c_size_t, c_void_p
from typing import Any, cast

from anygemm.generators.family import Device
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import Route
from anygemm.profiler.pools import DevicePool
from anygemm.support.errors import UnsupportedError

_LAYOUTS = {"row": 101, "col": 102}
_AS_IT_IS, _TRANSPOSED = 111, 112
_ROUTINES = {"float32": ("S", c_float), "float64": ("D", c_double)}


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(ctypes.util.find_library("clblast") or "libclblast.so.1")
    except OSError:
        return None


def absence(device: Device) -> str | None:
    return None if _library() else "CLBlast was not found; install libclblast1, or its like"


def routes(operands: Operands) -> list[Route]:
    import pyopencl

    case, queue = operands.case, operands.runtime.stream
    a, b, out = cast(list[DevicePool], [operands.a, operands.b, operands.out])
    if not a.dtype == b.dtype == out.dtype or a.dtype.name not in _ROUTINES or case.bias or case.activation:
        raise UnsupportedError("CLBlast is timed on float32 and float64, with alpha and beta alone")
    letter, scalar = _ROUTINES[a.dtype.name]
    name = f"CLBlast{letter}gemm" + "StridedBatched" * (case.batch > 1)
    routine = getattr(_library(), name)
    order = case.c.layout
    forms = [_LAYOUTS[order], *(_AS_IT_IS if each.layout == order else _TRANSPOSED for each in (case.a, case.b))]
    sizes = [c_size_t(size) for size in (case.m, case.n, case.k)]
    ending = [c_size_t(case.batch)] * (case.batch > 1) + [byref(c_void_p(queue.int_ptr)), None]

    def matrix(pool: DevicePool, layout: str, turn: int) -> list[Any]:
        numbers = [0, pool.leading_dimension(layout)] + [pool.batch_step] * (case.batch > 1)
        return [c_void_p(pool.address(turn).buffer.int_ptr), *map(c_size_t, numbers)]

    def multiply(turn: int) -> None:
        # CLBlast updates C in place, so C is copied into `out` first. Only the first call, whose result is checked,
        # makes that copy. The timed calls accumulate onto earlier results.
        if case.beta and not started:
            c = cast(DevicePool, operands.addends["c"])
            for copy in range(out.copies):
                pyopencl.enqueue_copy(queue, out.address(copy).buffer, c.address(copy).buffer)
            started.append(True)
        factors = (*matrix(a, case.a.layout, turn), *matrix(b, case.b.layout, turn))
        if status := routine(
            *forms, *sizes, scalar(case.alpha), *factors, scalar(case.beta), *matrix(out, order, turn), *ending
        ):
            raise UnsupportedError(f"CLBlast refuses it (status {status})")

    started: list[bool] = []
    return [Route(name, multiply)]
