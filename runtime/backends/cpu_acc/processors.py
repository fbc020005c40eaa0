"""How the processors keep time."""

from functools import cache
from pathlib import Path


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
