"""The axpy micro-kernel, for one or two rows of A and a B whose rows are contiguous.

A *sweep* runs along `SWEEP` rows of B at once, a vector of columns at a time, and converts them in registers:

    sums[i, :] += a[i, k] * b[k, :] + ... + a[i, k + 7] * b[k + 7, :]

The elements of A stay broadcast in registers for the whole sweep, and the rows of sums stay in L1. B is not packed. It
is read once, in long contiguous runs that suit the hardware prefetcher.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llvmlite import ir

from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import Code, Record, Value
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import Routine
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic
from anygemm.generators.cpu.microkernels.outer import Strip, complex_sums
from anygemm.support.dtypes import DType

SWEEP = 8  # rows of B in one sweep; a complex type takes half as many
# Given a vector's first column and its count of columns (None if it is whole), yields what one sweep adds to each row
# of sums.
Sweep = Callable[[Value, Value | None], Iterator[Value]]


def tile_rows(isa: InstructionSet) -> int:
    """Returns MR. Each row of A keeps `SWEEP` broadcast elements in registers, and A may take half of the registers."""
    return isa.registers // (2 * SWEEP)


@dataclass(frozen=True)
class ScaledRows(Routine):
    """Generates the axpy micro-kernel. The entry takes the address of a `Strip`."""

    arithmetic: Arithmetic
    b: DType  # B's type in memory
    conjugate: bool  # whether B is conjugated as it is read

    @property
    def _lanes(self) -> int:
        return self.arithmetic.lanes(self.isa)

    def define(self, module: ir.Module) -> None:
        tiles = {}
        for rows in range(1, tile_rows(self.isa) + 1):
            with self.helper(module, f"rows_{rows}", "strip") as code:
                strip = Record(code.arguments[0], Strip)
                with code.either(strip.columns <= self._lanes) as (narrow, wide):
                    with narrow:
                        self._sum_in_registers(code, strip, rows)
                    with wide:
                        self._sum_in_memory(code, strip, rows)
            tiles[rows] = code
        with self.entry(module, "strip") as code:
            code.dispatch(Record(code.arguments[0], Strip).rows, tiles, code.arguments[0])

    def _sum_in_registers(self, code: Code, strip: Record, rows: int) -> None:
        """Emits the case where the columns fit in one vector, adding in the same order as `_sum_in_memory`.

        If so few sums were in memory, each sweep would wait for the store of the sweep before it.
        """
        dtype, count = self.arithmetic.accumulator, self._count(strip.columns)
        addresses = [strip.sums + strip.sums_pitch * row for row in range(rows)]
        sums = [code.variable(self.arithmetic.identity(code)) for _ in addresses]
        with code.when(strip.accumulate.differs(0)):
            for total, address in zip(sums, addresses, strict=True):
                total.set(elements.load(address, dtype, self._lanes, count))
        for sweep in self._sweeps(code, strip, rows):
            for total, part in zip(sums, sweep(code.integer(0), count), strict=True):
                total.set(self.arithmetic.merged(total.get(), part))
        for total, address in zip(sums, addresses, strict=True):
            elements.store(address, total.get(), dtype, count)

    def _sum_in_memory(self, code: Code, strip: Record, rows: int) -> None:
        dtype = self.arithmetic.accumulator
        starts = [(strip.sums + strip.sums_pitch * row).pointer() for row in range(rows)]
        with code.when(strip.accumulate.equals(0)):
            for column, count in self._vectors(code, strip):
                for start in starts:
                    elements.store(start + column * dtype.itemsize, self.arithmetic.identity(code), dtype, count)
        for sweep in self._sweeps(code, strip, rows):
            for column, count in self._vectors(code, strip):
                for start, part in zip(starts, sweep(column, count), strict=True):
                    address = start + column * dtype.itemsize
                    total = self.arithmetic.merged(part, elements.load(address, dtype, self._lanes, count))
                    elements.store(address, total, dtype, count)

    def _sweeps(self, code: Code, strip: Record, rows: int) -> Iterator[Sweep]:
        """Yields a sweep inside a generated loop over K, and then a one-row sweep inside a loop over the remainder."""
        depth = SWEEP // self.arithmetic.parts
        whole = strip.depth & -depth
        with code.loop(0, whole, depth) as k:
            yield self._sweep(code, strip, rows, k, depth)
        with code.loop(whole, strip.depth) as k:
            yield self._sweep(code, strip, rows, k, 1)

    def _sweep(self, code: Code, strip: Record, rows: int, k: Value, depth: int) -> Sweep:
        """Loads A's elements for the `depth` rows of B that start at row `k`, and returns the sweep over those rows."""
        dtype, lanes, parts = self.arithmetic.accumulator, self._lanes, self.arithmetic.parts

        def factor(row: int, step: int, part: int) -> Value:
            address = strip.a + strip.a_row * row + (k + step) * dtype.itemsize + part * dtype.itemsize // parts
            return address.load(self.arithmetic.word_lane).splat(lanes * parts)

        factors = [[[factor(row, step, part) for step in range(depth)] for part in range(parts)] for row in range(rows)]
        b_rows = [(strip.b + (k + step) * strip.b_step).opaque().pointer() for step in range(depth)]

        def sums_at(column: Value, count: Value | None) -> Iterator[Value]:
            bs = []
            for start in b_rows:
                value = elements.load(start + column * self.b.itemsize, self.b, lanes, count)
                bs.append(elements.convert(elements.conjugate(value) if self.conjugate else value, self.b, dtype))
            for row in factors:
                totals = [self.arithmetic.identity(code)] * parts
                for part in range(parts):
                    for a, b in zip(row[part], bs, strict=True):
                        totals[part] = self.arithmetic.multiply_add(totals[part], a, b)
                yield totals[0] if parts == 1 else complex_sums(*totals)

        return sums_at

    def _vectors(self, code: Code, strip: Record) -> Iterator[tuple[Value, Value | None]]:
        """Yields the first column of each vector along a row, and its count of columns, or None if it is whole."""
        # A short first vector aligns the remaining loads from B's first row, and from the other rows too if their
        # stride allows.
        columns, lanes = strip.columns, self._lanes
        head = (-strip.b // self.b.itemsize) & (lanes - 1)
        tail = head + ((columns - head) & -lanes)
        with code.when(head > 0):
            yield code.integer(0), self._count(head)
        with code.loop(head, tail, lanes) as column:
            yield column, None
        with code.when(tail < columns):
            yield tail, self._count(columns - tail)

    def _count(self, columns: Value) -> Value:
        dtype = self.arithmetic.accumulator
        return elements.MaskedCount(columns, dtype, self._lanes) if self.arithmetic.parts == 1 else columns
