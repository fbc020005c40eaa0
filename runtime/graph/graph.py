"""`Graph`: a whole network, with the methods that build one from Python."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ...errors import ModelError
from ...pipe.model import Preparation
from ...pipe.module_paths import module_of_name
from .layer import OPSET, Layer, Strategy
from .metadata import ModelMetadata
from .tensor import Dim, Quantization, TensorInfo


@dataclass(eq=False)
class Graph:
    """A network: layers in topological order, joined by tensor names.

    >>> graph = Graph("tiny")
    >>> x = graph.add_input("x", ["batch", 4])
    >>> y = graph.add_layer("MatMul", x, np.eye(4, dtype=np.float32), name="dense")
    >>> graph.add_output(graph.add_layer("Softmax", y, axis=-1), "probabilities")
    """

    name: str = "network"
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    metadata: ModelMetadata = field(default_factory=ModelMetadata, kw_only=True)
    opset: int = OPSET
    _taken: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _preparation: Preparation | None = field(default=None, init=False, repr=False)
    """The time that importing it took."""

    def add_input(
        self,
        name: str,
        shape: Iterable[Dim],
        dtype: DTypeLike = np.float32,
        quantization: Quantization | None = None,
    ) -> str:
        """Declare an input. A size given as a string is symbolic, and may differ in each run."""
        if self._unique_name(name) != name:
            raise ModelError(f"{self.name}: there is already a tensor named {name!r}")
        sizes = tuple(s if s is None or isinstance(s, str) else int(s) for s in shape)
        self.inputs.append(TensorInfo(name, sizes, np.dtype(dtype), quantization))
        return name

    def add_constant(self, value: ArrayLike, name: str = "constant") -> str:
        """Store a weight and return its tensor's name. Plain Python floats become float32."""
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = self._unique_name(name)
        self.constants[name] = array
        return name

    def add_layer(
        self, op: str, *inputs: str | ArrayLike, name: str | None = None, **attributes: Any
    ) -> str:
        """Append an ONNX operator and return its output's name. An array input is a constant."""
        return self.add_layer_with_outputs(op, 1, *inputs, name=name, **attributes)[0]

    def add_layer_with_outputs(
        self,
        op: str,
        count: int,
        *inputs: str | ArrayLike,
        name: str | None = None,
        **attributes: Any,
    ) -> tuple[str, ...]:
        """`add_layer` for an operator with `count` outputs. Write `domain.Op` for a custom one."""
        domain, _, op = op.rpartition(".")
        name = name or f"{op}_{len(self.layers)}"
        reads = tuple(
            x if isinstance(x, str) else self.add_constant(x, f"{name}.{slot}")
            for slot, x in enumerate(inputs)
        )
        writes = tuple(self._unique_name(f"{name}:{slot}") for slot in range(count))
        version = 1 if domain else self.opset
        module = module_of_name(name, op)
        self.layers.append(
            Layer(name, op, reads, writes, attributes, domain, version, (name,), module=module)
        )
        return writes

    def add_output(
        self, tensor: str, name: str | None = None, quantization: Quantization | None = None
    ) -> None:
        """Make a tensor an output, under `name` if one is given."""
        if name is not None and name != tensor:
            if self._unique_name(name) != name:
                raise ModelError(f"{self.name}: there is already a tensor named {name!r}")
            self.layers.append(Layer(name, "Identity", (tensor,), (name,), version=self.opset))
        self.outputs.append(TensorInfo(name or tensor, None, None, quantization))

    def _unique_name(self, wanted: str) -> str:
        """Reserve a tensor name: `wanted`, with a suffix if that is taken."""
        taken = self._taken
        if not taken:
            written = (name for layer in self.layers for name in layer.outputs)
            taken.update(dict.fromkeys([*written, *self.constants], 1))
            taken.update(dict.fromkeys((info.name for info in self.inputs), 1))
        return reserve_name(taken, wanted)

    def copy(self) -> Self:
        """A shallow copy that can be edited independently. Layers and weights are shared."""
        copied = replace(
            self,
            inputs=list(self.inputs),
            outputs=list(self.outputs),
            layers=list(self.layers),
            constants=dict(self.constants),
        )
        copied._preparation = self._preparation
        return copied

    def execute_strategy(self, strategy: Strategy) -> None:
        """Call a visitor on every layer, in order."""
        for layer in self.layers:
            layer.execute_strategy(strategy)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.layers)} layers>"


def reserve_name(taken: dict[str, int], wanted: str) -> str:
    """Claim and return the first free name of `wanted`, `wanted_2`, `wanted_3`..."""
    name = wanted
    while name in taken:
        taken[wanted] += 1
        name = f"{wanted}_{taken[wanted]}"
    taken[name] = 1
    return name
