"""Sequences, optional values and maps, where `onnx.reference` lacks an operator or has it wrong.

A sequence is a list, a map is a dict, and an optional value is itself or None.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph import Layer
from ..layerwise import Workload
from .arithmetic import Array, always


def _insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    at = len(sequence) if position is None else position.item()
    if abs(at) > len(sequence):
        raise IndexError(f"there is no position {at} in a sequence of {len(sequence)}")
    return [*sequence[:at], tensor, *sequence[at:]]


def _element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional value is absent")
    return optional


def _zip_map(layer: Layer) -> Workload:
    labels = layer.attributes.get("classlabels_strings") or layer.attributes["classlabels_int64s"]
    return lambda x: [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


def _category_mapper(layer: Layer) -> Workload:
    get = layer.attributes.get
    texts, numbers = layer.attributes["cats_strings"], layer.attributes["cats_int64s"]

    def run(x: Array) -> Array:
        if x.dtype.kind == "i":
            keys, found, absent, dtype = numbers, texts, get("default_string", "_Unused"), "O"
        else:
            keys, found, absent, dtype = texts, numbers, get("default_int64", -1), "int64"
        table = dict(zip(keys, found, strict=True))
        return np.array([table.get(key, absent) for key in x.flat], dtype).reshape(x.shape)

    return run


KERNELS: dict[str, Callable[[Layer], Workload | None]] = {
    "Optional": always(lambda x=None: (x,)),
    "OptionalGetElement": always(_element),
    "OptionalHasElement": always(lambda x=None: np.array(x is not None)),
    "SequenceInsert": always(_insert),
    "ai.onnx.ml.CategoryMapper": _category_mapper,
    "ai.onnx.ml.ZipMap": _zip_map,
}
