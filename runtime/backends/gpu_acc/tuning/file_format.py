"""Reads and writes the versioned JSON of tuning files and heuristics files."""

import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from .....errors import ConfigurationError

VERSION = 1
MAX_BYTES = 64 << 20

_ARM_FILES = {
    "a tuning file": re.compile(rb"\s*(lws( wbsm)?\s*(\n|$)|[\w.,:=-]+(;\d+){3,4};?\s*(\n|$))"),
    "an MLGO heuristics file": re.compile(rb"\s*<header>\s*gemm-version"),
}


class ArmFileError(ConfigurationError):
    """The file is one of Arm NN's own tuning or MLGO files, which GpuAcc cannot use."""


def read_versioned_json(path: Path, kind: str) -> dict[str, Any]:
    """Read a file, check its format name and version, and return its JSON object.

    Raises OSError, ArmFileError, or ValueError with the reason why it is not a file of this `kind`.
    """
    if path.exists() and not path.is_file():
        raise OSError("it is not an ordinary file")
    with path.open("rb") as file:
        content = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
    for what, pattern in _ARM_FILES.items():
        if pattern.match(content[:4096].removeprefix(b"\xef\xbb\xbf")):
            raise ArmFileError(
                f"{path} is {what} of Arm NN's. It names the Arm Compute Library's kernels, "
                "which GpuAcc does not have: make one of layertap's with `layertap tune`"
            )
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != f"layertap {kind}":
        raise ValueError(f"it is not a layertap {kind} file")
    if (version := checked_field(document, "version", int)) != VERSION:
        raise ValueError(f"its format is version {version}, and this layertap reads {VERSION}")
    return document


def checked_field(record: Any, name: str, kind: type) -> Any:
    """Return a field of a JSON object. Raises ValueError unless it has the type `kind`.

    An integer must be non-negative and fit in 63 bits.
    """
    value = record.get(name) if isinstance(record, dict) else None
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**63):
        raise ValueError(f"{name[:80]!r} is missing or has a wrong value")
    return value


def write_versioned_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    """Write `content` atomically, with its format name and version.

    A reader sees the old file or the new one, even if the disk fills or the power fails.
    """
    document = {"format": f"layertap {kind}", "version": VERSION, **content}
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(json.dumps(document, indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def error_text(error: OSError | ValueError) -> str:
    """Return an error's message, without the number and path that an OSError adds."""
    return getattr(error, "strerror", None) or str(error)
