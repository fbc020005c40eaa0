"""Layers that share a launch, and the cases in which they must not."""

import numpy as np
import pytest

from tests.support.opencl import Net


def test_a_scale_and_a_residual_join_the_product_across_a_transpose(gpu):
    net = Net()
    x = net.random(2, 3, 5, 8)
    y = net.add_layer("Transpose", net.add_layer("MatMul", x, net.weights(8, 8)), perm=[0, 3, 1, 2])
    y = net.add_layer("Mul", net.weights(8, 1, 1), y)
    y = net.add_layer("Add", net.add_layer("Transpose", x, perm=[0, 3, 1, 2]), y)
    y = net.add_layer("Transpose", net.add_layer("Relu", y), perm=[0, 2, 3, 1])
    assert gpu.launches(net.giving(y)) == 1


@pytest.mark.parametrize("width", [8, 7])
def test_elementwise_layers_share_a_launch(gpu, width):
    net = Net()
    y = net.add_layer("Sub", net.random(3, width), net.random(3, 1))
    y = net.add_layer("Sub", net.random(width), net.add_layer("Tanh", y))
    assert gpu.launches(net.giving(y)) == 1


@pytest.mark.parametrize("obstacle", ["read twice", "made later", "by row", "sliced", "activated"])
def test_what_cannot_be_an_epilogue_keeps_its_launch(gpu, obstacle):
    net = Net()
    x = net.random(8, 8)
    y, other = net.add_layer("MatMul", x, net.random(8, 8)), net.random(8)
    match obstacle:
        case "read twice":
            net.giving(y)
        case "made later":
            other = net.add_layer("Exp", other)
        case "by row":
            other = net.random(8, 1)
        case "sliced":
            y = net.add_layer("Slice", y, *np.array([[-1], [-9], [0], [-1]]))
        case "activated":
            y = net.add_layer("Relu", y)
    assert gpu.launches(net.giving(net.add_layer("Mul", y, other))) > 1


def test_the_same_mask_is_made_once(gpu):
    net = Net()
    seen = net.given(np.arange(8) < 5)
    masks = [net.add_layer("Where", seen, np.float32(0), np.float32(x)) for x in (-9, -9, -7)]
    assert gpu.launches(net.giving(*masks)) == 2


def test_axes_that_are_merged_and_parted_again_are_not_copied(gpu):
    """As PyTorch's MultiheadAttention has it: sequence first, and batch and heads as one axis."""
    net = Net()
    x = net.random(2, 5, 8)
    y = net.add_layer("MatMul", net.add_layer("Transpose", x, perm=[1, 0, 2]), net.weights(8, 8))
    y = net.add_layer("Transpose", net.add_layer("Reshape", y, np.array([5, 4, 4])), perm=[1, 0, 2])
    y = net.add_layer("Reshape", y, np.array([2, 2, 5, 4]))
    y = net.add_layer(
        "Reshape", net.add_layer("Transpose", y, perm=[2, 0, 1, 3]), np.array([10, 8])
    )
    y = net.add_layer("MatMul", y, net.weights(8, 8))
    y = net.add_layer("Transpose", net.add_layer("Reshape", y, np.array([5, 2, 8])), perm=[1, 0, 2])
    assert gpu.launches(net.giving(net.add_layer("Add", y, x))) == 2


@pytest.mark.parametrize("seed", range(30))
def test_any_run_of_views_keeps_its_elements(gpu, seed):
    net, rng, shape = Net(), np.random.default_rng(seed), (4, 6, 2, 3)
    y = net.random(*shape)
    for _ in range(3):
        order = rng.permutation(len(shape))
        y = net.add_layer("Transpose", y, perm=order.tolist())
        factors = rng.permutation([2, 2, 2, 2, 3, 3])
        shape = [int(x.prod()) for x in np.split(factors, sorted(rng.integers(1, 6, 2)))]
        y = net.add_layer("Reshape", y, np.array(shape))
    y = net.add_layer("Slice", y, *np.array([[1], [99], [int(np.argmax(shape))], [1 + seed % 2]]))
    assert np.array_equal(gpu.run(net.giving(y), net.feed)[0], net.expected()[0])
