"""What the host lets this process use, which in a container is less than the machine has."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The machine's physical cores, or fewer under an affinity mask or a container's CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, and v1
        with suppress(OSError, ValueError):  # no such cgroup, or the quota is "max"
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            if int(quota) > 0:
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
