"""Some quick paths read other libraries' internals. Each is tried once on a sample, and has a plain path beside it."""

from collections.abc import Callable


def holds(probe: Callable[[], object]) -> bool:
    """Whether a quick path gave the right answer. One whose internals have gone, or changed their form, did not."""
    try:
        return bool(probe())
    except RecursionError:  # which says nothing of the quick path
        raise
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False
