"""TFLite models with states, subgraphs or custom operators, as no converter at hand writes them."""

import struct
from functools import partial

import numpy as np
from flatbuffers import flexbuffers

from tests.support.tflite_models import ACTIVATIONS, Model

BATCH, STEPS, FEATURES, UNITS = 2, 4, 3, 5
RELU, RELU6, TANH = ACTIVATIONS.RELU, ACTIVATIONS.RELU6, ACTIVATIONS.TANH

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, np.float32)


def lstm_weights(coupled=False, peepholes=False, projected=False):
    """The 17 operands of one direction, and the size of its output."""
    size = 4 if projected else UNITS

    def gates(*shape, count=4):
        return [-1 if coupled and not gate else noise(*shape) for gate in range(count)]

    operands = [*gates(UNITS, FEATURES), *gates(UNITS, size)]
    operands += [*(gates(UNITS, count=3) if peepholes else [-1] * 3), *gates(UNITS)]
    return operands + ([noise(size, UNITS), noise(size)] if projected else [-1, -1]), size


def sequence(model, time_major):
    return model.input((STEPS, BATCH, FEATURES) if time_major else (BATCH, STEPS, FEATURES))


def lstm(op, normalised=False, activation=TANH, time_major=False, **variant):
    model, (weights, size) = Model(), lstm_weights(**variant)
    x = model.input((BATCH, FEATURES)) if op == "LSTM" else sequence(model, time_major)
    states = model.variable((BATCH, size)), model.variable((BATCH, UNITS))
    norms = [noise(UNITS) if normalised else -1 for _ in range(4)]
    kind, options = "LSTM", {"fusedActivationFunction": activation, "cellClip": 0.8, "projClip": 2}
    if op != "LSTM":
        kind, options["timeMajor"] = "UnidirectionalSequenceLSTM", time_major
    shape = [*model.graph.tensors[x].shape[:-1], size]
    model.add(op, [x, *weights, *states, *norms], model.output(shape), kind, **options)
    return model


def basic_lstm():
    model, width = Model(), FEATURES + UNITS
    x, h, c = (model.input((BATCH, size)) for size in (FEATURES, UNITS, UNITS))
    outputs = [model.output((BATCH, UNITS)) for _ in range(2)]
    outputs += [model.tensor((BATCH, size)) for size in (width, 4 * UNITS)]
    inputs = x, h, noise(4 * UNITS, width), noise(4 * UNITS), c
    model.add("LSTM", inputs, outputs, "LSTM", kernelType=1, fusedActivationFunction=TANH)
    return model


def both_ways(cell, merged, time_major, **variant):
    model = Model()
    inputs = [sequence(model, time_major)]
    if cell == "LSTM":
        (forwards, size), (backwards, _) = (lstm_weights(**variant) for _ in range(2))
        states = [model.variable((BATCH, n)) for n in (size, UNITS) * 2]
        inputs += [*forwards, *backwards, *states, *[-1] * 9]
    else:
        inputs += [*rnn_operands(model), *rnn_operands(model), *[-1] * 3]
    outputs = [model.output(()) for _ in range(2 - merged)]
    options = {"fusedActivationFunction": TANH, "mergeOutputs": merged, "timeMajor": time_major}
    op, kind = f"BIDIRECTIONAL_SEQUENCE_{cell}", f"BidirectionalSequence{cell}"
    model.add(op, inputs, outputs, kind, **options)
    return model


def rnn_operands(model):
    weights = noise(UNITS, FEATURES), noise(UNITS, UNITS) / 3, noise(UNITS)
    return *weights, model.variable((BATCH, UNITS))


def rnn(op, activation):
    model = Model()
    x = model.input((BATCH, FEATURES)) if op == "RNN" else sequence(model, False)
    kind, options = "RNN" if op == "RNN" else "SequenceRNN", {"fusedActivationFunction": activation}
    model.add(op, [x, *rnn_operands(model)], model.output(()), kind, **options)
    return model


def svdf():
    model, filters, memory = Model(), 2 * UNITS, 3
    weights = noise(filters, FEATURES), noise(filters, memory), noise(UNITS)
    inputs = model.input((BATCH, FEATURES)), *weights, model.variable((BATCH, filters * memory))
    model.add("SVDF", inputs, model.output(()), "SVDF", rank=2, fusedActivationFunction=RELU)
    return model


def composite(calls=2):
    """An image goes twice through one decomposition, which has a convolution."""
    model, shape = Model(), (1, 4, 4, 3)
    inner = Model(beside=model)
    operands = inner.input(shape), noise(3, 3, 3, 3), noise(3)
    y = inner.add("CONV_2D", operands, inner.tensor(shape), "Conv2D", strideW=1, strideH=1)
    inner.add("TANH", [y], inner.output(shape))
    x = model.input(shape)
    for call in range(1, calls + 1):
        y = model.output(shape) if call == calls else model.tensor(shape)
        options = {"name": "test.block", "decompositionSubgraphIndex": inner.index}
        options["compositeAttributes"] = [*flexbuffers.Dumps({"size": 1})]
        x = model.add("STABLEHLO_COMPOSITE", [x], y, "StableHLOComposite", **options)
    return model


def post_process(regular, each=1, threshold=0.6, dtype=np.float32):
    model, boxes, classes = Model(), 60, 3
    grids = [{}] * 3 if dtype == np.float32 else [{"scale": 0.02, "zero": n} for n in (128, 128, 0)]
    anchors = np.c_[rng.uniform(0, 1, (boxes, 2)), rng.uniform(0.3, 0.6, (boxes, 2))]
    anchors = model.constant((anchors / grids[2].get("scale", 1)).astype(dtype), **grids[2])
    codes = model.input((1, boxes, 4), dtype, **grids[0])
    scores = model.input((1, boxes, classes + 1), dtype, **grids[1])
    options = {
        "max_detections": 12,
        "max_classes_per_detection": each,
        "num_classes": classes,
        "nms_score_threshold": threshold,
        "nms_iou_threshold": 0.3,
        "use_regular_nms": regular,
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        "detections_per_class": 5,
    }
    op, outputs = "TFLite_Detection_PostProcess", [model.output(()) for _ in range(4)]
    model.add(op, [codes, scores, anchors], outputs, custom=bytes(flexbuffers.Dumps(options)))
    return model


def suppression_with_scores():
    model = Model()
    limits = np.array(9, np.int32), *(np.array(x, np.float32) for x in (0.2, 0.5, 0))
    outputs = [model.output((), dtype) for dtype in (np.int32, np.float32, np.int32)]
    model.add(
        "NON_MAX_SUPPRESSION_V5", [model.input((20, 4)), model.input((20,)), *limits], outputs
    )
    return model


def transposed_with_bias(padding, kernel, size):
    model, options = Model(), struct.pack("<3i", padding, 2, 2) + bytes(12)
    inputs = model.input((1, 5, 5, 3)), noise(2, kernel, kernel, 3), noise(2)
    model.add(
        "Convolution2DTransposeBias", inputs, model.output((1, size, size, 2)), custom=options
    )
    return model


def pool_and_unpool():
    model, options = Model(), struct.pack("<6i", 2, 3, 2, 3, 2, 0) + bytes(16)
    x, pooled = model.input((1, 4, 6, 3)), [model.output((1, 2, 2, 3)), model.tensor((1, 2, 2, 3))]
    model.add("MaxPoolingWithArgmax2D", [x], pooled, custom=options)
    model.add("MaxUnpooling2D", pooled, model.output((1, 4, 6, 3)), custom=options)
    return model


def requantise(old, new, scale):
    model = Model()
    x = model.input((50,), old, scale=1.0, zero=0)
    model.add("QUANTIZE", [x], model.output((50,), new, scale=scale, zero=0))
    return model


def movements():
    model = Model()
    x = model.input((2, 9, 3))
    for update, starts in [((2, 2, 3), model.input((3,), np.int32)), ((1, 2, 2), [1, 99, 0])]:
        model.add("DYNAMIC_UPDATE_SLICE", [x, model.input(update), starts], model.output(()))
    model.add("SCATTER_ND", [[[3], [3]], x, [4, 9, 3]], model.output(()))
    model.add("REVERSE_SEQUENCE", [x, [4, 9]], model.output(()), "ReverseSequence", seqDim=1)
    model.add("RANK", [x], model.output((), np.int32))
    return model


def integers():
    model = Model()
    x, small = model.input((7,), np.int32), model.input((7,), np.int8, scale=0.5)
    model.add("ADD_N", [x, x, x], model.output((), np.int32))
    model.add("FLOOR_MOD", [small, np.int8([5])], model.output((), np.int8, scale=0.5))
    model.add(
        "ARG_MAX",
        [model.input((7,), bool), [0]],
        model.output((), np.int32),
        "ArgMax",
        outputType=2,
    )
    return model


_VARIANTS = {
    "plain": {},
    "coupled": {"coupled": True},
    "peepholes": {"peepholes": True},
    "projected": {"projected": True, "coupled": True, "peepholes": True},
    "normalised": {"normalised": True},
    "relu": {"activation": RELU},
}
_BUILDERS = {
    **{
        f"{op.lower()}-{name}": partial(lstm, op, time_major=name == "coupled", **variant)
        for op in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
        for name, variant in _VARIANTS.items()
    },
    "basic_lstm": basic_lstm,
    # Merged and with the batch first, LiteRT reads past the end of a state.
    "lstm-both_ways-merged": partial(both_ways, "LSTM", True, True),
    "lstm-both_ways": partial(both_ways, "LSTM", False, False),
    "lstm-both_ways-projected": partial(both_ways, "LSTM", False, True, projected=True),
    "rnn-both_ways": partial(both_ways, "RNN", False, False),
    "rnn": partial(rnn, "RNN", TANH),
    **{
        f"sequence_rnn-{code}": partial(rnn, "UNIDIRECTIONAL_SEQUENCE_RNN", code)
        for code in (RELU, RELU6, TANH)
    },
    "svdf": svdf,
    "composite": composite,
    "post_process-fast": partial(post_process, False),
    "post_process-two_classes": partial(post_process, False, 2),
    "post_process-few": partial(post_process, False, threshold=2.0),
    "post_process-none": partial(post_process, False, threshold=9.0),
    "post_process-uint8": partial(post_process, False, dtype=np.uint8),
    "post_process-regular": partial(post_process, True),
    "post_process-regular-few": partial(post_process, True, threshold=2.0),
    "post_process-regular-none": partial(post_process, True, threshold=9.0),
    "post_process-regular-uint8": partial(post_process, True, dtype=np.uint8),
    "suppression_with_scores": suppression_with_scores,
    "transposed_with_bias-same": partial(transposed_with_bias, 1, 2, 10),
    "transposed_with_bias-valid": partial(transposed_with_bias, 2, 3, 11),
    "pool_and_unpool": pool_and_unpool,
    "int16_to_int32": partial(requantise, np.int16, np.int32, 1 / 4096),
    "int32_to_int16": partial(requantise, np.int32, np.int16, 0.3),
    "int32_to_int8": partial(requantise, np.int32, np.int8, 0.05),
    "movements": movements,
    "integers": integers,
}


def _seeded(build):
    rng.bit_generator.state = np.random.PCG64(0).state
    return build()


CASES = {name: partial(_seeded, build) for name, build in _BUILDERS.items()}
"""By name: a function that gives the model."""
