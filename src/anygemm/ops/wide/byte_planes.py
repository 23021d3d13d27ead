"""Lowers a product of wide numbers to int8 products, where a CUDA GPU is expected to gain by that.

Each operand is *cut* into *planes*: matrices of bytes that hold one base-256 digit of each element, or its residue
modulo a small number. The planes are multiplied on the tensor cores. Products of digits are added up in the epilogues,
and products of residues are *joined* into sums by a launch of their own. `core/byte_planes.py` has the arithmetic.

A *line* is a row of A or a column of B. B is passed around transposed, so the lines of both operands are rows.
"""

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

# The share of the device's peak bandwidth that the launches which cut or join reach. It is empirical.
_PASS_BANDWIDTH = 0.75


def if_quicker(program: Program, problem: Problem) -> Program | None:
    """Returns a branch that computes the problem from byte planes, or None if that is impossible or no quicker."""
    device = program.runtime.device
    assert isinstance(device, CudaDevice)
    if not problem.k or problem.is_scattered or not problem.b.is_strided or not (scheme := scheme_for(problem)):
        return None
    if scheme.checks and problem.batch_invariant:  # floats round differently here, and M would decide the route
        return None
    limit = _time_to_beat(problem, device, program.options.kernel)
    if _cut_and_join_seconds(device, scheme, problem) >= limit:
        return None
    try:
        blocking = budget.blocks_for_byte_planes(
            branch := program.branch(), problem, lambda body, block, *_: _add_block(body, block), MOST_DEPTH
        )
    except BudgetError:
        return None
    if seconds_for_blocks(branch, blocking.count) >= limit:
        return None
    return branch


def _time_to_beat(problem: Problem, device: CudaDevice, kernel: str | None) -> float:
    """The seconds within which byte planes must finish to be chosen: 0 rules them out, and infinity forces them.

    A kernel that was named or tuned for the problem is kept. If a named tensor-core kernel cannot take the problem, it
    is taken to be meant for the int8 products, because that is the name which `Plan.kernel` shows for byte planes.
    """
    try:
        direct = choose(problem, device, kernel)
    except UnsupportedError:
        return math.inf if kernel and kernel.startswith(("cuda.wgmma:", "cuda.mma:")) else 0
    return 0 if kernel or direct.is_tuned else direct.estimate / LEAST_GAIN


def _cut_and_join_seconds(device: CudaDevice, scheme: PlaneScheme, problem: Problem) -> float:
    """Estimates the launches other than the int8 products, from the bytes that they move.

    Those launches cut A and B and join any residues. Floats are read once more beforehand, for their sums of squares.
    """
    planes, reads = len(scheme.planes) + scheme.magnitude_planes, 1 + bool(scheme.checks)
    moved = sum(
        math.prod(_planes_shape(lines, 1)) * (lines.dtype.itemsize * reads + planes)
        for lines in map(_each_matrix, (problem.a, problem.b.transposed()))
    )
    if not scheme.has_digits:
        # For each sum, joining reads a byte from each plane and an int32 for each check, and writes the result.
        moved += math.prod(problem.out.shape) * (len(scheme.planes) + 4 * scheme.checks + problem.out.dtype.itemsize)
    return (2 * reads + 1) * device.launch_seconds + moved / (_PASS_BANDWIDTH * device.bandwidth)


def _each_matrix(lines: Matrix) -> Matrix:
    """Returns an operand's whole batch, or just one matrix if the batch shares that matrix."""
    return lines if any(lines.strides[:2]) else lines.window((0, 0, 0, 0), (1, 1, *lines.shape[2:]))


def _planes_shape(lines: Matrix, planes: int) -> tuple[int, int, int, int]:
    """The shape of an operand's planes: (matrices, planes, lines, K), padded to whole tiles of the cutting kernel."""
    outer, inner, count, k = lines.shape
    return outer * inner, planes, round_up(count, byte_planes.LINES), round_up(k, byte_planes.DEPTH)


def _add_block(program: Program, problem: Problem) -> None:
    """Adds the steps for one block of the product, and sets the program's estimate to their total."""
    device, scheme = program.runtime.device, scheme_for(problem)
    assert scheme and isinstance(device, CudaDevice)
    block = _Block(program, problem, scheme, device)
    block.add_digits() if scheme.has_digits else block.add_residues()
    program.estimate = _cut_and_join_seconds(device, scheme, problem) + sum(choice.estimate for choice in block.choices)
    program.notes.append(f"cut into {'digits' if scheme.has_digits else 'residues'}: {scheme.products} int8 products")


class _Block:
    """Adds the launches for one block of the product to a program, by digits or by residues."""

    def __init__(self, program: Program, problem: Problem, scheme: PlaneScheme, device: CudaDevice) -> None:
        self.program, self.problem, self.scheme, self.device = program, problem, scheme, device
        self.workspace, self.count = program.workspace, len(scheme.planes)
        self.choices: list[Choice] = []  # the kernels that `_emit` has added, for the estimate

    def add_digits(self) -> None:
        """Adds one product for each base-256 place, from the highest, and combines their sums by Horner's rule.

        The sum for place p is a[0] @ b[p] + ... + a[p] @ b[0], where a[i] and b[i] are digit planes. B's planes are
        stored in reverse order, so those p + 1 pairs make a single product that is p + 1 times as deep.
        """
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
        """Adds one batched product with a member for each plane, and a launch that joins the results into sums.

        For floats, joining also marks each square of the result in which a sum may be inaccurate. An ordinary product
        then computes the marked squares again.
        """
        problem, scheme, count, matrices = self.problem, self.scheme, self.count, self.problem.batch_count
        marks_shape = (*problem.batch, ceil_div(problem.m, MARKED_SIDE), ceil_div(problem.n, MARKED_SIDE))
        # The table holds two int32 for each plane, its modulus and a scaled reciprocal, and then any marks. The launch
        # that cuts A fills in the pairs and clears the marks.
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
        if marks:  # usually no square is marked, so this product is left out of the estimate
            self.program.emit_auxiliary(replace(rewrite.sums_only(problem, sums), marks=marks))
        if not is_finished:
            self._emit(rewrite.resumed(rewrite.epilogue_only(problem), sums))

    def _add_checks(self, a: CutOperand, b: CutOperand) -> Matrix:
        """Adds a product of the planes of magnitudes, and returns it: lower bounds on |a| @ |b| for each sum.

        A complex sum gets one bound for its real part and one for its imaginary part. The planes of magnitudes are then
        (real, imaginary, real), so starting B one plane later swaps its two parts.
        """
        parts, m, n = self.scheme.parts, self.problem.m, b.planes.shape[2]
        checks = self.workspace.matrix(INT32, (self.problem.batch_count, parts, m, n))
        a_run, b_run = self._run(a, self.count, parts, m), self._run(b, self.count, parts, n)
        b_run = replace(b_run, strides=(b_run.strides[0], b.planes.strides[1] * (parts > 1), *b_run.strides[2:]))
        a_run, b_run = (replace(each, shape=(*checks.shape[:2], *each.shape[2:])) for each in (a_run, b_run))
        self._emit(Problem(a_run, b_run.transposed(), checks, INT32, Expression.plain(INT32)))
        return checks

    def _cut(self, name: str, lines: Matrix, table: Matrix | None = None, is_reversed: bool = False) -> CutOperand:
        """Adds the launches that cut an operand into planes, and returns where the planes are.

        The planes of one line lie end to end, so `_run` can view several planes as one deeper matrix. With
        `is_reversed` they are written last plane first.
        """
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
        """Adds the launches that sum the squares of each line, from which floats are scaled to integers."""
        outer, inner, count, k = lines.shape
        squares = self.workspace.matrix(dtypes.native(lines.dtype), (1, 1, outer * inner, count))
        for index in range(outer):
            rows = lines.window((index, 0, 0, 0), (1, inner, count, k))
            target = squares.window((0, 0, index * inner, 0), (1, 1, inner, count))
            self.program.emit_auxiliary(rewrite.squares(rows, target))
        return squares

    @staticmethod
    def _run(operand: CutOperand, first: int, count: int, lines: int) -> Matrix:
        """Views `count` planes from `first` on as one matrix of unsigned bytes, `count` times as deep as a plane."""
        matrices, _, _, k = operand.planes.shape
        return replace(operand.planes.window((0, first, 0, 0), (matrices, 1, lines, count * k)), dtype=UINT8)

    def _batched(self, run: Matrix) -> Matrix:
        """Splits the one axis that counts a run's matrices into the problem's two batch axes."""
        (outer, inner), stride = self.problem.batch, run.strides[0]
        strides = (inner * stride * (outer > 1), stride * (inner > 1), *run.strides[2:])
        return replace(run, shape=(outer, inner, *run.shape[2:]), strides=strides)

    def _emit(self, problem: Problem) -> None:
        """Adds a problem. The first is the longest product, and the caller's `kernel` applies to that one alone."""
        if self.choices:
            self.program.emit_auxiliary(problem, choice := self.program.choose_auxiliary(problem))
        else:
            self.program.emit(problem, choice := self.program.choose(problem))
        self.choices.append(choice)
