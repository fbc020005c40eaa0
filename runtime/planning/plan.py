"""A network compiled for its input shapes: stages, and how values pass between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from ...errors import BackendError, LayertapError, ModelError, one_line
from ..backends import Backend, Segment, Stage, Transfer, WorkloadFactory
from ..backends.layerwise import LayerwiseStage
from ..backends.resizable import Registers, SymbolicSegment, takes_symbols
from ..graph import Graph, Layer, Tensors
from ..limits import MAX_WORKING_BYTES
from ..passes.assignment import Placement
from .sequels import Sequel
from .sizes import PlanSizes


@dataclass(frozen=True, slots=True)
class PlannedStage:
    """A stage with its place in the plan: the value slots that it reads, writes and frees.

    Slots are numbered: the network's inputs, then each stage's outputs in turn.
    """

    backend: Backend | None
    """None for the stage that only copies out the outputs which no layer makes."""
    segment: Segment
    stage: Stage
    takes: tuple[int, ...]
    gives: range
    frees: tuple[int, ...]
    rows: slice


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    """The stages that run a network for one set of input shapes, or for all that `sizes` admits.

    It is immutable, so any number of working memories may run it at once.
    """

    stages: tuple[PlannedStage, ...]
    outputs: tuple[int, ...]
    output_names: tuple[str, ...]
    placements: Mapping[Layer, Placement]
    tensors: Tensors
    sizes: PlanSizes | None = None
    output_registers: tuple[slice | None, ...] = ()
    """Over symbols, the registers with each output's shape; None where the data decide it."""
    working_registers: slice = field(default_factory=lambda: slice(0))
    """Over symbols, the registers with each stage's working bytes."""
    sequel: Sequel | None = None
    """The layers that are planned once these have run. The outputs include what they read."""
    formula_registers: Mapping[str, slice] = field(default_factory=dict)
    """The registers with the elements of each input of the sequel that follows from sizes."""

    def left_for_sequel(self, results: Sequence[Any], registers: Registers) -> dict[str, Any]:
        """The values that a run leaves, by name: its results, and those that follow from sizes."""
        left = dict(zip(self.output_names, results, strict=True))
        for name, block in self.formula_registers.items():
            tensor = self.tensors[name]
            left[name] = np.array(registers[block], tensor.dtype).reshape(tensor.dims)
        return left

    @property
    def row_groups(self) -> tuple[int, ...]:
        """How many rows each stage has."""
        return tuple(len(planned.stage.rows) for planned in self.stages)

    @property
    def sample_every(self) -> int:
        """The rows are timed in one inference of so many."""
        return max(planned.stage.sample_every for planned in self.stages)

    @property
    def working_bytes(self) -> int:
        return sum(planned.stage.working_bytes for planned in self.stages)


def compile_plan(
    graph: Graph,
    placements: Sequence[Placement],
    tensors: Tensors,
    factory_of: Callable[[Backend], WorkloadFactory],
    layer_by_layer: bool = False,
    sizes: PlanSizes | None = None,
) -> ExecutionPlan:
    """Compile each run of layers on one backend into a stage, and connect the stages.

    With `layer_by_layer`, each layer is a stage, and all its outputs come back to the host.
    """
    grouped = groupby(placements, lambda x: (x.backend, x.layer if layer_by_layer else None))
    runs = [(backend, tuple(x.layer for x in run)) for (backend, _), run in grouped]
    wanted = [info.name for info in graph.outputs]
    made = {name for x in placements for name in x.layer.writes if tensors[name].value is None}
    if (unmade := tuple(dict.fromkeys(name for name in wanted if name not in made))) or not runs:
        runs.append((None, ()))
    last_read = {n: i for i, (_, layers) in enumerate(runs) for x in layers for n in x.reads}
    last_read |= dict.fromkeys(wanted, len(runs))

    slots = {info.name: slot for slot, info in enumerate(graph.inputs)}
    stages, values, rows = [], len(graph.inputs), 0
    for index, (backend, layers) in enumerate(runs):
        reads = [name for layer in layers for name in layer.reads] if layers else unmade
        writes = [name for layer in layers for name in layer.writes if name in made]
        inputs = tuple(name for name in dict.fromkeys(reads) if name in slots)
        outputs = tuple(n for n in writes if layer_by_layer or last_read.get(n, -1) > index)
        parts = layers, inputs, outputs if layers else unmade, tensors
        is_resized = backend is None or takes_symbols(backend)
        segment = SymbolicSegment(*parts, sizes.tape) if sizes and is_resized else Segment(*parts)
        stage = _compile(backend, segment, factory_of) if backend else LayerwiseStage(segment, [])
        takes = tuple(slots[name] for name in inputs)
        gives = range(values, values + len(segment.outputs))
        frees = tuple(slots[name] for name in inputs if last_read[name] == index)
        own_rows = slice(rows, rows + len(stage.rows))
        stages.append(PlannedStage(backend, segment, stage, takes, gives, frees, own_rows))
        slots.update(zip(segment.outputs, gives, strict=True))
        values, rows = gives.stop, own_rows.stop

    by_layer = {x.layer: x for x in placements}
    results = tuple(slots[name] for name in wanted)
    plan = ExecutionPlan(tuple(stages), results, tuple(wanted), by_layer, tensors)
    ends = (tensors[info.name] for info in (*graph.inputs, *graph.outputs))
    needed = plan.working_bytes + sum(tensor.nbytes for tensor in ends if tensor.is_static)
    if needed > MAX_WORKING_BYTES:
        raise ModelError(
            f"it would need {needed >> 30} GiB for its inputs, outputs and working memory; "
            f"the limit is {MAX_WORKING_BYTES >> 30} GiB"
        )
    if sizes is None:
        return plan
    block, given = sizes.tape.block, [tensors[name] for name in wanted]
    return replace(
        plan,
        sizes=sizes,
        output_registers=tuple(block(x.dims) if x.is_static else None for x in given),
        working_registers=block(planned.stage.working_bytes for planned in stages),
    )


def _compile(
    backend: Backend, segment: Segment, factory_of: Callable[[Backend], WorkloadFactory]
) -> Stage:
    try:
        stage = factory_of(backend).compile(segment)
    except LayertapError:
        raise
    except Exception as error:
        raise BackendError(
            f"{backend.name} could not prepare the layers from {segment.layers[0]!r} on: "
            f"{one_line(error)}"
        ) from error
    layers = [row for row in stage.rows if not isinstance(row, Transfer)]
    if len(layers) != len(segment.layers) or set(layers) != set(segment.layers):
        raise BackendError(f"a stage of {backend.name} does not have one row for each layer")
    return stage
