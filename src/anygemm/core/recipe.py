"""Everything about a call except its arrays and its numbers."""

import functools
import numbers
from typing import Any, NamedTuple, get_args

from anygemm.core.problem import Precision
from anygemm.core.promotion import Types
from anygemm.core.reduction import OPERATIONS
from anygemm.core.search import Search
from anygemm.core.subscripts import Indices
from anygemm.epilogue.formula import PLAIN, Formula
from anygemm.support import dtypes


class Recipe(NamedTuple):
    """Holds the options as the caller spelled them, since a warm call only hashes them."""

    formula: Formula = PLAIN
    dtype: Any = None
    device: Any = None
    kernel: Any = None
    precision: Precision = "ieee"
    memory: int | None = None
    batch_invariant: bool = False
    is_grouped: bool = False  # the array after `out` then holds the groups' ends
    indices: Indices | None = None  # of a contraction. They stand in for the rules of `numpy.matmul`.
    reduce: str | None = None  # what becomes of each row of the result
    search: Search | None = None  # B is then y, whose rows are its columns
    types: Types | None = None  # for a part of a larger product: the whole's, which stand in for dtype and the formula
    resumes: bool = False  # the last array then holds the sums of the parts before it
    out_overlaps: bool = False  # with an input, as the addresses of this call have shown
    factors_coincide: bool = False  # A and B start at one address, likewise

    def checked(self) -> "Recipe":
        """With every option valid and in one spelling: a NumPy dtype, names as strings."""
        if self is DEFAULTS:
            return self
        if self.precision not in get_args(Precision):
            raise ValueError(f"unknown precision {self.precision!r}; choose from {', '.join(get_args(Precision))}")
        if self.reduce is not None and not (isinstance(self.reduce, str) and self.reduce in OPERATIONS):
            raise ValueError(f"unknown reduce {self.reduce!r}; choose from {', '.join(OPERATIONS)}")
        if self.memory is not None and not isinstance(self.memory, numbers.Real):
            raise TypeError(f"memory is a number of bytes, not {self.memory!r}")
        if self.memory is not None and not 1 <= self.memory < 2**63:
            raise ValueError(f"memory must be a positive number of bytes, not {self.memory}")
        dtype = None if self.dtype is None else dtypes.parse(self.dtype)
        return self._replace(
            # long and longlong are one key to every cache, so neither may depend on which was asked for first.
            dtype=None if dtype is None else dtypes.BY_NAME.get(dtype.name, dtype),
            device=None if self.device is None else str(self.device),
            kernel=None if self.kernel is None else str(self.kernel),
            memory=None if self.memory is None else int(self.memory),
            batch_invariant=bool(self.batch_invariant),
        )

    @property
    def stores_product(self) -> bool:
        return not (self.reduce or self.search)

    @property
    def array_names(self) -> tuple[str, ...]:
        if self.search:
            return self.search.array_names
        others = ("offsets",) * self.is_grouped + ("the partial sums",) * self.resumes
        return ("a", "b", "out", *self.formula.operand_names, *others)


DEFAULTS = Recipe()


def first_equal(recipe: Recipe) -> Recipe:
    """One object for all equal recipes, because the generated call finds a recipe by its address."""
    try:
        return _first_equal(recipe)
    except TypeError:  # an option that cannot be hashed gets its own error from `checked`
        return recipe


@functools.lru_cache(maxsize=1024)
def _first_equal(recipe: Recipe) -> Recipe:
    # To NumPy, the dtype float64 equals None.
    return DEFAULTS if recipe.dtype is None and recipe == DEFAULTS else recipe
