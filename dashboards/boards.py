"""What each dashboard shows.

In a query, `{@}` stands for the dashboard's variables as matchers, and `[~]` for the rate interval.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Panel:
    """One chart, and its PromQL queries."""

    kind: Literal["stat", "lines", "stack", "bars", "heatmap"]
    title: str
    unit: str
    description: str
    queries: Mapping[str, str]
    """PromQL queries, by their legend."""
    exemplars: bool = False
    when_empty: str | None = None
    """The text to show in place of "No data", where having no series is normal."""


@dataclass(frozen=True, slots=True)
class Board:
    """One dashboard, as rows of panels. With `one_network`, it shows one network at a time."""

    uid: str
    title: str
    description: str
    rows: tuple[tuple[Panel, ...], ...]
    one_network: bool = False


def _rate(metric: str, by: str = "", window: str = "[~]", matchers: str = "@") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate(layertap_{metric}{{{matchers}}}{window}))"


def _gauge(metric: str, by: str = "", how: str = "sum", matchers: str = "@") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"{how}{grouping}(layertap_{metric}{{{matchers}}})"


def _ratio(numerator: str, denominator: str, match: str = "") -> str:
    """PromQL for a ratio that is absent, not NaN, while nothing runs: NaN would upset `topk`."""
    return f"{numerator} / {match + ' ' if match else ''}({denominator} > 0)"


def _quantile(q: float, metric: str, by: str = "le, service, network") -> str:
    return f"histogram_quantile({q}, {_rate(f'{metric}_seconds_bucket', by)})"


def _quantiles(metric: str) -> dict[str, str]:
    return {f"{_NETWORK} p{q * 100:g}": _quantile(q, metric) for q in (0.5, 0.99)}


HOSTS = "@hosts"
"""The matchers for a metric that has no `service` or `network` label."""
SERVICES = "@services"
"""Those for one that has a `service` label, but no `network`."""
_RUNS = "inference_duration_seconds_count"
_COMPUTE = "inference_duration_seconds_sum"
_LAYER_TIME = "layer_duration_seconds_sum"
_RANGE = "[$__range]"
_EARLIER = "[$__range] offset $earlier"
_NETWORK = "{{service}} {{network}}"
_LAYER = "{{service}} {{layer}}"
_BY_LAYER = "service, layer"
"""Two services' networks of one name may be different models, so their layers are kept apart."""


def _per_inference(metric: str, by: str, window: str = "[~]") -> str:
    """PromQL for a counter's increase in the mean inference of each service."""
    runs = _rate(_RUNS, "service", window)
    return _ratio(_rate(metric, by, window), runs, "on (service) group_left ()")


def _layer_mean(window: str) -> str:
    """PromQL for each layer's time in the mean inference, however often it is called in one.

    It groups by name alone, so that a layer which has changed backend is compared with itself.
    """
    return _per_inference(_LAYER_TIME, _BY_LAYER, window)


def _top_layers(series: str) -> str:
    """PromQL that limits `series` to the ten costliest layers of the whole range.

    A bare `topk` would choose anew at each step.
    """
    costs = _rate(_LAYER_TIME, _BY_LAYER, f"{_RANGE} @ end()")
    return f"({series}) and on ({_BY_LAYER}) topk(10, {costs})"


def _per_layer_second(counter: str, by: str) -> str:
    """PromQL for a counter's increase for each second spent in layers."""
    return _ratio(_rate(counter, by), _rate(_LAYER_TIME, by))


# fmt: off
OVERVIEW = Board("layertap-overview", "Overview", "Rate, errors and latency of each network.", (
    (
        Panel("stat", "Inferences", "reqps", "Finished inferences a second.",
              {"all": _rate(_RUNS)}),
        Panel("stat", "Failed", "percentunit", "The share of inferences that raised an error.",
              {"all": _ratio(_rate("inference_errors_total"), _rate(_RUNS))}),
        Panel("stat", "Compute p99", "s", "Over all the chosen networks.",
              {"all": _quantile(0.99, "inference_duration", "le")}),
        Panel("stat", "In flight", "short", "Inferences that were running at the last scrape.",
              {"all": _gauge("inferences_in_flight")}),
    ),
    (
        Panel("lines", "Compute time", "s", "From start to end. A dot opens that trace.",
              _quantiles("inference_duration"), exemplars=True),
        Panel("lines", "Wait", "s", "How long callers waited for their turn before computing.",
              _quantiles("inference_wait"), exemplars=True),
    ),
    (
        Panel("stack", "Rate", "reqps", "Finished inferences a second, failed ones included.",
              {_NETWORK: _rate(_RUNS, "service, network")}),
        Panel("lines", "Errors", "reqps", "Failed inferences a second, by exception class.",
              {"{{service}} {{network}} {{error_type}}":
               _rate("inference_errors_total", "service, network, error_type")}),
        Panel("lines", "Concurrency", "short", "Inferences computing at once, on average.",
              {_NETWORK: _rate(_COMPUTE, "service, network")}),
    ),
    (
        Panel("heatmap", "Distribution of compute time", "s",
              "Two bands usually mean two input shapes, or two kinds of host.",
              {"{{le}}": _rate("inference_duration_seconds_bucket", "le")}, exemplars=True),
        Panel("lines", "Processor share", "percentunit",
              "Of compute time, what the calling thread spent on a processor. A fall with no "
              "device in use means that something else is taking the cores.",
              {_NETWORK: _ratio(_rate("inference_cpu_seconds_total", "service, network"),
                               _rate("inference_cpu_wall_seconds_total", "service, network"))}),
    ),
))

LAYERS = Board("layertap-layers", "Layers", "Where one network spends its time.", (
    (
        Panel("bars", "Top layers", "s", "Mean time in each run, over the whole range.",
              {_LAYER: f"topk(15, {_layer_mean(_RANGE)})"}),
        Panel("bars", "Share of time", "percentunit", "Of all layers' time, over the whole range.",
              {_LAYER: f"topk(15, {_rate(_LAYER_TIME, _BY_LAYER, _RANGE)}"
                       " / on (service) group_left () "
                       f"({_rate(_LAYER_TIME, 'service', _RANGE)} > 0))"}),
        Panel("bars", "Change against $earlier earlier", "s",
              "Mean time now, less that in an equal range earlier. Positive is slower.",
              {_LAYER: f"topk(15, {_layer_mean(_RANGE)} - {_layer_mean(_EARLIER)})"}),
    ),
    (
        Panel("stack", "Costliest layers over time", "s", "Mean time of the top ten, stacked.",
              {_LAYER: _top_layers(_layer_mean("[~]"))}),
        Panel("lines", "Whole inference", "s", "A dot opens a trace with a span for each layer.",
              _quantiles("inference_duration"), exemplars=True),
    ),
    (
        Panel("lines", "Achieved FLOP/s", "flops", "Of the top ten layers, while each one runs.",
              {_LAYER: _top_layers(_per_layer_second("layer_flops_total", _BY_LAYER))}),
        Panel("lines", "Achieved bandwidth", "Bps",
              "Tensor bytes over time, of the top ten layers. Caches may serve any of them.",
              {_LAYER: _top_layers(_per_layer_second("layer_io_bytes_total", _BY_LAYER))}),
    ),
    (
        Panel("stack", "Time by operator", "s", "In the mean inference.",
              {"{{service}} {{op}}": _per_inference(_LAYER_TIME, "service, op")}),
        Panel("stack", "Time outside layers", "s", "In the mean inference, by its named parts.",
              {"{{service}} {{part}}":
               _per_inference("inference_overhead_seconds_total", "service, part")}),
    ),
), one_network=True)

BACKENDS = Board("layertap-backends", "Backends and devices", "Where layers run, and why.", (
    (
        Panel("stack", "Busy time", "percentunit",
              "Time in layers for each second. 100% is one thread or queue, always busy.",
              {"{{backend}} on {{device}}":
               _rate("backend_busy_seconds_total", "backend, device")}),
        Panel("lines", "Achieved FLOP/s", "flops", "While each backend runs a layer.",
              {"{{backend}}": _per_layer_second("layer_flops_total", "backend")}),
    ),
    (
        Panel("bars", "Layers that fell back", "short",
              "Layers that the preferred backend refused, for each loaded copy of a network.",
              {"{{service}} {{network}} {{op}}: {{preferred}} to {{backend}}":
               "max by (service, network, op, preferred, backend) (layertap_fallback_layers{@}"
               " / on (job, instance, service, network) group_left ()"
               " layertap_loaded_networks{@})"},
              when_empty="None"),
        Panel("lines", "Time lost to fallback", "percentunit",
              "The share of all layers' time that is spent in such layers.",
              {_NETWORK: _ratio(_rate("fallback_busy_seconds_total", "service, network"),
                               _rate("backend_busy_seconds_total", "service, network"))}),
    ),
    (
        Panel("stack", "Weights", "bytes", "Summed over processes, even where they share pages.",
              {"{{service}} {{network}} {{backend}}":
               _gauge("weight_memory_bytes", "service, network, backend")}),
        Panel("stack", "Working memory", "bytes", "Of every plan that is ready to run.",
              {"{{service}} {{network}} {{backend}}":
               _gauge("working_memory_bytes", "service, network, backend")}),
        Panel("bars", "Load and preparation", "s", "The latest of each, on the slowest host.",
              {"{{service}} {{network}} load":
               _gauge("network_load_seconds", "service, network", "max"),
               "{{service}} {{network}} plan":
               _gauge("plan_prepare_seconds", "service, network", "max")}),
    ),
    (
        Panel("lines", "Counters: rates", "short", "Each pipe counter of increases, a second.",
              {"{{service}} {{counter}} {{device}} {{unit}}":
               _rate("pipe_increase_total", "service, counter, device, unit", matchers=SERVICES)}),
        Panel("lines", "Counters: levels", "short", "Each pipe counter of levels, at its highest.",
              {"{{service}} {{counter}} {{device}} {{unit}}":
               _gauge("pipe_level", "service, counter, device, unit", "max", SERVICES)},
              when_empty="None"),
    ),
))

HEALTH = Board("layertap-health", "Telemetry health", "Whether the other dashboards are whole.", (
    (
        Panel("stat", "Targets up", "percentunit", "Of the scrape targets in the chosen jobs.",
              {"all": "avg(up{@hosts})"}),
        Panel("stat", "Processes", "short", "Profiled processes that are reporting.",
              {"all": _gauge("processes", matchers=HOSTS)}),
        Panel("stat", "Inferences lost", "short", "They ran, but are in no metric.",
              {"all": "sum(increase(layertap_dropped_inferences_total{@hosts}[$__range]))"}),
        Panel("stat", "Metrics at their cap", "short", "Raise --max-series if this is not 0.",
              {"all": _gauge("series_overflowed", matchers=HOSTS)}),
    ),
    (
        Panel("lines", "Lost inferences", "reqps", "By the stage that lost them.",
              {"{{stage}}": _rate("dropped_inferences_total", "stage", matchers=HOSTS)}),
        Panel("lines", "Inferences without layer times", "percentunit",
              "Sampling passed over them. Their time is split as the latest was.",
              {_NETWORK: _ratio(_rate("untimed_inferences_total", "service, network"),
                               _rate(_RUNS, "service, network"))}),
        Panel("lines", "Collector events", "ops", "Peers accepted, refused or cut off, and more.",
              {"{{event}}": _rate("collector_events_total", "event", matchers=HOSTS)}),
    ),
    (
        Panel("lines", "OpenTelemetry: delivered", "ops", "Spans and metric points a second.",
              {"{{signal}}": _rate("otel_exported_total", "signal", matchers=HOSTS)}),
        Panel("lines", "OpenTelemetry: lost and retried", "ops",
              "Items lost by reason, and requests sent again.",
              {"{{signal}} {{reason}}":
               _rate("otel_dropped_total", "signal, reason", matchers=HOSTS),
               "{{signal}} retries": _rate("otel_retries_total", "signal", matchers=HOSTS)}),
        Panel("lines", "OpenTelemetry: queue", "bytes", "The fullest queue of each signal.",
              {"{{signal}}": _gauge("otel_queue_bytes", "signal", "max", HOSTS)}),
    ),
    (
        Panel("bars", "Series", "short", "Label sets of the largest metrics, on the fullest host.",
              {"{{metric}}": f"topk(8, {_gauge('series', 'metric', 'max', HOSTS)})"}),
        Panel("lines", "Own cost", "percentunit",
              "Of one core: the profiling threads of all profiled processes together.",
              {"{{instance}}": _rate("telemetry_cpu_seconds_total", "instance", matchers=HOSTS)}),
        Panel("lines", "Scrape time", "s", "As Prometheus measures it.",
              {"{{instance}}": "scrape_duration_seconds{@hosts}"}),
    ),
))
# fmt: on

BOARDS = (OVERVIEW, LAYERS, BACKENDS, HEALTH)
