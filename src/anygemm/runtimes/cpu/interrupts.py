"""Lets Ctrl-C end a long launch.

Python runs its signal handlers only on the main thread, and only with the GIL. So that thread takes the GIL back
about ten times a second, between two pieces of its work. If a handler raises, every thread drops the rest of its tasks.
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
    PyEval_SaveThread: int
    PyEval_RestoreThread: int
    PyErr_CheckSignals: int


class _Watch(NamedTuple):
    """What `Job.watch` points to."""

    is_stopped: int  # the function
    stopped: int
    tick: int
    thread: int
    python: int


@dataclass(frozen=True)
class WatchedLaunch(Routine):
    """(python, launch, pool, record, addresses, scalars): takes the GIL, and leaves any handler's exception set."""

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
    """A function of a `PoolLaunch`'s address and its first four arguments."""
    python = for_ever((ctypes.c_int64 * len(_Python._fields))(*map(python_function, _Python._fields)))
    entry = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 6)(
        for_ever(compiled(WatchedLaunch(GENERIC))).address
    )
    return functools.partial(entry, ctypes.addressof(python))
