"""Packs a whole B ahead of time for the CPU, on behalf of `anygemm.pack`, and unpacks it again."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.core.encoding import Panels
from anygemm.generators.cpu.families.blocked import tile_shapes
from anygemm.generators.cpu.ir.code import CACHE_LINE, padded
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.loops.blocking import DEPTH_UNIT
from anygemm.generators.cpu.microkernels.arithmetic import for_types
from anygemm.support import dtypes
from anygemm.support.memory import aligned_zeros
from anygemm.support.sizes import ceil_div, round_up

_LEAST_SIDE = 16  # the least K and N for panels: a smaller matrix would be mostly padding


class Weights(NamedTuple):
    """A packed B."""

    memory: NDArray[Any]
    strides: tuple[int, ...]  # B's strides in bytes; `Panels` says what they mean if there are panels
    panels: Panels | None  # None if B is stored with contiguous columns instead


def lay_out(b: NDArray[Any], isa: InstructionSet) -> Weights:
    """Copies B into the panels that the micro-kernel reads when A has the same type.

    If the micro-kernel would need B in a wider type, or B is very small, B keeps its type and gets contiguous columns
    instead, which `cpu.dot` reads.
    """
    dtype, (*batch, k, n) = dtypes.native(b.dtype), b.shape
    arithmetic = for_types(dtype, dtype, dtypes.working(dtypes.INT32 if dtype == dtypes.BOOL else dtype), isa)[0]
    is_read_as_it_is = dtype == arithmetic.b or (dtype.kind == "u" and dtype.itemsize == arithmetic.b.itemsize)
    if not is_read_as_it_is or min(k, n) < _LEAST_SIDE:
        # Long columns are padded, so that they do not compete for cache sets. Short ones are left compact.
        pitch = padded(k * dtype.itemsize) // dtype.itemsize if k >= 4 * CACHE_LINE else k
        columns = aligned_zeros((*batch, n, pitch), dtype)
        columns[..., :k] = b.mT
        return Weights(columns, columns.mT.strides, None)

    lanes, group, widths = arithmetic.lanes(isa), arithmetic.group, list(tile_shapes(isa, arithmetic))
    width = lanes * min(max(ceil_div(n, lanes), widths[0]), widths[-1])
    # K is padded to whole AMX tiles, or else to the 4 rows that a packer may read as one word.
    depth = round_up(k, DEPTH_UNIT if group > 1 else 4)
    panels = aligned_zeros((*batch, ceil_div(n, width), depth // group, width, group), dtype)
    for number, first in enumerate(range(0, n, width)):
        for member in range(group):
            part = b[..., member::group, first : first + width]
            panels[..., number, : part.shape[-2], : part.shape[-1], member] = part
    if arithmetic.flips_b:
        panels.view(np.uint8)[...] ^= 0x80
    strides = (*panels.strides[:-4], width * dtype.itemsize, depth * dtype.itemsize)
    return Weights(panels, strides, Panels(width, group, arithmetic.flips_b))


def read_back(memory: Any, panels: Any, k: int, n: int) -> NDArray[Any]:
    """Undoes `lay_out` for one K x N matrix, and returns it row-major."""
    if not panels:
        return np.ascontiguousarray(memory[:, :k].T)
    b = memory.transpose(1, 3, 0, 2).reshape(-1, len(memory) * panels.width)[:k, :n]
    return (b.view(np.uint8) ^ 0x80).view(b.dtype) if panels.flipped else np.ascontiguousarray(b)
