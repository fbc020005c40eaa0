"""The sink that makes spans with an application's own tracer provider."""

import time
from dataclasses import dataclass

import numpy as np
from opentelemetry import trace
from opentelemetry.context import Context

from ... import __version__
from ...errors import ConfigurationError
from ...pipe.model import Inferences, Plan, Process
from ...pipe.model.inferences import select
from ..metrics import Metrics, catalogue, totals_of
from ..timeline import INFERENCE, RowTree, Timeline
from . import attributes
from .sampling import Policy, SampledInferences
from .spans import SpanSink, count_that_fit, span_counts


@dataclass(frozen=True, slots=True)
class _Prepared:
    process: Process
    tree: RowTree
    layers: attributes.LayerAttributes


class TracerExporter(SpanSink[_Prepared]):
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
        super().__init__(Policy.chosen(sample_ratio, slow_seconds), totals_of(metrics or Metrics()))
        self._tracer = provider.get_tracer("layertap", __version__)
        self._tokens = self._rate = max_spans_per_second
        self._refilled_at = time.monotonic()
        self._count(0, 0)

    def close(self) -> None:
        """Do nothing: every span has already been handed to the provider."""

    def _prepare(self, process: Process, plan: Plan) -> _Prepared:
        return _Prepared(process, RowTree(plan), attributes.LayerAttributes(plan))

    def _export(
        self, prepared: _Prepared, runs: Inferences, sampled: SampledInferences, offset_ns: int
    ) -> None:
        """Make spans for as many inferences as a token bucket allows; count the rest as lost."""
        now = time.monotonic()
        earned = max(now - self._refilled_at, 1e-9) * self._rate
        self._tokens, self._refilled_at = min(self._tokens + earned, self._rate), now
        counts = span_counts(prepared.tree, runs, sampled)
        taken = count_that_fit(counts, self._tokens)
        runs, made = select(runs, sampled.indices[:taken]), 0
        timeline = Timeline.of(prepared.tree, runs)
        for i, described in enumerate(attributes.of_inferences(runs, sampled[:taken].reason_names)):
            span = self._tracer.start_span(
                attributes.inference_name(runs.plan),
                _caller_context(runs, i),
                attributes=described,
                start_time=int(runs.start_ns[i]) + offset_ns,
            )
            if i in runs.errors:
                span.set_status(trace.StatusCode.ERROR)
            if span.is_recording():
                self._make_children(span, prepared.layers, runs, timeline, i, offset_ns)
            span.end(int(runs.end_ns[i]) + offset_ns)
            if (context := span.get_span_context()).trace_flags.sampled:
                made += int(counts[i])
            if context.trace_flags.sampled and not sampled.is_summary:
                trace_id = np.frombuffer(context.trace_id.to_bytes(16), np.uint8)[None]
                span_id = np.frombuffer(context.span_id.to_bytes(8), np.uint8)[None]
                self._totals.add_exemplars(
                    prepared.process, runs, np.array([i]), trace_id, span_id, offset_ns
                )
        self._tokens -= max(made, taken)
        self._count(made, int(counts[taken:].sum()))

    def _make_children(
        self,
        whole: trace.Span,
        layers: attributes.LayerAttributes,
        runs: Inferences,
        timeline: Timeline,
        index: int,
        offset_ns: int,
    ) -> None:
        """Make the spans of one inference's rows and parts."""
        sized, rows = layers.at(runs.sizes(index)), len(layers.names)
        parents = timeline.parents[index].tolist()
        inside, enclosing = {INFERENCE: trace.set_span_in_context(whole, Context())}, set(parents)
        for slot in np.flatnonzero(timeline.shown[index]).tolist():
            if slot < rows:
                name, described = layers.names[slot], dict(layers.constant[slot])
                for formula in layers.sized[slot]:
                    described |= sized[formula]
                if runs.layer_calls is not None:
                    described |= attributes.of_calls(runs.layer_calls.item(index, slot))
            else:
                name = timeline.parts[slot - rows].name
                described = attributes.of_part(runs.plan, name)
            start_ns = timeline.start_ns.item(index, slot) + offset_ns
            span = self._tracer.start_span(
                name, inside[parents[slot]], attributes=described, start_time=start_ns
            )
            span.end(timeline.end_ns.item(index, slot) + offset_ns)
            if slot in enclosing:
                inside[slot] = trace.set_span_in_context(span, Context())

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
