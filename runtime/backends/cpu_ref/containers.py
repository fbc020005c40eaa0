"""Sequences and optional values.

A sequence is a list, and an optional value is itself or None.
"""

from typing import Any

import numpy as np

from ...graph import Layer
from ..layerwise import Workload
from .kernel import Array, Kernels, always


def _insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    at = len(sequence) if position is None else position.item()
    if abs(at) > len(sequence):
        raise IndexError(f"there is no position {at} in a sequence of {len(sequence)}")
    return [*sequence[:at], tensor, *sequence[at:]]


def _position(sequence: list[Array], position: Array | None) -> int:
    at = -1 if position is None else int(position.item())
    if not -len(sequence) <= at < len(sequence):
        raise IndexError(f"there is no position {at} in a sequence of {len(sequence)}")
    return at % len(sequence)


def _erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    at = _position(sequence, position)
    return [*sequence[:at], *sequence[at + 1 :]]


def _concatenate(layer: Layer) -> Workload:
    join = np.stack if layer.attributes.get("new_axis") else np.concatenate
    return lambda sequence: join(sequence, layer.attributes["axis"])


def _split(layer: Layer) -> Workload:
    axis = layer.attributes.get("axis", 0)

    def run(x: Array, sizes: Array | None = None) -> list[Array]:
        total = x.shape[axis]
        if sizes is None and not layer.attributes.get("keepdims", 1):
            return [np.asarray(part) for part in np.moveaxis(x, axis, 0)]
        if sizes is None or not sizes.ndim:
            each = 1 if sizes is None else sizes.item()
            return np.split(x, range(each, total, each), axis) if total else []
        if sizes.sum() != total or (sizes < 0).any():
            raise ValueError(f"a size of {total} cannot be split into {sizes.tolist()}")
        return np.split(x, sizes.cumsum()[:-1], axis)

    return run


def _element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional value is absent")
    return optional


KERNELS: Kernels = {
    "ConcatFromSequence": _concatenate,
    "Optional": always(lambda x=None: (x,)),
    "OptionalGetElement": always(_element),
    "OptionalHasElement": always(lambda x=None: np.array(x is not None)),
    "SequenceAt": always(lambda sequence, position: sequence[_position(sequence, position)]),
    "SequenceConstruct": always(lambda *tensors: list(tensors)),
    "SequenceEmpty": always(list),
    "SequenceErase": always(_erase),
    "SequenceInsert": always(_insert),
    "SequenceLength": always(lambda sequence: np.array(len(sequence), np.int64)),
    "SplitToSequence": _split,
}
