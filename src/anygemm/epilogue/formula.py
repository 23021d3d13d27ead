"""The epilogue as the caller wrote it: a record of operations, with no types yet.

Every number in it is a run-time scalar, so calls that differ only in their numbers share one formula and one kernel.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple


class Term(NamedTuple):
    op: str  # "sum", "operand", "scalar", "astype", "where", "raise_to", a composite, or a ufunc's name
    inputs: tuple[int, ...] = ()
    detail: Any = None


@dataclass(frozen=True, eq=False)
class Formula:
    """Equal formulas are one object, which makes a plan's key quick to hash."""

    terms: tuple[Term, ...]
    result: int  # which term is stored
    operand_names: tuple[str, ...]  # of the arrays it reads, for error messages only
    is_traced: bool  # whether a function of the caller's is part of it
    skips_product: bool = False  # alpha is the number 0, so A and B must not be read

    def __reduce__(self) -> tuple[Any, ...]:
        return interned, (self.terms, self.result, self.operand_names, self.is_traced, self.skips_product)


PLAIN = Formula((Term("sum"),), 0, (), False)
COPY = Formula((Term("operand", detail=0),), 0, ("the source",), False)


@functools.lru_cache(maxsize=1024)
def interned(terms: tuple[Term, ...], *fields: Any) -> Formula:
    return PLAIN if terms == PLAIN.terms else Formula(terms, *fields)
