"""The benchmark models, made on first use, and inputs for any model.

resnet18, resnet50   timm's trained weights, with the batch norms not folded
mobilenetv2          the published architecture, with seeded random weights
minilm, minilm_int8  Xenova/all-MiniLM-L6-v2, as published
resnet18_seeded      with seeded random weights, for a machine with no network; resnet50_seeded too
resnext50            ResNeXt-50 32x4d, with seeded random weights
bert_base, vit_b16   with seeded random weights, as `exports/encoders.py` writes them
resnet50_int8        resnet50_seeded, quantised statically by onnxruntime
bert_base_int8       bert_base, quantised dynamically by onnxruntime
piper                the voice en_US-ljspeech-medium of rhasspy/piper-voices, as published
chain100             100 tiny layers that no optimiser can fuse, to show the cost of a layer
"""

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .exports import exported, int8

FOLDER = Path(__file__).parent / ".models"

_WORDS = dict.fromkeys(("minilm", "minilm_int8"), range(2000, 20_000))
"""The token ids of real words. On BERT's unused ones, any runtime's int8 result is noise."""


def model_path(name: str, folder: Path = FOLDER) -> Path:
    """The file of one of NAMES, which is written if it is not in `folder` yet."""
    if name in ENCODERS:
        return exported("encoders", f"{name}.onnx", folder)
    path = Path(folder, f"{name}.onnx")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        source, quantise = _QUANTISED.get(name, (None, None))
        unfinished.write_bytes(quantise(model_path(source, folder)) if source else MODELS[name]())
        unfinished.replace(path)
    return path


def sample_inputs(
    inputs, batch: int = 1, tokens: int = 128, model: str = ""
) -> dict[str, np.ndarray]:
    """Seeded values for a session's `get_inputs()`. A free first axis is the batch."""
    rng, feed, words = np.random.default_rng(0), {}, _WORDS.get(model, range(100))
    for info in inputs:
        free = [batch, *[tokens] * len(info.shape)]
        shape = [n if isinstance(n, int) else free[axis] for axis, n in enumerate(info.shape)]
        kind = info.type.removeprefix("tensor(").removesuffix(")")
        if kind == "float":
            feed[info.name] = rng.standard_normal(shape, np.float32)
        elif "mask" in info.name or "type" in info.name:
            feed[info.name] = np.full(shape, "mask" in info.name, kind)
        else:
            feed[info.name] = rng.choice(words, shape).astype(kind)
    return feed


class _Network:
    """An ONNX graph under construction. Weights that are not given are drawn at random."""

    def __init__(self, trained=None):
        self._trained, self._rng = trained or {}, np.random.default_rng(0)
        self._nodes, self._constants = [], []

    def constant(self, name, value):
        value = np.asarray(self._trained.get(name, value), np.float32)
        self._constants.append(numpy_helper.from_array(value, name))
        return name

    def weight(self, name, *shape):
        spread = math.sqrt(1.5 / math.prod(shape[1:]))
        return self.constant(name, self._rng.normal(0, spread, shape))

    def node(self, op, name, *inputs, **attributes):
        self._nodes.append(helper.make_node(op, inputs, [f"{name}:0"], name, **attributes))
        return f"{name}:0"

    def convolution(self, x, name, norm, before, after, size, stride=1, group=1):
        """With its batch norm."""
        weight = self.weight(f"{name}.weight", after, before // group, size, size)
        x = self.node(
            "Conv", name, x, weight, strides=[stride] * 2, pads=[size // 2] * 4, group=group
        )
        statistics = [
            self.constant(f"{norm}.{part}", typical + self._rng.uniform(-0.2, 0.2, after))
            for part, typical in [
                ("weight", 1),
                ("bias", 0),
                ("running_mean", 0),
                ("running_var", 1),
            ]
        ]
        return self.node("BatchNormalization", norm, x, *statistics)

    def as_classifier(self, x, channels):
        x = self.node("Flatten", "flatten", self.node("GlobalAveragePool", "pool", x))
        weights = self.weight("fc.weight", 1000, channels), self.weight("fc.bias", 1000)
        self.node("Gemm", "fc", x, *weights, transB=1)
        return self.as_bytes(["batch", 3, 224, 224], ["batch", 1000])

    def as_bytes(self, input_shape, output_shape):
        self._nodes[-1].output[0] = "output"
        inputs = [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, input_shape)]
        outputs = [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, output_shape)]
        graph = helper.make_graph(self._nodes, "model", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()


def _published(repository: str, file: str) -> bytes:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file)).read_bytes()


def seeded_model(name: str) -> bytes:
    """ResNet-50 or MobileNetV2 with random weights, for a machine that can download none."""
    return MODELS.get(f"{name}_seeded", MODELS[name])()


def _resnet(repository: str | None, depths: list[int], bottleneck: bool, groups: int = 1) -> bytes:
    from safetensors.numpy import load

    net = _Network(repository and load(_published(repository, "model.safetensors")))
    x = net.node("Relu", "relu", net.convolution("input", "conv1", "bn1", 3, 64, 7, stride=2))
    x = net.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            plain = [(width, 3, stride), (width, 3, 1)]
            inner = width if groups == 1 else 2 * width
            narrowed = [(inner, 1, 1), (inner, 3, stride, groups), (4 * width, 1, 1)]
            steps = narrowed if bottleneck else plain
            x = _residual_block(net, f"layer{stage + 1}.{block}", x, channels, steps, stride)
            channels = steps[-1][0]
    return net.as_classifier(x, channels)


def _residual_block(net, name, x, channels, steps, stride):
    y, width = x, channels
    for i, step in enumerate(steps, 1):
        y, width = net.convolution(y, f"{name}.conv{i}", f"{name}.bn{i}", width, *step), step[0]
        if i < len(steps):
            y = net.node("Relu", f"{name}.relu{i}", y)
    if stride > 1 or width != channels:
        names = f"{name}.downsample.0", f"{name}.downsample.1"
        x = net.convolution(x, *names, channels, width, 1, stride)
    return net.node("Relu", f"{name}.relu", net.node("Add", f"{name}.add", y, x))


def _mobilenetv2() -> bytes:
    net = _Network()
    bounds = net.constant("zero", 0), net.constant("six", 6)

    def linear(x, name, *geometry):
        return net.convolution(x, name, f"{name}.bn", *geometry)

    def clipped(x, name, *geometry):
        return net.node("Clip", f"{name}.relu6", linear(x, name, *geometry), *bounds)

    x, channels = clipped("input", "stem", 3, 32, 3, 2), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (width, depth, stride) in enumerate(stages):
        for block in range(depth):
            name, hidden = f"stage{stage}.{block}", channels * (6 if stage else 1)
            y = clipped(x, f"{name}.expand", channels, hidden, 1) if stage else x
            y = clipped(y, f"{name}.depthwise", hidden, hidden, 3, 1 if block else stride, hidden)
            y = linear(y, f"{name}.project", hidden, width, 1)
            x, channels = net.node("Add", f"{name}.add", x, y) if block else y, width
    return net.as_classifier(clipped(x, "head", channels, 1280, 1), 1280)


def _chain(length: int) -> bytes:
    net, x = _Network(), "input"
    for i in range(length):
        x = net.node("Softmax", f"softmax{i}", x, axis=-1)
    return net.as_bytes([1, 8], [1, 8])


MODELS: dict[str, Callable[[], bytes]] = {
    "resnet18": partial(_resnet, "timm/resnet18.a1_in1k", [2, 2, 2, 2], bottleneck=False),
    "resnet50": partial(_resnet, "timm/resnet50.a1_in1k", [3, 4, 6, 3], bottleneck=True),
    "mobilenetv2": _mobilenetv2,
    "minilm": partial(_published, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": partial(_published, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": partial(
        _published, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "chain100": partial(_chain, 100),
    "resnet18_seeded": partial(_resnet, None, [2, 2, 2, 2], bottleneck=False),
    "resnet50_seeded": partial(_resnet, None, [3, 4, 6, 3], bottleneck=True),
    "resnext50": partial(_resnet, None, [3, 4, 6, 3], bottleneck=True, groups=32),
}
ENCODERS = ("bert_base", "vit_b16")
_QUANTISED = {
    "resnet50_int8": ("resnet50_seeded", int8.static),
    "bert_base_int8": ("bert_base", int8.dynamic),
}
NAMES = (*MODELS, *ENCODERS, *_QUANTISED)
