"""Reads an Einsum's equation."""

from collections.abc import Sequence

from .layer import Layer
from .sizes import broadcast_shapes
from .tensor import Shape


def axis_labels(layer: Layer, ranks: Sequence[int]) -> list[list[str]]:
    """The label of each axis of each operand, and then of the output.

    The axes that an ellipsis stands for are numbered from the last.
    """
    left, arrow, right = layer.attributes["equation"].replace(" ", "").partition("->")
    if not arrow:
        single = sorted(x for x in left if x.isalpha() and left.count(x) == 1)
        right = "..." * ("..." in left) + "".join(single)
    terms = left.split(",")
    hidden = [rank - len(x.replace("...", "")) for x, rank in zip(terms, ranks, strict=True)]
    labels = []
    for term, count in zip((*terms, right), (*hidden, max(hidden)), strict=True):
        front, ellipsis, back = term.partition("...")
        labels.append([*front, *map(str, range(count if ellipsis else 0, 0, -1)), *back])
    return labels


def einsum_shape(layer: Layer, shapes: Sequence[Shape]) -> Shape:
    """The output's shape. As in onnxruntime, and unlike in `onnx`, a size of 1 broadcasts."""
    *operands, output = axis_labels(layer, [len(shape) for shape in shapes])
    sizes: dict[str, Shape] = {}
    for labels, shape in zip(operands, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = broadcast_shapes(sizes.get(label, ()), (size,))
    return tuple(sizes[label][0] for label in output)
