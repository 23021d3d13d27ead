"""Lowers `nearest` and `distances`: a product finds what is in doubt, and a last launch measures that directly."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace

from anygemm.generators.family import Device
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

_ROUNDED_BYTES = 128 << 20  # of y at a time
_FEW_QUERIES, _CACHED_BYTES = 32, 8 << 20
_RECORD_COST = 24  # in elements that could be measured meanwhile
# The doubt that float32 may have, by the kind of device. Past it, measuring costs more than float64 products.
_MOST_HOST_DOUBT, _MOST_DOUBT = 0.02, 0.25


def lower_nearest(program: Program, problem: Problem, search: Search, count: int, indices: Matrix) -> None:
    """The problem's `out` is the first of the distances, broadcast. Its operand, if any, is y's sums of squares."""
    device, kernels = program.runtime.device, preparations(program.runtime.device)
    exact = dtypes.FLOAT64 if device.has_float64 else dtypes.FLOAT32
    real = metrics.real_for(problem.a.dtype, problem.b.dtype) if device.has_float64 else exact
    is_rounded = real == dtypes.FLOAT32 and _gains_by_rounding(problem, device)
    form = QuickForm.of(search.metric, problem.k, real, "int16" if is_rounded else problem.precision)
    error = _power_above(form.error)

    def bound(product: Symbol, x: Symbol, y: Symbol, *units: Symbol) -> Symbol:
        product = product * (units[0] * units[1]) if units else product
        return product.build.cast(form.estimate(product, x, y, error), dtypes.FLOAT32)

    def term(squares: Symbol) -> Symbol:
        return form.term(squares, error)

    reads_twice = device.kind == "cpu" and problem.m <= _FEW_QUERIES and not problem.operands
    # Where it can, it reads y once for the terms of all blocks.
    has_terms = program.runtime is program.home and program.recipe.memory is None and not (is_rounded or reads_twice)
    if has_terms:
        terms = _add_terms(program, problem.b.transposed(), real, term, *problem.operands)
        problem = replace(problem, operands=(replace(terms, shape=problem.out.shape),))

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        best, y = reducing.words_of(part.out, exact), part.b.transposed()
        if is_rounded:
            x, x_terms, x_units = _add_rounding(branch, part.a, term)
            y, y_terms, y_units = _add_rounding(branch, y, term, *part.operands)
            bounds = _with_terms(
                replace(part, a=x, b=y.transposed()), real, bound, x_terms, y_terms, x_units, y_units, is_small=True
            )
        else:
            y_terms = part.operands[0] if has_terms else _add_terms(branch, y, real, term, *part.operands)
            bounds = _with_terms(part, real, bound, _add_terms(branch, part.a, real, term), y_terms)
        reduced = reducing.add_records(branch, bounds, _segments(part, count))
        if not block.is_first:
            reducing.shift_columns(branch, reducing.seconds(best, column_type(exact)), hop)
        measured = replace(part, out=reduced, accumulator=exact, epilogue=Expression.plain(exact), operands=())
        branch.launch(kernels.selecting(device, measured, search.measure, best, problem.out.dtype, block.is_first))

    outline = _with_terms(problem, real, lambda product: product.build.cast(product, dtypes.FLOAT32))
    outline = replace(outline, operands=problem.operands)
    most_columns = _ROUNDED_BYTES // (2 * problem.k) if is_rounded else kernels.most_selected(device, problem.k, count)
    if reads_twice:  # for its squares and for the product, which then finds it in a cache
        most_columns = max(_CACHED_BYTES // max(problem.k * problem.b.dtype.itemsize, 64), 64 * count, 16)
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
    pairs = count * (count - 1) + 1
    width = (_RECORD_COST * problem.n**2 / (pairs * max(problem.k, 8))) ** (1 / 3)
    return Reduction(
        "least_two", reducing.width_for(problem.n, min(power_of_two_above(int(0.7 * width) + 1), WIDEST_SEGMENT))
    )


def _gains_by_rounding(problem: Problem, device: Device) -> bool:
    """x86 multiplies int16 twice as fast as float32. The rounding must be shared by many rows, and lose little."""
    has_pairs = device.kind == "cpu" and device.architecture.startswith(("avx", "amx"))
    is_single = dtypes.FLOAT32 in (problem.a.dtype, problem.b.dtype)
    return has_pairs and is_single and min(problem.m, problem.n) >= 128 and 32 <= problem.k <= 8192


def _add_rounding(program: Program, rows: Matrix, term: Callable[[Symbol], Symbol], *known: Matrix) -> list[Matrix]:
    """Gives the rows in int16, their terms and their units."""
    squares = _add_squares(program, rows, dtypes.FLOAT32, *known)
    terms, units = (_add_map(program, function, squares) for function in (term, metrics.unit_of))
    spread = replace(units.transposed(), shape=rows.shape)
    return [_add_map(program, operator.truediv, rows, spread, dtype=dtypes.INT16), terms, units]


def _with_terms(
    problem: Problem, real: DType, function: Callable[..., Symbol], *terms: Matrix, is_small: bool = False
) -> Problem:
    """With an epilogue of the product and of any terms, x's and y's in turn. If it `is_small`, int32 holds the sums."""
    are_bytes = all(dtypes.is_exact(each.dtype) and each.dtype.itemsize == 1 for each in (problem.a, problem.b))
    accumulator = dtypes.INT32 if is_small or (are_bytes and problem.k * 255**2 < 2**31) else real
    build = Builder(real, {})
    product = build.cast(build.node("sum", accumulator), real)
    value = function(product, *(build.node("operand", real, detail=number) for number in range(len(terms))))
    operands = [
        replace(each if at % 2 else each.transposed(), shape=problem.out.shape) for at, each in enumerate(terms)
    ]
    return replace(problem, accumulator=accumulator, epilogue=build.expression(value)[0], operands=tuple(operands))


def _add_squares(program: Program, rows: Matrix, real: DType, *known: Matrix) -> Matrix:
    """Gives each row's sum of them, in one row. They may be `known`."""
    shape, choice = (1, 1, 1, rows.shape[2]), program.choice
    if known and known[0].dtype == real:
        return known[0].window((0, 0, 0, 0), shape)
    program.emit(rewrite.squares(rows, squares := program.workspace.matrix(real, shape, pitch=16)), program.runtime)
    program.choice = choice  # the product's is the one to show
    return squares


def _add_map(program: Program, function: Callable[..., Symbol], *sources: Matrix, dtype: DType | None = None) -> Matrix:
    target, choice = program.workspace.matrix(dtype or sources[0].dtype, sources[0].shape, pitch=16), program.choice
    program.emit(rewrite.mapped(function, target, *sources), program.runtime)
    program.choice = choice
    return target


def _add_terms(program: Program, rows: Matrix, real: DType, term: Callable[[Symbol], Symbol], *known: Matrix) -> Matrix:
    return _add_map(program, term, _add_squares(program, rows, real, *known))
