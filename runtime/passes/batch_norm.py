"""Folds batch norms, and any other constant scale or shift per channel, into the weights before."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..graph import Layer
from .editor import Editor, is_op, sources_of

Vector = NDArray[np.float64]


def fold_batch_norms(editor: Editor) -> None:
    """Leave each convolution and Gemm with all the affine steps that followed it folded in."""
    for layer in editor.layers("Conv", "ConvTranspose", "Gemm"):
        weights, bias = editor.constant(layer.inputs[1]), editor.constant(layer.input(2))
        if weights is None or weights.dtype != np.float32 or (layer.input(2) and bias is None):
            continue
        axis, rank = _output_axis(layer), editor.tensors[layer.outputs[0]].rank
        if axis is None or weights.ndim < 2 or rank not in (None, weights.ndim):
            continue
        channels = weights.shape[axis]
        if bias is not None and bias.shape != (channels,):
            continue
        scale, shift = np.ones(channels), np.zeros(channels) if bias is None else bias.astype(float)
        group, result = [layer], layer.outputs[0]
        while (reader := editor.sole_reader(result)) and (
            step := _affine(reader, result, weights.ndim, channels, editor)
        ):
            scale, shift = scale * step[0], shift * step[0] + step[1]
            group, result = [*group, reader], reader.outputs[0]
        if len(group) > 1:
            along = [-1 if i == axis else 1 for i in range(weights.ndim)]
            scaled = weights * scale.astype(np.float32).reshape(along)
            inputs = (
                layer.inputs[0],
                editor.add_constant(scaled, f"{layer.name}.weights"),
                editor.add_constant(shift.astype(np.float32), f"{layer.name}.bias"),
            )
            folded = layer.clone(inputs=inputs, outputs=(result,), sources=sources_of(*group))
            editor.replace(group, [folded])
    editor.prune()


def _output_axis(layer: Layer) -> int | None:
    """The axis of the weights that counts output channels, if one does."""
    get = layer.attributes.get
    if layer.op == "Gemm":
        return (0 if get("transB") else 1) if get("beta", 1) == 1 else None
    if layer.op == "ConvTranspose":
        return 1 if get("group", 1) == 1 else None
    return 0


def _affine(
    layer: Layer, x: str, rank: int, channels: int, editor: Editor
) -> tuple[Vector, Vector] | None:
    """The scale and shift that a layer applies to each channel of `x`."""
    with np.errstate(all="ignore"):
        if is_op(layer, "BatchNormalization"):
            step = _batch_norm(layer, channels, editor)
        elif is_op(layer, "Add", "Div", "Mul", "Sub"):
            step = _arithmetic(layer, x, rank, channels, editor)
        else:
            return None
    # Distributing an infinity over a sum would turn it into NaN.
    return step if step and np.isfinite(step).all() else None


def _batch_norm(layer: Layer, channels: int, editor: Editor) -> tuple[Vector, Vector] | None:
    found = [editor.constant(name) for name in layer.inputs[1:]]
    parameters = [p.astype(float) for p in found if p is not None and p.shape == (channels,)]
    if len(parameters) != 4 or layer.attributes.get("training_mode") or len(layer.writes) > 1:
        return None
    gain, bias, mean, variance = parameters
    scale = gain / np.sqrt(variance + layer.attributes.get("epsilon", 1e-5))
    return scale, bias - mean * scale


def _arithmetic(
    layer: Layer, x: str, rank: int, channels: int, editor: Editor
) -> tuple[Vector, Vector] | None:
    first = layer.inputs[0] == x
    value: NDArray[Any] | None = editor.constant(layer.inputs[first])
    if value is None or value.ndim > rank or (not first and layer.op in ("Div", "Sub")):
        return None
    shape = (1,) * (rank - value.ndim) + value.shape
    if value.size != shape[1] or shape[1] not in (1, channels):
        return None
    vector = np.broadcast_to(value.astype(float).ravel(), channels)
    ones, zeros = np.ones(channels), np.zeros(channels)
    steps = {"Add": (ones, vector), "Sub": (ones, -vector), "Mul": (vector, zeros)}
    return steps.get(layer.op) or (1 / vector, zeros)
