"""Keeps `fork` from copying an unfinished import, plan or compilation, on whose locks the child would hang."""

# Fork's hooks run latest first. These two modules' hooks take locks that the awaited work may need, so precede ours.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator

_changed = threading.Condition()
_busy: list[int] = []  # a thread's identity, once for each block that it is inside


@contextlib.contextmanager
def unforkable() -> Iterator[None]:
    """Another thread's fork waits for the block to end. Any number of threads may be inside at once."""
    thread = threading.get_ident()
    with _changed:
        _busy.append(thread)
    try:
        yield
    finally:
        with _changed:
            _busy.remove(thread)
            _changed.notify_all()


def _wait_for_the_others() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_busy) <= {threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_the_others, after_in_parent=_changed.release, after_in_child=_changed.release)
