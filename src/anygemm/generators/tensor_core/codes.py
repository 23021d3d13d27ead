"""The compile-time parameters of `cuda/codes.cuh`."""

import numpy as np

from anygemm.core.encoding import Coding
from anygemm.generators.tensor_core.source import Parameters, read
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

_FIELDS = ("scales", "minima", "zeros", "block_scales", "block_minima")
_MAGIC = {dtypes.FLOAT16: 1024, dtypes.BFLOAT16: 128}  # from here to twice as much, the halves are the integers


def is_decoded_in_halves(coding: Coding, half: DType) -> bool:
    """Whether arithmetic on pairs of halves is exact up to its last step. It takes half the instructions."""
    is_plain = not (coding.has_minima or coding.is_nested or coding.levels)
    return is_plain and coding.factor_type == half and 1 << coding.bits <= _MAGIC[half]


def decoding_work(coding: Coding | None, half: DType) -> float:
    """Instructions for each pair of weights."""
    if not coding:
        return 0
    return (4 if is_decoded_in_halves(coding, half) else 7) + 2 * (coding.bits in (5, 6)) + 48 / coding.group


def decoder_parameters(coding: Coding | None, half: DType) -> Parameters:
    if not coding:
        return {"CODED": False}
    magic, one = np.array([_MAGIC[half], 1], half).view(np.uint16).tolist()
    return {
        "CODED": True,
        "BITS": coding.bits,
        "GROUP": coding.group,
        "CODE_BYTES": coding.code_bytes,
        "BLOCK_BYTES": coding.block_bytes,
        "FIXED_ZERO": coding.fixed_zero,
        "HAS_LEVELS": bool(coding.levels),
        "IN_HALVES": is_decoded_in_halves(coding, half),
        "HALF_MAGIC": magic,
        "HALF_ONE": one,
        "Half": half,
        "Factor": coding.factor_type,
        **{f"{name.upper()}_AT": coding.fields[name].offset if name in coding.fields else 0 for name in _FIELDS},
    }


def decoder_source(coding: Coding | None) -> str:
    if not coding:
        return ""
    levels = ", ".join(map(hex, np.array(coding.levels.values if coding.levels else [], np.float32).view(np.uint32)))
    return f"__device__ const u32 LEVELS[16] = {{{levels}}};\n" + read("codes.cuh")
