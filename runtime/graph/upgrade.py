"""`Upgrade`: a layer that `opsets` and `early_opsets` are rewriting for a newer opset."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .graph import Graph
from .layer import Layer
from .tensor import Tensor


class Upgrade:
    """The mutable state of one layer's upgrade. New constants go into `tensors`."""

    def __init__(self, layer: Layer, graph: Graph, tensors: dict[str, Tensor]) -> None:
        self.layer, self.graph, self.tensors = layer, graph, tensors
        self.op, self.inputs, self.attributes = layer.op, list(layer.inputs), dict(layer.attributes)
        self.outputs = layer.outputs
        self.before: list[Layer] = []
        self.after: list[Layer] = []

    def constant(self, role: str, value: NDArray[Any]) -> str:
        name = self.graph._unique_name(f"{self.layer.name}.{role}")
        self.tensors[name] = Tensor.constant(value)
        return name

    def to_input(self, attribute: str, slot: int, dtype: Any = np.int64) -> None:
        """Turn an attribute, if it is present, into a constant input at `slot`."""
        if attribute in self.attributes:
            name = self.constant(attribute, np.asarray(self.attributes.pop(attribute), dtype))
            self.inputs += [""] * (slot + 1 - len(self.inputs))
            self.inputs[slot] = name

    def extra_layer(
        self, op: str, inputs: tuple[str, ...], output: str = "", **attributes: Any
    ) -> Layer:
        """Make an extra layer to go before or after the upgraded one."""
        name = f"{self.layer.name}/{op}"
        outputs, version = (output or self.graph._unique_name(name),), self.graph.opset
        sources, module = self.layer.sources, self.layer.module
        return Layer(name, op, inputs, outputs, attributes, "", version, sources, module=module)

    def adapt_input(self, slot: int, op: str, operand: list[int]) -> None:
        """Pass an input through an operator, such as Reshape, that takes a list of integers."""
        inputs = self.inputs[slot], self.constant(op, np.array(operand, np.int64))
        self.before.append(self.extra_layer(op, inputs))
        self.inputs[slot] = self.before[-1].outputs[0]

    @property
    def first(self) -> Tensor:
        return self.tensors[self.inputs[0]]
