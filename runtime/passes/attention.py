"""Recognises scaled dot-product attention, wherever an exporter puts the scale and the masks."""

import math
from dataclasses import dataclass, field

import numpy as np

from ..graph import Layer
from .editor import Editor, is_op
from .patterns import Match, Pattern, matches

_WEIGHTS: Pattern = ("Softmax", "scores")
_FULLY_MASKED: Pattern = [("IsNaN", _WEIGHTS), ("Equal", ("ReduceMax", "mask", -1.0), -math.inf)]
"""The two ways in which exporters test for a fully masked row."""
_ATTENTION: Pattern = ("MatMul", [("Where", _FULLY_MASKED, 0.0, _WEIGHTS), _WEIGHTS], "v")

_MASKED_BELOW = -1e30
"""A score below this counts as masked. Adding a mask leaves it unchanged, in any order."""


@dataclass
class _Scores:
    """The layers between the softmax and the Q @ K product, which comes last."""

    layers: list[Layer] = field(default_factory=list)
    masks: list[tuple[Layer, int]] = field(default_factory=list)
    """Each Add or Where, with the slot at which the scores come in."""
    scale: float = 1.0


def recognise_attention(editor: Editor) -> None:
    """Replace each scaled dot-product attention with a FusedAttention."""
    for last in editor.layers("MatMul"):
        result = last.outputs[0]
        match = next(matches(editor, result, _ATTENTION), None)
        if match is None or editor.tensors[result].dtype != np.float32:
            continue
        scores = _scores(match.tensors["scores"], editor)
        rank = editor.tensors[match.tensors["scores"]].rank
        axes = {layer.attributes.get("axis", -1) for layer in match.layers_of("Softmax")}
        if scores is None or not axes <= {-1, (rank or 0) - 1}:
            continue
        if "mask" in match.tensors and not _tests_the_mask(match, scores):
            continue
        product = scores.layers[-1]
        q, k = (_unscaled(name, product, scores, editor) for name in product.inputs)
        if not editor.is_closed([*match.layers, *scores.layers], result):
            continue
        if _reads_its_own_scores(scores, match.tensors["v"]):
            continue
        attributes = {"scale": scores.scale, "zero_masked_rows": bool(match.layers_of("Where"))}
        if _replaces_scores(scores):
            attributes["hides_below"] = _MASKED_BELOW
        mask, masking = _one_mask(scores, editor)
        unmasked = (x for x in scores.layers if x not in dict(scores.masks))
        editor.fuse(
            [*match.layers, *masking, *unmasked],
            "FusedAttention",
            [q, k, match.tensors["v"], mask],
            [result],
            attributes,
            main=product,
            shown_op=product.source_op or "Attention",
        )


def _tests_the_mask(match: Match, scores: _Scores) -> bool:
    """Whether the test for a fully masked row reads the one mask that is added to the scores."""
    added = [layer.inputs[1 - slot] for layer, slot in scores.masks if layer.op == "Add"]
    keeps_rank = match.layers_of("ReduceMax")[0].attributes.get("keepdims", 1)
    return bool(keeps_rank) and len(scores.masks) == 1 and added == [match.tensors["mask"]]


def _reads_its_own_scores(scores: _Scores, values: str) -> bool:
    """Whether the values or a mask are among the tensors that fusing would do away with."""
    masks = [x for layer, slot in scores.masks for i, x in enumerate(layer.inputs) if i != slot]
    return any(layer.outputs[0] in (values, *masks) for layer in scores.layers)


def _scores(tensor: str, editor: Editor, depth: int = 0) -> _Scores | None:
    """Trace the softmax's input back through scales and masks to a MatMul; None if none."""
    layer = editor.producer(tensor)
    if layer is None or depth > 5:
        return None
    if is_op(layer, "MatMul"):
        return _Scores([layer]) if editor.constant(layer.inputs[1]) is None else None
    if scaling := _scaling(layer, editor):
        found = _scores(scaling[0], editor, depth + 1)
        if found is None or found.masks:  # the scale would apply to the masks too
            return None
        return _Scores([layer, *found.layers], [], found.scale * scaling[1])
    for slot in _masked_slots(layer, editor):
        if found := _scores(layer.inputs[slot], editor, depth + 1):
            return _Scores([layer, *found.layers], [*found.masks, (layer, slot)], found.scale)
    return None


def _masked_slots(layer: Layer, editor: Editor) -> list[int]:
    """The input slots at which a masking Add or Where could take the scores."""
    if is_op(layer, "Where"):
        return [
            slot for slot in (1, 2) if (editor.scalar(layer.inputs[3 - slot]) or 0) < _MASKED_BELOW
        ]
    return [0, 1] if is_op(layer, "Add") and layer.inputs[0] != layer.inputs[1] else []


def _scaling(layer: Layer, editor: Editor) -> tuple[str, float] | None:
    """The tensor that a layer multiplies by a positive constant, and that constant."""
    for slot in (1, 0) if is_op(layer, "Mul") else (1,) if is_op(layer, "Div") else ():
        factor, scaled = editor.scalar(layer.inputs[slot]), layer.inputs[1 - slot]
        keeps_rank = editor.tensors[scaled].rank == editor.tensors[layer.outputs[0]].rank
        if factor and 0 < factor < math.inf and keeps_rank:
            return scaled, factor if layer.op == "Mul" else 1 / factor
    return None


def _unscaled(tensor: str, product: Layer, scores: _Scores, editor: Editor) -> str:
    """An operand of the product without its own scaling, which is moved into `scores`."""
    layer = editor.producer(tensor)
    alone = editor.sole_reader(tensor) is product and product.inputs[0] != product.inputs[1]
    if layer is None or not alone or not (scaling := _scaling(layer, editor)):
        return tensor
    scores.layers.append(layer)
    scores.scale *= scaling[1]
    return scaling[0]


def _replaces_scores(scores: _Scores) -> bool:
    return any(layer.op == "Where" for layer, _ in scores.masks)


def _one_mask(scores: _Scores, editor: Editor) -> tuple[str, list[Layer]]:
    """Merge the masks into one, at their own size. Return it and the layers that apply it."""
    if not scores.masks:
        return "", []
    (first, first_slot), last = scores.masks[0], scores.masks[-1][0]
    if first is last and first.op == "Add":
        return first.inputs[1 - first_slot], [first]
    mask, steps = editor.add_constant(np.zeros((), np.float32), "no mask"), []
    for layer, slot in scores.masks:
        inputs = (*layer.inputs[:slot], mask, *layer.inputs[slot + 1 :])
        mask = editor.graph._unique_name(f"{layer.name}/mask")
        steps.append(layer.clone(inputs=inputs, outputs=(mask,)))
    add = last.clone(name=f"{last.name}/Add", op="Add", inputs=(first.inputs[first_slot], mask))
    masking = _mask_with_fill(add, editor) if _replaces_scores(scores) else [add]
    editor.replace(dict(scores.masks), [*steps, *masking])
    return mask, masking


def _mask_with_fill(add: Layer, editor: Editor) -> list[Layer]:
    """Layers that add the mask, but let its fill values replace the score.

    Addition alone would not hide a score that is NaN or infinite.
    """
    mask = add.inputs[1]
    limit = editor.add_constant(np.array(_MASKED_BELOW, np.float32), "fills below")
    total, hidden = (editor.graph._unique_name(f"{add.name}/{x}") for x in ("sum", "hidden"))
    return [
        add.clone(outputs=(total,)),
        add.clone(name=hidden, op="Less", inputs=(mask, limit), outputs=(hidden,)),
        add.clone(name=f"{add.name}/Where", op="Where", inputs=(hidden, mask, total)),
    ]
