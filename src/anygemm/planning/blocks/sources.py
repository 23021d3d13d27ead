"""How the blocks of a product see each of its arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anygemm.core.encoding import LINES
from anygemm.core.matrix import Matrix
from anygemm.core.problem import COLUMNS, Problem
from anygemm.planning.blocks.blocking import Block, Part
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

RESULT = 2  # its place among a problem's arrays


class BlockSource(NamedTuple):
    slot: int
    strides: dict[int, int]  # along each of the product's axes that it is not broadcast along
    part: Part
    dtype: DType  # in a buffer
    by_columns: bool = False  # a buffer keeps the matrix's own orientation, so that filling it never transposes

    def start(self, block: Block) -> list[int]:
        return [block.start[axis] for axis in self.strides]

    def offset(self, block: Block) -> int:
        return sum([block.start[axis] * stride for axis, stride in self.strides.items()])

    def buffered(self, matrix: Matrix, slot: int) -> tuple[Matrix, Matrix]:
        """What to copy of a block's matrix, in the order of a buffer, and the matrix as it is then read there."""
        if coded := matrix.coded:
            panels = Matrix.dense(matrix.slot, self.dtype, (1, 1, ceil_div(matrix.shape[3], LINES), coded.panel_bytes))
            return replace(panels, offset=matrix.offset), replace(matrix, slot=slot, offset=0)
        host = matrix.distinct().transposed() if self.by_columns else matrix.distinct()
        copy = Matrix.dense(slot, self.dtype, host.shape)
        return host, matrix.read_from(copy.transposed() if self.by_columns else copy)


def sources_of(problem: Problem, operand_types: Sequence[DType]) -> list[BlockSource]:
    """One for each of `problem.arrays`."""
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
        by_columns = len(sources) != RESULT and 0 < abs(matrix.strides[2]) < abs(matrix.strides[3])
        order = (*list(strides)[:-2], axes[3], axes[2]) if by_columns else tuple(strides)
        stack = matrix.distinct().shape[1] if matrix.groups else 1  # every block takes all of the groups
        sources.append(BlockSource(matrix.slot, strides, Part(order, stack * dtype.itemsize), dtype, by_columns))
    if groups := problem.groups:
        sources.append(BlockSource(groups.ends.slot, {}, Part((), groups.ends.byte_count), groups.ends.dtype))
    return sources
