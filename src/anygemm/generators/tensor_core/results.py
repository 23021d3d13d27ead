"""Builds the parameters, source and arguments with which a kernel stores its sums.

The sums normally go through the epilogue into the result (`cuda/result.cuh.j2`). If the result is reduced along its
rows, the kernel stores one *record* for each *segment* of a row, as `core/reduction.py` defines them. With split-K, the
kernel stores the partial sums of each slice of K in the workspace, and `cuda/reduce.cu` adds them up and applies the
epilogue.
"""

import math

from anygemm.core import rewrite
from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.dialects import epilogue_function, type_name
from anygemm.generators.dialects.epilogue import literal
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import Argument, GpuLaunch, Scalar
from anygemm.generators.tensor_core.source import Parameters, assemble, divisor, ints, read, render, run_counts, view
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, power_of_two_above, round_up

# A longer epilogue is called as a function, as a copy for each accumulator would take tens of seconds to compile.
_MAX_INLINED_NODES = 120
_REDUCE_THREADS = 256


def access_bytes(matrix: Matrix) -> int:
    """Returns the size of the widest aligned access, up to 16 bytes, that divides each contiguous run of a row."""
    if matrix.reduction or not matrix.row_major:
        return matrix.dtype.itemsize
    return math.gcd(matrix.alignment_along(3), matrix.runs(3)[0].size * matrix.dtype.itemsize)


def result_parameters(problem: Problem, sum_type: DType) -> Parameters:
    """Returns the compile-time parameters of `cuda/result.cuh.j2` and `cuda/segments.cuh`."""
    return {
        "Sum": sum_type,
        "Accumulator": problem.accumulator,
        "Work": problem.epilogue.dtype,
        "Out": problem.out.dtype,
        "RESULTS": 2 if problem.second_epilogue else 1,
        "OUT_ROW_MAJOR": problem.out.row_major,
        "STORE_BYTES": access_bytes(problem.out.gated),
        "OPERANDS_HAVE_GROUPS": any(operand.groups for operand in problem.operands),
        **run_counts("OUT", problem.out),
        "SIDE_RECORDS": bool(problem.records),
        **_record_parameters(problem.records or problem.out),
    }


def _record_parameters(out: Matrix) -> Parameters:
    if not (reduction := out.reduction):
        return {"SEGMENT": 0}
    return {
        "SEGMENT": reduction.width,
        "RECORD_WORDS": reduction.words,
        "GIVES_COLUMNS": reduction.gives_columns,
        "KEEPS_LEAST_TWO": reduction.op == "least_two",
        "Second": reduction.second_type(out.dtype),
    }


def segment_refusal(problem: Problem, columns: int) -> str | None:
    """Returns why a warp whose tile is `columns` wide cannot store a reduced result's records, or None."""
    if (reduction := problem.out.reduction) and columns % reduction.width:
        return f"a warp's {columns} columns are not whole segments of {reduction.width}"
    return "it reduces no complex numbers" if reduction and Feature.COMPLEX in problem.features else None


def result_source(problem: Problem, buffered: tuple[int, ...] = ()) -> str:
    """Returns the source of the epilogue, of the `Result` struct, and of `store_records` if the result is reduced.

    `buffered` numbers the operands that the kernel reads by way of shared memory.
    """
    operands = tuple(
        (type_name(each.dtype), _spacing(each, problem), each.strides[2] != 0) for each in problem.operands
    )
    scalars = tuple((index, type_name(dtype)) for index, dtype in sorted(problem.epilogue.scalars.items()))
    functions = ("epilogue", "second_epilogue")[: 2 if problem.second_epilogue else 1]
    result = render("result.cuh.j2", operands=operands, scalars=scalars, functions=functions, buffered=buffered)
    is_inlined = len(problem.epilogue.nodes) <= _MAX_INLINED_NODES
    source = f"{epilogue_function(problem, inline=is_inlined)}\n{result}"
    reduced = problem.records or problem.out
    if not reduced.reduction:
        return source
    neutral = literal(reduced.reduction.neutral(reduced.dtype), reduced.dtype)
    return f"{source}DEVICE Work neutral_value() {{ return {neutral}; }}\n\n{read('segments.cuh')}"


def _spacing(operand: Matrix, problem: Problem) -> str:
    """Returns the name of the kernel's `Spacing` for an epilogue operand: how two neighbours in a row are loaded."""
    if operand.strides[3] == 0:
        return "BROADCAST"
    aligned = operand.alignment_along(3) if problem.out.reduction and operand.row_major else access_bytes(operand)
    return "PAIRED" if aligned >= 2 * operand.dtype.itemsize else "STRIDED"


def result_argument(problem: Problem) -> Argument:
    """Returns the kernel's `Result` struct."""
    scalars = (Scalar(index, dtype) for index, dtype in sorted(problem.epilogue.scalars.items()))
    operands = (view(each.stacked()) for each in (*problem.operands, problem.records) if each)
    return (view(problem.out), *operands, *scalars)


def slices_refusal(problem: Problem, parts: int, steps: int, in_cluster: bool = False) -> str | None:
    """Returns why a K of `steps` steps cannot be split into `parts` ranges, or None."""
    has_groups = problem.depth_ends or (problem.groups and not in_cluster)
    if parts > 1 and (problem.batch_invariant or has_groups or problem.out.reduction or problem.marks):
        return "K cannot be split in a batch-invariant, grouped, reduced or marked product"
    if parts > steps:
        return f"K is only {steps} steps deep, so it cannot be split in {parts}"
    # `in_slices` pads each row of partial sums by up to 3 elements.
    if parts > 1 and parts * problem.batch_count * problem.m * (problem.n + 3) >= 2**31:
        return "the partial sums would number more than 2**31"
    return None


def in_slices(
    problem: Problem, sum_type: DType, split_k: int, workspace: Workspace, early: bool
) -> tuple[Problem, list[GpuLaunch]]:
    """Sets up split-K. Returns the problem whose result the main kernel stores, and the launches that follow it.

    If `split_k` is 1, these are the problem itself and no launch. Otherwise the main kernel stores partial sums in the
    workspace, and one launch adds them up and applies the epilogue.
    """
    if split_k == 1:
        return problem, []
    outer, inner = problem.batch
    # The slices lie along the outer batch axis. Rows are padded to 4 elements, so that they start on 16 bytes.
    sums = workspace.matrix(sum_type, (outer * split_k, inner, problem.m, round_up(problem.n, 4)))
    pairs_in_row = ceil_div(problem.n, 2)
    pairs = outer * inner * problem.m * pairs_in_row
    # Each thread adds about 8 slices of a pair of results, which is as many loads as it keeps in flight.
    threads_per_pair = min(16, power_of_two_above(ceil_div(split_k, 8)))
    sizes = (*ints(split_k, problem.n, pairs), divisor(pairs_in_row), divisor(problem.m), divisor(inner))
    parameters = {**result_parameters(problem, sum_type), "THREADS": _REDUCE_THREADS}
    launch = GpuLaunch(
        summary=f"add up {split_k} slices of K",
        source=assemble(parameters, result_source(problem), read("reduce.cu")),
        entry="reduce",
        grid=(ceil_div(pairs * threads_per_pair, _REDUCE_THREADS), 1, 1),
        block=(_REDUCE_THREADS // threads_per_pair, threads_per_pair, 1),
        arguments=((view(sums), *sizes), result_argument(problem)),
        starts_early=early,
    )
    return rewrite.sums_only(problem, sums), [launch]
