"""Detects an `out` that overlaps an input.

Addresses change from call to call, but layouts do not. So a plan stores a `Hazard` for each input, and each call only
compares the distance between two addresses with it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from anygemm.core.normalise import Product
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.runtimes.runtime import Address, distance


class Hazard(NamedTuple):
    """The distances at which one input would overlap `out`. A distance is the input's address minus that of `out`."""

    lowest: int  # the arrays overlap if the distance lies strictly between `lowest` and `highest`
    highest: int
    # Whether the input is an epilogue operand laid out just like `out`. At distance 0 it is then `out` itself, element
    # for element, which kernels allow.
    is_twin: bool


def hazards_of(product: Product, views: Sequence[View]) -> dict[int, Hazard]:
    """Returns the `Hazard` of each input, keyed by its slot. There are none if the call has no `out`."""
    if (problem := product.problem) is None or views[OUT_SLOT] is None:
        return {}
    hazards, (out_start, out_end) = {}, product.result.span
    for matrix in problem.arrays:
        start, end = views[matrix.slot].span
        is_twin = (
            matrix in problem.operands
            and (matrix.strides, matrix.dtype.itemsize) == (problem.out.strides, problem.out.dtype.itemsize)
            and all(loop.strides[matrix.slot] == loop.strides[OUT_SLOT] for loop in product.loops)
        )
        if start < end and matrix.slot != OUT_SLOT:
            hazards[matrix.slot] = Hazard(out_start - end, out_end - start, is_twin)
    return hazards


def overlaps(hazards: dict[int, Hazard], addresses: Sequence[Address]) -> bool:
    """Whether, at these addresses, `out` overlaps an input in a way that kernels do not allow."""
    for slot, (lowest, highest, is_twin) in hazards.items():
        gap = distance(addresses[OUT_SLOT], addresses[slot])
        if gap is not None and lowest < gap < highest and not (is_twin and gap == 0):
            return True
    return False
