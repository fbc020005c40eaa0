"""One row of the table of operators: how it is lowered, and when it is not."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

from ....graph import Layer, Tensors
from ..jit import BOOL, FLOAT32, DType
from ..program import Program

FLOATS = frozenset({FLOAT32})
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBERS = FLOATS | INTEGERS | {np.dtype("float64")}
COMPUTABLE = NUMBERS | {BOOL}
MOVABLE = COMPUTABLE | {np.dtype("float16"), np.dtype(bfloat16)}

MAX_AXIS_LENGTH = 1 << 24
_DISTANCES = ("strides", "dilations", "pads", "output_padding")
"""A window's attributes that MAX_AXIS_LENGTH bounds, so that no position can overflow."""

ALL_BUT_FIRST_INPUT = range(1, 1 << 30)


@dataclass(frozen=True, slots=True)
class Lowering:
    """How one operator is lowered, and the conditions under which it is declined.

    `lower` is called only with static shapes, and only if some output is not empty.
    """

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
    builds_axis_table: bool = False
    """Whether planning makes a table as long as an axis."""

    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        """Why the layer cannot be lowered; None if it can, or if that depends on unknown shapes."""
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
            if slot in self.constants and tensor.value is None and not tensor.per_plan:
                return f"input {slot} is not a constant"
        if not any(tensors[name].size for name in layer.writes):
            return None
        if not self.takes_empty and not all(tensor.size for tensor in data):
            return "an input is empty"
        if self.builds_axis_table and any(
            n > MAX_AXIS_LENGTH for n in tensors[layer.outputs[0]].dims
        ):
            return f"an axis is longer than {MAX_AXIS_LENGTH:,}"
        for name in _DISTANCES:
            if max(map(abs, layer.attributes.get(name, ())), default=0) > MAX_AXIS_LENGTH:
                return f"its {name} reach beyond {MAX_AXIS_LENGTH:,}"
        try:
            return self.check(layer, tensors) if self.check else None
        except ValueError as error:
            return str(error)
