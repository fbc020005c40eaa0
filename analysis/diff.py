"""Compares two histories: the time that each layer lost, how sure that is, and the causes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import CaptureError
from ..pipe.model import Column
from ..pipe.model.facts import INPUTS
from ..text import listed
from .causes import cpu_contention, input_shape, layer_slower, lock_wait
from .findings import Cause, Finding, ranked
from .history.samples import Samples
from .onsets import version_changes
from .row_matching import RowPair
from .run_comparison import Comparison, compare
from .statistics.intervals import FLOOR_QUANTILE, median_difference

_ENVIRONMENT_CAUSES = (Cause.CPU_CONTENTION, Cause.LOCK_WAIT)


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
        versions = tuple(version_changes(old.source_at(-1), new.source_at(-1)))
        found = [
            replace(finding, network=name, evidence=finding.evidence + versions)
            for finding in _findings(comparison, old, new)
        ]
        findings += found
        replaced = [len(sides[0]) > len(old), len(sides[1]) > len(new)]
        networks.append({"name": name, "replaced": replaced, **_network_json(comparison, found)})
    return {
        "findings": ranked(findings),
        "networks": networks,
        "added_networks": sorted(after.keys() - {name for _, name in names}),
        "removed_networks": sorted(before.keys() - {name for name, _ in names}),
    }


def _latest_build(samples: Samples) -> Samples:
    """Return the samples of the build that was loaded last. A history may span restarts."""
    sources, firsts = np.unique(samples.column("source"), return_index=True)
    newest = samples.having("source", sources[samples.column("time_ns")[firsts].argmax()])
    builds = {samples.setups[i].build for i in newest.setup_ids()}
    return samples.having("setup", [i for i, s in samples.setups.items() if s.build in builds])


def _findings(comparison: Comparison, old: Samples, new: Samples) -> Iterator[Finding]:
    """Yield the findings of every cause, charging no lost time to two of them."""
    found = comparison.findings()
    layers = [finding for finding in found if finding.cause == Cause.LAYER_SLOWER]
    yield from (finding for finding in found if finding.cause != Cause.LAYER_SLOWER)
    explained_ns = sum(finding.delta_ns for finding in found)
    contention = cpu_contention.compare_off_cpu(old, new, explained_ns)
    if not contention and comparison.same_shape and not comparison.build_changed:
        contention = cpu_contention.compare_wall_time(
            comparison.before, comparison.after, explained_ns
        )
    contention_or_wait = list(filter(None, [contention, lock_wait.compare(old, new)]))
    yield from contention_or_wait

    mixed = len(old.shape_ids()) + len(new.shape_ids()) > 2
    if comparison.resized_input:
        # The time off the CPU is in the medians as well, and is charged only once.
        grown = input_shape.compare(old, new)
        own_ns = grown.delta_ns - explained_ns
        if contention and own_ns > 0:
            own_ns = max(own_ns - contention.delta_ns, 0)
        yield replace(grown, delta_ns=own_ns)
    elif comparison.same_shape and mixed and input_shape.mix_grew(old, new):
        yield input_shape.compare(old, new)
    if layers:
        yield from layer_slower.without_side_effects(
            layers, contention_or_wait, comparison.after.rows[0].name
        )


def _network_json(comparison: Comparison, findings: list[Finding]) -> dict[str, Any]:
    old, new = comparison.before, comparison.after
    whole = median_difference(*(ns.clip(1).astype(float) for ns in _call_ns(comparison)))
    layers = [_layer_json(pair) for pair in comparison.pairs]
    return {
        **whole,
        "sure_slowdown": _sure_loss_ns(comparison, findings, whole) / whole["before_ns"],
        "samples": [len(old), len(new)],
        "shapes": [side.samples.shape.shape_text for side in (old, new)],
        "added": [layer["name"] for layer in layers if layer["before_ns"] is None],
        "removed": [layer["name"] for layer in layers if layer["after_ns"] is None],
        "layers": sorted(layers, key=lambda layer: -layer["delta_ns"]),
    }


def _call_ns(comparison: Comparison) -> list[Column]:
    """Return each side's whole calls; or its run times, if one side timed no more than those."""
    sides = comparison.before.samples, comparison.after.samples
    whole = all((side.fact(INPUTS) >= 0).any() for side in sides)
    return [side.column("duration_ns") if whole else side.run_ns() for side in sides]


def _sure_loss_ns(comparison: Comparison, findings: list[Finding], whole: dict[str, Any]) -> float:
    """Return the slowdown that `--fail-above` may act on.

    It is the larger of the loss that findings attribute to the model, its input or its backends,
    and the loss that shows in the medians, the fastest runs and the CPU time alike.
    """
    if whole["interval_ns"] is None:
        return 0
    sides = comparison.before.samples, comparison.after.samples

    def floor_rise_ns(times_ns: list[Column]) -> float:
        old, new = (ns[ns >= 0] for ns in times_ns)
        if not len(old) or not len(new):
            return np.inf
        return float(np.quantile(new, FLOOR_QUANTILE) - np.quantile(old, FLOOR_QUANTILE))

    floor_ns = floor_rise_ns(_call_ns(comparison))
    overall_ns = min(
        floor_ns, floor_rise_ns([side.cpu_ns() for side in sides]), *whole["interval_ns"]
    )
    caused_ns: float = sum(f.delta_ns for f in findings if f.cause not in _ENVIRONMENT_CAUSES)
    # Gains elsewhere may make up for a loss. A machine that merely ran faster does not.
    if comparison.build_changed:
        caused_ns = min(caused_ns, max(whole["delta_ns"], floor_ns))
    return float(max(caused_ns, overall_ns, 0))


def _layer_json(pair: RowPair) -> dict[str, Any]:
    old, new = pair.before, pair.after
    rows = [row for side in (new, old) if side for row in side.rows]
    main = new.main if new else old.main if old else rows[0]
    return {
        "name": main.name,
        "op": main.op,
        "module": main.module,
        "sources": list(dict.fromkeys(node for row in rows for node in row.sources)),
        "rows": [len(side.rows) if side else 0 for side in (old, new)],
        "previous_backend": old.main.backend if old else None,
        "backend": new.main.backend if new else None,
        **median_difference(old.times_ns if old else None, new.times_ns if new else None),
    }
