"""The options that every operation takes."""

import numbers
from typing import Any, NamedTuple, get_args

from anygemm.core.problem import Precision
from anygemm.support import dtypes


class Options(NamedTuple):
    """The keywords of `anygemm.matmul`, as the caller spelled them. A warm call only hashes them, unchecked."""

    dtype: Any = None
    device: Any = None
    kernel: Any = None
    precision: Precision = "ieee"
    memory: int | None = None
    batch_invariant: bool = False

    def checked(self) -> "Options":
        """The same options in one spelling: a NumPy dtype, and names as strings. Raises an error for a bad one."""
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
            # long and longlong are one key to every cache, so neither may depend on which was asked for first.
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
    """These options as a record. If all have their defaults it is `DEFAULT_OPTIONS` itself, which `is` can test for.

    `==` cannot: to NumPy, the dtype float64 equals None.
    """
    if dtype is device is kernel is memory is None and precision == "ieee" and not batch_invariant:
        return DEFAULT_OPTIONS
    return Options(dtype, device, kernel, precision, memory, batch_invariant)
