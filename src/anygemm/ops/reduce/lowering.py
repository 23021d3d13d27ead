"""Lowers a product whose rows are each reduced to one value.

A row is divided into *segments* of up to 256 columns, and each segment is reduced to a *record* of one or two *words*,
such as a maximum and its column. `core/reduction.py` lists the records. The steps are:

1. The product's kernel stores a record for each segment. Or, if it cannot or that is slower, it stores its values in
   scratch, and an auxiliary kernel makes the records.
2. Further launches reduce the records until each row has one.
3. If the product is cut into blocks of columns, that record is merged with the one left by the row's earlier blocks.
4. A last launch turns each row's record into the result.

`ops/search/lowering.py` uses step 1 and the loop over blocks.
"""

import contextlib
from dataclasses import replace

import numpy as np

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.problem import COLUMNS, Problem
from anygemm.core.reduction import WIDEST_SEGMENT, Reduction
from anygemm.epilogue.builder import Symbol
from anygemm.generators.registry import auxiliary_kernels
from anygemm.ops.rules import ENCODING_RULES
from anygemm.planning.blocks import budget
from anygemm.planning.blocks.blocking import Block
from anygemm.planning.choice import Choice
from anygemm.planning.program import Program
from anygemm.planning.rules import Rule, always
from anygemm.support.dtypes import DType
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import ceil_div, power_of_two_above

NARROWEST_SEGMENT = 16  # in columns
_LATER_WIDTH = 32  # the records that each launch of step 2 reduces to one
# A kernel's estimate is multiplied by this for each halving of its segments' width, which doubles the records.
_NARROWING_COST = 1.05


def rules_for(op: str) -> tuple[Rule[Problem], ...]:
    return (*ENCODING_RULES, Rule("reduce rows", always, lambda program, problem: _lower(program, problem, op)))


def _lower(program: Program, problem: Problem, op: str) -> None:
    """Adds all the steps of a reduced product. The problem's `out` is the result, with a stride of 0 along each row."""
    dtype, whole = problem.epilogue.dtype, Reduction(op, WIDEST_SEGMENT)
    first = Reduction(op, width_for(problem.n, WIDEST_SEGMENT))
    result = problem.out.window((0, 0, 0, 0), (*problem.out.shape[:3], 1))
    if not problem.n:  # an empty row's sum is 0, and its logsumexp is log(0)

        def of_nothing(unread: Symbol) -> Symbol:
            zero = unread.build.cast(0, dtype)
            return zero if op == "sum" else zero.build.apply("log", zero)

        fill = rewrite.mapped(of_nothing, result, result)
        return program.emit(fill, program.choose_auxiliary(fill, program.home), on=program.home)

    def add_block(branch: Program, part: Problem, block: Block, hop: int) -> None:
        state = words_of(part.out, dtype)  # two records for each row: that of the blocks so far, then this block's
        records = add_records(branch, part, first)
        target = state.window((0, 0, 0, whole.words * (not block.is_first)), (*state.shape[:3], whole.words))
        _reduce_records(branch, records, op, target)
        if not block.is_first:
            if whole.gives_columns:
                so_far = state.window((0, 0, 0, 0), target.shape)
                shift_columns(branch, second_words(so_far, whole.second_type(dtype)), hop)
            _reduce_records(branch, state, op, state)

    state, last_start = in_blocks(program, problem, dtype, 2 * whole.words, first, add_block)
    record = state.window((0, 0, 0, 0), (*state.shape[:3], whole.words))
    parts = [first_words(record), second_words(record, whole.second_type(dtype))] if whole.words == 2 else [record]

    def finish(value: Symbol, second: Symbol | None = None) -> Symbol:
        """Turns the words of a row's last record into its result. Columns are still numbered from `last_start`."""
        if second is None:
            return value
        return second + last_start if whole.gives_columns else value + value.build.apply("log", second)

    program.emit_auxiliary(rewrite.upright(rewrite.mapped(finish, result, *parts)), on=program.home)


def width_for(columns: int, widest: int) -> int:
    """The width of the segments for rows of this many columns: a power of two from NARROWEST_SEGMENT to `widest`."""
    return max(min(power_of_two_above(columns), widest), NARROWEST_SEGMENT)


def in_blocks(
    program: Program,
    problem: Problem,
    dtype: DType,
    words: int,
    reduction: Reduction,
    add_block: budget.BlockLowering,
    most_columns: float = np.inf,
) -> tuple[Matrix, int]:
    """Cuts a reduced product into blocks that fit in memory, and has `add_block` add the steps of each kind of block.

    Each row has a state of `words` values of `dtype`, which passes from one block of columns to the next. A block finds
    the state in its problem's `out`, where all of a row's words are one opaque element that is broadcast along the row.
    `words_of` splits that element up again.

    Returns the state as a matrix of words, and the column at which the last block starts.
    """
    itemsize = problem.epilogue.dtype.itemsize
    kept = program.workspace.matrix(np.dtype(f"V{words * dtype.itemsize}"), (*problem.out.shape[:3], 1))
    # `scratch` is the bytes needed for each element of a block. The extra 5% is a margin: step 2 needs about 3% more.
    record_bytes = 1.05 * reduction.words * itemsize
    if fused := best_fused(program, problem, reduction):
        scratch = record_bytes / fused[0].width
    else:
        scratch = record_bytes / reduction.width + itemsize
    chained = replace(problem, out=replace(kept, shape=problem.out.shape))
    blocking = budget.lower_blocks(program, chained, add_block, scratch, is_chained=True, most_columns=most_columns)
    return words_of(kept, dtype), (blocking.counts[COLUMNS] - 1) * blocking.shape[COLUMNS]


def words_of(kept: Matrix, dtype: DType) -> Matrix:
    """Views the state that `in_blocks` keeps, one opaque element for each row, as rows of words of `dtype`."""
    count = kept.dtype.itemsize // dtype.itemsize
    return replace(kept, dtype=dtype, shape=(*kept.shape[:3], count), strides=(*kept.strides[:3], dtype.itemsize))


def first_words(records: Matrix) -> Matrix:
    """Views the first word of each two-word record."""
    count = records.shape[3] // 2
    stride = 2 * records.dtype.itemsize * (count > 1)
    return replace(records, shape=(*records.shape[:3], count), strides=(*records.strides[:3], stride))


def second_words(records: Matrix, dtype: DType) -> Matrix:
    """Views the second word of each two-word record, as `dtype`."""
    return replace(first_words(records).shifted(dtype.itemsize), dtype=dtype)


def shift_columns(program: Program, columns: Matrix, hop: int) -> None:
    """Adds a launch that subtracts `hop`, the width of a block, from the column numbers that earlier blocks left.

    Columns are thus always numbered from the start of the latest block, so no kernel needs to know where its block is.
    """
    program.emit_auxiliary(rewrite.upright(rewrite.mapped(lambda column: column - hop, columns, columns)))


def add_records(program: Program, problem: Problem, reduction: Reduction) -> Matrix:
    """Adds the steps that make a product's records. Returns the reduced matrix, whose `records` are in scratch.

    The product's own kernel stores the records if that should be quickest, perhaps for narrower segments than
    `reduction` asks for. Otherwise the kernel stores its values, and a second launch reduces them.
    """
    dtype = problem.epilogue.dtype
    if fused := best_fused(program, problem, reduction):
        reduced = replace(problem, out=_room(program, problem.out.shape, dtype, fused[0]))
        program.emit(reduced, fused[1])
        return reduced.out
    values = program.workspace.matrix(dtype, problem.out.shape, pitch=16)
    program.emit(replace(problem, out=values))
    return add_summary(program, _room(program, values.shape, dtype, reduction), values)


def best_fused(program: Program, problem: Problem, reduction: Reduction) -> tuple[Reduction, Choice] | None:
    """Returns the quickest kernel that stores records itself, and the reduction at the width that this kernel uses.

    Returns None if no kernel can store records, or if it is quicker to store the values and reduce them afterwards.
    """
    device, dtype = program.runtime.device, problem.epilogue.dtype
    values = Matrix.dense(problem.out.slot, dtype, problem.out.shape, pitch=16)
    options: list[tuple[float, tuple[Reduction, Choice] | None]] = []
    if problem.batch_invariant and not device.is_host:  # each GPU kernel reduces a segment in a different order
        return None
    narrower = [] if device.is_host else [width for width in (128, 64, 32, 16) if width < reduction.width]
    for halvings, width in enumerate([reduction.width, *narrower]):
        narrowed = reduction._replace(width=width)
        with contextlib.suppress(UnsupportedError):
            choice = program.choose(replace(problem, out=values.reduced(narrowed)))
            options.append((choice.estimate * _NARROWING_COST**halvings, (narrowed, choice)))
    if options and not (problem.batch_invariant or problem.fills_squares):
        # Storing the values and reading them back is charged as three passes over them.
        trips = 3 * values.byte_count / device.bandwidth
        options.append((program.choose(replace(problem, out=values)).estimate + trips + device.launch_seconds, None))
    return min(options, key=lambda option: option[0], default=(0, None))[1]


def _room(program: Program, shape: tuple[int, int, int, int], dtype: DType, reduction: Reduction) -> Matrix:
    """Reserves scratch for the records of a product of this shape, and returns the reduced matrix."""
    reduced = Matrix.dense(0, dtype, shape).reduced(reduction)
    return replace(reduced, slot=program.workspace.reserve(reduced.span[1]))


def add_summary(program: Program, reduced: Matrix, values: Matrix, *tags: Matrix) -> Matrix:
    """Adds a launch that reduces `values`, with any tags, to the records of `reduced`. Returns `reduced`."""
    problem = rewrite.mapped(lambda value: value, reduced, values)
    problem = replace(problem, operands=(values, *tags), accumulator=reduced.dtype)
    program.launch(auxiliary_kernels(program.runtime.device).summarising(program.runtime.device, problem))
    return reduced


def _reduce_records(program: Program, reduced: Matrix, op: str, target: Matrix) -> None:
    """Adds launches that reduce each row's records to one, which is stored at the start of that row of `target`.

    `reduced` is either a reduced matrix, or a plain matrix of the records' words.
    """
    records, is_done = reduced.records if reduced.reduction else reduced, False
    later = Reduction(op, _LATER_WIDTH, has_tags=Reduction(op, 0).words == 2)
    while not is_done:
        parts = (
            [first_words(records), second_words(records, later.second_type(records.dtype))]
            if later.has_tags
            else [records]
        )
        if is_done := ceil_div(parts[0].shape[3], later.width) == 1:
            reduced = replace(target, shape=parts[0].shape, strides=(*target.strides[:3], 0), reduction=later)
        else:
            reduced = _room(program, parts[0].shape, records.dtype, later)
        records = add_summary(program, reduced, *parts).records
