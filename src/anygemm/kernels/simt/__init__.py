"""Kernels for every GPU, written once and printed as CUDA C++, OpenCL C or WGSL."""

from typing import Any

from anygemm.kernels.family import Family
from anygemm.kernels.gpu import GpuDevice
from anygemm.kernels.simt.blocked import Blocked, Dot4
from anygemm.kernels.simt.direct import Direct
from anygemm.kernels.simt.ladder import ladder


def families(device: GpuDevice) -> tuple[Family[Any], ...]:
    """A batch-invariant product goes to the first that takes it, so the specialised ones come first."""
    return (Direct(device), Dot4(device), Blocked(device), *ladder(device))
