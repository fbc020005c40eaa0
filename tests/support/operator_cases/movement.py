"""The operators that move, choose or scatter values, and those of sequences."""

import numpy as np

from .data import ints

REST = range(1, 9)


def cases(d):
    yield from layout(d)
    yield from indexing(d)
    yield from sequences(d)


def layout(d):
    yield d.case("Reshape", d.image(), ints(0, d.channels, d.side**2), constant=REST)
    yield d.case("Reshape", d.any(), ints(-1), constant=REST)
    yield d.case("Flatten", d.any(), axis=0)
    yield d.case("Squeeze", d.x(d.n, 1, d.width), d.one(1, "int64"), constant=REST)
    yield d.case("Squeeze", d.any())
    yield d.case("Unsqueeze", d.any(), d.one(-1, "int64"), constant=REST)
    yield d.case("Transpose", d.any())
    yield d.case("Transpose", d.image(), perm=[0, 2, 3, 1])
    yield d.case("Concat", d.image(), d.image(seed=1), d.x(d.n, 0, d.side, d.side), axis=1)
    yield d.case("Split", d.sentences(), outputs=3, axis=1, num_outputs=3)
    yield d.case("Split", d.image(), ints(0, 1, d.side - 1), constant=REST, outputs=3, axis=-1)
    yield d.case(
        "Slice", d.image(), ints(1, -1), ints(99, -99), ints(1, 3), ints(2, -1), constant=REST
    )
    yield d.case("Slice", d.sentences(), ints(3), ints(2), ints(1))
    yield d.case("Expand", d.any(), ints(2, 1, 1, 1, 1), constant=REST)
    yield d.case("Tile", d.any(), ints(1, 2, 1, 3)[: len(d.any_shape)], constant=REST)
    for mode in ("reflect", "edge", "wrap"):
        yield d.case("Pad", d.image(), ints(0, 0, 2, 1, 0, 0, 0, 3), constant=REST, mode=mode)
    yield d.case("Pad", d.image(), ints(1, -1, 2, 0), d.one(1), ints(0, -1), constant=REST)
    yield d.case("CenterCropPad", d.image(), ints(3, d.side + 3), constant=REST, axes=[2, 3])
    yield d.case("DepthToSpace", d.image(), blocksize=2, mode="CRD")
    yield d.case("SpaceToDepth", d.image(), blocksize=2)
    yield d.case("Trilu", d.sentences(), d.one(1, "int64"), constant=REST, upper=0)
    yield d.case("EyeLike", d.x(d.n * d.tokens, d.width), k=1)
    yield d.case("ConstantOfShape", ints(*d.any_shape), value=d.typed([1]))
    columns, block = d.x(d.n, d.channels * 4, (d.side - 1) ** 2), ints(2, 2)
    yield d.case("Col2Im", columns, ints(d.side, d.side), block, constant=REST)


def indexing(d):
    tokens, rows = (d.n, d.tokens), (d.n, d.tokens, 4)
    yield d.case("Gather", d.x(d.many // 4, d.width), d.places(d.many // 4, *tokens), constant=[0])
    yield d.case("Gather", d.image(), d.one(-1, "int32"), constant=REST, axis=1)
    yield d.case("GatherElements", d.sentences(), d.places(d.width, *tokens, d.width), axis=2)
    yield d.case("GatherElements", d.x(2, d.many), d.places(d.many, 1, d.n * d.tokens), axis=1)
    yield d.case("GatherND", d.sentences(), d.places(d.tokens, d.n, 7, 1), batch_dims=1)
    yield d.case("GatherND", d.x(d.side, d.side), d.places(d.side, d.n * d.many, 2))
    yield d.case("Compress", d.x(d.many, 4), d.reals(d.n * d.many // 2) > 0, axis=0)
    yield d.case("Compress", d.any(), np.ravel(d.reals(*d.any_shape, seed=1) > 0))
    for reduction in ("none", "add", "mul", "max", "min"):
        places = d.places(d.width, *tokens, d.width // 4)
        operands = d.sentences(), places, d.x(*places.shape, seed=1)
        yield d.case("ScatterElements", *operands, axis=-1, reduction=reduction)
        places = d.rng.permutation(d.many)[: d.n * d.many // 4, None]
        operands = d.x(d.many, d.channels), places, d.x(len(places), d.channels, seed=1)
        yield d.case("ScatterND", *operands, reduction=reduction)
    yield d.case(
        "ScatterND",
        d.x(d.side, d.side),
        d.places(d.side, *rows[:2], 2),
        d.x(*rows[:2]),
        reduction="add",
    )
    yield d.case("Scatter", d.sentences(), d.places(d.width, *rows), d.x(*rows), axis=2, opset=10)
    cache, update = d.x(d.n, 4, d.tokens, d.side), d.x(d.n, 4, 2, d.side, seed=1)
    yield d.case("TensorScatter", cache, update, ints(3, 1)[: d.n], opset=24)
    places = d.places(d.width + 2, *d.any_shape[:2])
    yield d.case("OneHot", places, d.one(d.width, "int64"), d.typed([0, 1]), constant=REST)
    yield d.case("OneHot", d.any(), d.one(3), d.typed([1, 5]), constant=REST, axis=0)
    lengths = ints(d.tokens, 2)[: d.n]
    yield d.case("ReverseSequence", d.sentences(), lengths, batch_axis=0, time_axis=1)


def sequences(d):
    def some():
        return [d.x(d.n, d.width, seed=seed) for seed in range(3)]

    yield d.case("SequenceConstruct", d.any(), d.any(seed=1))
    yield d.case("SequenceEmpty")
    yield d.case("SequenceAt", some(), d.one(-1, "int64"))
    yield d.case("SequenceErase", some(), d.one(1, "int32"))
    yield d.case("SequenceInsert", some(), d.any(), d.one(-1, "int64"))
    yield d.case("SequenceLength", some())
    yield d.case("ConcatFromSequence", some(), axis=-1, new_axis=1)
    yield d.case("SplitToSequence", d.sentences(), axis=1, keepdims=0)
    yield d.case("SplitToSequence", d.sentences(), np.array(3), axis=-1)
    yield d.case("Optional", d.any())
    yield d.case("OptionalHasElement", d.any())
    yield d.case("OptionalGetElement", d.any())
