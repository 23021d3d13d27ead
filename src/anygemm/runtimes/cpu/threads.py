"""Decides how many CPU threads a product may use.

The count comes from the first of these that is set: threadpoolctl, ANYGEMM_NUM_THREADS, OMP_NUM_THREADS. It defaults to
the number of cores that the process may use, and never exceeds that. `limit_threads` can lower it for one calling
thread.

`import anygemm` loads this module, so that threadpoolctl knows of our threads from the start.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator

import threadpoolctl

from anygemm.support.fork_safety import preparation

FIRST_PROCESS = os.getpid()  # the process that imported this module. Any other that sees it is a forked child.


class _Caller(threading.local):
    cap = math.inf  # the limit that `limit_threads` has set for this thread


_caller = _Caller()
_chosen = 0  # the count that threadpoolctl has set, or 0 for the default


def thread_count() -> int:
    """Returns the number of threads that a product may use, if the calling thread launches it now."""
    count = _chosen or _default_count()
    return count if count <= _caller.cap else int(_caller.cap)


@contextlib.contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limits the threads of the products that the calling thread launches inside the `with` block."""
    before = _caller.cap
    _caller.cap = min(before, max(count, 1))
    try:
        yield
    finally:
        _caller.cap = before


@functools.cache
def _default_count() -> int:
    if setting := os.environ.get("ANYGEMM_NUM_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"ANYGEMM_NUM_THREADS is {setting!r}; it must be a whole number, 1 or more")
        return min(int(setting), allowed_cores())
    # OMP_NUM_THREADS may list a count for each level of nesting. The variable is not ours, so a bad value is ignored.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(outermost), allowed_cores()) if outermost.isdecimal() and int(outermost) else allowed_cores()


def allowed_cores() -> int:
    """Returns the number of cores that the process's CPU affinity and its control groups allow."""
    with preparation():  # importing pathlib would add 3 ms to `import anygemm`
        from anygemm.runtimes.cpu.cgroups import cgroup_quota
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cgroup_quota())))


class _Controller(threadpoolctl.LibController):
    """Lets threadpoolctl read and set the thread count.

    threadpoolctl finds a pool by its shared library. Our pool has none, so it names the library of ml_dtypes, which
    anygemm always loads.
    """

    user_api = "blas"
    internal_api = "anygemm"
    filename_prefixes = ("_ml_dtypes_ext",)

    def get_num_threads(self) -> int:
        return _chosen or _default_count()

    def set_num_threads(self, num_threads: int) -> None:
        global _chosen
        _chosen = 0 if num_threads == _default_count() else min(max(num_threads, 1), allowed_cores())

    def get_version(self) -> None:
        return None


threadpoolctl.register(_Controller)
if hasattr(os, "register_at_fork"):  # a forked child often has other cores or settings than its parent
    os.register_at_fork(after_in_child=_default_count.cache_clear)
