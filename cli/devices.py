"""`layertap devices`: lists the backends, and whether each is available."""

import json
from pathlib import Path
from typing import Annotated

import typer


def devices(
    backends_path: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also look for backends in this folder.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List each backend: what it runs on, or why it is unavailable."""
    from ..runtime import CreationOptions, DeviceSpec
    from ..text import printable

    spec = DeviceSpec(CreationOptions(dynamic_backends_path=backends_path))
    found = []
    for name in spec.backends:
        reason = spec.unavailable(name)
        detail = spec.backend(name).describe() if reason is None else reason
        found.append({"name": name, "available": reason is None, "detail": detail})
    spec.close()
    if as_json:
        print(json.dumps({"backends": found}, indent=2))
        return
    width = max(map(len, spec.backends))
    for entry in found:
        state = "available  " if entry["available"] else "unavailable"
        print(printable(f"{entry['name']:<{width}}  {state}  {entry['detail']}"))
