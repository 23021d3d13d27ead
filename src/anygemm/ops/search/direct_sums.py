"""The metrics that a product computes directly, in an algebra other than the ordinary one (see `core/algebra.py`).

    measure      the product gives
    Manhattan    the sum of |x - y|
    Chebyshev    the maximum of |x - y|
    Euclidean    the sum of (x - y)^2. It is slower than the quick form, but its error is a share of the distance.
    Hamming      the count of differing bits, or else of common ones, from which the rows' own counts give that
    Jaccard      the count of common bits

For bools, the ordinary product counts the common bits.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from anygemm.core import rewrite
from anygemm.core.algebra import ORDINARY, Algebra
from anygemm.core.matrix import Matrix
from anygemm.core.measures import BIT_MEASURES
from anygemm.core.problem import Problem
from anygemm.core.reduction import LARGEST_KEY
from anygemm.epilogue.builder import Symbol
from anygemm.ops.search.preparing import spread, with_epilogue
from anygemm.planning.program import Program
from anygemm.support.dtypes import BOOL, FLOAT32, INT32, DType

_OF_DIFFERENCES = {
    "manhattan": Algebra("absolute_difference"),
    "chebyshev": Algebra("absolute_difference", "maximum"),
    "euclidean": Algebra("squared_difference"),
}


def outline(program: Program, problem: Problem, measure: str, real: DType) -> Problem:
    """Returns the problem with the algebra and the accumulator of this measure."""
    if measure not in BIT_MEASURES:
        return replace(problem, algebra=_OF_DIFFERENCES[measure], accumulator=real, operands=())
    differs = measure == "hamming" and not program.runtime.device.has_quick_common_bits
    algebra = ORDINARY if problem.a.dtype == BOOL else Algebra("differing_bits" if differs else "common_bits")
    return replace(problem, algebra=algebra, accumulator=INT32, operands=())


def add_sums(
    program: Program, problem: Problem, measure: str, real: DType, finish: Callable[[Symbol], Symbol]
) -> Problem:
    """Adds any steps that the product needs. Returns the product, whose epilogue is `finish` of each pair's sum.

    That sum is the distance itself, or for a Euclidean distance its square. A Hamming distance is an int32, and the
    others have the type `real`.
    """
    problem = outline(program, problem, measure, real)
    if measure not in BIT_MEASURES or problem.algebra.pair == "differing_bits":
        return with_epilogue(problem, problem.accumulator, finish)

    def from_common_bits(common: Symbol, x: Symbol, y: Symbol) -> Symbol:
        build, either = common.build, x + y - common
        if measure == "hamming":
            return finish(either - common)
        return finish(build.cast(either - common, real) / build.cast(build.apply("maximum", either, 1), real))

    counts = (_add_bit_counts(program, rows) for rows in (problem.a, problem.b.transposed()))
    return with_epilogue(replace(problem, operands=spread(problem, *counts)), INT32, from_common_bits)


def lower_bound(total: Symbol, measure: str, depth: int) -> Symbol:
    """Returns a float32 lower bound on a pair's measure, given its sum of `depth` terms.

    A key's own margin covers the rounding of a bit metric. Another sum may have gained half an ulp in each addition,
    and a few in each term. A sum that overflowed is still known to be at least LARGEST_KEY.
    """
    build = total.build
    if measure not in BIT_MEASURES:
        error = 2.0 ** (depth + 4).bit_length() * float(np.finfo(total.dtype).eps) / 2
        total = build.apply("minimum", total, LARGEST_KEY) * (
            max(1 - error, 0.0) / (2 if measure == "euclidean" else 1)
        )
    return build.cast(total, FLOAT32)


def _add_bit_counts(program: Program, rows: Matrix) -> Matrix:
    """Adds a launch that counts the bits that are set in each row, and returns the counts as one row."""
    counts = program.workspace.matrix(INT32, (1, 1, 1, rows.shape[2]), pitch=16)
    algebra = ORDINARY if rows.dtype == BOOL else Algebra("common_bits")
    program.emit_auxiliary(replace(rewrite.squares(rows, counts), algebra=algebra))
    return counts
