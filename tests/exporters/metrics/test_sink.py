"""The running totals, as a scrape shows them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layertap.exporters import Metrics
from layertap.pipe.model import NOT_MEASURED, Counter, CounterSample, Fallback, Memory
from tests.support.batches import batch, inferences, plan, process
from tests.support.prometheus import Samples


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
def test_untimed_inferences_are_charged_the_latest_times_however_they_are_batched(groups):
    chain, times = plan(["only"]), iter(range(1000, 10**6, 1000))
    batches, charged = [], []
    for group in groups:
        ns = np.array([next(times) for _ in group], np.int64).reshape(-1, 1)
        untimed = [i for i, kind in enumerate(group) if kind == "untimed"]
        errors = {i: "Oops" for i, kind in enumerate(group) if kind == "failed"}
        batches.append(batch(inferences(chain, ns, untimed=untimed, errors=errors)))
        charged += [None if i in untimed else t for i, t in enumerate(ns.flat) if i not in errors]
    found = after(batch(plans=(chain,)), *batches)

    assert found.total("untimed_inferences_total") == charged.count(None)
    latest = next(filter(None, charged), None)
    expected = [latest := t or latest for t in charged] if latest else []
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
