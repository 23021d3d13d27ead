"""The forms in which quantised weights are saved. Files hold them, so every later release must read them.

A *header* is 12 integers that describe the packed bytes: `described_by` names them. A stack's has a 13th, the number
of experts. A pickle or a `state_dict` holds the bytes as they lie in memory. A checkpoint holds the *compact* form of
each matrix in turn, which leaves out what only the kernels need:

    the codes, then each field    for each panel in turn, its rows from all of its blocks, as far as K reaches
    the zero points               if the codes have 4 bits or fewer, two to a byte, with the first in the low half
    the two lists                 as in memory, if the weights are reordered
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from anygemm.core import encoding
from anygemm.core.encoding import BLOCK, CODE_BITS, FACTOR_TYPES, GROUPS, LINES, PAIR, ROW_BYTES, Coded, Coding
from anygemm.ops.quantised import layout
from anygemm.ops.quantised.encoded import unpacked
from anygemm.ops.quantised.stacks import Content
from anygemm.support import dtypes
from anygemm.support.memory import aligned_zeros
from anygemm.support.sizes import ceil_div

FORMAT_VERSION = 1
# A header names a type or a table by its position in FACTOR_TYPES or in one of the next two lists.
_NESTED_TYPES = (None, *encoding.NESTED_TYPES)
_LEVELS = (None, encoding.NORMAL_FLOAT, encoding.NON_LINEAR, encoding.FLOAT4, encoding.FLOAT8)

Bytes = NDArray[np.uint8]


def header_for(coded: Coded, shape: Sequence[int]) -> list[int]:
    coding, (*count, n, k) = coded.coding, shape
    nested_type = 1 + encoding.NESTED_TYPES.index(coding.nested_type) if coding.is_nested else 0
    kinds = FACTOR_TYPES.index(coding.factor_type), coding.has_zeros, coding.has_minima, nested_type
    described = coded.depth, coded.is_reordered, coding.bits, coding.group, *kinds, _LEVELS.index(coding.levels)
    return [FORMAT_VERSION, n, k, *map(int, described), *count]


def described_by(header: Sequence[int]) -> tuple[Coded, tuple[int, ...]]:
    """Returns the encoding and the shape. Raises ValueError for a header that no release writes."""
    if not header or header[0] != FORMAT_VERSION:
        raise ValueError(
            f"the quantised weights have format version {next(iter(header), None)}, and this anygemm reads version "
            f"{FORMAT_VERSION}; upgrade it"
        )
    damaged = ValueError(f"the quantised weights are damaged, or from a later anygemm: their header is {list(header)}")
    if len(header) not in (12, 13) or min(header) < 0 or 0 in header[12:]:
        raise damaged
    _, _, k, depth, is_reordered, bits, group, factor_type, has_zeros, has_minima, nested_type, levels = header[:12]
    if bits not in CODE_BITS or group not in GROUPS or (depth != k and not is_reordered):
        raise damaged
    if factor_type >= len(FACTOR_TYPES) or nested_type >= len(_NESTED_TYPES) or levels >= len(_LEVELS):
        raise damaged
    if (table := _LEVELS[levels]) and (len(table.values) != 2**bits or has_zeros or has_minima):
        raise damaged
    flags = bool(has_zeros), bool(has_minima)
    coding = Coding(bits, group, FACTOR_TYPES[factor_type], *flags, _NESTED_TYPES[nested_type], table)
    return Coded(coding, depth, bool(is_reordered)), shape_in(header)


def shape_in(header: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape that a header records: (outputs, inputs), or (experts, outputs, inputs)."""
    return *header[12:], header[1], header[2]


def check_size(header: Sequence[int], found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"the quantised weights are damaged: {found} bytes, where the header {list(header)} needs {expected}"
        )


def _sections(coded: Coded) -> Iterator[tuple[slice, int, bool]]:
    """Yields, for the codes and then for each field: its bytes in a block, how many a panel uses, and if they halve."""
    coding = coded.coding
    yield slice(coding.code_bytes), ceil_div(coded.depth, PAIR) * coding.bits * ROW_BYTES, False
    for name, (offset, dtype, span) in coding.fields.items():
        row = LINES * dtype.itemsize
        is_halved = name == "zeros" and coding.bits <= 4
        yield slice(offset, offset + BLOCK // span * row), ceil_div(coded.depth, span) * row, is_halved


def compact(content: Bytes, header: Sequence[int]) -> Bytes:
    """Returns the compact form of packed bytes."""
    parts = []
    for memory, coded, (n, _) in Content(content, *described_by(header)).matrices():
        blocks = layout.blocks_of(memory, coded, n)
        for place, used, is_halved in _sections(coded) if blocks.size else ():
            rows = blocks[..., place].reshape(len(blocks), -1)[:, :used]
            parts.append((rows[:, ::2] | rows[:, 1::2] << 4 if is_halved else rows).reshape(-1))
        parts.append(memory[blocks.size :])
    return np.concatenate(parts)


def expanded(saved: Bytes, header: Sequence[int]) -> Bytes:
    """Undoes `compact`. Raises ValueError if the header does not describe these bytes."""
    coded, shape = described_by(header)
    count, n, k = (1, *shape)[-3:]
    panels, list_bytes = ceil_div(n, LINES), layout.byte_count(coded, n, k) - coded.byte_count(n)
    sizes = [panels * used >> is_halved for _, used, is_halved in _sections(coded)]
    check_size(header, saved.size, count * (sum(sizes) + list_bytes))
    content = aligned_zeros((layout.total_bytes(coded, shape),), dtypes.UINT8)
    for (memory, *_), own in zip(Content(content, coded, shape).matrices(), np.split(saved, count), strict=True):
        blocks, (*parts, lists) = layout.blocks_of(memory, coded, n), np.split(own, np.cumsum(sizes))
        for (place, used, is_halved), part in zip(_sections(coded), parts, strict=True) if blocks.size else ():
            rows, target = (unpacked(part, 4) if is_halved else part).reshape(panels, used), blocks[..., place]
            whole, rest = divmod(used, target.shape[2])
            target[:, :whole] = rows[:, : used - rest].reshape(panels, whole, target.shape[2])
            target[:, whole:, :rest] = rows[:, None, used - rest :]
        memory[blocks.size :] = lists
    return content
