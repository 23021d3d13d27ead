"""Runs a launch on the OpenMP threads of the caller's array library, such as PyTorch. `team.py` says why."""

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

# GNU's, Intel's and LLVM's OpenMP runtimes all export these functions.
_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


@dataclass(frozen=True)
class OpenMpLaunch(TeamLaunch):
    """A launch whose team is an OpenMP parallel region."""

    def run_team(self, code: Code, pool: Record, region: Record) -> None:
        with self.helper(code.module, "member", "region") as member:
            number, size = (member.intrinsic(name, I32).resized(I64) for name in _FUNCTIONS[1:])
            take_part(Record(member.arguments[0], TeamWork), number, size)
        address = Value(code, member.function).cast("ptrtoint", I64)
        # The zeros are the thread count and the flags. A count of 0 keeps the team's usual size, because GNU's runtime
        # ends the threads that a smaller team leaves unused.
        code.intrinsic("GOMP_parallel", VOID, address, region.address, *[code.constant(0, I32)] * 2)


def team_launch(library: str) -> int | None:
    """Returns the address of an `OpenMpLaunch` on the OpenMP runtime of the loaded library whose path is `library`.

    Returns None if the library has no OpenMP runtime that works.
    """
    # In a forked child, GNU's runtime would wait for ever for the parent's threads.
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
    """Tests the library's OpenMP runtime with a parallel region of one thread, which starts no new thread.

    The region's body is `Py_IncRef`, so an object's reference count shows whether it ran.
    """
    parallel, number, size = (getattr(library, name) for name in _FUNCTIONS)
    sample = object()
    before = sys.getrefcount(sample)
    parallel(ctypes.pythonapi.Py_IncRef, ctypes.py_object(sample), 1, 0)
    return sys.getrefcount(sample) == before + 1 and 0 <= number() < size()
