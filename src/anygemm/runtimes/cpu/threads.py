"""How many threads a product may use. `import anygemm` loads this, so that threadpoolctl knows of it from the start."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import threadpoolctl

FIRST_PROCESS = os.getpid()  # any other is a forked child


class _Caller(threading.local):
    cap = math.inf


_caller = _Caller()
_chosen = 0  # by threadpoolctl; 0 if it has not


def thread_count() -> int:
    """For a product that this thread launches now."""
    count = _chosen or _default_count()
    return count if count <= _caller.cap else int(_caller.cap)


@contextlib.contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Caps the threads of the products that the calling thread launches inside the block."""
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
    # OpenMP's setting may list a count for each level of nesting. It is not ours, so a bad one is ignored.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(outermost), allowed_cores()) if outermost.isdecimal() and int(outermost) else allowed_cores()


def allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cgroup_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))))


def cgroup_quota(membership: Path, root: Path) -> float:
    """The cores' worth of time that the tightest control group over this process allows, in either version."""
    groups = {PurePosixPath("/")}
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {PurePosixPath(path), *PurePosixPath(path).parents}
    quotas = [math.inf]
    for group in groups:
        for folder, names in ((root, ["cpu.max"]), (root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((folder / str(group).lstrip("/") / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


class _Controller(threadpoolctl.LibController):
    """threadpoolctl finds pools by their shared library. Ours has none, so it goes by one that is always loaded."""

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
if hasattr(os, "register_at_fork"):  # a child is often given other cores or settings than its parent
    os.register_at_fork(after_in_child=_default_count.cache_clear)
