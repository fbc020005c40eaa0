"""The JSON of `layertap explain`: findings, constant costs, and outliers."""

from typing import Any

import numpy as np

from .explain import explain
from .findings import Finding, ranked
from .history.epochs import split_by_epoch, split_by_replica
from .history.sink import Snapshot
from .inference_json import OUTLIER_FACTOR, describe
from .sensitivity import sensitivity_within
from .standing_costs import standing_costs
from .successors import explain_successors


def explanation(snapshot: Snapshot) -> dict[str, Any]:
    """Return the JSON of `layertap explain` for all networks of a snapshot."""
    findings = list(explain_successors(snapshot.networks))
    constant: list[Finding] = []
    networks = []
    for network in snapshot.networks:
        found = explain(network)
        findings += found
        limits = None
        if replicas := split_by_replica(network.calls):
            epochs = [epoch.steady() for epoch in split_by_epoch(max(replicas, key=len))]
            constant += standing_costs(network.statistics, epochs[-1], found)
            limits = sensitivity_within(max(epochs, key=len))
        slow = (t for t in network.timelines if not t.warm_up)
        networks.append(
            {
                "name": network.name,
                "inferences": network.statistics.inferences,
                "too_few": limits is None,
                "sensitivity": limits,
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
