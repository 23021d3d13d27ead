"""A result that is reduced along its rows.

A kernel stores one *record* for each *segment* of a row, so its tiles share nothing. A record has one or two words:

    op               first                 second
    sum, max, min    that of the values
    argmax, argmin   the extreme value     the least tag among the values that equal it
    logsumexp        the largest value     the sum of tag * exp(value - first)
    least_two        the least key         the next

A tag is the column's number, or 1 for logsumexp. Records are reduced in their turn as a product with K = 0, whose
values are their firsts and whose tags are their seconds. A key is a float32 with its place in the segment in its low
bits. NaN has the lowest.
"""

from typing import Any, NamedTuple

import numpy as np

from anygemm.support import dtypes
from anygemm.support.dtypes import DType

WIDEST_SEGMENT = 256
NO_COLUMN = 2**31 - 1  # the tag of one that does not exist
MOST_COLUMNS = 2**31 - 1024  # that can be numbered, with the rest of their segment
LARGEST_KEY = 3e38


class Reduction(NamedTuple):
    op: str
    width: int  # of a segment: a power of two
    has_tags: bool = False  # in the problem's last operand

    def __str__(self) -> str:
        return f"{self.op} of each {self.width} columns"

    @property
    def fold(self) -> str:
        """The epilogue's operation that makes a record's first value."""
        return "add" if self.op == "sum" else "maximum" if self.op in ("max", "argmax", "logsumexp") else "minimum"

    @property
    def words(self) -> int:
        return 1 if self.op in ("sum", "max", "min") else 2

    @property
    def gives_columns(self) -> bool:
        return self.op.startswith("arg")

    def second_type(self, first: DType) -> DType:
        return column_type(first) if self.gives_columns else first

    def neutral(self, dtype: DType) -> Any:
        """The value that changes no record."""
        if self.op in ("sum", "least_two"):
            return LARGEST_KEY * (self.op == "least_two")
        lowest, highest = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtypes.is_exact(dtype) else (-np.inf, np.inf)
        return lowest if self.fold == "maximum" else highest


def column_type(beside: DType) -> DType:
    """That of a column's number in a record. Not every language can put an integer's bits in a float64."""
    return dtypes.FLOAT64 if beside == dtypes.FLOAT64 else np.dtype(f"i{beside.itemsize}")
