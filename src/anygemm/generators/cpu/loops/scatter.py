"""Moves a block between a scattered matrix and a compact buffer, where kernels and packers see an ordinary matrix.

A matrix is *scattered* if its row or column index stands for several axes of an array, as in an einsum, so that no one
stride describes it. Each of those axes is a `Run`, with a size and a stride.

A block is copied line by line, where the *lines* are its rows or its columns, whichever lie further apart. Every line
needs the same *moves* (a load and a store), so their offsets are listed once and then replayed. Most moves are
`Shuttle.width` bytes wide, and the last move of a run may overlap the one before. Where the block's edge leaves a piece
of a run that is shorter than that width, the piece is moved element by element.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cpu.ir.code import CACHE_LINE, I8, WORD, Code, Operand, Record, Value, padded, vector
from anygemm.generators.cpu.isa import GENERIC, InstructionSet
from anygemm.generators.cpu.launch import Routine
from anygemm.support.sizes import MAX_DIMENSIONS, ceil_div

_WIDTHS_LISTED = 256  # a line is copied in parts of this many times `Shuttle.width` bytes, which bounds the lists
# The size of the list of wide moves. Overlaps may double their number, and each is listed as two offsets.
_WIDE_BYTES = (2 * _WIDTHS_LISTED + 2) * 2 * WORD
# The list of single-element moves follows. Each end of a part needs fewer than CACHE_LINE of them. The last term rounds
# the total up to whole cache lines.
LIST_BYTES = _WIDE_BYTES + 2 * CACHE_LINE * 2 * WORD + 32
_SHORTEST_BLOCK = 16  # the shortest run of K that is worth reading in place, as a block of its own
_LINES_AHEAD = 4  # the prefetch distance
_NOMINAL_PITCH = 3 * CACHE_LINE  # stands in for a buffer's pitch before the block sizes are known


def _lies_in_rows(matrix: Matrix) -> bool:
    """Whether the elements of a row lie closer than those of a column. Ties go opposite ways for the transpose."""
    rows, columns = (
        (min((abs(run.stride) for run in runs if run.stride), default=1 << 63), runs)
        for runs in map(matrix.runs, (2, 3))
    )
    return matrix.shape[2] == 1 or (matrix.shape[3] > 1 and columns <= rows)


def run_in_place(matrix: Matrix, k_axis: int) -> int:
    """Returns the length of K's innermost run if the matrix can be read in place, a run at a time, and otherwise 0.

    That requires that only K is scattered, and that each run is long enough to be a block of its own.
    """
    length = matrix.runs(k_axis)[0].size
    fills_words = length >= _SHORTEST_BLOCK if matrix.dtype.itemsize >= 4 else length % 64 == 0
    return length if matrix.scatter and len(matrix.runs(5 - k_axis)) == 1 and fills_words else 0


def common_run(problem: Problem) -> int:
    """Returns a length that divides the runs of K in each operand that can be read in place, or 0 if none is useful."""
    if not (problem.a.scatter or problem.b.scatter):
        return 0
    length = math.gcd(run_in_place(problem.a, 3), run_in_place(problem.b, 2))
    return length * (length >= _SHORTEST_BLOCK)


def gathered(matrix: Matrix, pitch: int = _NOMINAL_PITCH) -> Matrix:
    """Returns a scattered matrix with the strides of its gathered blocks, and any other matrix unchanged."""
    if not matrix.scatter:
        return matrix
    row, column = (pitch, matrix.dtype.itemsize) if _lies_in_rows(matrix) else (matrix.dtype.itemsize, pitch)
    strides = (*matrix.strides[:2], row * (matrix.shape[2] > 1), column * (matrix.shape[3] > 1))
    return replace(matrix, strides=strides, scatter=None)


def as_read(problem: Problem, in_place: bool) -> Problem:
    """Returns the problem with A and B as the packers or the micro-kernel find their blocks.

    A scattered operand is gathered, unless `in_place` is set and `run_in_place` allows it to be read where it is.
    """
    if not (problem.a.scatter or problem.b.scatter):
        return problem
    a, b = (
        replace(matrix, scatter=None) if in_place and run_in_place(matrix, k_axis) else gathered(matrix)
        for matrix, k_axis in ((problem.a, 3), (problem.b, 2))
    )
    return replace(problem, a=a, b=b)


def words_of_runs(matrices: Sequence[Matrix]) -> list[int]:
    """Returns the table of runs that goes in a launch's record.

    Each matrix has one list for its rows and one for its columns. The table starts with the byte offset of every list,
    and the lists follow. Each holds its number of runs, and then the size and the stride of each run.
    """
    sides = [matrix.runs(axis) for matrix in matrices for axis in (2, 3)]
    starts, words = [], list[int]()
    for runs in sides:
        starts.append(WORD * (len(sides) + len(words)))
        words += [len(runs), *(number for run in runs for number in run)]
    return starts + words


class ShuttledBlock(NamedTuple):
    """The argument of a `Shuttle` or a `Locator`: a block of a scattered matrix, and the buffer for that block."""

    runs: int  # the address of `words_of_runs`
    matrix: int  # the matrix's position in that table
    origin: int  # the address of the whole matrix's first element
    row: int
    column: int
    rows: int
    columns: int
    buffer: int
    pitch: int  # the bytes from one line of the buffer to the next
    lists: int  # the address of LIST_BYTES of memory for the lists of moves


class _Walk:
    """Generates a counter over a matrix's rows (side 0) or columns (side 1), starting at index `start`.

    The counter has one digit for each run, like an odometer. `offset` is the byte offset of the current index.
    """

    def __init__(self, block: Record, side: int, start: Value) -> None:
        code = self._code = start.code
        self._runs = block.runs + (block.runs + WORD * (2 * block.matrix + side)).load()
        self._digits, self._count = code.room(MAX_DIMENSIONS * WORD), self._runs.load()
        self.offset, rest = code.variable(0), code.variable(start)
        with code.loop(0, self._count) as level:
            size, stride = self._run(level)
            (self._digits + level * WORD).store(digit := rest.get() % size)
            self.offset.add(digit * stride)
            rest.set(rest.get() // size)
        self._size, self.stride = self._run(0)
        self.left = code.variable(self._size - self._digits.load())  # the indices left in the innermost run

    def _run(self, level: Operand) -> tuple[Value, Value]:
        address = self._runs + WORD + level * (2 * WORD)
        return address.load(), (address + WORD).load()

    def advance(self, count: Operand) -> None:
        """Moves on by `count` indices, which must be at most `left`, and carries into the outer runs."""
        code = self._code
        self.offset.add(self.stride * count)
        self.left.set(self.left.get() - count)
        with code.when(self.left.get().equals(0)):
            self.offset.add(-(self._size * self.stride))
            self.left.set(self._size)
            level = code.variable(1)
            with code.repeat() as only_while:
                only_while(level.get() < self._count)
                (size, stride), digit = self._run(level.get()), self._digits + level.get() * WORD
                digit.store(digit.load() + 1)
                self.offset.add(stride)
                only_while(digit.load().equals(size))
                digit.store(0)
                self.offset.add(-(size * stride))
                level.add(1)


@dataclass(frozen=True)
class Shuttle(Routine):
    """Generates the copy of a block to or from its buffer.

    The entry takes the address of a `ShuttledBlock`, and returns the buffer's address.
    """

    itemsize: int
    width: int  # the bytes in a wide move
    in_rows: bool  # whether the lines are rows
    gathers: bool  # whether the copy is into the buffer, rather than out of it

    @classmethod
    def of(cls, matrix: Matrix, isa: InstructionSet, in_rows: bool, gathers: bool) -> "Shuttle":
        (size, stride), itemsize = matrix.runs(2 + in_rows)[0], matrix.dtype.itemsize
        run_bytes = size * itemsize if stride == itemsize else itemsize
        return cls(isa, itemsize, min(1 << run_bytes.bit_length() - 1, isa.vector_bytes), in_rows, gathers)

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "block") as code:
            self.move(block := Record(code.arguments[0], ShuttledBlock))
            code.leave(block.buffer)

    def move(self, block: Record) -> None:
        code, sides = block.address.code, ((block.row, block.rows), (block.column, block.columns))
        (first_line, lines), (first, length) = sides if self.in_rows else sides[::-1]
        along, part = _Walk(block, int(self.in_rows), first), _WIDTHS_LISTED * self.width // self.itemsize
        wide, narrow, origin, pitch = block.lists, block.lists + _WIDE_BYTES, block.origin, block.pitch
        with code.loop(0, length, part) as start:
            wide_end, narrow_end = self._list(code, along, start, (start + part).at_most(length), wide, narrow)
            across, buffer = _Walk(block, int(not self.in_rows), first_line), code.variable(block.buffer)
            ahead = _Walk(block, int(not self.in_rows), first_line + _LINES_AHEAD)
            with code.loop(0, lines):
                line, coming = (origin + across.offset.get()).pointer(), (origin + ahead.offset.get()).pointer()
                for begin, end, width in ((wide, wide_end, self.width), (narrow, narrow_end, self.itemsize)):
                    with code.loop(begin, end, 2 * WORD) as move:
                        far, near = line + move.load(), buffer.get().pointer() + (move + WORD).load()
                        source, target = (far, near) if self.gathers else (near, far)
                        if width >= 16:
                            (coming + move.load()).prefetch(level=2)
                        target.store(source.load(vector(I8, width)))
                buffer.add(pitch)
                across.advance(1)
                ahead.advance(1)

    def _list(self, code: Code, along: _Walk, start: Value, stop: Value, *lists: Value) -> tuple[Value, Value]:
        """Lists the wide and the single-element moves for indices [start, stop) of a line. Returns each list's end."""
        (wide, narrow), done, count = map(code.variable, lists), code.variable(start), self.width // self.itemsize
        with code.repeat() as only_while:
            length = along.left.get().at_most(stop - done.get())
            with code.either(length >= count) as branches:
                for branch, end, step in zip(branches, (wide, narrow), (count, 1), strict=True):
                    with branch, code.loop(0, length, step) as index:
                        place = index.at_most(length - step)
                        end.get().store(along.offset.get() + place * along.stride)
                        (end.get() + WORD).store((done.get() + place) * self.itemsize)
                        end.add(2 * WORD)
            along.advance(length)
            done.add(length)
            only_while(done.get() < stop)
        return wide.get(), narrow.get()

    def cycles(self, matrix: Matrix, lines: int, length: int) -> float:
        """Estimates the cycles for each element of a block of `lines` lines, each of `length` elements."""
        run = min(matrix.runs(2 + self.in_rows)[0].size, length)
        moves = length / run * ceil_div(run * self.itemsize, self.width)
        # The empirical costs are for the call, each line, each move that is made, and each move and run that is listed.
        return (150 + lines * (10 + 1.3 * moves) + 2 * moves + 8 * length / run) / (lines * length)


@dataclass(frozen=True)
class Locator(Routine):
    """Generates a stand-in for `Shuttle` that copies nothing, for a block that lies within one run.

    The entry takes the address of a `ShuttledBlock`, and returns the address of the block's first element.
    """

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "block") as code:
            block = Record(code.arguments[0], ShuttledBlock)
            code.leave(
                block.origin + _Walk(block, 0, block.row).offset.get() + _Walk(block, 1, block.column).offset.get()
            )


class GatheredBlock(NamedTuple):
    """How a micro-kernel or a packer finds a block of A or B. A matrix that is not scattered is read in place."""

    strides: tuple[int, int]  # of the block's rows and columns, as they are read
    routine: Routine | int = 0  # a `Shuttle` or a `Locator`, or 0 if the matrix is not scattered
    pitch: int = 0  # the bytes from one line of the buffer to the next
    byte_count: int = 0  # the size of the buffer
    cycles: float = 0  # the estimated cost of the routine, for each element

    @classmethod
    def of(cls, matrix: Matrix, shape: tuple[int, int], isa: InstructionSet, in_place: bool) -> "GatheredBlock":
        if not matrix.scatter:
            return cls(matrix.strides[2:])
        if in_place:
            return cls(matrix.strides[2:], Locator(GENERIC), cycles=60 / math.prod(shape))
        shuttle = Shuttle.of(matrix, isa, _lies_in_rows(matrix), gathers=True)
        lines, length = shape if shuttle.in_rows else shape[::-1]
        pitch, cycles = padded(length * matrix.dtype.itemsize), shuttle.cycles(matrix, lines, length)
        return cls(gathered(matrix, pitch).strides[2:], shuttle, pitch, lines * pitch, cycles)
