"""`layertap run`: runs a model repeatedly, and prints what each layer cost."""

import json
import math
import os
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from ..errors import CaptureError, ConfigurationError
from .inputs import table_options
from .output.atomic_files import refuse_to_overwrite_capture, replacing
from .process.signals import stop_signals

DEFAULT_ITERATIONS = 100
PROFILER_WAIT_S = 3.0


def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX or TFLite file.")],
    backends: Annotated[
        str, typer.Option(metavar="A,B", help="Backends in order of preference.")
    ] = "CpuAcc,CpuRef",
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Threads. Default: all that it may use.")
    ] = None,
    iterations: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help=f"Run exactly N times. Default: {DEFAULT_ITERATIONS}."
        ),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, metavar="S", help="Run for S seconds, or until N runs.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=F.npy", help="An input's file. Default: random."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="NAME=1x128", help="A random input's shape."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="F.npz", help="Save the last run's outputs; one as F.npy."),
    ] = None,
    connect: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="A profiler: default, gatord, a path or HOST:PORT."),
    ] = None,
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a capture.")] = None,
    options: Annotated[
        list[str] | None,
        typer.Option(
            "--option", metavar="BACKEND.KEY=VALUE", help="Such as GpuAcc.fast_math=true."
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The network's name. Default: the file's stem."),
    ] = None,
    by: table_options.By = None,
    top: table_options.Top = None,
    sort: table_options.Sort = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Run a model, and show what each layer cost."""
    if seconds is not None and math.isnan(seconds):
        raise typer.BadParameter("nan is not a time", param_hint="--seconds")

    from ..analysis.groups import with_groups
    from ..pipe import ProfilingOptions
    from ..pipe.capture import CaptureFile
    from ..pipe.statistics import Statistics
    from ..runtime import InferenceSession
    from .inputs.model_inputs import feeds_for
    from .output.deferred_capture import DeferredCaptureFile
    from .output.layer_rows import Selection
    from .output.layer_table import print_report

    _check_targets(model, inputs or [], output, record)
    statistics = Statistics()
    with InferenceSession(
        model,
        backends=backends.replace(",", " ").split(),
        threads=threads,
        profiling=ProfilingOptions(address=connect, sinks=[statistics]),
        backend_options=_backend_options(options or []),
        name=name,
    ) as session:
        names = [info.name for info in session.get_outputs()]
        if output and _is_npy(output) and len(names) != 1:
            raise ConfigurationError(f"--output {output}: {len(names)} outputs need a .npz file")
        feeds = feeds_for(session.get_inputs(), inputs or [], shapes or [])
        service = session.runtime.profiling_service
        if record is not None:
            spare_old = record.is_file() and os.access(record, os.W_OK)
            service.add_sink(DeferredCaptureFile(record) if spare_old else CaptureFile(record))
        if connect and not service.wait_for_profiler(PROFILER_WAIT_S):
            service._warn_of_missing_profilers()
        count = iterations or (DEFAULT_ITERATIONS if seconds is None else None)
        results, stopped_by = _repeat(lambda: session.run(None, feeds), count, seconds)
    try:
        if output and results is not None:
            _save_outputs(output, dict(zip(names, results, strict=True)))
    finally:  # the timings stand even if the outputs cannot be kept
        answer = statistics.to_json()
        if as_json:
            print(json.dumps(with_groups(answer, by) if by else answer, indent=2))
        else:
            print_report(answer, asked=Selection(by, top, sort))
    if stopped_by:
        raise typer.Exit(128 + stopped_by)
    if record is not None:
        *_, account = service.accounting().values()  # the capture was added last
        if account.dropped:
            raise CaptureError(
                f"--record {record}: {account.dropped:,} inferences were not written"
            )


def _check_targets(
    model: Path, inputs: list[str], output: Path | None, record: Path | None
) -> None:
    """Refuse an `--output` or `--record` that is in no folder, or names a file in use.

    This comes before the run, so that no time is spent on results that cannot be kept.
    """
    taken = {model: "the model"}
    for option in inputs:  # the file is what follows one of its = signs, or all of it
        for start in range(option.count("=") + 1):
            file = option.split("=", start)[-1]
            taken[Path(os.path.expanduser(file))] = "an input"  # noqa: PTH111 - Path's may raise
    for flag, path in (("--output", output), ("--record", record)):
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise ConfigurationError(f"{flag} {path}: not a file in an existing folder")
        for other, what in taken.items():
            if _same_file(path, other):
                raise ConfigurationError(f"{flag} {path}: that would overwrite {what}")
        taken[path] = flag
    if output is not None:
        refuse_to_overwrite_capture(output)


def _same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) and first.is_file()
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def _backend_options(options: list[str]) -> dict[str, dict[str, Any]]:
    """Parse BACKEND.KEY=VALUE options. A value that is valid JSON is read as JSON."""
    found: dict[str, dict[str, Any]] = {}
    for option in options:
        target, equals, text = option.partition("=")
        backend, dot, key = target.partition(".")
        if not (equals and dot):
            raise ConfigurationError(f"--option {option!r}: write it as BACKEND.KEY=VALUE")
        value: Any = text
        with suppress(ValueError):
            value = json.loads(text.lower())
        found.setdefault(backend.casefold(), {})[key] = value
    return found


def _repeat(
    infer: Callable[[], list[Any]], count: int | None, seconds: float | None
) -> tuple[list[Any] | None, int | None]:
    """Call `infer` until `count` or `seconds` is reached, or a stop signal arrives.

    Returns the last results, and the signal's number if there was one.
    """
    results, done, start = None, 0, time.monotonic()
    with _progress() as show, stop_signals() as stops:
        while stops.empty():
            results, done = infer(), done + 1
            elapsed = time.monotonic() - start
            by_time = 0.0 if seconds is None else elapsed / seconds if seconds else 1.0
            if (fraction := max(done / count if count else 0.0, by_time)) >= 1:
                return results, None
            show(fraction, done, elapsed)
    return results, stops.get()


@contextmanager
def _progress() -> Iterator[Callable[[float, int, float], None]]:
    """Yield a function that updates a progress bar, if standard error is a terminal.

    The bar is drawn between runs: a thread of its own would disturb their timings.
    """
    if not sys.stderr.isatty():
        yield lambda fraction, done, elapsed: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task, due = bar.add_task("starting", total=1), 0.0

        def show(fraction: float, done: int, elapsed: float) -> None:
            nonlocal due
            if elapsed >= due:
                due = elapsed + 0.2
                bar.update(task, completed=fraction, description=f"run {done:,}", refresh=True)

        yield show


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """Write the outputs as a .npy or .npz file. `numpy.savez` cannot take one named `file`."""
    import numpy as np

    def save(stream: IO[bytes], value: Any) -> None:
        array = np.asarray(value)
        np.save(stream, array.astype(str) if array.dtype.hasobject else array)

    try:
        with replacing(path) as draft, draft.open("wb") as file:
            if _is_npy(path):
                return save(file, *outputs.values())
            with zipfile.ZipFile(file, "w") as archive:
                for name, value in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        save(member, value)
    except ValueError as error:
        raise ConfigurationError(f"--output {path}: cannot be written: {error}") from error
