"""Builds small TFLite networks of dense layers, whose calls are short enough to show overhead."""

from collections.abc import Sequence

import numpy as np

from tests.support.tflite_models import ACTIVATIONS, Model

WIDTHS = {
    "Autoencoder": (640, *[128] * 4, 8, *[128] * 4, 640),
    "128 wide": (128,) * 11,
}
"""The first has the shape of MLPerf Tiny's anomaly detector. Both have ten layers."""

FORMS = {
    "float32": {"quantised": False},
    "int8": {},
    "int8 per channel": {"per_channel": True},
    "int8, float32 in and out": {"float_ends": True},
}


def dense_network(
    widths: Sequence[int],
    quantised: bool = True,
    per_channel: bool = False,
    float_ends: bool = False,
) -> bytes:
    """Dense layers with seeded weights, and ReLU after all but the last.

    An int8 network is calibrated on normal inputs, so that its values do not all saturate.
    """
    model, rng = Model(), np.random.default_rng(0)
    values = rng.standard_normal((64, widths[0]))
    grid = _grid(values) if quantised else {}
    x = model.input((1, widths[0]), name="x", **({} if float_ends else grid))
    if float_ends:
        x = model.add("QUANTIZE", [x], model.tensor((1, widths[0]), **grid))
    for number, width in enumerate(widths[1:], 2):
        depth, is_last = values.shape[1], number == len(widths)
        weights = rng.normal(0, (2 / depth) ** 0.5, (width, depth)).astype(np.float32)
        bias = rng.normal(0, 0.1, width).astype(np.float32)
        values = np.maximum(values @ weights.T + bias, -np.inf if is_last else 0)
        if quantised:
            scale = abs(weights).max(axis=1 if per_channel else None) / 127
            steps, bias_scale = np.rint(weights.T / scale).T, scale * grid["scale"]
            weights = model.constant(steps.astype(np.int8), scale=scale)
            bias = model.constant(np.rint(bias / bias_scale).astype(np.int32), scale=bias_scale)
            grid = _grid(values)
        x = model.add(
            "FULLY_CONNECTED",
            [x, weights, bias],
            model.tensor((1, width), **grid),
            "FullyConnected",
            fusedActivationFunction=ACTIVATIONS.NONE if is_last else ACTIVATIONS.RELU,
        )
    if float_ends:
        x = model.add("DEQUANTIZE", [x], model.tensor((1, widths[-1])))
    model.graph.outputs.append(x)
    return bytes(model)


def _grid(values: np.ndarray) -> dict:
    """The int8 scale and zero point that span `values`."""
    scale = np.ptp(values) / 255
    return {"dtype": np.int8, "scale": scale, "zero": round(-128 - values.min() / scale)}
