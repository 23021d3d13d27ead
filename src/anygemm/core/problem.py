"""The normalised problem: all that a kernel family needs to know about a call, and nothing that it must re-check."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

from anygemm.core.encoding import Coded, Coding
from anygemm.core.features import Feature
from anygemm.core.reduction import Reduction
from anygemm.epilogue.expression import Expression
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, round_up

Precision = Literal["ieee", "split", "tf32", "int8"]

MAX_ALIGNMENT = 16  # no kernel profits from more, and plans are keyed by it
MARKED_SIDE = 128

OUTER, INNER, ROWS, COLUMNS, DEPTH = AXES = range(5)  # of a product: two of its batch, and M, N and K
A_AXES, B_AXES, RESULT_AXES = (OUTER, INNER, ROWS, DEPTH), (OUTER, INNER, DEPTH, COLUMNS), (OUTER, INNER, ROWS, COLUMNS)
Extent = tuple[int, ...]  # a number for each of AXES


def alignment_of(*byte_counts: int) -> int:
    """The largest power of two, up to MAX_ALIGNMENT, that divides every argument."""
    return math.gcd(MAX_ALIGNMENT, *byte_counts)


@dataclass(frozen=True)
class Panels:
    """How `pack` lays a B out for the CPU: in panels of its own type, padded with zeros in both directions.

    The matrix's strides are then averages, which hold for the first column of a panel and the first row of a group.
    """

    width: int  # columns in a panel
    group: int  # rows that are interleaved
    flipped: bool  # the top bit of each byte is inverted
    # Quantised weights are in panels too, on any device. The matrix then has A's type: a kernel may round them to that.
    coded: Coded | None = None

    def of_any_size(self) -> "Panels":
        """Only what generated code depends on."""
        return replace(self, coded=self.coded and Coded(self.coded.coding, 0))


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
    panels: Panels | None = None  # only B has these two
    groups: Groups | None = None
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
        return self.panels.coded if self.panels else None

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
        """Whether strides alone lead to every element."""
        return self.panels is None and self.groups is None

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
        if self.panels or self.scatter:
            return str(self.coded.coding) if self.coded else "packed" if self.panels else "scattered"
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
        others = self.alignment, self.offset, self.conjugate, self.panels, self.groups
        return Matrix(
            self.slot, self.dtype, shape, strides, *others, self.scatter and self.scatter[::-1], fits=self.fits
        )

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


@dataclass(frozen=True)
class Problem:
    """out = epilogue(a @ b), with the products summed in `accumulator`.

    The result is never empty, but K may be 0. A, B and the result may each have any type; A and B are converted to the
    accumulator's kind as they are read. `out` overlaps nothing, except that an operand may be exactly `out`: read an
    element of the operands before storing that element, and keep no partial sums in `out` if there are operands.
    """

    a: Matrix  # M x K
    b: Matrix  # K x N
    out: Matrix  # M x N, and row-major if it is contiguous either way, unless B has panels or groups
    accumulator: DType  # a working type other than bool
    epilogue: Expression
    operands: tuple[Matrix, ...] = ()  # what the epilogue reads, each broadcast to M x N
    precision: Precision = "ieee"
    # Each element's bits may then depend on K and the types, but not on M, N, the batch, strides or thread count.
    batch_invariant: bool = False
    is_gram: bool = False  # B holds the values of A, transposed
    is_contraction: bool = False  # it never runs without a plan, so no rule need fix the order of its sums
    # An int32 for each square of the result, MARKED_SIDE wide. Where it is 0, nothing is stored. No rewrite keeps it.
    marks: Matrix | None = None

    @functools.cached_property
    def features(self) -> list[Feature]:
        groups = self.groups
        present = {
            Feature.GROUPS: groups,
            Feature.SOME_GROUPS: groups and (groups.rows_skipped or groups.first or groups.omitted),
            Feature.PANELS: self.b.panels and not self.b.coded,
            Feature.CODES: self.b.coded,
            Feature.REDUCTION: self.out.reduction,
            Feature.MARKS: self.marks,
            Feature.SCATTER: self.is_scattered,
            Feature.BATCH_INVARIANCE: self.batch_invariant and self.k,  # with no sums, there is no order to keep
            Feature.NO_DEPTH: self.k == 0,
            Feature.COMPLEX: "c" in [each.dtype.kind for each in self.matrices + self.epilogue.nodes],
            Feature.SYMMETRY: self.is_symmetric,
            Feature.LOOSE_ELEMENTS: any(matrix.has_loose_elements for matrix in self.arrays),
        }
        return [feature for feature, is_present in present.items() if is_present]

    @property
    def is_scattered(self) -> bool:
        return any(matrix.scatter for matrix in self.matrices)

    @property
    def is_symmetric(self) -> bool:
        """Whether the result is. A kernel then mirrors one triangle, or adds both in the very same order."""
        return self.is_gram and not self.operands

    @property
    def groups(self) -> Groups | None:
        return self.b.groups

    @property
    def sizes(self) -> Extent:
        return (*self.out.shape, self.a.shape[3])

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
    def axes(self) -> tuple[tuple[int, ...], ...]:
        """For each of `matrices`, those of the product that its own run along."""
        return (A_AXES, B_AXES, *[RESULT_AXES] * (1 + len(self.operands)))

    @property
    def arrays(self) -> tuple[Matrix, ...]:
        """All that a kernel reads or writes: the matrices, and the ends of any groups."""
        return (*self.matrices, self.b.groups.ends) if self.b.groups else self.matrices

    @property
    def needs_wide_index(self) -> bool:
        """Whether some size, or some byte's distance from a first element, is past what 32 signed bits hold."""
        last_group = abs(self.groups.stride) if self.groups else 0  # that of the rows past the last end
        reach = max(max(matrix.span[1] - matrix.span[0], *matrix.shape) for matrix in self.matrices)
        return reach + last_group >= 2**31

    @property
    def summary(self) -> str:
        sizes, layouts = f"{self.batch_count} x {self.m}x{self.n}x{self.k}", f"{self.a.layout},{self.b.layout}"
        return f"problem: {sizes}, {layouts}{' to scattered' * bool(self.out.scatter)}, summed in {self.accumulator}"

    def with_matrices(self, a: Matrix, b: Matrix, out: Matrix, *operands: Matrix, is_gram: bool = False) -> "Problem":
        options = self.precision, self.batch_invariant, is_gram, self.is_contraction
        return Problem(a, b, out, self.accumulator, self.epilogue, operands, *options)
