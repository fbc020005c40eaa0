"""Detects `Cause.REPLANNING`: plans are made again and again."""

from collections.abc import Iterator, Sequence

from ...pipe.model.facts import COMPILING, PLANNING
from ...text import counted, duration
from ..change import Change
from ..findings import Cause, Finding

ADVICE = "Pad the inputs to a few sizes, so that their plans all stay in the cache."


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report a lasting rise in planning. A new shape's single plan is only an outlier."""
    added_ns = change.added(lambda window: window.mean(PLANNING))
    # New shapes come in clusters, so a steady traffic's planning swings by a good part.
    if not change.matters(added_ns) or added_ns < change.before.calls.mean(PLANNING):
        return
    old, new = change.before.calls, change.after.calls
    shares = [(calls.fact(PLANNING) > 0).mean() for calls in (old, new)]
    evidence = [
        f"Planning takes {duration(new.mean(PLANNING))} of a mean call, "
        f"up from {duration(old.mean(PLANNING))}.",
        f"The sampled calls have {counted(len(new.shape_ids()), 'input shape')}, "
        f"and had {len(old.shape_ids()):,}.",
    ]
    if compiling_ns := new.mean(COMPILING):
        evidence.append(f"Of that planning, {duration(compiling_ns)} is compiling.")
    yield Finding(
        Cause.REPLANNING,
        round(added_ns),
        f"{shares[1]:.0%} of calls now make a plan first, up from {shares[0]:.0%}, "
        f"which costs {duration(added_ns)} an inference.",
        tuple(evidence),
        advice=ADVICE,
    )
