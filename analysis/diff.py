"""Compares two histories: the time that each layer lost, how sure that is, and the causes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import CaptureError
from ..text import listed
from .causes import cpu_contention
from .findings import Cause, Finding, ranked
from .history.samples import Samples
from .run_comparison import Comparison, Pair, compare
from .statistics.intervals import FLOOR, estimate

_NOT_THE_MODELS = (Cause.CPU_CONTENTION, Cause.LOCK_WAIT)


def diff(before: Mapping[str, Samples], after: Mapping[str, Samples]) -> dict[str, Any]:
    """The JSON of `layertap diff`. Networks pair by name; two lone ones pair whatever they are."""
    names = [(name, name) for name in after if name in before]
    if len(before) == len(after) == 1:
        names = list(zip(before, after, strict=True))
    if not names:
        raise CaptureError(
            f"no network is in both: the first has {listed(list(before)) or 'none'}, "
            f"the second {listed(list(after)) or 'none'}"
        )
    findings, networks = [], []
    for old_name, name in names:
        sides = before[old_name].steady(), after[name].steady()
        old, new = map(_latest_build, sides)
        comparison = compare(old, new)
        versions = tuple(cpu_contention.new_versions(old.source_at(-1), new.source_at(-1)))
        found = [
            replace(finding, network=name, evidence=finding.evidence + versions)
            for finding in _findings(comparison, old, new)
        ]
        findings += found
        replaced = [len(sides[0]) > len(old), len(sides[1]) > len(new)]
        networks.append({"name": name, "replaced": replaced, **_network(comparison, found)})
    return {
        "findings": ranked(findings),
        "networks": networks,
        "added_networks": sorted(after.keys() - {name for _, name in names}),
        "removed_networks": sorted(before.keys() - {name for name, _ in names}),
    }


def _latest_build(samples: Samples) -> Samples:
    """A history may hold restarts with other models or backends. The one loaded last counts."""
    sources, firsts = np.unique(samples.column("source"), return_index=True)
    newest = samples.having("source", sources[samples.column("time_ns")[firsts].argmax()])
    builds = {samples.setups[i].build for i in newest.setup_ids()}
    return samples.having("setup", [i for i, s in samples.setups.items() if s.build in builds])


def _findings(comparison: Comparison, old: Samples, new: Samples) -> Iterator[Finding]:
    found = comparison.findings()
    layers = [finding for finding in found if finding.cause == Cause.LAYER_SLOWER]
    yield from (finding for finding in found if finding.cause != Cause.LAYER_SLOWER)
    explained_ns = sum(finding.delta_ns for finding in found)
    contention = cpu_contention.preemption(old, new, explained_ns)
    if not contention and comparison.same_shape and not comparison.rebuilt:
        contention = cpu_contention.slowdown(comparison.before, comparison.after, explained_ns)
    crowding = list(filter(None, [contention, cpu_contention.lock_wait(old, new)]))
    yield from crowding

    mixed = len(old.setup_ids()) + len(new.setup_ids()) > 2
    if comparison.resized_input:
        # The time off the CPU is in the medians as well, and is charged only once.
        grown = cpu_contention.input_shape(old, new)
        own_ns = grown.delta_ns - explained_ns
        if contention and own_ns > 0:
            own_ns = max(own_ns - contention.delta_ns, 0)
        yield replace(grown, delta_ns=own_ns)
    elif comparison.same_shape and mixed and _mix_grew(old, new):
        yield cpu_contention.input_shape(old, new)
    if layers:
        yield from cpu_contention.without_side_effects(
            layers, crowding, comparison.after.rows[0].name
        )


def _mix_grew(old: Samples, new: Samples) -> bool:
    """By more than chance would have it, and with the model's own growth left out."""
    sizes = [cpu_contention.per_sample(side, cpu_contention.input_elements) for side in (old, new)]
    chance = 3 * np.sqrt(sum(size.var() / len(size) for size in sizes))
    growth = sizes[1].mean() - sizes[0].mean()
    return bool(growth > max(chance, cpu_contention.LEAST_GROWTH * sizes[0].mean()))


def _network(comparison: Comparison, findings: list[Finding]) -> dict[str, Any]:
    old, new = comparison.before, comparison.after
    whole = estimate(old.duration_ns, new.duration_ns)
    layers = [_layer(pair) for pair in comparison.pairs]
    return {
        **whole,
        "sure_slowdown": _sure_loss_ns(comparison, findings, whole) / whole["before_ns"],
        "samples": [len(old), len(new)],
        "shapes": [side.samples.setup.shape_text for side in (old, new)],
        "added": [layer["name"] for layer in layers if layer["before_ns"] is None],
        "removed": [layer["name"] for layer in layers if layer["after_ns"] is None],
        "layers": sorted(layers, key=lambda layer: -layer["delta_ns"]),
    }


def _sure_loss_ns(comparison: Comparison, findings: list[Finding], whole: dict[str, Any]) -> float:
    """What a gate may act on: the loss that has a cause, or that shows by every measure."""
    if whole["interval_ns"] is None:
        return 0
    sides = comparison.before.samples, comparison.after.samples

    def floor_rise_ns(column: str) -> float:
        old, new = (side.column(column)[side.column(column) >= 0] for side in sides)
        if not len(old) or not len(new):
            return np.inf
        return float(np.quantile(new, FLOOR) - np.quantile(old, FLOOR))

    floor_ns = floor_rise_ns("duration_ns")
    overall_ns = min(floor_ns, floor_rise_ns("cpu_ns"), *whole["interval_ns"])
    caused_ns: float = sum(f.delta_ns for f in findings if f.cause not in _NOT_THE_MODELS)
    # Gains elsewhere may make up for a loss. A machine that merely ran faster does not.
    if comparison.rebuilt:
        caused_ns = min(caused_ns, max(whole["delta_ns"], floor_ns))
    return float(max(caused_ns, overall_ns, 0))


def _layer(pair: Pair) -> dict[str, Any]:
    old, new = pair.before, pair.after
    rows = [row for side in (new, old) if side for row in side.rows]
    main = new.main if new else old.main if old else rows[0]
    return {
        "name": main.name,
        "op": main.op,
        "sources": list(dict.fromkeys(node for row in rows for node in row.sources)),
        "rows": [len(side.rows) if side else 0 for side in (old, new)],
        "previous_backend": old.main.backend if old else None,
        "backend": new.main.backend if new else None,
        **estimate(old.times_ns if old else None, new.times_ns if new else None),
    }
