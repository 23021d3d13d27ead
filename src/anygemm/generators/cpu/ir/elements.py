"""Loads, stores and conversions of vectors of every element type.

In registers a complex vector is interleaved as in memory, a bool is one bit, and a narrow float is its bits as an
integer. Memory past the `count` elements asked for is never touched.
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


def parts_of(dtype: DType) -> int:
    """The lanes that one element fills."""
    return 2 if dtype.kind == "c" else 1


def lane_type(dtype: DType) -> Any:
    bits = 8 * dtype.itemsize // parts_of(dtype)
    return ir.IntType(bits) if dtypes.is_exact(dtype) or bits < 32 else {32: F32, 64: F64}[bits]


def vector_type(dtype: DType, lanes: int) -> Any:
    return vector(lane_type(dtype), lanes * parts_of(dtype))


def load(
    address: Value, dtype: DType, lanes: int, count: "Operand | None" = None, stride: Value | None = None
) -> Value:
    """The first `count` of `lanes` elements, then zeros. They are `stride` bytes apart, or else contiguous."""
    value = _load_bits(address, dtype, lanes, count, stride)
    if dtype == dtypes.BOOL:
        return value.differs(0)
    return _in_byte_order(value, dtype).with_sign(dtype.kind != "u")


def store(
    address: Value, value: Value, dtype: DType, count: "Operand | None" = None, stride: Value | None = None
) -> None:
    """Stores the first `count` elements."""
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
    """Less than the whole vector, as one piece for each bit of `count`. AMD's masked stores take far longer."""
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
        """Those past the end repeat the last, and are cleared. A vector built in memory would stall its load."""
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
    """As `_store_in_halves`, from the last piece to the first."""
    code, value = address.code, address.code.constant(0, vector_type(dtype, 1))
    for half in (1 << bit for bit in range(lanes.bit_length() - 1)):
        longer = code.variable(concatenate([value, value.like(0)]))
        with code.when((count & half).differs(0)):
            longer.set(concatenate([(address + (count & -2 * half) * dtype.itemsize).load(value.type), value]))
        value = longer.get()
    return value


def can_unroll(dtype: DType, lanes: int) -> bool:
    """Whether to move strided elements straight to or from their lanes. A loop by way of memory is less code."""
    return dtype.itemsize >= 4 and lanes <= 16


class MaskedCount(Value):
    """A count whose mask is made here and now, rather than by each load or store that it is given to."""

    __slots__ = ("mask",)

    def __init__(self, count: Value, dtype: DType, lanes: int) -> None:
        super().__init__(count.code, count.ir)
        self.mask = _mask(count, dtype, lanes)


def _mask(count: Value, dtype: DType, lanes: int) -> Value:
    if isinstance(count, MaskedCount):
        return count.mask
    positions = [lane for lane in range(lanes) for _ in range(parts_of(dtype))]
    element = I8 if 16 < len(positions) <= 64 else I32
    limit = count.at_most(lanes).at_least(0).resized(element).splat(len(positions))
    return count.code.constant(positions, limit.type) < limit


def _copy_elements(
    target: Value, to_next: Operand, source: Value, from_next: Operand, count: Value, dtype: DType
) -> None:
    with count.code.loop(0, count) as index:
        (target + index * to_next).store((source + index * from_next).load(ir.IntType(8 * dtype.itemsize)))


def _in_byte_order(value: Value, dtype: DType) -> Value:
    if dtype.isnative or dtype.itemsize == 1:
        return value
    return value.viewed(ir.IntType(bits_of(value.element))).apply("bswap").viewed(value.element)


def interleave(pieces: Sequence[Value]) -> Value:
    """Lane 0 of each piece, then lane 1 of each, and so on. Their number is a power of two."""
    if len(pieces) == 1:
        return pieces[0]
    even, odd = interleave(pieces[::2]), interleave(pieces[1::2])
    return even.shuffle([lane + side * even.lanes for lane in range(even.lanes) for side in (0, 1)], odd)


def real_and_imaginary(value: Value) -> tuple[Value, Value]:
    return value.shuffle(range(0, value.lanes, 2)), value.shuffle(range(1, value.lanes, 2))


def alternate(even: Value, odd: Value) -> Value:
    """The real lanes of one vector with the imaginary lanes of another."""
    return even.shuffle([lane + lane % 2 * even.lanes for lane in range(even.lanes)], odd)


def swap_parts(value: Value) -> Value:
    return value.shuffle([lane ^ 1 for lane in range(value.lanes)])


def conjugate(value: Value) -> Value:
    return alternate(value, -value)


def convert(value: Value, source: DType, target: DType) -> Value:
    """The `cast` of an epilogue, extended to the stored types."""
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
    limits = np.iinfo(target)
    too_high = value >= float(limits.max + 1)  # a power of two, so exact
    inside = (too_high | value.differs(value)).select(0, value.at_least(limits.min))
    return too_high.select(limits.max, inside.cast("fptosi" if target.kind == "i" else "fptoui", lane_type(target)))


def _float32_bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def _widen_float(bits: Value, dtype: DType) -> Value:
    has_float16 = bits.code.isa.has_float16
    if dtype == dtypes.BFLOAT16:
        return (bits.resized(I32) << 16).viewed(F32)
    if dtype == dtypes.FLOAT8_E5M2:  # the upper half of a float16
        return _widen_float(bits.resized(I16) << 8, dtypes.FLOAT16)
    if dtype == dtypes.FLOAT8_E4M3:  # moved one bit down, it is the float16 of 1/256 of its value
        moved = (bits.with_sign(True).resized(I16) << 7) & ~0x4000
        return _widen_float((bits & 0x7F).equals(0x7F).select(0x7E00, moved), dtypes.FLOAT16) * 256
    if has_float16:
        return bits.viewed(F16).cast("fpext", F32)
    wide = bits.with_sign(True).resized(I32)
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(wide.like((255 - 31) << 23), (127 - 15) << 23)
    subnormal = (magnitude.cast("sitofp", F32) * 2.0**-24).viewed(I32)
    return ((magnitude < 0x400).select(subnormal, normal) | (wide & -(2**31))).viewed(F32)


def _narrow_float(value: Value, dtype: DType) -> Value:
    """Rounds float32 to nearest even. Overflow gives infinity, or NaN in the one type that has none."""
    if dtype == dtypes.FLOAT16 and value.code.isa.has_float16:
        return value.cast("fptrunc", F16).viewed(I16)
    info, width = ml_dtypes.finfo(dtype), 8 * dtype.itemsize
    dropped, bits = 23 - info.nmant, value.viewed(I32).with_sign(False)
    not_a_number = 2 ** (width - 1) - 1

    def rounded(exact: Value) -> Value:
        return (exact + ((exact >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped

    if dtype == dtypes.BFLOAT16:
        return value.differs(value).select(not_a_number, rounded(bits)).resized(I16)
    magnitude = bits & (2**31 - 1)
    past_largest = int(np.array(info.max, dtype).view(f"u{dtype.itemsize}")) + 1
    normal = (rounded(magnitude) - ((126 + info.minexp) << info.nmant)).at_most(past_largest)
    # Adding this leaves the count of subnormal steps, correctly rounded, in the low bits.
    aligner = 2.0 ** (info.minexp + dropped)
    subnormal = (magnitude.viewed(F32) + aligner).viewed(I32) - _float32_bits(aligner)
    result = (magnitude < _float32_bits(2.0**info.minexp)).select(subnormal, normal)
    result = value.differs(value).select(not_a_number, result)
    return (result | ((bits >> 31) << (width - 1))).resized(ir.IntType(width))
