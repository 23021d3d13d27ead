"""The outer-product micro-kernel, which keeps an MR x NR tile of accumulators in vector registers.

For each step along K, the kernel loads NR words of B, broadcasts one word from each row of A, and adds their products:

                b0    b1      1 to 4 vectors of B
    a0       [ sum | sum ]
    a1       [ sum | sum ]    up to 8 rows of A
    ...

One call computes a *strip*: MR rows of the result, tile after tile across a block of B. The NR columns of B that a tile
reads are a *panel*. `arithmetic.py` defines words and steps.

All strides are run-time values, so the same code reads packed blocks and the caller's own arrays. There is a variant
for each smaller tile, so that an edge wastes no rows and less than one vector of columns.

A complex row of A counts as two real rows, and a complex B as a real matrix of twice the width. The two rows of sums
are combined before they are stored.
"""

from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import CACHE_LINE, Code, Record, Value, vector
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import Routine
from anygemm.generators.cpu.microkernels.arithmetic import Arithmetic
from anygemm.support.dtypes import BFLOAT16

MAX_ROWS = 8  # the largest MR: each row of A needs a general-purpose register for its offset


class Strip(NamedTuple):
    """The argument of every micro-kernel: up to MR rows of A, and several panels of B. Distances are in bytes."""

    a: int  # the address of A's first word
    a_row: int  # from one row of A to the next
    a_step: int  # from one word of A to the next along K
    b: int  # the address of B's first word
    b_step: int  # from one word of B to the next along K
    b_panel: int  # from one panel of B to the next
    b_edge: int  # 0, or the address of a packed copy of B's last panel, for a CPU without cheap masked loads
    sums: int  # the address of the first sum
    sums_pitch: int  # from one row of sums to the next
    rows: int
    columns: int
    depth: int  # elements along K
    width: int  # NR, the columns in a panel
    accumulate: int  # whether to add to the sums in memory, rather than overwrite them
    far: int  # whether the sums are likely to be outside the caches, and so worth prefetching
    a_ahead: int  # the prefetch distance: from the word of A that is being read to one that will be needed soon
    b_ahead: int  # the prefetch distance for B
    b_drift: int  # what each tile adds to `b_ahead`, if `OuterProducts.streams` is set


def tile_rows(isa: InstructionSet, arithmetic: Arithmetic) -> dict[int, int]:
    """Maps each tile width, in vectors, to the most rows whose accumulators fit in registers beside one step of B."""
    is_fused = arithmetic.unit != "plain" or (isa.has_fma and arithmetic.accumulator.kind != "i")
    has_one_instruction = is_fused and not arithmetic.algebra
    # One more register holds A's broadcast word. If the multiply and the add are separate, another holds the product.
    spare = 1 if has_one_instruction else 2
    widths = range(1, (4 if isa.registers == 32 else 2) + 1)
    fitting = {width: min(MAX_ROWS, (isa.registers - spare - width) // width) for width in widths}
    return {width: rows // 2 * 2 // arithmetic.parts for width, rows in fitting.items()}


def complex_sums(by_real: Value, by_imaginary: Value) -> Value:
    """Returns the complex sums of a * b, given those of Re(a) * b and Im(a) * b. In each, re and im lanes alternate."""
    crossed = elements.swap_parts(by_imaginary)
    return elements.alternate(by_real - crossed, by_real + crossed)


@dataclass(frozen=True)
class OuterProducts(Routine):
    """Generates the outer-product micro-kernel. The entry takes the address of a `Strip`, and modifies the strip."""

    arithmetic: Arithmetic
    streams: bool  # whether each strip prefetches its share of B's next block into L2
    streams_a: bool = False  # whether each step prefetches part of the next strip's A into L2, taking the rows in turn
    # Whether the sums are rounded to bfloat16 as they are stored. They are then final, and `Strip.accumulate` is 0.
    rounds: bool = False

    @property
    def _stored_bytes(self) -> int:
        """The bytes that a vector of sums takes in memory."""
        return self.isa.vector_bytes // (2 if self.rounds else 1)

    def define(self, module: ir.Module) -> None:
        tiles = {}
        for vectors, most_rows in tile_rows(self.isa, self.arithmetic).items():
            for rows in range(1, most_rows + 1):
                with self.helper(module, f"tile_{rows}x{vectors}", "strip") as code:
                    self._tiles(code, rows, vectors)
                tiles[(vectors - 1) * MAX_ROWS + rows] = code
        with self.entry(module, "strip") as code, code.repeat() as only_while:
            strip = Record(code.arguments[0], Strip)
            more_vectors = (strip.columns.at_most(strip.width) - 1) // self.arithmetic.lanes(self.isa)
            code.dispatch(more_vectors * MAX_ROWS + strip.rows, tiles, strip.address)
            only_while(strip.columns > 0)

    def _tiles(self, code: Code, rows: int, vectors: int) -> None:
        """Emits a loop that computes tiles and advances the strip, while the columns left need this many vectors."""
        arithmetic, lanes = self.arithmetic, self.arithmetic.lanes(self.isa)
        strip = Record(code.arguments[0], Strip)
        steps = (strip.depth + (arithmetic.group - 1)) // arithmetic.group
        starts = [arithmetic.identity(code)] * (rows * arithmetic.parts)
        if arithmetic.flips_b:
            starts = [arithmetic.flip_correction(strip.a + strip.a_row * row, steps) for row in range(rows)]
        with code.repeat() as only_while:
            in_last = elements.MaskedCount(strip.columns - (vectors - 1) * lanes, arithmetic.accumulator, lanes)
            if rows > 2:
                with code.when(strip.far.differs(0)):
                    self._prefetch_sums(code, strip, vectors)
            sums = self._sum_products(code, strip, steps, starts, vectors, in_last)
            self._store_rounded(strip, sums) if self.rounds else self._store(code, strip, sums, in_last)
            strip.update(
                a_ahead=strip.a_ahead + 2 * strip.a_row,
                b=strip.b + strip.b_panel,
                sums=strip.sums + vectors * self._stored_bytes,
                columns=strip.columns - vectors * lanes,
            )
            if self.streams:
                strip.update(b_ahead=strip.b_ahead + strip.b_drift)
            only_while(strip.columns > (vectors - 1) * lanes)

    def _prefetch_sums(self, code: Code, strip: Record, vectors: int) -> None:
        with code.loop(0, strip.rows) as row:
            start = (strip.sums + row * strip.sums_pitch).pointer()
            for offset in range(0, vectors * self._stored_bytes + 1, CACHE_LINE):
                (start + offset).prefetch(level=2)

    def _sum_products(
        self, code: Code, strip: Record, steps: Value, starts: list[Value], vectors: int, in_last: Value
    ) -> list[list[Value]]:
        """Emits one tile's loop over K, and returns the accumulators, indexed by row and then by vector.

        `starts` holds the starting value of each row, and `in_last` counts the columns left for the last vector.
        """
        arithmetic, lanes, parts = self.arithmetic, self.arithmetic.lanes(self.isa), self.arithmetic.parts
        words = vector(arithmetic.word_lane, lanes * parts)
        sums = [[code.variable(start) for _ in range(vectors)] for start in starts]
        a_row, a_step, first_b, b_step = strip.a_row, strip.a_step, strip.b, strip.b_step
        if not self.isa.has_masks and arithmetic.group == 1:
            is_edge = (in_last < lanes) & strip.b_edge.differs(0)
            first_b = is_edge.select(strip.b_edge, first_b)
            b_step = is_edge.select(strip.width * arithmetic.b.itemsize, b_step)
        a, b = code.variable(strip.a.pointer()), code.variable(first_b.pointer())
        # The offsets are hidden from LLVM. It would otherwise compute each row's address from that of the row before,
        # and that chain of additions takes longer than the arithmetic of a narrow tile.
        offsets = [(a_row * row).opaque() if row else 0 for row in range(len(starts) // parts)]
        masked = self.isa.has_masks and arithmetic.group == 1
        a_ahead, b_ahead = [strip.a_ahead, (strip.a_ahead + a_row).opaque()], strip.b_ahead
        for step, partial_sums in arithmetic.steps(steps, sums):
            here_a, here_b = a.get(), b.get()
            if self.streams_a:
                (here_a + a_ahead[0] + step % MAX_ROWS * a_row).prefetch(level=2)
            # Only tall AVX-512 tiles prefetch A here. Narrower vectors leave no issue slots to spare.
            if self.isa.has_masks and len(starts) > 4:
                for distance in a_ahead[: 2 if vectors > 2 else 1]:
                    (here_a + distance).prefetch(level=2)
            for offset in range(0, vectors * self.isa.vector_bytes, CACHE_LINE):
                (here_b + b_ahead + offset).prefetch(level=2 if self.streams else 1)
            columns = [(here_b + index * self.isa.vector_bytes).load(words) for index in range(vectors - masked)]
            if masked:
                last = here_b + (vectors - 1) * self.isa.vector_bytes
                columns.append(elements.load(last, arithmetic.b, lanes, in_last))
            for index, row in enumerate(partial_sums):
                address = here_a + offsets[index // parts] + index % parts * (arithmetic.a.itemsize // parts)
                factor = address.load(arithmetic.word_lane).splat(lanes * parts)
                for total, column in zip(row, columns, strict=True):
                    total.set(arithmetic.add_to_partial(total.get(), factor, column))
            a.set(here_a + a_step)
            b.set(here_b + b_step)
        results = [[total.get() for total in row] for row in sums]
        if parts == 1:
            return results
        return [list(map(complex_sums, *pair)) for pair in zip(results[::2], results[1::2], strict=True)]

    def _store_rounded(self, strip: Record, sums: list[list[Value]]) -> None:
        """Stores a tile as bfloat16, two vectors at a time. The bfloat16 multiply-add never yields a subnormal sum."""
        corner, pitch, lanes, vectors = strip.sums.pointer(), strip.sums_pitch, sums[0][0].lanes, len(sums[0])
        last = (vectors - 1) // 2 * 2  # the first vector of the last store in each row, which alone needs a mask
        in_last = elements.MaskedCount(strip.columns - last * lanes, BFLOAT16, (vectors - last) * lanes)
        for row, totals in enumerate(sums):
            for first in range(0, vectors, 2):
                rounded = elements.flushed_bfloat16(totals[first : first + 2])
                address = corner + pitch * row + first * self._stored_bytes
                elements.store(address, rounded, BFLOAT16, in_last if first == last else None)

    def _store(self, code: Code, strip: Record, sums: list[list[Value]], in_last: Value) -> None:
        dtype, lanes = self.arithmetic.accumulator, self.arithmetic.lanes(self.isa)
        corner, pitch = strip.sums.pointer(), strip.sums_pitch

        def store_tile(last_count: Value | None) -> None:
            cells = []
            for row, totals in enumerate(sums):
                start = corner + pitch * row
                counts = [None] * (len(totals) - 1) + [last_count]
                cells += [
                    (start + index * self.isa.vector_bytes, code.variable(total), count)
                    for index, (total, count) in enumerate(zip(totals, counts, strict=True))
                ]
            with code.when(strip.accumulate.differs(0)):
                for address, total, count in cells:
                    total.set(self.arithmetic.merged(total.get(), elements.load(address, dtype, lanes, count)))
            for address, total, count in cells:
                elements.store(address, total.get(), dtype, count)

        vectors, most_rows = len(sums[0]), tile_rows(self.isa, self.arithmetic)
        if vectors < min(3, max(most_rows)) or len(sums) < most_rows[vectors]:
            return store_tile(in_last)
        # The largest tiles do most of the work, so they get an unmasked store too. A mask or a branch in each row costs
        # time even when the last vector is whole.
        with code.either(in_last >= lanes) as (whole, part):
            with whole:
                store_tile(None)
            with part:
                store_tile(in_last)
