"""Learning a tree from tuning results, and using it."""

import dataclasses
import random

import pytest

from layertap.errors import ConfigurationError
from layertap.runtime.backends.gpu_acc.options import TuningLevel
from layertap.runtime.backends.gpu_acc.tiles import Config, Problem, Tile
from layertap.runtime.backends.gpu_acc.tuning.candidates import by_rule
from layertap.runtime.backends.gpu_acc.tuning.heuristics import Heuristics
from layertap.runtime.backends.gpu_acc.tuning.learning import learn
from layertap.runtime.backends.gpu_acc.tuning.tuning_file import TuningResult
from tests.support.opencl import gpu_runtime, need_device

LARGE, SMALL = Config(Tile(64, 64, 16, 8, 4)), Config(Tile(16, 16, 16, 4, 4))
SPLIT = Config(SMALL.tile, 4)


def problems(seed, count):
    rng = random.Random(seed)
    return [Problem(*(4 << rng.randrange(11) for _ in "mnk"), 1, 1, 1, 0, 0) for _ in range(count)]


def truly_best(problem):
    return LARGE if problem.m * problem.n > 1 << 16 else SPLIT if problem.k > 512 else SMALL


def test_the_tree_finds_a_rule_in_noisy_times_and_survives_its_file(tmp_path):
    rng = random.Random(0)

    def result(problem):
        times = {
            config.with_capped_splits(problem): rng.randrange(95, 105)
            * (2 - (config == truly_best(problem)))
            for config in (SPLIT, LARGE, SMALL)
        }
        return TuningResult(TuningLevel.NORMAL, times)

    learned = learn("card", {problem: result(problem) for problem in problems(1, 400)})
    unseen = problems(2, 200)
    assert [learned.choose(x) for x in unseen] == [truly_best(x) for x in unseen]
    learned.save(tmp_path / "h.json")
    assert Heuristics.load(tmp_path / "h.json") == learned


def test_a_file_is_used_where_its_choice_fits_the_device(tmp_path):
    device, (problem,) = need_device(), problems(0, 1)
    too_many_items = Config(Tile(256, 256, 16, 4, 4))
    for leaf, expected in ((SMALL, SMALL), (too_many_items, by_rule(problem, device))):
        Heuristics("another card", {"float32": leaf}).save(tmp_path / "h.json")
        with gpu_runtime(heuristics_file=tmp_path / "h.json") as runtime:
            assert runtime.device_spec.backend("GpuAcc").context.tuner.guess(problem) == expected


def test_the_shipped_tree_serves_the_h100():
    facts = {"local_bytes": 48 << 10, "largest_group": 1024, "ampere": True}
    card = dataclasses.replace(need_device(), name="NVIDIA H100 PCIe", **facts)
    shipped = Heuristics.shipped(card)
    assert all(shipped.choose(problem).suits(problem, card) for problem in problems(3, 200))
    assert Heuristics.shipped(dataclasses.replace(card, name="Mali-G78")) is None


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match=r"absent\.json cannot be used: No such file"):
        Heuristics.load(tmp_path / "absent.json")
