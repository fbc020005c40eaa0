"""Gathers all that the page shows, of one history or of two that are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from ....analysis.explain_json import explanation
from ....analysis.history.network_state import NetworkHistory
from ....analysis.history.samples import Samples
from ....analysis.history.sink import Snapshot
from ....analysis.history.timelines import Timeline
from ....pipe.model.inferences import reason_of
from ....pipe.statistics.phases import PHASES
from ..provenance import profiler_cost, provenance
from .packing import pack
from .rows import Rows
from .series import series_json, shape_label

_MAX_CELLS = 1 << 23
"""The layer times in one page. One network takes at most half."""
_SAMPLE_CELLS_PER_TIMELINE_CELL = 16


class PageData:
    """The data of a history's page. Each network's part is built when it is first asked for."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._networks = networks = {network.name: network for network in snapshot.networks}
        explained = explanation(snapshot)
        briefs = [
            {key: value for key, value in brief.items() if key != "outliers"}
            | {"last_inference": int(network.calls.column("position").max(initial=0))}
            for brief, network in zip(explained["networks"], snapshot.networks, strict=True)
        ]
        cost = profiler_cost(snapshot)
        self._overview: dict[str, Any] = explained | {"networks": briefs, "profiler": cost}
        # Not through `self`: in a cycle, every old snapshot would wait for a full collection.
        self._details = cache(lambda name, cells: _network_json(networks[name], cells))

    def whole(self) -> dict[str, Any]:
        """Return the data with the details of every network."""
        cells = _MAX_CELLS // max(len(self._networks), 2)
        return self._overview | {"details": [self._details(n, cells) for n in self._networks]}

    def of_one(self, name: str | None) -> dict[str, Any]:
        """Return the data with the details of one network: by default, the first finding's."""
        names = [
            *(known for known in self._networks if known.encode(errors="replace").decode() == name),
            *(finding["network"] for finding in self._overview["findings"]),
            *self._networks,
        ]
        return self._overview | {"details": [self._details(n, _MAX_CELLS // 2) for n in names[:1]]}


def comparison_data(
    answer: dict[str, Any], before: Mapping[str, Samples], after: Mapping[str, Samples]
) -> dict[str, Any]:
    """Return the data of the page of `diff`, given its JSON. B's samples follow A's."""
    details = []
    for name in (network["name"] for network in answer["networks"]):
        old = before[name] if name in before else next(iter(before.values()))
        sides = old.steady(), after[name].steady()
        rows = Rows(row for side in sides for i in side.setup_ids() for row in side.setups[i].rows)
        totals_ns = np.zeros(len(rows))
        for side in sides:
            for setup_id, mine in side.groups("setup").items():
                places = rows.places(side.setups[setup_id].rows)
                totals_ns[places] += side[mine].layer_ns().sum(axis=0, dtype=float)
        cells = _MAX_CELLS // max(len(answer["networks"]), 2)
        details.append(
            {
                "name": name,
                "rows": rows.to_json(totals_ns.tolist()),
                "series": series_json(sides, rows, cells),
                "exact": {},
                "timelines": _timelines_json([], rows),
                "ran": [provenance(side) for side in sides],
            }
        )
    briefs = [{k: v for k, v in n.items() if k != "layers"} for n in answer["networks"]]
    return answer | {"compares": True, "standing": [], "networks": briefs, "details": details}


def _network_json(network: NetworkHistory, cells: int) -> dict[str, Any]:
    statistics = network.statistics
    rows = Rows(statistics.layers)
    exact = {
        name: rows.exact_figures(x) for name, x in {"": statistics, **statistics.phases}.items()
    }
    most_timelines = max(cells // _SAMPLE_CELLS_PER_TIMELINE_CELL // len(rows), 2)
    return {
        "name": network.name,
        "rows": rows.to_json(exact[""]["rows"]["total_ns"]),
        "series": series_json([network.calls], rows, cells),
        "exact": exact,
        "timelines": _timelines_json(network.timelines[:most_timelines], rows),
        "ran": [provenance(network.calls)],
        "load": statistics.load and asdict(statistics.load),
        "errors": list(map(asdict, statistics.errors)),
        "omitted": statistics.omitted,
        "layers_not_timed": statistics.layers_not_timed,
    }


def _timelines_json(timelines: Sequence[Timeline], rows: Rows) -> dict[str, Any]:
    """The inferences that were kept whole, with their rows' starts, times and calls."""
    matrices = np.full((3, len(timelines), len(rows)), np.nan, np.float32)
    described = []
    for index, timeline in enumerate(timelines):
        setup_rows, finished = timeline.shape.setup.rows, timeline.layer_ns >= 0
        calls = np.ones(len(setup_rows)) if timeline.layer_calls is None else timeline.layer_calls
        figures = np.array([timeline.layer_start_ns, timeline.layer_ns, calls])
        ran = finished & (calls > 0)
        matrices[:, index, rows.places(setup_rows)[ran]] = figures[:, ran]
        stopped = timeline.error and finished.any() and not finished.all()
        facts = timeline.facts
        described.append(
            {
                "position": timeline.position,
                "latency_ns": timeline.latency_ns,
                "duration_ns": timeline.duration_ns,
                "shape": shape_label(timeline.shape),
                "phase": next((p for p, tokens in PHASES.items() if facts.get(tokens)), ""),
                "warm_up": timeline.warm_up,
                "trace_id": timeline.trace_id,
                "error": timeline.error,
                "reason": reason_of(timeline.error or ""),
                "failed_in": setup_rows[int(finished.argmin())].name if stopped else None,
                "facts": {fact.name: value for fact, value in facts.items()},
            }
        )
    starts, times, counts = map(pack, matrices)
    return {"inferences": described, "starts": starts, "times": times, "calls": counts}
