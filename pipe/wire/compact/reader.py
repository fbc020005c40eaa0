"""Decodes one process's compact messages into batches."""

import json
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from ....errors import ProtocolError
from ...model import (
    Batch,
    ClockAnchor,
    Counter,
    CounterSample,
    Fact,
    Inferences,
    Network,
    Plan,
    Process,
)
from ...model.inferences import Failure
from ..packets import MAX_ENTITIES, MAX_TEXT_BYTES, ParseGuard, check_limits
from ..values import natural
from . import layout
from .declarations import Declaration
from .splitting import PACKET_SAMPLES
from .tables import HEAD, PACKET_FIGURES, TIMED, figures, unpack_table

Item = TypeVar("Item")

_BATCH_GUARD = ParseGuard("compact batch")


class UndeclaredError(ProtocolError):
    """A message refers to an id that is not declared. It has had no effect, and can be retried."""

    number = 0


class _Declared(dict[int, Item]):
    def __missing__(self, number: int) -> NoReturn:
        error = UndeclaredError(f"id {number!r:.30} was never declared as what it is used for")
        error.number = number
        raise error


class Reader:
    """Keeps a stream's declarations, and decodes its batches against them."""

    def __init__(self) -> None:
        self._processes, self._facts = _Declared[Process](), _Declared[Fact]()
        self._networks, self._plans = _Declared[Network](), _Declared[Plan]()
        self._counters = _Declared[Counter]()
        self._tables: dict[type, _Declared[Any]] = {
            Process: self._processes, Fact: self._facts, Counter: self._counters,
            Network: self._networks, Plan: self._plans,
        }  # fmt: skip
        self._sizes: dict[int, tuple[int, int]] = {}
        self._entities = self._text_bytes = 0
        self._unannounced: set[int] = set()
        """The `id()` of each network and plan that no batch has listed yet."""

    @property
    def process(self) -> Process | None:
        return self._processes.get(layout.PROCESS_ID)

    def declare(self, number: int, data: bytes) -> None:
        """Read the declaration of an id. A repeat is ignored."""
        if number in self._sizes:
            return
        with ParseGuard("declaration"):
            declaration = Declaration(data, MAX_TEXT_BYTES - self._text_bytes)
            text_bytes = self._text_bytes + declaration.text_bytes
            check_limits(self._entities, text_bytes)
            item = declaration.read(self._networks, MAX_ENTITIES - self._entities)
            check_limits(self._entities + declaration.entities, text_bytes)
        self._sizes[number] = declaration.entities, declaration.text_bytes
        self._entities, self._text_bytes = self._entities + declaration.entities, text_bytes
        if item is not None:
            self._tables[type(item)][number] = item
        if isinstance(item, Network | Plan):
            self._unannounced.add(id(item))

    def decode(self, body: bytes, cut_short: bool = False) -> Batch:
        """Decode a batch. With `cut_short`, keep the whole inferences of one that lacks its end."""
        with _BATCH_GUARD:
            flags, stamp_ns, unix_ns, position, cpu_ns, note_bytes, samples, running, tables = (
                layout.HEADER.unpack_from(body)
            )
            at = layout.HEADER.size
            text = body[at : (at := at + note_bytes)]
            sample_data = body[at : (at := at + samples * layout.SAMPLE.size)]
            running_data = body[at : (at := at + running * layout.IN_FLIGHT.size)]
            if at > len(body) or samples > PACKET_SAMPLES or position < 0 or cpu_ns < 0:
                raise ValueError("its header does not fit it")
            notes = json.loads(text) if text else {}
            blocks: list[Inferences] = []
            try:
                blocks += self._read_tables(body, at, tables, notes)
            except (struct.error, ValueError):
                if not cut_short:
                    raise
            batch = Batch(
                self._processes[layout.PROCESS_ID],
                ClockAnchor(stamp_ns, unix_ns) if flags & layout.HAS_ANCHOR else None,
                inferences=tuple(blocks),
                counters=tuple([
                    CounterSample(self._counters[number], time_ns, value)
                    for number, time_ns, value in layout.SAMPLE.iter_unpack(sample_data)
                ]),
                in_flight=dict(layout.IN_FLIGHT.iter_unpack(running_data))
                if flags & layout.HAS_IN_FLIGHT
                else None,
                last=bool(flags & layout.LAST),
                position=position if flags & layout.HAS_POSITION else None,
                telemetry_cpu_ns=cpu_ns if flags & layout.HAS_CPU else None,
            )  # fmt: skip
            return self._with_notes(batch, notes) if notes or self._unannounced else batch

    def _read_tables(
        self, body: bytes, at: int, tables: int, notes: dict[str, Any]
    ) -> Iterator[Inferences]:
        failed: dict[int, dict[int, str]] = {}
        reasons = {at: str(text) for text, places in notes.get("reasons", ()) for at in places}
        for place, (table, index, name) in enumerate(notes.get("errors", ())):
            error = Failure(str(name), reasons.get(place, ""))
            failed.setdefault(table, {})[natural(index)] = error
        total = 0
        for table in range(tables):
            head = HEAD.unpack_from(body, at)
            plan, count, names = self._plans[head[1]], head[2], failed.get(table, {})
            facts = max(sum(head[4:9]) - TIMED - 1, 0)
            total += figures(count, head[3], len(plan.workloads), facts)
            if total > PACKET_FIGURES and (count > 1 or tables > 1):
                raise ProtocolError(f"a compact batch holds over {PACKET_FIGURES} figures")
            if names and max(names) >= count:
                raise ValueError("an error belongs to no inference")
            if (runs := unpack_table(body, at, head, plan, self._facts, names)) is not None:
                yield runs
            if (at := at + head[0]) > len(body):
                raise ValueError("a table runs past its end")

    def _with_notes(self, batch: Batch, notes: dict[str, Any]) -> Batch:
        """The batch with its drops and its changes of structure. What it ends is then forgotten.

        A network or plan that no batch has listed is listed by the first that uses it.
        """

        def listed(key: str, declared: _Declared[Item]) -> list[Item]:
            return [declared[number] for number in dict.fromkeys(notes.get(key, ()))]

        def with_new(items: list[Item], used: list[Item]) -> tuple[Item, ...]:
            new = (item for item in used if id(item) in self._unannounced)
            return tuple({id(item): item for item in (*items, *new)}.values())

        plans = with_new(listed("plans", self._plans), [runs.plan for runs in batch.inferences])
        batch = replace(
            batch,
            networks=with_new(listed("networks", self._networks), [x.network for x in plans]),
            plans=plans,
            dropped={str(point)[:64]: natural(n) for point, n in notes.get("dropped", ())[:16]},
            retired=tuple(listed("retired", self._plans)),
            unloaded=tuple(listed("unloaded", self._networks)),
        )
        for item in (*batch.networks, *batch.plans):
            self._unannounced.discard(id(item))
        self._forget({natural(number) for number in notes.get("forget", ())})
        return batch

    def _forget(self, numbers: set[int]) -> None:
        """Let go of these ids, and of the plans of any network among them."""
        if networks := {id(self._networks[n]) for n in numbers if n in self._networks}:
            numbers |= {n for n, plan in self._plans.items() if id(plan.network) in networks}
        for number in numbers - {layout.PROCESS_ID}:
            entities, text_bytes = self._sizes.pop(number, (0, 0))
            self._entities -= entities
            self._text_bytes -= text_bytes
            for declared in self._tables.values():
                self._unannounced.discard(id(declared.pop(number, None)))
