"""Declares every metric. A Prometheus name follows from the OpenTelemetry name, unit and kind."""

from dataclasses import dataclass
from enum import Enum

BOUNDS_NS = (
    *(step * 10**power for power in range(2, 10) for step in (10, 15, 20, 30, 50, 70)),
    100 * 10**9,
)
"""Histogram buckets' upper bounds: six a decade, from 1 µs to 100 s."""
BOUNDS_SECONDS = tuple(bound / 1e9 for bound in BOUNDS_NS)


class Kind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    SUMMARY = "summary"
    """A sum and a count."""
    HISTOGRAM = "histogram"
    """A sum, and a count for each bucket."""


@dataclass(frozen=True, slots=True, eq=False)
class Family:
    """The definition of one metric. Values in seconds are stored as nanoseconds until read."""

    name: str
    kind: Kind
    unit: str
    labels: tuple[str, ...]
    description: str

    @property
    def width(self) -> int:
        """How many numbers make one series."""
        return {Kind.SUMMARY: 2, Kind.HISTOGRAM: len(BOUNDS_NS) + 2}.get(self.kind, 1)


FAMILIES: list[Family] = []


def _family(name: str, kind: Kind, unit: str, labels: str, description: str) -> Family:
    name = name if name.startswith("gen_ai.") else f"layertap.{name}"
    FAMILIES.append(Family(name, kind, unit, tuple(labels.split()), description))
    return FAMILIES[-1]


COUNTER, GAUGE, SUMMARY, HISTOGRAM = Kind
_LAYER = "service network layer op backend"
_GEN_AI = "service network gen_ai.operation.name gen_ai.provider.name gen_ai.request.model"
_PIPE_COUNTER = "service category counter unit device core"

# fmt: off
DURATION = _family("inference.duration", HISTOGRAM, "s", "service network",
    "Time of a whole call, failed ones included, without any wait.")
WAIT = _family("inference.wait", HISTOGRAM, "s", "service network",
    "Time that a caller waited for its turn.")
CPU = _family("inference.cpu", COUNTER, "s", "service network",
    "Processor time of the calling threads during those inferences where it was measured.")
CPU_WALL = _family("inference.cpu_wall", COUNTER, "s", "service network",
    "Time of the inferences whose processor time was measured.")
ERRORS = _family("inference.errors", COUNTER, "{inference}", "service network error.type",
    "Inferences that failed.")
IN_FLIGHT = _family("inferences.in_flight", GAUGE, "{inference}", "service network",
    "Inferences running now.")
UNTIMED = _family("untimed.inferences", COUNTER, "{inference}", "service network",
    "Inferences whose layers were not timed, and whose time is split as the latest was.")
OVERHEAD = _family("inference.overhead", COUNTER, "s", "service network part",
    "Time outside layers during successful inferences: inputs, planning, resume and other.")
FACT = _family("inference.fact", SUMMARY, "", "service network fact unit",
    "Each fact that combines by sum or mean, over the inferences where it was measured.")
FACT_MAX = _family("inference.fact_max", GAUGE, "", "service network fact unit",
    "The greatest value so far of each fact that combines by max.")

FIRST_TOKEN = _family("gen_ai.server.time_to_first_token", HISTOGRAM, "s", _GEN_AI,
    "Time of a generator's successful prefill call, with its wait for a turn.")
NEXT_TOKEN = _family("gen_ai.server.time_per_output_token", HISTOGRAM, "s", _GEN_AI,
    "Time of a generator's successful decode call, with its wait for a turn.")
TOKENS = _family("generation.tokens", COUNTER, "{token}", "service network phase",
    "Tokens that successful calls read in prefill and in decode. Its rate is tokens a second.")

LAYER_DURATION = _family("layer.duration", SUMMARY, "s", _LAYER,
    "A layer's own time and its calls, in successful inferences.")
LAYER_FLOPS = _family("layer.flops", COUNTER, "{operation}", _LAYER,
    "Arithmetic operations of a layer, by its shapes.")
LAYER_BYTES = _family("layer.io", COUNTER, "By", _LAYER,
    "Size of the tensors that a layer read and wrote.")
BACKEND_BUSY = _family("backend.busy", COUNTER, "s", "service network backend device",
    "Time in layers, by where they ran.")
FALLBACK_BUSY = _family("fallback.busy", COUNTER, "s", "service network",
    "Time in layers that a preferred backend refused.")
FALLBACK_LAYERS = _family("fallback.layers", GAUGE, "{layer}",
    "service network op preferred backend",
    "Layers of loaded networks that a preferred backend refused.")
FINDING_COST = _family("finding.cost", GAUGE, "s", "service network cause layer",
    "Time that each lasting finding of a collector adds to an inference.")

LOADED = _family("loaded.networks", GAUGE, "{network}", "service network",
    "Copies of a network that are loaded now.")
PLANS = _family("prepared.plans", GAUGE, "{plan}", "service network",
    "Plans that are ready now. One over symbols stands for many input shapes.")
LOAD = _family("network.load", GAUGE, "s", "service network",
    "Time that the latest load of a network took.")
PREPARE = _family("plan.prepare", GAUGE, "s", "service network",
    "Time that the latest preparation of a plan took.")
PREPARATION = _family("preparation", GAUGE, "s", "service network during part",
    "The parts of the latest load of a network, and of its latest plan.")
CACHE_LOOKUPS = _family("cache.lookups", COUNTER, "{lookup}", "service network during cache result",
    "Hits and misses of the caches that loads and plans asked.")
WEIGHTS = _family("weight.memory", GAUGE, "By", "service network backend",
    "Memory that holds weights.")
WORKING = _family("working.memory", GAUGE, "By", "service network backend",
    "Working memory of the prepared plans. One over symbols counts once, at its upper bound.")

PIPE_INCREASE = _family("pipe.increase", COUNTER, "", _PIPE_COUNTER,
    "Each pipe counter that reports increases, summed over processes.")
PIPE_LEVEL = _family("pipe.level", GAUGE, "", f"{_PIPE_COUNTER} pid runtime_id",
    "The latest reading of each pipe counter that reports a level.")

PROCESSES = _family("processes", GAUGE, "{process}", "",
    "Profiled processes that are reporting now.")
DROPPED = _family("dropped.inferences", COUNTER, "{inference}", "stage",
    "Inferences that ran, but whose telemetry was lost on the way here.")
OWN_CPU = _family("telemetry.cpu", COUNTER, "s", "",
    "Processor time of the profiling threads in the profiled processes.")
SERIES = _family("series", GAUGE, "{series}", "metric",
    "Label sets of a metric.")
OVERFLOWED = _family("series.overflowed", GAUGE, "", "metric",
    "1 if a metric has reached its cap and merges new label sets, else 0.")
COLLECTOR_EVENTS = _family("collector.events", COUNTER, "{event}", "event",
    "What the collector did with its peers and its recording.")
EXPORTED = _family("otel.exported", COUNTER, "{item}", "signal",
    "Spans, metric points or events that were delivered.")
EXPORT_DROPPED = _family("otel.dropped", COUNTER, "{item}", "signal reason",
    "Spans, metric points or events that were lost.")
SPANS_CAPPED = _family("otel.capped_spans", COUNTER, "{span}", "",
    "Spans that were summarised, because their caller's trace was at its cap.")
EXPORT_RETRIES = _family("otel.retries", COUNTER, "{request}", "signal",
    "OTLP requests that were sent again.")
EXPORT_QUEUE = _family("otel.queue", GAUGE, "By", "signal",
    "Encoded telemetry that waits for the OTLP receiver.")
# fmt: on

OF_THE_EXPORTER = frozenset(FAMILIES[FAMILIES.index(SERIES) :])
"""The metrics of the exporter's own health. All others are of the profiled processes."""
