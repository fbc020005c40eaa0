"""A quick, seeded pass over each fuzzing target. `python -m tests.fuzz` does the long one."""

import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused_with_our_own_error(name):
    target, chance = TARGETS[name], random.Random(0)
    seeds = target.seeds()
    assert seeds
    for _ in range(200):
        target.run(target.mutate(chance.choice(seeds), chance))
