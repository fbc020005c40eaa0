"""Complete records of single inferences: the slowest, and some ordinary ones to compare with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import ConfigurationError
from ...pipe.model import NOT_MEASURED, Column, Fact, Inferences
from ...pipe.model.facts import CPU, WAIT, size_fact
from ...pipe.trace_ids import trace_ids
from .samples import Records
from .setups import Setup, SizedSetup, Source

MAX_KEPT = 64
_MIN_KEPT = 8
_MAX_LAYER_TIMES = 1 << 17


@dataclass(frozen=True, slots=True, eq=False)
class Timeline:
    """One inference, layer by layer. Unmeasured figures are negative."""

    shape: SizedSetup
    source: Source
    position: int
    time_ns: int
    warm_up: bool
    duration_ns: int
    facts: Mapping[Fact, int]
    """All that was measured of it, but the sizes in `shape`."""
    layer_start_ns: Column
    """Each layer's start, relative to the start of the inference."""
    layer_ns: Column
    layer_calls: Column | None
    """None stands for once each."""
    trace_id: str
    error: str | None

    @property
    def wait_ns(self) -> int:
        return self.facts.get(WAIT, NOT_MEASURED)

    @property
    def cpu_ns(self) -> int:
        return self.facts.get(CPU, NOT_MEASURED)

    @property
    def latency_ns(self) -> int:
        """The time that the caller saw: the wait plus the duration."""
        return self.duration_ns + max(self.wait_ns, 0)


@dataclass(frozen=True, slots=True, eq=False)
class PositionedRuns:
    """Runs of one plan, with their positions in the network's history."""

    runs: Inferences
    records: Records
    setup: Setup
    source: Source
    timed: NDArray[np.bool_]
    """Which runs succeeded and have layer times."""

    def timeline(self, index: int) -> Timeline:
        runs, record = self.runs, self.records[index]
        facts = {fact: int(column[index]) for fact, column in runs.all_facts.items()}
        sizes = tuple(facts.pop(size_fact(s), NOT_MEASURED) for s in self.setup.symbols)
        return Timeline(
            shape=SizedSetup(self.setup, sizes),
            source=self.source,
            position=int(record["position"]),
            time_ns=int(record["time_ns"]),
            warm_up=bool(record["warm_up"]),
            duration_ns=int(record["duration_ns"]),
            facts={fact: value for fact, value in facts.items() if value >= 0},
            layer_start_ns=runs.layer_start_ns[index] - runs.start_ns[index],
            layer_ns=runs.layer_ns[index].copy(),
            layer_calls=None if runs.layer_calls is None else runs.layer_calls[index].copy(),
            trace_id=trace_ids(self.source.process, runs, slice(index, index + 1)).tobytes().hex(),
            error=runs.errors.get(index),
        )


@dataclass(frozen=True, slots=True)
class InferenceQuery:
    """Selects inferences by trace id or by number."""

    trace_id: str | None = None
    position: int | None = None

    @classmethod
    def parse(cls, text: str) -> "InferenceQuery":
        """Parse a trace id in hex, bare or in a `traceparent` header, or an inference's number."""
        text = text.strip().lower()
        if found := re.fullmatch(r"(?:00-)?([0-9a-f]{32})(?:-[0-9a-f]{16}-[0-9a-f]{2})?", text):
            return cls(trace_id=found[1])
        if found := re.fullmatch(r"#?([0-9][0-9,]{0,14})", text):
            return cls(position=int(found[1].replace(",", "")))
        if re.fullmatch(r"[0-9a-f]{16,31}", text):  # some viewers drop leading zeros
            return cls(trace_id=text.zfill(32))
        raise ConfigurationError(
            f"{text[:80]!r} is neither a trace id (32 hex digits) nor an inference's number"
        )

    def matches(self, timeline: Timeline) -> bool:
        return self.trace_id == timeline.trace_id or self.position == timeline.position

    def find_in(self, positioned: PositionedRuns) -> list[Timeline]:
        """Return the timelines of the runs that match, at most `MAX_KEPT`."""
        if self.trace_id is None:
            found = positioned.records["position"] == self.position
        else:
            wanted = np.frombuffer(bytes.fromhex(self.trace_id), np.uint8)
            found = (trace_ids(positioned.source.process, positioned.runs) == wanted).all(axis=1)
        return [positioned.timeline(index) for index in np.flatnonzero(found)[:MAX_KEPT].tolist()]


class Timelines:
    """Keeps the slowest inferences overall, and the slowest and an ordinary one of each period.

    Periods are equal parts of the history. They keep one bad hour from displacing later outliers.
    """

    def __init__(self) -> None:
        self._slowest: list[Timeline] = []
        self._worst: dict[int, Timeline] = {}
        self._ordinary: dict[int, Timeline] = {}
        self._period_length = 1

    def add(self, positioned: PositionedRuns) -> None:
        runs, positions = positioned.runs, positioned.records["position"]
        kept = min(max(_MAX_LAYER_TIMES // max(len(positioned.setup.rows), 1), _MIN_KEPT), MAX_KEPT)
        latency_ns = runs.duration_ns + np.maximum(runs.wait_ns, 0)
        threshold_ns = self._slowest[kept - 1].latency_ns if len(self._slowest) >= kept else -1
        (above,) = np.nonzero(latency_ns > threshold_ns)
        slowest = above[np.argsort(latency_ns[above])[-kept:]]
        if len(slowest) or len(self._slowest) > kept:
            self._slowest += map(positioned.timeline, slowest.tolist())
            self._slowest = sorted(self._slowest, key=lambda t: -t.latency_ns)[:kept]

        while positions.max() >= kept * self._period_length:
            self._period_length *= 2
            by_latency = sorted(self._worst.items(), key=lambda item: item[1].latency_ns)
            self._worst = {period // 2: timeline for period, timeline in by_latency}
            self._ordinary = {period // 2: timeline for period, timeline in self._ordinary.items()}
        (steady,) = np.nonzero(~positioned.records["warm_up"] & positioned.timed)
        periods = positions[steady] // self._period_length
        for period in np.unique(periods).tolist():
            mine = steady[periods == period]
            worst = int(mine[latency_ns[mine].argmax()])
            if period not in self._worst or latency_ns[worst] > self._worst[period].latency_ns:
                self._worst[period] = positioned.timeline(worst)
            if period not in self._ordinary:
                middle = np.argpartition(latency_ns[mine], len(mine) // 2)[len(mine) // 2]
                self._ordinary[period] = positioned.timeline(int(mine[middle]))

    def kept(self) -> tuple[Timeline, ...]:
        """Return all kept timelines, the slowest first."""
        return slowest_first([*self._slowest, *self._worst.values(), *self._ordinary.values()])


def slowest_first(timelines: list[Timeline]) -> tuple[Timeline, ...]:
    """Return the timelines without duplicates, the slowest first."""
    once = {(id(t.source), t.position): t for t in timelines}
    return tuple(sorted(once.values(), key=lambda t: -t.latency_ns))
