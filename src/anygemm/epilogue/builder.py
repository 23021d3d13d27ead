"""Builds a typed `Expression` one operation at a time, following NumPy's rules of type promotion.

A type's *rank* is its kind of number, as `dtypes.rank` gives it: 0 for bool, 1 for integer, 2 for real, 3 for complex.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anygemm.epilogue.expression import Expression, Node
from anygemm.support import dtypes
from anygemm.support.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT64, DType

_MOST_MULTIPLIED = 8  # the highest power of a real that is multiplied out; the error grows with each factor


class Weak(NamedTuple):
    """A weakly typed run-time scalar. Like a Python number in NumPy, it takes the type of the other operand."""

    rank: int  # its kind of number, as `dtypes.rank` gives it
    scalar: int  # its position among the run-time scalars


@dataclass(frozen=True, eq=False)
class Symbol:
    """A handle on a node that has been built. Arithmetic on symbols adds further nodes to the same builder."""

    build: "Builder"
    position: int
    dtype: DType

    def __add__(self, other: Any) -> "Symbol":
        return self.build.arithmetic("add", self, other)

    def __sub__(self, other: Any) -> "Symbol":
        return self.build.arithmetic("subtract", self, other)

    def __mul__(self, other: Any) -> "Symbol":
        return self.build.arithmetic("multiply", self, other)

    def __truediv__(self, other: Any) -> "Symbol":
        return self.build.apply("divide", self, other)

    def __neg__(self) -> "Symbol":
        return self.build.arithmetic("negative", self)


def _rank(value: Symbol | Weak | float) -> int:
    if isinstance(value, Symbol):
        return dtypes.rank(value.dtype)
    return value.rank if isinstance(value, Weak) else 2 if isinstance(value, float) else 1


def needed_positions(steps: Sequence[Any], results: Iterable[int]) -> dict[int, int]:
    """Numbers afresh, in order, the nodes or terms on which some results depend. The keys are their old positions."""
    needed = set(results)
    for position in reversed(range(len(steps))):
        if position in needed:
            needed.update(steps[position].inputs)
    return {old: new for new, old in enumerate(sorted(needed))}


class Builder:
    """Collects the nodes of one expression. A method's values may be symbols, `Weak` scalars or Python constants.

    `real` is float32 or float64. Integers are promoted to it when a float is needed, and arrays of floats are read no
    wider than it. `composites` defines the operations that are written in terms of others (see composites.py).
    """

    def __init__(self, real: DType, composites: Mapping[str, Callable[..., Symbol]]) -> None:
        self.real, self._composites = real, composites
        self.positions: dict[Node, int] = {}

    def node(self, op: str, dtype: DType, *inputs: Symbol, detail: Any = None) -> Symbol:
        """Adds a node as given, with no promotion. An identical earlier node is reused."""
        node = Node(op, dtype, tuple(value.position for value in inputs), detail)
        return Symbol(self, self.positions.setdefault(node, len(self.positions)), dtype)

    def resume(self, expression: Expression, total: Symbol | None = None) -> Symbol:
        """Adds the nodes of a finished expression and returns its value, so that more operations can follow.

        If `total` is given, the expression reads that in place of the sum.
        """
        values: list[Symbol] = []
        for op, dtype, inputs, detail in expression.nodes:
            own = total if op == "sum" else None
            values.append(own or self.node(op, dtype, *(values[position] for position in inputs), detail=detail))
        return values[-1]

    def cast(self, value: Any, dtype: DType) -> Symbol:
        if not isinstance(value, Symbol | Weak):
            return self.node("constant", dtype, detail=np.array(value).astype(dtype).item())
        if isinstance(value, Weak):
            # A scalar that becomes a float is passed to the kernel in that type. One that stays an integer is passed as
            # int32 and cast in the kernel, where it wraps, so that -1 can become unsigned.
            direct = dtypes.rank(dtype) >= max(value.rank, 2)
            value = self.node("scalar", dtype if direct else self._own_type(value.rank), detail=value.scalar)
        if dtypes.rank(value.dtype) == 3 > dtypes.rank(dtype):
            raise TypeError(f"the epilogue's value is complex and cannot become {dtype}; pass a complex dtype")
        return value if value.dtype == dtype else self.node("cast", dtype, value)

    def view(self, value: Symbol) -> Symbol:
        """Reinterprets the bits of a real as a signed integer of the same size, or the other way round."""
        return self.node("view", np.dtype(f"{'i' if value.dtype.kind == 'f' else 'f'}{value.dtype.itemsize}"), value)

    def _own_type(self, rank: int) -> DType:
        """Returns the default type of a rank, for a value that no typed operand decides."""
        return (BOOL, INT32, self.real, np.promote_types(self.real, np.complex64))[rank]

    def common(self, *values: Any, least_rank: int = 0) -> list[Symbol]:
        """Casts the values to one type, whose rank is at least `least_rank`.

        Promotion is NumPy's, with two exceptions: an integer that is combined with a float counts as `real`, and uint64
        combined with a signed integer stays uint64.
        """
        typed = [value.dtype for value in values if isinstance(value, Symbol)]
        rank = max(least_rank, *map(_rank, values))
        typed = [dtype for dtype in typed if dtype != BOOL]
        if not typed:
            dtype = self._own_type(rank)
        elif rank == 1:
            dtype = UINT64 if UINT64 in typed else np.result_type(*typed)
        else:
            floats = [self.real if dtypes.is_exact(dtype) else dtype for dtype in typed]
            dtype = np.result_type(*floats, np.complex64 if rank == 3 else FLOAT32)
        return [self.cast(value, dtype) for value in values]

    def ordered(self, op: str, *values: Any, least_rank: int = 1, most_rank: int = 2) -> list[Symbol]:
        """Promotes as `common` does, but raises TypeError for a rank above `most_rank`, which `op` cannot take."""
        inputs = self.common(*values, least_rank=least_rank)
        if dtypes.rank(inputs[0].dtype) > most_rank:
            forms = {"floor_divide": "np.floor(x / y)", "remainder": "x - y * np.floor(x / y)"}
            advice = f"use {forms.get(op, '.astype(np.int32) first')}"
            if inputs[0].dtype.kind == "c":
                advice = "apply it to gemm's result"
            raise TypeError(f"an epilogue cannot apply {op} to {inputs[0].dtype} values; {advice}")
        return inputs

    def arithmetic(self, op: str, *values: Any) -> Symbol:
        """Adds, subtracts, multiplies or negates. As in NumPy, + on bools means or, and * means and."""
        inputs = self.common(*values, least_rank=int(op not in ("add", "multiply")))
        if inputs[0].dtype == BOOL:
            op = "bitwise_or" if op == "add" else "bitwise_and"
        return self.node(op, inputs[0].dtype, *inputs)

    def apply(self, op: str, *values: Any) -> Symbol:
        """Builds one operation, given by its NumPy name or the name of a composite."""
        match op:
            case "add" | "subtract" | "multiply" | "negative":
                return self.arithmetic(op, *values)
            case "divide":
                inputs = self.common(*values, least_rank=2)
            case "absolute" | "minimum" | "maximum":
                inputs = self.ordered(op, *values)
            case "exp" | "log" | "sqrt" | "tanh" | "erf" | "sin" | "cos":
                inputs = self.ordered(op, *values, least_rank=2)
            case "rint" | "floor":
                inputs = self.ordered(op, *values)
                if dtypes.is_exact(inputs[0].dtype):
                    return inputs[0]
            case "equal" | "not_equal" | "less" | "less_equal":
                return self.node(op, BOOL, *self.ordered(op, *values))
            case "bitwise_and" | "bitwise_or" | "bitwise_xor":
                inputs = self.ordered(op, *values, least_rank=0, most_rank=1)
            case "left_shift" | "right_shift":
                return self._shift(op, *self.ordered(op, *values, most_rank=1))
            case "floor_divide" | "remainder":
                return self._floor_divide(op, *self.ordered(op, *values, most_rank=1))
            case "conjugate":
                inputs = self.common(*values)
                if inputs[0].dtype.kind != "c":
                    return inputs[0]
            case "where":
                return self.where(*values)
            case _:
                return self._composites[op](self, *(self.common(*values) if len(values) == 1 else values))
        return self.node(op, inputs[0].dtype, *inputs)

    def where(self, condition: Any, chosen: Any, other: Any) -> Symbol:
        chosen, other = self.common(chosen, other)
        return self.node("where", chosen.dtype, self.cast(condition, BOOL), chosen, other)

    def real_of(self, value: Symbol) -> Symbol:
        """Converts an integer or bool to the float type `real`. A real or complex value is returned unchanged."""
        return self.common(value, least_rank=2)[0]

    def _shift(self, op: str, value: Symbol, count: Symbol) -> Symbol:
        """Shifts as NumPy does: a count that is negative, or not less than the width, shifts every bit out."""
        top = value.dtype.itemsize * 8 - 1
        kept = self.apply("bitwise_and", count, top)
        last_bit = self.node(op, value.dtype, value, self.cast(top, value.dtype))
        emptied = self.node(op, value.dtype, last_bit, self.cast(1, value.dtype))
        return self.where(self.apply("equal", kept, count), self.node(op, value.dtype, value, kept), emptied)

    def _floor_divide(self, op: str, value: Symbol, divisor: Symbol) -> Symbol:
        """Builds "floor_divide" or "remainder" of integers from a division that truncates.

        Hardware traps on division by 0, and on the most negative integer divided by -1, so both divisors are replaced
        by 1. The quotient is then `value * divisor`, which makes division by 0 give 0, as in NumPy.
        """
        is_trivial = self.apply("equal", divisor, 0)
        if value.dtype.kind == "i":
            is_trivial += self.apply("equal", divisor, -1)
        safe = self.where(is_trivial, 1, divisor)
        quotient = self.node("divide", value.dtype, value, safe)
        rest = value - quotient * safe
        differ = self.apply("bitwise_xor", self.apply("less", rest, 0), self.apply("less", safe, 0))
        overshot = self.apply("not_equal", rest, 0) * differ  # truncation rounded up, where floor rounds down
        if op == "remainder":
            return self.where(overshot, rest + safe, rest)
        return self.where(is_trivial, value * divisor, quotient - overshot)

    def raise_to(self, value: Any, exponent: int) -> Symbol:
        """Raises a value to a constant integer power, by repeated squaring unless that would be inaccurate."""
        [base] = self.common(value, least_rank=1)
        if base.dtype.kind == "f" and abs(exponent) > _MOST_MULTIPLIED:
            return self.apply("power", base, exponent)
        if exponent < 0:
            return self.apply("divide", 1, self.raise_to(self.real_of(base), -exponent))
        if exponent < 2:
            return base if exponent else self.cast(1, base.dtype)
        half = self.raise_to(base, exponent // 2)
        return half * half * base if exponent % 2 else half * half

    def astype(self, value: Any, dtype: DType) -> Symbol:
        """Casts as NumPy does. The result is held in the working type, but rounded or wrapped to a value of `dtype`."""
        [value] = self.common(value)
        held = self._held(value, dtype)
        if held.dtype == dtype:
            return held
        if not dtypes.is_exact(dtype):
            return self.node("round_to", FLOAT32, held, detail=dtype)
        least = np.iinfo(dtype).min
        return self.apply("bitwise_and", held - least, 2 ** (8 * dtype.itemsize) - 1) + least

    def for_store(self, value: Any, dtype: DType) -> Symbol:
        """Converts a value to the working type of `dtype`, ready to be stored.

        A float that is stored as an integer rounds to nearest even and saturates.
        """
        [value] = self.common(value)
        if dtypes.rank(value.dtype) == 2 and dtype in dtypes.INTEGERS:
            value = self.apply("rint", value)
            if dtype.itemsize < 4:
                value = self.apply("minimum", self.apply("maximum", value, np.iinfo(dtype).min), np.iinfo(dtype).max)
        return self._held(value, dtype)

    def _held(self, value: Symbol, dtype: DType) -> Symbol:
        """Casts a value to the working type of `dtype`, from which it will be narrowed to `dtype` itself.

        A float64 on its way to a narrow float is *rounded to odd*: it is truncated to float32, and the last bit is set
        if any was lost. Rounding that to nearest gives the same result as rounding the float64 would.
        """
        held = self.cast(value, dtypes.working(dtype))
        if value.dtype != FLOAT64 or held.dtype != FLOAT32 or dtype.itemsize == 4:
            return held
        exact, rounded = (self.apply("absolute", each) for each in (value, self.cast(held, FLOAT64)))
        truncated = self.view(held) - self.apply("less", exact, rounded)
        return self.view(self.apply("bitwise_or", truncated, self.apply("not_equal", exact, rounded)))

    def read(self, value: Symbol) -> Symbol:
        """Narrows a float64 or complex128 value that was read from an array, if the epilogue computes in float32."""
        rank = dtypes.rank(value.dtype)
        return self.cast(value, self._own_type(rank)) if rank >= 2 and self.real == FLOAT32 else value

    def expression(self, result: Symbol) -> tuple[Expression, tuple[int, ...]]:
        """As `pruned`, with the operands that remain renumbered from 0. Also returns the formula's index of each."""
        kept = self.pruned(result).nodes
        read = [node.detail for node in kept if node.op == "operand"]
        nodes = (node._replace(detail=read.index(node.detail)) if node.op == "operand" else node for node in kept)
        return Expression(tuple(nodes)), tuple(read)

    def pruned(self, result: Symbol) -> Expression:
        """Returns the expression for `result`, without the nodes that it does not depend on."""
        nodes = list(self.positions)
        moved = needed_positions(nodes, [result.position])
        kept = (nodes[old]._replace(inputs=tuple(moved[each] for each in nodes[old].inputs)) for old in moved)
        return Expression(tuple(kept))
