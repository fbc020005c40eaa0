"""Rebuilds networks and plans from real Arm NN's timeline, where declarations repeat."""

import itertools
from array import array
from collections import Counter
from dataclasses import dataclass, field

from ....model import Layer, Network, Plan, Workload
from ....model.structure import ENQUEUE
from ...packets import check_limits
from .structure import StructureChanges

MAX_NETWORKS = 256
"""Arm NN never reports an unload, so past this many the longest idle counts as unloaded."""
MAX_PLANS = 16
KEPT_BOUNDARY_WORKLOADS = 256
"""An input or output layer gains a workload on every inference. Only the latest are kept."""
FIRST_SYNTHETIC_GUID = 1 << 60
UNNAMED = "<Unnamed>"
ENQUEUEING_BACKENDS = ("GpuAcc", "GpuFsa")
"""Their workloads return once their work is queued, which is all that the timeline times."""


@dataclass(slots=True)
class _Layer:
    name: str = UNNAMED
    fed_by: dict[int, None] = field(default_factory=dict)
    feeds: bool = False
    networks: set[int] = field(default_factory=set)
    workloads: list[int] = field(default_factory=list)
    """Those that were linked to this layer before any other."""
    shares_workloads: bool = False
    """A re-report gave it a workload that another layer has too."""

    @property
    def boundary(self) -> bool:
        """Whether this is an input or output layer."""
        return not (self.fed_by and self.feeds)


@dataclass(slots=True)
class _Network:
    name: str
    children: dict[int, None] = field(default_factory=dict)
    layers: dict[int, Layer] = field(default_factory=dict)
    names: dict[str, int] = field(default_factory=dict)
    built: Network | None = None
    plans: dict[tuple[int, ...], tuple[Plan, list[int]]] = field(default_factory=dict)
    """By the layers that ran: the plan, and the places of those that are its rows."""
    constants: set[int] = field(default_factory=set)


class ArmNNStructureReader:
    """The `StructureReader` for streams that Arm NN wrote.

    Arm NN has no plans, so each order in which layers were seen to run becomes one, inputs and
    outputs included.
    """

    def __init__(self, process_name: str) -> None:
        self.lacks_structure = False
        """A network ran that was never declared, as happens after a late acknowledgement."""
        self._process_name = process_name
        self._load_order, self._guids = itertools.count(), itertools.count(FIRST_SYNTHETIC_GUID)
        self._networks: dict[int, _Network] = {}
        self._layers: dict[int, _Layer] = {}
        self._backends: dict[int, str] = {}
        self._first_owners: dict[int, int] = {}
        self._layers_to_trim: set[int] = set()
        self._changes = StructureChanges()
        self._links = self._text_bytes = 0

    @property
    def workload_count(self) -> int:
        return len(self._backends)

    def tag(self, guid: int, attribute: str, value: str) -> None:
        if attribute == "backendId":
            self._backends[guid] = value[:64]
        elif attribute == "name":
            layer = self._layers.setdefault(guid, _Layer(""))
            self._text_bytes += len(value) - len(layer.name)
            layer.name = value
        elif (attribute, value) == ("type", "network") and guid not in self._networks:
            self._networks[guid] = _Network(f"{self._process_name}-{next(self._load_order)}")
        self._check_limits()

    def link(self, head: int, attribute: str, tail: int) -> None:
        layer = self._layers.get(tail)
        if attribute == "connection" and layer and head in self._layers:
            self._links += head not in layer.fed_by
            layer.fed_by[head] = None
            self._layers[head].feeds = True
        elif attribute == "child" and layer and head in self._networks:
            self._links += head not in layer.networks
            self._networks[head].children[tail] = None
            layer.networks.add(head)
        elif attribute == "child" and tail in self._backends:
            self._link_workload(head, tail)
        self._check_limits()

    def end(self, guid: int) -> None:
        if guid in self._networks:
            network = self._networks[guid]
            self._changes.unloaded.append(self._build(guid))
            self._changes.retired += (plan for plan, _ in network.plans.values())
            del self._networks[guid]
            for child in network.children:
                self._release(child, guid)

    def find_plan(self, network: int, workloads: bytes) -> tuple[Plan, list[int] | None] | None:
        if (state := self._networks.pop(network, None)) is None:
            self.lacks_structure = True
            return None
        self._networks[network] = state  # now the most recently used
        guids = array("q", workloads).tolist()
        owners = self._owners(guids)
        # A workload whose layer a cut-off report never reached stands for that layer.
        layers = [
            guid if owner is None and guid in self._first_owners else owner
            for guid, owner in zip(guids, owners, strict=True)
        ]
        rows = [
            row
            for row, layer in enumerate(layers)
            if layer in state.children or layer == guids[row]
        ]
        order = tuple(layer for row in rows if (layer := layers[row]) is not None)
        if order not in state.plans:
            if len(state.plans) >= MAX_PLANS or not self._is_complete_run(state, order):
                return None
            backends = [self._backends[guids[row]] for row in rows]
            state.plans[order] = self._make_plan(network, order, backends)
        plan, places = state.plans[order]
        return plan, [rows[place] for place in places] if len(places) < len(guids) else None

    def _make_plan(
        self, network: int, order: tuple[int, ...], backends: list[str]
    ) -> tuple[Plan, list[int]]:
        """A new plan for the layers that ran, and the places in `order` of those that it keeps."""
        state, built = self._networks[network], self._build(network)
        places = [place for place, guid in enumerate(order) if guid not in state.constants]
        rows = tuple(
            Workload(
                next(self._guids),
                state.layers.get(order[place]) or Layer(order[place], f"<layer {place}>"),
                backends[place],
                device=ENQUEUE if backends[place] in ENQUEUEING_BACKENDS else None,
            )
            for place in places
        )
        self._changes.plans.append(plan := Plan(next(self._guids), built, rows))
        return plan, places

    def take_changes(self, last: bool) -> StructureChanges:
        """Return and clear the changes, after evicting networks and workloads past the limits.

        A network is announced when it first runs: nothing else shows that it is complete.
        """
        for guid in self._networks if last else ():
            self._build(guid)
        while len(self._networks) > MAX_NETWORKS:
            self.end(next(iter(self._networks)))
        for guid in self._layers_to_trim & self._layers.keys():
            layer = self._layers[guid]
            if layer.boundary and not layer.shares_workloads:
                self._drop_workloads(layer.workloads[:-KEPT_BOUNDARY_WORKLOADS])
                del layer.workloads[:-KEPT_BOUNDARY_WORKLOADS]
        self._layers_to_trim.clear()
        changes, self._changes = self._changes, StructureChanges()
        return changes

    def _check_limits(self) -> None:
        entities = len(self._networks) + len(self._layers) + len(self._backends) + self._links // 4
        check_limits(entities, self._text_bytes)

    def _link_workload(self, guid: int, workload: int) -> None:
        layer, first = self._layers.get(guid), self._first_owners.get(workload)
        if layer is None:
            if first is None:  # an input of a network that was never declared
                del self._backends[workload]
        elif first is None:
            self._first_owners[workload] = guid
            layer.workloads.append(workload)
            if len(layer.workloads) > 2 * KEPT_BOUNDARY_WORKLOADS:
                self._layers_to_trim.add(guid)
        elif first != guid:
            layer.shares_workloads = self._layers[first].shares_workloads = True

    def _owners(self, workloads: list[int]) -> list[int | None]:
        """The layer of each workload. The first link wins, unless it too came from a re-report."""
        owners = list(map(self._first_owners.get, workloads))
        if len(set(owners)) == len(owners):
            return owners
        paired: dict[int, int | None] = {}
        for guid, count in Counter(owners).items():
            if guid is not None and (count > 1 or self._layers[guid].shares_workloads):
                paired |= self._match_by_guid(guid)
        return [paired.get(each, owner) for each, owner in zip(workloads, owners, strict=True)]

    def _match_by_guid(self, guid: int) -> dict[int, int | None]:
        """Map workloads to their true layers, after a re-report gave them all to the first.

        Sorted by GUID, the workloads are in the order of the layers.
        """
        layer = self._layers[guid]
        each = len(layer.workloads) // max(len(layer.networks), 1)
        if each < 2 or not layer.networks:
            return {}
        children = self._networks[min(layer.networks)].children
        layers = [child for child in children if self._layers[child].shares_workloads] or [guid]
        places = (index % each for index in itertools.count())
        return {
            workload: layers[place] if place < len(layers) else None  # it was cut short
            for workload, place in zip(sorted(layer.workloads), places, strict=False)
        }

    def _is_complete_run(self, state: _Network, order: tuple[int, ...]) -> bool:
        """Whether no layer ran twice, and every inner layer that has a workload ran."""
        ran = set(order)
        layers = ((guid, self._layers[guid]) for guid in state.children if guid not in ran)
        missed = (not it.boundary and (it.workloads or it.shares_workloads) for _, it in layers)
        return 0 < len(ran) == len(order) and not any(missed)

    def _build(self, guid: int) -> Network:
        """The `Network` of this GUID, which is created and announced on the first call."""
        state = self._networks[guid]
        state.constants |= self._unnamed_constants(state)
        for child in state.children:
            if child not in state.layers and child not in state.constants:
                layer = self._layers[child]
                fed_by = tuple(each for each in layer.fed_by if each not in state.constants)
                state.layers[child] = Layer(child, _unique(layer.name, state.names), fed_by=fed_by)
        if state.built is None:
            state.built = Network(guid, state.name, tuple(state.layers.values()))
            self._changes.networks.append(state.built)
        return state.built

    def _unnamed_constants(self, state: _Network) -> set[int]:
        """The layers that only hold weights, which later versions of Arm NN run as workloads.

        Like inputs they read nothing. But their workloads are made by the load, and so are older
        than those of the layers after them.
        """
        layers = {guid: self._layers[guid] for guid in state.children}
        inner = (it.workloads[0] for it in layers.values() if it.workloads and not it.boundary)
        newest = max(inner, default=-1)
        return {
            guid
            for guid, it in layers.items()
            if it.name == UNNAMED
            and not it.fed_by
            and (it.shares_workloads or (it.workloads and it.workloads[0] < newest))
        }

    def _release(self, guid: int, network: int) -> None:
        layer = self._layers[guid]
        layer.networks.discard(network)
        self._links -= 1
        if not layer.networks:
            del self._layers[guid]
            self._links -= len(layer.fed_by)
            self._text_bytes -= len(layer.name)
            self._drop_workloads(layer.workloads)

    def _drop_workloads(self, workloads: list[int]) -> None:
        for workload in workloads:
            del self._first_owners[workload], self._backends[workload]


def _unique(name: str, taken: dict[str, int]) -> str:
    candidate = name
    while candidate in taken:
        taken[name] += 1
        candidate = f"{name}_{taken[name]}"
    taken[candidate] = 1
    return candidate
