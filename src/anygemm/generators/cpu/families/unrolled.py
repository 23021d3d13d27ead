"""The kernel of `cpu.tiny`, which is fully unrolled for each shape.

One matrix of the result is treated as a flat run of elements, and is cut into vectors regardless of where its rows end.
For each k, shuffles that are fixed at compile time give each lane its element of A and of B. So with 16 lanes, a 3 x 3
product takes three multiply-adds:

    result   c00 c01 c02 c10 c11 c12 c20 c21 c22
    A        a0k a0k a0k a1k a1k a1k a2k a2k a2k
    B        bk0 bk1 bk2 bk0 bk1 bk2 bk0 bk1 bk2

A tall A with short rows, such as a list of points to be rotated, is cut into *bands* that are all multiplied by the
same B. A band has one row for each lane. So it may instead be summed with one vector for each column of the result, and
those sums are shuffled into rows only when they are stored.

A task takes a range of the batch and, if A is tall, a range of its bands.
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
from anygemm.generators.cpu.ir.code import CACHE_LINE, Record, Value, concatenate
from anygemm.generators.cpu.launch import JobReader, Routine
from anygemm.generators.cpu.loops import epilogue
from anygemm.generators.cpu.microkernels.outer import complex_sums
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import power_of_two_above

_BYTES_AHEAD = 2048  # the prefetch distance along a batch

Lines = Literal["rows", "columns"] | None


class Compact(NamedTuple):
    """A matrix whose elements fill a contiguous run of memory, with no gaps."""

    dtype: DType
    conjugate: bool
    size: int  # elements in the run
    row: int  # the stride between rows, in elements
    column: int  # the stride between columns, in elements

    @classmethod
    def of(cls, matrix: Matrix) -> "Compact | None":
        extent = matrix.dtype.itemsize
        for stride, count in sorted(zip(matrix.strides[2:], matrix.shape[2:], strict=True)):
            if stride not in (0, extent):
                return None
            extent *= count if stride else 1
        return cls(matrix.dtype, matrix.conjugate, extent // matrix.dtype.itemsize, *matrix.steps[2:])


class _Picker:
    """Generates vectors of chosen elements of one matrix.

    Each is shuffled out of the smallest power-of-two window that holds all its elements. Each window is loaded once.
    """

    def __init__(self, address: Value, matrix: Compact, dtype: DType) -> None:
        self._address, self._matrix, self._dtype = address, matrix, dtype
        self._window = functools.cache(self._load)
        self._shuffled = functools.cache(self._shuffle)

    def pick(self, cells: Iterable[tuple[int, int]]) -> Value:
        """Returns a vector with the element at each (row, column) of `cells`."""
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
    """Concatenates vectors, after padding their number to a power of two with copies of the first."""
    return concatenate(vectors + vectors[:1] * (power_of_two_above(len(vectors)) - len(vectors)))


class _RowPicker:
    """A picker for rows whose stride is a run-time value. Each row is loaded alone, so that the gaps are never read."""

    def __init__(self, rows: Sequence[_Picker], depth: int, parts: int) -> None:
        self._width, self._parts = power_of_two_above(depth), parts
        self._rows = _joined([row.pick((0, min(at, depth - 1)) for at in range(self._width)) for row in rows])

    def pick(self, cells: Iterable[tuple[int, int]]) -> Value:
        return self._rows.shuffle([row * self._width + column for row, column in cells], parts=self._parts)


class Shares(NamedTuple):
    """The record's fields, which divide the work into tasks."""

    # The lengths of the two batch axes, and M.
    outer: int
    inner: int
    rows: int
    # The size of a task along each of those axes.
    task_outer: int
    task_inner: int
    task_rows: int
    # The number of tasks along the inner batch axis and along M.
    inner_tasks: int
    row_tasks: int


@dataclass(frozen=True)
class Unrolled(Routine):
    """Generates a task of the unrolled kernel. The entry takes (job, task, scratch)."""

    sizes: tuple[int, int, int]  # M, N and K
    lanes: int
    accumulator: DType
    expression: Expression
    matrices: tuple[Compact, ...]  # A, B, the result, and then the epilogue's operands
    is_tall: bool  # whether A is cut into bands, in which case `sizes` and `matrices` describe one band
    # If set, A's rows or columns are a run-time stride apart, and A's entry in `matrices` describes one of them.
    a_lines: Lines
    by_columns: bool = False  # whether a band is summed with one vector for each column of the result
    copies_b: bool = False  # whether B has gaps and is copied before its bands. `matrices` then describes the copy.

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
                    if self.copies_b:
                        corners[1] = self._copy_of_b(corners[1], places[1])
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

    def _copy_of_b(self, corner: Value, place: Record) -> Value:
        """Emits a row-major copy of B on the stack, and returns its address."""
        code, (_, n, k), size = corner.code, self.sizes, self.matrices[1].dtype.itemsize
        element = ir.IntType(8 * size)
        copy = code.reserve(ir.ArrayType(element, k * n))
        with code.loop(0, k) as row, code.loop(0, n) as column:
            (copy + (row * n + column) * size).store((corner + row * place.row + column * place.column).load(element))
        return copy

    def _product(self, addresses: list[Value], a_stride: Value, scalars: dict[int, Value]) -> None:
        """Emits the product, the epilogue and the stores for one matrix or band."""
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
            # Complex sums are kept in two parts, as in `microkernels/outer.py`, so that both give the same bits.
            totals = [zeros] * parts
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
