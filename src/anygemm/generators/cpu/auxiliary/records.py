"""The auxiliary kernel that reduces values which are already in memory.

It is `cpu.blocked` with K = 0, so that only the store of `loops/segments.py` does any work.
"""

from anygemm.core.problem import Problem
from anygemm.generators.cpu.families.blocked import CpuBlocked
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch
from anygemm.generators.family import Workspace


def summarising(device: CpuDevice, problem: Problem) -> CpuLaunch:
    """Returns the launch that stores the records (see `core/reduction.py`) of a reduced problem whose K is 0."""
    family = CpuBlocked(device)
    return family.emit(problem, next(family.configs(problem)), Workspace(0))[0]
