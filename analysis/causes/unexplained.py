"""Reports `Cause.UNEXPLAINED`: the part of a slowdown for which no cause has evidence."""

from collections.abc import Iterator, Sequence

from ...pipe.model import facts
from ...text import duration, listed
from ..change import Change, claimed_ns
from ..findings import Cause, Finding
from ..history.samples import Floats
from ..window import Window
from . import cpu_contention, gpu_throttled

MIN_ALONE = 0.42
"""The smallest slowdown that is reported with no other finding. Shared machines drift by less."""
_MIN_REST = 0.25
"""The smallest rest that is reported beside other findings, as a share of them and of a call."""

_RULED_OUT = {
    Cause.GC_PAUSE: (facts.GC, "garbage collection"),
    Cause.REPLANNING: (facts.PLANNING, "planning"),
    Cause.INPUT_CONVERSION: (facts.INPUTS, "converting inputs"),
    Cause.LOCK_WAIT: (facts.WAIT, "waiting for a turn"),
    Cause.MEMORY_PRESSURE: (facts.MINOR_FAULTS, "page faults"),
    Cause.CPU_CONTENTION: (facts.RUN_QUEUE, "other users of the thread's processor"),
    Cause.INPUT_VALUES: (facts.ABNORMAL_VALUES, "abnormal input values"),
}


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report what is left of the slowdown, with what was ruled out.

    If the source measures no contention, as Arm NN does not, contention is the likeliest cause of
    a slowdown of all layers, and is reported with no `kind`.
    """
    left_ns = change.own_left_ns(found)
    others_ns, baseline_ns = claimed_ns(found), change.baseline_ns
    tail = change.tail if change.caution < 2 else None  # any machine has brief spells of stalls
    least_ns = MIN_ALONE * change.caution * max(baseline_ns, others_ns)
    if left_ns < others_ns:
        least_ns = _MIN_REST * max(baseline_ns, others_ns)
    if left_ns >= least_ns and change.added(_unpreempted_ns, change.growth):
        what = f"The whole network became {left_ns / baseline_ns:.0%} slower"
        if others_ns:
            what = f"Another {duration(left_ns)} an inference was lost"
    elif tail and others_ns + change.preemption_ns < tail.added_ns / 3:
        left_ns, what = tail.added_ns - others_ns, "Slow calls became more frequent"
    else:
        return

    means = [duration(window.latency_ns.mean()) for window in (change.before, change.after)]
    evidence = (
        f"The mean latency went from {means[0]} to {means[1]}.",
        *gpu_throttled.other_tenants(change),
        *_ruled_out(change, found),
    )
    if change.after.has(facts.RUN_QUEUE):
        summary = f"{what}, and nothing that was measured says why."
        advice = "Check the host's clock speed, and what else uses its caches, memory and cores."
        if change.slower_layers.limit is None and change.after.has(facts.SAMPLED):
            advice = "Time the layers of more calls, with `layertap record --budget 5%`."
        yield Finding(Cause.UNEXPLAINED, round(left_ns), summary, evidence, advice=advice)
    elif not claimed_ns(found, Cause.CPU_CONTENTION) and left_ns >= others_ns:
        yield Finding(
            Cause.CPU_CONTENTION,
            round(left_ns),
            f"{what} and no layer stands out, which points to the machine.",
            (*evidence, "This source does not measure contention, so it is inferred."),
            advice=cpu_contention.ADVICE[None],
        )


def _unpreempted_ns(window: Window) -> Floats:
    return window.latency_ns - window.preempted_ns


def _ruled_out(change: Change, found: Sequence[Finding]) -> Iterator[str]:
    causes = {finding.cause for finding in found}
    open_ones = [entry for cause, entry in _RULED_OUT.items() if cause not in causes]
    measured = [words for fact, words in open_ones if change.after.has(fact)]
    if Cause.INPUT_SHAPE not in causes:
        measured.append("larger inputs")
    limit = change.slower_layers.limit
    if limit is not None and Cause.LAYER_SLOWER not in causes:
        measured.append(f"any one layer slowing by {limit:.0%} more than the others")
    if measured:
        yield f"Ruled out: {listed(measured, len(measured))}."
    missing = [words for fact, words in open_ones if not change.after.has(fact)]
    if missing := missing + ["enough times of single layers"] * (limit is None):
        yield f"Not measured: {listed(missing, len(missing))}."
    if change.layers and len(change.layers.stayed) == 1:
        yield "With one layer alone, a slower layer would look just the same."
