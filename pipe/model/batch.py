"""The unit in which telemetry travels: what one process did since its last batch."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from .counters import CounterSample
from .inferences import Inferences
from .structure import Network, Plan, Settings

now_ns = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC_RAW)
"""The clock of every stamp. Arm's profiler daemon accepts no other."""


@dataclass(frozen=True, slots=True)
class Process:
    """The identity of one profiling service, in one process."""

    runtime_id: str
    """Different for every service, forked copies included; the same across reconnections."""
    pid: int
    name: str
    host: str = ""
    software: str = ""
    versions: tuple[tuple[str, str], ...] = ()
    """Names and versions of what else bears on speed: libraries, the processor."""
    service: str = ""
    """The application's name for itself, from `OTEL_SERVICE_NAME`; empty if it gives none."""
    resource: Settings = ()
    """Its other OpenTelemetry resource attributes, such as the name of its pod."""
    settings: Settings = ()
    """How it is set up: threads, affinity, quota and the backends' options."""
    instance: str = ""
    """The same for all services of one operating-system process, and for no other process."""


@dataclass(frozen=True, slots=True)
class ClockAnchor:
    """One instant on the stamps' clock and on the wall clock. It is renewed, as they drift."""

    stamp_ns: int
    unix_ns: int

    @classmethod
    def now(cls, clock: int = time.CLOCK_MONOTONIC_RAW) -> "ClockAnchor":
        """Read both clocks.

        The tightest of three tries counts, as the thread may be descheduled.
        """
        tries = [
            (time.clock_gettime_ns(clock), time.time_ns(), time.clock_gettime_ns(clock))
            for _ in range(3)
        ]
        before, unix_ns, after = min(tries, key=lambda times: times[2] - times[0])
        return cls((before + after) // 2, unix_ns)

    @property
    def offset_ns(self) -> int:
        """What to add to a stamp to get Unix time."""
        return self.unix_ns - self.stamp_ns


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """What is new from one process. Every count in it is an increase, never a running total."""

    process: Process
    anchor: ClockAnchor | None = None
    """None where wall time is unknown, as in Arm NN's own capture files."""
    networks: tuple[Network, ...] = ()
    """Networks loaded since the last batch. After a reconnection they come again."""
    plans: tuple[Plan, ...] = ()
    """Plans prepared since the last batch; likewise."""
    inferences: tuple[Inferences, ...] = ()
    counters: tuple[CounterSample, ...] = ()
    dropped: Mapping[str, int] = field(default_factory=dict)
    """Inferences lost on the way to this sink, by drop point, such as "ring" or "queue"."""
    in_flight: Mapping[int, int] | None = None
    """Inferences running now, by network GUID; None if the batch does not say."""
    retired: tuple[Plan, ...] = ()
    """Plans that will not run again."""
    unloaded: tuple[Network, ...] = ()
    last: bool = False
    """The process has gone, or its connection has."""
    position: int | None = None
    """How many inferences the process had finished before those that this batch holds or counts
    as dropped. It tells a gap from a replay."""
    telemetry_cpu_ns: int | None = None
    """Processor time of the service's background threads: the pump's, and this destination's."""

    @property
    def inference_count(self) -> int:
        return sum(map(len, self.inferences))


def accounted_for(batch: Batch) -> int:
    """How many inferences the batch holds or counts as dropped."""
    return batch.inference_count + sum(batch.dropped.values())


def with_earlier_loss(batch: Batch, drop_point: str, count: int) -> Batch:
    """The batch, also counting as dropped the `count` inferences that came just before it."""
    if not count:
        return batch
    dropped = {**batch.dropped, drop_point: batch.dropped.get(drop_point, 0) + count}
    position = batch.position and max(batch.position - count, 0)
    return replace(batch, dropped=dropped, position=position)
