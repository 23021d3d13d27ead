"""The thread pool: its worker threads, and the launch that shares a product's tasks among them.

The workers' loop and the launch are both generated code, so they never hold the GIL, and a spinning worker responds
within a microsecond. Threads and locks come from CPython's C API, which makes the pool portable.

Every thread that runs tasks needs a scratch buffer. Each worker owns one, and a *caller*, the thread that launches a
product, borrows one from a second list for the length of the launch. A buffer starts with a `BufferHeader`, whose
`state` is how a caller hands work to the buffer's worker:

    _IDLE or _ASLEEP -> _POSTED     the caller has posted a task, and wakes the worker if it was asleep
    _POSTED -> _RUNNING -> _IDLE    the worker has taken the task, and later finds that no tasks are left
    _POSTED -> _IDLE                the caller has taken the task back
    _IDLE -> _ASLEEP                the worker has spun briefly without work, and sleeps on its lock

The caller starts with the first task and each worker with the task of its own number, so that a repeated product finds
its data in the same core's cache. All then claim further tasks from a shared counter. When the counter runs out, the
caller takes back and runs any posted task that is still not taken, so it never waits for a worker that has not begun.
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
_SPINS = 1 << 14  # the polls that an idle worker makes before it sleeps: a few hundred microseconds
_NAP_MICROSECONDS = 50  # how long a caller sleeps between polls, once it has waited long for a worker
_MOST_CORES = 1024  # the bits in the C library's cpu_set_t
_HUGE_PAGE = 2 << 20
NO_SCRATCH = 1  # returned by a launch that found no free scratch buffer and did nothing: call `add_scratch`

NativeLaunch = Callable[[int, Any, bytes, bytes], int]  # takes the first four arguments of a `PoolLaunch`


class _Pool(NamedTuple):
    """The pool's state, as generated code reads it. All fields but the first are addresses."""

    busy: int  # 1 while some caller is using the workers
    worker_buffers: int  # the head of the linked list of the workers' buffers
    caller_buffers: int  # the head of the linked list of the buffers that callers borrow
    acquire: int  # PyThread_acquire_lock_timed
    release: int  # PyThread_release_lock
    nap_lock: int  # a lock that is always held, so that a timed wait for it is a sleep
    gotoblas_pthread: int  # that function, in the copy of OpenBLAS whose threads an `OpenBlasLaunch` borrows
    # The C library's functions of these names, or 0 where they are missing.
    sched_getcpu: int
    sched_getaffinity: int
    pthread_setaffinity_np: int


class BufferHeader(NamedTuple):
    """The start of a scratch buffer. The scratch memory itself begins HEADER_BYTES further on.

    A buffer that callers borrow uses only `next` and `state`, which is _RUNNING while it is borrowed.
    """

    next: int  # the next buffer in the list, or 0
    state: int  # _IDLE, _ASLEEP, _POSTED or _RUNNING
    work: int  # the address of the `SharedWork` that the caller has posted
    first_task: int  # the index of the task that the worker is to start with
    lock: int  # the lock that the worker sleeps on, and that a caller releases to wake it
    pool: int  # the address of the `_Pool`
    thread: int  # the worker's thread identifier, which on Linux is its pthread_t
    avoided_core: int  # the core that was last removed from the worker's affinity mask, or -1


HEADER_BYTES = 128  # room for a `BufferHeader`, in whole cache lines

# A `Job`, followed by the counter from which threads claim tasks: the index of the first task not yet claimed.
SharedWork = NamedTuple("SharedWork", [*((name, int) for name in Job._fields), ("next_task", int)])  # type: ignore[misc]


def _swap_if(address: Value, expected: int, new: int) -> Value:
    """Generates an atomic compare-and-swap, and returns whether it stored `new`."""
    code = address.code
    outcome = code.builder.cmpxchg(address.ir, code.integer(expected).ir, code.integer(new).ir, "acq_rel", "acquire")
    return Value(code, code.builder.extract_value(outcome, 1))


def _atomic(operation: str, address: Value, operand: Operand) -> Value:
    """Generates an atomic read-modify-write, and returns the old value."""
    code = address.code
    return Value(code, code.builder.atomic_rmw(operation, address.ir, code.integer(operand).ir, "acq_rel"))


def _observe(address: Value) -> Value:
    """Generates an atomic load with acquire ordering."""
    code = address.code
    return Value(code, code.builder.load_atomic(address.ir, "acquire", 8, typ=code.integer(0).type))


def run_task(work: Record, index: Value, buffer: Value) -> None:
    """Generates the call of one task with the scratch in `buffer`. An interrupted launch skips the task."""
    code, scratch = index.code, buffer + HEADER_BYTES
    with code.when(JobReader(work.address).is_stopped(scratch).equals(0)):
        code.call(Record(work.record, RecordHead).task, work.address, index, scratch)


def claim_tasks(work: Record, buffer: Value) -> None:
    """Generates a loop that claims tasks from the shared counter and runs them, until none is left."""
    with buffer.code.repeat() as only_while:
        index = _atomic("add", work.field("next_task"), 1)
        only_while(index < Record(work.record, RecordHead).tasks)
        run_task(work, index, buffer)


def _keep_off_this_core(pool: Record, buffer: Record) -> None:
    """Generates code that lets the buffer's worker run on any of the caller's cores but the one that the caller is on.

    Linux often wakes a thread on the core of the thread that woke it, above all in a virtual machine, and leaves it
    there.
    """
    code = pool.address.code
    with code.when(pool.sched_getcpu.differs(0)):
        core = code.call(pool.sched_getcpu) % _MOST_CORES
        with code.when(core.differs(buffer.avoided_core)):
            buffer.update(avoided_core=core)
            cores = code.room(_MOST_CORES // 8)
            with code.when(code.call(pool.sched_getaffinity, 0, _MOST_CORES // 8, cores).resized(I32).equals(0)):
                word = cores + core // 64 * 8
                word.store(word.load() & ((code.integer(1) << core % 64) ^ -1))
                code.call(pool.pthread_setaffinity_np, buffer.thread, _MOST_CORES // 8, cores)


@dataclass(frozen=True)
class Worker(Routine):
    """The main loop of a worker thread. The entry takes the address of the worker's buffer, and never returns."""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "buffer") as code, machine.ieee_mode(code), code.repeat():
            buffer = Record(code.arguments[0], BufferHeader)
            state, spins = buffer.field("state"), code.variable(0)
            with code.repeat() as only_while:
                only_while(_observe(state).differs(_POSTED) & (spins.get() < _SPINS))
                machine.pause(code)
                spins.add(1)
            with code.when(_swap_if(state, _POSTED, _RUNNING)):
                work = Record(buffer.work, SharedWork)
                run_task(work, buffer.first_task, buffer.address)
                claim_tasks(work, buffer.address)
                _atomic("xchg", state, _IDLE)
            with code.when(spins.get() >= _SPINS), code.when(_swap_if(state, _IDLE, _ASLEEP)):
                code.call(Record(buffer.pool, _Pool).acquire, buffer.lock, -1, 0)  # -1: wait with no timeout


@dataclass(frozen=True)
class PoolLaunch(Routine):
    """Runs all the tasks of a launch record, on the calling thread and the pool's workers.

    The entry takes (pool, record, addresses, scalars, watch): the address of the `_Pool`, and then the fields of `Job`
    that have those names. It returns 0, or NO_SCRATCH. In the methods, `own` is the buffer that the caller has
    borrowed.
    """

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "pool record addresses scalars watch") as code:
            pool = Record(code.arguments[0], _Pool)
            own = self._borrow_scratch(code, pool)
            work = code.record(
                SharedWork, record=code.arguments[1], addresses=code.arguments[2], scalars=code.arguments[3]
            )
            work.update(shared=own + HEADER_BYTES, watch=code.arguments[4])
            with machine.ieee_mode(code):
                self._run_tasks(code, pool, work, own)
            _atomic("xchg", Record(own, BufferHeader).field("state"), _IDLE)

    def _run_tasks(self, code: Code, pool: Record, work: Record, own: Value) -> None:
        schedule = Record(work.record, RecordHead)
        # While another caller is using the workers, this caller runs tasks alone, and tries for them again after each.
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
        """Generates code that takes the first free buffer in the callers' list, or exits with NO_SCRATCH."""
        candidate = code.variable(_observe(pool.field("caller_buffers")))
        with code.repeat() as only_while:
            with code.when(candidate.get().equals(0)):
                code.leave(NO_SCRATCH)
            buffer = Record(candidate.get(), BufferHeader)
            only_while(_swap_if(buffer.field("state"), _IDLE, _RUNNING).equals(0))
            candidate.set(_observe(buffer.field("next")))
        return candidate.get()

    def share(self, code: Code, pool: Record, work: Record, first: Value, helpers: Value, own: Value) -> None:
        """Generates code that runs the tasks from index `first` on, on the caller and `helpers` other threads."""
        work.update(next_task=first + helpers + 1)
        # Post a first task to each worker.
        link = code.variable(pool.worker_buffers)
        with code.loop(0, helpers) as number:
            buffer = Record(link.get(), BufferHeader)
            buffer.update(work=work.address, first_task=first + number + 1)
            _keep_off_this_core(pool, buffer)
            with code.when(_atomic("xchg", buffer.field("state"), _POSTED).equals(_ASLEEP)):
                code.call(pool.release, buffer.lock)
            link.set(buffer.next)
        run_task(work, first, own)
        claim_tasks(work, own)
        # Take back and run the posted tasks that no worker has begun.
        link.set(pool.worker_buffers)
        with code.loop(0, helpers):
            buffer = Record(link.get(), BufferHeader)
            with code.when(_observe(buffer.field("state")).equals(_POSTED)):  # noqa: SIM117
                with code.when(_swap_if(buffer.field("state"), _POSTED, _IDLE)):
                    run_task(work, buffer.first_task, own)
            link.set(buffer.next)
        # Wait for the workers that are still running.
        link.set(pool.worker_buffers)
        spins = code.variable(0)
        with code.loop(0, helpers):
            buffer = Record(link.get(), BufferHeader)
            with code.repeat() as only_while:
                only_while(_observe(buffer.field("state")).equals(_RUNNING))
                machine.pause(code)
                spins.add(1)
                with code.when(spins.get() > 4 * _SPINS):  # sleep, as the worker may be waiting for this very core
                    code.call(pool.acquire, pool.nap_lock, _NAP_MICROSECONDS, 0)
                    # Only the caller checks for Ctrl-C, so it must go on checking for the workers' sake.
                    JobReader(work.address).is_stopped(own + HEADER_BYTES)
            link.set(buffer.next)


def python_function(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def _call_python(name: str, *arguments: int) -> int:
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * len(arguments))(python_function(name))(*arguments)


def _affinity_functions() -> list[int]:
    """Returns the last three fields of `_Pool`: the functions' addresses, or all zeros if any is missing."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    functions: list[Any] = [getattr(library, name, None) for name in _Pool._fields[-3:]]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions] if all(functions) else [0] * 3


def _held_lock() -> int:
    """Returns the address of a new CPython lock that is already acquired."""
    if not (lock := _call_python("PyThread_allocate_lock")):
        raise MemoryError("no memory for a worker's lock")
    _call_python("PyThread_acquire_lock", lock, 0)
    return lock


def for_ever(kept: Any) -> Any:
    """Leaks a reference to the object, so that it is never freed, and returns the object.

    Workers and daemon threads may still be using it while the interpreter shuts down.
    """
    _call_python("Py_IncRef", id(kept))
    return kept


@functools.cache
def native_launch(address: int) -> NativeLaunch:
    """Returns the `PoolLaunch` at `address` as a Python function that releases the GIL and ignores Ctrl-C."""
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(address)
    return lambda pool, record, addresses, scalars: entry(pool, record, addresses, scalars, None)


@functools.cache
def _worker_address() -> int:
    return for_ever(compiled(Worker(GENERIC))).address


class Pool:
    """The process's one thread pool. Scratch buffers and workers are added when first needed, and never removed."""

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
        self._growing = threading.Lock()  # held while a buffer or a worker is added
        # For each list, the address of the null pointer at its end, where the next buffer will be linked in.
        self._last_link = {
            name: self.address + 8 * _Pool._fields.index(name) for name in ("worker_buffers", "caller_buffers")
        }
        self.workers = 0
        self._unused_buffer = 0  # a buffer made for a worker that the system refused to start, or 0

    def launch(self, record: Any, addresses: bytes, scalars: bytes, entry: NativeLaunch | None = None) -> None:
        """Runs a launch record to its end. `entry` replaces the pool's own `PoolLaunch`, if it is given."""
        while (entry or self._launch)(self.address, record, addresses, scalars) == NO_SCRATCH:
            self.add_scratch()

    def borrow_from(self, gotoblas_pthread: int) -> None:
        """Chooses the copy of OpenBLAS whose threads `OpenBlasLaunch` uses, by the address of this function in it."""
        self._fields[_Pool._fields.index("gotoblas_pthread")] = gotoblas_pthread

    def add_scratch(self) -> None:
        """Adds a buffer for callers to borrow. The pool needs one for each launch that is running at the same time."""
        with self._growing:
            self._append("caller_buffers", self._new_buffer())

    @property
    def has_scratch(self) -> bool:
        return self._fields[_Pool._fields.index("caller_buffers")] != 0

    def hire(self, threads: int) -> int:
        """Starts workers until a launch can use `threads` threads, counting the caller.

        Returns the number of threads that the launch can use, which is lower if the system refused a thread or memory.
        """
        with self._growing, contextlib.suppress(MemoryError):
            while self.workers < threads - 1:
                buffer = self._unused_buffer = self._unused_buffer or self._new_buffer(_held_lock)
                thread = _call_python("PyThread_start_new_thread", _worker_address(), buffer)
                if thread in (-1, 2**32 - 1):  # failure is (unsigned long)-1, which has 32 bits on Windows
                    break
                self._unused_buffer = 0
                ctypes.c_int64.from_address(buffer + 8 * BufferHeader._fields.index("thread")).value = thread
                self._append("worker_buffers", buffer)
                self.workers += 1
        return min(threads, self.workers + 1)

    @property
    def is_short_of_threads(self) -> bool:
        """Whether the system refused the last worker thread that `hire` tried to start."""
        return self._unused_buffer != 0

    def _new_buffer(self, new_lock: Callable[[], int] = int) -> int:
        """Allocates a scratch buffer, fills in its header, and returns its address. By default the lock is 0."""
        # NumPy asks the system for huge pages. Within one, a packed block is spread evenly over the sets of L2.
        memory = for_ever(np.empty(HEADER_BYTES + SCRATCH_BYTES + _HUGE_PAGE, np.uint8))
        buffer = round_up(memory.ctypes.data, _HUGE_PAGE)
        fields = BufferHeader(
            next=0, state=_IDLE, work=0, first_task=0, lock=new_lock(), pool=self.address, thread=0, avoided_core=-1
        )
        (ctypes.c_int64 * len(fields)).from_address(buffer)[:] = list(fields)
        return buffer

    def _append(self, chain: str, buffer: int) -> None:
        ctypes.c_int64.from_address(self._last_link[chain]).value = buffer
        self._last_link[chain] = buffer  # `next` is the header's first field
