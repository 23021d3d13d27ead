"""Lowers a product modulo p to products of bytes. Each operand is reduced modulo p, and cut into *planes* of bytes.

Usually the planes are *digits*, as in long multiplication. The sum for *place* s is that of `a[i] @ b[j]` over all
digits with i + j = s. A's digits lie end to end along K, and so do B's in reverse order, which makes that sum a single,
deeper product. Each product's epilogue takes one step of Horner's rule:

    result = (256 * result of the higher places + sum) mod p

The work grows with the square of the digits. So for a large p, the CPU's planes are *residues* modulo several small
numbers instead, as in `core/byte_planes.py`. Matching planes are multiplied, and a last launch joins those products by
the Chinese remainder theorem. A GPU keeps to digits, since each small modulus needs kernels of its own, and a GPU
compiles them slowly.

A *line* is a row of A or a column of B. B is passed around transposed, so the lines of both operands are rows.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.algebra import ORDINARY, reduced_once
from anygemm.core.byte_planes import FILL, PlaneScheme, residues_spanning
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.epilogue.builder import Builder, Symbol
from anygemm.planning.blocks import budget
from anygemm.planning.program import Program
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT64, INT32, INT64, UINT8, UINT32, DType
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import ceil_div

_MOST_BYTE_TERMS = 1 << 15  # a sum of this many products of bytes fits int32, and a few more still fit uint32
_RESIDUE_COST = 1.4  # the time for one plane of residues, over that for one product of digits; empirical


def lower(program: Program, problem: Problem) -> Problem | None:
    """Adds the steps of a modular product. If K is 0, it returns an ordinary product for the later rules instead."""
    if not problem.k:
        return replace(problem, algebra=ORDINARY)
    if problem.out.dtype.itemsize == 8 and not program.runtime.device.has_int64:
        raise UnsupportedError(
            f"{program.runtime.device} has no {problem.out.dtype} for the result; pass dtype=np.int32"
        )
    digits = min(_digit_count(matrix.dtype, problem.algebra.modulus) for matrix in (problem.a, problem.b))
    most_depth = _MOST_BYTE_TERMS // digits
    budget.blocks_for_byte_planes(program, problem, lambda body, block, *_: _add_block(body, block), most_depth)
    program.notes.append(f"{problem.algebra}: cut into products of bytes")
    return None


def _digit_count(dtype: DType, modulus: int) -> int:
    count = ceil_div((modulus - 1).bit_length(), 8)
    return count if dtype.kind == "i" else min(count, dtype.itemsize)


def _add_block(program: Program, problem: Problem) -> None:
    modulus = problem.algebra.modulus
    scheme = residues_spanning(problem.k * modulus**2 / FILL, INT64)
    digit_products = _digit_count(problem.a.dtype, modulus) * _digit_count(problem.b.dtype, modulus)
    if program.runtime.device.is_host and _RESIDUE_COST * len(scheme.planes) < digit_products:
        _add_residues(program, problem, scheme)
    else:
        _add_digits(program, problem)


def _add_digits(program: Program, problem: Problem) -> None:
    k, modulus, accumulator = problem.k, problem.algebra.modulus, problem.accumulator
    a, b = _Cutter(program, problem, problem.a).digits(), _Cutter(program, problem, problem.b.transposed()).digits(-1)
    a_count, b_count = a.shape[3] // k, b.shape[3] // k
    highest = a_count + b_count - 2
    higher = program.workspace.matrix(accumulator, problem.out.shape, pitch=16) if highest else problem.out
    for place in range(highest, -1, -1):
        first = max(place - b_count + 1, 0)  # the first of A's digits that has a partner in this place
        pairs = min(place, a_count - 1) - first + 1
        factors = (
            _digit_range(a, first, pairs, k),
            _digit_range(b, b_count - 1 - (place - first), pairs, k).transposed(),
        )
        out, operands = (higher, ()) if place else (problem.out, problem.operands)
        build = Builder(dtypes.FLOAT32, {})
        value = build.cast(build.node("sum", INT32), UINT32)
        value = build.cast(_remainder(value, modulus) if modulus < 2**32 else value, accumulator)
        if place < highest:
            value = _horner_step(build.node("operand", accumulator, detail=len(operands)), value, modulus)
            operands = (*operands, higher)
        epilogue = build.pruned(value if place else build.resume(problem.epilogue, value))
        program.emit(Problem(*factors, out, INT32, epilogue, operands))


def _add_residues(program: Program, problem: Problem, scheme: PlaneScheme) -> None:
    modulus = problem.algebra.modulus
    cutters = [_Cutter(program, problem, each) for each in (problem.a, problem.b.transposed())]
    sides = [(cutter, cutter.reduced(problem.accumulator), cutter.reserve(UINT8)) for cutter in cutters]
    products = [program.workspace.matrix(UINT8, problem.out.shape, pitch=16) for _ in scheme.planes]
    for plane, product in zip(scheme.planes, products, strict=True):
        for cutter, reduced, target in sides:
            cutter.add_map(functools.partial(cutter.remainder, modulus=plane.modulus), target, reduced)
        a, b = (cutter.batched(target) for cutter, _, target in sides)
        build = Builder(dtypes.FLOAT32, {})
        epilogue = build.pruned(_remainder(build.node("sum", INT32), plane.modulus))
        program.emit(Problem(a, b.transposed(), product, INT32, epilogue))

    # The exact sum is that of each residue times its weight, less `quotient` times the span.
    build, weights = Builder(FLOAT64, {}), scheme.joining_weights(0)
    residues = [build.node("operand", INT32, detail=len(problem.operands) + at) for at in range(len(products))]
    quotient = _rounded(_weighted(residues, [weight / scheme.span for weight in weights]))
    terms, weights = [*residues, quotient], [weight % modulus for weight in (*weights, -scheme.span)]
    wrapped = _weighted([build.cast(term, INT64) for term in terms], weights)
    value = _subtract_multiple(wrapped, _weighted(terms, [weight / modulus for weight in weights]), modulus)
    value = build.cast(_not_negative(value, modulus), problem.accumulator)
    epilogue, operands = build.pruned(build.resume(problem.epilogue, value)), (*problem.operands, *products)
    program.emit_auxiliary(
        replace(rewrite.epilogue_only(problem), epilogue=epilogue, operands=operands, algebra=ORDINARY)
    )


class _Cutter:
    """Adds the launches that cut one operand into planes. A batch that shares the operand has it cut only once."""

    def __init__(self, program: Program, problem: Problem, lines: Matrix) -> None:
        self._program, self._problem, self._lines = program, problem, lines
        self._source = lines.window((0, 0, 0, 0), (*lines.distinct().shape[:2], *lines.shape[2:]))

    def digits(self, direction: int = 1) -> Matrix:
        """Returns the digits of each line, end to end along K: from the lowest, or with -1 from the highest."""
        dtype, problem, source = self._lines.dtype, self._problem, self._source
        if dtype in (dtypes.BOOL, UINT8):
            return self._lines
        count = _digit_count(dtype, problem.algebra.modulus)
        if count == 1:
            return self.batched(self.reduced(UINT8))
        if dtype.kind == "i" or count < dtype.itemsize:  # the elements may be negative, or have more digits
            source = self.reduced(problem.accumulator)
        planes = self.reserve(UINT8, count)
        for position, digit in enumerate(range(count)[::direction]):
            self.add_map(
                functools.partial(_shifted, bits=8 * digit), _digit_range(planes, position, 1, problem.k), source
            )
        return self.batched(planes)

    def reduced(self, dtype: DType) -> Matrix:
        """Returns the operand modulo p, in this type."""
        target = self.reserve(dtype)
        self.add_map(functools.partial(self.remainder, modulus=self._problem.algebra.modulus), target, self._source)
        return target

    def remainder(self, value: Symbol, modulus: int) -> Symbol:
        """As `_remainder`. No CPU divides vectors of 64-bit integers, so there the quotient is estimated in floats."""
        if value.dtype.itemsize < 8 or not self._program.runtime.device.is_host:
            return _remainder(value, modulus)
        # The estimate may be out by 2^12 / modulus, so a small modulus needs a second, narrow remainder.
        rest = _subtract_multiple(value, value.build.cast(value, FLOAT64) * (1 / modulus), modulus)
        return _not_negative(rest, modulus) if modulus > 2**14 else _remainder(value.build.cast(rest, INT32), modulus)

    def reserve(self, dtype: DType, planes: int = 1) -> Matrix:
        """Reserves scratch for planes. A CPU multiplies either layout, but tensor cores need K to be contiguous."""
        source, workspace = self._source, self._program.workspace
        outer, inner, count, k = source.shape
        if self._program.runtime.device.is_host and source.column_major and not source.row_major:
            return workspace.matrix(dtype, (outer, inner, planes * k, count), pitch=16).transposed()
        return workspace.matrix(dtype, (outer, inner, count, planes * k), pitch=16)

    def add_map(self, function: Callable[[Symbol], Symbol], target: Matrix, source: Matrix) -> None:
        self._program.emit_auxiliary(rewrite.upright(rewrite.mapped(function, target, source)))

    def batched(self, planes: Matrix) -> Matrix:
        return replace(planes, shape=(*self._lines.shape[:3], planes.shape[3]))


def _digit_range(digits: Matrix, first: int, count: int, k: int) -> Matrix:
    """Views `count` digits of each line, from the one at position `first`."""
    return digits.window((0, 0, 0, first * k), (*digits.shape[:3], count * k))


def _remainder(value: Symbol, modulus: int) -> Symbol:
    """Returns any integer modulo `modulus`, from 0 up."""
    build = value.build
    if modulus >= 2 ** (8 * value.dtype.itemsize - (value.dtype.kind == "i")):
        value = build.cast(value, dtypes.INT64)
    rest = value - build.node("divide", value.dtype, value, build.cast(modulus, value.dtype)) * modulus
    return _not_negative(rest, modulus) if value.dtype.kind == "i" else rest


def _not_negative(rest: Symbol, modulus: int) -> Symbol:
    return rest.build.where(rest.build.apply("less", rest, 0), rest + modulus, rest)


def _subtract_multiple(wrapped: Symbol, quotient: Symbol, modulus: int) -> Symbol:
    """Subtracts about `quotient` times the modulus, leaving an int64 near 0. Only the low 64 bits need be known."""
    return wrapped.build.cast(wrapped, INT64) - _rounded(quotient) * modulus


def _rounded(real: Symbol) -> Symbol:
    return real.build.for_store(real, INT64)


def _weighted(values: Sequence[Symbol], weights: Sequence[float]) -> Symbol:
    return functools.reduce(operator.add, map(operator.mul, values, weights))


def _shifted(value: Symbol, bits: int) -> Symbol:
    return value.build.apply("right_shift", value, bits)


def _horner_step(higher: Symbol, residue: Symbol, modulus: int) -> Symbol:
    """Returns (256 * higher + residue) modulo `modulus`, for two unsigned residues."""
    if modulus <= 2**23:
        return _remainder(higher * 256 + residue, modulus)
    for _ in range(8):  # doubling needs no wider type, and no division
        higher = reduced_once(higher + higher, modulus)
    return reduced_once(higher + residue, modulus)
