"""Finds the norms that a dense layer reads, as in transformers, so that it can take them over.

In float16, the layer's weights take over the norm's scale and bias. A small product on the tensor
cores then also normalises its own rows, which saves the norm's launch.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Layer, Tensors, operands
from ...graph.sizes import example, same
from ..interface import Segment
from .views import View

_LONGEST_ROW, _MOST_RESULTS = 1024, 5 << 18
"""A longer row is better split between work-groups. With more results, the tensor cores have no
time to spare for the rows' sums."""


@dataclass
class FoldedNorm:
    """A layer or RMS norm over the last axis, and the dense layer that reads its result."""

    norm: Layer
    dense: Layer
    tensors: Tensors
    is_shared: bool
    """Whether later layers read the result too, as in BERT. Then only a product that normalises
    its rows takes the norm over, and it writes that result as well."""
    rows: View | None = None
    """The norm's input, if the product normalises it. Lowering the norm decides that."""
    kept: Sequence[View | None] = ()
    """For a shared norm, its result, scale and bias."""

    @property
    def constants(self) -> list[str]:
        return [name for name in self.norm.inputs[1:3] if name]

    @property
    def is_small(self) -> bool:
        """Whether the product is one that should normalise its rows."""
        k, results = self._length, sum(self.tensors[name].size for name in self.dense.writes)
        return k <= _LONGEST_ROW and not k % 8 and 0 < example(results) <= _MOST_RESULTS

    def scaled(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Return the weights [k, n] that take rows which have not been scaled."""
        return np.asarray(weights * self._along_k(1)[:, None])

    def shifted(self, bias: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
        """Return the layer's bias with what the norm's own would have added."""
        if not self.norm.input(2):
            return bias
        return np.asarray(bias + np.einsum("k,kn->n", self._along_k(2), weights))

    @property
    def _length(self) -> int:
        return int(self.tensors[self.dense.inputs[1]].dims[0])

    def _along_k(self, slot: int) -> NDArray[np.float32]:
        value = np.asarray(self.tensors[self.norm.inputs[slot]].value, np.float32)
        return np.broadcast_to(value.ravel(), self._length)


def epsilon_of(norm: Layer) -> float:
    return float(norm.attributes.get("epsilon", 1e-5))


def foldable_norms(segment: Segment) -> list[FoldedNorm]:
    """Return each norm whose rows go to a dense layer before they go anywhere else."""
    tensors, readers = segment.tensors, defaultdict[str, list[Layer]](list)
    for layer in segment.layers:
        for name in (*layer.inputs, *layer.captures):
            readers[name].append(layer)

    def is_shared(name: str) -> bool:
        return len(readers[name]) + (name in segment.outputs) > 1

    def dense_reader(name: str) -> Layer | None:
        first = next(iter(readers[name]), None)
        if first is None or first.input(0) != name or readers[name].count(first) > 1:
            return None
        if first.op in ("FusedMatMul", "FusedProjections"):
            return first
        if not _keeps_rows(first, tensors) or is_shared(name) or is_shared(first.outputs[0]):
            return None
        return dense_reader(first.outputs[0])

    return [
        FoldedNorm(layer, dense, tensors, is_shared(layer.outputs[0]))
        for layer in segment.layers
        if _has_constant_scale(layer, tensors) and (dense := dense_reader(layer.outputs[0]))
    ]


def _has_constant_scale(layer: Layer, tensors: Tensors) -> bool:
    """Whether a layer is a norm of the last axis, with the same scale and bias for every row."""
    if layer.op not in ("LayerNormalization", "FusedRmsNorm") or not layer.input(1):
        return False
    rank = len(tensors[layer.inputs[0]].dims)
    values = [tensors[name].value for name in layer.inputs[1:3] if name]
    return operands.axis_of(layer.attributes.get("axis", -1), rank) == rank - 1 and all(
        value is not None and math.prod(value.shape[:-1]) == 1 for value in values
    )


def _keeps_rows(layer: Layer, tensors: Tensors) -> bool:
    """Whether a layer only rearranges the axes before the last."""
    if layer.op not in ("Transpose", "Reshape"):
        return False
    x, y = (tensors[name].dims for name in (layer.inputs[0], layer.outputs[0]))
    if layer.op == "Transpose":
        return operands.permutation(layer, len(x))[-1] == len(x) - 1
    return bool(y) and same(x[-1], y[-1])
