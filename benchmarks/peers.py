"""The runtimes that layertap is measured against, at their defaults, reporting to nobody."""

import os
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace


def onnxruntime_session(model: Path | bytes, threads: int):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino_call(path: Path, threads: int, feed, precision: str = "f32"):
    """A call that runs `feed`, in that precision and compiled for its very shapes."""
    shapes = {name: list(value.shape) for name, value in feed.items()}
    request = _openvino_request(path, threads, precision, shapes)
    return lambda: request.infer(feed, share_inputs=True)


def openvino_session(path: Path, threads: int):
    """OpenVINO in float32, compiled for any shapes, behind onnxruntime's methods."""
    request = _openvino_request(path, threads, "f32", {})
    return SimpleNamespace(
        get_inputs=onnxruntime_session(path, 1).get_inputs,
        run=lambda _, feed: list(request.infer(feed, share_inputs=True).to_tuple()),
    )


SESSIONS = {"onnxruntime": onnxruntime_session, "OpenVINO": openvino_session}
"""The peers for traffic whose shapes change."""


def _openvino_request(path: Path, threads: int, precision: str, shapes):
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own stub, which sends nothing
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape(shapes)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
    }
    return core.compile_model(model, "CPU", settings).create_infer_request()


def torch_bfloat16_call(name: str, threads: int, feed):
    """A call that runs `feed` through one of `exports/encoders.py`, eagerly and all in bfloat16."""
    import torch

    model = _torch_encoder(name)
    torch.set_num_threads(threads)
    tensors = (torch.from_numpy(feed[key]) for key in model.names)
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in tensors]
    return torch.inference_mode()(lambda: model(*inputs).float().numpy())


@cache
def _torch_encoder(name: str):
    from .exports.encoders import encoder

    return encoder(name)[0].bfloat16()
