"""Rounding floats to int8, in generated code."""

from anygemm.generators.cpu.code import F32, I8, I32, Value


def largest_size(values: Value) -> Value:
    """It goes by their bits, among which NaN is the largest."""
    bits = values.code.intrinsic(f"llvm.vector.reduce.smax.v{values.lanes}i32", I32, abs(values).viewed(I32))
    return bits.cast("bitcast", F32)


def nearest_bytes(values: Value) -> Value:
    """The addition leaves the integer, rounded to even, in the low bits."""
    return (values + 1.5 * 2**23).viewed(I32).resized(I8).with_sign(True)
