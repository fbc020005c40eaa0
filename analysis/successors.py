"""Compares a network with the one that it replaced, as when `v2.onnx` takes over from `v1.onnx`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .causes import diagnose
from .change import Change
from .explain import COMPARED_SAMPLES, RESTART_CAUTION
from .findings import Finding
from .history.epochs import split_by_epoch, split_by_replica
from .history.network_state import NetworkHistory
from .history.samples import Samples
from .onsets import with_onset
from .statistics.change_points import MIN_SERIES

_SHARED_LAYERS = 0.8
"""Two networks are versions of one model if this share of each one's layers is in the other."""
_OVERLAP = 0.25
"""In a rolling update, both versions may run for this share of the shorter one's time."""


def explain_successors(networks: Sequence[NetworkHistory]) -> Iterator[Finding]:
    """Yield the costs of each network that took over from another version of the same model."""
    judged = [x for x in networks if len(x.samples) and len(x.calls) >= MIN_SERIES]
    spans = {x.name: _span(x.calls) for x in judged}
    layers = {x.name: {(row.name, row.op) for row in x.samples.setup.rows} for x in judged}

    def took_over(old: NetworkHistory, new: NetworkHistory) -> bool:
        (old_start, old_end), (new_start, new_end) = spans[old.name], spans[new.name]
        overlap_ns = _OVERLAP * min(old_end - old_start, new_end - new_start)
        sides = layers[old.name], layers[new.name]
        sources = old.calls.source_at(-1), new.calls.source_at(0)
        return (
            old_start < new_start
            and old_end - new_start <= overlap_ns
            and all(source.wall_clock for source in sources)
            and sources[0].process.service == sources[1].process.service
            and len(sides[0] & sides[1]) >= _SHARED_LAYERS * max(map(len, sides))
        )

    for new in judged:
        if earlier := [old for old in judged if took_over(old, new)]:
            yield from _compare(max(earlier, key=lambda old: spans[old.name][1]), new)


def _compare(old: NetworkHistory, new: NetworkHistory) -> Iterator[Finding]:
    last, first = _epochs(old)[-1], _epochs(new)[0]
    before, after = last.steady()[-COMPARED_SAMPLES:], first.steady()[:COMPARED_SAMPLES]
    for finding in diagnose(Change(before, after, RESTART_CAUTION)):
        if finding.delta_ns > 0:
            evidence = (*finding.evidence, f"{new.name} took over from {old.name}, the baseline.")
            compared = replace(finding, network=new.name, evidence=evidence)
            yield with_onset(compared, first, 0, earlier=first.source_at(0))


def _epochs(network: NetworkHistory) -> list[Samples]:
    return split_by_epoch(max(split_by_replica(network.calls), key=len))


def _span(calls: Samples) -> tuple[int, int]:
    time_ns = calls.column("time_ns")
    return int(np.min(time_ns)), int(np.max(time_ns))
