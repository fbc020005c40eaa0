"""Encodes one process's batches as compact messages."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from ...model import Batch, Counter, Fact, Inferences, Network, Plan, Process
from ...model.inferences import reason_of
from ..values import to_json
from . import declarations, layout
from .tables import pack_table

MAX_DECLARED_FACTS = 4096
"""Past so many the oldest are forgotten, and declared again if they return."""

_MAX_REASONS = 16


@dataclass(slots=True)
class Encoded:
    """One batch's messages. The declarations go first."""

    declarations: dict[int, bytes] = field(default_factory=dict)
    """What this batch is the first to use, by id."""
    batch: bytes = b""
    forgotten: list[int] = field(default_factory=list)
    """The ids that no later batch uses."""


class Writer:
    """Declares all that a batch refers to, once, under an id that is never used again.

    So a batch can be read wherever its declarations are known, whatever else was lost.
    """

    def __init__(self, process: Process) -> None:
        self.process_declaration = declarations.write_process(process)
        """Has the id PROCESS_ID, and goes before all else."""
        self._ids = itertools.count(layout.PROCESS_ID + 1)
        self._facts: dict[Fact, int] = {}
        self._counters: dict[int, tuple[Counter, int]] = {}
        self._networks: dict[int, int] = {}
        self._layers: dict[int, set[int]] = {}
        self._plans: dict[int, tuple[int, int]] = {}
        """Each plan's id, and its network's GUID."""
        self._out = Encoded()

    def encode(self, batch: Batch) -> Encoded:
        """Encode a batch that `split` gave."""
        blocks = [runs for runs in batch.inferences if len(runs)]
        notes: dict[str, Any] = {
            "networks": [self._network(network) for network in batch.networks],
            "plans": [self._plan(plan) for plan in batch.plans],
            "retired": [self._plan(plan) for plan in batch.retired],
            "unloaded": [self._network(network) for network in batch.unloaded],
            "dropped": list(batch.dropped.items()),
            "errors": [
                [table, index, name]
                for table, runs in enumerate(blocks)
                for index, name in runs.errors.items()
            ],
            "reasons": _reasons(blocks),
        }
        samples = [
            layout.SAMPLE.pack(self._counter(sample.counter), sample.time_ns, sample.value)
            for sample in batch.counters
        ]
        in_flight = [
            layout.IN_FLIGHT.pack(guid, max(count, 0))
            for guid, count in (batch.in_flight or {}).items()
        ]
        tables = [pack_table(runs, self._plan(runs.plan), self._fact) for runs in blocks]
        self._forget_ended(batch)
        notes["forget"] = self._out.forgotten
        notes = {key: value for key, value in notes.items() if value}
        text = to_json(notes).encode() if notes else b""
        header = _header(batch, len(text), len(samples), len(in_flight), len(tables))
        out, self._out = self._out, Encoded()
        out.batch = b"".join([header, text, *samples, *in_flight, *tables])
        return out

    def _declare(self, declaration: bytes) -> int:
        self._out.declarations[number := next(self._ids)] = declaration
        return number

    def _fact(self, fact: Fact) -> int:
        if (number := self._facts.get(fact)) is None:
            number = self._facts[fact] = self._declare(declarations.write_fact(fact))
        return number

    def _counter(self, counter: Counter) -> int:
        known, number = self._counters.get(counter.uid, (None, 0))
        if known is not counter and known != counter:
            if known is not None:
                self._out.forgotten.append(number)
            number = self._declare(declarations.write_counter(counter))
            self._counters[counter.uid] = counter, number
        return number

    def _network(self, network: Network) -> int:
        if network.guid not in self._networks:
            self._networks[network.guid] = self._declare(declarations.write_network(network))
            self._layers[network.guid] = {layer.guid for layer in network.layers}
        return self._networks[network.guid]

    def _plan(self, plan: Plan) -> int:
        if plan.guid not in self._plans:
            network_id = self._network(plan.network)
            declaration = declarations.write_plan(plan, network_id, self._layers[plan.network.guid])
            self._plans[plan.guid] = self._declare(declaration), plan.network.guid
        return self._plans[plan.guid][0]

    def _forget_ended(self, batch: Batch) -> None:
        forgotten, plans = self._out.forgotten, {plan.guid for plan in batch.retired}
        if networks := {network.guid for network in batch.unloaded}:
            plans |= {guid for guid, (_, owner) in self._plans.items() if owner in networks}
        forgotten += (self._plans.pop(guid)[0] for guid in plans)
        for guid in networks:
            forgotten.append(self._networks.pop(guid))
            del self._layers[guid]
        while len(self._facts) > MAX_DECLARED_FACTS:
            forgotten.append(self._facts.pop(next(iter(self._facts))))


def _header(batch: Batch, *counts: int) -> bytes:
    anchor, position, cpu_ns = batch.anchor, batch.position, batch.telemetry_cpu_ns
    flags = (
        layout.LAST * batch.last
        | layout.HAS_ANCHOR * (anchor is not None)
        | layout.HAS_POSITION * (position is not None)
        | layout.HAS_CPU * (cpu_ns is not None)
        | layout.HAS_IN_FLIGHT * (batch.in_flight is not None)
    )
    times = (anchor.stamp_ns, anchor.unix_ns) if anchor else (0, 0)
    return layout.HEADER.pack(flags, *times, position or 0, cpu_ns or 0, *counts)


def _reasons(blocks: list[Inferences]) -> list[tuple[str, list[int]]]:
    """The first few messages of the failures, each with the places in `errors` that it is of."""
    places: dict[str, list[int]] = {}
    for place, error in enumerate(error for runs in blocks for error in runs.errors.values()):
        if reason := reason_of(error):
            places.setdefault(reason, []).append(place)
    return list(places.items())[:_MAX_REASONS]
