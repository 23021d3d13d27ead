"""The normalised problem: all that a kernel family needs to know about a call, and nothing that it must re-check."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from anygemm.core.features import Feature
from anygemm.core.matrix import Groups, Matrix
from anygemm.epilogue.expression import Expression
from anygemm.support.dtypes import DType

Precision = Literal["ieee", "split", "tf32", "int8"]

MARKED_SIDE = 128

OUTER, INNER, ROWS, COLUMNS, DEPTH = AXES = range(5)  # of a product: two of its batch, and M, N and K
A_AXES, B_AXES, RESULT_AXES = (OUTER, INNER, ROWS, DEPTH), (OUTER, INNER, DEPTH, COLUMNS), (OUTER, INNER, ROWS, COLUMNS)
Extent = tuple[int, ...]  # a number for each of AXES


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
    # An int32 for each square of the result, MARKED_SIDE wide. Where it is 0, nothing is stored.
    marks: Matrix | None = None

    @functools.cached_property
    def features(self) -> list[Feature]:
        groups = self.groups
        present = {
            Feature.GROUPS: groups,
            Feature.SOME_GROUPS: groups and (groups.rows_skipped or groups.first or groups.omitted),
            Feature.ENCODED_A: self.a.encoding,
            Feature.PANELS: self.b.encoding and not self.b.coded,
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
        """The same product of other matrices. The caller says whether B is still the transpose of A."""
        return replace(self, a=a, b=b, out=out, operands=operands, is_gram=is_gram)
