"""How each block sees each of a problem's matrices: in a buffer of its own, or where it lies."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from anygemm.interop.dlpack import host_array
from anygemm.problem.dtypes import DType
from anygemm.problem.problem import Extent, Matrix, alignment_of
from anygemm.problem.views import View
from anygemm.runtimes.runtime import Address, shifted
from anygemm.scaling.blocks import Block, Blocking, Part


@dataclass(frozen=True)
class Source:
    matrix: Matrix
    axes: tuple[int | None, ...]  # the product's axis that each of its own runs along, or None to take it whole
    dtype: DType  # in a buffer
    by_columns: bool  # a buffer holds it column by column

    @classmethod
    def of(cls, matrix: Matrix, axes: tuple[int | None, ...], dtype: DType) -> "Source":
        """A buffer keeps the matrix's own orientation, so that filling it never transposes."""
        return cls(matrix, axes, dtype, 0 < abs(matrix.strides[2]) < abs(matrix.strides[3]))

    @cached_property
    def _moves(self) -> list[tuple[int | None, int]]:
        """The axes and their strides, with None for each that blocks do not move along."""
        matrix = self.matrix
        axes = zip(self.axes, matrix.shape, matrix.strides, strict=True)
        return [(axis if stride or not size else None, stride) for axis, size, stride in axes]

    @cached_property
    def part(self) -> Part:
        axes = [axis for axis, _ in self._moves]
        whole = (
            size for size, (axis, stride) in zip(self.matrix.shape, self._moves, strict=True) if axis is None and stride
        )
        if self.by_columns:
            axes[2:] = axes[3], axes[2]
        return Part(tuple(axis for axis in axes if axis is not None), math.prod(whole, start=self.dtype.itemsize))

    def _shape(self, extent: Extent) -> Any:
        sizes = zip(self.axes, self.matrix.shape, strict=True)
        return tuple(size if axis is None else extent[axis] for axis, size in sizes)

    def buffered(self, slot: int, extent: Extent) -> Matrix:
        """A block in a buffer. What was broadcast still is."""
        shape = self._shape(extent)
        held: Any = tuple(size if stride else 1 for size, stride in zip(shape, self.matrix.strides, strict=True))
        if self.by_columns:
            dense = Matrix.dense(slot, self.dtype, (*held[:2], held[3], held[2])).transposed()
        else:
            dense = Matrix.dense(slot, self.dtype, held)
        return replace(dense, shape=shape, conjugate=self.matrix.conjugate)

    def in_place(self, slot: int, extent: Extent, blocking: Blocking) -> Matrix:
        """Any block of the given extent, at the address that `address` gives."""
        hops = (
            blocking.shape[axis] * stride
            for axis, stride in self._moves
            if axis is not None and blocking.counts[axis] > 1
        )
        window = self.matrix.window((0, 0, 0, 0), self._shape(extent))
        return replace(window, slot=slot, offset=0, alignment=alignment_of(window.alignment, *hops))

    def is_one_run(self, blocking: Blocking) -> bool:
        """Whether a block's bytes lie together."""
        start, end = self.in_place(0, blocking.shape, blocking).span
        return end - start <= self.part.size(blocking.shape)

    def offset(self, block: Block) -> int:
        return sum([block.start[axis] * stride for axis, stride in self._moves if axis is not None])

    def address(self, base: Address, block: Block) -> Address:
        return shifted(base, self.matrix.offset + self.offset(block))

    def on_host(self, base: int, block: Block) -> NDArray[Any]:
        """A block where it lies, as an array whose row-major order is its buffer's."""
        matrix = self.matrix
        sizes = zip(self._shape(block.shape), matrix.strides, strict=True)
        shape = tuple([size if stride or not size else 1 for size, stride in sizes])
        array = host_array(self.address(base, block), View(matrix.dtype, shape, matrix.strides), None)
        return array.mT if self.by_columns else array
