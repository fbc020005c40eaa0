"""Costs that are no change, and so no finding, but that someone who is looking should know of."""

from collections import defaultdict
from collections.abc import Iterator

from ..pipe.statistics import NetworkStatistics
from ..text import duration, listed
from .findings import Cause, Finding
from .history.sink import NetworkHistory

_LEAST_SHARE = 0.2


def standing_costs(history: NetworkHistory, findings: list[Finding]) -> Iterator[Finding]:
    """Those that `findings` do not cover already."""
    yield from _fallbacks(history.statistics, {f.layer for f in findings if f.previous_backend})
    causes, samples = {finding.cause for finding in findings}, history.samples.steady()
    mean_ns, wait_ns = samples.ratio("busy_ns", "count"), samples.ratio("waited_ns", "count")
    off_cpu = samples.ratio("off_cpu_ns", "clocked_ns")
    if off_cpu > _LEAST_SHARE and not causes & {Cause.CPU_CONTENTION, Cause.LAYER_SLOWER}:
        summary = f"The thread was off the CPU for {off_cpu:.0%} of the time inside inferences."
        yield Finding(Cause.CPU_CONTENTION, round(off_cpu * mean_ns), summary, network=history.name)
    if wait_ns > _LEAST_SHARE * mean_ns and Cause.LOCK_WAIT not in causes:
        summary = f"Callers wait {duration(wait_ns)} on average for their turn at the network."
        yield Finding(Cause.LOCK_WAIT, round(wait_ns), summary, network=history.name)


def _fallbacks(network: NetworkStatistics, told: set[str | None]) -> Iterator[Finding]:
    declined = defaultdict(list)
    for layer in network.layers:
        if layer.fallbacks and layer.p50_ns and layer.name not in told:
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
            network=network.name,
        )
