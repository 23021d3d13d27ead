"""Converts each format of quantised weights to one intermediate form, `Encoded`, which layout.py then packs.

`rounded` quantises float weights to one of anygemm's own formats. The `from_` functions import GGUF, GPTQ, AWQ and
bitsandbytes NF4 weights without changing any value.

The weights are a matrix (N, K), and the terms are those of core/encoding.py. A *line* is one row of that matrix, a
*code* is the small integer stored for one weight, and a *group* is the weights of a line that share a scale. A *band*
is a range of lines. Weights are converted one band at a time, which keeps the temporary arrays small.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.core.encoding import BLOCK, FACTOR_TYPES, NORMAL_FLOAT, Coding
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div, power_of_two_above, round_up

Values = NDArray[Any]


class Encoded(NamedTuple):
    """Quantised weights that can be unpacked one band at a time, still in their source format's groups."""

    coding: Coding  # its `group` is only an upper limit: `layout.Grouping` decides the size that is stored
    shape: tuple[int, int]  # (N, K)
    groups: Values  # for each position along K, the number of its group
    # Unpacks a band into arrays with one row for each line. "codes" has a column for each weight, and "scales", "zeros"
    # and "minima" one for each group. A nested coding's "block_" fields have one for each BLOCK weights.
    band: Callable[[slice], dict[str, Values]]


def _unpacked(packed: Values, bits: int, run: int = 1) -> Values:
    """Unpacks values of `bits` bits along the last axis, into one byte each.

    The bytes are taken `run` at a time. The lowest `bits` bits of those bytes hold `run` consecutive values, the next
    `bits` bits hold the following `run` values, and so on.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = np.ascontiguousarray(packed).view(np.uint8).reshape(*packed.shape[:-1], -1, 1, run)
    return (runs >> shifts & (1 << bits) - 1).reshape(*packed.shape[:-1], -1)


def _require(is_right: object, message: str) -> None:
    if not is_right:
        raise ValueError(message)


def _check_whole(group: Any) -> None:
    if isinstance(group, bool) or not hasattr(group, "__index__"):
        raise TypeError(f"group must be a whole number of weights, not {group!r}")


def _factors(values: Values, name: str) -> Values:
    """Returns scales in one of FACTOR_TYPES. Wider floats are accepted only if float32 holds them exactly."""
    if dtypes.native(values.dtype) in FACTOR_TYPES:
        return values.astype(dtypes.native(values.dtype), copy=False)
    if values.dtype.kind != "f" or (values.astype(np.float32) != values).any():
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {values.dtype}")
    return values.astype(np.float32)


def _words(values: Values, name: str) -> Values:
    """Checks that `values` is a matrix of 32-bit integers, and returns it in the host's byte order."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize != 4:
        raise TypeError(f"{name} must be int32, not {values.dtype}")
    _require(values.ndim == 2, f"{name} must have two dimensions, but has shape {values.shape}")
    return values.astype(dtypes.native(values.dtype), copy=False)


# anygemm's own formats. `_int8`, `_int4` and `_nf4` each round an array of shape (lines, groups, weights in a group).


def _scale_above(least: Values) -> Values:
    """Rounds scales up to bfloat16, which has all of float32's range. Rounding up means that no code is clipped.

    bfloat16 is the top half of a float32, so adding 0xFFFF before dropping the bottom half rounds up.
    """
    return ((least.astype(np.float32).view(np.uint32) + 0xFFFF) >> 16).astype(np.uint16).view(dtypes.BFLOAT16)


def _divided(values: Values, scales: Values) -> Values:
    """Divides values by their scales. The scale 0, which a group of zeros has, counts as 1."""
    return values / np.where(scales == 0, 1, scales.astype(np.float32))


def _scales_spanning(groups: Values, extents: Values, steps: int) -> Values:
    """Returns each group's scale, such that `steps` times the scale covers the group's extent.

    Because a scale is rounded up, the quantised weights may span only `steps - 1` steps. If such weights are quantised
    again, they are recognised and keep their scale, so that quantising twice changes nothing.
    """
    scales, wider = _scale_above(extents / steps), _scale_above(extents / (steps - 1))
    suspects = np.nonzero(((wider.astype(np.float32) * (steps - 1) == extents) & (extents > 0))[..., 0])
    is_on_grid = ~np.fmod(groups[suspects], wider[suspects].astype(np.float32)).any(-1, keepdims=True)
    scales[suspects] = np.where(is_on_grid, wider[suspects], scales[suspects])
    return scales


def _int8(groups: Values) -> dict[str, Values]:
    """Rounds symmetrically to -127..127. Codes are unsigned, so 128 is added, which is the coding's `fixed_zero`."""
    scales = _scales_spanning(groups, np.abs(groups).max(-1, keepdims=True), 127)
    return {"codes": np.clip(np.rint(_divided(groups, scales)), -127, 127) + 128, "scales": scales}


def _int4(groups: Values) -> dict[str, Values]:
    """Rounds to the codes 0..15 with a zero point. The range that they cover always includes 0."""
    lowest, highest = groups.min(-1, keepdims=True, initial=0), groups.max(-1, keepdims=True, initial=0)
    scales = _scales_spanning(groups, highest - lowest, 15)
    zeros = np.clip(np.rint(_divided(-lowest, scales)), 0, 15)
    return {"codes": np.clip(np.rint(_divided(groups, scales)) + zeros, 0, 15), "scales": scales, "zeros": zeros}


def _nf4(groups: Values) -> dict[str, Values]:
    """Scales each group to -1..1, and picks the nearest of the 16 NormalFloat levels."""
    scales, levels = np.abs(groups).max(-1, keepdims=True), np.array(NORMAL_FLOAT.values, np.float32)
    scaled, codes = _divided(groups, scales), np.zeros(groups.shape, np.uint8)
    for midpoint in (levels[1:] + levels[:-1]) / 2:
        codes += scaled > midpoint
    return {"codes": codes, "scales": scales}


OWN: dict[str, tuple[Coding, Callable[[Values], dict[str, Values]]]] = {
    "int8": (Coding(8, BLOCK, dtypes.BFLOAT16), _int8),
    "int4": (Coding(4, BLOCK, dtypes.BFLOAT16, has_zeros=True), _int4),
    "nf4": (Coding(4, BLOCK, dtypes.FLOAT32, levels=NORMAL_FLOAT), _nf4),
}
_LARGEST = 2.0**126  # the largest weight: a quarter of float32's range, so that no scale or decoded weight overflows


def check_own(name: object, group: Any) -> None:
    """Raises unless `name` is one of anygemm's own formats and `group` is a positive integer."""
    _require(isinstance(name, str) and name in OWN, f"unknown format {name!r}; choose from {', '.join(OWN)}")
    _check_whole(group)
    _require(group > 0, f"group must be 1 or more, not {group}; K gives one for each row")


def nearest_own(coding: Coding) -> tuple[str, int]:
    """Returns the format and the group size with which to quantise weights of this coding again after they change."""
    return "nf4" if coding.levels else "int4" if coding.bits == 4 else "int8", coding.group


def rounded(weight: Values, name: str, group: int) -> Encoded:
    """Quantises a matrix (N, K) to the format `name`, rounding each weight to the nearest level."""
    check_own(name, group)
    _require(weight.ndim == 2, f"weight must have shape (N, K), not {weight.shape}")
    if dtypes.native(weight.dtype) not in (*dtypes.FLOATS, *dtypes.INTEGERS):
        raise TypeError(f"weight must hold real numbers, not {weight.dtype}")
    (n, k), (coding, rounding) = weight.shape, OWN[name]
    group = min(operator.index(group), max(k, 1))

    def band(lines: slice) -> dict[str, Values]:
        values = np.zeros((lines.stop - lines.start, ceil_div(k, group) * group), np.float32)
        with np.errstate(all="ignore"):
            values[:, :k] = weight[lines]
        if not (is_usable := np.abs(values) <= _LARGEST).all():
            row, column = np.argwhere(~is_usable)[0] + (lines.start, 0)
            raise ValueError(
                f"weight[{row}, {column}] is {weight[row, column]}; NaN, infinity and values past {_LARGEST:.2g} "
                "cannot be quantised"
            )
        parts = rounding(values.reshape(len(values), -1, group))
        fields = {name: part.reshape(len(values), -1) for name, part in parts.items()}
        return fields | {"codes": fields["codes"][:, :k].astype(np.uint8)}

    return Encoded(coding, (n, k), np.arange(k) // group, band)


# GGUF, the format of llama.cpp. Each line is a sequence of blocks of a fixed size, which hold both scales and codes.


class _Gguf(NamedTuple):
    """Describes the block of one GGUF type."""

    coding: Coding
    weights: int  # the number of weights in a block
    # The name and NumPy type of each part of a block, in order. "low" holds the low 4 bits of the codes, or all 8, and
    # "high" holds any others. "sixes" holds eight scales and eight minima of 6 bits each.
    layout: dict[str, str]
    low_run: int  # the `run` with which `_unpacked` reads "low"
    high_run: int = 1  # the `run` with which `_unpacked` reads "high"


def _gguf_coding(bits: int, group: int = 32, has_minima: bool = False, is_nested: bool = False) -> Coding:
    return Coding(bits, group, dtypes.FLOAT16, has_minima=has_minima, is_nested=is_nested)


_K_HEAD = {"block_scales": "f2", "block_minima": "f2", "sixes": "12u1"}  # how a Q4_K or Q5_K block starts
GGUF = {
    "Q4_0": _Gguf(_gguf_coding(4), 32, {"scales": "f2", "low": "16u1"}, 16),
    "Q4_1": _Gguf(_gguf_coding(4, has_minima=True), 32, {"scales": "f2", "minima": "f2", "low": "16u1"}, 16),
    "Q5_0": _Gguf(_gguf_coding(5), 32, {"scales": "f2", "high": "4u1", "low": "16u1"}, 16),
    "Q5_1": _Gguf(
        _gguf_coding(5, has_minima=True), 32, {"scales": "f2", "minima": "f2", "high": "4u1", "low": "16u1"}, 16
    ),
    "Q8_0": _Gguf(_gguf_coding(8), 32, {"scales": "f2", "low": "32u1"}, 1),
    "Q4_K": _Gguf(_gguf_coding(4, has_minima=True, is_nested=True), 256, _K_HEAD | {"low": "128u1"}, 32),
    "Q5_K": _Gguf(
        _gguf_coding(5, has_minima=True, is_nested=True), 256, _K_HEAD | {"high": "32u1", "low": "128u1"}, 32, 32
    ),
    "Q6_K": _Gguf(
        _gguf_coding(6, 16, is_nested=True),
        256,
        {"low": "128u1", "high": "64u1", "scales": "16i1", "block_scales": "f2"},
        64,
        32,
    ),
}


def from_gguf(tensor: Any) -> Encoded:
    """Imports a `gguf.ReaderTensor`, whose shape is listed as (K, N)."""
    if not all(hasattr(tensor, name) for name in ("tensor_type", "shape", "data")):
        raise TypeError(f"tensor must be a gguf.ReaderTensor, not a {type(tensor).__name__}")
    name, label = getattr(tensor.tensor_type, "name", tensor.tensor_type), getattr(tensor, "name", "the tensor")
    _require(name in GGUF, f"{label} has the GGUF type {name}; those that can be imported are {', '.join(GGUF)}")
    # Some writers of big-endian files swap the bytes of a block's scales and some do not, and the file does not say.
    is_swapped = not np.asarray(tensor.shape).dtype.isnative
    _require(not is_swapped, f"{label} is from a big-endian GGUF file; convert the file with gguf-convert-endian")
    shape, (coding, weights, parts, low_run, high_run) = tuple(map(int, tensor.shape))[::-1], GGUF[name]
    _require(len(shape) == 2, f"{label} has shape {shape}, and weights have two dimensions")
    (n, k), layout, content = shape, np.dtype(list(parts.items())), np.asarray(tensor.data).reshape(-1).view(np.uint8)
    is_whole = k % weights == 0 and content.size == n * k // weights * layout.itemsize
    _require(is_whole, f"{label} has {content.size} bytes, which are not {name} blocks for the shape {shape}")
    all_blocks = content.view(layout).reshape(n, k // weights)

    def band(lines: slice) -> dict[str, Values]:
        blocks = all_blocks[lines]
        fields = {name: blocks[name] for name in parts}
        # Q8_0's codes are signed. Flipping the top bit adds 128, which makes them unsigned.
        fields["codes"] = fields.pop("low") ^ 0x80 if coding.bits == 8 else _unpacked(fields.pop("low"), 4, low_run)
        if "high" in fields:
            fields["codes"] |= _unpacked(fields.pop("high"), coding.bits - 4, high_run) << 4
        if "sixes" in fields:
            # The low 6 bits of bytes 0 to 7 hold four scales and then four minima. The other four of each have their
            # low 4 bits in bytes 8 to 11, and their high 2 bits at the top of bytes 0 to 7.
            first, last = np.split(fields.pop("sixes"), [8], axis=-1)
            others = _unpacked(last, 4, 4) | first >> 6 << 4
            fields["scales"] = np.concatenate([first[..., :4] & 63, others[..., :4]], axis=-1)
            fields["minima"] = np.concatenate([first[..., 4:] & 63, others[..., 4:]], axis=-1)
            fields["block_minima"] = -fields["block_minima"]  # GGUF subtracts the minimum, and our kernels add it
        # A GGUF block of 256 weights spans two of our blocks, so its block factors are repeated.
        return {
            name: np.repeat(values, weights // BLOCK, 1) if "block" in name else values.reshape(len(blocks), -1)
            for name, values in fields.items()
        }

    return Encoded(coding, (n, k), np.arange(k) // coding.group, band)


# GPTQ, AWQ and bitsandbytes, which store codes and scales in separate arrays.


def _groups_along(k: int, count: int, group: int | None) -> Values:
    """Returns the group of each position along K, for `count` groups of equal size, of which the last may be shorter.

    If the size `group` is None, it is inferred from K and `count`, and must be unambiguous.
    """
    if group is None:
        sizes = _likely_group_sizes(k, count)
        _require(sizes, f"scales has {count} groups, which do not divide a K of {k}; pass their size as group=")
        readings = " or ".join(map(str, sizes))
        _require(len(sizes) == 1, f"{count} groups in a K of {k} may hold {readings} weights each; pass group=")
        return np.arange(k) // sizes[0]
    size = _group_size(group, k)
    needed = ceil_div(k, size)
    _require(needed == count, f"group={group} cuts a K of {k} into {needed} groups, but scales has {count}")
    return np.arange(k) // size


def _group_size(group: Any, k: int) -> int:
    """Checks and returns a group size. In GPTQ's and AWQ's configurations, -1 means one group for all of K."""
    _check_whole(group)
    _require(group > 0 or group == -1, f"group must be 1 or more, or -1 for all of K, not {group}")
    return operator.index(group) if group > 0 else max(k, 1)


def _likely_group_sizes(k: int, count: int) -> list[int]:
    """Returns the plausible group sizes that divide K into `count` groups.

    A checkpoint's group size is nearly always a power of two, so one that divides K exactly is the only answer.
    Otherwise the candidates are a power of two with a shorter last group and, if `count` divides K, the size K / count
    and the multiples of 32.
    """
    if not 0 < count <= k:
        return []
    least = ceil_div(k, count)
    power = power_of_two_above(least)
    if count == 1 or power * count == k:
        return [least]
    others = {least, *range(round_up(least, 32), 2 * least, 32)} if least * count == k else set()
    return sorted(size for size in {power, *others} if ceil_div(k, size) == count)


def _checked_scales(scales: Values, qzeros: Values, n: int, bits: int) -> Values:
    _require(scales.ndim == 2 and scales.shape[1] == n, f"scales has shape {scales.shape}, but qweight has N = {n}")
    expected = len(scales), ceil_div(n * bits, 32)
    _require(qzeros.shape == expected, f"qzeros has shape {qzeros.shape}, but {bits}-bit zeros would have {expected}")
    return _factors(scales, "scales")


def from_gptq(
    qweight: Values, qzeros: Values, scales: Values, g_idx: Values | None, bits: int, version: int, group: int | None
) -> Encoded:
    """Imports a GPTQ layer.

    `qweight` is (K * bits / 32, N), with codes packed along K. `scales` is (groups, N), and `qzeros` is the same but
    packed along N. `g_idx`, if present, gives the group of each position along K.
    """
    _require(bits in (4, 8), f"bits must be 4 or 8, not {bits!r}")
    _require(version in (1, 2), f"version must be 1 or 2, not {version!r}")
    qweight, qzeros = _words(qweight, "qweight"), _words(qzeros, "qzeros")
    n, k = qweight.shape[1], len(qweight) * 32 // bits
    scales = _checked_scales(scales, qzeros, n, bits)
    groups = _gptq_groups(g_idx, k, len(scales), group)
    # Version 1 stores each zero point less 1. It subtracts from a whole word at once, so a zero point of 0 borrows from
    # its neighbour. Adding 0x11111111 (0x01010101 for 8 bits) to the whole word undoes both.
    ones = np.uint32(0xFFFFFFFF // (2**bits - 1) * (version == 1))
    zeros = _unpacked(qzeros.view(np.uint32) + ones, bits)

    def band(lines: slice) -> dict[str, Values]:
        return {"codes": _unpacked(qweight.T[lines], bits), "scales": scales.T[lines], "zeros": zeros.T[lines]}

    return Encoded(Coding(int(bits), BLOCK, scales.dtype, has_zeros=True), (n, k), groups, band)


def _gptq_groups(g_idx: Values | None, k: int, count: int, group: int | None) -> Values:
    """Returns the group of each position along K: from `g_idx` if there is one, and otherwise from the group size."""
    if g_idx is not None and g_idx.size:
        _require(g_idx.shape == (k,), f"g_idx has shape {g_idx.shape}, but qweight has K = {k}")
    if g_idx is None or not g_idx.any():  # some checkpoints mark a missing g_idx by leaving it empty or all zeros
        return _groups_along(k, count, group)
    is_valid = g_idx.dtype.kind in "iu" and g_idx.min() >= 0 and g_idx.max() < count
    _require(is_valid, f"g_idx must hold integers from 0 to {count - 1}, one for each group of scales")
    groups = g_idx.astype(np.intp)
    _require(
        groups[-1] == count - 1 or (np.diff(groups) < 0).any(),
        f"g_idx counts {groups[-1] + 1} groups in order, but scales has {count}; leave g_idx out, or the unused scales",
    )
    if group is not None:
        largest = np.bincount(groups).max()
        _require(largest <= _group_size(group, k), f"group={group}, but g_idx has a group of {largest} weights")
    return groups


def from_awq(qweight: Values, qzeros: Values, scales: Values, group: int | None) -> Encoded:
    """Imports a 4-bit AWQ layer. `qweight` is (K, N / 8) and `qzeros` is (groups, N / 8), both packed along N."""
    qweight, qzeros = _words(qweight, "qweight"), _words(qzeros, "qzeros")
    n, k = qweight.shape[1] * 8, len(qweight)
    scales = _checked_scales(scales, qzeros, n, 4)

    def lines_of(words: Values, lines: slice) -> Values:
        """Unpacks a band. AWQ stores lines 0 to 7 of a word in its nibbles 0, 4, 1, 5, 2, 6, 3 and 7."""
        return (
            _unpacked(words[:, lines.start // 8 : lines.stop // 8, None], 4)[..., [0, 4, 1, 5, 2, 6, 3, 7]]
            .reshape(len(words), -1)
            .T
        )

    def band(lines: slice) -> dict[str, Values]:
        return {"codes": lines_of(qweight, lines), "scales": scales.T[lines], "zeros": lines_of(qzeros, lines)}

    return Encoded(Coding(4, BLOCK, scales.dtype, has_zeros=True), (n, k), _groups_along(k, len(scales), group), band)


def from_nf4(packed: Values, absmax: Values, shape: Any, block: int) -> Encoded:
    """Imports bitsandbytes' NF4 weights, which have one scale in `absmax` for each `block` weights.

    The blocks divide the flattened matrix, and may run on from one row into the next. The group size is therefore the
    greatest common divisor of K and `block`.
    """
    _require(len(shape) == 2 and min(shape) >= 0, f"shape must be (N, K), not {tuple(shape)}")
    _require(operator.index(block) > 0, f"block must be 1 or more, not {block}")
    if packed.dtype.itemsize > 1 and packed.dtype.kind in "iu":
        raise TypeError(f"packed must be uint8, not {packed.dtype}")
    if absmax.dtype == dtypes.UINT8:
        raise TypeError("absmax is uint8, so it is itself quantised; pass the QuantState in its place")
    _require(
        math.prod(absmax.shape[1:]) == 1,
        f"absmax has shape {absmax.shape}, as when bitsandbytes has repacked a layer for the CPU; it must be flat",
    )
    (n, k), content = map(operator.index, shape), packed.reshape(-1).view(np.uint8)
    absmax, size = _factors(absmax, "absmax").reshape(-1), math.gcd(k, block)
    for name, values, count in (("packed", content, ceil_div(n * k, 2)), ("absmax", absmax, ceil_div(n * k, block))):
        _require(values.size == count, f"{name} has {values.size} items, but the shape {(n, k)} needs {count}")

    def band(lines: slice) -> dict[str, Values]:
        start, stop = lines.start * k, lines.stop * k
        pairs = content[start // 2 : ceil_div(stop, 2)]
        # bitsandbytes puts the first code of a byte in the high nibble, so the nibbles are swapped.
        codes = _unpacked(pairs << 4 | pairs >> 4, 4)[: stop - start].reshape(-1, k)
        return {"codes": codes, "scales": absmax[np.arange(start, stop, size) // block].reshape(len(codes), -1)}

    return Encoded(replace(OWN["nf4"][0], factor_type=absmax.dtype), (n, k), np.arange(k) // size, band)


def from_quant_state(packed: Values, state: Any, read: Callable[[Any, str], Values]) -> Encoded:
    """Imports NF4 weights that a bitsandbytes `QuantState` describes. `read` brings one of its tensors to the host."""
    _require(state.quant_type == "nf4", f"the weights have the quant_type {state.quant_type!r}; only 'nf4' is imported")
    _require(
        not getattr(state, "packing_format_for_cpu", False),
        "bitsandbytes has repacked these weights for its CPU kernel, and rounded their scales; import them before the "
        "layer's first forward pass",
    )
    # The tolerance is wide enough for a table of levels that has been rounded to bfloat16.
    is_normal = state.code is None or np.allclose(
        read(state.code, "code").astype(float), NORMAL_FLOAT.values, atol=2**-8
    )
    _require(is_normal, "the QuantState's code is not NF4's table of levels")
    absmax = read(state.absmax, "absmax")
    if state.nested:  # the scales are themselves quantised to 8 bits, in blocks with scales of their own
        outer = state.state2
        factors = read(outer.absmax, "state2.absmax")[np.arange(absmax.size) // outer.blocksize]
        absmax = read(outer.code, "state2.code")[absmax] * factors + np.float32(float(state.offset))
    return from_nf4(packed, absmax, state.shape, state.blocksize)
