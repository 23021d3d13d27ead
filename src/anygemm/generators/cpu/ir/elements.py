"""Generates loads, stores and conversions of vectors of every element type.

In registers, a complex vector has its real and imaginary parts interleaved as in memory, a bool is one bit, and a
*narrow float* (float8, float16 or bfloat16) is held as an integer with the same bits. A load or store of `count`
elements never touches the memory past them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir

from anygemm.generators.cpu.ir.code import (
    F16,
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    VOID,
    Operand,
    Value,
    bits_of,
    concatenate,
    mangled,
    vector,
)
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

NARROW_FLOATS = (*dtypes.FLOAT8S, dtypes.FLOAT16, dtypes.BFLOAT16)
_SUBNORMAL = 0x20  # the bit that makes AVX-512's `vfpclassps` test for subnormal numbers


def parts_of(dtype: DType) -> int:
    """Returns the number of LLVM lanes that one element fills: 2 for a complex type, and otherwise 1."""
    return 2 if dtype.kind == "c" else 1


def lane_type(dtype: DType) -> Any:
    """Returns the LLVM type of one lane, as it is loaded from memory."""
    bits = 8 * dtype.itemsize // parts_of(dtype)
    return ir.IntType(bits) if dtypes.is_exact(dtype) or bits < 32 else {32: F32, 64: F64}[bits]


def vector_type(dtype: DType, lanes: int) -> Any:
    return vector(lane_type(dtype), lanes * parts_of(dtype))


def load(
    address: Value, dtype: DType, lanes: int, count: "Operand | None" = None, stride: Value | None = None
) -> Value:
    """Loads a vector of `lanes` elements. If `count` is given, only that many are read, and the rest are zeros.

    The elements lie `stride` bytes apart in memory, or are contiguous if `stride` is None.
    """
    value = _load_bits(address, dtype, lanes, count, stride)
    if dtype == dtypes.BOOL:
        return value.differs(0)
    return _in_byte_order(value, dtype).with_sign(dtype.kind != "u")


def store(
    address: Value, value: Value, dtype: DType, count: "Operand | None" = None, stride: Value | None = None
) -> None:
    """Stores a vector's first `count` elements, or all of them. They go `stride` bytes apart, or are contiguous."""
    code, lanes = address.code, value.lanes // parts_of(dtype)
    value = value.cast("zext", I8) if dtype == dtypes.BOOL else _in_byte_order(value, dtype)
    wanted = code.integer(lanes if count is None else count)

    def one_by_one(step: Operand) -> None:
        staging = code.reserve(value.type)
        staging.store(value)
        _copy_elements(address, step, staging, dtype.itemsize, wanted.at_most(lanes), dtype)

    def masked() -> None:
        name = f"llvm.masked.store.{mangled(value.type)}.p0"
        code.intrinsic(name, VOID, value, address.pointer(), code.constant(1, I32), _mask(wanted, dtype, lanes))

    if stride is not None and can_unroll(dtype, lanes):
        with code.either(wanted >= lanes) as (whole, part):
            with whole:
                for lane in range(lanes):
                    (address + stride * lane).store(value.shuffle([lane], parts=parts_of(dtype)))
            with part:
                one_by_one(stride)
    elif stride is not None:
        one_by_one(stride)
    elif count is None:
        address.store(value)
    elif code.isa.has_masks:
        masked()
    elif isinstance(count, int):
        address.store(value.shuffle(range(count), parts=parts_of(dtype)))
    else:
        with code.either(wanted >= lanes) as (whole, part):
            with whole:
                address.store(value)
            with part:
                _store_in_halves(address, value, dtype, wanted.at_least(0))


def _store_in_halves(address: Value, value: Value, dtype: DType, count: Value) -> None:
    """Stores `count` elements, fewer than the whole vector, with one plain store for each set bit of `count`.

    The pieces are half of the vector, a quarter, and so on. AVX2's masked stores take far longer on AMD's CPUs.
    """
    code, parts = address.code, parts_of(dtype)
    place = code.variable(address.pointer())
    while (half := value.lanes // parts // 2) > 0:
        low, high = (value.shuffle(range(start, start + half), parts=parts) for start in (0, half))
        rest = code.variable(low)
        with code.when((count & half).differs(0)):
            place.get().store(low)
            place.add(half * dtype.itemsize)
            rest.set(high)
        value = rest.get()


def _load_bits(address: Value, dtype: DType, lanes: int, count: "Operand | None", stride: Value | None) -> Value:
    """Loads as `load` does, but leaves bools as bytes and does not correct the byte order."""
    code, kind = address.code, vector_type(dtype, lanes)
    wanted, zeros = code.integer(lanes if count is None else count), code.constant(0, kind)

    def one_by_one(step: Operand) -> Value:
        staging = code.reserve(kind)
        staging.store(zeros)
        _copy_elements(staging, dtype.itemsize, address, step, wanted.at_most(lanes), dtype)
        return staging.load(kind)

    def masked() -> Value:
        name = f"llvm.masked.load.{mangled(kind)}.p0"
        return code.intrinsic(name, kind, address.pointer(), code.constant(1, I32), _mask(wanted, dtype, lanes), zeros)

    def whole_or_part(load_whole: Callable[[], Value], load_part: Callable[[], Value]) -> Value:
        result = code.variable(zeros)
        with code.either(wanted >= lanes) as (whole, part):
            with whole:
                result.set(load_whole())
            with part:
                result.set(load_part())
        return result.get()

    def lane_by_lane(offsets: Iterable[Value]) -> Value:
        return concatenate([(address + offset).load(vector_type(dtype, 1)) for offset in offsets])

    def some_lanes(step: Value) -> Value:
        """Loads a partial strided vector. Lanes past `count` load the last element again, and are then cleared.

        Gathering the elements in memory would instead stall the vector load that followed.
        """
        result = code.variable(zeros)
        with code.when(wanted > 0):
            loaded = lane_by_lane(step * (wanted - 1).at_most(lane) for lane in range(lanes))
            result.set(_mask(wanted, dtype, lanes).select(loaded, zeros))
        return result.get()

    if stride is not None and can_unroll(dtype, lanes):
        return whole_or_part(lambda: lane_by_lane(stride * lane for lane in range(lanes)), lambda: some_lanes(stride))
    if stride is not None:
        return one_by_one(stride)
    if count is None:
        return address.load(kind)
    if code.isa.has_masks:
        return masked()
    if isinstance(count, int):
        part = address.load(vector_type(dtype, count))
        return part.shuffle([min(lane, count) for lane in range(lanes)], part.like(0), parts_of(dtype))
    return whole_or_part(lambda: address.load(kind), lambda: _load_in_halves(address, dtype, lanes, wanted.at_least(0)))


def _load_in_halves(address: Value, dtype: DType, lanes: int, count: Value) -> Value:
    """Loads `count` elements in the pieces that `_store_in_halves` uses, from the last and smallest to the first."""
    code, value = address.code, address.code.constant(0, vector_type(dtype, 1))
    for half in (1 << bit for bit in range(lanes.bit_length() - 1)):
        longer = code.variable(concatenate([value, value.like(0)]))
        with code.when((count & half).differs(0)):
            longer.set(concatenate([(address + (count & -2 * half) * dtype.itemsize).load(value.type), value]))
        value = longer.get()
    return value


def can_unroll(dtype: DType, lanes: int) -> bool:
    """Whether strided elements are moved straight to or from their lanes, with separate code for each lane.

    Otherwise a loop copies them through a buffer on the stack, which takes less code.
    """
    return dtype.itemsize >= 4 and lanes <= 16


class MaskedCount(Value):
    """A count of elements that carries its lane mask, for use as the `count` of `load` and `store`.

    The mask is computed once, where the object is made, rather than by each load or store that uses the count.
    """

    __slots__ = ("mask",)

    def __init__(self, count: Value, dtype: DType, lanes: int) -> None:
        super().__init__(count.code, count.ir)
        self.mask = _mask(count, dtype, lanes)


def _mask(count: Value, dtype: DType, lanes: int) -> Value:
    """Returns a vector of bits that is true in the lanes of the first `count` elements."""
    if isinstance(count, MaskedCount):
        return count.mask
    positions = [lane for lane in range(lanes) for _ in range(parts_of(dtype))]
    element = I8 if 16 < len(positions) <= 64 else I32  # over 16 lanes of int32 would not fit in one register
    limit = count.at_most(lanes).at_least(0).resized(element).splat(len(positions))
    return count.code.constant(positions, limit.type) < limit


def _copy_elements(
    target: Value, to_next: Operand, source: Value, from_next: Operand, count: Value, dtype: DType
) -> None:
    """Generates a loop that copies `count` elements. `to_next` and `from_next` are the strides in bytes."""
    with count.code.loop(0, count) as index:
        (target + index * to_next).store((source + index * from_next).load(ir.IntType(8 * dtype.itemsize)))


def _in_byte_order(value: Value, dtype: DType) -> Value:
    """Swaps the bytes of each lane if `dtype` is not in the machine's byte order."""
    if dtype.isnative or dtype.itemsize == 1:
        return value
    return value.viewed(ir.IntType(bits_of(value.element))).apply("bswap").viewed(value.element)


def interleave(pieces: Sequence[Value]) -> Value:
    """Returns lane 0 of each piece, then lane 1 of each, and so on. The number of pieces must be a power of two."""
    if len(pieces) == 1:
        return pieces[0]
    even, odd = interleave(pieces[::2]), interleave(pieces[1::2])
    return even.shuffle([lane + side * even.lanes for lane in range(even.lanes) for side in (0, 1)], odd)


def real_and_imaginary(value: Value) -> tuple[Value, Value]:
    return value.shuffle(range(0, value.lanes, 2)), value.shuffle(range(1, value.lanes, 2))


def alternate(even: Value, odd: Value) -> Value:
    """Returns the even (real) lanes of `even` merged with the odd (imaginary) lanes of `odd`."""
    return even.shuffle([lane + lane % 2 * even.lanes for lane in range(even.lanes)], odd)


def swap_parts(value: Value) -> Value:
    """Swaps the real and imaginary parts of each complex element."""
    return value.shuffle([lane ^ 1 for lane in range(value.lanes)])


def conjugate(value: Value) -> Value:
    return alternate(value, -value)


def convert(value: Value, source: DType, target: DType) -> Value:
    """Converts a vector as an epilogue's `cast` does. It also takes types that are only stored, such as float8."""
    source, target = dtypes.native(source), dtypes.native(target)
    value = value.with_sign(source.kind not in "ub")
    if source == target:
        return value
    if source in NARROW_FLOATS:
        return convert(_widen_float(value, source), dtypes.FLOAT32, target)
    if target in NARROW_FLOATS:
        return _narrow_float(convert(value, source, dtypes.FLOAT32), target)
    if target == dtypes.BOOL:
        if source.kind != "c":
            return value.differs(0)
        real, imaginary = real_and_imaginary(value)
        return real.differs(0) | imaginary.differs(0)
    element = lane_type(target)
    if dtypes.is_exact(target):
        whole = value.resized(element) if dtypes.is_exact(source) else _saturate(value, target)
        return whole.with_sign(target.kind == "i")
    if dtypes.is_exact(source):
        value = value.resized(I32).with_sign(True) if source.itemsize < 4 else value
        value = value.cast("sitofp" if value.signed else "uitofp", element)
    elif value.element != element:
        value = value.cast("fpext" if element == F64 else "fptrunc", element)
    return interleave([value, value.like(0)]) if parts_of(target) > parts_of(source) else value


def _saturate(value: Value, target: DType) -> Value:
    """Converts floats to integers, rounding towards zero and clamping to the target's range. NaN becomes 0."""
    limits = np.iinfo(target)
    too_high = value >= float(limits.max + 1)  # a power of two, so exact
    inside = (too_high | value.differs(value)).select(0, value.at_least(limits.min))
    return too_high.select(limits.max, inside.cast("fptosi" if target.kind == "i" else "fptoui", lane_type(target)))


def _float32_bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def _widen_float(bits: Value, dtype: DType) -> Value:
    """Converts the bits of a narrow float to float32, exactly."""
    has_float16 = bits.code.isa.has_float16
    if dtype == dtypes.BFLOAT16:
        return (bits.resized(I32) << 16).viewed(F32)
    if dtype == dtypes.FLOAT8_E5M2:  # E5M2 is the upper byte of a float16
        return _widen_float(bits.resized(I16) << 8, dtypes.FLOAT16)
    if dtype == dtypes.FLOAT8_E4M3:
        # With a 0 inserted above its exponent, E4M3 reads as a float16 of 1/256 of its value, since the biases are 7
        # and 15. The code 0x7F is E4M3's NaN, and 0x7E00 is float16's.
        moved = (bits.with_sign(True).resized(I16) << 7) & ~0x4000
        return _widen_float((bits & 0x7F).equals(0x7F).select(0x7E00, moved), dtypes.FLOAT16) * 256
    if has_float16:
        return bits.viewed(F16).cast("fpext", F32)
    # Convert float16 in software. The fraction gains 13 bits, and the exponent's bias goes from 15 to 127. Magnitudes
    # from 0x7C00 up are infinity and NaN, whose exponent goes from 31 to 255. Those under 0x400 are subnormal, and
    # count in steps of 2^-24.
    wide = bits.with_sign(True).resized(I32)
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(wide.like((255 - 31) << 23), (127 - 15) << 23)
    subnormal = (magnitude.cast("sitofp", F32) * 2.0**-24).viewed(I32)
    return ((magnitude < 0x400).select(subnormal, normal) | (wide & -(2**31))).viewed(F32)


def _narrow_float(value: Value, dtype: DType) -> Value:
    """Rounds float32 to a narrow float, to nearest with ties to even, and returns the bits.

    Overflow gives infinity, or NaN in E4M3, which has no infinity.
    """
    if dtype == dtypes.FLOAT16 and value.code.isa.has_float16:
        return value.cast("fptrunc", F16).viewed(I16)
    if not (dtype == dtypes.BFLOAT16 and value.code.isa.has("avx512bf16") and value.lanes in (16, 32)):
        return _narrow_in_software(value, dtype)
    code, pieces = value.code, [value.shuffle(range(first, first + 16)) for first in range(0, value.lanes, 16)]
    # Subnormal numbers must survive, so a vector that holds one is rounded again in software.
    result, kind = code.variable(flushed_bfloat16(pieces)), code.constant(_SUBNORMAL, I32)
    tests = [code.intrinsic("llvm.x86.avx512.fpclass.ps.512", vector(I1, 16), piece, kind) for piece in pieces]
    with code.rarely(code.intrinsic("llvm.vector.reduce.or.v16i1", I1, tests[0] | tests[-1])):
        result.set(_narrow_in_software(value, dtype))
    return result.get()


def flushed_bfloat16(pieces: Sequence[Value]) -> Value:
    """Rounds one or two AVX-512 vectors of float32 to one of bfloat16, with an instruction that flushes subnormals."""
    name = f"llvm.x86.avx512bf16.{'cvtneps2bf16' if len(pieces) == 1 else 'cvtne2ps2bf16'}.512"
    return pieces[0].code.intrinsic(name, vector(I16, 16 * len(pieces)), *reversed(pieces))


def _narrow_in_software(value: Value, dtype: DType) -> Value:
    """Rounds as `_narrow_float` does, with instructions that every CPU has."""
    info, width = ml_dtypes.finfo(dtype), 8 * dtype.itemsize
    dropped, bits = 23 - info.nmant, value.viewed(I32).with_sign(False)  # float32 has 23 bits of fraction
    not_a_number = 2 ** (width - 1) - 1  # all ones but the sign is a NaN in every narrow float

    def rounded(exact: Value) -> Value:
        """Shifts out the `dropped` low bits, rounding to nearest with ties to even."""
        return (exact + ((exact >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped

    if dtype == dtypes.BFLOAT16:
        return value.differs(value).select(not_a_number, rounded(bits)).resized(I16)
    magnitude = bits & (2**31 - 1)
    # The code after the largest finite value is infinity, or NaN in E4M3.
    past_largest = int(np.array(info.max, dtype).view(f"u{dtype.itemsize}")) + 1
    # The exponent's bias goes from 127 to 1 - minexp.
    normal = (rounded(magnitude) - ((126 + info.minexp) << info.nmant)).at_most(past_largest)
    # One ulp of `aligner` is the target's smallest subnormal. So adding it to a tiny magnitude leaves the subnormal's
    # code, correctly rounded, in the low bits of the sum.
    aligner = 2.0 ** (info.minexp + dropped)
    subnormal = (magnitude.viewed(F32) + aligner).viewed(I32) - _float32_bits(aligner)
    result = (magnitude < _float32_bits(2.0**info.minexp)).select(subnormal, normal)
    result = value.differs(value).select(not_a_number, result)
    return (result | ((bits >> 31) << (width - 1))).resized(ir.IntType(width))
