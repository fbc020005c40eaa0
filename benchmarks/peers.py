"""The runtimes that layertap is measured against, at their defaults, reporting to nobody."""

import os
import sys
from pathlib import Path


def onnxruntime_session(model: Path | bytes, threads: int):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino_call(path: Path, threads: int, feed):
    """A call that runs `feed`, in float32 and compiled for its very shapes."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own stub, which sends nothing
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(value.shape) for name, value in feed.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True)
