"""The ONNX models of the incidents, and every model's inputs as a function of one size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path

import numpy as np

WIDTH, HEADS, DEPTH = 256, 4, 4
CHANNELS = 32


@dataclass(frozen=True)
class Inputs:
    """How a model is fed. Its size is a batch, an image's side, a length, or a cache's length."""

    feed: Callable[[int, int], dict[str, np.ndarray]]
    """From the size and the model's depth."""
    usual: int
    random: range
    growth: float = 0
    """What a growing size gains with each call."""


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(1 << 21, np.float32)


def _floats(*shape: int) -> np.ndarray:
    return _noise()[: prod(shape)].reshape(shape)


def _images(batch, _):
    return {"input": _floats(batch, 3, 224, 224)}


def _words(length, _):
    ids = 2000 + np.arange(length)[None]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _step(past, depth):
    names = (f"past_key_values.{n}.{part}" for n in range(depth) for part in ("key", "value"))
    return {"hidden": _floats(1, 1, WIDTH)} | dict.fromkeys(
        names, _floats(1, HEADS, past, WIDTH // HEADS)
    )


INPUTS = {
    "resnet18": Inputs(_images, 1, range(1, 3)),
    "mobilenetv2": Inputs(_images, 1, range(1, 4)),
    "minilm": Inputs(_words, 16, range(6, 40), 0.15),
    "convnet": Inputs(lambda side, _: {"input": _floats(1, 3, side, side)}, 64, range(32, 96)),
    "encoder": Inputs(lambda n, _: {"hidden": _floats(1, n, WIDTH)}, 24, range(8, 64), 0.15),
    "solver": Inputs(lambda n, _: {"hidden": _floats(1, n, WIDTH)}, 24, range(8, 64)),
    "decoder": Inputs(_step, 128, range(16, 400), 0.5),
}


def onnx_file(name: str, folder: Path, depth: int = DEPTH, seed: int = 0, power=False) -> Path:
    """Return a model's file, which is written below `folder` unless it is a published one.

    With `power` it gains a node of that name, whose exponent is an input. onnxruntime squares far
    faster than it raises to any other power, so the input can slow that one node.
    """
    import onnx

    from ..models import model_path

    if name not in _BUILDERS and not power:
        return model_path(name)
    path = folder / f"{depth}-{seed}-{power:d}" / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in _BUILDERS:
            model = _BUILDERS[name](_Builder(seed), depth)
        else:
            model = onnx.load(model_path(name))
        onnx.save(_with_power(model, _POWER_COPIES[name]) if power else model, path)
    return path


class _Builder:
    """An ONNX graph under construction, with seeded weights."""

    def __init__(self, seed):
        self._random, self._nodes, self._constants = np.random.default_rng(seed), [], {}

    def node(self, op, name, *inputs, **attributes):
        from onnx import helper

        names = [x if isinstance(x, str) else f"{name}.{n}" for n, x in enumerate(inputs)]
        self._constants |= {n: x for n, x in zip(names, inputs, strict=True) if n is not x}
        self._nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def weight(self, fan_in, *shape):
        return self._random.normal(0, fan_in**-0.5, shape).astype(np.float32)

    def dense(self, name, x, before, after):
        return self.node("MatMul", name, x, self.weight(before, before, after))

    def convolution(self, name, x, before, after):
        weight = self.weight(9 * before, after, before, 3, 3)
        return self.node("Conv", name, x, weight, pads=[1] * 4)

    def model(self, inputs, outputs):
        from onnx import TensorProto, helper, numpy_helper

        ends = (
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in x.items()]
            for x in (inputs, dict.fromkeys(outputs))
        )
        constants = [numpy_helper.from_array(x, name) for name, x in self._constants.items()]
        graph = helper.make_graph(self._nodes, "model", *ends, constants)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _convnet(net, depth):
    x = net.convolution("stem", "input", 3, CHANNELS)
    for n in range(depth):
        y = net.node("Relu", f"{n}.relu", net.convolution(f"{n}.conv1", x, CHANNELS, CHANNELS))
        x = net.node("Add", f"{n}.add", x, net.convolution(f"{n}.conv2", y, CHANNELS, CHANNELS))
        x = net.node("MaxPool", f"{n}.pool", x, kernel_shape=[3, 3], pads=[1] * 4)
    return net.model({"input": [1, 3, "side", "side"]}, [net.node("GlobalAveragePool", "mean", x)])


def _transformer(net, depth, cached):
    """Blocks of attention and a feed-forward part; if `cached`, for one step of a generation."""
    x, size = "hidden", WIDTH // HEADS
    inputs, presents = {x: [1, 1 if cached else "length", WIDTH]}, []
    for n in range(depth):
        y = net.node("LayerNormalization", f"{n}.norm", x, np.ones(WIDTH, np.float32))
        heads = {}
        for part in "query", "key", "value":
            z = net.dense(f"{n}.{part}", y, WIDTH, WIDTH)
            z = net.node("Reshape", f"{z}.split", z, np.array([1, -1, HEADS, size]))
            heads[part] = z = net.node("Transpose", f"{z}.heads", z, perm=[0, 2, 1, 3])
            if cached and part != "query":
                inputs[past := f"past_key_values.{n}.{part}"] = [1, HEADS, "past", size]
                heads[part] = net.node("Concat", f"present.{n}.{part}", past, z, axis=2)
                presents.append(heads[part])
        keys = net.node("Transpose", f"{n}.keys", heads["key"], perm=[0, 1, 3, 2])
        y = net.node("MatMul", f"{n}.scores", heads["query"], keys)
        y = net.node("MatMul", f"{n}.mix", net.node("Softmax", f"{n}.softmax", y), heads["value"])
        y = net.node("Transpose", f"{n}.tokens", y, perm=[0, 2, 1, 3])
        y = net.node("Reshape", f"{n}.join", y, np.array([1, -1, WIDTH]))
        x = net.node("Add", f"{n}.attended", x, net.dense(f"{n}.out", y, WIDTH, WIDTH))
        y = net.node("Tanh", f"{n}.tanh", net.dense(f"{n}.up", x, WIDTH, 4 * WIDTH))
        x = net.node("Add", f"{n}.add", x, net.dense(f"{n}.down", y, 4 * WIDTH, WIDTH))
    return net.model(inputs, [x, *presents])


_SOLVER = """<ir_version: 8, opset_import: ["" : 17]>
solver (float[1, length, 256] hidden) => (float[1, length, 256] solved)
<int64 most = {40}, bool go = {1}, float half = {0.5}, float tolerance = {0.1}> {
    solved = Loop(most, go, hidden) <body = step (int64 n, bool going, float[] x)
        => (bool more, float[] y) {
        squashed = Tanh(x)
        y = Mul(squashed, half)
        change = Sub(y, x)
        squares = Mul(change, change)
        error = ReduceMean<keepdims = 0>(squares)
        done = Less(error, tolerance)
        more = Not(done)
    }>
}"""


def _solver(net, depth):
    """The encoder, after an iteration to a fixed point, which a NaN never reaches."""
    import onnx.parser

    solver, encoder = onnx.parser.parse_model(_SOLVER), _transformer(net, 1, cached=False)
    for node in encoder.graph.node:
        node.input[:] = ["solved" if name == "hidden" else name for name in node.input]
    solver.graph.node[0].name = "solve"
    solver.graph.MergeFrom(encoder.graph)
    del solver.graph.input[1], solver.graph.output[0]
    return solver


def _with_power(model, copies):
    from onnx import TensorProto, helper

    graph, output = model.graph, model.graph.output[0].name
    graph.node.extend(
        [
            helper.make_node("Abs", [output], ["magnitude"], "magnitude"),
            helper.make_node("Concat", ["magnitude"] * copies, ["copies"], "copies", axis=-1),
            helper.make_node("Concat", ["copies"] * copies, ["base"], "base", axis=-1),
            helper.make_node("Pow", ["base", "exponent"], ["power"], "power"),
        ]
    )
    graph.input.append(helper.make_tensor_value_info("exponent", TensorProto.FLOAT, []))
    graph.output.append(helper.make_tensor_value_info("power", TensorProto.FLOAT, None))
    return model


_BUILDERS = {
    "convnet": _convnet,
    "solver": _solver,
    "encoder": lambda net, depth: _transformer(net, depth, cached=False),
    "decoder": lambda net, depth: _transformer(net, depth, cached=True),
}
_POWER_COPIES = {"mobilenetv2": 24, "minilm": 8, "encoder": 6, "decoder": 20}
"""The node works on the square of so many copies of the output: about a third of a call."""
