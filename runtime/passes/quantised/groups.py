"""Finds the DequantizeLinear and QuantizeLinear around a float operator, and fuses the group."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...graph import Activation, Layer
from ...graph.rounding import LARGEST_SCALE, SMALLEST_SCALE, Grid
from ..editor import Editor, is_op


class Operand(NamedTuple):
    """An 8-bit tensor with one fixed scale, and the layer that dequantises it."""

    layer: Layer
    grid: Grid

    @property
    def stored(self) -> str:
        return self.layer.inputs[0]


class Result(NamedTuple):
    """The layers that take a real tensor to 8 bits: a QuantizeLinear, perhaps after a clip."""

    layers: list[Layer]
    grid: Grid

    @property
    def stored(self) -> str:
        return self.layers[-1].outputs[0]


def dequantiser(editor: Editor, real: str) -> Layer | None:
    """The layer that makes a float32 tensor out of an 8-bit one."""
    layer = editor.producer(real)
    if layer is None or not is_op(layer, "DequantizeLinear") or layer.attributes.get("block_size"):
        return None
    stored, scale = (editor.tensors[name].dtype for name in layer.inputs[:2])
    return layer if is_byte(stored) and scale == editor.tensors[real].dtype == np.float32 else None


def operand(editor: Editor, real: str) -> Operand | None:
    """The 8-bit source of a real tensor; None unless it has one fixed scale."""
    layer = dequantiser(editor, real)
    grid = layer and _grid(editor, layer, layer.inputs[0])
    return Operand(layer, grid) if layer and grid else None


def result(editor: Editor, real: str, may_clip: bool = True) -> Result | None:
    """The layers that quantise a real tensor; None if there are none, or others read it too."""
    reader = editor.sole_reader(real)
    if reader is None or reader.input(0) != real:
        return None
    if is_op(reader, "QuantizeLinear"):
        grid = grid_after(editor, reader)
        return Result([reader], grid) if grid else None
    clip = Activation.of(reader, editor.tensors) if may_clip else None
    if clip and clip.kind == "clip" and (rest := result(editor, reader.outputs[0], False)):
        return Result([reader, *rest.layers], rest.grid.clipped(clip.alpha, clip.beta))
    return None


def grid_after(editor: Editor, quantiser: Layer) -> Grid | None:
    """The grid of a QuantizeLinear from float32 to 8 bits, if it has one fixed scale."""
    real = editor.tensors[quantiser.inputs[0]].dtype
    return _grid(editor, quantiser, quantiser.outputs[0]) if real == np.float32 else None


def same_scale(a: Grid, b: Grid) -> bool:
    return (a.scale, a.zero_point, a.dtype) == (b.scale, b.zero_point, b.dtype)


def fuse(
    editor: Editor,
    layers: Sequence[Layer],
    op: str,
    inputs: Sequence[str],
    attributes: Mapping[str, Any],
    main: Layer,
) -> None:
    """Fuse layers, of which the last gives the result. A layer that others need too is copied."""
    group = editor.in_order(layers)
    renamed: dict[str, str] = {}
    outputs, members = group[-1].outputs, set(group)
    for index, layer in enumerate(group):
        copy = layer.clone(inputs=tuple(renamed.get(name, name) for name in layer.inputs))
        made = layer.outputs[0]
        if made not in outputs and (made in editor.outputs or {*editor.readers(made)} - members):
            renamed[made] = editor.graph._unique_name(made)
            copy = copy.clone(name=f"{layer.name}/{main.name}", outputs=(renamed[made],))
            editor.replace([layer], [layer, copy])
        else:
            editor.replace([layer], [copy])
        group[index] = copy
        members.add(copy)
        main = copy if layer is main else main
    editor.fuse(group, op, inputs, outputs, attributes, main=main)


def is_byte(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype in (np.int8, np.uint8)


def _grid(editor: Editor, layer: Layer, stored: str) -> Grid | None:
    """The grid of a conversion's 8-bit side; None unless it has one usable, constant scale."""
    dtype, scale = editor.tensors[stored].dtype, editor.constant(layer.inputs[1])
    if not is_byte(dtype) or scale is None or scale.size != 1 or scale.dtype != np.float32:
        return None
    zero_point = editor.constant(layer.inputs[2]) if layer.input(2) else np.zeros((), dtype)
    if zero_point is None or zero_point.size != 1:
        return None
    return Grid.of(scale, zero_point) if SMALLEST_SCALE < scale.item() < LARGEST_SCALE else None
