"""The series of one metric, as an array with a bounded number of rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...pipe.model import Column
from ..names import exportable
from .catalogue import BOUNDS_NS, Family

Labels = tuple[str, ...]

OVERFLOW = "__overflow__"
"""The value of every label of the series that takes whatever comes after the cap."""

_BOUNDS_NS = np.array(BOUNDS_NS)


@dataclass(frozen=True, slots=True)
class Exemplar:
    """One traced observation."""

    seconds: float
    unix_ns: int
    trace_id: bytes
    span_id: bytes


@dataclass(frozen=True, slots=True)
class Reading:
    """A snapshot of one metric's series, in the metric's own unit."""

    family: Family
    labels: Sequence[Labels]
    values: NDArray[np.float64]
    """[series, family.width]: a value or sum, then any counts. Buckets are not cumulative."""
    exemplars: Mapping[tuple[int, int], Exemplar]
    """By row and bucket."""


def buckets_of(times_ns: Column) -> Column:
    """The histogram bucket of each time. A bound belongs to the bucket below it."""
    return _BOUNDS_NS.searchsorted(times_ns)


class Table:
    """The values of one metric, with a row for each label set.

    Rows are never removed, so callers may keep row numbers. The owner does the locking.
    """

    def __init__(self, family: Family, max_series: int) -> None:
        self.family = family
        # A series of a histogram costs Prometheus one for each bucket.
        self._cap = max(1, max_series // family.width) if family.width > 2 else max_series
        self._rows: dict[Labels, int] = {}
        self.overflowed = False
        # Floats, as a busy device's operations would pass 2**63 within weeks.
        self.values = np.zeros((1, family.width))
        self.exemplars: dict[tuple[int, int], Exemplar] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, labels: Labels) -> int:
        """The row of a series, which starts from zero if it is new."""
        if (row := self._rows.get(labels)) is not None:
            return row
        labels = tuple(map(exportable, labels))
        if labels not in self._rows and len(self._rows) >= self._cap:
            labels, self.overflowed = (OVERFLOW,) * len(labels), True
        row = self._rows.setdefault(labels, len(self._rows))
        if row == len(self.values):
            self.values = np.concatenate([self.values, np.zeros_like(self.values)])
        return row

    def rows(self, label_sets: Iterable[Labels]) -> Column:
        return np.array([self.row(labels) for labels in label_sets], np.int64)

    def add(self, labels: Labels, amount: float) -> None:
        row = self.row(labels)
        self.values[row, 0] += amount

    def set(self, labels: Labels, value: float) -> None:
        row = self.row(labels)
        self.values[row, 0] = value

    def raise_to(self, labels: Labels, value: float) -> None:
        row = self.row(labels)
        self.values[row, 0] = max(self.values[row, 0], value)

    def reset(self, prefix: Labels) -> None:
        """Zero the series whose labels begin with these."""
        prefix = tuple(map(exportable, prefix))
        self.values[[row for key, row in self._rows.items() if key[: len(prefix)] == prefix]] = 0

    def summarise(self, labels: Labels, values: Column) -> None:
        """Add values to a summary's sum and count."""
        row = self.row(labels)
        self.values[row] += values.sum(dtype=np.float64), len(values)

    def add_to_rows(
        self, rows: Column, amounts: NDArray[np.float64] | float, column: int = 0
    ) -> None:
        """Add `amounts` to one column of `rows`. A row may repeat, as the overflow row does."""
        np.add.at(self.values[:, column], rows, amounts)

    def observe(self, labels: Labels, times_ns: Column, counted_as_ns: Column) -> None:
        """Add times to a histogram's sum, and count them in the buckets of `counted_as_ns`."""
        row = self.row(labels)
        self.values[row, 0] += times_ns.sum(dtype=np.float64)
        self.values[row, 1:] += np.bincount(buckets_of(counted_as_ns), minlength=len(BOUNDS_NS) + 1)

    def read(self) -> Reading:
        values = self.values[: len(self)].copy()
        if self.family.unit == "s":
            values[:, 0] /= 1e9
        return Reading(self.family, list(self._rows), values, dict(self.exemplars))


class Tables(dict[Family, Table]):
    """A table for each metric, made at its first use."""

    def __init__(self, max_series: int) -> None:
        self.max_series = max_series

    def __missing__(self, family: Family) -> Table:
        table = self[family] = Table(family, self.max_series)
        return table
