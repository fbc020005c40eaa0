"""One small TFLite model for each operator and option, in each type that LiteRT has it in."""

import itertools
import zlib
from functools import partial

import numpy as np

from tests.support.tflite_models import ACTIVATIONS, SAME, VALID, Model, random_values

FLOAT, INT8, UINT8, INT32, INT64, BOOL = map(
    np.dtype, ("float32", "int8", "uint8", "int32", "int64", "bool")
)
ALL = (FLOAT, INT8, UINT8)
IMAGE = (2, 7, 6, 5)

CASES = {}
"""By name: a function that gives the model."""


class Sketch(Model):
    """A model whose activations all have one type, with scales that the case's name chooses."""

    def __init__(self, name, dtype):
        super().__init__()
        self.dtype, self.rng = dtype, np.random.default_rng(zlib.crc32(name.encode()))
        self.same = self.grid()

    def grid(self, scale=0.04):
        if self.dtype.itemsize != 1 or self.dtype == BOOL:
            return {}
        middle = np.iinfo(self.dtype).min + 128
        scale = np.float32(scale * self.rng.uniform(0.6, 1.6))
        return {"scale": scale, "zero": middle + int(self.rng.integers(-40, 40))}

    def x(self, shape=IMAGE, **grid):
        return self.input(shape, self.dtype, **grid or self.same)

    def y(self, **grid):
        return self.output((), self.dtype, **grid or self.same)

    def image(self, shape=IMAGE):
        """An input that has been through an image operator, and so is held channels first."""
        window = {"strideW": 1, "strideH": 1, "filterWidth": 1, "filterHeight": 1}
        y = self.tensor(shape, self.dtype, **self.same)
        return self.add("MAX_POOL_2D", [self.x(shape)], y, "Pool2D", **window)

    def values(self, shape, **grid):
        return self.constant(random_values(self.rng, shape, self.dtype), **grid or self.grid())

    def weights(self, shape, axis, storage="channel", bias=True):
        """The weights and the bias of a product, which keeps values in the usual range."""
        rng, channels = self.rng, shape[axis]
        spread = np.float32(np.sqrt(channels / np.prod(shape)))
        if self.dtype == FLOAT and not storage.startswith(("hybrid", "dequantised")):
            w = random_values(rng, shape, FLOAT) * spread
            if storage == "half":
                w = self.add("DEQUANTIZE", [w.astype(np.float16)], self.tensor(shape))
        else:
            per_channel = self.dtype != UINT8 and not storage.endswith("tensor")
            scale = spread / 100 * rng.uniform(0.5, 1.5, channels if per_channel else 1)
            zero, scale = 117 * (self.dtype == UINT8), scale.astype(FLOAT)
            stored = random_values(rng, shape, UINT8 if zero else INT8).clip(-127)
            w = self.constant(stored, scale=scale, zero=zero, axis=axis * per_channel)
            if storage == "dequantised":
                w = self.add("DEQUANTIZE", [w], self.tensor(shape))
        if not bias:
            return w, -1
        if self.dtype == FLOAT:
            return w, random_values(rng, channels, FLOAT)
        steps = rng.integers(-3000, 3000, channels, INT32)
        return w, self.constant(steps, scale=scale * self.same["scale"])


def cases(*variants, types=ALL):
    """Register a builder once for each type and each tuple of its arguments."""

    def register(build):
        for dtype, variant in itertools.product(types, variants or [()]):
            words = [build.__name__, dtype.name, *(str(x).replace(" ", "") for x in variant)]
            CASES["-".join(words)] = partial(_built, "-".join(words), dtype, build, variant)
        return build

    return register


def _built(name, dtype, build, variant):
    model = Sketch(name, dtype)
    build(model, *variant)
    model.record_shapes()
    return model


def _window(padding, strides, activation):
    fused = getattr(ACTIVATIONS, activation)
    padding = {"same": SAME, "valid": VALID}[padding]
    return {"padding": padding, "fusedActivationFunction": fused} | dict(
        zip(("strideH", "strideW"), strides, strict=True)
    )


_WINDOWS = [
    ((3, 3), "same", (1, 1), "NONE"),
    ((3, 3), "same", (2, 2), "RELU"),
    ((2, 4), "same", (3, 1), "RELU6"),
    ((3, 2), "valid", (1, 2), "RELU_N1_TO_1"),
    ((1, 1), "same", (2, 2), "NONE"),
]
_STORAGES = ("half", "dequantised", "hybrid", "hybrid_tensor")


@cases(*[((3, 3), "same", (1, 1), "RELU", x) for x in _STORAGES], types=[FLOAT])
@cases(((1, 1), "same", (1, 1), "RELU", "hybrid"), types=[FLOAT])
@cases(((3, 3), "same", (1, 1), "NONE", "tensor"), types=[INT8])
@cases(((3, 3), "same", (1, 1), "NONE", "channel", (1, 1), 2), types=[FLOAT, INT8])
@cases(*_WINDOWS, ((1, 1), "valid", (1, 1), "NONE"), ((3, 2), "same", (1, 1), "NONE", "", (2, 3)))
def conv(m, kernel, padding, strides, activation, storage="", dilations=(1, 1), groups=1):
    options = _window(padding, strides, activation)
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    inputs = [m.x((2, 7, 6, 5 * groups)), *m.weights((22, *kernel, 5), 0, storage)]
    m.add("CONV_2D", inputs, m.y(**m.grid()), "Conv2D", **options)


@cases(((3, 3), "same", (1, 1), "NONE", 1, 1, "hybrid"), types=[FLOAT])
@cases(*_WINDOWS, ((3, 3), "same", (1, 1), "NONE", 3), ((3, 3), "valid", (1, 1), "NONE", 1, 2))
def depthwise(m, kernel, padding, strides, activation, multiplier=1, dilation=1, storage=""):
    options = _window(padding, strides, activation) | {"depthMultiplier": multiplier}
    options |= {"dilationHFactor": dilation, "dilationWFactor": dilation}
    inputs = [m.x((2, 7, 6, 19)), *m.weights((1, *kernel, 19 * multiplier), 3, storage)]
    m.add("DEPTHWISE_CONV_2D", inputs, m.y(**m.grid()), "DepthwiseConv2D", **options)


@cases(
    ((3, 3), "same", (2, 2), "NONE", (14, 12)),
    ((3, 3), "same", (2, 2), "NONE", (13, 11)),
    ((4, 2), "same", (2, 2), "RELU", (14, 12), False),
    ((1, 1), "same", (2, 3), "NONE", (14, 18)),
    ((3, 2), "valid", (2, 1), "RELU6", (15, 7)),
    ((3, 3), "valid", (2, 2), "NONE", (16, 14)),
)
def transposed(m, kernel, padding, strides, activation, sizes, bias=True):
    w, b = m.weights((9, *kernel, 5), 0, bias=bias)
    inputs = [[2, *sizes, 9], w, m.x(), *[b] * bias]
    options = _window(padding, strides, activation)
    m.add("TRANSPOSE_CONV", inputs, m.y(**m.grid()), "TransposeConv", **options)


@cases(*[((2, 3, 35), True, "RELU", x) for x in _STORAGES], types=[FLOAT])
@cases(((4, 35), False, "NONE", "hybrid"), types=[FLOAT])
@cases(((4, 35), False, "NONE", "tensor"), types=[INT8])
@cases(((1, 35), False, "NONE"), ((2, 3, 35), True, "RELU6"), ((2, 7, 5), False, "RELU", "", False))
def dense(m, shape, keep, activation, storage="", bias=True):
    options = {"keepNumDims": keep, "fusedActivationFunction": getattr(ACTIVATIONS, activation)}
    inputs = [m.x(shape), *m.weights((21, 35), 0, storage, bias)]
    m.add("FULLY_CONNECTED", inputs, m.y(**m.grid()), "FullyConnected", **options)


@cases(
    ((2, 3, 4, 7), (2, 3, 7, 19), False, False),
    ((3, 7, 4), (3, 5, 7), True, True),
    ((2, 1, 4, 7), (3, 5, 7), False, True),
    ((2, 4, 7), (7, 5), False, False),
    types=(FLOAT, INT8),
)
def batch_matmul(m, a, b, swap_a, swap_b):
    inputs = [m.x(a), m.x(b, **m.grid(0.005))]
    m.add("BATCH_MATMUL", inputs, m.y(**m.grid()), "BatchMatMul", adjX=swap_a, adjY=swap_b)


@cases(("L2_POOL_2D", *_WINDOWS[1]), types=[FLOAT])
@cases(*[(op, *w) for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D") for w in _WINDOWS[:4]])
@cases(("AVERAGE_POOL_2D", (7, 6), "valid", (1, 1), "NONE"))
def pool(m, op, kernel, *window):
    options = _window(*window) | {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    m.add(op, [m.x((2, 7, 6, 19))], m.y(), "Pool2D", **options)


@cases(("DIV", (6, 1), "RELU6"), types=[FLOAT])
@cases(
    *[(op, IMAGE, "NONE") for op in ("ADD", "SUB", "MUL")],
    ("ADD", (5,), "RELU"),
    ("SUB", (), "RELU6"),
    ("MUL", (2, 1, 1, 5), "RELU_N1_TO_1"),
    ("MUL", (2, 7, 6, 1), "NONE"),
)
def arithmetic(m, op, shape, activation):
    other = m.x(shape, **m.grid()) if len(shape) != 1 else m.values(shape)
    fused = {"fusedActivationFunction": getattr(ACTIVATIONS, activation)}
    m.add(op, [other, m.image()], m.y(**m.grid(0.07)), op.title(), **fused)


@cases(types=(INT8, UINT8))
def divide(m):
    grid = m.grid()
    divisors = m.constant((grid["zero"] + np.array([-20, -9, 11, 25, 14])).astype(m.dtype), **grid)
    m.add("DIV", [m.x(), divisors], m.y(**m.grid()), "Div")


@cases(((1, 1, 5),), ((7, 6, 5),))
def prelu(m, shape):
    m.add("PRELU", [m.image(), m.values(shape, **m.grid(0.004))], m.y(**m.grid()))


@cases(("POW",), ("FLOOR_DIV",), ("FLOOR_MOD",), ("ADD_N",), types=[FLOAT])
@cases(("FLOOR_DIV",), ("FLOOR_MOD",), types=[INT32])
@cases(("SQUARED_DIFFERENCE",), types=(FLOAT, INT8))
@cases(("MAXIMUM",), ("MINIMUM",))
def pair(m, op):
    other = np.array([2, -3, 1, 4, -2], m.dtype) if op.startswith(("POW", "FLOOR")) else m.x()
    m.add(op, [m.x(), other], m.y())


@cases(
    *[
        (op,)
        for op in ["ABS", "CEIL", "COS", "EXP", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE"]
    ],
    types=[FLOAT],
)
@cases(("LOG",), ("SQRT",), ("RSQRT",), ("ZEROS_LIKE",), types=[FLOAT])
@cases(("ELU",), ("ABS",), ("EXP",), ("GELU", "Gelu"), types=[INT8])
@cases(("ELU",), ("GELU", "Gelu"), ("GELU", "Gelu", "approximate", True), types=[FLOAT])
@cases(*[(op,) for op in ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"]])
@cases(("LEAKY_RELU", "LeakyRelu", "alpha", 0.2))
@cases(("QUANTIZE",), types=(INT8, UINT8))
def function(m, op, kind=None, *option):
    x = m.x((4, 16, 16, 3))
    x = m.add("ABS", [x], m.tensor(())) if op in ("LOG", "SQRT", "RSQRT") else x
    m.add(op, [x], m.y(**m.grid(0.03)), kind, **dict([option] if option else []))


@cases(("LOG_SOFTMAX",), ("L2_NORMALIZATION", "L2Norm"), types=[FLOAT])
@cases(("LOGISTIC",), ("TANH",), ("SOFTMAX", "Softmax", 1.0), ("SOFTMAX", "Softmax", 0.3))
def bounded(m, op, kind=None, beta=None):
    low = 0 if m.dtype == FLOAT else np.iinfo(m.dtype).min
    grid = (
        {"scale": 1 / 128, "zero": low + 128} if op == "TANH" else {"scale": 1 / 256, "zero": low}
    )
    m.add(op, [m.image()], m.y(**m.same and grid), kind, **{"beta": beta} if beta else {})


@cases(("float32",), ("int8",), ("uint8",), types=(INT8, UINT8))
def convert(m, other):
    other, zero = np.dtype(other), m.same["zero"] - np.iinfo(m.dtype).min
    if other == FLOAT:
        m.add("QUANTIZE", [m.input(IMAGE)], m.y())
        m.add("DEQUANTIZE", [m.image()], m.output(()))
    else:
        y = m.output((), other, m.same["scale"], zero + np.iinfo(other).min)
        m.add("QUANTIZE", [m.x()], y)


@cases(*[(op, [1, 3], False) for op in ("SUM", "REDUCE_PROD")], types=[FLOAT])
@cases(("REDUCE_ANY", [1], False), ("REDUCE_ALL", [-1], True), types=[BOOL])
@cases(*[("MEAN", axes, keep) for axes in ([1, 2], [-1], [0, 2, 2]) for keep in (False, True)])
@cases(("MEAN", [0, 1, 2, 3], False), ("REDUCE_MAX", [1, 2], True), ("REDUCE_MIN", [3], False))
def reduce(m, op, axes, keep):
    x, y = m.x() if m.dtype == BOOL else m.image(), m.y(**m.grid(0.01) if op == "MEAN" else {})
    m.add(op, [x, axes], y, "Reducer", keepDims=keep)


@cases(("ARG_MAX", 3, "int64"), ("ARG_MAX", 1, "int32"), ("ARG_MIN", -2, "int32"))
def arg(m, op, axis, dtype):
    y = m.output((), dtype)
    kind = op.title().replace("_", "")
    m.add(op, [m.image(), [axis]], y, kind, outputType=m.graph.tensors[y].type)


@cases(
    *itertools.product(
        ("BILINEAR", "NEAREST_NEIGHBOR"),
        ((14, 12), (10, 4), (1, 9)),
        ("plain", "alignCorners", "halfPixelCenters"),
    )
)
def resize(m, method, sizes, mode):
    kind, options = (
        f"Resize{method.title().replace('_', '')}",
        {} if mode == "plain" else {mode: True},
    )
    m.add(f"RESIZE_{method}", [m.x(), list(sizes)], m.y(), kind, **options)


_PADS = [[0, 0], [1, 2], [3, 0], [0, 2]]


@cases(
    ("RESHAPE", [[6, -1, 5]]),
    ("RESHAPE", [], "Reshape", {"newShape": [-1, 10]}),
    ("TRANSPOSE", [[2, 0, 3, 1]]),
    ("TRANSPOSE", [[0, 3, 1, 2]]),
    ("EXPAND_DIMS", [[-2]]),
    ("PAD", [_PADS]),
    ("MIRROR_PAD", [_PADS], "MirrorPad", {"mode": 0}),
    ("MIRROR_PAD", [_PADS], "MirrorPad", {"mode": 1}),
    ("SLICE", [[0, 2, 1, 1], [-1, 3, -1, 2]]),
    ("GATHER", [[[4, 0], [1, 1]]], "Gather", {"axis": -1}),
    ("GATHER", [[[4, 0], [1, 6]]], "Gather", {"axis": 1, "batchDims": 1}),
    ("GATHER_ND", [[[1, 3], [0, 6]]]),
    ("TILE", [[1, 2, 1, 3]]),
    ("BROADCAST_TO", [[3, *IMAGE]]),
    ("REVERSE_V2", [[1]]),
    ("SPACE_TO_BATCH_ND", [[2, 3], [[1, 2], [0, 3]]]),
    ("BATCH_TO_SPACE_ND", [[1, 2], [[1, 0], [2, 1]]]),
)
def move(m, op, operands, kind=None, options=None):
    m.add(op, [m.image(), *operands], m.y(), kind, **options or {})


@cases(
    ([0, 1, 1, 0], [2, -1, 9, 4], [1, 2, 1, 3], {}),
    ([1, 5, -1, 0], [0, 0, 0, 0], [-1, -2, -1, 1], {"beginMask": 8, "endMask": 13}),
    ([1, 0, -1], [2, 3, 0], [1, 1, 1], {"shrinkAxisMask": 5}),
    ([0, 2], [0, 3], [1, 1], {"ellipsisMask": 1, "shrinkAxisMask": 2}),
    ([1, 0, 2], [2, 0, 5], [1, 1, 1], {"newAxisMask": 2, "shrinkAxisMask": 1}),
    types=(FLOAT, INT8),
)
def strided_slice(m, starts, ends, steps, masks):
    m.add("STRIDED_SLICE", [m.image(), starts, ends, steps], m.y(), "StridedSlice", **masks)


@cases(([],), ([-2],))
def squeeze(m, axes):
    m.add("SQUEEZE", [m.image((2, 1, 1, 5))], m.y(), "Squeeze", squeezeDims=axes)


@cases()
def pad_with_value(m):
    m.add("PADV2", [m.image(), _PADS, m.values((1,), **m.same)], m.y())


@cases(("DEPTH_TO_SPACE",), ("SPACE_TO_DEPTH",))
def blocks(m, op):
    m.add(op, [m.x((2, 4, 6, 12))], m.y(), op.title().replace("_", ""), blockSize=2)


@cases((3, True), types=[UINT8])
@cases((-1,), (1,))
def concatenate(m, axis, rescaled=False):
    inputs = [m.image(), m.x(**m.grid() if rescaled else {}), m.values(IMAGE, **m.same)]
    m.add("CONCATENATION", inputs, m.y(), "Concatenation", axis=axis)


@cases((0,), (-1,))
def pack(m, axis):
    m.add("PACK", [m.image(), m.x()], m.y(), "Pack", axis=axis, valuesCount=2)


@cases()
def split(m):
    x = m.image()
    m.add("SPLIT", [np.int32(2), x], [m.y() for _ in range(3)], "Split", numSplits=3)
    m.add(
        "SPLIT_V", [x, [1, -1, 2], np.int32(-1)], [m.y() for _ in range(3)], "SplitV", numSplits=3
    )
    m.add("UNPACK", [x], [m.y(), m.y()], "Unpack", num=2, axis=0)


@cases(
    *[(op,) for op in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]],
    types=[INT32],
)
def compare(m, op):
    a, b = m.x(), m.x()
    chosen = m.add(op, [a, b], m.tensor((), BOOL))
    m.add("SELECT_V2", [m.add("LOGICAL_NOT", [chosen], m.tensor((), BOOL)), a, b], m.y())
    m.add("SELECT", [m.input((2,), BOOL), a, b], m.y())
    for logical in ("LOGICAL_AND", "LOGICAL_OR"):
        m.add(logical, [chosen, m.input(IMAGE, BOOL)], m.output((), BOOL))


@cases(types=[FLOAT])
def along_an_axis(m):
    terms = {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.6}
    m.add("LOCAL_RESPONSE_NORMALIZATION", [m.x()], m.y(), "LocalResponseNormalization", **terms)
    m.add("CUMSUM", [m.x(), np.int32(1)], m.y(), "Cumsum", exclusive=True, reverse=True)
    m.add("TOPK_V2", [m.x(), np.int32(2)], [m.y(), m.output((), INT32)])
    m.add("CAST", [m.image()], m.output((), INT32))


@cases(("plain",), ("tensor",), ("rows",), types=[FLOAT])
def embedding(m, scales):
    table = random_values(m.rng, (6, 9), FLOAT if scales == "plain" else INT8)
    scale = {"plain": None, "tensor": 0.1, "rows": np.arange(1, 7) / 8}[scales]
    indices = m.add("ARG_MAX", [m.x((4, 6)), [1]], m.tensor((4,), INT32), "ArgMax", outputType=2)
    m.add("EMBEDDING_LOOKUP", [indices, m.constant(table, scale=scale)], m.y())


@cases((-1,), (1,), types=[INT32])
def one_hot(m, axis):
    values = np.float32(2), np.float32(-1)
    m.add("ONE_HOT", [m.x((3, 9)), np.int32(5), *values], m.output(()), "OneHot", axis=axis)


@cases(types=[INT8])
def layer_norm_parts(m):
    positive = {"scale": 0.01, "zero": -128}
    m.add("RSQRT", [m.x(**positive)], m.y(scale=0.02, zero=-128))
    m.add("SUM", [m.x(), [3]], m.y(**m.grid(0.1)), "Reducer")
    m.add("L2_NORMALIZATION", [m.x()], m.y(scale=1 / 128, zero=0), "L2Norm")
    m.add("LOG_SOFTMAX", [m.x()], m.y(scale=1 / 16, zero=127))


@cases(types=[np.dtype("int16")])
def sixteen_bits(m):
    scales = m.rng.uniform(0.001, 0.002, 9).astype(FLOAT)
    w = m.constant(random_values(m.rng, (9, 3, 3, 5), INT8).clip(-127), scale=scales)
    bias = m.constant(m.rng.integers(-(10**6), 10**6, 9), scale=scales * np.float32(1e-4))
    inputs, options = [m.x(scale=1e-4), w, bias], _window("same", (1, 1), "RELU")
    m.add("CONV_2D", inputs, m.y(scale=2e-4), "Conv2D", **options)


@cases(types=[FLOAT])
def computed_shapes(m):
    """What the converter writes for a model whose batch size is left open."""

    def integers(op, inputs, shape, *kind, **options):
        return m.add(op, inputs, m.tensor(shape, INT32), *kind, **options)

    x, zero = m.image((-1, 4, 6, 5)), np.int32(0)
    shape = integers("SHAPE", [x], (4,), "Shape", outType=2)
    batch = integers("STRIDED_SLICE", [shape, [0], [1], [1]], (), "StridedSlice", shrinkAxisMask=1)
    sizes = integers("PACK", [batch, *np.int32([8, 12, 3])], (4,), "Pack", valuesCount=4)
    w, _ = m.weights((3, 3, 3, 5), 0)
    y = m.output((-1, 8, 12, 3))
    m.add("TRANSPOSE_CONV", [sizes, w, x], y, "TransposeConv", strideH=2, strideW=2)
    m.add(
        "RESHAPE", [y, integers("PACK", [batch, np.int32(-1)], (2,), "Pack", valuesCount=2)], m.y()
    )
    m.add("SLICE", [y, [0, 0, 0, 0], sizes], m.y())
    m.add("STRIDED_SLICE", [y, [0, 1, 0, 0], shape, [1] * 4], m.y(), "StridedSlice", endMask=8)
    m.add("FILL", [shape, np.float32(2.5)], m.y())
    m.add("RANGE", [zero, batch, np.int32(1)], m.output((), INT32))
    m.add(
        "RESIZE_BILINEAR", [y, integers("SLICE", [shape, [1], [2]], (2,))], m.y(), "ResizeBilinear"
    )


def network(dtype, batch=1):
    """A classifier in small, with a residual."""
    m, image = Sketch("network", dtype), (batch, 6, 6, 24)

    def made(name, shape=image):
        return m.tensor(shape, dtype, name=name, **m.same)

    x = m.input((batch, 12, 12, 3), dtype, name="image", **m.same)
    inputs, options = [x, *m.weights((24, 3, 3, 3), 0)], _window("same", (2, 2), "RELU")
    stem = m.add("CONV_2D", inputs, made("stem/Relu;stem/Conv2D"), "Conv2D", **options)
    inputs, options = [stem, *m.weights((1, 3, 3, 24), 3)], _window("same", (1, 1), "NONE")
    x = m.add(
        "DEPTHWISE_CONV_2D",
        inputs,
        made("depthwise"),
        "DepthwiseConv2D",
        depthMultiplier=1,
        **options,
    )
    x = m.add("ADD", [m.add("HARD_SWISH", [x], made("swish")), stem], made("sum"), "Add")
    x = m.add("MEAN", [x, [1, 2]], made("mean", (batch, 24)), "Reducer")
    inputs = [x, *m.weights((10, 24), 0)]
    x = m.add("FULLY_CONNECTED", inputs, made("dense", (batch, 10)), "FullyConnected")
    grid = m.same and {"scale": 1 / 256, "zero": np.iinfo(dtype).min}
    m.add("SOFTMAX", [x], m.output((batch, 10), dtype, name="scores", **grid), "Softmax", beta=1)
    return m
