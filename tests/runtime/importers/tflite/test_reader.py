"""The ways in which a file may be written, and what becomes of one that is wrong."""

import contextlib

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from layertap.errors import LayertapError, ModelError, UnsupportedOperatorError
from layertap.runtime import InferenceSession, Quantization, load_model
from layertap.runtime.importers.tflite import reader
from tests.support import tflite_sequences
from tests.support.guard_pages import guard_pages
from tests.support.tflite_cases import CASES, FLOAT, INT8, network
from tests.support.tflite_models import LiteRT, Model, random_values


def assert_same_as_litert(data, original=None, shape=None):
    litert, rng = LiteRT(original or data), np.random.default_rng(0)
    feeds = litert.random_inputs(rng)
    if shape:
        feeds = {name: random_values(rng, shape, x.dtype) for name, x in feeds.items()}
    with InferenceSession(data) as session:
        for found, wanted in zip(session.run(None, feeds), litert.run(feeds), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_inputs_and_outputs_are_as_the_file_has_them():
    model = network(INT8, batch=-1)
    with InferenceSession(bytes(model)) as session:
        (x,), (y,) = session.get_inputs(), session.get_outputs()
    assert (x.name, x.shape, x.dtype) == ("image", ("image:0", 12, 12, 3), np.int8)
    assert x.quantization == Quantization(model.same["scale"], model.same["zero"])
    assert (y.name, y.shape[1], y.quantization) == ("scores", 10, Quantization(1 / 256, -128))


@pytest.mark.parametrize("dtype", [FLOAT, INT8], ids=str)
def test_an_open_batch_size_is_chosen_at_each_run(dtype):
    assert_same_as_litert(bytes(network(dtype, batch=-1)), shape=(3, 12, 12, 3))


def test_shapes_that_the_model_computes_follow_the_batch():
    assert_same_as_litert(bytes(CASES["computed_shapes-float32"]()), shape=(3, 4, 6, 5))


@pytest.mark.parametrize("unset", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_opcode_field_is_enough(unset):
    model = network(FLOAT)
    original = bytes(model)
    for code in model.file.operatorCodes:
        setattr(code, unset, 0)
    assert_same_as_litert(bytes(model), original)


def test_the_shapes_of_inner_tensors_are_not_needed():
    model = network(INT8)
    original = bytes(model)
    for node in model.graph.operators:
        model.graph.tensors[node.outputs[0]].shape = []
    assert_same_as_litert(bytes(model), original)


def test_buffers_may_lie_after_the_flatbuffer_at_any_alignment():
    model, start, tail = network(FLOAT), 20_001, b""
    for buffer in model.file.buffers[1:]:
        buffer.offset, buffer.size = start + len(tail), len(buffer.data)
        tail, buffer.data = tail + buffer.data.tobytes(), None
    data = bytes(model).ljust(start, b"\0") + tail
    assert_same_as_litert(data, bytes(network(FLOAT)))
    with pytest.raises(ModelError, match="past the end of the file"):
        load_model(data[:-1])


def test_names_may_be_missing_or_repeated_and_an_input_may_be_an_output():
    model = Model()
    x = model.input((3,), name="same")
    y = model.add("NEG", [x], model.output((3,), name="same"))
    model.graph.tensors[model.add("ABS", [y], model.output((3,)))].name = None
    model.graph.outputs.append(x)
    assert [y.name for y in load_model(bytes(model)).outputs] == ["same_2", "tensor_2", "same"]
    assert_same_as_litert(bytes(model))


def test_weights_of_four_bits():
    model, nibbles = Model(), np.arange(-8, 7, dtype=np.int8).reshape(3, 5)
    weights = model.constant(nibbles, scale=0.25)
    model.add(
        "ADD",
        [model.input((3, 5)), model.add("DEQUANTIZE", [weights], model.tensor((3, 5)))],
        model.output((3, 5)),
    )
    original, padded = bytes(model), np.append(nibbles, np.int8(0)).view(np.uint8)
    model.graph.tensors[weights].type = schema.TensorType.INT4
    model.file.buffers[1].data = padded[::2] & 15 | padded[1::2] << 4
    assert_same_as_litert(bytes(model), original)


def sparse_model(segments=(0, 1, 3), indices=(2, 0, 1)):
    """A matrix of 4 by 6 with three blocks of 2 by 2."""
    model, axes = Model(), [schema.DimensionMetadataT() for _ in range(4)]
    for axis in axes:
        axis.denseSize = 2
    axes[1].format = schema.DimensionType.SPARSE_CSR
    axes[1].arraySegmentsType, axes[1].arraySegments = 1, schema.Int32VectorT(list(segments))
    axes[1].arrayIndicesType, axes[1].arrayIndices = 3, schema.Uint8VectorT(list(indices))
    stored = model.constant(np.arange(1, 13, dtype=np.float32))
    model.graph.tensors[stored].shape = [4, 6]
    model.graph.tensors[stored].sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], axes)
    dense = model.add("DENSIFY", [stored], model.tensor((4, 6)))
    model.add("ADD", [model.input((4, 6)), dense], model.output((4, 6)), "Add")
    return model


def test_sparse_weights():
    assert_same_as_litert(bytes(sparse_model()))
    for wrong in (sparse_model(segments=(0, 9, 3)), sparse_model(indices=(2, 0, 7))):
        with pytest.raises(ModelError):
            load_model(bytes(wrong))


def test_constants_that_expand_are_limited_together(monkeypatch):
    monkeypatch.setattr(reader, "SPARE_BYTES", 16 << 20)
    sparse, halves = sparse_model(), Model()
    sparse.graph.tensors[0].shape = [2**15, 2**15]
    shared = halves.constant(np.zeros(2**19, np.float16))
    for _ in range(400):
        halves.add("DEQUANTIZE", [shared], halves.output((2**19,)))
    resized = Model()
    image = resized.input((1, 3, 1, 1))
    for _ in range(5):  # each needs a table of 8 MiB
        resized.add("RESIZE_NEAREST_NEIGHBOR", [image, [2**20, 1]], resized.output(()))
    for model in (sparse, halves, resized):
        with pytest.raises(ModelError, match="100 times more than the file"):
            load_model(bytes(model))


def test_one_error_lists_every_unsupported_operator():
    model = Model()
    x = model.input((4,))
    for op in ("SKIP_GRAM", "RELU", "FlexErf", "SKIP_GRAM", "Odd\x1b[2J", "ABS"):
        x = model.add(op, [x], model.tensor((4,)))
    model.file.operatorCodes[-1].builtinCode = 9999
    model.file.subgraphs.append(body := schema.SubGraphT())  # as a loop's would be
    body.operators = [model.graph.operators.pop()]
    model.graph.tensors[0].type = schema.TensorType.STRING  # a lesser fault must not hide them
    with pytest.raises(UnsupportedOperatorError) as caught:
        load_model(bytes(model))
    assert str(caught.value).endswith(
        r"SKIP_GRAM (2 times), custom FlexErf, custom Odd\x1b[2J, "
        "builtin operator 9999"
    )


FAULTS = {
    "schema version 2": lambda m: setattr(m.file, "version", 2),
    "entry 0 of Subgraphs": lambda m: m.file.subgraphs.clear(),
    "no outputs": lambda m: m.graph.outputs.clear(),
    "entry 99 of Tensors": lambda m: m.graph.inputs.append(99),
    "entry 99 of Buffers": lambda m: setattr(m.graph.tensors[1], "buffer", 99),
    "do not fill": lambda m: setattr(m.graph.tensors[1], "shape", [24, 3, 3, 4]),
    "do not suit axis": lambda m: setattr(m.graph.tensors[1].quantization, "quantizedDimension", 1),
    "not finite": lambda m: setattr(m.graph.tensors[0].quantization, "scale", [np.nan]),
    "does not fit into int8": lambda m: setattr(
        m.graph.tensors[0].quantization, "zeroPoint", [200]
    ),
    "STRING is not supported": lambda m: setattr(m.graph.tensors[0], "type", 5),
    "limit": lambda m: setattr(m.graph.tensors[0], "shape", [2**30] * 4),
    "read before anything writes it": lambda m: m.graph.operators.reverse(),
    "written twice": lambda m: m.graph.operators.append(m.graph.operators[0]),
    r"stem/Relu' \(CONV_2D\).*positive": lambda m: setattr(
        m.graph.operators[0].builtinOptions, "strideW", 0
    ),
    "input 1 is missing": lambda m: setattr(m.graph.operators[0], "inputs", [0]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    FAULTS[message](model := network(INT8))
    with pytest.raises(ModelError, match=message):
        InferenceSession(bytes(model))


def test_a_file_that_is_cut_short_is_refused():
    data = bytes(network(INT8))
    for size in range(8, len(data) - 64, 53):
        with pytest.raises(ModelError):
            load_model(data[:size])


def damaged(data, rng):
    """Small numbers are put into words, as those lead furthest."""
    words = np.frombuffer(data, np.int32).copy()
    small = np.flatnonzero(abs(words) < 200)
    for place in rng.choice(small if rng.random() < 0.8 else len(words), rng.integers(1, 3)):
        words[place] = rng.choice([-2, -1, 0, 1, 2, 3, 4, 9, 40, 2**31 - 1, words[place] ^ 1])
    return words.tobytes()


def runs(data, rng):
    with contextlib.suppress(LayertapError):
        graph = load_model(data)
        shapes = [[n if isinstance(n, int) else 1 for n in x.shape] for x in graph.inputs]
        if any(np.prod(shape, dtype=float) > 1e6 for shape in shapes):
            return False
        feeds = {
            x.name: random_values(rng, s, x.dtype)
            for x, s in zip(graph.inputs, shapes, strict=True)
        }
        with guard_pages(at_end=True), InferenceSession(graph, threads=1) as session:
            return bool(session.run(None, feeds))
    return False


def test_a_damaged_file_is_refused_or_stays_in_bounds():
    rng = np.random.default_rng(0)
    files = [bytes(case()) for case in list(CASES.values())[::3]] + [bytes(network(INT8))] * 20
    files += [bytes(case()) for case in list(tflite_sequences.CASES.values())[::2]]
    assert {runs(damaged(data, rng), rng) for data in files * 3} == {True, False}
