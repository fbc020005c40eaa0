"""The LiteRT tap, on the real LiteRT, in programs that know nothing of layertap."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.support.taps import record, without_layertap
from tests.support.tflite_models import Model

PROGRAM = """
    import hashlib, numpy as np
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.interpreter import Interpreter, OpResolverType
    def show(values):
        print(hashlib.sha1(values.tobytes()).hexdigest())
    def x(batch):
        return np.random.default_rng(batch).random((batch, 8), np.float32)
    def run(interpreter, batch):
        interpreter.set_tensor(0, x(batch))
        interpreter.invoke()
        show(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))

    dense = Interpreter("dense.tflite", num_threads=1)
    try:
        dense.invoke()
    except RuntimeError as error:
        print(error)
    dense.allocate_tensors()
    for _ in range(40):
        run(dense, 1)

    resized = Interpreter(model_path="resized.tflite")
    for batch in 1, 3, 5:
        resized.resize_tensor_input(0, [batch, 8]), resized.allocate_tensors()
        run(resized, batch)

    runner = Interpreter("signature.tflite").get_signature_runner()
    for _ in range(6):
        show(runner(x=x(1))["y"])

    plain = Interpreter("plain.tflite", experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    plain.allocate_tensors(), run(plain, 1)

    compiled = CompiledModel.from_file("compiled.tflite")
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    inputs[0].write(x(1))
    for _ in range(3):
        compiled.run_by_index(0, inputs, outputs)
    show(outputs[0].read(4, np.float32))
"""


def two_partitions():
    """Two dense layers, with an operator between them that XNNPACK does not take."""
    model, rng = Model(), np.random.default_rng(0)
    x = model.input((-1, 8), name="x")
    first, last = (rng.random(shape, np.float32) for shape in ((16, 8), (4, 16)))
    hidden = model.tensor((-1, 16), name="net/first/MatMul")
    model.add("FULLY_CONNECTED", [x, first, -1], hidden, "FullyConnected")
    summed = model.add("CUMSUM", [hidden, np.int32(1)], model.tensor((-1, 16), name="s"), "Cumsum")
    y = model.output((-1, 4), name="net/last/MatMul")
    model.add("FULLY_CONNECTED", [summed, last, -1], y, "FullyConnected")
    signature, ends = schema.SignatureDefT(), (schema.TensorMapT(), schema.TensorMapT())
    for end, name, index in zip(ends, "xy", (x, y), strict=True):
        end.name, end.tensorIndex = name, index
    signature.signatureKey, signature.inputs, signature.outputs = "main", [ends[0]], [ends[1]]
    model.file.signatureDefs = [signature]
    return bytes(model)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("litert")
    for name in "dense", "resized", "signature", "plain", "compiled":
        (folder / f"{name}.tflite").write_bytes(two_partitions())
    return record(folder, PROGRAM)


def test_results_and_exceptions_are_as_without_the_tap(recorded):
    assert recorded.done.stdout == without_layertap(recorded.folder.parent)


def test_every_call_is_counted_however_it_is_made(recorded):
    assert {name: (x.inferences, x.failures) for name, x in recorded.networks.items()} == {
        "dense": (41, 1),
        "resized": (3, 0),
        "signature": (6, 0),
        "plain": (1, 0),
        "compiled": (3, 0),
    }


@pytest.mark.parametrize("name", ["dense", "signature"])
def test_kernels_are_named_after_operators_and_the_rest_is_a_fallback(recorded, name):
    layers = recorded.layers(name)
    first, last = layers["net/first/MatMul"], layers["net/last/MatMul"]
    assert (first.op, first.backend, first.module) == ("Gemm", "XNNPACK", "net.first")
    assert (first.flops, last.flops) == (2 * 8 * 16, 2 * 16 * 4)
    assert "CUMSUM" in layers["remaining operators"].fallbacks[0].reason


def test_a_resized_call_has_its_own_sizes(recorded):
    from layertap.pipe.model.structure import input_shapes_at

    every = recorded.runs("resized")
    shapes = [input_shapes_at(x.plan, x.sizes(at))[0][1] for x in every for at in range(len(x))]
    assert sorted(shapes) == [(1, 8), (3, 8), (5, 8)]


@pytest.mark.parametrize(("name", "why"), [("plain", "XNNPACK"), ("compiled", "CompiledModel")])
def test_a_model_that_cannot_be_sampled_says_why(recorded, name, why):
    assert why in recorded.networks[name].layers_not_timed
