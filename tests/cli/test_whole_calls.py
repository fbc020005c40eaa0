"""The time outside layers, in what the commands print and write."""

import csv
import io
import json
from contextlib import closing

import pytest

from layertap.exporters.report.live import LiveViews
from layertap.exporters.server import Server
from tests.support import batches
from tests.support.outside import layertap
from tests.support.whole_calls import looping_calls


@pytest.fixture(scope="module")
def url():
    views = LiveViews()
    views.write(batches.batch(looping_calls()))
    with closing(Server("127.0.0.1:0", lambda _: ("text/plain", b""), views.routes())) as server:
        yield server.url


def test_the_json_and_the_csv_account_for_the_whole_call(url):
    (network,) = json.loads(layertap("report", url, "--json").stdout)["networks"]
    parts_ns = {"inputs": 40_000, "planning": 30_000, "resume": 20_000, "other": 10_000}
    assert network["overhead_ns"] == parts_ns
    assert (network["facts"]["minor_faults"]["value"], network["load"]["total_ns"]) == (60, 5e6)
    rows = list(csv.DictReader(io.StringIO(layertap("report", url, "--csv", "-").stdout)))
    assert sum(int(row["total_ns"] or 0) for row in rows) == network["total_ns"] == 200_000
    assert [row["layer"] for row in rows[3:]] == [f"({part})" for part in parts_ns]
    assert [rows[1][key] for key in ("module", "parent", "count")] == ["model.body", "loop", "80"]


def test_a_timeline_has_its_parts_facts_and_calls(url):
    lines = layertap("explain", url, "--trace", "7").stdout.splitlines()
    assert "Facts    minor_faults 3" in [line.strip() for line in lines]
    names = [line[:10].rstrip() for line in lines[-6:]]
    assert names == ["(inputs)", "(planning)", "loop", "  body", "(resume)", "(other)"]
    assert lines[-3].split()[:7] == ["body", "CpuAcc", "4", "4.50", "µs", "4.00", "µs"]
