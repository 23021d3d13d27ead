"""Imports, plans and compilations, which neither a fork nor a lack of memory may leave half done."""

import functools
import mmap
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from anygemm.support.forking import unforkable

# An import that runs out of memory may raise OSError, ImportError or SystemError, or leave its module half made.
_PREPARING_BYTES = 16 << 20

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def require_memory(byte_count: int, purpose: str) -> None:
    """Maps that much as an allocator would, and lets it go untouched."""
    try:
        mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(f"{byte_count >> 20} MiB must be free to {purpose}") from None


def preparation() -> Any:
    """A guard for a `with` block of work that a repeated call does not do, such as an import on first use.

    The block starts only if there is memory to spare, and a fork in another thread waits for its end.
    """
    require_memory(_PREPARING_BYTES, "prepare a product")
    return unforkable()


def preparing(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Runs a whole function under the guard of `preparation`."""

    @functools.wraps(function)
    def prepare(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with preparation():
            return function(*arguments, **keywords)

    return prepare
