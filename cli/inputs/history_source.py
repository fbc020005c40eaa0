"""Reads the data of `report`, `explain`, `diff` and `top` from a capture or a collector."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode, urlsplit

import typer

from ...errors import CaptureError

if TYPE_CHECKING:
    from ...analysis.history.sink import Snapshot
    from ...analysis.history.time_range import TimeRange
    from ...analysis.history.timelines import InferenceQuery

HELP = "A capture or another runtime's profile, a folder of them, or a collector's HOST:PORT."
Capture = Annotated[str, typer.Argument(metavar="CAPTURE", help=HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Start at 2026-12-25T13:30, 13:30, or an age such as 15m."),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Stop at this time or age.")]

MAX_ANSWER_BYTES = 256 << 20
_HOST_AND_PORT = re.compile(r"([\w.-]*|\[[\da-fA-F:.]+\]):\d{1,5}(/(metrics/?)?)?")


def is_url(source: str) -> bool:
    """Whether this names a collector: as a URL, or as HOST:PORT if there is no such file."""
    if source.lower().startswith(("http://", "https://")):
        return True
    return bool(_HOST_AND_PORT.fullmatch(source)) and not Path(source).exists()


def capture_path(capture: str) -> Path:
    # An unset shell variable gives this, which would read whatever is in the current folder.
    if not capture:
        raise CaptureError("the capture's name is empty")
    return Path(capture)


def read_history(
    capture: str, wanted: "InferenceQuery | None" = None, span: "TimeRange | None" = None
) -> "Snapshot":
    """Read a capture, or its `span`, into a history, with the timelines of `wanted` inferences."""
    from ...analysis.history.sink import History
    from ...taps.profiles import read_recording

    path = capture_path(capture)
    history = History(wanted)
    for batch in read_recording(path, merged=True):
        history.write(span.of_batch(batch) if span else batch)
    return history.snapshot()


def fetch_json(
    url: str, route: str, key: str, query: Mapping[str, str] | None = None, seconds: float = 60
) -> dict[str, Any]:
    """Fetch the JSON at a collector's `route`.

    The answer must contain `key`, because another program may be listening on that port.
    """
    from http.client import HTTPConnection, HTTPException, HTTPSConnection

    # Not urllib, which would take a loopback address to a proxy, and follow redirects.
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        connection = kind(parts.hostname or "127.0.0.1", parts.port, timeout=seconds)
        folder = parts.path.rstrip("/").removesuffix("/metrics")
        try:
            connection.request("GET", f"{folder}/{route}?{urlencode(query or {})}")
            response = connection.getresponse()
            body = response.read(MAX_ANSWER_BYTES + 1)
        finally:
            connection.close()
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CaptureError(f"no collector answers at {url}: {reason}") from error
    if len(body) > MAX_ANSWER_BYTES:
        raise CaptureError(f"{url} answered with more than {MAX_ANSWER_BYTES >> 20} MiB")
    if response.status != 200:
        raise CaptureError(f"{url} answered {response.status} {response.reason} for /{route}")
    try:
        answer = json.loads(body)
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict) or key not in answer:
        raise CaptureError(f"{url} is not a layertap collector")
    return answer


def print_json(value: dict[str, Any]) -> None:
    typer.echo(json.dumps(value, indent=2))
