"""Lets Ctrl-C end a long launch.

Python runs its signal handlers only on the main thread, and only while that thread holds the GIL. So during a long
launch the main thread takes the GIL back about ten times a second, between two pieces of its work, and runs any pending
handlers. If a handler raises an exception, every thread skips its remaining tasks.
"""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from anygemm.generators.cpu.ir.code import I32, I64, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import Job, Routine
from anygemm.runtimes.cpu import machine
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.pool import for_ever, python_function


class _Python(NamedTuple):
    """The addresses of the functions of CPython's C API that a `WatchedLaunch` calls."""

    PyEval_SaveThread: int
    PyEval_RestoreThread: int
    PyErr_CheckSignals: int


class _Watch(NamedTuple):
    """The state of one interruptible launch. `Job.watch` points to it."""

    is_stopped: int  # the address of the function that `JobReader.is_stopped` calls
    stopped: int  # non-zero once a signal handler has raised; only the main thread writes it
    tick: int  # the value of `machine.tick` when signals were last checked
    thread: int  # the main thread's PyThreadState, saved while it does not hold the GIL
    python: int  # the address of a `_Python`


@dataclass(frozen=True)
class WatchedLaunch(Routine):
    """Runs the `PoolLaunch` at the address `launch`, and checks for signals while it runs.

    The entry takes (python, launch, pool, record, addresses, scalars). It must be called with the GIL, which it
    releases for the launch. If a signal handler raises, the exception is still set when the entry returns.
    """

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "python launch pool record addresses scalars") as code:
            python, launch, *arguments = Record(code.arguments[0], _Python), *code.arguments[1:]
            is_stopped = Value(code, self._is_stopped(module).function).cast("ptrtoint", I64)
            watch = code.record(
                _Watch, is_stopped=is_stopped, stopped=0, tick=machine.tick(code), python=python.address
            )
            watch.update(thread=code.call(python.PyEval_SaveThread))
            status = code.call(launch, *arguments, watch.address)
            code.call(python.PyEval_RestoreThread, watch.thread)
            code.leave(status)

    def _is_stopped(self, module: ir.Module) -> Code:
        """Generates the function (job, scratch), which returns non-zero if the launch was interrupted.

        Any thread may call it, but only the main thread, recognised by its scratch buffer, runs the signal handlers.
        """
        with self.helper(module, "is_stopped", "job scratch") as code:
            job = Record(code.arguments[0], Job)
            watch, is_caller = Record(job.watch, _Watch), job.shared.equals(code.arguments[1])
            with code.when(is_caller & watch.stopped.equals(0)), code.when(machine.tick(code).differs(watch.tick)):
                python = Record(watch.python, _Python)
                code.call(python.PyEval_RestoreThread, watch.thread)
                watch.update(stopped=code.call(python.PyErr_CheckSignals).resized(I32).resized(I64))
                watch.update(thread=code.call(python.PyEval_SaveThread), tick=machine.tick(code))
            code.leave(watch.stopped)
        return code


@functools.cache
def watched_launch() -> Callable[[int, int, Any, bytes, bytes], int]:
    """Returns `WatchedLaunch` as a Python function, which raises any exception from a signal handler.

    The function takes the address of a `PoolLaunch`, followed by that launch's first four arguments.
    """
    python = for_ever((ctypes.c_int64 * len(_Python._fields))(*map(python_function, _Python._fields)))
    entry = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 6)(
        for_ever(compiled(WatchedLaunch(GENERIC))).address
    )
    return functools.partial(entry, ctypes.addressof(python))
