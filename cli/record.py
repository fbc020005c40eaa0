"""`layertap record`: profile a program that runs on another runtime."""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..errors import CaptureError, ConfigurationError, LayertapError
from ..text import counted, duration, listed, printable

NOT_FOUND, NOT_EXECUTABLE = 127, 126
"""The statuses that a shell gives for a command that cannot start."""
MAX_SUMMARY_BYTES = 64 << 20
"""Larger captures are left for `report` to read, so that the launcher ends soon."""
SUMMARY_NETWORKS = 8


class Runtime(StrEnum):
    LAYERTAP = "layertap"


def record(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Write a capture for each process here. Without this or --connect, a new folder.",
        ),
    ] = None,
    connect: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="Send to a collector or a profiler, such as default."),
    ] = None,
    budget: Annotated[
        str,
        typer.Option(
            metavar="PERCENT",
            envvar="LAYERTAP_BUDGET",
            help="The share of a model's time that timing its layers may cost.",
        ),
    ] = "1%",
    runtime: Annotated[
        Runtime | None, typer.Option(help="Run the program's onnxruntime models on this instead.")
    ] = None,
) -> None:
    """Profile a program on onnxruntime, PyTorch, OpenVINO or LiteRT, unmodified."""
    from ..taps.injection import environment, launcher, replacement

    try:
        environment.parse_budget(budget)
    except ConfigurationError as error:
        raise typer.BadParameter(str(error), param_hint="--budget") from None
    taps = environment.selected_taps()
    settings = {environment.BUDGET_VARIABLE: budget, environment.PYTHON_VARIABLE: sys.executable}
    if runtime:
        settings[environment.RUNTIME_VARIABLE] = runtime.value
        settings[environment.PACKAGES_VARIABLE] = replacement.packages_to_lend()
    if connect:
        settings["LAYERTAP_ADDRESS"] = _addresses(connect)
    folder = output or (None if connect else Path(time.strftime("layertap-%Y%m%d-%H%M%S")))
    is_ours = folder is not None and output is None
    if folder is not None:
        folder = _make_folder(folder, is_ours)
        settings["LAYERTAP_OUTPUT"] = str(folder.absolute())
    earlier = _captures(folder)

    with tempfile.TemporaryDirectory(prefix="layertap-", ignore_cleanup_errors=True) as inbox:
        settings[environment.NOTES_VARIABLE] = inbox
        try:
            status = launcher.run(command, launcher.tapped_environment(settings))
        except OSError as error:
            status = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
            _say(f"error: cannot run {command[0]}: {error.strerror}")
        else:
            with suppress(OSError, KeyboardInterrupt):  # the command's status stands
                notes = {note.read_text(errors="replace") for note in Path(inbox).iterdir()}
                for line in _summary(notes, taps, folder, earlier, connect or []):
                    _say(line)
    if is_ours and folder is not None:
        with suppress(OSError):
            folder.rmdir()  # if it is empty
    launcher.exit_like(status)


def _say(line: str) -> None:
    if sys.stderr is not None:
        print(printable(f"layertap: {line}"), file=sys.stderr, flush=True)


def _addresses(given: list[str]) -> str:
    """The value of `LAYERTAP_ADDRESS`. Paths are made absolute, as the command may move."""
    from ..pipe.transport import Trust, parse_addresses

    addresses = parse_addresses([part.strip() for text in given for part in text.split(",")])
    Trust(addresses, (), None, False, server=False)  # refuses what the command's processes would
    return ",".join(str(x.path) if x.path and x.text != "default" else x.text for x in addresses)


def _make_folder(folder: Path, must_be_new: bool) -> Path:
    folder = folder.expanduser()
    if must_be_new and folder.exists():
        folder = folder.with_name(f"{folder.name}-{os.getpid()}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise CaptureError(f"cannot write captures in {folder}: {reason}") from None
    return folder


def _captures(folder: Path | None) -> set[Path]:
    return set(folder.glob("*.ltap")) if folder else set()


def _summary(
    notes: set[str], taps: list[str], folder: Path | None, earlier: set[Path], connect: list[str]
) -> Iterator[str]:
    """The lines that follow the command: what was recorded and where, or why nothing was."""
    from ..taps.injection.environment import IMPORTED, LOADED, STARTED

    captures = sorted(_captures(folder) - earlier)
    messages = [x for x in notes if x not in (STARTED, LOADED) and not x.startswith(IMPORTED)]
    yield from sorted(messages)
    imported = sorted(note.removeprefix(IMPORTED) for note in notes if note.startswith(IMPORTED))
    if folder is not None and captures:
        yield from _networks(captures)
        also = f", beside {len(earlier):,} from before" if earlier else ""
        where = shlex.quote(str(folder))
        yield f"wrote {counted(len(captures), 'capture')}{also}; next: layertap report {where}"
    elif LOADED in notes and folder is not None:
        yield f"no capture could be written in {folder}"
    elif LOADED in notes or (imported and connect):
        yield f"calls on {listed(imported)} went to {listed(connect)}, if a collector was there"
    elif imported:
        yield f"no model was seen, though {listed(imported)} was imported"
        if "torch" in imported:
            yield "a PyTorch module is seen when it is called, but not inside a compiled function"
    elif not taps:
        yield "no model was seen: LAYERTAP_TAPS is off"
    elif STARTED in notes:
        yield f"no model was seen: Python started, but imported none of {', '.join(taps)}"
    elif messages:
        yield "no model was seen"
    else:
        yield (
            "no model was seen: no Python process started the taps. Is it a Python program? -I, -E "
            "and -S keep them out, as does whatever resets PYTHONPATH, such as sudo or a container."
        )


def _networks(captures: Collection[Path]) -> Iterator[str]:
    """A line for each of the costliest networks in these captures."""
    from ..pipe import read_capture
    from ..pipe.statistics import Statistics

    if sum(path.stat().st_size for path in captures) > MAX_SUMMARY_BYTES:
        return
    statistics = Statistics()
    for path in captures:
        with suppress(LayertapError):  # such as a process that was killed before it wrote
            for batch in read_capture(path, symbolic_plans=True):
                statistics.write(batch)
    networks = sorted(statistics.networks(), key=lambda network: -(network.total_ns or 0))
    if not networks:
        yield "a model was loaded, but no call of it was recorded"
    for network in networks[:SUMMARY_NETWORKS]:
        failed = f" ({network.failures:,} failed)" if network.failures else ""
        line = f"{network.name}: {counted(network.inferences, 'call')}{failed}"
        line += f", p50 {duration(network.p50_ns)}, p99 {duration(network.p99_ns)}"
        top = max(network.layers, key=lambda layer: layer.total_ns or 0, default=None)
        if top and top.total_ns and network.total_ns:
            line += f"; most in {top.name} ({top.total_ns / network.total_ns:.0%})"
        yield line
    if len(networks) > SUMMARY_NETWORKS:
        yield f"and {counted(len(networks) - SUMMARY_NETWORKS, 'more network')}"
    if statistics.dropped_inferences:
        yield f"{counted(statistics.dropped_inferences, 'call')} could not be recorded"
