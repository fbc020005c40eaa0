"""Detects `Cause.CPU_CONTENTION`: the thread is kept from running, and by what."""

from collections.abc import Iterator, Sequence

from ...pipe.model import facts
from ...text import duration
from ..change import Change, claimed_ns
from ..findings import Cause, Finding, from_to

MIN_SHARE = 0.15
"""The smallest cost that is reported, as a share of an inference."""
_CROWDED = 1.25
"""If preemption stretches the caller's work by so much, its worker threads meet it too."""

ADVICE = {
    "neighbour": "Find the busy process with `htop`, and move it or this one to other cores.",
    "quota": "Raise the CPU limit, or use no more threads than the limit has cores.",
    "gil": "Move the busy Python thread to another process; `py-spy dump` shows which it is.",
    "affinity": "Widen the affinity mask again, or use no more threads than it has cores.",
    "steal": "Move to a machine with dedicated cores, or one that has not run out of CPU credits.",
    None: "Look for a busy process on the same core, a CPU quota, or a busy Python thread.",
}
_HEADLINES = {
    "neighbour": "Something else is using the CPU",
    "quota": "The process has run into its CPU quota",
    "gil": "Another Python thread holds the GIL",
    "affinity": "The thread may use fewer processors",
    "steal": "The hypervisor is withholding the processor",
    None: "Something else is using the CPU",
}
_MEASURES = {
    facts.RUN_QUEUE: "in the run queue",
    facts.THROTTLED: "throttled",
    facts.STEAL: "stolen by the hypervisor",
    facts.RESUME: "waiting for the GIL",
}


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report preemption, waits that no layer accounts for, and a smaller affinity mask."""
    before, after = change.before, change.after
    if after.threads > before.threads:
        return  # its own new threads compete with it, which `config_changed` reports
    blocked_ns = change.added_blocking(lambda window: window.blocked_ns)
    blocked_ns = max(blocked_ns - change.slower_layers.waiting_ns, 0)
    paused_ns = claimed_ns(found, Cause.GC_PAUSE, Cause.MEMORY_PRESSURE)
    collecting_ns = after.calls.mean(facts.GC) - before.calls.mean(facts.GC)
    blocked_ns = max(blocked_ns - max(paused_ns, collecting_ns), 0)
    added_ns = measured_ns = change.preemption_ns + blocked_ns
    left_ns = change.left_ns(found) - change.slower_layers.loss_ns
    is_crowded = after.stretch > _CROWDED and change.added(lambda w: w.run_ns, change.growth)

    narrower = (after.allowed_cpus or 0) < (before.allowed_cpus or 0) and after.allowed_cpus
    if narrower and (before.threads > narrower or measured_ns):
        added_ns = max(added_ns, change.left_ns(found))
    elif after.threads > 1 and (measured_ns > left_ns / 10 or is_crowded):
        added_ns = max(added_ns, left_ns)  # the rest is the wait for preempted worker threads
    if claimed_ns(found, Cause.GC_PAUSE):  # the collecting thread may have taken the core
        added_ns = min(added_ns, left_ns)
    if not change.matters(added_ns, MIN_SHARE):
        return

    kind = "affinity" if narrower else _kind(change, measured_ns or added_ns, blocked_ns)
    old, new = (w.off_cpu_ns.mean() / max(w.run_ns.mean(), 1) for w in (before, after))
    detail = f"the thread is off the CPU for {new:.0%} of the time, against {old:.0%} before"
    if narrower:
        detail = f"{after.allowed_cpus:g}, down from {before.allowed_cpus:g}"
    elif not new:
        detail = f"the thread is ready but not running for {1 - 1 / after.stretch:.0%} of the time"
    yield Finding(
        Cause.CPU_CONTENTION,
        round(added_ns),
        f"{_HEADLINES[kind]}: {detail}, which costs {duration(added_ns)} an inference.",
        tuple(_evidence(change)),
        advice=ADVICE[kind],
        kind=kind,
    )


def _kind(change: Change, added_ns: float, blocked_ns: float) -> str | None:
    """Return the most specific kind that the facts show to account for a third of the loss."""

    def rise_ns(fact: facts.Fact) -> float:
        return change.after.calls.mean(fact) - change.before.calls.mean(fact)

    for kind, fact in ("quota", facts.THROTTLED), ("gil", facts.RESUME), ("steal", facts.STEAL):
        if rise_ns(fact) > added_ns / 3:
            return kind
    if not change.after.has(facts.RUN_QUEUE):
        return None
    # A wait that is spread over the layers, or lies outside them, is Python's wait for the GIL.
    return "gil" if blocked_ns > added_ns / 3 or _yields_to_a_thread(change) else "neighbour"


def _yields_to_a_thread(change: Change) -> bool:
    """Whether most calls now give up the processor, as they do for the GIL and not for a neighbour.

    If the thread that holds the GIL shares their core, their wait shows as time in the run queue.
    """
    if change.after.threads > 1 or change.slower_layers.found:
        return False
    old, new = (w.calls.mean(facts.VOLUNTARY_SWITCHES) for w in (change.before, change.after))
    longer = change.after.call_ns.mean() / max(change.before.call_ns.mean(), 1)
    return bool(new > max(0.5, 3 * old * longer))


def _evidence(change: Change) -> Iterator[str]:
    before, after = change.before, change.after
    yield (
        f"A mean run went {from_to(before.run_ns.mean(), after.run_ns.mean())}, "
        f"and its working time {from_to(before.working_ns.mean(), after.working_ns.mean())}."
    )
    for fact, words in _MEASURES.items():
        old_ns, new_ns = before.calls.mean(fact), after.calls.mean(fact)
        if new_ns - old_ns > after.run_ns.mean() / 100:
            yield f"Its time {words} went {from_to(old_ns, new_ns)}."
    if after.has(facts.VOLUNTARY_SWITCHES):
        lost, given = (
            [f"{window.calls.mean(fact):.2f}" for window in (after, before)]
            for fact in (facts.INVOLUNTARY_SWITCHES, facts.VOLUNTARY_SWITCHES)
        )
        yield (
            f"In each, the thread loses its processor {lost[0]} times and gives it up {given[0]} "
            f"times, against {lost[1]} and {given[1]} before."
        )
