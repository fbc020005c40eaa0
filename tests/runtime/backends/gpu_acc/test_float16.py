"""Models stored in float16, and float32 models that the option `float16` runs so."""

import numpy as np
import pytest

from tests.support.networks import assert_close
from tests.support.opencl import Net


@pytest.fixture
def narrow(checker_with):
    return checker_with("float16")


def convolutional(net):
    x = net.add_layer("Conv", net.random(2, 3, 17, 19), net.weights(12, 3, 3, 3), net.weights(12))
    x = net.add_layer("MaxPool", net.add_layer("Relu", x), kernel_shape=[2, 2])
    y = net.add_layer("Conv", x, net.weights(12, 1, 7, 7, scale=0.1), group=12, pads=[3] * 4)
    x = net.add_layer("Concat", net.add_layer("Add", x, y), net.random(2, 4, 14, 16), axis=1)
    x = net.add_layer("Flatten", net.add_layer("GlobalAveragePool", x))
    x = net.add_layer("LayerNormalization", x, net.weights(16), net.weights(16))
    x = net.add_layer("Gemm", x, net.weights(5, 16, scale=0.2), net.weights(5), transB=1)
    return net.giving(x, net.add_layer("Softmax", x))


class HalfNet(Net):
    def weights(self, *shape, scale=1.0):
        return super().weights(*shape, scale=scale).astype(np.float16)


def test_a_float32_model_keeps_its_types_and_halves_its_weights(gpu, narrow):
    net = convolutional(Net())
    narrow.check(net, 5e-3)
    (exact, _), (rounded, _) = gpu.run(net, net.feed), narrow.run(net, net.feed)
    assert rounded.dtype == np.float32 and not np.array_equal(rounded, exact)
    assert np.array_equal(rounded, rounded.astype(np.float16))


def test_a_model_stored_in_float16(gpu):
    net = convolutional(HalfNet())
    results = gpu.run(net, net.feed)
    assert {result.dtype for result in results} == {np.dtype(np.float16)}
    assert_close([x.astype(np.float32) for x in results], convolutional(Net()).expected(), 5e-3)


def test_sums_are_float32(gpu):
    net = Net()
    ones = net.given(np.ones((1, 4096), np.float16))
    product = net.add_layer("MatMul", ones, np.ones((4096, 1), np.float16))
    results = gpu.run(net.giving(product, net.add_layer("ReduceSum", ones)), net.feed)
    assert [result.item() for result in results] == [4096, 4096]


def test_casts_round_and_comparisons_see_the_rounded_value(gpu):
    net = Net()
    x = net.given(np.float32([2049, 0.1, 7e4, -3]))
    rounded = net.add_layer("Cast", net.add_layer("Cast", x, to=10), to=1)
    back, same = gpu.run(net.giving(rounded, net.add_layer("Equal", rounded, x)), net.feed)
    assert back.tolist() == [2048, float(np.float16(0.1)), np.inf, -3]
    assert same.tolist() == [False, False, False, True]


def test_squares_and_masks_that_would_overflow_stay_float32(narrow):
    net = Net()
    y = net.add_layer("MatMul", net.random(4, 8), net.weights(8, 8, scale=500))
    masked = net.add_layer("Add", y, np.float32([[0], [0], [0], [-1e9]]))
    narrow.check(net.giving(net.add_layer("Mul", y, y), masked), 5e-3)
