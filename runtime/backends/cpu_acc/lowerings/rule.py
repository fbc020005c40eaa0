"""One row of the table of operators: how it is lowered, and when it is not."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np

from ....graph import Layer, Tensors
from ..jit import BOOL, FLOAT32, DType
from ..program import Program

FLOATS = frozenset({FLOAT32})
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBERS = FLOATS | INTEGERS | {np.dtype("float64")}
COMPUTABLE = NUMBERS | {BOOL}
MOVABLE = COMPUTABLE | {np.dtype("float16")}

LONGEST_AXIS = 1 << 24
_DISTANCES = ("strides", "dilations", "pads", "output_padding")
"""Of a window. Within LONGEST_AXIS, no position that a kernel works out can overflow."""

AFTER_THE_FIRST = range(1, 1 << 30)


@dataclass(frozen=True, slots=True)
class Lowering:
    """`lower` is called only with static shapes, and with something in some output."""

    lower: Callable[[Program, Layer], None]
    types: Container[DType] = FLOATS
    """What the inputs that need not be constants may hold."""
    constants: Container[int] = ()
    """The input slots whose values are needed to plan."""
    check: Callable[[Layer, Tensors], str | None] | None = None
    """A further reason to decline. It too sees static shapes and those constants."""
    many_outputs: bool = False
    takes_empty: bool = False
    """Whether it copes with an empty input when its output is not empty."""
    tabulates: bool = False
    """Whether planning makes a table as long as an axis."""

    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        if not self.many_outputs and layer.writes != layer.outputs[:1]:
            return f"it gives only the first output of {layer.op}"
        inputs = [(slot, tensors[name]) for slot, name in enumerate(layer.inputs) if name]
        data = [tensor for slot, tensor in inputs if slot not in self.constants]
        for tensor in data:
            if tensor.dtype is not None and tensor.dtype not in self.types:
                return f"it has no {layer.op} kernel for {tensor.dtype}"
            if tensor.onnx_type is not None and tensor.dtype is None:
                return "it takes only tensors"
        if not all(tensors[name].is_static for name in (*layer.reads, *layer.writes)):
            return None
        for slot, tensor in inputs:
            if slot in self.constants and tensor.value is None:
                return f"input {slot} is not a constant"
        if not any(tensors[name].size for name in layer.writes):
            return None
        if not self.takes_empty and not all(tensor.size for tensor in data):
            return "an input is empty"
        if self.tabulates and max(tensors[layer.outputs[0]].dims, default=0) > LONGEST_AXIS:
            return f"an axis is longer than {LONGEST_AXIS:,}"
        for name in _DISTANCES:
            if max(map(abs, layer.attributes.get(name, ())), default=0) > LONGEST_AXIS:
                return f"its {name} reach beyond {LONGEST_AXIS:,}"
        try:
            return self.check(layer, tensors) if self.check else None
        except ValueError as error:
            return str(error)
