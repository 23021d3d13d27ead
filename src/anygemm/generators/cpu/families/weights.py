"""Lays a whole B out ahead of time, for `pack`."""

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

_LEAST_SIDE = 16  # of a matrix in panels: a smaller one would be mostly padding


class Weights(NamedTuple):
    memory: NDArray[Any]
    strides: tuple[int, ...]
    panels: Panels | None


def lay_out(b: NDArray[Any], isa: InstructionSet) -> Weights:
    """In the panels that the micro-kernel reads for an A of the same type.

    A type that would have to be widened for that keeps its size and gets contiguous columns, which `cpu.dot` reads.
    """
    dtype, (*batch, k, n) = dtypes.native(b.dtype), b.shape
    arithmetic = for_types(dtype, dtype, dtypes.working(dtypes.INT32 if dtype == dtypes.BOOL else dtype), isa)[0]
    is_read_as_it_is = dtype == arithmetic.b or (dtype.kind == "u" and dtype.itemsize == arithmetic.b.itemsize)
    if not is_read_as_it_is or min(k, n) < _LEAST_SIDE:
        pitch = padded(k * dtype.itemsize) // dtype.itemsize if k >= 4 * CACHE_LINE else k
        columns = aligned_zeros((*batch, n, pitch), dtype)
        columns[..., :k] = b.mT
        return Weights(columns, columns.mT.strides, None)

    lanes, group, widths = arithmetic.lanes(isa), arithmetic.group, list(tile_shapes(isa, arithmetic))
    width = lanes * min(max(ceil_div(n, lanes), widths[0]), widths[-1])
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
    """The matrix that was laid out, row-major."""
    if not panels:
        return np.ascontiguousarray(memory[:, :k].T)
    b = memory.transpose(1, 3, 0, 2).reshape(-1, len(memory) * panels.width)[:k, :n]
    return (b.view(np.uint8) ^ 0x80).view(b.dtype) if panels.flipped else np.ascontiguousarray(b)
