"""Turns what is typed after --target into the device to plan for. A device that is absent is described from a table."""

import contextlib
from dataclasses import replace
from typing import Any, NoReturn

from anygemm.generators.cpu.isa import INSTRUCTION_SETS
from anygemm.generators.family import Device
from anygemm.generators.gpu import CudaDevice, GpuDevice
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime
from anygemm.runtimes.webgpu_bindings import BINDING_SLACK
from anygemm.support.errors import UnavailableError

# A well-known GPU for each compute capability: its name, SMs, KiB of shared memory in a block and in an SM, MiB of L2,
# GiB of memory, the GB/s of a copy, its clock in GHz, and the throughput of float32 divided by that of float64.
_NVIDIA = {
    75: ("T4", 40, 64, 64, 4, 16, 288, 1.59, 32),
    80: ("A100", 108, 163, 164, 40, 80, 1835, 1.41, 2),
    86: ("GeForce RTX 3090", 82, 99, 100, 6, 24, 842, 1.70, 64),
    89: ("GeForce RTX 4090", 128, 99, 100, 72, 24, 907, 2.52, 64),
    90: ("H100 80GB HBM3", 132, 227, 228, 50, 80, 3017, 1.98, 2),
    100: ("B200", 148, 227, 228, 126, 180, 6900, 1.97, 2),
    120: ("GeForce RTX 5090", 170, 99, 100, 96, 32, 1613, 2.41, 64),
}
# A GPU of unknown make, in the middle of the range.
_ANY_GPU: dict[str, Any] = {"architecture": "any", "cores": 32, "memory": 4 << 30, "bandwidth": 3e11, "clock": 1.7e9}
_ANY_GPU |= {"max_threads": 256, "warp_size": 32, "registers": 160}
# ANY_OPENCL has the least local memory that OpenCL 1.2 allows. BROWSER has the limits that WebGPU grants by default.
ANY_OPENCL = GpuDevice(kind="opencl", name="any GPU", shared_memory=32 << 10, max_grid=(2**31 - 1, 1, 1), **_ANY_GPU)
BROWSER = GpuDevice(
    kind="webgpu",
    name="a browser's default limits",
    has_float64=False,
    has_int64=False,
    shared_memory=16 << 10,
    max_grid=(65535,) * 3,
    max_binding=(128 << 20) - BINDING_SLACK,
    max_bindings=8,
    **_ANY_GPU,
)


class DescribedRuntime(Runtime):
    """A runtime that serves only for planning. It has a device's description, and no device."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnavailableError(f"{self.device} is only described, and cannot run anything")

    load = allocate = upload = download = synchronize = time = _refuse


def typical_nvidia(capability: int) -> CudaDevice:
    name, cores, block_kib, core_kib, l2_mib, memory_gib, bandwidth, clock, float64_ratio = _NVIDIA[capability]
    return CudaDevice(
        kind="cuda",
        name=f"NVIDIA {name}",
        architecture=f"sm_{capability}",
        capability=capability,
        cores=cores,
        memory=memory_gib << 30,
        shared_memory=block_kib << 10,
        shared_memory_per_core=core_kib << 10,
        l2_cache=l2_mib << 20,
        float64_ratio=float64_ratio,
        max_threads=1024,
        max_grid=(2**31 - 1, 65535, 65535),
        warp_size=32,
        bandwidth=bandwidth * 1e9,
        clock=clock * 1e9,
    )


def device_for(target: str) -> Device:
    """Returns this machine's device if it is of the target's kind and architecture, and otherwise a typical one."""
    kind, _, variant = target.strip().lower().partition(":")
    if kind in ("webgpu", "page") and not variant:
        return BROWSER
    if kind == "cpu" and variant in ("", *INSTRUCTION_SETS):
        host = runtime_for("cpu").device
        return replace(host, name="this CPU's caches", architecture=variant) if variant else host
    if kind in ("cuda", "opencl") and variant.isdecimal():
        return runtime_for(f"{kind}:{variant}").device
    if kind == "opencl" and variant in ("", "generic"):
        return (not variant and _present(kind)) or ANY_OPENCL
    known = {f"sm_{capability}": capability for capability in _NVIDIA}
    if kind == "cuda":
        architecture, present = variant.removesuffix("a"), _present(kind)
        if present and architecture in ("", present.architecture):
            return present
        if architecture in known:
            return typical_nvidia(known[architecture])
    raise ValueError(
        ("there is no NVIDIA GPU here to plan for" if (kind, variant) == ("cuda", "") else f"unknown target {target!r}")
        + f"; choose cpu, cpu:ISA ({', '.join(INSTRUCTION_SETS)}), cuda:ARCHITECTURE ({', '.join(known)}), opencl, "
        "opencl:generic, webgpu or page"
    )


def _present(kind: str) -> Device | None:
    with contextlib.suppress(UnavailableError):
        return runtime_for(kind).device
    return None
