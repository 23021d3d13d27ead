"""Packs quantised weights into the layout that kernels read, and decodes them again, in NumPy on the host.

core/encoding.py describes that layout and defines the terms line, panel, block, slab and quad. A *band* is a range of
lines that is processed at once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.core.encoding import BLOCK, GROUPS, LINES, SLAB, SLAB_ORDER, Coded, Coding
from anygemm.support.sizes import ceil_div, round_up

_WEIGHTS_AT_ONCE = 1 << 19  # the weights in a band: few enough for the temporary arrays to stay in a CPU cache


class Grouping(NamedTuple):
    """Maps a source format's groups to stored groups, which are contiguous and have one of the sizes in GROUPS.

    A source group may become several stored groups, which repeat its scale. If the source groups are shuffled along K,
    or no stored size divides them, the weights are reordered and each group is padded with fillers.
    """

    size: int  # the weights in a stored group
    origins: NDArray[np.intp]  # for each stored group, the source group that it is part of
    # For each stored weight, its position along K, or -1 for a filler. None if the weights are not reordered.
    picks: NDArray[np.int32] | None

    @classmethod
    def of(cls, groups: NDArray[np.intp]) -> "Grouping":
        """Chooses the largest size that divides every source group but the last. `groups` is `Encoded.groups`."""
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
    """Returns the size of the packed weights, including the two int32 lists that follow reordered ones."""
    return coded.byte_count(lines) + 4 * (coded.depth + k) * coded.is_reordered


def bands(lines: int, k: int) -> Iterator[slice]:
    """Divides the lines into bands of about _WEIGHTS_AT_ONCE weights, each of which starts on a panel."""
    step = round_up(max(_WEIGHTS_AT_ONCE // max(k, 1), 1), LINES)
    return (slice(start, min(start + step, lines)) for start in range(0, lines, step))


def _blocks(memory: NDArray[np.uint8], coded: Coded, band: slice) -> NDArray[np.uint8]:
    """Returns a view of a band's memory, with the axes (panel, block, byte)."""
    start, end = coded.byte_count(band.start), coded.byte_count(band.stop)
    return memory[start:end].reshape(ceil_div(band.stop - band.start, LINES), -1, coded.coding.block_bytes)


def _field(blocks: NDArray[np.uint8], coding: Coding, name: str) -> NDArray[Any]:
    """Returns a view of one field, such as the scales, with the axes (panel, line, block, group)."""
    offset, dtype, span = coding.fields[name]
    items = blocks[..., offset : offset + LINES * BLOCK // span * dtype.itemsize].view(dtype)
    return items.reshape(*blocks.shape[:2], -1, LINES).transpose(0, 3, 1, 2)


def _words(blocks: NDArray[np.uint8], coding: Coding) -> NDArray[np.uint32]:
    """Returns a view of the words that hold the codes, with the axes (panel, line, block, pair of slabs, word)."""
    words = blocks[..., : coding.code_bytes].view(np.uint32)
    return words.reshape(*blocks.shape[:2], -1, coding.bits, LINES).transpose(0, 4, 1, 2, 3)


def _bit_fields(bits: int) -> Iterator[tuple[int, int, int, int, int, int]]:
    """Yields (slab, quad, word, shift, mask, place) for each bit field in the words of a pair of slabs.

    In each byte of that word, the bits `mask << shift` hold the bits `mask << place` of one of the quad's four codes.
    Multiplying a mask by 0x01010101 repeats it in all four bytes.
    """
    for slab, quad in np.ndindex(2, 4):
        yield (slab, quad, 4 * slab + quad, 0, 0xFF, 0) if bits == 8 else (slab, quad, quad, 4 * slab, 15, 0)
        if bits in (5, 6):
            yield (slab, quad, 4, 4 * slab + quad, 1, 4) if bits == 5 else (slab, quad, 4 + slab, 2 * quad, 3, 4)


def _padded(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Pads `values`, which has a row for each line, with zeros, and gives it the `shape` (panel, line, ...)."""
    whole = np.zeros((shape[0] * LINES, int(np.prod(shape[2:]))), values.dtype)
    whole[: len(values), : values.shape[1]] = values
    return whole.reshape(shape)


def write(
    memory: NDArray[np.uint8], coded: Coded, band: slice, codes: NDArray[np.uint8], **fields: NDArray[Any]
) -> None:
    """Packs one band into `memory`, which must start as zeros.

    The codes must already be in their stored order, and each field must have a column for each stored group, or block.
    """
    blocks = _blocks(memory, coded, band)
    words = _words(blocks, coded.coding)
    quads = _padded(codes, (*words.shape[:4], 2, SLAB)).take(SLAB_ORDER, axis=-1).view(np.uint32)
    for slab, quad, word, shift, mask, place in _bit_fields(coded.coding.bits):
        words[..., word] |= (quads[..., slab, quad] >> place & mask * 0x01010101) << shift
    for name, values in fields.items():
        target = _field(blocks, coded.coding, name)
        target[...] = _padded(values, target.shape)


def write_order(memory: NDArray[np.uint8], coded: Coded, lines: int, picks: NDArray[np.int32]) -> None:
    """Writes the lists that follow reordered weights: `picks`, and then the stored index of each position along K."""
    places = np.argsort(picks, kind="stable")[np.count_nonzero(picks < 0) :]
    memory[coded.byte_count(lines) :].view(np.int32)[:] = np.concatenate([picks, places])


@np.errstate(all="ignore")
def read(memory: NDArray[np.uint8], coded: Coded, lines: int, k: int) -> NDArray[np.float32]:
    """Decodes all the weights into a float32 matrix (lines, K), in their original order."""
    coding, weights = coded.coding, np.empty((lines, k), np.float32)
    places: Any = memory[coded.byte_count(lines) :].view(np.int32)[coded.depth :] if coded.is_reordered else slice(k)
    for band in bands(lines, k) if k else ():
        blocks = _blocks(memory, coded, band)
        words = _words(blocks, coding)
        quads = np.zeros((*words.shape[:4], 2, 4), np.uint32)
        for slab, quad, word, shift, mask, place in _bit_fields(coding.bits):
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
