"""An `Algebra` says how a product pairs an element of A with one of B, and how it folds those *terms* along K:

    sum[i, j] = fold(pair(a[i, 0], b[0, j]), pair(a[i, 1], b[1, j]), ...)

    product          pair                              fold
    ordinary         multiply                          add
    min-plus         add                               minimum
    Manhattan        absolute_difference               add
    Euclidean        squared_difference                add
    Chebyshev        absolute_difference               maximum
    Hamming          differing_bits, a count of them   add

The folded value is called the *sum* whatever the fold is. An algebra gives its arithmetic as expressions, so a kernel
prints it with the code that prints epilogues, and knows nothing of any particular algebra.
"""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from anygemm.epilogue.builder import Builder, Symbol
from anygemm.epilogue.expression import Expression
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

Pair = Literal[
    "multiply",
    "add",
    "minimum",
    "maximum",
    "absolute_difference",
    "squared_difference",
    "common_bits",
    "differing_bits",
]
Fold = Literal["add", "minimum", "maximum"]


class Algebra(NamedTuple):
    pair: Pair = "multiply"
    fold: Fold = "add"
    # For a semiring of integers, the type whose range the terms keep to. It may be narrower than the accumulator.
    integers: DType | None = None
    # If this is not 0, sums are reduced modulo it. No kernel takes such a product: see `ops/wide/modular.py`.
    modulus: int = 0
    # Whether the operands are known to hold no special values, which allows a quicker step. Plain floats give no term
    # that is NaN. Plain integers, which only min-plus has, are not negative.
    has_plain_operands: bool = False

    def __bool__(self) -> bool:
        """Whether this is any algebra but the ordinary one."""
        return self != ORDINARY

    def __str__(self) -> str:
        return f"modulo {self.modulus}" if self.modulus else f"{self.fold} of {self.pair}"

    @property
    def counts_bits(self) -> bool:
        """Whether the elements are bytes of packed bits. A kernel may then pair whole words of them at once."""
        return self.pair in ("common_bits", "differing_bits")

    @property
    def pads_with_zeros(self) -> bool:
        """Whether two zeros make a term that changes no sum.

        If not, the fold is a minimum or a maximum, which ignores repeats. K may then be padded with any of its terms.
        """
        return self.fold == "add" or self.pair == "absolute_difference"

    def identity(self, accumulator: DType) -> float:
        """Returns the sum of no terms."""
        if self.pads_with_zeros:
            return 0
        lowest, highest = limits_of(self.integers) if dtypes.is_exact(accumulator) else (-math.inf, math.inf)
        return highest if self.fold == "minimum" else lowest

    def step(self, accumulator: DType) -> Expression:
        """Returns the expression that folds one more term into the sum. Its operands are the elements of A and B."""
        return _step(self, accumulator)

    def merge(self, accumulator: DType) -> Expression:
        """Returns the expression that folds two partial sums. The second of them is its operand."""
        build = Builder(dtypes.FLOAT32, {})
        total, other = build.node("sum", accumulator), build.node("operand", accumulator, detail=0)
        return build.pruned(self.merged(total, other))

    def merged(self, total: Symbol, other: Symbol) -> Symbol:
        folded = total.build.apply(self.fold, total, other)
        return reduced_once(folded, self.modulus) if self.modulus else folded


ORDINARY = Algebra()


def limits_of(integers: DType | None) -> tuple[int, int]:
    """Returns the least and the greatest value of an integer type, or of bool."""
    assert integers is not None
    return (0, 1) if integers == dtypes.BOOL else (np.iinfo(integers).min, np.iinfo(integers).max)


def reduced_once(value: Symbol, modulus: int) -> Symbol:
    """Returns an unsigned value below 2 * modulus, modulo that. Subtracting from one that is too small wraps around."""
    return value.build.apply("minimum", value, value - modulus)


@functools.lru_cache(maxsize=256)
def _step(algebra: Algebra, accumulator: DType) -> Expression:
    build = Builder(dtypes.FLOAT32, {})
    total, a, b = build.node("sum", accumulator), *(build.node("operand", accumulator, detail=at) for at in (0, 1))
    if algebra.pair == "squared_difference":
        value = build.node("multiply_add", accumulator, a - b, a - b, total)
    elif not algebra.has_plain_operands:
        value = algebra.merged(total, _term(algebra, a, b))
    elif dtypes.is_exact(accumulator):  # two integers that are not negative cannot overflow an unsigned sum
        unsigned = np.dtype(f"u{accumulator.itemsize}")
        value = build.cast(
            build.apply("minimum", *(build.cast(each, unsigned) for each in (total, a + b))), accumulator
        )
    else:
        value = _without_nan(algebra.fold, total, _without_nan(algebra.pair, a, b))
    return build.pruned(value)


def _without_nan(op: str, x: Symbol, y: Symbol) -> Symbol:
    """Applies an operation to floats that are not NaN. A minimum or a maximum is then one instruction on x86."""
    if op not in ("minimum", "maximum"):
        return x.build.apply(op, x, y)
    return x.build.where(x.build.apply("less", *((x, y) if op == "minimum" else (y, x))), x, y)


def _term(algebra: Algebra, a: Symbol, b: Symbol) -> Symbol:
    build = a.build
    if algebra.counts_bits:
        bits = build.apply("bitwise_and" if algebra.pair == "common_bits" else "bitwise_xor", a, b)
        return build.node("bit_count", bits.dtype, bits)
    if algebra.pair == "absolute_difference":
        return build.apply("absolute", a - b)
    if algebra.integers is not None and algebra.pair == "add":
        return _saturating_sum(algebra, a, b)
    term = build.apply(algebra.pair, a, b)
    if algebra.integers in dtypes.INTEGERS and algebra.pair == "multiply":  # it wraps, as in NumPy
        return build.astype(term, algebra.integers)
    return term


def _saturating_sum(algebra: Algebra, a: Symbol, b: Symbol) -> Symbol:
    """Adds two integers within their type's limits. If the type is signed, the identity plus anything is itself."""
    build, (lowest, highest) = a.build, limits_of(algebra.integers)
    if not lowest:
        return a + build.apply("minimum", b, build.apply("subtract", highest, a))
    least = build.apply("subtract", lowest, build.apply("minimum", a, 0))
    most = build.apply("subtract", highest, build.apply("maximum", a, 0))
    term, identity = a + build.apply("minimum", build.apply("maximum", b, least), most), algebra.identity(a.dtype)
    return build.where(build.apply("equal", a, identity) + build.apply("equal", b, identity), identity, term)
