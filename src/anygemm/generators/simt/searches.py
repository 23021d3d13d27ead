"""The GPU launches that finish a reduction, a nearest-neighbour search or a matrix of distances.

`generators.auxiliary.AuxiliaryKernels` says what each public function does. `core/reduction.py` defines segments,
records and keys. To *measure* two rows is to compute their distance directly, as `core/measures.py` defines it, rather
than from a matrix product.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from anygemm.core.matrix import Matrix
from anygemm.core.measures import BIT_MEASURES, GRIDS, KEY_ERROR, LEAST_KEY, NO_BOUND, real_for, shrinking_factor
from anygemm.core.problem import Problem
from anygemm.core.reduction import NO_COLUMN
from anygemm.generators.dialects import type_name
from anygemm.generators.dialects.epilogue import literal
from anygemm.generators.gpu import GpuDevice, GpuLaunch
from anygemm.generators.simt.source import Kernel
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import ceil_div, power_of_two_above

_THREADS = 128  # in a workgroup
_STEP_BYTES = 128  # the bytes of each row that a thread has in flight, when it sums long rows in float32
_EMULATED_LANES = 64  # the threads for each query, on a driver that limits a thread's loop trips


def summarising(device: GpuDevice, problem: Problem) -> GpuLaunch:
    reduction, records = problem.out.reduction, problem.out.records
    assert reduction
    segments = records.shape[3] // reduction.words
    count = problem.batch_count * problem.m * segments
    kernel = Kernel(device, problem, sizes={"segments": segments, "record_count": count})
    kernel.bind("out", records, records.dtype, None)
    for number, operand in enumerate(problem.operands):
        kernel.bind(f"operand{number}", operand, operand.dtype, None)
    summary, second = str(reduction), reduction.second_type(records.dtype)
    return kernel.launch(
        "segments.c", summary, ceil_div(count, _THREADS), _THREADS, reduction=reduction, second_type=type_name(second)
    )


def _metric_kernel(
    device: GpuDevice, problem: Problem, metric: str, stored: DType, **sizes: int
) -> tuple[Kernel, dict[str, Any]]:
    """Returns a `Kernel` with the two sets of rows bound, and the constants that templates/metrics.c needs.

    `stored` is the type in which distances are returned. `step` is the elements of each row that a thread loads at
    once.
    """
    kernel, itemsize = Kernel(device, problem, sizes=sizes), max(problem.a.dtype.itemsize, problem.b.dtype.itemsize, 2)
    is_narrow = real_for(problem.a.dtype, problem.b.dtype, stored) == dtypes.FLOAT32
    # If the data and the distances need only float32, each step is summed in float32 and added to a float64 total.
    is_brisk = metric == "euclidean" and is_narrow and device.has_float64
    step = 8 if problem.k <= 8 or device.emulated else _STEP_BYTES // itemsize if is_brisk and problem.k > 32 else 16
    real = dtypes.UINT32 if metric in BIT_MEASURES else dtypes.FLOAT32 if is_brisk else problem.accumulator
    kernel.bind("a", problem.a, real, (1, step))
    kernel.bind("b", problem.b.transposed(), real, (1, step))
    exact = problem.accumulator
    # An inner product that overflows is summed again, with both rows scaled down by `shrink`.
    may_overflow = metric == "inner" and (exact == dtypes.FLOAT32 or itemsize == 8)
    numbers = shrinking_factor(exact), 1 / shrinking_factor(exact), np.finfo(exact).max
    shrink, grow, largest = (literal(float(number), exact) for number in numbers)
    constants = {"metric": metric, "step": step, "is_brisk": is_brisk, "grow": grow, "largest": largest}
    return kernel, constants | {"shrink": shrink if may_overflow else None, "saves_trips": bool(device.max_loop_trips)}


def _measuring_trips(problem: Problem, constants: dict[str, Any]) -> int:
    """Returns the most loop trips that measuring one pair takes, on a driver that limits them."""
    return (ceil_div(problem.k, constants["step"]) + 1) * (2 if constants["shrink"] else 1)


def _other_trips(count: int) -> int:
    """Returns an allowance for the loops of one round of select.c, apart from those that measure."""
    return 2 * _EMULATED_LANES + count // 6 + 48


def _require_trips(device: GpuDevice, trips: int, work: str) -> None:
    if device.max_loop_trips and trips >= device.max_loop_trips:
        raise UnsupportedError(
            f"{work} needs more than the {device.max_loop_trips} trips that {device} lets a loop make; "
            "use another device"
        )


def measuring(device: GpuDevice, problem: Problem, metric: str) -> GpuLaunch:
    kernel, constants = _metric_kernel(device, problem, metric, problem.out.dtype, result_count=problem.m * problem.n)
    _require_trips(device, _measuring_trips(problem, constants), f"measuring rows of {problem.k} elements")
    kernel.bind_result(None)
    summary, groups = "measure the distances that are in doubt", ceil_div(problem.m * problem.n, _THREADS)
    return kernel.launch("measure.c", summary, groups, _THREADS, **constants)


def selecting(
    device: GpuDevice, problem: Problem, metric: str, best: Matrix, stored: DType, is_first: bool
) -> GpuLaunch:
    records, reduction = problem.out.records, problem.out.reduction
    assert reduction
    segments, count = records.shape[3] // 2, best.shape[3] // 2
    plain = replace(problem, out=replace(problem.out, reduction=None))
    sizes = {"segments": segments, "count": count, "is_first": is_first}
    kernel, constants = _metric_kernel(device, plain, metric, stored, **sizes)
    # Even the fewest columns that `most_selected` allows take a round in each of the two stages of select.c.
    least_trips = 2 * (_measuring_trips(problem, constants) + _other_trips(count))
    _require_trips(device, least_trips, f"finding the best {count} among rows of {problem.k} elements")
    kernel.bind("records", records, dtypes.FLOAT32, None)
    kernel.bind("out", best, best.dtype, None)
    lanes = _lanes(device, problem.m, segments, count)
    threads = lanes if lanes > 1 else _THREADS
    return kernel.launch(
        "select.c",
        f"measure the candidates, and keep the best; {lanes} threads for each query",
        ceil_div(problem.m * lanes, threads),
        threads,
        lanes=lanes,
        deals=count > 16,  # see `deal` in select.c; a shorter list is settled in a round or two without it
        width=reduction.width,
        grid=GRIDS.get(metric, 0.0) * (dtypes.is_exact(problem.a.dtype) and dtypes.is_exact(problem.b.dtype)),
        key_error=KEY_ERROR,
        least_key=LEAST_KEY,
        no_bound=NO_BOUND,
        no_column=NO_COLUMN,
        **constants,
    )


def _lanes(device: GpuDevice, queries: int, segments: int, count: int) -> int:
    """Returns how many threads work together on one query, to find `count` neighbours: 1, or from 32 to 256.

    Every thread measures at least one row, so a team larger than the list of neighbours does needless work. A team is
    made larger only to keep the device busy. The thresholds are empirical.
    """
    if device.max_loop_trips:
        return _EMULATED_LANES
    if count <= 4 and segments <= 64 and queries >= 64 * device.cores:  # an easy search, with many queries
        return 1
    filling = min(device.cores * 512 // queries, segments // 4)  # 512 threads a core, but 4 segments a thread
    return min(max(power_of_two_above(max(count, filling)), 32), 256, power_of_two_above(device.max_threads + 1) // 2)


def most_selected(device: GpuDevice, depth: int, count: int) -> float:
    """Returns the most columns that one `selecting` launch may choose among.

    A driver that limits a thread's loop trips must leave enough of them for the worst case, in which every column is
    measured. Each round of select.c measures up to one column for each thread of the team.
    """
    if not device.max_loop_trips:
        return math.inf
    round_trips = depth // 4 + _other_trips(count)  # a pair may be measured twice, 8 elements at a time
    rounds = device.max_loop_trips // round_trips - 2  # two rounds' worth of trips are left for dealing
    return max(rounds * _EMULATED_LANES * 3 // 4, 16)  # a quarter is kept as a margin
