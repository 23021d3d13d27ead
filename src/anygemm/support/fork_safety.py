"""Guards the work that only a first call does, so that neither a fork nor a lack of memory leaves it half done.

Such work is called *preparation*: importing modules, making plans and compiling kernels. `support/forking.py` has the
locks that make a fork wait for it.
"""

import functools
import mmap
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from anygemm.support.forking import unforkable

# The memory that must be free before a preparation starts. It is checked in advance because an import that runs out of
# memory may raise OSError, ImportError or SystemError, or leave its module half initialised.
_PREPARING_BYTES = 16 << 20

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def require_memory(byte_count: int, purpose: str) -> None:
    """Raises MemoryError unless `byte_count` bytes can be mapped. The mapping is released at once, untouched."""
    try:
        mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(f"{byte_count >> 20} MiB must be free to {purpose}") from None


def preparation() -> Any:
    """Returns the guard for a `with` block of work that a repeated call does not do, such as an import on first use.

    Raises MemoryError unless there is memory to spare. A fork in another thread waits until the block ends.
    """
    require_memory(_PREPARING_BYTES, "prepare a product")
    return unforkable()


def preparing(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorates a function so that it runs under the guard of `preparation`."""

    @functools.wraps(function)
    def prepare(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with preparation():
            return function(*arguments, **keywords)

    return prepare
