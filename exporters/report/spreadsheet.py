"""The layers of a report as CSV."""

import csv
import io
from typing import Any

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
    writer.writerow(
        ["network", "layer", "op", "backend", *_FIGURES, "fallback", "module", "parent"]
    )
    for network in report["networks"]:
        for layer in network["layers"]:
            names = network["name"], layer["name"], layer["op"] or "", layer["backend"]
            reasons = "; ".join(f"{f['backend']}: {f['reason']}" for f in layer["fallbacks"])
            notes = reasons, layer.get("module") or "", layer.get("parent") or ""
            figures = (layer[key] for key in _FIGURES)
            writer.writerow([*map(_cell, names), *figures, *map(_cell, notes)])
        for part, total_ns in outside_layers(network).items():
            known = {"count": network["inferences"] - network["failures"], "total_ns": total_ns}
            names = _cell(network["name"]), f"({part})", "", ""
            writer.writerow([*names, *map(known.get, _FIGURES), "", "", ""])
    return text.getvalue().encode("utf-8-sig")


def _cell(text: str) -> str:
    """Escape a name for a cell. An apostrophe keeps a spreadsheet from running it as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
