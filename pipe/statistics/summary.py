"""The figures that `Statistics` gives. As dictionaries, they are the JSON of `run` and `report`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..model import Fallback


@dataclass(frozen=True, slots=True)
class LayerStatistics:
    """One layer on one backend. Its times are own times. None stands for what was not measured."""

    name: str
    op: str | None
    backend: str
    sources: tuple[str, ...]
    count: int
    """Calls in inferences that succeeded."""
    measured: int
    """How many of those were timed. Sampling passes over the others."""
    total_ns: int | None
    """Of all `count` calls, as `attribution` defines it."""
    p50_ns: int | None
    """Of the timed inferences in which it ran, each with all its calls; likewise `p99_ns`."""
    p99_ns: int | None
    flops: int | None
    """Of one call, averaged over input shapes; likewise `bytes`."""
    bytes: int | None
    fallbacks: tuple[Fallback, ...]
    module: str | None = None
    parent: str | None = None
    """The name of the layer inside which it runs."""
    enqueue_only: bool = False
    """Its time is that of queueing its work on a device, and not of doing it."""


@dataclass(frozen=True, slots=True)
class FactStatistics:
    """One fact, over the successful inferences that measured it."""

    unit: str
    combine: str
    measured: int
    value: float
    """Their sum, mean or maximum, as `combine` says."""


@dataclass(frozen=True, slots=True)
class LoadStatistics:
    """The latest load of a network."""

    total_ns: int
    parts_ns: Mapping[str, int]
    caches: Mapping[str, Mapping[str, int]]
    """The `hits` and `misses` of each cache that was asked."""


@dataclass(frozen=True, slots=True)
class ErrorStatistics:
    """The inferences that failed in one way."""

    type: str
    layer: str | None
    """The first row that did not finish. Unknown if none finished, as when none was timed."""
    reason: str | None
    count: int


@dataclass(frozen=True, slots=True)
class NetworkStatistics:
    """All networks of one name. Times are those of the whole calls that succeeded."""

    name: str
    inferences: int
    """Failures included."""
    failures: int
    total_ns: int | None
    p50_ns: int | None
    """Without the inferences that sampling slowed, unless there are no others; so is `p99_ns`."""
    p99_ns: int | None
    remainder_ns: int | None
    """Time inside inferences that no layer covers."""
    layers: tuple[LayerStatistics, ...]
    """In the order in which they ran."""
    overhead_ns: Mapping[str, int | None] = field(default_factory=dict)
    """The time outside layers, as `inputs`, `planning`, `resume` and `other`."""
    facts: Mapping[str, FactStatistics] = field(default_factory=dict)
    load: LoadStatistics | None = None
    layers_not_timed: str | None = None
    """Why its source times calls only as a whole, if it says."""
    phases: Mapping[str, "NetworkStatistics"] = field(default_factory=dict)
    """For a text generator, the same figures of its `prefill` and its `decode` calls alone."""
    errors: tuple[ErrorStatistics, ...] = ()
    """The latest few kinds of failure, the commonest first."""
    omitted: Mapping[str, list[str]] = field(default_factory=dict)
    """The nodes of the model file that have no row, by reason."""


def outside_layers(network: Mapping[str, Any]) -> dict[str, int]:
    """The measured parts of the time outside layers, from a network's JSON of any version.

    `not timed` is the time of inferences whose plan never had its rows timed.
    """
    given = network.get("overhead_ns") or {"other": network["remainder_ns"]}
    parts = {name: ns for name, ns in given.items() if ns is not None}
    layer_ns = [layer["total_ns"] or 0 for layer in network["layers"]]
    left_ns = (network["total_ns"] or 0) - sum(layer_ns) - sum(parts.values())
    rounding_ns = len(layer_ns)
    return parts | {"not timed": left_ns} if left_ns > rounding_ns else parts
