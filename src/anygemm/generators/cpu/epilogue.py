"""Prints the epilogue as vector code, and makes the routine that applies it to a block of sums and stores them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llvmlite import ir

from anygemm.generators.cpu import elements, functions
from anygemm.generators.cpu.code import I1, Code, Record, Value, vector
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import SCALAR_BYTES, JobReader, Routine
from anygemm.problem import dtypes
from anygemm.problem.dtypes import DType
from anygemm.problem.expression import Expression, Node
from anygemm.problem.problem import Matrix, Problem

OUT = 2  # the result's position in `Problem.matrices`; the operands follow

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": operator.abs,
    "minimum": lambda x, y: ((x < y) | x.differs(x)).select(x, y),
    "maximum": lambda x, y: ((x > y) | x.differs(x)).select(x, y),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "where": Value.select,
    "conjugate": elements.conjugate,
    **functions.BY_NAME,
}


def complex_multiply(x: Value, y: Value) -> Value:
    (a, b), (c, d) = elements.real_and_imaginary(x), elements.real_and_imaginary(y)
    return elements.interleave([a * c - b * d, a * d + b * c])


def _complex_divide(x: Value, y: Value) -> Value:
    """Smith's method, which does not overflow on the way to a result that is in range."""
    (a, b), (c, d) = elements.real_and_imaginary(x), elements.real_and_imaginary(y)
    wide = abs(c) >= abs(d)
    large, small = wide.select(c, d), wide.select(d, c)
    ratio = large.equals(0).select(0, small / large)
    scale = large + small * ratio
    real, imaginary = wide.select(a + b * ratio, a * ratio + b), wide.select(b - a * ratio, b * ratio - a)
    return elements.interleave([real / scale, imaginary / scale])


_COMPLEX_OPERATIONS: dict[str, Callable[..., Value]] = {
    **_OPERATIONS,
    "multiply": complex_multiply,
    "divide": _complex_divide,
    "where": lambda condition, x, y: elements.interleave([condition, condition]).select(x, y),
}


def broadcast(address: Value, dtype: DType, lanes: int) -> Value:
    """One element in memory, in every lane."""
    return elements.load(address, dtype, 1).shuffle([0] * lanes, parts=elements.parts_of(dtype))


def load_scalars(expression: Expression, reader: JobReader, lanes: int) -> dict[int, Value]:
    first = reader.job.scalars
    return {n: broadcast(first + n * SCALAR_BYTES, dtype, lanes) for n, dtype in expression.scalars.items()}


def _constant(code: Code, node: Node, lanes: int) -> Value:
    if node.dtype == dtypes.BOOL:
        return code.constant(node.detail, vector(I1, lanes))
    number = node.dtype.type(node.detail)
    parts = [float(number.real), float(number.imag)] * lanes if node.dtype.kind == "c" else number.item()
    return code.constant(parts, elements.vector_type(node.dtype, lanes))


def evaluate(
    expression: Expression, total: Value, operands: Sequence[Value], scalars: dict[int, Value], lanes: int
) -> Value:
    """The operands come in their working types."""
    values: list[Value] = []
    for node in expression.nodes:
        inputs = [values[position] for position in node.inputs]
        match node.op:
            case "sum":
                value = total
            case "operand":
                value = operands[node.detail]
            case "scalar":
                value = scalars[node.detail]
            case "constant":
                value = _constant(total.code, node, lanes)
            case "cast":
                value = elements.convert(inputs[0], expression.nodes[node.inputs[0]].dtype, node.dtype)
            case "round_to":
                value = elements.convert(elements.convert(inputs[0], node.dtype, node.detail), node.detail, node.dtype)
            case "divide" if dtypes.is_exact(node.dtype):
                # Lanes past the edge of the result may hold a divisor that would trap.
                traps = inputs[1].equals(0) | inputs[1].equals(-1 if node.dtype.kind == "i" else 0)
                value = inputs[0] / traps.select(1, inputs[1])
            case _:
                value = (_COMPLEX_OPERATIONS if node.dtype.kind == "c" else _OPERATIONS)[node.op](*inputs)
        values.append(value.with_sign(node.dtype.kind not in "ub"))
    return values[-1]


class Access(NamedTuple):
    """How a row of a matrix is read or written."""

    dtype: DType
    pattern: Literal["contiguous", "constant", "strided"]

    @classmethod
    def of(cls, matrix: Matrix) -> "Access":
        return cls(matrix.dtype, "contiguous" if matrix.row_major else "strided" if matrix.strides[3] else "constant")


class BlockOfSums(NamedTuple):
    """A block of sums and its position in the result. Each sum is spread over `slices` partial ones."""

    first: int
    pitch: int
    slices: int
    slice_bytes: int
    outer: int
    inner: int
    row: int
    column: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Store(Routine):
    """(job, sums): applies the epilogue to `BlockOfSums` while they are still in cache, and writes the result."""

    accumulator: DType
    expression: Expression
    accesses: tuple[Access, ...]  # the result, then the operands

    @classmethod
    def of(cls, problem: Problem, isa: InstructionSet) -> "Store":
        return cls(isa, problem.accumulator, problem.epilogue, tuple(map(Access.of, problem.matrices[OUT:])))

    def define(self, module: ir.Module) -> None:
        lanes = self.isa.vector_bytes // self.accumulator.itemsize
        with self.entry(module, "job sums") as code:
            reader, sums = JobReader(code.arguments[0]), Record(code.arguments[1], BlockOfSums)
            scalars = load_scalars(self.expression, reader, lanes)
            places = [reader.place(OUT + number) for number in range(len(self.accesses))]
            strides = [place.column for place in places]
            corners = [
                reader.origin(place, sums.outer, sums.inner) + sums.row * place.row + sums.column * place.column
                for place in places
            ]
            columns, slices, slice_bytes = sums.columns, sums.slices, sums.slice_bytes
            with code.loop(0, sums.rows) as row:
                source = (sums.first + row * sums.pitch).pointer()
                starts = [(corner + row * place.row).pointer() for corner, place in zip(corners, places, strict=True)]

                def finish_vector(column: Value, count: Value | None) -> None:
                    # Rows of sums are padded to whole vectors.
                    first = source + column * self.accumulator.itemsize
                    total = code.variable(elements.load(first, self.accumulator, lanes))
                    with code.loop(1, slices) as part:
                        total.add(elements.load(first + part * slice_bytes, self.accumulator, lanes))
                    addresses = [start + column * stride for start, stride in zip(starts, strides, strict=True)]
                    self._finish(total.get(), addresses, strides, scalars, lanes, count)

                whole = code.integer(0)
                if len(self.expression.nodes) < 4:  # so short that masks would be most of the work
                    whole = columns & -lanes
                    with code.loop(0, whole, lanes) as column:
                        finish_vector(column, None)
                with code.loop(whole, columns, lanes) as column:
                    finish_vector(column, columns - column)

    def _finish(
        self,
        total: Value,
        addresses: list[Value],
        strides: list[Value],
        scalars: dict[int, Value],
        lanes: int,
        count: Value | None,
    ) -> None:
        operands = []
        for (dtype, pattern), address, stride in list(zip(self.accesses, addresses, strides, strict=True))[1:]:
            if pattern == "constant":
                value = broadcast(address, dtype, lanes)
            else:
                value = elements.load(address, dtype, lanes, count, stride if pattern == "strided" else None)
            operands.append(elements.convert(value, dtype, dtypes.working(dtype)))
        dtype, pattern = self.accesses[0]
        result = elements.convert(
            evaluate(self.expression, total, operands, scalars, lanes), self.expression.dtype, dtype
        )
        elements.store(addresses[0], result, dtype, count, None if pattern == "contiguous" else strides[0])
