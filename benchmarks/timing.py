"""Times rivals in turn, so that a change in the machine's speed falls on all of them alike."""

import itertools
import operator
import os
import platform
import re
import statistics
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import contextmanager
from pathlib import Path


def interleaved(
    rivals: Mapping[str, Callable[[], object]], seconds: float = 3.0, turn_seconds: float = 0.05
) -> dict[str, float]:
    """The typical seconds of a call of each rival, from about `seconds` of measuring in all.

    Rivals are compared within each round, and the median round gives the scale.
    """
    rounds = timed_rounds(rivals.values(), seconds, turn_seconds)
    paces = [statistics.geometric_mean(times) for times in rounds]
    return {
        name: statistics.median(paces) * statistics.median(map(operator.truediv, times, paces))
        for name, times in zip(rivals, zip(*rounds, strict=True), strict=True)
    }


def timed_rounds(
    rivals: Collection[Callable[[], object]], seconds: float, turn_seconds: float = 0.05
) -> list[list[float]]:
    """For each of at least three rounds, the seconds of a call of each rival.

    In a round each rival has a turn: one call that is not counted, then at least two whose median
    is. A turn starts only once the threads of the rival before have stopped spinning.
    """
    rounds: list[list[float]] = []
    for call in rivals:
        call()
    deadline = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([_turn(call, turn_seconds) for call in rivals])
    return rounds


def _turn(call: Callable[[], object], seconds: float) -> float:
    _wait_until_idle()
    call()
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(marks))


def _wait_until_idle() -> None:
    """Other threads' time is added up only at the kernel's ticks, which may be 10 ms apart."""
    for _ in range(20):
        used = time.process_time()
        time.sleep(0.012)
        if time.process_time() - used < 0.001:
            return


@contextmanager
def beside(work):
    """Call `work` again and again on another thread."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def machine() -> str:
    """The processor, to print beside a figure. A hypervisor may hide all but its numbers."""
    fields = r"cpu family\s*: (.*)\nmodel\s*: (.*)\nmodel name\s*: (.*)"
    found = re.search(fields, Path("/proc/cpuinfo").read_text())
    name = found.expand(r"\3 (family \1, model \2)") if found else platform.machine()
    return f"{name}, Python {platform.python_version()}"


def parse_parts(parser: ArgumentParser, parts: Collection[str]) -> Namespace:
    """Parse a command line whose positional arguments name some `parts`, by default all."""
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; there are: {', '.join(parts)}")
    options.parts = options.parts or list(parts)
    return options


def print_parts(parts: Mapping[str, Callable[[Namespace], Iterable[str]]], options: Namespace):
    """Print the machine, and then the lines of each part that `options.only` names."""
    print(machine())
    for name in options.only:
        print()
        for line in parts[name](options):
            print(line, flush=True)


def resident_bytes(pid: int | str = "self") -> int:
    """A process's memory at this moment."""
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def table_row(*cells: object) -> str:
    """In Markdown, so that the docs can take it as it is."""
    return f"| {' | '.join(map(str, cells))} |"


def table_head(*titles: str) -> str:
    return f"{table_row(*titles)}\n|---{'|--:' * (len(titles) - 1)}|"


def cpu_seconds(pid: int) -> float:
    """The processor time of another process, with that of its threads that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
