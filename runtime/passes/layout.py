"""Removes needless data movement: identities, repeated transposes and explicit padding.

A graph keeps ONNX's logical layout. How a tensor lies in memory is each backend's choice.
"""

import numpy as np

from ..graph import Layer, operands
from .editor import Editor, is_op, sources_of
from .patterns import Pattern, matches

_FLATTENED_TRANSPOSE: Pattern = ("Reshape", ("Transpose", ("Reshape", "x")))


def remove_identities(editor: Editor) -> None:
    """Bypass the layers that give their input unchanged."""
    for result in [layer.outputs[0] for layer in editor.layers("Cast", "Dropout", "Identity")]:
        layer = editor.producer(result)  # an earlier bypass may have replaced it
        if layer is not None and _changes_nothing(layer, editor):
            editor.bypass(layer)
    editor.prune()


def _changes_nothing(layer: Layer, editor: Editor) -> bool:
    if is_op(layer, "Cast"):
        before, after = (editor.tensors[ends[0]].dtype for ends in (layer.inputs, layer.outputs))
        return before is not None and after is not None and before == after
    if is_op(layer, "Dropout"):
        training = editor.constant(layer.input(2)) if layer.input(2) else np.False_
        return training is not None and not training and editor.is_closed([layer], layer.outputs[0])
    return is_op(layer, "Identity")


def unflatten_transposes(editor: Editor) -> None:
    """Swap the last two axes directly, where an exporter flattens the others around that."""
    for last in editor.layers("Reshape"):
        match = next(matches(editor, last.outputs[0], _FLATTENED_TRANSPOSE), None)
        if match is None or list(match.layers[1].attributes.get("perm", ())) != [0, 2, 1]:
            continue
        x, transpose = match.tensors["x"], match.layers[1]
        before, flat, after = (
            editor.tensors[n].shape for n in (x, *transpose.inputs, *last.outputs)
        )
        if not (before and flat and after) or None in before or before[-2:] != flat[1:]:
            continue
        order = [*range(len(before) - 2), len(before) - 1, len(before) - 2]
        if after == tuple(before[axis] for axis in order):
            direct = transpose.clone(
                inputs=(x,),
                outputs=last.outputs,
                attributes={"perm": order},
                sources=sources_of(transpose, *match.layers),
            )
            editor.replace(match.layers, [direct])
    editor.prune()


def merge_transposes(editor: Editor) -> None:
    """Merge consecutive Transposes, and remove those that cancel."""
    for result in [layer.outputs[0] for layer in editor.layers("Transpose")]:
        layer = editor.producer(result)
        if layer is None or not is_op(layer, "Transpose") or not layer.attributes.get("perm"):
            continue
        first, order = editor.producer(layer.inputs[0]), layer.attributes["perm"]
        if first is not None and is_op(first, "Transpose"):
            earlier = operands.permutation(first, len(order))
            order = [earlier[axis] for axis in operands.permutation(layer, len(order))]
            merged = layer.clone(
                inputs=first.inputs, attributes={"perm": order}, sources=sources_of(layer, first)
            )
            editor.replace([layer], [layer := merged])
        if list(order) == list(range(len(order))):
            editor.bypass(layer)
    editor.prune()


def absorb_padding(editor: Editor) -> None:
    """Move a Pad with zeros into the convolution that follows it."""
    for conv in editor.layers("Conv"):
        pad, rank = editor.producer(conv.inputs[0]), editor.tensors[conv.inputs[1]].rank
        if pad is None or not is_op(pad, "Pad") or not editor.is_closed([pad, conv], *conv.outputs):
            continue
        pads, own = operands.integers(pad, 1, editor.tensors), conv.attributes.get("pads")
        mode = conv.attributes.get("auto_pad", "NOTSET")
        if (
            rank is None
            or pads is None
            or pad.input(3)
            or len(pads) != 2 * rank
            or min(pads) < 0
            or any(pads[:2] + pads[rank : rank + 2])
            or pad.attributes.get("mode", "constant") != "constant"
            or (pad.input(2) and editor.scalar(pad.inputs[2]) != 0)
            or mode.startswith("SAME")
            or (own and (mode == "VALID" or len(own) != 2 * (rank - 2)))
        ):
            continue
        total = np.add(pads[2:rank] + pads[rank + 2 :], own or 0).tolist()
        padded = conv.clone(
            inputs=(pad.inputs[0], *conv.inputs[1:]),
            attributes={**conv.attributes, "auto_pad": "NOTSET", "pads": total},
            sources=sources_of(conv, pad),
        )
        editor.replace([pad, conv], [padded])
