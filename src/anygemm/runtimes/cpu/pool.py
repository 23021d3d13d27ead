"""The worker threads and the launch, both generated code: they never hold the GIL and answer within a microsecond.

Each worker has a seat with one word of state. A caller posts its job there; the worker takes it, runs the task with
its own number, so that a repeated product finds its data in the same core's cache, and then claims further tasks from
a shared counter. A caller that runs out of tasks takes back any post not yet taken, so it never waits for a worker
that has not begun. Idle workers spin briefly and then sleep on a lock. Threads and locks are CPython's own, which
makes this portable.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.generators.cpu.ir.code import I32, Code, Operand, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import SCRATCH_BYTES, Job, JobReader, RecordHead, Routine
from anygemm.runtimes.cpu import machine
from anygemm.runtimes.cpu.jit import compiled
from anygemm.support.sizes import round_up

_IDLE, _ASLEEP, _POSTED, _RUNNING = range(4)
_SPINS = 1 << 14  # a few hundred microseconds
_NAP_MICROSECONDS = 50
_MOST_CORES = 1024  # in the C library's set of cores
_HUGE_PAGE = 2 << 20
NO_SCRATCH = 1  # a launch's result when it has done nothing, and needs `add_scratch` first

NativeLaunch = Callable[[int, Any, bytes, bytes], int]  # of a `PoolLaunch`'s first four arguments


class _Pool(NamedTuple):
    busy: int  # whether some caller has the workers
    seats: int  # the first worker's
    scratches: int  # the first of those that callers borrow
    acquire: int  # PyThread_acquire_lock_timed
    release: int  # PyThread_release_lock
    never_free: int  # a lock to nap on
    gotoblas_pthread: int  # of the copy of OpenBLAS whose threads an `OpenBlasLaunch` borrows
    # The C library's functions of these names, or 0 where they are missing.
    sched_getcpu: int
    sched_getaffinity: int
    pthread_setaffinity_np: int


class Seat(NamedTuple):
    """The head of a scratch buffer, whose bytes follow. Those that callers borrow use only the first two fields."""

    next: int
    state: int
    work: int
    first_task: int
    lock: int
    pool: int
    thread: int
    avoided_core: int


_SEAT_BYTES = 128

SharedWork = NamedTuple("SharedWork", [*((name, int) for name in Job._fields), ("next_task", int)])  # type: ignore[misc]


def _swap_if(address: Value, expected: int, new: int) -> Value:
    code = address.code
    outcome = code.builder.cmpxchg(address.ir, code.integer(expected).ir, code.integer(new).ir, "acq_rel", "acquire")
    return Value(code, code.builder.extract_value(outcome, 1))


def _atomic(operation: str, address: Value, operand: Operand) -> Value:
    code = address.code
    return Value(code, code.builder.atomic_rmw(operation, address.ir, code.integer(operand).ir, "acq_rel"))


def _observe(address: Value) -> Value:
    code = address.code
    return Value(code, code.builder.load_atomic(address.ir, "acquire", 8, typ=code.integer(0).type))


def run_task(work: Record, index: Value, seat: Value) -> None:
    code, scratch = index.code, seat + _SEAT_BYTES
    with code.when(JobReader(work.address).is_stopped(scratch).equals(0)):
        code.call(Record(work.record, RecordHead).task, work.address, index, scratch)


def claim_tasks(work: Record, seat: Value) -> None:
    with seat.code.repeat() as only_while:
        index = _atomic("add", work.field("next_task"), 1)
        only_while(index < Record(work.record, RecordHead).tasks)
        run_task(work, index, seat)


def _keep_off_this_core(pool: Record, seat: Record) -> None:
    """Linux often wakes a thread on its waker's core, above all in a virtual machine, and leaves it there."""
    code = pool.address.code
    with code.when(pool.sched_getcpu.differs(0)):
        core = code.call(pool.sched_getcpu) % _MOST_CORES
        with code.when(core.differs(seat.avoided_core)):
            seat.update(avoided_core=core)
            cores = code.room(_MOST_CORES // 8)
            with code.when(code.call(pool.sched_getaffinity, 0, _MOST_CORES // 8, cores).resized(I32).equals(0)):
                word = cores + core // 64 * 8
                word.store(word.load() & ((code.integer(1) << core % 64) ^ -1))
                code.call(pool.pthread_setaffinity_np, seat.thread, _MOST_CORES // 8, cores)


@dataclass(frozen=True)
class Worker(Routine):
    """(seat): never returns."""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "seat") as code, machine.ieee_mode(code), code.repeat():
            seat = Record(code.arguments[0], Seat)
            state, spins = seat.field("state"), code.variable(0)
            with code.repeat() as only_while:
                only_while(_observe(state).differs(_POSTED) & (spins.get() < _SPINS))
                machine.pause(code)
                spins.add(1)
            with code.when(_swap_if(state, _POSTED, _RUNNING)):
                work = Record(seat.work, SharedWork)
                run_task(work, seat.first_task, seat.address)
                claim_tasks(work, seat.address)
                _atomic("xchg", state, _IDLE)
            with code.when(spins.get() >= _SPINS), code.when(_swap_if(state, _IDLE, _ASLEEP)):
                code.call(Record(seat.pool, _Pool).acquire, seat.lock, -1, 0)


@dataclass(frozen=True)
class PoolLaunch(Routine):
    """(pool, record, addresses, scalars, watch): runs a record's tasks, and returns 0 or NO_SCRATCH."""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "pool record addresses scalars watch") as code:
            pool = Record(code.arguments[0], _Pool)
            own = self._borrow_scratch(code, pool)
            work = code.record(
                SharedWork, record=code.arguments[1], addresses=code.arguments[2], scalars=code.arguments[3]
            )
            work.update(shared=own + _SEAT_BYTES, watch=code.arguments[4])
            with machine.ieee_mode(code):
                self._run_tasks(code, pool, work, own)
            _atomic("xchg", Record(own, Seat).field("state"), _IDLE)

    def _run_tasks(self, code: Code, pool: Record, work: Record, own: Value) -> None:
        schedule = Record(work.record, RecordHead)
        # While another caller has the workers this one works alone, and asks again after each task.
        index = code.variable(0)
        with code.repeat() as only_while:
            helpers = schedule.threads.at_most(schedule.tasks - index.get()) - 1
            only_while(helpers >= 0)
            with code.when(helpers > 0), code.when(_swap_if(pool.field("busy"), 0, 1)):
                self.share(code, pool, work, index.get(), helpers, own)
                _atomic("xchg", pool.field("busy"), 0)
                index.set(schedule.tasks)
            only_while(index.get() < schedule.tasks)
            run_task(work, index.get(), own)
            index.add(1)
        with code.when(schedule.finish.differs(0)):
            code.call(schedule.finish, work.address)

    @staticmethod
    def _borrow_scratch(code: Code, pool: Record) -> Value:
        candidate = code.variable(_observe(pool.field("scratches")))
        with code.repeat() as only_while:
            with code.when(candidate.get().equals(0)):
                code.leave(NO_SCRATCH)
            seat = Record(candidate.get(), Seat)
            only_while(_swap_if(seat.field("state"), _IDLE, _RUNNING).equals(0))
            candidate.set(_observe(seat.field("next")))
        return candidate.get()

    def share(self, code: Code, pool: Record, work: Record, first: Value, helpers: Value, own: Value) -> None:
        work.update(next_task=first + helpers + 1)
        link = code.variable(pool.seats)
        with code.loop(0, helpers) as number:
            seat = Record(link.get(), Seat)
            seat.update(work=work.address, first_task=first + number + 1)
            _keep_off_this_core(pool, seat)
            with code.when(_atomic("xchg", seat.field("state"), _POSTED).equals(_ASLEEP)):
                code.call(pool.release, seat.lock)
            link.set(seat.next)
        run_task(work, first, own)
        claim_tasks(work, own)
        link.set(pool.seats)
        with code.loop(0, helpers):
            seat = Record(link.get(), Seat)
            with code.when(_observe(seat.field("state")).equals(_POSTED)):  # noqa: SIM117
                with code.when(_swap_if(seat.field("state"), _POSTED, _IDLE)):
                    run_task(work, seat.first_task, own)
            link.set(seat.next)
        link.set(pool.seats)
        spins = code.variable(0)
        with code.loop(0, helpers):
            seat = Record(link.get(), Seat)
            with code.repeat() as only_while:
                only_while(_observe(seat.field("state")).equals(_RUNNING))
                machine.pause(code)
                spins.add(1)
                with code.when(spins.get() > 4 * _SPINS):  # the worker may be waiting for this very core
                    code.call(pool.acquire, pool.never_free, _NAP_MICROSECONDS, 0)
                    JobReader(work.address).is_stopped(own + _SEAT_BYTES)  # the workers learn of it from us
            link.set(seat.next)


def python_function(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def _call_python(name: str, *arguments: int) -> int:
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * len(arguments))(python_function(name))(*arguments)


def _affinity_functions() -> list[int]:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    functions: list[Any] = [getattr(library, name, None) for name in _Pool._fields[-3:]]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions] if all(functions) else [0] * 3


def _held_lock() -> int:
    if not (lock := _call_python("PyThread_allocate_lock")):
        raise MemoryError("no memory for a worker's lock")
    _call_python("PyThread_acquire_lock", lock, 0)
    return lock


def for_ever(kept: Any) -> Any:
    """Workers and daemon threads may still be using it while the interpreter shuts down."""
    _call_python("Py_IncRef", id(kept))
    return kept


@functools.cache
def native_launch(address: int) -> NativeLaunch:
    """With no watch."""
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(address)
    return lambda pool, record, addresses, scalars: entry(pool, record, addresses, scalars, None)


@functools.cache
def _worker_address() -> int:
    return for_ever(compiled(Worker(GENERIC))).address


class Pool:
    """There is one for the process. Scratch buffers and workers are added when first needed, and stay."""

    def __init__(self) -> None:
        self._fields = for_ever((ctypes.c_int64 * len(_Pool._fields))())
        self.address = ctypes.addressof(self._fields)
        self.launch_address = for_ever(compiled(PoolLaunch(GENERIC))).address
        self._launch = native_launch(self.launch_address)
        self._start_afresh()
        if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        locks = python_function("PyThread_acquire_lock_timed"), python_function("PyThread_release_lock")
        self._fields[:] = _Pool(0, 0, 0, *locks, _held_lock(), 0, *_affinity_functions())
        self._growing = threading.Lock()
        self._last_link = {name: self.address + 8 * _Pool._fields.index(name) for name in ("seats", "scratches")}
        self.workers = 0
        self._unfilled_seat = 0  # made for a worker that the system would not start

    def launch(self, record: Any, addresses: bytes, scalars: bytes, entry: NativeLaunch | None = None) -> None:
        while (entry or self._launch)(self.address, record, addresses, scalars) == NO_SCRATCH:
            self.add_scratch()

    def borrow_from(self, gotoblas_pthread: int) -> None:
        self._fields[_Pool._fields.index("gotoblas_pthread")] = gotoblas_pthread

    def add_scratch(self) -> None:
        with self._growing:
            self._append("scratches", self._new_seat())

    @property
    def has_scratch(self) -> bool:
        return self._fields[_Pool._fields.index("scratches")] != 0

    def hire(self, threads: int) -> int:
        """Makes sure of workers for this many threads, counting the caller, and returns how many can be had."""
        with self._growing, contextlib.suppress(MemoryError):
            while self.workers < threads - 1:
                seat = self._unfilled_seat = self._unfilled_seat or self._new_seat(_held_lock)
                thread = _call_python("PyThread_start_new_thread", _worker_address(), seat)
                if thread in (-1, 2**32 - 1):
                    break
                self._unfilled_seat = 0
                ctypes.c_int64.from_address(seat + 8 * Seat._fields.index("thread")).value = thread
                self._append("seats", seat)
                self.workers += 1
        return min(threads, self.workers + 1)

    @property
    def is_short_of_threads(self) -> bool:
        return self._unfilled_seat != 0

    def _new_seat(self, new_lock: Callable[[], int] = int) -> int:
        # NumPy asks for huge pages, within which a packed block is spread evenly over the second cache.
        memory = for_ever(np.empty(_SEAT_BYTES + SCRATCH_BYTES + _HUGE_PAGE, np.uint8))
        seat = round_up(memory.ctypes.data, _HUGE_PAGE)
        fields = Seat(
            next=0, state=_IDLE, work=0, first_task=0, lock=new_lock(), pool=self.address, thread=0, avoided_core=-1
        )
        (ctypes.c_int64 * len(fields)).from_address(seat)[:] = list(fields)
        return seat

    def _append(self, chain: str, seat: int) -> None:
        ctypes.c_int64.from_address(self._last_link[chain]).value = seat
        self._last_link[chain] = seat
