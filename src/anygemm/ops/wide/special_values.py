"""Speeds up a CPU's product in a semiring whose operands turn out to hold no special values.

On x86 a minimum that passes NaN on takes three instructions, and a saturating sum five. So each large call first finds
its operands' extremes, and takes the quick step if no term can be NaN, or no integer is negative.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from anygemm.core.algebra import Algebra
from anygemm.core.problem import Problem
from anygemm.core.views import View
from anygemm.frameworks.dlpack import host_array
from anygemm.planning.choice import Choice
from anygemm.planning.program import Program
from anygemm.planning.steps import Loop, Turn
from anygemm.runtimes.runtime import Address
from anygemm.support import dtypes

# With fewer rows or columns, or fewer terms in all, the scan would cost more than it saves. Both are empirical.
_LEAST_SIDE, _LEAST_TERMS = 64, 1 << 21


def applies(program: Program, problem: Problem) -> bool:
    """Whether the problem has a quicker step for plain operands, and is large enough to repay a scan."""
    algebra, factors = problem.algebra, (problem.a, problem.b)
    if algebra.pads_with_zeros or not program.runtime.device.is_host or problem.b.encoding:
        return False
    if dtypes.is_exact(problem.accumulator):
        is_scannable = (algebra.fold, algebra.pair, problem.accumulator.kind) == ("minimum", "add", "i")
    else:  # NumPy is slow to scan narrower floats
        is_scannable = all(dtypes.is_exact(each.dtype) or each.dtype.itemsize >= 4 for each in factors)
    return is_scannable and min(problem.m, problem.n) >= _LEAST_SIDE and problem.flops >= 2 * _LEAST_TERMS


def emit(program: Program, problem: Problem, direct: Choice) -> None:
    """Adds a scan, and the product for either outcome. `direct` is the kernel for operands that are not plain."""
    (careful := program.branch()).emit(problem, direct)
    (quick := program.branch()).emit(replace(problem, algebra=problem.algebra._replace(has_plain_operands=True)))
    factors = [matrix.distinct() for matrix in (problem.a, problem.b)]
    assert not (careful.memory or quick.memory)

    def turns(addresses: list[Address]) -> Iterator[Turn]:
        arrays = (host_array(addresses[each.slot] + each.offset, View.of(each), None) for each in factors)
        yield [quick if all(_is_plain(problem.algebra, array) for array in arrays) else careful], addresses

    program.add_steps([Loop("if the operands hold no special values:", [quick.steps], turns, careful.steps)], quick)


def _is_plain(algebra: Algebra, values: NDArray[Any]) -> bool:
    """Each comparison here is false for an array that holds a NaN."""
    if algebra.integers is not None:
        return bool(values.min() >= 0)
    if algebra.pair == "multiply":  # 0 times infinity is NaN
        return bool(values.min() > -math.inf and values.max() < math.inf)
    if algebra.pair == "add":  # inf - inf is NaN, so only one infinity is allowed: the identity, which means "no edge"
        return bool(values.min() > -math.inf if algebra.fold == "minimum" else values.max() < math.inf)
    return bool(values.min() >= -math.inf)
