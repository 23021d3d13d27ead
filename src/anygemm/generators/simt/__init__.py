"""The GPU kernels that use no tensor cores. Each is written once, and printed as CUDA C++, OpenCL C or WGSL.

    direct.py       the family for memory-bound products, which reads its operands straight from global memory
    blocked.py      the tiled families, for most other products
    ladder.py       the teaching kernels, which lead from a naive kernel to the tiled one
    auxiliary.py    with searches.py, the kernels that are not products
    base.py         what the families share: split-K and the cost model
    limits.py       cuts a problem into pieces that a device can bind and finish in time
    source.py       renders a template from templates/ into a launch
    views.py        describes to a template how one matrix is loaded or stored

The package uses the portable names for a GPU's parts. In CUDA's terms a *workgroup* is a thread block, *workgroup
memory* is shared memory, and a *core* is an SM. An *emulated* device is a driver that runs GPU kernels on the CPU. The
*factors* are A and B, and the *operands* are the other matrices that the epilogue reads.
"""

from typing import Any

from anygemm.generators.family import Family
from anygemm.generators.gpu import GpuDevice
from anygemm.generators.simt.blocked import Dot4, GpuBlocked
from anygemm.generators.simt.direct import Direct
from anygemm.generators.simt.ladder import ladder


def families(device: GpuDevice) -> tuple[Family[Any], ...]:
    """Returns the device's families.

    A batch-invariant product goes to the first family that accepts it, so the specialised ones come first.
    """
    return (Direct(device), Dot4(device), GpuBlocked(device), *ladder(device))
