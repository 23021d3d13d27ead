"""The dot-product micro-kernel, for a few rows of A and a B whose columns are contiguous.

A tile is up to `tile_rows` rows of A by `WIDTH` columns of B. Vectors run along K, so B needs no packing: it is read
once, in place, and converted in registers. Each sum of the tile has a whole vector register of partial sums, whose
lanes are added together at the end.
"""

from dataclasses import dataclass

from llvmlite import ir

from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import CACHE_LINE, Code, Record, Value, concatenate
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import Routine
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic
from anygemm.generators.cpu.microkernels.outer import Strip
from anygemm.support.dtypes import DType

WIDTH = 4  # NR, the columns in a tile


def tile_rows(isa: InstructionSet, arithmetic: Arithmetic) -> int:
    """Returns MR: the rows for which a tile's accumulators take half of the vector registers."""
    return isa.registers // (2 * WIDTH * arithmetic.parts)


def _add_lanes(totals: list[Value], arithmetic: Arithmetic) -> Value:
    """Returns a vector whose element i is the sum of the elements of `totals[i]`. Vectors are combined in pairs."""
    parts, add = arithmetic.parts, arithmetic.merged
    count, size = len(totals), totals[0].lanes // parts
    while len(totals) > 1 and size * len(totals) > count:
        pairs = zip(totals[::2], totals[1::2], strict=True)
        totals = [add(*(x.shuffle(range(odd, 2 * size, 2), y, parts) for odd in (0, 1))) for x, y in pairs]
    joined = concatenate(totals)
    while (size := joined.lanes // parts) > count:
        halves = (range(0, size, 2), range(1, size, 2)) if count > 1 else (range(size // 2), range(size // 2, size))
        joined = add(*(joined.shuffle(half, parts=parts) for half in halves))
    return joined


@dataclass(frozen=True)
class DotProducts(Routine):
    """Generates the dot-product micro-kernel.

    The entry takes the address of a `Strip`, in which `b_panel` is the stride between B's columns.
    """

    arithmetic: Arithmetic
    b: DType  # B's type in memory
    conjugate: bool  # whether B is conjugated as it is read
    contiguous: bool  # whether B's columns are contiguous

    def define(self, module: ir.Module) -> None:
        tiles = {}
        for rows in range(1, tile_rows(self.isa, self.arithmetic) + 1):
            with self.helper(module, f"tile_{rows}x{WIDTH}", "strip") as tiles[rows]:
                self._tiles(tiles[rows], rows, WIDTH)
        with self.helper(module, "tile_1x1", "strip") as tiles[0]:
            self._tiles(tiles[0], 1, 1)
        with self.entry(module, "strip") as code:
            strip = Record(code.arguments[0], Strip)
            # The 1 x 1 tile adds in another order, so it is used only if all of B is one column, whose stride is then
            # 0. If it took the leftover column of a wider B, the bits would depend on how threads share the work.
            is_lone = (strip.rows * strip.columns).equals(1) & strip.b_panel.equals(0)
            code.dispatch(is_lone.select(0, strip.rows), tiles, strip.address)

    def _tiles(self, code: Code, rows: int, width: int) -> None:
        arithmetic, strip = self.arithmetic, Record(code.arguments[0], Strip)
        dtype, lanes, parts = arithmetic.accumulator, arithmetic.lanes(self.isa), arithmetic.parts
        span = lanes * arithmetic.group
        # A 1 x 1 tile spreads its sum over several accumulators, to hide the latency of the multiply-add.
        chains = WIDTH // width
        identity, add = arithmetic.identity(code), arithmetic.merged
        a_rows = [(strip.a + strip.a_row * row).pointer() for row in range(rows)]
        depth, b_step = strip.depth, strip.b_step
        with code.loop(0, strip.columns, width) as column:
            # Columns past the edge repeat the last one.
            numbers = [(column + offset).at_most(strip.columns - 1) for offset in range(width)]
            b_columns = [(strip.b + number * strip.b_panel).pointer() for number in numbers]
            with code.when(strip.b_ahead.differs(0)), code.loop(0, depth * self.b.itemsize, CACHE_LINE) as offset:
                for start in b_columns:
                    (start + (strip.b_ahead + offset)).prefetch(level=2)
            sums = [[[code.variable(identity) for _ in range(parts)] for _ in range(WIDTH)] for _ in range(rows)]

            def add_products(k: Value, count: Value | None, chain: int = 0) -> None:
                bs = [self._read_b(start, k, b_step, span, count) for start in b_columns]
                for start, row in zip(a_rows, sums, strict=True):
                    a = elements.load(start + k * arithmetic.a.itemsize, arithmetic.a, span, count)
                    factors = [a.viewed(arithmetic.word_lane)] + [elements.swap_parts(a) for _ in range(parts - 1)]
                    for b, totals in zip(bs, row[chain:], strict=False):
                        for total, factor in zip(totals, factors, strict=True):
                            more = arithmetic.multiply_add(total.get(), factor, b)
                            if count is not None and not arithmetic.algebra.pads_with_zeros:
                                more = elements.MaskedCount(count, dtype, lanes).mask.select(more, total.get())
                            total.set(more)

            whole = depth & -(span * chains)
            with code.loop(0, whole, span * chains) as k:
                for chain in range(chains):
                    add_products(k + chain * span, None, chain)
            with code.loop(whole, depth, span) as k:
                add_products(k, depth - k)

            count = None if width == 1 else elements.MaskedCount(strip.columns - column, dtype, width)
            for row, cells in enumerate(sums):
                totals = [self._combine([total.get() for total in cell]) for cell in cells]
                if width == 1:
                    totals = [add(add(totals[0], totals[1]), add(totals[2], totals[3]))]
                result = code.variable(_add_lanes(totals, arithmetic))
                address = strip.sums + (strip.sums_pitch * row + column * dtype.itemsize)
                with code.when(strip.accumulate.differs(0)):
                    result.set(add(result.get(), elements.load(address, dtype, width, count)))
                elements.store(address, result.get(), dtype, count)

    def _read_b(self, start: Value, k: Value, stride: Value, span: int, count: Value | None) -> Value:
        if self.contiguous:
            value = elements.load(start + k * self.b.itemsize, self.b, span, count)
        else:
            value = elements.load(start + k * stride, self.b, span, count, stride)
        value = elements.conjugate(value) if self.conjugate else value
        return elements.convert(value, self.b, self.arithmetic.b).viewed(self.arithmetic.word_lane)

    @staticmethod
    def _combine(totals: list[Value]) -> Value:
        """Returns one sum's vector of partial sums, from its one or two accumulators.

        A complex sum has two: `like` holds re * re and im * im, and `unlike` holds im * re and re * im.
        """
        if len(totals) == 1:
            return totals[0]
        like, unlike = totals
        return elements.alternate(like - elements.swap_parts(like), unlike + elements.swap_parts(unlike))
