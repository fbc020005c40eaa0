"""The OTLP options that `collect` and `export` share."""

import logging
from typing import Annotated

import typer

_PANEL = "OpenTelemetry"

_log = logging.getLogger(__name__)

Endpoint = Annotated[
    str | None,
    typer.Option(
        "--otlp",
        metavar="URL",
        help="Send spans and metrics to this receiver, such as http://127.0.0.1:4318.",
        rich_help_panel=_PANEL,
    ),
]
Protocol = Annotated[
    str | None,
    typer.Option(
        "--otlp-protocol",
        metavar="NAME",
        help="http/protobuf (the default) or grpc.",
        rich_help_panel=_PANEL,
    ),
]
SampleRatio = Annotated[
    float | None,
    typer.Option(
        "--sample-ratio",
        metavar="R",
        min=0,
        max=1,
        help="The share of ordinary inferences to trace: 0.01 live, and 1 from a capture.",
        rich_help_panel=_PANEL,
    ),
]
SlowSeconds = Annotated[
    float | None,
    typer.Option(
        "--slow-seconds",
        metavar="S",
        min=0,
        help="Trace every inference this slow. By default, twice the recent median.",
        rich_help_panel=_PANEL,
    ),
]


def warn_if_given(protocol: str | None, ratio: float | None, slow_seconds: float | None) -> None:
    """Warn that these options have no effect. Call it when there is no OTLP endpoint."""
    if (protocol, ratio, slow_seconds) != (None, None, None):
        _log.warning("--otlp-protocol, --sample-ratio and --slow-seconds do nothing without --otlp")
