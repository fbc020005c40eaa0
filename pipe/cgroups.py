"""What Linux's control groups allow this process of the processors, in cgroup v1 and v2."""

import math
import os
import re
from pathlib import Path, PurePosixPath

_THROTTLED = re.compile(rb"throttled_(time|usec) (\d+)")


def usable_cores(root: Path = Path("/")) -> int:
    """The cores of the affinity mask, or fewer if a container's CPU quota allows fewer."""
    return max(1, math.floor(min(len(os.sched_getaffinity(0)), cpu_quota(root))))


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest quota on this process, in cores; infinity if there is none."""
    return min(map(_quota, cpu_groups(root)), default=math.inf)


def throttled_ns(group: Path) -> int | None:
    """How long a cgroup's quota has stopped it so far, summed over processors."""
    try:
        found = _THROTTLED.search((group / "cpu.stat").read_bytes())
    except OSError:
        return None
    return int(found[2]) * (1000 if found[1] == b"usec" else 1) if found else None


def cpu_groups(root: Path) -> list[Path]:
    """The folders of the process's cgroups and their ancestors, for cgroup v1 and v2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    groups = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            own = PurePosixPath(path.lstrip("/"))
            groups += [mount / level for level in (own, *own.parents)]
    return groups


def _quota(group: Path) -> float:
    """A cgroup's CPU quota in cores; infinity if it has none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((group / x).read_text() for x in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0 and period > 0:
            return quota / period
    return math.inf
