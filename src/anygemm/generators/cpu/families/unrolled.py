"""The kernel for tiny matrices, fully unrolled for each shape.

A matrix of the result is taken as one flat run of elements, cut into vectors whatever its rows are. For each k, the
lanes' factors are picked from A and B by shuffles known at compile time. A 3 x 3 product is three multiply-adds.
A tall matrix with short rows, such as points to be rotated, is taken as a batch of bands that share their B. A band
has a row for each lane, so it may instead be summed a column to a vector, with no shuffle until it is stored.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llvmlite import ir

from anygemm.core.axes import OUT
from anygemm.core.matrix import Matrix
from anygemm.epilogue.expression import Expression
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import CACHE_LINE, Value, concatenate
from anygemm.generators.cpu.launch import JobReader, Routine
from anygemm.generators.cpu.loops import epilogue
from anygemm.generators.cpu.microkernels.outer import complex_sums
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import power_of_two_above

_BYTES_AHEAD = 2048

Lines = Literal["rows", "columns"] | None


class Compact(NamedTuple):
    """A matrix whose elements fill a run of memory."""

    dtype: DType
    conjugate: bool
    size: int  # elements in the run
    row: int  # strides, in elements
    column: int

    @classmethod
    def of(cls, matrix: Matrix) -> "Compact | None":
        extent = matrix.dtype.itemsize
        for stride, count in sorted(zip(matrix.strides[2:], matrix.shape[2:], strict=True)):
            if stride not in (0, extent):
                return None
            extent *= count if stride else 1
        return cls(matrix.dtype, matrix.conjugate, extent // matrix.dtype.itemsize, *matrix.steps[2:])


class _Picker:
    """Picks elements of one matrix, from as small a window of it as holds them all. Each window is loaded once."""

    def __init__(self, address: Value, matrix: Compact, dtype: DType) -> None:
        self._address, self._matrix, self._dtype = address, matrix, dtype
        self._window = functools.cache(self._load)
        self._shuffled = functools.cache(self._shuffle)

    def pick(self, cells: Iterable[tuple[int, int]]) -> Value:
        return self._shuffled(tuple(row * self._matrix.row + column * self._matrix.column for row, column in cells))

    def _shuffle(self, positions: tuple[int, ...]) -> Value:
        low, high = min(positions), max(positions)
        size = power_of_two_above(high - low + 1)
        start = low // size * size if low // size == high // size else max(0, min(low, self._matrix.size - size))
        picks = [position - start for position in positions]
        return self._window(start, size).shuffle(picks, parts=elements.parts_of(self._dtype))

    def _load(self, start: int, size: int) -> Value:
        dtype, left = self._matrix.dtype, self._matrix.size - start
        value = elements.load(self._address + start * dtype.itemsize, dtype, size, left if left < size else None)
        return elements.convert(elements.conjugate(value) if self._matrix.conjugate else value, dtype, self._dtype)


def _joined(vectors: list[Value]) -> Value:
    """End to end, with spare lanes after them."""
    return concatenate(vectors + vectors[:1] * (power_of_two_above(len(vectors)) - len(vectors)))


class _RowPicker:
    """Picks elements of rows that are a run-time stride apart. Each is loaded alone, so that no gap is read."""

    def __init__(self, rows: Sequence[_Picker], depth: int, parts: int) -> None:
        self._width, self._parts = power_of_two_above(depth), parts
        self._rows = _joined([row.pick((0, min(at, depth - 1)) for at in range(self._width)) for row in rows])

    def pick(self, cells: Iterable[tuple[int, int]]) -> Value:
        return self._rows.shuffle([row * self._width + column for row, column in cells], parts=self._parts)


class Shares(NamedTuple):
    outer: int
    inner: int
    rows: int
    task_outer: int
    task_inner: int
    task_rows: int
    inner_tasks: int
    row_tasks: int


@dataclass(frozen=True)
class Unrolled(Routine):
    """(job, task, scratch)"""

    sizes: tuple[int, int, int]
    lanes: int
    accumulator: DType
    expression: Expression
    matrices: tuple[Compact, ...]
    is_tall: bool  # the sizes are those of a band of rows
    a_lines: Lines  # if any, A's entry in `matrices` stands for each of these, which are a run-time stride apart
    by_columns: bool = False  # of a band

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            reader, task = JobReader(code.arguments[0]), code.arguments[1]
            shares, scalars = reader.fields(Shares), epilogue.load_scalars(self.expression, reader, self.lanes)
            places = [reader.place(number) for number in range(len(self.matrices))]
            first_row, task = task % shares.row_tasks * shares.task_rows, task // shares.row_tasks
            top, left = task // shares.inner_tasks * shares.task_outer, task % shares.inner_tasks * shares.task_inner
            strides, row_strides = [place.inner for place in places], [place.row for place in places]
            a_stride, band = places[0].row if self.a_lines == "rows" else places[0].column, self.sizes[0]
            last_band, stop = shares.rows - band, (first_row + shares.task_rows).at_most(shares.rows)
            with code.loop(top, (top + shares.task_outer).at_most(shares.outer)) as outer:
                origins = [reader.origin(place, outer, 0).pointer() for place in places]
                with code.loop(left, (left + shares.task_inner).at_most(shares.inner)) as inner:
                    corners = [origin + inner * stride for origin, stride in zip(origins, strides, strict=True)]
                    if self.is_tall:
                        with code.loop(first_row, stop, band) as row:
                            start = row.at_most(last_band)  # the last band overlaps the one before
                            bands = [at + start * stride for at, stride in zip(corners, row_strides, strict=True)]
                            self._product([bands[0], corners[1], *bands[2:]], a_stride, scalars)
                    else:
                        for corner, matrix in zip(corners, self.matrices, strict=True):
                            for offset in range(0, matrix.size * matrix.dtype.itemsize, CACHE_LINE):
                                (corner + (_BYTES_AHEAD + offset)).prefetch()
                        self._product(corners, a_stride, scalars)

    def _product(self, addresses: list[Value], a_stride: Value, scalars: dict[int, Value]) -> None:
        (m, n, k), lanes, out = self.sizes, self.lanes, self.matrices[OUT].dtype
        types = [self.accumulator] * 3 + [dtypes.working(operand.dtype) for operand in self.matrices[3:]]
        a, b, _, *operands = map(_Picker, addresses, self.matrices, types)
        zeros = addresses[0].code.constant(0, elements.vector_type(self.accumulator, lanes))
        parts = elements.parts_of(self.accumulator)
        a_by_step: Sequence[_Picker | _RowPicker] = [a] * k
        if self.a_lines:
            starts = (addresses[0] + a_stride * line for line in range(m if self.a_lines == "rows" else k))
            lines = [_Picker(start, self.matrices[0], types[0]) for start in starts]
            a_by_step = [_RowPicker(lines, k, parts)] * k if self.a_lines == "rows" else lines

        def sums(cells: list[tuple[int, int]]) -> Value:
            totals = [zeros] * parts  # as the micro-kernel keeps them, for the same bits
            for step, a in enumerate(a_by_step):
                x, y = a.pick((row, step) for row, _ in cells), b.pick((step, column) for _, column in cells)
                factors = [x] if parts == 1 else [x.shuffle(sorted(2 * [*range(p, x.lanes, 2)])) for p in (0, 1)]
                totals = [factor.multiply_add(y, total) for factor, total in zip(factors, totals, strict=True)]
            return totals[0] if parts == 1 else complex_sums(*totals)

        if self.by_columns:
            band = _joined([sums([(row, column) for row in range(m)]) for column in range(n)])
        for first in range(0, m * n, lanes):
            cells = [divmod(min(first + lane, m * n - 1), n) for lane in range(lanes)]
            places = [column * m + row for row, column in cells]
            total = band.shuffle(places, parts=parts) if self.by_columns else sums(cells)
            result = epilogue.evaluate(self.expression, total, [each.pick(cells) for each in operands], scalars, lanes)
            count = m * n - first if first + lanes > m * n else None
            address = addresses[OUT] + first * out.itemsize
            elements.store(address, elements.convert(result, self.expression.dtype, out), out, count)
