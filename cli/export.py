"""`layertap export`: turns a capture into a Perfetto trace, pprof, OTLP or Prometheus text."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import CaptureError, ConfigurationError, LayertapError
from ..text import counted, printable
from .inputs import history_source, otlp_options
from .output.atomic_files import writing
from .process.signals import stop_signals

if TYPE_CHECKING:
    from ..exporters import Metrics, OtlpExporter
    from ..pipe import Batch, Sink


def export(
    capture: Annotated[str, typer.Argument(help="A capture file, or a recorded folder.")],
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")
    ] = None,
    prometheus: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the totals as Prometheus text.")
    ] = None,
    pprof: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a profile for pprof or Pyroscope.")
    ] = None,
    otlp: otlp_options.Endpoint = None,
    otlp_protocol: otlp_options.Protocol = None,
    sample_ratio: otlp_options.SampleRatio = None,
    slow_seconds: otlp_options.SlowSeconds = None,
) -> None:
    """Convert a capture for Perfetto, pprof, OpenTelemetry or Prometheus."""
    files = {"--perfetto": perfetto, "--pprof": pprof, "--prometheus": prometheus}
    given = {flag: path.resolve() for flag, path in files.items() if path is not None}
    if not given and otlp is None:
        raise typer.BadParameter(
            "give --perfetto FILE, --pprof FILE, --otlp URL or --prometheus FILE"
        )
    for first, second in combinations(given, 2):
        if given[first] == given[second]:
            raise typer.BadParameter(f"{first} and {second} name the same file")
    if history_source.is_url(capture):
        raise CaptureError(f"{capture}: a collector is exported by the folder of its --record")
    path = history_source.capture_path(capture)

    from .. import exporters
    from ..exporters.metrics import totals_of
    from ..exporters.pprof import PprofProfile
    from ..exporters.prometheus.exposition import Exposition

    metrics, sender, inferences = exporters.Metrics(), None, 0
    sinks: list[Sink] = [metrics]
    with stop_signals() as stops, contextlib.ExitStack() as stack:
        if prometheus is not None:
            totals = stack.enter_context(writing(prometheus))
        if pprof is not None:
            profile_file = stack.enter_context(writing(pprof))
            sinks.append(profile := PprofProfile())
        if perfetto is not None:
            trace = exporters.PerfettoExporter(stack.enter_context(writing(perfetto)))
            sinks.append(stack.enter_context(contextlib.closing(trace)))
        if otlp is None:
            otlp_options.warn_if_given(otlp_protocol, sample_ratio, slow_seconds)
        else:
            sender = _otlp_exporter(otlp, otlp_protocol, sample_ratio, slow_seconds, metrics)
            sinks.append(stack.enter_context(contextlib.closing(sender)))
        for batch in _read_with_wall_time(path):
            if not stops.empty():
                raise typer.Exit(128 + stops.get())
            inferences += batch.inference_count
            for sink in sinks:
                sink.write(batch)
        metrics.close()
        if prometheus is not None:
            totals.write_bytes(Exposition(totals_of(metrics)).render())
        if pprof is not None:
            profile_file.write_bytes(profile.render())
        while sender is not None and not sender.loss and not sender.drain(1):
            if not stops.empty():
                raise typer.Exit(128 + stops.get())
    if sender is not None and sender.loss:
        raise LayertapError(sender.loss)
    typer.echo(printable(f"Exported {counted(inferences, 'inference')} from {capture}"), err=True)


def _otlp_exporter(
    url: str, protocol: str | None, ratio: float | None, slow: float | None, metrics: "Metrics"
) -> "OtlpExporter":
    """An exporter for a capture: it waits for the receiver, and by default traces everything."""
    from ..exporters import OtlpExporter
    from ..exporters.otel import sampling, settings

    if not any(map(settings.enabled, settings.SIGNALS)):
        raise ConfigurationError("OTEL_SDK_DISABLED or OTEL_*_EXPORTER turns --otlp off; unset it")
    if ratio is None and not sampling.named_sampler():
        ratio = 1
    return OtlpExporter(
        url, protocol=protocol, sample_ratio=ratio, slow_seconds=slow, metrics=metrics, wait=True
    )


def _read_with_wall_time(capture: Path) -> "Iterator[Batch]":
    """Read a capture's batches, adding a clock anchor to those that lack one.

    Arm NN's files hold no wall time, so they are taken to end when they were last written.
    """
    from ..pipe.model import ClockAnchor
    from ..taps.profiles import read_recording

    read, guess = partial(read_recording, capture), None
    for batch in read():
        if batch.anchor is None and batch.inferences and guess is None and capture.is_file():
            everything = (runs for other in read() for runs in other.inferences)
            end_ns = max(int(runs.end_ns.max(initial=0)) for runs in everything)
            guess = ClockAnchor(end_ns, capture.stat().st_mtime_ns)
        yield replace(batch, anchor=batch.anchor or guess)
