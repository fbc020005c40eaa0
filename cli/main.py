"""The entry point: lists the commands, and turns our errors into one line and an exit status."""

import logging
import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

from .. import __version__
from ..errors import LayertapError, one_line
from ..text import printable
from . import collect, demo, devices, diff, explain, export, record, report, run, top, tune
from .output.log_format import PrintableFormatter

# A command's module imports what is heavy inside its function, so that --help answers at once.
COMMANDS = (
    run.run,
    record.record,
    collect.collect,
    report.report,
    explain.explain,
    diff.diff,
    top.top,
    export.export,
    tune.tune,
    devices.devices,
    demo.demo,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"layertap {__version__}")
        raise typer.Exit


def _layertap(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Run neural networks, and always know what each layer cost."""


def build_app() -> typer.Typer:
    """Build the Typer application with every command."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_layertap)
    for command in COMMANDS:
        # What follows record's command is that command's, with or without `--`.
        own_options = {"allow_interspersed_args": command is not record.record}
        app.command(context_settings=own_options)(command)
    return app


def main() -> None:
    """Run the command in `sys.argv`."""
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter("layertap: %(message)s"))
    log = logging.getLogger("layertap")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        try:
            build_app()(prog_name="layertap")
        finally:
            with suppress(BrokenPipeError):
                sys.stdout.flush()
    except LayertapError as error:
        sys.exit(f"layertap: error: {printable(str(error))}")
    except MemoryError as error:
        sys.exit(f"layertap: error: out of memory: {printable(one_line(error))}")
    except OSError as error:  # such as standard output on a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try it again at exit
        sys.exit(f"layertap: error: {printable(one_line(error))}")
