"""What produced a report: the processes that ran, and the profiler's own cost."""

import timeit
from dataclasses import asdict
from typing import Any

from ...analysis.history.samples import Samples
from ...analysis.history.sink import Snapshot
from ...pipe.model import now_ns


def provenance(samples: Samples) -> dict[str, Any]:
    """The weights that a network ran with, its number of processes, and the latest of those."""
    sources = list(samples.sources.values())
    processes = (source.process for source in sources)
    return {
        "weights_hashes": sorted({s.weights_hash or "" for s in samples.setups.values()} - {""}),
        "processes": len({p.instance or (p.host, p.pid) for p in processes}),
        "latest_process": asdict(sources[-1].process),
        "settings": sources[-1].settings,
    }


def profiler_cost(snapshot: Snapshot) -> dict[str, Any]:
    """The profiler's own overhead over all networks, and its counts of lost data."""
    networks = [network.statistics for network in snapshot.networks]
    return {
        "dropped": snapshot.dropped,
        "forgotten_networks": snapshot.forgotten_networks,
        "inference_ns": sum(network.total_ns or 0 for network in networks),
        "background_cpu_ns": snapshot.profiler_cpu_ns,
        "stamps": sum(n.inferences + sum(layer.measured for layer in n.layers) for n in networks),
        # Timed here and now, through Python: more than a stamp costs in compiled code.
        "stamp_ns": round(min(timeit.repeat(now_ns, number=200, repeat=5)) / 200 * 1e9),
    }
