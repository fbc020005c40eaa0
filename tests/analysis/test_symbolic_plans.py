"""explain and diff on plans over symbols, and on calls with time outside their layers."""

import numpy as np
import pytest

from layertap.analysis.diff import diff
from layertap.analysis.explain_json import explanation
from layertap.pipe.fixed_shapes import FixedShapes
from tests.support import batches
from tests.support.incidents import HEAVIEST, NAMES, history_of, noisy
from tests.support.whole_calls import at_lengths, with_parts

PLAN = batches.symbolic_plan(NAMES)
_random = np.random.default_rng(0)
MIX = _random.choice([16, 32, 128], 1200, p=(0.6, 0.3, 0.1))
HEAVIER = np.append(MIX[:600], _random.choice([16, 32, 128], 600, p=(0.1, 0.3, 0.6)))
OFTEN_NEW = np.where(_random.random(1200) < 0.5, 700, _random.permutation(1200) + 100)


def traffic(lengths, slower=1.0, planned=True):
    """Each length is planned on its first run, which takes far longer than the run."""
    times_ns = noisy(0, len(lengths)) / 16
    times_ns[len(lengths) // 2 :, HEAVIEST] *= slower
    planning_ns = np.zeros(len(lengths))
    planning_ns[np.unique(lengths, return_index=True)[1]] = 3e8
    runs = at_lengths(PLAN, lengths, times_ns)
    return batches.batch(with_parts(runs, 0, planning_ns, 0) if planned else runs)


def both_ways(batch):
    return [history_of([each]).snapshot() for each in (batch, FixedShapes().convert(batch))]


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize(
    ("lengths", "slower", "expected"),
    [
        (MIX, 1, []),
        (np.repeat([16, 128], 600), 1, [("input_shape", None)]),
        (HEAVIER, 1, [("input_shape", None)]),
        (MIX, 1.4, [("layer_slower", NAMES[HEAVIEST])]),
        (OFTEN_NEW, 1.4, [("layer_slower", NAMES[HEAVIEST])]),
        (np.append([700] * 600, OFTEN_NEW[:600]), 1, []),
        (np.arange(1, 500), 1, []),
    ],
    ids=["steady", "longer", "heavier", "slower", "slower among new", "new begin", "growing"],
)
def test_findings_are_those_of_a_plan_for_each_shape(lengths, slower, expected, planned):
    symbolic, fixed = (explanation(s) for s in both_ways(traffic(lengths, slower, planned)))
    found = [(f["cause"], f["layer"]) for f in symbolic["findings"]]
    begins_to_plan = planned and len(set(lengths[:600])) == 1 and len(set(lengths)) > 2
    assert found == [("replanning", None)] * begins_to_plan + expected
    assert (symbolic["findings"], symbolic["standing"]) == (fixed["findings"], fixed["standing"])


def test_diff_compares_a_shared_length_however_each_side_describes_it():
    before, after = both_ways(traffic(MIX)), both_ways(traffic(HEAVIER[600:]))
    sides = [[{"net": s.networks[0].samples} for s in side] for side in (before, after)]
    first, *others = (diff(old, new) for old in sides[0] for new in sides[1])
    assert [finding["cause"] for finding in first["findings"]] == ["input_shape"]
    assert first["networks"][0]["shapes"] == ["input 128x8"] * 2
    assert others == [first] * 3


def test_inputs_that_became_dearer_fail_the_gate_and_blame_neither_layer_nor_machine():
    runs = at_lengths(PLAN, [16] * 100, np.full(16, 1000))
    old, new = (history_of([batches.batch(with_parts(runs, ns))]) for ns in (0, 256_000))
    answer = diff(*({"net": side.snapshot().networks[0].samples} for side in (old, new)))
    assert [finding["cause"] for finding in answer["findings"]] == ["input_conversion"]
    assert answer["networks"][0]["sure_slowdown"] == 1


def test_an_outlier_that_was_planned_says_so():
    snapshot = history_of([traffic(np.repeat([16, 17], 50))]).snapshot()
    worst = explanation(snapshot)["networks"][0]["outliers"][0]
    assert (worst["inference"], worst["shape"], worst["sizes"]) == (50, "input 17x8", {"n": 17})
    assert (worst["held_up_in"], worst["held_up_in_part"]) == (None, "planning")
