"""Pairs the layers of two windows, and sets each one's time against what its sizes predict."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..pipe.model import facts
from ..pipe.model.structure import ENQUEUE
from .history.samples import Floats, Samples
from .history.setups import Row
from .history.sizes import input_sizes_of, log_sizes, sizes_of
from .row_matching import RowGroup, RowPair, match_rows
from .statistics.cost_model import CostModel, is_trending
from .statistics.layer_regression import (
    MIN_SAMPLES,
    LayerShifts,
    find_regressions,
    without_stalls,
)
from .statistics.size_matching import FARTHEST, match_sizes

_MAX_SAMPLES = 1024
_SHORTEST_NS = 200
"""Added to every time before its logarithm is taken, as clocks tick in tens of nanoseconds."""
_SUPERLINEAR = 1.5
"""Beyond the baseline's sizes, a row of unknown work may grow with this power of them."""
_DOUBT = 0.3
"""Any other grows with its work, give or take this power: larger tensors also crowd the caches."""
_MAX_CROWDING = 1.25
"""The logarithm of the most that this costs a row whose own work has not grown."""
_RESIZING_SAMPLES = 32
_STEEPEST, _ROUNDING = 4, np.log(2)
"""Other inputs alone may change a row's FLOPs by this power of their sizes (attention over an
image), and by this logarithm more (a small feature map that gains a row and a column)."""


class LayerComparison:
    """The rows of two builds, paired by the nodes that they cover.

    If the baseline has seen sizes like some of the later ones, the sides are `comparable`. Only
    those later samples are then kept, and the times in `pairs` are scaled to their commonest shape.
    """

    def __init__(self, before: Samples, after: Samples) -> None:
        before, after = before.thinned(_MAX_SAMPLES), after.thinned(_MAX_SAMPLES)
        sizes = log_sizes(sizes_of(before), sizes_of(after))
        match = match_sizes(*sizes)
        near = match.comparable
        if near.sum() < 2 * MIN_SAMPLES and is_trending(sizes[0]):
            near = np.ones(len(after), bool)  # a tap samples a long generation seldom
        self.comparable = bool(near.sum() >= min(MIN_SAMPLES, len(after)))
        kept = near | (not self.comparable)
        self.before, self.after, self._sizes = before, after[kept], (sizes[0], sizes[1][kept])
        self._nearest, self._distance = match.nearest[kept], match.distance[kept]

        typical = int(np.argmax(self.after.column("shape") == self.after.shape_ids()[0]))
        self._typical_sizes = self._sizes[1][[typical]]
        self.shapes = (
            before.shape_at(int(self._nearest[typical])) if self.comparable else before.shape,
            self.after.shape,
        )
        self.rows = self.shapes[0].rows(), self.shapes[1].rows()
        self._times_ns = self.before.layer_ns(), self.after.layer_ns()
        self._matches = match_rows(*self.rows)

    @cached_property
    def pairs(self) -> tuple[RowPair, ...]:
        old = _row_groups(self.rows[0], self._scaled_ns[0], [m.before for m in self._matches])
        new = _row_groups(self.rows[1], self._scaled_ns[1], [m.after for m in self._matches])
        return tuple(map(RowPair, old, new))

    @cached_property
    def stayed(self) -> list[tuple[RowGroup, RowGroup]]:
        """The rows that ran on the same backend both times. The matrices have a column each."""
        return [(p.before, p.after) for p in self.pairs if p.before and p.after and not p.moved]

    @cached_property
    def moved(self) -> list[tuple[RowGroup, RowGroup]]:
        return [(p.before, p.after) for p in self.pairs if p.before and p.after and p.moved]

    @cached_property
    def growth(self) -> float:
        """The factor by which other sizes slowed the times in `pairs`."""
        if self.comparable or not self.stayed:
            return 1.0
        return float(np.median([b.median_ns / a.median_ns for a, b in self.stayed]))

    @cached_property
    def scales(self) -> list[Floats]:
        """For each side, the factor from each sample's total time to that in `pairs`."""
        sides = zip(self._scaled_ns, self._times_ns, strict=True)
        return [
            new.sum(axis=1, dtype=float) / old.clip(1).sum(axis=1, dtype=float)
            for new, old in sides
        ]

    @property
    def to_mean(self) -> float:
        """The factor from the times in `pairs` to those of a mean later inference."""
        return float(np.mean(1 / self.scales[1]))

    @property
    def testable(self) -> bool:
        """Whether one layer can be told from the others."""
        enough = min(len(self.before), len(self.after)) >= MIN_SAMPLES
        # A row that is timed by its enqueueing has its work show in whichever row waits.
        enqueued = any(row.device == ENQUEUE for rows in self.rows for row in rows)
        return self.comparable and enough and len(self.stayed) > 1 and not enqueued

    @cached_property
    def times_ns(self) -> list[Floats]:
        """For each side, the measured times as [samples, stayed]."""
        return [self._of_stayed(side, self._times_ns[side]) for side in (0, 1)]

    @cached_property
    def expected_ns(self) -> list[Floats]:
        """Likewise, the times that the baseline's cost model expects."""
        model = CostModel.fit(self._sizes[0], log_ns(self.times_ns[0]))
        return [np.exp(model.log_ns(sizes), dtype=np.float32) for sizes in self._sizes]

    @cached_property
    def usual_ns(self) -> Floats:
        """What each row would take in a mean later inference, had nothing changed."""
        return np.asarray(self.expected_ns[1].mean(axis=0, dtype=float))

    @cached_property
    def resizing(self) -> Floats:
        """For each pair in `stayed`, the factor by which its FLOPs differ at the same inputs."""
        if not self.stayed:
            return np.ones(0)
        after = self.after.thinned(_RESIZING_SAMPLES)
        match = match_sizes(*log_sizes(*(input_sizes_of(x) for x in (self.before, after))))
        nearest = match.distance == match.distance.min()
        sides = self.before[match.nearest[nearest]], after[nearest]
        old, new = (self._of_stayed(side, x.layer_flops()).clip(1) for side, x in enumerate(sides))
        shifts, distance = np.log(new / old), match.distance.min()
        by_sizes = _STEEPEST * distance + _ROUNDING * bool(distance)
        differs = (shifts > by_sizes).all(axis=0) | (shifts < -by_sizes).all(axis=0)
        # Rows that are fused otherwise differ in their arithmetic without any change of model.
        differs &= [len(a.rows) == len(b.rows) for a, b in self.stayed]
        return np.where(differs, np.exp(np.median(shifts, axis=0)), 1)

    def own_ns(self, waiting: Sequence[float]) -> list[Floats]:
        """Return `times_ns` without stalls, but with each side's usual `waiting` in its layers."""
        sides = zip(
            (self.before, self.after), self.times_ns, self.expected_ns, waiting, strict=True
        )
        return [
            without_stalls(times_ns, expected_ns, stalled_ns(samples, share))
            for samples, times_ns, expected_ns, share in sides
        ]

    def shifts(self, own_ns: Sequence[Floats], margin: float) -> LayerShifts:
        """Test each row for a regression. It must exceed the usual threshold by `margin`."""
        old, new = (log_ns(a) - np.log(b) for a, b in zip(own_ns, self.expected_ns, strict=True))
        growth, doubt = self._extrapolation()
        new -= growth
        return find_regressions(old, new, self.usual_ns, margin + doubt)

    def mean_calls(self, column: int) -> list[float]:
        """Return how often the main row of a pair ran in a mean inference of each side."""
        sides = zip((self.before, self.after), self.rows, self.stayed[column], strict=True)
        return [float(s.layer_calls()[:, rows.index(g.main)].mean()) for s, rows, g in sides]

    def _extrapolation(self) -> tuple[Floats, Floats]:
        """Return the rise that sizes beyond the baseline's should bring, and each row's margin.

        The first is the logarithm of the growth in work, for each later sample and row.
        """
        if not self._distance.any():
            return np.zeros(1), np.zeros(1)
        old, new = (
            self._of_stayed(side, samples.layer_flops() + samples.layer_bytes())
            for side, samples in enumerate((self.before, self.after))
        )
        if self.before.setup.build != self.after.setup.build:  # the model's doing, not the sizes'
            new /= self.resizing
        beyond = (self._sizes[1] - self._sizes[0].max(axis=0)).max(axis=1).clip(0)[:, None]
        growth = np.log(new.clip(1) / old[self._nearest].clip(1)).clip(0)
        unknown = np.isnan(growth)
        growth = np.where(unknown, 0, growth)
        distance = self._distance[:, None]
        doubt = np.where(unknown, _SUPERLINEAR * distance, _DOUBT * np.maximum(growth, distance))
        doubt += _SUPERLINEAR * (distance - FARTHEST).clip(0)
        doubt = np.where(unknown | (growth > 0), doubt, doubt.clip(0, _MAX_CROWDING))
        return growth * (beyond > 0), np.median(doubt, axis=0)

    @cached_property
    def _scaled_ns(self) -> list[Floats]:
        return [self._at_typical_sizes(side) for side in (0, 1)]

    def _at_typical_sizes(self, side: int) -> Floats:
        times_ns, sizes = self._times_ns[side].clip(1), self._sizes[side]
        if not self.comparable or not np.ptp(sizes, axis=0).any():
            return times_ns
        model = CostModel.fit(sizes, np.log(times_ns))
        return np.asarray(
            times_ns * np.exp(model.log_ns(self._typical_sizes) - model.log_ns(sizes))
        )

    def _of_stayed(self, side: int, matrix: Floats) -> Floats:
        """Sum the columns of one side's rows into a column for each pair in `stayed`."""
        groups = [pair[side].columns for pair in self.stayed]
        firsts = np.cumsum([0, *map(len, groups[:-1])])
        return np.add.reduceat(matrix[:, np.concatenate(groups)], firsts, axis=1)


def log_ns(times_ns: Floats) -> Floats:
    """Return the logarithms of layers' times, which may be 0."""
    return np.asarray(np.log(times_ns + _SHORTEST_NS))


def stalled_ns(samples: Samples, waiting: float) -> Floats:
    """Return the time for which each sample's layers were stopped from outside.

    That is garbage collection, or time off the processor. Of the time that nearly all samples
    spend off it, the share `waiting` is taken to be a layer's own, and is not counted.
    """
    off_ns = (np.nan_to_num(samples.off_cpu_ns()) - samples.fact(facts.RESUME).clip(0)).clip(0)
    off_ns -= waiting * np.quantile(off_ns, 0.2)
    return np.asarray(np.maximum(off_ns, samples.fact(facts.GC)))


def _row_groups(
    rows: Sequence[Row], times_ns: Floats, groups: Sequence[list[int]]
) -> list[RowGroup | None]:
    """Return a `RowGroup` for each list of row indices, or None for an empty list."""
    medians_ns: list[float] = np.median(times_ns, axis=0).tolist()

    def group(columns: list[int]) -> RowGroup:
        main = max(columns, key=medians_ns.__getitem__)
        if len(columns) == 1:
            return RowGroup((rows[main],), rows[main], columns, times_ns[:, main], medians_ns[main])
        total_ns = times_ns[:, columns].sum(axis=1)
        members = tuple(rows[column] for column in columns)
        return RowGroup(members, rows[main], columns, total_ns, float(np.median(total_ns)))

    return [group(columns) if columns else None for columns in groups]
