"""A `Reduction` describes a result of which only a summary of each row is stored, such as the row's sum or maximum.

Each row is divided into *segments* of `width` columns. A kernel stores one *record* for each segment, so its tiles need
not communicate. A record has one or two words:

    op               first word                      second word
    sum, max, min    the values' sum, max or min
    argmax, argmin   the extreme value               the least tag among the values that equal it
    logsumexp        the largest value               the sum of tag * exp(value - first word)
    least_two        the least key                   the second least key

A value's *tag* is the number of its column, or 1 for logsumexp. Later launches reduce the records themselves, until
each row has one. Each such launch is a product with K = 0, whose values are the records' first words and whose tags are
their second words.

Searches use least_two. A *key* is a float32 value whose low bits are replaced by its position in the segment, so one
comparison finds both the least value and its column. NaN becomes the lowest key.
"""

from typing import Any, NamedTuple

import numpy as np

from anygemm.support import dtypes
from anygemm.support.dtypes import DType

WIDEST_SEGMENT = 256  # in columns
NO_COLUMN = 2**31 - 1  # the tag of a column that does not exist. Any real column's tag is less.
MOST_COLUMNS = 2**31 - 1024  # the longest row whose columns an int32 can number, with room to pad the last segment
LARGEST_KEY = 3e38  # near the largest float32. An infinity would turn into NaN when a key's low bits are set.


class Reduction(NamedTuple):
    op: str  # one of the operations in the table above
    width: int  # the columns in a segment: a power of two
    has_tags: bool = False  # whether the tags are read from the problem's last operand

    def __str__(self) -> str:
        return f"{self.op} of each {self.width} columns"

    @property
    def fold(self) -> str:
        """The name of the epilogue operation that combines two values into a record's first word."""
        return "add" if self.op == "sum" else "maximum" if self.op in ("max", "argmax", "logsumexp") else "minimum"

    @property
    def words(self) -> int:
        return 1 if self.op in ("sum", "max", "min") else 2

    @property
    def gives_columns(self) -> bool:
        return self.op.startswith("arg")

    def second_type(self, first: DType) -> DType:
        """Returns the type of a record's second word, given the type of its first."""
        return column_type(first) if self.gives_columns else first

    def neutral(self, dtype: DType) -> Any:
        """Returns the value that leaves any record unchanged, with which a kernel can pad a segment."""
        if self.op in ("sum", "least_two"):
            return LARGEST_KEY * (self.op == "least_two")
        lowest, highest = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtypes.is_exact(dtype) else (-np.inf, np.inf)
        return lowest if self.fold == "maximum" else highest


def column_type(beside: DType) -> DType:
    """Returns the type in which a record stores a column's number, if its first word has the type `beside`.

    That is the integer of the same size, except beside a float64. The number is then a float64 too, because not every
    kernel language can put an integer's bits in one.
    """
    return dtypes.FLOAT64 if beside == dtypes.FLOAT64 else np.dtype(f"i{beside.itemsize}")
