"""Builds the JSON of `layertap report`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ...analysis.explain_json import explanation
from ...analysis.history.network_state import NetworkHistory
from ...analysis.history.samples import Floats, Samples
from ...analysis.history.sink import Snapshot
from ...analysis.history.timelines import Timeline
from ...analysis.inference_json import describe, overhead_of
from ...analysis.statistics.change_points import ratios, window_edges
from ...pipe.model import Column
from ...pipe.model.facts import WAIT
from ...pipe.statistics.attribution import OVERHEAD_PARTS
from .provenance import profiler_cost, provenance

MAX_SHAPES = 8
MAX_TRENDS = 500
"""Only so many of a network's layers, the costliest, have their windows in the report."""
_TIMELINE_ROWS = 20_000
_MAX_TIMELINES = 10

_Key = tuple[str, str]


def document(snapshot: Snapshot) -> dict[str, Any]:
    """Build the report: the findings, each network's figures, and the profiler's overhead."""
    explained = explanation(snapshot)
    blamed = {(f["network"], f["layer"]) for f in explained["findings"]}
    return {
        **explained,
        "networks": [
            brief | _network(network, blamed)
            for brief, network in zip(explained["networks"], snapshot.networks, strict=True)
        ],
        "profiler": profiler_cost(snapshot),
    }


def _network(network: NetworkHistory, blamed: set[tuple[str, str]]) -> dict[str, Any]:
    """One network's statistics, trends over time, input shapes and example timelines."""
    statistics, samples = network.statistics, network.samples.steady()
    samples = samples[np.argsort(samples.column("position"), kind="stable")]
    ranking = sorted(
        statistics.layers, key=lambda x: ((network.name, x.name) not in blamed, -(x.total_ns or 0))
    )
    charted = [(layer.name, layer.backend) for layer in ranking[:MAX_TRENDS]]
    every = [(layer.name, layer.backend) for layer in statistics.layers]
    whole = asdict(statistics)
    whole["layers"] = [_with_rates(layer) for layer in whole["layers"]]

    steady = [t for t in network.timelines if not t.warm_up] or list(network.timelines)
    slowest = steady[: max(min(_TIMELINE_ROWS // max(len(ranking), 1), _MAX_TIMELINES), 1)]
    return {
        **whole,
        "sampled": len(samples),
        **provenance(samples),
        "windows": _windows(samples, charted),
        "shapes": _shapes(samples, every, charted),
        "shapes_seen": len({samples.shapes[i].shape_text for i in samples.shape_ids()}),
        "typical": next(describe(network, _typical(steady, samples)), None),
        "slowest": list(describe(network, slowest)),
    }


def _typical(timelines: Sequence[Timeline], samples: Samples) -> list[Timeline]:
    """The timeline nearest to the median latency, as a list of at most one.

    It has the same shape as the slowest timeline if possible, so that the two can be compared.
    """
    timed = [t for t in timelines if (t.layer_ns >= 0).any() and not t.error]
    alike = [t for t in timed[1:] if t.shape == timed[0].shape] or timed
    if not alike or not len(peers := samples.run_with(alike[0].shape)):
        return alike[-1:]
    usual_ns = float(np.median(peers.column("duration_ns")))
    return [min(alike, key=lambda t: abs(t.latency_ns - usual_ns))]


def _with_rates(layer: dict[str, Any]) -> dict[str, Any]:
    """A layer's figures, with its achieved FLOPs and bytes a second added."""
    per_second = layer["count"] * 1e9 / layer["total_ns"] if layer["total_ns"] else None
    return layer | {
        f"{name}_per_second": None
        if None in (layer[name], per_second)
        else round(layer[name] * per_second)
        for name in ("flops", "bytes")
    }


def _windows(samples: Samples, charted: Sequence[_Key]) -> dict[str, Any] | None:
    """Latency over time: quantiles in each window, of whole inferences and of each layer."""
    if not len(samples):
        return None
    edges = window_edges(len(samples))
    firsts = samples[edges[:-1]]
    p50_ns, p90_ns = _quantiles(samples.column("duration_ns")[:, None], edges)
    layer_p50_ns, layer_p90_ns = _quantiles(_by_key(samples, charted, Samples.layer_ns), edges)
    counts = samples.column("count")
    dated = all(source.wall_clock for source in samples.sources.values())
    return {
        "first_inference": firsts.column("position").tolist(),
        "last_inference": samples.column("position")[edges[1:] - 1].tolist(),
        "unix_ns": firsts.column("time_ns").tolist() if dated else None,
        "p50_ns": p50_ns[0],
        "p90_ns": p90_ns[0],
        "mean_ns": np.rint(ratios(samples.column("busy_ns"), counts, edges)).tolist(),
        "mean_wait_ns": np.rint(ratios(samples.total(WAIT), counts, edges)).tolist(),
        "layers": [
            {"name": name, "backend": backend, "p50_ns": p50, "p90_ns": p90}
            for (name, backend), p50, p90 in zip(charted, layer_p50_ns, layer_p90_ns, strict=True)
            if any(value is not None for value in p50)
        ],
    }


def _shapes(
    samples: Samples, every: Sequence[_Key], charted: Sequence[_Key]
) -> list[dict[str, Any]]:
    """The commonest input shapes, each with figures of its own, from the samples alone."""
    by_text: dict[str, list[int]] = {}
    for shape_id in samples.shape_ids():
        by_text.setdefault(samples.shapes[shape_id].shape_text, []).append(shape_id)
    if len(by_text) < 2:
        return []
    commonest = list(by_text.items())[:MAX_SHAPES]
    return [_shape(text, samples.having("shape", ids), every, charted) for text, ids in commonest]


def _shape(
    text: str, samples: Samples, every: Sequence[_Key], charted: Sequence[_Key]
) -> dict[str, Any]:
    """The figures of the samples of one input shape."""
    rows = {(r.name, r.backend): r for i in samples.setup_ids() for r in samples.setups[i].rows}
    keys = [key for key in every if key in rows]
    figures = Samples.layer_ns, Samples.layer_calls, Samples.layer_flops, Samples.layer_bytes
    matrices = (_by_key(samples, keys, figure).T for figure in figures)
    layers = []
    for key, *columns in zip(keys, *matrices, strict=True):
        described = asdict(replace(rows[key], formulas=None))
        del described["formulas"], described["device"]
        layers.append(_with_rates(described | _layer_figures(*columns)))
    overhead_ns: Counter[str] = Counter()
    for mine in samples.groups("setup").values():
        overhead_ns.update({p: round(ns.sum()) for p, ns in overhead_of(samples[mine]).items()})
    windows = _windows(samples, [key for key in charted if key in rows]) or {}
    del windows["mean_ns"]  # the exact totals span all shapes
    return {
        "shape": text,
        "sampled": len(samples),
        "total_ns": int(samples.column("duration_ns").sum()),
        "overhead_ns": {part: overhead_ns.get(part) for part in OVERHEAD_PARTS},
        "layers": layers,
        "windows": windows,
    }


def _layer_figures(times_ns: Floats, calls: Floats, flops: Floats, size: Floats) -> dict[str, Any]:
    """One layer's figures, from the samples in which it ran."""
    ran = calls > 0
    if not ran.any():
        return {"count": 0} | dict.fromkeys(("total_ns", "p50_ns", "p99_ns", "flops", "bytes"))
    p50_ns, p99_ns = map(round, np.quantile(times_ns[ran], [0.5, 0.99]).tolist())
    costs = {"flops": flops, "bytes": size}
    means = {name: np.average(cost[ran], weights=calls[ran]) for name, cost in costs.items()}
    return {
        "count": round(calls[ran].sum(dtype=float)),
        "total_ns": round(times_ns[ran].sum(dtype=float)),
        "p50_ns": p50_ns,
        "p99_ns": p99_ns,
        **{name: round(mean) if np.isfinite(mean) else None for name, mean in means.items()},
    }


def _by_key(samples: Samples, keys: Sequence[_Key], figure: Callable[[Samples], Floats]) -> Floats:
    """A figure of each layer as [samples, keys], with NaN where an inference had no such layer."""
    columns = {key: column for column, key in enumerate(keys)}
    matrix = np.full((len(samples), len(keys) + 1), np.nan, np.float32)
    for setup_id, mine in samples.groups("setup").items():
        places = [columns.get((row.name, row.backend), -1) for row in samples.setups[setup_id].rows]
        values = figure(samples[mine])
        matrix = matrix.astype(values.dtype, copy=False)
        matrix[mine[:, None], np.array(places, int)] = values
    return matrix[:, :-1]


def _quantiles(times_ns: np.ndarray, edges: Column) -> list[list[list[int | None]]]:
    """Each column's p50 and p90 in each window, as [2, columns, windows]. NaN is ignored."""
    levels = []
    for part in np.split(times_ns, edges[1:-1]):
        known = (~np.isnan(part)).sum(axis=0)
        ranks = (known - 1).clip(0) * np.array([[0.5], [0.9]])
        ordered, below = np.sort(part, axis=0), ranks.astype(np.int64)
        low, high = (
            np.take_along_axis(ordered, at, 0) for at in (below, np.ceil(ranks).astype(int))
        )
        levels.append(low + (high - low) * (ranks - below))
    return [
        [[round(ns) if ns >= 0 else None for ns in column] for column in quantile]
        for quantile in np.stack(levels, axis=-1).tolist()
    ]
