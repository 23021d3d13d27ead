"""Implements `generators.auxiliary.AuxiliaryKernels` for GPUs: the kernels that are not products.

That protocol says what each function does. The kernels for reductions and searches are imported from `searches.py`.
"""

import math
from dataclasses import replace

from anygemm.core.encoding import PAIR
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.epilogue.expression import Expression
from anygemm.generators.gpu import GpuDevice, GpuLaunch
from anygemm.generators.simt.searches import measuring, most_selected, selecting, summarising  # noqa: F401
from anygemm.generators.simt.source import Kernel
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div

_THREADS = 128  # in a workgroup


def _kernel(device: GpuDevice, source: Matrix, target: Matrix, **sizes: int) -> Kernel:
    """Returns a `Kernel` that stores values in `target` with no epilogue.

    `source` stands in for both factors, so the template's `k_size` is its number of columns.
    """
    working = dtypes.working(target.dtype)
    return Kernel(device, Problem(source, source, target, working, Expression.plain(working)), sizes=sizes)


def decoding(device: GpuDevice, lines: Matrix, target: Matrix) -> GpuLaunch:
    kernel = _kernel(device, lines, target, runs=(runs := ceil_div(target.shape[3], PAIR)))
    # Round the lines up to whole pairs of slabs, so that every thread can load a pair at once.
    whole = replace(lines, shape=(*lines.shape[:3], runs * PAIR))  # the last block is stored in full
    kernel.bind("lines", whole, kernel.problem.accumulator, (1, PAIR))
    kernel.bind_result((1, 8))
    return kernel.launch(
        "decode.c", "decode the quantised weights", ceil_div(target.shape[2] * runs, _THREADS), _THREADS
    )


def gathering(device: GpuDevice, source: Matrix, picks: Matrix, target: Matrix) -> GpuLaunch:
    kernel = _kernel(device, source, target, result_count=(count := math.prod(target.shape)))
    kernel.bind("source", source, kernel.problem.accumulator, None)
    kernel.bind("picks", picks, dtypes.INT32, None)
    if picks.groups:
        kernel.bind_ends(picks.groups.ends)
    kernel.bind_result(None)
    return kernel.launch("gather.c", "gather columns", ceil_div(count, _THREADS), _THREADS)
