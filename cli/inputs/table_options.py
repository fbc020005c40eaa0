"""The options with which `run` and `report` group, shorten and sort their table."""

from enum import StrEnum
from typing import Annotated

import typer

LONG_TABLE = 60
"""Without `--top`, a table of more rows than this is cut to `DEFAULT_TOP`."""
DEFAULT_TOP = 30


class Grouping(StrEnum):
    OP = "op"
    MODULE = "module"
    BACKEND = "backend"


class SortKey(StrEnum):
    TOTAL = "total"
    SHARE = "share"
    P50 = "p50"
    P99 = "p99"
    CALLS = "calls"
    NAME = "name"
    ORDER = "order"


By = Annotated[
    Grouping | None,
    typer.Option(case_sensitive=False, help="Add the layers up by this. JSON gains `groups`."),
]
Top = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help=f"Show the N costliest rows, or with 0 all. Default: {DEFAULT_TOP} of a long table.",
    ),
]
Sort = Annotated[
    SortKey | None,
    typer.Option(case_sensitive=False, metavar="KEY", help=f"One of {', '.join(SortKey)}."),
]
