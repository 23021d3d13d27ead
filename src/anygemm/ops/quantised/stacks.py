"""Builds and takes apart *stacks*: the quantised weights (E, N, K) of the experts of a mixture-of-experts layer.

core/encoding.py gives the layout, and defines the terms line and panel.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anygemm.core.encoding import LINES, Coded
from anygemm.ops.quantised import layout
from anygemm.ops.quantised.either_library import Values, library_of, zeros
from anygemm.ops.quantised.encoded import Encoded, require
from anygemm.support import dtypes


class Content(NamedTuple):
    """The packed bytes of a matrix or of a stack, as a NumPy array or a tensor of uint8."""

    memory: Values
    coded: Coded
    shape: tuple[int, ...]

    @classmethod
    def of(cls, encoded: Encoded | Sequence[Encoded], like: Values) -> "Content":
        """Packs a matrix, or a list of experts, whose bands are on the device of `like`."""
        if isinstance(encoded, Encoded):
            return cls(*layout.packed(encoded, like), encoded.shape)
        return stacked((cls.of(each, like) for each in encoded), len(encoded))

    def matrices(self) -> list["Content"]:
        """Returns a view of each expert of a stack. A lone matrix gives a list of itself."""
        if len(self.shape) == 2:
            return [self]
        count, n, k = self.shape
        rows = self.memory.reshape(count, layout.expert_stride(self.coded, n, k))
        return [Content(row[: layout.byte_count(self.coded, n, k)], self.coded, (n, k)) for row in rows]

    def decoded(self) -> Values:
        """Returns the weights in float32."""
        if len(self.shape) == 2:
            return layout.read(self.memory, self.coded, *self.shape)
        weights = zeros(self.memory, self.shape, dtypes.FLOAT32)
        for number, expert in enumerate(self.matrices()):
            weights[number] = expert.decoded()
        return weights


def stacked(experts: Iterable[Content], count: int) -> Content:
    """Copies `count` matrices into a stack, one at a time. Raises ValueError unless they are stored alike."""
    require(count, "a stack must have at least one expert")
    for number, (memory, coded, shape) in enumerate(experts):
        if not number:
            whole = (count, *shape)
            stack = Content(zeros(memory, (layout.total_bytes(coded, whole),), dtypes.UINT8), coded, whole)
            targets = stack.matrices()
        require(
            (coded, shape) == targets[0][1:],
            f"expert {number} differs from expert 0 in its shape, its format or the order of its groups",
        )
        targets[number].memory[:] = memory
    return stack


def split(encoded: Encoded, shape: Sequence[int]) -> Encoded | list[Encoded]:
    """Cuts a matrix into the experts of a stack of this shape. For the shape of a matrix, returns the matrix."""
    if len(shape) == 2:
        return encoded
    count, n, k = shape

    def expert(first: int) -> Encoded:
        return encoded._replace(shape=(n, k), band=lambda at: encoded.band(slice(first + at.start, first + at.stop)))

    return [expert(number * n) for number in range(count)]


def joined(first: Content, second: Content, is_interleaved: bool = False) -> Content:
    """Joins two matrices, or each expert of two stacks, along N. With `is_interleaved`, their lines alternate.

    Raises ValueError unless the two have the same shape and are stored alike.
    """
    require(first[1:] == second[1:], "the two halves differ in their shapes or their formats")
    if len(first.shape) == 3:
        pairs = zip(first.matrices(), second.matrices(), strict=True)
        return stacked((joined(*pair, is_interleaved) for pair in pairs), first.shape[0])
    library, coded, (n, k) = library_of(first.memory), first.coded, first.shape
    lists = first.memory[coded.byte_count(n) :]
    require((lists == second.memory[coded.byte_count(n) :]).all(), "the two halves have their groups in other orders")
    memory = zeros(first.memory, (layout.byte_count(coded, 2 * n, k),), dtypes.UINT8)
    memory[coded.byte_count(2 * n) :] = lists
    target = layout.blocks_of(memory, coded, 2 * n)
    for half, source in enumerate(layout.blocks_of(each.memory, coded, n) for each in (first, second)):
        if not (is_interleaved or n % LINES):
            target[half * n // LINES :][: len(source)] = source
            continue
        lines = library.arange(n, device=memory.device)
        moved = 2 * lines + half if is_interleaved else lines + half * n
        for given, wanted in zip(layout.by_lines(source, coded), layout.by_lines(target, coded), strict=True):
            wanted[moved // LINES, moved % LINES] = given[lines // LINES, lines % LINES]
    return Content(memory, coded, (2 * n, k))
