"""Dates a finding: the inference and the time at which it began and ended."""

from dataclasses import replace

from .findings import Cause, Finding
from .history.samples import Samples
from .history.setups import Source
from .statistics.change_points import ChangePoint


def with_change_point(finding: Finding, samples: Samples, change: ChangePoint) -> Finding:
    """Return the finding with the onset, and the end if any, of a change point."""
    if change.ended is not None:
        finding = with_end(finding, samples, change.ended)
    if change.gradual:
        summary = finding.summary.replace(" became ", " gradually became ", 1)
        finding = replace(finding, summary=summary)
    onset = change.onset
    return with_onset(finding, samples, onset, samples.source_at(max(onset - 1, 0)))


def with_onset(finding: Finding, samples: Samples, onset: int, earlier: Source) -> Finding:
    """Return the finding dated at sample `onset`. `earlier` ran the inference before it."""
    source, evidence = samples.source_at(onset), finding.evidence
    if earlier is not source and finding.cause not in (Cause.MODEL_CHANGED, Cause.CONFIG_CHANGED):
        evidence += ("It began when the network was loaded anew.",)
    if earlier.process.host != source.process.host:
        evidence += (
            f"The host changed as well, from {earlier.process.host} to {source.process.host}.",
        )
    position, unix_ns = _date(samples, onset)
    return replace(
        finding,
        evidence=evidence,
        service=source.process.service,
        onset_inference=position,
        onset_unix_ns=unix_ns,
    )


def with_end(finding: Finding, samples: Samples, end: int) -> Finding:
    """Return the finding as having ended at sample `end`."""
    position, unix_ns = _date(samples, end)
    return replace(finding, ended_inference=position, ended_unix_ns=unix_ns)


def _date(samples: Samples, index: int) -> tuple[int, int | None]:
    unix_ns = int(samples.column("time_ns")[index]) if samples.source_at(index).wall_clock else None
    return int(samples.column("position")[index]), unix_ns
