import json

import numpy as np
import pytest

from layertap.pipe.statistics import Statistics
from layertap.pipe.statistics.histograms import Histograms
from tests.support import batches


def tally(*runs, **fields):
    statistics = Statistics()
    statistics.write(batches.batch(*runs, **fields))
    return statistics


@pytest.mark.parametrize("parts", [20, 700])
def test_totals_are_exact_and_quantiles_close_over_many_batches(parts):
    layer_ns = np.random.default_rng(0).lognormal([4, 10, 20], 1, (60_000, 3)).astype(np.int64)
    plan, statistics = batches.plan(), Statistics()
    for part in np.array_split(layer_ns, parts):
        statistics.add(batches.inferences(plan, part))

    (network,) = statistics.networks()
    assert (network.inferences, network.total_ns) == (60_000, layer_ns.sum())
    assert network.p99_ns == pytest.approx(np.quantile(layer_ns.sum(axis=1), 0.99), rel=0.02)
    for layer, column in zip(network.layers, layer_ns.T, strict=True):
        assert (layer.count, layer.total_ns) == (60_000, column.sum())
        exact = np.quantile(column, [0.5, 0.99], method="inverted_cdf")
        assert [layer.p50_ns, layer.p99_ns] == pytest.approx(exact, rel=0.02)
    assert statistics.networks() == [network]


def test_plans_merge_by_layer_and_backend_however_many_there_are():
    moved = {"b": {"backend": "CpuRef"}, "a": {"flops": 4000}}
    plans = [batches.plan("ab", rows=moved if i % 3 == 0 else None) for i in range(600)]
    (network,) = tally(*(batches.inferences(plan, 10) for plan in plans)).networks()
    assert [(row.name, row.backend, row.count, row.flops) for row in network.layers] == [
        ("a", "CpuAcc", 600, 2000),
        ("b", "CpuAcc", 400, 1000),
        ("b", "CpuRef", 200, 1000),
    ]


def test_sampled_totals_are_scaled_and_failures_left_out():
    runs = batches.inferences(batches.plan(), 100, 11, untimed=range(8), errors={10: "Error"})
    runs.end_ns[8:] += 7
    (network,) = tally(runs).networks()
    assert (network.inferences, network.failures, network.remainder_ns) == (11, 1, 14)
    assert {(row.count, row.measured, row.total_ns) for row in network.layers} == {(10, 2, 1000)}


def test_what_was_not_measured_is_null():
    plan = batches.plan("a", rows={"a": {"flops": None}})
    statistics = tally(batches.inferences(plan, 100, untimed=[0]), dropped={"ring": 2, "queue": 1})
    document = json.loads(json.dumps(statistics.to_json()))
    (layer,) = document["networks"][0]["layers"]
    assert [layer[key] for key in ("total_ns", "p50_ns", "p99_ns", "flops")] == [None] * 4
    assert (layer["count"], document["dropped_inferences"]) == (1, 3)


def test_rows_past_the_narrow_keys_keep_their_own_histograms():
    histograms = Histograms()
    histograms.add(Histograms.address(np.array([0])), np.array([0]))
    histograms.add(Histograms.address(np.array([1 << 19])), np.array([1000]))
    medians = histograms.quantile(0.5, (1 << 19) + 1)
    assert (medians[0], medians[1], medians[-1]) == (0, None, 1000)
