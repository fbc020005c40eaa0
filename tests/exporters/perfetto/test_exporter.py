"""What Perfetto's real engine makes of our traces."""

from contextlib import closing
from dataclasses import replace

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from layertap.errors import CaptureError
from layertap.exporters import PerfettoExporter
from layertap.pipe.model import Counter, CounterSample, Fact
from layertap.pipe.model.facts import size_fact
from tests.support.batches import (
    ANCHOR,
    AWKWARD_NAMES,
    batch,
    inferences,
    looping,
    plan,
    process,
    symbolic_plan,
    whole_calls,
)
from tests.support.perfetto import engine

ON_DEVICE = {name: {"device": "gpu 0"} for name in ("k1", "k2")}


def sized(count):
    facts = {size_fact("n"): range(1, count + 1), Fact("tokens"): [7, -1] * (count // 2)}
    return inferences(symbolic_plan(["s"], "sized"), 10, count, facts=facts)


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    """One trace with every case in it, as the engine takes a while to start."""
    names, device = plan(AWKWARD_NAMES, "names"), plan(["k1", "k2"], "device", rows=ON_DEVICE)
    racing = [inferences(device, [20_000, 30_000], start_ns=10**9 + t, thread_id=t) for t in (8, 9)]
    one, other = plan(["a"], "one"), plan(["b"], "other")
    in_turn = [
        inferences(each, 100, 3, start_ns=t, gap_ns=900, thread_id=2**40)
        for each, t in [(one, 1000), (other, 1500)]
    ]
    tangled = inferences(plan(["t1", "t2"], "tangled"), [200, 300], thread_id=11)
    tangled.layer_start_ns[0, 1] -= 100
    held = Counter(1, "Gpu", "Held", units="bytes", multiplier=0.5)
    twin = replace(process(), runtime_id="same pid, other container")

    path = tmp_path_factory.mktemp("perfetto") / "trace.pftrace"
    with closing(PerfettoExporter(path)) as exporter:
        exporter.write(batch(inferences(names, [10, 0, 30, 40, 50], 1000, gap_ns=7, wait_ns=7)))
        exporter.write(batch(*racing, *in_turn, tangled, dropped={"ring": 4}))
        exporter.write(batch(counters=(CounterSample(held, 5, 10), CounterSample(held, 6, 30))))
        runs = inferences(plan(["c"], "twin"), 77, 3, errors={1: "Oops"}, untimed=[2])
        exporter.write(batch(runs, process=twin, last=True))
    with engine(path) as query:
        yield query


def test_slices_have_the_right_counts_and_durations(query):
    rows = query("select name, count(*) n, min(dur) a, max(dur) b from slice group by name")
    expected = {"names": (1000, 130), "wait": (1000, 7), "device": (2, 50_000), "twin": (3, 77)}
    expected |= {
        name: (1000, ns) for name, ns in zip(AWKWARD_NAMES, [10, 0, 30, 40, 50], strict=True)
    }
    expected |= {"k1": (2, 20_000), "k2": (2, 30_000), "c": (1, 77)}
    expected |= {"tangled": (1, 500), "t1": (1, 200), "t2": (1, 300)}
    expected |= dict.fromkeys(["one", "other", "a", "b"], (3, 100))
    assert sorted(rows) == sorted((name, n, ns, ns) for name, (n, ns) in expected.items())


def test_layers_nest_under_their_inference_on_its_thread_at_wall_time(query):
    assert query(
        "select t.tid, p.name, count(*) n, min(s.ts) start from slice s"
        " join slice whole on s.parent_id = whole.id and whole.name = 'names'"
        " join thread_track on s.track_id = thread_track.id"
        " join thread t using (utid) join process p using (upid) group by 1, 2"
    ) == [(7, "worker", 5000, ANCHOR.offset_ns + 10**9)]


def test_only_work_that_overlaps_gets_a_further_track(query):
    tracks = "select distinct t.name from slice s join track t on s.track_id = t.id where s.name in"
    assert sorted(query(f"{tracks} ('k1', 'k2')")) == [("gpu 0",), ("gpu 0 (2)",)]
    assert query(f"{tracks} ('one', 'other')") == [(f"thread {2**40}",)]
    assert query("select count(*) n from process where name = 'worker'") == [(2,)]


def test_counters_flows_and_errors(query):
    assert query(
        "select name, value from counter c join counter_track t on c.track_id = t.id order by ts"
    ) == [("Gpu / Held", 5), ("Gpu / Held", 15), ("dropped inferences", 4)]
    arrows = "select s.name from flow join slice s on slice_in = s.id"
    assert query(arrows) == [("k1",), ("k1",)]
    assert query("select string_value from args where key = 'debug.error'") == [("Oops",)]


def test_a_missing_folder_and_a_full_disk_are_named(tmp_path):
    with pytest.raises(CaptureError, match=r"absent.*No such file"):
        PerfettoExporter(tmp_path / "absent" / "trace")
    with pytest.raises(CaptureError, match="No space left"):
        PerfettoExporter("/dev/full").write(batch(inferences(plan(), 10)))


def test_encoding_in_bulk_gives_the_very_same_packets(tmp_path, monkeypatch):
    many = inferences(plan(["a", "b"]), 1000, 3000, errors={7: "E"}, untimed=[9])
    many.cpu_ns[::3], many.wait_ns[11], many.thread_id[20:40:2] = -1, 5, 77
    other = inferences(plan(["c"], "other"), 300, 50)
    news, traces = batch(many, other, looping(20), whole_calls(20), sized(20)), []
    for least in (1, 10**9):
        monkeypatch.setattr("layertap.exporters.perfetto.exporter.BULK_PAYS_FROM", least)
        with closing(PerfettoExporter(tmp_path / "trace")) as exporter:
            exporter.write(news)
        traces.append((tmp_path / "trace").read_bytes())
    assert traces[0] != traces[1] and Trace.FromString(traces[0]) == Trace.FromString(traces[1])


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """Three services of one process, each with enough inferences to be encoded in bulk."""
    path = tmp_path_factory.mktemp("perfetto") / "calls.pftrace"
    with closing(PerfettoExporter(path)) as exporter:
        for i, runs in enumerate([whole_calls(20), looping(20), sized(20)]):
            service = replace(process(), runtime_id=str(i), instance="one", service="shop")
            runs.thread_id[:] = 50 + i
            exporter.write(batch(runs, runs.between(0, 0), process=service))
    with engine(path) as query:
        yield query


def children(query, parent):
    return query(
        "select s.name, s.ts - p.ts offset_ns, s.dur, count(*) n from slice s join slice p"
        f" on s.parent_id = p.id where p.name = '{parent}' group by 1, 2, 3 order by 2"
    )


def arguments(query, name, key):
    sql = f"select extract_arg(arg_set_id, 'debug.{key}') x from slice where name = '{name}'"
    return [value for (value,) in query(f"{sql} order by ts")]


def test_the_parts_of_a_call_lie_around_its_layers(calls):
    assert children(calls, "whole") == [
        ("inputs", 0, 30, 20), ("planning", 30, 50, 20), ("x", 100, 100, 20),
        ("resume", 200, 20, 20), ("y", 225, 100, 20), ("resume", 325, 60, 20),
    ]  # fmt: skip
    assert arguments(calls, "whole", "other_ns") == [40] * 20
    assert calls("select name from process where pid > 0") == [("shop",)]


def test_rows_nest_repeat_and_are_left_out_where_they_did_not_run(calls):
    assert children(calls, "looping") == [("loop", 0, 370, 20), ("last", 370, 5, 20)]
    assert children(calls, "loop") == [("a", 10, 300, 20), ("b", 310, 60, 20)]
    assert (arguments(calls, "a", "calls"), arguments(calls, "a", "module")) == (
        [3] * 20,
        ["m.a"] * 20,
    )


def test_facts_and_the_costs_that_follow_from_sizes_are_arguments(calls):
    assert arguments(calls, "sized", "tokens") == [7, None] * 10
    assert arguments(calls, "sized", "size_n") == list(range(1, 21))
    assert arguments(calls, "s", "flops") == list(range(1000, 21000, 1000))
