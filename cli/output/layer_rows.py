"""Chooses the lines of a network's table: which layers or groups, in which order, and the rest."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...analysis.groups import enclosing, free_views, group_names
from ...text import counted
from ..inputs.table_options import DEFAULT_TOP, LONG_TABLE
from .table import depths


@dataclass(frozen=True, slots=True)
class Selection:
    """What the user asked to see. See `table_options`."""

    by: str | None = None
    top: int | None = None
    sort: str | None = None
    find: str | None = None


@dataclass(frozen=True, slots=True)
class Line:
    """One layer, or the sum of several."""

    name: str
    total_ns: int | None
    layers: Sequence[dict[str, Any]]
    depth: int = 0


_SORT_KEYS: dict[str, Callable[[Line], Any]] = {
    "total": lambda line: -(line.total_ns or 0),
    "share": lambda line: -(line.total_ns or 0),
    "p50": lambda line: -sum(layer["p50_ns"] or 0 for layer in line.layers),
    "p99": lambda line: -sum(layer["p99_ns"] or 0 for layer in line.layers),
    "calls": lambda line: -sum(layer["count"] for layer in line.layers),
    "name": lambda line: re.sub(r"\d+", lambda digits: digits[0].zfill(12), line.name.casefold()),
    "order": lambda _: 0,
}


def choose_lines(
    layers: Sequence[dict[str, Any]], asked: Selection
) -> tuple[list[Line], list[Line]]:
    """Return the lines to show, and lines that sum up the layers which those leave out."""
    found = [layer for layer in layers if _matches(layer, asked.find)]
    others = [layer for layer in layers if not _matches(layer, asked.find)]
    rest: list[Line]
    if asked.by == "module":
        shown, rest = _module_lines(found, asked), []
    elif asked.by:
        lines = [_sum(name, mine) for name, mine in _grouped(found, asked.by).items()]
        shown, rest = _cut(lines, asked, "total", "more group")
    else:
        free = set() if asked.top == 0 or asked.find else free_views(found)
        kept = [layer for layer in found if id(layer) not in free]
        lines = [_sum(x["name"], [x], n) for x, n in zip(kept, depths(kept), strict=True)]
        shown, rest = _cut(lines, asked, "order", "more layer")
        if views := [layer for layer in found if id(layer) in free]:
            rest.append(_sum(f"({counted(len(views), 'view')}, each at almost no cost)", views))
    if others:
        rest.append(_sum(f"({counted(len(others), 'other layer')})", others))
    return shown, rest


def _matches(layer: dict[str, Any], text: str | None) -> bool:
    if not text:
        return True
    names = layer["name"], layer["op"], layer["backend"], layer.get("module"), *layer["sources"]
    return any(text.casefold() in name.casefold() for name in names if name)


def _sum(name: str, layers: Sequence[dict[str, Any]], depth: int = 0) -> Line:
    known_ns = [layer["total_ns"] for layer in layers if layer["total_ns"] is not None]
    return Line(name, sum(known_ns) if known_ns else None, layers, depth)


def _grouped(layers: Sequence[dict[str, Any]], by: str) -> dict[str, list[dict[str, Any]]]:
    members: dict[str, list[dict[str, Any]]] = {}
    for name, layer in zip(group_names(layers, by), layers, strict=True):
        members.setdefault(name, []).append(layer)
    return members


def _costliest(lines: Sequence[Line], top: int | None) -> set[int]:
    """Return the ids of the lines that `top` keeps. Of equal lines, the earlier one wins."""
    if top is None:
        top = DEFAULT_TOP if len(lines) > LONG_TABLE else 0
    return set(map(id, sorted(lines, key=_SORT_KEYS["total"])[: top or None]))


def _cut(
    lines: list[Line], asked: Selection, usual_sort: str, noun: str
) -> tuple[list[Line], list[Line]]:
    """Return the costliest lines, sorted, and a list of one line for the others, if any."""
    kept = _costliest(lines, asked.top)
    left = [line for line in lines if id(line) not in kept]
    sort = asked.sort or ("total" if left else usual_sort)
    shown = sorted((line for line in lines if id(line) in kept), key=_SORT_KEYS[sort])
    if left or sort != "order":  # an indent means something only while a row follows its parent
        shown = [replace(line, depth=0) for line in shown]
    rest = [layer for line in left for layer in line.layers]
    return shown, [_sum(f"({counted(len(left), noun)})", rest)] if left else []


def _module_lines(layers: Sequence[dict[str, Any]], asked: Selection) -> list[Line]:
    """Return the tree of modules, each with the subtotal of all that is inside it.

    A module that holds nothing but one other module shares that one's line.
    """
    own = _grouped(layers, "module")
    inside: dict[str, list[dict[str, Any]]] = {}
    for module, mine in own.items():
        for path in enclosing(module):
            inside.setdefault(path, []).extend(mine)
    branches = Counter(above for path in inside for above in enclosing(path)[-2:-1])
    lines = {p: _sum(p, mine) for p, mine in inside.items() if p in own or branches[p] > 1}
    kept = _costliest(list(lines.values()), asked.top)
    children: dict[str | None, list[Line]] = {}
    for path, line in lines.items():
        above = next((p for p in reversed(enclosing(path)[:-1]) if p in lines), None)
        children.setdefault(above, []).append(line)

    def below(path: str | None, depth: int) -> list[Line]:
        found, left = [], []
        for line in sorted(children.get(path, []), key=_SORT_KEYS[asked.sort or "total"]):
            if id(line) in kept:
                found += [replace(line, depth=depth), *below(line.name, depth + 1)]
            else:
                left.append(line)
        if found and path in own:
            found.append(_sum("(its own layers)", own[path], depth))
        if left and (found or path is None):
            rest = [layer for line in left for layer in line.layers]
            found.append(_sum(f"({counted(len(left), 'more module')})", rest, depth))
        return found

    return below(None, 0)
