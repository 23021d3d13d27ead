"""The steps that prepare the rows of a search for its product: their terms, and copies that are centred or rounded.

As in `lowering.py`, a problem's A is x, its B is y transposed, and `real` is the float type of the estimates.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.epilogue.builder import Builder, Symbol
from anygemm.ops.search import metrics
from anygemm.planning.program import Program
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT32, DType

Term = Callable[[Symbol], Symbol]  # gives a row's term from its sum of squares


def sum_type(problem: Problem, real: DType) -> DType:
    """The product's accumulator: int32 for rows of bytes whose sums cannot overflow it, and otherwise `real`."""
    are_bytes = all(dtypes.is_exact(each.dtype) and each.dtype.itemsize == 1 for each in (problem.a, problem.b))
    return dtypes.INT32 if are_bytes and problem.k * 255**2 < 2**31 else real


def with_epilogue(problem: Problem, real: DType, function: Callable[..., Symbol]) -> Problem:
    """Returns the problem with the epilogue `function(product, *operands)`. The product is first cast to `real`."""
    build = Builder(real, {})
    product = build.cast(build.node("sum", problem.accumulator), real)
    operands = (
        build.node("operand", dtypes.working(each.dtype), detail=at) for at, each in enumerate(problem.operands)
    )
    return replace(problem, epilogue=build.pruned(function(product, *operands)))


def spread(problem: Problem, x_row: Matrix, y_row: Matrix) -> tuple[Matrix, Matrix]:
    """Broadcasts a value for each row of x, and a value for each row of y, to M x N operands of the epilogue."""
    return replace(x_row.transposed(), shape=problem.out.shape), replace(y_row, shape=problem.out.shape)


def add_terms(program: Program, problem: Problem, real: DType, term: Term, has_terms: bool = False) -> Problem:
    """Adds the steps that compute the rows' terms. Returns the problem with x's terms and y's as its operands.

    If the given problem has an operand, that is y's terms if `has_terms`, and otherwise y's sums of squares.
    """
    x = add_map(program, term, add_squares(program, problem.a, real, (), problem.batch_invariant))
    y = add_squares(program, problem.b.transposed(), real, problem.operands, problem.batch_invariant)
    y = y if has_terms else add_map(program, term, y)
    return replace(problem, accumulator=sum_type(problem, real), operands=spread(problem, x, y))


def add_terms_from_diagonal(program: Program, problem: Problem, term: Term) -> Problem:
    """As `add_terms`, once `out` holds x @ x.T. Its diagonal is the rows' sums of squares, so x is not read again."""
    out = problem.out
    diagonal = replace(out, shape=(1, 1, 1, problem.n), strides=(0, 0, 0, out.strides[2] + out.strides[3]))
    terms = add_map(program, term, diagonal)
    return replace(problem, accumulator=out.dtype, operands=spread(problem, terms, terms))


def add_terms_of_x(program: Program, problem: Problem, term: Term) -> Problem:
    """As `add_terms`, but the operands are room for y's sums of squares, which the kernel fills, and then x's terms."""
    x = add_map(program, term, add_squares(program, problem.a, FLOAT32))
    y = program.workspace.matrix(FLOAT32, (1, 1, 1, problem.n), pitch=16)
    return replace(problem, accumulator=FLOAT32, operands=spread(problem, x, y)[::-1], fills_squares=True)


def add_rounding(program: Program, problem: Problem, term: Term) -> Problem:
    """Adds the steps that round x and y to int16, and returns the problem that multiplies the rounded rows.

    That problem's operands are x's terms, y's terms, x's units and y's units. `metrics.unit_of` defines a row's unit.
    """
    sides = []
    for rows, known in ((problem.a, ()), (problem.b.transposed(), problem.operands)):
        squares = add_squares(program, rows, FLOAT32, known)
        terms, units = (add_map(program, function, squares) for function in (term, metrics.unit_of))
        divisors = replace(units.transposed(), shape=rows.shape)
        sides.append((add_map(program, operator.truediv, rows, divisors, dtype=dtypes.INT16), terms, units))
    (x, y), terms_of_both, units_of_both = zip(*sides, strict=True)
    operands = *spread(problem, *terms_of_both), *spread(problem, *units_of_both)
    return replace(problem, a=x, b=y.transposed(), accumulator=dtypes.INT32, operands=operands)


def add_centring(program: Program, problem: Problem, real: DType) -> Problem:
    """Adds the steps that subtract a centre from every row, and returns the problem that multiplies those copies.

    The centre is the elementwise median of three rows of y, so that one outlier among the three does no harm.
    """
    y = problem.b.transposed()
    samples = [y.window((0, 0, row, 0), (1, 1, 1, problem.k)) for row in (0, problem.n // 2, problem.n - 1)]
    centre = add_map(program, lambda *values: metrics.centre_of(real, *values), *samples, dtype=real)

    def moved(rows: Matrix) -> Matrix:
        origin = replace(centre, shape=rows.shape)
        return add_map(program, lambda value, at: value.build.cast(value, real) - at, rows, origin, dtype=real)

    return replace(problem, a=moved(problem.a), b=moved(y).transposed(), operands=())


def add_contiguous_rows(program: Program, problem: Problem) -> Problem:
    """Adds a launch that copies y to contiguous rows, and returns the problem that reads the copy."""
    rows = problem.b.transposed()
    copy = program.workspace.matrix(rows.dtype, rows.shape, pitch=16)
    program.emit_auxiliary(rewrite.copy(rows, copy))
    return replace(problem, b=copy.transposed())


def add_squares(
    program: Program, rows: Matrix, real: DType, known: Sequence[Matrix] = (), batch_invariant: bool = False
) -> Matrix:
    """Returns a one-row matrix of each row's sum of squares: `known[0]` if its type is `real`, or else a new one."""
    shape = (1, 1, 1, rows.shape[2])
    if known and known[0].dtype == real:
        return known[0].window((0, 0, 0, 0), shape)
    squares = program.workspace.matrix(real, shape, pitch=16)
    program.emit_auxiliary(replace(rewrite.squares(rows, squares), batch_invariant=batch_invariant))
    return squares


def add_map(program: Program, function: Callable[..., Symbol], *sources: Matrix, dtype: DType | None = None) -> Matrix:
    """Adds a launch that applies `function` to the sources elementwise, and returns the scratch that it fills."""
    target = program.workspace.matrix(dtype or sources[0].dtype, sources[0].shape, pitch=16)
    program.emit_auxiliary(rewrite.mapped(function, target, *sources))
    return target
