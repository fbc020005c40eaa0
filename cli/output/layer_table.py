"""The table of `run`, `report` and `demo`: what each layer, or each group of layers, cost."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...pipe.model.facts import RUN_QUEUE, SAMPLED
from ...pipe.statistics.phases import PHASES
from ...pipe.statistics.summary import outside_layers
from ...text import UNMEASURED, counted, duration, listed, printable
from .layer_rows import Line, Selection, choose_lines
from .table import MAX_INDENTS, bar, cells, console, plain_table

_BAR_FROM_WIDTH = 100
_MAX_NODE_SENTENCES = 10
_CONTENDED_SHARE = 0.2
_TITLES = {"op": "Op", "module": "Module", "backend": "Backend"}


def print_report(
    report: dict[str, Any], output: Console | None = None, asked: Selection | None = None
) -> None:
    """Print the JSON of `run` or `report`: a table for each network, or for each of its phases."""
    output, asked = output or console(), asked or Selection()
    bars = output.is_terminal and output.width >= _BAR_FROM_WIDTH
    networks = report["networks"]
    if not networks:
        output.print("No inference was recorded.")
    for network in networks:
        if network is not networks[0]:
            output.print()
        output.print(_heading(network["name"], network))
        phases = network.get("phases", {})
        if _succeeded(network) > sum(map(_succeeded, phases.values())) or not phases:
            output.print(_table(network, asked, bars))
        for name, phase in phases.items():
            output.print(
                "", _heading(name.capitalize(), phase) + _token_rate(name, phase), sep="\n"
            )
            output.print(_table(phase, asked, bars))
        for sentence in _node_sentences(network, asked.find) if asked.find else ():
            output.print(printable(sentence))
        if load := network.get("load"):
            output.print(Text(printable(_load_sentence(load)), "dim"))
        for note in _notes(network):
            output.print(Text(printable(note), "yellow"))
    if report["dropped_inferences"]:
        lost = counted(report["dropped_inferences"], "inference")
        output.print(Text(f"Dropped on the way, and not counted above: {lost}.", "yellow"))


def _succeeded(network: dict[str, Any]) -> int:
    return int(network["inferences"] - network["failures"])


def _heading(name: str, network: dict[str, Any]) -> Text:
    failed = f" ({network['failures']:,} failed)" if network["failures"] else ""
    return Text.assemble(
        (printable(name), "bold"),
        f": {counted(network['inferences'], 'inference')}{failed}, ",
        f"p50 {duration(network['p50_ns'])}, p99 {duration(network['p99_ns'])}",
    )


def _token_rate(name: str, phase: dict[str, Any]) -> str:
    if not phase["total_ns"]:
        return ""
    tokens = phase["facts"][PHASES[name].name]["value"]
    return f", {counted(tokens, 'token')} at {tokens * 1e9 / phase['total_ns']:,.1f} a second"


def _table(network: dict[str, Any], asked: Selection, bars: bool) -> Table:
    layers, parts = network["layers"], outside_layers(network)
    shown, rest = choose_lines(layers, asked)
    rest += [Line(f"({part})", total_ns, ()) for part, total_ns in parts.items()]
    whole_ns = sum(layer["total_ns"] or 0 for layer in layers) + sum(parts.values())
    largest_ns = max([1, *(line.total_ns or 0 for line in shown), *parts.values()])
    runs = max(_succeeded(network), 1)
    repeats = any(layer.get("parent") or layer["count"] > runs for layer in layers)
    if asked.by:
        names, figures = [_TITLES[asked.by]], ["Layers", "Mean", "Total"]
    else:
        names, figures = ["Layer", "Op", "Backend"], ["Calls"] * repeats + ["p50", "p99"]
    table = plain_table(names, [*figures, "Share"] + [""] * bars)

    def group_cells(line: Line) -> list[str]:
        mean_ns = None if line.total_ns is None else line.total_ns / runs
        size = f"{len(line.layers):,}" if line.layers else ""
        return [size, duration(mean_ns), duration(line.total_ns)]

    def layer_cells(line: Line) -> list[str]:
        (layer,) = line.layers
        calls = [f"{layer['count'] / runs:,.2f}".rstrip("0").rstrip(".")] * repeats
        kind = layer["op"] or UNMEASURED, layer["backend"] + "*" * bool(layer["fallbacks"])
        return [*kind, *calls, duration(layer["p50_ns"]), duration(layer["p99_ns"])]

    def add_row(line: Line, texts: list[str], style: str | None = None) -> None:
        total_ns, name = line.total_ns, "  " * min(line.depth, MAX_INDENTS) + line.name
        share = f"{total_ns / whole_ns:.1%}" if total_ns is not None and whole_ns else UNMEASURED
        drawn = Text(bar((total_ns or 0) / largest_ns), "cyan")
        table.add_row(*cells([name, *texts, share]), *[drawn] * bars, style=style)

    for line in shown:
        add_row(line, group_cells(line) if asked.by else layer_cells(line))
    for line in rest:
        add_row(line, group_cells(line) if asked.by else [""] * (2 + len(figures)), "dim")
    return table


def _node_sentences(network: dict[str, Any], text: str) -> Iterable[str]:
    """Say what became of the model's nodes that have `text` in their name, and no row of it."""
    fused = (
        (f"fused into {x['name']}", [node for node in x["sources"] if node != x["name"]])
        for x in network["layers"]
    )
    found = [
        f"{listed(matching)}: {reason}."
        for reason, nodes in (*network.get("omitted", {}).items(), *fused)
        if (matching := [node for node in nodes if text.casefold() in node.casefold()])
    ]
    yield from found[:_MAX_NODE_SENTENCES]
    if len(found) > _MAX_NODE_SENTENCES:
        yield f"Nodes of {counted(len(found) - _MAX_NODE_SENTENCES, 'more layer')} match too."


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
    """Yield what a reader must know of a table: failures, fallbacks, and how it was measured."""
    if why := network.get("layers_not_timed"):
        yield f"Only whole calls were timed: {why}."
    if enqueued := sorted({x["backend"] for x in network["layers"] if x.get("enqueue_only")}):
        yield f"Times on {' and '.join(enqueued)} are of queueing the work, not of doing it."
    for error in network.get("errors", ()):
        place = f" in {error['layer']}" if error["layer"] else ""
        reason = f": {error['reason']}" if error["reason"] else ""
        yield f"{error['count']:,} failed with {error['type']}{place}{reason}"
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
    facts = {name: fact["value"] for name, fact in network.get("facts", {}).items()}
    if (queued := facts.get(RUN_QUEUE.name, 0) / (network["total_ns"] or 1)) > _CONTENDED_SHARE:
        yield (
            f"The thread waited for a processor for {queued:.0%} of the time. A wait counts "
            "towards the layer that it interrupts, so trust the layers' p50 over their shares."
        )
    sampled = facts.get(SAMPLED.name, 0)
    if 0 < sampled < network["inferences"] - network["failures"]:
        yield f"The network's p50 and p99 leave out {counted(sampled, 'sampled inference')}."
