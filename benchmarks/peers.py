"""The runtimes that layertap is measured against, at their defaults, reporting to nobody."""

import os
import sys
from functools import cache
from pathlib import Path


def onnxruntime_session(model: Path | bytes, threads: int):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino_call(path: Path, threads: int, feed, precision: str = "f32"):
    """A call that runs `feed`, in that precision and compiled for its very shapes."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own stub, which sends nothing
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(value.shape) for name, value in feed.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True)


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
