"""Implements `Runtime` for the CPU: it compiles a `CpuLaunch`, and chooses the threads that run each call of it."""

import ctypes
import functools
import operator
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.generators.cpu.ir.code import CACHE_LINE, WORD
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, Routine, packed_scalars
from anygemm.runtimes.cpu.interrupts import watched_launch
from anygemm.runtimes.cpu.jit import Compiled, compiled, compiling
from anygemm.runtimes.cpu.openblas import REPLACES_OPENBLAS, launch_on_spinning_threads
from anygemm.runtimes.cpu.openmp import team_launch
from anygemm.runtimes.cpu.pool import Pool, native_launch
from anygemm.runtimes.cpu.threads import thread_count
from anygemm.runtimes.runtime import Runtime
from anygemm.support.forking import unforkable
from anygemm.support.sizes import round_up

# A launch estimated at more cycles than this (about 3 ms of one core) is long, and checks for Ctrl-C while it runs.
# The estimate may be a hundred times too low. A long launch also repays the cost of looking at OpenBLAS's threads.
_LONG_CYCLES = 1e7
# Another library's threads are used only for fewer cycles than this on each thread, because the caller cannot check for
# Ctrl-C while it waits for them.
_MOST_TEAM_CYCLES = 1e9


class HostMemory(NamedTuple):
    address: int
    owner: NDArray[np.uint8]  # the array that keeps the memory alive


_new_pool = functools.cache(Pool)


def the_pool() -> Pool:
    """Returns the process's thread pool, which is made on the first call."""
    with unforkable(), compiling:  # two threads must not each make one
        return _new_pool()


class CpuLauncher:
    """Runs a launch to the end, without the GIL, on as many threads as are allowed and useful at that moment."""

    def __init__(self, launch: CpuLaunch) -> None:
        self.pool, self.useful_threads, self._launch = the_pool(), launch.useful_threads, launch
        self.is_long = launch.cycles > _LONG_CYCLES
        self._code: dict[Routine, Compiled] = {}  # keeps alive the code that the records point to
        self._records: dict[int, bytes] = {}  # the launch record for each thread count
        self._natives: dict[tuple[Any, ...], bytes] = {}  # the cached results of `native`
        # Only the slots that this launch uses are passed on. The others may hold another device's addresses.
        slots = sorted({matrix.slot for matrix in launch.matrices})
        self._pick: Any = operator.itemgetter(*slots) if len(slots) > 1 else lambda given: [given[at] for at in slots]
        fields = ["Q" if slot in slots else "8x" for slot in range(max(slots, default=0) + 1)]
        self._pack = struct.Struct("".join(fields)).pack
        self.record()

    def record(self) -> bytes:
        """Returns the launch record for as many threads as the calling thread may use, and starts any missing workers.

        The record lives as long as the launcher.
        """
        threads = self.useful_threads
        if threads > 1:
            allowed = thread_count()
            if allowed < threads:
                threads = allowed
            if threads > self.pool.workers + 1:
                threads = self.pool.hire(threads)
        return self._records.get(threads) or self._records.setdefault(threads, self.link(threads))

    def link(self, threads: int) -> bytes:
        """Compiles the launch's routines, and returns its record with their addresses filled in.

        The record is for `threads` threads, which the pool must already have.
        """
        with unforkable():
            words = [
                self._code.setdefault(word, compiled(word)).address if isinstance(word, Routine) else word
                for word in self._launch.record(threads)
            ]
        return struct.pack(f"{len(words)}q", *words)

    def __call__(self, addresses: Sequence[int], scalars: Sequence[np.generic], stream: str | None = None) -> None:
        """Runs the launch. `stream` is None, or the path of a library whose OpenMP threads are to do the work."""
        packed = self._pack(*self._pick(addresses)), packed_scalars(scalars) if scalars else b""
        record, team = self.record(), self._team(stream)
        may_borrow = not stream and (self.is_long or REPLACES_OPENBLAS.get())
        if may_borrow and self._suits_a_team() and (threads := thread_count()) > 1:
            launch_on_spinning_threads(self.pool, threads, functools.partial(self._run, record, *packed))
        else:
            self._run(record, *packed, team)

    def _run(self, record: bytes, addresses: bytes, scalars: bytes, team: int | None) -> None:
        """Runs the record with the `TeamLaunch` at the address `team`, or on the pool's workers if that is None."""
        entry = native_launch(team) if team else None
        if self.is_long and threading.current_thread() is threading.main_thread():
            entry = functools.partial(watched_launch(), team or self.pool.launch_address)
        self.pool.launch(record, addresses, scalars, entry)

    def native(self, stream: str | None) -> bytes:
        """Returns what generated code needs to run the launch: the address of a `PoolLaunch`, and then the record."""
        conditions = stream, thread_count(), self.pool.workers, os.getpid()
        if not (launch := self._natives.get(conditions)):
            record, address = self.record(), self._team(stream) or self.pool.launch_address
            launch = address.to_bytes(WORD, sys.byteorder) + record
            if not self.pool.is_short_of_threads:  # otherwise the next call tries again to start the workers
                self._natives[conditions] = launch
            if not self.pool.has_scratch:
                self.pool.add_scratch()
        return launch

    def _team(self, stream: str | None) -> int | None:
        return team_launch(stream) if stream and self._suits_a_team() else None

    def _suits_a_team(self) -> bool:
        """Whether the launch may run on another library's threads."""
        is_brief = not self.is_long or self._launch.cycles < _MOST_TEAM_CYCLES * thread_count()
        # OpenMP ends the process if it cannot start a thread.
        return is_brief and self.useful_threads > 1 and not self.pool.is_short_of_threads


class CpuRuntime(Runtime):
    def __init__(self, device: CpuDevice) -> None:
        self.device = device
        thread_count()  # a bad setting is reported even if the first product is too small for threads

    def load(self, launch: CpuLaunch) -> CpuLauncher:
        return CpuLauncher(launch)

    def allocate(self, byte_count: int, stream: Any) -> HostMemory:
        owner = np.empty(byte_count + CACHE_LINE, np.uint8)
        return HostMemory(round_up(owner.ctypes.data, CACHE_LINE), owner)

    def upload(self, address: int, source: NDArray[np.uint8], stream: Any) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target: NDArray[np.uint8], address: int, stream: Any) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def synchronize(self) -> None:
        """Does nothing, since a CPU launch returns only when its work is done."""

    def time(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
