"""The layers of a report as CSV."""

import csv
import io
from typing import Any

from ...pipe.statistics.phases import PHASES
from ...pipe.statistics.summary import outside_layers
from ...text import printable

_FIGURES = (
    "count",
    "total_ns",
    "p50_ns",
    "p99_ns",
    "flops",
    "bytes",
    "flops_per_second",
    "bytes_per_second",
)
_FORMULA_STARTS = tuple("=+-@＝＋－＠")  # noqa: RUF001 - some locales take the wide forms too


def render_csv(report: dict[str, Any]) -> bytes:
    """Render a report as CSV, one row a layer, with the byte-order mark that Excel needs.

    The parts outside layers follow a network's layers, with no backend. A figure that was not
    measured is empty.
    """
    text = io.StringIO()
    # With every name quoted, a spreadsheet that splits at semicolons still sees one cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    titles = ["network", "layer", "op", "backend", *_FIGURES, "fallback", "module", "parent"]
    writer.writerow([*titles, *(f"{phase}_total_ns" for phase in PHASES)])
    for network in report["networks"]:
        phases = [_totals_ns(network.get("phases", {}).get(phase)) for phase in PHASES]
        for layer in network["layers"]:
            names = network["name"], layer["name"], layer["op"] or "", layer["backend"]
            reasons = "; ".join(f"{f['backend']}: {f['reason']}" for f in layer["fallbacks"])
            notes = reasons, layer.get("module") or "", layer.get("parent") or ""
            split = (phase.get((layer["name"], layer["backend"])) for phase in phases)
            figures = (layer[key] for key in _FIGURES)
            writer.writerow([*map(_cell, names), *figures, *map(_cell, notes), *split])
        for part, total_ns in outside_layers(network).items():
            known = {"count": network["inferences"] - network["failures"], "total_ns": total_ns}
            names = _cell(network["name"]), f"({part})", "", ""
            split = (phase.get((part, None)) for phase in phases)
            writer.writerow([*names, *map(known.get, _FIGURES), "", "", "", *split])
    return text.getvalue().encode("utf-8-sig")


def _totals_ns(phase: dict[str, Any] | None) -> dict[tuple[str, str | None], int | None]:
    """A phase's time in each layer, by name and backend, and in each part outside layers."""
    if phase is None:
        return {}
    layers = {(x["name"], x["backend"]): x["total_ns"] for x in phase["layers"]}
    return layers | {(part, None): ns for part, ns in outside_layers(phase).items()}


def _cell(text: str) -> str:
    """Escape a name for a cell. An apostrophe keeps a spreadsheet from running it as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
