"""Decides whether a layer itself became slower, or only shared the machine's fortunes.

The other layers of the same inference are the control group. They ran on the same core within
the same instant, so whatever slowed the machine slowed them too, though not all by the same factor.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...text import counted, duration
from .changes import medians, window_edges
from .findings import Cause, Finding
from .samples import Floats
from .stretches import Stretch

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
        off_cpu_ns = _off_cpu_rise_ns(self.before, self.after)
        if off_cpu_ns > delta_ns / 2:
            evidence.append("The thread's CPU time did not rise with it: the layer is waiting.")
        elif off_cpu_ns <= delta_ns / 2:  # neither holds if unknown
            evidence.append("The thread stayed on the CPU: the time went into computing.")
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


def judge(before: Stretch, after: Stretch, caution: float = 1) -> Verdict:
    """Compare stretches that have the same rows."""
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
    margin = LEAST_RISE * caution + _UNEVENNESS * abs(common)
    blamed = excess > max(margin, _SPREADS * spread)
    blamed &= delta_ns > max(LEAST_SHARE * before_ns.sum(), LEAST_NS)
    blamed &= min(len(before), len(after)) >= _MIN_SAMPLES
    if blamed.any():
        low, high = (
            np.quantile(medians((side - p[:, None])[mine], window_edges(mine.sum(), 8)), q, axis=0)
            for side, p, mine, q in zip(shifts, pace, alike, (0.8, 0.2), strict=True)
        )
        blamed &= high - low > excess / 3
        # A layer longer than a time slice is interrupted in every run, and a short one in few.
        stalls = blamed & (delta_ns > _SHORTEST_STALL_NS)
        stalls &= ~(_off_cpu_rise_ns(first, second) < delta_ns.sum(where=blamed) / 2)
        if stalls.any() and _stalls_fall_anywhere(before, after, stalls):
            blamed &= ~stalls
    return Verdict(before, after, before_ns, delta_ns, common, blamed)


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


def _off_cpu_rise_ns(before: Stretch, after: Stretch) -> float:
    """NaN if unknown."""
    known = [off[~np.isnan(off)] for off in (s.samples.off_cpu_ns() for s in (before, after))]
    return float(np.median(known[1]) - np.median(known[0])) if all(map(len, known)) else np.nan


def _stalls_fall_anywhere(before: Stretch, after: Stretch, suspects: NDArray[np.bool_]) -> bool:
    """Whether the other rows, on average, lost time at a like rate. A scheduler spares none."""
    old_ns, new_ns = before.layer_ns.mean(axis=0), after.layer_ns.mean(axis=0)
    # Stalls that the others had before are no part of their usual time.
    others_ns = np.median(before.layer_ns, axis=0)[~suspects].sum()
    rate = new_ns[suspects].sum() / old_ns[suspects].sum() - 1
    too_short_to_be_hit = others_ns * len(after) * rate < 200 * _SHORTEST_STALL_NS
    return bool(too_short_to_be_hit or (new_ns - old_ns)[~suspects].sum() > others_ns * rate / 3)
