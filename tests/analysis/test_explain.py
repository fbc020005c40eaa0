from dataclasses import replace

import numpy as np
import pytest

from layertap.analysis.explain import explain
from layertap.analysis.explain_json import explanation
from layertap.pipe.model import NOT_MEASURED, Fallback
from layertap.pipe.model.structure import ENQUEUE
from tests.support import batches
from tests.support.incidents import (
    HEAVIEST,
    MIDDLING,
    NAMES,
    USUAL_NS,
    blamed,
    findings_in,
    history_of,
    in_turn,
    noisy,
    preempted,
)

PLAN = batches.plan(NAMES)
SEEDS = range(5)
WINDOW = 2000 / 48


def reshaped(tokens):
    rows = {name: {"flops": 1000 * tokens} for name in NAMES}
    return batches.plan(NAMES, PLAN.network, shape=(1, tokens), rows=rows)


def causes(findings):
    return [finding.cause for finding in findings]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("column", [HEAVIEST, MIDDLING])
def test_a_layer_that_steps_up_is_found_with_its_onset(seed, column):
    times_ns = noisy(seed)
    times_ns[1013:, column] *= 1.3
    findings = findings_in((PLAN, times_ns))
    assert blamed(findings) == [NAMES[column]]
    assert (findings[0].cause, findings[0].backend) == ("layer_slower", "CpuAcc")
    assert findings[0].onset_inference == pytest.approx(1013, abs=WINDOW)
    assert findings[0].delta_ns == pytest.approx(0.3 * USUAL_NS[column], rel=0.3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_layer_that_creeps_is_found_with_about_its_onset(seed):
    times_ns = noisy(seed)
    times_ns[700:, MIDDLING] *= np.linspace(1, 1.8, 1300)
    (finding,) = [f for f in findings_in((PLAN, times_ns)) if f.layer]
    assert finding.layer == NAMES[MIDDLING]
    assert "gradually" in finding.summary
    assert finding.onset_inference == pytest.approx(700, abs=250)


def test_nothing_is_blamed_when_nothing_changed():
    assert [f for seed in range(40) for f in findings_in((PLAN, noisy(seed)))] == []


def test_two_layers_have_an_onset_each():
    times_ns = noisy(0)
    times_ns[600:, HEAVIEST] *= 1.5
    times_ns[1400:, MIDDLING] *= 2
    onsets = {f.layer: f.onset_inference for f in findings_in((PLAN, times_ns))}
    assert onsets == pytest.approx({NAMES[HEAVIEST]: 600, NAMES[MIDDLING]: 1400}, abs=5)


def test_two_neighbouring_layers_that_slow_together_are_both_named_and_nothing_else():
    times_ns = noisy(0, 400)
    times_ns[200:, [3, 4]] *= 8
    assert [finding.layer for finding in findings_in((PLAN, times_ns))] == ["layer3", "layer4"]


def test_a_slow_spell_that_is_over_has_an_end():
    times_ns = noisy(1)
    times_ns[700:1300, MIDDLING] *= 2
    (finding,) = findings_in((PLAN, times_ns))
    assert (finding.onset_inference, finding.ended_inference) == pytest.approx(
        (700, 1300), abs=WINDOW
    )


@pytest.mark.parametrize(("count", "layers"), [(30, 16), (400, 2), (400, 3)])
def test_short_runs_and_small_networks_are_enough(count, layers):
    times_ns = np.random.default_rng(0).normal(50_000, 1000, (count, layers))
    times_ns[count // 2 :, 1] *= 1.3
    (finding,) = findings_in((batches.plan(NAMES[:layers]), times_ns))
    assert (finding.layer, finding.onset_inference) == ("layer1", count // 2)


def test_warm_up_is_no_finding_and_hides_none():
    times_ns = noisy(2)
    times_ns[0] *= 300
    times_ns[:300, [HEAVIEST, MIDDLING]] *= np.linspace(4, 1, 300)[:, None]
    assert findings_in((PLAN, times_ns)) == []
    times_ns[1000:, MIDDLING] *= 1.3
    assert blamed(findings_in((PLAN, times_ns))) == [NAMES[MIDDLING]]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_slowdown_of_all_layers_is_blamed_on_none(seed):
    times_ns = noisy(seed)
    times_ns[1000:] *= np.random.default_rng(seed).uniform(1.6, 2.6, 16)
    assert causes(findings_in((PLAN, times_ns))) == ["cpu_contention"]


@pytest.mark.parametrize("has_cpu_time", [True, False])
@pytest.mark.parametrize(
    "usual_ns",
    [USUAL_NS / 20, USUAL_NS, np.append(USUAL_NS[1:], 2e7), np.append(USUAL_NS[1:] / 100, 2e7)],
    ids=["tiny", "small", "one layer spans slices", "one layer is nearly all"],
)
def test_a_busy_neighbour_is_blamed_on_no_layer(usual_ns, has_cpu_time):
    count = 40_000 if usual_ns.sum() < 1e5 else 1000
    times_ns = noisy(3, count, usual_ns)
    cpu_ns = times_ns.sum(axis=1) if has_cpu_time else NOT_MEASURED
    times_ns[count // 2 :] += preempted(times_ns[count // 2 :], 3)
    (finding,) = findings_in((PLAN, times_ns, {"cpu_ns": cpu_ns}))
    assert (finding.cause, finding.layer) == ("cpu_contention", None)
    assert finding.onset_inference == pytest.approx(count / 2, rel=0.1)
    assert finding.delta_ns == pytest.approx(usual_ns.sum(), rel=0.4)


def test_a_layer_that_sleeps_is_not_taken_for_contention():
    times_ns = noisy(4)
    cpu_ns = times_ns.sum(axis=1)
    times_ns[1000:, MIDDLING] += 1e6
    (finding,) = findings_in((PLAN, times_ns, {"cpu_ns": cpu_ns}))
    assert finding.layer == NAMES[MIDDLING]
    assert "the layer is waiting" in " ".join(finding.evidence)


def test_a_slower_layer_is_found_beside_a_busy_neighbour():
    times_ns = noisy(4)
    times_ns[1400:, HEAVIEST] *= 1.3
    cpu_ns = times_ns.sum(axis=1)
    times_ns[1000:] += preempted(times_ns[1000:], 4)
    findings = findings_in((PLAN, times_ns, {"cpu_ns": cpu_ns}))
    assert [f.layer for f in findings] == [None, NAMES[HEAVIEST]]


def test_a_layer_that_stalls_now_and_then_is_found():
    times_ns = noisy(5)
    times_ns[1000::10, MIDDLING] += 5e6
    (finding,) = findings_in((PLAN, times_ns))
    assert finding.layer == NAMES[MIDDLING]
    assert finding.delta_ns == pytest.approx(5e5, rel=0.2)


@pytest.mark.parametrize("later", [1000, 20])
def test_a_longer_input_is_blamed_on_no_layer(later):
    growth = np.where(np.arange(16) == MIDDLING, 64, 8)
    parts = (reshaped(16), noisy(0, 1000)), (reshaped(128), noisy(1, later) * growth)
    (finding,) = findings_in(*parts)
    assert (finding.cause, finding.layer, finding.onset_inference) == ("input_shape", None, 1000)
    assert "from 1x16 to 1x128" in finding.summary


def mixed(chances, times_ns):
    """One inference a part, its length drawn by its row of `chances`."""
    random, plans = np.random.default_rng(0), [reshaped(n) for n in (16, 32, 128)]
    picks = [random.choice(3, p=p) for p in chances]
    return [(plans[i], [row * (1, 2, 8)[i]]) for i, row in zip(picks, times_ns, strict=True)]


def test_mixed_shapes_hide_neither_a_heavier_mix_nor_a_slower_layer():
    steady, heavy, times_ns = [(0.6, 0.3, 0.1)] * 600, [(0.1, 0.3, 0.6)] * 600, noisy(0, 1200)
    assert findings_in(*mixed(steady * 2, times_ns)) == []
    assert causes(findings_in(*mixed(steady + heavy, times_ns))) == ["input_shape"]
    times_ns[600:, HEAVIEST] *= 1.3
    assert blamed(findings_in(*mixed(steady * 2, times_ns))) == [NAMES[HEAVIEST]]


DECLINED = {"backend": "CpuRef", "fallbacks": (Fallback("CpuAcc", "dilation 9"),)}


@pytest.mark.parametrize("new_processes", [False, True])
def test_a_fallback_has_both_backends_its_reason_and_its_cost(new_processes):
    later_ns = noisy(1, 500)
    later_ns[:, 3] += 2e6
    parts = (PLAN, noisy(0, 500)), (batches.plan(NAMES, rows={"layer3": DECLINED}), later_ns)
    (finding,) = findings_in(*parts, new_processes=new_processes)
    assert (finding.cause, finding.layer) == ("backend_fallback", "layer3")
    assert (finding.previous_backend, finding.backend) == ("CpuAcc", "CpuRef")
    assert (finding.reason, finding.onset_inference) == ("dilation 9", 500)
    assert finding.delta_ns == pytest.approx(2e6, rel=0.02)


def test_a_fallback_that_was_always_there_is_a_constant_cost():
    stream = in_turn((batches.plan(NAMES, rows={"layer3": DECLINED}), noisy(0)))
    answer = explanation(history_of(stream).snapshot())
    assert answer["findings"] == []
    (cost,) = (cost for cost in answer["standing"] if cost["cause"] == "backend_fallback")
    assert (cost["layer"], cost["reason"]) == ("layer3", "dilation 9")
    assert "dilation 9" in cost["advice"]


def test_waiting_for_the_lock_is_a_cause_of_its_own():
    wait_ns = np.where(np.arange(2000) >= 1200, np.random.default_rng(0).exponential(5e5, 2000), 0)
    (finding,) = findings_in((PLAN, noisy(0), {"wait_ns": wait_ns}))
    assert finding.cause == "lock_wait"
    assert finding.onset_inference == pytest.approx(1200, abs=WINDOW)
    assert finding.delta_ns == pytest.approx(5e5, rel=0.2)


def test_new_weights_are_a_finding_and_a_plain_restart_is_not():
    first, again = (PLAN, noisy(0, 500)), (batches.plan(NAMES), noisy(1, 500))
    assert findings_in(first, again, new_processes=True) == []
    retrained = batches.plan(network=replace(PLAN.network, weights_hash="other"))
    (finding,) = findings_in(first, (retrained, again[1]), new_processes=True)
    assert (finding.cause, finding.onset_inference) == ("model_changed", 500)


def test_more_arithmetic_with_the_same_weights_is_no_change_of_input():
    heavier, later_ns = batches.plan(NAMES, rows={NAMES[MIDDLING]: {"flops": 4000}}), noisy(1, 500)
    later_ns[:, MIDDLING] *= 4
    (finding,) = findings_in((PLAN, noisy(0, 500)), (heavier, later_ns))
    assert finding.layer == NAMES[MIDDLING]
    assert "4.0 times the arithmetic" in finding.evidence[0]


def test_a_new_version_is_the_cause_of_the_layer_that_it_slowed():
    later_ns = noisy(1, 500)
    later_ns[:, MIDDLING] *= 2
    stream = in_turn((PLAN, noisy(0, 500)), (PLAN, later_ns), new_processes=True)
    versioned = (
        replace(batch, process=replace(batch.process, versions=(("numba", version),)))
        for batch, version in zip(stream, ("0.61", "0.62"), strict=True)
    )
    (finding,) = explain(history_of(versioned).snapshot().networks[0])
    assert (finding.cause, finding.advice) == ("config_changed", "Set numba back to 0.61.")
    assert "numba from 0.61 to 0.62" in finding.summary
    assert NAMES[MIDDLING] in finding.evidence[-1]


def test_each_worker_of_a_pool_is_judged_by_its_own_past():
    def worker(pid, factor):
        times_ns = noisy(pid, 1000)
        times_ns[:, HEAVIEST] *= 1 + pid  # another kind of host
        times_ns[500:, MIDDLING] *= factor
        return batches.batch(batches.inferences(PLAN, times_ns), process=batches.process(pid))

    history = history_of([worker(0, 1), worker(1, 1.6), worker(2, 1)])
    (finding,) = explain(history.snapshot().networks[0])
    assert finding.layer == NAMES[MIDDLING]
    assert "1 of 3" in finding.evidence[-1]


def test_a_device_that_works_while_the_thread_sleeps_is_no_contention():
    plan = batches.plan(NAMES, rows={name: {"device": "gpu"} for name in NAMES})
    times_ns = noisy(0)
    times_ns[1000:, HEAVIEST] *= 3
    columns = {"cpu_ns": 20_000, "untimed": [i for i in range(2000) if i % 16]}
    answer = explanation(history_of(in_turn((plan, times_ns, columns))).snapshot())
    assert [f["layer"] for f in answer["findings"]] == [NAMES[HEAVIEST]]
    assert answer["standing"] == []


@pytest.mark.parametrize(("device", "count"), [(None, 1), (ENQUEUE, 0)])
def test_no_layer_is_blamed_by_enqueue_times(device, count):
    times_ns = noisy(0)
    times_ns[1000:, HEAVIEST] *= 2
    plan = batches.plan(NAMES, rows={NAMES[0]: {"device": device}})
    assert len(blamed(findings_in((plan, times_ns)))) == count


@pytest.mark.parametrize(
    ("names", "follows", "expected"),
    [(NAMES, True, [NAMES[HEAVIEST]]), (NAMES, False, []), ([*"abcdefgh", *NAMES[8:]], True, [])],
    ids=["took over", "side by side", "another model"],
)
def test_a_network_is_compared_with_the_version_that_it_took_over_from(names, follows, expected):
    later_ns = noisy(1, 500)
    later_ns[:, HEAVIEST] *= 2
    second = batches.plan(network=replace(batches.plan(names).network, name="v2"))
    parts = (PLAN, noisy(0, 500)), (second, later_ns)
    stream = in_turn(*parts) if follows else (x for part in parts for x in in_turn(part))
    findings = explanation(history_of(stream).snapshot())["findings"]
    assert [(f["network"], f["layer"]) for f in findings] == [("v2", x) for x in expected]
