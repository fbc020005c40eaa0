"""Folds batch norms, and any other constant scale or shift per channel, into the weights before."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..graph import Layer
from .editor import Editor, is_op, other_operand, sources_of

Vector = NDArray[np.float64]


class _Channels(NamedTuple):
    """A result's channel count, channel axis and rank."""

    size: int
    axis: int
    rank: int


def fold_batch_norms(editor: Editor) -> None:
    """Fold the per-channel affine layers after each convolution or product into its weights."""
    for layer in editor.layers("Conv", "ConvTranspose", "Gemm", "MatMul"):
        weights, bias = editor.constant(layer.inputs[1]), editor.constant(layer.input(2))
        if weights is None or weights.dtype != np.float32 or (layer.input(2) and bias is None):
            continue
        if not weights.size or not editor.has_room(weights.nbytes):
            continue
        is_product, axis = layer.op in ("Gemm", "MatMul"), _output_axis(layer)
        rank = editor.tensors[layer.outputs[0]].rank if is_product else weights.ndim
        if axis is None or not rank or (weights.ndim != 2 if is_product else weights.ndim < 3):
            continue
        channels = _Channels(weights.shape[axis], rank - 1 if is_product else 1, rank)
        if bias is not None and bias.shape != (channels.size,):
            continue
        scale = np.ones(channels.size)
        shift = np.zeros(channels.size) + (0 if bias is None else bias)
        group = [layer]
        while reader := editor.sole_reader(result := group[-1].outputs[0]):
            if (step := _affine(reader, result, channels, editor)) is None:
                break
            scale, shift, group = scale * step[0], shift * step[0] + step[1], [*group, reader]
        if (scale != 1).any():
            along = [-1 if i == axis else 1 for i in range(weights.ndim)]
            weights = weights * scale.astype(np.float32).reshape(along)
        elif len(group) == 1 or layer.op == "MatMul":  # its bias alone is an epilogue's
            continue
        _replace(group, weights, shift.astype(np.float32), editor)
    editor.prune()


def _replace(group: list[Layer], weights: NDArray[Any], bias: NDArray[Any], editor: Editor) -> None:
    first, last = group[0], group[-1]
    w = editor.add_constant(weights, f"{first.name}.weights")
    b = editor.add_constant(bias, f"{first.name}.bias")
    folded = first.clone(inputs=(first.inputs[0], w), sources=sources_of(*group))
    if first.op == "MatMul":
        add = last.clone(op="Add", inputs=(first.outputs[0], b), outputs=last.writes, attributes={})
        editor.replace(group, [folded, add])
    else:
        editor.replace(group, [folded.clone(inputs=(*folded.inputs, b), outputs=last.writes)])


def _output_axis(layer: Layer) -> int | None:
    """The axis of the weights that counts output channels, if one does."""
    get = layer.attributes.get
    if layer.op == "Gemm":
        return (0 if get("transB") else 1) if get("beta", 1) == 1 else None
    if layer.op == "ConvTranspose":
        return 1 if get("group", 1) == 1 else None
    return 1 if layer.op == "MatMul" else 0


def _affine(
    layer: Layer, x: str, channels: _Channels, editor: Editor
) -> tuple[Vector, Vector] | None:
    """The scale and shift that a layer applies to each channel of `x`."""
    with np.errstate(all="ignore"):
        if is_op(layer, "BatchNormalization") and channels.axis == 1:
            step = _batch_norm(layer, channels.size, editor)
        elif is_op(layer, "Add", "Div", "Mul", "Sub"):
            step = _arithmetic(layer, x, channels, editor)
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
    layer: Layer, x: str, channels: _Channels, editor: Editor
) -> tuple[Vector, Vector] | None:
    size, axis, rank = channels
    value = editor.constant(other_operand(layer, x))
    if value is None or value.ndim > rank or (layer.op in ("Div", "Sub") and layer.inputs[0] != x):
        return None
    shape = (1,) * (rank - value.ndim) + value.shape
    if value.size != shape[axis] or shape[axis] not in (1, size):
        return None
    vector = np.broadcast_to(value.astype(float).ravel(), size)
    ones, zeros = np.ones(size), np.zeros(size)
    steps = {"Add": (ones, vector), "Sub": (ones, -vector), "Mul": (vector, zeros)}
    return steps.get(layer.op) or (1 / vector, zeros)
