"""Builds the parameters and source of `cuda/codes.cuh`, which decodes quantised weights for the tensor cores.

`core/encoding.py` defines the formats. Here `half` is the 16-bit float type that the weights are decoded to.
"""

import numpy as np

from anygemm.core.encoding import Coding
from anygemm.generators.tensor_core.source import Parameters, read
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

_FIELDS = ("scales", "minima", "zeros", "block_scales", "block_minima")
# From this number up to its double, the type's values are exactly the integers. A code that is ORed into the number's
# low bits is therefore added to it, which converts the code to a float.
_MAGIC = {dtypes.FLOAT16: 1024, dtypes.BFLOAT16: 128}


def is_decoded_in_halves(coding: Coding, half: DType) -> bool:
    """Whether the weights can be decoded in packed 16-bit arithmetic, with no rounding before the final scaling.

    That takes about half the instructions of decoding through float32.
    """
    is_plain = not (coding.has_minima or coding.is_nested or coding.levels)
    return is_plain and coding.factor_type == half and 1 << coding.bits <= _MAGIC[half]


def decoding_work(coding: Coding | None, half: DType) -> float:
    """Returns a rough count of the instructions that decode one pair of weights, for the cost models."""
    if not coding:
        return 0
    # The terms are the arithmetic, gathering the top bits of 5- and 6-bit codes, and a share of each group's set-up.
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
        # Each field's offset in a block of weights, or 0 if the format lacks the field.
        **{f"{name.upper()}_AT": coding.fields[name].offset if name in coding.fields else 0 for name in _FIELDS},
    }


def decoder_source(coding: Coding | None) -> str:
    """Returns `cuda/codes.cuh` behind the format's table of levels, or nothing if there are no quantised weights."""
    if not coding:
        return ""
    levels = ", ".join(map(hex, np.array(coding.levels.values if coding.levels else [], np.float32).view(np.uint32)))
    return f"__device__ const u32 LEVELS[16] = {{{levels}}};\n" + read("codes.cuh")
