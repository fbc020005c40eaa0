"""Real workers, the collector and a real Prometheus, asked what Grafana would ask."""

import bisect
import json
import math
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from layertap.dashboards.render import FOLDER
from layertap.exporters.metrics.catalogue import BOUNDS_SECONDS
from tests.support.batches import AWKWARD_NAMES
from tests.support.collect import collecting
from tests.support.otlp import Receiver
from tests.support.outside import ROOT, eventually, layertap
from tests.support.prometheus import check_metrics, get, prometheus

VARIABLES = {
    "$job": "layertap",
    "$instance": ".+",
    "$service": ".*",
    "$network": "live",
    "$earlier": "2s",
    "$__range": "1m",
    "$__rate_interval": "1m",
}
RUNS = "layertap_inference_duration_seconds"
LIVE = '{network="live"}'
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))]


def filled(query):
    query = query.replace('=~"$network"', '=~".+"')  # "All", where a dashboard offers that
    return re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query)


@pytest.fixture
def live(tmp_path):
    address, rules = tmp_path / "s", ROOT / "dashboards" / "prometheus" / "rules.yml"
    with ExitStack() as stack:
        receiver = stack.enter_context(Receiver())
        collector = stack.enter_context(collecting("--listen", address, "--otlp", receiver.url))
        server = stack.enter_context(prometheus(tmp_path, [collector.url], [rules]))
        command = [sys.executable, "-m", "tests.dashboards.workload", address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
        named = os.environ | {"OTEL_SERVICE_NAME": "shop"}
        workers = [
            stack.enter_context(subprocess.Popen([*command, n], env=named, **pipes))
            for n in ("1", "999")
        ]
        assert [worker.stdout.readline() for worker in workers] == [b"running\n"] * 2
        command = [sys.executable, "-m", "tests.dashboards.generator", address]
        generator = stack.enter_context(subprocess.Popen(command, env=named, **pipes))
        yield SimpleNamespace(**locals())


def check_panels(server):
    def draws(target):
        query, now = filled(target["expr"]), time.time()
        if target["instant"]:
            values = [value for _, value in server.query(query)]
        else:
            found = server.api("query_range", query=query, start=now - 4, end=now, step=1)
            values = [float(value) for each in found["result"] for _, value in each["values"]]
        return any(map(math.isfinite, values))

    panels = [panel for dashboard in DASHBOARDS for panel in dashboard["panels"]]
    targets = [target for panel in panels for target in panel["targets"]]
    deadline = time.monotonic() + 40
    while targets := [target for target in targets if not draws(target)]:
        assert time.monotonic() < deadline, [target["expr"] for target in targets]
        time.sleep(0.5)

    for panel in panels:
        for target in panel["targets"]:
            labels = {name for each, _ in server.query(filled(target["expr"])) for name in each}
            named = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
            optional = {"device", "unit"} if "layertap_pipe" in target["expr"] else set()
            assert named - optional <= labels, panel["title"]
    for dashboard in DASHBOARDS:
        for variable in dashboard["templating"]["list"]:
            if found := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
                assert server.api(f"label/{found[2]}/values", **{"match[]": filled(found[1])})


def check_findings(server):
    """The overview opens with the generator's slower layer, which marks every dashboard."""
    (overview,) = (each for each in DASHBOARDS if each["uid"] == "layertap-overview")
    (table,) = overview["panels"][0]["targets"]
    slower = {"service": "shop", "network": "writer", "cause": "layer_slower", "layer": "head"}
    eventually(lambda: slower in [labels for labels, _ in server.query(filled(table["expr"]))])
    for dashboard in DASHBOARDS:
        (annotation,) = dashboard["annotations"]["list"]
        found = server.query(filled(annotation["expr"].replace('="$network"', '="writer"')))
        assert any(cost > 0 for labels, cost in found if labels == slower)


def check_exemplars(server, receiver):
    found = server.api("query_exemplars", query=f"{RUNS}_bucket")
    linked = {each["labels"]["trace_id"] for series in found for each in series["exemplars"]}
    assert linked
    eventually(lambda: linked <= {span.trace_id.hex() for span in receiver.inferences()})


def check_totals(server, workers):
    durations = [ns / 1e9 for each in workers for ns in json.loads(each.communicate()[0])]
    eventually(lambda: server.value("layertap_processes") == 0)
    assert server.value(f"{RUNS}_count{LIVE}") == len(durations)
    assert server.value(f"{RUNS}_sum{LIVE}") == pytest.approx(sum(durations))
    failed = server.value("sum(layertap_inference_errors_total)")
    assert len(durations) // 20 - 1 <= failed <= len(durations) // 20
    layers = server.query(f"layertap_layer_duration_seconds_count{LIVE}")
    assert {value for _, value in layers} == {len(durations) - failed}
    assert {labels["layer"] for labels, _ in layers} >= set(AWKWARD_NAMES)

    estimate = server.value(f"histogram_quantile(0.99, {RUNS}_bucket{LIVE})")
    true = np.quantile(durations, 0.99, method="inverted_cdf")
    assert bisect.bisect_left(BOUNDS_SECONDS, estimate) == bisect.bisect_left(BOUNDS_SECONDS, true)


def check_the_run_command(server, address, model):
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (float[4] y) {y = Relu(x)}'
    onnx.save(onnx.parser.parse_model(text), model)
    result = layertap("run", model, "--iterations", 200, "--connect", address)
    assert result.returncode == 0, result.stderr
    eventually(lambda: server.value(f'{RUNS}_count{{network="relu"}}') == 200)
    assert server.value('max(layertap_layer_duration_seconds_count{network="relu"})') == 200


def test_the_whole_stack(live, tmp_path):
    """One test, as Prometheus takes seconds to begin, and the last checks stop the workers."""
    check_findings(live.server)
    check_panels(live.server)
    live.generator.communicate()
    check_metrics(get(f"{live.collector.url}/metrics"))
    check_exemplars(live.server, live.receiver)
    recorded = 'count by (__name__) ({__name__=~".+:layertap_.+"})'
    eventually(lambda: len(live.server.query(recorded)) == live.rules.read_text().count("record:"))
    check_totals(live.server, live.workers)
    check_the_run_command(live.server, live.address, tmp_path / "relu.onnx")
