"""CPU kernels, generated as LLVM IR."""

from typing import Any

from anygemm.kernels.cpu.isa import CpuDevice
from anygemm.kernels.family import Family


def families(device: CpuDevice) -> list[Family[Any]]:
    from anygemm.kernels.cpu.blocked import Blocked, Dot  # they import llvmlite, which `isa` alone must not

    return [Blocked(device), Dot(device)]
