"""Imports, plans and compilations, which neither a fork nor a lack of memory may leave half done."""

import functools
import importlib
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


def preparing(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For work that a repeated call does not do. It starts only with memory to spare, and a fork waits for its end."""

    @functools.wraps(function)
    def prepare(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        require_memory(_PREPARING_BYTES, "prepare a product")
        with unforkable():
            return function(*arguments, **keywords)

    return prepare


@preparing
def import_whole(name: str) -> Any:
    """For a module that is imported on first use."""
    return importlib.import_module(name)
