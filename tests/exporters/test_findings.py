import pytest

from layertap.analysis.history.sink import History
from layertap.exporters.findings import FindingPublisher
from layertap.exporters.metrics import Totals, catalogue
from tests.support import batches
from tests.support.incidents import MIDDLING, NAMES, USUAL_NS, in_turn, noisy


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
