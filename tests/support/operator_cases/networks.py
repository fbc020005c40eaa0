"""The layers of neural networks: products, windows, norms, sampling and quantisation."""

import numpy as np

from .data import ints

REST = range(1, 9)


def cases(d):
    for family in (products, windows, norms, sampling, quantised):
        yield from family(d)


def products(d):
    width, side = d.width, d.side
    yield d.case("MatMul", d.sentences(), d.weights(width, width), constant=REST)
    yield d.case("MatMul", d.x(d.n, 4, d.tokens, side), d.x(4, side, d.tokens, seed=1))
    yield d.case("MatMul", d.x(d.n * width), d.x(d.n * width, seed=1))
    weights = d.weights(side, width), d.weights(side)
    yield d.case("Gemm", d.x(d.n * d.tokens, width), *weights, constant=REST, transB=1)
    operands = d.x(d.n * side, d.tokens), d.x(d.n * side, width, seed=1), d.one(1)
    yield d.case("Gemm", *operands, transA=1, alpha=2.0, beta=3.0)
    yield d.case("Einsum", d.sentences(), d.sentences(seed=1), equation="bid,bjd->bij")
    yield d.case("Einsum", d.image(), equation="...ii->...i")
    for op, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        for ways, direction in enumerate(("forward", "bidirectional"), 1):
            weights = (d.weights(ways, gates * side, n) for n in (width, side))
            operands = d.x(d.tokens, d.n, width), *weights, d.weights(ways, 2 * gates * side)
            lengths = [None, np.int32([d.tokens, 2][: d.n])][ways - 1]
            options = {"hidden_size": side, "direction": direction, "constant": (1, 2, 3)}
            yield d.case(op, *operands, lengths, outputs=2, **options)
    q, k, v = (d.x(d.n, heads, d.tokens, side, seed=i) for i, heads in enumerate((4, 2, 2)))
    yield d.case("Attention", q, k, v, is_causal=1, opset=23)
    states = d.x(d.n, d.tokens, 2 * side, seed=1), d.x(d.n, d.tokens, 2 * side, seed=2)
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2}
    yield d.case("LinearAttention", d.x(d.n, d.tokens, 2 * side), *states, opset=27, **heads)
    operands = d.x(d.n, width, d.tokens), d.weights(width, 1, 4)
    yield d.case("CausalConvWithState", *operands, constant=REST, outputs=2, opset=27)
    angles = (d.x(d.tokens, side // 2, seed=seed) for seed in (1, 2))
    places = abs(d.places(d.tokens - 1, d.n, d.tokens))
    yield d.case("RotaryEmbedding", d.x(*q.shape), *angles, places, opset=23)


def windows(d):
    channels, same = d.channels, {"pads": [1] * 4, "constant": REST}
    yield d.case(
        "Conv", d.image(), d.weights(channels, channels, 3, 3), d.weights(channels), **same
    )
    yield d.case(
        "Conv", d.image(), d.weights(channels, 1, 3, 3), group=channels, strides=[2, 2], **same
    )
    yield d.case("Conv", d.x(d.n, channels, d.many // 2), d.weights(8, channels, 3), dilations=[2])
    volume = d.x(d.n, 4, 4, d.side, d.side)
    yield d.case("Conv", volume, d.weights(8, 4, 3, 3, 3), auto_pad="SAME_LOWER", constant=REST)
    yield d.case("ConvTranspose", d.image(), d.weights(channels, 8, 4, 4), strides=[2, 2], **same)
    offsets = d.x(d.n, 18, d.side, d.side, seed=2)
    yield d.case(
        "DeformConv", d.image(), d.weights(8, channels, 3, 3), offsets, pads=[1] * 4, constant=[1]
    )
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    for op in ("AveragePool", "LpPool", "MaxPool"):
        yield d.case(op, d.image(), **window)
        yield d.case(op, d.image(), **window, ceil_mode=1)
        yield d.case(f"Global{op}", d.image())
    yield d.case("AveragePool", d.image(), **window, count_include_pad=1, ceil_mode=1)
    yield d.case("MaxPool", d.image(), **window, outputs=2)
    places = 4 * np.arange(np.prod(d.image_shape)).reshape(d.image_shape)
    yield d.case("MaxUnpool", d.image(), places, kernel_shape=[2, 2], strides=[2, 2])


def norms(d):
    def per_channel(count):
        return (d.x(d.channels, seed=seed, positive=True) for seed in range(count))

    yield d.case("BatchNormalization", d.image(), *per_channel(4), constant=REST)
    yield d.case("InstanceNormalization", d.image(), *per_channel(2), constant=REST)
    yield d.case("GroupNormalization", d.image(), *per_channel(2), constant=REST, num_groups=2)
    yield d.case("LayerNormalization", d.sentences(), d.x(d.width), d.x(d.width), constant=REST)
    yield d.case("LayerNormalization", d.sentences(), d.x(d.tokens, d.width), axis=1, outputs=3)
    yield d.case("RMSNormalization", d.sentences(), d.x(d.width), constant=REST, opset=23)
    yield d.case("LpNormalization", d.sentences())
    yield d.case("LpNormalization", d.image(), axis=1, p=1)
    yield d.case("MeanVarianceNormalization", d.image())
    yield d.case("LRN", d.image(), size=3, alpha=0.5)


def sampling(d):
    double, sizes = np.float32([1, 1, 2, 2.3]), ints(d.n, d.channels, d.side * 3 // 10, d.side + 1)
    for mode in ("nearest", "linear", "cubic"):
        yield d.case("Resize", d.image(), None, double, mode=mode, constant=REST)
        corners = {"coordinate_transformation_mode": "align_corners"}
        yield d.case("Resize", d.image(), None, None, sizes, mode=mode, constant=REST, **corners)
        for align, padding in enumerate(("zeros", "border", "reflection")):
            grid, options = d.x(d.n, d.side, d.side, 2, seed=1), {"align_corners": align % 2}
            yield d.case("GridSample", d.image(), grid, mode=mode, padding_mode=padding, **options)
    yield d.case("Resize", d.image(), None, None, sizes, nearest_mode="round_prefer_ceil")
    yield d.case("Resize", d.image(), None, None, sizes, mode="linear", antialias=1, constant=REST)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    region = np.float32([0, 0, 0.2, -0.1, 1, 1, 0.9, 0.7])
    yield d.case("Resize", d.image(), region, None, sizes, constant=REST, **crop)
    yield d.case("Upsample", d.image(), np.float32([1, 1, 2, 2]), constant=REST, opset=9)
    yield d.case("AffineGrid", d.x(d.n, 2, 3), ints(d.n, 3, 4 * d.side, 4 * d.side), constant=REST)

    count = d.n * d.tokens
    boxes = np.sort(d.rng.integers(-2, 2 * d.side, (count, 2, 2)), 1).reshape(count, 4) + 0.25
    images, bins = np.arange(count) % 2, {"output_height": 7, "output_width": 7}
    for options in ({"sampling_ratio": 2}, {}, {"mode": "max", "sampling_ratio": 2}):
        operands = d.x(2, *d.image_shape[1:]), d.typed(boxes), images
        yield d.case("RoiAlign", *operands, spatial_scale=0.5, **bins, **options)
    operands = d.x(2, *d.image_shape[1:]), d.typed(np.c_[images, boxes])
    yield d.case("MaxRoiPool", *operands, pooled_shape=[7, 7], spatial_scale=0.5)
    count = d.n * d.many // 2
    boxes = abs(d.reals(1, count, 4)) * np.float32([200, 200, 60, 60])
    limits = d.one(100, "int64"), d.one(0.5, "float32"), d.one(0.5, "float32")
    scores = d.reals(1, 3, count, seed=1)
    yield d.case(
        "NonMaxSuppression", boxes, scores, *limits, center_point_box=1, constant=(2, 3, 4)
    )
    yield d.case("NonMaxSuppression", boxes, scores, *limits[:2])
    yield d.case("NonMaxSuppression", boxes, scores)


def quantised(d):
    def grid():
        return d.one(0.25, "float32"), d.one(3)

    def each_channel():
        return np.linspace(0.1, 0.3, d.channels, dtype="f"), d.x(d.channels)

    yield d.case("QuantizeLinear", d.reals(*d.any_shape), *grid(), constant=REST)
    yield d.case("QuantizeLinear", d.reals(*d.image_shape), *each_channel(), constant=REST)
    yield d.case("DequantizeLinear", d.any(), *grid(), constant=REST)
    yield d.case("DequantizeLinear", d.image(), *each_channel(), constant=REST)
    steps = abs(d.reals(d.n, d.tokens, d.width // 4)) + 0.5
    blocks = {"axis": 2, "block_size": 4, "constant": REST}
    yield d.case(
        "QuantizeLinear", d.reals(d.n, d.tokens, d.width), steps, d.x(*steps.shape), **blocks
    )
    yield d.case("DequantizeLinear", d.sentences(), steps, **blocks)
    yield d.case("DynamicQuantizeLinear", d.any(), outputs=3)
    for op, shapes in {
        "MatMul": [(d.n, d.tokens, d.width), (d.width, d.width)],
        "Conv": [d.image_shape, (d.channels, d.channels, 3, 3)],
    }.items():
        x, w = (d.x(*shape) for shape in shapes)
        yield d.case(f"{op}Integer", x, w, d.one(1), d.one(2), constant=REST)
        result = d.one(0.7, "float32"), d.one(9)
        yield d.case(f"QLinear{op}", x, *grid(), w, *grid(), *result, constant=REST)
