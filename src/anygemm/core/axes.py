"""Merges the axes that several matrices share, so that any number of batch axes become the two that a `Problem` has.

A batch axis that is left over becomes a `BatchLoop`. One iteration of such a loop is called a *turn*.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anygemm.support.sizes import ceil_div

OUT = 2  # the result's position in `Problem.matrices`: after A and B, and before the epilogue's operands


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in bytes, for each of `Problem.matrices`

    def continues(self, inner: "Axis") -> bool:
        """Whether this axis and `inner` can be merged into one longer axis, in every matrix."""
        return self.strides == tuple(stride * inner.size for stride in inner.strides)


class BatchLoop(NamedTuple):
    """An axis of the result that no one launch covers. The plan repeats its launches along the axis."""

    size: int
    strides: dict[int, int]  # for each slot, the bytes from one index of the axis to the next
    piece: int = 1  # the indices that one turn covers. The last turn may overlap the one before, so as to be full.

    @property
    def turns(self) -> int:
        return ceil_div(self.size, self.piece)

    def start(self, turn: int) -> int:
        return min(turn * self.piece, self.size - self.piece)


def turn_count(loops: Iterable[BatchLoop]) -> int:
    return math.prod(loop.turns for loop in loops)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Returns the fewest axes that visit the same elements in the same order. Both lists start with the innermost."""
    fewest: list[Axis] = []
    for axis in axes:
        if fewest and axis.continues(fewest[-1]):
            fewest[-1] = Axis(fewest[-1].size * axis.size, fewest[-1].strides)
        elif axis.size != 1:
            fewest.append(axis)
    return fewest


def in_result_order(axes: Iterable[Axis]) -> list[Axis]:
    """Sorts axes by the result's stride, smallest first, and merges those that can be merged."""
    return merged(sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.strides[OUT])))


def two_longest(batch: Sequence[Axis], matrix_count: int) -> tuple[list[Axis], Axis, Axis]:
    """Picks the two longest batch axes for a problem. Returns the axes left over, the outer axis and the inner axis.

    The inner axis is the one along which the result has the smaller stride. Axes of length 1 stand in for missing ones.
    """
    *looped, outer, inner = [Axis(1, (0,) * matrix_count)] * (2 - len(batch)) + sorted(batch, key=lambda x: x.size)
    is_reversed = outer.size > 1 and abs(outer.strides[OUT]) < abs(inner.strides[OUT])
    return (looped, inner, outer) if is_reversed else (looped, outer, inner)
