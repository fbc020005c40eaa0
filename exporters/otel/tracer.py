"""The sink that makes spans with an application's own tracer provider."""

import time

import numpy as np
from opentelemetry import trace
from opentelemetry.context import Context

from ... import __version__
from ...errors import ConfigurationError
from ...pipe.model import Inferences, Plan, Process
from ..metrics import Metrics, catalogue, totals_of
from ..names import exportable
from . import attributes
from .attributes import Attributes
from .sampling import REASONS, Policy, SampledInferences
from .spans import SpanSink, count_that_fit, span_counts

_Layers = list[tuple[str, Attributes]]


class TracerExporter(SpanSink[_Layers]):
    """A sink whose spans pass through `provider`: its sampler, processors and exporters.

    The SDK does much Python work for each span, and inferences wait for the GIL meanwhile. So at
    most `max_spans_per_second` are made, and the rest are counted as lost in `metrics`, which also
    gets exemplars. The provider stays the application's to shut down.
    """

    def __init__(
        self,
        provider: trace.TracerProvider,
        *,
        sample_ratio: float | None = None,
        slow_seconds: float | None = None,
        max_spans_per_second: float = 2000,
        metrics: Metrics | None = None,
    ) -> None:
        if not max_spans_per_second > 0:
            raise ConfigurationError(f"max_spans_per_second is {max_spans_per_second}, not above 0")
        super().__init__(Policy.chosen(sample_ratio, slow_seconds))
        self._tracer = provider.get_tracer("layertap", __version__)
        self._totals = totals_of(metrics or Metrics())
        self._tokens = self._rate = max_spans_per_second
        self._refilled_at = time.monotonic()
        self._count(0, 0)

    def close(self) -> None:
        """Do nothing: every span has already been handed to the provider."""

    def _prepare(self, process: Process, plan: Plan) -> _Layers:
        return [
            (exportable(row.layer.name), attributes.of_layer(plan, row)) for row in plan.workloads
        ]

    def _export(
        self, prepared: _Layers, runs: Inferences, sampled: SampledInferences, offset_ns: int
    ) -> None:
        """Make spans for as many inferences as a token bucket allows; count the rest as lost."""
        now = time.monotonic()
        earned = max(now - self._refilled_at, 1e-9) * self._rate
        self._tokens, self._refilled_at = min(self._tokens + earned, self._rate), now
        counts = span_counts(runs, sampled)
        taken = count_that_fit(counts, self._tokens)
        made = 0
        for i in range(taken):
            index = int(sampled.indices[i])
            span = self._make_spans(prepared, runs, index, REASONS[sampled.reasons[i]], offset_ns)
            if span.trace_flags.sampled:
                made += int(counts[i])
                trace_id = np.frombuffer(span.trace_id.to_bytes(16), np.uint8)[None]
                span_id = np.frombuffer(span.span_id.to_bytes(8), np.uint8)[None]
                self._totals.add_exemplars(runs, np.array([index]), trace_id, span_id, offset_ns)
        self._tokens -= max(made, taken)
        self._count(made, int(counts[taken:].sum()))

    def _make_spans(
        self, layers: _Layers, runs: Inferences, index: int, reason: str, offset_ns: int
    ) -> trace.SpanContext:
        span = self._tracer.start_span(
            attributes.inference_name(runs.plan),
            _caller_context(runs, index),
            attributes=attributes.of_plan(runs.plan) | attributes.of_inference(runs, index, reason),
            start_time=int(runs.start_ns[index]) + offset_ns,
        )
        if index in runs.errors:
            span.set_status(trace.StatusCode.ERROR)
        if span.is_recording():
            inside = trace.set_span_in_context(span, Context())
            starts_ns = (runs.layer_start_ns[index] + offset_ns).tolist()
            rows = zip(layers, starts_ns, runs.layer_ns[index].tolist(), strict=True)
            for (name, facts), start_ns, duration_ns in rows:
                if duration_ns >= 0:
                    child = self._tracer.start_span(
                        name, inside, attributes=facts, start_time=start_ns
                    )
                    child.end(start_ns + duration_ns)
        span.end(int(runs.end_ns[index]) + offset_ns)
        return span.get_span_context()

    def _count(self, made: int, lost: int) -> None:
        self._totals.count(catalogue.EXPORTED, ("traces",), made)
        self._totals.count(catalogue.EXPORT_DROPPED, ("traces", "rate_limit"), lost)


def _caller_context(runs: Inferences, index: int) -> Context:
    """Rebuild the trace context that the inference ran in. This thread's own is unrelated."""
    if not runs.trace_id[index].any():
        return Context()
    parent = trace.SpanContext(
        int.from_bytes(runs.trace_id[index].tobytes()),
        int.from_bytes(runs.parent_span_id[index].tobytes()),
        is_remote=False,
        trace_flags=trace.TraceFlags(int(runs.trace_flags[index])),
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())
