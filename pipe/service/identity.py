"""Describes this process: who it is, how it is set up, and its software versions."""

import functools
import itertools
import logging
import math
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from ... import __version__
from ..cgroups import cpu_quota
from ..model import Process
from ..model.structure import Settings

log = logging.getLogger(__name__)

MAX_ENTRIES = 64
"""Of resource attributes, and of settings. Every stream and capture begins with them."""
MAX_CHARACTERS = 255

_instance: dict[int, str] = {}


def this_process(versions: Mapping[str, str], settings: Mapping[str, object]) -> Process:
    """A `Process` for the running program, with a new runtime id on each call."""
    known = {
        "python": platform.python_version(),
        "numpy": np.__version__,
        "processor": _processor(),
        **versions,
    }
    resource = _resource_attributes(os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""))
    listed_name = resource.pop("service.name", "")
    return Process(
        runtime_id=os.urandom(16).hex(),
        pid=os.getpid(),
        name=_program_name(),
        host=platform.node(),
        software=f"layertap {__version__}",
        versions=tuple(known.items()),
        service=_cut(os.environ.get("OTEL_SERVICE_NAME", "").strip() or listed_name),
        resource=_bounded(resource),
        settings=_bounded({"affinity": _affinity(), "quota": _quota(), **settings}),
        instance=_instance_id(),
    )


def _instance_id() -> str:
    """A random id for this operating-system process. A pid repeats between containers."""
    _renew_instance_at_fork()
    return _instance.setdefault(os.getpid(), os.urandom(16).hex())


@functools.cache
def _renew_instance_at_fork() -> None:
    # A child in a new pid namespace may have its parent's pid.
    os.register_at_fork(after_in_child=_instance.clear)


def _resource_attributes(text: str) -> dict[str, str]:
    """Parse `key=value,key=value`, which is percent-encoded. Other entries are skipped."""
    found = {}
    for entry in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in entry.partition("="))
        if key and equals:
            found[unquote(key)] = unquote(value)
        else:
            _warn_of_entry(_cut(entry))
    return found


@functools.lru_cache(maxsize=MAX_ENTRIES)
def _warn_of_entry(entry: str) -> None:
    """Warn once, however many services the process starts."""
    log.warning("ignoring %r in OTEL_RESOURCE_ATTRIBUTES, which is not key=value", entry)


def _bounded(entries: Mapping[str, object]) -> Settings:
    first = itertools.islice(entries.items(), MAX_ENTRIES)
    return tuple((_cut(key), _cut(value)) for key, value in first)


def _cut(value: object) -> str:
    return str(value)[:MAX_CHARACTERS]


def _affinity() -> str:
    """The processors that the process may use, as Linux lists them: `0-3,8`."""
    cpus = os.sched_getaffinity(os.getpid())
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _quota() -> str:
    """The CPU quota in cores, or `none`."""
    cores = cpu_quota()
    return f"{cores:g}" if math.isfinite(cores) else "none"


def _program_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.name == "__main__.py" else script.stem
    return name if name and not name.startswith("-") else "python"


@functools.cache
def _processor() -> str:
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    except OSError:
        pass
    return platform.machine()
