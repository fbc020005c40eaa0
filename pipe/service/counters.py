"""The counters of one service. They keep running totals, which any number of readers share."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, replace

from ...errors import ConfigurationError
from ..model import Counter, CounterSample

log = logging.getLogger(__name__)

MAX_COUNTERS = 1 << 16
MAX_COUNTER_TEXT = 1024
"""The most characters in all of a counter's texts: few enough for a reader, however escaped."""
ARMNN_CATEGORY = "ArmNN_Runtime"
ARMNN_COUNTERS = (
    ("Network loads", "The number of networks loaded at runtime", "networks"),
    ("Network unloads", "The number of networks unloaded at runtime", "networks"),
    ("Backends registered", "The number of registered backends", "backends"),
    ("Backends unregistered", "The number of unregistered backends", "backends"),
    ("Inferences run", "The number of inferences run", "inferences"),
)
"""Exactly Arm NN's texts: gatord withdraws a counter that two clients define differently."""


class CounterHandle:
    """Changes one counter, from any thread. A per-core counter has a value for each core."""

    def __init__(self, counters: tuple[Counter, ...], read: Callable[[], int] | None) -> None:
        self.counters, self.read = counters, read
        self._values = [0] * len(counters)

    @property
    def uid(self) -> int:
        return self.counters[0].uid

    def add(self, n: int = 1, *, core: int = 0) -> None:
        self._values[core] += n

    def set(self, value: int, *, core: int = 0) -> None:
        """Set the level of an absolute counter, or the running total of any other."""
        self._values[core] = value

    def totals(self) -> dict[Counter, int]:
        """The running total or level of each core. Empty if `read` raises."""
        try:
            if self.read is not None:
                self._values[0] = int(self.read())
            return dict(zip(self.counters, map(int, self._values), strict=True))
        except Exception:
            log.debug("counter %r could not be read", self.counters[0].name, exc_info=True)
            return {}


@dataclass(frozen=True, slots=True)
class ArmNNCounters:
    """Handles of four of Arm NN's five counters. The service itself counts "Inferences run"."""

    network_loads: CounterHandle
    network_unloads: CounterHandle
    backends_registered: CounterHandle
    backends_unregistered: CounterHandle


class CounterRegistry:
    """Holds a service's counters and assigns their uids. The first five are Arm NN's."""

    def __init__(self) -> None:
        self._handles: dict[tuple[str, str, str | None], CounterHandle] = {}
        self._next_uid = len(ARMNN_COUNTERS)

    def register(
        self, counter: Counter, cores: int | None, read: Callable[[], int] | None
    ) -> CounterHandle:
        """Add a counter and return its handle.

        Registering it again returns the first handle, which takes the new `read`.
        """
        if not (counter.category and counter.name):
            raise ConfigurationError("a counter needs a category and a name")
        if sum(len(text) for text in astuple(counter) if isinstance(text, str)) > MAX_COUNTER_TEXT:
            raise ConfigurationError(
                f"the texts of counter {counter.name!r:.50} are over {MAX_COUNTER_TEXT} characters"
            )
        if not (counter.multiplier and math.isfinite(counter.multiplier)):
            raise ConfigurationError(
                f"counter {counter.name!r} needs a finite, non-zero multiplier"
            )
        if cores is not None and (cores < 1 or (cores > 1 and read is not None)):
            raise ConfigurationError(
                f"counter {counter.name!r} needs at least one core, and `read` serves only one"
            )
        key, count = (counter.category, counter.name, counter.device), cores or 1
        if key in self._handles:
            uid = self._handles[key].uid
        elif (uid := counter.uid) < 0:
            uid = self._next_uid
        if uid + count > MAX_COUNTERS:
            raise ConfigurationError(f"there is room for only {MAX_COUNTERS} counters")
        if uid == self._next_uid:  # with no call since it was read, so no other thread has run
            self._next_uid += count
        entries = tuple(
            replace(counter, uid=uid + core, core=core if count > 1 else None)
            for core in range(count)
        )
        handle = self._handles.setdefault(key, CounterHandle(entries, read))
        if handle.counters != entries:
            raise ConfigurationError(f"counter {counter.name!r} already has another definition")
        handle.read = read or handle.read
        return handle

    def register_armnn(self, inferences_run: Callable[[], int]) -> ArmNNCounters:
        *handles, inferences = (
            self.register(Counter(uid, ARMNN_CATEGORY, *definition), None, None)
            for uid, definition in enumerate(ARMNN_COUNTERS)
        )
        inferences.read = inferences_run
        return ArmNNCounters(*handles)

    def __len__(self) -> int:
        return len(self._handles)

    def handles(self) -> list[CounterHandle]:
        return sorted(self._handles.copy().values(), key=lambda handle: handle.uid)

    def totals(self, handles: Iterable[CounterHandle] | None = None) -> dict[Counter, int]:
        chosen = self.handles() if handles is None else handles
        return {counter: total for handle in chosen for counter, total in handle.totals().items()}


class CounterReader:
    """Turns running totals into the increases that one destination has not yet seen."""

    def __init__(self, baseline: Mapping[Counter, int]) -> None:
        self._seen = {c.uid: total for c, total in baseline.items() if not c.absolute}
        self._announced: set[int] = set()

    def value(self, counter: Counter, total: int, most: int = (1 << 63) - 1) -> int:
        """The next reading: the level, or the increase since the last one, capped at `most`.

        The rest of an increase is carried to the next reading.
        """
        if counter.absolute:
            self._seen[counter.uid] = total
            return max(-most, min(total, most))
        seen = min(self._seen.get(counter.uid, 0), total)
        increase = min(total - seen, most)
        self._seen[counter.uid] = seen + increase
        return increase

    def changes(self, totals: Mapping[Counter, int], time_ns: int) -> tuple[CounterSample, ...]:
        """A sample for each counter that has moved, or that is new to the destination."""
        samples = tuple(
            CounterSample(counter, time_ns, self.value(counter, total))
            for counter, total in totals.items()
            if counter.uid not in self._announced or total != self._seen[counter.uid]
        )
        self._announced.update(sample.counter.uid for sample in samples)
        return samples

    def resend_all(self) -> None:
        """Make the next `changes` include every counter, even one that has not moved."""
        self._announced.clear()
