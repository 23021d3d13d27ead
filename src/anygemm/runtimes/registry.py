"""This module finds the runtime for a device's name. It loads a driver only when that kind of device is asked for."""

import functools
import re
import threading
from types import ModuleType

from anygemm.generators.family import Launch
from anygemm.runtimes.runtime import Launcher, Runtime
from anygemm.support.errors import UnavailableError
from anygemm.support.extras import ALTERNATIVE, how_to_install
from anygemm.support.fork_safety import preparing
from anygemm.support.forking import unforkable

KINDS = ("cpu", "cuda", "opencl", "webgpu", "rocm")

_discovering = threading.RLock()


def runtimes_of(kind: str) -> tuple[Runtime, ...]:
    """Returns a runtime for each device of one kind. If there is none, UnavailableError says what to install."""
    with unforkable(), _discovering:  # two threads must not each make a runtime for one device
        return _discover(kind)


@functools.cache
@preparing
def _discover(kind: str) -> tuple[Runtime, ...]:
    try:
        return tuple(_module_for(kind).discover())
    except ImportError as error:
        remedy = "install PyTorch's ROCm build, which includes Triton" if kind == "rocm" else how_to_install(kind)
        if kind == "cuda":
            remedy += f"{ALTERNATIVE}or, if the driver or PyTorch is for CUDA 12, {how_to_install('cuda12')}"
        raise UnavailableError(f"device {kind!r} cannot be loaded ({error}); {remedy}") from error


def _module_for(kind: str) -> ModuleType:
    module: ModuleType
    match kind:
        case "cpu":
            from anygemm.runtimes import cpu as module
        case "cuda":
            from anygemm.runtimes import cuda as module
        case "opencl":
            from anygemm.runtimes import opencl as module
        case "webgpu":
            from anygemm.runtimes import webgpu as module
        case "rocm":
            from anygemm.runtimes import rocm as module
    return module


def runtime_for(device: object) -> Runtime:
    """Returns the runtime for a name such as "cuda:1", or for anything whose str() is one."""
    return _runtime_named(str(device))


@functools.lru_cache(maxsize=256)
def _runtime_named(name: str) -> Runtime:
    parts = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", name)
    if not parts or parts[1] not in KINDS:
        raise ValueError(f"unknown device {name!r}; choose from {', '.join(KINDS)}, each with an optional ':N'")
    found, index = runtimes_of(parts[1]), int(parts[2] or 0)
    if index >= len(found):
        raise UnavailableError(f"there is no device {name!r}; found {', '.join(str(each.device) for each in found)}")
    return found[index]


@preparing
def load(runtime: Runtime, launch: Launch) -> Launcher:
    """Compiles a launch for a device. Triton's launches are compiled by Triton, whichever device they run on."""
    if getattr(launch, "is_triton", False):
        from anygemm.runtimes import triton

        return triton.load(runtime, launch)  # type: ignore[arg-type]
    return runtime.load(launch)
