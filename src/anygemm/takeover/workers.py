"""Passes the takeover on to the workers of `multiprocessing`, and so of joblib and Dask, and counts their calls.

A forked worker has the hooks already. Any other receives its `Process` as a pickle, along with `Process._config`: the
settings that each process inherits. An `_Inheritance` among those settings starts a run as it is unpickled. No
environment variable is set, so other programs are not affected.

A worker may be killed at any moment. So it keeps its accounts in a *ledger*: a file that it maps into memory, in a
temporary folder that the first process made. That process adds up the ledgers whenever it is asked for its counts.
"""

import contextlib
import ctypes
import itertools
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from anygemm.takeover import tally
from anygemm.takeover.tally import Account, Heading, Ruling

_ENTRIES = 2 * tally.MOST_ACCOUNTS  # in a ledger. Any further accounts are not shared.
_SETTING = "anygemm"  # the name of our setting


class _Entry(ctypes.Structure):
    """An account in a ledger, with its heading in JSON. An entry that is not in use has an empty heading."""

    _fields_ = (("calls", ctypes.c_int64), ("seconds", ctypes.c_double), ("heading", ctypes.c_char * 496))
    sample = None  # as in `Account`. A worker's calls on a GPU are counted, but not timed.


class _Folder:
    """The folder of the ledgers, which is made only once a worker is about to start."""

    path: str | None = None
    owner = 0  # the ID of the process that made it


_folder = _Folder()


def shared_folder() -> str | None:
    """Returns the folder of the ledgers, or None if none can be made. Workers then run without being counted."""
    is_gone = _folder.path and _folder.owner == os.getpid() and not os.path.isdir(_folder.path)
    if is_gone or not _folder.path:
        default = tempfile.tempdir  # `mkdtemp` sets this, after which a later TMPDIR would be ignored
        with contextlib.suppress(OSError):
            _folder.path, _folder.owner = tempfile.mkdtemp(prefix="anygemm-"), os.getpid()
        tempfile.tempdir = default
    return _folder.path


def remove_folder() -> None:
    if _folder.path and _folder.owner == os.getpid():
        shutil.rmtree(_folder.path, ignore_errors=True)
    _folder.path, tally.new_account = None, lambda _: Account()


def open_ledger(folder: str | None = None) -> None:
    """Makes this process keep its new accounts in a ledger. By default, that is in its parent's folder."""
    _folder.path, _folder.owner = folder or _folder.path, 0
    tally.new_account = lambda _: Account()  # a forked child must never write in its parent's ledger
    if not _folder.path:
        return
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=_folder.path, delete=False) as file:
        file.truncate(size := _ENTRIES * ctypes.sizeof(_Entry))
        entries, numbers = (_Entry * _ENTRIES).from_buffer(mmap.mmap(file.fileno(), size)), itertools.count()

        def new_account(heading: Heading) -> Any:
            text = json.dumps(tally.in_text(heading)).encode()
            if len(text) >= _Entry.heading.size or (number := next(numbers)) >= _ENTRIES:
                return Account()
            entries[number].heading = text
            return entries[number]

        tally.new_account = new_account


def accounts() -> Iterator[tuple[Heading, Any]]:
    """Yields the accounts of every worker, if this is the process that made the folder."""
    with contextlib.suppress(OSError):  # a run must be able to stop, even with no file descriptor to spare
        for path in Path(_folder.path).iterdir() if _folder.path and _folder.owner == os.getpid() else ():
            with path.open("rb") as file:
                while file.readinto(entry := _Entry()) and entry.heading:
                    if entry.calls:  # a heading is whole before its first call is counted
                        library, function, operands, ruling = json.loads(entry.heading)
                        operands = tuple((dtype, tuple(shape)) for dtype, shape in operands)
                        yield Heading(library, function, operands, Ruling(*ruling)), entry


class _Inheritance:
    def __init__(self, start: Callable[[str | None], object]) -> None:
        self._start = start

    def __reduce__(self) -> tuple[Any, ...]:
        is_wanted = _settings().get(_SETTING) is not None  # a `Process` may be made during a run, and started after it
        return (_inherit, (self._start, shared_folder())) if is_wanted else (type(None), ())


def _inherit(start: Callable[[str | None], object], folder: str | None) -> _Inheritance:
    """Runs in a new worker. Its result takes the setting's place there, for the worker's own workers."""
    start(folder)
    return _Inheritance(start)


def _settings() -> dict[str, Any]:
    import multiprocessing

    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


class WorkerHooks:
    """Sets and removes the setting. `start` is a function of a module, which a new worker calls with the folder."""

    def __init__(self, start: Callable[[str | None], object]) -> None:
        self._start = start

    def install(self) -> bool:
        _settings()[_SETTING] = _Inheritance(self._start)
        return True

    def uninstall(self) -> None:
        _settings().pop(_SETTING, None)
