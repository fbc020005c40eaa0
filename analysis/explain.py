"""Searches a network's history for regressions, and gives each its cause and its onset.

Each new epoch is compared with the one before it. Within an epoch, the two sides of each signal's
change point are compared. Either way, the table of causes judges the difference.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from .causes import diagnose
from .change import Change
from .findings import Cause, Finding
from .history.epochs import split_by_epoch, split_by_replica
from .history.network_state import NetworkHistory
from .history.samples import Samples
from .onsets import with_change_point, with_end, with_onset
from .signals import Signal, signals
from .statistics.change_points import MIN_SERIES, ChangePoint, find_rises, refined

RESTART_CAUTION = 1.3
"""Another process has its memory laid out otherwise, which moves single layers."""
_MAX_EPOCHS = 32
_NOT_FROM_ANY_SIGNAL = Cause.INPUT_SHAPE, Cause.MODEL_CHANGED, Cause.CONFIG_CHANGED
_COMPARED_SAMPLES = 1024


def explain(history: NetworkHistory) -> list[Finding]:
    """Return the findings of one network; none if nothing changed.

    Replicas that ran side by side are searched apart, and a change that they share is one finding.
    """
    replicas = split_by_replica(history.calls)
    found: dict[tuple[object, ...], dict[int, list[Finding]]] = {}
    for number, replica in enumerate(replicas):
        for finding in _explain_replica(replica):
            key = finding.cause, finding.layer, finding.backend, finding.service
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


def _explain_replica(replica: Samples) -> list[Finding]:
    epochs = split_by_epoch(replica)[-_MAX_EPOCHS:]
    findings = _explain_epoch(epochs[0].steady())
    for earlier, epoch in pairwise(epochs):
        own = _explain_epoch(epoch.steady())
        if earlier.source_at(-1) is not epoch.source_at(0) or len(earlier) >= MIN_SERIES:
            # What began later within the epoch must not be laid to its start.
            onset = min((f.onset_inference or 0 for f in own), default=np.inf)
            start = epoch[: max(int((epoch.column("position") < onset).sum()), MIN_SERIES)]
            before, after = (
                earlier.steady()[-_COMPARED_SAMPLES:],
                start.steady()[:_COMPARED_SAMPLES],
            )
            change = Change(before, after, RESTART_CAUTION)
            findings = [_ended_by(finding, change, epoch) for finding in findings]
            findings += [with_onset(f, epoch, 0, earlier.source_at(-1)) for f in diagnose(change)]
        findings += own
    return findings


def _ended_by(finding: Finding, change: Change, epoch: Samples) -> Finding:
    """Return the finding, as ended if the new epoch wins most of its cost back."""
    mended = change.left_ns([]) < -finding.delta_ns / 2 or finding.delta_ns <= 0
    return with_end(finding, epoch, 0) if mended and finding.ended_inference is None else finding


def _explain_epoch(epoch: Samples) -> list[Finding]:
    """Return each finding as its own signal dates it, or else from where it costs the most."""
    found: dict[tuple[Cause, str | None], Finding] = {}
    general: list[Finding] = []
    for signal, point in _change_points(epoch):
        if (Cause.LAYER_SLOWER, signal.layer) in found:
            continue
        before, after = (_in_epoch(epoch, signal.samples, x) for x in (point.before, point.after))
        build = None if signal.layer is None else signal.samples.setup.build
        for finding in diagnose(Change(before, after, point.caution, build)):
            dated = with_change_point(finding, signal.samples, point)
            if signal.causes is None:
                general += [dated] * (finding.cause not in _NOT_FROM_ANY_SIGNAL)
            elif finding.cause in signal.causes and finding.layer in (None, signal.layer):
                found.setdefault((finding.cause, finding.layer), dated)
    for finding in sorted(general, key=lambda f: (f.ended_inference is not None, -f.delta_ns)):
        found.setdefault((finding.cause, finding.layer), finding)
    return [f for f in found.values() if not _is_accounted_for(f, found.values(), epoch)]


def _is_accounted_for(finding: Finding, others: Iterable[Finding], epoch: Samples) -> bool:
    """Whether a rest is `unexplained` only in its own comparison, and others found most of it."""
    if finding.cause is not Cause.UNEXPLAINED:
        return False
    onset, reach = finding.onset_inference or 0, np.ptp(epoch.column("position")) / 8
    near = (f for f in others if f is not finding and abs((f.onset_inference or 0) - onset) < reach)
    return sum(f.delta_ns for f in near if f.layer) > finding.delta_ns / 2


def _change_points(epoch: Samples) -> Iterator[tuple[Signal, ChangePoint]]:
    for signal in signals(epoch) if len(epoch) >= MIN_SERIES else ():
        for point in find_rises(len(signal.samples), signal.levels, signal.threshold, signal.trend):
            yield signal, refined(point, signal.values)


def _in_epoch(epoch: Samples, samples: Samples, side: slice) -> Samples:
    """Return the range of the epoch that a range of some of its samples spans."""
    index = epoch.column("index")
    first, last = (int(np.argmax(index == i)) for i in samples.column("index")[side][[0, -1]])
    return epoch[first : last + 1]
