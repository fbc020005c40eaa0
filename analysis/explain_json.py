"""The JSON of `layertap explain`: findings, constant costs, and outliers."""

from typing import Any

import numpy as np

from .explain import explain
from .findings import Finding, ranked
from .history.sink import Snapshot
from .inference_json import OUTLIER_FACTOR, describe
from .persistent_overheads import persistent_overheads
from .statistics.change_points import MIN_SERIES


def explanation(snapshot: Snapshot) -> dict[str, Any]:
    """Return the JSON of `layertap explain` for all networks of a snapshot."""
    findings: list[Finding] = []
    constant: list[Finding] = []
    networks = []
    for network in snapshot.networks:
        found = explain(network)
        findings += found
        constant += persistent_overheads(network, found)
        slow = (t for t in network.timelines if not t.warm_up)
        networks.append(
            {
                "name": network.name,
                "inferences": network.statistics.inferences,
                "too_few": len(network.samples.steady()) < MIN_SERIES,
                "outliers": [
                    {key: value for key, value in timeline.items() if key != "layers"}
                    for timeline in describe(network, slow)
                    if timeline["latency_ns"] > OUTLIER_FACTOR * (timeline["usual_ns"] or np.inf)
                ],
            }
        )
    return {
        "findings": ranked(findings),
        "standing": ranked(constant),
        "networks": networks,
        "dropped_inferences": sum(snapshot.dropped.values()),
    }


def found_inferences(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Return, as JSON, the inferences that matched the snapshot's `InferenceQuery`."""
    return [found for network in snapshot.networks for found in describe(network, network.found)]
