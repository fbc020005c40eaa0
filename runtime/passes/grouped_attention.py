"""Recognises grouped-query attention, so that the keys and values need not be repeated."""

from dataclasses import dataclass

import numpy as np

from ..graph import Dim, Layer, operands
from .editor import Editor, is_op, sources_of
from .patterns import Pattern, matches

_REPEATED: Pattern = ("Reshape", ("Expand", ("Unsqueeze", "x")))
_LAST_TWO_SWAPPED = (0, 1, 3, 2)


@dataclass(frozen=True, slots=True)
class _Repeat:
    """Layers that repeat each head of `source`, a [batch, heads, tokens, size] tensor."""

    layers: tuple[Layer, ...]
    source: str
    heads: int
    times: int


def group_attention(editor: Editor) -> None:
    """Replace each FusedAttention of repeated keys and values by a FusedGroupedAttention."""
    for attention in editor.layers("FusedAttention"):
        q, transposed, v, mask = attention.inputs
        transpose = editor.producer(transposed)
        if not transpose or not is_op(transpose, "Transpose"):
            continue
        keys, values = _repeat(transpose.inputs[0], editor), _repeat(v, editor)
        if (
            keys is None
            or values is None
            or (keys.heads, keys.times) != (values.heads, values.times)
            or tuple(transpose.attributes.get("perm", ())) != _LAST_TWO_SWAPPED
            or not editor.is_closed(
                [*keys.layers, *values.layers, transpose, attention], *attention.outputs
            )
        ):
            continue
        # The parts repeat by a Gather, which needs none of the exporter's shape arithmetic.
        heads = editor.add_constant(np.arange(keys.heads).repeat(keys.times), "repeated heads")
        k = editor.graph._unique_name(f"{transpose.name}/grouped")
        gathers = [
            repeat.layers[0].clone(
                op="Gather",
                inputs=(source, heads),
                outputs=(result,),
                attributes={"axis": 1},
                sources=sources_of(*repeat.layers),
            )
            for repeat, source, result in ((keys, k, transposed), (values, values.source, v))
        ]
        editor.replace(
            [*keys.layers, *values.layers, transpose],
            [transpose.clone(inputs=(keys.source,), outputs=(k,)), *gathers],
        )
        editor.fuse(
            [*gathers, attention],
            "FusedGroupedAttention",
            [q, k, values.source, mask],
            attention.outputs,
            {**attention.attributes, "group_size": keys.times},
            main=attention,
        )
    editor.prune()


def _repeat(tensor: str, editor: Editor) -> _Repeat | None:
    """The layers that make a tensor by repeating each head of another; None if none do."""
    match = next(matches(editor, tensor, _REPEATED), None)
    if match is None or operands.integers(match.layers[-1], 1, editor.tensors) not in ([2], [-3]):
        return None
    source = match.tensors["x"]
    match editor.tensors[source].shape, editor.tensors[tensor].shape:
        case (batch, int(heads), tokens, int(size)), (new_batch, int(more), new_tokens, new_size):
            keeps_rest = _may_equal(batch, new_batch) and _may_equal(tokens, new_tokens)
            if keeps_rest and size == new_size and 0 < heads <= more and more % heads == 0:
                return _Repeat(match.layers, source, heads, more // heads)
    return None


def _may_equal(a: Dim, b: Dim) -> bool:
    return a == b or not (isinstance(a, int) and isinstance(b, int))
