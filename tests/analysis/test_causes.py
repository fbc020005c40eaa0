"""Each cause that rests on facts: its evidence, its cost, and what it must not be taken for."""

import re
from dataclasses import replace

import numpy as np
import pytest

from layertap.analysis.diff import diff
from layertap.analysis.explain import explain
from layertap.analysis.explain_json import explanation
from layertap.pipe.model import facts
from tests.support import batches
from tests.support.incidents import (
    HEAVIEST,
    MIDDLING,
    NAMES,
    USUAL_NS,
    findings_in,
    history_of,
    preempted,
)

COUNT, ONSET = 1200, 700
LATER = np.arange(COUNT) >= ONSET
CALL_NS = USUAL_NS.sum()
MEASURED = (
    facts.INPUTS, facts.PLANNING, facts.RESUME, facts.GC, facts.RUN_QUEUE, facts.THROTTLED,
    facts.STEAL, facts.MINOR_FAULTS, facts.MAJOR_FAULTS, facts.ABNORMAL_VALUES,
)  # fmt: skip
THROTTLED = facts.GPU_THERMAL_THROTTLED, facts.GPU_POWER_THROTTLED


class Run:
    """A process on a quiet machine, with every fact measured. Tests add their faults to it."""

    def __init__(self, lengths=16, seed=0):
        self.lengths = np.broadcast_to(lengths, COUNT)
        noise = np.random.default_rng(seed).lognormal(0, 0.04, (COUNT, 16))
        self.layer_ns = USUAL_NS * noise * (self.lengths[:, None] / 16) ** np.linspace(0.5, 1.5, 16)
        self.facts = {fact: np.zeros(COUNT) for fact in MEASURED} | {facts.ALLOWED_CPUS: 4}
        self.off_cpu_ns, self.outside_ns = np.zeros(COUNT), np.zeros(COUNT)
        self.settings, self.device = {"threads": "1"}, None

    def stall(self, ns, *measured_as):
        """Keep the thread off the processor for [calls, layers] of time."""
        self.layer_ns += ns
        self.off_cpu_ns += ns.sum(axis=1)
        for fact in measured_as:
            self.facts[fact] += ns.sum(axis=1)
        return self

    def outside(self, ns, *measured_as):
        """Spend time in no layer."""
        self.outside_ns += ns
        self.off_cpu_ns += ns * (facts.RESUME in measured_as)
        for fact in measured_as:
            self.facts[fact] += ns
        return self

    def batch(self, pid=100):
        plan, given = batches.symbolic_plan(NAMES), {facts.size_fact("n"): self.lengths}
        plan = replace(
            plan, workloads=tuple(replace(x, device=self.device) for x in plan.workloads)
        )
        start_ns, gap_ns = pid * 10**12, int(self.outside_ns.max()) + 1
        runs = batches.inferences(
            plan, self.layer_ns, facts=self.facts | given, start_ns=start_ns, gap_ns=gap_ns
        )
        runs.end_ns[:] += self.outside_ns.astype(int)
        runs.cpu_ns[:] = runs.duration_ns - self.off_cpu_ns
        process = replace(batches.process(pid), settings=tuple(self.settings.items()))
        return batches.batch(runs, process=process)


def found(*runs):
    history = history_of(run.batch(100 + n) for n, run in enumerate(runs))
    findings = sorted(explain(history.snapshot().networks[0]), key=lambda f: -f.delta_ns)
    assert all(finding.advice and finding.evidence for finding in findings)
    return findings


def said(*runs):
    return [":".join(filter(None, (f.cause, f.kind, f.layer))) for f in found(*runs)]


def answer_to(run):
    return explanation(history_of([run.batch()]).snapshot())


def slices(run):
    return preempted(run.layer_ns, 0) * LATER[:, None]


SHAPES = {
    "fixed": 16,
    "random": np.random.default_rng(0).integers(4, 64, COUNT),
    "growing": 16 + np.arange(COUNT) // 8,
}
any_shapes = pytest.mark.parametrize("lengths", SHAPES.values(), ids=SHAPES)


@any_shapes
def test_one_slower_layer_is_named_and_all_slower_are_not(lengths):
    one, every = Run(lengths), Run(lengths)
    assert said(one) == []
    one.layer_ns[LATER, MIDDLING] *= 1.3
    every.layer_ns[LATER] *= 3
    assert said(one) == [f"layer_slower:computing:{NAMES[MIDDLING]}"]
    (finding,) = found(every)
    assert (finding.cause, finding.onset_inference) == ("unexplained", pytest.approx(ONSET, abs=25))
    assert "garbage collection" in finding.evidence[1] and "any one layer" in finding.evidence[1]


@any_shapes
@pytest.mark.parametrize(
    ("kind", "measured_as"),
    [
        ("neighbour", [facts.RUN_QUEUE]),
        ("quota", [facts.RUN_QUEUE, facts.THROTTLED]),
        ("steal", [facts.STEAL]),
    ],
)
def test_contention_has_the_kind_that_was_measured(lengths, kind, measured_as):
    run = Run(lengths)
    assert said(run.stall(slices(run), *measured_as)) == [f"cpu_contention:{kind}"]


def test_a_busy_python_thread_on_the_same_core_is_no_neighbour():
    run = Run()
    run.facts[facts.VOLUNTARY_SWITCHES] = LATER
    assert said(run.stall(slices(run), facts.RUN_QUEUE)) == ["cpu_contention:gil"]


def test_a_quota_that_stops_one_call_in_a_hundred_is_found():
    stalls = np.zeros((COUNT, 16))
    stalls[np.arange(ONSET, COUNT, 70), np.arange(8)] = 6e7
    assert said(Run().stall(stalls, facts.RUN_QUEUE, facts.THROTTLED)) == ["cpu_contention:quota"]


def test_a_smaller_affinity_mask_is_charged_with_the_slower_layers():
    run = Run()
    run.settings["threads"], run.facts[facts.ALLOWED_CPUS] = "4", np.where(LATER, 2, 4)
    run.layer_ns[LATER] *= np.where(USUAL_NS > 50_000, 2, 1)
    assert said(run) == ["cpu_contention:affinity"]


@any_shapes
@pytest.mark.parametrize(
    ("answer", "measured_as"),
    [
        ("cpu_contention:gil", [facts.RESUME]),
        ("gc_pause", [facts.RESUME, facts.GC]),
        ("replanning", [facts.PLANNING]),
        ("input_conversion", [facts.INPUTS]),
    ],
)
def test_time_outside_layers_has_its_cause_and_the_cold_caches_too(lengths, answer, measured_as):
    run = Run(lengths).outside(5e6 * LATER, *measured_as)
    run.layer_ns[LATER, 0] += 20_000
    assert said(run) == [answer]
    assert found(run)[0].delta_ns == pytest.approx(5e6, rel=0.1)


def test_a_rise_in_the_tail_alone_is_a_finding():
    rare_ns = 4 * CALL_NS * (LATER & (np.arange(COUNT) % 50 == 0))
    (finding,) = found(Run().outside(rare_ns, facts.GC, facts.RESUME))
    assert finding.cause == "gc_pause" and "The p99 went from" in finding.evidence[-1]
    (finding,) = found(Run().outside(rare_ns))
    assert finding.cause == "unexplained" and "Slow calls" in finding.summary


def test_a_layer_that_is_slower_in_a_third_of_the_calls_is_named():
    run = Run()
    run.layer_ns[ONSET::3, HEAVIEST] *= 3
    (finding,) = found(run)
    assert (finding.layer, "in some inferences" in finding.summary) == (NAMES[HEAVIEST], True)


@pytest.mark.parametrize("factor", [1, 8])
def test_a_generation_that_is_sampled_early_and_late_shows_a_much_slower_layer(factor):
    fixed, growing, past = batches.plan(NAMES), batches.symbolic_plan(NAMES), 16 + np.arange(COUNT)
    plan = replace(growing, workloads=growing.workloads[:4] + fixed.workloads[4:])
    times_ns = Run().layer_ns
    times_ns[:, :4] *= past[:, None] / 200
    times_ns[LATER, 8] *= factor
    untimed = np.setdiff1d(range(COUNT), [*range(0, 60, 4), *range(ONSET + 20, ONSET + 80, 5)])
    runs = batches.inferences(plan, times_ns, facts={facts.size_fact("n"): past}, untimed=untimed)
    findings = explain(history_of([batches.batch(runs)]).snapshot().networks[0])
    assert [finding.layer for finding in findings] == ["layer8"] * (factor > 1)


def test_a_layer_that_waits_is_neither_contention_nor_the_fault_of_the_next():
    run = Run().stall(np.outer(LATER, np.arange(16) == 3) * 2e6)
    run.layer_ns[LATER, 4:6] += 10_000
    assert said(run) == ["layer_slower:waiting:layer3"]


@pytest.mark.parametrize(
    ("answer", "fact", "count"),
    [
        ("memory_pressure:minor", facts.MINOR_FAULTS, 200),
        ("memory_pressure:major", facts.MAJOR_FAULTS, 1),
        ("input_values", facts.ABNORMAL_VALUES, 1),
    ],
)
def test_a_layer_is_not_blamed_for_what_was_done_to_it(answer, fact, count):
    run = Run()
    run.facts[fact] = count * LATER
    assert said(run) == []
    run.layer_ns[LATER, HEAVIEST] += CALL_NS
    assert said(run) == [answer]
    assert NAMES[HEAVIEST] in found(run)[0].evidence[-1]


def on_a_gpu(later_mhz, flag, factor):
    run = Run()
    run.device, run.facts[facts.GPU_CLOCK] = "H100", np.where(LATER, later_mhz, 1980) * 10**6
    run.facts |= {x: LATER * (x is flag) for x in THROTTLED}
    run.layer_ns[LATER] *= factor
    return run


@pytest.mark.parametrize(("kind", "flag"), [("thermal", THROTTLED[0]), ("power", THROTTLED[1])])
def test_a_throttled_gpu_is_named_with_its_clock(kind, flag):
    run = on_a_gpu(1320, flag, np.where(np.arange(16) == HEAVIEST, 1.5, 1.2))
    assert said(run) == [f"gpu_throttled:{kind}"]
    assert "from 1,980 to 1,320 MHz" in found(run)[0].summary


def test_a_gpus_clock_is_not_blamed_for_what_it_cannot_have_done():
    assert said(on_a_gpu(1320, THROTTLED[0], 1)) == []
    assert said(on_a_gpu(1900, THROTTLED[0], 2)) == ["unexplained"]
    assert said(on_a_gpu(345, None, 2)) == ["unexplained"]  # it idles when the clock is read
    on_the_processor = on_a_gpu(990, THROTTLED[0], 2)
    on_the_processor.device = None
    assert said(on_the_processor) == ["unexplained"]


@pytest.mark.parametrize("is_ours", [False, True])
def test_another_user_of_the_gpus_memory_is_a_clue(is_ours):
    run = on_a_gpu(1980, None, 2)
    run.facts[facts.GPU_FREE_MEMORY] = (70 - 3 * LATER) << 30
    run.facts[facts.GPU_MEMORY] = (1 + 3 * LATER * is_ours) << 30
    (finding,) = found(run)
    assert ("has taken 3.0 GiB more" in " ".join(finding.evidence)) != is_ours


def test_a_layer_is_not_blamed_for_the_fresh_memory_of_new_plans():
    run = Run().outside(5e6 * LATER, facts.PLANNING)
    run.facts[facts.MINOR_FAULTS] = 200 * LATER
    run.layer_ns[LATER, 0] += 400_000
    assert said(run) == ["replanning", "memory_pressure:minor"]


def test_two_causes_split_the_slowdown_between_them():
    run = Run(np.where(LATER, 32, 16)).outside(CALL_NS * LATER, facts.GC, facts.RESUME)
    costs = {finding.cause: finding.delta_ns for finding in found(run)}
    more_ns = run.layer_ns[LATER].sum(axis=1).mean() - CALL_NS
    assert costs == pytest.approx({"input_shape": more_ns, "gc_pause": CALL_NS}, rel=0.1)


def test_a_setting_is_a_cause_only_if_the_restart_is_slower():
    old, new = Run(), Run(seed=1)
    old.settings["threads"] = "4"
    assert said(old, new) == []
    new.layer_ns *= 1.3
    (finding,) = found(old, new)
    assert (finding.cause, finding.onset_inference) == ("config_changed", COUNT)
    assert "threads from 4 to 1" in finding.summary


def test_other_weights_are_named_by_their_layers():
    def plan(*hashes):
        network = batches.plan("ab").network
        layers = (replace(x, weights_hash=h) for x, h in zip(network.layers, hashes, strict=True))
        return batches.plan(network=replace(network, layers=(*layers,), weights_hash=hashes[1]))

    stream = (
        batches.batch(batches.inferences(plan("1", second), 1000, 50, start_ns=n * 10**9))
        for n, second in enumerate("23")
    )
    (finding,) = explain(history_of(stream).snapshot().networks[0])
    assert finding.summary.endswith("1 layer with other weights (b).")


def test_finding_nothing_comes_with_limits_that_hold():
    (network,) = answer_to(Run())["networks"]
    limits, run = network["sensitivity"], Run()
    assert f"more than {limits['layer']:.0%}" in limits["summary"] and limits["layer"] < 0.3
    run.layer_ns[LATER, MIDDLING] *= 1.03 + limits["layer"]
    assert [finding.layer for finding in found(run)] == [NAMES[MIDDLING]]
    run = Run()
    run.layer_ns[LATER] *= 1.03 + limits["network"]
    assert said(run) == ["unexplained"]


def test_with_no_regression_it_says_where_most_could_be_won():
    run = Run().outside(np.full(COUNT, CALL_NS), facts.INPUTS)
    run.settings |= {"threads": "8", "quota": "2"}
    answer = answer_to(run)
    advice = {cost["kind"] or cost["cause"]: cost["advice"] for cost in answer["standing"]}
    assert answer["findings"] == []
    assert advice.keys() == {"input_conversion", "quota", "below_roofline"}
    assert "Set threads to 2" in advice["quota"]


@pytest.mark.parametrize(
    ("size", "times_ns", "expected"),
    [
        (10**5, [10**6], ["odd"]),
        (4, [10**6], []),  # a scalar, whose time is the cost of any call
        (10**5, [10**4] * 9 + [10**7], []),  # it only met with stalls
    ],
)
def test_a_layer_is_below_the_roofline_only_if_its_work_should_decide_its_time(
    size, times_ns, expected
):
    plan = batches.plan(["fast", "odd"], rows={"fast": {"bytes": 10**7}, "odd": {"bytes": size}})
    rows = tuple(replace(row, flops=0) for row in plan.workloads)
    layer_ns = np.column_stack([np.full(100, 10**6), np.resize(times_ns, 100)])
    runs = batches.inferences(replace(plan, workloads=rows), layer_ns)
    answer = explanation(history_of([batches.batch(runs)]).snapshot())
    assert [cost["layer"] for cost in answer["standing"]] == expected


def test_one_cold_run_gets_no_advice_on_its_layers():
    runs = batches.inferences(batches.plan(NAMES), USUAL_NS)
    assert explanation(history_of([batches.batch(runs)]).snapshot())["standing"] == []


def test_diff_sees_inputs_that_grew_late_in_the_second_run():
    lengths = np.random.default_rng(0).integers(8, 24, COUNT)
    grown = np.where(np.arange(COUNT) < COUNT * 5 // 8, lengths, lengths * 3)
    before, after = (
        {"net": history_of([Run(x).batch()]).snapshot().networks[0].calls} for x in (lengths, grown)
    )
    assert [finding["cause"] for finding in diff(before, after)["findings"]] == ["input_shape"]
    assert diff(before, before)["findings"] == []


def test_a_model_with_no_layer_in_common_is_another_model_whatever_else_changed():
    def side(names, layer_ns, threads):
        process = replace(batches.process(), settings=(("threads", threads),))
        runs = batches.inferences(batches.plan(names), layer_ns, 100)
        return {
            "net": history_of([batches.batch(runs, process=process)]).snapshot().networks[0].calls
        }

    findings = diff(side("ab", 1000, "1"), side("xy", 3000, "2"))["findings"]
    assert [(x["cause"], x["delta_ns"]) for x in findings] == [("model_changed", 4000)]


def test_a_layer_that_has_only_a_number_is_named_with_its_operator():
    times_ns = Run().layer_ns
    times_ns[LATER, 4] *= 26
    (finding,) = findings_in((batches.plan(list(map(str, range(16)))), times_ns))
    assert re.match(r"The layer 4 \(Conv\) on CpuAcc became 2\d times as slow", finding.summary)


def test_an_untimed_outlier_is_set_beside_the_calls_that_sampling_did_not_slow():
    sampled = np.arange(200) % 20 == 5
    layer_ns = np.where(sampled, 5000, 1000)[:, None] * [1, 1]
    layer_ns[110] *= 3
    untimed, given = np.flatnonzero(~sampled), {facts.SAMPLED: sampled}
    runs = batches.inferences(batches.plan("ab"), layer_ns, untimed=untimed, facts=given)
    (network,) = explanation(history_of([batches.batch(runs)]).snapshot())["networks"]
    assert [(x["inference"], x["usual_ns"]) for x in network["outliers"]] == [(110, 2000)]
