"""Times rivals in turn, so that a change in the machine's speed falls on all of them alike."""

import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def interleaved(
    rivals: Mapping[str, Callable[[], object]], seconds: float = 3.0, turn_seconds: float = 0.05
) -> dict[str, float]:
    """The median seconds of a call of each rival, from about `seconds` of measuring in all.

    A turn is one call that is not counted, and then at least two that are. It starts only once
    the threads of the rival before have stopped spinning.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for call in rivals.values():
        call()
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for name, call in rivals.items():
            _wait_until_idle()
            samples[name] += _turn(call, turn_seconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    call()
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]


def _wait_until_idle() -> None:
    for _ in range(40):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


def machine() -> str:
    """The processor, to print beside a figure."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else platform.machine()}, Python {platform.python_version()}"


def resident_bytes(pid: int | str = "self") -> int:
    """A process's memory at this moment."""
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
