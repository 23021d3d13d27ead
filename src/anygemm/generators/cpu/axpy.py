"""The micro-kernel for one or two rows against a B whose rows are contiguous.

It sweeps along several of B's rows at once, converting them in registers, and adds their multiples to a row of sums
that stays in the first cache. B is read where it lies, once, in long runs that the memory system foresees.
"""

from dataclasses import dataclass

from llvmlite import ir

from anygemm.generators.cpu import elements
from anygemm.generators.cpu.arithmetic import Arithmetic
from anygemm.generators.cpu.code import Code, Record, Value
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import Routine
from anygemm.generators.cpu.micro import Strip, complex_sums
from anygemm.problem.dtypes import DType

SWEEP = 8  # rows of B at once, for a real type


def tile_rows(isa: InstructionSet) -> int:
    return isa.registers // (2 * SWEEP)


@dataclass(frozen=True)
class ScaledRows(Routine):
    """(strip)"""

    arithmetic: Arithmetic
    b: DType
    conjugate: bool

    def define(self, module: ir.Module) -> None:
        tiles = {}
        for rows in range(1, tile_rows(self.isa) + 1):
            with self.helper(module, f"rows_{rows}", "strip") as code:
                strip, sweep = Record(code.arguments[0], Strip), SWEEP // self.arithmetic.parts
                with code.when(strip.accumulate.equals(0)):
                    self._sweep(code, strip, rows, code.integer(0), 0)
                whole = strip.depth & -sweep
                with code.loop(0, whole, sweep) as k:
                    self._sweep(code, strip, rows, k, sweep)
                with code.loop(whole, strip.depth) as k:
                    self._sweep(code, strip, rows, k, 1)
            tiles[rows] = code
        with self.entry(module, "strip") as code:
            code.dispatch(Record(code.arguments[0], Strip).rows, tiles, code.arguments[0])

    def _sweep(self, code: Code, strip: Record, rows: int, k: Value, depth: int) -> None:
        """Adds `depth` of B's rows from `k` on. With none, it clears the sums."""
        dtype, lanes, parts = self.arithmetic.accumulator, self.arithmetic.lanes(self.isa), self.arithmetic.parts

        def factor(row: int, step: int, part: int) -> Value:
            address = strip.a + strip.a_row * row + (k + step) * dtype.itemsize + part * dtype.itemsize // parts
            return address.load(self.arithmetic.word_lane).splat(lanes * parts)

        factors = [[[factor(row, step, part) for step in range(depth)] for part in range(parts)] for row in range(rows)]
        b_rows = [(strip.b + (k + step) * strip.b_step).opaque().pointer() for step in range(depth)]
        sum_rows = [(strip.sums + strip.sums_pitch * row).pointer() for row in range(rows)]
        zeros = code.constant(0, elements.vector_type(dtype, lanes))

        def add(column: Value, count: Value | None) -> None:
            bs = []
            for start in b_rows:
                value = elements.load(start + column * self.b.itemsize, self.b, lanes, count)
                bs.append(elements.convert(elements.conjugate(value) if self.conjugate else value, self.b, dtype))
            for start, row in zip(sum_rows, factors, strict=True):
                totals = [zeros] * parts
                for part in range(parts):
                    for a, b in zip(row[part], bs, strict=True):
                        totals[part] = a.multiply_add(b, totals[part])
                total, address = totals[0] if parts == 1 else complex_sums(*totals), start + column * dtype.itemsize
                elements.store(
                    address, total + elements.load(address, dtype, lanes, count) if depth else zeros, dtype, count
                )

        # A short first vector brings the rest of B's first row into line, and with it the others if their pitch allows.
        columns = strip.columns
        head = ((-strip.b // self.b.itemsize) & (lanes - 1)).at_most(columns)
        tail = head + ((columns - head) & -lanes)
        with code.when(head > 0):
            add(code.integer(0), elements.MaskedCount(head, dtype, lanes) if parts == 1 else head)
        with code.loop(head, tail, lanes) as column:
            add(column, None)
        with code.when(tail < columns):
            add(tail, elements.MaskedCount(columns - tail, dtype, lanes) if parts == 1 else columns - tail)
