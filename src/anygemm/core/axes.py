"""Axes that several matrices share, and how any number of them become the few that a problem has."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anygemm.support.sizes import ceil_div

OUT = 2  # the result's position in `Problem.matrices`; the operands follow


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each of a problem's matrices

    def continues(self, inner: "Axis") -> bool:
        """Whether the two are one longer axis, in every matrix."""
        return self.strides == tuple(stride * inner.size for stride in inner.strides)


class BatchLoop(NamedTuple):
    """An axis of the result that kernels do not take whole. The plan repeats its launches along it."""

    size: int
    strides: dict[int, int]  # by slot
    piece: int = 1  # that one turn covers. The last may overlap the one before.

    @property
    def turns(self) -> int:
        return ceil_div(self.size, self.piece)

    def start(self, turn: int) -> int:
        return min(turn * self.piece, self.size - self.piece)


def turn_count(loops: Iterable[BatchLoop]) -> int:
    return math.prod(loop.turns for loop in loops)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order. Both lists start with the innermost."""
    fewest: list[Axis] = []
    for axis in axes:
        if fewest and axis.continues(fewest[-1]):
            fewest[-1] = Axis(fewest[-1].size * axis.size, fewest[-1].strides)
        elif axis.size != 1:
            fewest.append(axis)
    return fewest


def in_result_order(axes: Iterable[Axis]) -> list[Axis]:
    return merged(sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.strides[OUT])))


def two_longest(batch: Sequence[Axis], matrix_count: int) -> tuple[list[Axis], Axis, Axis]:
    """The batch axes that are left over, then the outer and the inner one."""
    *looped, outer, inner = [Axis(1, (0,) * matrix_count)] * (2 - len(batch)) + sorted(batch, key=lambda x: x.size)
    is_reversed = outer.size > 1 and abs(outer.strides[OUT]) < abs(inner.strides[OUT])
    return (looped, inner, outer) if is_reversed else (looped, outer, inner)
