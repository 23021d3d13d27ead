"""`cpu.decoding` is the family that multiplies quantised weights in place. Its two micro-kernels are here too.

`core/encoding.py` defines the weights' layout, and the terms code, line, panel, block, slab and quad. A tile is up to 8
rows of A by one panel of 16 lines. Each vector lane belongs to one line. The tile's accumulators stay in registers
while the micro-kernel reads the panel's blocks in order:

                    block 0       block 1
    a panel of B  [ 16 x 128  ] [ 16 x 128  ] ...     ->  MR x 16 accumulators
    a strip of A  [ MR x 128  ] [ MR x 128  ] ...

- `DecodedProducts` dequantises each weight to a float in registers, and multiplies floats.
- `ByteProducts` multiplies the codes as integers, by an A that `ByteRounder` has rounded to int8. It applies the scales
  to each sum of 32 terms, or of 16 if the weights' groups are that short. It runs only with `precision="int8"`.

Both run in the loops of `loops/nest.py`, whose blocks of K are each a whole number of the layout's blocks.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from llvmlite import ir

from anygemm.core.encoding import BLOCK, LINES, PAIR, SLAB, SLAB_ORDER, Coding
from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.cpu.families.loop_family import LEVEL1_BYTES, LoopConfig, LoopFamily
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import CACHE_LINE, F32, I8, I16, I32, Code, Record, Value, Variable, vector
from anygemm.generators.cpu.ir.codes import EACH_BYTE, BlockReader, bytes_looked_up
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import Routine
from anygemm.generators.cpu.loops.blocking import CacheBlocking, is_stored_as
from anygemm.generators.cpu.loops.packers import Packing
from anygemm.generators.cpu.loops.small import Style
from anygemm.generators.cpu.microkernels.arithmetic import plain
from anygemm.generators.cpu.microkernels.outer import Strip
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, even_blocks

# `ByteRounder` writes a record of `_ROUNDED_BYTES` for each 32 elements of a row of A, which meet one pair of slabs:
#
#     offset 0    32 int8 values, with each half in SLAB_ORDER so that it lines up with a slab's quads
#     _SCALE      the float32 scale, by which an int8 value is multiplied to give the rounded element
#     _SUMS       three float32 sums of the rounded elements: of the first half, of the second, and of all 32.
#                 If the weights have a fixed zero, these are int32 sums of the int8 values, times minus that zero.
_SCALE, _SUMS, _ROUNDED_BYTES = PAIR, PAIR + 4, PAIR + 16
_PREFETCH_BYTES = 2048  # the prefetch distance along a panel; empirical

Totals = list[list[Variable]]  # a tile's accumulators, indexed by row and then by vector


@dataclass(frozen=True)
class _PanelKernel(Routine):
    """Generates a micro-kernel's loops over panels and blocks, and its stores. A subclass multiplies each block.

    The entry takes the address of a `Strip`, in which `b_panel` is B's column stride: a sixteenth of a panel's bytes.
    """

    coding: Coding
    accumulator: DType

    @property
    def lanes(self) -> int:
        return self.isa.vector_bytes // self.accumulator.itemsize

    @property
    @abstractmethod
    def tile_rows(self) -> int: ...

    @abstractmethod
    def cycles(self, rows: int) -> float:
        """Estimates the cycles to multiply one vector of weights, all at the same k, by this many rows of A."""

    @abstractmethod
    def add_block(self, strip: Record, readers: list[BlockReader], k: Value, totals: Totals) -> None:
        """Emits code that adds to `totals` the products of the block that starts at `k`.

        `readers` holds one reader of the block for each vector of lines.
        """

    def define(self, module: ir.Module) -> None:
        tiles = {}
        for rows in range(1, self.tile_rows + 1):
            with self.helper(module, f"tile_{rows}", "strip") as tiles[rows]:
                self._tiles(tiles[rows], rows)
        with self.entry(module, "strip") as code:
            code.dispatch(Record(code.arguments[0], Strip).rows, tiles, code.arguments[0])

    def _tiles(self, code: Code, rows: int) -> None:
        """Emits the loop that computes and stores one tile for each panel, for a strip of this many rows."""
        strip, dtype, lanes = Record(code.arguments[0], Strip), self.accumulator, self.lanes
        with code.loop(0, strip.columns, LINES) as column:
            zeros, block = (
                code.constant(0, elements.vector_type(dtype, lanes)),
                code.variable(strip.b + column * strip.b_panel),
            )
            totals = [[code.variable(zeros) for _ in range(0, LINES, lanes)] for _ in range(rows)]
            with code.loop(0, strip.depth, BLOCK) as k:
                readers = [BlockReader(self.coding, block.get(), first, lanes) for first in range(0, LINES, lanes)]
                self.add_block(strip, readers, k, totals)
                block.add(self.coding.block_bytes)
            for row, cells in enumerate(totals):
                for first, total in zip(range(0, LINES, lanes), cells, strict=True):
                    address = strip.sums + (strip.sums_pitch * row + (column + first) * dtype.itemsize)
                    with code.when(strip.accumulate.differs(0)):
                        total.add(elements.load(address, dtype, lanes, strip.columns - (column + first)))
                    elements.store(address, total.get(), dtype, strip.columns - (column + first))

    def prefetch(self, block: Value, part: Value, parts: int) -> None:
        """Prefetches share number `part`, out of `parts`, of a block's worth of the weights that lie ahead."""
        share = self.coding.block_bytes // parts
        for offset in range(0, share, CACHE_LINE):
            (block + (part * share + (offset + _PREFETCH_BYTES))).prefetch()


@dataclass(frozen=True)
class DecodedProducts(_PanelKernel):
    """Generates the micro-kernel that dequantises the weights in registers.

    A must have the accumulator's type, and its rows must be contiguous and padded with zeros to whole slabs.
    """

    @property
    def tile_rows(self) -> int:
        """MR: the rows for which the accumulators take half of the vector registers, but from 1 to 8."""
        return min(max(self.isa.registers // 2 * self.lanes // LINES, 1), 8)

    def cycles(self, rows: int) -> float:
        # Decoding takes about 4 instructions, and 2 more if the levels are not integers. Each row adds a multiply-add.
        # The divisor is an empirical number of instructions per cycle.
        return (4 + 2 * (not _has_integer_levels(self.coding)) + rows) / (2 if self.isa.vector_bytes == 64 else 2.6)

    def add_block(self, strip: Record, readers: list[BlockReader], k: Value, totals: Totals) -> None:
        code, dtype = k.code, self.accumulator
        # A small tile spreads each sum over several accumulators, to hide the 4-cycle latency of the multiply-add.
        chains = max(4 // (len(totals) * len(readers)), 1)
        a_rows = [(strip.a + strip.a_row * row).pointer() for row in range(len(totals))]
        with code.loop(0, ((strip.depth - k).at_most(BLOCK) + (SLAB - 1)) // SLAB) as slab:
            self.prefetch(readers[0].block, slab, BLOCK // SLAB)
            start, slabs = (k + slab * SLAB) * dtype.itemsize, [reader.slab(slab // 2, slab % 2) for reader in readers]
            sums = [[[cell.get(), *[cell.get().like(0)] * (chains - 1)] for cell in row] for row in totals]
            for turn, place in enumerate(SLAB_ORDER):
                columns = [elements.convert(each.weights(place), dtypes.FLOAT32, dtype) for each in slabs]
                for a_row, cells in zip(a_rows, sums, strict=True):
                    factor = (a_row + start + place * dtype.itemsize).load(elements.lane_type(dtype)).splat(self.lanes)
                    for cell, column in zip(cells, columns, strict=True):
                        cell[turn % chains] = factor.multiply_add(column, cell[turn % chains])
            for row, cells in zip(totals, sums, strict=True):
                for total, (first, *others) in zip(row, cells, strict=True):
                    total.set(first + sum(others[1:], others[0]) if others else first)


@dataclass(frozen=True)
class ByteProducts(_PanelKernel):
    """Generates the micro-kernel that multiplies the codes as integers. `ByteRounder` must have packed A.

    A weight is code * scale + offset, and an element of A is byte * a_scale. Over terms that share their scales:

        sum(a * weight) = sum(byte * code) * a_scale * scale + sum(a) * offset

    Only the first sum on the right is computed here. The second is in A's record. If the format has a table, each code
    is first replaced by its level, as an integer.

    If the same byte z stands for 0 in every group, there is no offset. The integer sum then starts from -z * sum(byte),
    which A's record holds instead.
    """

    @property
    def tile_rows(self) -> int:
        """MR, which is empirical: more rows share each unpacked quad, but need more registers."""
        return {64: 8, 32: 4, 16: 4}[self.isa.vector_bytes]

    @property
    def _has_dots(self) -> bool:
        """Whether one instruction adds four products of bytes to a 32-bit lane, as VNNI and Arm's SDOT do."""
        return self.isa.has("avx512vnni") or self.isa.has("dotprod")

    @property
    def _largest(self) -> int:
        """The largest byte that stands for a level, if the lowest level is the byte 0."""
        table = self.coding.table
        return max(table.integers) - min(table.integers) if table else 2**self.coding.bits - 1

    @property
    def _is_signed(self) -> bool:
        """Whether the weights' bytes are signed. For a plain code, 128 is subtracted, and the offsets make up for that.

        Only VNNI can take unsigned bytes above 127. SDOT reads signed bytes, and vpmaddubsw would saturate.
        """
        return self._largest > 127 and not self.isa.has("avx512vnni")

    @property
    def _bias(self) -> int:
        """What is added to a code, or to its level in the table, to give the byte that is multiplied."""
        if table := self.coding.table:
            return 0 if self._is_signed else -min(table.integers)
        return -128 * self._is_signed

    @property
    def fixed_zero(self) -> int | None:
        """The byte that stands for a weight of 0, or None if that depends on the group."""
        return None if self.coding.has_zeros or self.coding.has_minima else self.coding.fixed_zero + self._bias

    def _bytes(self, quad: Value) -> Value:
        if table := self.coding.table:
            return bytes_looked_up(quad, [level + self._bias for level in table.integers])
        return quad ^ 0x80 * EACH_BYTE * self._is_signed

    def cycles(self, rows: int) -> float:
        # The empirical cycles for a pair of slabs are 6 to read it, and 6 for each row. A row takes 11 if signed bytes
        # have no dot-product instruction.
        return (6 + rows * (11 if self._is_signed and not self._has_dots else 6)) / PAIR

    def add_block(self, strip: Record, readers: list[BlockReader], k: Value, totals: Totals) -> None:
        code, coding = k.code, self.coding
        with code.loop(0, ((strip.depth - k).at_most(BLOCK) + (PAIR - 1)) // PAIR) as pair:
            self.prefetch(readers[0].block, pair, BLOCK // PAIR)
            tile = (strip.a + (k // PAIR + pair) * (self.tile_rows * _ROUNDED_BYTES)).pointer()
            rows = [tile + row * _ROUNDED_BYTES for row in range(len(totals))]
            # `halves` lists the slabs of the pair that share a scale, and so are summed together.
            for halves in [(0,), (1,)] if coding.group == SLAB else [(0, 1)]:
                a_sums = [row + (_SUMS + 4 * (2 if halves[1:] else halves[0])) for row in rows]
                sums, slab = self._sums(rows, a_sums, readers, pair, halves), pair * 2 + halves[0]
                for position, reader in enumerate(readers):
                    scales = reader.factor("scales", slab)
                    scales = scales * coding.table.unit if coding.table else scales
                    if self.fixed_zero is None:
                        offsets = reader.offsets(scales, slab)
                        offsets = offsets + scales * -self._bias if self._bias else offsets
                        for a_sum, each in zip(a_sums, totals, strict=True):
                            each[position].set(
                                offsets.multiply_add(a_sum.load(F32).splat(self.lanes), each[position].get())
                            )
                    for row, cells, total in zip(rows, sums, (each[position] for each in totals), strict=True):
                        scale = (row + _SCALE).load(F32).splat(self.lanes)
                        total.set((cells[position].cast("sitofp", F32) * scale).multiply_add(scales, total.get()))

    def _sums(
        self, rows: list[Value], a_sums: list[Value], readers: list[BlockReader], pair: Value, halves: tuple[int, ...]
    ) -> list[list[Value]]:
        """Returns the int32 sums of byte * code over these slabs of a pair, indexed by row and then by vector.

        Without a dot-product instruction, `run` quads at a time are summed in int16 and then widened. A quad adds two
        products to each int16, and each is at most 127 * `_largest`, so `run` is as many as cannot overflow.
        """
        code, quads = pair.code, [(half, number) for half in halves for number in range(4)]
        run = len(quads) if self._has_dots else max(32767 // (2 * 127 * self._largest), 1)
        zeros = code.constant(0, vector(I32, self.lanes))
        sums = [[each.load(I32).splat(self.lanes) if self.fixed_zero else zeros] * len(readers) for each in a_sums]
        for start in range(0, len(quads), run):
            parts = sums if self._has_dots else [[zeros.viewed(I16)] * len(readers) for _ in rows]
            for half, number in quads[start : start + run]:
                columns = [self._bytes(reader.quad(pair, half, number)) for reader in readers]
                for row, cells in zip(rows, parts, strict=True):
                    factor = (row + (SLAB * half + 4 * number)).load(I32).splat(self.lanes)
                    cells[:] = [
                        self._add_quad(cell, column, factor) for cell, column in zip(cells, columns, strict=True)
                    ]
                code.keep_order(*(cell for cells in parts for cell in cells))
            for cells, new in () if self._has_dots else zip(sums, parts, strict=True):
                cells[:] = [cell + self._widened(part) for cell, part in zip(cells, new, strict=True)]
        return sums

    def _add_quad(self, total: Value, codes: Value, factor: Value) -> Value:
        """Returns `total` plus the products of each line's quad of codes and the four bytes of A in `factor`."""
        code, is_wide = total.code, self.isa.vector_bytes == 64
        if self.isa.has("avx512vnni"):
            return code.intrinsic("llvm.x86.avx512.vpdpbusd.512", total.type, total, codes, factor)
        codes, factor = codes.viewed(I8).with_sign(True), factor.viewed(I8)
        if self.isa.has("dotprod"):
            return code.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, codes, factor)
        if self._is_signed:  # vpmaddubsw's first operand is unsigned, so each code's sign moves to A's byte
            signed = (
                (codes < 0).select(-factor, factor)
                if is_wide
                else code.intrinsic("llvm.x86.avx2.psign.b", factor.type, factor, codes)
            )
            codes, factor = abs(codes), signed
        name = "llvm.x86.avx512.pmaddubs.w.512" if is_wide else "llvm.x86.avx2.pmadd.ub.sw"
        return total + code.intrinsic(name, total.type, codes, factor)

    def _widened(self, part: Value) -> Value:
        """Returns sums in int16 as int32. They are added in pairs, by multiplying them by ones."""
        name = "llvm.x86.avx512.pmaddw.d.512" if self.isa.vector_bytes == 64 else "llvm.x86.avx2.pmadd.wd"
        return part.code.intrinsic(name, vector(I32, self.lanes), part, part.like(1))


@dataclass(frozen=True)
class ByteRounder(Routine):
    """Generates a packer that rounds A to int8 for `ByteProducts`, with a scale for each 32 elements of a row.

    The entry takes (packing, source, target, lines, depth), like a `Packer`'s. Within a packed strip, the MR rows'
    records for the first 32 elements come first, then their records for the next 32, and so on.
    """

    source: DType  # A's type in memory
    contiguous: bool  # whether A's rows are contiguous
    tile_rows: int  # MR
    fixed_zero: int | None  # see `ByteProducts.fixed_zero`

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "packing source target lines depth") as code:
            address, source, target, lines, depth = code.arguments
            packing, rows = Record(address, Packing), self.tile_rows
            with code.loop(0, lines) as line, code.loop(0, depth, PAIR) as k:
                start = source + (line * packing.line_stride + k * packing.k_stride)
                loaded = elements.load(
                    start, self.source, PAIR, depth - k, None if self.contiguous else packing.k_stride
                )
                values = elements.convert(loaded, self.source, dtypes.FLOAT32)
                # The largest element becomes 127 or -127. The scale is at least the smallest normal float32, so that
                # its reciprocal is finite.
                scale = (_largest_magnitude(values) * (1 / 127)).at_least(2.0**-126)
                rounded = _nearest_bytes(values * (1 / scale).splat(PAIR))
                place = target + (
                    (line - line % rows) * packing.pitch + (k // PAIR * rows + line % rows) * _ROUNDED_BYTES
                )
                place.store(rounded.shuffle([first + each for first in (0, SLAB) for each in SLAB_ORDER]))
                halves = [rounded.shuffle(range(first, first + SLAB)).resized(I16) for first in (0, SLAB)]
                sums = [code.intrinsic(f"llvm.vector.reduce.add.v{SLAB}i16", I16, half) for half in halves]
                (place + _SCALE).store(scale)
                for position, total in enumerate([*sums, sums[0] + sums[1]]):
                    zero, whole = self.fixed_zero, total.with_sign(True).resized(I32)
                    stored = whole.cast("sitofp", F32) * scale if zero is None else whole * -zero
                    (place + (_SUMS + 4 * position)).store(stored)


def _largest_magnitude(values: Value) -> Value:
    """Returns the largest magnitude of any lane. The bits are compared as integers, so NaN counts as the largest."""
    bits = values.code.intrinsic(f"llvm.vector.reduce.smax.v{values.lanes}i32", I32, abs(values).viewed(I32))
    return bits.cast("bitcast", F32)


def _nearest_bytes(values: Value) -> Value:
    """Rounds float32 values in the range of int8 to the nearest integers, with ties to even.

    Near 1.5 * 2^23, float32 values are 1 apart, so adding that number leaves the rounded integer in the low bits.
    """
    return (values + 1.5 * 2**23).viewed(I32).resized(I8).with_sign(True)


def _has_integer_levels(coding: Coding) -> bool:
    return not coding.levels or bool(coding.levels.unit)


def _rounds_a(problem: Problem, coding: Coding, isa: InstructionSet) -> bool:
    """Whether to use `ByteProducts`."""
    is_allowed = problem.precision == "int8" and problem.accumulator == dtypes.FLOAT32
    return is_allowed and _has_integer_levels(coding) and (isa.has("avx2") or isa.has("dotprod"))


class Decoding(LoopFamily[LoopConfig]):
    name = "cpu.decoding"
    idea = "quantised weights stream by, and are decoded in registers or multiplied as bytes"
    config_type = LoopConfig
    style: Style = "decoding"
    features = frozenset({Feature.GROUPS, Feature.CODES, Feature.REDUCTION, Feature.LOOSE_ELEMENTS})

    def limitation(self, problem: Problem) -> str | None:
        return None if problem.b.coded else "it needs quantised weights"

    def _mismatch(self, problem: Problem, config: LoopConfig) -> str | None:
        return None

    def _kernel(self, problem: Problem) -> _PanelKernel:
        assert problem.b.coded
        coding = problem.b.coded.coding
        return (ByteProducts if _rounds_a(problem, coding, self.isa) else DecodedProducts)(
            self.isa, coding, problem.accumulator
        )

    def _blocking(self, problem: Problem, config: LoopConfig) -> CacheBlocking:
        kernel, a = self._kernel(problem), problem.a
        rounder = (
            ByteRounder(self.isa, a.dtype, a.row_major, kernel.tile_rows, kernel.fixed_zero)
            if isinstance(kernel, ByteProducts)
            else None
        )
        # If A has several strips, the KC x NC weights must stay in L2 from one strip to the next. They get half of L2,
        # or a quarter if A has few enough rows to stay there too. With a single strip, B is read only once, and the
        # cache does not limit NC. The thresholds are empirical.
        line_bytes = ceil_div(min(config.depth, problem.k), BLOCK) * kernel.coding.block_bytes // LINES
        room = self.device.level2_bytes // (4 if problem.m <= 8 * kernel.tile_rows else 2)
        columns = room // line_bytes if problem.m > kernel.tile_rows else 4096
        return CacheBlocking(
            problem,
            self.isa,
            plain(problem.accumulator),
            kernel=kernel,
            tile_rows=kernel.tile_rows,
            width=LINES,
            block_depth=config.depth,
            block_columns=even_blocks(problem.n, min(columns, 2048), LINES),
            split_k=1,
            pack_a=bool(rounder)
            or not (is_stored_as(a, problem.accumulator) and a.row_major and problem.k % SLAB == 0),
            pack_b=False,
            style=self.style,
            a_packer=rounder,
        )

    def _configs(self, problem: Problem) -> Iterator[LoopConfig]:
        kernel = self._kernel(problem)
        # KC is limited so that a strip of A fits in L1. A rounded element takes 1.5 bytes, which is counted as 2.
        item_bytes = 2 if isinstance(kernel, ByteProducts) else problem.accumulator.itemsize
        yield LoopConfig(even_blocks(problem.k, LEVEL1_BYTES // (min(problem.m, kernel.tile_rows) * item_bytes), BLOCK))
