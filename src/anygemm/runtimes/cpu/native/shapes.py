"""Generates the code that checks a small product's shapes and reduces them to batch sizes, M, N, K and strides.

This is the counterpart of `core/normalise.py`, for products that run without a plan. The code leaves any unusual or
invalid call to Python.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anygemm.core.slots import A_SLOT, B_SLOT, FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.generators.cpu.families.unplanned import PLACE_BYTES, Kind, Lie, Sizes
from anygemm.generators.cpu.ir.code import WORD, Code, Record, Value
from anygemm.generators.cpu.launch import Place
from anygemm.generators.cpu.loops import small
from anygemm.runtimes.cpu.native.arrays import AXIS_BYTES, HOST, WRITABLE, Described, axes_of

MOST_ARRAYS = 32  # a call with more arrays, counting a, b and out, is left to Python
# The longest axis that is accepted. As K and N are further limited to `small.MOST_SIDE`, the product of all five sizes
# of an accepted call fits in a signed 64-bit integer.
_MOST_SIZE = 1 << 15
_AXES = ("outer", "inner", "row", "column")


def kind_of(key: bytes) -> Kind:
    """Returns the `Kind` that `Shapes.write_key` wrote into a general key."""
    _, streams_b, is_transposed, *words = struct.unpack(f"{len(key) // WORD}q", key)
    return Kind(bool(streams_b), bool(is_transposed), tuple(words[2::3]))


def _axis(array: Record, from_end: Value | int, is_there: Value | None = None) -> tuple[Value, Value]:
    """Returns the size and stride of the axis that lies `from_end` places before the array's last.

    The size is 1 if the array has no such axis, or if `is_there` is false. An axis of size 1 has stride 0.
    """
    index = array.dimensions - 1 - from_end
    address = axes_of(array) + index.at_least(0) * AXIS_BYTES
    size = ((index >= 0) if is_there is None else (index >= 0) & is_there).select(address.load(), 1)
    return size, size.equals(1).select(0, (address + WORD).load())


class Shapes:
    """Generates the checks of a call's shapes, and a `Place` for each of its arrays."""

    def __init__(self, described: Value, count: Value, require: Callable[[Value], None]) -> None:
        """Generates the checks and the places for `count` arrays.

        `described` points to the address of each array's `Described`. `require` generates an exit to Python, which is
        taken unless its condition holds.
        """
        self.code: Code = described.code
        self._described, self._count, self._require = described, count, require
        self.places = self.code.room(MOST_ARRAYS * PLACE_BYTES)
        with self.code.loop(0, count) as slot:
            require(self._array(slot).device.equals(HOST) | self._array(slot).library.equals(0))
        self.sizes = self._read_factors()
        self._result = self.sizes[:4]  # the result's shape, before any folding or transposing
        self._read_operands()
        self._fold()
        self._orient()

    def _array(self, slot: Value | int) -> Record:
        return Record((self._described + slot * WORD).load(), Described)

    def _place(self, slot: Value | int) -> Record:
        return Record(self.places + slot * PLACE_BYTES, Place)

    def _set_place(self, slot: Value | int, *strides: Value) -> None:
        self._place(slot).update(slot=slot, offset=0, **dict(zip(_AXES, strides, strict=True)))

    @contextmanager
    def _inputs(self) -> Iterator[Value]:
        """Generates a loop over every slot but that of `out`."""
        with self.code.loop(0, self._count) as slot, self.code.when(slot.differs(OUT_SLOT)):
            yield slot

    def _read_factors(self) -> Sizes:
        """Checks the shapes of A and B by the rules of `numpy.matmul`, sets their places, and returns the sizes."""
        a, b = self._array(A_SLOT), self._array(B_SLOT)
        most = a.dimensions.at_least(b.dimensions)
        self._require((a.dimensions > 0) & (b.dimensions > 0) & (most <= 4))
        self._has_rows, self._has_columns = a.dimensions > 1, b.dimensions > 1
        # This says which of _AXES the result has. It lacks rows if A is a vector, and columns if B is one.
        self._has_axis = [most > 3, most > 2, self._has_rows, self._has_columns]
        a_axes = [_axis(a, from_end) for from_end in (3, 2, 1, 0)]
        b_axes = [_axis(b, 3), _axis(b, 2), _axis(b, self._has_columns.select(1, 0)), _axis(b, 0, self._has_columns)]
        batch = []
        for (a_size, _), (b_size, _) in zip(a_axes[:2], b_axes[:2], strict=True):
            self._require(a_size.equals(b_size) | a_size.equals(1) | b_size.equals(1))
            batch.append(a_size.equals(1).select(b_size, a_size))
        sizes = Sizes(batch[0], batch[1], a_axes[2][0], b_axes[3][0], a_axes[3][0])
        self._require(sizes.k.equals(b_axes[2][0]))
        for size in sizes:
            self._require(size <= _MOST_SIZE)
        self._set_place(A_SLOT, *(stride for _, stride in a_axes))
        self._set_place(B_SLOT, *(stride for _, stride in b_axes))
        return sizes

    def _read_operands(self) -> None:
        """Checks `out` and the epilogue's operands against the result's shape, and sets their places.

        An operand must broadcast to the result. `out`, if it is given, must be writable and laid out as a new result
        would be.
        """
        self.rank, positions = self.code.integer(0), list[Value]()
        for is_there in reversed(self._has_axis):
            positions.insert(0, self.rank)
            self.rank += is_there.select(1, 0)
        with self.code.loop(OUT_SLOT, self._count) as slot:
            array = self._array(slot)
            self._require(array.dimensions <= self.rank)
            axes = [_axis(array, *where) for where in zip(positions, self._has_axis, strict=True)]
            is_dense, pitch = array.dimensions.equals(self.rank) & array.flags.equals(WRITABLE), array.itemsize
            for (size, stride), whole in zip(reversed(axes), reversed(self._result), strict=True):
                self._require(size.equals(whole) | size.equals(1))
                is_dense &= size.equals(whole) & (stride.equals(pitch) | size.equals(1))
                pitch *= whole
            self._require(is_dense | slot.differs(OUT_SLOT) | array.itemsize.equals(0))
            self._set_place(slot, *(stride for _, stride in axes))

    def _fold(self) -> None:
        """Merges the inner batch axis into M, if all products along that axis have the same B.

        In every other input, the rows must continue from one product to the next at the same stride.
        """
        outer, inner, m, n, k = self.sizes
        folds = self.code.variable(self._place(B_SLOT).inner.equals(0) & (inner > 1))
        with self._inputs() as slot:
            place = self._place(slot)
            folds.set(folds.get() & (slot.equals(B_SLOT) | m.equals(1) | place.inner.equals(place.row * m)))
        with self.code.when(folds.get() & m.equals(1)), self._inputs() as slot, self.code.when(slot.differs(B_SLOT)):
            self._place(slot).update(row=self._place(slot).inner)
        self.sizes = Sizes(outer, folds.get().select(1, inner), folds.get().select(m * inner, m), n, k)

    def _orient(self) -> None:
        """Checks that the product is small, and transposes it if B is a long vector, so that the vector becomes A."""
        outer, inner, m, n, k = self.sizes
        self._is_transposed = small.has_long_vector(m, n, k) & (m > 1)
        a, b = self._place(A_SLOT), self._place(B_SLOT)
        # If A or B is broadcast along a batch axis, a plan might fold that axis into N or M. A vector would then become
        # a matrix, whose sums are added in another order, so such a call is left to the planner.
        is_shared = [(outer > 1) & place.outer.equals(0) | (inner > 1) & place.inner.equals(0) for place in (a, b)]
        may_lose_vector = ((m < 2) | (n < 2)) & (is_shared[0] | is_shared[1])
        self._require(small.is_small(outer * inner, m, n, k) & may_lose_vector.equals(0))
        with self.code.when(self._is_transposed), self._inputs() as slot:
            place = self._place(slot)
            place.update(row=place.column, column=place.row)
        self.sizes = Sizes(outer, inner, self._is_transposed.select(n, m), self._is_transposed.select(m, n), k)
        self._require(self.sizes.n <= small.MOST_SIDE)
        b_slot = self._is_transposed.select(A_SLOT, B_SLOT)
        is_in_rows = self._place(b_slot).column.equals(self._array(b_slot).itemsize)
        self.streams_b = small.streams_b(*self.sizes[2:], is_in_rows)

    def write_key(self, start: Value) -> Value:
        """Writes a general key from its second word on, and returns the address of the key's end.

        The words are `Kind.streams_b` and `Kind.is_transposed`, and then each array's library, element type and `Lie`.
        """
        start.store(self.streams_b.select(1, 0))
        (start + WORD).store(self._is_transposed.select(1, 0))
        with self.code.loop(0, self._count) as slot:
            array, place = self._array(slot), self._place(slot)
            other = (slot < FIRST_OPERAND_SLOT).select(
                place.row.equals(array.itemsize).select(Lie.IN_COLUMNS, Lie.STRIDED),
                place.column.equals(0).select(Lie.CONSTANT, Lie.STRIDED),
            )
            lie = (place.column.equals(array.itemsize) | slot.equals(OUT_SLOT)).select(Lie.IN_ROWS, other)
            for position, word in enumerate((array.library, array.element, lie)):
                (start + (2 + 3 * slot + position) * WORD).store(word)
        return start + (2 + 3 * self._count) * WORD

    def place_result(self, itemsize: Value) -> None:
        """Sets the `Place` of the result, which is contiguous and row-major."""
        _, inner, m, n, _ = self.sizes
        self._set_place(OUT_SLOT, inner * m * n * itemsize, m * n * itemsize, n * itemsize, itemsize)

    def result_sizes(self) -> Value:
        """Writes the result's `rank` sizes to the stack, and returns their address."""
        end = first = self.code.room(len(self._result) * WORD)
        for is_there, size in zip(self._has_axis, self._result, strict=True):
            end.store(size)
            end += is_there.select(WORD, 0)
        return first
