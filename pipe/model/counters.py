"""Counters and their readings."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Counter:
    """One entry of a counter directory. Each core of a per-core counter is an entry."""

    uid: int
    category: str
    name: str
    description: str = ""
    units: str | None = None
    absolute: bool = False
    """A reading is the present level, not the increase since the last reading."""
    multiplier: float = 1.0
    device: str | None = None
    core: int | None = None
    counter_set: str | None = None


@dataclass(frozen=True, slots=True)
class CounterSample:
    """One reading, before the counter's multiplier."""

    counter: Counter
    time_ns: int
    value: int
