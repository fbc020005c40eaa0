"""Dates a finding: the inference and the time at which it began, and what else changed then."""

from collections.abc import Iterator
from dataclasses import replace

from .findings import Cause, Finding
from .history.samples import Floats, Samples
from .history.setups import Source
from .statistics.change_points import ChangePoint, refine_onset


def with_change_point(
    finding: Finding, samples: Samples, change: ChangePoint, series: Floats
) -> Finding:
    """Return the finding with the onset, and the end if any, of a change point in `series`."""
    if change.ended is not None:
        finding = replace(finding, ended_inference=int(samples.column("position")[change.ended]))
    return with_onset(finding, samples, refine_onset(change, series))


def with_onset(finding: Finding, samples: Samples, onset: int) -> Finding:
    """Return the finding dated at sample `onset`, with any reload or new version as evidence."""
    old, new = samples.source_at(max(onset - 1, 0)), samples.source_at(onset)
    evidence = finding.evidence
    if old is not new and finding.cause != Cause.MODEL_CHANGED:
        evidence += ("It began when the network was loaded anew.",)
    return replace(
        finding,
        service=new.process.service,
        evidence=(*evidence, *version_changes(old, new)),
        onset_inference=int(samples.column("position")[onset]),
        onset_unix_ns=int(samples.column("time_ns")[onset]) if new.wall_clock else None,
    )


def version_changes(before: Source, after: Source) -> Iterator[str]:
    """Yield a sentence for each difference in host, software or library version."""
    old, new = (
        {"host": s.process.host, "software": s.process.software, **dict(s.process.versions)}
        for s in (before, after)
    )
    for name in old:
        if name in new and old[name] != new[name]:
            yield f"The {name} changed as well, from {old[name]} to {new[name]}."
