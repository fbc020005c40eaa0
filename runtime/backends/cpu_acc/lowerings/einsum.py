"""An Einsum of two tensors that is a batch of matrix products, once its axes are regrouped."""

import math
from typing import NamedTuple

from ....graph import Layer, Tensors
from ....graph.einsum import axis_labels
from ..jit import FLOAT32
from ..program import Program
from ..view import View
from .matmul import batched_product
from .rule import Lowering
from .strided import reshaped


class _Product(NamedTuple):
    """The axis labels of an Einsum's operands and output, and the size of each label.

    The axes that an ellipsis stands for have numbers as their labels.
    """

    a: list[str]
    b: list[str]
    out: list[str]
    sizes: dict[str, int]


def _parse(layer: Layer, tensors: Tensors) -> _Product:
    """Parse an equation that is a batch of matrix products. Raises ValueError for any other."""
    shapes = [tensors[name].dims for name in (*layer.inputs, *layer.outputs)]
    if len(layer.inputs) != 2:
        raise ValueError("it takes an Einsum of two tensors only")
    labels, sizes = axis_labels(layer, [len(x) for x in shapes[:2]]), dict[str, int]()
    for term, shape in zip(labels, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            if sizes.setdefault(label, size) != size or term.count(label) > 1:
                raise ValueError("it neither broadcasts nor takes diagonals in an Einsum")
    if any(sum(label in term for term in labels) < 2 for label in sizes):
        raise ValueError("it sums only over axes that both tensors of an Einsum have")
    return _Product(labels[0], labels[1], labels[2], sizes)


def _einsum(program: Program, layer: Layer) -> None:
    a, b, out, sizes = _parse(layer, program.tensors)
    batch = [x for x in out if x in a and x in b]
    rows, columns = [x for x in out if x not in b], [x for x in out if x not in a]
    summed = [x for x in a if x not in out]

    def grouped(name: str, labels: list[str], *groups: list[str]) -> View:
        view = program.view(name).transposed([labels.index(x) for group in groups for x in group])
        return reshaped(program, view, tuple(math.prod(map(sizes.__getitem__, g)) for g in groups))

    left = grouped(layer.inputs[0], a, batch, rows, summed)
    right = grouped(layer.inputs[1], b, batch, summed, columns)
    product = View.dense((*left.shape[:2], right.shape[2]), FLOAT32)
    batched_product(program, left, right, product, layer.inputs[1])
    order = [*batch, *rows, *columns]
    result = reshaped(program, product, tuple(sizes[x] for x in order))
    program.bind(layer.outputs[0], result.transposed([order.index(x) for x in out]))


def _check(layer: Layer, tensors: Tensors) -> None:
    _parse(layer, tensors)


LOWERINGS = {"Einsum": Lowering(_einsum, check=_check)}
