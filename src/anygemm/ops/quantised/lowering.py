"""Lowers a product with quantised weights that no kernel can read as they stand.

`core/encoding.py` defines the terms line, panel and slab, and describes weights that are sideways or reordered.
"""

from dataclasses import replace

from anygemm.core.encoding import LINES
from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem, plain_precision
from anygemm.generators.registry import auxiliary_kernels, eligible_families
from anygemm.planning.blocks.blocking import BudgetError
from anygemm.planning.program import Program
from anygemm.support import dtypes
from anygemm.support.sizes import round_up


def make_readable(program: Program, problem: Problem) -> Problem:
    """Returns an equivalent problem whose B a kernel can read, and adds any steps that prepare its operands.

    If no eligible kernel reads the codes, B is decoded into scratch. If B is only stored in another order along K, the
    columns of A are gathered into that order. These steps run on the device that holds the arrays. Raises BudgetError
    if their scratch exceeds the caller's `memory`.
    """
    b, coded = problem.b, problem.b.coded
    assert coded
    families = eligible_families(program.runtime.device, program.options.kernel)
    if coded.is_sideways or not any(Feature.CODES in family.features for family in families):
        program.notes.append("no kernel reads the quantised weights this way, so they are decoded first")
        lines = _decoded(program, b.stacked() if coded.is_sideways else b.stacked().transposed())
        plain = b.read_from(lines if coded.is_sideways else lines.transposed())
        problem = replace(problem, b=plain, precision=plain_precision(problem.precision))
    elif coded.is_reordered:
        program.notes.append("the weights are stored in the order of their groups, so A is gathered likewise")
        a = _gathered(program, problem.a, _index_list(b, 0, coded.depth))
        in_order = replace(coded, is_reordered=False)
        problem = replace(problem, a=a, b=replace(b, shape=(*b.shape[:2], coded.depth, b.shape[3]), encoding=in_order))
    if not program.is_remote and program.memory > (program.options.memory or program.memory):
        raise BudgetError(program.options.memory or 0, program.memory)
    return problem


def _index_list(weights: Matrix, skipped: int, length: int) -> Matrix:
    """Describes one of the two int32 lists that follow reordered weights. It starts `skipped` entries past them.

    If the weights are a batch or have groups, so has the list.
    """
    panels = replace(weights, shape=(1, 1, *weights.shape[2:]), groups=None).span[1]
    shape, strides = (*weights.shape[:2], 1, length), (*weights.strides[:2], 0, 4)
    return Matrix(weights.slot, dtypes.INT32, shape, strides, groups=weights.groups).shifted(panels + 4 * skipped)


def _decoded(program: Program, lines: Matrix) -> Matrix:
    """Adds the steps that decode weights to floats. Returns a matrix with one line in each row, in the order of K.

    The experts of a stack, which lie along the inner batch axis, are decoded as one tall matrix.
    """
    assert lines.coded
    (n, k), depth, device = lines.shape[2:], lines.coded.depth, program.home.device
    lines_apart = lines.strides[1] * LINES // lines.coded.panel_bytes
    count = lines.shape[1] if lines_apart else 1
    height = (count - 1) * lines_apart + n
    stored = replace(lines, shape=(1, 1, height, depth), strides=(0, 0, lines.coded.panel_bytes // LINES, 0))
    if device.is_host:
        # The CPU's kernel writes whole panels and slabs, so both sides are padded. It stores the lines side by side.
        room = program.workspace.matrix(lines.dtype, (1, 1, round_up(depth, LINES), round_up(height, LINES)))
        room = room.transposed()
    else:
        room = program.workspace.matrix(lines.dtype, stored.shape, pitch=16)
    tall = room.window((0, 0, 0, 0), stored.shape)
    program.launch(auxiliary_kernels(device).decoding(device, stored, tall), on=program.home)
    plain = replace(tall, strides=(0, lines_apart * room.strides[2], *tall.strides[2:]))
    plain = plain.window((0, 0, 0, 0), (1, count, n, depth))
    return _gathered(program, plain, _index_list(lines, depth, k)) if lines.coded.is_reordered else plain


def _gathered(program: Program, source: Matrix, picks: Matrix) -> Matrix:
    """Adds a launch that copies column `picks[j]` of `source` to column j of a new matrix. Returns that matrix."""
    device = program.home.device
    target = program.workspace.matrix(dtypes.native(source.dtype), (*source.shape[:3], picks.shape[3]), pitch=16)
    program.launch(auxiliary_kernels(device).gathering(device, source, picks, target), on=program.home)
    return target
