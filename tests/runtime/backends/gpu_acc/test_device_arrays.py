"""Kernels use a caller's device arrays where they are, unless that could change the result."""

import numpy as np
import pytest

from tests.support.networks import assert_close
from tests.support.opencl import Net, load


@pytest.fixture
def reversing(gpu):
    """Runs y = -reversed(x), which goes wrong if y overwrites x as it goes."""
    net = Net()
    x = net.add_layer("Slice", net.random(4096), *np.array([[-1], [-5000], [0], [-1]]))
    network = load(gpu.runtime, net.giving(y := net.add_layer("Neg", x)))
    yield lambda x, into: gpu.runtime.enqueue_workload(network, {"x0": x}, {y: into})
    gpu.runtime.unload_network(network)


def test_arrays_may_change_and_move_between_host_and_device(gpu, reversing):
    for seed, (inward, outward) in enumerate([(1, 1), (1, 1), (0, 1), (1, 0), (0, 0)]):
        x = np.arange(4096, dtype=np.float32) + seed
        y = gpu.backend.empty(x.shape) if outward else np.empty_like(x)
        reversing(gpu.backend.to_device(x) if inward else x, y)
        assert_close([gpu.backend.to_host(y) if outward else y], [-x[::-1]], 0)


@pytest.mark.parametrize(("start", "shared"), [(4, False), (1, False), (0, True), (4, True)])
def test_arrays_that_are_offset_or_overlap(gpu, reversing, start, shared):
    values = np.arange(4100, dtype=np.float32)
    first = gpu.backend.to_device(values)
    second = first if shared else gpu.backend.to_device(values)
    reversing(first[start : start + 4096], second[4:])
    wanted = np.append(values[:4], -values[start : start + 4096][::-1])
    assert np.array_equal(gpu.backend.to_host(second), wanted)


def test_the_same_arrays_are_read_afresh_also_after_a_call_with_others(gpu, reversing):
    x, y = gpu.backend.to_device(np.zeros(4096, np.float32)), gpu.backend.empty((4096,))
    for value in range(1, 5):
        x.fill(value)
        if value == 3:
            reversing(np.ones(4096, np.float32), y)
        reversing(x, y)
        assert (gpu.backend.to_host(y) == -value).all()
