"""What each dashboard shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .promql import (
    BY_LAYER,
    COMPUTE,
    EARLIER,
    FINDINGS,
    HOSTS,
    LAYER,
    LAYER_TIME,
    NETWORK,
    RANGE,
    RUNS,
    SERVICES,
    fact_mean,
    gauge,
    layer_mean,
    per_inference,
    per_layer_second,
    quantile,
    quantiles,
    rate,
    ratio,
    top_layers,
)


@dataclass(frozen=True, slots=True)
class Panel:
    """One chart, and its PromQL queries."""

    kind: Literal["stat", "lines", "stack", "bars", "heatmap", "table"]
    title: str
    unit: str
    description: str
    queries: Mapping[str, str]
    """PromQL queries, by their legend. A table's legend names its columns, in order."""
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


_FACT = "{{service}} {{network}} {{fact}}"
_FIRST_TOKEN = "gen_ai_server_time_to_first_token"
_NEXT_TOKEN = "gen_ai_server_time_per_output_token"
_TOKENS = "generation_tokens_total"
_NO_GENERATOR = "No text generator has run"

# fmt: off
OVERVIEW = Board("layertap-overview", "Overview", "Findings, rate, errors and latency.", (
    (
        Panel("table", "Findings", "s",
              "Slowdowns that still last, with the time that each adds to an inference. For the "
              "evidence and advice, open the collector's page or run layertap explain.",
              {"{{cause}} {{layer}} {{network}} {{service}}": FINDINGS},
              when_empty="None"),
        Panel("stack", "Time that findings add", "s",
              "To each inference. A finding appears here a little after its onset.",
              {"{{cause}} {{layer}} in {{service}} {{network}}": FINDINGS}, when_empty="None"),
    ),
    (
        Panel("stat", "Inferences", "reqps", "Finished inferences a second.",
              {"all": rate(RUNS)}),
        Panel("stat", "Failed", "percentunit", "The share of inferences that raised an error.",
              {"all": ratio(rate("inference_errors_total"), rate(RUNS))}),
        Panel("stat", "Compute p99", "s", "Over all the chosen networks.",
              {"all": quantile(0.99, "inference_duration", "le")}),
        Panel("stat", "In flight", "short", "Inferences that were running at the last scrape.",
              {"all": gauge("inferences_in_flight")}),
    ),
    (
        Panel("lines", "Compute time", "s", "From start to end. A dot opens that trace.",
              quantiles("inference_duration"), exemplars=True),
        Panel("lines", "Wait", "s", "How long callers waited for their turn before computing.",
              quantiles("inference_wait"), exemplars=True),
    ),
    (
        Panel("stack", "Rate", "reqps", "Finished inferences a second, failed ones included.",
              {NETWORK: rate(RUNS, "service, network")}),
        Panel("lines", "Errors", "reqps", "Failed inferences a second, by exception class.",
              {"{{service}} {{network}} {{error_type}}":
               rate("inference_errors_total", "service, network, error_type")}),
        Panel("lines", "Concurrency", "short", "Inferences computing at once, on average.",
              {NETWORK: rate(COMPUTE, "service, network")}),
    ),
    (
        Panel("heatmap", "Distribution of compute time", "s",
              "Two bands usually mean two input shapes, or two kinds of host.",
              {"{{le}}": rate("inference_duration_seconds_bucket", "le")}, exemplars=True),
        Panel("lines", "Processor share", "percentunit",
              "Of compute time, what the calling thread spent on a processor. A fall with no "
              "device in use means that something else is taking the cores.",
              {NETWORK: ratio(rate("inference_cpu_seconds_total", "service, network"),
                              rate("inference_cpu_wall_seconds_total", "service, network"))}),
    ),
    (
        Panel("lines", "Evidence of contention", "ns",
              "Time lost in the mean inference: with no free processor (run_queue), to a CPU quota "
              "(throttled), to the hypervisor (steal), to the garbage collector (gc), and waiting "
              "for the GIL (resume). They may overlap.",
              {_FACT: fact_mean("run_queue_ns", "throttled_ns", "steal_ns", "gc_ns", "resume_ns")},
              when_empty="Not measured"),
        Panel("lines", "Preemptions and page faults", "short",
              "Of the calling thread, in the mean inference. Major faults read from disk.",
              {_FACT: fact_mean("involuntary_switches", "minor_faults", "major_faults")},
              when_empty="Not measured"),
        Panel("lines", "Allowed processors", "short", "In the calling thread's affinity mask.",
              {NETWORK: fact_mean("allowed_cpus")}, when_empty="Not measured"),
    ),
))

LAYERS = Board("layertap-layers", "Layers", "Where one network spends its time.", (
    (
        Panel("bars", "Top layers", "s", "Mean time in each run, over the whole range.",
              {LAYER: f"topk(15, {layer_mean(RANGE)})"}),
        Panel("bars", "Share of time", "percentunit", "Of all layers' time, over the whole range.",
              {LAYER: f"topk(15, {rate(LAYER_TIME, BY_LAYER, RANGE)}"
                       " / on (service) group_left () "
                       f"({rate(LAYER_TIME, 'service', RANGE)} > 0))"}),
        Panel("bars", "Change against $earlier earlier", "s",
              "Mean time now, less that in an equal range earlier. Positive is slower.",
              {LAYER: f"topk(15, {layer_mean(RANGE)} - {layer_mean(EARLIER)})"}),
    ),
    (
        Panel("stack", "Costliest layers over time", "s", "Mean time of the top ten, stacked.",
              {LAYER: top_layers(layer_mean("[~]"))}),
        Panel("lines", "Whole inference", "s", "A dot opens a trace with a span for each layer.",
              quantiles("inference_duration"), exemplars=True),
    ),
    (
        Panel("lines", "Achieved FLOP/s", "flops", "Of the top ten layers, while each one runs.",
              {LAYER: top_layers(per_layer_second("layer_flops_total", BY_LAYER))}),
        Panel("lines", "Achieved bandwidth", "Bps",
              "Tensor bytes over time, of the top ten layers. Caches may serve any of them.",
              {LAYER: top_layers(per_layer_second("layer_io_bytes_total", BY_LAYER))}),
    ),
    (
        Panel("stack", "Time by operator", "s", "In the mean inference.",
              {"{{service}} {{op}}": per_inference(LAYER_TIME, "service, op")}),
        Panel("stack", "Time outside layers", "s", "In the mean inference, by its named parts.",
              {"{{service}} {{part}}":
               per_inference("inference_overhead_seconds_total", "service, part")}),
    ),
), one_network=True)

GENERATION = Board("layertap-generation", "Generation", "Prefill and decode of text generators.", (
    (
        Panel("lines", "Time to first token", "s", "Of a prefill call, with its wait for a turn.",
              quantiles(_FIRST_TOKEN), when_empty=_NO_GENERATOR),
        Panel("lines", "Time per output token", "s", "Of a decode call, with its wait for a turn.",
              quantiles(_NEXT_TOKEN), when_empty=_NO_GENERATOR),
    ),
    (
        Panel("lines", "Tokens a second", "short", "Read in prefill, and in decode.",
              {"{{service}} {{network}} {{phase}}": rate(_TOKENS, "service, network, phase")},
              when_empty=_NO_GENERATOR),
        Panel("lines", "Prompt length", "short",
              "Tokens in the mean prefill call. Longer prompts delay the first token.",
              {NETWORK: ratio(
                  rate(_TOKENS, "service, network", matchers='@, phase="prefill"'),
                  rate(f"{_FIRST_TOKEN}_seconds_count", "service, network"))},
              when_empty=_NO_GENERATOR),
        Panel("stack", "Time in each phase", "percentunit",
              "For each second, waits included. 100% is one caller, always busy.",
              {f"{NETWORK} prefill": rate(f"{_FIRST_TOKEN}_seconds_sum", "service, network"),
               f"{NETWORK} decode": rate(f"{_NEXT_TOKEN}_seconds_sum", "service, network")},
              when_empty=_NO_GENERATOR),
    ),
))

BACKENDS = Board("layertap-backends", "Backends and devices", "Where layers run, and why.", (
    (
        Panel("stack", "Busy time", "percentunit",
              "Time in layers for each second. 100% is one thread or queue, always busy.",
              {"{{backend}} on {{device}}":
               rate("backend_busy_seconds_total", "backend, device")}),
        Panel("lines", "Achieved FLOP/s", "flops", "While each backend runs a layer.",
              {"{{backend}}": per_layer_second("layer_flops_total", "backend")}),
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
              {NETWORK: ratio(rate("fallback_busy_seconds_total", "service, network"),
                              rate("backend_busy_seconds_total", "service, network"))}),
    ),
    (
        Panel("stack", "Weights", "bytes", "Summed over processes, even where they share pages.",
              {"{{service}} {{network}} {{backend}}":
               gauge("weight_memory_bytes", "service, network, backend")}),
        Panel("stack", "Working memory", "bytes", "Of every plan that is ready to run.",
              {"{{service}} {{network}} {{backend}}":
               gauge("working_memory_bytes", "service, network, backend")}),
        Panel("bars", "Load and preparation", "s", "The latest of each, on the slowest host.",
              {"{{service}} {{network}} load":
               gauge("network_load_seconds", "service, network", "max"),
               "{{service}} {{network}} plan":
               gauge("plan_prepare_seconds", "service, network", "max")}),
    ),
    (
        Panel("lines", "Counters: rates", "short", "Each pipe counter of increases, a second.",
              {"{{service}} {{counter}} {{device}} {{unit}}":
               rate("pipe_increase_total", "service, counter, device, unit", matchers=SERVICES)}),
        Panel("lines", "Counters: levels", "short", "Each pipe counter of levels, at its highest.",
              {"{{service}} {{counter}} {{device}} {{unit}}":
               gauge("pipe_level", "service, counter, device, unit", "max", SERVICES)},
              when_empty="None"),
    ),
))

HEALTH = Board("layertap-health", "Telemetry health", "Whether the other dashboards are whole.", (
    (
        Panel("stat", "Targets up", "percentunit", "Of the scrape targets in the chosen jobs.",
              {"all": "avg(up{@hosts})"}),
        Panel("stat", "Processes", "short", "Profiled processes that are reporting.",
              {"all": gauge("processes", matchers=HOSTS)}),
        Panel("stat", "Inferences lost", "short",
              "They ran, but are missing from the metrics or, at write, from the recording.",
              {"all": "sum(increase(layertap_dropped_inferences_total{@hosts}[$__range]))"}),
        Panel("stat", "Metrics at their cap", "short", "Raise --max-series if this is not 0.",
              {"all": gauge("series_overflowed", matchers=HOSTS)}),
    ),
    (
        Panel("lines", "Lost inferences", "reqps", "By the stage that lost them.",
              {"{{stage}}": rate("dropped_inferences_total", "stage", matchers=HOSTS)}),
        Panel("lines", "Inferences without layer times", "percentunit",
              "Sampling passed over them. Their time is split as the latest was.",
              {NETWORK: ratio(rate("untimed_inferences_total", "service, network"),
                              rate(RUNS, "service, network"))}),
        Panel("lines", "Collector events", "ops", "Peers accepted, refused or cut off, and more.",
              {"{{event}}": rate("collector_events_total", "event", matchers=HOSTS)}),
    ),
    (
        Panel("lines", "OpenTelemetry: delivered", "ops", "Spans and metric points a second.",
              {"{{signal}}": rate("otel_exported_total", "signal", matchers=HOSTS)}),
        Panel("lines", "OpenTelemetry: lost and retried", "ops",
              "Items lost by reason, and requests sent again.",
              {"{{signal}} {{reason}}":
               rate("otel_dropped_total", "signal, reason", matchers=HOSTS),
               "{{signal}} retries": rate("otel_retries_total", "signal", matchers=HOSTS)}),
        Panel("lines", "OpenTelemetry: queue", "bytes", "The fullest queue of each signal.",
              {"{{signal}}": gauge("otel_queue_bytes", "signal", "max", HOSTS)}),
    ),
    (
        Panel("bars", "Series", "short", "Label sets of the largest metrics, on the fullest host.",
              {"{{metric}}": f"topk(8, {gauge('series', 'metric', 'max', HOSTS)})"}),
        Panel("lines", "Own cost", "percentunit",
              "Of one core: the profiling threads of all profiled processes together.",
              {"{{instance}}": rate("telemetry_cpu_seconds_total", "instance", matchers=HOSTS)}),
        Panel("lines", "Scrape time", "s", "As Prometheus measures it.",
              {"{{instance}}": "scrape_duration_seconds{@hosts}"}),
    ),
))
# fmt: on

BOARDS = (OVERVIEW, LAYERS, GENERATION, BACKENDS, HEALTH)
