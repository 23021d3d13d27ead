"""Cuts a thin last wave of tiles off a product, for a second launch to spread over the GPU in smaller tiles.

A last wave with few jobs leaves most SMs idle. The part of the result that is cut off is the *tail*, and the rest is
the *body*.
"""

from typing import NamedTuple

from anygemm.core import rewrite
from anygemm.core.problem import Problem
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.schedule import band_height
from anygemm.generators.tensor_core.wgmma_layout import WgmmaConfig, inputs_of
from anygemm.support.sizes import ceil_div

_LARGEST_TAIL = 0.7  # empirical: a tail of more than this share of a wave gains too little to repay a second launch


class Cut(NamedTuple):
    body: Problem
    skipped_jobs: int  # the number of jobs at the end of the body's schedule that lie in the tail
    tail: Problem


def cut_tail(device: CudaDevice, problem: Problem, config: WgmmaConfig) -> Cut | None:
    """Returns the body and the tail, or None if the last wave is not thin or the product cannot be cut.

    The tail is a rectangle that covers as many jobs as the last wave has. It is either the last rows of jobs or the
    corner in which the schedule ends, whichever is smaller.
    """
    problem, arithmetic, a, b, *_ = inputs_of(problem, config.swap)
    is_indivisible = problem.batch_count > 1 or problem.ends or problem.is_symmetric or problem.b_parts
    if is_indivisible or problem.records or a.staged or b.staged or arithmetic.split:
        return None
    height, width = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
    down, across, wave = ceil_div(problem.m, height), ceil_div(problem.n, width), device.cores // config.cluster
    waves, excess = divmod(down * across, wave)
    band = band_height(problem, height)
    last_band = (down - 1) // band
    top = last_band * band  # the first row of jobs in the last band
    # The whole rows of jobs, or the columns of the last band, that would cover the last wave's `excess` jobs.
    rows, columns = ceil_div(excess, across), ceil_div(excess, down - top)
    corner_jobs = columns * (down - top) if columns < across else wave
    if (
        not waves
        or not 0 < min(rows * across, corner_jobs) <= _LARGEST_TAIL * wave
        or config.cluster_k * config.split_k > 1
    ):
        return None

    if rows * across <= corner_jobs:
        end = (down - rows) * height
        body, skipped = _window(problem, range(end), range(problem.n)), 0
        tail = _window(problem, range(end, problem.m), range(problem.n))
    else:
        # Odd bands run from right to left.
        side = range(columns * width) if last_band % 2 else range((across - columns) * width, problem.n)
        body, skipped, tail = problem, corner_jobs, _window(problem, range(top * height, problem.m), side)
    return Cut(rewrite.transposed(body), skipped, rewrite.transposed(tail)) if config.swap else Cut(body, skipped, tail)


def _window(problem: Problem, rows: range, columns: range) -> Problem:
    return rewrite.window(problem, (0, 0, rows.start, columns.start, 0), (1, 1, len(rows), len(columns), problem.k))
