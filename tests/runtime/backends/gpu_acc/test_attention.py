"""Attention in one launch, and the other blocks of a decoder."""

import numpy as np
import pytest

from tests.support.opencl import Net

SHARES = {None: 1e-4, "fast_math": 5e-3, "float16": 5e-3}


def attention(net, m, n, size, heads=2, sharing=1, mask=None):
    def repeated(x):
        x = net.add_layer("Unsqueeze", x, np.array([2]))
        x = net.add_layer("Expand", x, np.array([2, heads, sharing, n, size]))
        return net.add_layer("Reshape", x, np.array([2, heads * sharing, n, size]))

    def projected(*shape):
        return net.add_layer("MatMul", net.random(*shape, 8), net.weights(8, size, scale=0.3))

    q, k, v = projected(2, heads * sharing, m), projected(2, heads, n), projected(2, heads, n)
    k, v = map(repeated, (k, v)) if sharing > 1 else (k, v)
    scores = net.add_layer("MatMul", q, net.add_layer("Transpose", k, perm=[0, 1, 3, 2]))
    scores = net.add_layer("Mul", scores, size**-0.5)
    if mask is not None:
        scores = net.add_layer("Add", scores, mask)
    return net.giving(net.add_layer("MatMul", net.add_layer("Softmax", scores, axis=-1), v))


def hiding(hidden):
    return np.where(hidden, -np.inf, 0).astype(np.float32)


@pytest.fixture(params=SHARES)
def launches(request, checker_with):
    gpu = checker_with(request.param)
    if request.param == "fast_math" and not gpu.backend.device.ampere:
        pytest.skip("only NVIDIA's GPUs have another kernel for fast math")
    return lambda net: gpu.launches(net, SHARES[request.param])


@pytest.mark.parametrize(("m", "n"), [(1, 131), (70, 70), (67, 150)])
def test_a_causal_mask_with_grouped_queries(launches, m, n):
    """Three projections, perhaps after conversions; attention; and the result's copy."""
    mask = hiding(~np.tri(m, n, n - m, bool))
    assert launches(attention(Net(), m, n, 24, sharing=3, mask=mask)) <= 8


def test_keys_that_are_hidden_for_whole_blocks(launches):
    net = Net()
    padding = np.arange(150) < np.reshape([140, 3], (2, 1, 1, 1))
    launches(attention(net, 5, 150, 24, mask=net.given(hiding(padding))))


@pytest.mark.parametrize("size", [128, 130])
def test_large_heads(launches, size):
    launches(attention(Net(), 9, 40, size, sharing=2))


def test_rms_norm_rotary_embedding_and_a_gate(launches):
    net = Net()
    x, cos, sin = net.random(2, 3, 40), net.random(3, 40), net.random(3, 40)
    mean = net.add_layer("ReduceMean", net.add_layer("Pow", x, 2.0), np.array([-1]))
    root = net.add_layer("Sqrt", net.add_layer("Add", mean, 1e-5))
    x = net.add_layer("Mul", net.add_layer("Div", x, root), net.weights(40))
    gate, up = (net.add_layer("MatMul", x, net.weights(40, 40, scale=0.2)) for _ in range(2))
    x = net.add_layer("Mul", net.add_layer("Mul", gate, net.add_layer("Sigmoid", gate)), up)
    first, second = (
        net.add_layer("Slice", x, *np.array([[start], [start + 20], [-1]])) for start in (0, 20)
    )
    turned = net.add_layer("Concat", net.add_layer("Neg", second), first, axis=-1)
    y = net.add_layer("Add", net.add_layer("Mul", x, cos), net.add_layer("Mul", turned, sin))
    assert launches(net.giving(y)) <= 5
