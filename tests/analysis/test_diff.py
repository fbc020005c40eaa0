from dataclasses import replace

import numpy as np
import pytest

from layertap.analysis.diff import diff
from layertap.errors import CaptureError
from layertap.pipe.model import Layer, Network
from layertap.pipe.model.facts import SAMPLED
from tests.support import batches
from tests.support.incidents import HEAVIEST, NAMES, USUAL_NS, history_of, in_turn, noisy

PLAN = batches.plan(NAMES)


def side(*parts):
    return {n.name: n.samples for n in history_of(in_turn(*parts)).snapshot().networks}


def fused(groups, **options):
    """A side whose rows cover the nodes, and take the times, that `groups` gives."""
    layers = tuple(Layer(i, nodes[0], "Conv", tuple(nodes)) for i, nodes in enumerate(groups))
    plan = batches.plan(network=Network(1, "net", layers, "hash"), **options)
    return side((plan, np.tile(list(groups.values()), (50, 1))))


def test_a_slower_layer_is_first_and_its_interval_holds_the_truth():
    later_ns = noisy(1)
    later_ns[:, HEAVIEST] *= 1.5
    answer = diff(side((PLAN, noisy(0))), side((PLAN, later_ns)))
    (finding,), (network,) = answer["findings"], answer["networks"]
    assert finding["layer"] == network["layers"][0]["name"] == NAMES[HEAVIEST]
    assert finding["delta_ns"] == pytest.approx(USUAL_NS[HEAVIEST] / 2, rel=0.2)
    assert network["sure_slowdown"] == pytest.approx(finding["delta_ns"] / USUAL_NS.sum(), rel=0.3)


def test_intervals_cover_the_truth_as_often_as_they_claim():
    random, plan = np.random.default_rng(0), batches.plan([f"{i}" for i in range(400)])
    before, after = (side((plan, random.normal(mean, 5000, (200, 400)))) for mean in (1e5, 1.02e5))
    intervals = np.array([x["interval_ns"] for x in diff(before, after)["networks"][0]["layers"]])
    assert 0.92 < np.mean((intervals[:, 0] <= 2000) & (intervals[:, 1] >= 2000)) < 0.995


def test_noise_alone_blames_nothing_and_seldom_trips_the_gate():
    answers = [
        diff(side((PLAN, noisy(n, 600))), side((PLAN, noisy(n + 50, 600)))) for n in range(20)
    ]
    assert [finding for answer in answers for finding in answer["findings"]] == []
    assert sum(answer["networks"][0]["sure_slowdown"] > 0.05 for answer in answers) <= 2


def test_an_even_slowdown_trips_the_gate_and_blames_no_layer():
    times_ns = np.random.default_rng(0).normal(USUAL_NS, USUAL_NS / 20, (2, 300, 16))
    answer = diff(side((PLAN, times_ns[0])), side((PLAN, times_ns[1] * 1.1)))
    assert answer["findings"] == []
    assert answer["networks"][0]["sure_slowdown"] == pytest.approx(0.1, abs=0.015)


def test_rows_match_by_their_nodes_across_fusions_and_backends():
    before = fused({"abc": 1000, "d": 2000, "e": 3000, "fg": 500, "x": 700})
    after = fused(
        {"a": 4000, "b": 300, "c": 200, "de": 5000, "fg": 500, "y": 900},
        rows={"a": {"backend": "CpuRef"}},
    )
    answer = diff(before, after)
    (network,) = answer["networks"]
    assert [("".join(sorted(x["sources"])), x["delta_ns"]) for x in network["layers"]] == [
        ("abc", 3500), ("y", 900), ("de", 0), ("fg", 0), ("x", -700),
    ]  # fmt: skip
    assert (network["added"], network["removed"]) == (["y"], ["x"])
    assert [(f["cause"], f["layer"], f["delta_ns"]) for f in answer["findings"]] == [
        ("backend_fallback", "a", 3500),
        ("model_changed", None, 200),
    ]


def test_a_model_that_is_wider_throughout_is_charged_with_the_whole_loss():
    wider = batches.plan(NAMES, rows={name: {"flops": 2000} for name in NAMES})
    before, after = side((PLAN, [USUAL_NS] * 50)), side((wider, [2 * USUAL_NS] * 50))
    (finding,) = diff(before, after)["findings"]
    assert (finding["cause"], finding["layer"]) == ("model_changed", None)
    assert finding["delta_ns"] == pytest.approx(USUAL_NS.sum(), rel=0.01)


def test_other_shapes_are_the_cause_unless_one_is_shared():
    long = (batches.plan(NAMES, PLAN.network, shape=(1, 64)), noisy(1, 200) * np.arange(4, 20))
    short = (PLAN, noisy(0, 200))
    (finding,) = diff(side(short), side(long))["findings"]
    assert (finding["cause"], finding["layer"]) == ("input_shape", None)
    assert diff(side(short, long), side(long, short))["findings"] == []


def test_networks_pair_by_name_unless_each_side_has_one():
    def named(*names):
        plans = [batches.plan(network=replace(PLAN.network, name=n, guid=ord(n))) for n in names]
        return side(*((plan, noisy(0, 20)) for plan in plans))

    assert [network["name"] for network in diff(named("a"), named("b"))["networks"]] == ["b"]
    answer = diff(named("a", "b"), named("b", "c"))
    assert (answer["removed_networks"], answer["added_networks"]) == (["a"], ["c"])
    with pytest.raises(CaptureError, match="no network is in both"):
        diff(named("a", "b"), named("c"))


def on(backend):
    return batches.plan(NAMES, rows={name: {"backend": backend} for name in NAMES})


def test_another_list_of_backends_is_one_finding_in_which_gains_count():
    before = side((PLAN, [USUAL_NS] * 50))
    (finding,) = diff(before, side((on("CpuRef"), [USUAL_NS * 9] * 50)))["findings"]
    assert (finding["cause"], finding["layer"]) == ("backend_fallback", NAMES[HEAVIEST])
    assert finding["delta_ns"] == pytest.approx(8 * USUAL_NS.sum(), rel=0.01)
    assert "and 15 other layers moved from CpuAcc to CpuRef" in finding["summary"]
    mostly_faster_ns = np.maximum(USUAL_NS / 10, 8000)
    assert diff(before, side((on("GpuAcc"), [mostly_faster_ns] * 50)))["findings"] == []


def test_a_network_compiled_whole_is_not_taken_for_its_first_layer():
    whole = Network(1, "net", (Layer(2, NAMES[0], "PreCompiled", tuple(NAMES)),), "hash")
    plan = batches.plan(network=whole, rows={NAMES[0]: {"backend": "OnnxRuntime"}})
    answer = diff(side((PLAN, [USUAL_NS] * 50)), side((plan, [[2 * USUAL_NS.sum()]] * 50)))
    assert "and 15 other layers moved" in answer["findings"][0]["summary"]
    assert answer["networks"][0]["layers"][0]["rows"] == [16, 1]


def test_a_move_that_costs_no_more_than_noise_is_no_finding():
    swings = np.repeat([1, 2, 1.4, 1, 1.8, 1.2, 2, 1, 1.6, 1.3], 6)[:, None]
    before, after = side((PLAN, USUAL_NS * swings)), side((on("GpuAcc"), USUAL_NS * swings * 1.1))
    answer = diff(before, after)
    assert (answer["findings"], answer["networks"][0]["sure_slowdown"]) == ([], 0)


def test_of_a_history_with_a_restart_the_last_build_is_compared():
    fast, slow = (PLAN, noisy(0, 200)), (on("CpuRef"), noisy(1, 40) * 9)
    answer = diff(side(fast), side(fast, slow))
    assert [finding["cause"] for finding in answer["findings"]] == ["backend_fallback"]
    assert answer["networks"][0]["replaced"] == [False, True]
    assert diff(side(fast), side(slow, fast))["findings"] == []


def test_a_larger_input_on_a_busier_machine_is_charged_once():
    cpu_ns = 8 * USUAL_NS.sum()
    long = batches.plan(NAMES, PLAN.network, shape=(1, 64))
    after = side((long, [16 * USUAL_NS] * 50, {"cpu_ns": cpu_ns}))
    costs = {
        f["cause"]: f["delta_ns"] for f in diff(side((PLAN, [USUAL_NS] * 50)), after)["findings"]
    }
    expected = {"cpu_contention": cpu_ns, "input_shape": 7 * USUAL_NS.sum()}
    assert costs == pytest.approx(expected, rel=0.01)


def test_the_input_is_no_cause_between_unrelated_models():
    other = batches.plan(["x", "y"], shape=(3, 224))
    answer = diff(side((PLAN, noisy(0, 50))), side((other, noisy(1, 50, np.array([1e6, 2e6])))))
    assert [finding["cause"] for finding in answer["findings"]] == ["model_changed"]


def test_a_hash_of_the_file_is_not_compared_with_one_of_the_weights():
    def causes(*hashes):
        plans = (batches.plan(network=replace(PLAN.network, weights_hash=x)) for x in hashes)
        answer = diff(*(side((plan, [USUAL_NS] * 50)) for plan in plans))
        return [finding["cause"] for finding in answer["findings"]]

    assert causes("file:a", "file:b") == ["model_changed"]
    assert causes("file:a", "b") == []


@pytest.mark.parametrize(("working", "trips"), [(1.1, False), (1.5, True)])
def test_the_gate_allows_for_the_caches_that_a_busy_neighbour_empties(working, trips):
    quiet = side((PLAN, [USUAL_NS] * 200, {"cpu_ns": USUAL_NS.sum()}))
    crowded = side((PLAN, [1.8 * working * USUAL_NS] * 200, {"cpu_ns": working * USUAL_NS.sum()}))
    answer = diff(quiet, crowded)
    assert "cpu_contention" in [finding["cause"] for finding in answer["findings"]]
    assert (answer["networks"][0]["sure_slowdown"] > 0.05) == trips


def test_a_taps_calls_are_scaled_to_the_shape_that_its_layers_are():
    def tapped(plan, times_ns):
        sampled = np.arange(len(times_ns)) % 8 == 0
        return plan, times_ns, {"untimed": np.flatnonzero(~sampled), "facts": {SAMPLED: sampled}}

    long = batches.plan(NAMES, PLAN.network, shape=(1, 64))
    before = side(tapped(PLAN, noisy(0, 400)))
    after = side(tapped(PLAN, noisy(1, 200)), tapped(long, 8 * noisy(2, 400)))
    (network,) = diff(before, after)["networks"]
    assert network["scaled_to"].endswith("1x8")
    for median_ns in network["before_ns"], network["after_ns"]:
        assert median_ns == pytest.approx(USUAL_NS.sum(), rel=0.2)
