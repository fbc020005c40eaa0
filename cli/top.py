"""`layertap top`: a live view of processes, their networks and their layers."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import CaptureError
from .inputs import history_source
from .inputs.table_options import Grouping

if TYPE_CHECKING:
    from rich.console import Console

DEFAULT_URL = "http://127.0.0.1:9464"
_REFRESH_SECONDS = 1
_LISTEN_SECONDS = 4
"""How long a single frame waits for processes to find a new listener."""

_ReadActivity = Callable[[str | None], dict[str, Any]]


def top(
    url: Annotated[
        str | None, typer.Argument(help="A running collector.", show_default=DEFAULT_URL)
    ] = None,
    listen: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="Be the collector, at this address. May be repeated."),
    ] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print every level and exit, as in a pipe.")
    ] = False,
    by: Annotated[
        Grouping | None, typer.Option(case_sensitive=False, help="Add the layers up by this.")
    ] = None,
) -> None:
    """Watch processes, networks and layers live."""
    if url and listen:
        raise typer.BadParameter("give a collector's URL or --listen, not both")

    from .output.table import console

    output = console()
    with (
        _own_collector(listen) if listen else _remote_collector(url or DEFAULT_URL) as (
            source,
            read,
        )
    ):
        if output.is_terminal and sys.stdin.isatty() and not once:
            _watch(source, read, output, by)
        else:
            time.sleep(_LISTEN_SECONDS if listen else 0)
            _print_all(source, read, output, by)


@contextlib.contextmanager
def _remote_collector(url: str) -> Iterator[tuple[str, _ReadActivity]]:
    """Yield a title, and a function that reads the activity of the collector at `url`."""

    def read(opened: str | None) -> dict[str, Any]:
        return history_source.fetch_json(
            url, "top.json", "processes", {"open": opened or ""}, seconds=3
        )

    try:
        read(None)
    except CaptureError as error:
        raise CaptureError(f"{error}; start layertap collect, or give --listen default") from error
    yield url, read


@contextlib.contextmanager
def _own_collector(addresses: list[str]) -> Iterator[tuple[str, _ReadActivity]]:
    """Start a collector; yield a title, and a function that reads its activity."""
    from ..analysis.top import Activity
    from ..pipe import Collector

    activity = Activity()
    with contextlib.closing(Collector(addresses, [activity])) as collector:
        collector.start()
        yield f"listening on {', '.join(collector.addresses)}", activity.read


def _watch(source: str, read: _ReadActivity, output: "Console", by: str | None) -> None:
    """Run the interactive screen until the user quits."""
    from rich.live import Live

    from .inputs.keyboard import keyboard
    from .output.top_screen import Screen

    screen, activity = Screen(source, by=by), read(None)
    with keyboard() as keys, Live(console=output, screen=True, auto_refresh=False) as live:
        typed: list[str] = []
        while "q" not in typed:
            if typed:
                screen.press(typed.pop(0), activity)
            try:
                activity, problem = read(screen.network), ""
            except CaptureError as error:
                problem = str(error)
            live.update(screen.render(activity, *output.size, problem), refresh=True)
            typed = typed or keys(_REFRESH_SECONDS)


def _print_all(source: str, read: _ReadActivity, output: "Console", by: str | None) -> None:
    """Print the processes, their networks and their layers once."""
    from .output.top_screen import Screen

    activity, width = read(None), min(output.width, 120)
    output.print(Screen(source).render(activity, width, None))
    for process in activity["processes"]:
        output.print(Screen(source, [process["id"]]).render(activity, width, None))
        for network in process["networks"]:
            screen = Screen(source, [process["id"], network["id"]], by)
            output.print(screen.render(read(network["id"]), width, None))
