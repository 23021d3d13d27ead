"""An `out` that overlaps an input: noticing it, and computing by way of a scratch buffer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygemm.planning.program import Executor
from anygemm.problem.normalise import OUT_SLOT, Product
from anygemm.problem.views import View
from anygemm.runtimes.runtime import Address, Stream, distance


class _Hazard(NamedTuple):
    slot: int
    lowest: int  # the array overlaps `out` when its distance from it lies strictly between these two
    highest: int
    is_twin: bool  # at distance 0 it is `out` element for element, which kernels allow of an epilogue's operand


class Overlap:
    """Addresses change from call to call, so all but the last comparison is worked out ahead."""

    def __init__(self, product: Product, views: Sequence[View]) -> None:
        self._hazards: list[_Hazard] = []
        if (problem := product.problem) is None or views[OUT_SLOT] is None:
            return
        out_start, out_end = product.result.span
        for matrix in (problem.a, problem.b, *problem.arrays[3:]):
            start, end = views[matrix.slot].span
            is_twin = (
                matrix in problem.operands
                and (matrix.strides, matrix.dtype.itemsize) == (problem.out.strides, problem.out.dtype.itemsize)
                and all(loop.strides[matrix.slot] == loop.strides[OUT_SLOT] for loop in product.loops)
            )
            if start < end:
                self._hazards.append(_Hazard(matrix.slot, out_start - end, out_end - start, is_twin))

    def found_at(self, addresses: Sequence[Address]) -> bool:
        for slot, lowest, highest, is_twin in self._hazards:
            gap = distance(addresses[OUT_SLOT], addresses[slot])
            if gap is not None and lowest < gap < highest and not (is_twin and gap == 0):
                return True
        return False


class Detour:
    """Computes into a scratch buffer, which is its first workspace, and then copies that to `out`."""

    def __init__(self, compute: Executor, copy: Executor, size: int) -> None:
        self.compute, self.copy = compute, copy
        self.kernel, self.steps = compute.kernel, [*compute.steps, *copy.steps]
        self.workspaces = [size, *compute.workspaces, *copy.workspaces]

    def describe(self) -> list[str]:
        return [*self.compute.describe(), "step: copy the result to out, which overlaps an input"]

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        slot_count = len(addresses) - len(self.workspaces)
        arrays, (scratch, *others) = list(addresses[:slot_count]), addresses[slot_count:]
        out, arrays[OUT_SLOT] = arrays[OUT_SLOT], scratch
        split = len(self.compute.workspaces)
        self.compute.run([*arrays, *others[:split]], scalars, stream)
        self.copy.run([scratch, scratch, out, scratch, *others[split:]], (), stream)
