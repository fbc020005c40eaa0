"""The running totals, as a scrape shows them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layertap.exporters import Metrics
from layertap.exporters.metrics import totals_of
from layertap.exporters.prometheus.exposition import Exposition
from layertap.pipe import ProfilingOptions, ProfilingService
from layertap.pipe.model import (
    NOT_MEASURED,
    Counter,
    CounterSample,
    Fact,
    Fallback,
    Memory,
    Preparation,
    RowTimes,
)
from layertap.pipe.model.facts import GC, SAMPLED, size_fact
from tests.support.batches import (
    batch,
    inferences,
    looping,
    plan,
    process,
    symbolic_plan,
    whole_calls,
)
from tests.support.prometheus import Samples, check_metrics


def after(*batches, metrics=None):
    metrics = metrics or Metrics()
    for each in batches:
        metrics.write(each)
    return Samples.of(metrics)


def test_every_inference_and_layer_is_counted():
    runs = inferences(plan(), [1000, 2000, 7000], 5, wait_ns=1500, cpu_ns=4000, errors={4: "Oops"})
    found = after(batch(runs, dropped={"ring": 3}))
    assert found.total("inference_duration_seconds_count", network="net") == 5
    assert found.total("inference_duration_seconds_sum") == pytest.approx(50e-6)
    assert found.total("inference_duration_seconds_bucket", le="7e-06") == 0
    assert found.total("inference_duration_seconds_bucket", le="1e-05") == 5
    assert found.total("inference_wait_seconds_bucket", le="1.5e-06") == 5
    assert found.total("inference_cpu_seconds_total") == pytest.approx(20e-6)
    assert found.total("inference_errors_total", error_type="Oops") == 1
    gemm = {"network": "net", "layer": "gemm", "op": "Conv", "backend": "CpuAcc"}
    assert found.total("layer_duration_seconds_count", **gemm) == 4
    assert found.total("layer_duration_seconds_sum", **gemm) == pytest.approx(28e-6)
    assert found.total("layer_flops_total", **gemm) == 4000
    assert found.total("layer_io_bytes_total", **gemm) == 400
    assert found.total("backend_busy_seconds_total", device="host") == pytest.approx(40e-6)
    assert found.total("dropped_inferences_total") == 3


def test_known_series_start_from_zero_and_unmeasured_ones_are_absent():
    chain = plan(rows={"relu": {"flops": None}})
    metrics = Metrics()
    found = after(batch(plans=(chain,)), metrics=metrics)
    for name in "inference_duration_seconds_count", "inference_errors_total", "layer_flops_total":
        assert found.total(name) == 0
    assert found.total("dropped_inferences_total") == 0
    runs = inferences(chain, 5, wait_ns=NOT_MEASURED, cpu_ns=NOT_MEASURED)
    found = after(batch(runs), metrics=metrics)
    assert found.total("layer_flops_total", layer="relu") is None
    for name in "inference_wait_seconds_count", "inference_cpu_seconds_total":
        assert found.total(name) is None
    assert found.total("inferences_in_flight") is None


@given(st.lists(st.lists(st.sampled_from(["timed", "untimed", "failed"]), max_size=6), max_size=5))
def test_untimed_inferences_keep_their_own_time_however_they_are_batched(groups):
    chain, times = plan(["only"]), iter(range(1000, 10**6, 1000))
    batches, took_ns, kinds = [], [], [kind for group in groups for kind in group]
    for group in groups:
        ns = np.array([next(times) for _ in group], np.int64).reshape(-1, 1)
        untimed = [i for i, kind in enumerate(group) if kind == "untimed"]
        errors = {i: "Oops" for i, kind in enumerate(group) if kind == "failed"}
        batches.append(batch(inferences(chain, ns, untimed=untimed, errors=errors)))
        took_ns += [t for i, t in enumerate(ns.flat) if i not in errors]
    found = after(batch(plans=(chain,)), *batches)

    assert found.total("untimed_inferences_total") == kinds.count("untimed")
    expected = took_ns if "timed" in kinds else []
    assert found.total("layer_duration_seconds_count") == len(expected)
    assert found.total("layer_duration_seconds_sum") == pytest.approx(sum(expected) / 1e9)


def test_workers_add_up_and_only_gauges_fall_when_one_leaves():
    metrics, workers = Metrics(), [process(1), process(2)]
    for worker in workers:
        chain = plan(memory=(Memory("CpuAcc", 100, 10),))
        running = {chain.network.guid: 2}
        found = after(
            batch(inferences(chain, 10, 7), process=worker, in_flight=running), metrics=metrics
        )
    gauges = "processes", "inferences_in_flight", "weight_memory_bytes", "loaded_networks"
    assert [found.total(name) for name in gauges] == [2, 4, 200, 2]
    found = after(batch(process=workers[0], last=True), metrics=metrics)
    assert [found.total(name) for name in gauges] == [1, 2, 100, 1]
    assert found.total("inference_duration_seconds_count") == 14
    assert found.total("layer_duration_seconds_count", layer="conv") == 14


def test_plans_share_weights_and_announcing_them_again_changes_nothing():
    facts = {
        "memory": (Memory("CpuAcc", 100, 10),),
        "prepare_ns": 2_000_000,
        "rows": {"relu": {"backend": "CpuRef", "fallbacks": (Fallback("CpuAcc", "no"),)}},
    }
    small = plan(**facts)
    large = plan(network=small.network, shape=(8, 8), **facts)
    metrics = Metrics()
    both = batch(inferences(small, 1000), inferences(large, 3000))
    found = after(both, batch(plans=both.plans, networks=both.networks), metrics=metrics)
    assert found.total("weight_memory_bytes") == 100
    assert found.total("working_memory_bytes") == 20
    assert found.total("fallback_layers", preferred="CpuAcc", backend="CpuRef") == 1
    assert found.total("fallback_busy_seconds_total") == pytest.approx(4e-6)
    assert found.total("network_load_seconds") == 0.005
    assert found.total("plan_prepare_seconds") == 0.002
    assert after(batch(retired=(small,)), metrics=metrics).total("working_memory_bytes") == 10
    found = after(batch(unloaded=(small.network,)), metrics=metrics)
    assert found.total("working_memory_bytes") is found.total("loaded_networks") is None
    assert found.total("layer_duration_seconds_count", layer="relu") == 2


def test_series_past_the_cap_merge_and_nothing_is_lost():
    names = [f"layer{i}" for i in range(150)]
    batches = [batch(inferences(plan(names, f"net{i}"), 1000, 2)) for i in range(5)]
    found = after(*batches, metrics=Metrics(max_series=110))
    assert len(found.named("layer_duration_seconds_count")) == 111
    assert found.total("layer_duration_seconds_count") == 5 * 150 * 2
    assert found.total("layer_duration_seconds_count", layer="__overflow__") == (750 - 110) * 2
    assert len(found.named("inference_duration_seconds_count")) == 3
    assert found.total("inference_duration_seconds_count") == 10
    assert found.total("series_overflowed", metric="layertap.layer.duration") == 1
    assert found.total("series_overflowed", metric="layertap.backend.busy") == 0


def test_pipe_counters_are_summed_or_shown_at_their_latest_level():
    copies = Counter(1, "Gpu", "Copied", units="bytes", multiplier=2.0, device="d", core=0)
    level = Counter(2, "Gpu", "Held", absolute=True)
    broken = Counter(3, "Gpu", "Broken", multiplier=float("nan"))
    counters = copies, level, broken
    samples = tuple(CounterSample(each, 0, value) for value in (5, 7) for each in counters)
    found = after(batch(counters=samples))
    assert found.total("pipe_increase_total", counter="Copied", device="d", core="0") == 24
    assert found.total("pipe_increase_total") == 24
    assert found.total("pipe_level", counter="Held", pid="100") == 7


def test_names_of_any_length_or_encoding_stay_distinct_and_bounded():
    names = ["x" * 10_000 + "a", "x" * 10_000 + "b", "caf\udce9"]
    found = after(batch(inferences(plan(names), 1)), batch(inferences(plan(names), 1)))
    series = found.named("layer_duration_seconds_count")
    assert [(len(each.labels["layer"]), each.value) for each in series] == [(500, 2)] * 2 + [(9, 2)]


def test_two_pods_with_one_model_and_one_pid_stay_apart():
    held, batches = Counter(1, "Gpu", "Held", absolute=True), []
    for count, service in enumerate(["shop", "shop", "search", ""], 1):
        pod = replace(process(1), runtime_id=str(count), instance=str(count), service=service)
        runs, level = inferences(plan(network="model"), 10, count), CounterSample(held, 0, count)
        batches.append(batch(runs, process=pod, counters=(level,)))
    found = after(*batches)
    counts = {
        x.labels.get("service"): x.value for x in found.named("inference_duration_seconds_count")
    }
    assert counts == {"shop": 3, "search": 3, None: 4}
    assert [each.value for each in found.named("pipe_level", pid="1")] == [1, 2, 3, 4]
    assert found.total("processes") == 4


def test_the_services_of_one_process_count_as_one():
    metrics = Metrics()
    for _ in range(50):
        metrics.write(batch(plans=(plan(),), process=ProfilingService().process))
    assert [Samples.of(metrics).total(name) for name in ("processes", "loaded_networks")] == [1, 50]


def test_the_parts_and_the_layers_add_up_to_the_whole_calls():
    found = after(batch(whole_calls(10)))
    parts = {x.labels["part"]: x.value for x in found.named("inference_overhead_seconds_total")}
    assert parts == pytest.approx({"inputs": 3e-7, "planning": 5e-7, "resume": 8e-7, "other": 4e-7})
    whole = sum(parts.values()) + found.total("layer_duration_seconds_sum")
    assert whole == pytest.approx(found.total("inference_duration_seconds_sum"))
    assert found.total("inference_fact_count") is None


def test_any_fact_is_a_metric_by_its_way_of_combining():
    peak, metrics = Fact("peak", "By", "max"), Metrics(max_series=3)
    facts = {GC: [5, -1, 7], Fact("depth", "", "mean"): [1, 2, 6], peak: [3, 9, 4], Fact("no"): -1}
    later = inferences(plan(), 10, facts={peak: 8} | {Fact(f"f{i}"): 1 for i in range(9)})
    found = after(batch(inferences(plan(), 10, 3, facts=facts), later), metrics=metrics)
    sums, counts = (found.named(f"inference_fact_{name}") for name in ("sum", "count"))
    assert {a.labels["fact"]: (a.value, b.value) for a, b in zip(sums, counts, strict=True)} == {
        "gc_ns": (12, 2), "depth": (9, 3), "f0": (1, 1), "__overflow__": (8, 8)
    }  # fmt: skip
    assert found.total("inference_fact_max", fact="peak", unit="By") == 9
    check_metrics(Exposition(totals_of(metrics)).render())


def test_sampled_inferences_count_but_do_not_move_the_quantiles():
    chain, sampled = plan(["only"]), np.arange(100) % 10 == 0
    runs = inferences(chain, np.where(sampled, 10**6, 1000)[:, None], facts={SAMPLED: sampled})
    found = after(
        batch(runs.between(0, 90)), batch(runs.between(90, 91)), batch(runs.between(91, 100))
    )
    assert found.total("inference_duration_seconds_bucket", le="1e-06") == 100
    assert found.total("inference_duration_seconds_count") == 100
    assert found.total("inference_duration_seconds_sum") == pytest.approx(10.09e-3)
    assert found.total("inference_fact_sum", fact="sampled") == 10


def test_a_plan_that_is_sampled_throughout_shows_its_own_times():
    chain = plan(["only"])
    dense = inferences(chain, 10**6, 50, facts={SAMPLED: 1})
    found = after(batch(inferences(chain, 1000, 2)), batch(dense))
    buckets = [found.total("inference_duration_seconds_bucket", le=x) for x in ("1e-06", "0.001")]
    assert buckets == [4, 52]


def test_loads_and_plans_show_their_parts_and_count_lookups_once():
    def loaded(*parts_ns):
        chain = plan(preparation=Preparation((("packing", 1000),), (("kernels", 1, 0),)))
        load = Preparation(parts_ns, (("kernels", 4, 2),))
        return replace(chain, network=replace(chain.network, preparation=load))

    first, second = loaded(("parsing", 3000), ("tuning", 7000)), loaded(("parsing", 2000))
    found = after(batch(plans=(first,), last=True), batch(plans=(first, second)))
    parts = {
        (x.labels["during"], x.labels["part"]): x.value for x in found.named("preparation_seconds")
    }
    assert parts == {("load", "parsing"): 2e-6, ("load", "tuning"): 0, ("plan", "packing"): 1e-6}
    assert found.total("cache_lookups_total", during="load", cache="kernels", result="hit") == 8
    assert found.total("cache_lookups_total", during="plan", result="hit") == 2
    assert found.total("cache_lookups_total", result="miss") == 4


def test_a_plan_over_symbols_costs_by_its_sizes_and_holds_its_memory_once():
    chain, metrics = replace(symbolic_plan(), memory=(Memory("CpuAcc", 100, 10),)), Metrics()
    with ProfilingService(ProfilingOptions(sinks=[metrics])) as service:
        recorder = service.recorder(chain)
        for n in range(1, 101):
            recorder.note(size_fact("n"), n)
            recorder.report(0, 100, RowTimes([0, 10, 20], [10, 10, 10]))
        service.flush()
        found = Samples.of(metrics)
    assert found.total("layer_flops_total", layer="relu") == 2000 * 5050
    assert found.total("layer_io_bytes_total", layer="relu") == 32 * 5050 + 400
    assert found.total("inference_fact_sum", fact="size.n") == 5050
    gauges = "prepared_plans", "working_memory_bytes", "weight_memory_bytes"
    assert [found.total(name) for name in gauges] == [1, 10, 100]
    assert after(batch(inferences(chain, 10))).total("layer_flops_total") == 0  # no size given


def test_rows_count_their_calls_and_their_own_time():
    found = after(batch(looping(2)))
    assert [x.value for x in found.named("layer_duration_seconds_count")] == [2, 6, 6, 0, 2]
    assert found.total("layer_flops_total", layer="a") == 6000
    assert found.total("backend_busy_seconds_total") == pytest.approx(750e-9)
