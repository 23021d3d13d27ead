"""The heap in which a search keeps a query's best rows so far."""

import numpy as np

from anygemm.core.reduction import NO_COLUMN
from anygemm.generators.cpu.ir.code import F64, I64, Code, Operand, Value

_ITEM = 16  # the bytes in an item: a measure and a column's number, both as float64


class NeighbourHeap:
    """Generates operations on a binary max-heap of (value, column) items in memory, whose root is the worst item.

    An empty place holds NaN, which ranks after every number. Ties go to the lower column.
    """

    def __init__(self, sift: Code, address: Value, length: Value) -> None:
        self._sift, self._address, self._length, self.code = sift, address, length, address.code

    @staticmethod
    def precedes(item: tuple[Value, Value], other: tuple[Value, Value]) -> Value:
        (value, column), (rival, rival_column) = item, other
        ties = value.equals(rival) | (value.differs(value) & rival.differs(rival))
        return (value < rival) | (rival.differs(rival) & value.equals(value)) | (ties & (column < rival_column))

    @classmethod
    def define_sift(cls, code: Code) -> None:
        """Emits a function of (address, length, value, column) that puts an item at the root and sifts it down."""
        address, length, *bits = code.arguments
        heap, hole = cls(code, address, length), code.variable(0)
        item = bits[0].cast("bitcast", F64), bits[1].cast("bitcast", F64)
        with code.repeat() as only_while:
            left = 2 * hole.get() + 1
            only_while(left < length)
            right = (left + 1).at_most(length - 1)
            child = cls.precedes(heap[left], heap[right]).select(right, left)
            only_while(cls.precedes(item, heap[child]))
            heap[hole.get()] = heap[child]
            hole.set(child)
        heap[hole.get()] = item

    def __getitem__(self, at: Operand) -> tuple[Value, Value]:
        return (self._address + at * _ITEM).load(F64), (self._address + (at * _ITEM + 8)).load(F64)

    def __setitem__(self, at: Operand, item: tuple[Value, Value]) -> None:
        (self._address + at * _ITEM).store(item[0])
        (self._address + (at * _ITEM + 8)).store(item[1])

    def clear(self) -> None:
        with self.code.loop(0, self._length) as at:
            self[at] = self.code.constant(np.nan, F64), self.code.constant(NO_COLUMN, F64)

    def offer(self, value: Value, column: Value) -> None:
        """Replaces the worst item with this one, if this one is better."""
        with self.code.when(self.precedes(item := (value, column.cast("sitofp", F64)), self[0])):
            self._replace_worst(item, self._length)

    def sort(self) -> None:
        """Heapsorts the items, which leaves the best one first."""
        with self.code.loop(1, self._length) as done:
            last, self[self._length - done] = self[self._length - done], self[0]
            self._replace_worst(last, self._length - done)

    def unsort(self) -> None:
        """Turns a sorted list back into a heap by reversing it: a descending list is a max-heap."""
        with self.code.loop(0, self._length // 2) as at:
            self[at], self[self._length - 1 - at] = self[self._length - 1 - at], self[at]

    def _replace_worst(self, item: tuple[Value, Value], length: Value) -> None:
        self.code.call(self._sift, self._address, length, *(each.cast("bitcast", I64) for each in item))
