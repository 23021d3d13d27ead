"""Chains of problems that reach a result by way of scratch. One is taken where the estimates say that it is quicker."""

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

_NARROW_BYTES = 32  # shorter rows are quicker to transpose than to move one by one


class Chain(NamedTuple):
    note: str
    before: list[Problem]
    product: Problem
    after: list[Problem]


def emit_quickest(program: Program, problem: Problem) -> None:
    """For a problem that the device can take as it stands."""
    device = program.runtime.device
    direct = program.choose(problem)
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
    """X.T @ X has symmetric sums, even where the epilogue's operands leave the result with no symmetry."""
    if not (problem.is_gram and problem.operands):
        return None
    sums = workspace.matrix(problem.accumulator, problem.out.shape, pitch=16)
    finish = rewrite.resumed(rewrite.epilogue_only(problem), sums)
    return Chain(
        "the sums are symmetric, so the epilogue waits for them", [], rewrite.sums_only(problem, sums), [finish]
    )


def _folded(problem: Problem, workspace: Workspace) -> Chain | None:
    """One wide product for a batch that shares an operand, where strides alone cannot join the other's matrices."""
    if problem.batch[1] == 1 or (problem.a.strides[INNER] and problem.b.strides[INNER]):
        return None
    problem = rewrite.transposed(problem) if problem.a.strides[INNER] else problem
    a = problem.a.window((0, 0, 0, 0), (problem.batch[0], 1, problem.m, problem.k))
    b, before, after = problem.b, [], []
    if not _joins(b):
        b = replace(_room(b, b.dtype, workspace), conjugate=b.conjugate)
        before.append(rewrite.copy(problem.b, b))
    if not all(map(_joins, problem.operands)):
        sums = _room(problem.out, problem.accumulator, workspace)
        after.append(rewrite.resumed(rewrite.epilogue_only(problem), sums))
        problem = rewrite.sums_only(problem, sums)
    elif not _joins(problem.out):
        result = _room(problem.out, problem.out.dtype, workspace)
        after.append(rewrite.copy(result, problem.out))
        problem = replace(problem, out=result)
    product = problem.with_matrices(a, *map(_joined, (b, problem.out, *problem.operands)))
    return Chain(f"the batch shares an operand, so {problem.batch[1]} products are one", before, product, after)


def _joins(matrix: Matrix) -> bool:
    """Whether each matrix of the inner batch axis continues the rows of the one before."""
    return matrix.strides[INNER] == matrix.shape[3] * matrix.strides[3]


def _joined(matrix: Matrix) -> Matrix:
    (outer, inner, rows, columns), strides = matrix.shape, matrix.strides
    return replace(matrix, shape=(outer, 1, rows, inner * columns), strides=(strides[0], 0, *strides[2:]))


def _room(like: Matrix, dtype: DType, workspace: Workspace) -> Matrix:
    """For a batch of that shape whose matrices join."""
    outer, inner, rows, columns = like.shape
    if (rows > 1 and like.column_major) or columns * dtype.itemsize < _NARROW_BYTES <= rows * dtype.itemsize:
        wide = workspace.matrix(dtype, (outer, 1, inner * columns, rows), pitch=16).transposed()
    else:
        wide = workspace.matrix(dtype, (outer, 1, rows, inner * columns), pitch=16)
    return replace(wide, shape=like.shape, strides=(wide.strides[0], columns * wide.strides[3], *wide.strides[2:]))


_ALTERNATIVES: tuple[Callable[[Problem, Workspace], Chain | None], ...] = (_sums_first, _folded)
