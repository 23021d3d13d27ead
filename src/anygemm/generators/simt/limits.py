"""Checks a problem against a device's limits, and cuts one that exceeds them into smaller problems.

Two limits call for cutting. A *binding* is the range of a buffer that a launch may reach, and WebGPU limits its size. A
*watchdog* is the operating system's limit on the time of one launch. Each `*_refusal` function returns the reason why
the device cannot run something, or None if it can.
"""

import math
import sys
from collections.abc import Callable, Iterator

from anygemm.core import rewrite
from anygemm.core.encoding import LINES
from anygemm.core.matrix import Matrix
from anygemm.core.problem import COLUMNS, DEPTH, Problem
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import GpuDevice
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import ceil_div, round_up

_STATIC_SHARED_MEMORY = 48 << 10  # CUDA's limit on statically sized shared arrays
_OPTIONAL_TYPES = (dtypes.FLOAT64, dtypes.INT64, dtypes.UINT64, *dtypes.COMPLEXES)  # a device may lack these
_CUT_MULTIPLE = 16  # a cut at a multiple of this many elements keeps every piece as aligned as the whole
# The longest estimated time of one launch. Windows resets a GPU that spends 2 s on a launch, and a weak GPU may take 50
# times the estimate. The estimate for a CPU driver is about right.
_MOST_SECONDS, _MOST_EMULATED_SECONDS = 0.02, 1.0
_MOST_UNCUT_FLOPS = 1 << 32  # the largest scattered product, which cannot be cut, that is run under a watchdog
# Under a watchdog, a batch-invariant K is cut at multiples of this, so that the cuts do not depend on the other sizes.
_INVARIANT_DEPTH = 1 << 20


def type_refusal(device: GpuDevice, problem: Problem) -> str | None:
    used = {matrix.dtype for matrix in problem.matrices} | {node.dtype for node in problem.epilogue.nodes}
    for dtype in (each for each in _OPTIONAL_TYPES if each in used or each == problem.accumulator):
        lacks_complex = dtype in dtypes.COMPLEXES and device.kind == "webgpu"
        if lacks_complex or dtype in device.lacking:
            return f"{device} has no {dtype}; convert the operands to a 32-bit or narrower real type"
    return None


def workgroup_refusal(device: GpuDevice, threads: int, shared_memory: int) -> str | None:
    if threads > device.max_threads:
        return f"it needs {threads} threads in a workgroup, and {device} allows {device.max_threads}"
    if shared_memory > (available := min(device.shared_memory, _STATIC_SHARED_MEMORY)):
        return f"it needs {shared_memory} bytes of workgroup memory, and {device} allows {available}"
    return None


def scatter_refusal(device: GpuDevice, problem: Problem) -> str | None:
    """Refuses a problem with a scattered matrix if it would have to be cut, which is not possible."""
    if device.max_binding and max(map(_length, problem.matrices)) > device.max_binding:
        return f"a scattered matrix is past the {device.max_binding} bytes that {device} can bind"
    if _has_watchdog(device) and problem.flops > _MOST_UNCUT_FLOPS:
        return "a scattered product this large might outlast the system's limit on one launch"
    return None


def _has_watchdog(device: GpuDevice) -> bool:
    return device.kind == "webgpu" or (device.kind == "opencl" and sys.platform in ("win32", "darwin"))


def pieces(device: GpuDevice, problem: Problem, workspace: Workspace) -> Iterator[Problem]:
    """Yields problems whose matrices each fit one binding. Run in order, they compute `problem`.

    Raises `UnsupportedError` if the problem cannot be cut in that way.
    """
    if device.max_bindings and (count := len(problem.arrays)) > device.max_bindings:
        raise UnsupportedError(f"it reads {count} arrays, and {device} binds at most {device.max_bindings} at once")
    limit = device.max_binding
    if problem.depth_ends and (_has_watchdog(device) or max(map(_length, problem.matrices)) > (limit or math.inf)):
        raise UnsupportedError(f"{device} may need the product cut into pieces, which its groups of K do not allow")
    if limit is None:
        yield problem
        return
    largest, axes = max(zip(problem.matrices, problem.axes, strict=True), key=lambda pair: _length(pair[0]))
    if problem.groups and problem.groups.matrix_count > 1 and largest.groups and _length(largest) > limit:
        parts = rewrite.split_groups(problem, problem.groups.matrix_count // 2)
    elif _length(largest) <= limit:
        yield problem
        return
    else:
        # Cut the largest matrix along the axis that spans the most bytes.
        size, _, axis = max(
            zip(largest.shape, largest.strides, axes, strict=True), key=lambda each: (each[0] - 1) * abs(each[1])
        )
        if axis == DEPTH and problem.batch_invariant:
            raise UnsupportedError(
                f"an operand is past the {limit} bytes that {device} can bind, and cutting K is not batch-invariant"
            )
        if problem.b.coded and (axis == DEPTH or (axis == COLUMNS and size <= LINES)):
            raise UnsupportedError(f"a row, or 16 lines of weights, is past the {limit} bytes that {device} can bind")
        length = ceil_div(size, ceil_div(_length(largest), limit))
        parts = _cut(problem, axis, length - length % _CUT_MULTIPLE * (length > _CUT_MULTIPLE), workspace)
    for part in parts:
        yield from pieces(device, part, workspace)


def watchdog_pieces(
    device: GpuDevice, problem: Problem, workspace: Workspace, seconds: Callable[[Problem], float]
) -> Iterator[Problem]:
    """Yields problems that should each finish within the watchdog's limit. Run in order, they compute `problem`.

    `seconds` estimates a problem's time. A problem that is too slow is halved along the axis that saves most time.
    """
    if not _has_watchdog(device) or problem.is_scattered:
        yield problem
        return
    parts, whole = [], seconds(problem)
    if problem.batch_invariant and problem.k > _INVARIANT_DEPTH and not problem.b.coded:
        parts = _cut(problem, DEPTH, _INVARIANT_DEPTH, workspace)
    elif whole > (_MOST_EMULATED_SECONDS if device.emulated else _MOST_SECONDS):
        sizes = (*problem.out.shape, 0 if problem.batch_invariant or problem.b.coded else problem.k)
        halves = {axis: _half(size) for axis, size in enumerate(sizes) if size > 1}

        def cost(axis: int) -> tuple[float, int]:
            """Ranks an axis by the time of half the problem, as a share of the whole and to the nearest tenth.

            Cutting K needs a workspace and more traffic, so it has a penalty of 0.2. A tie goes to the longest axis,
            since cutting that one leaves the pieces best shaped for tiles.
            """
            half = _cut(problem, axis, halves[axis], Workspace(0))[0]
            return round(seconds(half) / whole + 0.2 * (axis == DEPTH), 1), -sizes[axis]

        if halves and cost(axis := min(halves, key=cost))[0] < 1:
            parts = _cut(problem, axis, halves[axis], workspace)
    if not parts:
        yield problem
    for part in parts:
        yield from watchdog_pieces(device, part, workspace, seconds)


def _half(size: int) -> int:
    half = ceil_div(size, 2)
    return round_up(half, _CUT_MULTIPLE) if half > _CUT_MULTIPLE else half


def _cut(problem: Problem, axis: int, length: int, workspace: Workspace) -> list[Problem]:
    """Cuts a problem along `axis` into parts of `length`. Parts of K keep a running sum in a new workspace buffer."""
    if axis == DEPTH:
        return rewrite.split_k(problem, length, workspace.matrix(problem.accumulator, problem.out.shape))
    size, length = problem.sizes[axis], round_up(length, LINES if problem.b.coded and axis == COLUMNS else 1)
    return [rewrite.along(problem, axis, start, min(length, size - start)) for start in range(0, size, length)]


def _length(matrix: Matrix) -> int:
    """Returns the bytes that a binding must cover to hold the matrix."""
    start, end = matrix.span
    return end - start
