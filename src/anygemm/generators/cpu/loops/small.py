"""Which products are small, and the order in which their sums are added.

A small product runs without a plan until it has been repeated enough to repay one. Its bits must not change then, so
the order is fixed by rule: K is one block, summed term by term unless an operand is a vector.
The rules take numbers, or values in generated code.
"""

from typing import Any, Literal

from anygemm.core.problem import Problem
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.microkernels.arithmetic import candidates
from anygemm.support import dtypes

# Of a micro-kernel. All but the first want A as lines, and read B where it lies.
Style = Literal["outer", "dot", "axpy", "decoding"]

MOST_SIDE = 257  # of K, and of N if there is no plan. It is odd, so that what suits it assumes no whole vector.
MOST_WORK = 1 << 24  # multiply-adds
_SHALLOW = 16


def has_long_vector(m: Any, n: Any, k: Any) -> Any:
    return ((m < 2) | (n < 2)) & (k > _SHALLOW)


def streams_b(m: Any, n: Any, k: Any, b_is_in_rows: Any) -> Any:
    """Whether A is a vector that one of the kernels for few rows takes. B's rows may be too short for those."""
    return (m < 2) & (k > _SHALLOW) & ((n > 32) | (b_is_in_rows < 1))


def is_small(count: Any, m: Any, n: Any, k: Any) -> Any:
    """Folding a batch axis into M or N keeps it true, unless an operand is a vector."""
    work = count * m * n * k

    def reads_at_most(elements: int) -> Any:
        return (work <= m * elements) & (work <= n * elements)

    # With a few rows or columns, dot products may be quicker, and must be allowed where that matters.
    is_shallow = (k <= _SHALLOW) & (((m > 1) & (n > 1)) | (m * n <= _SHALLOW))
    is_order_best = is_shallow | has_long_vector(m, n, k) | ((m >= 16) & (n >= 16))
    is_brief = reads_at_most(1 << 12) | (reads_at_most(1 << 17) & is_order_best)
    return (work > 0) & (work <= MOST_WORK) & (k <= MOST_SIDE) & is_brief


def has_one_rounding(problem: Problem, isa: InstructionSet) -> bool:
    """Whether sums added in one order have the same bits, whichever instruction a plan picks."""
    return dtypes.is_exact(problem.accumulator) or len(candidates(problem, isa)) == 1


def style_of(problem: Problem) -> Style:
    """For a problem whose vector, if it has one, is A."""
    is_in_rows = problem.b.strides[3] == problem.b.dtype.itemsize
    return ("axpy" if is_in_rows else "dot") if streams_b(problem.m, problem.n, problem.k, is_in_rows) else "outer"


def has_fixed_order(problem: Problem, isa: InstructionSet) -> bool:
    return (
        is_small(problem.batch_count, problem.m, problem.n, problem.k)
        and problem.b.is_strided
        and not (problem.is_contraction or problem.batch_invariant or dtypes.is_exact(problem.accumulator))
        and has_one_rounding(problem, isa)
    )
