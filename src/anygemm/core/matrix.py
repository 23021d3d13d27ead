"""`Matrix` describes where the elements of one operand or result lie in memory. It holds no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from anygemm.core.encoding import Coded, Coding, Encoding
from anygemm.core.reduction import Reduction
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, round_up

MAX_ALIGNMENT = 16  # no kernel profits from more, and plans are keyed by it


def alignment_of(*byte_counts: int) -> int:
    """The largest power of two, up to MAX_ALIGNMENT, that divides every argument."""
    return math.gcd(MAX_ALIGNMENT, *byte_counts)


@dataclass(frozen=True)
class Groups:
    """Makes B a stack of matrices: the rows of A from one end to the next meet their own.

    The ends are read on the device and may hold anything, so a kernel clamps each between the end before it and M.
    Rows past the last end count as one more group, and are stored as zeros. Such a product has no batch and no
    epilogue operands.
    """

    count: int  # at least 1
    ends: "Matrix"  # one row of `count` int32 or int64 values
    stride: int  # bytes from one group's matrix to the next
    # A part of such a product leaves rows and groups out.
    rows_skipped: int = 0  # ahead of its first, as the ends count rows
    first: int = 0  # the group whose matrix is the first in the stack
    omitted: int = 0  # groups at the far end

    @property
    def last(self) -> int:
        """Exclusive."""
        return self.count + 1 - self.omitted

    @property
    def matrix_count(self) -> int:
        return min(self.last, self.count) - self.first


class Run(NamedTuple):
    """One of the axes of an array that a matrix's rows, or its columns, count through."""

    size: int
    stride: int


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices, `offset` bytes past the address that a launch is given for `slot`.

    Both tuples run (outer batch, inner batch, row, column). Strides are in bytes and may be negative. A broadcast axis
    and an axis of length 1 have stride 0.
    """

    slot: int
    dtype: DType
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    alignment: int = MAX_ALIGNMENT  # of the first element's address
    offset: int = 0
    conjugate: bool = False  # only ever set on a complex A or B: conjugate it on loading
    encoding: Encoding | None = None  # of an A or B that is packed or quantised
    groups: Groups | None = None  # only B has these
    # The runs of its rows and of its columns, innermost first, if either has several. `strides` are the first runs'.
    scatter: tuple[tuple[Run, ...], tuple[Run, ...]] | None = None
    reduction: Reduction | None = None  # only a result has it. Its columns then have stride 0, and see `records`.
    fits: DType | None = None  # a narrower type that is known to hold its integers, and that a kernel may multiply in

    @classmethod
    def dense(cls, slot: int, dtype: DType, shape: tuple[int, int, int, int], pitch: int = 1) -> "Matrix":
        """Row-major and compact, with each row padded to a multiple of `pitch` bytes."""
        row = round_up(shape[3] * dtype.itemsize, pitch)
        strides = (shape[1] * shape[2] * row, shape[2] * row, row, dtype.itemsize)
        outer, inner, row, column = (stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
        return cls(slot, dtype, shape, (outer, inner, row, column))

    @property
    def steps(self) -> tuple[int, int, int, int]:
        """The strides in elements."""
        outer, inner, row, column = (stride // self.dtype.itemsize for stride in self.strides)
        return outer, inner, row, column

    def runs(self, axis: int) -> tuple[Run, ...]:
        return self.scatter[axis - 2] if self.scatter and axis >= 2 else (Run(self.shape[axis], self.strides[axis]),)

    @property
    def all_runs(self) -> tuple[Run, ...]:
        return self.runs(0) + self.runs(1) + self.runs(2) + self.runs(3)

    @property
    def far_strides(self) -> list[int]:
        """Those of the runs after the first."""
        return [run.stride for runs in self.scatter or () for run in runs[1:]]

    @property
    def coded(self) -> Coded | None:
        return self.encoding if isinstance(self.encoding, Coded) else None

    @property
    def coding(self) -> Coding | None:
        return self.coded.coding if self.coded else None

    def reduced(self, reduction: Reduction) -> "Matrix":
        """A result of this shape and type whose records are compact."""
        records = replace(self, reduction=reduction).records
        strides = Matrix.dense(self.slot, self.dtype, records.shape).strides
        return replace(self, strides=(*strides[:3], 0), reduction=reduction)

    @property
    def records(self) -> "Matrix":
        """All the words that a reduced result stores."""
        assert self.reduction
        words = ceil_div(self.shape[3], self.reduction.width) * self.reduction.words
        shape, strides = (*self.shape[:3], words), (*self.strides[:3], self.dtype.itemsize * (words > 1))
        return replace(self, shape=shape, strides=strides, reduction=None)

    @property
    def is_strided(self) -> bool:
        """Whether it has neither an encoding nor groups. Its rows and columns may still be scattered."""
        return self.encoding is None and self.groups is None

    @property
    def has_loose_elements(self) -> bool:
        """Whether they are unaligned, or in the other byte order."""
        dtype, unit = self.dtype, math.gcd(*self.strides, *self.far_strides)
        return not self.coded and bool(self.alignment % dtype.alignment or unit % dtype.itemsize or not dtype.isnative)

    @property
    def row_major(self) -> bool:
        """Whether neighbours in a row, or in a run of one, are neighbours in memory."""
        return self.shape[3] == 1 or self.strides[3] == self.dtype.itemsize

    @property
    def column_major(self) -> bool:
        return self.shape[2] == 1 or self.strides[2] == self.dtype.itemsize

    @property
    def layout(self) -> str:
        if self.reduction:
            return f"{self.reduction.op}/{self.reduction.width}"
        if self.encoding or self.scatter:
            return str(self.coded.coding) if self.coded else "packed" if self.encoding else "scattered"
        return "row" if self.row_major else "col" if self.column_major else "strided"

    @property
    def line_alignment(self) -> int:
        """The alignment of the start of every row, or of every column if only those are contiguous."""
        contiguous = 2 if self.strides[2] == self.dtype.itemsize != self.strides[3] else 3
        return self.alignment_along(contiguous)

    def alignment_along(self, axis: int) -> int:
        """That of the start of every run along an axis."""
        return alignment_of(self.alignment, *self.strides[:axis], *self.strides[axis + 1 :], *self.far_strides)

    @property
    def has_aligned_rows(self) -> bool:
        """Whether a GPU can copy it in the background: contiguous rows that ascend, each starting on 16 bytes."""
        ascends = self.shape[2] == 1 or self.strides[2] >= self.shape[3] * self.dtype.itemsize
        is_aligned = self.alignment_along(3) == 16 and not self.scatter
        return self.row_major and ascends and is_aligned and all(0 <= stride < 2**40 for stride in self.strides)

    @property
    def byte_count(self) -> int:
        """Of its distinct elements, or of one group's."""
        if self.coded or self.reduction:
            return self.span[1]
        runs = self.all_runs if self.scatter else zip(self.shape, self.strides, strict=True)
        return math.prod((size for size, stride in runs if stride), start=self.dtype.itemsize)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes touched, as a half-open range around the first element."""
        if self.coded:  # only its lines have a stride
            return 0, self.coded.byte_count(max(size if stride else 1 for size, stride in self.all_runs))
        whole = self.records if self.reduction else self.stacked()
        shape, strides = zip(*self.all_runs, strict=True) if self.scatter else (whole.shape, whole.strides)
        return byte_span(shape, strides, self.dtype.itemsize)

    def piece_bytes(self, block: Sequence[int]) -> int:
        """The length of the pieces of memory that a block of this shape lies in."""
        parts = []
        for axis, length in enumerate(block):
            for size, stride in self.runs(axis):
                parts.append((abs(stride), min(size, length)))
                length = ceil_div(length, max(size, 1))
        piece = self.dtype.itemsize
        for stride, size in sorted(parts):
            piece *= size if stride == piece else 1
        return piece

    def stacked(self) -> "Matrix":
        """With its groups, if it has any, as the inner batch axis."""
        if not (groups := self.groups):
            return self
        shape, strides = (1, groups.matrix_count, *self.shape[2:]), (0, groups.stride, *self.strides[2:])
        return replace(self, shape=shape, strides=strides, groups=None)

    def distinct(self) -> "Matrix":
        """What a copy has to hold: every group, and no repeat along a broadcast axis."""
        whole = self.stacked()
        sizes = zip(whole.shape, whole.strides, strict=True)
        return whole.window((0, 0, 0, 0), [size if stride else min(size, 1) for size, stride in sizes])

    def read_from(self, copy: "Matrix") -> "Matrix":
        """The same values, where `copy` holds those of `distinct`."""
        moved = replace(copy, shape=self.shape, conjugate=self.conjugate)
        if not self.groups:
            return moved
        return replace(moved, strides=(0, 0, *copy.strides[2:]), groups=replace(self.groups, stride=copy.strides[1]))

    def transposed(self) -> "Matrix":
        shape, strides = _swap_last(self.shape), _swap_last(self.strides)
        return replace(self, shape=shape, strides=strides, scatter=self.scatter and self.scatter[::-1])

    def window(self, start: Sequence[int], shape: Sequence[int]) -> "Matrix":
        """The part of the given shape whose first element has index `start`. No scattered axis may be cut."""
        assert not self.scatter or tuple(shape[2:]) == self.shape[2:]
        shift = sum(index * stride for index, stride in zip(start, self.strides, strict=True))
        strides: Any = tuple([stride * (size != 1) for size, stride in zip(shape, self.strides, strict=True)])
        return replace(self.shifted(shift), shape=cast(Any, tuple(shape)), strides=strides)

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
