"""Weights in every format. Each importer's come with their values, worked out here from the format's definition."""

from types import SimpleNamespace

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.encoding import NORMAL_FLOAT
from anygemm.ops.quantised import formats
from anygemm.ops.quantised.weights import laid_out
from anygemm.profiler.check import check_product
from anygemm.support import dtypes
from tests.support import random_values

OWN = ["int8", "int4", "nf4", "mxfp4", "nvfp4", "fp8"]
# For each GGUF type, the offsets in a block of its float16 factors.
GGUF = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "Q2_K": [80, 82], "Q3_K": [108]}
GGUF |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0], "MXFP4": [], "NVFP4": []}
WIDENED = {"TQ1_0": [52], "TQ2_0": [64], "IQ1_M": []}
WIDENED |= {name: [0] for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")}
IMPORTED = [*GGUF, "IQ3_S", "gptq4", "gptq8", "shuffled", "awq", "bnb", "block_fp8"]
FORMATS = [*OWN, *IMPORTED]


def packed(values, bits, order=None):
    """Along the last axis, into int32."""
    words = values.astype(np.uint32).reshape(*values.shape[:-1], -1, 32 // bits)[..., order or slice(None)]
    return np.bitwise_or.reduce(words << np.arange(0, 32, bits, dtype=np.uint32), axis=-1).view(np.int32)


def gguf_tensor(name, n, k, seed=0):
    """Random bytes, but for the factors."""
    gguf, random = pytest.importorskip("gguf"), np.random.default_rng(seed)
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(n, k // weights, size), dtype=np.uint8)
    for offset in (GGUF | WIDENED)[name]:
        spread = weights * (32 if name.startswith("IQ4") else 1)
        blocks[..., offset : offset + 2].view(np.float16)[...] = random.standard_normal((*blocks.shape[:2], 1)) / spread
    if name == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 6
    elif name == "NVFP4":
        blocks[..., :4] = np.where(blocks[..., :4] > 250, 0x7F, blocks[..., :4] % 48)
    elif name == "IQ1_M":
        blocks[..., -1] &= 0x3F  # the top bits of its factor
    tensor = SimpleNamespace(name="w", tensor_type=kind, shape=np.array([k, n], np.uint64), data=blocks.reshape(n, -1))
    return tensor, gguf.quants.dequantize(tensor.data, kind)


def zero_points(n, k, bits, groups, dtype=np.float16):
    random, count = np.random.default_rng(0), groups.max() + 1
    codes, zeros = (random.integers(2**bits, size=(rows, n)) for rows in (k, count))
    scales = (random.uniform(0.5, 2, (count, n)) / 2**bits).astype(dtype)
    return codes, zeros, scales, ((codes - zeros[groups]).astype(np.float32) * scales[groups].astype(np.float32)).T


def gptq_arrays(n, k, bits, groups, version=1, dtype=np.float16):
    codes, zeros, scales, values = zero_points(n, k, bits, groups, dtype)
    # As GPTQModel converts version 2 to version 1: it subtracts from the whole word.
    qzeros = packed(zeros, bits) - np.int32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits] * (version == 1))
    return (packed(codes.T, bits).T, qzeros, scales), values


def awq_arrays(n, k, group):
    codes, zeros, scales, values = zero_points(n, k, 4, np.arange(k) // group)
    order = [0, 2, 4, 6, 1, 3, 5, 7]  # the column in each place of a word
    return (packed(codes, 4, order), packed(zeros, 4, order), scales), values


def nf4_arrays(n, k, block=64):
    random = np.random.default_rng(0)
    codes, absmax = random.integers(16, size=n * k + n * k % 2), random.uniform(0.5, 2, -(-n * k // block)).astype("f4")
    values = np.float32(NORMAL_FLOAT.values)[codes[: n * k]] * absmax[np.arange(n * k) // block]
    return ((codes[::2] << 4 | codes[1::2]).astype(np.uint8)[:, None], absmax), values.reshape(n, k)


def weights_of(name, n=40, k=512):
    """The weights, and their values."""
    if name in GGUF | WIDENED:
        tensor, values = gguf_tensor(name, n, k)
        return ag.Quantized.from_gguf(tensor), values
    if name in ("gptq4", "gptq8", "shuffled"):
        bits, groups = 8 if name == "gptq8" else 4, np.arange(k) // 64
        g_idx = np.random.default_rng(0).permutation(groups) if name == "shuffled" else None
        arrays, values = gptq_arrays(n, k, bits, groups if g_idx is None else g_idx)
        return ag.Quantized.from_gptq(*arrays, g_idx, bits=bits), values
    if name == "awq":
        arrays, values = awq_arrays(n, k, 128)
        return ag.Quantized.from_awq(*arrays), values
    if name == "bnb":
        arrays, values = nf4_arrays(n, k)
        return ag.Quantized.from_nf4(*arrays, (n, k)), values
    if name == "block_fp8":
        codes = (random_values((n, k), "f4", 1) * 30).astype(dtypes.FLOAT8_E4M3)
        scales = np.random.default_rng(0).uniform(0.01, 0.03, (-(-n // 32), -(-k // 128))).astype("f4")
        values = codes.astype("f4") * np.kron(scales, np.ones((32, 128), "f4"))[:n, :k]
        return laid_out(formats.from_bytes(codes, scales, (32, 128)), np.asarray), values
    weights = ag.quantize(random_values((n, k), "f4", 1), name)
    return weights, weights.dequantize()


def stack_of(name, count, n, k):
    """A stack of experts that differ, and their values."""
    if name in GGUF | WIDENED:
        tensor, values = gguf_tensor(name, count * n, k)
        tensor.shape = np.array([k, n, count], np.uint64)
        return ag.Quantized.from_gguf(tensor), values.reshape(count, n, k)
    if name == "bnb":
        arrays, values = nf4_arrays(count * n, k)
        return ag.Quantized.from_nf4(*arrays, (count, n, k)), values.reshape(count, n, k)
    if name == "block_fp8":
        codes = (random_values((count, n, k), "f4", 1) * 30).astype(dtypes.FLOAT8_E4M3)
        scales = np.random.default_rng(0).uniform(0.01, 0.03, (count, n, 1)).astype("f4")
        encoded = formats.for_each_expert(formats.from_bytes, codes, scales, None)
        return laid_out(encoded, np.asarray), codes.astype("f4") * scales
    if name in OWN:
        weights = ag.quantize(random_values((count, n, k), "f4", 1), name)
        return weights, weights.dequantize()
    bits, groups, experts = 8 if name == "gptq8" else 4, np.arange(k) // 64, []
    for number in range(count):
        g_idx = np.random.default_rng(number).permutation(groups) if name == "shuffled" else groups
        (qweight, qzeros, scales), values = awq_arrays(n, k, 128) if name == "awq" else gptq_arrays(n, k, bits, g_idx)
        experts.append((qweight, qzeros, scales * 2**number, g_idx, values * 2**number))
    *arrays, g_idx, values = map(np.stack, zip(*experts, strict=True))
    return ag.Quantized.from_awq(*arrays) if name == "awq" else ag.Quantized.from_gptq(
        *arrays, g_idx, bits=bits
    ), values


def assert_product(result, x, values, **options):
    """`values` are those of b."""
    verdict = check_product(np.asarray(result), x, values, is_quantised=True, **options)
    assert verdict, verdict.message
    assert result.dtype == x.dtype
