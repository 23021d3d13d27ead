"""Imports weights whose codes and scales are separate arrays, as in safetensors checkpoints, and changes no value.

Each `from_` function takes NumPy arrays and returns an `Encoded`. encoded.py defines that form and its terms.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm.core.encoding import BLOCK, E8M0, FACTOR_TYPES, FLOAT8, MXFP4, NORMAL_FLOAT, NVFP4, Coding
from anygemm.ops.quantised.either_library import Values
from anygemm.ops.quantised.encoded import Encoded, check_whole, float8_bytes, require, unpacked
from anygemm.ops.quantised.stacks import split
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div, power_of_two_above, round_up


def _factors(values: Values, name: str) -> Values:
    """Returns scales in one of FACTOR_TYPES. Wider floats are accepted only if float32 holds them exactly."""
    if dtypes.native(values.dtype) in FACTOR_TYPES:
        if values.dtype == dtypes.FLOAT8_E4M3:
            float8_bytes(values, name)
        return values.astype(dtypes.native(values.dtype), copy=False)
    if values.dtype.kind != "f" or (values.astype(np.float32) != values).any():
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {values.dtype}")
    return values.astype(np.float32)


def _words(values: Values, name: str) -> Values:
    """Checks that `values` is a matrix of 32-bit integers, and returns it in the host's byte order."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize != 4:
        raise TypeError(f"{name} must be int32, not {values.dtype}")
    require(values.ndim == 2, f"{name} must have two dimensions, but has shape {values.shape}")
    return values.astype(dtypes.native(values.dtype), copy=False)


def _groups_along(k: int, count: int, group: int | None) -> Values:
    """Returns the group of each position along K, for `count` groups of equal size, of which the last may be shorter.

    If the size `group` is None, it is inferred from K and `count`, and must be unambiguous.
    """
    if group is None:
        sizes = _likely_group_sizes(k, count)
        require(sizes, f"scales has {count} groups, which do not divide a K of {k}; pass their size as group=")
        readings = " or ".join(map(str, sizes))
        require(len(sizes) == 1, f"{count} groups in a K of {k} may hold {readings} weights each; pass group=")
        return np.arange(k) // sizes[0]
    size = _group_size(group, k)
    needed = ceil_div(k, size)
    require(needed == count, f"group={group} cuts a K of {k} into {needed} groups, but scales has {count}")
    return np.arange(k) // size


def _group_size(group: Any, k: int) -> int:
    """Checks and returns a group size. In GPTQ's and AWQ's configurations, -1 means one group for all of K."""
    check_whole(group)
    require(group > 0 or group == -1, f"group must be 1 or more, or -1 for all of K, not {group}")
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
    require(scales.ndim == 2 and scales.shape[1] == n, f"scales has shape {scales.shape}, but qweight has N = {n}")
    expected = len(scales), ceil_div(n * bits, 32)
    require(qzeros.shape == expected, f"qzeros has shape {qzeros.shape}, but {bits}-bit zeros would have {expected}")
    return _factors(scales, "scales")


def from_gptq(
    qweight: Values, qzeros: Values, scales: Values, g_idx: Values | None, bits: int, version: int, group: int | None
) -> Encoded:
    """Imports a GPTQ layer.

    `qweight` is (K * bits / 32, N), with codes packed along K. `scales` is (groups, N), and `qzeros` is the same but
    packed along N. `g_idx`, if present, gives the group of each position along K.
    """
    require(bits in (2, 4, 8), f"bits must be 2, 4 or 8, not {bits!r}")
    require(version in (1, 2), f"version must be 1 or 2, not {version!r}")
    qweight, qzeros = _words(qweight, "qweight"), _words(qzeros, "qzeros")
    n, k = qweight.shape[1], len(qweight) * 32 // bits
    scales = _checked_scales(scales, qzeros, n, bits)
    groups = _gptq_groups(g_idx, k, len(scales), group)
    # Version 1 stores each zero point less 1. It subtracts from a whole word at once, so a zero point of 0 borrows from
    # its neighbour. Adding 0x11111111 (0x01010101 for 8 bits) to the whole word undoes both.
    ones = np.uint32(0xFFFFFFFF // (2**bits - 1) * (version == 1))
    zeros = unpacked(qzeros.view(np.uint32) + ones, bits)

    def band(lines: slice) -> dict[str, Values]:
        return {"codes": unpacked(qweight.T[lines], bits), "scales": scales.T[lines], "zeros": zeros.T[lines]}

    return Encoded(Coding(int(bits), BLOCK, scales.dtype, has_zeros=True), (n, k), groups, band)


def _gptq_groups(g_idx: Values | None, k: int, count: int, group: int | None) -> Values:
    """Returns the group of each position along K: from `g_idx` if there is one, and otherwise from the group size."""
    if g_idx is not None and g_idx.size:
        require(g_idx.shape == (k,), f"g_idx has shape {g_idx.shape}, but qweight has K = {k}")
    if g_idx is None or not g_idx.any():  # some checkpoints mark a missing g_idx by leaving it empty or all zeros
        return _groups_along(k, count, group)
    is_valid = g_idx.dtype.kind in "iu" and g_idx.min() >= 0 and g_idx.max() < count
    require(is_valid, f"g_idx must hold integers from 0 to {count - 1}, one for each group of scales")
    groups = g_idx.astype(np.intp)
    require(
        groups[-1] == count - 1 or (np.diff(groups) < 0).any(),
        f"g_idx counts {groups[-1] + 1} groups in order, but scales has {count}; leave g_idx out, or the unused scales",
    )
    if group is not None:
        largest = np.bincount(groups).max()
        require(largest <= _group_size(group, k), f"group={group}, but g_idx has a group of {largest} weights")
    return groups


def from_awq(qweight: Values, qzeros: Values, scales: Values, group: int | None) -> Encoded:
    """Imports a 4-bit AWQ layer. `qweight` is (K, N / 8) and `qzeros` is (groups, N / 8), both packed along N."""
    qweight, qzeros = _words(qweight, "qweight"), _words(qzeros, "qzeros")
    n, k = qweight.shape[1] * 8, len(qweight)
    scales = _checked_scales(scales, qzeros, n, 4)

    def lines_of(words: Values, lines: slice) -> Values:
        """Unpacks a band. AWQ stores lines 0 to 7 of a word in its nibbles 0, 4, 1, 5, 2, 6, 3 and 7."""
        return (
            unpacked(words[:, lines.start // 8 : lines.stop // 8, None], 4)[..., [0, 4, 1, 5, 2, 6, 3, 7]]
            .reshape(len(words), -1)
            .T
        )

    def band(lines: slice) -> dict[str, Values]:
        return {"codes": lines_of(qweight, lines), "scales": scales.T[lines], "zeros": lines_of(qzeros, lines)}

    return Encoded(Coding(4, BLOCK, scales.dtype, has_zeros=True), (n, k), _groups_along(k, len(scales), group), band)


def from_nf4(packed: Values, absmax: Values, shape: Any, block: int) -> Encoded | list[Encoded]:
    """Imports bitsandbytes' NF4 weights, which have one scale in `absmax` for each `block` weights.

    The blocks divide the flattened matrix, and may run on from one row into the next. The group size is therefore the
    greatest common divisor of K and `block`.
    """
    require(len(shape) in (2, 3) and min(shape) >= 0, f"shape must be (N, K) or (E, N, K), not {tuple(shape)}")
    require(operator.index(block) > 0, f"block must be 1 or more, not {block}")
    if packed.dtype.itemsize > 1 and packed.dtype.kind in "iu":
        raise TypeError(f"packed must be uint8, not {packed.dtype}")
    if absmax.dtype == dtypes.UINT8:
        raise TypeError("absmax is uint8, so it is itself quantised; pass the QuantState in its place")
    require(
        math.prod(absmax.shape[1:]) == 1,
        f"absmax has shape {absmax.shape}, as when bitsandbytes has repacked a layer for the CPU; it must be flat",
    )
    shape = tuple(map(operator.index, shape))
    n, k, content = math.prod(shape[:-1]), shape[-1], packed.reshape(-1).view(np.uint8)
    absmax, size = _factors(absmax, "absmax").reshape(-1), math.gcd(k, block)
    for name, values, count in (("packed", content, ceil_div(n * k, 2)), ("absmax", absmax, ceil_div(n * k, block))):
        require(values.size == count, f"{name} has {values.size} items, but the shape {shape} needs {count}")

    def band(lines: slice) -> dict[str, Values]:
        start, stop = lines.start * k, lines.stop * k
        pairs = content[start // 2 : ceil_div(stop, 2)]
        # bitsandbytes puts the first code of a byte in the high nibble, so the nibbles are swapped.
        codes = unpacked(pairs << 4 | pairs >> 4, 4)[: stop - start].reshape(-1, k)
        return {"codes": codes, "scales": absmax[np.arange(start, stop, size) // block].reshape(len(codes), -1)}

    coding = Coding(4, BLOCK, absmax.dtype, levels=NORMAL_FLOAT)
    return split(Encoded(coding, (n, k), np.arange(k) // size, band), shape)


def from_quant_state(packed: Values, state: Any, read: Callable[[Any, str], Values]) -> Encoded | list[Encoded]:
    """Imports NF4 weights that a bitsandbytes `QuantState` describes. `read` brings one of its tensors to the host."""
    require(state.quant_type == "nf4", f"the weights have the quant_type {state.quant_type!r}; only 'nf4' is imported")
    require(
        not getattr(state, "packing_format_for_cpu", False),
        "bitsandbytes has repacked these weights for its CPU kernel, and rounded their scales; import them before the "
        "layer's first forward pass",
    )
    # The tolerance is wide enough for a table of levels that has been rounded to bfloat16.
    is_normal = state.code is None or np.allclose(
        read(state.code, "code").astype(float), NORMAL_FLOAT.values, atol=2**-8
    )
    require(is_normal, "the QuantState's code is not NF4's table of levels")
    absmax = read(state.absmax, "absmax")
    if state.nested:  # the scales are themselves quantised to 8 bits, in blocks with scales of their own
        outer = state.state2
        factors = read(outer.absmax, "state2.absmax")[np.arange(absmax.size) // outer.blocksize]
        absmax = read(outer.code, "state2.code")[absmax] * factors + np.float32(float(state.offset))
    return from_nf4(packed, absmax, state.shape, state.blocksize)


def from_packed_integers(
    packed: Values, scales: Values, zeros: Values | None, g_idx: Values | None, k: int, bits: int, group: int
) -> Encoded:
    """Imports a layer in the "pack-quantized" format of the library compressed-tensors.

    `packed` is (N, K * bits / 32), with codes packed along K, and `scales` is (N, groups). `zeros`, which a symmetric
    layer lacks, is like `scales` but packed along N. `g_idx`, if present, gives the group of each position along K.
    """
    require(bits in (2, 4, 8), f"num_bits must be 2, 4 or 8, not {bits!r}")
    packed, n = _words(packed, "weight_packed"), len(packed)
    _check_shape(packed, (n, ceil_div(k * bits, 32)), "weight_packed")
    scales = _as_matrix(scales, "weight_scale")
    require(
        len(scales) == n or scales.size == 1, f"weight_scale has shape {scales.shape}, but the weights have {n} rows"
    )
    scales = np.broadcast_to(scales, (n, scales.shape[1]))
    groups = _gptq_groups(g_idx if g_idx is not None and g_idx.min() >= 0 else None, k, scales.shape[1], group)
    fields = {"scales": scales}
    if zeros is not None:
        _check_shape(zeros, (ceil_div(n * bits, 32), scales.shape[1]), "weight_zero_point")
        fields["zeros"] = unpacked(_words(zeros, "weight_zero_point").T, bits).T

    def band(lines: slice) -> dict[str, Values]:
        return {"codes": unpacked(packed[lines], bits)[:, :k], **{name: each[lines] for name, each in fields.items()}}

    return Encoded(Coding(bits, BLOCK, scales.dtype, has_zeros=zeros is not None), (n, k), groups, band)


def from_bytes(weight: Values, scales: Values, block: tuple[int, int] | None) -> Encoded:
    """Imports a matrix of float8 e4m3 or of int8, whose values are to be multiplied by `scales`.

    There is a scale for each `block` of (lines, weights), and the blocks at the edges may be partial. Without `block`,
    there is one scale for the whole matrix, or one for each line.
    """
    if weight.dtype not in (dtypes.FLOAT8_E4M3, dtypes.INT8):
        raise TypeError(f"weight must be float8_e4m3fn or int8, not {weight.dtype}")
    require(weight.ndim == 2, f"weight must have two dimensions, but has shape {weight.shape}")
    (n, k), is_float = weight.shape, weight.dtype != dtypes.INT8
    scales = _as_matrix(scales.view(E8M0) if scales.dtype == dtypes.UINT8 else scales, "the scale")
    height, width = block or (max(n, 1) if scales.size == 1 else 1, max(k, 1))
    _check_shape(scales, (ceil_div(n, height), ceil_div(k, width)), "the scale")

    def band(lines: slice) -> dict[str, Values]:
        codes = float8_bytes(weight[lines], "weight") if is_float else weight[lines].view(np.uint8) ^ 0x80
        return {"codes": codes, "scales": scales[np.arange(lines.start, lines.stop) // height]}

    coding = Coding(8, BLOCK, scales.dtype, levels=FLOAT8 if is_float else None)
    return Encoded(coding, (n, k), np.arange(k) // width, band)


def from_float4(packed: Values, scales: Values, factor: float | None) -> Encoded:
    """Imports MXFP4, or NVFP4 if there is a `factor`, by which that format multiplies all of its scales.

    `packed` is uint8 (N, K / 2), with each even k in the low half of a byte. MXFP4 has an E8M0 scale for each 32
    weights, and NVFP4 a float8 e4m3 scale for each 16.
    """
    coding = MXFP4 if factor is None else NVFP4
    dtype = coding.fields["scales"].dtype
    if packed.dtype != dtypes.UINT8 or scales.dtype not in (dtypes.UINT8, dtype):
        raise TypeError(f"the codes must be uint8 and the scales {dtype}, not {packed.dtype} and {scales.dtype}")
    require(packed.ndim == 2, f"the codes must have two dimensions, but have shape {packed.shape}")
    n, k = len(packed), 2 * packed.shape[1]
    _check_shape(scales, (n, ceil_div(k, coding.group)), "the scale")
    fields = {"scales": (scales if factor is None else float8_bytes(scales, "the scale")).view(dtype)}
    if factor is not None:
        fields["block_scales"] = np.broadcast_to(np.float32(factor), (n, ceil_div(k, BLOCK)))

    def band(lines: slice) -> dict[str, Values]:
        return {"codes": unpacked(packed[lines], 4), **{name: each[lines] for name, each in fields.items()}}

    return Encoded(coding, (n, k), np.arange(k) // coding.group, band)


def for_each_expert(importer: Callable[..., Encoded], codes: Values, *arrays: Any) -> Encoded | list[Encoded]:
    """Calls `importer(codes, *arrays)`. If `codes` has a third axis, it does so for each expert along the first.

    An item of `arrays` that is None, or has no dimensions, serves every expert.
    """
    if codes.ndim != 3:
        return importer(codes, *arrays)
    for array in filter(np.ndim, arrays):
        require(len(array) == len(codes), f"the codes have {len(codes)} experts, but another array is {array.shape}")
    experts = []
    for number, own in enumerate(codes):
        try:
            experts.append(importer(own, *(each[number] if np.ndim(each) else each for each in arrays)))
        except ValueError as error:
            raise ValueError(f"expert {number}: {error}") from None
    return experts


def _check_shape(values: Values, expected: tuple[int, ...], name: str) -> None:
    require(values.shape == expected, f"{name} has shape {values.shape}, but should have {expected}")


def _as_matrix(scales: Values, name: str) -> Values:
    """Returns scales as a matrix. A vector, or a lone scale, becomes a column."""
    return _factors(scales if scales.ndim == 2 else scales.reshape(-1, 1), name)
