"""Metric names are public: the manual's table pins them."""

import re

from layertap.exporters.metrics.catalogue import FAMILIES
from layertap.exporters.prometheus.layout import family_name, label_names
from tests.support.outside import ROOT


def test_the_manual_lists_every_metric_as_it_is():
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    rows = re.findall(
        r"^\| `((?:layertap|gen_ai)_\w+?)(?:_total)?` \| (\w+) \| (.*?) \|", manual, re.M
    )
    assert rows == [
        (family_name(family), family.kind.value, ", ".join(label_names(family)))
        for family in FAMILIES
    ]
