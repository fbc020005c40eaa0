"""Recognises the blocks of language models: RMS norm, rotary embedding and the gated MLP."""

import numpy as np

from ..graph import Activation, Layer, operands
from .editor import Editor, is_op
from .patterns import Match, Pattern, matches

_ROOT_MEAN_SQUARE: Pattern = (
    "Sqrt",
    ("Add", ("ReduceMean", [("Pow", "x", 2.0), ("Mul", "x", "x")]), "epsilon"),
)
_NORMALISED: Pattern = [
    ("Div", "x", _ROOT_MEAN_SQUARE),
    ("Mul", "x", [("Reciprocal", _ROOT_MEAN_SQUARE), ("Div", 1.0, _ROOT_MEAN_SQUARE)]),
]
_ROTATED: Pattern = (
    "Add",
    ("Mul", "x", "cos"),
    ("Mul", ("Concat", ("Neg", ("Slice", "x")), ("Slice", "x")), "sin"),
)
_PRODUCTS = ("Gemm", "MatMul")


def recognise_rms_norms(editor: Editor) -> None:
    """Replace each RMS normalisation over the last axis, with its scale, by a FusedRmsNorm."""
    for last in editor.layers("Mul"):
        result = last.outputs[0]
        match = next(matches(editor, result, ("Mul", _NORMALISED, "scale")), None)
        if match is None or editor.tensors[result].dtype != np.float32:
            continue
        x, scale = match.tensors["x"], match.tensors["scale"]
        epsilon, (mean,) = editor.scalar(match.tensors["epsilon"]), match.layers_of("ReduceMean")
        axes = operands.integers(mean, 1, editor.tensors) or []
        if (
            epsilon is not None
            and editor.constant(scale) is not None
            and mean.attributes.get("keepdims", 1)
            and len(axes) == 1
            and _is_last_axis(axes[0], x, editor)
        ):
            editor.fuse(
                match.layers,
                "FusedRmsNorm",
                [x, scale],
                [result],
                {"epsilon": epsilon},
                main=editor.in_order(match.layers)[0],
                shown_op=last.source_op or "RMSNormalization",
            )


def _is_last_axis(axis: int, tensor: str, editor: Editor) -> bool:
    return axis == -1 or axis + 1 == editor.tensors[tensor].rank


def recognise_rotary_embeddings(editor: Editor) -> None:
    """Replace each `x * cos + rotate_half(x) * sin` by a FusedRotary."""
    for last in editor.layers("Add"):
        result = last.outputs[0]
        found = (x for x in matches(editor, result, _ROTATED) if _swaps_halves(x, editor))
        if editor.tensors[result].dtype == np.float32 and (match := next(found, None)):
            editor.fuse(
                match.layers,
                "FusedRotary",
                [match.tensors[name] for name in ("x", "cos", "sin")],
                [result],
                main=editor.in_order(match.layers)[0],
                shown_op=last.source_op or "RotaryEmbedding",
            )


def _swaps_halves(match: Match, editor: Editor) -> bool:
    """Whether the match's Concat joins the second half of the last axis and then the first."""
    x, (concat,) = match.tensors["x"], match.layers_of("Concat")
    size = (editor.tensors[x].shape or [None])[-1]
    if not isinstance(size, int) or size % 2 or len(concat.inputs) != 2:
        return False
    halves = [_kept_of_last_axis(layer, size, editor) for layer in match.layers_of("Slice")]
    wanted = [range(size // 2, size), range(size // 2)]
    return _is_last_axis(concat.attributes["axis"], x, editor) and halves == wanted


def _kept_of_last_axis(layer: Layer, size: int, editor: Editor) -> range | None:
    """The indices that a Slice keeps, if it is a constant one of the last axis alone."""
    starts, ends, axes, steps = (operands.integers(layer, i, editor.tensors) for i in range(1, 5))
    if not (starts and ends and axes and len(axes) == 1 and steps in ([], [1])):
        return None
    is_last = _is_last_axis(axes[0], layer.inputs[0], editor)
    return range(size)[starts[0] : ends[0]] if is_last else None


def fuse_cache_updates(editor: Editor) -> None:
    """Fuse a ScatterND with the Concat that grows its data, which saves a copy of the cache."""
    for last in editor.layers("ScatterND"):
        match = next(matches(editor, last.outputs[0], ("ScatterND", ("Concat",))), None)
        if match and last.attributes.get("reduction", "none") == "none":
            grow = match.layers[1]
            if grow.attributes["axis"] >= 0 and grow.outputs[0] not in last.inputs[1:]:
                inputs = (*grow.inputs, *last.inputs[1:])
                editor.fuse(
                    match.layers,
                    "FusedCacheUpdate",
                    inputs,
                    last.outputs,
                    grow.attributes,
                    main=last,
                )


def recognise_gates(editor: Editor) -> None:
    """Replace `activation(x @ a) * (x @ b)`'s activation and Mul by a FusedGate.

    The two products then have no epilogue, so `share_projections` merges them.
    """
    for last in editor.layers("Mul"):
        for activated, up in (last.inputs, last.inputs[::-1]):
            layer = editor.producer(activated)
            if layer is None or editor.sole_reader(activated) is not last or activated == up:
                continue
            activation = Activation.of(layer, editor.tensors)
            if activation is None or activation.kind == "clip":
                continue
            source = _projected_from(layer.inputs[0], editor)
            if source and source == _projected_from(up, editor):
                inputs, attributes = [layer.inputs[0], up], {"activation": activation}
                editor.fuse(
                    [layer, last], "FusedGate", inputs, last.outputs, attributes, main=layer
                )
                break


def _projected_from(tensor: str, editor: Editor) -> str | None:
    """The input of the dense layer that makes a tensor, or of the Split that does; else None."""
    layer = editor.producer(tensor)
    if layer and is_op(layer, "Add"):
        biased = [name for name in layer.inputs if editor.constant(name) is None]
        layer = editor.producer(biased[0]) if len(biased) == 1 else None
    is_float = editor.tensors[tensor].dtype == np.float32
    return layer.inputs[0] if layer and is_float and is_op(layer, *_PRODUCTS, "Split") else None
