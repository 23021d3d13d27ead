"""`Options` holds the keywords that every operation takes, such as `dtype`, `device` and `kernel`."""

import numbers
from typing import Any, NamedTuple, get_args

from anygemm.core.problem import Precision
from anygemm.support import dtypes


class Options(NamedTuple):
    """The keywords of `anygemm.matmul`, as the caller spelled them.

    A call whose plan is already cached only hashes its options, and does not check them.
    """

    dtype: Any = None
    device: Any = None
    kernel: Any = None
    precision: Precision = "ieee"
    memory: int | None = None
    batch_invariant: bool = False

    def checked(self) -> "Options":
        """Returns the options in canonical form, with a NumPy dtype and names as strings. Raises for a bad option."""
        if self is DEFAULT_OPTIONS:
            return self
        if self.precision not in get_args(Precision):
            raise ValueError(f"unknown precision {self.precision!r}; choose from {', '.join(get_args(Precision))}")
        if self.memory is not None and not isinstance(self.memory, numbers.Real):
            raise TypeError(f"memory is a number of bytes, not {self.memory!r}")
        if self.memory is not None and not 1 <= self.memory < 2**63:
            raise ValueError(f"memory must be a positive number of bytes, not {self.memory}")
        dtype = None if self.dtype is None else dtypes.parse(self.dtype)
        return self._replace(
            # NumPy's long and longlong can be equal, and so share every cache entry. Both become one canonical dtype,
            # so that a result's type does not depend on which of them was asked for first.
            dtype=None if dtype is None else dtypes.BY_NAME.get(dtype.name, dtype),
            device=None if self.device is None else str(self.device),
            kernel=None if self.kernel is None else str(self.kernel),
            memory=None if self.memory is None else int(self.memory),
            batch_invariant=bool(self.batch_invariant),
        )


DEFAULT_OPTIONS = Options()


def options_of(
    dtype: Any, device: Any, kernel: Any, precision: Precision, memory: int | None, batch_invariant: bool
) -> Options:
    """Returns these keywords as `Options`. If all have their defaults, it returns the very object `DEFAULT_OPTIONS`.

    Test for that with `is`. A test with `==` would be wrong, because to NumPy the dtype float64 equals None.
    """
    if dtype is device is kernel is memory is None and precision == "ieee" and not batch_invariant:
        return DEFAULT_OPTIONS
    return Options(dtype, device, kernel, precision, memory, batch_invariant)
