"""Lowers a fused product. The rules here take it apart where no kernel does all of it in one launch."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix
from anygemm.core.problem import COLUMNS, Problem
from anygemm.epilogue.builder import Symbol
from anygemm.epilogue.expression import Expression
from anygemm.ops.gates import GATE_AFTERWARDS, is_taken_whole
from anygemm.ops.reduce.lowering import add_summary
from anygemm.ops.rules import RULES
from anygemm.planning.program import Program
from anygemm.planning.rules import Rule
from anygemm.support.dtypes import FLOAT32, DType


def _normalise_first(program: Program, problem: Problem) -> Problem:
    """Adds launches that store the normalised rows of A in scratch. Their sums along the rows are small products."""
    (a, norm), (m, k), room = (problem.a, problem.norm), (problem.m, problem.k), program.workspace.matrix
    assert norm

    def store(function: Callable[..., Symbol], dtype: DType, *sources: Matrix) -> Matrix:
        spread = (replace(each, shape=a.shape) for each in sources)
        program.emit_auxiliary(rewrite.mapped(function, target := room(dtype, a.shape, pitch=16), *spread))
        return target

    def row_means(values: Matrix) -> Matrix:
        means = room(FLOAT32, (1, 1, m, 1))
        column = replace(shares, shape=(1, 1, 1, k), strides=(0, 0, 0, shares.strides[3])).transposed()
        program.emit_auxiliary(Problem(values, column, means, FLOAT32, Expression.plain(FLOAT32)))
        return means

    def normalised(value: Symbol, variance: Symbol, *vectors: Symbol) -> Symbol:
        value = value / value.build.apply("sqrt", variance + norm.epsilon)
        for combine, vector in zip((operator.mul, operator.add), vectors, strict=False):
            value = combine(value, vector)
        return value

    shares = store(lambda value: value.build.cast(1 / k, FLOAT32), FLOAT32, a)
    centred = store(operator.sub, FLOAT32, a, row_means(a)) if norm.is_centred else a
    variances = row_means(store(lambda value: value * value, FLOAT32, centred))
    return replace(problem, a=store(normalised, a.dtype, centred, variances, *norm.vectors), norm=None)


def _part_by_part(program: Program, problem: Problem) -> None:
    starts = itertools.accumulate((part.shape[3] for part in problem.b_parts), initial=0)
    plain = replace(problem, b_parts=(), b=replace(problem.b, encoding=None))
    for start, part in zip(starts, problem.b_parts, strict=False):
        program.lower(replace(rewrite.along(plain, COLUMNS, start, part.shape[3]), b=part))


def _result_by_result(program: Program, problem: Problem) -> None:
    """Computes the product once for each of its two results."""
    assert problem.second_epilogue
    *operands, second = problem.operands
    first = replace(problem, operands=tuple(operands), second_epilogue=None)
    program.lower(first)
    program.lower(replace(first, out=second, epilogue=problem.second_epilogue))


def _records_afterwards(program: Program, problem: Problem) -> None:
    assert problem.records
    program.lower(replace(problem, records=None))
    add_summary(program, problem.records, problem.out)


def _unfused(feature: Feature) -> Callable[[Program, Problem], bool]:
    return lambda program, problem: feature in problem.features and not is_taken_whole(program, problem)


FUSED_RULES: tuple[Rule[Problem], ...] = (
    Rule("normalise first", _unfused(Feature.NORM), _normalise_first),
    Rule("records afterwards", _unfused(Feature.RECORDS), _records_afterwards),
    GATE_AFTERWARDS,
    Rule("part by part", _unfused(Feature.PARTS), _part_by_part),
    Rule("result by result", _unfused(Feature.SECOND_RESULT), _result_by_result),
    *RULES,
)
