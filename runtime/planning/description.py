"""Describes a loaded network and its plans in the terms of `pipe.model`."""

import zlib
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar, cast

import numpy as np

from ...pipe import model
from ..backends import Backend, Transfer, WorkloadFactory
from ..graph import Layer, PreCompiledLayer, Shape, cost
from ..graph.graph import reserve_name
from ..passes import OptimizedNetwork
from ..passes.optimized import networks_in
from ..stopwatch import total_ns
from .formulas import formulas_of
from .nested_rows import known_shape
from .plan import ExecutionPlan, PlannedStage
from .shared_description import Observation, Row, RowList, SharedDescription, covers, describe
from .sizes import InputShapes

T = TypeVar("T")

MAX_ROW_LISTS = 64
"""Of so many different lists of rows, those used last, the description is kept for new plans."""


class NetworkDescriber:
    """Builds the `pipe.model` descriptions. A layer has one name and GUID in all plans."""

    def __init__(self, optimized: OptimizedNetwork, name: str, new_guid: Callable[[], int]) -> None:
        self._graph, self._new_guid = optimized.graph, new_guid
        self._ends = (
            {info.name for info in self._graph.inputs},
            {x.name for x in self._graph.outputs},
        )
        self._layers: dict[str, model.Layer] = {}
        self._copies: dict[tuple[str, str], model.Layer] = {}
        networks = list(networks_in(optimized))
        self._constants = ChainMap(*(each.graph.constants for each in networks))
        self._own = {layer for each in networks for layer in each.graph.layers}
        self._row_lists: dict[Hashable, RowList] = {}
        self._shared: dict[Hashable, SharedDescription] = {}
        self._symbolic: dict[Hashable, model.Plan] = {}
        self._producers: dict[str, model.Layer] = {}
        self._names = dict.fromkeys((layer.name for layer in self._own), 1)
        layers = tuple(
            self.layer(x) for each in networks for x in each.graph.layers if x in each.assignment
        )
        omitted = tuple(entry for each in networks for entry in each._omitted)
        self.network = model.Network(
            new_guid(), name, layers, optimized.weights_hash, omitted=omitted
        )

    def layer(self, layer: Layer) -> model.Layer:
        """The description of a layer, made on first use.

        Layers go by name, so a fused layer and its main part share one description.
        """
        if layer.name not in self._layers:
            feeders = (self._producers[n].guid for n in layer.reads if n in self._producers)
            members = layer.parts if isinstance(layer, PreCompiledLayer) else ()
            self._layers[layer.name] = model.Layer(
                self._new_guid(),
                layer.name,
                layer.shown_op,
                layer.sources,
                tuple(dict.fromkeys(feeders)),
                tuple(member.name for member in members),
                layer.module,
                self._weights_hash(layer),
            )
        for name in layer.writes:
            self._producers.setdefault(name, self._layers[layer.name])
        return self._layers[layer.name]

    def _weights_hash(self, layer: Layer) -> str | None:
        """A checksum of the numbers that a layer reads from constants: a sum, as that is fast."""
        values = (self._constants.get(name) for name in layer.reads)
        sums = [_checksum(x) for x in values if x is not None and not x.dtype.hasobject]
        return f"{zlib.crc32(repr(sums).encode()):08x}" if sums else None

    def loaded(self, preparation: model.Preparation) -> None:
        """Complete the network's description with the time of its load."""
        self.network = replace(self.network, load_ns=total_ns(preparation), preparation=preparation)
        for shared in self._shared.values():
            shared.plan = replace(shared.plan, network=self.network)
        self._symbolic = {k: replace(x, network=self.network) for k, x in self._symbolic.items()}

    def latest_plans(self) -> list[model.Plan]:
        """The descriptions that a new plan may share."""
        return [shared.plan for shared in self._shared.values()] + [*self._symbolic.values()]

    def plan(
        self,
        plan: ExecutionPlan,
        shapes: InputShapes,
        preparation: model.Preparation,
        factories: Mapping[Backend, WorkloadFactory],
    ) -> tuple[model.Plan, Mapping[str, int]]:
        """A plan's description, an earlier one if that fits, and the values of its symbols."""
        given = zip(self._graph.inputs, shapes, strict=True)
        inputs = {info.name: info.shape for info, shape in given if shape is not None}
        work, rows = self._work_and_rows(plan, inputs)
        tensors = [plan.tensors[name] for name in rows.tensors]
        sizes = [x.shape if x.is_static else known_shape(x) for x in tensors]
        memory = _memory(plan, [x.stage.working_bytes for x in plan.stages], factories)
        seen = Observation(
            rows, work, inputs, cast(list[Shape], sizes), plan.tensors, memory, preparation
        )
        kinds = [x.dtype if x.is_static else (x.dtype, x.rank) for x in tensors]
        key = rows, tuple(kinds), tuple(map(len, seen.shapes))
        # Out of the table meanwhile: one that an exception leaves half refined must not stay.
        shared = self._shared.pop(key, None)
        if shared is None or not shared.admit(seen):
            shared = SharedDescription(seen, self.network, self._new_guid)
        _keep(self._shared, key, shared)
        return shared.plan, shared.sizes

    def over_symbols(
        self,
        plan: ExecutionPlan,
        rooms: Sequence[int],
        preparation: model.Preparation,
        factories: Mapping[Backend, WorkloadFactory],
    ) -> tuple[model.Plan, list[int]]:
        """The description of a plan over symbols, and the size that each of its symbols is."""
        inputs = {x.name: x.shape for x in self._graph.inputs if x.dtype is not None}
        work, rows = self._work_and_rows(plan, inputs)
        shapes, symbols = formulas_of({name: plan.tensors[name] for name in rows.tensors})
        memory = _memory(plan, rooms, factories)
        key = rows, tuple(shapes.values())
        described = self._symbolic.pop(key, None)
        if described is None or not all(map(covers, described.memory, memory)):
            seen = Observation(rows, work, inputs, (), plan.tensors, memory, preparation)
            described, _ = describe(
                seen, shapes, tuple(symbols), self.network, memory, self._new_guid
            )
        _keep(self._symbolic, key, described)
        return described, list(symbols.values())

    def with_rooms(
        self,
        described: model.Plan,
        plan: ExecutionPlan,
        rooms: Sequence[int],
        factories: Mapping[Backend, WorkloadFactory],
    ) -> model.Plan:
        """A description like one from `over_symbols`, which allows the stages more memory."""
        memory = _memory(plan, rooms, factories)
        key = next((k for k, x in self._symbolic.items() if _same_rows(x, described)), None)
        if key is not None and all(map(covers, self._symbolic[key].memory, memory)):
            return self._symbolic[key]
        rows = tuple(replace(row, guid=self._new_guid()) for row in described.workloads)
        described = replace(described, guid=self._new_guid(), workloads=rows, memory=memory)
        if key is not None:
            self._symbolic[key] = described
        return described

    def _work_and_rows(
        self, plan: ExecutionPlan, inputs: Iterable[str]
    ) -> tuple[list[Layer | Transfer], RowList]:
        work = [row for planned in plan.stages for row in planned.stage.rows]
        identity = tuple(inputs), self._identity(plan)
        rows = self._row_lists.pop(identity, None) or self._row_list(plan, inputs, work)
        _keep(self._row_lists, identity, rows)
        return work, rows

    def _identity(self, plan: ExecutionPlan) -> Hashable:
        """A value that is equal for plans with the same rows, also where it joins layers."""
        stages = tuple(
            (
                _backend_name(planned),
                planned.stage.device,
                *[
                    x
                    if x in self._own or isinstance(x, Transfer)
                    else (x.op, x.outputs, x.parts or x)
                    for x in planned.stage.rows
                ],
            )
            for planned in plan.stages
        )
        return stages, tuple([x.fallbacks for x in plan.placements.values()])

    def _row_list(
        self, plan: ExecutionPlan, inputs: Iterable[str], work: Iterable[Layer | Transfer]
    ) -> RowList:
        rows = tuple(row for planned in plan.stages for row in self._rows(planned, plan))
        operands = ((x.tensor,) if isinstance(x, Transfer) else cost.operands(x) for x in work)
        return RowList(rows, tuple(dict.fromkeys(chain(inputs, *operands))))

    def _rows(self, planned: PlannedStage, plan: ExecutionPlan) -> Iterator[Row]:
        place = _backend_name(planned), planned.stage.device
        for row in planned.stage.rows:
            if isinstance(row, Transfer):
                yield Row(self._copy(row, planned), *place, (), (row.tensor,), (row.tensor,))
            else:
                fallbacks = plan.placements[row].fallbacks
                yield Row(self.layer(row), *place, fallbacks, row.reads, row.writes)

    def _copy(self, row: Transfer, planned: PlannedStage) -> model.Layer:
        """Describe a transfer as an Input, Output or MemCopy layer."""
        backend, producer = _backend_name(planned), self._producers.get(row.tensor)
        if row.tensor in self._ends[not row.inward]:
            op, name = "Input" if row.inward else "Output", row.tensor
        else:
            op, name = "MemCopy", producer.name if producer else row.tensor
            name += f" {'to' if row.inward else 'from'} {backend}"
        # A tensor that goes to one backend twice needs a row, and so a name, each time.
        first = planned.segment.layers[0].name if planned.segment.layers else ""
        key = f"{row.inward} {row.tensor}", first
        if key not in self._copies:
            fed_by = (producer.guid,) if producer else ()
            self._copies[key] = model.Layer(
                self._new_guid(), reserve_name(self._names, name), op, (), fed_by
            )
        return self._copies[key]


def _keep(table: dict[Hashable, T], key: Hashable, value: T) -> None:
    """Add an entry as the most recent, and drop the oldest past the limit."""
    table[key] = value
    if len(table) > MAX_ROW_LISTS:
        del table[next(iter(table))]


def _same_rows(one: model.Plan, other: model.Plan) -> bool:
    """Whether two descriptions stem from the same one."""
    return one.input_formulas is other.input_formulas and one.preparation is other.preparation


def _memory(
    plan: ExecutionPlan, rooms: Sequence[int], factories: Mapping[Backend, WorkloadFactory]
) -> tuple[model.Memory, ...]:
    working: Counter[Backend] = Counter()
    for planned, room in zip(plan.stages, rooms, strict=True):
        if planned.backend and planned.backend in factories:
            working[planned.backend] += room
    return tuple(model.Memory(x.name, factories[x].weight_bytes, n) for x, n in working.items())


def with_weights_of(
    factories: Mapping[Backend, WorkloadFactory], memory: Iterable[model.Memory]
) -> tuple[model.Memory, ...]:
    """The memory of a plan, with the weights that the backends hold by now."""
    working = {x.backend: x.working_bytes for x in memory}
    return tuple(
        model.Memory(backend.name, factory.weight_bytes, working.get(backend.name, 0))
        for backend, factory in factories.items()
    )


def _backend_name(planned: PlannedStage) -> str:
    return planned.backend.name if planned.backend else "Runtime"


def _checksum(value: np.ndarray) -> tuple[int, int]:
    data = value.ravel("K").view(np.uint8)
    head = min(len(data), 1024 + len(data) % 8)
    return zlib.crc32(data[:head].data), int(data[head:].view(np.uint64).sum())
