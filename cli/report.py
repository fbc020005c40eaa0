"""`layertap report`: what each layer cost, as a table, JSON, CSV or a page."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ..errors import CaptureError
from .inputs import history_source, table_options
from .output.atomic_files import STANDARD_OUTPUT, write_and_tell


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
    since: history_source.Since = None,
    until: history_source.Until = None,
    as_json: history_source.AsJson = False,
) -> None:
    """Show what each layer cost."""
    if html and csv and os.path.realpath(html) == os.path.realpath(csv):
        raise typer.BadParameter("--html and --csv name the same file")
    if as_json and STANDARD_OUTPUT in (html, csv):
        raise typer.BadParameter("--json already takes the standard output")

    from ..analysis.groups import with_groups
    from ..analysis.history.time_range import TimeRange
    from ..exporters.report.document import document
    from ..exporters.report.page import PageData, render_html
    from ..exporters.report.spreadsheet import render_csv
    from .output.layer_rows import Selection
    from .output.layer_table import print_report

    span, snapshot = TimeRange.parse(since, until), None
    if not history_source.is_url(capture):
        snapshot = history_source.read_history(capture, span=span)
    elif span:
        raise CaptureError(
            "a collector keeps no totals by time: give --since and --until the folder of its "
            f"--record, or drag over a range at {capture}"
        )
    if html:
        if snapshot:
            data, title = PageData(snapshot).whole(), Path(capture).resolve().name
        else:
            data, title = history_source.fetch_json(capture, "page.json", "details"), capture
        write_and_tell(html, render_html(data, title))
        if not csv and not as_json:
            return
    if snapshot:
        answer = document(snapshot)
    else:
        answer = history_source.fetch_json(capture, "report.json", "profiler")
    if csv:
        write_and_tell(csv, render_csv(answer))
    if as_json:
        history_source.print_json(with_groups(answer, by) if by else answer)
    elif not csv:
        print_report(answer, asked=Selection(by, top, sort, find))
