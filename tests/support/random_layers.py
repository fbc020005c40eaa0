"""Small random ONNX models of one operator each, for comparing a backend with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Case:
    """A model under construction, with its inputs."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.feed, self.outputs = [], [], {}, []
        self.special = self.chance(0.3)
        """Whether inputs may hold NaN and infinities."""
        self.free = False
        """Whether the model leaves all its inputs' sizes free."""

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def int(self, low, high):
        return self.ints(low, high, 1)[0]

    def shape(self, low=1, high=4):
        sizes = [self.pick(1, 2, 3, 5) for _ in range(self.int(low, high))]
        if sizes:
            sizes[self.int(0, len(sizes) - 1)] = self.pick(1, 7, 8, 19, 33, 70)
        return sizes

    def values(self, shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.standard_normal(shape), dtype)
        return np.asarray(
            self.rng.integers(*(0, 2) if dtype == "bool" else (-9, 10), shape)
        ).astype(dtype)

    def constant(self, value, dtype=None):
        self.constants.append(
            numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}")
        )
        return self.constants[-1].name

    def weights(self, *shape):
        return self.constant(self.values(shape) / np.float32(np.prod(shape[1:]) ** 0.5))

    def given(self, value):
        self.feed[name := f"x{len(self.feed)}"] = np.array(value, order="C")
        return name

    def tensor(self, shape, dtype="float32", value=None):
        """An input that reaches the operator as it is, or as a transposed or gapped view."""
        value = self.values(shape, dtype) if value is None else value
        if self.special and value.dtype.kind == "f" and value.size:
            value.flat[self.ints(0, value.size - 1, 2)] = self.pick(np.nan, np.inf, -np.inf)
        if not value.ndim or not value.size or self.chance(0.4):
            return self.given(value)
        if self.chance(0.7):
            last = [0, *range(2, value.ndim), 1][: value.ndim]
            order = last if self.chance() else self.rng.permutation(value.ndim)
            return self.node(
                "Transpose", self.given(value.transpose(order)), perm=np.argsort(order).tolist()
            )
        axis = self.int(0, value.ndim - 1)
        doubled = self.given(np.flip(value.repeat(2, axis), axis))
        return self.node("Slice", doubled, *(self.constant([n]) for n in (-1, -(10**9), axis, -2)))

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [f"n{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def activation(self, x):
        op = self.pick(None, None, "Relu", "Sigmoid", "HardSwish", "LeakyRelu", "Gelu")
        # What onnxruntime's fused activations make of NaN is not what its plain ones do.
        return x if op is None or self.special else self.node(op, x)

    def finish(self, result):
        """Now and then the result is joined to itself, so that it is written into a Concat."""
        self.outputs = result if isinstance(result, list) else [result]
        first = self.expected()[0]
        if first.ndim and first.size and self.chance(0.25):
            axis = self.int(0, first.ndim - 1)
            self.outputs[0] = self.node("Concat", *[self.outputs[0]] * 2, axis=axis)
        return self

    def model(self):
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [None] * x.ndim if self.free else x.shape,
            )
            for name, x in self.feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()

    def expected(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(self.model(), options).run(None, self.feed)

    def check(self, outputs, tolerance=2e-5):
        story = [helper.printable_node(node) for node in self.nodes]
        story = f"{story} on { {name: x.shape for name, x in self.feed.items()} }"
        for found, wanted in zip(outputs, self.expected(), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), story
            if wanted.dtype.kind == "f":
                slack = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
                np.testing.assert_allclose(found, wanted, 0, float(slack), err_msg=story)
            else:
                np.testing.assert_array_equal(found, wanted, story)
