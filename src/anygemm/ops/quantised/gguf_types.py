"""Imports a matrix from a GGUF file, the format of llama.cpp, and changes no value.

Each line is a sequence of GGUF blocks of a fixed size, which hold both scales and codes. encoded.py defines the terms.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anygemm.core.encoding import BLOCK, FLOAT4, MXFP4, NON_LINEAR, Coding
from anygemm.ops.quantised.either_library import Values
from anygemm.ops.quantised.encoded import Encoded, float8_bytes, require, unpacked
from anygemm.ops.quantised.stacks import split
from anygemm.support import dtypes
from anygemm.support.fork_safety import preparation

Fields = dict[str, Values]


class _Type(NamedTuple):
    """Describes the block of one GGUF type."""

    coding: Coding
    weights: int  # the number of weights in a block
    # The name and NumPy type of each part of a block, in order. "low" holds the codes' first plane, and "high" any
    # second one. "packed" holds scales, and perhaps minima, in a way that is peculiar to the type.
    layout: dict[str, str]
    runs: tuple[int, ...]  # for each plane, the `run` with which `unpacked` reads it
    unpack: Callable[[Values], Fields] | None = None  # turns "packed" into fields


def _q2_k_factors(packed: Values) -> Fields:
    return {"scales": packed & 15, "minima": packed >> 4}


def _q3_k_scales(packed: Values) -> Fields:
    """Unpacks 16 scales of 6 bits, stored plus 32. Bytes 0 to 7 hold their low 4 bits, and bytes 8 to 11 the others."""
    return {"scales": (unpacked(packed[..., :8], 4, 8) | unpacked(packed[..., 8:], 2, 4) << 4).view(np.int8) - 32}


def _q4_k_factors(packed: Values) -> Fields:
    """Unpacks eight scales and eight minima of 6 bits each.

    The low 6 bits of bytes 0 to 7 hold four scales and then four minima. The other four of each have their low 4 bits
    in bytes 8 to 11, and their high 2 bits at the top of bytes 0 to 7.
    """
    first, last = np.split(packed, [8], axis=-1)
    others = unpacked(last, 4, 4) | first >> 6 << 4
    return {
        "scales": np.concatenate([first[..., :4] & 63, others[..., :4]], axis=-1),
        "minima": np.concatenate([first[..., 4:] & 63, others[..., 4:]], axis=-1),
    }


def _iq4_xs_scales(packed: Values) -> Fields:
    """Unpacks 8 scales of 6 bits, stored plus 32. Bytes 0 and 1 hold their high 2 bits, and bytes 2 to 5 the others."""
    return {"scales": (unpacked(packed[..., 2:], 4) | unpacked(packed[..., :2], 2) << 4).view(np.int8) - 32}


def _nvfp4_scales(packed: Values) -> Fields:
    """Reads float8 e4m3 scales that have no sign, and whose code for NaN means 0."""
    magnitudes = np.where(packed == 0x7F, 0, packed & 0x7F)
    return {"scales": float8_bytes(magnitudes, "a scale").view(dtypes.FLOAT8_E4M3)}


def _plain(bits: int, **more: Any) -> Coding:
    return Coding(bits, 32, dtypes.FLOAT16, **more)


def _nested(bits: int, group: int, **more: Any) -> Coding:
    return Coding(bits, group, dtypes.FLOAT16, nested_type=dtypes.INT8, **more)


_SCALE, _MINIMUM = {"scales": "f2"}, {"minima": "f2"}
_BLOCK_SCALE, _BLOCK_FACTORS = {"block_scales": "f2"}, {"block_scales": "f2", "block_minima": "f2"}
TYPES = {
    "Q4_0": _Type(_plain(4), 32, _SCALE | {"low": "16u1"}, (16,)),
    "Q4_1": _Type(_plain(4, has_minima=True), 32, _SCALE | _MINIMUM | {"low": "16u1"}, (16,)),
    "Q5_0": _Type(_plain(5), 32, _SCALE | {"high": "4u1", "low": "16u1"}, (16, 1)),
    "Q5_1": _Type(_plain(5, has_minima=True), 32, _SCALE | _MINIMUM | {"high": "4u1", "low": "16u1"}, (16, 1)),
    "Q8_0": _Type(_plain(8), 32, _SCALE | {"low": "32u1"}, (1,)),
    "Q2_K": _Type(
        _nested(2, 16, has_minima=True), 256, {"packed": "16u1", "low": "64u1"} | _BLOCK_FACTORS, (32,), _q2_k_factors
    ),
    "Q3_K": _Type(
        _nested(3, 16), 256, {"high": "32u1", "low": "64u1", "packed": "12u1"} | _BLOCK_SCALE, (32, 32), _q3_k_scales
    ),
    "Q4_K": _Type(
        _nested(4, 32, has_minima=True), 256, _BLOCK_FACTORS | {"packed": "12u1", "low": "128u1"}, (32,), _q4_k_factors
    ),
    "Q5_K": _Type(
        _nested(5, 32, has_minima=True),
        256,
        _BLOCK_FACTORS | {"packed": "12u1", "high": "32u1", "low": "128u1"},
        (32, 32),
        _q4_k_factors,
    ),
    "Q6_K": _Type(_nested(6, 16), 256, {"low": "128u1", "high": "64u1", "scales": "16i1"} | _BLOCK_SCALE, (64, 32)),
    "IQ4_NL": _Type(_plain(4, levels=NON_LINEAR), 32, _SCALE | {"low": "16u1"}, (16,)),
    "IQ4_XS": _Type(
        _nested(4, 32, levels=NON_LINEAR), 256, _BLOCK_SCALE | {"packed": "6u1", "low": "128u1"}, (16,), _iq4_xs_scales
    ),
    "MXFP4": _Type(MXFP4, 32, {"scales": "u1", "low": "16u1"}, (16,)),
    "NVFP4": _Type(
        Coding(4, 16, dtypes.FLOAT8_E4M3, levels=FLOAT4), 64, {"packed": "4u1", "low": "32u1"}, (8,), _nvfp4_scales
    ),
}

# The types that the layout lacks, mostly because their codes choose several weights at once from a large table. Within
# a group, each weight is still a small integer times one scale, so a wider code holds it exactly.
WIDENED = {
    name: Coding(bits, group, dtypes.FLOAT32)
    for name, bits, group in (
        *(("TQ1_0", 3, 128), ("TQ2_0", 3, 128), ("IQ1_S", 5, 32), ("IQ1_M", 5, 16), ("IQ2_XXS", 8, 32)),
        *(("IQ2_XS", 8, 16), ("IQ2_S", 8, 16), ("IQ3_XXS", 6, 32), ("IQ3_S", 5, 32)),
    )
}


def from_gguf(tensor: Any) -> Encoded | list[Encoded]:
    """Imports a `gguf.ReaderTensor`, whose shape is listed as (K, N), or as (K, N, E) for experts."""
    if not all(hasattr(tensor, name) for name in ("tensor_type", "shape", "data")):
        raise TypeError(f"tensor must be a gguf.ReaderTensor, not a {type(tensor).__name__}")
    name, label = getattr(tensor.tensor_type, "name", tensor.tensor_type), getattr(tensor, "name", "the tensor")
    known = [*TYPES, *WIDENED]
    require(name in known, f"{label} has the GGUF type {name}; those that can be imported are {', '.join(known)}")
    # Some writers of big-endian files swap the bytes of a block's scales and some do not, and the file does not say.
    is_swapped = not np.asarray(tensor.shape).dtype.isnative
    require(not is_swapped, f"{label} is from a big-endian GGUF file; convert the file with gguf-convert-endian")
    shape = tuple(map(int, tensor.shape))[::-1]
    require(len(shape) in (2, 3), f"{label} has shape {shape}, and weights have two dimensions, or three for experts")
    n, k, content = math.prod(shape[:-1]), shape[-1], np.asarray(tensor.data).reshape(-1).view(np.uint8)
    coding, weights, size, unpack = _reader_of(TYPES[name]) if name in TYPES else _widener_of(name)
    is_whole = k % weights == 0 and content.size == n * k // weights * size
    require(is_whole, f"{label} has {content.size} bytes, which are not {name} blocks for the shape {shape}")
    rows = content.reshape(n, k // weights * size)
    return split(Encoded(coding, (n, k), np.arange(k) // coding.group, lambda lines: unpack(rows[lines])), shape)


class _Reader(NamedTuple):
    coding: Coding
    weights: int  # the number of weights in a GGUF block
    size: int  # the block's bytes
    unpack: Callable[[Values], Fields]  # does the work of `Encoded.band`, given a row of bytes for each line


def _reader_of(kind: _Type) -> _Reader:
    coding, layout = kind.coding, np.dtype(list(kind.layout.items()))

    def unpack(rows: Values) -> Fields:
        blocks = rows.view(layout)
        fields = {name: blocks[name] for name in kind.layout}
        planes = zip(("low", "high"), coding.planes, kind.runs, strict=False)
        fields["codes"] = sum(
            unpacked(fields.pop(name), plane.width, run) << plane.place for name, plane, run in planes
        )
        if coding.bits == 8:
            fields["codes"] ^= 0x80  # Q8_0's codes are signed. Flipping the top bit adds 128.
        if kind.unpack:
            fields |= kind.unpack(fields.pop("packed"))
        if coding == MXFP4:
            fields["scales"] = fields["scales"].view(coding.factor_type)
        if "block_minima" in fields:
            fields["block_minima"] = -fields["block_minima"]  # GGUF subtracts the minimum, and our kernels add it
        # A GGUF block of 256 weights spans two of our blocks, so its block factors are repeated.
        return {
            name: np.repeat(values, kind.weights // BLOCK, 1) if "block" in name else values.reshape(len(blocks), -1)
            for name, values in fields.items()
        }

    return _Reader(coding, kind.weights, layout.itemsize, unpack)


def _widener_of(name: str) -> _Reader:
    """Returns a reader that has the gguf package dequantise the weights, and then finds each group's scale."""
    with preparation():
        import gguf

    kind, coding = gguf.GGMLQuantizationType[name], WIDENED[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    gguf.dequantize(np.zeros((1, size), np.uint8), kind)  # builds the type's table, before any threads share it

    def unpack(rows: Values) -> Fields:
        groups = gguf.dequantize(rows, kind).reshape(len(rows), -1, coding.group).astype(np.float64)
        require(np.isfinite(groups).all(), "a scale is not finite")
        # In units of 2**-40 of a group's largest weight, all its weights are integers. The scale is their divisor.
        units = np.ldexp(1.0, np.frexp(np.abs(groups).max(-1, keepdims=True))[1] - 40)
        integers = (groups / units).astype(np.int64)
        divisors = np.gcd.reduce(integers, -1, keepdims=True)
        codes = integers // np.maximum(divisors, 1) + coding.fixed_zero
        require(0 <= codes.min() <= codes.max() < 2**coding.bits, f"the {name} weights do not fit {coding.bits} bits")
        return {"codes": codes.astype(np.uint8).reshape(len(rows), -1), "scales": (divisors * units)[..., 0]}

    return _Reader(coding, weights, size, unpack)
