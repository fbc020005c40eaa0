"""Recognises layer normalisation in the arithmetic that opsets before 17 need for it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..graph import Layer, operands
from .editor import Editor, is_op, other_operand, sources_of
from .patterns import Match, Pattern, matches

_CENTRED: Pattern = ("Sub", "x", ("ReduceMean", "x"))
_VARIANCE: Pattern = ("ReduceMean", [("Pow", _CENTRED, 2.0), ("Mul", _CENTRED, _CENTRED)])
_DEVIATION: Pattern = ("Sqrt", ("Add", _VARIANCE, "epsilon"))
_NORMALISED: Pattern = [
    ("Div", _CENTRED, _DEVIATION),
    ("Mul", _CENTRED, [("Reciprocal", _DEVIATION), ("Div", 1.0, _DEVIATION)]),
]


def recognise_layer_norms(editor: Editor) -> None:
    """Replace each decomposed layer norm with a LayerNormalization.

    It goes between two Transposes if its axis is not the last.
    """
    for last in editor.layers("Div", "Mul"):
        match = next(matches(editor, last.outputs[0], _NORMALISED), None)
        if match is None:
            continue
        x, epsilon = editor.tensors[match.tensors["x"]], editor.scalar(match.tensors["epsilon"])
        axis = _axis(match, x.rank, editor)
        keeps_rank = editor.tensors[last.outputs[0]].rank == x.rank
        if x.dtype == np.float32 and keeps_rank and axis is not None and epsilon is not None:
            _replace(match, axis, epsilon, editor)


def _axis(match: Match, rank: int | None, editor: Editor) -> int | None:
    """The one axis, counted from the back, over which both means are taken."""
    found = set()
    for mean in match.layers_of("ReduceMean"):
        axes = operands.integers(mean, 1, editor.tensors)
        if not axes or len(axes) > 1 or not mean.attributes.get("keepdims", 1):
            return None
        if rank is None and axes != [-1]:
            return None
        found.add(axes[0] - (rank or 0) if axes[0] >= 0 else axes[0])
    return found.pop() if len(found) == 1 else None


def _replace(match: Match, axis: int, epsilon: float, editor: Editor) -> None:
    """Replace the match, and any constant scale and bias after it, with one layer."""
    x, group = match.tensors["x"], editor.in_order(match.layers)
    shape, main = editor.tensors[x].shape, group[0]
    size = shape[axis] if shape else None
    parameters: dict[str, NDArray[Any]] = {}
    for op in ("Mul", "Add"):
        result = group[-1].outputs[0]
        reader = editor.sole_reader(result)
        if reader is None or not is_op(reader, op):
            continue
        value = editor.constant(other_operand(reader, result))
        fits = value is not None and -axis <= value.ndim <= len(shape or [0])
        if value is not None and fits and 1 < value.size == value.shape[axis]:
            size = size if isinstance(size, int) else value.size
            if size == value.size:
                parameters[op], group = value.ravel(), [*group, reader]
    if not isinstance(size, int) or not editor.has_room(4 * size):
        return
    scale = editor.add_constant(parameters.get("Mul", np.ones(size, np.float32)), "scale")
    bias = [editor.add_constant(parameters["Add"], "bias")] if "Add" in parameters else []
    norm = main.clone(
        op="LayerNormalization",
        inputs=(x, scale, *bias),
        outputs=group[-1].outputs,
        attributes={"axis": -1, "epsilon": epsilon},
        sources=sources_of(*group),
    )
    editor.replace(group, [norm] if axis == -1 else _transposed(norm, axis, editor))


def _transposed(norm: Layer, axis: int, editor: Editor) -> list[Layer]:
    """Wrap the norm in Transposes that move `axis` to the end and back."""
    there = list(range(editor.tensors[norm.inputs[0]].rank or 0))
    there.append(there.pop(axis))
    before, after = (editor.graph._unique_name(f"{norm.name}/{end}") for end in ("in", "out"))
    move = norm.clone(op="Transpose")
    return [
        move.clone(
            name=before, inputs=norm.inputs[:1], outputs=(before,), attributes={"perm": there}
        ),
        norm.clone(inputs=(before, *norm.inputs[1:]), outputs=(after,)),
        move.clone(name=after, inputs=(after,), attributes={"perm": np.argsort(there).tolist()}),
    ]
