"""Declarations: the process, and each fact, counter, network and plan, as compressed JSON lines.

The first line is an object with a `kind`. Further lines list a network's layers, or a plan's own
layers and its rows. A key whose value is empty is left out, and a reader ignores a key that it does
not know.
"""

import io
import json
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, fields
from sys import intern
from typing import Any

from ....errors import ConfigurationError, ProtocolError
from ...model import Counter, Fact, Fallback, Layer, Memory, Network, Plan, Process, Workload
from ..packets import MAX_COMPACT_BODY
from ..values import (
    FormulaCodec,
    check_parents,
    int64,
    optional_int64,
    optional_text,
    parents_of,
    process_fields,
    read_counter,
    read_preparation,
    read_process,
    read_settings,
    read_shape,
    to_json,
    write_preparation,
)

MAX_PROCESS_BYTES = 1 << 20
_ITEMS_A_LINE = 256

Fields = dict[str, Any]


def write_process(process: Process) -> bytes:
    return _pack({"kind": "process", **process_fields(process, MAX_PROCESS_BYTES - 64)})


def write_fact(fact: Fact) -> bytes:
    return _pack({"kind": "fact", **asdict(fact)})


def write_counter(counter: Counter) -> bytes:
    return _pack({"kind": "counter", **asdict(counter)})


def write_network(network: Network) -> bytes:
    head = _present(
        kind="network",
        guid=network.guid,
        name=network.name,
        weights_hash=network.weights_hash,
        load_ns=network.load_ns,
        preparation=write_preparation(network.preparation),
        settings=network.settings,
    )
    layers = [_write_layer(layer) for layer in network.layers]
    return _pack(head, layers=layers, omitted=network.omitted)


def write_plan(plan: Plan, network_id: int, shared: Container[int]) -> bytes:
    """`shared` has the GUIDs of the layers that were declared with its network."""
    codec = FormulaCodec(plan.symbols, len(plan.workloads))
    head = _present(
        kind="plan",
        guid=plan.guid,
        network=network_id,
        row_count=len(plan.workloads),
        input_shapes=plan.input_shapes,
        prepare_ns=plan.prepare_ns,
        memory=[astuple(use) for use in plan.memory],
        symbols=codec.symbols,
        input_formulas=codec.write_inputs(plan.input_formulas),
        preparation=write_preparation(plan.preparation),
    )
    own = {row.layer.guid: row.layer for row in plan.workloads if row.layer.guid not in shared}
    parents = parents_of(plan.workloads)
    rows = [_write_row(row, codec, next(parents)) for row in plan.workloads]
    return _pack(head, layers=[_write_layer(layer) for layer in own.values()], rows=rows)


def _write_layer(layer: Layer) -> Fields:
    return _present(**{field.name: getattr(layer, field.name) for field in fields(Layer)})


def _write_row(row: Workload, codec: FormulaCodec, parent: int | None) -> Fields:
    return _present(
        guid=row.guid,
        layer=row.layer.guid,
        backend=row.backend,
        input_shapes=row.input_shapes,
        output_shapes=row.output_shapes,
        flops=row.flops,
        bytes=row.bytes,
        fallbacks=[astuple(fallback) for fallback in row.fallbacks],
        device=row.device,
        parent=parent,
        formulas=codec.write(row.formulas),
    )


def _present(**given: Any) -> Fields:
    """The fields that are neither None nor an empty list. A 0 or an empty text is kept."""
    return {
        key: value
        for key, value in given.items()
        if (len(value) if isinstance(value, tuple | list) else value is not None)
    }


def _pack(head: Fields, **lists: Sequence[object]) -> bytes:
    lines = [head] + [
        {key: items[at : at + _ITEMS_A_LINE]}
        for key, items in lists.items()
        for at in range(0, len(items), _ITEMS_A_LINE)
    ]
    return zlib.compress("\n".join(map(to_json, lines)).encode(), 1)


class Declaration:
    """One declaration, unzipped up to `most_bytes` and a byte more, to be checked and then read."""

    def __init__(self, data: bytes, most_bytes: int) -> None:
        unzipper = zlib.decompressobj()
        try:
            text = unzipper.decompress(data, most_bytes + 1)
        except zlib.error as error:
            raise ValueError(error) from None
        self.text_bytes, self.entities = len(text), 1
        self._whole, self._lines = unzipper.eof, io.BytesIO(text)

    def read(self, networks: Mapping[int, Network], most_entities: int) -> object:
        """What it declares. None if it is of an unknown kind, or past `most_entities`."""
        if not self._whole:
            raise ValueError("a declaration is cut short")
        self._most_entities = most_entities
        self._omitted: list[tuple[str, str]] = []
        head = self._next_line() or {}
        match head["kind"]:
            case "process" if self.text_bytes > MAX_PROCESS_BYTES:
                raise ProtocolError(f"its description is past {MAX_PROCESS_BYTES} bytes")
            case "process":
                return read_process(head)
            case "fact":
                return _read_fact(head)
            case "counter":
                return read_counter([head[field.name] for field in fields(Counter)])
            case "network":
                return self._read_network(head)
            case "plan":
                return self._read_plan(head, networks[head["network"]])
        return None

    def _next_line(self) -> Fields | None:
        if len(line := self._lines.readline(MAX_COMPACT_BODY + 1)) > MAX_COMPACT_BODY:
            raise ProtocolError(f"a line of a declaration is past {MAX_COMPACT_BODY} bytes")
        return dict(json.loads(line)) if line else None

    def _items(self) -> Iterable[tuple[list[Fields], list[Fields]]]:
        """The layers and the rows of each further line, until there are too many."""
        while line := self._next_line():
            self._omitted += ((str(node), intern(why)) for node, why in line.get("omitted", []))
            layers, rows = line.get("layers", []), line.get("rows", [])
            self.entities += len(layers) + len(rows) + len(line.get("omitted", []))
            if self.entities > self._most_entities:
                return
            yield layers, rows

    def _read_network(self, head: Fields) -> Network:
        return Network(
            int64(head["guid"]),
            str(head["name"]),
            tuple(_read_layer(layer) for layers, _ in self._items() for layer in layers),
            optional_text(head.get("weights_hash")),
            optional_int64(head.get("load_ns")),
            read_preparation(head.get("preparation")),
            read_settings(head.get("settings", ())),
            tuple(self._omitted),
        )

    def _read_plan(self, head: Fields, network: Network) -> Plan | None:
        codec = FormulaCodec.reading(head.get("symbols", []), int64(head["row_count"]))
        input_formulas = codec.read_inputs(head.get("input_formulas", ()))
        known = {layer.guid: layer for layer in network.layers}
        workloads: list[Workload] = []
        for layers, rows in self._items():
            known |= {layer.guid: layer for layer in map(_read_layer, layers)}
            workloads += (_read_row(row, known[row["layer"]], codec) for row in rows)
        if self.entities > self._most_entities:
            return None
        if len(workloads) != head["row_count"]:
            raise ValueError("a plan has another number of rows than it says")
        check_parents(workloads)
        return Plan(
            int64(head["guid"]),
            network,
            tuple(workloads),
            tuple((str(name), read_shape(shape)) for name, shape in head.get("input_shapes", ())),
            optional_int64(head.get("prepare_ns")),
            tuple(Memory(str(name), *read_shape(sizes)) for name, *sizes in head.get("memory", ())),
            codec.symbols,
            input_formulas,
            read_preparation(head.get("preparation")),
        )


def _read_fact(head: Fields) -> Fact:
    try:
        return Fact(*(str(head[field.name]) for field in fields(Fact)))
    except ConfigurationError as error:
        raise ProtocolError(str(error)) from None


def _read_layer(layer: Fields) -> Layer:
    return Layer(
        int64(layer["guid"]),
        str(layer["name"]),
        optional_text(layer.get("op")),
        tuple(map(str, layer.get("sources", ()))),
        tuple(map(int64, layer.get("fed_by", ()))),
        tuple(map(str, layer.get("members", ()))),
        optional_text(layer.get("module")),
        optional_text(layer.get("weights_hash")),
    )


def _read_row(row: Fields, layer: Layer, codec: FormulaCodec) -> Workload:
    return Workload(
        int64(row["guid"]),
        layer,
        str(row["backend"]),
        tuple(map(read_shape, row.get("input_shapes", ()))),
        tuple(map(read_shape, row.get("output_shapes", ()))),
        optional_int64(row.get("flops")),
        optional_int64(row.get("bytes")),
        tuple(Fallback(str(backend), str(why)) for backend, why in row.get("fallbacks", ())),
        optional_text(row.get("device")),
        optional_int64(row.get("parent")),
        codec.read(row.get("formulas")),
    )
