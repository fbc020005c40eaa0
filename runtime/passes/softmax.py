"""Recognises Softmax and LogSoftmax where a model spells them out, as JAX's exports do."""

from ..graph import operands
from .editor import Editor, sources_of
from .patterns import Pattern, matches

_SHIFTED: Pattern = ("Sub", "x", ("ReduceMax", "x"))
_TOTAL: Pattern = ("ReduceSum", ("Exp", _SHIFTED))
_FORMS: dict[str, tuple[str, Pattern]] = {
    "Div": ("Softmax", ("Div", ("Exp", _SHIFTED), _TOTAL)),
    "Sub": ("LogSoftmax", ("Sub", _SHIFTED, ("Log", _TOTAL))),
}


def recognise_softmaxes(editor: Editor) -> None:
    """Replace each with one layer, if its maximum and its sum are over the same one axis."""
    for last in editor.layers(*_FORMS):
        op, pattern = _FORMS[last.op]
        for match in matches(editor, last.outputs[0], pattern):
            reductions = match.layers_of("ReduceMax") + match.layers_of("ReduceSum")
            axes, *others = (operands.integers(x, 1, editor.tensors) for x in reductions)
            keep_axes = all(x.attributes.get("keepdims", 1) for x in reductions)
            if keep_axes and axes and len(axes) == 1 and all(x == axes for x in others):
                sources = sources_of(last, *editor.in_order(match.layers))
                changes = {"inputs": (match.tensors["x"],), "attributes": {"axis": axes[0]}}
                editor.replace(match.layers, [last.clone(op=op, sources=sources, **changes)])
                break
