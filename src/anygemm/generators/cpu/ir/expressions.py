"""Translates an `Expression`, such as an epilogue or the step of an algebra, to vector code."""

import operator
from collections.abc import Callable, Sequence

from anygemm.core.algebra import Algebra
from anygemm.epilogue.expression import Expression, Node
from anygemm.generators.cpu.ir import elements, functions
from anygemm.generators.cpu.ir.code import I1, I8, I16, I32, Code, Value, vector
from anygemm.support import dtypes
from anygemm.support.dtypes import DType


def bit_count(words: Value) -> Value:
    """Counts the set bits of each 32-bit lane.

    Without an instruction for that, x86 counts each byte's bits with two shuffles, which is how LLVM lowers `ctpop`.
    Two multiplications by one then add up the four counts, in fewer steps than LLVM would take.
    """
    code, bits = words.code, 32 * words.lanes
    if code.isa.has("avx512vpopcntdq") or not code.isa.has("avx2") or bits != 8 * code.isa.vector_bytes:
        return words.apply("ctpop")
    return words.wrap(sums_of_four(words.viewed(I8).apply("ctpop")).ir)


def sums_of_four(counts: Value) -> Value:
    """Adds up the four unsigned bytes in each 32-bit lane of one of x86's vector registers."""
    code, bits, halves, words = counts.code, 8 * counts.lanes, counts.viewed(I16), counts.viewed(I32)
    by_bytes, by_halves = (
        ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if bits == 512 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    )
    halves = code.intrinsic(f"llvm.x86.{by_bytes}", halves.type, counts, counts.like(1))
    return code.intrinsic(f"llvm.x86.{by_halves}", words.type, halves, halves.like(1))


OPERATIONS: dict[str, Callable[..., Value]] = {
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
    "bit_count": bit_count,
    "multiply_add": Value.multiply_add,
    "where": Value.select,
    "conjugate": elements.conjugate,
    **functions.BY_NAME,
}


def complex_multiply(x: Value, y: Value) -> Value:
    (a, b), (c, d) = elements.real_and_imaginary(x), elements.real_and_imaginary(y)
    return elements.interleave([a * c - b * d, a * d + b * c])


def _complex_divide(x: Value, y: Value) -> Value:
    """Divides by Smith's method, which avoids the overflow of squaring the divisor's parts."""
    (a, b), (c, d) = elements.real_and_imaginary(x), elements.real_and_imaginary(y)
    wide = abs(c) >= abs(d)
    large, small = wide.select(c, d), wide.select(d, c)
    ratio = large.equals(0).select(0, small / large)
    scale = large + small * ratio
    real, imaginary = wide.select(a + b * ratio, a * ratio + b), wide.select(b - a * ratio, b * ratio - a)
    return elements.interleave([real / scale, imaginary / scale])


_COMPLEX_OPERATIONS: dict[str, Callable[..., Value]] = {
    **OPERATIONS,
    "multiply": complex_multiply,
    "divide": _complex_divide,
    "where": lambda condition, x, y: elements.interleave([condition, condition]).select(x, y),
}


def _constant(code: Code, node: Node, lanes: int) -> Value:
    if node.dtype == dtypes.BOOL:
        return code.constant(node.detail, vector(I1, lanes))
    number = node.dtype.type(node.detail)
    parts = [float(number.real), float(number.imag)] * lanes if node.dtype.kind == "c" else number.item()
    return code.constant(parts, elements.vector_type(node.dtype, lanes))


def evaluate(
    expression: Expression, total: Value, operands: Sequence[Value], scalars: dict[int, Value], lanes: int
) -> Value:
    """Emits the expression for a vector of sums, `total`. The operands must already be in their working types."""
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
            case "view":
                value = inputs[0].viewed(elements.lane_type(node.dtype))
            case "round_to":
                value = elements.convert(elements.convert(inputs[0], node.dtype, node.detail), node.detail, node.dtype)
            case "divide" if dtypes.is_exact(node.dtype):
                # Lanes past the edge of the result may hold a divisor that would trap.
                traps = inputs[1].equals(0) | inputs[1].equals(-1 if node.dtype.kind == "i" else 0)
                value = inputs[0] / traps.select(1, inputs[1])
            case _:
                value = (_COMPLEX_OPERATIONS if node.dtype.kind == "c" else OPERATIONS)[node.op](*inputs)
        values.append(value.with_sign(node.dtype.kind not in "ub"))
    return values[-1]


def merged(algebra: Algebra, accumulator: DType, total: Value, other: Value) -> Value:
    """Emits the fold of two vectors of partial sums."""
    return evaluate(algebra.merge(accumulator), total, [other], {}, total.lanes) if algebra else total + other
