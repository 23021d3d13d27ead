"""A `BlockSource` says where one array's part of each block lies, and how that part is laid out in a buffer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anygemm.core.axes import OUT
from anygemm.core.encoding import LINES
from anygemm.core.matrix import Matrix
from anygemm.core.problem import COLUMNS, Problem
from anygemm.planning.blocks.blocking import Block, Part
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div


class BlockSource(NamedTuple):
    slot: int
    # The stride in bytes along each axis of the product, unless the array is broadcast along it.
    strides: dict[int, int]
    part: Part
    dtype: DType  # the type of the elements in a buffer
    by_columns: bool = False  # whether a buffer is column-major like the array, so that filling it never transposes

    def start(self, block: Block) -> list[int]:
        """Returns the block's start along this array's own axes. Blocks with the same start share the array's part."""
        return [block.start[axis] for axis in self.strides]

    def offset(self, block: Block) -> int:
        """Returns the bytes from the array's first element to its first element in the block."""
        return sum([block.start[axis] * stride for axis, stride in self.strides.items()])

    def buffered(self, matrix: Matrix, slot: int) -> tuple[Matrix, Matrix]:
        """Places `matrix`, this array's part of a block, in the buffer at `slot`. Returns two matrices.

        The first is the host memory to copy, with its axes in the buffer's order. The second is what kernels use in
        place of `matrix`. Quantised weights are copied as raw bytes, in whole panels.
        """
        if coded := matrix.coded:
            panels = Matrix.dense(matrix.slot, self.dtype, (1, 1, ceil_div(matrix.shape[3], LINES), coded.panel_bytes))
            return replace(panels, offset=matrix.offset), replace(matrix, slot=slot, offset=0)
        host = matrix.distinct().transposed() if self.by_columns else matrix.distinct()
        copy = Matrix.dense(slot, self.dtype, host.shape)
        return host, matrix.read_from(copy.transposed() if self.by_columns else copy)


def sources_of(problem: Problem, operand_types: Sequence[DType]) -> list[BlockSource]:
    """Returns a source for each of `problem.arrays`. The epilogue's operands are buffered in `operand_types`."""
    types = [dtypes.native(matrix.dtype) for matrix in (problem.a, problem.b, problem.out)] + list(operand_types)
    sources: list[BlockSource] = []
    for matrix, axes, dtype in zip(problem.matrices, problem.axes, types, strict=True):
        if matrix.coded:
            line_bytes = matrix.coded.panel_bytes // LINES
            sources.append(
                BlockSource(matrix.slot, {COLUMNS: line_bytes}, Part((COLUMNS,), line_bytes, LINES), dtypes.UINT8)
            )
            continue
        lengths = zip(axes, matrix.shape, matrix.strides, strict=True)
        strides = {axis: stride for axis, size, stride in lengths if stride or not size}
        by_columns = len(sources) != OUT and 0 < abs(matrix.strides[2]) < abs(matrix.strides[3])
        order = (*list(strides)[:-2], axes[3], axes[2]) if by_columns else tuple(strides)
        stack = matrix.distinct().shape[1] if matrix.groups else 1  # every block needs the matrices of all the groups
        sources.append(BlockSource(matrix.slot, strides, Part(order, stack * dtype.itemsize), dtype, by_columns))
    if groups := problem.groups:
        sources.append(BlockSource(groups.ends.slot, {}, Part((), groups.ends.byte_count), groups.ends.dtype))
    return sources
