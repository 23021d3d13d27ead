"""Completes a symmetric result by copying each element below the diagonal to its place above the diagonal."""

from dataclasses import dataclass

from llvmlite import ir

from anygemm.generators.cpu.ir.code import CACHE_LINE, Value, concatenate, vector
from anygemm.generators.cpu.launch import Routine

_BAND = 16  # the rows that are read together, so that each column of them is one contiguous store


@dataclass(frozen=True)
class Mirror(Routine):
    """Generates the mirroring of rows [top, bottom) and columns [left, right) of the matrix at `origin`.

    The entry takes (origin, row_stride, column_stride, top, bottom, left, right).
    """

    itemsize: int
    is_row_major: bool

    def define(self, module: ir.Module) -> None:
        element = vector(ir.IntType(8 * min(self.itemsize, 8)), max(self.itemsize // 8, 1))
        with self.entry(module, "origin row_stride column_stride top bottom left right") as code:
            origin, row_stride, column_stride, top, bottom, left, right = code.arguments

            def place(row: Value, column: Value) -> Value:
                return origin.pointer() + (row * row_stride + column * column_stride)

            with code.loop(top, bottom, _BAND) as first:
                last = (first + _BAND).at_most(bottom)
                # In a row-major matrix, each column of a whole band that is left of the diagonal is gathered and stored
                # as one vector. The columns from `ragged` on are copied element by element.
                ragged = (last - first).equals(_BAND * self.is_row_major).select(first.at_most(right), left)
                with code.loop(left, ragged) as column:
                    # The target row that is written 8 iterations later is prefetched.
                    for offset in range(0, _BAND * self.itemsize + 1, CACHE_LINE):
                        (place(column + 8, first) + offset).prefetch()
                    pieces = [place(first + row, column).load(element) for row in range(_BAND)]
                    place(column, first).store(concatenate(pieces))
                with (
                    code.loop(ragged, last.at_most(right)) as column,
                    code.loop(first.at_least(column + 1), last) as row,
                ):
                    place(column, row).store(place(row, column).load(element))
