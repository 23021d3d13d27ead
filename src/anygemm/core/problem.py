"""A `Problem` is one batched matrix product, in the form in which kernel families receive it.

It holds all that a family needs to know about a call: sizes, types, layouts and the *epilogue*, which is the
elementwise function that is applied to each sum before it is stored. The call's arguments have already been checked, so
a family need not check them again. A problem holds no addresses, so one plan serves any arrays that are laid out alike.
"""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from anygemm.core.algebra import ORDINARY, Algebra
from anygemm.core.features import Feature
from anygemm.core.matrix import Groups, Matrix
from anygemm.core.norm import Norm
from anygemm.epilogue.expression import Expression
from anygemm.support.dtypes import DType

# How a kernel may multiply floats. "ieee" is ordinary arithmetic. "split" allows several products in a narrower type
# that together are about as accurate. "tf32" allows float32 to be rounded to TF32. "int8" and "fp8" allow A to be
# rounded to those types when B is quantised.
Precision = Literal["ieee", "split", "tf32", "int8", "fp8"]
QUANTISED_PRECISIONS = ("int8", "fp8")


def plain_precision(precision: Precision) -> Precision:
    """Returns the precision that applies if B is not quantised."""
    return "ieee" if precision in QUANTISED_PRECISIONS else precision


MARKED_SIDE = 128  # the rows, and the columns, of the result that one element of `Problem.marks` stands for

OUTER, INNER, ROWS, COLUMNS, DEPTH = AXES = range(5)  # a product's axes: two batch axes, then M, N and K
A_AXES, B_AXES, RESULT_AXES = (OUTER, INNER, ROWS, DEPTH), (OUTER, INNER, DEPTH, COLUMNS), (OUTER, INNER, ROWS, COLUMNS)
Extent = tuple[int, ...]  # a size or an index for each of AXES


@dataclass(frozen=True)
class Problem:
    """out = epilogue(a @ b), with the products summed in the type `accumulator`.

    The result is never empty, but K may be 0. Copies and elementwise functions are expressed that way, as an epilogue
    with nothing to sum. A, B and the result may each have any type. A kernel converts A and B to the accumulator's kind
    of number as it reads them.

    `out` overlaps no other array, except that one of `operands` may be exactly `out`. A kernel must therefore read an
    element of the operands before it stores that element, and must keep no partial sums in `out` if there are operands.
    """

    a: Matrix  # M x K
    b: Matrix  # K x N
    out: Matrix  # M x N. Normalisation makes it row-major where it can: see `rewrite.upright`.
    accumulator: DType  # at least 32 bits wide, and never bool: see `dtypes.working`
    epilogue: Expression
    operands: tuple[Matrix, ...] = ()  # the arrays that the epilogue reads, such as a bias, each broadcast to M x N
    precision: Precision = "ieee"
    # If this is set, the bits of each result may depend on K and the types, but not on M, N, the batch, the strides or
    # the number of threads.
    batch_invariant: bool = False
    is_gram: bool = False  # whether B is known to be A transposed, as in x @ x.T
    # Whether the problem comes from an einsum. A small matmul on the CPU must sum in a fixed order, so as to match the
    # same call run without a plan. An einsum always has a plan, so it may sum in any order.
    is_contraction: bool = False
    # An int32 for each square of MARKED_SIDE x MARKED_SIDE results. A square whose mark is 0 is not stored.
    marks: Matrix | None = None
    # If this is set, all the products along the inner batch axis share A and B, and product g sums only the range of K
    # from `depth_ends[g - 1]` up to `depth_ends[g]`. The ends are clamped as those of `Groups` are. This is the
    # gradient of a grouped product's weights. It is never cut into windows.
    depth_ends: Matrix | None = None
    algebra: Algebra = ORDINARY  # how elements are paired, and how their terms are folded
    # If this is set, the first operand is an uninitialised row of float32, which the kernel fills with the sum of the
    # squares of each column of B before the epilogue reads it. That saves a search a second pass over B.
    fills_squares: bool = False
    # If this is set, the last operand is a second result with the type and layout of `out`. No epilogue reads it, and
    # the kernel stores this expression there.
    second_epilogue: Expression | None = None
    # The arrays that hold B's columns side by side, if there are several, as for a layer's queries, keys and values.
    # `b` then has all their columns but the first one's address, and is never cut into windows.
    b_parts: tuple[Matrix, ...] = ()
    norm: Norm | None = None
    # A reduced matrix, in which the kernel also stores the records of `out`, from its values as they are stored.
    records: Matrix | None = None

    @functools.cached_property
    def features(self) -> list[Feature]:
        """The features that a kernel family must implement in order to take this problem."""
        groups, algebra = self.groups, self.algebra
        present = {
            Feature.GROUPS: groups,
            Feature.SOME_GROUPS: groups and (groups.rows_skipped or groups.first or groups.omitted),
            Feature.GROUPS_OF_K: self.depth_ends,
            Feature.PICKS: self.a.picks,
            Feature.GATE: self.out.gate,
            Feature.PARTS: self.b_parts,
            Feature.SECOND_RESULT: self.second_epilogue,
            Feature.NORM: self.norm,
            Feature.RECORDS: self.records,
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
            Feature.ALGEBRA: algebra and algebra.pair != "common_bits" and not algebra.modulus,
            Feature.COMMON_BITS: algebra.pair == "common_bits",
            Feature.MODULUS: algebra.modulus,
            Feature.SQUARES: self.fills_squares,
            Feature.LOOSE_ELEMENTS: any(matrix.has_loose_elements for matrix in self.arrays),
        }
        return [feature for feature, is_present in present.items() if is_present]

    @property
    def is_scattered(self) -> bool:
        return any(matrix.scatter for matrix in self.matrices)

    @property
    def is_symmetric(self) -> bool:
        """Whether the result must be exactly symmetric.

        A kernel then computes one triangle and mirrors it, or sums both triangles in exactly the same order.
        """
        return self.is_gram and not self.operands

    @property
    def groups(self) -> Groups | None:
        return self.b.groups or self.a.groups  # A has them only where a kernel has transposed the problem for itself

    @property
    def ends(self) -> Matrix | None:
        """The ends of the groups of rows, or of the groups of K, if the problem has either."""
        return self.groups.ends if self.groups else self.depth_ends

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
        """For each of `matrices`, the axes of the product that its own four axes correspond to."""
        return (A_AXES, B_AXES, *[RESULT_AXES] * (1 + len(self.operands)))

    @property
    def arrays(self) -> tuple[Matrix, ...]:
        """`matrices`, followed by the ends of the groups if there are any."""
        return (*self.matrices, self.ends) if self.ends else self.matrices

    @property
    def needs_wide_index(self) -> bool:
        """Whether some size, or some offset in bytes within a matrix, is too large for a signed 32-bit integer."""
        last_group = abs(self.groups.stride) if self.groups else 0  # allows for the extra group, past the last end
        reach = max(max(matrix.span[1] - matrix.span[0], *matrix.shape) for matrix in self.matrices)
        return reach + last_group >= 2**31

    @property
    def summary(self) -> str:
        sizes, layouts = f"{self.batch_count} x {self.m}x{self.n}x{self.k}", f"{self.a.layout},{self.b.layout}"
        sums = f"{self.algebra} in {self.accumulator}" if self.algebra else f"summed in {self.accumulator}"
        return f"problem: {sizes}, {layouts}{' to scattered' * bool(self.out.scatter)}, {sums}"

    def with_matrices(self, a: Matrix, b: Matrix, out: Matrix, *operands: Matrix, is_gram: bool = False) -> "Problem":
        """Returns the same problem with other matrices. The caller says whether B is still A transposed."""
        return replace(self, a=a, b=b, out=out, operands=operands, is_gram=is_gram)
