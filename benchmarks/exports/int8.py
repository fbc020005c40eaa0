"""Quantises models with onnxruntime's quantiser, as its manual advises for each kind."""

import logging
import os
import tempfile
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def dynamic(source: Path) -> bytes:
    """A transformer with int8 weights in its MatMuls, whose inputs are quantised as it runs."""
    from onnxruntime import quantization

    logging.getLogger().setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "int8.onnx")
        quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"])
        return target.read_bytes()


def static(source: Path) -> bytes:
    """An image model in the QDQ form: uint8 activations, and int8 weights scaled by channel.

    Its batch norms are folded first, or they would run in float32 between the convolutions.
    """
    import onnxruntime
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter(np.random.default_rng(0).standard_normal((2, 1, 3, 224, 224), np.float32))

        def get_next(self):
            return next(({"input": x} for x in self.batches), None)

    logging.getLogger().setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        folded, target = Path(folder, "folded.onnx"), Path(folder, "int8.onnx")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded)
        onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            folded, target, Images(), per_channel=True, activation_type=unsigned
        )
        return target.read_bytes()
