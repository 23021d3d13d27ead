"""The blocking plan: how to cut a product so that its blocks fit a budget and the fewest bytes travel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from anygemm.core.problem import AXES, COLUMNS, DEPTH, INNER, OUTER, ROWS, Extent
from anygemm.support.sizes import ceil_div, even_blocks, round_up

# Loop orders, outermost first. K is always innermost, so that only one block of partial sums exists at a time.
_ORDERS = ((OUTER, INNER, ROWS, COLUMNS, DEPTH), (OUTER, INNER, COLUMNS, ROWS, DEPTH))

_LEAST_SIDE = 16
_TILE = 128  # long sides are multiples of this, which kernels' tiles divide
# What starting a block, and starting a run of adjacent bytes, cost in bytes that could have been copied meanwhile.
_BLOCK_COST, _RUN_COST = 1 << 20, 512


class BudgetError(ValueError):
    """Not even the smallest block fits."""

    def __init__(self, budget: int, least: int) -> None:
        super().__init__(budget, least)
        self.budget, self.least = budget, least

    def __str__(self) -> str:
        return f"a memory budget of {self.budget} bytes is too small for one block, which needs {self.least}"


class Part(NamedTuple):
    """One of a product's matrices, as far as the plan cares."""

    axes: tuple[int, ...]  # those along which it is not broadcast, the one with adjacent elements last
    itemsize: int
    unit: int = 1  # it is cut, and copied, in multiples of this along each of them

    def size(self, extent: Extent) -> int:
        return math.prod([round_up(extent[axis], self.unit) for axis in self.axes], start=self.itemsize)


@dataclass(frozen=True)
class Demand:
    """A product that is to be cut, and what it is cut for."""

    sizes: Extent
    parts: tuple[Part, ...]  # A, B, the result, and whatever else is read
    sum_size: int  # bytes of one partial sum
    sums_in_result: bool = False  # the result's buffer has their type, and can hold them
    whole: tuple[int, ...] = ()  # axes that must not be cut
    overlaps: bool = False  # the next block is copied while this one is multiplied
    reread_cost: float = 0.05  # of a byte that a kernel reads from its own memory, against one that is copied there
    most_buffer: float = math.inf  # bytes
    most_work: float = math.inf  # multiply-adds in one block
    most_columns: float = math.inf
    most_depth: int | None = None  # K is cut in as few parts as keep to this, even if it is to be whole
    scratch: float = 0  # bytes that a block needs for each of its sums
    in_place: bool = False  # the parts need no buffers
    chain: int = DEPTH  # the axis along which blocks add to one result. If it is not K, K must be whole.


class Block(NamedTuple):
    start: Extent
    shape: Extent
    is_first: bool  # of its chain
    is_last: bool

    @property
    def kind(self) -> tuple[Extent, bool, bool]:
        return self.shape, self.is_first, self.is_last


@dataclass(frozen=True)
class Blocking:
    demand: Demand
    shape: Extent  # of every block but those at the far edges
    order: tuple[int, ...] = _ORDERS[0]

    @cached_property
    def counts(self) -> Extent:
        return tuple(
            [ceil_div(size, side) if size else 1 for size, side in zip(self.demand.sizes, self.shape, strict=True)]
        )

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def _loops(self) -> list[int]:
        return [axis for axis in self.order if self.counts[axis] > 1]

    def buffers(self, part: Part) -> int:
        """Two for a matrix that changes with every block, if one is to be filled while the other is in use."""
        return 2 if self.demand.overlaps and self._loops and self._loops[-1] in part.axes else 1

    def passes(self, part: Part) -> int:
        """How often the whole matrix travels. A block stays put through the loops inside the last that moves it."""
        moving = [position for position, axis in enumerate(self._loops) if axis in part.axes]
        return math.prod(self.counts[axis] for axis in self._loops[: max(moving, default=0)] if axis not in part.axes)

    @property
    def sums_size(self) -> int:
        """The bytes of one block's partial sums."""
        return math.prod(self.shape[:DEPTH]) * self.demand.sum_size * (self.counts[DEPTH] > 1)

    @property
    def memory(self) -> int:
        buffers = sum([part.size(self.shape) * self.buffers(part) for part in self.demand.parts])
        return buffers * (not self.demand.in_place) + self.sums_size * (not self.demand.sums_in_result) + self._scratch

    @property
    def _scratch(self) -> int:
        return math.ceil(math.prod(self.shape[:DEPTH]) * self.demand.scratch)

    @property
    def traffic(self) -> int:
        """The bytes copied in both directions."""
        return sum(part.size(self.demand.sizes) * self.passes(part) for part in self.demand.parts)

    @property
    def cost(self) -> float:
        demand = self.demand
        reread = sum(part.size(self.shape) for part in demand.parts) + 2 * self.sums_size
        runs = sum(part.size(demand.sizes) * self.passes(part) / self._run(part) for part in demand.parts)
        return self.traffic + runs * _RUN_COST + self.count * (_BLOCK_COST + reread * demand.reread_cost)

    def _run(self, part: Part) -> int:
        """The bytes of a block that lie together in a compact matrix."""
        length = part.itemsize
        for axis in reversed(part.axes):
            length *= self.shape[axis]
            if self.counts[axis] > 1:
                break
        return max(length, 1)

    def fits(self, budget: int) -> bool:
        demand = self.demand
        largest = max(self.sums_size, self._scratch, *[part.size(self.shape) for part in demand.parts])
        is_brief = math.prod(self.shape) <= demand.most_work and self.shape[COLUMNS] <= demand.most_columns
        return self.memory <= budget and largest <= demand.most_buffer and is_brief

    def resized(self, axis: int, side: int) -> "Blocking":
        return Blocking(self.demand, (*self.shape[:axis], side, *self.shape[axis + 1 :]), self.order)

    def __iter__(self) -> Iterator[Block]:
        indices = [0] * len(AXES)
        for number in range(self.count):
            for axis in reversed(self._loops):
                number, indices[axis] = divmod(number, self.counts[axis])
            yield self._block(indices)

    def kinds(self) -> Iterator[Block]:
        """Blocks among which is one of each shape and place in a chain, the first block first."""
        places = [{0, count // 2 * (axis == self.demand.chain), count - 1} for axis, count in enumerate(self.counts)]
        return map(self._block, itertools.product(*map(sorted, places)))

    def first_of_band(self, block: Block) -> Block:
        """Where the loop around K began: no later block comes ahead of it in a row-major result."""
        return block._replace(start=tuple(at * (axis != self.order[-2]) for axis, at in enumerate(block.start)))

    def _block(self, indices: Sequence[int]) -> Block:
        start = tuple([index * side for index, side in zip(indices, self.shape, strict=True)])
        shape = tuple(
            [min(side, size - at) for side, size, at in zip(self.shape, self.demand.sizes, start, strict=True)]
        )
        chain = self.demand.chain
        return Block(start, shape, indices[chain] == 0, indices[chain] == self.counts[chain] - 1)


def plan_blocks(demand: Demand, budget: int) -> Blocking:
    """The cheapest blocking whose buffers fit in `budget` bytes."""
    if (whole := Blocking(demand, (*demand.sizes[:DEPTH], _deepest(demand)))).fits(budget):
        return whole
    sides = [_sides(demand, axis) for axis in AXES]
    smallest = Blocking(demand, tuple(each[0] for each in sides))
    found = [
        _with_batches(blocking, sides, budget)
        for order in _ORDERS[: 1 + (demand.chain == DEPTH)]
        for depth in sides[DEPTH][::-2] + sides[DEPTH][:1]
        for blocking in _widest(replace(smallest, order=order).resized(DEPTH, depth), sides, budget)
    ]
    if not found:
        raise BudgetError(budget, min(smallest.memory, whole.memory))
    return min(found, key=lambda blocking: blocking.cost)


def _deepest(demand: Demand) -> int:
    k, most = demand.sizes[DEPTH], demand.most_depth
    return even_blocks(k, most, _TILE) if most and k > most else k


def _sides(demand: Demand, axis: int) -> list[int]:
    """The lengths worth trying along an axis, shortest first. Each cuts it into pieces of much the same length."""
    size = _deepest(demand) if axis == DEPTH else demand.sizes[axis]
    # With K whole, one row may be all that fits.
    least = size if axis in demand.whole else min(size, 1 if axis < ROWS or demand.whole else _LEAST_SIDE)
    sides, count = {size, least}, 2
    while (side := ceil_div(size, count)) > least:
        unit = 1 if axis < ROWS or side < _LEAST_SIDE else _TILE if side > 4 * _TILE else _LEAST_SIDE
        sides.add(min(round_up(side, unit), size))
        count += 1 + count // 5
    unit = max([part.unit for part in demand.parts if axis in part.axes], default=1)
    return sorted({min(round_up(side, unit), size) for side in sides})


def _widest(smallest: Blocking, sides: Sequence[Sequence[int]], budget: int) -> Iterator[Blocking]:
    """For each number of rows, the block with the most columns that fits."""
    widths = list(sides[COLUMNS])
    for rows in sides[ROWS]:
        tall = smallest.resized(ROWS, rows)
        while widths and not (blocking := tall.resized(COLUMNS, widths[-1])).fits(budget):
            widths.pop()
        if not widths:
            return
        yield blocking


def _with_batches(blocking: Blocking, sides: Sequence[Sequence[int]], budget: int) -> Blocking:
    """Takes as many matrices of the batch at once as fit."""
    for axis in (INNER, OUTER):
        for side in sides[axis][1:]:
            if not (larger := blocking.resized(axis, side)).fits(budget):
                return blocking
            blocking = larger
    return blocking
