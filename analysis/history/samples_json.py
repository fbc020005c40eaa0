"""Samples as JSON, so that `diff` can take a side from a running collector."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np

from ...pipe.model import Fact, Fallback, Formulas, Process
from ...pipe.model.facts import CPU, WAIT
from ...pipe.model.polynomial import from_terms
from .samples import RECORD, Samples
from .setups import Row, Setup, SizedSetup, Source

_FIRST_COLUMNS = (
    "position", "time_ns", "source", "setup", "slot", "warm_up", "duration_ns", "cpu_ns", "count",
    "busy_ns", "clocked_ns", "off_cpu_ns", "waited_ns",
)  # fmt: skip
"""The entries of a record in the first form of this JSON, which had no facts and no sizes."""


def to_json(samples: Samples) -> dict[str, Any]:
    setup_ids = {id(setup): i for i, setup in samples.setups.items()}
    return {
        "columns": {name: samples.column(name).tolist() for name in RECORD.names or ()},
        "setups": {i: asdict(setup) for i, setup in samples.setups.items()},
        "shapes": {i: [setup_ids[id(s.setup)], s.values] for i, s in samples.shapes.items()},
        "sources": {i: asdict(source) for i, source in samples.sources.items()},
        "matrices": {i: matrix.astype(np.int64).tolist() for i, matrix in samples.matrices.items()},
        "calls": {i: matrix.astype(np.int64).tolist() for i, matrix in samples.calls.items()},
        "facts": [[asdict(fact), column.tolist()] for fact, column in samples.facts.items()],
        "totals": [[asdict(fact), sums.tolist()] for fact, sums in samples.totals.items()],
    }


def from_json(document: dict[str, Any]) -> Samples:
    """Read what `to_json` gave, in this version or an earlier one."""
    if "records" in document:
        document = _from_first_form(document)
    records = np.zeros(len(document["columns"]["index"]), RECORD)
    for name in RECORD.names or ():
        records[name] = (
            document["columns"].get(name, 0) if name == "untimed" else document["columns"][name]
        )
    setups = {int(i): _setup(**setup) for i, setup in document["setups"].items()}
    matrices, calls = (
        {int(i): np.array(matrix, np.float32) for i, matrix in document[key].items()}
        for key in ("matrices", "calls")
    )
    facts, totals = (
        {Fact(**fact): np.array(values, np.int64) for fact, values in document[key]}
        for key in ("facts", "totals")
    )
    shapes = {int(i): SizedSetup(setups[s], tuple(v)) for i, (s, v) in document["shapes"].items()}
    sources = {int(i): _source(**source) for i, source in document["sources"].items()}
    return Samples(records, setups, shapes, sources, matrices, calls, facts, totals)


def _from_first_form(document: dict[str, Any]) -> dict[str, Any]:
    records = document["records"]
    columns = {name: [record[n] for record in records] for n, name in enumerate(_FIRST_COLUMNS)}
    return document | {
        "columns": columns | {"shape": columns["setup"], "index": range(len(records))},
        "shapes": {i: [int(i), []] for i in document["setups"]},
        "calls": {},
        "facts": [[asdict(CPU), columns["cpu_ns"]]],
        "totals": [[asdict(WAIT), [columns["waited_ns"], columns["count"]]]],
    }


def _setup(
    weights_hash: str | None, input_shapes: list[Any], rows: list[Any], symbols: Any = ()
) -> Setup:
    shapes = tuple((name, tuple(map(_size, shape))) for name, shape in input_shapes)
    return Setup(weights_hash, shapes, tuple(_row(**row) for row in rows), tuple(symbols))


def _row(
    sources: list[str], fallbacks: list[dict[str, str]], formulas: Any = None, **plain: Any
) -> Row:
    costs = formulas and Formulas(flops=_size(formulas["flops"]), bytes=_size(formulas["bytes"]))
    declined = tuple(Fallback(**fallback) for fallback in fallbacks)
    return Row(sources=tuple(sources), fallbacks=declined, formulas=costs, **plain)


def _size(value: Any) -> Any:
    """Return a polynomial for its JSON, and a number or None as it is."""
    return from_terms(value["terms"]) if isinstance(value, dict) else value


def _source(process: dict[str, Any], wall_clock: bool, network_settings: Any = ()) -> Source:
    known = {f.name: _tuples(process[f.name]) for f in fields(Process) if f.name in process}
    return Source(Process(**known), wall_clock, _tuples(network_settings))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
