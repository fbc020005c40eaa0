"""Fuses quantised arithmetic and functions of one value, and keeps moved values in 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.cpu_ref import reference_workload
from ...graph import Layer, Tensor
from ..editor import Editor, is_op, sources_of
from .groups import Operand, Result, fuse, grid_after, is_byte, operand, result, same_scale

_POINTWISE = """
    Abs Add Ceil Celu Clip Cos DequantizeLinear Div Elu Erf Exp Floor FusedActivation Gelu
    HardSigmoid HardSwish LeakyRelu Log Max Min Mish Mul Neg Pow PRelu Reciprocal Relu Round Selu
    Sigmoid Sign Sin Softplus Softsign Sqrt Sub Swish Tanh
"""
_MOVES = """
    Concat DepthToSpace Expand Flatten Gather Pad Reshape Resize Slice SpaceToDepth Split Squeeze
    Tile Transpose Unsqueeze
"""
_MAX_LAYERS_PER_TABLE = 32


def fuse_binaries(editor: Editor) -> None:
    """Make a QuantisedBinary of each Add, Mul, PRelu and Sub between 8-bit tensors."""
    for layer in editor.layers("Add", "Mul", "PRelu", "Sub"):
        a, b = (operand(editor, name) for name in layer.inputs)
        end = result(editor, layer.outputs[0])
        if a is None or b is None or end is None:
            continue
        ratio = max(a.grid.scale, b.grid.scale) / end.grid.scale
        if layer.op in ("Add", "Sub") and not 2**-10 <= ratio < 2**8:  # past 32-bit sums
            continue
        attributes = {"function": layer.op, "operands": (a.grid, b.grid), "result": end.grid}
        layers = [a.layer, b.layer, layer, *end.layers]
        fuse(editor, layers, "QuantisedBinary", [a.stored, b.stored], attributes, layer)


def move_stored_values(editor: Editor) -> None:
    """Move QuantizeLinear ahead of data movement, where it usually cancels a DequantizeLinear."""
    for layer in editor.layers(*_MOVES.split()):
        count = len(layer.inputs) if layer.op == "Concat" else 1
        sources = [x for name in layer.inputs[:count] if (x := operand(editor, name))]
        ends = [end for name in layer.outputs if (end := result(editor, name, may_clip=False))]
        if (len(sources), len(ends)) != (count, len(layer.outputs)):
            continue
        rest = _other_inputs(editor, layer, count, ends[0])
        if rest is None or not all(same_scale(end.grid, ends[0].grid) for end in ends):
            continue
        added: list[Layer] = []
        inputs = [_requantised(editor, source, ends[0], added) for source in sources]
        quantisers = [end.layers[0] for end in ends]
        moved = layer.clone(
            inputs=(*inputs, *rest),
            outputs=tuple(end.stored for end in ends),
            sources=sources_of(layer, *quantisers),
        )
        editor.replace([layer, *quantisers], [*added, moved], early=True)
    editor.prune()


def _other_inputs(editor: Editor, layer: Layer, count: int, end: Result) -> list[str] | None:
    """The layer's inputs after its data, adapted to 8 bits; None if it cannot work in 8 bits."""
    rest = list(layer.inputs[count:])
    if layer.op == "Resize" and layer.attributes.get("mode", "nearest") != "nearest":
        return None
    if layer.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if layer.op == "Pad":
        fill = editor.constant(layer.inputs[2]) if layer.input(2) else np.zeros((), np.float32)
        if fill is None:
            return None
        rest[1:2] = [editor.add_constant(end.grid.quantise(fill), f"{layer.name}.fill")]
    return rest


def _requantised(editor: Editor, source: Operand, end: Result, added: list[Layer]) -> str:
    if same_scale(source.grid, end.grid):
        return source.stored
    quantiser, name = end.layers[0], editor.graph._unique_name(source.stored)
    inputs = (source.layer.outputs[0], *quantiser.inputs[1:])
    added.append(
        quantiser.clone(name=f"{quantiser.name}/{len(added)}", inputs=inputs, outputs=(name,))
    )
    return name


def fuse_lookups(editor: Editor) -> None:
    """Replace each function from one 8-bit value to another with a table of 256 entries."""
    for last in editor.layers("Gather"):
        cast, table = editor.producer(last.inputs[1]), editor.constant(last.inputs[0])
        if cast is None or not is_op(cast, "Cast") or table is None or table.shape != (256,):
            continue
        before, after = (editor.tensors[ends[0]].dtype for ends in (cast.inputs, cast.outputs))
        if is_byte(table.dtype) and is_byte(before) and not is_byte(after):
            fuse(editor, [cast, last], "QuantisedLookup", cast.inputs, {"table": table}, last)
    for last in editor.layers("QuantizeLinear"):
        if grid_after(editor, last) and (found := _function_of_one(editor, last)):
            x, layers = found
            work = [y for y in layers if not is_op(y, "DequantizeLinear", "QuantizeLinear")]
            table = _tabulated(editor, x, layers)
            fuse(editor, layers, "QuantisedLookup", [x], {"table": table}, (work or [last])[0])


def _function_of_one(editor: Editor, last: Layer) -> tuple[str, list[Layer]] | None:
    """The one 8-bit tensor on which a QuantizeLinear's result depends, and the layers between."""
    layers, roots, pending = {last}, set(), [last.inputs[0]]
    while pending and len(layers) <= _MAX_LAYERS_PER_TABLE:
        name = pending.pop()
        tensor, layer = editor.tensors[name], editor.producer(name)
        if tensor.value is not None and tensor.value.ndim <= 1 and tensor.size == 1:
            continue
        if tensor.value is None and is_byte(tensor.dtype):
            roots.add(name)
        elif layer is None or not is_op(layer, *_POINTWISE.split()):
            return None
        elif layer not in layers:
            layers.add(layer)
            pending += layer.reads
    if pending or len(roots) != 1:
        return None
    (x,) = roots
    same_rank = editor.tensors[x].rank == editor.tensors[last.outputs[0]].rank
    is_shared = any(y.parts and not editor.is_closed([y, *layers], *last.outputs) for y in layers)
    return (x, editor.in_order(layers)) if same_rank and not is_shared else None


def _tabulated(editor: Editor, x: str, layers: list[Layer]) -> NDArray[Any]:
    """Evaluate the layers on all 256 values of `x`."""
    plain = [part for layer in layers for part in layer.parts or (layer,)]
    values: dict[str, Any] = {"": None} | {n: editor.constant(n) for y in plain for n in y.reads}
    values[x] = np.arange(256, dtype=np.uint8).view(editor.tensors[x].dtype)
    with np.errstate(all="ignore"):
        for layer in plain:
            tensors = {name: Tensor.constant(values[name]) for name in layer.reads}
            y = reference_workload(layer, tensors)(*(values[name] for name in layer.inputs))
            dtype = editor.tensors[layer.outputs[0]].dtype
            values[layer.outputs[0]] = np.asarray(y[0] if isinstance(y, tuple) else y, dtype)
    return np.asarray(values[plain[-1].outputs[0]])
