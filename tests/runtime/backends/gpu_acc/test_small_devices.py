"""Limits like Mali's, reported by whatever device there is."""

from unittest import mock

import numpy as np
import pytest

from layertap.errors import UnsupportedOperatorError
from layertap.runtime.backends.gpu_acc.programs import ProgramCache
from tests.support.networks import assert_close
from tests.support.opencl import Checker, Net, gpu_session, reporting

MALI = {"kind": "gpu", "local_bytes": 32 << 10, "emulates_local_memory": True}


def every_kind_of_kernel():
    net = Net()
    x = net.add_layer("Conv", net.random(1, 5, 9, 8), net.weights(16, 5, 3, 3, scale=0.1))
    x = net.add_layer("Reshape", net.add_layer("Exp", x), np.array([1, 2, 21, 16]))
    x = net.add_layer("LayerNormalization", x, net.weights(16))
    scores = net.add_layer("MatMul", x, net.add_layer("Transpose", x, perm=[0, 1, 3, 2]))
    return net.giving(net.add_layer("MatMul", net.add_layer("Softmax", scores, axis=-1), x))


@pytest.mark.parametrize("limit", [48, 4])
def test_kernels_that_allow_only_small_groups(limit):
    with (
        reporting(**MALI),
        mock.patch.object(ProgramCache, "_query_largest_group", return_value=limit),
    ):
        gpu, net = Checker(), every_kind_of_kernel()
        with gpu.runtime:
            assert_close(gpu.run(net, net.feed), net.expected())


def test_working_memory_is_split_between_buffers():
    net = Net()
    y = net.add_layer("Max", *(net.add_layer("Neg", net.random(200, 100)) for _ in range(4)))
    with reporting(largest_buffer_bytes=200_000), gpu_session(net.giving(y)) as session:
        assert_close(session.run(None, net.feed), net.expected())
        assert session.runtime.device_spec.backend("GpuAcc").context.memory.used_bytes > 400_000


@pytest.mark.parametrize("shapes", [[(4, 300), (300, 300)], [(40_000, 1), (1, 1)]])
def test_a_tensor_or_its_padded_copy_that_fits_no_buffer_goes_to_the_next_backend(shapes):
    net = Net()
    net.giving(net.add_layer("MatMul", net.random(*shapes[0]), net.weights(*shapes[1])))
    with reporting(largest_buffer_bytes=200_000):
        with pytest.raises(UnsupportedOperatorError, match="the device allows 200,000"):
            gpu_session(net)
        with gpu_session(net, backends=["GpuAcc", "CpuRef"]) as session:
            assert_close(session.run(None, net.feed), net.expected())
