"""Lowers `nearest` and `distances`: a product finds what is in doubt, and a last launch measures that directly."""

import math
from collections.abc import Callable
from dataclasses import replace

from anygemm.generators.registry import preparations
from anygemm.planning import budget, reducing
from anygemm.planning.program import Program
from anygemm.problem import dtypes, metrics, rewrite
from anygemm.problem.builder import Builder, Symbol
from anygemm.problem.dtypes import DType
from anygemm.problem.expression import Expression
from anygemm.problem.metrics import QuickForm, Search
from anygemm.problem.problem import Matrix, Problem
from anygemm.problem.reduction import WIDEST_SEGMENT, Reduction, column_type
from anygemm.problem.sizes import power_of_two_above
from anygemm.scaling.blocks import Block

_RECORD_COST = 24  # in elements that could be measured meanwhile
# The doubt that float32 may have, by the kind of device. Past it, measuring costs more than float64 products.
_MOST_HOST_DOUBT, _MOST_DOUBT = 0.02, 0.25


def lower_nearest(program: Program, problem: Problem, search: Search, count: int, indices: Matrix) -> None:
    """The problem's `out` is the first of the distances, broadcast. Its operand, if any, is y's sums of squares."""
    device, kernels = program.runtime.device, preparations(program.runtime.device)
    exact = dtypes.FLOAT64 if device.has_float64 else dtypes.FLOAT32
    real = metrics.real_for(problem.a.dtype, problem.b.dtype) if device.has_float64 else exact
    form = QuickForm.of(search.metric, problem.k, real, problem.precision)
    error = _power_above(form.error)

    def bound(product: Symbol, x: Symbol, y: Symbol) -> Symbol:
        return product.build.cast(form.estimate(product, x, y, error), dtypes.FLOAT32)

    def terms_of(branch: Program, rows: Matrix, *squares: Matrix) -> Matrix:
        return _add_terms(branch, rows, real, lambda total: form.term(total, error), *squares)

    if has_terms := program.runtime is program.home and program.recipe.memory is None:  # once for all the blocks
        terms = terms_of(program, problem.b.transposed(), *problem.operands)
        problem = replace(problem, operands=(replace(terms, shape=problem.out.shape),))

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        best = reducing.words_of(part.out, exact)
        y_terms = part.operands[0] if has_terms else terms_of(branch, part.b.transposed(), *part.operands)
        bounds = _with_terms(part, real, bound, terms_of(branch, part.a), y_terms)
        reduced = reducing.add_records(branch, bounds, _segments(part, count))
        if not block.is_first:
            reducing.shift_columns(branch, reducing.seconds(best, column_type(exact)), hop)
        measured = replace(part, out=reduced, accumulator=exact, epilogue=Expression.plain(exact), operands=())
        branch.launch(kernels.selecting(device, measured, search.measure, best, block.is_first))

    outline = _with_terms(problem, real, lambda product: product.build.cast(product, dtypes.FLOAT32))
    outline = replace(outline, operands=problem.operands)
    most_columns = kernels.most_selected(device, problem.k, count)
    best, start = reducing.in_blocks(
        program, outline, exact, 2 * count, _segments(problem, count), add_block, most_columns
    )
    distances = replace(
        problem.out, shape=indices.shape, strides=(*problem.out.strides[:3], problem.out.dtype.itemsize)
    )
    for finish in (
        rewrite.mapped(lambda measure: metrics.distance(search.metric, measure), distances, reducing.firsts(best)),
        rewrite.mapped(lambda column: column + start, indices, reducing.seconds(best, column_type(exact))),
    ):
        program.emit(rewrite.upright(finish), program.home)


def lower_distances(program: Program, problem: Problem, search: Search) -> None:
    device, stored = program.runtime.device, dtypes.native(problem.out.dtype)
    exact = dtypes.FLOAT64 if device.has_float64 else dtypes.FLOAT32
    tolerance = 1e-9 if stored == dtypes.FLOAT64 else 1e-4
    narrow_doubt = QuickForm.of(search.metric, problem.k, dtypes.FLOAT32).doubt(tolerance)
    is_narrow = metrics.real_for(problem.a.dtype, problem.b.dtype, stored) == dtypes.FLOAT32
    is_narrow &= narrow_doubt <= (_MOST_HOST_DOUBT if device.kind == "cpu" else _MOST_DOUBT)
    real = dtypes.FLOAT32 if is_narrow else exact
    form = QuickForm.of(search.metric, problem.k, real)
    doubt = _power_above(form.doubt(tolerance))

    def trusted(product: Symbol, x: Symbol, y: Symbol) -> Symbol:
        return product.build.for_store(form.trusted_distance(product, x, y, product.build.cast(doubt, real)), stored)

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        terms = [
            _add_terms(branch, rows, real, lambda total: form.term(total, 0.0))
            for rows in (part.a, part.b.transposed())
        ]
        quick = _with_terms(replace(part, precision="ieee"), real, trusted, *terms)
        branch.emit(quick, branch.runtime, branch.recipe.kernel)
        build = Builder(exact, {})
        value = build.for_store(metrics.distance(search.metric, build.node("sum", exact)), stored)
        measured = replace(part, accumulator=exact, epilogue=build.expression(value)[0])
        branch.launch(preparations(device).measuring(device, measured, search.measure))

    budget.lower_blocks(program, problem, add_block, scratch=0)


def _power_above(number: float) -> float:
    """Of the root of two. It is compiled in, so this keeps the kernels few."""
    return float(2 ** (math.ceil(2 * math.log2(number)) / 2))


def _segments(problem: Problem, count: int) -> Reduction:
    """A segment that holds two of the best is measured whole, so its width balances that against the records."""
    pairs = count * (count - 1) + 0.02
    width = (_RECORD_COST * problem.n**2 / (pairs * max(problem.k, 8))) ** (1 / 3)
    return Reduction(
        "least_two", reducing.width_for(problem.n, min(power_of_two_above(int(0.7 * width) + 1), WIDEST_SEGMENT))
    )


def _with_terms(problem: Problem, real: DType, function: Callable[..., Symbol], *terms: Matrix) -> Problem:
    """With an epilogue of the product, and of any terms: x's, and then y's."""
    are_bytes = all(dtypes.is_exact(each.dtype) and each.dtype.itemsize == 1 for each in (problem.a, problem.b))
    accumulator = dtypes.INT32 if are_bytes and problem.k * 255**2 < 2**31 else real
    build = Builder(real, {})
    product = build.cast(build.node("sum", accumulator), real)
    value = function(product, *(build.node("operand", real, detail=number) for number in range(len(terms))))
    operands = [replace(each, shape=problem.out.shape) for each in (terms[0].transposed(), terms[1])] if terms else ()
    return replace(problem, accumulator=accumulator, epilogue=build.expression(value)[0], operands=tuple(operands))


def _add_terms(program: Program, rows: Matrix, real: DType, term: Callable[[Symbol], Symbol], *known: Matrix) -> Matrix:
    """Gives them as one row. The sums of squares may be `known`."""
    room, choice = program.workspace.matrix(real, (1, 1, 1, rows.shape[2]), pitch=16), program.choice
    if known and known[0].dtype == real:
        program.emit(rewrite.mapped(term, room, known[0].window((0, 0, 0, 0), room.shape)), program.runtime)
    else:
        build = Builder(real, {})
        epilogue = build.expression(term(build.node("sum", real)))[0]
        program.emit(replace(rewrite.squares(rows, room), epilogue=epilogue), program.runtime)
    program.choice = choice  # the product's is the one to show
    return room
