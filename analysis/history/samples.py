"""Whole inferences kept from a network's past, with the circumstances in which they ran."""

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
"""Exact sums over every inference since the sample before. A rare stall is in them, kept or not.

`clocked_ns` is the time of those whose CPU time is known, and `off_cpu_ns` a part of that.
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
    """All that is known to bear on what an inference should cost."""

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
        """The same for setups that differ in their shapes alone."""
        return hash((self.weights_hash, *((row.name, row.op, row.backend) for row in self.rows)))

    @cached_property
    def shape_text(self) -> str:
        """`ids 1x128, mask 1x128`; empty where the source does not say."""
        return ", ".join(f"{name} {size_text(shape)}" for name, shape in self.input_shapes)


@dataclass(frozen=True, slots=True)
class Source:
    """One loaded copy of a network."""

    process: Process
    wall_clock: bool
    """Whether its times are Unix times. Otherwise they have no known origin."""


@dataclass(frozen=True, slots=True)
class Samples:
    """Inferences in order, source after source. Indexing selects some of them."""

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
        """Without warm-up, unless there is nothing else."""
        warm_up = self.column("warm_up")
        return self if warm_up.all() else self[~warm_up]

    def having(self, name: str, values: Any) -> "Samples":
        """Those whose column `name` holds one of `values`."""
        return self[np.isin(self.column(name), values)]

    def run_with(self, setup: Setup) -> "Samples":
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
            # Other arithmetic for the same input is another model, whatever the weights are.
            seen = costs.setdefault((setup.build, setup.input_shapes), {})
            variant = seen.setdefault(sum(row.flops or 0 for row in setup.rows), len(seen))
            builds.setdefault((setup.build, variant), []).append(setup_id)
        return [self.having("setup", ids) for ids in builds.values()]

    def layer_ns(self) -> Floats:
        """[inferences, rows], of samples that share a build."""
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
        """The quotient of two of the exact totals; 0 if there is nothing to divide by."""
        return float(self.column(part).sum() / max(self.column(whole).sum(), 1))

    def median_ns(self) -> float:
        return float(np.median(self.column("duration_ns")))
