"""This peer calls TBLIS, a tensor contraction library for CPUs. It is timed on einsums only."""

import functools
import importlib.util

from anygemm.generators.family import Device
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import Route, einsum_route
from anygemm.runtimes.cpu.threads import thread_count


def absence(device: Device) -> str | None:
    return None if importlib.util.find_spec("pytblis") else "pytblis is not installed"


def einsum_routes(operands: Operands) -> list[Route]:
    import pytblis

    pytblis.set_num_threads(thread_count())
    return [einsum_route(functools.partial(pytblis.einsum, order="C"), operands.case, operands.rotation())]
