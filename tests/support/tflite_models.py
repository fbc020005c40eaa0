"""Writes small TFLite models, and runs them on LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
ACTIVATIONS = schema.ActivationFunctionType


class Model:
    """One subgraph, the first of a new file unless `beside` has one. Tensors go by their index."""

    def __init__(self, beside=None):
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.graph.inputs, self.graph.outputs = [], []
        self.file = beside.file if beside else schema.ModelT(3, [], [], None, [schema.BufferT()])
        self.index = len(self.file.subgraphs)
        self.file.subgraphs.append(self.graph)

    def tensor(self, shape, dtype=np.float32, scale=None, zero=0, axis=0, name=None):
        """A size of -1 is one that the caller may choose."""
        tensor = schema.TensorT()
        tensor.name = name or f"t{len(self.graph.tensors)}"
        tensor.shape = [abs(int(size)) for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(scale).tolist()
            tensor.quantization.zeroPoint = np.full(np.size(scale), zero).tolist()
            tensor.quantization.quantizedDimension = axis
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *arguments, **options):
        self.graph.inputs.append(self.tensor(*arguments, **options))
        return self.graph.inputs[-1]

    def output(self, *arguments, **options):
        self.graph.outputs.append(self.tensor(*arguments, **options))
        return self.graph.outputs[-1]

    def variable(self, *arguments, **options):
        index = self.tensor(*arguments, **options)
        self.graph.tensors[index].isVariable = True
        return index

    def constant(self, value, **options):
        """A list stands for int32 values."""
        value = np.asarray(value, np.int32 if isinstance(value, list) else None)
        index = self.tensor(value.shape, value.dtype, **options)
        self.graph.tensors[index].buffer = len(self.file.buffers)
        self.file.buffers.append(schema.BufferT())
        self.file.buffers[-1].data = np.frombuffer(value.tobytes(), np.uint8)
        return index

    def add(self, op, inputs, outputs, kind=None, custom=None, **options):
        """Append an operator with a `kind` of options. An input that is no index is a constant."""
        code, node = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = op if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        code.version = 2 if op == "BROADCAST_TO" else 1
        node.opcodeIndex = len(self.file.operatorCodes)
        node.inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        node.outputs = [outputs] if isinstance(outputs, int) else outputs
        node.customOptions = custom and np.frombuffer(custom, np.uint8)
        if kind:
            union = "" if hasattr(schema.BuiltinOptions, f"{kind}Options") else "2"
            number = getattr(getattr(schema, f"BuiltinOptions{union}"), f"{kind}Options")
            setattr(node, f"builtinOptions{union}Type", number)
            setattr(node, f"builtinOptions{union}", getattr(schema, f"{kind}OptionsT")(**options))
        self.file.operatorCodes.append(code)
        self.graph.operators.append(node)
        return outputs

    def record_shapes(self):
        """Have LiteRT fill in the shapes that were left empty. XNNPACK takes nothing without."""
        for found in LiteRT(bytes(self), reference=True).interpreter.get_tensor_details():
            for tensor in self.graph.tensors[found["index"] :][:1]:
                tensor.shape = tensor.shape or found["shape"].tolist()

    def __bytes__(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.file.Pack(builder), b"TFL3")
        return bytes(builder.Output())


class LiteRT:
    """LiteRT with its default kernels, which are XNNPACK's, or with its reference ones."""

    def __init__(self, data, reference=False):
        kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
        self.interpreter = Interpreter(
            model_content=data, num_threads=1, experimental_op_resolver_type=kernels
        )
        self.interpreter.allocate_tensors()
        self.inputs = self.interpreter.get_input_details()

    def random_inputs(self, rng):
        return {x["name"]: random_values(rng, x["shape"], x["dtype"]) for x in self.inputs}

    def run(self, feeds):
        interpreter = self.interpreter
        for x in interpreter.get_input_details():
            if tuple(x["shape"]) != feeds[x["name"]].shape:  # which resets the variables
                interpreter.resize_tensor_input(x["index"], feeds[x["name"]].shape)
                interpreter.allocate_tensors()
        for x in self.inputs:
            interpreter.set_tensor(x["index"], feeds[x["name"]])
        interpreter.invoke()
        return [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]


def random_values(rng, shape, dtype):
    """Over the whole range of an 8-bit type."""
    dtype = np.dtype(dtype)
    if dtype.kind in "fb":
        values = rng.standard_normal(shape)
        return np.asarray(values if dtype.kind == "f" else values > 0, dtype)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize <= 2 else (-9, 9)
    return rng.integers(low, high, shape, dtype, endpoint=True)
