"""Runs a launch on OpenBLAS's threads while those are still spinning, in place of the pool's workers.

After a call of NumPy or SciPy, OpenBLAS's threads spin for about a tenth of a second, and take half of each core from
any other thread. Once they are asleep they are not used, because waking them would make them spin after our product
too. This works only on Linux, whose /proc tells whether a thread is awake.
"""

import contextvars
import ctypes
import functools
import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import threadpoolctl

from anygemm.generators.cpu.ir.code import I64, WORD, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.pool import Pool, for_ever
from anygemm.runtimes.cpu.team import TeamLaunch, TeamWork, take_part
from anygemm.support.fork_safety import preparing
from anygemm.support.forking import unforkable

_MOST_THREADS = 1024  # the length of the stack array that holds each thread's `_Member`
_SPIN_SECONDS = 0.15  # OpenBLAS's threads are asleep again this long after their last job
_SEARCH_INTERVAL = 1.0  # seconds between two searches for copies of OpenBLAS
_OWN_SPIN_SECONDS = 1e-3  # the longest that one of the pool's workers spins after a product

# Whether the product would have been OpenBLAS's. Even a short launch then borrows its threads. Other short launches do
# not, as borrowing takes memory that a program under a tight limit may not have.
REPLACES_OPENBLAS = contextvars.ContextVar("replaces_openblas", default=False)


class _Member(NamedTuple):
    """The argument that OpenBLAS passes to one thread of the team."""

    region: int  # the address of the `TeamWork`
    number: int  # the thread's index in the team


@dataclass(frozen=True)
class OpenBlasLaunch(TeamLaunch):
    """A launch whose team is started by `gotoblas_pthread`, of the OpenBLAS named to `Pool.borrow_from`."""

    def run_team(self, code: Code, pool: Record, region: Record) -> None:
        with self.helper(code.module, "member", "member") as function:
            member = Record(function.arguments[0], _Member)
            shared = Record(member.region, TeamWork)
            take_part(shared, member.number, shared.threads)
        member_bytes = WORD * len(_Member._fields)
        members = code.room(_MOST_THREADS * member_bytes)
        with code.loop(0, region.threads) as number:
            Record(members + number * member_bytes, _Member).update(region=region.address, number=number)
        address = Value(code, function.function).cast("ptrtoint", I64)
        code.call(pool.gotoblas_pthread, region.threads, address, members, member_bytes)


class _Library:
    """One copy of OpenBLAS with threads of its own. NumPy and SciPy each bring one."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)
        # gotoblas_pthread(count, function, first, stride) calls function(first + i * stride) for each i below count,
        # each on its own thread. Call 0 runs on the calling thread.
        self.run = library.gotoblas_pthread
        self._threads, self._is_started = (
            ctypes.c_int.in_dll(library, name) for name in ("blas_cpu_number", "blas_server_avail")
        )
        self._worker = 0  # the Linux thread ID of one of the library's workers, or 0 if none is known

    def _has(self, threads: int) -> bool:
        """Whether the library's threads have been started, and number at least `threads`."""
        return bool(self._is_started.value) and threads <= self._threads.value <= _MOST_THREADS

    def is_spinning(self, threads: int) -> bool:
        """Whether the library has at least `threads` threads, and the worker that we know of is awake."""
        try:
            return self._has(threads) and self._state().rpartition(b") ")[2].startswith(b"R")  # state R is running
        except OSError:  # a fork replaces the threads, in the parent too
            return False

    def _state(self) -> bytes:
        return Path(f"/proc/self/task/{self._worker}/stat").read_bytes()

    def identify_worker(self) -> bool:
        """Finds the thread ID of one of the library's workers, unless a living one is already known.

        Returns whether it ran a job to find the ID. That job wakes the worker.
        """
        if not self._has(2) or Path(f"/proc/self/task/{self._worker}").exists():
            return False
        threads: set[int] = set()
        self.run(2, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: threads.add(threading.get_native_id())), None, 0)
        self._worker = max(threads - {threading.get_native_id()}, default=0)
        return True


@functools.cache
def _library_at(path: str) -> _Library | None:
    try:
        return _Library(path)
    except (AttributeError, ValueError):  # a build on OpenMP, or one that hides these names
        return None


@functools.cache
@preparing
def _launch_address() -> int:
    return for_ever(compiled(OpenBlasLaunch(GENERIC))).address


def _seconds_of_other_threads() -> float:
    """Returns the CPU time used so far by all of the process's threads except the calling one."""
    return time.process_time() - time.thread_time()


class _Borrower:
    """Decides, for each launch, whether to use OpenBLAS's threads.

    It searches for copies of OpenBLAS only after other threads have used more CPU time between two products than the
    spinning of the pool's own workers can explain.
    """

    def __init__(self) -> None:
        self._libraries: list[_Library] = []
        self._next_search = self._next_loan = 0.0  # the earliest monotonic times to search, and to borrow threads
        self._others_before = math.inf  # `_seconds_of_other_threads` at the end of the last launch

    def launch(self, pool: Pool, threads: int, launch: Callable[[int | None], None]) -> None:
        """Calls `launch` with the address of `OpenBlasLaunch` if enough threads are spinning, or else with None."""
        now = time.monotonic()
        library = now >= self._next_loan and next((each for each in self._libraries if each.is_spinning(threads)), None)
        if library:
            pool.borrow_from(ctypes.cast(library.run, ctypes.c_void_p).value or 0)
            with unforkable():  # OpenBLAS's fork handler may hang if its threads are at work
                launch(_launch_address())
        else:
            others_ran = _seconds_of_other_threads() - self._others_before > _OWN_SPIN_SECONDS * pool.workers
            if others_ran and now >= self._next_search:
                self._search()
            launch(None)
        self._others_before = _seconds_of_other_threads()

    @preparing
    def _search(self) -> None:
        found = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
        self._libraries = list(filter(None, (_library_at(each.filepath) for each in found)))
        if sum(library.identify_worker() for library in self._libraries):
            # The search itself woke these threads, so they are left to fall asleep again.
            self._next_loan = time.monotonic() + _SPIN_SECONDS
        self._next_search = time.monotonic() + _SEARCH_INTERVAL


_borrower = _Borrower()


def launch_on_spinning_threads(pool: Pool, threads: int, launch: Callable[[int | None], None]) -> None:
    """Calls `launch` with the address of a `PoolLaunch` that uses OpenBLAS's spinning threads, or else with None.

    Only the main thread borrows OpenBLAS's threads, so that two callers never do so at once.
    """
    if sys.platform == "linux" and threading.current_thread() is threading.main_thread():
        _borrower.launch(pool, threads, launch)
    else:
        launch(None)
