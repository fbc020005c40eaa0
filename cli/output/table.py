"""The console, and the building blocks of tables."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...text import printable

_BAR_CELLS = 8
_EIGHTHS = " ▏▎▍▌▋▊▉"
_IN_ASCII = {"µ": "u", "±": "+-", "…": "~", "↑": "^", "↓": "v", "←": "<"}
_IN_ASCII |= dict.fromkeys("▏▎▍▌▋▊▉█▅▆▇", "#") | dict.fromkeys("▁▂▃▄", "_")
_PIPED_WIDTH = 10_000
MAX_INDENTS = 12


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


def depths(layers: Iterable[dict[str, Any]]) -> list[int]:
    """For each layer, how many others it runs inside, up to what a table can indent."""
    by_name: dict[str | None, int] = {}
    found = []
    for layer in layers:
        by_name[layer["name"]] = depth = by_name.get(layer.get("parent"), -1) + 1
        found.append(min(depth, MAX_INDENTS))
    return found


def indented_names(layers: Sequence[dict[str, Any]]) -> list[str]:
    """The layers' names, each indented below the one inside which it runs."""
    return ["  " * depth + x["name"] for x, depth in zip(layers, depths(layers), strict=True)]
