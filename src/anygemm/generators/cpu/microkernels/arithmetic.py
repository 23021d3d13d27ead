"""Chooses and emits the multiply-add of a micro-kernel, given the operand types and the instruction set.

Micro-kernels work in *words*. A word is as wide as an accumulator, and holds `group` elements that are consecutive
along K: for example one float32, two bfloat16 or four int8. One instruction multiplies a vector of A's words by a
vector of B's, element by element, and adds the products within each word to that lane's accumulator. A *step* is an
advance of one word along K.

For another algebra (see `core/algebra.py`), that algebra's step takes the place of the multiply-add.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np

from anygemm.core.algebra import ORDINARY, Algebra
from anygemm.core.problem import Problem
from anygemm.epilogue.expression import Node
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import I8, I16, I32, Code, Value, Variable, vector
from anygemm.generators.cpu.ir.expressions import evaluate, merged, sums_of_four
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

Unit = Literal["plain", "int16 pairs", "int8 quads", "bfloat16 pairs", "amx", "algebra"]
_STEPS_IN_A_BYTE = 255 // 8  # each step adds at most 8 to a byte's count of bits


@dataclass(frozen=True)
class Arithmetic:
    """A multiply-add instruction, with the types that it reads and accumulates in."""

    unit: Unit
    accumulator: DType
    a: DType  # the type in which the micro-kernel reads A, after any packing
    b: DType  # the type in which it reads B
    # Whether the instruction needs B's bytes with the opposite signedness. B is then packed with its top bit flipped,
    # which adds or subtracts 128. To cancel that, each sum starts from -128 or 128 times the sum of A's row.
    flips_b: bool = False
    algebra: Algebra = ORDINARY

    @property
    def group(self) -> int:
        """The number of operand elements in a word."""
        return self.accumulator.itemsize // self.a.itemsize

    @property
    def parts(self) -> int:
        """The vector lanes that one sum takes: 2 if it is complex, and otherwise 1."""
        return elements.parts_of(self.accumulator)

    @property
    def word_lane(self) -> Any:
        """The LLVM type of one lane of a vector of words."""
        return elements.lane_type(self.accumulator) if self.group == 1 else I32

    def lanes(self, isa: InstructionSet) -> int:
        """The number of words in a vector register."""
        return isa.vector_bytes // self.accumulator.itemsize

    def identity(self, code: Code) -> Value:
        """Returns a vector of the sums of no terms."""
        kind = elements.vector_type(self.accumulator, self.lanes(code.isa))
        return code.constant(self.algebra.identity(self.accumulator), kind)

    def merged(self, total: Value, other: Value) -> Value:
        return merged(self.algebra, self.accumulator, total, other)

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        code, bits = total.code, 8 * total.code.isa.vector_bytes
        match self.unit:
            case "algebra":
                return self._step(total, a, b)
            case "int16 pairs" if code.isa.has("avx512vnni"):
                return code.intrinsic("llvm.x86.avx512.vpdpwssd.512", total.type, total, a, b)
            case "int16 pairs":
                name = "llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "llvm.x86.avx2.pmadd.wd"
                return total + code.intrinsic(name, total.type, a.viewed(I16), b.viewed(I16))
            case "int8 quads" if code.isa.has("dotprod"):
                name = f"llvm.aarch64.neon.{'s' if self.a.kind == 'i' else 'u'}dot.v4i32.v16i8"
                return code.intrinsic(name, total.type, total, b.viewed(I8), a.viewed(I8))
            case "int8 quads":
                unsigned, signed = (b, a) if self.a.kind == "i" else (a, b)
                return code.intrinsic("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)
            case "bfloat16 pairs":
                return code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, a, b)
        return a.multiply_add(b, total)

    def _counts_in_bytes(self, isa: InstructionSet) -> bool:
        """Whether bits are counted by x86's shuffles, which give a count for each byte."""
        return self.algebra.counts_bits and isa.has("avx2") and not isa.has("avx512vpopcntdq")

    def steps(self, count: Value, sums: list[list[Variable]]) -> Iterator[tuple[Value, list[list[Variable]]]]:
        """Yields each step of a generated loop over K, and the accumulators that `add_to_partial` is to update.

        These are `sums`, except that counts in bytes have accumulators of their own, which are added to `sums` before
        they can overflow.
        """
        code = count.code
        if not self._counts_in_bytes(code.isa):
            with code.loop(0, count) as step:
                yield step, sums
            return
        with code.loop(0, count, _STEPS_IN_A_BYTE) as first:
            counts = [[code.variable(self.identity(code).viewed(I8)) for _ in row] for row in sums]
            with code.loop(first, (first + _STEPS_IN_A_BYTE).at_most(count)) as step:
                yield step, counts
            for total, partial in zip(chain(*sums), chain(*counts), strict=True):
                total.add(sums_of_four(partial.get()))

    def add_to_partial(self, total: Value, a: Value, b: Value) -> Value:
        """As `multiply_add`, for an accumulator that `steps` has yielded."""
        if not self._counts_in_bytes(total.code.isa):
            return self.multiply_add(total, a, b)
        return total + (a & b if self.algebra.pair == "common_bits" else a ^ b).viewed(I8).apply("ctpop")

    def _step(self, total: Value, a: Value, b: Value) -> Value:
        """Emits the algebra's step.

        AMD's CPUs add and compare floats in two pipes, and multiply in two others. So if there is a register to spare
        for the number 1, the step's addition is done as x * 1 + y, which gives the same bits in the idle pipes.
        """
        step, code = self.algebra.step(self.accumulator), total.code
        if not (total.is_real and code.isa.has("avx512f") and "add" in self.algebra[:2]):
            return evaluate(step, total, [a, b], {}, total.lanes)

        def rule(node: Node, append: Callable[[Node], int]) -> int:
            if node.op != "add":
                return append(node)
            one = append(Node("operand", node.dtype, detail=2))
            return append(Node("multiply_add", node.dtype, (node.inputs[0], one, node.inputs[1])))

        return evaluate(step.rewritten(rule), total, [a, b, code.hidden_constant(1, total.type)], {}, total.lanes)

    def flip_correction(self, row: Value, steps: Value) -> Value:
        """Returns the starting value of a row's sums when `flips_b` is set, in every lane.

        `row` is the address of `steps` contiguous words of A. Their bytes are added up by multiplying them by ones.
        """
        code, lanes = row.code, self.lanes(row.code.isa)
        total = code.variable(code.constant(0, vector(I32, lanes)))
        with code.loop(0, steps, lanes) as step:
            words = elements.load(row + step * 4, dtypes.INT32, lanes, steps - step)
            total.set(self.multiply_add(total.get(), words, words.like(0x01010101)))
        row_sum = code.intrinsic(f"llvm.vector.reduce.add.v{lanes}i32", I32, total.get())
        return (row_sum * (-128 if self.b.kind == "i" else 128)).splat(lanes)


def plain(accumulator: DType, algebra: Algebra = ORDINARY) -> Arithmetic:
    """Returns the arithmetic that converts both operands to the accumulator's type, which every CPU can run."""
    if algebra:
        return Arithmetic("algebra", accumulator, accumulator, accumulator, algebra=algebra)
    # Signed and unsigned integers wrap to the same bits, so the signed kernel serves both.
    sums = np.dtype(f"i{accumulator.itemsize}") if dtypes.is_exact(accumulator) else accumulator
    return Arithmetic("plain", sums, sums, sums)


def candidates(problem: Problem, isa: InstructionSet) -> list[Arithmetic]:
    """Returns the arithmetics that are precise enough for the problem, fastest first. The last is the plain one."""
    if algebra := problem.algebra:
        words = Arithmetic("algebra", problem.accumulator, dtypes.UINT8, dtypes.UINT8, algebra=algebra)
        return [words] * algebra.counts_bits + [plain(problem.accumulator, algebra)]
    a, b = (dtypes.native(each.dtype) if each.fits is None else each.fits for each in (problem.a, problem.b))
    found = for_types(a, b, problem.accumulator, isa)
    if problem.b.coded and problem.precision == "int8" and isa.has("amx-bf16") and len(found) == 1:
        # The caller allows A to be rounded to int8. Rounding both operands to bfloat16 stays within that error.
        return [*for_types(dtypes.BFLOAT16, dtypes.BFLOAT16, problem.accumulator, isa)[:1], *found]
    # A result of 16 bits depends only on the low 16 bits of the operands.
    if problem.epilogue.is_plain and problem.out.dtype.kind in "iu" and problem.out.dtype.itemsize <= 2:
        return found if len(found) > 1 else for_types(dtypes.INT16, dtypes.INT16, problem.accumulator, isa)
    return found


def for_types(a: DType, b: DType, accumulator: DType, isa: InstructionSet) -> list[Arithmetic]:
    """Returns the arithmetics that can multiply these types on this instruction set, fastest first."""
    found = []
    if accumulator in (dtypes.INT32, dtypes.UINT32) and all(np.can_cast(each, np.int16) for each in (a, b)):
        if a.itemsize == b.itemsize == 1:
            a, b = (dtypes.INT8 if each == dtypes.INT8 else dtypes.UINT8 for each in (a, b))
            if isa.has("amx-int8"):
                found.append(Arithmetic("amx", dtypes.INT32, a, b))
            # VNNI multiplies an unsigned byte by a signed one. Arm's dot products need both with the same signedness.
            if isa.has("avx512vnni") or isa.has("dotprod"):
                found.append(Arithmetic("int8 quads", dtypes.INT32, a, b, flips_b=(a == b) == isa.has("avx512vnni")))
        if isa.has("avx2"):
            found.append(Arithmetic("int16 pairs", dtypes.INT32, dtypes.INT16, dtypes.INT16))
    if accumulator == dtypes.FLOAT32 and all(each == dtypes.BFLOAT16 or each.itemsize == 1 for each in (a, b)):
        units: dict[Unit, str] = {"amx": "amx-bf16", "bfloat16 pairs": "avx512bf16"}
        found += [
            Arithmetic(unit, dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.BFLOAT16)
            for unit, feature in units.items()
            if isa.has(feature)
        ]
    return [*found, plain(accumulator)]
