"""A `Formula` is the epilogue as the caller wrote it: a record of operations, with no types yet.

Every number that a caller gives, apart from a whole exponent, is a run-time scalar. Calls that differ only in those
numbers therefore share one formula and one kernel. The numbers in a compiled graph never change, and are constants.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple


class Term(NamedTuple):
    """One operation of a formula. `inputs` holds the positions of earlier terms, and `detail` depends on `op`.

    operand     the index of the array
    scalar      the scalar's number and its kind (see `tracing.scalar_kind`)
    constant    the finite number
    astype      the name of the type
    raise_to    the exponent, an integer
    """

    op: str  # "sum", "operand", "scalar", "constant", "astype", "where", "raise_to", a composite, or a ufunc's name
    inputs: tuple[int, ...] = ()
    detail: Any = None


@dataclass(frozen=True, eq=False)
class Formula:
    """A recorded epilogue. `interned` makes equal formulas one object, so a plan's key can hash them by identity."""

    terms: tuple[Term, ...]
    result: int  # the position of the term whose value is stored
    operand_names: tuple[str, ...]  # the argument that each array came from, such as "bias" or "operands[0]"
    is_traced: bool  # whether the formula includes a function that the caller passed as `epilogue`
    skips_product: bool = False  # alpha is the number 0, so A and B must not be read

    def __reduce__(self) -> tuple[Any, ...]:
        return interned, (self.terms, self.result, self.operand_names, self.is_traced, self.skips_product)


PLAIN = Formula((Term("sum"),), 0, (), False)  # stores the sum unchanged
BIASED = Formula((Term("sum"), Term("operand", detail=0), Term("add", (0, 1))), 2, ("bias",), False)
COPY = Formula((Term("operand", detail=0),), 0, ("the source",), False)  # stores its one operand, ignoring the sum


@functools.lru_cache(maxsize=1024)
def interned(terms: tuple[Term, ...], *fields: Any) -> Formula:
    """Returns the shared `Formula` that has these fields."""
    return PLAIN if terms == PLAIN.terms else Formula(terms, *fields)
