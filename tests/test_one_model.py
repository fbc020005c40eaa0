"""Every view of the data model shows the same figures, and carries facts that it does not know."""

import itertools
import json

import numpy as np
import pytest

from layertap.analysis.history.sink import History
from layertap.analysis.top import Activity
from layertap.exporters import Metrics
from layertap.exporters.report.document import document
from layertap.pipe import ProfilingOptions, ProfilingService, Stages, read_capture
from layertap.pipe.model import Fact
from layertap.pipe.model.facts import INPUTS, PLANNING, SAMPLED, size_fact
from tests.support import batches as make
from tests.support.outside import layertap
from tests.support.prometheus import Samples


def test_a_new_fact_needs_only_a_declaration_and_a_measurement(tmp_path):
    retries = Fact("retries", "{retry}", "max", "Times that the request was sent again.")
    with ProfilingService(ProfilingOptions(record=(path := tmp_path / "run.ltap"))) as service:
        recorder = service.recorder(Stages(service, "request", ["send"]).plan)
        for count in (2, 7, None):
            if count:
                recorder.note(retries, count)
            recorder.report(100, 200)

    blocks = [runs for batch in read_capture(path) for runs in batch.inferences]
    assert [value for runs in blocks for value in runs.fact("retries")] == [2, 7, -1]
    assert retries.description in {fact.description for runs in blocks for fact in runs.facts}
    (network,) = json.loads(layertap("report", path, "--json").stdout)["networks"]
    expected = {"unit": "{retry}", "combine": "max", "measured": 2, "value": 7}
    assert network["facts"]["retries"] == expected


def random_batches(seed):
    """Two processes' runs of a flat and a nested plan: sampled, cold at first, and failing."""
    chance, streams = np.random.default_rng(seed), []
    for pid, plan in enumerate([make.nested_plan(), make.plan(("a", "out", "extra"))]):
        count, width = int(chance.integers(1, 120)), len(plan.workloads)
        calls = chance.integers(0, 4, (count, width)) if pid == 0 else np.ones((count, width), int)
        times = chance.integers(1000, 50_000, (count, width)) * calls
        times[0] *= chance.choice([1, 100])
        passed_over = chance.random(count) < chance.choice([0, 0.5, 0.95])
        passed_over[certain := chance.integers(count)] = False
        failed = set(np.flatnonzero(chance.random(count) < 0.1).tolist()) - {certain}
        inputs, planning = chance.integers(0, 900, count), np.eye(count, dtype=int)[0] * 10**7
        facts = {INPUTS: inputs, PLANNING: planning, size_fact("n"): chance.integers(1, 9, count)}
        if passed_over.any():
            facts[SAMPLED] = ~passed_over
        options = {"untimed": np.flatnonzero(passed_over), "errors": dict.fromkeys(failed, "Oops")}
        runs = make.inferences(plan, times, facts=facts, calls=None if pid else calls, **options)
        runs.end_ns[:] += inputs + planning + chance.integers(0, 500, count)
        cuts = [0, *sorted(chance.integers(0, count, 4).tolist()), count]
        parts = [runs.between(a, b) for a, b in itertools.pairwise(cuts) if b > a]
        streams += [make.batch(part, process=make.process(pid)) for part in parts]
    return streams


@pytest.mark.parametrize("seed", range(25))
def test_the_report_prometheus_and_top_agree(seed):
    batches, now = random_batches(seed), [0]
    history, metrics, activity = History(), Metrics(), Activity(lambda: now[0])
    for batch in batches:
        for sink in (history, metrics, activity):
            sink.write(batch)
    now[0] = 1
    (report,), scraped = document(history.snapshot())["networks"], Samples.of(metrics)
    ids = [n["id"] for process in activity.read()["processes"] for n in process["networks"]]
    top = [
        network
        for opened in ids
        for process in activity.read(opened)["processes"]
        for network in process["networks"]
        if network["id"] == opened
    ]

    def in_top(kind, name, key):
        return sum(x[key] for network in top for x in network[kind] if x["name"] == name)

    for layer in report["layers"]:
        name, total_ns = layer["name"], pytest.approx(layer["total_ns"] or 0, abs=3)
        assert 1e9 * scraped.total("layer_duration_seconds_sum", layer=name) == total_ns
        assert in_top("layers", name, "total_ns") == total_ns
        assert scraped.total("layer_duration_seconds_count", layer=name) == layer["count"]
        assert in_top("layers", name, "count") == layer["count"]
    for part in ("inputs", "planning", "other"):
        total_ns = pytest.approx(report["overhead_ns"][part], abs=3)
        assert 1e9 * scraped.total("inference_overhead_seconds_total", part=part) == total_ns
        assert in_top("overhead", part, "total_ns") == total_ns

    blocks = [runs for batch in batches for runs in batch.inferences]
    whole_ns = sum(np.delete(runs.duration_ns, list(runs.errors)).sum() for runs in blocks)
    parts = [*(x["total_ns"] for x in report["layers"]), *report["overhead_ns"].values()]
    assert report["total_ns"] == sum(network["total_ns"] for network in top) == whole_ns
    assert sum(filter(None, parts)) == pytest.approx(whole_ns, abs=20)
    failures = scraped.total("inference_errors_total") or 0
    assert report["failures"] == sum(network["failures"] for network in top) == failures
