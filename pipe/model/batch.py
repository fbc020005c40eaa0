"""The unit in which telemetry travels: what one process did since its last batch."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .counters import CounterSample
from .structure import Network, Plan

Column = NDArray[np.int64]

NOT_MEASURED = -1
"""Stands in a column for a figure that the source did not measure."""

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
class Inferences:
    """Finished runs of one plan, as columns with one entry an inference."""

    plan: Plan
    sequence: Column
    """Counts the network's inferences from 0. A gap is a loss."""
    thread_id: Column
    start_ns: Column
    """When the work began, after any wait."""
    end_ns: Column
    wait_ns: Column
    """How long the caller waited for its turn before `start_ns`."""
    cpu_ns: Column
    """The calling thread's processor time between start and end. Reading it takes two system
    calls, so of inferences that start within 0.2 ms of a measured one it is NOT_MEASURED."""
    layer_start_ns: Column
    """[inferences, workloads]"""
    layer_ns: Column
    """[inferences, workloads] durations. Both matrices hold NOT_MEASURED throughout an inference
    that a device's sampling passed over, and from the failing row on in one that failed."""
    trace_id: NDArray[np.uint8]
    """[inferences, 16], of the caller's span; zeros where there was none."""
    parent_span_id: NDArray[np.uint8]
    """[inferences, 8]"""
    trace_flags: NDArray[np.uint8]
    errors: Mapping[int, str] = field(default_factory=dict)
    """The exception's class name for each failed inference, by its index in the columns."""

    def __len__(self) -> int:
        return len(self.start_ns)

    @property
    def duration_ns(self) -> Column:
        """Time spent computing, without the wait."""
        return self.end_ns - self.start_ns

    def between(self, start: int, stop: int) -> "Inferences":
        """The inferences from `start` up to `stop`, as views of these columns."""
        columns = {each.name: getattr(self, each.name)[start:stop] for each in fields(self)[1:-1]}
        errors = {i - start: name for i, name in self.errors.items() if start <= i < stop}
        return Inferences(self.plan, **columns, errors=errors)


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
