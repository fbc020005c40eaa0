"""The environment variables through which the launcher and a tapped process talk."""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ...errors import ConfigurationError, one_line

TAPS_VARIABLE = "LAYERTAP_TAPS"
BUDGET_VARIABLE = "LAYERTAP_BUDGET"
RUNTIME_VARIABLE = "LAYERTAP_RUNTIME"
PYTHON_VARIABLE = "LAYERTAP_PYTHON"
"""Names the launcher's interpreter, which has all of layertap's dependencies."""
PACKAGES_VARIABLE = "LAYERTAP_PACKAGES"
"""Lists the launcher's folders of packages, after the tag of its Python, for `--runtime`."""
NOTES_VARIABLE = "LAYERTAP_NOTES"
"""Names the launcher's folder, in which a process leaves a file for each thing it has to say."""

DEFAULT_BUDGET = 0.01
STARTED, IMPORTED, LOADED = "started", "imported ", "loaded"
"""Notes that say how far a process got. Any other note is a message for the user."""


class TapEntry(NamedTuple):
    """Where a tap is, and which imports it waits for."""

    package: str
    modules: tuple[str, ...]


TAPS = {
    "onnxruntime": TapEntry("onnx_runtime", ("onnxruntime",)),
    "torch": TapEntry("pytorch", ("torch",)),
    "openvino": TapEntry("open_vino", ("openvino",)),
    "litert": TapEntry(
        "litert",
        (
            "ai_edge_litert.interpreter",
            "ai_edge_litert.compiled_model",
            "tflite_runtime.interpreter",
        ),
    ),
}


def selected_taps(environ: Mapping[str, str] = os.environ) -> list[str]:
    """The taps that `LAYERTAP_TAPS` names: all by default, and none for `off`."""
    text = environ.get(TAPS_VARIABLE, "").strip().lower()
    if text in ("", "off"):
        return [] if text else list(TAPS)
    names = [name.strip().replace("pytorch", "torch") for name in text.split(",") if name.strip()]
    for name in names:
        if name not in TAPS:
            raise ConfigurationError(
                f"{TAPS_VARIABLE}: {name!r:.80} is no tap: give off, or some of {', '.join(TAPS)}"
            )
    return names


def parse_budget(text: str) -> float:
    """The share for a percentage from `0%` to `100%`."""
    number = text.strip()
    with suppress(ValueError):
        # A bare 0.01 may mean 1% or a hundredth of that.
        if 0 <= (percent := float(number.removesuffix("%"))) <= 100 * number.endswith("%"):
            return percent / 100
    raise ConfigurationError(f"the budget is a percentage from 0% to 100%, not {text!r:.80}")


def budget() -> float:
    """The share that `LAYERTAP_BUDGET` gives, or the default."""
    text = os.environ.get(BUDGET_VARIABLE)
    return parse_budget(text) if text else DEFAULT_BUDGET


def tell_launcher(note: str) -> None:
    """Leave a note for the launcher's summary, if there is a launcher. Equal notes make one."""
    if folder := os.environ.get(NOTES_VARIABLE):
        data = note.encode(errors="replace")
        with suppress(OSError), open(f"{folder}/{zlib.crc32(data):08x}", "xb") as file:  # noqa: PTH123
            file.write(data)


def tell_of_error(consequence: str, error: Exception) -> None:
    """Tell the launcher of an error of ours, which must not reach the program. Log it quietly."""
    import logging

    from .interruptions import pass_on_interruption

    pass_on_interruption(error)
    logging.getLogger(__name__).debug("%s", consequence, exc_info=error)
    tell_launcher(f"{consequence}: {type(error).__name__}: {one_line(error)}")
