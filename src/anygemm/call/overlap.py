"""Notices an `out` that overlaps an input."""

from collections.abc import Sequence
from typing import NamedTuple

from anygemm.core.normalise import Product
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.runtimes.runtime import Address, distance


class Hazard(NamedTuple):
    """Addresses change from call to call, so all but the last comparison is worked out ahead."""

    lowest: int  # an array overlaps `out` when its distance from it lies strictly between these two
    highest: int
    is_twin: bool  # at distance 0 it is `out` element for element, which kernels allow of an epilogue's operand


def hazards_of(product: Product, views: Sequence[View]) -> dict[int, Hazard]:
    """By slot."""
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
    for slot, (lowest, highest, is_twin) in hazards.items():
        gap = distance(addresses[OUT_SLOT], addresses[slot])
        if gap is not None and lowest < gap < highest and not (is_twin and gap == 0):
            return True
    return False
