"""`layertap report`: what each layer cost, as a table, JSON, CSV or a page."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ..text import printable
from .inputs import history_source, table_options
from .output.atomic_files import STANDARD_OUTPUT, writing


def report(
    capture: history_source.Capture,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page that needs no network.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the layers for a spreadsheet.")
    ] = None,
    by: table_options.By = None,
    top: table_options.Top = None,
    sort: table_options.Sort = None,
    find: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Show the layers and nodes that have this in a name."),
    ] = None,
    as_json: history_source.AsJson = False,
) -> None:
    """Show what each layer cost."""
    if html and csv and os.path.realpath(html) == os.path.realpath(csv):
        raise typer.BadParameter("--html and --csv name the same file")
    if as_json and STANDARD_OUTPUT in (html, csv):
        raise typer.BadParameter("--json already takes the standard output")

    from ..analysis.groups import with_groups
    from ..exporters.report.document import document
    from ..exporters.report.page import render_html
    from ..exporters.report.spreadsheet import render_csv
    from .output.layer_rows import Selection
    from .output.layer_table import print_report

    answer: dict[str, Any]
    if history_source.is_url(capture):
        answer, title = history_source.fetch_json(capture, "report.json", "profiler"), capture
    else:
        answer, title = document(history_source.read_history(capture)), Path(capture).resolve().name
    if html:
        _write(html, render_html(answer, title))
    if csv:
        _write(csv, render_csv(answer))
    if as_json:
        history_source.print_json(with_groups(answer, by) if by else answer)
    elif not html and not csv:
        print_report(answer, asked=Selection(by, top, sort, find))


def _write(path: Path, content: bytes) -> None:
    with writing(path) as draft:
        draft.write_bytes(content)
    if path != STANDARD_OUTPUT:
        typer.echo(printable(f"Wrote {path}"), err=True)
