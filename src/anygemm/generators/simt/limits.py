"""What a device cannot hold, and how a problem that is past its limits is cut into ones that are not."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from anygemm.errors import UnsupportedError
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import GpuDevice
from anygemm.generators.simt.source import ceil_div
from anygemm.problem import dtypes
from anygemm.problem.problem import Groups, Matrix, Problem

_STATIC_SHARED_MEMORY = 48 << 10  # CUDA allows no more in arrays of a fixed size
_OPTIONAL_TYPES = (dtypes.FLOAT64, dtypes.INT64, dtypes.UINT64, *dtypes.COMPLEXES)
_CUT_MULTIPLE = 16  # elements; cutting at one keeps every piece as aligned as the whole
# Windows resets a GPU that spends 2 s on one launch. A weak GPU may take 50 times the estimate; a CPU's is about right.
_MOST_SECONDS, _MOST_EMULATED_SECONDS = 0.02, 1.0
_INVARIANT_DEPTH = 1 << 20  # where a batch-invariant K is cut, whatever the other sizes are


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


@dataclass(frozen=True)
class GroupRange(Groups):
    """The part of a grouped product that one piece computes."""

    rows_skipped: int  # the piece's first row, as the ends count rows
    first: int  # the group whose B is the piece's
    last: int  # exclusive. Group number `count` is the rows past the last end

    @classmethod
    def of(cls, groups: Groups) -> "GroupRange":
        if isinstance(groups, GroupRange):
            return groups
        return cls(groups.count, groups.ends, groups.b_stride, 0, 0, groups.count + 1)

    @property
    def matrix_count(self) -> int:
        return min(self.last, self.count) - self.first

    def span(self, b: Matrix) -> tuple[int, int]:
        """The bytes of all of the range's B."""
        reach = (self.matrix_count - 1) * self.b_stride
        return b.span[0] + min(reach, 0), b.span[1] + max(reach, 0)


def pieces(device: GpuDevice, problem: Problem, workspace: Workspace) -> Iterator[Problem]:
    """Problems that compute this one, in order, and in which every matrix fits one binding."""
    if device.max_bindings and (count := len(problem.matrices) + bool(problem.groups)) > device.max_bindings:
        raise UnsupportedError(f"it reads {count} arrays, and {device} binds at most {device.max_bindings} at once")
    limit = device.max_binding
    if limit is None:
        yield problem
        return
    groups = GroupRange.of(problem.groups) if problem.groups else None
    if groups and groups.matrix_count > 1 and _length(groups.span(problem.b)) > limit:
        parts = _halve_groups(problem, groups)
    else:
        role, largest = max(enumerate(problem.matrices), key=lambda pair: _length(pair[1].span))
        if _length(largest.span) <= limit:
            yield problem
            return
        axis = max(range(4), key=lambda axis: (largest.shape[axis] - 1) * abs(largest.strides[axis]))
        size = largest.shape[axis]
        length = ceil_div(size, ceil_div(_length(largest.span), limit))
        length -= length % _CUT_MULTIPLE * (length > _CUT_MULTIPLE)
        if (role, axis) not in ((0, 3), (1, 2)):
            parts = _cut_result(problem, axis, length)
        elif problem.batch_invariant:
            raise UnsupportedError(
                f"an operand is past the {limit} bytes that {device} can bind, and cutting K is not batch-invariant"
            )
        else:
            parts = _cut_k(problem, length, workspace)
    for part in parts:
        yield from pieces(device, part, workspace)


def brief_pieces(
    device: GpuDevice, problem: Problem, workspace: Workspace, seconds: Callable[[Problem], float]
) -> Iterator[Problem]:
    """Problems that compute this one, in order, none of which is expected to outlast the system's watchdog."""
    if device.kind != "webgpu" and not (device.kind == "opencl" and sys.platform in ("win32", "darwin")):
        yield problem
        return
    parts, whole = [], seconds(problem)
    if problem.batch_invariant and problem.k > _INVARIANT_DEPTH:
        parts = _cut_k(problem, _INVARIANT_DEPTH, workspace)
    elif whole > (_MOST_EMULATED_SECONDS if device.emulated else _MOST_SECONDS):
        sizes = (*problem.out.shape, 0 if problem.batch_invariant else problem.k)
        halves = {axis: _half(size) for axis, size in enumerate(sizes) if size > 1}

        def cost(axis: int) -> tuple[float, int]:
            """Cutting K takes a workspace and more traffic, so it must gain more. Long sides make better tiles."""
            half = _halves(problem, axis, halves[axis], Workspace(0))[0]
            return round(seconds(half) / whole + 0.2 * (axis == 4), 1), -sizes[axis]

        if halves and cost(axis := min(halves, key=cost))[0] < 1:
            parts = _halves(problem, axis, halves[axis], workspace)
    if not parts:
        yield problem
    for part in parts:
        yield from brief_pieces(device, part, workspace, seconds)


def _half(size: int) -> int:
    half = ceil_div(size, 2)
    return half + -half % _CUT_MULTIPLE * (half > _CUT_MULTIPLE)


def _halves(problem: Problem, axis: int, length: int, workspace: Workspace) -> list[Problem]:
    """Axes 0 to 3 are the result's, and 4 is K."""
    return _cut_k(problem, length, workspace) if axis == 4 else _cut_result(problem, axis, length)


def _cut_result(problem: Problem, axis: int, length: int) -> list[Problem]:
    size = problem.out.shape[axis]
    return [_result_window(problem, axis, at, min(length, size - at)) for at in range(0, size, length)]


def _length(span: tuple[int, int]) -> int:
    return span[1] - span[0]


def _along(matrix: Matrix, axis: int, start: int, length: int) -> Matrix:
    origin, shape = [0, 0, 0, 0], list(matrix.shape)
    origin[axis], shape[axis] = start, length
    return matrix.window(tuple(origin), tuple(shape))  # type: ignore[arg-type]


def _result_window(problem: Problem, axis: int, start: int, length: int) -> Problem:
    a, b, out, *operands = (
        matrix if (role, axis) in ((0, 3), (1, 2)) else _along(matrix, axis, start, length)
        for role, matrix in enumerate(problem.matrices)
    )
    groups = GroupRange.of(problem.groups) if problem.groups else None
    if groups and axis == 2:
        groups = replace(groups, rows_skipped=groups.rows_skipped + start)
    return replace(problem, a=a, b=b, out=out, operands=tuple(operands), groups=groups)


def _halve_groups(problem: Problem, groups: GroupRange) -> list[Problem]:
    half = groups.matrix_count // 2
    return [
        replace(problem, groups=replace(groups, last=groups.first + half)),
        replace(
            problem, b=problem.b.shifted(half * groups.b_stride), groups=replace(groups, first=groups.first + half)
        ),
    ]


def _cut_k(problem: Problem, length: int, workspace: Workspace) -> list[Problem]:
    """A chain of products that add to one running sum in the workspace. The last one applies the epilogue."""
    running = workspace.matrix(problem.accumulator, problem.out.shape)
    parts = []
    for start in range(0, problem.k, length):
        depth = min(length, problem.k - start)
        part = replace(problem, a=_along(problem.a, 3, start, depth), b=_along(problem.b, 2, start, depth))
        if start + depth < problem.k:
            part = part.storing_sums(running)
        parts.append(part.resuming(running) if start else part)
    return parts
