"""Detects `Cause.LOCK_WAIT`: callers queue for their turn at the network."""

from collections.abc import Iterator, Sequence

from ...pipe.model.facts import WAIT
from ...text import duration
from ..change import Change
from ..findings import Cause, Finding

ADVICE = "Give each calling thread a working-memory handle of its own, or run more processes."


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report the rise in waiting, beyond what slower calls bring to a queue of the same length."""
    old_ns, new_ns = (window.call_ns.mean() for window in (change.before, change.after))
    added_ns = change.added(lambda window: window.mean(WAIT), new_ns / max(old_ns, 1))
    if change.matters(added_ns):
        waits = [duration(window.calls.mean(WAIT)) for window in (change.before, change.after)]
        yield Finding(
            Cause.LOCK_WAIT,
            round(added_ns),
            f"Callers wait for their turn at the network, {waits[1]} on average, "
            f"up from {waits[0]}.",
            (f"Once started, an inference takes {duration(new_ns)}; it took {duration(old_ns)}.",),
            advice=ADVICE,
        )
