"""The two failures that callers inside the package tell apart from a plain bad argument, and its warnings."""

import inspect
import warnings

_given: set[str] = set()


class UnsupportedError(ValueError, TypeError):
    """The call is well formed, but the device or the kernel asked for cannot take its types or its shape."""


class UnavailableError(ValueError, RuntimeError):
    """The device asked for needs a driver or an extra that is missing. The message says what to install."""


def warn_once(message: str) -> None:
    """Once in a process, from the nearest line outside this package."""
    if message in _given:
        return
    _given.add(message)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("anygemm."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
