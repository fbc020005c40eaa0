"""Functions of single values, reductions, and signals."""

import numpy as np
from onnx import TensorProto

from .data import ints

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg NonZero Not Reciprocal Relu Round
Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Tan Tanh ThresholdedRelu"""
BINARY = """Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual
Max Mean Min Mul Or PRelu StringConcat Sub Sum Xor"""
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
CASTS = ("BOOL", "FLOAT", "FLOAT16", "DOUBLE", "INT32", "INT64")


def cases(d):
    yield from elementwise(d)
    yield from reductions(d)
    yield from signals(d)


def elementwise(d):
    for op in UNARY.split():
        yield d.case(op, d.any())
    yield d.case("Gelu", d.any(), approximate="tanh")
    yield d.case("Swish", d.any(), opset=24)
    for op in BINARY.split():
        yield d.case(op, d.any(), d.x(*d.any_shape[-1:], seed=1))
    for op, options in [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})]:
        yield d.case(op, d.any(), d.any(seed=1, positive=True), **options)
    yield d.case("Sum", d.any(), d.any(seed=1), d.one(1))
    yield d.case("Pow", d.any(positive=True), d.any(seed=1))
    yield d.case("Pow", d.any(), d.one(2, "float32"), constant=[1])
    yield d.case("Pow", d.any(), d.one(3, "int64"), constant=[1])
    for direction in ("LEFT", "RIGHT"):
        yield d.case("BitShift", d.any(), d.one(2), direction=direction)
    yield d.case("Clip", d.any(), d.one(0), d.one(1), constant=[1, 2])
    yield d.case("Clip", d.any(), None, d.one(1))
    yield d.case("Where", np.asarray(d.reals(*d.any_shape, seed=2) > 0), d.any(), d.one(1))
    for to in CASTS:
        yield d.case("Cast", d.any(), to=getattr(TensorProto, to))
    yield d.case("Cast", d.x(d.n, d.width), to=TensorProto.STRING)
    yield d.case("CastLike", d.any(), np.zeros(1, "f"))
    yield d.case("BitCast", d.any(), to=TensorProto.INT32, opset=26)
    yield d.case("Dropout", d.any(), outputs=2)
    yield d.case("Range", d.one(1), d.one(min(d.many, 100) * d.n), d.one(3), constant=[0, 2])


def reductions(d):
    for kind in REDUCTIONS.split():
        positive, op = kind == "LogSum", f"Reduce{kind}"
        if kind == "Prod":  # a long product would overflow
            yield d.case(op, d.x(*d.any_shape[:3], 2), ints(-1), constant=[1])
            continue
        yield d.case(op, d.sentences(positive=positive), ints(-1), constant=[1])
        yield d.case(op, d.image(positive=positive), ints(0, 1), constant=[1], keepdims=0)
        yield d.case(op, d.x(*d.any_shape[:3], positive=positive))
        yield d.case(op, d.any(positive=positive), ints(), constant=[1], noop_with_empty_axes=1)
    for op in ("ArgMax", "ArgMin"):
        yield d.case(op, d.image(), axis=1)
        yield d.case(op, d.x(d.n, d.many), axis=-1, keepdims=0, select_last_index=1)
    yield d.case("CumSum", d.sentences(), d.one(1, "int64"), constant=[1])
    yield d.case("CumSum", d.sentences(), d.one(-1, "int32"), constant=[1], exclusive=1, reverse=1)
    yield d.case("CumProd", d.x(d.n, 4, d.many), d.one(1, "int64"), constant=[1], opset=26)
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        yield d.case(op, d.sentences())
        yield d.case(op, d.image(), axis=1)
        yield d.case(op, d.image(), axis=2, opset=11)
    for k, options in [(min(300, d.many // 2), {}), (d.many, {"largest": 0}), (0, {})]:
        yield d.case("TopK", d.x(d.n, d.many), ints(k), constant=[1], outputs=2, **options)
    yield d.case("TopK", d.image(), ints(2), outputs=2, axis=1)
    yield d.case("Unique", d.x(d.n * d.many), outputs=4, sorted=0)
    yield d.case("Unique", d.x(d.n * d.tokens, 2), outputs=4, axis=0)
    yield d.case("Det", d.x(d.n * d.tokens, 3, 3))
    labels = abs(d.places(d.width - 1, d.n, d.tokens))
    for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        yield d.case(op, d.x(d.n, d.width, d.tokens), labels, ignore_index=1)


def signals(d):
    frame = d.width + d.width // 24
    step, length = d.one(frame // 2, "int64"), d.one(frame, "int64")
    yield d.case("STFT", d.x(d.n, 2 * d.many, 1), step, d.x(frame), length, constant=[1, 2, 3])
    yield d.case("DFT", d.x(d.n * 16, 2 * d.side, 1), onesided=1)
    yield d.case("DFT", d.x(d.n * 16, 2 * d.tokens, 2), inverse=1)
    for kind in ("Blackman", "Hamming", "Hann"):
        yield d.case(f"{kind}Window", d.one(d.width, "int64"), periodic=int(kind == "Hann"))
    sizes = (d.one(x, "int64") for x in (d.channels, 512, 16000))
    yield d.case("MelWeightMatrix", *sizes, d.one(0, "float32"), d.one(7600, "float32"))
