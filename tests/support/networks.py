"""Small networks, and onnxruntime's opinion of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from layertap.runtime import Graph, InferenceSession, load_model, optimize

onnxruntime.set_default_logger_severity(4)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def small_network(name="small", batch="batch", seed=0):
    """Convolution, ReLU, pool, dense, softmax."""
    graph = Graph(name)
    x = graph.add_input("x", [batch, 3, 8, 8])
    x = graph.add_layer("Conv", x, floats(8, 3, 3, 3, seed=seed), pads=[1] * 4, name="conv")
    x = graph.add_layer("GlobalAveragePool", graph.add_layer("Relu", x, name="relu"), name="pool")
    x = graph.add_layer("Flatten", x, name="flatten")
    x = graph.add_layer("MatMul", x, floats(8, 5, seed=seed), name="dense")
    graph.add_output(graph.add_layer("Softmax", x, name="softmax"), "y")
    return graph


def parsed(text, opset=17, domains="", **constants):
    """A model from ONNX's text form. Each node is named after its first output."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}{domains}]>'
    model = onnx.parser.parse_model(header + text)
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    for name, value in constants.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def _type_of(value):
    """The TypeProto of an array, a list of arrays, or a dict of floats."""
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0]))
    if isinstance(value, dict):
        key = onnx.TensorProto.STRING if isinstance(min(value), str) else onnx.TensorProto.INT64
        return helper.make_map_type_proto(key, _type_of(np.float32(0)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def one_node(op, inputs, outputs=1, opset=21, constant=(), /, ml_opset=3, **attributes):
    """A model of one node, and its feed. The slots in `constant` are initializers."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{slot}" for slot, x in enumerate(inputs)]
    feed = {name: x for name, x in zip(names, inputs, strict=True) if name}
    weights = [numpy_helper.from_array(feed.pop(names[i]), names[i]) for i in constant if names[i]]
    for name, value in attributes.items():
        attributes[name] = numpy_helper.from_array(value) if type(value) is np.ndarray else value
    results = [f"y{slot}" for slot in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "node", domain=domain, **attributes)],
        op,
        [helper.make_value_info(name, _type_of(x)) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        weights,
    )
    versions = {domain: ml_opset if domain == "ai.onnx.ml" else 1} | {"": opset}
    opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def by_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(results, wanted, tolerance=1e-4):
    """Within `tolerance` of the largest value."""
    for got, expected in zip(results, wanted, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1e-6)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest)


def rows_when_checked(model, feeds, backends=("CpuRef",)):
    """Compare with onnxruntime, and give the rows that came from the model's nodes."""
    with InferenceSession(model, backends=backends, threads=1) as session:
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))
        return [row for row in session.profiler.statistics().layers if row.sources]


def optimized_layers(model):
    """The layers that will run, without the shape arithmetic."""
    return list(optimize(load_model(model), ["CpuRef"]).assignment)
