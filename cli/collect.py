"""`layertap collect`: serves what profiled processes send, until it is told to stop."""

import contextlib
import logging
import queue
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .inputs import otlp_options
from .process.signals import stop_signals

if TYPE_CHECKING:
    from ..pipe import Sink

_log = logging.getLogger(__name__)

_EVENTS = ("accepted", "refused", "cut_off", "replayed", "sink_errors", "unfinished")


def _parse_size(text: str) -> int:
    """Parse a size such as `500MB` or `2GiB` into bytes."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a size, such as 500MB or 2GiB")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _access_option(help: str, metavar: str | None = None, *names: str) -> Any:
    """An option in the help's "Who may connect" panel."""
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Who may connect")


def collect(
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS",
            help="default, gatord, @name, a path or HOST:PORT. May be repeated.",
            show_default="default",
        ),
    ] = None,
    http: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Serve /metrics and the live report here.")
    ] = "127.0.0.1:9464",
    max_series: Annotated[
        int, typer.Option(metavar="N", min=1, help="Merge a metric's series after this many.")
    ] = 10_000,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Keep captures here, and resume from them."),
    ] = None,
    record_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Delete the oldest captures to stay below this.")
    ] = "1GiB",
    otlp: otlp_options.Endpoint = None,
    otlp_protocol: otlp_options.Protocol = None,
    sample_ratio: otlp_options.SampleRatio = None,
    slow_seconds: otlp_options.SlowSeconds = None,
    allow_user: Annotated[
        list[str] | None,
        _access_option("Admit this user to Unix sockets. May be repeated.", "USER"),
    ] = None,
    tls_certificate: Annotated[Path | None, _access_option("Ours, for TCP.", "FILE")] = None,
    tls_key: Annotated[Path | None, _access_option("The key of our certificate.", "FILE")] = None,
    tls_authority: Annotated[
        Path | None, _access_option("Signs clients' certificates.", "FILE")
    ] = None,
    insecure: Annotated[
        bool, _access_option("Allow TCP beyond loopback without TLS.", None, "--insecure")
    ] = False,
    max_clients: Annotated[int, _access_option("Serve this many processes at once.", "N")] = 512,
    armnn: Annotated[
        str,
        typer.Option(
            metavar="auto|timeline|counters",
            help="Time Arm NN's layers when that looks safe, always, or never.",
        ),
    ] = "auto",
) -> None:
    """Gather timings from running processes for Prometheus, OpenTelemetry and reports."""
    record_bytes = _parse_size(record_size)
    if len({tls_certificate is None, tls_key is None, tls_authority is None}) > 1:
        raise typer.BadParameter("--tls-certificate, --tls-key and --tls-authority go together")

    with stop_signals() as stops, contextlib.ExitStack() as stack:
        from .process import heap

        heap.use_one_arena()

        from .. import exporters
        from ..analysis.history.resumed import ResumedHistory
        from ..analysis.history.sink import History
        from ..exporters.findings import FindingPublisher
        from ..exporters.metrics import catalogue, totals_of
        from ..exporters.otel import settings
        from ..exporters.otel.events import FindingEvents
        from ..exporters.prometheus.exposition import Exposition
        from ..exporters.report.live import LiveViews
        from ..exporters.server import Server
        from ..pipe import Collector, Tls

        history = ResumedHistory(record) if record else History()
        metrics, views = exporters.Metrics(max_series=max_series), LiveViews(history)
        server = Server(http, Exposition(totals_of(metrics)).scrape, views.routes())
        stack.callback(server.close)
        sinks: list[Sink] = [metrics, views]
        signals = [s for s in settings.SIGNALS if otlp is not None or settings.endpoint_is_set(s)]
        if signals:
            sender = exporters.OtlpExporter(
                otlp,
                protocol=otlp_protocol,
                signals=signals,
                sample_ratio=sample_ratio,
                slow_seconds=slow_seconds,
                metrics=metrics,
            )
            stack.callback(sender.close)
            sinks.append(sender)
        else:
            otlp_options.warn_if_given(otlp_protocol, sample_ratio, slow_seconds)
        listeners = []
        if (otlp is not None or settings.endpoint_is_set("logs")) and settings.enabled("logs"):
            listeners.append(FindingEvents(otlp, otlp_protocol, totals_of(metrics)))
            stack.callback(listeners[0].close)
        findings = FindingPublisher(history, totals_of(metrics), listeners)

        tls = None
        if tls_certificate and tls_key and tls_authority:
            tls = Tls(tls_certificate, tls_key, tls_authority)
        collector = Collector(
            listen or ["default"],
            sinks,
            record=record,
            record_bytes=record_bytes,
            allow_users=allow_user or (),
            tls=tls,
            insecure=insecure,
            max_clients=max_clients,
            armnn=armnn,
        )

        def events() -> dict[tuple[str, ...], float]:
            health = collector.health()
            return {(event,): getattr(health, event) for event in _EVENTS}

        totals_of(metrics).watch(catalogue.COLLECTOR_EVENTS, events)
        server.problem = lambda: collector.health().recording_error
        collector.start()
        stack.callback(collector.close)
        _log.info("listening on %s", ", ".join(collector.addresses))
        _log.info("serving the live report and /metrics at %s", server.url)
        unrecorded = 0
        while True:
            with contextlib.suppress(queue.Empty):
                stops.get(timeout=1)
                return
            counted, unrecorded = unrecorded, collector.health().unrecorded
            totals_of(metrics).count(catalogue.DROPPED, ("write",), unrecorded - counted)
            findings.poll()
            views.forget_stale_views()
            heap.release_free_pages()
