"""Sizes, facts and repeated rows in a history."""

import gc
import json
import weakref
from dataclasses import replace

import numpy as np
import pytest

from layertap.analysis.diff import diff
from layertap.analysis.history import samples_json
from layertap.analysis.history.setups import Row
from layertap.analysis.history.sink import History
from layertap.analysis.top import Activity
from layertap.pipe.model import NOT_MEASURED, Fact, Network, Workload
from layertap.pipe.model.facts import GC, SAMPLED, WAIT, size_fact
from layertap.pipe.statistics import Statistics
from tests.support import batches
from tests.support.incidents import NAMES, history_of
from tests.support.outside import ROOT
from tests.support.whole_calls import at_lengths, nested, with_parts

NEW = Fact("cache_misses", "{miss}")


def samples_of(*stream):
    return history_of(stream).snapshot().networks[0].samples


def through_json(samples):
    return samples_json.from_json(json.loads(json.dumps(samples_json.to_json(samples))))


@pytest.mark.parametrize("trip", [lambda samples: samples, through_json], ids=["local", "JSON"])
def test_a_sample_has_its_sizes_facts_calls_costs_and_source(trip):
    plan = nested(batches.symbolic_plan("ab"))
    plan = replace(plan, network=replace(plan.network, settings=(("threads", "2"),)))
    settings = ("threads", "8"), ("quota", "4")
    process = replace(batches.process(), service="shop", settings=settings, versions=(("x", "1"),))
    facts = {NEW: [7, NOT_MEASURED, 9], SAMPLED: [1, 0, 1]}
    runs = at_lengths(plan, [3, 5, 3], [10, 20], calls=[[1, 2], [1, 0], [1, 4]], facts=facts)
    samples = trip(samples_of(batches.batch(runs, process=process)))

    (setup,) = samples.setups.values()
    assert [(row.module, row.parent) for row in setup.rows] == [("model.a", None), ("model.b", "a")]
    assert samples.fact(size_fact("n")).tolist() == [3, 5, 3]
    assert samples.fact(NEW).tolist() == [7, NOT_MEASURED, 9]
    assert (samples.mean(NEW), samples.fact(GC).tolist()) == (8, [NOT_MEASURED] * 3)
    assert samples.slowed_by_sampling().tolist() == [True, False, True]
    assert samples.layer_calls().tolist() == [[1, 2], [1, 0], [1, 4]]
    assert samples[1:].layer_flops().tolist() == [[5000, 10_000], [3000, 6000]]
    assert samples[1:].layer_bytes().tolist() == [[164, 164], [100, 100]]
    assert samples.shape_at(1).input_shapes == (("input", (5, 8)),)
    assert [row.flops for row in samples.shape.rows()] == [3000, 6000]
    source = samples.source_at(0)
    assert (source.process, source.settings) == (process, {"threads": "2", "quota": "4"})


def test_totals_are_exact_between_samples_even_of_a_fact_that_comes_late():
    plans, random = [batches.symbolic_plan("ab")], np.random.default_rng(0)
    plans.append(batches.plan(network=plans[0].network))
    values, stream = np.full(60_000, NOT_MEASURED), []
    values[20_000::3] = random.integers(0, 1000, len(values[20_000::3]))
    for first in range(0, 60_000, 2000):
        facts = {NEW: values[first : first + 2000]} if first >= 20_000 else {}
        columns = {"first": first, "start_ns": first * 10**6, "facts": facts, "untimed": [0, 7]}
        plan = plans[first // 2000 % 2]
        stream.append(batches.batch(at_lengths(plan, [4] * 2000, [1, 1], **columns)))
    samples = samples_of(*stream)
    positions = samples.column("position")
    assert len(samples) < 15_000
    assert (samples.fact(NEW) == values[positions]).all()
    assert (samples.total(NEW).cumsum() == values.clip(0).cumsum()[positions]).all()
    assert (samples.measured(NEW).cumsum() == (values >= 0).cumsum()[positions]).all()


@pytest.mark.parametrize("sink", [History, Activity])
def test_a_new_length_costs_no_object_for_each_row(sink):
    def count():
        gc.collect()
        return sum(type(item) in (Row, Workload) for item in gc.get_objects())

    plan, sink = batches.symbolic_plan(NAMES), sink()
    assert sink.symbolic_plans
    counts, answers = [], []
    for first in (1, 501):
        for n in range(first, first + 500):
            sink.write(batches.batch(at_lengths(plan, [n], np.ones(16), first=n)))
        answers.append(sink.snapshot() if isinstance(sink, History) else sink.read())
        counts.append(count())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("planning", [None, [0] * 4 + [900] * 4])
def test_a_new_length_is_no_warm_up(planning):
    runs = at_lengths(batches.symbolic_plan("a"), [1, 1, 1, 1, 2, 2, 3, 1], 10)
    samples = samples_of(batches.batch(with_parts(runs, planning=planning)))
    assert np.flatnonzero(samples.column("warm_up")).tolist() == [0, 1, 2]


class Watched(Network):
    """A network that can be referred to weakly."""


@pytest.mark.parametrize("sink", [History, Activity, Statistics])
@pytest.mark.parametrize("ending", ["retired", "unloaded", "last"])
def test_a_plan_that_has_ended_is_let_go(sink, ending):
    plan, sink = batches.plan(network=Watched(1, "net", batches.plan().network.layers)), sink()
    alive = weakref.ref(plan.network)
    sink.write(batches.batch(batches.inferences(plan, 5)))
    ends = {"retired": (plan,), "unloaded": (plan.network,), "last": True}
    sink.write(batches.batch(**{ending: ends[ending]}))
    del plan, ends
    assert alive() is None


def test_diff_reads_the_first_form_of_a_collectors_samples():
    sent = json.loads((ROOT / "tests/analysis/recordings/first-form-profile.json").read_text())
    old = samples_json.from_json(sent["samples"]["net"])
    assert (old.mean(WAIT), set(old.cpu_ns()), old.shape.shape_text) == (500, {59_000}, "input 1x8")
    runs = with_parts(batches.inferences(batches.plan(), [10_000, 40_000, 30_000], 24), inputs=900)
    answer = diff({"net": old}, {"net": samples_of(batches.batch(runs))})
    assert [finding["layer"] for finding in answer["findings"]] == ["relu"]
    assert answer["networks"][0]["delta_ns"] == 20_000  # that side's calls had no inputs in them
