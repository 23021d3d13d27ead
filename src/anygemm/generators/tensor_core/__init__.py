"""CUDA tensor-core kernels: wgmma with TMA on Hopper, and mma.sync from Ampere on."""

from typing import Any

from anygemm.generators.family import Family
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.mma import Mma
from anygemm.generators.tensor_core.wgmma import Wgmma


def families(device: CudaDevice) -> tuple[Family[Any], ...]:
    if device.capability == 90:
        return Wgmma(device), Mma(device)
    return (Mma(device),) if device.capability >= 80 else ()
