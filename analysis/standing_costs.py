"""Finds a network's largest avoidable costs as it runs now, whether or not it got slower.

These costs are not regressions, so the JSON of `explain` lists them apart, under `standing`.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..pipe.model import facts
from ..pipe.statistics import LayerStatistics, NetworkStatistics
from ..text import counted, duration, listed
from .causes.backend_fallback import advice_for
from .causes.cpu_contention import ADVICE as CONTENTION_ADVICE
from .causes.gc_pause import ADVICE as GC_ADVICE
from .causes.input_conversion import ADVICE as CONVERSION_ADVICE
from .causes.lock_wait import ADVICE as WAIT_ADVICE
from .causes.replanning import ADVICE as PLANNING_ADVICE
from .findings import Cause, Finding
from .history.samples import Samples
from .window import Window

_MIN_SHARE = 0.2
"""A part of the latency is reported above this share of an inference."""
_MIN_NS = 20_000
"""And above this time, which is about what a call from Python costs anyway."""
_ROOFLINE_SHARE, _ROOFLINE_FACTOR = 0.05, 5
"""A layer is reported if it has this share of the time, and is this far below the roofline."""
_MIN_ROOFLINE_NS = 1_000
"""With less work than this, a layer's time is the fixed cost of a call, which no rate predicts."""

_MIN_ROOFLINE_CALLS = 8
"""With fewer timed calls, the median may be that of a cold start."""
_PARTS = (
    (Cause.LOCK_WAIT, facts.WAIT, "Waiting for a turn at the network", WAIT_ADVICE),
    (Cause.REPLANNING, facts.PLANNING, "Making plans", PLANNING_ADVICE),
    (Cause.INPUT_CONVERSION, facts.INPUTS, "Converting and copying inputs", CONVERSION_ADVICE),
    (Cause.GC_PAUSE, facts.GC, "Collecting garbage", GC_ADVICE),
)


def standing_costs(
    statistics: NetworkStatistics, latest: Samples, findings: Sequence[Finding]
) -> Iterator[Finding]:
    """Yield the costs of the `latest` inferences, except those that `findings` already report."""
    window = Window(latest)
    reported = {(f.cause, f.layer) for f in findings}
    costs = [
        *_fallbacks(statistics, {f.layer for f in findings if f.previous_backend}),
        *_parts(window),
        *(() if any(f.kind == "waiting" for f in findings) else _contention(window)),
        *_far_below_roofline(statistics),
    ]
    for cost in costs:
        if (cost.cause, cost.layer) not in reported:
            yield replace(cost, network=statistics.name, service=window.source.process.service)


def _parts(window: Window) -> Iterator[Finding]:
    for cause, fact, words, advice in _PARTS:
        blocks_ns = sorted(window.mean(fact))
        ns = blocks_ns[len(blocks_ns) // 2]  # the median, as the first plans are made only once
        if ns > max(_MIN_SHARE * window.call_ns.mean(), _MIN_NS) and len(blocks_ns) > 2:
            yield Finding(cause, round(ns), f"{words} takes {duration(ns)} a call.", advice=advice)


def _contention(window: Window) -> Iterator[Finding]:
    """Yield the time for which the thread is kept from running, and threads beyond the quota."""
    lost_ns = {
        "quota": window.calls.mean(facts.THROTTLED),
        "gil": window.calls.mean(facts.RESUME),
        "steal": window.calls.mean(facts.STEAL),
        "neighbour": float(window.preempted_ns.mean()),
        None: 0 if window.has(facts.RUN_QUEUE) else float(window.off_cpu_ns.mean()),
    }
    run_ns, settings = window.run_ns.mean(), window.source.settings
    with contextlib.suppress(KeyError, ValueError):
        threads, quota = int(settings["threads"]), float(settings["quota"])
        if threads > max(quota, 1):
            summary = f"{counted(threads, 'thread')} share a CPU quota of {quota:g}."
            advice = f"Set threads to {max(int(quota), 1)}, or raise the CPU limit."
            cost_ns = round(lost_ns["quota"])
            yield Finding(Cause.CPU_CONTENTION, cost_ns, summary, advice=advice, kind="quota")
            return
    for kind, ns in lost_ns.items():
        if ns > _MIN_SHARE * run_ns:
            summary = (
                f"The thread is off the CPU for {ns / run_ns:.0%} of the time inside inferences."
            )
            advice = CONTENTION_ADVICE[kind]
            yield Finding(Cause.CPU_CONTENTION, round(ns), summary, advice=advice, kind=kind)
            return


def _fallbacks(network: NetworkStatistics, reported: set[str | None]) -> Iterator[Finding]:
    """Yield the cost of declined layers, grouped by backend and reason, except those `reported`."""
    declined = defaultdict(list)
    for layer in network.layers:
        if layer.fallbacks and layer.p50_ns and layer.name not in reported:
            declined[layer.backend, layer.fallbacks[0]].append(layer)
    for (backend, fallback), layers in declined.items():
        layers.sort(key=lambda layer: -(layer.p50_ns or 0))
        cost_ns = sum(layer.p50_ns or 0 for layer in layers)
        yield Finding(
            Cause.BACKEND_FALLBACK,
            cost_ns,
            f"{backend} spends {duration(cost_ns)} an inference on "
            f"{listed([layer.name for layer in layers])}, which {fallback.backend} declined: "
            f"{fallback.reason.rstrip('.')}.",
            layer=layers[0].name,
            backend=backend,
            previous_backend=fallback.backend,
            reason=fallback.reason,
            advice=advice_for(layers[0].name, fallback.backend, fallback.reason),
        )


def _far_below_roofline(network: NetworkStatistics) -> Iterator[Finding]:
    """Yield the layer that would gain most at the best rates that other layers reach here."""
    total_ns = sum(layer.total_ns or 0 for layer in network.layers)
    notable = [
        x
        for x in network.layers
        if x.bytes and (x.total_ns or 0) > total_ns / 100 and not (x.fallbacks or x.enqueue_only)
    ]
    gains = []
    for layer in notable:
        peers = [peer for peer in notable if peer.backend == layer.backend]
        best_flops = max((peer.flops or 0) / _mean_call_ns(peer) for peer in peers)
        best_bytes = max((peer.bytes or 0) / _mean_call_ns(peer) for peer in peers)
        compute_ns = layer.flops / best_flops if layer.flops else 0
        least_ns = max(compute_ns, (layer.bytes or 0) / best_bytes)
        calls = layer.count / max(network.inferences - network.failures, 1)
        # A few stalls raise the mean, and say nothing of the layer.
        ns = min(_mean_call_ns(layer), (layer.p50_ns or 0) / max(calls, 1))
        if (
            least_ns >= _MIN_ROOFLINE_NS
            and layer.measured >= _MIN_ROOFLINE_CALLS
            and ns > _ROOFLINE_FACTOR * least_ns
            and ns * layer.count > _ROOFLINE_SHARE * total_ns
        ):
            rates = f"{best_flops:.3g} GFLOP/s and {best_bytes:.3g} GB/s"
            gains.append(
                Finding(
                    Cause.LAYER_SLOWER,
                    round((ns - least_ns) * calls),
                    f"{layer.name} takes {duration(ns)}. At the {rates} that other layers reach "
                    f"on {layer.backend}, it would take {duration(least_ns)}.",
                    layer=layer.name,
                    backend=layer.backend,
                    advice=f"Try another backend for {layer.name}, or export it in another form.",
                    kind="below_roofline",
                )
            )
    yield from sorted(gains, key=lambda gain: -gain.delta_ns)[:1]


def _mean_call_ns(layer: LayerStatistics) -> float:
    return (layer.total_ns or 0) / max(layer.count, 1)
