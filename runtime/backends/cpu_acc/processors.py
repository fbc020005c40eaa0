"""Asks Linux how many cores this process may use, and whether the cycle counter is steady."""

import math
import os
from functools import cache
from pathlib import Path, PurePosixPath


@cache
def has_steady_cycle_counter() -> bool:
    """Whether the kernel itself keeps time by x86's counter, having found it the same on all cores.

    Reading it costs a third of what asking for the time does.
    """
    source = Path("/sys/devices/system/clocksource/clocksource0/current_clocksource")
    try:
        return source.read_text().strip() == "tsc"
    except OSError:
        return False


def usable_cores(root: Path = Path("/")) -> int:
    """The cores of the affinity mask, or fewer if a container's CPU quota allows fewer."""
    quotas = [_quota(group) for group in _control_groups(root)]
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *quotas])))


def _control_groups(root: Path) -> list[Path]:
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
