"""`read_merged` against the ordinary reader."""

from collections import Counter
from dataclasses import fields

import numpy as np
import pytest

from layertap.pipe import read_capture
from layertap.pipe.capture.reader import read_merged
from layertap.pipe.model import Fact
from layertap.pipe.model.inferences import calls_of, concatenate
from tests.support import batches
from tests.support.incidents import recorded

FACTS = Fact("small"), Fact("large")


def trickle(count=1200):
    """Small batches of two processes and two plans each, with every kind of column now and then."""
    random, plans, firsts = (
        np.random.default_rng(0),
        [batches.plan(), batches.plan("ab")],
        Counter(),
    )

    def block(plan, pid):
        size, rows = random.choice([1, 1, 2]), len(plan.workloads)
        extras = [
            {"untimed": range(size)},
            {"untimed": [0]} if random.random() < 0.1 else {},
            {"calls": random.integers(0, 3, (size, rows))},
            {"parents": {0: (int(random.integers(1, 99)), 8, 1)}},
            {"facts": {FACTS[0]: random.integers(-1, 3, size), FACTS[1]: 1 << 40}},
            {"errors": {0: "ValueError"}} if random.random() < 0.1 else {},
        ][random.integers(6)]
        first, times_ns = firsts[pid, plan.guid], random.integers(1000, 9000, (size, rows))
        firsts[pid, plan.guid] += size
        runs = batches.inferences(plan, times_ns, first=first, start_ns=10**9 * first, **extras)
        runs.layer_start_ns[:, -1] += (runs.layer_ns[:, -1] > 0) * random.choice([0, 70])
        return runs

    for number in range(count):
        pid = 100 + number % 2
        blocks = [block(plan, pid) for plan in plans if random.random() < 0.7]
        lost = {"ring": 1} if number % 400 == 399 else {}
        own = {"process": batches.process(pid), "telemetry_cpu_ns": number, "dropped": lost}
        yield batches.batch(*blocks, announce=False, **own)


def contents(stream):
    blocks, totals = {}, Counter()
    for batch in stream:
        totals.update({"cpu": batch.telemetry_cpu_ns or 0, **batch.dropped})
        for runs in batch.inferences:
            blocks.setdefault((batch.process.pid, runs.plan.guid), []).append(runs)
    found = {"totals": totals}
    for key, runs in zip(blocks, map(concatenate, blocks.values()), strict=True):
        values = [
            getattr(runs, field.name) for field in fields(runs) if field.name != "layer_calls"
        ]
        arrays = [x for x in values if isinstance(x, np.ndarray)]
        arrays += calls_of(runs), *map(runs.fact, FACTS)
        found[key] = runs.errors, [array.tolist() for array in arrays]
    return found


@pytest.mark.parametrize("damaged", [False, True])
def test_merged_batches_hold_what_the_small_ones_did(tmp_path, damaged):
    path = recorded(tmp_path / "run.ltap", trickle())
    if damaged:
        data = path.read_bytes()
        path.write_bytes(data[:90_000] + bytes(500) + data[90_500:-300])
    plain, merged = list(read_capture(path, symbolic_plans=True)), list(read_merged(path))
    assert contents(merged) == contents(plain)
    assert len(merged) < len(plain) / 2
    assert bool(contents(merged)["totals"]["damaged"]) == damaged
