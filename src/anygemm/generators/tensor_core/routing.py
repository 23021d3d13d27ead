"""Builds the launches that move tokens to their experts and back: `cuda/sort.cu` and `cuda/sum_rows.cu`.

This module implements `generators.auxiliary.RowKernels`. `ops/experts/` defines the terms.
"""

import math

from anygemm.core.matrix import Matrix
from anygemm.generators.gpu import CudaDevice, GpuLaunch
from anygemm.generators.tensor_core.results import access_bytes
from anygemm.generators.tensor_core.source import Parameters, assemble, divisor, ints, read, view
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import ceil_div, round_up

_SUM_THREADS = 128
_LOADS_IN_FLIGHT = 4  # with fewer for each thread, the kernel waits for the latency of memory, not its bandwidth


def sorting(device: CudaDevice, index: Matrix, experts: int, table: Matrix) -> GpuLaunch:
    tokens, top = index.shape[2:]
    count, shared_memory = tokens * top, 8 * (experts + 1)
    if shared_memory > device.shared_memory - 1024 or table.shape[3] >= 2**30:  # 1024 bytes for the kernel's own arrays
        raise UnsupportedError(f"{count} choices among {experts} experts are too many to sort on {device}")
    threads = 256 if count <= 4096 else 1024
    share = round_up(ceil_div(max(count, 1), device.cores), threads)
    return GpuLaunch(
        summary=f"sort {count} choices by expert",
        source=assemble({"Index": index.dtype}, read("sort.cu")),
        entry="sort",
        grid=(ceil_div(max(count, 1), share), 1, 1),
        block=(threads, 1, 1),
        arguments=((view(index), view(table), divisor(max(top, 1)), *ints(count, share, experts)),),
        shared_memory=shared_memory,
        starts_early=device.capability >= 90,
    )


def summing_rows(
    device: CudaDevice, source: Matrix, picks: Matrix, weights: Matrix | None, target: Matrix
) -> GpuLaunch:
    (rows, columns), terms = target.shape[2:], picks.shape[3]
    width = math.gcd(access_bytes(source), access_bytes(target)) // source.dtype.itemsize  # the elements in one load
    blocks_in_row = ceil_div(columns // width, _SUM_THREADS)
    rows_together = ceil_div(_LOADS_IN_FLIGHT, max(terms, 1))
    parameters: Parameters = {
        "Item": source.dtype,
        "Weight": (weights or source).dtype,
        "Work": dtypes.working(source.dtype),
        "HAS_WEIGHTS": weights is not None,
        "ROWS": rows_together,
        "TERMS": terms,
        "WIDTH": width,
    }
    return GpuLaunch(
        summary="gather rows" if terms == 1 else f"add up rows, {terms} at a time",
        source=assemble(parameters, read("sum_rows.cu")),
        entry="sum_rows",
        grid=(ceil_div(rows, rows_together) * blocks_in_row, 1, 1),
        block=(round_up(ceil_div(columns // width, blocks_in_row), 32), 1, 1),
        arguments=(
            (*map(view, (source, picks, weights or picks, target)), *ints(rows, columns), divisor(blocks_in_row)),
        ),
        starts_early=device.capability >= 90,
    )
