"""Packs quantised weights into the layout that kernels read, and decodes them again, in NumPy or in PyTorch.

core/encoding.py describes that layout and defines the terms line, panel, block, slab and quad. A *band* is a range of
lines that is processed at once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from anygemm.core.encoding import BLOCK, GROUPS, LINES, SLAB, Coded, Coding
from anygemm.ops.quantised.either_library import Values, cast, library_of, looked_up, permuted, viewed, zeros
from anygemm.ops.quantised.encoded import Encoded
from anygemm.runtimes.cpu.threads import thread_count
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div, round_up

# The weights in a band. On the host, they are few enough for the temporary arrays to stay in a CPU's cache. On a GPU,
# they are enough to outlast the launches.
_WEIGHTS_AT_ONCE, _WEIGHTS_AT_ONCE_ON_GPU = 1 << 17, 1 << 24
_MOST_THREADS = 4  # further threads would only wait for Python's lock

ResultT = TypeVar("ResultT")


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


def expert_stride(coded: Coded, lines: int, k: int) -> int:
    """Returns the bytes from one expert of a stack to the next."""
    return round_up(byte_count(coded, lines, k), max(coded.panel_bytes, 1))


def total_bytes(coded: Coded, shape: Sequence[int]) -> int:
    """Returns the size of a packed matrix (N, K), or of a stack (E, N, K)."""
    return byte_count(coded, *shape) if len(shape) == 2 else shape[0] * expert_stride(coded, *shape[1:])


def coded_for(coding: Coding, k: int, grouping: Grouping) -> Coded:
    """Returns the encoding in which weights will be stored, once `grouping` has settled the group size."""
    size, _, picks = grouping
    return Coded(replace(coding, group=min(size, coding.group)), k if picks is None else len(picks), picks is not None)


def for_each_band(work: Callable[[slice], ResultT], lines: int, k: int, like: Values) -> list[ResultT]:
    """Calls `work` for each band of a matrix, which is on the device of `like`. Each band starts on a panel.

    The host shares the bands between threads. NumPy's warnings about floating-point errors are off.
    """
    is_on_host = isinstance(like, np.ndarray)
    step = round_up(max((_WEIGHTS_AT_ONCE if is_on_host else _WEIGHTS_AT_ONCE_ON_GPU) // max(k, 1), 1), LINES)
    bands = [slice(start, min(start + step, lines)) for start in range(0, lines if k else 0, step)]

    def quietly(band: slice) -> ResultT:
        with np.errstate(all="ignore"):
            return work(band)

    if len(bands) < 2 or not is_on_host:
        return list(map(quietly, bands))
    with ThreadPoolExecutor(min(thread_count(), _MOST_THREADS)) as pool:
        return list(pool.map(quietly, bands))


def blocks_of(memory: Values, coded: Coded, lines: int) -> Values:
    """Returns a view of the packed bytes with the axes (panel, block, byte)."""
    shape = ceil_div(lines, LINES), ceil_div(coded.depth, BLOCK), coded.coding.block_bytes
    return memory[: coded.byte_count(lines)].reshape(shape)


def _field(blocks: Values, coding: Coding, name: str) -> Values:
    """Returns a view of the bits of one field, such as the scales, with the axes (panel, line, block, group)."""
    offset, dtype, span = coding.fields[name]
    items = viewed(blocks[..., offset : offset + LINES * BLOCK // span * dtype.itemsize], _bits_of(dtype))
    return permuted(items.reshape(*blocks.shape[:2], -1, LINES), 0, 3, 1, 2)


def _bits_of(dtype: dtypes.DType) -> dtypes.DType:
    """Returns the integer type of the same size. PyTorch cannot index every type of float."""
    return np.dtype(f"i{dtype.itemsize}")


def _words(blocks: Values, coding: Coding) -> Values:
    """Returns a view of the words that hold the codes, with the axes (panel, line, block, pair of slabs, word)."""
    words = viewed(blocks[..., : coding.code_bytes], dtypes.INT32)
    return permuted(words.reshape(*blocks.shape[:2], -1, coding.bits, LINES), 0, 4, 1, 2, 3)


def by_lines(blocks: Values, coded: Coded) -> list[Values]:
    """Returns views of the codes and of each field, whose first two axes are the panel and the line."""
    return [_words(blocks, coded.coding), *(_field(blocks, coded.coding, name) for name in coded.coding.fields)]


def _bit_fields(coding: Coding) -> Iterator[tuple[int, int, int, int, int]]:
    """Yields (quad, word, shift, mask, place) for each plane of each of the 8 quads of a pair of slabs.

    The bits `mask << shift` of that word hold the bits `mask << place` of the quad. Codes of 8 bits need no such list,
    as their words are their quads.
    """
    for plane in coding.planes:
        for slab, quad in np.ndindex(2, 4):
            yield 4 * slab + quad, plane.word(slab, quad), plane.shift(slab, quad), plane.mask, plane.place


def _padded(values: Values, shape: tuple[int, ...], dtype: dtypes.DType) -> Values:
    """Pads `values`, which has a row for each line, with zeros, and gives it the `shape` (panel, line, ...)."""
    whole = zeros(values, (shape[0] * LINES, math.prod(shape[2:])), dtype)
    whole[: len(values), : values.shape[1]] = values
    return whole.reshape(shape)


def _write(blocks: Values, coding: Coding, codes: Values, **fields: Values) -> None:
    """Packs one band into its blocks, which must start as zeros.

    The codes must already be in their stored order, and each field must have a column for each stored group, or block.
    """
    words = _words(blocks, coding)
    halves = _padded(codes, (*words.shape[:4], 2, 2, SLAB // 2), dtypes.UINT8)
    # Interleaving the two halves of a slab puts its codes in SLAB_ORDER.
    interleaved = library_of(halves).stack([halves[..., 0, :], halves[..., 1, :]], -1)
    quads = viewed(interleaved.reshape(*words.shape[:4], 2 * SLAB), dtypes.INT32)
    if coding.bits == 8:
        words[...] = quads
    else:
        for quad, word, shift, mask, place in _bit_fields(coding):
            words[..., word] |= (quads[..., quad] >> place & mask) << shift
    for name, values in fields.items():
        target, dtype = _field(blocks, coding, name), coding.fields[name].dtype
        target[...] = _padded(viewed(cast(values, dtype), _bits_of(dtype)), target.shape, _bits_of(dtype))


def packed(encoded: Encoded, like: Values) -> tuple[Values, Coded]:
    """Packs weights whose bands are on the device of `like`. Returns the bytes, on that device, and their encoding."""
    (n, k), (size, origins, picks) = encoded.shape, (grouping := Grouping.of(encoded.groups))
    coded = coded_for(encoded.coding, k, grouping)
    # For each stored group, the source group whose scale, zero point and minimum it takes.
    origins = np.repeat(origins, size // coded.coding.group)[: ceil_div(coded.depth, coded.coding.group)]
    memory = zeros(like, (byte_count(coded, n, k),), dtypes.UINT8)
    blocks = blocks_of(memory, coded, n)

    def pack(band: slice) -> None:
        fields = encoded.band(band)
        codes = fields.pop("codes")
        fields = {name: values if "block" in name else values[:, origins] for name, values in fields.items()}
        panels = blocks[band.start // LINES : ceil_div(band.stop, LINES)]
        _write(panels, coded.coding, codes if picks is None else codes[:, picks], **fields)

    for_each_band(pack, n, k, like)
    if picks is not None:
        places = np.argsort(picks, kind="stable")[np.count_nonzero(picks < 0) :]
        lists = np.concatenate([picks, places], dtype=np.int32).view(np.uint8)
        memory[coded.byte_count(n) :] = library_of(memory).asarray(lists)
    return memory, coded


def read(memory: Values, coded: Coded, lines: int, k: int, wanted: Values | None = None) -> Values:
    """Decodes weights into a float32 matrix with a row for each line, in the original order of K.

    `wanted` lists the lines to decode, which are otherwise all of them.
    """
    library, coding, blocks = library_of(memory), coded.coding, blocks_of(memory, coded, lines)
    wanted = library.arange(lines, device=memory.device) if wanted is None else wanted
    places = viewed(memory[coded.byte_count(lines) :], dtypes.INT32)[coded.depth :] if coded.is_reordered else slice(k)
    weights = zeros(memory, (len(wanted), k), dtypes.FLOAT32)

    def decode(band: slice) -> None:
        chosen = wanted[band] // LINES, wanted[band] % LINES
        quads = words = _words(blocks, coding)[chosen]
        if coding.bits < 8:
            quads = zeros(memory, (*words.shape[:3], 8), dtypes.INT32)
            for quad, word, shift, mask, place in _bit_fields(coding):
                quads[..., quad] |= (words[..., word] >> shift & mask) << place
        interleaved = viewed(quads.reshape(-1), dtypes.UINT8).reshape(-1, SLAB // 2, 2)
        codes = library.stack([interleaved[..., 0], interleaved[..., 1]], 1).reshape(*words.shape[:2], -1, coding.group)
        fields = {
            name: cast(viewed(_field(blocks, coding, name)[chosen], field.dtype), dtypes.FLOAT32)[..., None]
            for name, field in coding.fields.items()
        }
        for name in ("scales", "minima"):
            if f"block_{name}" in fields:
                fields[name] = fields[name] * fields[f"block_{name}"]
        values = looked_up(coding.levels.values, codes) if coding.levels else cast(codes, dtypes.FLOAT32)
        values -= fields.get("zeros", coding.fixed_zero)
        values *= fields["scales"]
        if coding.has_minima:
            values += fields["minima"]
        weights[band] = values.reshape(len(values), -1)[:, places]

    for_each_band(decode, len(wanted), k, memory)
    return weights
