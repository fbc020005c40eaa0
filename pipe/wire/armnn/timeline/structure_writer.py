"""Writes networks and plans as timeline messages: Arm NN's pattern, with our facts as labels."""

from collections.abc import Iterable
from dataclasses import astuple

from ....model import Layer, Network, Plan, Workload
from ...values import FormulaCodec, parents_of, to_json, write_preparation
from .messages import END, START, MessageWriter

NETWORK_DONE, PLAN_DONE = "layerCount", "rowCount"
"""The last attribute written for each. A reader then has the whole of it."""
MAX_ENDED_GUIDS = 4096


class StructureWriter:
    """Declares each network and plan once until `forget`, in size linear in its layers."""

    def __init__(self, messages: MessageWriter, pid: int) -> None:
        self.messages, self._pid = messages, pid
        self._layers: dict[int, set[int]] = {}
        self._plans: dict[int, int] = {}
        self._started: set[int] = set()
        self._ended: dict[int, None] = {}

    def forget(self, messages: MessageWriter) -> None:
        """Have everything declared again, to `messages`. Only START and END are never repeated."""
        self.messages = messages
        self._layers.clear()
        self._plans.clear()

    def network(self, network: Network, time_ns: int) -> None:
        out, guid = self.messages, network.guid
        if guid in self._layers:
            return
        out.entity(guid, "network")
        if guid not in self._started and guid not in self._ended:
            self._started.add(guid)
            out.event(guid, START, time_ns, self._pid)
        out.tag(guid, "processId", self._pid)
        out.tag(guid, "name", network.name)
        out.tag(guid, "weightsHash", network.weights_hash)
        out.tag(guid, "loadNs", network.load_ns)
        self._tag_json(guid, "preparation", write_preparation(network.preparation))
        self._tag_json(guid, "settings", network.settings)
        self._layers[guid] = set()
        self._layers[guid] = self._add_layers(guid, network.layers)
        out.tag(guid, NETWORK_DONE, len(network.layers))

    def plan(self, plan: Plan, time_ns: int) -> None:
        out, guid = self.messages, plan.guid
        if guid in self._plans:
            return
        self.network(plan.network, time_ns)
        self._plans[guid] = plan.network.guid
        out.entity(guid, "plan")
        out.tag(guid, "network", plan.network.guid)
        out.tag(guid, "prepareNs", plan.prepare_ns)
        self._tag_each(guid, "input", map(to_json, plan.input_shapes))
        self._tag_each(guid, "memory", (to_json(astuple(use)) for use in plan.memory))
        codec = FormulaCodec(plan.symbols, len(plan.workloads))
        self._tag_json(guid, "symbols", codec.symbols)
        self._tag_json(guid, "inputFormulas", codec.write_inputs(plan.input_formulas))
        self._tag_json(guid, "preparation", write_preparation(plan.preparation))
        self._add_layers(plan.network.guid, [workload.layer for workload in plan.workloads])
        for workload, parent in zip(plan.workloads, parents_of(plan.workloads), strict=True):
            self._workload(workload, guid)
            out.tag(workload.guid, "parent", parent)
            self._tag_json(workload.guid, "formulas", codec.write(workload.formulas))
        out.tag(guid, PLAN_DONE, len(plan.workloads))

    def end(self, item: Network | Plan, time_ns: int) -> None:
        """Write the END of a network or plan that was declared."""
        guid = item.guid
        if self._plans.pop(guid, None) is None and self._layers.pop(guid, None) is None:
            return
        if isinstance(item, Network):
            self._started.discard(guid)
            self._plans = {plan: owner for plan, owner in self._plans.items() if owner != guid}
        if guid not in self._ended:
            self.messages.event(guid, END, time_ns, self._pid)
            self._ended[guid] = None
            if len(self._ended) > MAX_ENDED_GUIDS:
                del self._ended[next(iter(self._ended))]

    def _add_layers(self, network: int, layers: Iterable[Layer]) -> set[int]:
        out, own = self.messages, self._layers[network]
        new = {layer.guid: layer for layer in layers if layer.guid not in own}
        for guid, layer in new.items():
            out.entity(guid)
            out.tag(guid, "name", layer.name)
            out.tag(guid, "type", "layer")
            out.link(network, "child", guid)
            out.tag(guid, "op", layer.op)
            out.tag(guid, "module", layer.module)
            self._tag_each(guid, "source", layer.sources)
            self._tag_each(guid, "member", layer.members)
        for guid, layer in new.items():
            for source in layer.fed_by:
                if source in new or source in own:
                    out.link(source, "connection", guid)
        return set(new)

    def _workload(self, workload: Workload, plan: int) -> None:
        out, guid = self.messages, workload.guid
        out.entity(guid, "workload")
        out.tag(guid, "backendId", workload.backend)
        out.link(workload.layer.guid, "child", guid)
        out.tag(guid, "plan", plan)
        out.tag(guid, "inputShapes", to_json(workload.input_shapes))
        out.tag(guid, "outputShapes", to_json(workload.output_shapes))
        out.tag(guid, "flops", workload.flops)
        out.tag(guid, "bytes", workload.bytes)
        out.tag(guid, "device", workload.device)
        self._tag_each(guid, "fallback", (to_json(astuple(f)) for f in workload.fallbacks))

    def _tag_json(self, guid: int, attribute: str, value: object) -> None:
        if value:
            self.messages.tag(guid, attribute, to_json(value))

    def _tag_each(self, guid: int, attribute: str, values: Iterable[str]) -> None:
        for index, value in enumerate(values):
            self.messages.tag(guid, f"{attribute}.{index}", value)
