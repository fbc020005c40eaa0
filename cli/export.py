"""`layertap export`: turns a capture into a Perfetto trace, OTLP or Prometheus text."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import LayertapError
from ..text import counted, printable
from . import otlp_options
from .files import replacing
from .signals import stop_signals

if TYPE_CHECKING:
    from ..pipe import Batch, Sink


def export(
    capture: Annotated[Path, typer.Argument(help="A capture file, or a recorded folder.")],
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")
    ] = None,
    prometheus: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the totals as Prometheus text.")
    ] = None,
    otlp: otlp_options.Endpoint = None,
    otlp_protocol: otlp_options.Protocol = None,
    sample_ratio: otlp_options.SampleRatio = None,
    slow_seconds: otlp_options.SlowSeconds = None,
) -> None:
    """Convert a capture for Perfetto, OpenTelemetry or Prometheus."""
    if perfetto is None and prometheus is None and otlp is None:
        raise typer.BadParameter("give --perfetto FILE, --otlp URL or --prometheus FILE")
    if perfetto and prometheus and perfetto.resolve() == prometheus.resolve():
        raise typer.BadParameter("--perfetto and --prometheus name the same file")

    from .. import exporters
    from ..exporters.metrics import totals_of
    from ..exporters.prometheus.exposition import Exposition

    metrics, sender, inferences = exporters.Metrics(), None, 0
    sinks: list[Sink] = [metrics]
    with stop_signals() as stops, contextlib.ExitStack() as stack:
        if prometheus is not None:
            totals = stack.enter_context(replacing(prometheus))
        if perfetto is not None:
            trace = exporters.PerfettoExporter(stack.enter_context(replacing(perfetto)))
            sinks.append(stack.enter_context(contextlib.closing(trace)))
        if otlp is not None:
            if sample_ratio is None and not os.environ.get("OTEL_TRACES_SAMPLER"):
                sample_ratio = 1
            sender = exporters.OtlpExporter(
                otlp,
                protocol=otlp_protocol,
                sample_ratio=sample_ratio,
                slow_seconds=slow_seconds,
                metrics=metrics,
                wait=True,
            )
            sinks.append(stack.enter_context(contextlib.closing(sender)))
        for batch in _dated(capture):
            if not stops.empty():
                raise typer.Exit(128 + stops.get())
            inferences += batch.inference_count
            for sink in sinks:
                sink.write(batch)
        metrics.close()
        if prometheus is not None:
            totals.write_bytes(Exposition(totals_of(metrics)).render())
        while sender is not None and not sender.loss and not sender.drain(1):
            pass
    if sender is not None and sender.loss:
        raise LayertapError(sender.loss)
    typer.echo(printable(f"Exported {counted(inferences, 'inference')} from {capture}"), err=True)


def _dated(capture: Path) -> "Iterator[Batch]":
    """Arm NN's files hold no wall time, so they are taken to end when they were last written."""
    from ..pipe import read_capture
    from ..pipe.model import ClockAnchor

    guess = None
    for batch in read_capture(capture):
        if batch.anchor is None and batch.inferences and guess is None and capture.is_file():
            everything = (runs for other in read_capture(capture) for runs in other.inferences)
            end_ns = max(int(runs.end_ns.max(initial=0)) for runs in everything)
            guess = ClockAnchor(end_ns, capture.stat().st_mtime_ns)
        yield replace(batch, anchor=batch.anchor or guess)
