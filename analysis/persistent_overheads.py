"""Reports costs that are there throughout a history: fallbacks, time off the CPU and lock waits.

They are not regressions, so the JSON of `explain` lists them apart, under `standing`.
"""

from collections import defaultdict
from collections.abc import Iterator

from ..pipe.model.facts import WAIT
from ..pipe.statistics import NetworkStatistics
from ..text import duration, listed
from .findings import Cause, Finding
from .history.network_state import NetworkHistory

_MIN_SHARE = 0.2
"""Time off the CPU and lock waits are reported above this share of an inference."""


def persistent_overheads(history: NetworkHistory, findings: list[Finding]) -> Iterator[Finding]:
    """Yield the network's constant costs, except those that `findings` already report."""
    yield from _fallbacks(history.statistics, {f.layer for f in findings if f.previous_backend})
    causes, samples = {finding.cause for finding in findings}, history.samples.steady()
    mean_ns, wait_ns = samples.mean_run_ns(), samples.mean(WAIT)
    off_cpu = samples.ratio("off_cpu_ns", "clocked_ns")
    if off_cpu > _MIN_SHARE and not causes & {Cause.CPU_CONTENTION, Cause.LAYER_SLOWER}:
        summary = f"The thread was off the CPU for {off_cpu:.0%} of the time inside inferences."
        yield Finding(Cause.CPU_CONTENTION, round(off_cpu * mean_ns), summary, network=history.name)
    if wait_ns > _MIN_SHARE * mean_ns and Cause.LOCK_WAIT not in causes:
        summary = f"Callers wait {duration(wait_ns)} on average for their turn at the network."
        yield Finding(Cause.LOCK_WAIT, round(wait_ns), summary, network=history.name)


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
            network=network.name,
        )
