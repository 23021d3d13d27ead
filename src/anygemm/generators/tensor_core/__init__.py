"""CUDA tensor-core kernels: wgmma with TMA on Hopper, and mma.sync from Turing on.

The kernels are CUDA C++ in `cuda/`. The Python here chooses their parameters, estimates their time and builds their
arguments. Start at `wgmma.py` or `mma.py`. The Python and the kernels share these terms:

    line        a row of A or a column of B, so a vector along K
    K-major     of an operand: K is its contiguous axis
    step        one iteration of the loop over K. It covers 128 bytes of each line.
    stage       the buffer in shared memory that holds one step of the tiles of A and B. The stages form a ring.
    sums        the accumulators
    job         one tile for each thread block of a cluster, over one slice of K
    slice       one of the `split_k` ranges of K, whose partial sums a second launch adds up
    wave        the thread blocks that the GPU runs at the same time
    patch       a piece of the result, 16 rows tall, that a warp stores through shared memory
    split       of a product: precision="split", which multiplies each float32 as a high and a low float16
    coded       of an operand: quantised weights, laid out as `core/encoding.py` describes
    core        an SM, in `device.cores` and names like it
"""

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
    """Returns the tensor-core families that the device can run, if any."""
    if device.capability == 90:
        return Wgmma(device), Mma(device)
    return (Mma(device),) if device.capability >= 75 and not _WITHOUT_TENSOR_CORES.search(device.name) else ()
