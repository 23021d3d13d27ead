"""Reads the limit that Linux's control groups put on this process's CPU time, as in a container or a batch job."""

import contextlib
import math
from pathlib import Path, PurePosixPath


def cgroup_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """Returns the tightest CPU quota of the process's control groups and their ancestors, in cores, or infinity.

    `membership` is the file that lists the groups, and `root` is where they are mounted. Both cgroup v2 and v1 are
    read.
    """
    groups = {PurePosixPath("/")}
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {PurePosixPath(path), *PurePosixPath(path).parents}
    quotas = [math.inf]
    for group in groups:
        for folder, names in ((root, ["cpu.max"]), (root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with contextlib.suppress(OSError, ValueError):  # the file is missing, or the quota is "max"
                text = " ".join((folder / str(group).lstrip("/") / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)
