"""Imports llvmlite's binding to LLVM for the rest of the package, and guards the calls into it.

LLVM ends the process when an allocation fails, so callers first check that enough memory is free. The constants below
say how much each step asks for.
"""

import errno
import sys
import threading
from collections.abc import Callable
from typing import Any

from anygemm.support import probing
from anygemm.support.errors import UnavailableError
from anygemm.support.fork_safety import Result, require_memory

__all__ = ["COMPILING_BYTES", "LOADING_BYTES", "binding", "entered", "require_executable_memory"]

LIBRARY_BYTES = 192 << 20  # the address space to map the LLVM library and run its initialisers
COMPILING_BYTES = 64 << 20  # the memory to compile one routine
LOADING_BYTES = 8 << 20  # the memory to load one routine's object code
_LLVMLITE_FRAMES = 40  # more Python stack frames than a call into llvmlite needs

if "llvmlite.binding" not in sys.modules:
    require_memory(LIBRARY_BYTES, "load LLVM")

from llvmlite import binding  # noqa: E402


def _llvmlites_lock() -> Any:
    """Returns llvmlite's global lock, after making llvmlite's destructors safe against Ctrl-C.

    llvmlite acquires and releases the lock through a wrapper written in Python. Ctrl-C can arrive between the two steps
    and leave the lock held, and other threads then hang. `entered` repairs that for our own calls, but destructors may
    run at any time. So they are given the bare lock in place of the wrapper: a `with` statement always releases a bare
    lock.
    """
    lock = binding.ffi.lib._lock._lock
    for name, function in binding.ffi.lib._fntab.items():
        if "Dispose" in name:
            function._lock = lock
    return lock


_lock: Any = _llvmlites_lock() if probing.holds(_llvmlites_lock) else threading.RLock()


def entered(work: Callable[[], Result]) -> Result:
    """Runs work that calls LLVM, and releases llvmlite's lock if an interrupt has left it held."""
    _require_frames(_LLVMLITE_FRAMES)
    was_held = _lock._is_owned()
    try:
        return work()
    finally:
        while not was_held and _lock._is_owned():
            _lock.release()


def _require_frames(count: int) -> None:
    """Raises RecursionError unless Python's stack has room for `count` more frames.

    The same error would be garbled if it were raised inside one of llvmlite's calls or destructors.
    """
    if count:
        _require_frames(count - 1)


def require_executable_memory() -> None:
    """Raises an error if the process cannot get executable memory.

    LLVM would load the code regardless, and the first call of that code would end the process.
    """
    try:
        binding.check_jit_execution()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError("there is no memory left to load a kernel") from None
        raise UnavailableError(
            "this process may not make memory executable, which the CPU's generated kernels need; lift the policy "
            "that forbids it, such as systemd's MemoryDenyWriteExecute or SELinux's deny_execmem"
        ) from None
