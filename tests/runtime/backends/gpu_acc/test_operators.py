"""Every kernel at ragged sizes and in odd layouts, against onnxruntime and within its buffers."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from layertap.errors import ExecutionError, UnsupportedOperatorError
from tests.support.networks import assert_close
from tests.support.opencl import Net, load

some = settings(max_examples=30)
small = st.integers(1, 9)
ragged = st.integers(1, 70)
shapes = st.lists(st.integers(1, 6), min_size=1, max_size=5)
ACTIVATIONS = ["Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu"]


def pair(values):
    return st.tuples(values, values)


def scattered(net, shape, data):
    """An input that reaches its reader transposed, and perhaps reversed, spaced and offset."""
    order = data.draw(st.permutations(range(len(shape))))
    step, stored = data.draw(st.sampled_from([1, 1, 2, -1])), [0] * len(shape)
    for axis, size in zip(order, shape, strict=True):
        stored[axis] = size
    if step == 1:
        x = net.random(*stored)
    else:
        x = net.random(*stored[:-1], stored[-1] * abs(step) + (step > 0))
        bounds = (1, 2**40, -1, step) if step > 0 else (-1, -(2**40), -1, step)
        x = net.add_layer("Slice", x, *(np.array([bound]) for bound in bounds))
    return net.add_layer("Transpose", x, perm=list(order))


def finished(net, y, residual, activation):
    """With what a pass fuses into the layer that made `y`."""
    if residual:
        (result,) = net.giving(y).expected()
        net.outputs.clear()
        y = net.add_layer("Add", y, net.random(*result.shape))
    return net.giving(net.add_layer(activation, y) if activation else y)


epilogues = st.tuples(st.booleans(), st.sampled_from([None, "Relu", "HardSwish"]))


@settings(max_examples=60)
@given(
    st.sampled_from([1, 1, 2, 3]), st.sampled_from([1, 3, 4, 8, 19, 36]), ragged,
    pair(st.integers(1, 4)), pair(st.integers(1, 3)), pair(st.integers(1, 2)),
    st.lists(st.integers(0, 2), min_size=4, max_size=4), st.booleans(), epilogues, st.data(),
)  # fmt: skip
def test_convolution(
    gpu, groups, channels, filters, kernel, strides, dilations, pads, bias, end, data
):
    net = Net()
    size = [(k - 1) * d + data.draw(small) for k, d in zip(kernel, dilations, strict=True)]
    x = scattered(net, [data.draw(st.integers(1, 3)), groups * channels, *size], data)
    weights = [net.weights(groups * filters, channels, *kernel), net.weights(groups * filters)]
    window = {"strides": strides, "dilations": dilations, "pads": pads, "group": groups}
    gpu.check(finished(net, net.add_layer("Conv", x, *weights[: 1 + bias], **window), *end))


@pytest.mark.parametrize(("kernel", "size"), [((4, 4), (12, 8)), ((2, 6), (7, 20)), ((8,), (35,))])
def test_a_convolution_of_patches_with_few_channels(gpu, kernel, size):
    net = Net()
    x, w = net.random(2, 3, *size), net.weights(10, 3, *kernel)
    gpu.check(net.giving(net.add_layer("Conv", x, w, net.weights(10), strides=kernel)))


def test_a_pointwise_convolution_whose_padding_undoes_its_stride(gpu):
    net = Net()
    x, w = net.random(1, 4, 3, 3), net.weights(4, 4, 1, 1)
    gpu.check(net.giving(net.add_layer("Conv", x, w, strides=[2, 2], pads=[1] * 4)))


@some
@given(
    st.integers(2, 21), st.sampled_from([(3, 3), (3, 3), (2, 4)]), st.sampled_from([1, 2]),
    st.integers(0, 2), pair(st.integers(4, 12)), st.booleans(), st.data(),
)  # fmt: skip
def test_depthwise(gpu, channels, kernel, stride, pad, size, residual, data):
    net = Net()
    x, w = scattered(net, [2, channels, *size], data), net.weights(channels, 1, *kernel)
    window = {"strides": [stride] * 2, "pads": [pad, 1, 0, pad], "group": channels}
    y = net.add_layer("Conv", x, w, net.weights(channels), **window)
    gpu.check(finished(net, y, residual, "Relu"))


def test_depthwise_in_patches_that_overhang_the_image(gpu):
    net = Net()
    x, w = net.random(3, 70, 103, 105), net.weights(70, 1, 5, 5)
    y = net.add_layer("Conv", x, w, group=70, strides=[2, 2], pads=[2] * 4)
    gpu.check(finished(net, y, True, "Sigmoid"))


def test_windows_along_one_axis(gpu):
    net = Net()
    x = net.add_layer("Conv", net.random(2, 5, 31), net.weights(6, 5, 3), pads=[2, 0], strides=[2])
    x = net.add_layer("Conv", x, net.weights(6, 1, 3), group=6, auto_pad="SAME_LOWER")
    gpu.check(net.giving(net.add_layer("MaxPool", x, kernel_shape=[2], strides=[2])))


@some
@given(
    st.sampled_from([None, 0, 1]), pair(st.integers(2, 4)), pair(st.integers(1, 3)),
    st.lists(st.integers(0, 1), min_size=4, max_size=4), st.integers(0, 1), small, st.data(),
)  # fmt: skip
def test_pools(gpu, count_padding, kernel, strides, pads, ceil_mode, channels, data):
    net = Net()
    x = scattered(net, [2, channels, *(k + data.draw(small) for k in kernel)], data)
    window = {"kernel_shape": kernel, "strides": strides, "pads": pads, "ceil_mode": ceil_mode}
    if count_padding is None:
        y = net.add_layer("MaxPool", x, **window)
    else:
        y = net.add_layer("AveragePool", x, count_include_pad=count_padding, **window)
    gpu.check(net.giving(y, net.add_layer("GlobalAveragePool", y)))


@some
@given(st.lists(small, max_size=2), ragged, st.integers(1, 1200), epilogues, st.data())
def test_dense_layers(gpu, rows, n, k, end, data):
    net = Net()
    y = net.add_layer("MatMul", scattered(net, [*rows, k], data), net.weights(k, n))
    gpu.check(finished(net, net.add_layer("Add", y, net.weights(n)), *end))


@some
@given(st.lists(st.integers(1, 3), max_size=3), ragged, ragged, ragged, st.data())
def test_products_of_two_inputs_broadcast(gpu, batch, m, n, k, data):
    def leading():
        kept = batch[data.draw(st.integers(0, len(batch))) :]
        return [data.draw(st.sampled_from([size, 1])) for size in kept]

    net = Net()
    a = scattered(net, data.draw(st.sampled_from([[*leading(), m, k]] * 3 + [[k]])), data)
    b = scattered(net, data.draw(st.sampled_from([[*leading(), k, n]] * 3 + [[k]])), data)
    gpu.check(net.giving(net.add_layer("MatMul", a, b)))


def test_gemm_with_every_attribute(gpu):
    net = Net()
    operands = net.random(7, 5), net.random(6, 7), net.random(5, 1)
    y = net.add_layer("Gemm", *operands, transA=1, transB=1, alpha=0.5, beta=-2.0)
    gpu.check(net.giving(y))


@settings(max_examples=15)
@given(st.integers(1, 2), ragged, st.integers(1, 3), st.sampled_from([3, 32, 66]))
@example(2, 130, 2, 32)
def test_a_transformer_block(gpu, batch, tokens, heads, head):
    net, width = Net(), heads * head
    x = net.random(batch, tokens, width)
    hidden = net.rng.random((batch, 1, 1, tokens)) < 0.3 * (np.arange(tokens) > 0)
    mask = net.given(np.where(hidden, -np.inf, 0).astype(np.float32))

    def dense(x):
        y = net.add_layer("MatMul", x, net.weights(width, width, scale=width**-0.5))
        return net.add_layer("Add", y, net.weights(width))

    def by_head(y, order):
        y = net.add_layer("Reshape", y, np.array([0, 0, heads, head]))
        return net.add_layer("Transpose", y, perm=order)

    q, k, v = (by_head(dense(x), order) for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    scores = net.add_layer("Div", net.add_layer("MatMul", q, k), head**0.5)
    weights = net.add_layer("Softmax", net.add_layer("Add", scores, mask), axis=-1)
    y = net.add_layer("Transpose", net.add_layer("MatMul", weights, v), perm=[0, 2, 1, 3])
    y = net.add_layer("Add", dense(net.add_layer("Reshape", y, np.array([0, 0, -1]))), x)
    y = net.add_layer("LayerNormalization", y, net.weights(width), net.weights(width))
    gpu.check(net.giving(net.add_layer("Gelu", dense(y))))


@some
@given(shapes, st.data())
def test_reductions(gpu, shape, data):
    net = Net()
    shape[data.draw(st.integers(0, len(shape) - 1))] = data.draw(st.sampled_from([1, 7, 50, 600]))
    x = scattered(net, shape, data)
    axes = np.array(data.draw(st.lists(st.sampled_from(range(len(shape))), unique=True)), np.int64)
    kinds, keep = (
        ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare"),
        data.draw(st.integers(0, 1)),
    )
    gpu.check(net.giving(*(net.add_layer(f"Reduce{k}", x, axes, keepdims=keep) for k in kinds)))


@some
@given(shapes, st.sampled_from([2, 33, 700]), st.data())
def test_softmax_and_layer_norm(gpu, shape, length, data):
    net, axis = Net(), data.draw(st.integers(0, len(shape) - 1))
    shape[axis] = length
    x, scale = scattered(net, shape, data), net.weights(*shape[axis:])
    large = net.add_layer("Mul", x, 60.0)
    gpu.check(
        net.giving(
            net.add_layer("Softmax", large, axis=axis),
            net.add_layer("LogSoftmax", large, axis=axis),
            net.add_layer("LayerNormalization", x, scale, scale, axis=axis),
        )
    )


def test_a_log_probability_near_zero_keeps_its_digits(gpu):
    net = Net()
    x = net.given(np.float32([[0, -20, -21], [3, 3, -np.inf]]))
    (result,) = gpu.run(net.giving(net.add_layer("LogSoftmax", x)), net.feed)
    np.testing.assert_allclose(result[:, 0], [-np.exp(-20) - np.exp(-21), -np.log(2)], rtol=1e-5)


def test_normalisation_by_channel(gpu):
    net = Net()
    x, (scale, bias, mean) = net.random(2, 5, 6, 7), net.weights(3, 5)
    instance = net.add_layer("InstanceNormalization", x, scale, bias)
    batch = net.add_layer("BatchNormalization", x, scale, bias, mean, np.abs(scale))
    gpu.check(net.giving(instance, batch, net.add_layer("ReduceProd", x, np.array([1]))))


@some
@given(shapes, st.data())
def test_broadcasting(gpu, shape, data):
    def operand():
        sizes = shape[data.draw(st.integers(0, len(shape) - 1)) :]
        return scattered(net, [data.draw(st.sampled_from([n, 1])) for n in sizes], data)

    net = Net()
    a, b, c = operand(), operand(), operand()
    results = [net.add_layer(op, a, b) for op in ("Add", "Sub", "Mul", "Div", "GreaterOrEqual")]
    results += [net.add_layer(op, a, b, c) for op in ("Max", "Min", "Sum")]
    gpu.check(net.giving(*results, net.add_layer("Where", net.add_layer("Less", a, b), b, c)))


def test_functions_of_one_value(gpu):
    net = Net()
    x = net.given(np.append(net.weights(300, scale=3), np.float32([0, 0.5, 1.5, -2.5, 40, -40])))
    positive = net.given(np.abs(net.weights(306)) + 0.1)
    plain = [*ACTIVATIONS, "Neg", "Abs", "Ceil", "Floor", "Round", "Erf", "Sin", "Cos"]
    results = [net.add_layer(op, x) for op in plain]
    results += [net.add_layer(op, positive) for op in ("Exp", "Log", "Sqrt", "Reciprocal")]
    results += [net.add_layer("Pow", x, power) for power in (2.0, 3.0, np.int64(3))]
    results += [net.add_layer("Clip", x, low, 2.0) for low in (-1.0, net.random())]
    results += [net.add_layer("Gelu", x, approximate="tanh"), net.add_layer("PRelu", x, positive)]
    gpu.check(net.giving(*results))


def test_a_nan_survives_a_fused_epilogue(gpu):
    net = Net()
    x = net.given(np.float32([[1, np.nan, 2], [1, 2, 3]]))
    (result,) = gpu.run(net.giving(net.add_layer("MatMul", x, net.weights(3, 5))), net.feed)
    assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


def test_integers_and_truth_values(gpu):
    net = Net()
    a, b = (net.given(net.rng.integers(-3, 4, (5, 7)) << 33) for _ in range(2))
    less, same = net.add_layer("Less", a, b), net.add_layer("Equal", a, b)
    results = [net.add_layer(op, a, b) for op in ("Add", "Sub")]
    results += [net.add_layer(op, less, same) for op in ("And", "Or", "Xor")]
    results += [net.add_layer("Cast", x, to=to) for x in (a, less) for to in (1, 7, 9)]
    gpu.check(net.giving(*results, net.add_layer("Not", less), net.add_layer("Where", less, a, b)))


@some
@given(shapes, st.data())
def test_moving_data(gpu, shape, data):
    net, axis = Net(), data.draw(st.integers(-len(shape), len(shape) - 1))
    x, length = scattered(net, shape, data), shape[axis]
    joined = net.add_layer("Concat", x, net.random(*shape), x, axis=axis)
    sizes = np.array([1, 3 * length - 1])
    indices = net.rng.integers(-length, length, data.draw(st.sampled_from([(), (1,), (3, 2)])))
    widths = st.lists(st.integers(0, 2), min_size=2 * len(shape), max_size=2 * len(shape))
    pads = np.array(data.draw(widths))
    pads[axis % len(shape)] -= 2
    gpu.check(
        net.giving(
            *net.add_layer_with_outputs("Split", 2, joined, sizes, axis=axis),
            net.add_layer("Gather", x, net.given(np.asarray(indices)), axis=axis),
            net.add_layer("Gather", x, indices, axis=axis),
            net.add_layer("Pad", joined, pads, 1.5),
            net.add_layer("Expand", x, np.array([2, *(n if n > 1 else 3 for n in shape)])),
            net.add_layer("Flatten", x, axis=axis),
        )
    )


def test_empty_tensors(gpu):
    net = Net()
    nothing, x = net.random(0, 4), net.random(3, 4)
    product = net.add_layer("MatMul", nothing, net.weights(4, 4))
    gpu.check(net.giving(product, net.add_layer("Concat", product, x, axis=0)))
    net = Net()
    gpu.check(net.giving(net.add_layer("Relu", net.random(0, 4))))


@pytest.mark.parametrize("index", [10, -11, 2**40, -(2**63)])
def test_a_bad_index_fails_that_inference_alone(gpu, index):
    net = Net()
    indices, table = net.given(np.array([1, 2])), net.weights(10, 4)
    network = load(gpu.runtime, net.giving(net.add_layer("Gather", table, indices, name="words")))
    with pytest.raises(ExecutionError, match=r"'words'.*outside -10 to 9"):
        gpu.runtime.enqueue_workload(network, {indices: np.array([1, index])})
    assert_close(gpu.runtime.enqueue_workload(network, net.feed).values(), [table[1:3]])


@pytest.mark.parametrize(("batch_dims", "depth"), [(0, 1), (0, 3), (1, 2)])
def test_gathering_along_several_axes(gpu, batch_dims, depth):
    net = Net()
    x = net.add_layer("Transpose", net.random(4, 3, 5), perm=[1, 0, 2])
    picks = net.given(net.rng.integers(-3, 3, (3, 2, depth)))
    gpu.check(net.giving(net.add_layer("GatherND", x, picks, batch_dims=batch_dims, name="some")))
    net.feed[picks][-1, -1, -1] = 5
    with pytest.raises(ExecutionError, match=r"'some'.*outside"):
        gpu.run(net, net.feed)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda net: net.add_layer("Softplus", net.random(3)), "no kernel for Softplus"),
        (lambda net: net.add_layer("Relu", net.given(np.zeros(3))), "no kernel for float64"),
        (lambda net: net.add_layer("Relu", net.random(*[2] * 7)), "more than 6 axes"),
        (lambda net: net.add_layer("Conv", net.random(1, 1, 4), net.random(1, 1, 2)), "constant"),
        (lambda net: net.add_layer("Expand", net.random(1), np.array([2**29])), "elements"),
        (lambda net: net.add_layer("MatMul", net.random(2, 0), net.random(0, 2)), "is empty"),
    ],
)
def test_what_it_cannot_do_is_declined_with_the_reason(gpu, build, reason):
    net = Net()
    with pytest.raises(UnsupportedOperatorError, match=reason):
        gpu.run(net.giving(build(net)), net.feed)
