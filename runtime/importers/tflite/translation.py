"""The state of an import: the graph so far, and its name for each tensor and variable.

TFLite keeps images as NHWC and ONNX as NCHW. A tensor stays in the order in which its producer
gave it, and is transposed only when a consumer needs the other one.

A variable is a series of tensors: an assignment only makes another name its current value. The
first is read from the last inference, and the last is kept for the next.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ....errors import ModelError
from ...graph import Graph, Layer, Tensor, TensorInfo
from ...graph.graph import reserve_name
from ...graph.shape_inference import check_size
from ...graph.variables import assignment_layer, reading_layer
from .reader import FileTensor, Operator, Reader

Order = tuple[int, ...]
"""Axis `i` of the graph's tensor is axis `order[i]` of the file's."""

FILE_ORDER: Order = ()
CHANNELS_FIRST: Order = (0, 3, 1, 2)

Forms = dict[Order, str]
"""A tensor's graph name in each axis order made so far, its producer's order first."""


@dataclass
class Frame:
    """One call of a subgraph of the file. Each call has its layers written anew."""

    forms: dict[FileTensor, Forms] = field(default_factory=dict)
    handles: dict[FileTensor, Hashable] = field(default_factory=dict)
    """The variable that each resource tensor refers to."""


@dataclass
class Scope:
    """The layers of one ONNX graph: the network, a branch, or the body of a loop."""

    outer: "Scope | None" = None
    repeats: bool = False
    layers: list[Layer] = field(default_factory=list)
    variables: dict[Hashable, str] = field(default_factory=dict)
    """The current value of each variable that it has used."""
    on_entry: dict[Hashable, str] = field(default_factory=dict)
    """Their values when it begins."""


class Translation:
    """The graph being built. All scopes share its names and its constants."""

    def __init__(self, name: str, reader: Reader, translate: "Translate") -> None:
        self.graph, self.reader, self._translate = Graph(name), reader, translate
        self.tensors: dict[str, Tensor] = {}
        self.layer_names: dict[str, int] = {}
        self.frame, self.scope = Frame(), Scope()
        self.producers: dict[FileTensor, Any] = {}
        self._constants: dict[FileTensor, Forms] = {}
        self._initial: dict[Hashable, str] = {}
        main = reader.subgraph(0)
        if not main.outputs:
            raise ModelError("the TFLite file has no outputs")
        for tensor in dict.fromkeys(main.inputs):
            self._add_input(tensor)
        self.output_names = {
            y: self.frame.forms.get(y, {}).get(FILE_ORDER) or self.graph._unique_name(y.name)
            for y in dict.fromkeys(main.outputs)
        }

    def _add_input(self, tensor: FileTensor) -> None:
        name = self.graph._unique_name(tensor.name)
        shape = tuple(f"{name}:{i}" if n is None else n for i, n in enumerate(tensor.shape))
        self.graph.inputs.append(TensorInfo(name, shape, tensor.dtype, tensor.steps))
        self.tensors[name] = Tensor(shape, tensor.dtype)
        check_size(name, self.tensors[name])
        self.frame.forms[tensor] = {FILE_ORDER: name}

    def add_constant(self, value: ArrayLike, name: str) -> str:
        name = self.graph.add_constant(value, name)
        self.tensors[name] = Tensor.constant(self.graph.constants[name])
        return name

    def add_tensor(self, name: str, like: Tensor) -> str:
        """Name a tensor that no plain layer writes, such as the input of a loop's body."""
        name = self.graph._unique_name(name)
        self.tensors[name] = Tensor(like.shape, like.dtype)
        return name

    def forms_of(self, tensor: FileTensor) -> Forms:
        """A tensor's graph name in each axis order. A constant is added on first use."""
        if found := self.frame.forms.get(tensor) or self._constants.get(tensor):
            return found
        if tensor.is_variable:
            zero = tensor.quantization.zero_point if tensor.quantization else 0
            return {FILE_ORDER: self.variable(tensor, Tensor(tensor.shape, tensor.dtype), zero)}
        if tensor.value is None:
            raise ModelError(f"tensor {tensor.name!r} is read before anything writes it")
        self._constants[tensor] = {FILE_ORDER: self.add_constant(tensor.value, tensor.name)}
        return self._constants[tensor]

    def run(self, operators: tuple[Operator, ...]) -> None:
        """Write the layers of these operators, in the current frame and scope."""
        for operator in operators:
            self._translate(self, operator)

    @contextmanager
    def in_frame(self, frame: Frame) -> Iterator[None]:
        caller, self.frame = self.frame, frame
        yield
        self.frame = caller

    @contextmanager
    def in_scope(self, repeats: bool) -> Iterator[Scope]:
        """Collect the layers that follow in a scope of their own."""
        self.scope = Scope(outer := self.scope, repeats)
        yield self.scope
        self.scope = outer

    def variable(
        self, key: Hashable, like: Tensor, zero: Any = 0, scope: Scope | None = None
    ) -> str:
        """A variable's current value. One that has no initial value starts as `zero` in `like`."""
        scope = scope or self.scope
        if key not in scope.variables:
            if scope.outer:
                name = self.variable(key, like, zero, scope.outer)
            else:
                name = self._initial[key] = self._initial.get(key) or self._filled(like, zero)
            if scope.repeats or not scope.outer:
                name = self.add_tensor("variable", self.tensors[name])
            scope.variables[key] = scope.on_entry[key] = name
        return scope.variables[key]

    def assign(self, key: Hashable, name: str) -> None:
        if self.scope.outer:  # a branch or a loop gives back the old value too, if it does not run
            self.variable(key, self.tensors[name])
        self.scope.variables[key] = name

    def keep_as_initial_values(self) -> None:
        """Make the values assigned so far those that the variables have after loading."""
        if self.scope.outer or self.scope.on_entry:
            raise NotImplementedError("an initialiser that reads variables, or is in a subgraph")
        self._initial |= self.scope.variables
        self.graph.layers += self.scope.layers
        self.scope = Scope()

    def _filled(self, like: Tensor, zero: Any) -> str:
        if not like.is_static:
            raise NotImplementedError("a variable with neither an initial value nor a fixed shape")
        self.reader.charge_bytes(like.nbytes)
        return self.add_constant(np.full(like.dims, zero, like.dtype), "variable.initial")

    def finish(self, results: dict[FileTensor, Layer | None]) -> Graph:
        """Give the graph, with the layers that name its outputs and keep its variables."""
        scope, layers = self.scope, self.graph.layers
        changed = [key for key, name in scope.on_entry.items() if scope.variables[key] != name]
        for key in [key for key in scope.on_entry if key not in changed]:  # it will be a constant
            ends = (self._initial[key],), (scope.on_entry[key],)
            layers.append(Layer(reserve_name(self.layer_names, "variable"), "Identity", *ends))
        first, last = (
            [names[key] for key in changed] for names in (self._initial, scope.variables)
        )
        for before, after in zip(first, last, strict=True):
            _require_same_form(self.tensors[before], self.tensors[after])
        if changed:
            name = reserve_name(self.layer_names, "variables")
            layers.append(reading_layer(name, first, [scope.on_entry[key] for key in changed]))
        layers += [*scope.layers, *filter(None, results.values())]
        if changed:
            layers.append(self._assignment(last))
        self.graph.outputs = [
            TensorInfo(self.output_names[y], None, None, y.steps) for y in results
        ]
        return self.graph

    def _assignment(self, values: list[str]) -> Layer:
        """The layer that keeps the variables. An output passes through it, so that it is needed."""
        layers, outputs = self.graph.layers, self.output_names.values()
        index = next((i for i, x in enumerate(layers) if x.outputs[0] in outputs), None)
        if index is None:
            raise NotImplementedError("variables in a model whose outputs are all inputs")
        named = layers.pop(index)
        name = reserve_name(self.layer_names, "variables/assign")
        return assignment_layer(name, values, named.inputs[0], named.outputs[0])


Translate = Callable[[Translation, Operator], None]
"""Writes the layers of one operator."""


def _require_same_form(before: Tensor, after: Tensor) -> None:
    sizes = zip(before.shape or (), after.shape or (), strict=False)
    is_resized = any(isinstance(new, int) and new != old for old, new in sizes)
    if is_resized or after.rank not in (None, before.rank) or after.dtype != before.dtype:
        raise NotImplementedError(
            f"a variable that changes from {before.dtype} {before.shape} "
            f"to {after.dtype} {after.shape}"
        )
