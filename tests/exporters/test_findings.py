import json
import time
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import pytest

from layertap.analysis.findings import Cause, Finding
from layertap.analysis.history.sink import History
from layertap.exporters.findings import FindingPublisher
from layertap.exporters.metrics import Totals, catalogue
from layertap.exporters.otel.events import FindingEvents
from layertap.pipe.model import ClockAnchor
from tests.support import batches
from tests.support.collect import collecting
from tests.support.incidents import MIDDLING, NAMES, USUAL_NS, history_of, in_turn, noisy, recorded
from tests.support.otlp import Receiver, attributes


def test_a_finding_is_published_while_it_lasts(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: batches.ANCHOR.unix_ns)
    plan, times_ns = batches.plan(NAMES), noisy(1)
    times_ns[700:1300, MIDDLING] *= 2
    history, totals, told = History(), Totals(), []
    publisher = FindingPublisher(history, totals, [lambda f, lasts: told.append((f.layer, lasts))])
    published = []
    for batch in in_turn(
        *((plan, times_ns[a:b]) for a, b in [(0, 700), (700, 1300), (1300, None)])
    ):
        history.write(batch)
        publisher.publish()
        publisher.publish()
        readings = [r for r in totals.read() if r.family is catalogue.FINDING_COST]
        published.append(
            {k: v for r in readings for k, (v,) in zip(r.labels, r.values, strict=True)}
        )
    cost = {("", "net", "layer_slower", NAMES[MIDDLING]): USUAL_NS[MIDDLING] / 1e9}
    assert published == [{}, pytest.approx(cost, rel=0.3), {}]
    assert told == [(NAMES[MIDDLING], True), (NAMES[MIDDLING], False)]


def test_a_network_that_is_timed_only_as_a_whole_has_its_findings_published(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: batches.ANCHOR.unix_ns)
    times_ns, told = noisy(1, 600), []
    times_ns[300:] *= 3
    history = history_of(in_turn((batches.plan(NAMES), times_ns, {"untimed": range(600)})))
    FindingPublisher(history, Totals(), [lambda f, _: told.append(f.onset_inference)]).publish()
    assert told == [pytest.approx(300, abs=10)]


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_finding_is_a_log_event_when_it_comes_and_when_it_goes(protocol):
    finding = Finding(Cause.GC_PAUSE, 5, "Slow.", advice="Do.", network="n\udc80", service="shop")
    with Receiver(protocol=protocol) as receiver:
        events = FindingEvents(receiver.url, protocol, Totals())
        events(finding, True)
        events(finding, False)
        events.close()
    assert {attributes(x.resource)["service.name"] for x in receiver.resource_logs()} == {"shop"}
    came, went = (x.scope_logs[0].log_records[0] for x in receiver.resource_logs())
    assert (came.event_name, came.body.string_value) == ("layertap.finding", "Slow.")
    assert attributes(came) == {
        "layertap.network": "n\\udc80",
        "layertap.finding.cause": "gc_pause",
        "layertap.finding.state": "active",
        "layertap.finding.cost_ns": 5,
        "layertap.finding.advice": "Do.",
    }
    assert attributes(went)["layertap.finding.state"] == "resolved"


def test_a_restarted_collector_remembers_a_finding_and_tells_of_it(tmp_path):
    times_ns = noisy(0, 600)
    times_ns[300:, MIDDLING] *= 2
    (batch,) = in_turn((batches.plan(NAMES), times_ns))
    now = ClockAnchor(int(batch.inferences[0].end_ns[-1]), time.time_ns())
    recorded(tmp_path / "capture-00000001.ltap", [replace(batch, anchor=now)])
    options = "--listen", tmp_path / "socket", "--record", tmp_path, "--otlp"
    with Receiver() as receiver, collecting(*options, receiver.url) as collector:
        deadline = time.monotonic() + 60
        while not receiver.resource_logs() and time.monotonic() < deadline:
            time.sleep(0.05)
        get, url = build_opener(ProxyHandler({})).open, collector.url.rstrip("/")
        (finding,) = json.load(get(f"{url}/explain.json"))["findings"]
        metrics = get(f"{url}/metrics").read().decode()
    (event,) = receiver.resource_logs()[0].scope_logs[0].log_records
    assert attributes(event)["layertap.layer"] == finding["layer"] == NAMES[MIDDLING]
    assert "layertap_finding_cost_seconds{" in metrics
