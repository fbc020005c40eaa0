"""The screens of `layertap top`: handles keys and renders activity, with no I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...analysis.groups import group_names
from ...text import UNMEASURED, duration, listed, printable

Entry = dict[str, Any]

_BLOCKS = "▁▂▃▄▅▆▇█"
_HEADER_AND_FOOTER_LINES = 5
_MIN_WIDTH_FOR_OP = 76
_NOT_A_LAYER: Entry = {"op": "", "backend": "", "flops": None, "bytes": None}
_NOT_A_LAYER |= dict.fromkeys(("fallbacks", "sources", "input_shapes"), ())
_KEYS = "↑↓ move  enter open  ← back  s sort  r reverse  g group  q quit"
_GROUPINGS = (None, "op", "module", "backend")


@dataclass(frozen=True, slots=True)
class _Column:
    key: str
    title: str
    width: int
    write: Callable[[Any], str] | None = None
    """Formats a numeric column. None for a column of text."""


def _percent(share: float | None) -> str:
    return UNMEASURED if share is None else f"{share:.1%}"


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


_BUSY = _Column("busy", "Busy", 7, _percent)
_RATE = _Column("rate", "Runs/s", 8, _rate)
_MEAN = _Column("mean_ns", "Mean", 8, duration)
_FAILED = _Column("failures", "Failed", 7, "{:,}".format)
_COLUMNS: tuple[tuple[_Column, ...], ...] = (
    (_Column("name", "Process", 0), _Column("pid", "PID", 7, str), _RATE, _BUSY, _FAILED),
    (_Column("name", "Network", 0), _RATE, _MEAN, _BUSY, _FAILED),
    (
        _Column("name", "Layer", 0),
        _Column("op", "Op", 10),
        _Column("backend", "Backend", 8),
        _MEAN,
        _Column("share", "Share", 7, _percent),
    ),
)
_TRENDS = (("rates", "Runs/s"), ("means_ns", "Mean"), ("means_ns", "Mean"))


@dataclass(slots=True)
class Screen:
    """The navigation state of `top`: what is open, which row is selected, and the sort order.

    The levels are all processes, one process, one network and one layer.
    """

    source: str
    path: list[str] = field(default_factory=list)
    """The ids of what has been opened."""
    by: str | None = None
    """What a network's layers are added up by, if anything."""
    chosen: str | None = None
    sorts: list[str] = field(default_factory=lambda: ["busy", "busy", "share"])
    reverse: bool = False

    @property
    def network(self) -> str | None:
        """The id of the open network, if any. Only its layers need to be fetched."""
        return self.path[1] if len(self.path) > 1 else None

    def press(self, key: str, activity: Entry) -> None:
        """Apply one key, as `keyboard` names it."""
        entries, level = self._locate(activity)[1], len(self.path)
        steps = {"up": -1, "down": 1, "page up": -10, "page down": 10}
        steps |= {"home": -len(entries), "end": len(entries)}
        if key == "back" and self.path:
            self.chosen = self.path.pop()
        elif key == "g":
            self.by = _GROUPINGS[(_GROUPINGS.index(self.by) + 1) % len(_GROUPINGS)]
        elif key == "r":
            self.reverse = not self.reverse
        elif key == "s" and level < len(_COLUMNS):
            keys = [column.key for column in _COLUMNS[level]]
            self.sorts[level] = keys[(keys.index(self.sorts[level]) + 1) % len(keys)]
        elif key == "open" and entries:
            self.path.append(entries[self._cursor(entries)]["id"])
        elif key in steps and entries:
            place = min(max(self._cursor(entries) + steps[key], 0), len(entries) - 1)
            self.chosen = entries[place]["id"]

    def render(self, activity: Entry, width: int, height: int | None, problem: str = "") -> Group:
        """Draw the current level. With no `height`: every row, and no title, cursor or keys."""
        trail, entries = self._locate(activity)
        title = Text.assemble(("layertap top", "bold"), "  ", (printable(self.source), "dim"))
        if dropped := activity["dropped_inferences"]:
            title.append(f"  {dropped:,} dropped", "yellow")
        crumbs = Text(printable(" > ".join(["all", *map(_name, trail)])), "cyan")
        body: RenderableType
        if len(trail) == len(_COLUMNS):
            body = _layer_details(trail[-1], width)
        elif entries:
            body = self._table(entries, width, height and max(height - _HEADER_AND_FOOTER_LINES, 1))
        else:
            body = Text("Nothing has run yet. Start a network with --connect or LAYERTAP_ADDRESS.")
        footer = Text(printable(problem), "red") if problem else Text(_KEYS, "dim")
        for line in (title, crumbs, footer):
            line.truncate(width, overflow="ellipsis")
        return Group(title, crumbs, body, "", footer) if height else Group(crumbs, body, "")

    def _locate(self, activity: Entry) -> tuple[list[Entry], list[Entry]]:
        """Return the opened entries, and the sorted children of the last of them.

        An entry that has vanished from `activity` is closed.
        """
        trail: list[Entry] = []
        entries = [_with_totals(process) for process in activity["processes"]]
        for opened in self.path:
            if not (found := [entry for entry in entries if entry["id"] == opened]):
                break
            trail += found
            entries = found[0].get("networks") or _layer_entries(found[0], self.by)
        del self.path[len(trail) :]
        if entries:
            key = self.sorts[len(trail)]
            figure = not any(isinstance(entry[key], str) for entry in entries)
            nothing = 0 if figure else ""
            entries = sorted(
                entries, key=lambda e: e[key] or nothing, reverse=figure != self.reverse
            )
        return trail, entries

    def _cursor(self, entries: Sequence[Entry]) -> int:
        return next((i for i, entry in enumerate(entries) if entry["id"] == self.chosen), 0)

    def _table(self, entries: Sequence[Entry], width: int, room: int | None) -> Table:
        level, cursor = len(self.path), self._cursor(entries)
        columns, (trend, trend_title) = _COLUMNS[level], _TRENDS[level]
        columns = tuple(c for c in columns if c.key != "op" or width >= _MIN_WIDTH_FOR_OP)
        if self.by:
            columns = tuple(c for c in columns if c.key not in ("op", "backend"))
        spare = width - sum(column.width + 2 for column in columns)
        longest = max(len(printable(_name(entry))) for entry in entries)
        name_width = max(min(longest, spare * 2 // 3), 9)
        seconds = min(
            spare - name_width, max(_seconds_with_data(entry[trend]) for entry in entries)
        )

        table = Table(box=None, pad_edge=False, header_style="bold")
        for column in columns:
            title = self.by.title() if self.by and column.title == "Layer" else column.title
            arrow = "↓↑"[bool(column.write) == self.reverse] * (column.key == self.sorts[level])
            table.add_column(
                title + arrow,
                width=column.width or name_width,
                justify="right" if column.write else "left",
                no_wrap=True,
            )
        if seconds > 0:
            title = f"{trend_title}, last {seconds} s"
            table.add_column(title if len(title) <= spare - name_width else "", no_wrap=True)
        first = max(min(cursor - room // 2, len(entries) - room), 0) if room else 0
        for place, entry in list(enumerate(entries))[first : room and first + room]:
            texts = [
                UNMEASURED if entry[c.key] is None else (c.write or printable)(entry[c.key])
                for c in columns[1:]
            ]
            name = printable(_name(entry))
            name = name if len(name) <= name_width else f"…{name[1 - name_width :]}"
            spark = [Text(sparkline(entry[trend][-seconds:]), "cyan not reverse")] * (seconds > 0)
            plain = "yellow" if entry.get("fallbacks") else "dim" if entry.get("ended") else None
            style = "reverse" if room and place == cursor else plain
            table.add_row(*map(Text, [name, *texts]), *spark, style=style)
        return table


def sparkline(values: Sequence[float | None], lines: int = 1) -> str:
    """Draw values as block characters, `lines` high. Missing values are blank.

    The scale starts at zero, so that noise looks as small as it is.
    """
    top = max(filter(None, values), default=1)
    heights = [max(round(value / top * (8 * lines - 1)), 1) if value else 0 for value in values]
    return "\n".join(
        "".join(_BLOCKS[min(h - 8 * line, 8) - 1] if h > 8 * line else " " for h in heights)
        for line in reversed(range(lines))
    )


def _seconds_with_data(values: Sequence[float | None]) -> int:
    """The length of a per-second series, from its first non-zero value on."""
    return len(values) - next((i for i, value in enumerate(values) if value), len(values))


def _name(entry: Entry) -> str:
    return str(entry["name"]) + " (ended)" * bool(entry.get("ended"))


def _with_totals(process: Entry) -> Entry:
    """A process's entry, with the figures of its networks summed."""
    networks = process["networks"]
    return process | {
        **{key: sum(n[key] for n in networks) for key in ("rate", "busy", "failures")},
        "rates": [sum(second) for second in zip(*(n["rates"] for n in networks), strict=True)],
        "name": process.get("service") or process["name"],
        "ended": all(network["ended"] for network in networks),
    }


def _layer_entries(network: Entry, by: str | None) -> list[Entry]:
    """A network's layers or their groups, and then the parts of its calls outside layers."""
    layers, parts = network.get("layers") or (), network.get("overhead") or ()
    if by:
        members: dict[str, list[Entry]] = {}
        for name, layer in zip(group_names(layers, by), layers, strict=True):
            members.setdefault(name, []).append(layer)
        layers = [_group_entry(name, mine, network["count"]) for name, mine in members.items()]
    return [
        *(layer | {"id": f"{layer['backend']}/{layer['name']}"} for layer in layers),
        *(
            _NOT_A_LAYER | part | {"id": part["name"], "name": f"({part['name']})"}
            for part in parts
        ),
    ]


def _group_entry(name: str, layers: Sequence[Entry], inferences: int) -> Entry:
    """The sum of some layers. Its times are those of an inference, however many calls that has."""
    calls = [layer["count"] / max(inferences, 1) for layer in layers]

    def added(means_ns: Sequence[int | None]) -> float | None:
        known = [ns * n for ns, n in zip(means_ns, calls, strict=True) if ns is not None]
        return sum(known) if known else None

    shares = [layer["share"] for layer in layers if layer["share"] is not None]
    return _NOT_A_LAYER | {
        "name": name,
        "members": listed([layer["name"] for layer in layers], 5),
        "share": sum(shares) if shares else None,
        "mean_ns": added([layer["mean_ns"] for layer in layers]),
        "means_ns": list(map(added, zip(*(layer["means_ns"] for layer in layers), strict=True))),
    }


def _layer_details(layer: Entry, width: int) -> Group:
    mean_ns, means_ns = (
        layer["mean_ns"],
        layer["means_ns"][-min(width, _seconds_with_data(layer["means_ns"])) :],
    )
    facts = {
        "Runs as": layer["backend"] and f"{layer['op'] or 'an unknown op'} on {layer['backend']}",
        "Declined": "; ".join(f"by {f['backend']}: {f['reason']}" for f in layer["fallbacks"]),
        "Layers": layer.get("members"),
        "Module": layer.get("module"),
        "Inside": layer.get("parent"),
        "Nodes": ", ".join(layer["sources"]),
        "Inputs": ", ".join("x".join(map(str, shape)) for shape in layer["input_shapes"]),
        "Mean": f"{duration(mean_ns)} a call, {_percent(layer['share'])} of the network's time",
        "Compute": mean_ns and layer["flops"] and f"{layer['flops'] / mean_ns:.3g} GFLOP/s",
        "Memory": mean_ns and layer["bytes"] and f"{layer['bytes'] / mean_ns:.3g} GB/s",
    }
    peak = duration(max(filter(None, means_ns), default=None))
    return Group(
        *(Text.assemble((f"{k:10}", "dim"), printable(v)) for k, v in facts.items() if v),
        Text(f"\nMean of each of the last {len(means_ns)} seconds, up to {peak}", "dim"),
        Text(sparkline(means_ns, lines=6), "cyan"),
    )
