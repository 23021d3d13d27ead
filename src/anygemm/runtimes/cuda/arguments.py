"""An `ArgumentBlock` lays out a kernel's arguments once, and then patches in each call's addresses and scalars."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygemm.generators.gpu import Argument, Pointer, Scalar, TensorMap
from anygemm.runtimes.cuda.driver import as_argument, call, check, cu, entry_point
from anygemm.support.sizes import round_up

TENSOR_MAP_SIZE = 128  # the size of a TMA descriptor (a CUtensorMap) in bytes, and the alignment that it is given
POINTER, TENSOR_MAP, SCALAR = range(3)  # the kinds of patch


class ArgumentPatch(NamedTuple):
    """A place in an `ArgumentBlock` that changes from call to call."""

    kind: int  # POINTER, TENSOR_MAP or SCALAR
    offset: int  # bytes from the start of the block
    source: int  # the slot whose address goes here, or the scalar's number
    extent: int  # the bytes to add to the slot's address, or the scalar's size


def _layout(argument: Argument) -> tuple[int, int, list[tuple[int, Argument]]]:
    """Returns an argument's size and alignment in C, and each non-struct value within it, with its offset."""
    if isinstance(argument, tuple):
        size, alignment, leaves = 0, 1, []
        for item_size, item_alignment, item_leaves in map(_layout, argument):
            start = round_up(size, item_alignment)
            leaves += [(start + offset, leaf) for offset, leaf in item_leaves]
            size, alignment = start + item_size, max(alignment, item_alignment)
        return round_up(max(size, 1), alignment), alignment, leaves
    if isinstance(argument, Pointer | TensorMap):
        size = 8 if isinstance(argument, Pointer) else TENSOR_MAP_SIZE
        return size, size, [(0, argument)]
    # The kernels align a complex number to its whole size, where NumPy aligns it only to that of one part.
    return argument.dtype.itemsize, argument.dtype.itemsize, [(0, argument)]


def _encode(tensor_map: TensorMap, base: int) -> bytes:
    """Returns the driver's TMA descriptor for a tensor at address `base`."""
    types = cu.CUtensorMapDataType
    by_size = {1: "UINT8", 2: "UINT16", 4: "TFLOAT32" if tensor_map.rounds_to_tf32 else "UINT32", 8: "UINT64"}
    encoded = call(
        cu.cuTensorMapEncodeTiled,
        getattr(types, f"CU_TENSOR_MAP_DATA_TYPE_{by_size[tensor_map.itemsize]}"),
        len(tensor_map.shape),
        base,
        [cu.cuuint64_t(size) for size in tensor_map.shape],
        [cu.cuuint64_t(stride) for stride in tensor_map.strides],
        [cu.cuuint32_t(size) for size in tensor_map.box],
        [cu.cuuint32_t(1)] * len(tensor_map.shape),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        # The driver numbers the choices of these two enums in ascending order of their bytes.
        cu.CUtensorMapSwizzle((0, 32, 64, 128).index(tensor_map.swizzle)),
        cu.CUtensorMapL2promotion((0, 64, 128, 256).index(tensor_map.l2_promotion)),
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_SIZE)


class ArgumentBlock:
    """A kernel's arguments in host memory, laid out as one C struct.

    The driver copies the arguments at each launch, so one thread can reuse a block for launch after launch. The
    device's context must be current when a block is made or updated.
    """

    def __init__(self, arguments: tuple[Argument, ...], addresses: Sequence[int]) -> None:
        size, _, leaves = _layout(arguments)
        self._storage = ctypes.create_string_buffer(size + TENSOR_MAP_SIZE)
        base = round_up(ctypes.addressof(self._storage), TENSOR_MAP_SIZE)
        self.content = memoryview((ctypes.c_ubyte * size).from_address(base)).cast("B")

        starts, end = [], 0
        for item_size, alignment, _ in map(_layout, arguments):
            starts.append(round_up(end, alignment))
            end = starts[-1] + item_size
        self.starts = starts  # the offset of each argument in the block
        self._table = (ctypes.c_size_t * len(starts))(*(base + start for start in starts))
        self.table = ctypes.addressof(self._table)  # an array of pointers to the arguments, as the driver takes them

        self.patches: list[ArgumentPatch] = []
        for offset, leaf in leaves:
            if isinstance(leaf, Pointer):
                self.patches.append(ArgumentPatch(POINTER, offset, leaf.slot, leaf.offset))
                ctypes.c_size_t.from_address(base + offset).value = addresses[leaf.slot] + leaf.offset
            elif isinstance(leaf, TensorMap):
                self.patches.append(ArgumentPatch(TENSOR_MAP, offset, leaf.base.slot, leaf.base.offset))
                encoded = _encode(leaf, addresses[leaf.base.slot] + leaf.base.offset)
                self.content[offset : offset + TENSOR_MAP_SIZE] = encoded
            elif isinstance(leaf, Scalar):
                self.patches.append(ArgumentPatch(SCALAR, offset, leaf.index, leaf.dtype.itemsize))
            elif isinstance(leaf, np.generic):
                self.content[offset : offset + leaf.itemsize] = leaf.tobytes()
        pointers, maps, scalars = ([each[1:] for each in self.patches if each.kind == kind] for kind in range(3))
        self._pointers = [(ctypes.c_size_t.from_address(base + at), slot, past) for at, slot, past in pointers]
        self._maps = [(as_argument(base + at), slot, past) for at, slot, past in maps]
        self._scalars = [(slice(at, at + size), index) for at, index, size in scalars]
        self.addresses = list(addresses)
        self._replace_address = entry_point("cuTensorMapReplaceAddress")
        self._new_base = ctypes.c_void_p()

    def update(self, addresses: Sequence[int], scalars: Sequence[np.generic]) -> None:
        """Patches in a call's addresses and scalars."""
        # `self.addresses` is empty meanwhile, so that a block left half patched by an interrupt matches no later call.
        previous, self.addresses = self.addresses, []
        for field, slot, offset in self._pointers:
            field.value = addresses[slot] + offset
        for tensor_map, slot, offset in self._maps:
            if not previous or addresses[slot] != previous[slot]:
                self._new_base.value = addresses[slot] + offset
                if status := self._replace_address(tensor_map, self._new_base):
                    check(status)
        for place, index in self._scalars:
            self.content[place] = scalars[index].tobytes()
        self.addresses = list(addresses)
