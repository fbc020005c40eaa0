"""Describes a loaded network and its plans in the terms of `pipe.model`."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from ...pipe import model
from ..backends import Backend, Transfer, WorkloadFactory
from ..graph import Layer, PreCompiledLayer, Shape, Tensor, cost
from ..graph.graph import reserve_name
from ..passes import OptimizedNetwork
from .plan import ExecutionPlan, PlannedStage
from .specialise import InputShapes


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
        self._producers: dict[str, model.Layer] = {}
        self._names = dict.fromkeys((layer.name for layer in self._graph.layers), 1)
        layers = tuple(self.layer(x) for x in self._graph.layers if x in optimized.assignment)
        self.network = model.Network(new_guid(), name, layers, optimized.weights_hash)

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
            )
        for name in layer.writes:
            self._producers.setdefault(name, self._layers[layer.name])
        return self._layers[layer.name]

    def loaded(self, load_ns: int) -> None:
        self.network = replace(self.network, load_ns=load_ns)

    def plan(
        self,
        plan: ExecutionPlan,
        shapes: InputShapes,
        prepare_ns: int,
        factories: Mapping[Backend, WorkloadFactory],
    ) -> model.Plan:
        """Describe a plan, with a workload for each row."""
        working: Counter[Backend] = Counter()
        for planned in plan.stages:
            if planned.backend:
                working[planned.backend] += planned.stage.working_bytes
        inputs = zip(self._graph.inputs, shapes, strict=True)
        return model.Plan(
            self._new_guid(),
            self.network,
            tuple(
                self._transfer_workload(row, planned)
                if isinstance(row, Transfer)
                else self._layer_workload(row, planned, plan)
                for planned in plan.stages
                for row in planned.stage.rows
            ),
            tuple((info.name, shape) for info, shape in inputs if shape is not None),
            prepare_ns,
            tuple(model.Memory(x.name, factories[x].weight_bytes, n) for x, n in working.items()),
        )

    def _layer_workload(
        self, layer: Layer, planned: PlannedStage, plan: ExecutionPlan
    ) -> model.Workload:
        tensors, opaque = plan.tensors, isinstance(layer, PreCompiledLayer)
        return model.Workload(
            self._new_guid(),
            self.layer(layer),
            _backend_name(planned),
            tuple(_shape(tensors[name]) for name in layer.reads),
            tuple(_shape(tensors[name]) for name in layer.writes),
            cost.flops(layer, tensors),
            None if opaque else cost.traffic(layer, tensors),
            plan.placements[layer].fallbacks,
            planned.stage.device,
        )

    def _transfer_workload(self, row: Transfer, planned: PlannedStage) -> model.Workload:
        """Describe a transfer as an Input, Output or MemCopy workload."""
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
        tensor = planned.segment.tensors[row.tensor]
        shapes, size = (_shape(tensor),), 2 * tensor.nbytes if tensor.is_static else None
        return model.Workload(
            self._new_guid(),
            self._copies[key],
            backend,
            shapes,
            shapes,
            0,
            size,
            (),
            planned.stage.device,
        )


def _backend_name(planned: PlannedStage) -> str:
    return planned.backend.name if planned.backend else "Runtime"


def _shape(tensor: Tensor) -> Shape:
    shape = (None,) if tensor.shape is None else tensor.shape
    return tuple(size if isinstance(size, int) else -1 for size in shape)
