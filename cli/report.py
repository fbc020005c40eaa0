"""`layertap report`: what each layer cost, as a table, JSON, CSV or a page."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ..text import printable
from .inputs import history_source
from .output.atomic_files import STANDARD_OUTPUT, writing


def report(
    capture: history_source.Capture,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page that needs no network.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the layers for a spreadsheet.")
    ] = None,
    as_json: history_source.AsJson = False,
) -> None:
    """Show what each layer cost."""
    if html and csv and os.path.realpath(html) == os.path.realpath(csv):
        raise typer.BadParameter("--html and --csv name the same file")
    if as_json and STANDARD_OUTPUT in (html, csv):
        raise typer.BadParameter("--json already takes the standard output")

    from ..exporters.report.document import document
    from ..exporters.report.page import render_html
    from ..exporters.report.spreadsheet import render_csv
    from .output.table import print_report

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
        history_source.print_json(answer)
    elif not html and not csv:
        print_report(answer)


def _write(path: Path, content: bytes) -> None:
    with writing(path) as draft:
        draft.write_bytes(content)
    if path != STANDARD_OUTPUT:
        typer.echo(printable(f"Wrote {path}"), err=True)
