"""This module tells the command line when a kernel is being compiled, so that it can explain the wait.

The library itself prints nothing. Only the main thread's work is announced, as other threads mostly compile ahead of
need, while nobody waits.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

Listener = Callable[[bool], None]  # is called with True when a compilation starts, and with False when it ends

listeners: list[Listener] = []  # only the last one is called


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Announces the start and the end of the compilation that runs inside the context."""
    if not listeners or threading.current_thread() is not threading.main_thread():
        yield
        return
    listener = listeners[-1]
    try:
        listener(True)
        yield
    finally:
        listener(False)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.pop()
