"""Operators that only move data. Most become views, and cost nothing."""

import itertools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Shape, Tensors, operands
from ....graph.sizes import Indices, example, indices, larger, smaller
from ..jit import INT32
from ..kernels.formulas import keep_if_ordered
from ..kernels.tables import pad_picks
from ..program import Program
from ..view import View, channels_last
from .indexing import take
from .rule import ALL_BUT_FIRST_INPUT, COMPUTABLE, MAX_AXIS_LENGTH, MOVABLE, NUMBERS, Lowering
from .strided import apply, copy, pad_into, reshaped


def _input_and_output_shape(program: Program, layer: Layer) -> tuple[View, Shape]:
    """The layer's first input, and the shape of its first output."""
    return program.view(layer.inputs[0]), program.tensors[layer.outputs[0]].dims


def _require_constant(operand: Any) -> Any:
    if operand is None:
        raise ValueError("an operand is not a constant")
    return operand


def _reshape(program: Program, layer: Layer) -> None:
    x, shape = _input_and_output_shape(program, layer)
    program.bind(layer.outputs[0], reshaped(program, x, shape))


def _transpose(program: Program, layer: Layer) -> None:
    x = program.view(layer.inputs[0])
    program.bind(layer.outputs[0], x.transposed(operands.permutation(layer, x.rank)))


def _expand(program: Program, layer: Layer) -> None:
    x, shape = _input_and_output_shape(program, layer)
    program.bind(layer.outputs[0], x.broadcast(shape))


def _slice(program: Program, layer: Layer) -> None:
    x = program.view(layer.inputs[0])
    for axis, kept in enumerate(_require_constant(operands.slice_ranges(layer, program.tensors))):
        x = x.sliced(axis, kept)
    program.bind(layer.outputs[0], x)


def _split(program: Program, layer: Layer) -> None:
    x = program.view(layer.inputs[0])
    sizes = _require_constant(operands.split_sizes(layer, program.tensors))
    axis = operands.axis_of(layer.attributes.get("axis", 0), x.rank)
    for name, size, end in zip(layer.outputs, sizes, itertools.accumulate(sizes), strict=True):
        if name:
            program.bind(name, x.sliced(axis, Indices(end - size, size)))


def _concat(program: Program, layer: Layer) -> None:
    """Copy each input into the output, unless its producer has already written it there."""
    inputs = [program.view(name) for name in layer.inputs]
    out = program.output(layer.outputs[0], max(inputs, key=lambda view: example(view.size)).order)
    axis, start = operands.axis_of(layer.attributes["axis"], out.rank), 0
    for view in inputs:
        part = out.sliced(axis, Indices(start, view.shape[axis]))
        if view != part:
            copy(program, view, part)
        start += view.shape[axis]


def _tile(program: Program, layer: Layer) -> None:
    x, shape = _input_and_output_shape(program, layer)
    out = program.output(layer.outputs[0], x.order)
    split = [n for size, whole in zip(x.shape, shape, strict=True) for n in (whole // size, size)]
    source = x.strided(split, [step for stride in x.strides for step in (0, stride)])
    copy(program, source, _require_constant(out.reshaped(source.shape)))


def _pad(program: Program, layer: Layer) -> None:
    x = program.view(layer.inputs[0])
    widths = _require_constant(operands.pad_widths(layer, program.tensors))
    mode, order = layer.attributes.get("mode", "constant"), x.order
    for axis, (before, after) in enumerate(widths):
        x = x.sliced(axis, indices(larger(0, -before), x.shape[axis] + smaller(0, after)))
    widths = [(larger(0, before), larger(0, after)) for before, after in widths]
    starts = tuple(before for before, _ in widths)
    if mode == "constant":
        fill = program.view(layer.inputs[2]).strided((), ()) if layer.input(2) else None
        pad_into(program, x, starts, program.output(layer.outputs[0], order), fill)
    elif mode == "edge" or all(max(pair) < n for pair, n in zip(widths, x.shape, strict=True)):
        _pad_from_within(program, x, starts, program.output(layer.outputs[0], order), mode)
    else:  # it goes round more than once
        for axis in reversed(order):
            if any(widths[axis]):
                size = x.shape[axis] + sum(widths[axis])
                words = size, x.shape[axis], widths[axis][0]
                picks = program.filled_table(pad_picks, (size,), *words, reflects=mode == "reflect")
                x = take(program, x, axis, picks)
        program.bind(layer.outputs[0], x)


def _pad_from_within(program: Program, x: View, starts: Shape, out: View, mode: str) -> None:
    """Copy the middle, then grow it one axis at a time, from what is there already."""
    middles = list(map(Indices, starts, x.shape))
    grown = [out]
    for axis, middle in enumerate(middles):
        grown.append(grown[-1].sliced(axis, middle))
    copy(program, x, grown[-1])
    for axis, middle in reversed(list(enumerate(middles))):
        front, back = Indices(0, middle.start), Indices(middle.stop, out.shape[axis] - middle.stop)
        sources = {
            "edge": (Indices(middle.start, 1), Indices(middle.stop - 1, 1)),
            "reflect": (
                Indices(2 * middle.start, front.count, -1),
                Indices(middle.stop - 2, back.count, -1),
            ),
            "wrap": (Indices(middle.count, front.count), Indices(middle.start, back.count)),
        }
        for source, border in zip(sources[mode], (front, back), strict=True):
            copy(program, grown[axis].sliced(axis, source), grown[axis].sliced(axis, border))


def _check_pad(layer: Layer, tensors: Tensors) -> str | None:
    x, out = tensors[layer.inputs[0]], tensors[layer.outputs[0]]
    widths = _require_constant(operands.pad_widths(layer, tensors))
    if any(
        n + smaller(0, a) + smaller(0, b) <= 0 for n, (a, b) in zip(x.dims, widths, strict=True)
    ):
        return "the pads cut away all of the input"
    if layer.attributes.get("mode", "constant") not in ("constant", "edge", "reflect", "wrap"):
        return "it does not know this mode"
    fill = tensors[layer.inputs[2]] if layer.input(2) else None
    is_one_value = fill is None or (fill.size, fill.dtype) == (1, out.dtype)
    return None if is_one_value else "the fill is not one value of the input's type"


def _blocks(view: View, block: int, depth_first: bool) -> View:
    """[N, C x block x block, H, W] as [N, C, H, block, W, block]."""
    n, channels, height, width = view.shape
    rest = channels // block**2
    split = (block, block, rest) if depth_first else (rest, block, block)
    six: View = _require_constant(view.reshaped((n, *split, height, width)))
    return six.transposed((0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3))


def _between_depth_and_space(program: Program, layer: Layer) -> None:
    x = program.view(layer.inputs[0])
    out = program.output(
        layer.outputs[0],
        channels_last(4) if example(x.strides[1]) < example(x.strides[3]) else None,
    )
    deep, flat = (x, out) if layer.op == "DepthToSpace" else (out, x)
    deep = _blocks(deep, layer.attributes["blocksize"], layer.attributes.get("mode") != "CRD")
    flat = _require_constant(flat.reshaped(deep.shape))
    copy(program, *((deep, flat) if layer.op == "DepthToSpace" else (flat, deep)))


def _trilu(program: Program, layer: Layer) -> None:
    x, out = program.view(layer.inputs[0]), program.output(layer.outputs[0])
    diagonal = (_require_constant(operands.integers(layer, 1, program.tensors)) or [0])[0]
    diagonal = max(-MAX_AXIS_LENGTH, min(diagonal, MAX_AXIS_LENGTH))
    rows, columns = View.dense((x.shape[-2], 1), INT32), View.dense(x.shape[-1:], INT32)
    _count(program, diagonal, 1, rows.transposed([0]))
    _count(program, 0, 1, columns)
    sides = (rows, columns) if layer.attributes.get("upper", 1) else (columns, rows)
    apply(program, keep_if_ordered, out, x, *sides)


def _count(program: Program, start: int, step: int, out: View) -> None:
    """Add a step that fills a vector with whole numbers."""
    steps = program.offsets(out.shape, (step,)).strided(out.shape, (8,))
    apply(program, operator.add, out, steps, program.integers(start))


def _range(program: Program, layer: Layer) -> None:
    start, _, step = _require_constant(operands.range_bounds(layer, program.tensors))
    _count(program, start, step, program.output(layer.outputs[0]))


def _check_range(layer: Layer, tensors: Tensors) -> str | None:
    if tensors[layer.outputs[0]].dtype not in NUMBERS:
        return f"it has no Range kernel for {tensors[layer.outputs[0]].dtype}"
    return None if operands.range_bounds(layer, tensors) else "it counts in whole numbers only"


def _fill(layer: Layer) -> NDArray[Any]:
    return np.asarray(layer.attributes.get("value", np.float32(0)))


def _constant_of_shape(program: Program, layer: Layer) -> None:
    name = layer.outputs[0]
    program.bind(
        name, program.table(_fill(layer).reshape(())).broadcast(program.tensors[name].dims)
    )


def _check_fill(layer: Layer, tensors: Tensors) -> str | None:
    fill = _fill(layer)
    return None if fill.dtype in MOVABLE and fill.size == 1 else f"it cannot fill with {fill!r}"


def _movement(lower: Any, **more: Any) -> Lowering:
    return Lowering(lower, MOVABLE, ALL_BUT_FIRST_INPUT, **more)


LOWERINGS = {
    **dict.fromkeys(
        ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _movement(_reshape)
    ),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _movement(_between_depth_and_space)),
    "Concat": Lowering(_concat, MOVABLE, takes_empty=True),
    "ConstantOfShape": Lowering(_constant_of_shape, constants=(0,), check=_check_fill),
    "Expand": _movement(_expand),
    "Pad": Lowering(_pad, MOVABLE, (1, 3), _check_pad, builds_axis_table=True),
    "Range": Lowering(_range, constants=(0, 1, 2), check=_check_range, builds_axis_table=True),
    "Slice": _movement(_slice),
    "Split": _movement(_split, many_outputs=True),
    "Tile": _movement(_tile),
    "Transpose": _movement(_transpose),
    "Trilu": Lowering(_trilu, COMPUTABLE, ALL_BUT_FIRST_INPUT, builds_axis_table=True),
}
