"""Chooses between running a problem directly and running an equivalent chain of problems through scratch memory.

Each function in `_ALTERNATIVES` proposes one chain, or None if it does not apply. The first chain whose estimate is
clearly better than the direct product's is taken.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.problem import INNER, Problem
from anygemm.generators.family import Workspace
from anygemm.ops.wide import narrowing
from anygemm.planning.choice import choose
from anygemm.planning.costs import LEAST_GAIN, overhead
from anygemm.planning.program import Program
from anygemm.support.dtypes import DType

# An empirical threshold: rows shorter than this are quicker to transpose than to copy one by one.
_NARROW_BYTES = 32


class Chain(NamedTuple):
    """Problems that together give the same result as one problem. They run in the order of these fields."""

    note: str  # a line for `str(plan)`
    before: list[Problem]  # copies that prepare the product's operands
    product: Problem
    after: list[Problem]  # a copy or an epilogue that moves the product from scratch to the result


def emit_quickest(program: Program, problem: Problem) -> None:
    """Adds the steps for a problem that the device can take as it stands, by a chain if that should be quicker."""
    device = program.runtime.device
    direct = program.choose(problem)
    # A kernel that was named or tuned is kept. So is a batch-invariant one, whose route must not depend on sizes.
    is_free = not (program.options.kernel or direct.is_tuned or problem.batch_invariant or problem.is_scattered)
    for alternative in _ALTERNATIVES if is_free and problem.k and problem.b.is_strided else ():
        branch = program.branch()
        if not (chain := alternative(problem, branch.workspace)):
            continue
        parts = [rewrite.upright(part) for part in (*chain.before, chain.product, *chain.after)]
        choices = [choose(part, device) for part in parts]
        seconds = sum(choice.estimate for choice in choices) + overhead(device, len(parts), branch.memory)
        if LEAST_GAIN * seconds < direct.estimate:
            branch.notes.append(chain.note)
            for position, (part, choice) in enumerate(zip(parts, choices, strict=True)):
                if position == len(chain.before):
                    narrowing.emit(branch, part, choice)
                else:
                    branch.emit_auxiliary(part, choice)
            return program.extend(branch)
    narrowing.emit(program, problem, direct)


def _sums_first(problem: Problem, workspace: Workspace) -> Chain | None:
    """Stores the sums of X.T @ X in scratch, and applies the epilogue afterwards.

    The sums are symmetric even where the epilogue's operands make the result asymmetric, so a kernel can then compute
    one triangle and mirror it.
    """
    if not (problem.is_gram and problem.operands):
        return None
    sums = workspace.matrix(problem.accumulator, problem.out.shape, pitch=16)
    finish = rewrite.resumed(rewrite.epilogue_only(problem), sums)
    return Chain(
        "the sums are symmetric, so the epilogue waits for them", [], rewrite.sums_only(problem, sums), [finish]
    )


def _folded(problem: Problem, workspace: Workspace) -> Chain | None:
    """Turns a batch whose products share one operand into one wide product: A @ [B0 B1 ...].

    If B is the shared operand, the problem is transposed first. Where strides alone cannot place the matrices of B or
    of the result side by side, those matrices go through scratch.
    """
    if problem.batch[1] == 1 or (problem.a.strides[INNER] and problem.b.strides[INNER]):
        return None
    problem = rewrite.transposed(problem) if problem.a.strides[INNER] else problem
    a = problem.a.window((0, 0, 0, 0), (problem.batch[0], 1, problem.m, problem.k))
    b, before, after = problem.b, [], []
    if not _joins(b):
        b = replace(_joinable_scratch(b, b.dtype, workspace), conjugate=b.conjugate)
        before.append(rewrite.copy(problem.b, b))
    if not all(map(_joins, problem.operands)):
        sums = _joinable_scratch(problem.out, problem.accumulator, workspace)
        after.append(rewrite.resumed(rewrite.epilogue_only(problem), sums))
        problem = rewrite.sums_only(problem, sums)
    elif not _joins(problem.out):
        result = _joinable_scratch(problem.out, problem.out.dtype, workspace)
        after.append(rewrite.copy(result, problem.out))
        problem = replace(problem, out=result)
    product = problem.with_matrices(a, *map(_joined, (b, problem.out, *problem.operands)))
    return Chain(f"the batch shares an operand, so {problem.batch[1]} products are one", before, product, after)


def _joins(matrix: Matrix) -> bool:
    """Whether the matrices of the inner batch axis lie side by side, each continuing the rows of the one before."""
    return matrix.strides[INNER] == matrix.shape[3] * matrix.strides[3]


def _joined(matrix: Matrix) -> Matrix:
    """Views a batch for which `_joins` holds as one wide matrix."""
    (outer, inner, rows, columns), strides = matrix.shape, matrix.strides
    return replace(matrix, shape=(outer, 1, rows, inner * columns), strides=(strides[0], 0, *strides[2:]))


def _joinable_scratch(like: Matrix, dtype: DType, workspace: Workspace) -> Matrix:
    """Reserves scratch for a batch of the shape of `like`, with strides for which `_joins` holds.

    The scratch is column-major if `like` is, or if `like` has short rows and long columns. Otherwise it is row-major.
    """
    outer, inner, rows, columns = like.shape
    if (rows > 1 and like.column_major) or columns * dtype.itemsize < _NARROW_BYTES <= rows * dtype.itemsize:
        wide = workspace.matrix(dtype, (outer, 1, inner * columns, rows), pitch=16).transposed()
    else:
        wide = workspace.matrix(dtype, (outer, 1, rows, inner * columns), pitch=16)
    return replace(wide, shape=like.shape, strides=(wide.strides[0], columns * wide.strides[3], *wide.strides[2:]))


_ALTERNATIVES: tuple[Callable[[Problem, Workspace], Chain | None], ...] = (_sums_first, _folded)
