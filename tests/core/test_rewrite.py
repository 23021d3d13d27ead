"""Each rewrite, carried out in NumPy, computes what the problem that it came from does."""

import itertools
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from anygemm.core import rewrite
from anygemm.core.encoding import Panels
from anygemm.core.matrix import Groups, Matrix, alignment_of
from anygemm.core.problem import AXES, DEPTH, Problem
from anygemm.core.reduction import Reduction
from anygemm.epilogue.expression import Expression, Node
from anygemm.support.dtypes import FLOAT32, FLOAT64, INT64
from tests.support import small_integers

A, B, OUT, OPERAND, ENDS, SUMS = range(6)
SQUARE_PLUS_OPERAND = Expression(
    (
        Node("sum", FLOAT64),
        Node("multiply", FLOAT64, (0, 0)),  # not linear, so that it shows if applied to a part of the sums
        Node("operand", FLOAT32, detail=0),
        Node("cast", FLOAT64, (2,)),
        Node("add", FLOAT64, (1, 3)),
        Node("cast", FLOAT32, (4,)),
    )
)
OPERAND_ALONE = Expression((Node("operand", FLOAT32, detail=0),))


class Case:
    """A problem over NumPy arrays of any strides, and an interpreter for its rewrites."""

    def __init__(self, draw, grouped):
        self.memory = {}
        batch = (1, 1) if grouped else draw(st.tuples(st.integers(1, 2), st.integers(1, 3)))
        m, n, k = draw(st.tuples(*[st.integers(1, 9)] * 3))
        count = draw(st.integers(2, 4))
        a, self.a = self.matrix(draw, A, (*batch, m, k))
        b, self.b = self.matrix(draw, B, (1, count, k, n) if grouped else (*batch, k, n))
        out, self.out = self.matrix(draw, OUT, (*batch, m, n), may_broadcast=False)
        self.sums, self.sum_values = self.matrix(draw, SUMS, out.shape, FLOAT64, may_broadcast=False)
        if grouped:
            self.memory[ENDS] = ends = np.sort(draw(st.lists(st.integers(0, m), min_size=count, max_size=count)))
            groups = Groups(count, Matrix.dense(ENDS, INT64, (1, 1, 1, count)), b.strides[1])
            b = replace(b.window((0, 0, 0, 0), (1, 1, k, n)), groups=groups)
            self.problem = Problem(a, b, out, FLOAT64, Expression.plain(FLOAT64))
            products = np.concatenate([self.a @ self.b, np.zeros((1, 1, m, n))], axis=1)
            self.total = products[:, np.searchsorted(ends, np.arange(m), "right"), np.arange(m)][np.newaxis]
            self.finished = lambda total: total
        else:
            operand, values = self.matrix(draw, OPERAND, out.shape)
            epilogue = draw(st.sampled_from([SQUARE_PLUS_OPERAND] * 4 + [OPERAND_ALONE]))
            self.problem, self.total = Problem(a, b, out, FLOAT64, epilogue, (operand,)), self.a @ self.b
            self.finished = lambda total: total**2 * (epilogue is SQUARE_PLUS_OPERAND) + values
        self.out[...] = np.nan

    def matrix(self, draw, slot, shape, dtype=FLOAT32, may_broadcast=True):
        steps = draw(st.tuples(*[st.sampled_from([1, 1, 2, -1] + [0] * may_broadcast)] * 4))
        order = draw(st.permutations(range(4)))
        held = [size * abs(step) or 1 for size, step in zip(shape, steps, strict=True)]
        self.memory[slot] = memory = small_integers([held[axis] for axis in order], dtype, slot)
        values = memory.transpose(np.argsort(order))[tuple(slice(None, None, step or 1) for step in steps)]
        offset = values.ctypes.data - memory.ctypes.data
        strides = tuple(stride * (size > 1) for size, stride in zip(values.shape, values.strides, strict=True))
        matrix = Matrix(slot, dtype, shape, strides, alignment_of(offset), offset)
        return matrix, self.values(matrix)

    def values(self, matrix):
        assert matrix.offset % matrix.alignment == 0
        return np.ndarray(matrix.shape, matrix.dtype, self.memory[matrix.slot], matrix.offset, matrix.strides)

    def run(self, *problems):
        for problem in problems:
            a, b, out, *operands = (self.values(matrix.stacked()) for matrix in problem.matrices)
            if not (groups := problem.groups):
                out[...] = problem.epilogue.evaluate(a.astype(problem.accumulator) @ b, operands, ())
                continue
            edges = np.clip([0, *(self.memory[ENDS] - groups.rows_skipped), problem.m], 0, problem.m)
            for group in range(groups.first, groups.last):
                rows = np.s_[..., edges[group] : edges[group + 1], :]
                total = a[rows] @ b[0, group - groups.first] if group < groups.count else 0
                out[rows] = total

    def assert_complete(self):
        np.testing.assert_array_equal(self.out, self.finished(self.total))


@st.composite
def cases(draw, grouped=False):
    return Case(draw, grouped)


@given(cases() | cases(grouped=True), st.tuples(*[st.integers(1, 6)] * 4))
def test_windows_tile_the_result_and_write_only_their_own_part(case, sides):
    *sizes, k = case.problem.sizes
    for start in itertools.product(*map(range, [0] * 4, sizes, sides)):
        shape = [min(side, size - at) for side, size, at in zip(sides, sizes, start, strict=True)]
        unwritten = np.isnan(case.out).sum()
        case.run(rewrite.window(case.problem, (*start, 0), (*shape, k)))
        assert unwritten - np.isnan(case.out).sum() == np.prod(shape)
    case.assert_complete()


@given(cases(), st.sampled_from(AXES), st.integers(1, 4))
def test_a_moving_window_claims_no_alignment_that_it_loses(case, axis, hop):
    problem = case.problem
    hops = tuple(hop * (each == axis) for each in AXES)
    moving = rewrite.moving_window(problem, rewrite.along(problem, axis, 0, 1).sizes, hops)
    for start in range(0, problem.sizes[axis], hop):
        for claimed, actual in zip(moving.matrices, rewrite.along(problem, axis, start, 1).matrices, strict=True):
            assert claimed.alignment <= actual.alignment
            assert (claimed.shape, claimed.strides) == (actual.shape, actual.strides)


@given(cases())
def test_transposed(case):
    flipped = rewrite.transposed(case.problem)
    assert (flipped.m, flipped.n) == (case.problem.n, case.problem.m)
    case.run(flipped)
    case.assert_complete()


@given(cases())
def test_sums_only_leaves_the_result_alone(case):
    case.run(rewrite.sums_only(case.problem, case.sums))
    np.testing.assert_array_equal(case.sum_values, case.total)
    assert np.isnan(case.out).all()


@given(cases())
def test_resumed_adds_the_earlier_sums_ahead_of_the_epilogue(case):
    case.run(rewrite.resumed(case.problem, case.sums))
    np.testing.assert_array_equal(case.out, case.finished(case.total + case.sum_values))


@given(cases() | cases(grouped=True))
def test_epilogue_only_reads_neither_factor(case):
    case.memory[A][...] = case.memory[B][...] = np.nan
    case.run(rewrite.epilogue_only(case.problem))
    np.testing.assert_array_equal(case.out, case.finished(0 * case.total))


@given(cases(), st.integers(1, 10))
def test_split_k(case, length):
    parts = rewrite.split_k(case.problem, length, case.sums)
    assert max(part.sizes[DEPTH] for part in parts) == min(length, case.problem.k)
    case.run(*parts)
    case.assert_complete()


@given(cases(grouped=True))
def test_split_groups(case):
    near, far = rewrite.split_groups(case.problem, 1)
    parts = [near, *(rewrite.split_groups(far, 1) if far.groups.matrix_count > 1 else [far])]
    assert sum(part.groups.matrix_count for part in parts) == case.problem.groups.count
    case.run(*parts)
    case.assert_complete()


def test_a_rewrite_keeps_the_marks():
    shapes = (1, 1, 384, 8), (1, 1, 8, 256), (1, 1, 384, 256), (1, 1, 3, 2)
    a, b, out, marks = (Matrix.dense(slot, FLOAT32, shape) for slot, shape in enumerate(shapes))
    problem = Problem(a, b, out, FLOAT32, Expression.plain(FLOAT32), marks=marks)
    assert problem.with_matrices(a, b, out) == problem
    assert rewrite.transposed(problem).marks == marks.transposed()
    part = rewrite.window(problem, (0, 0, 128, 128, 0), (1, 1, 200, 100, 8))
    assert part.marks == marks.window((0, 0, 1, 1), (1, 1, 2, 1))


def test_transposing_a_matrix_twice_keeps_all_of_it():
    plain = Matrix.dense(0, FLOAT32, (1, 1, 32, 64))
    for matrix in (plain.reduced(Reduction("max", 16)), replace(plain, encoding=Panels(16, 1, False), fits=INT64)):
        assert matrix.transposed().transposed() == matrix
