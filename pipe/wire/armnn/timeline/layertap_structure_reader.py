"""Rebuilds the networks and plans that `structure_writer` wrote."""

import itertools
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....model import Fallback, Layer, Memory, Network, Plan, Shape, Workload
from ...packets import check_limits
from ...values import (
    FormulaCodec,
    check_parents,
    int64,
    read_preparation,
    read_settings,
    read_shape,
)
from ..strings import unescape
from .structure import StructureChanges, leaf_mask
from .structure_writer import NETWORK_DONE, PLAN_DONE


@dataclass(slots=True)
class _Node:
    """The labels and links read so far of one entity."""

    tags: dict[str, str] = field(default_factory=dict)
    parent: int | None = None
    fed_by: list[int] = field(default_factory=list)

    def optional(self, key: str) -> str | None:
        return self.text(key) if key in self.tags else None

    def text(self, key: str) -> str:
        pieces = [self.tags[key]]
        while (piece := self.tags.get(f"{key}.{len(pieces)}")) is not None:
            pieces.append(piece)
        return unescape("".join(pieces))

    def number(self, key: str) -> int | None:
        return int64(int(self.tags[key])) if key in self.tags else None

    def each(self, key: str) -> Iterator[str]:
        keys = (f"{key}.{index}" for index in itertools.count())
        return map(self.text, itertools.takewhile(self.tags.__contains__, keys))

    def parsed(self, key: str, default: object = None) -> Any:
        return json.loads(self.text(key)) if key in self.tags else default

    def shapes(self, key: str) -> tuple[Shape, ...]:
        return tuple(map(read_shape, json.loads(self.text(key))))


class LayertapStructureReader:
    """The `StructureReader` for streams that layertap wrote.

    A network or plan is written in one piece, so only one is ever half read.
    """

    def __init__(self) -> None:
        self.networks: dict[int, Network] = {}
        self.plans: dict[int, Plan] = {}
        self._layers: dict[int, dict[int, Layer]] = {}
        self._by_rows: dict[bytes, Plan] = {}
        self._nodes: dict[int, _Node] = {}
        self._changes = StructureChanges()
        self._sizes: dict[int, tuple[int, int]] = {}
        self._entities = self._text_bytes = self._pending_bytes = 0

    def tag(self, guid: int, attribute: str, value: str) -> None:
        if guid not in self._nodes:
            self._nodes[guid] = _Node()
        self._nodes[guid].tags[attribute] = value
        self._grow(len(value) + 32)
        if attribute == NETWORK_DONE:
            self._finish_network(guid)
        elif attribute == PLAN_DONE:
            self._finish_plan(guid)

    def link(self, head: int, attribute: str, tail: int) -> None:
        if (node := self._nodes.get(tail)) is None:
            return
        if attribute == "child":
            node.parent = head
        elif attribute == "connection":
            node.fed_by.append(head)
            self._grow(32)

    def end(self, guid: int) -> None:
        if guid in self.plans:
            self._changes.retired.append(self.plans[guid])
        elif guid in self.networks:
            self._changes.unloaded.append(self.networks[guid])

    def find_plan(self, network: int, workloads: bytes) -> tuple[Plan, None] | None:
        plan = self._by_rows.get(workloads)
        return None if plan is None else (plan, None)

    def take_changes(self, last: bool) -> StructureChanges:
        """Return and clear the changes.

        What has ended is forgotten only now, when its last inferences have been read.
        """
        changes, self._changes = self._changes, StructureChanges()
        self.forget(changes.retired, changes.unloaded)
        return changes

    def forget(self, plans: list[Plan], networks: list[Network]) -> None:
        """Remove plans and networks that have ended.

        They are matched by identity: one that has been declared again since is another object.
        """
        for network in networks:
            if self.networks.get(network.guid) is network:
                del self.networks[network.guid], self._layers[network.guid]
                self._account(network.guid, 0, 0)
                plans = plans + [plan for plan in self.plans.values() if plan.network is network]
        for plan in plans:
            if self.plans.get(plan.guid) is plan:
                del self.plans[plan.guid]
                self._by_rows.pop(_row_key(plan), None)
                self._account(plan.guid, 0, 0)

    def _grow(self, size: int) -> None:
        self._pending_bytes += size
        check_limits(self._entities + len(self._nodes), self._text_bytes + self._pending_bytes)

    def _account(self, guid: int, entities: int, text_bytes: int) -> None:
        """Set what a network or plan counts against the stream's limits."""
        old_entities, old_bytes = self._sizes.pop(guid, (0, 0))
        self._entities += entities - old_entities
        self._text_bytes += text_bytes - old_bytes
        if entities:
            self._sizes[guid] = entities, text_bytes

    def _take_nodes(self, guid: int) -> tuple[dict[int, _Node], dict[int, Layer]]:
        nodes, self._nodes = self._nodes, {}
        self._account(guid, len(nodes), self._pending_bytes)
        self._pending_bytes = 0
        layers = {
            guid: Layer(
                guid,
                node.text("name"),
                node.optional("op"),
                tuple(node.each("source")),
                tuple(node.fed_by),
                tuple(node.each("member")),
                node.optional("module"),
            )
            for guid, node in nodes.items()
            if node.tags.get("type") == "layer"
        }
        return nodes, layers

    def _finish_network(self, guid: int) -> None:
        nodes, self._layers[guid] = self._take_nodes(guid)
        node, layers = nodes[guid], tuple(self._layers[guid].values())
        self.networks[guid] = Network(
            guid,
            node.text("name"),
            layers,
            node.optional("weightsHash"),
            node.number("loadNs"),
            read_preparation(node.parsed("preparation")),
            read_settings(node.parsed("settings", ())),
        )
        self._changes.networks.append(self.networks[guid])

    def _finish_plan(self, guid: int) -> None:
        nodes, added = self._take_nodes(guid)
        node = nodes[guid]
        network = self.networks[int(node.tags["network"])]
        own = self._layers[network.guid]
        rows = [
            (row_guid, row, added.get(row.parent) or own[row.parent])
            for row_guid, row in nodes.items()
            if row.tags.get("type") == "workload" and row.parent is not None
        ]
        codec = FormulaCodec.reading(node.parsed("symbols", []), len(rows))
        workloads = tuple(_workload(*row, codec) for row in rows)
        check_parents(workloads)
        inputs = map(json.loads, node.each("input"))
        memory = map(json.loads, node.each("memory"))
        plan = Plan(
            guid,
            network,
            workloads,
            tuple((str(name), read_shape(shape)) for name, shape in inputs),
            node.number("prepareNs"),
            tuple(Memory(str(backend), *read_shape(sizes)) for backend, *sizes in memory),
            codec.symbols,
            codec.read_inputs(node.parsed("inputFormulas", ())),
            read_preparation(node.parsed("preparation")),
        )
        if guid in self.plans:
            self._by_rows.pop(_row_key(self.plans[guid]), None)
        self.plans[guid] = plan
        if workloads:
            self._by_rows[_row_key(plan)] = plan
        self._changes.plans.append(plan)


def _row_key(plan: Plan) -> bytes:
    leaves = itertools.compress(plan.workloads, leaf_mask(plan))
    return array("q", [workload.guid for workload in leaves]).tobytes()


def _workload(guid: int, node: _Node, layer: Layer, codec: FormulaCodec) -> Workload:
    return Workload(
        guid,
        layer,
        node.text("backendId"),
        node.shapes("inputShapes"),
        node.shapes("outputShapes"),
        node.number("flops"),
        node.number("bytes"),
        tuple(Fallback(*map(str, json.loads(text))) for text in node.each("fallback")),
        node.optional("device"),
        node.number("parent"),
        codec.read(node.parsed("formulas")),
    )
