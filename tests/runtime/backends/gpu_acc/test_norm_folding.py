"""Norms that a dense layer takes over in float16, and the cases in which it must not."""

from unittest import mock

import numpy as np
import pytest

from layertap.runtime.backends.gpu_acc.options import TuningLevel
from layertap.runtime.backends.gpu_acc.tiles import Config, Problem
from layertap.runtime.backends.gpu_acc.tuning.candidates import candidates
from tests.support.opencl import Net


@pytest.fixture
def narrow(checker_with):
    return checker_with("float16")


def stored_as_half(net, x):
    """The result of a product, which under the option is stored as float16. It loses no digit."""
    x = x.astype(np.float16).astype(np.float32)
    return net.add_layer("MatMul", net.given(x), np.eye(x.shape[-1], dtype=np.float32))


def layer_norm(net, x, k):
    return net.add_layer("LayerNormalization", x, net.weights(k), net.weights(k))


def rms_norm(net, x, k):
    squares = net.add_layer("ReduceMean", net.add_layer("Pow", x, np.float32(2)), np.array([-1]))
    root = net.add_layer("Sqrt", net.add_layer("Add", squares, np.float32(1e-6)))
    return net.add_layer("Mul", net.add_layer("Div", x, root), net.weights(k))


def launches_saved(narrow, net):
    with mock.patch("layertap.runtime.backends.gpu_acc.schedule.foldable_norms", return_value=[]):
        apart = narrow.launches(net, 3e-3)
    return apart - narrow.launches(net, 3e-3)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_a_norm_joins_the_projections_that_read_it(narrow, norm):
    net = Net(opset=18)
    x = norm(net, stored_as_half(net, net.weights(2, 37, 72) + 0.5), 72)
    x = net.add_layer("Transpose", x, perm=[1, 0, 2])
    plain, biased = (net.add_layer("MatMul", x, net.weights(72, n)) for n in (24, 13))
    net.giving(plain, net.add_layer("Add", biased, net.weights(13)))
    assert launches_saved(narrow, net) == narrow.backend.device.ampere


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_a_product_writes_the_norm_that_later_layers_read(narrow, norm):
    net = Net(opset=18)
    x = norm(net, stored_as_half(net, net.weights(2, 37, 72) + 0.5), 72)
    y = net.add_layer("MatMul", x, net.weights(72, 8, scale=0.1))
    net.giving(net.add_layer("Add", net.add_layer("MatMul", y, net.weights(8, 72)), x))
    assert launches_saved(narrow, net) == narrow.backend.device.ampere


def test_what_follows_the_norm_is_not_taken_for_the_products_epilogue(narrow):
    net = Net()
    x = layer_norm(net, stored_as_half(net, net.weights(16, 16)), 16)
    y = net.add_layer("MatMul", x, net.weights(16, 16))
    narrow.check(net.giving(y, net.add_layer("Relu", x)), 3e-3)


@pytest.mark.parametrize("is_shared", [False, True])
def test_every_tile_normalises_rows_with_a_large_mean_or_no_spread(narrow, is_shared):
    net, device = Net(), narrow.backend.device
    rows = net.weights(150, 200) * np.geomspace(0.01, 300, 150)[:, None]
    rows[::3] += 20 * rows[::3].std(axis=1, keepdims=True)
    rows[[1, 77]] = [[0], [1]]
    x = layer_norm(net, stored_as_half(net, rows), 200)
    y = net.add_layer("Add", net.add_layer("MatMul", x, net.weights(200, 160)), net.weights(160))
    net.giving(
        net.add_layer("Relu", net.add_layer("Add", y, net.random(150, 160))), *[x] * is_shared
    )
    problem = Problem(150, 160, 200, 1, 1, 1, 1, device.ampere, half=1)
    level = TuningLevel.EXHAUSTIVE if device.ampere else TuningLevel.NONE
    for tile in dict.fromkeys(config.tile for config in candidates(problem, device, level)):
        with mock.patch.object(narrow.backend.context.tuner, "choose", return_value=Config(tile)):
            narrow.check(net, 3e-3)


@pytest.mark.parametrize("obstacle", ["read first", "residual", "transposed", "reshaped", "by row"])
def test_a_norm_that_cannot_be_folded_keeps_its_meaning(narrow, obstacle):
    net = Net()
    x = stored_as_half(net, net.weights(16, 16))
    scale = net.weights(16, 16) if obstacle == "by row" else net.weights(16)
    y = x = net.add_layer("LayerNormalization", x, scale, scale)
    if obstacle == "read first":
        net.giving(net.add_layer("Neg", x))
    if obstacle == "transposed":
        y = net.add_layer("Transpose", x)
    if obstacle == "reshaped":
        y = net.add_layer("Reshape", x, np.array([8, 32]))
    y = net.add_layer("MatMul", y, net.weights(32 if obstacle == "reshaped" else 16, 16))
    narrow.check(net.giving(net.add_layer("Add", y, x) if obstacle == "residual" else y), 3e-3)
