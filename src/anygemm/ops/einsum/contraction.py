"""A *contraction* is a product whose batch, M, N and K may each consist of any number of axes.

A `Problem` has two batch axes and one axis each for M, N and K, so a contraction's axes must be *arranged*. Axes whose
strides continue one another are merged. Where M, N or K still has several axes, the matrices are *scattered* (see
`Matrix.scatter`). Batch axes beyond two become loops around the launches.

A matrix *moves* along an axis if its stride there is not 0. Its *innermost* axis is the one with the shortest such
stride. A parameter called `index` is a matrix's position in `Problem.matrices`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anygemm.core import rewrite
from anygemm.core.axes import OUT, Axis, BatchLoop, in_result_order, merged, two_longest
from anygemm.core.matrix import MAX_ALIGNMENT, Matrix, Run, alignment_of
from anygemm.core.normalise import Product
from anygemm.core.problem import Problem
from anygemm.support.sizes import round_up

A, B = 0, 1  # positions in `Problem.matrices`
_LINE_BYTES = 128  # memory is read and written efficiently in contiguous runs of about this many bytes


class Arrangement(NamedTuple):
    """One way to run a contraction: a problem, and the loops that repeat it over the remaining batch axes."""

    problem: Problem
    loops: tuple[BatchLoop, ...]


class _Groups(NamedTuple):
    """A contraction's axes, sorted into the batch, M, N and K. Once ordered, each group starts with its innermost."""

    batch: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Sequence[Axis]
    depth: Sequence[Axis]


@dataclass(frozen=True)
class Contraction:
    """A product of two arrays, as a list of axes that each have a stride in every matrix.

    An axis of the result belongs to M if B does not move along it, to N if B moves and A does not, and otherwise to the
    batch.
    """

    # The types, slots, epilogue and options. The shapes and strides are placeholders, except that K is 0 if A and B are
    # not read.
    outline: Problem
    kept: tuple[Axis, ...]  # the axes of the result, without any of length 1
    # The axes of K, without any of length 1. If the sums must be batch-invariant, their order is kept, innermost first.
    summed: tuple[Axis, ...]

    def byte_count(self, index: int) -> int:
        """The bytes in the distinct elements of one matrix."""
        return math.prod((axis.size for axis in self._axes_of(index)), start=self._itemsize(index))

    def arrangements(self) -> Iterator[Arrangement]:
        """Yields up to four ways to arrange the axes as a problem.

        M and N each take either all of their axes, or one axis, leaving the rest to the batch. In the first arrangement
        both take all.
        """
        batch, rows, columns, depth = self._ordered()
        for (tall, not_tall), (wide, not_wide) in itertools.product(self._cuts(rows), self._cuts(columns)):
            yield self._arranged(_Groups([*batch, *not_tall, *not_wide], tall, wide, depth))

    def elementwise(self, factors: int = 2) -> "Contraction":
        """Rewrites a contraction that has no summed axes as an epilogue which multiplies A by B, with K = 0.

        With `factors=1`, B is left out, so that A is only copied.
        """
        kept = tuple(Axis(size, (0, 0, strides[OUT], *strides[:factors])) for size, strides in self.kept)
        return Contraction(rewrite.elementwise(self.outline, factors), kept, ())

    def by_way_of(
        self, copied: Set[int], reserve: Callable[[int], int]
    ) -> tuple[list["Contraction"], "Contraction", list["Contraction"]]:
        """Routes the matrices in `copied` through compact copies, in buffers that `reserve` provides.

        Returns the copies of operands, the product, and any copy to the result, in the order in which they run. The
        copies are laid out to suit the matrices that are not copied.
        """
        groups, matrices = self._ordered(ignored=copied), list(self.outline.matrices)
        axes, copies = [axis for group in groups for axis in group], {}
        strides = [list(axis.strides) for axis in axes]
        staying = max({A, B, OUT} - copied, key=self.byte_count, default=None)
        # If the largest matrix that is not copied has a batch axis innermost, the copies have their batch innermost
        # too.
        interleaves = staying is not None and any(axis in groups.batch for axis in self._axes_of(staying)[:1])
        for index in sorted(copied):
            layout, byte_count = self._compact(index, groups, interleaves)
            own, room = matrices[index], replace(matrices[index], slot=reserve(byte_count), alignment=MAX_ALIGNMENT)
            moves = [(axis.size, axis.strides[index], layout[id(axis)]) for axis in axes if id(axis) in layout]
            if index == OUT:
                copies[index] = _copy(room, own, [(size, new, old) for size, old, new in moves])
            else:
                copies[index] = _copy(own, room, moves)
            matrices[index] = room
            for axis, each in zip(axes, strides, strict=True):
                each[index] = layout.get(id(axis), 0)
        moved = tuple(Axis(axis.size, tuple(each)) for axis, each in zip(axes, strides, strict=True))
        count = len(axes) - len(groups.depth)
        product = Contraction(self.outline.with_matrices(*matrices), moved[:count], moved[count:])
        return [copies[index] for index in copies if index != OUT], product, [copies[OUT]] if OUT in copies else []

    def cut(self, pieces: Mapping[int, int]) -> tuple["Contraction", tuple[BatchLoop, ...]]:
        """Cuts the result into parts. Returns the contraction of one part, and the loops that visit all the parts.

        `pieces` maps the position of an axis in `kept` to a part's length along that axis.
        """
        loops = [self._loop(self.kept[position], piece) for position, piece in pieces.items()]
        kept = (Axis(pieces.get(position, size), strides) for position, (size, strides) in enumerate(self.kept))
        moving = (_moving(matrix, loops) for matrix in self.outline.matrices)
        outline = self.outline.with_matrices(*moving, is_gram=self.outline.is_gram and not loops)
        return Contraction(outline, tuple(axis for axis in kept if axis.size > 1), self.summed), tuple(loops)

    def _itemsize(self, index: int) -> int:
        return self.outline.matrices[index].dtype.itemsize

    def _axes_of(self, index: int) -> list[Axis]:
        """The axes along which a matrix moves, starting with its innermost."""
        moving = (axis for axis in self.kept + self.summed if axis.strides[index])
        return sorted(moving, key=lambda axis: abs(axis.strides[index]))

    def _grouped(self) -> _Groups:
        rows = [axis for axis in self.kept if not axis.strides[B]]
        columns = [axis for axis in self.kept if axis.strides[B] and not axis.strides[A]]
        return _Groups([axis for axis in self.kept if axis.strides[A] and axis.strides[B]], rows, columns, self.summed)

    def _ordered(self, ignored: Set[int] = frozenset()) -> _Groups:
        """Groups the axes, and orders each group for locality. The strides of `ignored` matrices have no say."""
        if not self.outline.k:
            return self._ordered_without_sums()
        batch, rows, columns, depth = self._grouped()
        return _Groups(
            self._in_order(batch, {A, B, OUT}, ignored),
            self._in_order(rows, {A, OUT}, ignored),
            self._in_order(columns, {B, OUT}, ignored),
            depth if self.outline.batch_invariant else self._in_order(depth, {A, B}, ignored),
        )

    def _in_order(self, group: Sequence[Axis], readers: Set[int], ignored: Set[int]) -> list[Axis]:
        """Orders one group of axes, innermost first, to suit `readers`, the matrices that move along the group.

        The order is that of the strides of a leader: the largest matrix whose innermost axis is in the group, or else
        the largest of all. If another matrix's innermost axis is a different one of the group, the two axes are tiled
        as in a blocked transpose. A short run of the leader's axis comes first, and then a short run of its rival's.
        """
        by_size = sorted(readers - ignored or readers, key=lambda index: (self.byte_count(index), index), reverse=True)
        nearest = {index: axis for index in by_size for axis in self._axes_of(index)[:1] if axis in group}
        leader = next(iter(nearest), by_size[0])
        order = sorted(group, key=lambda axis: abs(axis.strides[leader]) or math.inf)
        rival = next((axis for axis in nearest.values() if axis != order[0]), None)
        if not rival:
            return order
        order.remove(rival)
        (first, *far), (second, *further) = self._split(order[0], leader), self._split(rival, leader)
        return [first, second, *far, *further, *order[1:]]

    def _split(self, axis: Axis, index: int) -> list[Axis]:
        """Splits an axis into a run of about _LINE_BYTES and an outer axis, if its length has a suitable divisor."""
        line = _LINE_BYTES // self._itemsize(index)
        length = next((each for each in range(2 * line, line // 2, -1) if axis.size % each == 0), axis.size)
        far = Axis(axis.size // length, tuple(stride * length for stride in axis.strides))
        return [Axis(length, axis.strides), far] if far.size > 1 else [axis]

    def _ordered_without_sums(self) -> _Groups:
        """Divides the axes of a copy or an elementwise product into rows and columns.

        The columns take the result's innermost axes, until they have _LINE_BYTES elements or the next axis is the
        innermost of `source`. The rows take the other axes, in the order of the strides of `source`, which is the
        largest of the result and the epilogue's operands.
        """
        source = max(range(OUT, len(self.outline.matrices)), key=lambda index: (self.byte_count(index), index))
        rows, columns = in_result_order(self.kept), list[Axis]()
        nearest = min(rows, key=lambda axis: abs(axis.strides[source]) or math.inf, default=None)
        while rows and not (columns and rows[0] == nearest) and math.prod(x.size for x in columns) < _LINE_BYTES:
            columns.append(rows.pop(0))
        return _Groups([], sorted(rows, key=lambda axis: abs(axis.strides[source]) or math.inf), columns, [])

    def _cuts(self, side: Sequence[Axis]) -> Iterator[tuple[Sequence[Axis], Sequence[Axis]]]:
        """Yields the ways to divide the axes of M or N, as (axes that stay, axes that go to the batch).

        First all the axes stay. Then only one does: the innermost if some matrix is contiguous along it, and otherwise
        the longest.
        """
        yield (side := merged(side)), []
        if len(side) > 1:
            is_near = any(abs(stride) == self._itemsize(index) for index, stride in enumerate(side[0].strides))
            position = 0 if is_near else max(range(len(side)), key=lambda at: side[at].size)
            yield [side[position]], side[:position] + side[position + 1 :]

    def _compact(self, index: int, groups: _Groups, interleaves: bool) -> tuple[dict[int, int], int]:
        """Lays out a compact copy of one matrix. Returns its strides, keyed by the `id` of each axis, and its bytes.

        The copy is contiguous along the same side as the original, so that copying needs no transpose. Rows or columns
        longer than MAX_ALIGNMENT are padded to a multiple of it. With `interleaves`, the batch is innermost.
        """
        batch, rows, columns, depth = groups
        minor, major = {A: (depth, rows), B: (depth, columns), OUT: (columns, rows)}[index]
        if not minor or any(axis.strides == near.strides for axis in major for near in self._axes_of(index)[:1]):
            minor, major = major, minor
        layout, stride = {}, self._itemsize(index)
        for group in (batch, minor, major) if interleaves else (minor, major, batch):
            for axis in group:
                layout[id(axis)], stride = stride, stride * axis.size
            stride = round_up(stride, MAX_ALIGNMENT) if stride > MAX_ALIGNMENT else stride
        return layout, stride

    def _loop(self, axis: Axis, piece: int = 1) -> BatchLoop:
        moving = zip(self.outline.matrices, axis.strides, strict=True)
        return BatchLoop(axis.size, {matrix.slot: stride for matrix, stride in moving if stride}, piece)

    def _arranged(self, groups: _Groups) -> Arrangement:
        """Builds the problem for these groups of axes. The two longest batch axes stay, and the rest become loops."""
        outline = self.outline
        looped, outer, inner = two_longest(in_result_order(groups.batch), len(outline.matrices))
        loops, matrices = tuple(map(self._loop, looped)), []
        depth = groups.depth if outline.k else [Axis(0, (0,) * len(outline.matrices))]
        sides = [outer], [inner], groups.rows, groups.columns, depth
        for index, (matrix, axes) in enumerate(zip(outline.matrices, outline.axes, strict=True)):
            runs = [_runs(sides[axis], index) for axis in axes]
            shape: Any = tuple(math.prod(run.size for run in each) for each in runs)
            strides: Any = tuple(each[0].stride for each in runs)
            scatter = (runs[2], runs[3]) if len(runs[2] + runs[3]) > 2 else None
            matrices.append(replace(_moving(matrix, loops), shape=shape, strides=strides, scatter=scatter))
        a, b = matrices[:OUT]
        is_gram = (
            outline.is_gram and not any(matrix.scatter for matrix in matrices) and rewrite.are_transposes(a, b, loops)
        )
        return Arrangement(rewrite.upright(outline.with_matrices(*matrices, is_gram=is_gram)), loops)


@dataclass(frozen=True, kw_only=True)
class ContractedProduct(Product):
    """A normalised product over any number of axes. Its `problem` is only the contraction's outline, with no sizes."""

    contraction: Contraction


def _runs(side: Iterable[Axis], index: int) -> tuple[Run, ...]:
    """The fewest runs in which one matrix steps through some axes, innermost first."""
    own = merged(Axis(axis.size, (axis.strides[index],)) for axis in side)
    return tuple(Run(size, stride) for size, (stride,) in own) or (Run(1, 0),)


def _moving(matrix: Matrix, loops: Sequence[BatchLoop]) -> Matrix:
    """Returns the matrix with only the alignment that it keeps in every turn of the loops."""
    hops = (loop.strides.get(matrix.slot, 0) * math.gcd(loop.piece, loop.size) for loop in loops)
    return replace(matrix, alignment=alignment_of(matrix.alignment, *hops))


def _copy(source: Matrix, target: Matrix, moves: Iterable[tuple[int, int, int]]) -> Contraction:
    """Describes a copy. For each axis, `moves` holds its length, its stride in `source` and its stride in `target`."""
    axes = tuple(Axis(size, (0, 0, to, origin)) for size, origin, to in moves)
    return Contraction(rewrite.copy(source, target), axes, ())
