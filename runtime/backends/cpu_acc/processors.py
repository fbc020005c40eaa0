"""How large the processors' caches are, and how they keep time."""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


class CacheSizes(NamedTuple):
    """The bytes of a core's data caches. The defaults are for a machine that does not say."""

    level_1: int = 32 << 10
    level_2: int = 512 << 10


@cache
def cache_sizes(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> CacheSizes:
    """The sizes that Linux reports for the first core."""
    sizes = {}
    for index in folder.glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((index / x).read_text().strip() for x in ("level", "type", "size"))
            kibibytes = int(size.removesuffix("K"))
            if level in ("1", "2") and kind != "Instruction" and kibibytes:
                sizes[f"level_{level}"] = kibibytes << 10
    return CacheSizes(**sizes)


@cache
def has_steady_cycle_counter() -> bool:
    """Whether the kernel itself keeps time by x86's counter, having found it the same on all cores.

    Reading it costs a third of what asking for the time does.
    """
    source = Path("/sys/devices/system/clocksource/clocksource0/current_clocksource")
    try:
        return platform.machine() == "x86_64" and source.read_text().strip() == "tsc"
    except OSError:
        return False
