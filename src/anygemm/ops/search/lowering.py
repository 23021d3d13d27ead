"""Lowers `nearest` and `distances`: a product estimates every distance, and a last launch measures those in doubt.

To *measure* a pair is to sum its distance directly from its two rows, in float64 if the device has it. `metrics.py`
defines measures, terms and estimates, and `core/reduction.py` defines segments, records and keys.

`nearest` takes these steps for each block of y:

1. The product's epilogue gives a lower bound on each pair's measure.
2. For each segment of a query's row, only the two least bounds are stored.
3. A last launch measures every row of y whose bound may beat the query's k-th best, and updates the query's list.

`distances` stores each estimate that is accurate enough, and -1 in place of the rest, which a last launch measures.

The problem's A is x and its B is y transposed, so M counts the queries, N the rows of y, and K the elements of a row.
In this module `real` is the float type of the estimates, and `exact` is the type in which pairs are measured.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.measures import real_for
from anygemm.core.problem import Problem
from anygemm.core.reduction import LARGEST_KEY, WIDEST_SEGMENT, Reduction, column_type
from anygemm.epilogue.builder import Builder, Symbol
from anygemm.epilogue.expression import Expression
from anygemm.generators.family import Device
from anygemm.generators.registry import auxiliary_kernels
from anygemm.ops.reduce import lowering as reducing
from anygemm.ops.search import metrics
from anygemm.ops.search.metrics import QuickForm, measure_of
from anygemm.planning.blocks import budget
from anygemm.planning.blocks.blocking import Block
from anygemm.planning.program import Program
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT32, FLOAT64, DType
from anygemm.support.sizes import power_of_two_above

# These thresholds choose between routes. They are empirical, and affect speed but not accuracy.
_FEW_QUERIES, _SHORT_ROW = 32, 32  # up to these, x counts as having few rows, and a row as having few elements
# The most bytes of y in one block: if it should stay in a CPU's cache, and if it is copied to centre or round it.
_CACHED_BYTES, _COPIED_BYTES = 8 << 20, 128 << 20
_MEASURED_ROWS = 1 << 18  # the most rows of y in one block, if every row is measured and there is no product
_RECORD_COST = 24  # handling one record takes as long as measuring this many elements
# If float32's `QuickForm.doubt` is above this, `distances` would measure enough pairs to make float64 quicker.
_MOST_HOST_DOUBT, _MOST_GPU_DOUBT = 0.02, 0.25

Term = Callable[[Symbol], Symbol]  # gives a row's term from its sum of squares


def lower_nearest(program: Program, problem: Problem, metric: str, indices: Matrix) -> None:
    """Adds the steps that find each query's best rows of y.

    The problem's `out` points at each query's first distance, with a stride of 0 along the row. The problem's operand,
    if it has one, is y's sums of squares.
    """
    device, kernels, count = program.runtime.device, auxiliary_kernels(program.runtime.device), indices.shape[3]
    exact = _measuring_type(program)
    real = real_for(problem.a.dtype, problem.b.dtype) if device.has_float64 else exact
    is_centred, is_rounded = (
        _gains_by_centring(problem, metric),
        real == FLOAT32 and _gains_by_rounding(problem, device),
    )
    form = QuickForm.of(metric, problem.k, real, "int16" if is_rounded else problem.precision)
    error = _rounded_up(form.error)

    def term(squares: Symbol) -> Symbol:
        return form.term(squares, error)

    def bound(product: Symbol, x: Symbol, y: Symbol, *units: Symbol) -> Symbol:
        """The epilogue: a float32 lower bound on the measure. `units` scale a product of int16 rows back again."""
        product = product * (units[0] * units[1]) if units else product
        return product.build.cast(form.estimate(product, x, y, error), FLOAT32)

    most_columns, has_terms = kernels.most_selected(device, problem.k, count), False
    if is_direct := _gains_by_measuring(problem, metric, device) and not program.options.kernel:
        most_columns = _MEASURED_ROWS
    elif is_rounded or is_centred:
        most_columns = min(most_columns, _COPIED_BYTES // (problem.k * (2 if is_rounded else real.itemsize)))
    elif device.is_host and problem.m <= _FEW_QUERIES and not problem.operands:
        # A block of y is read once for its squares, and is small enough for the product then to find it in a cache.
        most_columns = max(_CACHED_BYTES // max(problem.k * problem.b.dtype.itemsize, 64), 64 * count)
    elif has_terms := not program.is_remote and program.options.memory is None:
        # The terms of all of y are computed once, ahead of the blocks.
        terms = _add_map(program, term, _add_squares(program, problem.b.transposed(), real, problem.operands))
        problem = replace(problem, operands=(replace(terms, shape=problem.out.shape),))

    def add_bounds(branch: Program, part: Problem) -> Problem:
        """Adds the steps that prepare a block, and returns the problem whose values are its lower bounds."""
        if is_direct:
            return _add_measures(branch, part, measure_of(metric))
        quick = _add_centring(branch, part, real) if is_centred else part
        quick = _add_rounding(branch, quick, term) if is_rounded else _add_terms(branch, quick, real, term, has_terms)
        return _with_epilogue(quick, bound)

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        reduced = reducing.add_records(branch, add_bounds(branch, part), _segments(part, count))
        best = reducing.words_of(part.out, exact)  # each query's best (measure, column) pairs so far
        if not block.is_first:
            reducing.shift_columns(branch, reducing.second_words(best, column_type(exact)), hop)
        measured = replace(part, out=reduced, accumulator=exact, epilogue=Expression.plain(exact), operands=())
        branch.launch(kernels.selecting(device, measured, measure_of(metric), best, problem.out.dtype, block.is_first))

    # `outline` has the types of each block's product, from which the blocks' size is planned.
    build = Builder(real, {})
    keys = build.expression(build.cast(build.node("sum", sums := _sum_type(problem, real)), FLOAT32))[0]
    outline, segments = replace(problem, accumulator=sums, epilogue=keys), _segments(problem, count)
    best, start = reducing.in_blocks(program, outline, exact, 2 * count, segments, add_block, most_columns)
    found = replace(problem.out, shape=indices.shape, strides=(*problem.out.strides[:3], problem.out.dtype.itemsize))
    for finish in (
        rewrite.mapped(lambda measure: metrics.distance(metric, measure), found, reducing.first_words(best)),
        rewrite.mapped(lambda column: column + start, indices, reducing.second_words(best, column_type(exact))),
    ):
        program.emit_auxiliary(rewrite.upright(finish), on=program.home)


def lower_distances(program: Program, problem: Problem, metric: str, is_symmetric: bool) -> None:
    """Adds the steps that store every Euclidean or cosine distance. `is_symmetric` is as in `Search`."""
    device, stored = program.runtime.device, problem.out.dtype
    # `tolerance` is the relative error that docs/reference/nearest.md allows a Euclidean distance.
    exact, tolerance = _measuring_type(program), 1e-9 if stored == FLOAT64 else 1e-4
    narrow_doubt = QuickForm.of(metric, problem.k, FLOAT32).doubt(tolerance)
    is_narrow = real_for(problem.a.dtype, problem.b.dtype, stored) == FLOAT32
    is_narrow &= narrow_doubt <= (_MOST_HOST_DOUBT if device.is_host else _MOST_GPU_DOUBT)
    real = FLOAT32 if is_narrow else exact
    form = QuickForm.of(metric, problem.k, real)

    def trusted(product: Symbol, x: Symbol, y: Symbol) -> Symbol:
        return product.build.for_store(form.trusted_distance(product, x, y, _rounded_up(form.doubt(tolerance))), stored)

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        # The centre depends on the block, so it would spoil batch invariance, and the symmetry between two blocks.
        is_whole_square = is_symmetric and part.sizes == problem.sizes
        is_centred = _gains_by_centring(problem, metric) and (is_whole_square or not problem.batch_invariant)
        quick = _add_centring(branch, part, real) if is_centred else part
        quick = _add_terms(branch, replace(quick, precision="ieee"), real, lambda squares: form.term(squares, 0.0))
        branch.emit(_with_epilogue(quick, trusted))
        _add_measuring(branch, part, metric)

    budget.lower_blocks(program, problem, add_block, scratch=0)


def lower_inner_products(program: Program, problem: Problem) -> None:
    """Adds a plain product. A sum that overflows part of the way stays infinite or NaN, and is then measured."""
    if all(dtypes.is_exact(each.dtype) or each.dtype == dtypes.FLOAT16 for each in (problem.a, problem.b)):
        return program.lower(problem)  # no sum of products of these types can overflow the accumulator

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        branch.emit(part)
        _add_measuring(branch, part, "inner")

    budget.lower_blocks(program, problem, add_block, scratch=0)


def _measuring_type(program: Program) -> DType:
    return FLOAT64 if program.runtime.device.has_float64 else FLOAT32


def _add_measuring(program: Program, problem: Problem, metric: str) -> None:
    """Adds a launch that measures each pair that the product left in doubt, and overwrites its distance."""
    device = program.runtime.device
    build = Builder(exact := _measuring_type(program), {})
    value = build.for_store(metrics.distance(metric, build.node("sum", exact)), problem.out.dtype)
    measured = replace(problem, accumulator=exact, epilogue=build.expression(value)[0])
    program.launch(auxiliary_kernels(device).measuring(device, measured, measure_of(metric)))


def _rounded_up(number: float) -> float:
    """Rounds up to a power of sqrt(2). The number is compiled into a kernel, so this keeps the kernels few."""
    return float(2 ** (math.ceil(2 * math.log2(number)) / 2))


def _segments(problem: Problem, count: int) -> Reduction:
    """Returns the reduction that keeps each segment's two least bounds, with the width that should cost least.

    Narrow segments make many records, but a segment that holds two of the `count` best rows has to be measured whole.
    With width w, a query costs about `_RECORD_COST * n / w` for its records and `pairs / 2 * (w / n) * w * k` for such
    segments. The cube root below minimises the sum.
    """
    pairs = count * (count - 1) + 0.1  # the 0.1 allows for two bounds that are too close to tell apart
    width = (_RECORD_COST * problem.n**2 / (pairs * max(problem.k, 8))) ** (1 / 3)
    widest = min(power_of_two_above(int(0.7 * width) + 1), WIDEST_SEGMENT)  # 0.7 gives the nearest power of two
    return Reduction("least_two", reducing.width_for(problem.n, widest))


def _gains_by_centring(problem: Problem, metric: str) -> bool:
    """Whether to subtract a common centre from all the rows, so that fewer Euclidean estimates are in doubt.

    An estimate's error grows with the rows' distance from the origin. Short rows are cheap to copy, and are often
    coordinates, which lie far from the origin.
    """
    is_wide = min(problem.a.dtype.itemsize, problem.b.dtype.itemsize) >= 4
    return measure_of(metric) == "euclidean" and is_wide and 0 < problem.k <= _SHORT_ROW and problem.m > _FEW_QUERIES


def _gains_by_rounding(problem: Problem, device: Device) -> bool:
    """Whether to round the rows to int16 for the product, which x86 multiplies twice as fast as float32.

    Both sides must have many rows, to repay the cost of rounding. Very long rows are excluded, because the error of
    rounding grows with sqrt(K). The limits are empirical.
    """
    is_single = FLOAT32 in (problem.a.dtype, problem.b.dtype)
    return device.has_quick_int16 and is_single and min(problem.m, problem.n) >= 128 and _SHORT_ROW < problem.k <= 8192


def _gains_by_measuring(problem: Problem, metric: str, device: Device) -> bool:
    """Whether to skip the product and measure every row of y, which pays for a single query on the CPU.

    A measure that needs only one sum keeps up with memory, whereas a product would read y a second time for its
    squares. A cosine needs three sums, and does not gain.
    """
    y, is_one_sum = problem.b, problem.m == 1 and measure_of(metric) != "cosine"
    has_wide_rows = y.column_major and y.dtype.itemsize >= 4 and problem.k >= 2 * _SHORT_ROW
    return device.is_host and is_one_sum and has_wide_rows and not problem.operands


def _sum_type(problem: Problem, real: DType) -> DType:
    """The product's accumulator: int32 for rows of bytes whose sums cannot overflow it, and otherwise `real`."""
    are_bytes = all(dtypes.is_exact(each.dtype) and each.dtype.itemsize == 1 for each in (problem.a, problem.b))
    return dtypes.INT32 if are_bytes and problem.k * 255**2 < 2**31 else real


def _with_epilogue(problem: Problem, function: Callable[..., Symbol]) -> Problem:
    """Returns the problem with the epilogue `function(product, *operands)`, computed in the operands' type."""
    build = Builder(real := problem.operands[0].dtype, {})
    product = build.cast(build.node("sum", problem.accumulator), real)
    value = function(product, *(build.node("operand", real, detail=at) for at in range(len(problem.operands))))
    return replace(problem, epilogue=build.expression(value)[0])


def _spread(problem: Problem, x_row: Matrix, y_row: Matrix) -> tuple[Matrix, Matrix]:
    """Broadcasts a value for each row of x, and a value for each row of y, to M x N operands of the epilogue."""
    return replace(x_row.transposed(), shape=problem.out.shape), replace(y_row, shape=problem.out.shape)


def _add_terms(program: Program, problem: Problem, real: DType, term: Term, has_terms: bool = False) -> Problem:
    """Adds the steps that compute the rows' terms. Returns the problem with x's terms and y's as its operands.

    If the given problem has an operand, that is y's terms if `has_terms`, and otherwise y's sums of squares.
    """
    x = _add_map(program, term, _add_squares(program, problem.a, real, (), problem.batch_invariant))
    y = _add_squares(program, problem.b.transposed(), real, problem.operands, problem.batch_invariant)
    y = y if has_terms else _add_map(program, term, y)
    return replace(problem, accumulator=_sum_type(problem, real), operands=_spread(problem, x, y))


def _add_measures(program: Program, problem: Problem, measure: str) -> Problem:
    """Adds the steps that measure every pair. Returns a problem with K = 0 whose values are those measures.

    The measuring kernel is given the transposed problem, so that its threads share out the rows of y.
    """
    device, values = program.runtime.device, program.workspace.matrix(FLOAT32, problem.out.shape, pitch=16)
    # The kernel measures only what is in doubt, so the values start as minus infinity: a doubt for every metric.
    program.emit_auxiliary(rewrite.mapped(lambda unread: unread.build.apply("divide", -1.0, 0.0), values, values))
    build = Builder(FLOAT64, {})
    key = build.cast(build.apply("minimum", build.node("sum", FLOAT64), LARGEST_KEY), FLOAT32)
    measured = replace(problem, out=values, accumulator=FLOAT64, epilogue=build.expression(key)[0])
    program.launch(auxiliary_kernels(device).measuring(device, rewrite.transposed(measured), measure))
    return rewrite.mapped(lambda value: value, values, values)


def _add_rounding(program: Program, problem: Problem, term: Term) -> Problem:
    """Adds the steps that round x and y to int16, and returns the problem that multiplies the rounded rows.

    That problem's operands are x's terms, y's terms, x's units and y's units. `metrics.unit_of` defines a row's unit.
    """
    sides = []
    for rows, known in ((problem.a, ()), (problem.b.transposed(), problem.operands)):
        squares = _add_squares(program, rows, FLOAT32, known)
        terms, units = (_add_map(program, function, squares) for function in (term, metrics.unit_of))
        divisors = replace(units.transposed(), shape=rows.shape)
        sides.append((_add_map(program, operator.truediv, rows, divisors, dtype=dtypes.INT16), terms, units))
    (x, y), terms_of_both, units_of_both = zip(*sides, strict=True)
    operands = *_spread(problem, *terms_of_both), *_spread(problem, *units_of_both)
    return replace(problem, a=x, b=y.transposed(), accumulator=dtypes.INT32, operands=operands)


def _add_centring(program: Program, problem: Problem, real: DType) -> Problem:
    """Adds the steps that subtract a centre from every row, and returns the problem that multiplies those copies.

    The centre is the elementwise median of three rows of y, so that one outlier among the three does no harm.
    """
    y = problem.b.transposed()
    samples = [y.window((0, 0, row, 0), (1, 1, 1, problem.k)) for row in (0, problem.n // 2, problem.n - 1)]
    centre = _add_map(program, lambda *values: metrics.centre_of(real, *values), *samples, dtype=real)

    def moved(rows: Matrix) -> Matrix:
        origin = replace(centre, shape=rows.shape)
        return _add_map(program, lambda value, at: value.build.cast(value, real) - at, rows, origin, dtype=real)

    return replace(problem, a=moved(problem.a), b=moved(y).transposed(), operands=())


def _add_squares(
    program: Program, rows: Matrix, real: DType, known: Sequence[Matrix] = (), batch_invariant: bool = False
) -> Matrix:
    """Returns a one-row matrix of each row's sum of squares: `known[0]` if its type is `real`, or else a new one."""
    shape = (1, 1, 1, rows.shape[2])
    if known and known[0].dtype == real:
        return known[0].window((0, 0, 0, 0), shape)
    squares = program.workspace.matrix(real, shape, pitch=16)
    program.emit_auxiliary(replace(rewrite.squares(rows, squares), batch_invariant=batch_invariant))
    return squares


def _add_map(program: Program, function: Callable[..., Symbol], *sources: Matrix, dtype: DType | None = None) -> Matrix:
    """Adds a launch that applies `function` to the sources elementwise, and returns the scratch that it fills."""
    target = program.workspace.matrix(dtype or sources[0].dtype, sources[0].shape, pitch=16)
    program.emit_auxiliary(rewrite.mapped(function, target, *sources))
    return target
