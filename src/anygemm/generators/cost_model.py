"""How long a kernel takes, from what it demands of each resource.

A family counts its *demands*, such as bytes read or tiles stored, and a `CostModel` gives the time for one of each.
`benchmarks/fit_costs.py` fits those rates for the GPUs, and `benchmarks/fit_cpu_costs.py` for the CPU.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.family import ConfigT, Family
from anygemm.generators.gpu import GpuDevice

Demands = Mapping[str, Any]  # by name: counts, or nanoseconds at the device's nominal speed. The fit passes arrays.
Rates = Mapping[str, float]  # the nanoseconds that one unit of each demand was found to take


class CostModel(NamedTuple):
    in_turn: Rates  # the demands whose times add up
    side_by_side: tuple[Rates, ...]  # the demands on each of several resources that work at once

    def nanoseconds(self, demands: Demands) -> Any:
        serial, *parallel = (
            sum([rate * demands[name] for name, rate in rates.items()]) for rates in (self.in_turn, *self.side_by_side)
        )
        # The busiest resource sets the pace, but they never overlap perfectly: the 2.5-norm is a soft maximum.
        return serial + sum([time**2.5 for time in parallel]) ** 0.4


class ModelledFamily(Family[ConfigT]):
    model: CostModel

    @abstractmethod
    def demands(self, problem: Problem, config: ConfigT) -> Demands: ...

    def estimate(self, problem: Problem, config: ConfigT) -> float:
        return self.model.nanoseconds(self.demands(problem, config)) * 1e-9


def groups_in_use(problem: Problem) -> float:
    """Returns the number of groups that are expected to have rows, if each row falls in a group at random."""
    assert problem.groups
    count, rows = problem.groups.count, problem.m if problem.b.groups else problem.n
    return count * (1 - (1 - 1 / count) ** rows)


def traffic(device: GpuDevice, problem: Problem) -> Demands:
    """The nanoseconds for moving each matrix once, at the GPU's nominal bandwidth."""
    factors = (problem.a, problem.b)[: 2 - problem.is_gram] if problem.k else ()
    reads = sum(
        each.byte_count * (groups_in_use(problem) if each.groups else 1) for each in (*factors, *problem.operands)
    )
    return {"reads": reads * 1e9 / device.bandwidth, "writes": problem.out.byte_count * 1e9 / device.bandwidth}


def partial_sectors(device: GpuDevice, out: Matrix, run_bytes: int, tile_bytes: int = 0) -> float:
    """The nanoseconds for moving the result once, weighted by how many of its 32-byte sectors are written in parts.

    `run_bytes` of neighbouring results are stored together, in tiles `tile_bytes` wide. A run that starts within a
    sector leaves L2 a partly written sector at each end, so the shorter the runs, the more such sectors there are.
    """
    is_unaligned = math.gcd(32, out.strides[2], tile_bytes) < 32
    return is_unaligned * 128 / max(run_bytes, 32) * out.byte_count * 1e9 / device.bandwidth
