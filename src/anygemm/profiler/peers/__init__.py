"""The peers are the libraries that anygemm is timed against. Each has a module in this package.

A peer's module defines `absence(device)`, which returns the reason that the peer cannot be used, or None if it can. It
also defines `routes(operands)` for matrix products, `einsum_routes(operands)` for einsums, or both. These return the
ways in which the peer can compute a case: see `routes.py`.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

import threadpoolctl

from anygemm.profiler.cases import EinsumCase
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import Route
from anygemm.runtimes.cpu.threads import thread_count
from anygemm.runtimes.registry import runtimes_of
from anygemm.runtimes.runtime import Runtime
from anygemm.support.errors import UnavailableError, UnsupportedError

# The kinds of device that each peer runs on.
PEERS = {
    "numpy": ("cpu",),
    "pytorch": ("cpu", "cuda"),
    "tblis": ("cpu",),
    "cublaslt": ("cuda",),
    "clblast": ("opencl",),
}


def module(name: str) -> ModuleType:
    """Imports and returns a peer's module. No peer is imported until it is asked for."""
    found: ModuleType
    match name:
        case "numpy":
            from anygemm.profiler.peers import numpy_peer as found
        case "pytorch":
            from anygemm.profiler.peers import torch_peer as found
        case "tblis":
            from anygemm.profiler.peers import tblis as found
        case "cublaslt":
            from anygemm.profiler.peers import cublaslt as found
        case "clblast":
            from anygemm.profiler.peers import clblast as found
    return found


def routes_of(name: str, operands: Operands) -> list[Route]:
    is_einsum = isinstance(operands.case, EinsumCase)
    if not (find := getattr(module(name), "einsum_routes" if is_einsum else "routes", None)):
        raise UnsupportedError("it has no einsum" if is_einsum else "it is timed on einsums alone")
    return find(operands)


def choose(runtime: Runtime, names: Sequence[str] | None = None) -> list[tuple[str, Runtime]]:
    """Returns the name of each peer to time, with the runtime that it uses.

    By default these are all the installed peers for the device. A peer that is named but unusable is an error.
    """
    chosen = []
    for name in PEERS if names is None else names:
        if name not in PEERS:
            raise ValueError(f"unknown peer {name!r}; choose from {', '.join(PEERS)}, or none")
        home = _runtime_of_peer(name, runtime)
        absence = module(name).absence(home.device) if home else f"it does not run on {runtime.device}"
        if home and not absence:
            chosen.append((name, home))
        elif names is not None:
            raise UnavailableError(f"the peer {name!r} cannot be used: {absence}")
    return chosen


def _runtime_of_peer(name: str, runtime: Runtime) -> Runtime | None:
    """Returns the runtime on which a peer competes with `runtime`, or None if it cannot."""
    if runtime.device.kind in PEERS[name]:
        return runtime
    return _cuda_twin(runtime) if name == "cublaslt" else None


@functools.cache
def _cuda_twin(runtime: Runtime) -> Runtime | None:
    """For an NVIDIA GPU that is driven through OpenCL or WebGPU, returns the first CUDA runtime of the same model.

    This lets cuBLASLt be the peer for those back ends too. Any other device gives None.
    """
    if runtime.device.kind == "cpu" or "nvidia" not in runtime.device.name.lower():
        return None
    try:
        return next((twin for twin in runtimes_of("cuda") if twin.device.name in runtime.device.name), None)
    except UnavailableError:
        return None


@contextlib.contextmanager
def equal_threads() -> Iterator[None]:
    """Limits the peers' thread pools to anygemm's thread count, and restores them afterwards.

    Some libraries ignore a container's CPU quota, so they would start too many threads and be throttled.
    """
    count = thread_count()
    with contextlib.ExitStack() as restoring:
        if (torch := sys.modules.get("torch")) and torch.get_num_threads() > count:
            restoring.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        for pool in threadpoolctl.ThreadpoolController().lib_controllers:
            if pool.num_threads > count:
                restoring.callback(pool.set_num_threads, pool.num_threads)
                pool.set_num_threads(count)
        yield
