"""Gives a formula its types, term by term."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from anygemm.epilogue.builder import Builder, Symbol, Weak
from anygemm.epilogue.composites import COMPOSITES
from anygemm.epilogue.formula import Formula, Term
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT64, DType


class Element(NamedTuple):
    """How one element of an array is read."""

    dtype: DType
    conjugate: bool
    negate: bool
    type_number: int  # long and longlong compare equal, but their scalars differ in class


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
    """The formula's value, before it is converted to the result's type.

    `whole_is_int` reads alpha=2.0 as an integer. `in_floats` converts integers as they are read, so that none wraps.
    """
    build = Builder(real, COMPOSITES)
    values: list[Any] = []

    def leaf(term: Term) -> Symbol | Weak:
        if term.op == "sum":
            total = build.node("sum", accumulator)
            return -total if negated else total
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
