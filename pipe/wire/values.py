"""The JSON forms of model values that every encoding shares, checked as they are read.

A function here raises one of the errors that `ParseGuard` turns into a ProtocolError.
"""

import functools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from ..model import Counter, Formulas, Preparation, Process, Shape, Workload
from ..model.facts import MAX_FACTS, MAX_SYMBOL_LENGTH
from ..model.polynomial import Monomial, Polynomial, Size, from_terms
from ..model.structure import Settings, SymbolicShape

MAX_TERMS = 256
MAX_DEGREE = 8
MAX_MONOMIALS = 1024
MAX_COEFFICIENTS = 1 << 24
"""A plan's rows times its different monomials: sinks keep a coefficient for each pair."""

to_json = json.JSONEncoder(separators=(",", ":"), default=int).encode


def int64(value: object) -> int:
    if type(value) is not int or not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{value!r:.30} is not a 64-bit integer")
    return value


def natural(value: object) -> int:
    if (number := int64(value)) < 0:
        raise ValueError(f"{number} is negative")
    return number


def optional_int64(value: object) -> int | None:
    return None if value is None else int64(value)


def optional_text(value: object) -> str | None:
    return None if value is None else str(value)


def read_shape(sizes: Iterable[object]) -> Shape:
    return tuple(map(int64, sizes))


def read_settings(pairs: Iterable[Any]) -> Settings:
    return tuple((str(name), str(value)) for name, value in pairs)


def write_preparation(preparation: Preparation | None) -> dict[str, Any] | None:
    if preparation is None:
        return None
    return {"parts_ns": preparation.parts_ns, "caches": preparation.caches}


def read_preparation(fields: dict[str, Any] | None) -> Preparation | None:
    if fields is None:
        return None
    return Preparation(
        tuple((str(name), int64(time_ns)) for name, time_ns in fields["parts_ns"]),
        tuple((str(name), int64(hits), int64(misses)) for name, hits, misses in fields["caches"]),
    )


def process_fields(process: Process, most_bytes: int) -> dict[str, Any]:
    """The fields of a process, with as many left out or cut as it takes to fit their JSON."""
    fields = asdict(process)
    for key in ("resource", "settings", "service", "versions"):
        if len(to_json(fields)) > most_bytes:
            del fields[key]
    if len(to_json(fields)) > most_bytes:
        fields = {key: x[:48] if isinstance(x, str) else x for key, x in fields.items()}
    return fields


def read_process(fields: dict[str, Any]) -> Process:
    runtime_id, name, host, software, service, instance = (
        str(fields.get(key, ""))
        for key in ("runtime_id", "name", "host", "software", "service", "instance")
    )
    versions, resource, settings = (
        _intern(read_settings(fields.get(key, ()))) for key in ("versions", "resource", "settings")
    )
    if not runtime_id:
        raise ValueError("a process has no runtime id")
    pid = int64(fields["pid"])
    return Process(
        runtime_id, pid, name, host, software, versions, service, resource, settings, instance
    )


@functools.lru_cache(maxsize=16)
def _intern(settings: Settings) -> Settings:
    """One shared copy of equal settings.

    Sinks remember thousands of processes that have gone, nearly all with the same.
    """
    return settings


def read_counter(fields: list[Any]) -> Counter:
    """A counter from the values of its fields, in their order."""
    uid, category, name, description, units, absolute, multiplier, device, core, group = fields
    if not 0 <= int64(uid) <= 0xFFFF or not math.isfinite(multiplier) or len(str(fields)) > 16384:
        raise ValueError(f"counter {uid} cannot be used")
    units, device, group = map(optional_text, (units, device, group))
    names, core = (str(category), str(name), str(description)), optional_int64(core)
    return Counter(uid, *names, units, bool(absolute), float(multiplier), device, core, group)


def check_parents(rows: Iterable[Workload]) -> None:
    earlier: set[int | None] = {None}
    for row in rows:
        if row.parent not in earlier:
            raise ValueError(f"the parent of row {row.guid} is not an earlier row")
        earlier.add(row.guid)


def parents_of(rows: Iterable[Workload]) -> Iterator[int | None]:
    """Each row's parent; None in place of one that `check_parents` would refuse."""
    earlier: set[int] = set()
    for row in rows:
        yield row.parent if row.parent in earlier else None
        earlier.add(row.guid)


class FormulaCodec:
    """Writes or reads the formulas of one plan, within the limits on polynomials.

    A polynomial is a list of terms, each `[coefficient, index of a symbol, ...]`. One that a reader
    would refuse is written as unknown, so that it does not cost the whole stream.
    """

    def __init__(self, symbols: Sequence[str], rows: int) -> None:
        usable = (x for x in symbols if isinstance(x, str) and 0 < len(x) <= MAX_SYMBOL_LENGTH)
        self.symbols = tuple(dict.fromkeys(usable))[:MAX_FACTS]
        self._indices = {symbol: index for index, symbol in enumerate(self.symbols)}
        self._monomials: set[Monomial] = set()
        self._most = min(MAX_MONOMIALS, MAX_COEFFICIENTS // max(rows, 1))
        self._read: dict[str, Size] = {}

    @classmethod
    def reading(cls, symbols: list[str], rows: int) -> "FormulaCodec":
        if list((codec := cls(symbols, rows)).symbols) != symbols:
            raise ValueError(f"a plan needs up to {MAX_FACTS} different, short symbols")
        return codec

    def write(self, formulas: Formulas | None) -> list[Any] | None:
        if formulas is None:
            return None
        return [
            [self._write_shape(shape) for shape in formulas.input_shapes],
            [self._write_shape(shape) for shape in formulas.output_shapes],
            self._write_size(formulas.flops, None),
            self._write_size(formulas.bytes, None),
        ]

    def read(self, fields: list[Any] | None) -> Formulas | None:
        if fields is None:
            return None
        inputs, outputs, flops, size = fields
        return Formulas(
            tuple(map(self._read_shape, inputs)),
            tuple(map(self._read_shape, outputs)),
            None if flops is None else self._read_size(flops),
            None if size is None else self._read_size(size),
        )

    def write_inputs(self, inputs: Iterable[tuple[str, SymbolicShape]]) -> list[Any]:
        return [[name, self._write_shape(shape)] for name, shape in inputs]

    def read_inputs(self, inputs: Iterable[Any]) -> tuple[tuple[str, SymbolicShape], ...]:
        return tuple((str(name), self._read_shape(shape)) for name, shape in inputs)

    def _write_shape(self, shape: SymbolicShape) -> list[Any]:
        return [self._write_size(size, -1) for size in shape]

    def _read_shape(self, sizes: Iterable[Any]) -> SymbolicShape:
        return tuple(map(self._read_size, sizes))

    def _write_size(self, size: "Size | None", unknown: int | None) -> Any:
        if not isinstance(size, Polynomial):
            return size
        try:
            self._admit(size.terms)
            return [[int64(int(n)), *(self._indices[x] for x in names)] for names, n in size.terms]
        except (KeyError, ValueError):
            return unknown

    def _read_size(self, size: Any) -> Size:
        if not isinstance(size, list):
            return int64(size)
        if (found := self._read.get(text := repr(size))) is None:  # most rows share their sizes
            terms = [
                (tuple(sorted(self.symbols[natural(index)] for index in indices)), int64(factor))
                for factor, *indices in size
            ]
            self._admit(terms)
            found = self._read[text] = from_terms(terms)
        return found

    def _admit(self, terms: Sequence[tuple[Monomial, int]]) -> None:
        if len(terms) > MAX_TERMS or any(len(names) > MAX_DEGREE for names, _ in terms):
            raise ValueError(f"a formula is past {MAX_TERMS} terms or degree {MAX_DEGREE}")
        new = {names for names, _ in terms} - self._monomials
        if len(self._monomials) + len(new) > self._most:
            raise ValueError(f"a plan has over {self._most} different products of symbols")
        self._monomials |= new
