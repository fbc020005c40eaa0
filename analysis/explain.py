"""Searches a network's history for regressions, and gives each its cause and its onset."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .causes import cpu_contention, input_shape, layer_slower, lock_wait
from .findings import Finding
from .history.comparable_ranges import (
    normalise,
    split_by_replica,
    split_by_shapes,
    with_repeated_shapes,
)
from .history.network_state import NetworkHistory
from .history.samples import Samples
from .onsets import with_onset
from .run_comparison import compare
from .statistics.change_points import MIN_SERIES

_MAX_BUILDS = 32
_MIN_PART_SAMPLES = 4
_WELL_BEFORE = 0.8
"""A layer whose onset is below this share of the contention's onset slowed down on its own."""
_COMPARED_SAMPLES = 1024
"""Samples on each side of a change of build that are compared."""


def explain(history: NetworkHistory) -> list[Finding]:
    """Return the findings of one network; none if nothing changed.

    Replicas that ran side by side are searched apart, and a change that they share is one finding.
    """
    replicas = split_by_replica(history.samples)
    found: dict[tuple[object, ...], dict[int, list[Finding]]] = {}
    for number, replica in enumerate(replicas):
        for finding in _explain_replica(replica):
            key = finding.cause, finding.layer, finding.backend
            found.setdefault(key, {}).setdefault(number, []).append(finding)
    findings = []
    for by_replica in found.values():
        worst = max(by_replica, key=lambda number: max(f.delta_ns for f in by_replica[number]))
        where: tuple[str, ...] = ()
        if len(replicas) > 1:
            process = replicas[worst].source_at(-1).process
            where = (
                f"Seen in {len(by_replica)} of {len(replicas)} copies of the network that ran "
                f"side by side, and most in {process.name} ({process.pid}).",
            )
        for finding in by_replica[worst]:
            findings.append(
                replace(finding, network=history.name, evidence=finding.evidence + where)
            )
    return findings


def _explain_replica(replica: Samples) -> Iterator[Finding]:
    """Yield the findings of one replica: first between its builds, then within each build."""
    builds = replica.by_build()
    for build in builds[1:][-_MAX_BUILDS:]:
        yield from _explain_new_build(replica, build)
    for build in builds[-_MAX_BUILDS:]:
        parts = [part for part in split_by_shapes(build) if len(part.steady()) >= _MIN_PART_SAMPLES]
        yield from input_shape.scan_new_shapes(parts)
        for part in parts:
            yield from input_shape.scan_mix(part.steady())
        repeated = (with_repeated_shapes(part.steady()) for part in parts)
        normalised = [normalise(part) for part in repeated if len(part) >= MIN_SERIES]
        layers = [finding for scaled in normalised for finding in layer_slower.scan(scaled)]
        contention_or_wait = [
            *lock_wait.scan(build.steady()),
            *cpu_contention.scan(build.steady(), normalised, layers),
        ]
        yield from contention_or_wait
        # What began well before the contention or the waiting is no side effect of them.
        early = min((f.onset_inference or 0 for f in contention_or_wait), default=0) * _WELL_BEFORE
        yield from (f for f in layers if (f.onset_inference or 0) < early)
        if later := [f for f in layers if (f.onset_inference or 0) >= early]:
            yield from layer_slower.without_side_effects(
                later, contention_or_wait, build.setup.rows[0].name
            )


def _explain_new_build(replica: Samples, build: Samples) -> Iterator[Finding]:
    """Yield what a change of model or backends cost, against the build that ran just before."""
    onset = int(np.argmax(replica.column("setup") == build.column("setup")[0]))
    earlier = max(
        replica[:onset][-_COMPARED_SAMPLES:].by_build(), key=lambda b: b.column("time_ns")[-1]
    )
    same_source = earlier.column("source")[-1] == build.column("source")[0]
    repeats = len(earlier.shape_ids()) < len(earlier)
    if same_source and (earlier.column("warm_up").all() or not repeats):
        return  # traffic of mixed shapes has only just begun
    before, after = earlier.steady(), build[:_COMPARED_SAMPLES].steady()
    comparison = compare(before, after)
    found = comparison.findings()
    if comparison.resized_input:
        grown = input_shape.compare(before, after)
        grown = replace(grown, delta_ns=grown.delta_ns - sum(f.delta_ns for f in found))
        found += input_shape.if_costly(grown, before)
    for finding in found:
        yield with_onset(finding, replica, onset)
