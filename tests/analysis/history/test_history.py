import json
import tracemalloc

import numpy as np
import pytest

from layertap.analysis.explain import explain
from layertap.analysis.explain_json import explanation, found_inferences
from layertap.analysis.history import samples_json
from layertap.analysis.history.sink import MAX_NETWORKS, History
from layertap.analysis.history.timelines import InferenceQuery
from layertap.errors import ConfigurationError
from layertap.exporters.report.document import document
from layertap.pipe.trace_ids import trace_ids
from tests.support import batches
from tests.support.incidents import MIDDLING, NAMES, USUAL_NS, history_of, in_turn, noisy

PLAN = batches.plan(NAMES)


def test_one_slow_run_in_a_thousand_keeps_its_whole_timeline():
    times_ns = np.tile(USUAL_NS, (40_000, 1)).astype(np.int64)
    slow = np.arange(500, 40_000, 1000)
    times_ns[slow, MIDDLING] += 5_000_000
    snapshot = history_of(in_turn(*((PLAN, part) for part in np.split(times_ns, 100)))).snapshot()

    kept = {timeline.position: timeline for timeline in snapshot.networks[0].timelines}
    for position in slow:
        assert kept[position].layer_ns.tolist() == times_ns[position].tolist()
        assert kept[position].layer_start_ns[-1] == times_ns[position, :-1].sum()
    answer = explanation(snapshot)
    outliers = answer["networks"][0]["outliers"]
    assert {(o["inference"], o["held_up_in"]) for o in outliers} == {
        (i, NAMES[MIDDLING]) for i in slow
    }
    assert answer["findings"] == []


def test_a_bad_hour_does_not_crowd_out_later_outliers():
    times_ns = np.tile(USUAL_NS, (20_000, 1))
    times_ns[100:400] *= 50
    times_ns[15_000] *= 3
    (network,) = history_of(in_turn((PLAN, times_ns))).snapshot().networks
    assert 15_000 in [timeline.position for timeline in network.timelines]


def test_memory_is_bounded_and_a_recent_change_still_shows():
    sink, block_ns, sizes = History(), noisy(0, 10_000)[:1000].repeat(10, axis=0), []
    later_ns = block_ns * np.where(np.arange(16) == MIDDLING, 1.6, 1)
    tracemalloc.start()
    for batch in in_turn(*[(PLAN, block_ns)] * 99, (PLAN, later_ns)):
        sink.write(batch)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(sizes[50:]) < max(sizes[:25]) + 2**20

    (network,) = sink.snapshot().networks
    assert network.samples.column("count").sum() == pytest.approx(1_000_000, abs=100)
    (finding,) = explain(network)
    assert finding.onset_inference == pytest.approx(990_000, abs=500)


def test_endless_shapes_and_networks_are_bounded():
    shapes = ((batches.plan(NAMES * 20, shape=(n,)), np.ones((2, 320))) for n in range(400))
    sink = history_of(in_turn(*shapes))
    assert len(sink.snapshot().networks[0].samples.setups) < 320
    for n in range(MAX_NETWORKS):
        sink.write(batches.batch(batches.inferences(batches.plan(network=f"net{n}"), 5)))
    snapshot = sink.snapshot()
    assert (len(snapshot.networks), snapshot.forgotten_networks) == (MAX_NETWORKS, 1)


def test_positions_follow_sequence_numbers_across_losses_and_restarts():
    stream = [
        batches.batch(
            batches.inferences(PLAN, 5, 2, first=n, start_ns=n * 10**6),
            process=batches.process(pid),
        )
        for pid, n in ((1, 100), (1, 110), (2, 0))
    ]
    (network,) = history_of(stream).snapshot().networks
    assert network.samples.column("position").tolist() == [100, 101, 110, 111, 112, 113]


def test_an_inference_is_found_by_its_callers_trace_or_its_own_or_its_number():
    runs = batches.inferences(PLAN, noisy(0, 300), parents={40: (0xABC, 1, 1)})
    own = trace_ids(batches.process(), runs)[41].tobytes().hex()
    asked = {f"00-{0xABC:032X}-{1:016x}-01": [40], own: [41], "#42": [42], "f" * 32: []}
    for text, expected in asked.items():
        query = InferenceQuery.parse(text)
        foreseen = history_of([batches.batch(runs)], query).snapshot()
        afterwards = history_of([batches.batch(runs)]).snapshot(query)
        for snapshot in (foreseen, afterwards):
            assert [found["inference"] for found in found_inferences(snapshot)] == expected
    with pytest.raises(ConfigurationError, match="neither a trace id"):
        InferenceQuery.parse("conv1")


@pytest.mark.parametrize("count", [9_000, 20_000])
def test_the_latest_inferences_are_found_however_large_their_batches(count):
    times_ns = np.tile(USUAL_NS, (count, 1)).astype(np.int64)
    history = history_of(in_turn((PLAN, times_ns), (PLAN, times_ns)))
    for position in 2 * count - 2, 2 * count - 12_001:
        found = found_inferences(history.snapshot(InferenceQuery(position=position)))
        assert [each["inference"] for each in found] == [position]


def test_samples_survive_the_trip_from_a_collector():
    samples = history_of(in_turn((PLAN, noisy(0, 50)))).snapshot().networks[0].samples
    again = samples_json.from_json(json.loads(json.dumps(samples_json.to_json(samples))))
    assert (again.setups, again.records.tolist()) == (samples.setups, samples.records.tolist())
    assert (again.layer_ns() == samples.layer_ns()).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "runs",
    [
        batches.inferences(PLAN, 5),
        batches.inferences(PLAN, 0, 100),
        batches.inferences(PLAN, 5, 20, errors=dict.fromkeys(range(20), "Error")),
        batches.inferences(PLAN, 5, 20, untimed=range(20), cpu_ns=-1, wait_ns=-1),
        batches.inferences(batches.plan([]), 5, 100),
        batches.inferences(batches.plan("a"), 5, 100),
    ],
    ids=["one run", "no time", "all failed", "none timed", "no layer", "one layer"],
)
def test_thin_data_gives_a_report_and_no_finding(runs):
    report = document(history_of([batches.batch(runs)]).snapshot())
    assert json.loads(json.dumps(report, allow_nan=False))["findings"] == []
    assert report["networks"][0]["inferences"] == len(runs)


@pytest.mark.parametrize(
    "more_work",
    [np.arange(600) >= 570, np.arange(600) % 7 == 3],
    ids=["a late step", "mixed sizes"],
)
def test_more_work_is_no_time_off_the_processor_where_few_calls_read_its_clock(more_work):
    work_ns = np.where(more_work, 900_000, 200_000)
    stalled_ns = np.where(np.arange(600) == 105, 8_000_000, 0)
    cpu_ns = np.where(np.arange(600) % 10 == 9, work_ns, -1)
    runs = batches.inferences(batches.plan("a"), (work_ns + stalled_ns)[:, None], cpu_ns=cpu_ns)
    (network,) = history_of([batches.batch(runs)]).snapshot().networks
    assert np.flatnonzero(network.samples.column("off_cpu_ns")).tolist() == [105]
