"""Compares two histories: the time that each layer lost, how sure that is, and the causes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..errors import CaptureError
from ..pipe.model import Column
from ..pipe.model.facts import INPUTS
from ..text import listed
from .causes import diagnose
from .change import Change, claimed_ns
from .explain import RESTART_CAUTION
from .findings import Cause, Finding, ranked
from .history.samples import Floats, Samples
from .history.sizes import log_sizes, sizes_of
from .row_matching import RowPair
from .sensitivity import sensitivity
from .slower_layers import SIDE_EFFECT
from .statistics.intervals import FLOOR_QUANTILE, median_difference
from .statistics.paired import Slowdown
from .statistics.size_matching import match_sizes

_NOT_OF_THE_BUILD = (
    Cause.CPU_CONTENTION, Cause.LOCK_WAIT, Cause.GC_PAUSE, Cause.MEMORY_PRESSURE, Cause.UNEXPLAINED,
    Cause.CONFIG_CHANGED,
)  # fmt: skip
"""The causes whose cost may be the machine's doing, and so does not trip the gate by itself."""


def diff(
    before: Mapping[str, Samples], after: Mapping[str, Samples], paired: Slowdown | None = None
) -> dict[str, Any]:
    """The JSON of `layertap diff`. Networks pair by name; two lone ones pair whatever they are.

    `paired` is the slowdown of two models that ran in turns, and is then what the gate goes by.
    """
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
        change = Change(old, new, RESTART_CAUTION)
        service = change.after.source.process.service
        found = [replace(f, network=name, service=service) for f in diagnose(change)]
        findings += found
        replaced = [len(sides[0]) > len(old), len(sides[1]) > len(new)]
        entry = {"name": name, "replaced": replaced, "paired": None, **_network_json(change, found)}
        if paired:
            entry |= {"paired": asdict(paired), "sure_slowdown": max(paired.low, 0)}
        networks.append(entry)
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
    alike = [i for i, x in samples.sources.items() if x.settings == newest.source_at(0).settings]
    setups = [i for i, setup in samples.setups.items() if setup.build in builds]
    return samples.having("setup", setups).having("source", alike)


def _network_json(change: Change, findings: list[Finding]) -> dict[str, Any]:
    calls = _compared_calls(change)
    whole = median_difference(*calls.at_one_size(calls.call_ns()))
    comparison = change.layers
    layers = [_layer_json(pair) for pair in comparison.pairs] if comparison else []
    shapes = comparison.shapes if comparison else [side.shape for side in calls.sides]
    sizes_vary = any(len(side.shape_ids()) > 1 for side in calls.sides)
    is_scaled = sizes_vary and comparison is not None and comparison.comparable
    return {
        **whole,
        "sure_slowdown": _sure_loss_ns(calls, findings, whole) / whole["before_ns"],
        "samples": list(map(len, calls.sides)),
        "shapes": [shape.shape_text for shape in shapes],
        "scaled_to": shapes[1].shape_text if is_scaled else None,
        "sensitivity": whole["interval_ns"] and sensitivity(change),
        "configuration": {name: list(values) for name, values in change.configuration.items()},
        "added": [layer["name"] for layer in layers if layer["before_ns"] is None],
        "removed": [layer["name"] for layer in layers if layer["after_ns"] is None],
        "layers": sorted(layers, key=lambda layer: -layer["delta_ns"]),
    }


@dataclass(frozen=True, slots=True)
class _Calls:
    """The calls by which the two sides are compared as a whole."""

    sides: tuple[Samples, Samples]
    scales: Sequence[Floats]
    """The factor from each call's time to that at the compared shape."""
    is_another_build: bool

    def call_ns(self) -> list[Column]:
        """Return each side's whole calls; or its run times, if one timed no more than those."""
        whole = all((side.fact(INPUTS) >= 0).any() for side in self.sides)
        return [side.column("duration_ns") if whole else side.run_ns() for side in self.sides]

    def at_one_size(self, times_ns: list[Column]) -> list[Floats]:
        """Return each side's times as if all had one shape. Unmeasured ones are left out."""
        sides = zip(times_ns, self.scales, strict=True)
        return [(ns.clip(1) * scale)[ns >= 0] for ns, scale in sides]


def _compared_calls(change: Change) -> _Calls:
    """Choose the calls with layer times, unless timing those slowed them or there are none."""
    layers = change.layers
    is_another_build = layers is not None and layers.before.setup.build != layers.after.setup.build
    if layers and not any(x.slowed_by_sampling().any() for x in (layers.before, layers.after)):
        return _Calls((layers.before, layers.after), layers.scales, is_another_build)
    typical_ns = None
    if layers and layers.comparable:
        compared = sizes_of(layers.after.run_with(layers.shapes[1]))
        nearest = match_sizes(*log_sizes(change.after.sizes, compared)).nearest[0]
        typical_ns = change.expected_ns[1][nearest]
    sides, scales = [], []
    for window, expected_ns in zip((change.before, change.after), change.expected_ns, strict=True):
        slowed = window.modelled.slowed_by_sampling()
        kept = ~slowed | slowed.all()
        sides.append(window.modelled[kept])
        scales.append(((typical_ns or expected_ns) / expected_ns)[kept])
    return _Calls((sides[0], sides[1]), scales, is_another_build)


def _sure_loss_ns(calls: _Calls, findings: list[Finding], whole: dict[str, Any]) -> float:
    """Return the slowdown that `--fail-above` may act on.

    It is the larger of the loss that findings attribute to the model, its input or its backends,
    and the loss that shows in the medians, the fastest runs and the CPU time alike.
    """
    if whole["interval_ns"] is None:
        return 0

    def floor_rise_ns(times_ns: list[Column]) -> float:
        old, new = calls.at_one_size(times_ns)
        if not len(old) or not len(new):
            return np.inf
        return float(np.quantile(new, FLOOR_QUANTILE) - np.quantile(old, FLOOR_QUANTILE))

    floor_ns = floor_rise_ns(calls.call_ns())
    overall_ns = min(
        floor_ns, floor_rise_ns([side.cpu_ns() for side in calls.sides]), *whole["interval_ns"]
    )
    # A busy neighbour also empties the caches, which slows even the fastest runs.
    old_ns, new_ns = (np.nan_to_num(side.off_cpu_ns()).mean() for side in calls.sides)
    crowded_ns = np.clip(new_ns - old_ns, 0, claimed_ns(findings, Cause.CPU_CONTENTION))
    overall_ns -= whole["before_ns"] * ((1 + crowded_ns / whole["before_ns"]) ** SIDE_EFFECT - 1)
    caused_ns: float = sum(f.delta_ns for f in findings if f.cause not in _NOT_OF_THE_BUILD)
    # Gains elsewhere may make up for a loss. A machine that merely ran faster does not.
    if calls.is_another_build:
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
