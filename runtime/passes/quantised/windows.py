"""Fuses quantised pools, means and bilinear resizing."""

import math

import numpy as np

from ...graph import Layer, operands
from ...graph.rounding import Grid
from ..editor import Editor
from .groups import Operand, Result, fuse, is_byte, operand, result, same_scale

_MAX_TAPS = 1 << 15
_RESIZE_MODES = ("align_corners", "asymmetric", "half_pixel")


def _ends(editor: Editor, layer: Layer) -> tuple[Operand, Result] | None:
    """The layer's 8-bit operand and result; None unless it has both."""
    x, end = operand(editor, layer.inputs[0]), result(editor, layer.outputs[0])
    return (x, end) if x and end and len(layer.writes) == 1 else None


def _fuse(
    editor: Editor, layer: Layer, ends: tuple[Operand, Result], op: str, **more: object
) -> None:
    x, end = ends
    fuse(editor, [x.layer, layer, *end.layers], op, [x.stored], more | {"result": end.grid}, layer)


def fuse_pools(editor: Editor) -> None:
    """Make a QuantisedPool of each pool whose input and output share a scale."""
    for layer in editor.layers("AveragePool", "MaxPool"):
        ends, get = _ends(editor, layer), layer.attributes.get
        padded = any(get("pads", ())) or get("auto_pad", "").startswith("SAME")
        if (
            ends
            and same_scale(ends[0].grid, ends[1].grid)
            and not (padded and get("count_include_pad"))
            and math.prod(layer.attributes["kernel_shape"]) <= _MAX_TAPS
        ):
            attributes = {**layer.attributes, "function": layer.op}
            _fuse(editor, layer, ends, "QuantisedPool", **attributes)


def recognise_stored_pools(editor: Editor) -> None:
    """Make a QuantisedPool of each MaxPool that reads an 8-bit tensor directly."""
    for layer in editor.layers("MaxPool"):
        dtype = editor.tensors[layer.inputs[0]].dtype
        if is_byte(dtype) and len(layer.writes) == 1:
            whole = Grid.of(np.ones(()), np.zeros((), dtype))
            attributes = {**layer.attributes, "function": layer.op, "result": whole}
            editor.fuse(
                [layer], "QuantisedPool", layer.inputs, layer.writes, attributes, main=layer
            )


def fuse_means(editor: Editor) -> None:
    """Make a QuantisedMean of each mean between 8-bit tensors."""
    for layer in editor.layers("GlobalAveragePool", "ReduceMean"):
        ends, rank = _ends(editor, layer), editor.tensors[layer.inputs[0]].rank or 0
        given = operands.integers(layer, 1, editor.tensors)
        axes = given if layer.op == "ReduceMean" else range(2, rank)
        if ends and axes and rank:
            attributes = {
                "axes": tuple(sorted({axis % rank for axis in axes})),
                "keepdims": layer.attributes.get("keepdims", 1),
            }
            _fuse(editor, layer, ends, "QuantisedMean", operand=ends[0].grid, **attributes)


def fuse_resizes(editor: Editor) -> None:
    """Make a QuantisedResize of each bilinear Resize whose input and output share a scale."""
    for layer in editor.layers("Resize"):
        ends, get = _ends(editor, layer), layer.attributes.get
        mode = get("coordinate_transformation_mode", "half_pixel")
        if (
            ends
            and same_scale(ends[0].grid, ends[1].grid)
            and len(ends[1].layers) == 1
            and (get("mode"), get("antialias", 0)) == ("linear", 0)
            and mode in _RESIZE_MODES
            and (sizes := _resized(editor, layer))
        ):
            _fuse(editor, layer, ends, "QuantisedResize", mode=mode, sizes=sizes)


def _resized(editor: Editor, layer: Layer) -> tuple[int, ...] | None:
    """The fixed height and width of the output, where nothing else changes."""
    x, y = (editor.tensors[name].shape for name in (layer.inputs[0], layer.outputs[0]))
    if x is None or y is None or len(x) != 4 or x[:2] != y[:2]:
        return None
    scales = editor.constant(layer.input(2))
    if scales is not None and (scales % 1).any():  # the step is then not the ratio of the sizes
        return None
    sizes = tuple(size for size in y[2:] if isinstance(size, int))
    keeps_ratio = layer.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    return sizes if len(sizes) == 2 and not keeps_ratio else None
