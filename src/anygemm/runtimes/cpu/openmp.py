"""Runs a launch on the OpenMP threads of the caller's array library."""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass

from anygemm.generators.cpu.ir.code import I32, I64, VOID, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.llvm import binding, entered
from anygemm.runtimes.cpu.pool import for_ever
from anygemm.runtimes.cpu.team import TeamLaunch, TeamWork, take_part
from anygemm.runtimes.cpu.threads import FIRST_PROCESS
from anygemm.support import probing
from anygemm.support.fork_safety import preparing

# GNU's, Intel's and LLVM's runtimes all export these.
_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


@dataclass(frozen=True)
class OpenMpLaunch(TeamLaunch):
    def run_team(self, code: Code, pool: Record, region: Record) -> None:
        with self.helper(code.module, "member", "region") as member:
            number, size = (member.intrinsic(name, I32).resized(I64) for name in _FUNCTIONS[1:])
            take_part(Record(member.arguments[0], TeamWork), number, size)
        address = Value(code, member.function).cast("ptrtoint", I64)
        # The team keeps its usual size, as GNU's runtime ends the threads that a smaller one leaves over.
        code.intrinsic("GOMP_parallel", VOID, address, region.address, *[code.constant(0, I32)] * 2)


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
    return for_ever(compiled(OpenMpLaunch(GENERIC))).address


def _runs_a_region(library: ctypes.PyDLL) -> bool:
    """A team of one, which starts no thread, is to take a reference to an object."""
    parallel, number, size = (getattr(library, name) for name in _FUNCTIONS)
    sample = object()
    before = sys.getrefcount(sample)
    parallel(ctypes.pythonapi.Py_IncRef, ctypes.py_object(sample), 1, 0)
    return sys.getrefcount(sample) == before + 1 and 0 <= number() < size()
