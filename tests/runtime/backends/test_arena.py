"""The arena planner and the stride arithmetic, against brute force and numpy."""

import itertools
from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from layertap.runtime.backends.arena import plan_arena
from layertap.runtime.backends.strides import reshape_strides


@dataclass(eq=False)
class Buffer:
    size: int
    first_step: int
    last_step: int


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 20), st.integers(0, 5))))
def test_buffers_that_live_together_never_overlap(lives):
    buffers = [Buffer(size, first, first + length) for size, first, length in lives]
    offsets, total = plan_arena(buffers)
    assert all(offsets[x] % 64 == 0 and offsets[x] + x.size <= total for x in buffers)
    for a, b in itertools.permutations(buffers, 2):
        if a.first_step <= b.first_step <= a.last_step:
            assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]


@given(
    st.permutations(range(4)), st.sampled_from([(24,), (2, 12), (6, 1, 4), (4, 6), (2, 2, 3, 2)])
)
def test_a_reshape_is_a_view_exactly_when_numpy_makes_one(order, wanted):
    array = np.arange(24).reshape(2, 3, 1, 4).transpose(order)
    strides = reshape_strides(array.shape, array.strides, wanted, array.itemsize)
    assert (strides is not None) == np.shares_memory(array, array.reshape(wanted))
    if strides is not None:
        assert (
            np.lib.stride_tricks.as_strided(array, wanted, strides) == array.reshape(wanted)
        ).all()
