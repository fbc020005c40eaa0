"""The one definition of a layer's time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layertap.pipe.model import Polynomial, facts
from layertap.pipe.model.polynomial import evaluate
from layertap.pipe.statistics import Attribution, Statistics
from tests.support import batches as make

N = facts.size_fact("n")


def summary(*runs):
    statistics = Statistics()
    for each in runs:
        statistics.add(each)
    (network,) = statistics.networks()
    return network


def test_a_cold_first_run_is_not_multiplied():
    layer_ns = [[2_000_000, 10], *[[10, 10]] * 9]
    network = summary(make.inferences(make.plan("ab"), layer_ns, untimed=[1, 2, 3, 4, 6, 7, 8, 9]))
    assert [row.total_ns for row in network.layers] == [2_000_130, 60]
    assert network.total_ns == 2_000_190


def test_named_parts_are_in_no_layer():
    runs = make.inferences(make.plan("ab"), [30, 10], 2, untimed=[1], facts={facts.INPUTS: 100})
    runs.end_ns[:] += [105, 140]
    network = summary(runs)
    assert [row.total_ns for row in network.layers] == [90, 30]
    assert network.overhead_ns == {"inputs": 200, "planning": None, "resume": None, "other": 5}


def test_rows_that_repeat_or_do_not_run():
    runs = make.inferences(make.plan("ab"), [[40, 0], [60, 0]], calls=[[2, 0], [3, 0]])
    first, second = summary(runs).layers
    assert (first.count, first.total_ns, first.flops) == (5, 100, 1000)
    assert (second.count, second.p50_ns) == (0, None)


def test_costs_follow_from_sizes():
    plan = make.symbolic_plan("ab")
    network = summary(make.inferences(plan, 10, 3, untimed=[0], facts={N: [1, 2, 9]}))
    assert [(row.flops, row.bytes) for row in network.layers] == [(4000, 132), (8000, 132)]
    assert summary(make.inferences(plan, 10)).layers[0].flops is None


def test_sampled_runs_stay_out_of_the_quantiles():
    layer_ns, marks = [[5000]] * 5 + [[1000]] * 45, {facts.SAMPLED: [1] * 5 + [0] * 45}
    runs = make.inferences(make.plan("a"), layer_ns, untimed=range(5, 50), facts=marks)
    assert summary(runs).p99_ns == pytest.approx(1000, rel=0.02)
    assert summary(runs.between(0, 5)).p50_ns == pytest.approx(5000, rel=0.02)


@given(st.lists(st.sampled_from("tuf"), min_size=1, max_size=12), st.integers(0, 12), st.booleans())
def test_totals_do_not_depend_on_the_batches(kinds, cut, repeats):
    rng, plan = np.random.default_rng(len(kinds)), make.symbolic_plan()
    runs = make.inferences(
        plan,
        rng.integers(0, 1000, (len(kinds), 3)),
        untimed=[i for i, kind in enumerate(kinds) if kind == "u"],
        errors={i: "Error" for i, kind in enumerate(kinds) if kind == "f"},
        facts={N: rng.integers(1, 9, len(kinds))},
        calls=rng.integers(1, 4, (len(kinds), 3)) if repeats else None,
    )
    whole, attribution = Attribution(plan).add(runs), Attribution(plan)
    parts = attribution.add(runs.between(0, cut)), attribution.add(runs.between(cut, 12))
    for name in ("time_ns", "calls", "measured", "flops", "bytes"):
        assert sum(getattr(part, name) for part in parts) == pytest.approx(getattr(whole, name))
    assert whole.time_ns.sum() == pytest.approx(whole.total_ns if "t" in kinds else 0)


def test_polynomials():
    batch, length = map(Polynomial.symbol, ("batch", "length"))
    size = 2 * (length + 4) * batch - batch * 8 - 1
    assert (str(size), size) == ("2*batch*length - 1", length * batch * 2 - 1)
    assert (length + 3) - length == 3
    assert (evaluate(size, {"batch": 2, "length": 5}), evaluate(size, {"batch": 2})) == (19, None)
