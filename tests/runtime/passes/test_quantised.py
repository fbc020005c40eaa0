"""Models as onnxruntime's quantiser writes them, and groups that must be left alone."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from layertap.runtime import Graph, InferenceSession, load_model, optimize
from tests.support.random_layers import Case


def classifier():
    case = Case(0)
    x = case.given(case.values([2, 3, 12, 12]))
    x = case.node("Relu", case.node("Conv", x, case.weights(8, 3, 3, 3), case.weights(8)))
    x = case.node("MaxPool", x, kernel_shape=[2, 2])
    y = case.node("Conv", x, case.weights(8, 1, 3, 3), group=8, pads=[1] * 4)
    y = case.node("Mul", case.node("LeakyRelu", y), case.node("Sigmoid", y))
    x = case.node("Concat", case.node("Add", x, y), x, axis=1)
    x = case.node("GlobalAveragePool", case.node("AveragePool", x, kernel_shape=[3, 3]))
    x = case.node("Gemm", case.node("Flatten", x), case.weights(9, 16), case.weights(9), transB=1)
    case.outputs = [case.node("Softmax", case.node("MatMul", x, case.weights(9, 5)))]
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(case.model()))
    return model, case.feed


class Once(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnxruntime_quantises_runs_on_integer_layers(tmp_path, form):
    (model, feed), path, byte = classifier(), tmp_path / "m.onnx", quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=byte)
    else:
        how = {"quant_format": quantization.QuantFormat[form], "activation_type": byte}
        quantization.quantize_static(model, path, Once(feed), weight_type=byte, **how)
    ops = [layer.op for layer in optimize(load_model(path)).graph.layers]
    assert (ops.count("QuantisedConv"), ops.count("QuantisedMatMul")) == (2, 2)
    (wanted,) = onnxruntime.InferenceSession(path).run(None, feed)
    for backend in ("CpuAcc", "CpuRef"):
        with InferenceSession(path, backends=[backend]) as session:
            np.testing.assert_allclose(session.run(None, feed)[0], wanted, atol=2 / 255)


def ops_and_outputs(graph, feed):
    with InferenceSession(graph, backends=["CpuAcc"]) as session:
        return [layer.op for layer in optimize(graph).graph.layers], session.run(None, feed)


def test_a_dequantised_tensor_that_others_need_is_still_made():
    graph, grid = Graph(), (np.float32(0.5), np.int8(1))
    real = graph.add_layer("DequantizeLinear", graph.add_input("x", [3], np.int8), *grid)
    graph.add_output(graph.add_layer("QuantizeLinear", graph.add_layer("Add", real, real), *grid))
    graph.add_output(real)
    ops, (doubled, found) = ops_and_outputs(graph, {"x": np.int8([-3, 1, 100])})
    assert sorted(ops) == ["DequantizeLinear", "QuantisedBinary"]
    assert (doubled.tolist(), found.tolist()) == ([-7, 1, 127], [-2, 0, 49.5])


def test_scales_along_the_summed_axis_keep_a_product_in_float32():
    graph, w, scales = Graph(), np.int8([[1, 2], [3, 4]]), np.float32([1, 10])
    x = graph.add_layer("DequantizeLinear", graph.add_input("x", [1, 2], np.int8), np.float32(1))
    weights = graph.add_layer("DequantizeLinear", w, scales, axis=0)
    graph.add_output(graph.add_layer("MatMul", x, weights))
    ops, (found,) = ops_and_outputs(graph, {"x": np.int8([[1, 1]])})
    assert (ops, found.tolist()) == (["DequantizeLinear", "FusedMatMul"], [[31, 42]])


@pytest.mark.parametrize(("bias", "fits"), [(-(2.0**31), True), (2.0**31, False)])
def test_a_bias_is_added_as_an_integer_only_if_it_fits(bias, fits):
    graph, one = Graph(), np.float32(1)
    x = graph.add_layer("DequantizeLinear", graph.add_input("x", [1, 1], np.uint8), one)
    weights = graph.add_layer("DequantizeLinear", np.int8([[1]]), one)
    y = graph.add_layer("Gemm", x, weights, np.float32([bias]))
    graph.add_output(graph.add_layer("QuantizeLinear", y, np.float32(2**25), np.int8(0)))
    ops, (found,) = ops_and_outputs(graph, {"x": np.uint8([[5]])})
    assert ops == ["QuantisedMatMul"] + ["QuantizeLinear"] * (not fits)
    assert found.item() == bias / 2**25


def test_a_float_bias_is_not_rounded_to_steps_that_are_coarser_than_the_result_s():
    graph, one = Graph(), np.float32(1)
    x = graph.add_layer("DequantizeLinear", graph.add_input("x", [1, 1], np.uint8), one)
    weights = graph.add_layer("DequantizeLinear", np.int8([[1, 1]]), one)
    y = graph.add_layer("Gemm", x, weights, np.float32([0.3, -0.4]))
    graph.add_output(graph.add_layer("QuantizeLinear", y, np.float32(0.05), np.int8(0)))
    _, (found,) = ops_and_outputs(graph, {"x": np.uint8([[1]])})
    assert found.tolist() == [[26, 12]]
