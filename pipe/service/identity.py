"""Describes this process: its name, host and software versions."""

import functools
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ... import __version__
from ..model import Process


def this_process(versions: Mapping[str, str]) -> Process:
    """A `Process` for the running program, with a new runtime id on each call."""
    known = {
        "python": platform.python_version(),
        "numpy": np.__version__,
        "processor": _processor(),
        **versions,
    }
    return Process(
        runtime_id=os.urandom(16).hex(),
        pid=os.getpid(),
        name=_program_name(),
        host=platform.node(),
        software=f"layertap {__version__}",
        versions=tuple(known.items()),
    )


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
