"""The one way in to LLVM. It ends the process when an allocation fails, so it is only entered with memory to spare."""

import errno
import sys
import threading
from collections.abc import Callable
from typing import Any

from anygemm.support import probing
from anygemm.support.errors import UnavailableError
from anygemm.support.fork_safety import Result, require_memory

__all__ = ["COMPILING_BYTES", "LOADING_BYTES", "binding", "entered", "require_executable_memory"]

LIBRARY_BYTES = 192 << 20  # of address space, to map LLVM and run its initialisers
COMPILING_BYTES = 64 << 20
LOADING_BYTES = 8 << 20
_LLVMLITE_FRAMES = 40  # of Python's stack, with room to spare

if "llvmlite.binding" not in sys.modules:
    require_memory(LIBRARY_BYTES, "load LLVM")

from llvmlite import binding  # noqa: E402


def _llvmlites_lock() -> Any:
    """llvmlite takes and releases it in Python, where Ctrl-C can come between the two, and other threads then hang.

    Its destructors may run at any time, so they are given the bare lock, which a `with` statement always releases.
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
    """Raises RecursionError here, and not inside one of llvmlite's calls or destructors, which would garble it."""
    if count:
        _require_frames(count - 1)


def require_executable_memory() -> None:
    """LLVM would load code into memory that cannot be executed, and the first call of that would end the process."""
    try:
        binding.check_jit_execution()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError("there is no memory left to load a kernel") from None
        raise UnavailableError(
            "this process may not make memory executable, which the CPU's generated kernels need; lift the policy "
            "that forbids it, such as systemd's MemoryDenyWriteExecute or SELinux's deny_execmem"
        ) from None
