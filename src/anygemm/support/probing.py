"""Checks the fast paths that rely on another library's internals.

Each such path is *probed*: tried once on a sample. If the probe fails, its caller falls back on the public API.
"""

from collections.abc import Callable


def holds(probe: Callable[[], object]) -> bool:
    """Whether `probe` returns a true value. An error that suggests missing or changed internals counts as false."""
    try:
        return bool(probe())
    except RecursionError:  # a RuntimeError, but one that says nothing about the internals
        raise
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False
