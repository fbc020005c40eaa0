"""Decides whether a layer itself became slower, or only shared the machine's fortunes.

The other layers of the same inference are the control group. They ran on the same core within
the same instant, so whatever slowed the machine slowed them too, though not all by the same factor.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...text import counted, duration
from ..findings import Cause, Finding
from ..history.comparable_ranges import Stretch
from ..history.samples import Floats, Row, Samples
from ..statistics.change_points import lows, window_edges

LEAST_RISE = 0.15
"""In natural logarithms, so 16%: below this, layers drift by themselves as memory moves."""
LEAST_SHARE = 0.001
"""Of an inference. A smaller loss is not worth anyone's attention."""
LEAST_NS = 40
"""Clocks tick in steps of tens of nanoseconds."""

_MIN_SAMPLES = 4
_MIN_WITNESSES = 7
_PACE_BAND = 0.08
"""Inferences whose paces are this close met the machine in the same state."""
_UNEVENNESS = 1.5
"""A change in the machine may move one layer by this many times more than it moves the rest."""
_SPREADS = 3
_ERRORS = 5
_MEMORY_BOUND = 4
"""FLOP a byte."""
_SMALL_LOSS = 0.02
_FICKLE_CAUTION, _CROWDED_CAUTION = 3, 1.5
_DISPATCH_NS, _COLD_DISPATCH_NS = 5_000, 30_000
"""The first row also holds the call from Python, which varies in its own way, by this much."""
_STEADY_SAMPLES = 30
_SHORTEST_STALL_NS = 100_000
_OFF_CPU_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class Verdict:
    """How each row changed between two stretches."""

    before: Stretch
    after: Stretch
    before_ns: Floats
    delta_ns: Floats
    """With the machine's own change taken out."""
    common: float
    """The logarithm of the factor by which the usual row changed."""
    off_cpu_ns: float
    """The rise in an inference's time off the processor; NaN if unknown."""
    blamed: NDArray[np.bool_]

    def finding(self, column: int, how: str = "") -> Finding:
        """The case against one row."""
        row, before_ns = self.after.rows[column], self.before_ns[column]
        delta_ns = self.delta_ns[column]
        evidence = [
            f"Its median went from {duration(before_ns)} to {duration(before_ns + delta_ns)}, "
            f"over {len(self.before):,} sampled inferences before and {len(self.after):,} after.",
            f"Beside it, the usual one of the other {counted(len(self.after.rows) - 1, 'layer')} "
            f"changed by {np.expm1(self.common):+.0%}, which has been allowed for.",
        ]
        if self.off_cpu_ns < delta_ns / 2:
            evidence.append("The thread stayed on the CPU: the time went into computing.")
        elif self.off_cpu_ns < 2 * delta_ns:  # any more is not this layer's doing
            evidence.append("The thread's CPU time did not rise with it: the layer is waiting.")
        return Finding(
            Cause.LAYER_SLOWER,
            round(delta_ns),
            f"{row.name} on {row.backend} {how}became {delta_ns / before_ns:.0%} slower, "
            f"which costs {duration(delta_ns)} an inference.",
            tuple(evidence),
            row.name,
            row.backend,
        )


def witnesses(typical_ns: Floats) -> NDArray[np.intp]:
    """The heavier half of the rows. Trivial ones feel little of what the machine does."""
    return np.argsort(-typical_ns)[: max(len(typical_ns) // 2, _MIN_WITNESSES)]


def paces(shifts: Floats, panel: NDArray[np.intp]) -> Floats:
    """Along the last axis, the shift of the usual witness: of two in the middle, the lesser."""
    middle = (len(panel) - 1) // 2
    return np.partition(shifts[..., panel], middle, axis=-1)[..., middle]


def sensitivity(relative: Floats, pace: Floats) -> float:
    """By how much more than the others a row moves when the machine's pace does.

    It is read from the turns in the pace, of which a lasting change in the row spoils one at most.
    """
    edges = window_edges(len(pace))
    turns, responses = np.diff(lows(pace, edges)), np.diff(lows(relative, edges))
    marked = np.abs(turns) > _PACE_BAND / 2
    if marked.sum() < 2:
        return 0.0
    slopes = np.append(responses[marked] / turns[marked], 0)
    return float(np.clip(np.median(slopes), -1, _UNEVENNESS))


def new_crowding_ns(before: Samples, after: Samples) -> float:
    """How much longer a mean inference is kept off the CPU, if that is a marked change."""
    old, new = (side.ratio("off_cpu_ns", "clocked_ns") for side in (before, after))
    return (new - old) * after.ratio("busy_ns", "count") if new - old > _OFF_CPU_SHARE else 0


def judge(before: Stretch, after: Stretch, crowding_ns: float, caution: float = 1) -> Verdict:
    """Compare stretches that have the same rows. `crowding_ns` began when the change did."""
    on_cpu = [side[~_preempted(side)] for side in (before, after)]
    enough = all(len(a) >= _enough(b) for a, b in zip(on_cpu, (before, after), strict=True))
    first, second = on_cpu if enough else (before, after)

    usual_ns = np.median(first.layer_ns, axis=0)
    panel = witnesses(usual_ns)
    shifts = [np.log(side.layer_ns / usual_ns) for side in (first, second)]
    pace = [paces(side, panel) for side in shifts]
    alike = _in_the_same_state(*pace)
    old, new = (np.median(side[mine], axis=0) for side, mine in zip(shifts, alike, strict=True))
    common = float(paces(new - old, panel))
    excess = new - old - common
    before_ns = usual_ns * np.exp(old)
    delta_ns = before_ns * np.expm1(excess)

    # Order statistics, so that up to a quarter of the witnesses may be guilty themselves.
    spread = np.sort(np.abs(excess[panel]))[(len(panel) - 1) * 3 // 4]
    loss = delta_ns / before_ns.sum()
    fickle = _fickle(after.rows, panel) & (loss < _SMALL_LOSS)
    fickle |= delta_ns < crowding_ns / 2  # a neighbour spoils some rows' caches more than others'
    fickle[0] |= delta_ns[0] < _COLD_DISPATCH_NS
    if after.samples.ratio("off_cpu_ns", "clocked_ns") > 2 * _OFF_CPU_SHARE:
        caution = max(caution, _CROWDED_CAUTION)
    least = LEAST_RISE * np.maximum(caution, _FICKLE_CAUTION * fickle)
    blamed = excess > np.maximum(np.hypot(least, _UNEVENNESS * common), _SPREADS * spread)
    blamed &= (loss > LEAST_SHARE * np.where(fickle, _FICKLE_CAUTION, 1)) & (delta_ns > LEAST_NS)
    blamed[0] &= delta_ns[0] > _DISPATCH_NS
    blamed &= min(len(before), len(after)) >= _MIN_SAMPLES
    relative = [(shifts[i][:, blamed] - pace[i][:, None])[alike[i]] for i in (0, 1)]
    blamed[blamed] = _clear_of(relative[0], relative[1], excess[blamed])

    off_cpu_ns = _off_cpu_rise_ns(first.samples[alike[0]], second.samples[alike[1]])
    # A layer longer than a time slice is interrupted in every run, and a short one in few.
    stalled = blamed & (delta_ns > _SHORTEST_STALL_NS)
    stalled &= not off_cpu_ns < delta_ns.sum(where=blamed) / 2
    if stalled.any() and _scheduler_may_explain(before, after, stalled):
        blamed &= ~stalled
    return Verdict(before, after, before_ns, delta_ns, common, off_cpu_ns, blamed)


def _fickle(rows: tuple[Row, ...], panel: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Rows that wait on memory swing with other tenants' traffic, unlike witnesses that compute."""
    on_memory = np.array([(row.flops or 0) < _MEMORY_BOUND * (row.bytes or 0) for row in rows])
    return np.where(on_memory[panel].mean() < 0.5, on_memory, False)


def _clear_of(old: Floats, new: Floats, excess: Floats) -> NDArray[np.bool_]:
    """Whether each column is higher throughout, and by far more than chance would make it."""
    if not len(excess):
        return np.zeros(0, bool)
    old_levels, new_levels = (lows(side, window_edges(len(side), 8)) for side in (old, new))
    gap = np.quantile(new_levels, 0.15, axis=0) - np.quantile(old_levels, 0.85, axis=0)
    # A median's standard error, judged by the lower half, which stalls leave alone.
    errors = [
        np.ptp(np.quantile(s, [0.1, 0.5], axis=0), axis=0) / len(s) ** 0.5 for s in (old, new)
    ]
    # Noise only adds time, and comes and goes. A slower layer has lost even its best runs.
    floors = np.quantile(new, 0.1, axis=0) - np.quantile(old, 0.1, axis=0)
    clear: NDArray[np.bool_] = (gap > excess / 3) & (floors > excess / 2)
    clear &= excess > _ERRORS * np.hypot(errors[0], errors[1])
    return clear


def _enough(side: Stretch | Floats) -> int:
    return min(max(2 * _MIN_SAMPLES, len(side) // 20), len(side))


def _preempted(side: Stretch) -> NDArray[np.bool_]:
    limit_ns: Floats = _OFF_CPU_SHARE * side.samples.column("duration_ns")
    return side.samples.off_cpu_ns() > limit_ns


def _in_the_same_state(first: Floats, second: Floats) -> list[NDArray[np.bool_]]:
    """By their paces, inferences of the calmest state that both sides saw, or else the nearest."""
    floors = [np.sort(side)[_enough(side) // 2] for side in (first, second)]
    distances = [np.abs(side - max(floors)) for side in (first, second)]
    return [d <= max(_PACE_BAND, np.sort(d)[_enough(d) - 1]) for d in distances]


def _off_cpu_rise_ns(before: Samples, after: Samples) -> float:
    """NaN if unknown."""
    known = [off[~np.isnan(off)] for off in (s.off_cpu_ns() for s in (before, after))]
    return float(np.median(known[1]) - np.median(known[0])) if all(map(len, known)) else np.nan


def _scheduler_may_explain(before: Stretch, after: Stretch, suspects: NDArray[np.bool_]) -> bool:
    """Whether the suspects' loss could be stalls that happened to land on them."""
    usual_ns = np.median(before.layer_ns, axis=0)
    old_ns, new_ns = before.layer_ns.mean(axis=0), after.layer_ns.mean(axis=0)
    later_ns = np.median(after.layer_ns, axis=0)
    others_ns = usual_ns[~suspects].sum()
    as_long = usual_ns > 0.7 * usual_ns[suspects].max()
    if not (as_long & (later_ns - usual_ns < (later_ns - usual_ns)[suspects].min() / 3)).any():
        # No row of their length was spared, so the short ones must tell, by their means.
        rate = new_ns[suspects].sum() / usual_ns[suspects].sum() - 1
        too_brief_to_tell = others_ns * len(after) * rate < 200 * _SHORTEST_STALL_NS
        if too_brief_to_tell or (new_ns - old_ns)[~suspects].sum() > others_ns * rate / 3:
            return True
    # Time slices can keep step with inferences, and strike one place for a while, but they slip.
    contended = new_ns[~suspects].sum() > 1.2 * others_ns
    midway_ns = (usual_ns + later_ns) / 2
    struck = (after.layer_ns > midway_ns)[:, suspects].all(axis=1)
    return bool(contended and (len(after) < _STEADY_SAMPLES or struck.mean() < 0.95))
