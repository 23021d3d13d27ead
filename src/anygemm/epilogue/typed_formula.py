"""Turns an untyped `Formula` into typed nodes, by passing its terms to a `Builder` one at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from anygemm.epilogue.builder import Builder, Symbol, Weak
from anygemm.epilogue.composites import COMPOSITES
from anygemm.epilogue.formula import Formula, Term
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT64, DType


class Element(NamedTuple):
    """The properties of an array that decide how its elements are read. Cached choices of types are keyed by them."""

    dtype: DType
    conjugate: bool  # PyTorch's lazy flags: each stored value must be conjugated, or negated, as it is read
    negate: bool
    type_number: int  # `dtype.num`: long and longlong compare equal as dtypes, but their scalars differ in class


def build_formula(
    formula: Formula,
    accumulator: DType,
    operands: Sequence[Element],
    real: DType,
    *,
    negated: bool,
    whole_is_int: bool,
    in_floats: bool,
) -> Symbol:
    """Builds the formula's nodes and returns its value, not yet converted to the result's type.

    `real` is the float type to compute in, as in `Builder`. With `negated`, the sum is negated as it is read. With
    `whole_is_int`, a whole Python float such as alpha=2.0 counts as an integer. With `in_floats`, integers are
    converted to floats as they are read, so that no arithmetic wraps.
    """
    build = Builder(real, COMPOSITES)
    values: list[Any] = []

    def leaf(term: Term) -> Symbol | Weak:
        if term.op == "sum":
            total = build.node("sum", accumulator)
            if not dtypes.is_exact(accumulator):
                total = build.cast(total, dtypes.promote(accumulator, real))
            return -total if negated else total
        if term.op == "constant":
            return build.cast(term.detail, real)
        if term.op == "operand":
            view = operands[term.detail]
            value = build.read(build.node("operand", dtypes.working(view.dtype), detail=term.detail))
            value = build.apply("conjugate", value) if view.conjugate else value
            return -value if view.negate else value
        index, kind = term.detail
        if kind.startswith("any_"):
            ranks = {"any_int": 1, "any_whole": 1 if whole_is_int else 2, "any_float": 2, "any_complex": 3}
            return Weak(ranks[kind], index)
        dtype = dtypes.working(dtypes.BY_NAME[kind])
        # A NumPy scalar, such as a float64, must not widen an epilogue that computes in float32.
        if dtypes.rank(dtype) >= 2 and real != FLOAT64:
            return Weak(dtypes.rank(dtype), index)
        return build.node("scalar", dtype, detail=index)

    for term in formula.terms:
        inputs = [values[position] for position in term.inputs]
        if not inputs:
            value = leaf(term)
            values.append(build.real_of(value) if in_floats and isinstance(value, Symbol) else value)
        elif term.op == "astype":
            values.append(build.astype(inputs[0], dtypes.BY_NAME[term.detail]))
        elif term.op == "raise_to":
            values.append(build.raise_to(inputs[0], term.detail))
        else:
            values.append(build.apply(term.op, *inputs))
    return build.common(values[formula.result])[0]
