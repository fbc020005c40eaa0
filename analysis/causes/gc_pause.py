"""Detects `Cause.GC_PAUSE`: Python's garbage collector holds up inferences, from any thread."""

from collections.abc import Iterator, Sequence

from ...pipe.model.facts import GC, RESUME
from ...text import duration
from ..change import Change
from ..findings import Cause, Finding

ADVICE = "Call `gc.freeze()` once everything is loaded, so that collections skip those objects."


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report a rise in collection during calls, as far as the latency rose with it.

    A collection on another thread costs nothing while native code runs, so the rest is not counted.
    """
    collecting_ns = change.added(lambda window: window.mean(GC))
    tail_ns = change.tail.added_ns if change.tail else 0
    added_ns = min(collecting_ns, max(change.left_ns(found), tail_ns))
    if not change.matters(added_ns):
        return
    old, new = change.before.calls, change.after.calls
    evidence = [f"The longest in one sampled call took {duration(new.fact(GC).max())}."]
    if new.mean(RESUME) > added_ns / 2:
        evidence.append("Calls wait for the GIL meanwhile, so it runs on another thread.")
    yield Finding(
        Cause.GC_PAUSE,
        round(added_ns),
        f"Python collects garbage for {duration(new.mean(GC))} of a mean call, "
        f"up from {duration(old.mean(GC))}.",
        tuple(evidence),
        advice=ADVICE,
    )
