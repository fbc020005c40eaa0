"""Where rows and parts are placed, for any tree of rows and any measured times."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from layertap.exporters.timeline import INFERENCE, RowTree, Timeline
from layertap.pipe.model.facts import INPUTS, RESUME
from tests.support.batches import inferences, plan, tree_plan


@given(st.data(), st.integers(0, 8))
def test_a_parent_holds_its_descendants_one_after_another(data, count):
    def numbers(most):
        return np.array([data.draw(st.integers(0, most)) for _ in range(count)], np.int64)

    parents = [data.draw(st.integers(-1, row - 1)) for row in range(count)]
    nested = tree_plan({f"r{i}": f"r{up}" if up >= 0 else None for i, up in enumerate(parents)})
    calls = numbers(3)
    own_ns = numbers(100) * (calls > 0)
    runs = inferences(nested, own_ns, calls=calls)
    runs.layer_start_ns[0] = 10**9 + numbers(500)
    timeline = Timeline.of(RowTree(nested), runs)

    start_ns, end_ns = timeline.start_ns[0], timeline.end_ns[0]
    assert timeline.shown[0].tolist() == (calls > 0).tolist()
    for row in np.flatnonzero(calls):
        around = parents[row]
        while around != INFERENCE and not calls[around]:
            around = parents[around]
        assert timeline.parents[0, row] == around
        inside = np.flatnonzero((timeline.parents[0] == row) & (calls > 0))
        spans = sorted(zip(start_ns[inside], end_ns[inside], strict=True))
        assert (np.diff([start_ns[row], *np.ravel(spans).astype(int), end_ns[row]]) >= 0).all()
        assert end_ns[row] - start_ns[row] == own_ns[row] + sum(b - a for a, b in spans)


def test_parts_take_only_the_room_that_there_is():
    runs = inferences(plan(["only"]), 100, 2, untimed=[1], facts={INPUTS: 30, RESUME: 20})
    runs.start_ns[0] -= 10
    timeline = Timeline.of(RowTree(runs.plan), runs)
    assert [part.name for part in timeline.parts] == ["inputs", "resume"]
    assert (timeline.end_ns - timeline.start_ns)[:, 1:].tolist() == [[10, 0], [30, 20]]
    assert timeline.end_ns[1, 2] == runs.end_ns[1]
