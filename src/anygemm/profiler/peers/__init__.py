"""The libraries that anygemm is timed against. Each module has `absence`, and `routes` or `einsum_routes` or both."""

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
    """A peer's module, which is imported only when that peer is asked for."""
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
    """Each peer with the runtime that it uses: all that are installed, or those named, which must be."""
    chosen = []
    for name in PEERS if names is None else names:
        if name not in PEERS:
            raise ValueError(f"unknown peer {name!r}; choose from {', '.join(PEERS)}, or none")
        home = _home(name, runtime)
        absence = module(name).absence(home.device) if home else f"it does not run on {runtime.device}"
        if home and not absence:
            chosen.append((name, home))
        elif names is not None:
            raise UnavailableError(f"the peer {name!r} cannot be used: {absence}")
    return chosen


def _home(name: str, runtime: Runtime) -> Runtime | None:
    if runtime.device.kind in PEERS[name]:
        return runtime
    return _cuda_twin(runtime) if name == "cublaslt" else None


@functools.cache
def _cuda_twin(runtime: Runtime) -> Runtime | None:
    """The same card through CUDA, if it is NVIDIA's: cuBLAS is the yardstick for OpenCL and WebGPU there."""
    if runtime.device.kind == "cpu" or "nvidia" not in runtime.device.name.lower():
        return None
    try:
        return next((twin for twin in runtimes_of("cuda") if twin.device.name in runtime.device.name), None)
    except UnavailableError:
        return None


@contextlib.contextmanager
def equal_threads() -> Iterator[None]:
    """Holds the peers to anygemm's thread count. Some do not read a container's quota, and would be throttled."""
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
