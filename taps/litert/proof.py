"""Shows that XNNPACK in the installed LiteRT reports its kernels to our profiler."""

from importlib import import_module
from types import ModuleType

import flatbuffers
import numpy as np

from ...pipe.model import now_ns
from ..injection.proofs import require
from .kernels import KernelRows, KernelSample
from .profiler import KernelProfiler


def _model() -> bytes:
    """The model `z = Softmax(Sigmoid(x))`."""
    schema = import_module("ai_edge_litert.schema_py_generated")
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    model.operatorCodes, graph.operators, graph.tensors = [], [], []
    graph.inputs, graph.outputs = [0], [2]
    for name in "xyz":
        graph.tensors.append(tensor := schema.TensorT())
        tensor.name, tensor.shape = name, [2, 3]
    for at, name in enumerate(("LOGISTIC", "SOFTMAX")):
        model.operatorCodes.append(code := schema.OperatorCodeT())
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        graph.operators.append(node := schema.OperatorT())
        node.opcodeIndex, node.inputs, node.outputs = at, [at], [at + 1]
    node.builtinOptionsType = schema.BuiltinOptions.SoftmaxOptions
    node.builtinOptions = schema.SoftmaxOptionsT()
    node.builtinOptions.beta = 1.0
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def prove(module: ModuleType) -> None:
    """Raise unless a sampled call gives the same result, and both kernels."""
    plain, tapped = (module.Interpreter(model_content=_model()) for _ in range(2))
    profiler, rows = KernelProfiler(tapped), KernelRows(0)
    for interpreter in plain, tapped:
        interpreter.allocate_tensors()
    for _ in range(2):
        sample, start_ns = KernelSample(profiler, tapped, rows), now_ns()
        for interpreter in plain, tapped:
            interpreter.set_tensor(0, np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3))
            interpreter.invoke()
        sample.stop()
        same = plain.get_tensor(2).tobytes() == tapped.get_tensor(2).tobytes()
        require(same, "timing changed a result")
        found = [timing.row.name for timing in sample.timings(start_ns, now_ns())]
        require(found == ["y", "z"], f"a sample lists {found}, not the model's operators")
