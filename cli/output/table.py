"""The console, table building blocks, and the per-layer table of `run`, `report` and `demo`."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...pipe.model.facts import SAMPLED
from ...pipe.statistics.summary import outside_layers
from ...text import UNMEASURED, counted, duration, listed, printable

_BAR_CELLS = 8
_BAR_FROM_WIDTH = 100
_EIGHTHS = " ▏▎▍▌▋▊▉"
_IN_ASCII = {"µ": "u", "±": "+-", "…": "~", "↑": "^", "↓": "v", "←": "<"}
_IN_ASCII |= dict.fromkeys("▏▎▍▌▋▊▉█▅▆▇", "#") | dict.fromkeys("▁▂▃▄", "_")
_PIPED_WIDTH = 10_000
_MAX_INDENTS = 12


def console() -> Console:
    """A console on standard output that reads no markup, and wraps no lines in a pipe."""
    output = Console(markup=False, emoji=False, highlight=False)
    if not output.is_terminal:
        output.width = _PIPED_WIDTH
    if not output.encoding.startswith("utf") and hasattr(output.file, "reconfigure"):
        codecs.register_error(__name__, _ascii_fallback)
        output.file.reconfigure(errors=__name__)
    return output


def _ascii_fallback(error: UnicodeError) -> tuple[str, int]:
    """A codec error handler that replaces units, arrows and bars with ASCII look-alikes."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(sign, "?") for sign in lacking), error.end


def plain_table(names: Sequence[str], figures: Sequence[str]) -> Table:
    """An empty table with left-aligned `names` columns, then right-aligned `figures` columns.

    Only the first column wraps when the terminal is narrow.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(names[0], overflow="fold")
    for name in names[1:]:
        table.add_column(name, no_wrap=True, max_width=24)
    for name in figures:
        table.add_column(name, justify="right" if name else "left", no_wrap=True)
    return table


def cells(texts: Iterable[str]) -> list[Text]:
    """Table cells with control characters escaped and no markup interpreted."""
    return [Text(printable(text)) for text in texts]


def bar(fraction: float) -> str:
    """A horizontal bar for a fraction from 0 to 1, eight characters wide."""
    whole, eighths = divmod(round(min(fraction, 1) * _BAR_CELLS * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths].strip()).ljust(_BAR_CELLS)


def indented_names(layers: Iterable[dict[str, Any]]) -> list[str]:
    """The layers' names, each indented below the one inside which it runs."""
    depths: dict[str | None, int] = {}
    names = []
    for layer in layers:
        depths[layer["name"]] = depth = depths.get(layer.get("parent"), -1) + 1
        names.append("  " * min(depth, _MAX_INDENTS) + layer["name"])
    return names


def print_report(report: dict[str, Any], output: Console | None = None) -> None:
    """Print the JSON of `run` or `report`: a table for each network, layers in running order."""
    output = output or console()
    networks = report["networks"]
    if not networks:
        output.print("No inference was recorded.")
    for network in networks:
        if network is not networks[0]:
            output.print()
        output.print(_heading(network))
        output.print(
            _layer_table(network, bars=output.is_terminal and output.width >= _BAR_FROM_WIDTH)
        )
        if load := network.get("load"):
            output.print(Text(printable(_load_sentence(load)), "dim"))
        for note in _notes(network):
            output.print(Text(printable(note), "yellow"))
    if report["dropped_inferences"]:
        lost = counted(report["dropped_inferences"], "inference")
        output.print(Text(f"Dropped on the way, and not counted above: {lost}.", "yellow"))


def _heading(network: dict[str, Any]) -> Text:
    failed = f" ({network['failures']:,} failed)" if network["failures"] else ""
    return Text.assemble(
        (printable(network["name"]), "bold"),
        f": {counted(network['inferences'], 'inference')}{failed}, ",
        f"p50 {duration(network['p50_ns'])}, p99 {duration(network['p99_ns'])}",
    )


def _layer_table(network: dict[str, Any], bars: bool) -> Table:
    layers, parts = network["layers"], outside_layers(network)
    totals_ns = [*(layer["total_ns"] or 0 for layer in layers), *parts.values()]
    whole_ns, largest_ns = sum(totals_ns), max([*totals_ns, 1])
    succeeded = max(network["inferences"] - network["failures"], 1)
    repeats = any(layer.get("parent") or layer["count"] > succeeded for layer in layers)
    figures = ["Calls"] * repeats + ["p50", "p99", "Share"]
    table = plain_table(["Layer", "Op", "Backend"], figures + [""] * bars)

    def add_row(texts: list[str], total_ns: int | None, style: str | None = None) -> None:
        share = f"{total_ns / whole_ns:.1%}" if total_ns is not None and whole_ns else UNMEASURED
        drawn = Text(bar((total_ns or 0) / largest_ns), "cyan")
        table.add_row(*cells([*texts, share]), *[drawn] * bars, style=style)

    for name, layer in zip(indented_names(layers), layers, strict=True):
        backend = layer["backend"] + "*" * bool(layer["fallbacks"])
        calls = [f"{layer['count'] / succeeded:,.2f}".rstrip("0").rstrip(".")] * repeats
        times = duration(layer["p50_ns"]), duration(layer["p99_ns"])
        add_row([name, layer["op"] or UNMEASURED, backend, *calls, *times], layer["total_ns"])
    for part, total_ns in parts.items():
        add_row([f"({part})", "", *[""] * len(figures)], total_ns, "dim")
    return table


def _load_sentence(load: dict[str, Any]) -> str:
    """How long the latest load took, in which parts, and what its caches had."""
    parts = ", ".join(f"{name} {duration(ns)}" for name, ns in load["parts_ns"].items() if ns)
    caches = ", ".join(
        f"{name} {cache['hits']:,} of {cache['hits'] + cache['misses']:,}"
        for name, cache in load["caches"].items()
    )
    text = f"Loaded in {duration(load['total_ns'])}{f': {parts}' if parts else ''}."
    return f"{text} Cache hits: {caches}." if caches else text


def _notes(network: dict[str, Any]) -> Iterable[str]:
    """The footnotes of a network's table: fallbacks, and whether layer times were sampled."""
    if why := network.get("layers_not_timed"):
        yield f"Only whole calls were timed: {why}."
    declined = defaultdict(list)
    for layer in network["layers"]:
        for fallback in layer["fallbacks"]:
            declined[fallback["backend"], fallback["reason"]].append(layer["name"])
    for (backend, reason), names in declined.items():
        yield f"* {backend} declined {listed(names)}: {reason}"
    count = sum(layer["count"] for layer in network["layers"])
    measured = sum(layer["measured"] for layer in network["layers"])
    if 0 < measured < count:
        yield f"Layer times come from a sample: {measured / count:.1%} of executions."
    sampled = network.get("facts", {}).get(SAMPLED.name, {}).get("value", 0)
    if 0 < sampled < network["inferences"] - network["failures"]:
        yield f"The network's p50 and p99 leave out {counted(sampled, 'sampled inference')}."
