"""Reads quantised weights in generated code. A vector's lanes are neighbouring lines of one panel."""

from typing import TypeAlias

import numpy as np

from anygemm.core.encoding import LINES, ROW_BYTES, SLAB, SLAB_ORDER, Coding
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import F32, I8, I32, I64, Value, concatenate, vector
from anygemm.support import dtypes

Count: TypeAlias = "Value | int"
EACH_BYTE = 0x01010101


class BlockReader:
    """For `lanes` lines of one block, from line `first`. A slab is given as its pair, and its half of that."""

    def __init__(self, coding: Coding, block: Value, first: Count, lanes: int) -> None:
        self.coding, self.block, self.first, self.lanes, self.code = coding, block.pointer(), first, lanes, block.code
        self._outer = {name: self._field(name, 0) for name in coding.fields if name.startswith("block_")}

    def _field(self, name: str, slab: Count) -> Value:
        offset, dtype, span = self.coding.fields[name]
        address = self.block + (offset + (slab // (span // SLAB) * LINES + self.first) * dtype.itemsize)
        return elements.convert(elements.load(address, dtype, self.lanes), dtype, dtypes.FLOAT32)

    def factor(self, name: str, slab: Count) -> Value:
        """Its "scales" or "minima"."""
        value = self._field(name, slab)
        return value * self._outer[f"block_{name}"] if self.coding.is_nested else value

    def zeros(self, slab: Count) -> Value | int:
        return self._field("zeros", slab) if self.coding.has_zeros else self.coding.fixed_zero

    def offsets(self, scales: Value, slab: Count) -> Value:
        """The weight whose level is 0. It is exact unless the scales are float32."""
        shift = scales * -self.zeros(slab)
        if not self.coding.has_minima:
            return shift
        return self.factor("minima", slab) + shift if self.coding.has_zeros else self.factor("minima", slab)

    def quad(self, pair: Count, half: Count, number: int) -> Value:
        bits = self.coding.bits

        def word(index: Count, shift: Count = 0) -> Value:
            address = self.block + ((pair * bits + index) * ROW_BYTES + self.first * 4)
            distance = shift.resized(I32).splat(self.lanes) if isinstance(shift, Value) else shift
            return address.load(vector(I32, self.lanes)).with_sign(False) >> distance

        if bits == 8:
            return word(half * 4 + number)
        low = word(number, half * 4) & 15 * EACH_BYTE
        if bits == 4:
            return low
        high = word(4, half * 4 + number) & EACH_BYTE if bits == 5 else word(half + 4, 2 * number) & 3 * EACH_BYTE
        return low | high << 4

    def slab(self, pair: Count, half: Count) -> "Slab":
        return Slab(self, pair, half)


class Slab:
    """Gives the float32 weights one at a time, so that few registers are in use."""

    def __init__(self, reader: BlockReader, pair: Count, half: Count) -> None:
        coding, slab = reader.coding, pair * 2 + half
        self._reader, self._place, self._scales = reader, (pair, half), reader.factor("scales", slab)
        folds_zeros = coding.has_minima or (coding.factor_type.itemsize == 2 and not coding.levels)
        self._offsets = reader.offsets(self._scales, slab) if folds_zeros else None
        self._zeros = 0 if folds_zeros else reader.zeros(slab)

    def weights(self, k: int) -> Value:
        number, byte = divmod(SLAB_ORDER.index(k), 4)
        codes = (self._reader.quad(*self._place, number) >> 8 * byte & 0xFF).with_sign(True)
        table = self._reader.coding.levels
        levels = _looked_up(codes, table.values) if table else codes.cast("sitofp", F32)
        if self._offsets is not None:
            return levels.multiply_add(self._scales, self._offsets)
        return (levels - self._zeros) * self._scales


def _looked_up(codes: Value, levels: tuple[float, ...]) -> Value:
    code, lanes, isa = codes.code, codes.lanes, codes.code.isa
    if isa.has("avx2"):  # a table is one register, or two
        full = isa.vector_bytes // 4
        indices = codes.shuffle([lane % lanes for lane in range(full)])
        name = "llvm.x86.avx512.permvar.sf.512" if full == 16 else "llvm.x86.avx2.permps"
        tables = [code.constant(list(levels[at : at + full]), vector(F32, full)) for at in range(0, 16, full)]
        found = [code.intrinsic(name, table.type, table, indices) for table in tables]
        return (found[0] if full == 16 else (indices << 28 < 0).select(found[1], found[0])).shuffle(range(lanes))
    if isa.has("neon"):  # its look-up is by bytes
        rows = np.array(levels, np.float32).view(np.int8).reshape(4, 16).tolist()
        indices = (codes.shuffle([lane % lanes for lane in range(4)]) * (4 * EACH_BYTE) + 0x03020100).viewed(I8)
        tables = [code.constant(row, indices.type) for row in rows]
        return (
            code.intrinsic("llvm.aarch64.neon.tbl4.v16i8", indices.type, *tables, indices)
            .viewed(F32)
            .shuffle(range(lanes))
        )
    table = code.reserve(vector(F32, 16))
    table.store(code.constant(list(levels), vector(F32, 16)))
    places = [codes.wrap(code.builder.extract_element(codes.ir, I32(lane))).resized(I64) for lane in range(lanes)]
    return concatenate([(table + place * 4).load(vector(F32, 1)) for place in places])
