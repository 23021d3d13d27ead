"""Puts weights into the layout of `problem/coding.py`, and reads them back, on the host."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.core.encoding import BLOCK, GROUPS, LINES, SLAB, SLAB_ORDER, Coded, Coding
from anygemm.support.sizes import ceil_div, round_up

_WEIGHTS_AT_ONCE = 1 << 19  # so that the temporaries stay in a cache


class Grouping(NamedTuple):
    """How the groups of a format become groups of one of our sizes."""

    size: int
    origins: NDArray[np.intp]  # for each of ours, the format's
    picks: NDArray[np.int32] | None  # as in `Coded`, if the weights must move

    @classmethod
    def of(cls, groups: NDArray[np.intp]) -> "Grouping":
        """`groups` holds that of each place in K."""
        order = np.argsort(groups, kind="stable")
        names, counts = np.unique(groups, return_counts=True)
        size = next((size for size in GROUPS if not (counts[:-1] % size).any()), SLAB)
        room = -(-counts // size) * size
        if not (counts[:-1] % size).any() and (order == np.arange(len(order))).all():
            return cls(size, np.repeat(names, room // size), None)
        picks = np.full(room.sum(), -1, np.int32)
        picks[np.arange(len(order)) + np.repeat(np.cumsum(room - counts) - (room - counts), counts)] = order
        return cls(size, np.repeat(names, room // size), picks)


def byte_count(coded: Coded, lines: int, k: int) -> int:
    return coded.byte_count(lines) + 4 * (coded.depth + k) * coded.is_reordered


def bands(lines: int, k: int) -> Iterator[slice]:
    """Of whole panels."""
    step = round_up(max(_WEIGHTS_AT_ONCE // max(k, 1), 1), LINES)
    return (slice(start, min(start + step, lines)) for start in range(0, lines, step))


def _blocks(memory: NDArray[np.uint8], coded: Coded, band: slice) -> NDArray[np.uint8]:
    """By panel, block and byte."""
    start, end = coded.byte_count(band.start), coded.byte_count(band.stop)
    return memory[start:end].reshape(ceil_div(band.stop - band.start, LINES), -1, coded.coding.block_bytes)


def _field(blocks: NDArray[np.uint8], coding: Coding, name: str) -> NDArray[Any]:
    """A view, by panel, line, block and group."""
    offset, dtype, span = coding.fields[name]
    items = blocks[..., offset : offset + LINES * BLOCK // span * dtype.itemsize].view(dtype)
    return items.reshape(*blocks.shape[:2], -1, LINES).transpose(0, 3, 1, 2)


def _words(blocks: NDArray[np.uint8], coding: Coding) -> NDArray[np.uint32]:
    """A view, by panel, line, block, pair of slabs and word."""
    words = blocks[..., : coding.code_bytes].view(np.uint32)
    return words.reshape(*blocks.shape[:2], -1, coding.bits, LINES).transpose(0, 4, 1, 2, 3)


def _planes(bits: int) -> Iterator[tuple[int, int, int, int, int, int]]:
    """For each piece of a quad: its slab and number, its word, shift and mask, and its place in a code."""
    for slab, quad in np.ndindex(2, 4):
        yield (slab, quad, 4 * slab + quad, 0, 0xFF, 0) if bits == 8 else (slab, quad, quad, 4 * slab, 15, 0)
        if bits in (5, 6):
            yield (slab, quad, 4, 4 * slab + quad, 1, 4) if bits == 5 else (slab, quad, 4 + slab, 2 * quad, 3, 4)


def _padded(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Lines, filled out with zeros to a shape that starts with the panels."""
    whole = np.zeros((shape[0] * LINES, int(np.prod(shape[2:]))), values.dtype)
    whole[: len(values), : values.shape[1]] = values
    return whole.reshape(shape)


def write(
    memory: NDArray[np.uint8], coded: Coded, band: slice, codes: NDArray[np.uint8], **fields: NDArray[Any]
) -> None:
    """Some lines, into zeroed memory. The codes are in their stored order, and the fields in our own groups."""
    blocks = _blocks(memory, coded, band)
    words = _words(blocks, coded.coding)
    quads = _padded(codes, (*words.shape[:4], 2, SLAB)).take(SLAB_ORDER, axis=-1).view(np.uint32)
    for slab, quad, word, shift, mask, place in _planes(coded.coding.bits):
        words[..., word] |= (quads[..., slab, quad] >> place & mask * 0x01010101) << shift
    for name, values in fields.items():
        target = _field(blocks, coded.coding, name)
        target[...] = _padded(values, target.shape)


def write_order(memory: NDArray[np.uint8], coded: Coded, lines: int, picks: NDArray[np.int32]) -> None:
    places = np.argsort(picks, kind="stable")[np.count_nonzero(picks < 0) :]
    memory[coded.byte_count(lines) :].view(np.int32)[:] = np.concatenate([picks, places])


@np.errstate(all="ignore")
def read(memory: NDArray[np.uint8], coded: Coded, lines: int, k: int) -> NDArray[np.float32]:
    coding, weights = coded.coding, np.empty((lines, k), np.float32)
    places: Any = memory[coded.byte_count(lines) :].view(np.int32)[coded.depth :] if coded.is_reordered else slice(k)
    for band in bands(lines, k) if k else ():
        blocks = _blocks(memory, coded, band)
        words = _words(blocks, coding)
        quads = np.zeros((*words.shape[:4], 2, 4), np.uint32)
        for slab, quad, word, shift, mask, place in _planes(coding.bits):
            quads[..., slab, quad] |= (words[..., word] >> shift & mask * 0x01010101) << place
        codes = quads.view(np.uint8).take(np.argsort(SLAB_ORDER), axis=-1).reshape(*words.shape[:3], -1, coding.group)
        fields = {name: _field(blocks, coding, name).astype(np.float32)[..., None] for name in coding.fields}
        values = np.array(coding.levels.values, np.float32)[codes] if coding.levels else codes.astype(np.float32)
        values -= fields.get("zeros", coding.fixed_zero)
        values *= fields["scales"] * fields.get("block_scales", 1)
        if coding.has_minima:
            values += fields["minima"] * fields.get("block_minima", 1)
        weights[band] = values.reshape(len(blocks) * LINES, -1)[: band.stop - band.start, places]
    return weights
