"""CUDA tensor-core kernels: wgmma with TMA on Hopper, and mma.sync from Turing on."""

import re
from typing import Any

from anygemm.generators.family import Family
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.mma import Mma
from anygemm.generators.tensor_core.wgmma import Wgmma

# The names of the GPUs that have compute capability 7.5 but no tensor cores. On them, mma.sync is slower than
# ordinary arithmetic.
_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX 16\d\d|MX[45]\d\d|T[456][05]0|T[12]\d00)\b")


def families(device: CudaDevice) -> tuple[Family[Any], ...]:
    if device.capability == 90:
        return Wgmma(device), Mma(device)
    return (Mma(device),) if device.capability >= 75 and not _WITHOUT_TENSOR_CORES.search(device.name) else ()
