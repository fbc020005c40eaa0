"""The JSON of `layertap explain`: findings, constant costs, and single inferences."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .explain import explain
from .findings import Finding, ranked
from .history.samples import Samples
from .history.sink import NetworkHistory, Snapshot
from .history.timelines import Timeline
from .persistent_overheads import persistent_overheads
from .statistics.change_points import MIN_SERIES

_OUTLIER_FACTOR = 1.5
"""An inference is an outlier if it took this many times the median for its setup."""


def explanation(snapshot: Snapshot) -> dict[str, Any]:
    """Return the JSON of `layertap explain` for all networks of a snapshot."""
    findings: list[Finding] = []
    constant: list[Finding] = []
    networks = []
    for network in snapshot.networks:
        found = explain(network)
        findings += found
        constant += persistent_overheads(network, found)
        slow = (t for t in network.timelines if not t.warm_up)
        networks.append(
            {
                "name": network.name,
                "inferences": network.statistics.inferences,
                "too_few": len(network.samples.steady()) < MIN_SERIES,
                "outliers": [
                    {key: value for key, value in timeline.items() if key != "layers"}
                    for timeline in describe(network, slow)
                    if timeline["latency_ns"] > _OUTLIER_FACTOR * (timeline["usual_ns"] or np.inf)
                ],
            }
        )
    return {
        "findings": ranked(findings),
        "standing": ranked(constant),
        "networks": networks,
        "dropped_inferences": sum(snapshot.dropped.values()),
    }


def found_inferences(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Return, as JSON, the inferences that matched the snapshot's `InferenceQuery`."""
    return [found for network in snapshot.networks for found in describe(network, network.found)]


def describe(network: NetworkHistory, timelines: Iterable[Timeline]) -> Iterator[dict[str, Any]]:
    """Yield each timeline as JSON, with the medians of its setup. Unmeasured values are null."""
    samples = network.samples.steady()
    medians_by_setup: dict[int, list[int | None]] = {}
    for timeline in timelines:
        setup, process = timeline.setup, timeline.source.process
        if id(setup) not in medians_by_setup:
            peers = samples.run_with(setup)
            medians_by_setup[id(setup)] = (
                _usual_ns(peers) if len(peers) else [None] * (len(setup.rows) + 1)
            )
        *usual_ns, whole_ns = medians_by_setup[id(setup)]
        times = timeline.layer_start_ns.tolist(), timeline.layer_ns.tolist(), usual_ns
        layers = [
            {
                "name": row.name,
                "op": row.op,
                "backend": row.backend,
                "start_ns": start_ns,
                "duration_ns": ns,
                "usual_ns": usual,
            }
            for row, start_ns, ns, usual in zip(setup.rows, *times, strict=True)
            if ns >= 0
        ]
        yield {
            "network": network.name,
            "inference": timeline.position,
            "trace_id": timeline.trace_id,
            "unix_ns": timeline.time_ns if timeline.source.wall_clock else None,
            "process": f"{process.name} ({process.pid})",
            "shape": setup.shape_text,
            "warm_up": timeline.warm_up,
            "error": timeline.error,
            "latency_ns": timeline.latency_ns,
            "usual_ns": whole_ns,
            "wait_ns": timeline.wait_ns if timeline.wait_ns >= 0 else None,
            "cpu_ns": timeline.cpu_ns if timeline.cpu_ns >= 0 else None,
            "held_up_in": _held_up_in(timeline, layers, whole_ns),
            "layers": layers,
        }


def _usual_ns(peers: Samples) -> list[int | None]:
    """Return each row's median time, followed by that of the whole inference."""
    return [*map(round, np.median(peers.layer_ns(), axis=0).tolist()), round(peers.median_ns())]


def _held_up_in(
    timeline: Timeline, layers: list[dict[str, Any]], usual_ns: int | None
) -> str | None:
    """Return the layer that took most of an outlier's extra time, if there is one."""
    if usual_ns is None or not layers or timeline.latency_ns < _OUTLIER_FACTOR * usual_ns:
        return None
    worst = max(layers, key=lambda layer: layer["duration_ns"] - layer["usual_ns"])
    most = worst["duration_ns"] - worst["usual_ns"] > (timeline.latency_ns - usual_ns) / 2
    return str(worst["name"]) if most else None
