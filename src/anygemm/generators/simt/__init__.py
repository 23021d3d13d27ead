"""Kernels for every GPU, written once and printed as CUDA C++, OpenCL C or WGSL."""

from typing import Any

from anygemm.generators.family import Family
from anygemm.generators.gpu import GpuDevice
from anygemm.generators.simt.blocked import Dot4, GpuBlocked
from anygemm.generators.simt.direct import Direct
from anygemm.generators.simt.ladder import ladder


def families(device: GpuDevice) -> tuple[Family[Any], ...]:
    """A batch-invariant product goes to the first that takes it, so the specialised ones come first."""
    return (Direct(device), Dot4(device), GpuBlocked(device), *ladder(device))
