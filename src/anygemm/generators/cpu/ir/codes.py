"""Generates the code that reads and dequantises quantised weights.

`core/encoding.py` defines the layout and its terms. In brief, a *line* is the weights of one output along K, a *panel*
is 16 lines, and a *block* is 128 weights of each line of a panel. A *slab* is 16 consecutive codes of a line, and a
*quad* is four of a slab's codes, one in each byte of a 32-bit word. Slabs are stored in pairs.

Each lane of a vector here belongs to a different line, and neighbouring lanes to neighbouring lines of one panel.
"""

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from anygemm.core.encoding import E8M0, LINES, ROW_BYTES, SLAB, SLAB_ORDER, BitPlane, Coding
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import F32, I8, I16, I32, I64, Value, concatenate, vector
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.support import dtypes

Count: TypeAlias = "Value | int"  # an index that is known either at run time or when the code is generated
EACH_BYTE = 0x01010101  # a byte times this is that byte repeated throughout a 32-bit word


class BlockReader:
    """Reads `lanes` lines of the block at the address `block`, starting with line `first` of the panel.

    A method names a slab either by its index `slab` in the block, or by `pair` and `half`, where slab = 2 * pair +
    half.
    """

    def __init__(self, coding: Coding, block: Value, first: Count, lanes: int) -> None:
        self.coding, self.block, self.first, self.lanes, self.code = coding, block.pointer(), first, lanes, block.code
        # A coding with nested scales also has factors for the whole block, which are loaded once.
        self._outer = {name: self._field(name, 0) for name in coding.fields if name.startswith("block_")}

    def _field(self, name: str, slab: Count) -> Value:
        """Loads each line's value of one of `Coding.fields` for a slab, as float32."""
        offset, dtype, span = self.coding.fields[name]
        address = self.block + (offset + (slab // (span // SLAB) * LINES + self.first) * dtype.itemsize)
        if dtype == E8M0:  # the byte is a float32's exponent, except that 0 stands for the subnormal 2^-127
            exponents = elements.load(address, dtypes.UINT8, self.lanes).resized(I32).with_sign(True)
            return (exponents << 23).at_least(1 << 22).viewed(F32)
        bits = elements.load(address, dtype, self.lanes)
        if dtype == dtypes.FLOAT8_E4M3:
            return _float8_fraction(bits.resized(I16) << 8) * 256
        return elements.convert(bits, dtype, dtypes.FLOAT32)

    def factor(self, name: str, slab: Count) -> Value:
        """Returns a slab's "scales" or "minima", as `name` says. Nested ones are multiplied by the block's factor."""
        value = self._field(name, slab)
        return value * self._outer[f"block_{name}"] if self.coding.is_nested else value

    def zeros(self, slab: Count) -> Value | int:
        return self._field("zeros", slab) if self.coding.has_zeros else self.coding.fixed_zero

    def offsets(self, scales: Value, slab: Count) -> Value:
        """Returns minimum - zero * scale, so that weight = level * scale + offset.

        The offset is exact unless the scales are stored as float32.
        """
        shift = scales * -self.zeros(slab)
        if not self.coding.has_minima:
            return shift
        return self.factor("minima", slab) + shift if self.coding.has_zeros else self.factor("minima", slab)

    def quad(self, pair: Count, half: Count, number: int) -> Value:
        """Loads quad `number`, from 0 to 3, of a slab. Each 32-bit lane holds four codes, one in each byte."""

        def bits_in(plane: BitPlane) -> Value:
            row, shift = pair * self.coding.bits + plane.word(half, number), plane.shift(half, number)
            words = (self.block + (row * ROW_BYTES + self.first * 4)).load(vector(I32, self.lanes)).with_sign(False)
            if plane.width == 8:
                return words
            distance = shift.resized(I32).splat(self.lanes) if isinstance(shift, Value) else shift
            return (words >> distance & plane.mask) << plane.place

        return functools.reduce(operator.or_, map(bits_in, self.coding.planes))

    def slab(self, pair: Count, half: Count) -> "Slab":
        return Slab(self, pair, half)


class Slab:
    """Dequantises one slab to float32, one position along K at a time, so that few registers are in use."""

    def __init__(self, reader: BlockReader, pair: Count, half: Count) -> None:
        coding, slab = reader.coding, pair * 2 + half
        self._reader, self._place, self._scales = reader, (pair, half), reader.factor("scales", slab)
        # With the zero point folded into an offset, each weight takes a single multiply-add.
        folds_zeros = coding.has_minima or (coding.factor_type.itemsize == 2 and not coding.levels)
        self._offsets = reader.offsets(self._scales, slab) if folds_zeros else None
        self._zeros = 0 if folds_zeros else reader.zeros(slab)
        if coding.is_float8:
            self._scales = self._scales * 256  # see `_float8_fraction`

    def weights(self, k: int) -> Value:
        """Returns each line's weight at position `k` of the slab, from 0 to 15."""
        number, byte = divmod(SLAB_ORDER.index(k), 4)
        coding, quad = self._reader.coding, self._reader.quad(*self._place, number)
        codes = (quad >> 8 * byte & 0xFF).with_sign(True)
        if coding.table and coding.table.unit and _decodes_by_bytes(quad.code.isa):
            levels = _looked_up_by_bytes(quad, byte, coding.table.values)
        elif coding.is_float8:
            halves = quad.viewed(I16)
            levels = _float8_fraction(halves if byte % 2 else halves << 8, range(byte // 2, halves.lanes, 2))
        else:
            levels = _looked_up(codes, coding.table.values) if coding.table else codes.cast("sitofp", F32)
        if self._offsets is not None:
            return levels.multiply_add(self._scales, self._offsets)
        return (levels - self._zeros) * self._scales


def _decodes_by_bytes(isa: InstructionSet) -> bool:
    """Whether to look levels up as bytes, a quad at a time. AVX-512 is quicker with a table of floats."""
    return isa.vector_bytes < 64 and (isa.has("avx2") or isa.has("neon"))


def _looked_up_by_bytes(quads: Value, byte: int, levels: tuple[float, ...]) -> Value:
    """Returns the float32 level of one code of each quad. The levels must be exact in bfloat16.

    The two bytes of each bfloat16 are looked up separately and interleaved. The codes are first sorted so that the
    interleaving, which takes half of each 16 bytes, leaves two levels of a line in that line's lane.
    """
    size, span = 4 * quads.lanes, min(4 * quads.lanes, 16)
    starts, bits = range(0, size, span), np.array(levels, np.float32).view(np.uint32)
    order = [
        start + word + half + each
        for start in starts
        for half in (0, 2)
        for word in range(0, span, 4)
        for each in (0, 1)
    ]
    codes = quads.viewed(I8).shuffle(order).viewed(I32)
    low, high = (bytes_looked_up(codes, (bits >> shift & 0xFF).tolist()).viewed(I8) for shift in (16, 24))
    chosen = [start + byte // 2 * span // 2 + each for start in starts for each in range(span // 2)]
    pairs = low.shuffle([index + side for index in chosen for side in (0, size)], high).viewed(I32)
    return (pairs & -0x10000 if byte % 2 else pairs << 16).viewed(F32)


def bytes_looked_up(quads: Value, table: Sequence[int]) -> Value:
    """Replaces each byte of the 32-bit lanes, which is a 4-bit code, by the low byte of that entry of the table."""
    code, lanes, width = quads.code, quads.lanes, quads.code.isa.vector_bytes
    indices = quads.shuffle([lane % lanes for lane in range(width // 4)]).viewed(I8)
    entries = code.constant(np.array(table).astype(np.int8).tolist() * (width // 16), indices.type)
    name = {64: "x86.avx512.pshuf.b.512", 32: "x86.avx2.pshuf.b", 16: "aarch64.neon.tbl1.v16i8"}[width]
    return code.intrinsic(f"llvm.{name}", indices.type, entries, indices).viewed(I32).shuffle(range(lanes))


def _float8_fraction(halves: Value, lanes: range | None = None) -> Value:
    """Returns 1/256 of the float8 in the top byte of each 16-bit lane, or of these lanes, in float32.

    With a 0 inserted above its exponent, it reads as a float16, whose bias is 15 and not 7. The layout has no NaN.
    """
    moved = halves.with_sign(True) >> 1 & ~0x407F
    return elements.convert(moved.shuffle(lanes) if lanes else moved, dtypes.FLOAT16, dtypes.FLOAT32)


def _looked_up(codes: Value, levels: tuple[float, ...]) -> Value:
    """Returns the float32 level of each lane's 4-bit code, from a table of 16 levels."""
    code, lanes, isa = codes.code, codes.lanes, codes.code.isa
    if isa.has("avx2"):  # the table fills one AVX-512 register, or two AVX2 registers
        full = isa.vector_bytes // 4
        indices = codes.shuffle([lane % lanes for lane in range(full)])
        name = "llvm.x86.avx512.permvar.sf.512" if full == 16 else "llvm.x86.avx2.permps"
        tables = [code.constant(list(levels[at : at + full]), vector(F32, full)) for at in range(0, 16, full)]
        found = [code.intrinsic(name, table.type, table, indices) for table in tables]
        # With two registers, bit 3 of the code chooses between them. The shift moves that bit into the sign.
        return (found[0] if full == 16 else (indices << 28 < 0).select(found[1], found[0])).shuffle(range(lanes))
    if isa.has("neon"):  # NEON's TBL looks up bytes, so code c becomes the byte indices 4c to 4c + 3
        rows = np.array(levels, np.float32).view(np.int8).reshape(4, 16).tolist()
        indices = (codes.shuffle([lane % lanes for lane in range(4)]) * (4 * EACH_BYTE) + 0x03020100).viewed(I8)
        tables = [code.constant(row, indices.type) for row in rows]
        return (
            code.intrinsic("llvm.aarch64.neon.tbl4.v16i8", indices.type, *tables, indices)
            .viewed(F32)
            .shuffle(range(lanes))
        )
    # With neither instruction set, the table is put on the stack and read one lane at a time.
    table = code.reserve(vector(F32, 16))
    table.store(code.constant(list(levels), vector(F32, 16)))
    places = [codes.wrap(code.builder.extract_element(codes.ir, I32(lane))).resized(I64) for lane in range(lanes)]
    return concatenate([(table + place * 4).load(vector(F32, 1)) for place in places])
