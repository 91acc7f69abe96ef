"""What this process may use of the machine."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path


def usable_threads() -> int:
    """The cores in this process's affinity mask, capped by its cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min([cores, *cgroup_quotas(Path("/"))])))


def cgroup_quotas(root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of this process's cgroup and of each ancestor that has one."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")  # version 1, or version 2
        group = Path(name.lstrip("/"))
        for folder in (mount / ancestor for ancestor in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / file) for file in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
