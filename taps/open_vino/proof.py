"""Shows that the installed OpenVINO reports its nodes to our collector."""

from importlib import import_module
from types import ModuleType

import numpy as np

from ...pipe.model import now_ns
from ..injection.proofs import require
from .collector import Collector
from .nodes import Nodes, NodeSample


def prove(openvino: ModuleType) -> None:
    """Raise unless a sampled inference gives the same result, and both nodes by their names."""
    collector, ops = Collector(), import_module("openvino.opset13")
    x = ops.parameter([4, 8], np.float32)
    y = ops.softmax(ops.matmul(x, x, False, True, name="product"), 1, name="softmax")
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(openvino.Model([y], [x]), "CPU", settings)
    feed, nodes = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8), Nodes(compiled)
    expected = compiled(feed)[0]
    sample, start_ns = NodeSample(collector, nodes), now_ns()
    result, end_ns = compiled(feed)[0], now_ns()
    sample.stop()
    require(result.tobytes() == expected.tobytes(), "timing changed a result")
    found = [timing.row.name for timing in sample.timings(start_ns, end_ns)]
    require(found == ["product", "softmax"], "a sample does not list the model's nodes")
