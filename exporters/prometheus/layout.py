"""How a metric maps to Prometheus samples: its name, its labels, and the samples of a series.

Our own exposition and the prometheus_client collector both follow it.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..metrics.catalogue import BOUNDS_SECONDS, Family, Kind
from ..metrics.table import Labels, Reading

UNITS = {"s": "seconds", "By": "bytes"}

_BUCKETS = tuple(("_bucket", bound) for bound in (*map(repr, BOUNDS_SECONDS), "+Inf"))
SAMPLES: Mapping[Kind, tuple[tuple[str, str | None], ...]] = {
    Kind.COUNTER: (("_total", None),),
    Kind.GAUGE: (("", None),),
    Kind.SUMMARY: (("_count", None), ("_sum", None)),
    Kind.HISTOGRAM: (*_BUCKETS, ("_count", None), ("_sum", None)),
}
"""The samples of one series, in order: the name's suffix, and a bucket's `le` label.

Buckets come first, so a bucket's number is also its sample's. All but the last are counts.
"""


def family_name(family: Family) -> str:
    """A metric's Prometheus name without `_total`, as the OpenTelemetry Collector would give it."""
    name = family.name.replace(".", "_")
    return f"{name}_{UNITS[family.unit]}" if family.unit in UNITS else name


def label_names(family: Family) -> list[str]:
    return [label.replace(".", "_") for label in family.labels]


def labels_of(names: list[str], values: Labels) -> dict[str, str]:
    """The labels of one series.

    An empty `service` is left out. That is the same to Prometheus, and a reader that matches all
    of a sample's labels, as `get_sample_value` does, need not know of it.
    """
    labels = dict(zip(names, values, strict=True))
    if labels.get("service") == "":
        del labels["service"]
    return labels


def sample_values(reading: Reading) -> NDArray[np.float64]:
    """A new array of [series, samples], in the order of `SAMPLES`. Buckets are cumulative."""
    counts = reading.values[:, 1:].cumsum(axis=1)
    buckets = [counts] if reading.family.kind is Kind.HISTOGRAM else []
    return np.column_stack([*buckets, counts[:, -1:], reading.values[:, 0]])
