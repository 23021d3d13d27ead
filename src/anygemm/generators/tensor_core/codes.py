"""Builds the parameters and source of `cuda/codes.cuh`, which decodes quantised weights for the tensor cores.

`core/encoding.py` defines the formats. Here `half` is the 16-bit float type that the weights are decoded to. The kernel
works on *pairs* of those where it can, which takes about half the instructions of working in float32.
"""

from enum import IntEnum

import ml_dtypes
import numpy as np

from anygemm.core.encoding import E8M0, FLOAT4, Coding
from anygemm.generators.tensor_core.source import Parameters, read
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

_FIELDS = ("scales", "minima", "zeros", "block_scales", "block_minima")


class Scaling(IntEnum):
    """How a weight's level is multiplied by its scale."""

    IN_FLOAT32 = 0
    BY_ONE_HALF = 1  # `half` holds the scale exactly
    BY_TWO_HALVES = 2  # the scale is split into a high and a low bfloat16
    ON_SUMS = 3  # the kernel multiplies the sums of each group instead
    BY_NESTED_HALF = 4  # `half` holds a nested float8 exactly, and the totals are multiplied by the line's factor


# About how many instructions each way takes for a pair of integer codes.
_INSTRUCTIONS = {
    Scaling.IN_FLOAT32: 7,
    Scaling.BY_ONE_HALF: 4,
    Scaling.BY_TWO_HALVES: 5,
    Scaling.ON_SUMS: 3.4,
    Scaling.BY_NESTED_HALF: 2.5,
}


def scaling_of(coding: Coding, half: DType, sums: int | None = None) -> Scaling:
    """Chooses the quickest way. If the kernel can scale its sums, `sums` is how many each weight goes into."""
    if coding.has_minima or (coding.table and not coding.table.unit):  # `half` does not hold such levels exactly
        return Scaling.IN_FLOAT32
    if sums and coding.nested_type == dtypes.FLOAT8_E4M3 and coding.levels == FLOAT4:
        return Scaling.BY_NESTED_HALF
    if sums and sums <= 16:  # there are then fewer sums to scale than weights
        return Scaling.ON_SUMS
    exact_types = [half, dtypes.FLOAT8_E4M3] + [E8M0] * (half == dtypes.BFLOAT16)
    if not coding.is_nested and coding.factor_type in exact_types:
        return Scaling.BY_ONE_HALF
    # The low part of a float16 scale has 3 bits, so its product with a code of up to 5 bits is exact, and the weight is
    # rounded once. With other levels, that product's rounding can decide a near tie. float16 lacks a scale's range.
    is_exact = coding.bits <= 5 and coding.factor_type == dtypes.FLOAT16 and not coding.is_nested
    return Scaling.BY_TWO_HALVES if half == dtypes.BFLOAT16 and (is_exact or coding.levels) else Scaling.IN_FLOAT32


def _is_float(coding: Coding, half: DType) -> bool:
    """Whether a code becomes its level by having its sign, exponent and fraction moved to their places in `half`."""
    return coding.is_float8 or (coding.levels == FLOAT4 and half == dtypes.BFLOAT16)


def decoding_work(coding: Coding | None, half: DType, sums: int | None = None) -> float:
    """Returns a rough count of the instructions that decode one pair of weights, for the cost models."""
    if not coding:
        return 0
    scaling = scaling_of(coding, half, sums)
    arithmetic = _INSTRUCTIONS[scaling]
    arithmetic += 0.75 * (bool(coding.levels) and scaling != Scaling.IN_FLOAT32)
    # The other terms are gathering a second plane of bits, and a share of each group's set-up.
    return arithmetic + 2 * (len(coding.planes) - 1) + (32 if scaling == Scaling.ON_SUMS else 48) / coding.group


def decoder_parameters(coding: Coding | None, half: DType, sums: int | None = None) -> Parameters:
    if not coding:
        return {"CODED": False}
    table = coding.table
    return {
        "CODED": True,
        "BITS": coding.bits,
        "LOW_BITS": coding.planes[0].width,
        "GROUP": coding.group,
        "CODE_BYTES": coding.code_bytes,
        "BLOCK_BYTES": coding.block_bytes,
        "FIXED_ZERO": coding.fixed_zero,
        "IS_FLOAT": _is_float(coding, half),
        "HAS_TABLE": bool(table),
        "TABLE_UNIT_EXPONENT": int(np.log2(table.unit or 1)) if table else 0,
        "STARTS_NEGATIVE": bool(table and table.values[1] < 0),
        **{member.name: member.value for member in Scaling},
        "SCALING": scaling_of(coding, half, sums),
        "FRACTION_BITS": ml_dtypes.finfo(half).nmant,
        "Half": half,
        "Factor": dtypes.UINT8 if coding.factor_type == E8M0 else coding.factor_type,
        "Nested": dtypes.INT8 if coding.nested_type is None else coding.nested_type,
        # Each field's offset in a block of weights, or 0 if the format lacks the field.
        **{f"{name.upper()}_AT": coding.fields[name].offset if name in coding.fields else 0 for name in _FIELDS},
    }


def decoder_source(coding: Coding | None) -> str:
    """Returns `cuda/codes.cuh` behind the format's tables, or nothing if there are no quantised weights.

    LEVELS has the bits of each level as a float32. MAGNITUDES has a byte for each level that is a multiple of a unit.
    """
    if not coding:
        return ""
    table = coding.table
    levels = np.array(table.values if table else [], np.float32).view(np.uint32)
    magnitudes = np.abs(table.integers if table and table.unit else []).astype(np.uint8).view(np.uint32)
    return (
        f"__device__ const u32 LEVELS[16] = {{{', '.join(map(hex, levels))}}};\n"
        f"__device__ constexpr u32 MAGNITUDES[4] = {{{', '.join(map(hex, magnitudes))}}};\n{read('codes.cuh')}"
    )
