"""Random quantised ONNX layers, in each of their spellings.

A family gives its result and the fused operator that it must become.
"""

import numpy as np

from tests.support.tflite_models import random_values


def _grid(case, dtype=None, scale=0.05):
    dtype = np.dtype(dtype or case.pick("int8", "uint8"))
    zero_point = np.iinfo(dtype).min + case.int(90, 160)
    return np.float32(scale * case.rng.uniform(0.5, 2)), dtype.type(zero_point)


def _stored(case, shape, dtype):
    return case.tensor(shape, value=random_values(case.rng, shape, dtype))


def _real(case, shape, grid=None):
    grid = grid or _grid(case)
    stored = _stored(case, shape, grid[1].dtype)
    return case.node("DequantizeLinear", stored, *map(case.constant, grid))


def _quantised(case, real, grid=None):
    if case.chance(0.3):
        real = case.node("Clip", real, *(case.constant(x, "float32") for x in (-1, 2.5)))
    return case.node("QuantizeLinear", real, *map(case.constant, grid or _grid(case)))


def _weights(case, shape, axis, dtype=None):
    """Stored values, scales and zero points, the last two for the tensor or for each channel."""
    dtype, channels = dtype or case.pick("int8", "uint8"), case.pick((), shape[axis])
    scale = case.rng.uniform(0.005, 0.01, channels) * np.sqrt(shape[axis] / np.prod(shape))
    zero_point = np.iinfo(dtype).min + 128 + case.rng.integers(-9, 9, channels) * case.chance()
    values = random_values(case.rng, shape, dtype)
    return case.constant(values), case.constant(scale, "float32"), case.constant(zero_point, dtype)


def _geometry(case):
    rank = case.pick(1, 2, 2, 2, 3)
    window = {"strides": case.ints(1, 3, rank), "dilations": case.ints(1, 2, rank)}
    return (
        case.ints(7, 12, rank),
        case.ints(1, 3, rank),
        window | {"pads": case.ints(0, 2, 2 * rank)},
    )


def _convolution_operands(case):
    sizes, kernel, window = _geometry(case)
    groups, inputs, outputs = case.pick((1, 3, 8), (1, 40, 70), (3, 5, 18), (37, 1, 1), (4, 1, 2))
    x, w = (case.int(1, 2), groups * inputs, *sizes), (groups * outputs, inputs, *kernel)
    return x, w, window | {"group": groups}


def _finished(case, y):
    """In 8 bits, or in float32 with a residual and an activation."""
    if case.chance(0.7):
        return _quantised(case, y)
    case.outputs = [y]
    y = case.node("Add", y, case.tensor(case.expected()[0].shape)) if case.chance() else y
    return case.activation(y)


def convolution(case):
    x, w, window = _convolution_operands(case)
    weights = case.node("DequantizeLinear", *_weights(case, w, 0), axis=0)
    bias = [case.constant(case.values(w[:1]))] * case.chance()
    return _finished(
        case, case.node("Conv", _real(case, x), weights, *bias, **window)
    ), "QuantisedConv"


def transposed(case):
    (sizes, kernel, window), channels = _geometry(case), case.pick(3, 20)
    weights = case.node("DequantizeLinear", *_weights(case, (5, channels, *kernel), 1), axis=1)
    inputs = _real(case, (2, 5, *sizes)), weights, case.constant(case.values([channels]))
    return _finished(case, case.node("ConvTranspose", *inputs, **window)), "QuantisedConvTranspose"


def matmul(case):
    front, depth, columns = case.shape(1, 3), case.pick(1, 7, 300), case.pick(1, 19, 130)
    if case.chance(0.3):
        right = _real(case, (*front[:-1], depth, columns), _grid(case, scale=0.002))
    else:
        right = case.node("DequantizeLinear", *_weights(case, (depth, columns), 1), axis=1)
    y = case.node("MatMul", _real(case, (*front, depth)), right)
    y = case.node("Add", case.constant(case.values([columns])), y) if case.chance() else y
    return _finished(case, y), "QuantisedMatMul"


def gemm(case):
    weights = case.node("DequantizeLinear", *_weights(case, (21, 35), 0), axis=0)
    steps = case.constant(case.rng.integers(-9999, 9999, 21), "int32")
    bias = case.node("DequantizeLinear", steps, case.constant(1e-4, "float32"))
    y = case.node("Gemm", _real(case, (case.int(1, 9), 35)), weights, bias, transB=1)
    return _finished(case, y), "QuantisedMatMul"


def operator_form(case):
    """With uint8 weights, for which onnxruntime's own kernels do not saturate."""
    first, last = (list(map(case.constant, _grid(case, "uint8"))) for _ in range(2))
    if case.chance():
        inputs = _stored(case, (2, 9, 33), "uint8"), *first, *_weights(case, (33, 18), 1, "uint8")
        return case.node("QLinearMatMul", *inputs, *last), "QuantisedMatMul"
    x, w, window = _convolution_operands(case)
    weights = *_weights(case, w, 0, "uint8")[:2], case.constant(120, "uint8")
    bias = case.constant(case.rng.integers(-999, 999, w[0]), "int32")
    inputs = _stored(case, x, "uint8"), *first, *weights, *last, bias
    return case.node("QLinearConv", *inputs, **window), "QuantisedConv"


def dynamic(case):
    op = case.pick("Conv", "MatMul")
    x, w, window = (
        ([*case.shape(1, 2), 70], (70, 37), {}) if op == "MatMul" else _convolution_operands(case)
    )
    stored, scale, zero_point = case.node("DynamicQuantizeLinear", case.tensor(x), outputs=3)
    weights, weight_scale, weight_zero = _weights(case, w, -1, "uint8")
    if op == "Conv":
        weight_scale, weight_zero = case.constant(0.002, "float32"), case.constant(131, "uint8")
    y = case.node(f"{op}Integer", stored, weights, zero_point, weight_zero, **window)
    if case.chance(0.7):
        y = case.node("Mul", case.node("Cast", y, to=1), case.node("Mul", scale, weight_scale))
        bias = case.values([37] if op == "MatMul" else [w[0], *[1] * (len(w) - 2)])
        y = _finished(case, case.node("Add", y, case.constant(bias)))
    return y, f"Quantised{op}"


def binary(case):
    op, shape = case.pick("Add", "Sub", "Mul", "PRelu"), case.shape()
    other = [case.pick(1, size, size) for size in shape][case.int(0, 1) :]
    y = case.node(op, _real(case, shape), _real(case, other, _grid(case, scale=0.02)))
    return _quantised(case, y), "QuantisedBinary"


def lookup(case):
    x = _real(case, case.pick(case.shape(), [3, 4099]))
    y = case.node(case.pick("Sigmoid", "Tanh", "Elu", "Abs", "Gelu", "HardSwish"), x)
    return _quantised(case, case.node("Mul", x, y) if case.chance() else y), "QuantisedLookup"


def pool(case):
    (sizes, kernel, window), grid = _geometry(case), _grid(case)
    window |= {"kernel_shape": kernel, "pads": [size // 2 for size in kernel] * 2}
    shape, window["ceil_mode"] = (2, case.pick(1, 5, 40), *sizes), case.int(0, 1)
    if case.chance(0.2):
        y = case.node("MaxPool", _stored(case, shape, grid[1].dtype), **window)
        real = case.node("DequantizeLinear", y, *map(case.constant, grid))
        return real, "QuantisedPool"
    y = case.node(case.pick("AveragePool", "MaxPool"), _real(case, shape, grid), **window)
    return _quantised(case, y, grid), "QuantisedPool"


def mean(case):
    shape = case.shape(3, 4)
    axes = case.constant(case.rng.permutation(len(shape))[: case.int(1, len(shape))] - len(shape))
    x = _real(case, shape)
    y = case.node("ReduceMean", x, axes, keepdims=case.int(0, 1))
    y = y if case.chance(0.7) else case.nodes.pop() and case.node("GlobalAveragePool", x)
    return _quantised(case, y), "QuantisedMean"


def resize(case):
    grid, mode = _grid(case), case.pick("align_corners", "asymmetric", "half_pixel")
    x = _real(case, (2, channels := case.pick(1, 5, 40), *case.ints(1, 7, 2)), grid)
    sizes = case.constant([2, channels, *case.ints(2, 15, 2)])
    y = case.node("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode=mode)
    return case.node("QuantizeLinear", y, *map(case.constant, grid)), "QuantisedResize"


def movement(case):
    grid, shape = _grid(case), (2, 4, 3, 5)
    parts = _real(case, shape, grid), _real(case, shape)
    op, operands, attributes = case.pick(
        ("Transpose", [], {}), ("Flatten", [], {}), ("Pad", [case.constant([0, 1, 0, 2] * 2)], {})
    )
    y = case.node("Concat", *parts, axis=case.int(0, 3))
    parameters = list(map(case.constant, grid))
    y = case.node("DequantizeLinear", case.node("QuantizeLinear", y, *parameters), *parameters)
    y = case.node(op, y, *operands, **attributes)
    return case.node("QuantizeLinear", y, *parameters), "QuantisedLookup"


def conversion(case):
    shape, dtype = case.shape(), case.pick("int8", "uint8", "int16", "uint16")
    axis = case.int(-len(shape), len(shape) - 1)
    count = case.pick((), shape[axis])
    scale = case.constant(case.rng.uniform(0.001, 0.05, count), "float32")
    zero_point = case.constant(case.rng.integers(0, 100, count), dtype)
    y = case.node("QuantizeLinear", case.tensor(shape), scale, zero_point, axis=axis)
    if case.chance():
        y = case.node("DequantizeLinear", y, scale, zero_point, axis=axis)
    return y, "QuantizeLinear"


FAMILIES = [
    convolution, transposed, matmul, gemm, operator_form, dynamic, binary, lookup, pool, mean,
    resize, movement, conversion,
]  # fmt: skip
