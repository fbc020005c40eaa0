"""The sink that sends spans and metrics to an OTLP receiver."""

import time
from collections.abc import Collection

import numpy as np

from ...errors import ConfigurationError
from ...pipe.model import Batch, Inferences, Plan, Process
from ...pipe.model.inferences import select
from ...pipe.trace_ids import span_ids, trace_ids
from ..metrics import Metrics, Totals, totals_of
from . import settings
from .encode import Encoder
from .push import start_pushing
from .resources import Resources
from .sampling import Policy, SampledInferences
from .sender import Limits, Sender
from .settings import SIGNALS, Signal
from .spans import SpanSink, count_that_fit, span_counts

CLOSE_SECONDS = 5.0
RETRY_SECONDS = 60.0
PRIORITY_HEADROOM = 0.25
"""How far past the queue's length failed and slow inferences may go."""


class OtlpExporter:
    """A sink that sends spans and metrics to `endpoint`, over `http/protobuf` or `grpc`.

    An argument left out follows the standard OTEL_* variables. `metrics` names a `Metrics` or
    `PrometheusExporter` that is also among the sinks: its totals are the ones sent, and it gets
    this exporter's exemplars and loss counts. Without one, the exporter keeps its own.

    `write` never waits for the receiver unless `wait` is set, which suits a capture alone.
    """

    symbolic_plans = True

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        protocol: str | None = None,
        signals: Collection[Signal] = SIGNALS,
        sample_ratio: float | None = None,
        slow_seconds: float | None = None,
        metrics: Metrics | None = None,
        wait: bool = False,
    ) -> None:
        if unknown := set(signals) - set(SIGNALS):
            raise ConfigurationError(f"the signals are traces and metrics, not {sorted(unknown)}")
        policy = Policy.chosen(sample_ratio, slow_seconds)
        destinations = [
            settings.destination(signal, endpoint, protocol)
            for signal in SIGNALS
            if signal in signals and settings.enabled(signal)
        ]
        self._feeds_metrics = metrics is None
        metrics = metrics or Metrics()
        self._totals = totals_of(metrics)
        self._senders = {
            to.signal: Sender(to, _limits(to, wait), self._totals) for to in destinations
        }
        self._spans = self._provider = None
        if sender := self._senders.get("traces"):
            self._spans = _OtlpSpanSink(policy, sender, self._totals, wait)
        if sender := self._senders.get("metrics"):
            self._provider = start_pushing(self._totals, sender)

    def write(self, batch: Batch) -> None:
        if self._feeds_metrics:
            self._totals.write(batch)
        if self._spans is not None:
            self._spans.write(batch)

    def drain(self, timeout_s: float) -> bool:
        """Send the queued spans now. False if some are left when the time runs out."""
        return self._flush("traces", time.monotonic() + timeout_s)

    def close(self) -> None:
        """Send what is left, for at most five seconds; for none if the receiver is silent."""
        limits_s = (sender.patience.limit(CLOSE_SECONDS) for sender in self._senders.values())
        deadline = time.monotonic() + max(limits_s, default=0)
        # Spans go first, so that the last totals count them, but may not use up all the time.
        self._flush("traces", deadline - CLOSE_SECONDS / 2)
        provider, self._provider = self._provider, None
        if provider is not None:
            if not self._feeds_metrics:  # its last batch may be on another thread still
                self._totals.finished.wait(0.5)
            provider.shutdown()
        for signal, sender in self._senders.items():
            self._flush(signal, deadline)
            sender.close()

    @property
    def loss(self) -> str | None:
        """One line on what has been lost so far and why, or None if nothing has."""
        for signal, sender in self._senders.items():
            if sender.dropped:
                items = "spans" if signal == "traces" else "metric points"
                to = sender.destination.redacted_url
                return f"{sender.dropped} {items} did not reach {to}: {sender.problem}"
        return None

    def _flush(self, signal: Signal, deadline: float) -> bool:
        timeout_s = max(deadline - time.monotonic(), 0)
        return signal not in self._senders or self._senders[signal].flush(timeout_s)


def _limits(to: settings.Destination, wait: bool) -> Limits:
    """The queue and request limits of a signal. For spans they follow OTEL_BSP_*."""
    retry_s = min(to.timeout_s, RETRY_SECONDS) if wait else RETRY_SECONDS
    if to.signal == "metrics":
        return Limits(queue_items=100_000, request_items=8192, delay_s=0.1, retry_s=retry_s)
    queue = int(settings.number("OTEL_BSP_MAX_QUEUE_SIZE", 65_536, least=1))
    request = int(settings.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 4096, least=1))
    delay_s = settings.number("OTEL_BSP_SCHEDULE_DELAY", 1000) / 1000
    return Limits(queue, min(request, queue), delay_s, retry_s)


class _OtlpSpanSink(SpanSink[Encoder]):
    """Encodes sampled inferences and queues them on a sender, as far as it has room."""

    def __init__(self, policy: Policy, sender: Sender, totals: Totals, wait: bool) -> None:
        super().__init__(policy, totals)
        self._sender, self._wait = sender, wait
        self._resources = Resources()

    def _prepare(self, process: Process, plan: Plan) -> Encoder:
        """Make a plan's encoder. The resource is the profiled process, not the exporting one."""
        return Encoder(process, plan, self._resources.of_spans(process))

    def _export(
        self, prepared: Encoder, runs: Inferences, sampled: SampledInferences, offset_ns: int
    ) -> None:
        sender, counts = self._sender, span_counts(prepared.tree, runs, sampled)
        # A request's worth at a time, which bounds the encoder's arrays.
        at_once = max(1, sender.limits.request_items // (len(runs.plan.workloads) + 1))
        while sampled:
            spans, size = sender.room()
            headroom = sampled[:at_once].failed_or_slow * (
                PRIORITY_HEADROOM * sender.limits.queue_items
            )
            room = np.minimum(spans + headroom, size / prepared.span_bytes)
            if taken := count_that_fit(counts[:at_once], room):
                chosen, sampled, counts = sampled[:taken], sampled[taken:], counts[taken:]
                traced, process = select(runs, chosen.indices), prepared.process
                limit = sender.limits.request_items
                sender.put(prepared.encode(traced, chosen.reason_names, offset_ns, limit))
                if not chosen.is_summary:
                    ids = trace_ids(process, traced), span_ids(process, traced)[:, 0]
                    self._totals.add_exemplars(process, runs, chosen.indices, *ids, offset_ns)
            elif self._wait and not sender.dropped:
                sender.flush(1)
            else:
                sender.drop(int(counts.sum()), "queue_full", sender.problem or "the queue is full")
                return
