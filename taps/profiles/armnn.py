"""Reads the JSON of Arm NN's own profiler: `IProfiler::Print`, or `ExecuteNetwork -e`.

It is a tree of events, each with a list of every inference's times. Other output may surround it.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...pipe.model.structure import ENQUEUE
from ..recording.rows import Row, Timing
from .json_text import JsonText
from .runs import DEFAULT_NETWORK, Profile, Run, nanoseconds

OPENING = re.compile(r'\{\s*"ArmNN"\s*:')
MAX_CHARACTERS = 256 << 20

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}]')
_WORKLOAD = re.compile(r"(?:(.*)_)?(Ref|Neon|Cl|GpuFsa)([A-Z][A-Za-z0-9]*?)(?:Workload)?_Execute")
_BACKENDS = {"Ref": "CpuRef", "Neon": "CpuAcc", "Cl": "GpuAcc", "GpuFsa": "GpuFsa"}
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3}
_WALL, _START = "Wall clock time", "Wall clock time (Start)"

_Members = list[tuple[str, Any]]
"""A JSON object, whose keys older versions repeat."""


@dataclass(frozen=True, slots=True)
class _Event:
    name: str
    times_ns: dict[str, list[int]]
    children: list["_Event"]

    def child(self, name: str) -> "_Event | None":
        return next((child for child in self.children if child.name == name), None)


def read_runs(text: JsonText, profile: Profile) -> Iterator[Run]:
    """The runs of each profile in the file. Arm NN prints one for each network."""
    content, at, number = text.rest(MAX_CHARACTERS), 0, 0
    while opening := OPENING.search(content, at):
        document, at, text.cut_short = _whole_objects(content, opening.start())
        members = json.loads(document, object_pairs_hook=list, strict=False)
        root = _event("ArmNN", dict(members).get("ArmNN", []))
        loading = map(root.child, ("optimize_measurements", "loaded_network_measurements"))
        profile.load_ns = sum(sum(x.times_ns.get(_WALL, ())) for x in loading if x) or None
        if inferences := root.child("inference_measurements"):
            yield from _runs(inferences, DEFAULT_NETWORK + (f"-{number}" if number else ""))
            number += 1


def _whole_objects(content: str, start: int) -> tuple[str, int, bool]:
    """The object at `start`, where it ends, and whether it was cut short and had to be closed."""
    depth = depth_at_end = 0
    end = start
    for token in _TOKEN.finditer(content, start):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            end, depth_at_end = token.end(), (depth := depth - 1)
            if not depth:
                return content[start:end], end, False
    return content[start:end] + "}" * depth_at_end or "{}", len(content), True


def _event(name: str, members: _Members) -> _Event:
    event = _Event(name, {}, [])
    for key, value in sorted(members, key=lambda member: _number(member[0])):
        if not isinstance(value, list) or key.startswith("layer_details"):
            continue
        label, fields = re.sub(r"_#\d+$", "", key), dict(value)
        if "raw" not in fields:
            event.children.append(_event(label, value))
        elif scale := _MICROSECONDS.get(fields.get("unit", "us")):
            event.times_ns[label] = [nanoseconds(scale * time) for time in fields["raw"]]
    return event


def _number(key: str) -> int:
    """The number that ends a key. It gives the order of running, even if the keys were sorted."""
    return int(match[1]) if (match := re.search(r"_#(\d{1,18})$", key)) else 0


def _runs(inferences: _Event, network: str) -> Iterator[Run]:
    durations_ns = inferences.times_ns.get(_WALL, [])
    execute = inferences.child("Execute") or inferences
    rows = [x for x in _rows(execute.children) if len(x[1]) == len(durations_ns)]
    starts_ns, end_ns = inferences.times_ns.get(_START), 0
    for index, duration_ns in enumerate(durations_ns):
        start_ns = next_ns = starts_ns[index] if starts_ns else end_ns
        timings = []
        for row, own_ns, row_starts_ns in rows:
            row_start_ns = row_starts_ns[index] if starts_ns and row_starts_ns else next_ns
            timings.append(Timing(row, row_start_ns, own_ns[index]))
            next_ns = row_start_ns + own_ns[index]
        yield Run(start_ns, end_ns := start_ns + duration_ns, timings, network=network)


def _rows(events: list[_Event]) -> Iterator[tuple[Row, list[int], list[int] | None]]:
    """The row of each workload, with its times and its starts. Unnamed constants are left out."""
    parsed = [(x, _WORKLOAD.fullmatch(x.name)) for x in events if x.name.endswith("_Execute")]
    usual = next((_BACKENDS[match[2]] for _, match in parsed if match), "unknown")
    seen: Counter[str] = Counter()
    for event, match in parsed:
        label = event.name.removesuffix("_Execute")
        layer, backend, op = (
            (match[1], _BACKENDS[match[2]], match[3]) if match else ("", usual, label)
        )
        if op == "Constant" and not layer:
            continue
        name = layer or op
        seen[name] += 1
        own_ns, device = event.times_ns.get(_WALL, []), None
        if match and backend.startswith("Gpu"):
            kernels = [x for key, x in event.times_ns.items() if key.startswith("OpenClKernel")]
            own_ns = [sum(each) for each in zip(*kernels, strict=False)] or own_ns
            device = "GPU" if kernels else ENQUEUE
        row = Row(name if seen[name] == 1 else f"{name}_{seen[name]}", op, backend, device=device)
        yield row, own_ns, event.times_ns.get(_START)
