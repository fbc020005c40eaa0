"""For each family of operators, a function that adds a random member to a `Case`."""

import math

import numpy as np

CHANNELS = (1, 2, 3, 5, 8, 13, 16, 17, 24, 35)


def _window(c, rank):
    kernel, dilations = c.ints(1, 4, rank), c.ints(1, 2, rank) if c.chance(0.3) else [1] * rank
    sizes = [(k - 1) * d + c.int(1, 20 // rank) for k, d in zip(kernel, dilations, strict=True)]
    attributes = {"kernel_shape": kernel, "strides": c.ints(1, 3, rank), "dilations": dilations}
    if c.chance(0.7):
        attributes["pads"] = [c.int(0, k - 1) for k in kernel * 2]
    return sizes, attributes


def _convolve(c, sizes, groups, depth, columns, **attributes):
    x = c.tensor([c.int(1, 2), groups * depth, *sizes])
    operands = [c.weights(groups * columns, depth, *attributes["kernel_shape"])]
    operands += [c.weights(groups * columns)] * c.chance()
    c.outputs = [y := c.node("Conv", x, *operands, group=groups, **attributes)]
    return c.activation(c.node("Add", y, c.tensor(c.expected()[0].shape)) if c.chance(0.4) else y)


def convolution(c):
    sizes, window = _window(c, c.pick(1, 2, 2, 2, 3))
    return _convolve(
        c, sizes, c.pick(1, 1, 2, 3), c.pick(*CHANNELS[1:]), c.pick(*CHANNELS), **window
    )


def depthwise(c):
    sizes, window = _window(c, c.pick(1, 2, 2))
    return _convolve(c, sizes, c.pick(*CHANNELS[1:]), 1, c.pick(1, 1, 2), **window)


def mobile_block(c):
    """A 3x3 depthwise or a 1x1 convolution, with the shapes that have kernels of their own."""
    sizes, channels = [c.pick(3, 7, 16, 31), c.pick(7, 8, 13, 14, 15, 28, 37)], c.pick(8, 24, 168)
    if c.chance():
        return _convolve(c, sizes, 1, channels, c.pick(16, 24, 32, 72), kernel_shape=[1, 1])
    window = {"pads": c.ints(0, 1, 4) if c.chance() else [1] * 4, "strides": [c.int(1, 2)] * 2}
    return _convolve(c, sizes, channels, 1, 1, kernel_shape=[3, 3], **window)


def narrow_groups(c):
    (sizes, window), width = _window(c, c.pick(1, 2, 2)), c.pick(2, 4, 4, 8)
    return _convolve(c, sizes, c.pick(2, 3, 5, 9), width, width, **window)


def winograd(c):
    window = {"kernel_shape": [3, 3], "pads": c.ints(0, 2, 4) if c.chance() else [1] * 4}
    sizes = [c.pick(7, 8, 14, 23, 41) for _ in range(2)]
    return _convolve(c, sizes, 1, c.pick(16, 19, 40), c.pick(16, 21, 48), **window)


def wide_product(c):
    """With terms and columns enough to be paired, directly or between Winograd's transforms."""
    depth, columns = c.pick((64, 192), (136, 96), (200, 64))
    if c.chance(0.25):
        y = c.node("MatMul", c.tensor([*c.shape(1, 2), 8 * depth]), c.weights(8 * depth, columns))
        return c.activation(c.node("Add", y, c.weights(columns)))
    sizes, window = _window(c, c.pick(1, 2, 2))
    if c.chance(0.4):
        sizes, window = [c.pick(7, 14, 23), 14], {"kernel_shape": [3, 3], "pads": [1] * 4}
    return _convolve(c, sizes, 1, depth, columns, **window)


def transposed_convolution(c):
    rank, groups, depth, columns = (
        c.pick(1, 2, 2, 3),
        c.pick(1, 1, 3),
        c.pick(1, 5, 16),
        c.pick(1, 9, 17),
    )
    if c.chance(0.3):
        groups, depth, columns = c.pick(*CHANNELS), 1, 1
    sizes, window = _window(c, rank)
    window["output_padding"] = [c.int(0, stride - 1) for stride in window["strides"]]
    operands = [c.weights(groups * depth, columns, *window["kernel_shape"])]
    operands += [c.weights(groups * columns)] * c.chance()
    c.special = False  # zero padding meets no weight in onnxruntime's method
    x = c.tensor([c.int(1, 2), groups * depth, *sizes])
    return c.node("ConvTranspose", x, *operands, group=groups, **window)


def pool(c):
    sizes, window = _window(c, c.pick(1, 2, 2))
    op = c.pick("MaxPool", "AveragePool")
    if op == "AveragePool":
        window["count_include_pad"] = c.int(0, 1)
    c.special &= op == "AveragePool"  # onnxruntime's maximum of NaN depends on where it stands
    x = c.tensor([c.int(1, 2), c.pick(*CHANNELS), *sizes])
    return c.node(op, x, ceil_mode=c.int(0, 1), **window)


def dense_layer(c):
    *rows, depth = c.shape()
    x, results = c.tensor([*rows, depth]), []
    for _ in range(c.pick(1, 1, 3)):
        columns = c.pick(*CHANNELS)
        y = c.node("MatMul", x, c.weights(depth, columns))
        results.append(c.node("Add", y, c.weights(columns)) if c.chance() else y)
    if len(results) == 1 and c.chance():
        return c.activation(c.node("Add", results[0], c.tensor([*rows, columns])))
    return results


def _broadcastable(c, shape):
    return [size if c.chance(0.7) else 1 for size in shape[c.int(0, len(shape)) * c.chance() :]]


def matmul(c):
    batch, (m, k, n) = c.ints(1, 3, c.int(0, 2)), (c.pick(*CHANNELS) for _ in range(3))
    a = [*_broadcastable(c, batch), m, k] if c.chance(0.85) else [k]
    b = [*_broadcastable(c, batch), k, n] if c.chance(0.85) else [k]
    return c.node("MatMul", c.tensor(a), c.tensor(b))


def gemm(c):
    (m, k, n), flips = (c.pick(*CHANNELS) for _ in range(3)), c.ints(0, 1, 2)
    a, b = (
        shape[:: -1 if flip else 1] for shape, flip in zip(([m, k], [k, n]), flips, strict=True)
    )
    operands = [c.tensor(a), c.tensor(b) if c.chance() else c.weights(*b)]
    operands += [c.tensor(_broadcastable(c, [m, n]))] if c.chance() else []
    factors = {"alpha": c.pick(1.0, 0.5), "beta": c.pick(1.0, -2.0)}
    return c.node("Gemm", *operands, transA=flips[0], transB=flips[1], **factors)


def deep_product(c):
    """Deep enough to be summed in parts."""
    if c.chance():
        return _convolve(c, [17, 15], 1, 300, 19, kernel_shape=[3, 3], strides=[2, 2])
    y = c.node(
        "MatMul", c.tensor([c.int(20, 70), depth := c.int(1025, 2500)]), c.weights(depth, 21)
    )
    return c.node("Add", c.node("Add", y, c.weights(21)), c.tensor([1, 21]))


def einsum(c):
    equation = c.pick("bfnd,ndh->bfh", "ibnd,jbnd->bnij", "...ij,...jk->...ik", "ab, cb", "i,j->ji")
    sizes = {letter: c.pick(1, 2, 5, 17) for letter in "abcdfhijkn."}
    a, b = ([sizes[x] for x in term.strip()] for term in equation.split("->")[0].split(","))
    return c.node(
        "Einsum", c.tensor(a), c.tensor(b) if c.chance() else c.weights(*b), equation=equation
    )


def recurrence(c):
    (op, gates), c.special = c.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1)), False
    direction, steps, batch = (
        c.pick("forward", "reverse", "bidirectional"),
        c.int(1, 6),
        c.pick(1, 2, 9),
    )
    ways, depth, size = 1 + (direction == "bidirectional"), c.pick(*CHANNELS), c.pick(*CHANNELS)
    operands = [c.tensor([steps, batch, depth])]
    operands += [c.weights(ways, gates * size, n) for n in (depth, size)]
    operands.append(c.weights(ways, 2 * gates * size) if c.chance(0.8) else "")
    operands.append(c.given(np.array(c.ints(1, steps, batch), "int32")) if c.chance(0.4) else "")
    operands += [
        c.tensor([ways, batch, size]) if c.chance() else "" for _ in range(1 + (op == "LSTM"))
    ]
    attributes = {"linear_before_reset": c.int(0, 1)} if op == "GRU" else {}
    outputs = 3 if op == "LSTM" else 2
    return c.node(
        op, *operands, outputs=outputs, hidden_size=size, direction=direction, **attributes
    )


def attention(c):
    heads, (m, d, n, e) = c.ints(1, 3, c.int(1, 2)), (c.pick(*CHANNELS) for _ in range(4))
    c.special = False
    scores = c.node("MatMul", c.tensor([*heads, m, d]), c.tensor([*heads, d, n]))
    scores = c.node("Mul", scores, c.constant(d**-0.5, "float32"))
    if c.chance(0.7):
        mask = c.values(_broadcastable(c, [*heads, m, n]))
        if mask.ndim:
            mask[..., 1::3] = -np.inf
        scores = c.node("Add", scores, c.tensor(None, value=mask))
    return c.node("MatMul", c.node("Softmax", scores, axis=-1), c.tensor([*heads, n, e]))


UNARY = [
    *("Abs", "Ceil", "Celu", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
    *("HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg", "Reciprocal", "Relu"),
    *("Acos", "Asin", "Atan"),
    *("Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Tanh"),
    "ThresholdedRelu",
]


def unary(c):
    op = c.pick(*UNARY)
    c.special &= op not in ("Celu", "Sign")
    return c.node(op, c.tensor(c.shape(0)))


def arithmetic(c):
    shape, dtype = c.shape(0), c.pick("float32", "float32", "int64", "int32")
    op = c.pick(
        *("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Mean", "Pow", "PRelu"),
        *("Equal", "Less", "GreaterOrEqual", "Where", "Clip"),
    )
    dtype = "float32" if op in ("Pow", "PRelu", "Mean") else dtype
    x = c.tensor(shape if op == "PRelu" else _broadcastable(c, shape), dtype)
    other = c.values(_broadcastable(c, shape), dtype)
    if op == "Clip":
        return c.node(op, x, c.pick("", c.constant(-1, dtype)), c.given(np.array(1, dtype)))
    if op == "Pow" and c.chance(0.7):
        return c.node(op, x, c.constant(c.pick(-1, 0.5, 2, 3, 4), dtype))
    y = c.tensor(None, value=np.where(other == 0, 3, other).astype(dtype))
    if op == "Where":
        return c.node(op, c.tensor(_broadcastable(c, shape), "bool"), x, y)
    if op == "Mod":
        c.special = False
        return c.node(op, x, y, fmod=int(dtype == "float32" or c.chance()))
    return c.node(op, x, y, *[x] * (op in ("Max", "Min", "Mean") and c.chance()))


def logic_and_casts(c):
    shape, c.special = c.shape(0), False
    if c.chance():
        x, y = (c.tensor(_broadcastable(c, shape), "bool") for _ in range(2))
        return c.node("Not", c.node(c.pick("And", "Or", "Xor"), x, y))
    x = c.tensor(shape, c.pick("float32", "float64", "int64", "int8", "uint8", "bool"))
    return c.node("Cast", x, to=c.pick(1, 3, 6, 7, 9, 11))


def reduction(c):
    kinds = "Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "Arg", "Global", "CumSum"
    shape, kind = c.shape(), c.pick(*kinds)
    c.special &= kind in ("Sum", "Mean", "L1", "SumSquare", "CumSum")
    axis, keep = c.int(-len(shape), len(shape) - 1), c.int(0, 1)
    if kind == "Global":
        return c.node(c.pick("GlobalAveragePool", "GlobalMaxPool"), c.tensor([2, 35, *shape[:3]]))
    x = c.tensor(
        shape, c.pick("float32", "int32") if kind in ("Sum", "Max", "Arg", "CumSum") else "float32"
    )
    if kind == "Arg":
        last = c.int(0, 1)
        return c.node(
            c.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=keep, select_last_index=last
        )
    if kind == "CumSum":
        return c.node(kind, x, c.constant(axis), exclusive=keep, reverse=c.int(0, 1))
    axes = [i for i in range(len(shape)) if c.chance()]
    return c.node(f"Reduce{kind}", x, *[c.constant(axes)] * bool(axes), keepdims=keep)


def normalisation(c):
    if c.chance(0.1):
        c.special = False
        return c.node("LRN", c.tensor([2, c.pick(*CHANNELS), 3, 9]), size=c.pick(3, 5), alpha=0.3)
    shape, op = (
        [*c.shape(2, 3), c.pick(5, 40)],
        c.pick(*["Softmax", "LogSoftmax", "Layer", "Instance", "Group", "Batch", "Lp"]),
    )
    c.special &= op == "Batch"
    shape[1] *= 2
    x, axis = c.tensor(shape), c.int(-len(shape), len(shape) - 1)
    if op.endswith("Softmax"):
        return c.node(op, x, axis=axis)
    each = shape[axis:] if op == "Layer" else shape[1:2]
    operands = [c.weights(*each) for _ in range({"Batch": 3, "Lp": 0}.get(op, 2))]
    operands += [c.constant(c.rng.random(each) + 0.1, "float32")] * (op == "Batch")
    attributes = {
        "Layer": {"axis": axis},
        "Group": {"num_groups": 2},
        "Lp": {"axis": axis, "p": c.int(1, 2)},
    }
    return c.node(f"{op}Normalization", x, *operands, **attributes.get(op, {}))


def movement(c):
    shape, dtype = c.shape(), c.pick("float32", "float32", "int64", "uint8")
    x, axis, rank = c.tensor(shape, dtype), c.int(0, len(shape) - 1), len(shape)
    match c.pick("Reshape", "Split", "Concat", "Tile", "Expand", "Pad", "Pad", "Depth", "Trilu"):
        case "Reshape":
            return c.node("Reshape", x, c.constant([math.prod(shape[:axis]), 1, -1]))
        case "Split":
            first = c.int(0, shape[axis])
            return c.node(
                "Split", x, c.constant([first, shape[axis] - first]), axis=axis, outputs=2
            )
        case "Concat":
            other = c.tensor([*shape[:axis], c.int(0, 9), *shape[axis + 1 :]], dtype)
            inner = c.node("Concat", c.node("Abs", x), other, axis=axis)
            return c.node("Concat", x, inner, c.node("Abs", other), axis=axis - rank)
        case "Tile":
            return c.node("Tile", x, c.constant(c.ints(1, 3, rank)))
        case "Expand":
            return c.node("Expand", x, c.constant([2, *(size + (size == 1) for size in shape)]))
        case "Pad":
            mode = c.pick("constant", "constant", "edge", "reflect", "wrap")
            pads = [
                c.int(-(size > 2) * (mode == "constant"), min(3, size - 1)) for size in shape * 2
            ]
            return c.node("Pad", x, c.constant(pads), c.constant(7, dtype), mode=mode)
        case "Trilu":
            return c.node(
                "Trilu", c.tensor([*shape, 9]), c.constant(c.int(-3, 3)), upper=c.int(0, 1)
            )
    x = c.tensor([2, 4 * c.int(1, 5), 2 * c.int(1, 4), 2 * c.int(1, 9)])
    if c.chance():
        return c.node("SpaceToDepth", x, blocksize=2)
    return c.node("DepthToSpace", x, blocksize=2, mode=c.pick("DCR", "CRD"))


def transposition(c):
    shape = [c.pick(1, 3, 8, 21, 67, 130) for _ in range(3)]
    x = c.tensor(shape, c.pick("float32", "int64", "uint8"))
    return c.node("Transpose", x, perm=c.rng.permutation(3).tolist())


def gather(c):
    shape, kind = c.shape(), c.pick("int64", "int32")
    x, axis = c.tensor(shape, c.pick("float32", "int64", "bool")), c.int(0, len(shape) - 1)
    op = c.pick("Gather", "Gather", "GatherElements", "GatherND")
    if op == "GatherND":
        first = c.int(0, axis)
        sizes = np.array(shape[first : axis + 1])
        indices = c.rng.integers(-sizes, sizes, [*shape[:first], 3, len(sizes)])
        return c.node(op, x, c.tensor(None, value=indices), batch_dims=first)
    sizes = c.shape(0, 2) if op == "Gather" else [c.int(1, size) for size in shape]
    indices = np.asarray(c.rng.integers(-shape[axis], shape[axis], sizes), kind)
    return c.node(
        op, x, c.constant(indices) if c.chance() else c.tensor(None, value=indices), axis=axis
    )


def resize(c):
    shape, c.special = [c.int(1, 2), c.pick(*CHANNELS), c.int(4, 9), c.int(4, 9)], False
    attributes = {
        "mode": c.pick("nearest", "linear", "cubic"),
        "nearest_mode": c.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "coordinate_transformation_mode": c.pick(
            "half_pixel",
            "pytorch_half_pixel",
            "half_pixel_symmetric",
            "align_corners",
            "asymmetric",
        ),
    }
    if c.chance():
        target = [c.constant([1, 1, c.pick(0.5, 2, 4), c.pick(1, 1.5, 2)], "float32")]
    else:
        target = ["", c.constant([*shape[:2], *c.ints(1, 20, 2)])]
    return c.node("Resize", c.tensor(shape), "", *target, **attributes)


def grid_sample(c):
    rank, batch, c.special = c.pick(2, 2, 3), c.int(1, 2), False
    x = c.tensor([batch, c.pick(*CHANNELS), *c.ints(2, 7, rank)])
    return c.node(
        "GridSample",
        x,
        c.tensor([batch, *c.ints(1, 5, rank), rank]),
        mode=c.pick(*("nearest", "linear", "cubic")[: 5 - rank]),
        padding_mode=c.pick("zeros", "border", "reflection"),
        align_corners=c.int(0, 1),
    )


def roi_align(c):
    count, c.special = c.int(1, 5), False
    corners = np.sort(c.rng.uniform(-4, 24, [count, 2, 2]), 1).reshape(count, 4).astype("f4")
    return c.node(
        "RoiAlign",
        c.tensor([2, c.pick(*CHANNELS), *c.ints(1, 11, 2)]),
        c.tensor(None, value=corners),
        c.constant(c.ints(0, 1, count)),
        mode=c.pick("avg", "max"),
        coordinate_transformation_mode=c.pick("half_pixel", "output_half_pixel"),
        output_height=c.int(1, 4),
        output_width=c.int(1, 4),
        sampling_ratio=c.int(0, 2),
        spatial_scale=0.5,
    )


def scatter(c):
    shape, kind, c.special = c.shape(), c.pick("float32", "int64"), False
    x, axis = c.tensor(shape, kind), c.int(0, len(shape) - 1)
    reduction = c.pick("none", "add", "mul", "max", "min")
    if c.chance():
        sizes = np.array(shape[: axis + 1])
        indices = c.tensor(None, value=c.rng.integers(-sizes, sizes, [2, 3, len(sizes)]))
        updates = c.tensor([2, 3, *shape[axis + 1 :]], kind)
        return c.node("ScatterND", x, indices, updates, reduction=reduction)
    sizes = [c.int(1, size) for size in shape]
    indices = c.rng.integers(-shape[axis], shape[axis], sizes).astype(c.pick("int32", "int64"))
    operands = c.constant(indices), c.tensor(sizes, kind)
    return c.node("ScatterElements", x, *operands, axis=axis, reduction=reduction)


def top_k(c):
    shape, c.special = c.shape(), False
    axis, x = c.int(0, len(shape) - 1), c.tensor(shape, c.pick("float32", "int32"))
    count = c.constant([c.int(1, shape[axis])])
    return c.node("TopK", x, count, outputs=2, axis=axis, largest=c.int(0, 1))


FAMILIES = [
    *(
        convolution,
        depthwise,
        narrow_groups,
        winograd,
        wide_product,
        mobile_block,
        transposed_convolution,
        pool,
    ),
    *(dense_layer, matmul, gemm, deep_product, einsum, recurrence, attention),
    *(unary, arithmetic, logic_and_casts, reduction, normalisation),
    *(movement, transposition, gather, resize),
    *(grid_sample, roi_align, scatter, top_k),
]
