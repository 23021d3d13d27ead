"""The rules for which products count as small, and for the order in which their sums are added.

A small product runs without a plan until it has been repeated often enough to repay the planning. Its bits must not
change when it gets a plan, so both routes follow one rule: K is a single block, and is summed term by term unless an
operand is a vector.

The functions of sizes accept either Python numbers or values in generated code, which is why they use `&` and `|`.
"""

from typing import Any, Literal

from anygemm.core.problem import Problem
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.microkernels.arithmetic import candidates
from anygemm.support import dtypes

# The kinds of micro-kernel. All but "outer" need the rows of A to be contiguous, and read B in place.
Style = Literal["outer", "dot", "axpy", "decoding"]

# The largest K of a small product, and the largest N that runs without a plan. It is odd, so that a kernel that is made
# for this size cannot assume whole vectors.
MOST_SIDE = 257
MOST_WORK = 1 << 24  # the most multiply-adds in a small product
_SHALLOW = 16  # up to this K, even a product with a vector is summed term by term


def has_long_vector(m: Any, n: Any, k: Any) -> Any:
    """Whether A is one row or B is one column, and K is too deep to be summed term by term regardless."""
    return ((m < 2) | (n < 2)) & (k > _SHALLOW)


def streams_b(m: Any, n: Any, k: Any, b_is_in_rows: Any) -> Any:
    """Whether A is a long vector that the dot or the axpy micro-kernel multiplies.

    A row-major B with at most 32 columns is left to the outer-product kernel, as its rows are too short for axpy.
    """
    return (m < 2) & (k > _SHALLOW) & ((n > 32) | (b_is_in_rows < 1))


def is_small(count: Any, m: Any, n: Any, k: Any) -> Any:
    """Whether a batch of `count` products of these sizes is small. The thresholds are empirical.

    A small product stays small when a batch axis is folded into M or N, unless an operand is a vector.
    """
    work = count * m * n * k

    def reads_at_most(elements: int) -> Any:
        """Whether A and B each have at most this many elements, over the whole batch."""
        return (work <= m * elements) & (work <= n * elements)

    # With only a few rows or columns, dot products may be quicker than the fixed order. Such a product is small only if
    # it is so brief that the difference does not matter.
    is_shallow = (k <= _SHALLOW) & (((m > 1) & (n > 1)) | (m * n <= _SHALLOW))
    is_order_best = is_shallow | has_long_vector(m, n, k) | ((m >= 16) & (n >= 16))
    is_brief = reads_at_most(1 << 12) | (reads_at_most(1 << 17) & is_order_best)
    return (work > 0) & (work <= MOST_WORK) & (k <= MOST_SIDE) & is_brief


def has_one_rounding(problem: Problem, isa: InstructionSet) -> bool:
    """Whether a given order of summation yields the same bits with every multiply-add that a plan might choose."""
    return dtypes.is_exact(problem.accumulator) or len(candidates(problem, isa)) == 1


def style_of(problem: Problem) -> Style:
    """Returns the micro-kernel that the rule prescribes. If an operand is a long vector, that must be A."""
    is_in_rows = problem.b.strides[3] == problem.b.dtype.itemsize
    return ("axpy" if is_in_rows else "dot") if streams_b(problem.m, problem.n, problem.k, is_in_rows) else "outer"


def has_fixed_order(problem: Problem, isa: InstructionSet) -> bool:
    """Whether a plan must follow the rule, so that its bits match those of a call without a plan."""
    return (
        is_small(problem.batch_count, problem.m, problem.n, problem.k)
        and problem.b.is_strided
        and not problem.algebra
        and not (problem.is_contraction or problem.batch_invariant or dtypes.is_exact(problem.accumulator))
        and has_one_rounding(problem, isa)
    )
