"""Lowers a product modulo p to products of bytes, as in long multiplication.

Each operand is reduced modulo p and cut into *digits*, which are matrices of unsigned bytes. The sum for *place* s is
that of `a[i] @ b[j]` over all digits with i + j = s. A's digits lie end to end along K, and so do B's in reverse order,
which makes that sum a single, deeper product. Each product's epilogue takes one step of Horner's rule:

    residue = (256 * residue of the higher places + sum) mod p

A *line* is a row of A or a column of B. B is passed around transposed, so the lines of both operands are rows.
"""

from collections.abc import Callable
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.algebra import ORDINARY, reduced_once
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.epilogue.builder import Builder, Symbol
from anygemm.planning.blocks import budget
from anygemm.planning.program import Program
from anygemm.support import dtypes
from anygemm.support.dtypes import INT32, UINT8, UINT32, DType
from anygemm.support.sizes import ceil_div

_MOST_BYTE_TERMS = 1 << 15  # a sum of this many products of bytes fits int32, and a few more still fit uint32


def lower(program: Program, problem: Problem) -> Problem | None:
    """Adds the steps of a modular product. If K is 0, it returns an ordinary product for the later rules instead."""
    if not problem.k:
        return replace(problem, algebra=ORDINARY)
    digits = min(_digit_count(matrix.dtype, problem.algebra.modulus) for matrix in (problem.a, problem.b))
    most_depth = _MOST_BYTE_TERMS // digits
    budget.blocks_for_byte_planes(program, problem, lambda body, block, *_: _add_block(body, block), most_depth)
    program.notes.append(f"{problem.algebra}: cut into bytes, and joined by Horner's rule")
    return None


def _digit_count(dtype: DType, modulus: int) -> int:
    count = ceil_div((modulus - 1).bit_length(), 8)
    return count if dtype.kind == "i" else min(count, dtype.itemsize)


def _add_block(program: Program, problem: Problem) -> None:
    k, modulus, accumulator = problem.k, problem.algebra.modulus, problem.accumulator
    a = _add_digits(program, problem.a, problem, is_reversed=False)
    b = _add_digits(program, problem.b.transposed(), problem, is_reversed=True)
    a_count, b_count = a.shape[3] // k, b.shape[3] // k
    highest = a_count + b_count - 2
    residues = program.workspace.matrix(accumulator, problem.out.shape, pitch=16) if highest else problem.out
    for place in range(highest, -1, -1):
        first = max(place - b_count + 1, 0)  # the first of A's digits that has a partner in this place
        pairs = min(place, a_count - 1) - first + 1
        factors = _run(a, first, pairs, k), _run(b, b_count - 1 - (place - first), pairs, k).transposed()
        out, operands = (residues, ()) if place else (problem.out, problem.operands)
        build = Builder(dtypes.FLOAT32, {})
        value = build.cast(build.node("sum", INT32), UINT32)
        value = build.cast(_remainder(value, modulus) if modulus < 2**32 else value, accumulator)
        if place < highest:
            value = _horner_step(build.node("operand", accumulator, detail=len(operands)), value, modulus)
            operands = (*operands, residues)
        epilogue = build.pruned(value if place else build.resume(problem.epilogue, value))
        program.emit(Problem(*factors, out, INT32, epilogue, operands))


def _add_digits(program: Program, lines: Matrix, problem: Problem, is_reversed: bool) -> Matrix:
    """Adds the launches that cut an operand into digits. Returns the digits of each line, end to end along K."""
    modulus, (*_, count, k) = problem.algebra.modulus, lines.shape
    digits = _digit_count(lines.dtype, modulus)
    if lines.dtype in (dtypes.BOOL, UINT8):
        return lines
    outer, inner, *_ = lines.distinct().shape
    source = lines.window((0, 0, 0, 0), (outer, inner, count, k))
    # A CPU multiplies either layout, so it keeps the operand's. Tensor cores need K to be contiguous.
    is_sideways = program.runtime.device.is_host and source.column_major and not source.row_major

    def room(dtype: DType, depth: int) -> Matrix:
        shape = (outer, inner, depth, count) if is_sideways else (outer, inner, count, depth)
        matrix = program.workspace.matrix(dtype, shape, pitch=16)
        return matrix.transposed() if is_sideways else matrix

    def add_map(function: Callable[[Symbol], Symbol], target: Matrix, given: Matrix) -> None:
        program.emit_auxiliary(rewrite.upright(rewrite.mapped(function, target, given)))

    planes = room(UINT8, digits * k)
    if lines.dtype.kind == "i" or digits < lines.dtype.itemsize:  # the elements may be negative, or have more digits
        reduced = planes if digits == 1 else room(problem.accumulator, k)
        add_map(lambda value: _remainder(value, modulus), reduced, source)
        source = reduced
    for digit in range(digits) if source is not planes else ():
        target = _run(planes, digits - 1 - digit if is_reversed else digit, 1, k)
        add_map(lambda value, bits=8 * digit: value.build.apply("right_shift", value, bits), target, source)  # type: ignore[misc]
    return replace(planes, shape=(*lines.shape[:3], digits * k))


def _run(digits: Matrix, first: int, count: int, k: int) -> Matrix:
    """Views `count` digits of each line, from the one at position `first`."""
    return digits.window((0, 0, 0, first * k), (*digits.shape[:3], count * k))


def _remainder(value: Symbol, modulus: int) -> Symbol:
    """Returns any integer modulo `modulus`, from 0 up."""
    build = value.build
    if modulus >= 2 ** (8 * value.dtype.itemsize - (value.dtype.kind == "i")):
        value = build.cast(value, dtypes.INT64)
    rest = value - build.node("divide", value.dtype, value, build.cast(modulus, value.dtype)) * modulus
    return build.where(build.apply("less", rest, 0), rest + modulus, rest) if value.dtype.kind == "i" else rest


def _horner_step(higher: Symbol, residue: Symbol, modulus: int) -> Symbol:
    """Returns (256 * higher + residue) modulo `modulus`, for two unsigned residues."""
    if modulus <= 2**23:
        return _remainder(higher * 256 + residue, modulus)
    for _ in range(8):  # doubling needs no wider type, and no division
        higher = reduced_once(higher + higher, modulus)
    return reduced_once(higher + residue, modulus)
