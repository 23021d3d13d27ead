"""Makes `fork` wait for unfinished imports, plans and compilations, on whose locks the child process would hang.

Each thread holds a lock of its own during such work, and a hook acquires all those locks before a fork. The locks are
used directly in `with` statements, because Ctrl-C can interrupt a context manager that is written in Python before it
releases anything.
"""

# The hooks that precede a fork run in reverse order of registration. These two modules' hooks take locks that the work
# we wait for may need. Importing the modules first makes their hooks run after ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()  # one lock for each live thread that has called `unforkable`
_locks_guard = threading.RLock()  # guards `_locks`


class _Thread(threading.local):
    lock: Any = None
    held_for_fork: list[Any]  # the locks that this thread has acquired in order to fork


_thread = _Thread()


def unforkable() -> Any:
    """Returns this thread's lock, for use in a `with` block. A fork in another thread waits until the block ends.

    Each thread has its own lock, so such blocks do not hold up one another.
    """
    if _thread.lock is None:
        with _locks_guard:
            _locks.add(lock := threading.RLock())
        _thread.lock = lock
    return _thread.lock


def _take_all() -> None:
    """Acquires every thread's lock, just before a fork.

    If one lock is busy, this releases the others, waits for that lock and starts again. It must hold no lock while it
    waits, since the work that it waits for may depend on any other thread.
    """
    held = _thread.held_for_fork = []
    while True:
        _locks_guard.acquire()
        held.append(_locks_guard)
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
