"""Follows shape arithmetic while some sizes are still symbols.

An exporter spells `x.view(batch, tokens, 12, -1)` as Shape, Gather, Concat and Reshape. Following
that shows the head size to be a constant, which lets later passes see a scale or a rank.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..backends.cpu_ref import reference_workload
from ..graph import Dim, Layer, Tensor

_NESTING = ("If", "Loop", "Scan")
_MOVERS = ("Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_MAX_SHAPE_VALUES = 64
"""A longer tensor is data, not a shape."""


class SymbolicSizes:
    """Refines the shapes in `tensors`, layer by layer. Equal symbols always mean equal sizes."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self._values: dict[str, NDArray[np.object_]] = {}
        self._first_with: dict[tuple[object, ...], str] = {}

    def name_unknown_sizes(self, name: str, forget: bool = False) -> None:
        """Give each unknown size of a tensor a symbol of its own.

        With `forget`, replace the model's symbols too, since nothing enforces them.
        """
        tensor = self._tensors[name]
        if tensor.shape is not None and (forget or None in tensor.shape):
            shape = tuple(
                f"{name}[{axis}]" if size is None or (forget and isinstance(size, str)) else size
                for axis, size in enumerate(tensor.shape)
            )
            self._tensors[name] = replace(tensor, shape=shape)

    def refine(self, layer: Layer) -> NDArray[np.int64] | None:
        """Refine an inferred layer's output shapes. Return its value if that proves constant."""
        if layer.domain or len(layer.writes) != 1:
            value = None
        elif (value := self._follow(layer)) is not None:
            self._values[layer.outputs[0]] = value
            self._tensors[layer.outputs[0]] = Tensor(value.shape, np.dtype(np.int64))
        elif layer.op == "Reshape":
            self._reshape(layer)
        elif layer.op == "Slice":
            self._slice(layer)
        # A symbol from a subgraph or a sequence's type is the model's own claim.
        claimed = layer.op in _NESTING or any(self._tensors[n].dtype is None for n in layer.reads)
        for name in layer.writes:
            self.name_unknown_sizes(name, forget=claimed)
        if value is None or any(isinstance(size, str) for size in value.flat):
            return None
        return value.astype(np.int64)

    def deduplicate(self, layer: Layer) -> Layer:
        """Replace shape arithmetic with an Identity if an earlier layer has the same value."""
        value = self._values.get(layer.outputs[0]) if layer.outputs else None
        if value is None:
            return layer
        first = self._first_with.setdefault((value.shape, *value.flat), layer.outputs[0])
        if first == layer.outputs[0]:
            return layer
        return layer.clone(op="Identity", inputs=(first,), attributes={})

    def _follow(self, layer: Layer) -> NDArray[np.object_] | None:
        """Evaluate a layer of shape arithmetic over symbols; None if it is not one."""
        if layer.op == "Shape" and (shape := self._tensors[layer.inputs[0]].shape) is not None:
            get = layer.attributes.get
            return np.array(shape[get("start") : get("end")], object)
        if layer.op not in _MOVERS or not any(name in self._values for name in layer.inputs):
            return None
        result = self._tensors[layer.outputs[0]]
        if result.dtype != np.int64 or result.size > _MAX_SHAPE_VALUES:
            return None
        if layer.op == "Cast":
            return self._values[layer.inputs[0]]
        moved = layer.inputs if layer.op == "Concat" else layer.inputs[:1]
        data = [self._value(name) for name in moved]
        controls = [self._tensors[name].value for name in layer.inputs[len(moved) :] if name]
        if any(x is None for x in (*data, *controls)) or "" in layer.inputs:
            return None
        try:
            return np.asarray(reference_workload(layer, self._tensors)(*data, *controls), object)
        except (IndexError, ValueError):
            return None  # a plan will report it

    def _value(self, name: str) -> NDArray[np.object_] | None:
        """A small int64 tensor's elements, with a symbol for each unknown one."""
        tensor = self._tensors[name]
        if name in self._values or tensor.dtype != np.int64:
            return self._values.get(name)
        if not tensor.is_static or tensor.size > _MAX_SHAPE_VALUES:
            return None
        if tensor.value is not None:
            return tensor.value.astype(object)
        return np.array([f"{name}@{i}" for i in range(tensor.size)], object).reshape(tensor.dims)

    def _slice(self, layer: Layer) -> None:
        """Keep the sizes of the axes that a Slice leaves alone, although its ends are computed."""
        source, result = (self._tensors[name] for name in (layer.inputs[0], layer.outputs[0]))
        axes = self._tensors[layer.input(3)].value if layer.input(3) else None
        if axes is not None and source.shape and result.shape and None in result.shape:
            sliced = {axis % len(source.shape) for axis in axes.ravel().tolist()}
            pairs = enumerate(zip(result.shape, source.shape, strict=True))
            shape = tuple(after if axis in sliced else before for axis, (after, before) in pairs)
            self._tensors[layer.outputs[0]] = Tensor(shape, result.dtype)

    def _reshape(self, layer: Layer) -> None:
        """Derive a Reshape's output shape from its symbolic target."""
        source, wanted = self._tensors[layer.inputs[0]], self._value(layer.inputs[1])
        if wanted is None or wanted.ndim != 1 or self._tensors[layer.outputs[0]].is_static:
            return
        sizes: list[Dim] = wanted.tolist()
        for axis, size in enumerate(sizes):
            if size == 0 and not layer.attributes.get("allowzero"):
                sizes[axis] = (
                    source.shape[axis] if source.shape and axis < len(source.shape) else None
                )
            elif isinstance(size, str) and "@" in size:
                sizes[axis] = None  # a computed size, which may turn out to be 0 or -1
        if -1 in sizes:
            rest = sizes.index(-1)
            sizes[rest] = _quotient(source.shape, sizes[:rest] + sizes[rest + 1 :])
        shape = tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)
        self._tensors[layer.outputs[0]] = Tensor(shape, source.dtype)


def _quotient(whole: tuple[Dim, ...] | None, part: list[Dim]) -> Dim:
    """The size that Reshape's -1 stands for; None unless it is a number or one symbol."""
    if whole is None or None in part:
        return None
    symbols = Counter(size for size in whole if isinstance(size, str))
    symbols.subtract(size for size in part if isinstance(size, str))
    above, below = (math.prod(n for n in sizes if isinstance(n, int)) for sizes in (whole, part))
    if below <= 0 or above % below or -symbols:
        return None
    left = list(symbols.elements())
    if not left:
        return above // below
    return left[0] if len(left) == 1 and above == below else None
