"""Runs a launch on the OpenMP threads of the caller's array library, in place of the pool's workers.

Both kinds of thread spin while they wait. In a model that alternates between PyTorch's operators and our products,
each would take the cores from the other.
"""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm import probing
from anygemm.generators.cpu.code import I32, I64, VOID, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.preparation import preparing
from anygemm.runtimes.cpu import machine
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.llvm import binding, entered
from anygemm.runtimes.cpu.pool import PoolLaunch, Seat, SharedWork, claim_tasks, for_ever, run_task
from anygemm.runtimes.cpu.threads import FIRST_PROCESS

# GNU's, Intel's and LLVM's runtimes all export these.
_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


class _Region(NamedTuple):
    work: int
    first_task: int
    threads: int
    own_seat: int
    other_seats: int


@dataclass(frozen=True)
class TeamLaunch(PoolLaunch):
    """A `PoolLaunch` whose helpers are OpenMP's. They borrow the scratch of the workers, who sleep meanwhile."""

    def share(self, code: Code, pool: Record, work: Record, first: Value, helpers: Value, own: Value) -> None:
        work.update(next_task=first + helpers + 1)
        region = code.record(_Region, work=work.address, first_task=first, threads=helpers + 1)
        region.update(own_seat=own, other_seats=pool.seats)
        member = Value(code, self._member(code.module).function).cast("ptrtoint", I64)
        # The team keeps its usual size, as GNU's runtime ends the threads that a smaller one leaves over.
        code.intrinsic("GOMP_parallel", VOID, member, region.address, *[code.constant(0, I32)] * 2)

    def _member(self, module: ir.Module) -> Code:
        with self.helper(module, "member", "region") as code:
            region = Record(code.arguments[0], _Region)
            work = Record(region.work, SharedWork)
            number, size = (code.intrinsic(name, I32).resized(I64) for name in _FUNCTIONS[1:])
            with code.when(number < region.threads), machine.ieee_mode(code):
                seat, following = code.variable(region.own_seat), code.variable(region.other_seats)
                with code.loop(0, number):
                    seat.set(following.get())
                    following.set(Record(seat.get(), Seat).next)
                with code.loop(number, region.threads, size) as task:
                    run_task(work, region.first_task + task, seat.get())
                claim_tasks(work, seat.get())
        return code


def team_launch(library: str) -> int | None:
    """The address of a launch on a loaded library's OpenMP runtime, or None if it has none that works."""
    # After a fork, GNU's runtime waits for ever for its parent's threads.
    return _team_launch(library) if os.getpid() == FIRST_PROCESS else None


@functools.cache
@preparing
def _team_launch(library: str) -> int | None:
    loaded = ctypes.PyDLL(library)
    if not probing.holds(lambda: _runs_a_region(loaded)):
        return None
    for name in _FUNCTIONS:
        entered(functools.partial(binding.add_symbol, name, ctypes.cast(getattr(loaded, name), ctypes.c_void_p).value))
    return for_ever(compiled(TeamLaunch(GENERIC))).address


def _runs_a_region(library: ctypes.PyDLL) -> bool:
    """A team of one, which starts no thread, is to take a reference to an object."""
    parallel, number, size = (getattr(library, name) for name in _FUNCTIONS)
    sample = object()
    before = sys.getrefcount(sample)
    parallel(ctypes.pythonapi.Py_IncRef, ctypes.py_object(sample), 1, 0)
    return sys.getrefcount(sample) == before + 1 and 0 <= number() < size()
