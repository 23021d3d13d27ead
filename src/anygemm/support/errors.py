"""Defines the two errors that the package must tell apart from a plain bad argument, and issues its warnings."""

import inspect
import warnings

_given: set[str] = set()  # the warnings that have already been issued


class UnsupportedError(ValueError, TypeError):
    """The call is well formed, but the requested device or kernel does not support its types or its shape."""


class UnavailableError(ValueError, RuntimeError):
    """The requested device needs a driver or an optional package that is missing. The message says what to install."""


def warn_once(message: str) -> None:
    """Issues a warning once per process, attributed to the nearest calling line outside this package."""
    if message in _given:
        return
    _given.add(message)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("anygemm."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
