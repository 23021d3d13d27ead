"""Chooses how to cut a product into blocks, so that they fit a memory budget and are cheapest to copy.

A `Demand` describes the product and the limits on its blocks. `plan_blocks` tries many block shapes and loop orders,
and returns the cheapest as a `Blocking`. A *chain* is a sequence of blocks that contribute to the same part of the
result. Normally those are the blocks along K.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from anygemm.core.problem import AXES, COLUMNS, DEPTH, INNER, OUTER, ROWS, Extent
from anygemm.support.sizes import ceil_div, even_blocks, round_up

# The loop orders to try, outermost first. K is always innermost, so only one block of partial sums exists at a time.
_ORDERS = ((OUTER, INNER, ROWS, COLUMNS, DEPTH), (OUTER, INNER, COLUMNS, ROWS, DEPTH))

_LEAST_SIDE = 16  # a block's M, N and K are normally at least this, and multiples of it
_TILE = 128  # sides longer than four times this are multiples of it, which suits the kernels' tiles
# The fixed costs of a block, and of each contiguous run of bytes that is copied. Both are rough figures, given as the
# bytes that could have been copied in the same time.
_BLOCK_COST, _RUN_COST = 1 << 20, 512


class BudgetError(ValueError):
    """Not even the smallest block fits the budget. `least` is the bytes that such a block needs."""

    def __init__(self, budget: int, least: int) -> None:
        super().__init__(budget, least)
        self.budget, self.least = budget, least

    def __str__(self) -> str:
        if self.least <= self.budget:
            return "even the smallest block needs a larger buffer than the device allows"
        return f"a memory budget of {self.budget} bytes is too small for one block, which needs {self.least}"


class Part(NamedTuple):
    """One of a product's matrices, with only what is needed to count the bytes in its blocks."""

    axes: tuple[int, ...]  # the product's axes along which the matrix is not broadcast, with the contiguous one last
    itemsize: int
    unit: int = 1  # along each of those axes, the matrix is cut and copied in multiples of this many elements

    def size(self, extent: Extent) -> int:
        """Returns the bytes that the matrix has in a block of these sizes."""
        return math.prod([round_up(extent[axis], self.unit) for axis in self.axes], start=self.itemsize)


@dataclass(frozen=True)
class Demand:
    """A product that is to be cut into blocks, and the limits that the blocks must respect."""

    sizes: Extent
    parts: tuple[Part, ...]  # A, B, the result, and any other arrays that are read
    sum_size: int  # the bytes in one partial sum
    sums_in_result: bool = False  # whether the result has the accumulator's type, so its buffer can hold partial sums
    whole: tuple[int, ...] = ()  # the axes that must not be cut
    overlaps: bool = False  # whether the next block is copied while this one is multiplied
    reread_cost: float = 0.05  # the cost of a byte that a kernel reads on the device, if copying one there costs 1
    most_buffer: float = math.inf  # the most bytes in any one buffer
    most_work: float = math.inf  # the most multiply-adds in one block
    most_columns: float = math.inf  # the largest N of a block
    # A longer K is cut into the fewest parts of about this length, even if it is in `whole`.
    most_depth: int | None = None
    scratch: float = 0  # the bytes of scratch memory that a block needs for each element of its result
    in_place: bool = False  # whether kernels use the matrices where they lie, so that they need no buffers
    chain: int = DEPTH  # the axis along which blocks form a chain. If that is not K, then K must be in `whole`.


class Block(NamedTuple):
    start: Extent
    shape: Extent
    is_first: bool  # whether the block is the first of its chain
    is_last: bool

    @property
    def kind(self) -> tuple[Extent, bool, bool]:
        """Blocks of the same kind run the same steps, and differ only in their addresses."""
        return self.shape, self.is_first, self.is_last


@dataclass(frozen=True)
class Blocking:
    """One way to cut a product. Iterating over it yields the blocks, in the order in which they are multiplied."""

    demand: Demand
    shape: Extent  # the sizes of a block. The last block along an axis may be smaller.
    order: tuple[int, ...] = _ORDERS[0]  # the axes of the loops over the blocks, outermost first

    @cached_property
    def counts(self) -> Extent:
        """The number of blocks along each axis."""
        return tuple(
            [ceil_div(size, side) if size else 1 for size, side in zip(self.demand.sizes, self.shape, strict=True)]
        )

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def _loops(self) -> list[int]:
        """The axes that have more than one block, outermost first."""
        return [axis for axis in self.order if self.counts[axis] > 1]

    def buffers(self, part: Part) -> int:
        """Returns the number of buffers for a matrix: 2 if copies overlap and it changes with every block, else 1."""
        return 2 if self.demand.overlaps and self._loops and self._loops[-1] in part.axes else 1

    def passes(self, part: Part) -> int:
        """Returns how many times the whole matrix is copied.

        A loop along an axis that the matrix lacks repeats the copies, unless it lies inside all the loops that move
        through the matrix. The matrix's block then stays in its buffer.
        """
        moving = [position for position, axis in enumerate(self._loops) if axis in part.axes]
        return math.prod(self.counts[axis] for axis in self._loops[: max(moving, default=0)] if axis not in part.axes)

    @property
    def sums_size(self) -> int:
        """The bytes in one block's partial sums, or 0 if K is not cut."""
        return math.prod(self.shape[:DEPTH]) * self.demand.sum_size * (self.counts[DEPTH] > 1)

    @property
    def memory(self) -> int:
        """The bytes in the buffers, the partial sums and the scratch memory. Kernels' own workspace is not counted."""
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
        """The cost by which blockings are compared, as a number of bytes that would take as long to copy."""
        demand = self.demand
        reread = sum(part.size(self.shape) for part in demand.parts) + 2 * self.sums_size
        runs = sum(part.size(demand.sizes) * self.passes(part) / self._run_bytes(part) for part in demand.parts)
        return self.traffic + runs * _RUN_COST + self.count * (_BLOCK_COST + reread * demand.reread_cost)

    def _run_bytes(self, part: Part) -> int:
        """Returns the length of the contiguous runs that a block consists of, if the whole matrix is contiguous."""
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
        """Returns some blocks that include every `Block.kind`, starting with the very first block."""
        places = [{0, count // 2 * (axis == self.demand.chain), count - 1} for axis, count in enumerate(self.counts)]
        return map(self._block, itertools.product(*map(sorted, places)))

    def first_of_band(self, block: Block) -> Block:
        """Returns the block, moved back to the start of the loop that lies just outside the loop along K.

        In a row-major result, no later block writes to an address below the start of the returned block.
        """
        return block._replace(start=tuple(at * (axis != self.order[-2]) for axis, at in enumerate(block.start)))

    def _block(self, indices: Sequence[int]) -> Block:
        start = tuple([index * side for index, side in zip(indices, self.shape, strict=True)])
        shape = tuple(
            [min(side, size - at) for side, size, at in zip(self.shape, self.demand.sizes, start, strict=True)]
        )
        chain = self.demand.chain
        return Block(start, shape, indices[chain] == 0, indices[chain] == self.counts[chain] - 1)


def plan_blocks(demand: Demand, budget: int) -> Blocking:
    """Returns the cheapest blocking found whose memory fits in `budget` bytes. Raises BudgetError if there is none."""
    if (whole := _largest(demand)).fits(budget):
        return whole
    sides = [_sides(demand, axis) for axis in AXES]
    smallest = _smallest(demand)
    # A chain along N needs the first order, which has N inside M. Along K, only every second length and the shortest
    # are tried.
    found = [
        _with_batches(blocking, sides, budget)
        for order in _ORDERS[: 1 + (demand.chain == DEPTH)]
        for depth in sides[DEPTH][::-2] + sides[DEPTH][:1]
        for blocking in _widest(replace(smallest, order=order).resized(DEPTH, depth), sides, budget)
    ]
    if not found:
        raise BudgetError(budget, least_memory(demand))
    return min(found, key=lambda blocking: blocking.cost)


def least_memory(demand: Demand) -> int:
    """Returns the smallest budget for which `plan_blocks` finds a blocking."""
    # The largest may need less, because a single block has no second buffers or partial sums.
    return min(_smallest(demand).memory, _largest(demand).memory)


def _smallest(demand: Demand) -> Blocking:
    return Blocking(demand, tuple(_sides(demand, axis)[0] for axis in AXES))


def _largest(demand: Demand) -> Blocking:
    return Blocking(demand, (*demand.sizes[:DEPTH], _deepest(demand)))


def _deepest(demand: Demand) -> int:
    """Returns the longest K that a block may have."""
    k, most = demand.sizes[DEPTH], demand.most_depth
    return even_blocks(k, most, _TILE) if most and k > most else k


def _sides(demand: Demand, axis: int) -> list[int]:
    """Returns the block lengths to try along an axis, shortest first. Each cuts the axis into nearly equal pieces."""
    size = _deepest(demand) if axis == DEPTH else demand.sizes[axis]
    # If some axis must stay whole, a single row or column may be all that fits.
    least = size if axis in demand.whole else min(size, 1 if axis < ROWS or demand.whole else _LEAST_SIDE)
    sides, count = {size, least}, 2
    while (side := ceil_div(size, count)) > least:
        unit = 1 if axis < ROWS or side < _LEAST_SIDE else _TILE if side > 4 * _TILE else _LEAST_SIDE
        sides.add(min(round_up(side, unit), size))
        count += 1 + count // 5  # about 20% more pieces each time, which keeps the list short
    unit = max([part.unit for part in demand.parts if axis in part.axes], default=1)
    return sorted({min(round_up(side, unit), size) for side in sides})


def _widest(smallest: Blocking, sides: Sequence[Sequence[int]], budget: int) -> Iterator[Blocking]:
    """Yields, for each number of rows, the blocking with the most columns that fits the budget."""
    widths = list(sides[COLUMNS])
    for rows in sides[ROWS]:
        tall = smallest.resized(ROWS, rows)
        while widths and not (blocking := tall.resized(COLUMNS, widths[-1])).fits(budget):
            widths.pop()
        if not widths:
            return
        yield blocking


def _with_batches(blocking: Blocking, sides: Sequence[Sequence[int]], budget: int) -> Blocking:
    """Returns the blocking, enlarged to take as many matrices of the batch at once as fit the budget."""
    for axis in (INNER, OUTER):
        for side in sides[axis][1:]:
            if not (larger := blocking.resized(axis, side)).fits(budget):
                return blocking
            blocking = larger
    return blocking
