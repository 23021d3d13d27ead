"""Lowers a product of wide numbers to products of bytes, where a CUDA GPU is expected to gain by that."""

import math
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.byte_planes import MOST_DEPTH, PlaneScheme, remainder, scheme_for
from anygemm.core.matrix import Matrix
from anygemm.core.problem import MARKED_SIDE, Problem
from anygemm.epilogue.expression import Expression
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core import byte_planes
from anygemm.generators.tensor_core.byte_planes import CutOperand
from anygemm.planning.blocks import budget
from anygemm.planning.blocks.blocking import BudgetError
from anygemm.planning.choice import Choice, choose
from anygemm.planning.costs import LEAST_GAIN, seconds_for_blocks
from anygemm.planning.program import Program
from anygemm.support import dtypes
from anygemm.support.dtypes import INT8, INT32, UINT8
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import ceil_div, round_up

_PASS_BANDWIDTH = 0.75  # the share of the device's peak bandwidth that the launches which cut or join reach


def if_quicker(program: Program, problem: Problem) -> Program | None:
    """A branch with all of the steps."""
    device = program.runtime.device
    assert isinstance(device, CudaDevice)
    if not problem.k or problem.is_scattered or not problem.b.is_strided or not (scheme := scheme_for(problem)):
        return None
    if scheme.checks and problem.batch_invariant:  # the number of rows would decide between two roundings
        return None
    if _passes(device, scheme, problem) >= (limit := _time_to_beat(problem, device, program.options.kernel)):
        return None
    try:
        blocking = budget.blocks_for_byte_planes(
            branch := program.branch(), problem, lambda body, block, *_: _add_block(body, block), MOST_DEPTH
        )
    except BudgetError:
        return None
    if seconds_for_blocks(branch, blocking.count) >= limit:
        return None
    branch.estimate *= blocking.count
    return branch


def _time_to_beat(problem: Problem, device: CudaDevice, kernel: str | None) -> float:
    """A kernel that was named or tuned stays, unless it is one for bytes, as a sliced plan's `kernel` is."""
    try:
        direct = choose(problem, device, kernel)
    except UnsupportedError:
        return math.inf if kernel and kernel.startswith(("cuda.wgmma:", "cuda.mma:")) else 0
    return 0 if kernel or direct.is_tuned else direct.estimate / LEAST_GAIN


def _passes(device: CudaDevice, scheme: PlaneScheme, problem: Problem) -> float:
    """The seconds of measuring and cutting A and B, and of joining any residues."""
    planes, reads = len(scheme.planes) + scheme.magnitude_planes, 1 + bool(scheme.checks)
    moved = sum(
        math.prod(_planes_shape(lines, 1)) * (lines.dtype.itemsize * reads + planes)
        for lines in map(_each_matrix, (problem.a, problem.b.transposed()))
    )
    if not scheme.has_digits:
        moved += math.prod(problem.out.shape) * (len(scheme.planes) + 4 * scheme.checks + problem.out.dtype.itemsize)
    return (2 * reads + 1) * device.launch_seconds + moved / (_PASS_BANDWIDTH * device.bandwidth)


def _each_matrix(lines: Matrix) -> Matrix:
    """The whole batch, or the one matrix that all of it shares."""
    return lines if any(lines.strides[:2]) else lines.window((0, 0, 0, 0), (1, 1, *lines.shape[2:]))


def _planes_shape(lines: Matrix, planes: int) -> tuple[int, int, int, int]:
    outer, inner, count, k = lines.shape
    return outer * inner, planes, round_up(count, byte_planes.LINES), round_up(k, byte_planes.DEPTH)


def _add_block(program: Program, problem: Problem) -> None:
    device, scheme = program.runtime.device, scheme_for(problem)
    assert scheme and isinstance(device, CudaDevice)
    block = _Block(program, problem, scheme, device)
    block.add_digits() if scheme.has_digits else block.add_residues()
    program.estimate = _passes(device, scheme, problem) + sum(choice.estimate for choice in block.choices)
    program.notes.append(f"cut into {'digits' if scheme.has_digits else 'residues'}: {scheme.products} int8 products")


class _Block:
    def __init__(self, program: Program, problem: Problem, scheme: PlaneScheme, device: CudaDevice) -> None:
        self.program, self.problem, self.scheme, self.device = program, problem, scheme, device
        self.workspace, self.count = program.workspace, len(scheme.planes)
        self.choices: list[Choice] = []

    def add_digits(self) -> None:
        """By Horner's rule. B's digits are reversed, so that the pairs of one place are one deep product."""
        problem, count = self.problem, self.count
        a, b = self._cut("A", problem.a), self._cut("B", problem.b.transposed(), is_reversed=True)
        sums = self.workspace.matrix(problem.accumulator, problem.out.shape, pitch=16) if count > 1 else problem.out
        for pairs in range(count, 0, -1):
            a_run, b_run = self._run(a, 0, pairs, problem.m), self._run(b, count - pairs, pairs, problem.n)
            part = problem.with_matrices(
                self._batched(a_run), self._batched(b_run).transposed(), problem.out, *problem.operands
            )
            self._emit(rewrite.chained(part, sums, pairs == count, pairs == 1, factor=256))

    def add_residues(self) -> None:
        problem, scheme, count, matrices = self.problem, self.scheme, self.count, self.problem.batch_count
        marks_shape = (*problem.batch, ceil_div(problem.m, MARKED_SIDE), ceil_div(problem.n, MARKED_SIDE))
        table = self.workspace.matrix(INT32, (1, 1, 1, 2 * count + math.prod(marks_shape) * bool(scheme.checks)))
        a = self._cut("A", problem.a, table)
        b = a if problem.is_gram else self._cut("B", problem.b.transposed())

        shape = (matrices, count, problem.m, b.planes.shape[2])
        residues = self.workspace.matrix(INT8, shape)
        a_planes, b_planes = (
            each.planes.window((0, 0, 0, 0), (matrices, count, lines, each.planes.shape[3]))
            for each, lines in ((a, shape[2]), (b, shape[3]))
        )
        divisors = (replace(table.shifted(skip), shape=shape, strides=(0, 8, 0, 0)) for skip in (0, 4))
        self._emit(Problem(a_planes, b_planes.transposed(), residues, INT32, remainder(), tuple(divisors)))

        is_finished = problem.epilogue.is_plain
        sums = problem.out if is_finished else self.workspace.matrix(problem.accumulator, problem.out.shape, pitch=16)
        checks = self._add_checks(a, b) if scheme.checks else None
        marks = Matrix.dense(table.slot, INT32, marks_shape).shifted(8 * count) if checks else None
        self.program.launch(byte_planes.joining(self.device, scheme, (a, b), residues, sums, checks, marks))
        if marks:  # as a rule there are none, so this is not counted
            self.program.emit_auxiliary(replace(rewrite.sums_only(problem, sums), marks=marks))
        if not is_finished:
            self._emit(rewrite.resumed(rewrite.epilogue_only(problem), sums))

    def _add_checks(self, a: CutOperand, b: CutOperand) -> Matrix:
        """Lower bounds on |a| @ |b|, for each part of the sums."""
        parts, m, n = self.scheme.parts, self.problem.m, b.planes.shape[2]
        checks = self.workspace.matrix(INT32, (self.problem.batch_count, parts, m, n))
        a_run, b_run = self._run(a, self.count, parts, m), self._run(b, self.count, parts, n)
        b_run = replace(b_run, strides=(b_run.strides[0], b.planes.strides[1] * (parts > 1), *b_run.strides[2:]))
        a_run, b_run = (replace(each, shape=(*checks.shape[:2], *each.shape[2:])) for each in (a_run, b_run))
        self._emit(Problem(a_run, b_run.transposed(), checks, INT32, Expression.plain(INT32)))
        return checks

    def _cut(self, name: str, lines: Matrix, table: Matrix | None = None, is_reversed: bool = False) -> CutOperand:
        """A line's planes lie end to end."""
        source, squares = _each_matrix(lines), None
        matrices, planes, count, k = _planes_shape(source, self.count + self.scheme.magnitude_planes)
        room = self.workspace.matrix(INT8, (matrices, 1, count, planes * k))
        room = replace(room, shape=(matrices, planes, count, k), strides=(room.strides[0], k, *room.strides[2:]))
        if self.scheme.checks:
            squares = self._add_squares(source)
        backwards = replace(room.shifted((planes - 1) * k), strides=(room.strides[0], -k, *room.strides[2:]))
        target = CutOperand(source, backwards if is_reversed else room, squares)
        self.program.launch(byte_planes.cutting(self.device, self.scheme, name, target, table))
        return CutOperand(source, room, squares)

    def _add_squares(self, lines: Matrix) -> Matrix:
        outer, inner, count, k = lines.shape
        squares = self.workspace.matrix(dtypes.native(lines.dtype), (1, 1, outer * inner, count))
        for index in range(outer):
            rows = lines.window((index, 0, 0, 0), (1, inner, count, k))
            target = squares.window((0, 0, index * inner, 0), (1, 1, inner, count))
            self.program.emit_auxiliary(rewrite.squares(rows, target))
        return squares

    @staticmethod
    def _run(operand: CutOperand, first: int, count: int, lines: int) -> Matrix:
        """Some planes of unsigned bytes as one matrix, which is that many times as deep."""
        matrices, _, _, k = operand.planes.shape
        return replace(operand.planes.window((0, first, 0, 0), (matrices, 1, lines, count * k)), dtype=UINT8)

    def _batched(self, run: Matrix) -> Matrix:
        (outer, inner), stride = self.problem.batch, run.strides[0]
        strides = (inner * stride * (outer > 1), stride * (inner > 1), *run.strides[2:])
        return replace(run, shape=(outer, inner, *run.shape[2:]), strides=strides)

    def _emit(self, problem: Problem) -> None:
        """The first is the longest product, and the one that a caller's `kernel` is for."""
        if self.choices:
            self.program.emit_auxiliary(problem, choice := choose(problem, self.device))
        else:
            self.program.emit(problem, choice := self.program.choose(problem))
        self.choices.append(choice)
