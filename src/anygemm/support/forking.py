"""Keeps `fork` from copying an unfinished import, plan or compilation, on whose locks the child would hang.

Each thread holds a lock of its own during such work, and a fork takes them all. The locks are used directly in `with`
statements: a context manager written in Python can be interrupted by Ctrl-C before it releases anything.
"""

# Fork's hooks run latest first. These two modules' hooks take locks that the awaited work may need, so precede ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()  # one for each living thread that has asked
_listing = threading.RLock()  # guards that set


class _Thread(threading.local):
    lock: Any = None
    held_for_fork: list[Any]


_thread = _Thread()


def unforkable() -> Any:
    """A lock for a `with` block, whose end another thread's fork waits for. It keeps no other thread from its work."""
    if _thread.lock is None:
        with _listing:
            _locks.add(lock := threading.RLock())
        _thread.lock = lock
    return _thread.lock


def _take_all() -> None:
    """Holds no lock while it waits, since the work that it waits for may depend on any other thread."""
    held = _thread.held_for_fork = []
    while True:
        _listing.acquire()
        held.append(_listing)
        for lock in list(_locks):
            if not lock.acquire(blocking=False):
                break
            held.append(lock)
        else:
            return
        _release_all()
        with lock:
            pass


def _release_all() -> None:
    while _thread.held_for_fork:
        _thread.held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
