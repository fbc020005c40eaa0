"""onnxruntime's own operators. tests/runtime/passes/contrib has their variants."""

import numpy as np

REST = range(1, 19)


def cases(d):
    def ms(op, *inputs, **options):
        return d.case(f"com.microsoft.{op}", *inputs, **options)

    for family in (dense, norms, attention, quantised, eight_bits):
        yield from family(d, ms)


def dense(d, ms):
    width, channels = d.width, d.channels
    for op in ("Gelu", "QuickGelu"):
        yield ms(op, d.any())
    for op in ("BiasGelu", "FastGelu"):
        yield ms(op, d.sentences(), d.x(width), constant=REST)
    for op in ("FusedMatMul", "TransposeMatMul"):
        yield ms(op, d.sentences(), d.weights(width, width), transB=1, alpha=0.5, constant=REST)
    operands = d.x(d.n * d.tokens, width), d.weights(width, width), d.x(width)
    yield ms("FusedGemm", *operands, activation="Relu", constant=REST)
    operands = d.image(), d.weights(channels, channels, 3, 3), d.x(channels)
    yield ms("FusedConv", *operands, activation="Tanh", constant=REST)
    yield ms("GatherND", d.sentences(), d.places(d.n, d.n, 1))
    yield ms("Trilu", d.sentences(), d.one(1, "int64"), constant=REST)


def norms(d, ms):
    def row(seed):
        return d.x(d.width, seed=seed)

    yield d.case("SimplifiedLayerNormalization", d.sentences(), row(1), constant=REST)
    skip = {"constant": (2, 3, 4), "epsilon": 1e-5}
    yield ms("SkipLayerNormalization", d.sentences(), d.sentences(seed=1), row(1), row(2), **skip)
    yield ms("SkipSimplifiedLayerNormalization", d.sentences(), d.sentences(seed=1), row(1), **skip)
    words = abs(d.places(d.tokens - 1, d.n, d.tokens)).astype(np.int32)
    tables = (d.x(d.tokens, d.width, seed=seed) for seed in range(3))
    operands = words, words % 2, *tables, row(1), row(2)
    yield ms("EmbedLayerNormalization", *operands, constant=range(2, 7), outputs=2)
    codes = [_bytes(d, *x.shape) for x in operands[2:]]
    grids = [np.array(0.02, "f")] * 5 + [np.array(120, "B")] * 5
    operands = words, words % 2, *codes, None, *grids
    yield ms("QEmbedLayerNormalization", *operands, constant=range(2, 18), outputs=2)


def attention(d, ms):
    def tokens(heads, seed):
        return d.x(d.n, d.tokens, heads * size, seed=seed)

    size, lengths = 64 if d.form == "large" else 16, np.int32([d.tokens, 2][: d.n])
    weights = d.weights(12 * size, d.width).T.copy(), d.x(12 * size)
    yield ms("Attention", d.sentences(), *weights, lengths, num_heads=4, constant=(1, 2))
    yield ms("MultiHeadAttention", *(tokens(4, seed) for seed in range(3)), num_heads=4)
    angles = [d.typed(f(d.reals(d.tokens, size // 2))) for f in (np.cos, np.sin)]
    places = abs(d.places(d.tokens - 1, d.n, d.tokens))
    yield ms("RotaryEmbedding", tokens(4, 0), places, *angles, constant=(2, 3))
    past = [d.x(d.n, 2, d.tokens - 1, size, seed=seed) for seed in (3, 4)]
    new = (tokens(heads, seed)[:, :1].copy() for seed, heads in enumerate((4, 2, 2)))
    sizes = np.full(d.n, d.tokens - 1, np.int32), d.one(d.tokens, "int32")
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, "constant": (7, 8)}
    yield ms("GroupQueryAttention", *new, *past, *sizes, *angles, **options)
    operands = _bytes(d, d.n, d.tokens, d.width), _signed(d, d.width, 12 * size), d.reals(12 * size)
    grids = d.one(0.01, "f"), d.one(0.003, "f"), None, d.one(128, "B"), d.one(0, "b")
    yield ms("QAttention", *operands, *grids, num_heads=4, constant=REST)


def _bytes(d, *shape):
    return d.rng.integers(0, 256, shape, np.uint8)


def _signed(d, *shape):
    """Small enough that onnxruntime's sums of pairs do not saturate."""
    return d.rng.integers(-60, 60, shape, np.int8)


def quantised(d, ms):
    width, side, step = max(d.width, 32), d.side, d.one(0.02, "f")
    rows = d.n, d.tokens, width
    yield ms("DynamicQuantizeMatMul", d.reals(*rows), _signed(d, width, width), step, constant=REST)
    operands = _bytes(d, *rows), _signed(d, width, width), step, step, d.one(120, "B")
    yield ms("MatMulIntegerToFloat", *operands, constant=REST)
    weights = _signed(d, 1, width, 4 * side), _signed(d, 1, side, 4 * side)
    grid = np.float32([0.002]), np.int8([0])
    operands = d.reals(2, d.n, width), *weights, *[None] * 5, *grid, *grid
    yield ms("DynamicQuantizeLSTM", *operands, hidden_size=side, constant=REST)
    for bits in (4, 8):
        blocks = {"bits": bits, "block_size": 32}
        codes, steps = _bytes(d, width, width // 32, 4 * bits), d.x(width, width // 32)
        steps = d.typed(steps / 2**bits if d.dtype.kind == "f" else steps)
        for shape in (rows, (d.n // 2, 1, width)):
            options = {"K": width, "N": width, "constant": REST, **blocks}
            yield ms("MatMulNBits", d.x(*shape), codes, steps, **options)
        operands = codes.reshape(width, -1), d.places(width, d.n, d.tokens), d.typed(steps)
        yield ms("GatherBlockQuantized", *operands, constant=(0, 2), **blocks)


def eight_bits(d, ms):
    def grid(scale=0.25):
        return d.one(scale, "f"), d.one(3)

    def first(x):
        return x, *grid()

    other, result = d.any(seed=1), grid(0.37)
    yield ms("QuantizeLinear", d.reals(*d.any_shape), *grid(), constant=REST)
    yield ms("DequantizeLinear", *first(d.any()), constant=REST)
    fixed = (1, 2, 4, 5, 6, 7)
    for op in ("Add", "Mul"):
        yield ms(f"QLinear{op}", *first(d.any()), *first(other), *result, constant=fixed)
    for op, options in {
        "AveragePool": {"kernel_shape": [3, 3]},
        "GlobalAveragePool": {},
        "LeakyRelu": {},
        "Sigmoid": {},
    }.items():
        yield ms(f"QLinear{op}", *first(d.image()), *result, constant=REST, **options)
    case = ms("QLinearSoftmax", *first(d.sentences()), *grid(1 / 99), constant=REST)
    case.attributes["opset"] = 13
    yield case
    operands = *result, *first(d.image()), d.image(seed=1), *result
    yield ms("QLinearConcat", *operands, axis=1, constant=(0, 1, 3, 4, 6, 7))
    operands = np.asarray(d.reals(*d.any_shape, seed=2) > 0), *first(d.any()), other, *result
    yield ms("QLinearWhere", *operands, *result, constant=(2, 3, 5, 6, 7, 8))
    operands = *first(d.x(d.n * d.tokens, d.width)), *first(d.x(d.width, d.width)), None
    yield ms("QGemm", *operands, *result, constant=REST)
