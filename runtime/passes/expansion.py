"""A builder for the layers that stand in for one layer of the model."""

from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from ..graph import Graph, Layer, Tensor


class Expansion:
    """Collects the layers that replace `layer`. New constants go into `tensors`."""

    def __init__(self, layer: Layer, graph: Graph, tensors: dict[str, Tensor]) -> None:
        self.layer, self.tensors, self._graph = layer, tensors, graph
        self._layers: list[Layer] = []

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = self._graph._unique_name(f"{self.layer.name}.constant")
        self.tensors[name] = Tensor.constant(np.asarray(value, dtype))
        return name

    def add(self, op: str, /, *inputs: str, **attributes: Any) -> str:
        """Append a standard operator, named `layer/op`, and give its output."""
        return self.append(op, inputs, attributes, name=f"{self.layer.name}/{op}")[0]

    def main(self, op: str, /, *inputs: str, **attributes: Any) -> str:
        """As `add`, for the layer that does the work and so keeps the name."""
        return self.append(op, inputs, attributes)[0]

    def cast(self, name: str, dtype: Any) -> str:
        """The tensor as another type, unless it is known to have it."""
        if name in self.tensors and self.tensors[name].dtype == np.dtype(dtype):
            return name
        return self.add("Cast", name, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def append(
        self,
        op: str,
        inputs: tuple[str, ...],
        attributes: dict[str, Any],
        count: int = 1,
        **changes: Any,
    ) -> tuple[str, ...]:
        """Append any layer with `count` outputs. `changes` are further fields of Layer."""
        outputs = tuple(self._graph._unique_name(f"{self.layer.name}:{op}") for _ in range(count))
        fields = {"domain": "", "version": self._graph.opset, "source_op": self.layer.op} | changes
        self._layers.append(
            self.layer.clone(op=op, inputs=inputs, outputs=outputs, attributes=attributes, **fields)
        )
        return outputs

    def giving(self, *results: str) -> list[Layer]:
        """The layers, with `results` as the outputs of the one that they replace."""
        made = {name for layer in self._layers for name in layer.outputs}
        names = {}
        for result, output in zip(results, self.layer.outputs, strict=False):
            if output:
                is_free = result in made and result not in names
                names[result if is_free else self.add("Identity", result)] = output
        return [
            layer.clone(
                inputs=tuple(names.get(name, name) for name in layer.inputs),
                outputs=tuple(names.get(name, name) for name in layer.outputs),
            )
            for layer in self._layers
        ]
