"""Searches a network's history for regressions, and gives each its cause and its onset.

Each new epoch is compared with the one before it. Within an epoch, the two sides of each signal's
change point are compared. Either way, the table of causes judges the difference.
"""

from collections.abc import Iterable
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
from .statistics.change_points import MIN_SERIES, ChangePoint

RESTART_CAUTION = 1.3
"""Multiplies thresholds across a restart: another memory layout changes single layers' times."""
_MAX_EPOCHS = 32
_NOT_FROM_ANY_SIGNAL = Cause.INPUT_SHAPE, Cause.MODEL_CHANGED, Cause.CONFIG_CHANGED
COMPARED_SAMPLES = 1024
_NEAR = 1 / 6
"""Onsets that lie within this share of an epoch may be of the same change."""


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
            # Compare only the epoch's start, or a later change would be dated to it.
            onset = min((f.onset_inference or 0 for f in own), default=np.inf)
            start = epoch[: max(int((epoch.column("position") < onset).sum()), MIN_SERIES)]
            before, after = (
                earlier.steady()[-COMPARED_SAMPLES:],
                start.steady()[:COMPARED_SAMPLES],
            )
            change = Change(before, after, RESTART_CAUTION)
            findings = [_ended_by(finding, change, epoch) for finding in findings]
            findings += [with_onset(f, epoch, 0, earlier.source_at(-1)) for f in diagnose(change)]
        findings += own
    return findings


def _ended_by(finding: Finding, change: Change, epoch: Samples) -> Finding:
    """Return the finding, as ended if the new epoch wins most of its cost back."""
    is_over = change.left_ns([]) < -finding.delta_ns / 2 or finding.delta_ns <= 0
    return with_end(finding, epoch, 0) if is_over and finding.ended_inference is None else finding


def _explain_epoch(epoch: Samples) -> list[Finding]:
    """Return the findings within one epoch.

    A cause that has a signal of its own is dated by that. Any other is dated by whichever change
    point of the whole call gives it the highest cost.
    """
    found: dict[tuple[Cause, str | None], Finding] = {}
    general: list[tuple[Finding, list[Finding]]] = []
    for signal in signals(epoch) if len(epoch) >= MIN_SERIES else ():
        for point in signal.change_points():
            if (Cause.LAYER_SLOWER, signal.layer) in found:
                break
            diagnosis = _diagnose_at(epoch, signal, point)
            for finding in diagnosis:
                if signal.causes is None:
                    general += [(finding, diagnosis)] * (finding.cause not in _NOT_FROM_ANY_SIGNAL)
                elif finding.cause in signal.causes and finding.layer in (None, signal.layer):
                    found.setdefault(_key(finding), finding)
    general.sort(key=lambda entry: _precedence(entry[0]))
    reach = float(np.ptp(epoch.column("position"))) * _NEAR
    for finding, diagnosis in general:
        elsewhere = (f for key, f in found.items() if key not in map(_key, diagnosis))
        if not _is_remainder(finding) or not _account_for(elsewhere, finding, reach):
            found.setdefault(_key(finding), finding)
    return list(found.values())


def _diagnose_at(epoch: Samples, signal: Signal, point: ChangePoint) -> list[Finding]:
    before, after = (_in_epoch(epoch, signal.samples, x) for x in (point.before, point.after))
    build = None if signal.layer is None else signal.samples.setup.build
    findings = diagnose(Change(before, after, point.caution, build))
    return [with_change_point(finding, signal.samples, point) for finding in findings]


def _key(finding: Finding) -> tuple[Cause, str | None]:
    return finding.cause, finding.layer


def _is_remainder(finding: Finding) -> bool:
    """Whether a finding is only a remainder: time that no cause had evidence for."""
    is_inferred = finding.cause is Cause.CPU_CONTENTION and finding.kind is None
    return is_inferred or finding.cause is Cause.UNEXPLAINED


def _precedence(finding: Finding) -> tuple[bool, bool, int]:
    """Sort key among duplicates. The costliest comes first, as a wrong onset dilutes a cost."""
    return _is_remainder(finding), finding.ended_inference is not None, -finding.delta_ns


def _account_for(others: Iterable[Finding], rest: Finding, reach: float) -> bool:
    """Whether findings of other comparisons, with about the same onset, explain most of `rest`."""
    onset = rest.onset_inference or 0
    near = (other for other in others if abs((other.onset_inference or 0) - onset) <= reach)
    return sum(other.delta_ns for other in near) > rest.delta_ns / 2


def _in_epoch(epoch: Samples, samples: Samples, side: slice) -> Samples:
    """Return the range of the epoch that a range of some of its samples spans."""
    index = epoch.column("index")
    first, last = (int(np.argmax(index == i)) for i in samples.column("index")[side][[0, -1]])
    return epoch[first : last + 1]
