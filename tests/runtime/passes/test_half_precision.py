"""Models in float16 and bfloat16 run on CpuAcc, with float32 sums."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import numpy_helper

from layertap.runtime import Graph, InferenceSession
from tests.support.decoders import decoder, step_inputs
from tests.support.networks import assert_close, by_onnxruntime, floats, parsed

TYPES = {np.float16: 10, bfloat16: 16}


def in_half(model, dtype):
    for tensor in model.graph.initializer:
        if tensor.data_type == 1:
            value = numpy_helper.to_array(tensor).clip(-60000, 60000).astype(dtype)
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
    for info in (*model.graph.input, *model.graph.output):
        if info.type.tensor_type.elem_type == 1:
            info.type.tensor_type.elem_type = TYPES[dtype]
    for node in model.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == 1:
            node.attribute[0].i = TYPES[dtype]
    return model


def run(model, feeds, backends=("CpuAcc",)):
    with InferenceSession(model, backends=backends, threads=1) as session:
        return session.run(None, feeds), session.profiler.statistics().layers


def test_a_float16_decoder_keeps_its_fusions_and_agrees_with_onnxruntime():
    model, feeds = in_half(decoder(), np.float16), step_inputs(3, 4)
    feeds |= {name: feeds[name].astype(np.float16) for name in ("past_key", "past_value")}
    results, rows = run(model, feeds, ("CpuAcc", "CpuRef"))
    assert_close(results, by_onnxruntime(model, feeds), 5e-3)
    assert {"Attention", "RMSNormalization", "RotaryEmbedding"} <= {row.op for row in rows}
    assert {row.backend for row in rows} == {"CpuAcc"}


@pytest.mark.parametrize("dtype", TYPES)
def test_sums_do_not_stall(dtype):
    graph = Graph()
    x = graph.add_input("x", [2, 8192], dtype)
    graph.add_output(graph.add_layer("MatMul", x, np.ones((8192, 3), dtype)))
    graph.add_output(graph.add_layer("ReduceSum", x, [1]))
    results, _ = run(graph, {"x": np.ones((2, 8192), dtype)})
    assert [(y.dtype, set(y.astype(float).flat)) for y in results] == [(dtype, {8192})] * 2


@pytest.mark.parametrize("dtype", TYPES)
def test_casts_are_exact_for_every_half_and_between_them(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        middles = exact[:-1] / 2 + exact[1:] / 2
        near = [np.nextafter(middles, np.float32(way)) for way in (-np.inf, np.inf)]
        wide = np.concatenate([exact, middles, *near, np.float32([65519.9, 65520, 3e38, 1e-40])])
        rounded = wide.astype(dtype)
    graph = Graph()
    graph.add_output(graph.add_layer("Cast", graph.add_input("h", halves.shape, dtype), to=1))
    graph.add_output(graph.add_layer("Cast", graph.add_input("w", wide.shape), to=TYPES[dtype]))
    (widened, narrowed), _ = run(graph, {"h": halves, "w": wide})
    np.testing.assert_array_equal(widened, exact)
    np.testing.assert_array_equal(narrowed.astype(np.float32), rounded.astype(np.float32))


def test_a_cast_there_and_back_still_rounds():
    model = parsed(
        "g (float[9] x) => (float[9] y) { h = Cast <to = 10> (x) y = Cast <to = 1> (h) }"
    )
    (y,), _ = run(model, {"x": floats(9)})
    assert np.array_equal(y, floats(9).astype(np.float16))


def test_a_subgraph_and_a_sequence_get_their_tensors_in_half_precision():
    model = parsed("""g (float16[4] x, bool c) => (float16[4] y, float16[4] z) {
        a = Exp (x)  s = SequenceConstruct (a, x)  z = ConcatFromSequence <axis = 0> (s)
        b = If (c) <then_branch = t () => (float16[4] p) { p = Neg (a) },
                    else_branch = e () => (float16[4] q) { q = Abs (a) }>
        y = Add (b, x) }""")
    model.graph.output[1].type.tensor_type.shape.dim[0].dim_value = 8
    feeds = {"x": floats(4).astype(np.float16), "c": np.array(True)}
    assert_close(run(model, feeds, ("CpuAcc", "CpuRef"))[0], by_onnxruntime(model, feeds), 2e-3)


def test_an_attribute_may_ask_for_a_result_in_half_precision():
    text = """g (int8[4] x, float16[4] z) => (float16[4] y) {
        a = DequantizeLinear <output_dtype = 10> (x, scale)  y = Add (a, z) }"""
    model = parsed(text, 23, scale=np.float16(0.5))
    feeds = {"x": np.int8([-3, 0, 1, 100]), "z": floats(4).astype(np.float16)}
    assert_close(run(model, feeds, ("CpuAcc", "CpuRef"))[0], by_onnxruntime(model, feeds), 2e-3)
