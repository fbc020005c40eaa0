"""Single inferences as JSON: their rows, parts and facts, beside what is usual for their shape."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..pipe.model.facts import OVERHEAD, SAMPLED
from ..pipe.statistics.attribution import OTHER, OVERHEAD_PARTS, split_calls
from .history.network_state import NetworkHistory
from .history.samples import Floats, Samples
from .history.setups import SizedSetup
from .history.timelines import Timeline

OUTLIER_FACTOR = 1.5
"""An inference is an outlier if it took this many times the median for its shape."""


@dataclass(frozen=True, slots=True)
class _Usual:
    """The median times of one shape; None if it has no sample."""

    whole_ns: int | None
    layer_ns: list[Any]
    overhead_ns: Mapping[str, int | None]

    @classmethod
    def of(cls, shape: SizedSetup, sampled: bool, calls: Samples) -> "_Usual":
        """Take the medians. Sampling slows a call, so `whole_ns` is of calls `sampled` alike."""
        peers = calls.run_with(shape)
        alike = peers[peers.slowed_by_sampling() == sampled] or peers
        whole_ns = round(np.median(alike.column("duration_ns"))) if len(alike) else None
        if not len(timed := peers[~peers.column("untimed")]):
            return cls(whole_ns, [None] * len(shape.setup.rows), dict.fromkeys(OVERHEAD_PARTS))
        parts = overhead_of(timed)
        return cls(
            whole_ns,
            list(map(round, np.median(timed.layer_ns(), axis=0).tolist())),
            {p: round(np.median(parts[p])) if p in parts else None for p in OVERHEAD_PARTS},
        )


def overhead_of(samples: Samples) -> dict[str, Floats]:
    """Return each sample's time in each measured part outside layers. They must share a build."""
    facts = {fact: samples.fact(fact) for fact in OVERHEAD.values()}
    parts, left_ns = split_calls(samples.column("duration_ns"), facts)
    other_ns = (left_ns - samples.layer_ns().sum(axis=1, dtype=float)).clip(0)
    return {name: ns.astype(float) for name, ns in parts.items()} | {OTHER: other_ns}


def describe(network: NetworkHistory, timelines: Iterable[Timeline]) -> Iterator[dict[str, Any]]:
    """Yield each timeline as JSON, with the medians of its shape. Unmeasured values are null."""
    calls = network.calls.steady()
    known: dict[tuple[SizedSetup, bool], _Usual] = {}
    for timeline in timelines:
        shape, process = timeline.shape, timeline.source.process
        sampled = timeline.facts.get(SAMPLED, 0) > 0
        if (usual := known.get((shape, sampled))) is None:
            usual = known[shape, sampled] = _Usual.of(shape, sampled, calls)
        layers, overhead_ns = _layers(timeline, usual), _overhead_ns(timeline)
        by_layer = ((x["name"], x["duration_ns"], x["usual_ns"]) for x in layers)
        by_part = ((part, ns, usual.overhead_ns[part]) for part, ns in overhead_ns.items())
        yield {
            "network": network.name,
            "inference": timeline.position,
            "trace_id": timeline.trace_id,
            "unix_ns": timeline.time_ns if timeline.source.wall_clock else None,
            "process": f"{process.name} ({process.pid})",
            "service": process.service,
            "shape": shape.shape_text,
            "sizes": {symbol: value for symbol, value in shape.sizes.items() if value >= 0},
            "warm_up": timeline.warm_up,
            "sampled": sampled,
            "error": timeline.error,
            "latency_ns": timeline.latency_ns,
            "usual_ns": usual.whole_ns,
            "wait_ns": timeline.wait_ns if timeline.wait_ns >= 0 else None,
            "cpu_ns": timeline.cpu_ns if timeline.cpu_ns >= 0 else None,
            "overhead_ns": overhead_ns,
            "usual_overhead_ns": usual.overhead_ns,
            "facts": {f.name: {"unit": f.unit, "value": n} for f, n in timeline.facts.items()},
            "held_up_in": _held_up_in(timeline, by_layer, usual.whole_ns),
            "held_up_in_part": _held_up_in(timeline, by_part, usual.whole_ns),
            "layers": layers,
        }


def _layers(timeline: Timeline, usual: _Usual) -> list[dict[str, Any]]:
    """Return the rows that ran and were timed."""
    rows = timeline.shape.setup.rows
    calls = [1] * len(rows) if timeline.layer_calls is None else timeline.layer_calls.tolist()
    times = timeline.layer_start_ns.tolist(), timeline.layer_ns.tolist(), usual.layer_ns
    return [
        {
            "name": row.name,
            "op": row.op,
            "backend": row.backend,
            "module": row.module,
            "parent": row.parent,
            "calls": count,
            "start_ns": start_ns,
            "duration_ns": ns,
            "usual_ns": usual_ns,
        }
        for row, count, start_ns, ns, usual_ns in zip(rows, calls, *times, strict=True)
        if ns >= 0 and count > 0
    ]


def _overhead_ns(timeline: Timeline) -> dict[str, int | None]:
    """Return the parts outside layers. `other` is known only if all rows ran and were timed."""
    facts = {fact: np.array([value]) for fact, value in timeline.facts.items()}
    parts, left_ns = split_calls(np.array([timeline.duration_ns]), facts)
    if (timeline.layer_ns >= 0).any() and not timeline.error:
        parts[OTHER] = (left_ns - timeline.layer_ns.clip(0).sum()).clip(0)
    return {part: int(parts[part][0]) if part in parts else None for part in OVERHEAD_PARTS}


def _held_up_in(
    timeline: Timeline, places: Iterable[tuple[str, int | None, int | None]], usual_ns: int | None
) -> str | None:
    """Of (name, time, usual time), return the name that took most of an outlier's extra time."""
    if usual_ns is None or timeline.latency_ns < OUTLIER_FACTOR * usual_ns:
        return None
    excess = (((ns or 0) - (usual or 0), name) for name, ns, usual in places)
    excess_ns, name = max(excess, key=lambda place: place[0], default=(0, ""))
    return name if excess_ns > (timeline.latency_ns - usual_ns) / 2 else None
