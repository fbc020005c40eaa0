"""Models on the four tapped runtimes, each callable with its tap and without."""

import copy
import json
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .models import model_path, sample_inputs
from .peers import onnxruntime_session

DEPTH = 4
"""The dense layers of a small model."""


@dataclass
class Case:
    call: Callable[[], object]
    untapped: Callable[[], object]
    """The same call, through the runtime's own method."""
    own_profile: Callable[[], dict[str, float]] | None = None
    """The share of each operator type, by the runtime's own profiler."""


def _shares(times: Counter) -> dict[str, float]:
    return {name: time / times.total() for name, time in times.items()}


def _onnx_file(width: int | None, folder: Path) -> Path:
    """MiniLM, or dense layers of this width with a Tanh after each."""
    if width is None:
        return model_path("minilm")
    rng, nodes, weights = np.random.default_rng(0), [], []
    for at in range(DEPTH):
        values = rng.normal(0, width**-0.5, (width, width)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{at}"))
        nodes.append(helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"h{at}"], f"dense{at}"))
        nodes.append(helper.make_node("Tanh", [f"h{at}"], [f"x{at + 1}"], f"act{at}"))
    x, y = ([helper.make_tensor_value_info(f"x{at}", 1, ["n", width])] for at in (0, DEPTH))
    graph, opset = helper.make_graph(nodes, "dense", x, y, weights), helper.make_opsetid("", 17)
    path = folder / f"dense{width}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=8), path)
    return path


def on_onnxruntime(width: int | None, folder: Path) -> Case:
    import onnxruntime

    session = onnxruntime_session(path := _onnx_file(width, folder), 1)
    feed = sample_inputs(session.get_inputs(), 16 if width else 1, tokens=32, model="minilm")

    def own_profile():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_profiling = 1, True
        options.profile_file_prefix = str(folder / "own")
        profiled, times = onnxruntime.InferenceSession(path, options), Counter()
        for _ in range(60):
            plain(profiled, None, feed)
        events = json.loads(Path(profiled.end_profiling()).read_text())
        for event in events[len(events) // 4 :]:
            if event["cat"] == "Node":
                times[event["args"]["op_name"]] += event["dur"]
        return _shares(times)

    run = onnxruntime.InferenceSession.run
    plain = run.__wrapped__
    return Case(lambda: run(session, None, feed), lambda: plain(session, None, feed), own_profile)


def on_torch(width: int | None, folder: Path) -> Case:
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if width is None:  # the feed-forward half of MiniLM
        blocks = [
            nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384), nn.LayerNorm(384))
            for _ in range(6)
        ]
        x = torch.randn(32, 384)
    else:
        blocks = [each for _ in range(DEPTH) for each in (nn.Linear(width, width), nn.Tanh())]
        x = torch.randn(16, width)
    model = nn.Sequential(*blocks)
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for module in twin.modules():
        module.__class__ = _untapped_class(type(module))
    ops = {"linear": "Linear", "gelu": "GELU", "layer_norm": "LayerNorm", "tanh": "Tanh"}

    def own_profile():
        with torch.profiler.profile() as profile:
            for _ in range(40):
                twin(x)
        found = {x.key.removeprefix("aten::"): x.cpu_time_total for x in profile.key_averages()}
        return _shares(Counter({ops[name]: found[name] for name in ops if name in found}))

    return Case(lambda: model(x), lambda: twin(x), own_profile)


@cache
def _untapped_class(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__call__": kind.__call__.__wrapped__})


def on_openvino(width: int | None, folder: Path) -> Case:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own stub, which sends nothing
    import openvino

    path, core = _onnx_file(width, folder), openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(path, "CPU", settings).create_infer_request()
    feed = {
        port.any_name: np.ones((16, width) if width else (1, 32), port.element_type.to_dtype())
        for port in request.model_inputs
    }

    def own_profile():
        counted = core.compile_model(path, "CPU", settings | {"PERF_COUNT": True})
        profiled, times = counted.create_infer_request(), Counter()
        for _ in range(200):
            plain(profiled, feed)
        kinds = {
            node.friendly_name: node.rt_info["layerType"].astype(str)
            for node in counted.get_runtime_model().get_ordered_ops()
        }
        for node in profiled.profiling_info:
            times[kinds.get(node.node_name)] += node.real_time.total_seconds()
        return _shares(times)

    infer = openvino.InferRequest.infer
    plain = infer.__wrapped__
    return Case(lambda: infer(request, feed), lambda: plain(request, feed), own_profile)


def on_litert(width: int | None, folder: Path) -> Case:
    from ai_edge_litert.interpreter import Interpreter

    from .dense_models import dense_network

    widths = (2 * width,) * (DEPTH + 1) if width else (2048,) * 7
    interpreter = Interpreter(model_content=dense_network(widths, quantised=False), num_threads=1)
    interpreter.allocate_tensors()
    invoke, plain = Interpreter.invoke, Interpreter.invoke.__wrapped__
    return Case(lambda: invoke(interpreter), lambda: plain(interpreter))


RUNTIMES = {
    "onnxruntime": (on_onnxruntime, 224),
    "torch": (on_torch, 112),
    "openvino": (on_openvino, 64),
    "litert": (on_litert, 272),
}
"""How to make a case, and the width of a model whose call takes about 100 µs."""
