"""Sampled inferences of a network, with the setup and the process in which each ran."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...pipe.model import Fallback, Plan, Process, Shape
from ...text import size_text

Floats = NDArray[np.floating[Any]]
Records = NDArray[np.void]
InputShapes = tuple[tuple[str, Shape], ...]

TOTALS = ("count", "busy_ns", "clocked_ns", "off_cpu_ns", "waited_ns")
"""Columns with exact sums over all inferences since the sample before, sampled or not.

They thus include rare stalls. `clocked_ns` is the wall time of the inferences whose CPU time is
known, and `off_cpu_ns` is a part of that.
"""

RECORD = np.dtype(
    [
        ("position", np.int64),  # how many of the network's inferences came before
        ("time_ns", np.int64),
        ("source", np.int32),
        ("setup", np.int32),
        ("slot", np.int32),  # the row in its setup's matrix
        ("warm_up", np.bool_),
        ("duration_ns", np.int64),
        ("cpu_ns", np.int64),
        *((name, np.int64) for name in TOTALS),
    ]
)


@dataclass(frozen=True, slots=True)
class Row:
    """A timed row, without the identifiers that differ from one process to the next."""

    name: str
    op: str | None
    backend: str
    sources: tuple[str, ...]
    flops: int | None
    bytes: int | None
    fallbacks: tuple[Fallback, ...]


@dataclass(frozen=True)
class Setup:
    """What determines the expected cost of an inference: weights, input shapes and rows."""

    weights_hash: str | None
    input_shapes: InputShapes
    rows: tuple[Row, ...]

    @classmethod
    def of(cls, plan: Plan) -> "Setup":
        rows = tuple(
            Row(
                w.layer.name,
                w.layer.op,
                w.backend,
                w.layer.sources,
                w.flops,
                w.bytes,
                w.fallbacks,
            )
            for w in plan.workloads
        )
        return cls(plan.network.weights_hash, plan.input_shapes, rows)

    @cached_property
    def build(self) -> int:
        """A hash of the model and its backends, shared by setups that differ only in shapes."""
        return hash((self.weights_hash, *((row.name, row.op, row.backend) for row in self.rows)))

    @cached_property
    def shape_text(self) -> str:
        """The input shapes as text, such as `ids 1x128, mask 1x128`; empty if unknown."""
        return ", ".join(f"{name} {size_text(shape)}" for name, shape in self.input_shapes)


@dataclass(frozen=True, slots=True)
class Source:
    """One loaded copy of a network."""

    process: Process
    wall_clock: bool
    """Whether its times are Unix times. Otherwise they have no known origin."""


@dataclass(frozen=True, slots=True)
class Samples:
    """Sampled inferences, ordered by source and then by time. Indexing selects a subset."""

    records: Records
    setups: Mapping[int, Setup]
    sources: Mapping[int, Source]
    matrices: Mapping[int, Floats]
    """Layer times in ns, by setup."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Samples":
        return replace(self, records=self.records[which])

    def column(self, name: str) -> NDArray[Any]:
        return self.records[name]

    def steady(self) -> "Samples":
        """Return the samples without warm-up, or all of them if all are warm-up."""
        warm_up = self.column("warm_up")
        return self if warm_up.all() else self[~warm_up]

    def having(self, name: str, values: Any) -> "Samples":
        """Return the samples whose column `name` holds one of `values`."""
        return self[np.isin(self.column(name), values)]

    def run_with(self, setup: Setup) -> "Samples":
        """Return the samples that ran with `setup`."""
        return self.having("setup", [i for i, known in self.setups.items() if known == setup])

    def setup_ids(self) -> list[int]:
        """The setups that occur, the commonest first."""
        ids, counts = np.unique(self.column("setup"), return_counts=True)
        return [int(i) for i in ids[np.argsort(-counts, kind="stable")]]

    @property
    def setup(self) -> Setup:
        """The commonest setup."""
        return self.setups[self.setup_ids()[0]]

    def source_at(self, index: int) -> Source:
        return self.sources[int(self.column("source")[index])]

    def by_build(self) -> list["Samples"]:
        """Split by model and backends, in order of first appearance."""
        builds: dict[tuple[int, int], list[int]] = {}
        costs: dict[tuple[int, InputShapes], dict[int, int]] = {}
        for setup_id in dict.fromkeys(self.column("setup").tolist()):
            setup = self.setups[setup_id]
            # Other FLOPs for the same input mean another model, even with the same weights.
            seen = costs.setdefault((setup.build, setup.input_shapes), {})
            variant = seen.setdefault(sum(row.flops or 0 for row in setup.rows), len(seen))
            builds.setdefault((setup.build, variant), []).append(setup_id)
        return [self.having("setup", ids) for ids in builds.values()]

    def layer_ns(self) -> Floats:
        """Return the layer times as [inferences, rows]. The samples must share a build."""
        times_ns = np.empty((len(self), len(self.setup.rows)), np.float32)
        for setup_id in self.setup_ids():
            mine = self.column("setup") == setup_id
            times_ns[mine] = self.matrices[setup_id][self.column("slot")[mine]]
        return times_ns

    def off_cpu_ns(self) -> Floats:
        """For each inference, the time that its thread spent off the processor; NaN if unknown."""
        cpu_ns = self.column("cpu_ns")
        return np.where(cpu_ns < 0, np.nan, np.maximum(self.column("duration_ns") - cpu_ns, 0))

    def ratio(self, part: str, whole: str) -> float:
        """Return the quotient of the sums of two `TOTALS` columns; 0 if there is no divisor."""
        return float(self.column(part).sum() / max(self.column(whole).sum(), 1))

    def median_ns(self) -> float:
        return float(np.median(self.column("duration_ns")))

    def typical_ns(self) -> float:
        """Return the mean of each setup's median duration, weighted by its number of samples."""
        parts = [self.having("setup", i) for i in self.setup_ids()]
        return sum(part.median_ns() * len(part) for part in parts) / len(self)
