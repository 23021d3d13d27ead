"""Lowers `nearest` and `distances`: a product estimates every distance, and a last launch measures those in doubt.

To *measure* a pair is to sum its distance directly from its two rows, in float64 if the device has it. `metrics.py`
defines measures, terms and estimates, and `core/reduction.py` defines segments, records and keys.

`nearest` takes these steps for each block of y:

1. The product's epilogue gives a lower bound on each pair's measure.
2. For each segment of a query's row, only the two least bounds are stored.
3. A last launch measures every row of y whose bound may beat the query's k-th best, and updates the query's list.

A small search on the CPU is instead one launch, which measures every pair.

`distances` stores each estimate that is accurate enough, and -1 in place of the rest, which a last launch measures. A
metric that the product sums directly (see `direct_sums.py`) leaves nothing in doubt.

The problem's A is x and its B is y transposed, so M counts the queries, N the rows of y, and K the elements of a row.
In this module `real` is the float type of the estimates, and `exact` is the type in which pairs are measured.
"""

import functools
import math
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.measures import real_for
from anygemm.core.problem import Problem
from anygemm.core.reduction import LARGEST_KEY, WIDEST_SEGMENT, Reduction, column_type
from anygemm.epilogue.builder import Builder, Symbol
from anygemm.epilogue.expression import Expression
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.family import Device
from anygemm.generators.registry import auxiliary_kernels, host_kernels
from anygemm.ops.reduce import lowering as reducing
from anygemm.ops.search import direct_sums, metrics, preparing
from anygemm.ops.search.metrics import QUICK_METRICS, QuickForm, Summing, measure_of
from anygemm.ops.search.preparing import add_map, add_squares, sum_type, with_epilogue
from anygemm.ops.search.traits import Traits
from anygemm.planning.blocks import budget
from anygemm.planning.blocks.blocking import Block
from anygemm.planning.program import Program
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT32, FLOAT64, INT32, DType
from anygemm.support.sizes import power_of_two_above

# These thresholds choose between routes. They are empirical, and affect speed but not accuracy.
_FEW_QUERIES, _SHORT_ROW = 32, 32  # up to these, x counts as having few rows, and a row as having few elements
_MEMORY_BOUND_QUERIES = 256  # with no more queries, tensor cores multiply about as fast as y arrives
_LONG_ROW = 256  # from this many elements, halving a symmetric product saves more than a pass over its result costs
# The most bytes of y in one block: if it should stay in a CPU's cache, and if it is copied to centre or round it.
_CACHED_BYTES, _COPIED_BYTES = 8 << 20, 128 << 20
_MEASURED_ROWS = 1 << 18  # the most rows of y in one block, if every row is measured and there is no product
_SMALL_SEARCH = 1 << 21  # the most of M * N * (K + 64) for which the CPU measures every pair in one launch
_RECORD_COST = 24  # handling one record takes as long as measuring this many elements
# If float32's `QuickForm.doubt` is above this, `distances` would measure enough pairs to make float64 quicker.
_MOST_HOST_DOUBT, _MOST_GPU_DOUBT = 0.02, 0.25


def lower_nearest(program: Program, problem: Problem, metric: str, indices: Matrix, traits: Traits) -> None:
    """Adds the steps that find each query's best rows of y.

    The problem's `out` points at each query's first distance, with a stride of 0 along the row. The problem's operand,
    if it has one, is y's sums of squares.
    """
    device, kernels, count = program.runtime.device, auxiliary_kernels(program.runtime.device), indices.shape[3]
    exact, measure = _measuring_type(program), measure_of(metric)
    found = replace(problem.out, shape=indices.shape, strides=(*problem.out.strides[:3], problem.out.dtype.itemsize))
    is_unconstrained = not program.options.kernel and program.options.memory is None
    if isinstance(device, CpuDevice) and is_unconstrained and problem.m * problem.n * (problem.k + 64) <= _SMALL_SEARCH:
        searching = host_kernels().searching(device, _as_measured(program, problem, metric), measure, found, indices)
        return program.launch(searching)

    route = _Route(program, problem, metric, traits, count)
    if route.has_terms:  # the terms of all of y are computed once, ahead of the blocks
        terms = add_map(program, route.term, add_squares(program, problem.b.transposed(), route.real, problem.operands))
        problem = replace(problem, operands=(replace(terms, shape=problem.out.shape),))

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        part = preparing.add_contiguous_rows(branch, part) if route.copies_rows else part
        bounds, fractions = route.add_bounds(branch, part), list[Matrix]()
        if traits.has_ties:
            bounds, *fractions = _add_repeat_filter(branch, bounds, part.b.transposed(), count)
        reduced = reducing.add_records(branch, bounds, _segments(part, count))
        best = reducing.words_of(part.out, exact)  # each query's best (measure, column) pairs so far
        if not block.is_first:
            reducing.shift_columns(branch, reducing.second_words(best, column_type(exact)), hop)
        measured = Problem(part.a, part.b, reduced, exact, Expression.plain(exact), tuple(fractions))
        branch.launch(kernels.selecting(device, measured, measure, best, problem.out.dtype, block.is_first))

    outline, segments = route.outline(program, problem), _segments(problem, count)
    most_columns = min(route.most_columns, kernels.most_selected(device, problem.k, count))
    best, start = reducing.in_blocks(program, outline, exact, 2 * count, segments, add_block, most_columns)
    for finish in (
        rewrite.mapped(lambda value: metrics.distance(metric, value), found, reducing.first_words(best)),
        rewrite.mapped(lambda column: column + start, indices, reducing.second_words(best, column_type(exact))),
    ):
        program.emit_auxiliary(rewrite.upright(finish), on=program.home)


class _Route:
    """Decides how `nearest` finds its lower bounds, and adds the steps for them."""

    def __init__(self, program: Program, problem: Problem, metric: str, traits: Traits, count: int) -> None:
        device, y, self.measure = program.runtime.device, problem.b, measure_of(metric)
        self.sums_directly = metric not in QUICK_METRICS or (traits.is_crowded and self.measure == "euclidean")
        self.real = real_for(problem.a.dtype, y.dtype) if device.has_float64 else FLOAT32
        if traits.is_crowded and not self.sums_directly:
            self.real = FLOAT64
        self.measures_all = not (self.sums_directly or program.options.kernel) and _gains_by_measuring(
            problem, metric, device
        )
        is_quick = not (self.sums_directly or self.measures_all)
        self.is_centred = is_quick and _gains_by_centring(problem, metric)
        is_single = self.real == FLOAT32 and FLOAT32 in (problem.a.dtype, y.dtype)
        self.is_rounded = is_quick and (is_single or traits.is_spread) and _gains_by_rounding(problem, device)
        self.real = FLOAT32 if self.is_rounded else self.real
        # A CPU measures a row slowly if each of its elements lies in another cache line.
        self.copies_rows = device.is_host and problem.k > 0 and not y.column_major and problem.m > _FEW_QUERIES
        self.form = QuickForm.of(metric, problem.k, self.real, "int16" if self.is_rounded else problem.precision)
        self.error = _rounded_up(self.form.error)

        copied = 2 * self.is_rounded + self.real.itemsize * self.is_centred + y.dtype.itemsize * self.copies_rows
        self.most_columns, self.has_terms, self.fills_squares = math.inf, False, False
        if self.measures_all:
            self.most_columns = _MEASURED_ROWS
        elif copied:
            self.most_columns = max(_COPIED_BYTES // max(problem.k * copied, 1), 1)
        elif is_quick and device.is_host and problem.m <= _FEW_QUERIES and not problem.operands:
            # A block of y is read once for its squares, and is small enough for the product then to find it in a cache.
            self.most_columns = max(_CACHED_BYTES // max(problem.k * y.dtype.itemsize, 64), 64 * count)
        elif is_quick and self._may_fill_squares(program, problem, count):
            self.fills_squares = True
        else:
            self.has_terms = is_quick and not program.is_remote and program.options.memory is None

    def _may_fill_squares(self, program: Program, problem: Problem, count: int) -> bool:
        """Whether the product is bound by reading y, and its kernel can sum y's squares on the way."""
        is_whole = not (program.is_remote or program.options.memory or program.options.kernel)
        if not is_whole or problem.operands or problem.m > _MEMORY_BOUND_QUERIES or self.real != FLOAT32:
            return False
        outline = replace(self.outline(program, problem), fills_squares=True)
        return bool(reducing.best_fused(program, outline, _segments(problem, count)))

    def term(self, squares: Symbol) -> Symbol:
        return self.form.term(squares, self.error)

    def outline(self, program: Program, problem: Problem) -> Problem:
        """Returns a problem with the types of each block's product, from which the blocks' size is planned."""
        if self.sums_directly:
            problem = direct_sums.outline(program, problem, self.measure, self.real)
        else:
            problem = replace(problem, accumulator=sum_type(problem, self.real))
        return with_epilogue(problem, FLOAT32, lambda product, *_: product)

    def add_bounds(self, program: Program, block: Problem) -> Problem:
        """Adds the steps that prepare a block, and returns the problem whose values are its float32 lower bounds."""
        if self.measures_all:
            return _add_measures(program, block, self.measure)
        if self.sums_directly:
            lowered = functools.partial(direct_sums.lower_bound, measure=self.measure, depth=block.k)
            return direct_sums.add_sums(program, block, self.measure, self.real, lowered)
        if self.fills_squares:
            block = preparing.add_terms_of_x(program, block, self.term)
            return with_epilogue(block, FLOAT32, lambda product, y, x: self._bound(product, x, self.term(y)))
        block = preparing.add_centring(program, block, self.real) if self.is_centred else block
        if self.is_rounded:
            block = preparing.add_rounding(program, block, self.term)
        else:
            block = preparing.add_terms(program, block, self.real, self.term, self.has_terms)
        return with_epilogue(block, self.real, self._bound)

    def _bound(self, product: Symbol, x: Symbol, y: Symbol, *units: Symbol) -> Symbol:
        """The epilogue of the quick form, given the rows' terms. `units` scale a product of int16 rows back again."""
        product = product * (units[0] * units[1]) if units else product
        return product.build.cast(self.form.estimate(product, x, y, self.error), FLOAT32)


def _add_repeat_filter(program: Program, bounds: Problem, rows: Matrix, count: int) -> tuple[Problem, Matrix]:
    """Adds the steps that rule out each row that repeats `count` earlier ones, since a tie goes to the lower index.

    Returns the problem with the largest key as the bound of those rows, and an int32 flag for the selection, which
    says whether any row holds a fraction.
    """
    repeats = program.workspace.matrix(dtypes.BOOL, (1, 1, 1, bounds.n), pitch=16)
    fractions = program.workspace.matrix(INT32, (1, 1, 1, 1))
    program.emit_auxiliary(rewrite.mapped(lambda unread: unread.build.cast(0, INT32), fractions, fractions))
    device = program.runtime.device
    assert isinstance(device, CpuDevice)
    program.launch(host_kernels().finding_repeats(device, rows, count, repeats, fractions))
    build = Builder(FLOAT32, {})
    is_repeat = build.node("operand", dtypes.BOOL, detail=len(bounds.operands))
    epilogue = build.pruned(build.where(is_repeat, LARGEST_KEY, build.resume(bounds.epilogue)))
    operands = (*bounds.operands, replace(repeats, shape=bounds.out.shape))
    return replace(bounds, epilogue=epilogue, operands=operands), fractions


def _tolerance(stored: DType) -> float:
    """Returns the relative error that docs/reference/nearest.md allows a distance."""
    return 1e-9 if stored == FLOAT64 else 1e-4


def _quickest_type(program: Program, problem: Problem, metric: str) -> DType:
    """Returns the narrowest type in which `distances` is accurate enough, and leaves few pairs in doubt."""
    stored, is_host = problem.out.dtype, program.runtime.device.is_host
    is_narrow = real_for(problem.a.dtype, problem.b.dtype, FLOAT32 if stored == INT32 else stored) == FLOAT32
    if metric == "manhattan":  # each addition may lose half an ulp
        is_narrow &= (problem.k + 2) * 2**-24 <= _tolerance(stored)
    elif metric in QUICK_METRICS:
        doubt = QuickForm.of(metric, problem.k, FLOAT32).doubt(_tolerance(stored))
        is_narrow &= doubt <= (_MOST_HOST_DOUBT if is_host else _MOST_GPU_DOUBT)
    return FLOAT32 if is_narrow else _measuring_type(program)


def lower_distances(
    program: Program, problem: Problem, metric: str, is_symmetric: bool, traits: Traits, summing: Summing | None
) -> None:
    """Adds the steps that store every distance of any metric but "inner". The last three are as in `Search`."""
    stored, measure, tolerance = problem.out.dtype, measure_of(metric), _tolerance(problem.out.dtype)
    if traits.is_crowded and measure == "euclidean" and not (summing and summing.is_direct):
        summing = Summing(FLOAT64, is_direct=True)  # a square of float32 might overflow or underflow
    real, is_direct = summing or (_quickest_type(program, problem, metric), False)
    sums_directly = metric not in QUICK_METRICS or (is_direct and measure == "euclidean")
    form = QuickForm.of(metric, problem.k, real)

    def from_sum(total: Symbol) -> Symbol:
        return total.build.for_store(total.build.apply("sqrt", total) if metric == "euclidean" else total, stored)

    def term(squares: Symbol) -> Symbol:
        return form.term(squares, 0.0)

    def trusted(product: Symbol, x: Symbol, y: Symbol) -> Symbol:
        return product.build.for_store(form.trusted_distance(product, x, y, _rounded_up(form.doubt(tolerance))), stored)

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        is_whole_square = is_symmetric and part.sizes == problem.sizes
        part = replace(part, precision="ieee", is_gram=is_whole_square and not program.options.kernel)
        if sums_directly:
            return branch.emit(direct_sums.add_sums(branch, part, measure, real, from_sum))
        # The centre depends on the block, so it would spoil batch invariance, and the symmetry between two blocks.
        is_centred = _gains_by_centring(problem, metric) and (is_whole_square or not problem.batch_invariant)
        quick = preparing.add_centring(branch, part, real) if is_centred else part
        # Without an epilogue, the kernel computes only one triangle, and mirrors it.
        is_mirrored = quick.is_gram and quick.k >= _LONG_ROW and sum_type(quick, real) == stored
        product = rewrite.sums_only(quick, quick.out)
        if is_mirrored and branch.runtime.device.is_host:
            branch.emit(product)
            quick = with_epilogue(preparing.add_terms_from_diagonal(branch, quick, term), real, trusted)
        else:
            quick = with_epilogue(preparing.add_terms(branch, quick, real, term), real, trusted)
            branch.emit(product if is_mirrored else replace(quick, is_gram=False))
        if is_mirrored:
            branch.emit_auxiliary(replace(rewrite.resumed(rewrite.epilogue_only(quick), quick.out), is_gram=False))
        _add_measuring(branch, replace(part, is_gram=False), metric)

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


def _as_measured(program: Program, problem: Problem, metric: str) -> Problem:
    """Returns the problem whose sums are measures, and whose epilogue turns them into distances."""
    build = Builder(exact := _measuring_type(program), {})
    value = build.for_store(metrics.distance(metric, build.node("sum", exact)), problem.out.dtype)
    return replace(problem, accumulator=exact, epilogue=build.pruned(value))


def _add_measuring(program: Program, problem: Problem, metric: str) -> None:
    """Adds a launch that measures each pair that the product left in doubt, and overwrites its distance."""
    device, measured = program.runtime.device, _as_measured(program, problem, metric)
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
    return device.has_quick_int16 and min(problem.m, problem.n) >= 128 and _SHORT_ROW < problem.k <= 8192


def _gains_by_measuring(problem: Problem, metric: str, device: Device) -> bool:
    """Whether to skip the product and measure every row of y, which pays for a single query on the CPU.

    A measure that needs only one sum keeps up with memory, whereas a product would read y a second time for its
    squares. A cosine needs three sums, and does not gain.
    """
    y, is_one_sum = problem.b, problem.m == 1 and measure_of(metric) != "cosine"
    has_wide_rows = y.column_major and y.dtype.itemsize >= 4 and problem.k >= 2 * _SHORT_ROW
    return device.is_host and is_one_sum and has_wide_rows and not problem.operands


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
