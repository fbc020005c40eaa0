"""Sampled inferences of a network, as columns: their times, sizes, facts and rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...pipe.model import NOT_MEASURED, Column, Fact
from ...pipe.model.facts import CPU, INPUTS, PLANNING, SAMPLED, SIZE_PREFIX
from .setups import Setup, SizedSetup, Source

Floats = NDArray[np.floating[Any]]
Records = NDArray[np.void]

TOTALS = ("count", "busy_ns", "clocked_ns", "off_cpu_ns")
"""Columns with exact sums over all inferences since the sample before, sampled or not.

They thus include rare stalls. `busy_ns` is the time of whole calls. `clocked_ns` is the run time of
the inferences whose CPU time is known, and `off_cpu_ns` is a part of that.
"""

BEFORE_RUN = INPUTS, PLANNING
"""The parts of a call that come before its rows. What is left of the call is its run time."""

RECORD = np.dtype(
    [
        ("position", np.int64),  # how many of the network's inferences came before
        ("time_ns", np.int64),
        ("source", np.int32),
        ("setup", np.int32),
        ("shape", np.int32),  # the same for samples of one setup and the same sizes
        ("slot", np.int32),  # the row in its setup's matrices
        ("index", np.int32),  # the place in the columns of facts
        ("warm_up", np.bool_),
        ("untimed", np.bool_),  # timed only as a whole, as under sampling
        ("duration_ns", np.int64),  # of the whole call
        *((name, np.int64) for name in TOTALS),
    ]
)


@dataclass(frozen=True, slots=True)
class Samples:
    """Sampled inferences, ordered by source and then by time. Indexing selects a subset.

    Only `records` differs between subsets, so read the other fields through the methods.
    """

    records: Records
    setups: Mapping[int, Setup]
    shapes: Mapping[int, SizedSetup]
    sources: Mapping[int, Source]
    matrices: Mapping[int, Floats]
    """The rows' own times in ns, by setup."""
    calls: Mapping[int, Floats]
    """The rows' calls, for the setups in which some row did not run exactly once."""
    facts: Mapping[Fact, Column]
    """Every fact but the values of the setups' symbols, which `shapes` has."""
    totals: Mapping[Fact, Column]
    """For each summed fact, as [2, samples]: what `total` and `measured` return."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Samples":
        if isinstance(which, slice):
            return replace(self, records=self.records[which])
        # `take` copies whole records, where indexing goes field by field.
        return replace(self, records=self.records.take(np.arange(len(self))[which]))

    def column(self, name: str) -> NDArray[Any]:
        return self.records[name]

    def fact(self, which: Fact) -> Column:
        """Return each sample's value of a fact or a size; NOT_MEASURED where it has none."""
        values: Column
        if which in self.facts:
            values = self.facts[which][self.column("index")]
        else:
            values = np.full(len(self), NOT_MEASURED, np.int64)
        if which.name.startswith(SIZE_PREFIX):
            symbol = which.name.removeprefix(SIZE_PREFIX)
            sizes = self.per_shape(lambda shape: shape.size(symbol))
            values = np.maximum(values, sizes.astype(np.int64))
        return values

    def total(self, which: Fact) -> Column:
        """Return a summed fact's exact total over all inferences since the sample before."""
        return np.asarray(self._totals(which)[0])

    def measured(self, which: Fact) -> Column:
        """Return how many of the inferences since the sample before measured a summed fact."""
        return np.asarray(self._totals(which)[1])

    def mean(self, which: Fact) -> float:
        """Return a summed fact's mean over all inferences that measured it; 0 if none did."""
        total, measured = self._totals(which).sum(axis=1).tolist()
        return float(total / max(measured, 1))

    def slowed_by_sampling(self) -> NDArray[np.bool_]:
        """Return a mask of the runs that the source chose to time, which may have slowed them."""
        return self.fact(SAMPLED) > 0

    def steady(self) -> "Samples":
        """Return the samples without warm-up, or all of them if all are warm-up."""
        warm_up = self.column("warm_up")
        return self if warm_up.all() else self[~warm_up]

    def having(self, name: str, values: Any) -> "Samples":
        """Return the samples whose column `name` holds one of `values`."""
        return self[np.isin(self.column(name), values)]

    def run_with(self, shape: SizedSetup) -> "Samples":
        """Return the samples that ran with this setup and these sizes."""
        ids = [i for i, known in self.shapes.items() if known.values == shape.values]
        return self.having("shape", [i for i in ids if self.shapes[i] == shape])

    def groups(self, name: str) -> dict[int, NDArray[np.intp]]:
        """Return the indices of the samples for each value of a column, the commonest first."""
        order = np.argsort(self.column(name), kind="stable")
        values, firsts = np.unique(self.column(name)[order], return_index=True)
        found = zip(values.tolist(), np.split(order, firsts[1:]), strict=False)
        return dict(sorted(found, key=lambda item: -len(item[1])))

    def setup_ids(self) -> list[int]:
        """The setups that occur, the commonest first."""
        return self._commonest("setup")

    def shape_ids(self) -> list[int]:
        """The shapes that occur, the commonest first."""
        return self._commonest("shape")

    @property
    def shape(self) -> SizedSetup:
        """The commonest shape."""
        return self.shapes[self.shape_ids()[0]]

    @property
    def setup(self) -> Setup:
        """The setup of the commonest shape."""
        return self.shape.setup

    def shape_at(self, index: int) -> SizedSetup:
        return self.shapes[int(self.column("shape")[index])]

    def source_at(self, index: int) -> Source:
        return self.sources[int(self.column("source")[index])]

    def per_shape(self, measure: Callable[[SizedSetup], float]) -> Floats:
        """Return `measure` of each sample's shape, calling it once a shape."""
        ids, which = np.unique(self.column("shape"), return_inverse=True)
        return np.array([measure(self.shapes[i]) for i in ids.tolist()], float)[which]

    def builds(self) -> NDArray[np.int64]:
        """Return a hash of each sample's model and backends."""
        ids, which = np.unique(self.column("setup"), return_inverse=True)
        return np.array([self.setups[i].build for i in ids.tolist()], np.int64)[which]

    def by_build(self) -> list["Samples"]:
        """Split the samples that have layer times by model and backends, the commonest first."""
        timed = self[~self.column("untimed")]
        builds = timed.builds()
        return sorted((timed[builds == build] for build in np.unique(builds)), key=len)[::-1]

    def thinned(self, most: int) -> "Samples":
        """Return at most `most` evenly spaced samples. Their `TOTALS` are then not complete."""
        if len(self) <= most:
            return self
        return self[np.linspace(0, len(self) - 1, most).astype(np.intp)]

    def layer_ns(self) -> Floats:
        """Return the rows' own times as [samples, rows]. The samples must share a build."""
        return self._by_row(lambda i, mine: self.matrices[i][mine.column("slot")], np.float32)

    def layer_calls(self) -> Floats:
        """Return how often each row ran, like `layer_ns`."""
        return self._by_row(
            lambda i, mine: self.calls[i][mine.column("slot")] if i in self.calls else 1, np.float32
        )

    def layer_flops(self) -> Floats:
        """Return the FLOPs of one call of each row, like `layer_ns`; NaN where unknown."""
        return self._by_row(lambda i, mine: self.setups[i].flops.each(mine), np.float64)

    def layer_bytes(self) -> Floats:
        """Return the bytes of one call of each row, like `layer_ns`; NaN where unknown."""
        return self._by_row(lambda i, mine: self.setups[i].bytes.each(mine), np.float64)

    def run_ns(self) -> Column:
        """Return each sample's run time: its whole call, less inputs and planning."""
        before_ns = sum(self.fact(part).clip(0) for part in BEFORE_RUN)
        return np.asarray((self.column("duration_ns") - before_ns).clip(0))

    def total_run_ns(self) -> Column:
        """Return the run time of all inferences since the sample before."""
        return np.asarray((self.column("busy_ns") - sum(map(self.total, BEFORE_RUN))).clip(0))

    def cpu_ns(self) -> Column:
        """Return each sample's CPU time; NOT_MEASURED also where a device did the work."""
        devices = [i for i in self.setup_ids() if self.setups[i].on_device]
        return np.where(np.isin(self.column("setup"), devices), NOT_MEASURED, self.fact(CPU))

    def off_cpu_ns(self) -> Floats:
        """For each inference, the time that its thread spent off the processor; NaN if unknown."""
        cpu_ns = self.cpu_ns()
        return np.where(cpu_ns < 0, np.nan, np.maximum(self.column("duration_ns") - cpu_ns, 0))

    def ratio(self, part: str, whole: str) -> float:
        """Return the quotient of the sums of two `TOTALS` columns; 0 if there is no divisor."""
        return float(self.column(part).sum() / max(self.column(whole).sum(), 1))

    def median_ns(self) -> float:
        """Return the median run time."""
        return float(np.median(self.run_ns()))

    def _commonest(self, name: str) -> list[int]:
        ids, counts = np.unique(self.column(name), return_counts=True)
        return [int(i) for i in ids[np.argsort(-counts, kind="stable")]]

    def _totals(self, which: Fact) -> Column:
        if which not in self.totals:
            return np.zeros((2, len(self)), np.int64)
        return self.totals[which][:, self.column("index")]

    def _by_row(self, values: Callable[[int, "Samples"], Any], kind: type) -> Floats:
        """Gather [samples, rows] from what `values` gives for each setup and its samples."""
        matrix: Floats = np.empty((len(self), len(self.setup.rows)), kind)
        for setup_id, mine in self.groups("setup").items():
            matrix[mine] = values(setup_id, self[mine])
        return matrix
