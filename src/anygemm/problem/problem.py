"""The normalised problem: all that a kernel family needs to know about a call, and nothing that it must re-check."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from anygemm.problem.dtypes import DType
from anygemm.problem.expression import Expression

Precision = Literal["ieee", "split", "tf32"]

MAX_ALIGNMENT = 16  # no kernel profits from more, and plans are keyed by it


def alignment_of(*byte_counts: int) -> int:
    """The largest power of two, up to MAX_ALIGNMENT, that divides every argument."""
    return math.gcd(MAX_ALIGNMENT, *byte_counts)


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices, `offset` bytes past the address that a launch is given for `slot`.

    Both tuples run (outer batch, inner batch, row, column). Strides are in bytes and may be negative. A broadcast axis
    and an axis of length 1 have stride 0. On a GPU the type is in native byte order and every element is aligned.
    """

    slot: int
    dtype: DType
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    alignment: int = MAX_ALIGNMENT  # of the first element's address
    offset: int = 0
    conjugate: bool = False  # only ever set on a complex A or B: conjugate it on loading
    packing: object = None  # set on a B from `pack` that strides cannot describe; its family knows what it means

    @classmethod
    def dense(cls, slot: int, dtype: DType, shape: tuple[int, int, int, int], pitch: int = 1) -> "Matrix":
        """Row-major and compact, with each row padded to a multiple of `pitch` bytes."""
        row = -(-shape[3] * dtype.itemsize // pitch) * pitch
        strides = (shape[1] * shape[2] * row, shape[2] * row, row, dtype.itemsize)
        outer, inner, row, column = (stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
        return cls(slot, dtype, shape, (outer, inner, row, column))

    @property
    def steps(self) -> tuple[int, int, int, int]:
        """The strides in elements."""
        outer, inner, row, column = (stride // self.dtype.itemsize for stride in self.strides)
        return outer, inner, row, column

    @property
    def row_major(self) -> bool:
        """Whether neighbours in a row are neighbours in memory."""
        return self.shape[3] == 1 or self.strides[3] == self.dtype.itemsize

    @property
    def column_major(self) -> bool:
        return self.shape[2] == 1 or self.strides[2] == self.dtype.itemsize

    @property
    def line_alignment(self) -> int:
        """The alignment of the start of every row, or of every column if only those are contiguous."""
        contiguous = 2 if self.strides[2] == self.dtype.itemsize != self.strides[3] else 3
        return alignment_of(self.alignment, *(stride for axis, stride in enumerate(self.strides) if axis != contiguous))

    @property
    def span(self) -> tuple[int, int]:
        """The bytes touched, as a half-open range around the first element."""
        return byte_span(self.shape, self.strides, self.dtype.itemsize)

    def transposed(self) -> "Matrix":
        shape, strides = _swap_last(self.shape), _swap_last(self.strides)
        return Matrix(self.slot, self.dtype, shape, strides, self.alignment, self.offset, self.conjugate, self.packing)

    def window(self, start: tuple[int, int, int, int], shape: tuple[int, int, int, int]) -> "Matrix":
        """The part of the given shape whose first element has index `start`."""
        shift = sum(index * stride for index, stride in zip(start, self.strides, strict=True))
        outer, inner, row, column = (stride * (size != 1) for size, stride in zip(shape, self.strides, strict=True))
        return replace(self.shifted(shift), shape=shape, strides=(outer, inner, row, column))

    def shifted(self, byte_count: int) -> "Matrix":
        return replace(self, offset=self.offset + byte_count, alignment=alignment_of(self.alignment, byte_count))


def _swap_last(axes: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    return axes[0], axes[1], axes[3], axes[2]


def byte_span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The bytes that a strided array touches, as a half-open range around its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + itemsize


@dataclass(frozen=True)
class Groups:
    """Makes a product grouped: the rows of A from one end to the next meet their own B.

    The ends are read on the device and may hold anything, so a kernel clamps each between the end before it and M.
    Rows past the last end are stored as zeros. A grouped problem has no batch and no epilogue operands.
    """

    count: int
    ends: Matrix  # one row of `count` int32 or int64 values
    b_stride: int  # bytes from one group's B to the next


@dataclass(frozen=True)
class Problem:
    """out = epilogue(a @ b), with the products summed in `accumulator`.

    The result is never empty, but K may be 0. A, B and the result may each have any type; A and B are converted to the
    accumulator's kind as they are read. `out` overlaps nothing, except that an operand may be exactly `out`: read an
    element of the operands before storing that element, and keep no partial sums in `out` if there are operands.
    """

    a: Matrix  # M x K
    b: Matrix  # K x N
    out: Matrix  # M x N, and row-major if it is contiguous either way, unless B is packed or the product is grouped
    accumulator: DType  # a working type other than bool
    epilogue: Expression
    operands: tuple[Matrix, ...] = ()  # what the epilogue reads, each broadcast to M x N
    precision: Precision = "ieee"
    # Each element's bits may then depend on K and the types, but not on M, N, the batch, strides or thread count.
    batch_invariant: bool = False
    groups: Groups | None = None

    @property
    def batch(self) -> tuple[int, int]:
        return self.out.shape[:2]

    @property
    def batch_count(self) -> int:
        return self.out.shape[0] * self.out.shape[1]

    @property
    def m(self) -> int:
        return self.out.shape[2]

    @property
    def n(self) -> int:
        return self.out.shape[3]

    @property
    def k(self) -> int:
        return self.a.shape[3]

    @property
    def flops(self) -> int:
        return 2 * self.batch_count * self.m * self.n * self.k

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.a, self.b, self.out, *self.operands)

    @property
    def needs_wide_index(self) -> bool:
        """Whether some size, or some byte's distance from a first element, is past what 32 signed bits hold."""
        grouped = self.groups.count * abs(self.groups.b_stride) if self.groups else 0
        reach = max(max(matrix.span[1] - matrix.span[0], *matrix.shape) for matrix in self.matrices)
        return reach + grouped >= 2**31

    def transposed(self) -> "Problem":
        """The same work as out.T = b.T @ a.T."""
        a, b, out, *operands = (matrix.transposed() for matrix in self.matrices)
        return replace(self, a=b, b=a, out=out, operands=tuple(operands))

    def storing_sums(self, sums: Matrix) -> "Problem":
        """Stores its sums as they are, with no epilogue."""
        return replace(self, out=sums, epilogue=Expression.plain(self.accumulator), operands=())

    def resuming(self, sums: Matrix) -> "Problem":
        """Adds earlier sums to its own, ahead of the epilogue."""
        if not self.epilogue.reads_sum:
            return self
        return replace(self, epilogue=self.epilogue.resuming(len(self.operands)), operands=(*self.operands, sums))
