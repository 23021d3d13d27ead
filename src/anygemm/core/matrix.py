"""`Matrix` describes where the elements of one operand or result lie in memory. It holds no data.

Most matrices need only a type, a shape and strides. These optional fields describe the others:

    encoding     the elements are packed or quantised: see `core/encoding.py`
    groups       B, or a bias, is a stack of matrices, each for its own range of A's rows: see `Groups`
    picks        A's rows are taken from an array in the order that a list gives
    gate         the result holds one value for each pair of its columns: see `core/gate.py`
    scatter      the rows or the columns are several axes of an array, as in an einsum: see `Run`
    reduction    the result holds a summary of each row in place of its elements: see `core/reduction.py`
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from anygemm.core.encoding import Coded, Coding, Encoding
from anygemm.core.gate import Gate
from anygemm.core.reduction import Reduction
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, round_up

MAX_ALIGNMENT = 16  # in bytes. No kernel gains from more, and each distinct alignment needs a plan of its own.


def alignment_of(*byte_counts: int) -> int:
    """Returns the largest power of two, up to MAX_ALIGNMENT, that divides every argument."""
    return math.gcd(MAX_ALIGNMENT, *byte_counts)


@dataclass(frozen=True)
class Groups:
    """Describes a grouped product, in which B is a stack of matrices and A's rows are divided into consecutive groups.

    Group g is the rows from `ends[g - 1]` (or 0) up to `ends[g]`, and is multiplied by matrix g of the stack. The ends
    are read on the device and may hold anything, so a kernel clamps each between the end before it and M. Rows past the
    last end count as one extra group, whose results are stored as zeros.

    A grouped product has no batch. An operand of its epilogue may have the same groups as B, with a stride of its own.
    For the extra group, such an operand reads as zeros.
    """

    count: int  # the number of groups, without the extra one; at least 1
    ends: "Matrix"  # one row of `count` int32 or int64 values
    stride: int  # the bytes from one group's matrix to the next
    # Whether the ends and the stack were complete before the previous launch began, as they are for the second product
    # of a layer of experts. A kernel may then read them while that launch still runs.
    is_settled: bool = False
    # `rows_skipped`, `first` and `omitted` are 0 unless the problem is only a part of a grouped product.
    rows_skipped: int = 0  # the rows that precede this part. A kernel subtracts this number from each end.
    first: int = 0  # the first group of this part, whose matrix is the one at B's address
    omitted: int = 0  # the groups that follow this part, including the extra one

    @property
    def last(self) -> int:
        """One more than the number of this part's last group. The extra group has the number `count`."""
        return self.count + 1 - self.omitted

    @property
    def matrix_count(self) -> int:
        """The number of B's matrices that this part reads."""
        return min(self.last, self.count) - self.first


class Run(NamedTuple):
    """One of the array axes that together make up a matrix's rows, or its columns.

    A *scattered* matrix has several runs for its rows or its columns. With the runs (4, 8) and (3, 100), for example,
    there are 12 rows, and row i starts `i % 4 * 8 + i // 4 * 100` bytes after the first.
    """

    size: int
    stride: int


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices that starts `offset` bytes past the address in `slot`. `core/slots.py` explains slots.

    The axes of `shape` and `strides` are (outer batch, inner batch, row, column). Strides are in bytes and may be
    negative. A broadcast axis and an axis of length 1 have stride 0.
    """

    slot: int
    dtype: DType
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    alignment: int = MAX_ALIGNMENT  # a number of bytes that divides the first element's address
    offset: int = 0
    conjugate: bool = False  # whether elements are conjugated as they are loaded; set only on a complex A or B
    encoding: Encoding | None = None  # set on an A or B that is packed or quantised
    groups: Groups | None = None  # set only on B, or on an operand of the epilogue
    # Set only on A. It is one row of int32, and row i of the matrix is row `picks[i]` of the array. Kernels trust it.
    picks: "Matrix | None" = None
    gate: Gate | None = None  # set only on a result, whose `shape` is then that before the gate: see `gated`
    # The runs of the rows and the runs of the columns, innermost first, if either has several. `strides` then holds the
    # strides of the innermost runs.
    scatter: tuple[tuple[Run, ...], tuple[Run, ...]] | None = None
    # Set only on a result. `shape` is then the shape before the reduction, the column stride is 0, and `records`
    # describes what is stored.
    reduction: Reduction | None = None
    # A narrower integer type that is known to hold every element. A kernel may multiply in that type.
    fits: DType | None = None

    @classmethod
    def dense(cls, slot: int, dtype: DType, shape: tuple[int, int, int, int], pitch: int = 1) -> "Matrix":
        """Returns a contiguous, row-major matrix, with each row padded to a multiple of `pitch` bytes."""
        row = round_up(shape[3] * dtype.itemsize, pitch)
        strides = (shape[1] * shape[2] * row, shape[2] * row, row, dtype.itemsize)
        outer, inner, row, column = (stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
        return cls(slot, dtype, shape, (outer, inner, row, column))

    @property
    def steps(self) -> tuple[int, int, int, int]:
        """The strides, counted in elements and not in bytes."""
        outer, inner, row, column = (stride // self.dtype.itemsize for stride in self.strides)
        return outer, inner, row, column

    def runs(self, axis: int) -> tuple[Run, ...]:
        """Returns the runs of one of the four axes, innermost first. An axis that is not scattered has one run."""
        return self.scatter[axis - 2] if self.scatter and axis >= 2 else (Run(self.shape[axis], self.strides[axis]),)

    @property
    def all_runs(self) -> tuple[Run, ...]:
        return self.runs(0) + self.runs(1) + self.runs(2) + self.runs(3)

    @property
    def outer_run_strides(self) -> list[int]:
        """The strides of a scattered matrix's outer runs, which are the strides that `strides` leaves out."""
        return [run.stride for runs in self.scatter or () for run in runs[1:]]

    @property
    def coded(self) -> Coded | None:
        """The encoding, if the matrix holds quantised weights. Otherwise None."""
        return self.encoding if isinstance(self.encoding, Coded) else None

    @property
    def coding(self) -> Coding | None:
        return self.coded.coding if self.coded else None

    def reduced(self, reduction: Reduction) -> "Matrix":
        """Returns a reduced result of this shape and type, whose records are contiguous."""
        records = replace(self, reduction=reduction).records
        strides = Matrix.dense(self.slot, self.dtype, records.shape).strides
        return replace(self, strides=(*strides[:3], 0), reduction=reduction)

    @property
    def records(self) -> "Matrix":
        """A plain matrix of the words that a reduced result stores. Each row holds its records end to end."""
        assert self.reduction
        words = ceil_div(self.shape[3], self.reduction.width) * self.reduction.words
        shape, strides = (*self.shape[:3], words), (*self.strides[:3], self.dtype.itemsize * (words > 1))
        return replace(self, shape=shape, strides=strides, reduction=None)

    @property
    def gated(self) -> "Matrix":
        """A plain matrix of the values that a result stores. If it has a gate, they have half as many columns."""
        return replace(self, shape=(*self.shape[:3], self.shape[3] // 2), gate=None) if self.gate else self

    @property
    def is_strided(self) -> bool:
        """Whether the matrix has neither an encoding nor groups. Its rows and columns may still be scattered."""
        return self.encoding is None and self.groups is None

    @property
    def has_loose_elements(self) -> bool:
        """Whether the elements are unaligned, or are not in the host's byte order."""
        dtype, unit = self.dtype, math.gcd(*self.strides, *self.outer_run_strides)
        return not self.coded and bool(self.alignment % dtype.alignment or unit % dtype.itemsize or not dtype.isnative)

    @property
    def row_major(self) -> bool:
        """Whether each row is contiguous. If the columns are scattered, only their innermost run need be."""
        return self.shape[3] == 1 or self.strides[3] == self.dtype.itemsize

    @property
    def column_major(self) -> bool:
        return self.shape[2] == 1 or self.strides[2] == self.dtype.itemsize

    @property
    def layout(self) -> str:
        """A short name for the layout, for `str(plan)` and for the keys of the tuning file."""
        if self.reduction:
            return f"{self.reduction.op}/{self.reduction.width}"
        if self.encoding or self.scatter:
            return str(self.coded.coding) if self.coded else "packed" if self.encoding else "scattered"
        return "row" if self.row_major else "col" if self.column_major else "strided"

    @property
    def line_alignment(self) -> int:
        """The alignment of the start of every row, or of every column if only the columns are contiguous."""
        contiguous = 2 if self.strides[2] == self.dtype.itemsize != self.strides[3] else 3
        return self.alignment_along(contiguous)

    def alignment_along(self, axis: int) -> int:
        """Returns the alignment of the start of every run along an axis. For axis 3, those are the rows' starts."""
        return alignment_of(self.alignment, *self.strides[:axis], *self.strides[axis + 1 :], *self.outer_run_strides)

    @property
    def has_aligned_rows(self) -> bool:
        """Whether a GPU can copy the matrix asynchronously, with cp.async or TMA.

        The rows must be contiguous, lie at ascending addresses without overlap, and start on multiples of 16 bytes. TMA
        also needs every stride to be below 2^40.
        """
        ascends = self.shape[2] == 1 or self.strides[2] >= self.shape[3] * self.dtype.itemsize
        is_aligned = self.alignment_along(3) == 16 and not self.scatter
        return self.row_major and ascends and is_aligned and all(0 <= stride < 2**40 for stride in self.strides)

    @property
    def byte_count(self) -> int:
        """The bytes in the distinct elements: a broadcast axis counts once. With groups, only one matrix counts."""
        if self.coded or self.reduction:
            return replace(self, groups=None).span[1] if self.groups else self.span[1]
        runs = self.all_runs if self.scatter else zip(self.shape, self.strides, strict=True)
        return math.prod((size for size, stride in runs if stride), start=self.dtype.itemsize)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that the matrix touches, as a half-open range of offsets from its first element."""
        whole = self.records if self.reduction else self.stacked().gated
        if self.coded:  # quantised weights have no stride along K, so `max` finds the number of lines
            lines = max(size if stride else 1 for size, stride in zip(self.shape[2:], self.strides[2:], strict=True))
            return 0, (whole.shape[1] - 1) * whole.strides[1] + self.coded.byte_count(lines)
        shape, strides = zip(*self.all_runs, strict=True) if self.scatter else (whole.shape, whole.strides)
        return byte_span(shape, strides, self.dtype.itemsize)

    def piece_bytes(self, block: Sequence[int]) -> int:
        """Returns the length of the contiguous pieces of memory that a block with the shape `block` consists of."""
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
        """Returns the matrix with its groups, if it has any, as the inner batch axis."""
        if not (groups := self.groups):
            return self
        shape, strides = (1, groups.matrix_count, *self.shape[2:]), (0, groups.stride, *self.strides[2:])
        return replace(self, shape=shape, strides=strides, groups=None)

    def distinct(self) -> "Matrix":
        """Returns what a copy must hold: every group's matrix, and only one index of each broadcast axis."""
        whole = self.stacked()
        sizes = zip(whole.shape, whole.strides, strict=True)
        return whole.window((0, 0, 0, 0), [size if stride else min(size, 1) for size, stride in sizes])

    def read_from(self, copy: "Matrix") -> "Matrix":
        """Returns a matrix with the same shape and values that reads `copy`, which is a copy of `self.distinct()`."""
        moved = replace(copy, shape=self.shape, conjugate=self.conjugate)
        if not self.groups:
            return moved
        return replace(moved, strides=(0, 0, *copy.strides[2:]), groups=replace(self.groups, stride=copy.strides[1]))

    def transposed(self) -> "Matrix":
        shape, strides = _swap_last(self.shape), _swap_last(self.strides)
        turned: dict[str, Any] = {"shape": shape, "strides": strides, "scatter": self.scatter and self.scatter[::-1]}
        return Matrix(**vars(self) | turned)  # planning does this often, and `replace` is slower

    def window(self, start: Sequence[int], shape: Sequence[int]) -> "Matrix":
        """Returns the part with this shape whose first element has the index `start`. No scattered axis may be cut."""
        assert not self.scatter or tuple(shape[2:]) == self.shape[2:]
        shift = sum(index * stride for index, stride in zip(start, self.strides, strict=True))
        strides: Any = tuple([stride * (size != 1) for size, stride in zip(shape, self.strides, strict=True)])
        return replace(self.shifted(shift), shape=cast(Any, tuple(shape)), strides=strides)

    def shifted(self, byte_count: int) -> "Matrix":
        return replace(self, offset=self.offset + byte_count, alignment=alignment_of(self.alignment, byte_count))


def _swap_last(axes: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    return axes[0], axes[1], axes[3], axes[2]


def byte_span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Returns the bytes that a strided array touches, as a half-open range of offsets from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + itemsize
