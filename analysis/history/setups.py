"""What an inference ran with: its rows and weights, its sizes, and its process."""

from dataclasses import dataclass, replace
from functools import cached_property

from ...pipe.model import NOT_MEASURED, Fallback, Formulas, Plan, Process, Shape
from ...pipe.model.polynomial import evaluate
from ...pipe.model.structure import Settings, SymbolicShape, shape_at
from ...pipe.statistics import RowCosts
from ...text import size_text

InputShapes = tuple[tuple[str, Shape], ...]


@dataclass(frozen=True, slots=True)
class Row:
    """A timed row, without the identifiers that differ from one process to the next."""

    name: str
    op: str | None
    backend: str
    sources: tuple[str, ...]
    flops: int | None
    """Of one call; None if that is unknown or depends on sizes. Likewise `bytes`."""
    bytes: int | None
    fallbacks: tuple[Fallback, ...]
    module: str | None = None
    parent: str | None = None
    """The name of the row inside which it runs."""
    device: str | None = None
    formulas: Formulas | None = None
    """Its FLOPs and bytes over the setup's symbols. Its shapes are not kept."""
    weights_hash: str | None = None

    def at(self, sizes: dict[str, int]) -> "Row":
        """Return the row with its costs worked out for these sizes."""
        if self.formulas is None:
            return self
        costs = self.formulas.flops, self.formulas.bytes
        flops, size = (None if cost is None else evaluate(cost, sizes) for cost in costs)
        return replace(self, flops=flops, bytes=size, formulas=None)


@dataclass(frozen=True)
class Setup:
    """The weights and rows of a plan. One setup serves all the sizes of a plan over symbols."""

    weights_hash: str | None
    input_shapes: tuple[tuple[str, SymbolicShape], ...]
    rows: tuple[Row, ...]
    symbols: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan) -> "Setup":
        names = {w.guid: w.layer.name for w in plan.workloads}
        # A tap names no nodes. Its rows are the model's own, and none is a copy that we inserted.
        knows_nodes = any(w.layer.sources for w in plan.workloads)
        rows = tuple(
            Row(
                w.layer.name,
                w.layer.op,
                w.backend,
                w.layer.sources if knows_nodes or w.layer.op is None else (w.layer.name,),
                w.flops,
                w.bytes,
                w.fallbacks,
                w.layer.module,
                None if w.parent is None else names.get(w.parent),
                w.device,
                w.formulas and Formulas(flops=w.formulas.flops, bytes=w.formulas.bytes),
                w.layer.weights_hash,
            )
            for w in plan.workloads
        )
        shapes = plan.input_formulas or plan.input_shapes
        return cls(plan.network.weights_hash, shapes, rows, plan.symbols)

    def __hash__(self) -> int:
        return hash((self.build, self.input_shapes))

    @cached_property
    def build(self) -> int:
        """A hash of the model and its backends, shared by setups that differ only in shapes."""
        return hash((self.weights_hash, *((row.name, row.op, row.backend) for row in self.rows)))

    @cached_property
    def symbol_places(self) -> dict[str, int]:
        return {symbol: place for place, symbol in enumerate(self.symbols)}

    @cached_property
    def on_device(self) -> bool:
        """Whether a device runs any row. The thread's idle time then says nothing of contention."""
        return any(row.device is not None for row in self.rows)

    @cached_property
    def flops(self) -> RowCosts:
        return RowCosts.of_formulas([(row.formulas or row).flops for row in self.rows])

    @cached_property
    def bytes(self) -> RowCosts:
        return RowCosts.of_formulas([(row.formulas or row).bytes for row in self.rows])


@dataclass(frozen=True, slots=True)
class SizedSetup:
    """A setup with values for its symbols: what determines the expected cost of an inference."""

    setup: Setup
    values: tuple[int, ...] = ()
    """In the order of the setup's symbols; negative if not measured."""

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.setup.symbols, self.values, strict=True))

    def size(self, symbol: str) -> int:
        place = self.setup.symbol_places.get(symbol)
        return NOT_MEASURED if place is None else self.values[place]

    @property
    def input_shapes(self) -> InputShapes:
        sizes = self.sizes
        return tuple((name, shape_at(shape, sizes)) for name, shape in self.setup.input_shapes)

    @property
    def shape_text(self) -> str:
        """The input shapes as text, such as `ids 1x128, mask 1x128`; empty if unknown."""
        return ", ".join(f"{name} {size_text(shape)}" for name, shape in self.input_shapes)

    def rows(self) -> tuple[Row, ...]:
        """Build the rows with plain costs. For many sizes, use `Samples.layer_flops` instead."""
        sizes = self.sizes
        return tuple(row.at(sizes) for row in self.setup.rows)


@dataclass(frozen=True, slots=True)
class Source:
    """One loaded copy of a network. Its process has the service's name and the versions."""

    process: Process
    wall_clock: bool
    """Whether its times are Unix times. Otherwise they have no known origin."""
    network_settings: Settings = ()

    @property
    def settings(self) -> dict[str, str]:
        """How it is set up: its process's settings, overridden by the network's own."""
        return dict(self.process.settings + self.network_settings)

    @property
    def configuration(self) -> dict[str, str]:
        """Its settings, and the versions of its software and processor."""
        software = {"software": self.process.software} if self.process.software else {}
        return software | dict(self.process.versions) | self.settings
