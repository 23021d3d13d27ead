"""Says when the Hopper kernel can do more than a plain product: gather rows, gate, normalise, or store twice."""

from dataclasses import replace

from anygemm.core.encoding import LINES
from anygemm.core.problem import Problem
from anygemm.generators.tensor_core.wgmma_layout import Inputs, Layout

MOST_NORMED_ROWS = 8  # the width of the narrowest tile
_TARGET_ALIGNMENT = 128  # TMA's targets in shared memory start on multiples of this many bytes


def problem_refusal(problem: Problem, inputs: Inputs) -> str | None:
    """Returns why no configuration can take the problem's further features, or None."""
    gate, parts, picks = problem.out.gate, problem.b_parts, problem.a.picks
    is_16_bit = inputs.arithmetic.a.itemsize == problem.a.dtype.itemsize == 2
    if (picks or gate or parts or problem.norm) and (not is_16_bit or inputs.rounds_rows):
        return "it takes picked rows, gates, norms and weights in several arrays only with 16-bit floats"
    if (picks and not problem.groups) or (gate and not (problem.groups or parts)):
        return "it picks rows only in grouped products, and applies gates only there or to two arrays of weights"
    is_read_by_lanes = picks or problem.norm
    if is_read_by_lanes and (inputs.rows.staged or inputs.rows.is_ragged or not inputs.rows.k_major):
        return "picked or normalised rows must be contiguous, and made of aligned pieces of 16 bytes"
    if is_read_by_lanes and problem.a.strides[2] * (problem.m if problem.norm else 1) >= 2**31:
        return "picked or normalised rows must be under 2 GiB apart"
    if gate and not (inputs.stores_by_tma and problem.out.dtype.itemsize == 2):
        return "a gated result must have aligned rows of 16-bit floats"
    if problem.second_epilogue and not (
        inputs.stores_by_tma and replace(problem.operands[-1], slot=problem.out.slot) == problem.out
    ):
        return "two results must be laid out alike, with aligned rows"
    if problem.records and (problem.out.dtype.itemsize != 2 or gate or problem.second_epilogue):
        return "it stores records beside only one plain result of 16-bit floats"
    return _norm_refusal(problem, inputs) or _parts_refusal(problem, inputs) or _halves_refusal(problem, inputs)


def _norm_refusal(problem: Problem, inputs: Inputs) -> str | None:
    if not problem.norm:
        return None
    if problem.m > MOST_NORMED_ROWS or problem.batch_count > 1 or not inputs.stores_by_tma:
        return f"it normalises at most {MOST_NORMED_ROWS} rows, for a result with aligned rows"
    if not all(each.has_aligned_rows and each.dtype == problem.a.dtype for each in problem.norm.vectors):
        return "a norm's weight and bias must be contiguous and aligned, and have A's type"
    return None


def _parts_refusal(problem: Problem, inputs: Inputs) -> str | None:
    if not (parts := problem.b_parts):
        return None
    are_alike = all((part.dtype, part.encoding) == (problem.b.dtype, problem.b.encoding) for part in parts)
    are_aligned = problem.b.coded or all(part.transposed().has_aligned_rows for part in parts)
    if not (are_alike and are_aligned and inputs.weights.k_major) or inputs.weights.staged:
        return "weights in several arrays must have one format, and columns that are contiguous and aligned"
    if problem.out.gate:
        return None
    return "each array of weights but the last must have a multiple of 64 lines" if _spans_parts(problem, 64) else None


def _halves_refusal(problem: Problem, inputs: Inputs) -> str | None:
    if not (gate := problem.out.gate) or gate.is_interleaved:
        return None
    if problem.b.coded:
        return "each half of gated, quantised weights must be whole panels" if problem.n % (2 * LINES) else None
    if problem.groups and (problem.operands or not inputs.b.k_major):
        return "gated weights that lie in halves must be contiguous along K, and have no bias"
    return None


def _spans_parts(problem: Problem, lines: int) -> bool:
    """Whether a tile of this many lines of the weights would reach from one of their arrays into the next."""
    return any(part.shape[3] % lines for part in problem.b_parts[:-1])


def config_refusal(problem: Problem, layout: Layout) -> str | None:
    """Returns why a configuration cannot take the problem's further features, or None."""
    gate, config = problem.out.gate, layout.config
    if (reduction := problem.records and problem.records.reduction) and (
        config.swap or config.split_k > 1 or layout.patch_n != reduction.width or config.tile_n % reduction.width
    ):
        return "records beside the result need patches that are whole segments, and neither swap nor split_k"
    if problem.a.picks and config.cluster > config.cluster_k:
        return "picked rows take no shared loads"
    if problem.norm and (config.tile_n > MOST_NORMED_ROWS or config.alternate):
        return f"normalised rows need tile_n={MOST_NORMED_ROWS}, and no alternate"
    if gate and (config.whole_rows or config.cluster_m > 1 or (config.tile_n % 16 and not config.swap)):
        return "a gate takes no whole_rows or cluster_m, and without swap needs a tile_n that is a multiple of 16"
    if (gate or problem.second_epilogue) and (config.split_k > 1 or config.whole_rows):
        return "a gate or a second result takes no split_k or whole_rows"
    if gate and problem.b_parts:
        up_start = config.tile_m // (2 * LINES) * coding.block_bytes if (coding := problem.b.coding) else 0
        if config.alternate or problem.n < config.tile_m or up_start % _TARGET_ALIGNMENT:
            return "a gate of two arrays takes no alternate, and needs a whole tile with aligned halves"
    elif _spans_parts(problem, config.tile_m if config.swap else config.tile_n):
        return "a tile may not span two arrays of the weights"
    return None
