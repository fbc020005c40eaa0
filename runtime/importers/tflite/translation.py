"""Builds the graph from TFLite operators: the state of an import, and the API of its rules.

TFLite keeps images as NHWC and ONNX as NCHW. A tensor stays in the order in which its producer
gave it, and is transposed only when a consumer needs the other one.

A quantised operator becomes DequantizeLinear, the float operator, QuantizeLinear. That says what
it means; `passes.quantised` turns such groups back into integer layers.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx.helper import np_dtype_to_tensor_dtype

from ....errors import ModelError
from ....pipe.module_paths import module_of_tflite_tensor
from ...graph import Graph, Layer, Quantization, Tensor, TensorInfo
from ...graph.graph import reserve_name
from ...graph.operands import axis_of
from ...graph.shape_inference import check_size, infer
from .reader import FileTensor, Operator, Subgraph

Order = tuple[int, ...]
"""Axis `i` of the graph's tensor is axis `order[i]` of the file's."""

FILE_ORDER: Order = ()
CHANNELS_FIRST: Order = (0, 3, 1, 2)

_CLIPS = {1: (0.0, np.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_NO_ACTIVATION, _TANH = 0, 4


class Translation:
    """The graph being built, and the graph tensors that stand for each tensor of the file."""

    def __init__(self, name: str, subgraph: Subgraph, charge_bytes: Callable[[int], None]) -> None:
        self.graph, self.charge_bytes = Graph(name), charge_bytes
        self.tensors: dict[str, Tensor] = {}
        self.forms: dict[FileTensor, dict[Order, str]] = {}
        """A tensor's graph name in each axis order made so far, its producer's order first."""
        self.producers: dict[FileTensor, Node] = {}
        self.layer_names: dict[str, int] = {}
        self._names: dict[FileTensor, str] = {}
        self.outputs = dict.fromkeys(subgraph.outputs)
        if not subgraph.outputs:
            raise ModelError("the TFLite file has no outputs")
        for tensor in dict.fromkeys(subgraph.inputs):
            self._add_input(tensor)
        for tensor in self.outputs:
            self._names[tensor] = self._names.get(tensor) or self.graph._unique_name(tensor.name)

    def _add_input(self, tensor: FileTensor) -> None:
        name = self._names[tensor] = self.graph._unique_name(tensor.name)
        shape = tuple(f"{name}:{i}" if n is None else n for i, n in enumerate(tensor.shape))
        self.graph.inputs.append(TensorInfo(name, shape, tensor.dtype, tensor.quantization))
        self.tensors[name] = Tensor(shape, tensor.dtype)
        check_size(name, self.tensors[name])
        self.forms[tensor] = {FILE_ORDER: name}

    def add_constant(self, value: ArrayLike, name: str) -> str:
        name = self.graph.add_constant(value, name)
        self.tensors[name] = Tensor.constant(self.graph.constants[name])
        return name

    def forms_of(self, tensor: FileTensor) -> dict[Order, str]:
        """A tensor's graph name in each axis order. A constant is added on first use."""
        if tensor not in self.forms:
            if tensor.value is None:
                raise ModelError(f"tensor {tensor.name!r} is read before anything writes it")
            self.forms[tensor] = {FILE_ORDER: self.add_constant(tensor.value, tensor.name)}
        return self.forms[tensor]

    def finish(self) -> Graph:
        """Name the outputs and return the graph."""
        for tensor in self.outputs:
            node = self.producers.get(tensor) or Node(self, Operator("Identity", (), (tensor,), {}))
            found, name = node.arranged(tensor, FILE_ORDER), self._names[tensor]
            if found != name:
                self.graph.layers.append(node.layer("Identity", (found,), (name,), {}))
            self.graph.outputs.append(TensorInfo(name, None, None, tensor.quantization))
        return self.graph


class Node:
    """One operator of the file, and the calls with which its rule writes layers."""

    def __init__(self, translation: Translation, operator: Operator) -> None:
        if not operator.outputs:
            raise ModelError(f"an operator ({operator.op}) has no outputs")
        self._translation, self._operator = translation, operator
        self.outputs, self.input_count = operator.outputs, len(operator.inputs)
        # The converter names a tensor after all the nodes that it fused, the last one first.
        self.name = reserve_name(
            translation.layer_names, self.outputs[0].name.split(";")[0] or "node"
        )
        self._module = module_of_tflite_tensor(self.outputs[0].name, operator.op)

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self._operator.op})"

    def option(self, name: str, default: Any = 0) -> Any:
        return self._operator.options.get(name, default)

    def has(self, slot: int) -> bool:
        return slot < self.input_count and self._operator.inputs[slot] is not None

    def input(self, slot: int) -> FileTensor:
        if not self.has(slot) or (tensor := self._operator.inputs[slot]) is None:
            raise ValueError(f"input {slot} is missing")
        return tensor

    def order(self, *slots: int) -> Order:
        """The axis order in which a layout-agnostic operator should take these inputs."""
        computed = [slot for slot in slots if self.value(slot) is None]
        orders = {self._held(self.input(slot))[0] for slot in computed}
        ranks = {len(self.shape(slot)) for slot in computed}
        fits = ranks == {4} and all(len(self.shape(slot)) <= 4 for slot in slots)
        return CHANNELS_FIRST if fits and CHANNELS_FIRST in orders else FILE_ORDER

    def shape(self, slot: int) -> tuple[Any, ...]:
        """An input's sizes, in the file's order. A size that is not an int is not known yet."""
        order, name = self._held(self.input(slot))
        shape = self.shape_of(name)
        return tuple(shape[axis] for axis in np.argsort(order)) if order else shape

    def shape_of(self, name: str) -> tuple[Any, ...]:
        return self._translation.tensors[name].shape or ()

    def size(self, slot: int, axis: int) -> int:
        if not isinstance(size := self.shape(slot)[axis], int):
            raise ValueError(f"the size of axis {axis} of input {slot} must be fixed")
        return size

    def value(self, slot: int) -> NDArray[Any] | None:
        """An input's stored values, if it is a constant."""
        return self._translation.tensors[self._held(self.input(slot))[1]].value

    def integers(self, slot: int) -> list[int]:
        """The values of an input that must be a constant, flat."""
        if (value := self.value(slot)) is None or value.dtype.kind not in "iu":
            raise ValueError(f"input {slot} must be a constant of integers")
        return list(value.ravel().tolist())

    def indices(self, slot: int) -> str | NDArray[np.int64]:
        """An input as int64 for ONNX's shapes and indices: an array if constant, else a name."""
        if (value := self.value(slot)) is not None:
            return value.astype(np.int64)
        return self.cast(self.stored(slot), np.int64)

    def stored(self, slot: int, order: Order = FILE_ORDER) -> str:
        """The graph name of an input in its stored type, not dequantised."""
        return self.arranged(self.input(slot), order)

    def real(self, slot: int, order: Order = FILE_ORDER) -> str:
        """The graph name of an input as real numbers, dequantised if need be."""
        tensor, name = self.input(slot), self.stored(slot, order)
        quantization = tensor.quantization
        if quantization and quantization.axis is not None and order:
            axis = order.index(quantization.axis + len(order) - len(tensor.shape))
            quantization = replace(quantization, axis=axis)
        return self.dequantised(name, quantization, tensor.dtype)

    def dequantised(self, name: str, quantization: Quantization | None, dtype: Any) -> str:
        if quantization is None:
            return name
        return self._linear("DequantizeLinear", name, quantization, dtype)

    def quantised(self, name: str, slot: int = 0) -> str:
        """Quantise a real tensor as output `slot` is declared, if that is quantised."""
        output = self.outputs[slot]
        if output.quantization is None:
            return name
        return self._linear("QuantizeLinear", name, output.quantization, output.dtype)

    def arranged(self, tensor: FileTensor, order: Order) -> str:
        """The graph name of a tensor in an axis order, transposed on first use."""
        forms, (held, name) = self._translation.forms_of(tensor), self._held(tensor)
        if order not in forms:
            if (value := self._translation.tensors[name].value) is not None:
                widened = value.reshape((1,) * (len(order) - value.ndim) + value.shape)
                forms[order] = self.constant(widened.transpose(order) if value.ndim else value)
            else:
                axes = range(len(order or held))
                perm = [(held or axes).index(axis) for axis in order or axes]
                forms[order] = self.helper("Transpose", name, perm=perm)
        return forms[order]

    def constant(self, value: ArrayLike) -> str:
        return self._translation.add_constant(value, f"{self.name}.constant")

    def cast(self, name: str, dtype: Any) -> str:
        return self.helper("Cast", name, to=onnx_type(dtype))

    def main(self, op: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Append the layer that does the operator's work, which gets its name."""
        return self.append(op, inputs, attributes, main=True)[0]

    def helper(self, op: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Append an auxiliary layer, named after the operator, and return its output."""
        return self.append(op, inputs, attributes)[0]

    def append(
        self,
        op: str,
        inputs: tuple[str | ArrayLike, ...],
        attributes: dict[str, Any],
        count: int = 1,
        main: bool = False,
    ) -> tuple[str, ...]:
        """Append a layer with `count` outputs. An input that is no name is a constant."""
        translation = self._translation
        translation.charge_bytes(sum(x.nbytes for x in inputs if isinstance(x, np.ndarray)))
        reads = tuple(x if isinstance(x, str) else self.constant(x) for x in inputs)
        writes = tuple(translation.graph._unique_name(f"{self.name}:{op}") for _ in range(count))
        layer = self.layer(op, reads, writes, attributes, main)
        translation.tensors |= infer(layer, translation.tensors)
        translation.graph.layers.append(layer)
        return writes

    def layer(
        self,
        op: str,
        reads: tuple[str, ...],
        writes: tuple[str, ...],
        attributes: dict[str, Any],
        main: bool = False,
    ) -> Layer:
        name = (
            self.name if main else reserve_name(self._translation.layer_names, f"{self.name}/{op}")
        )
        shown = self._operator.op
        return Layer(
            name,
            op,
            reads,
            writes,
            attributes,
            sources=(self.name,),
            source_op=shown,
            module=self._module,
        )

    def name_last_layer(self) -> None:
        """Give the last layer the operator's name, where no call of `main` has."""
        layers = self._translation.graph.layers
        layers[-1] = layers[-1].clone(name=self.name)

    def finish(self, real: str, order: Order = FILE_ORDER) -> None:
        """Apply the fused activation, quantise, and make that the output."""
        self.set_output(self.quantised(self.activated(real)), order)

    def activated(self, real: str) -> str:
        """Apply the operator's fused activation, if it has one."""
        if (code := self.option("FusedActivationFunction")) in _CLIPS:
            return self.helper("Clip", real, *self.bounds(real, *_CLIPS[code]))
        if code not in (_NO_ACTIVATION, _TANH):
            raise ValueError(f"fused activation {code} is not supported")
        return self.helper("Tanh", real) if code == _TANH else real

    def bounds(self, like: str, low: float, high: float) -> list[str]:
        """Clip's bounds, as constants of the type of the tensor `like`."""
        dtype = self._translation.tensors[like].dtype
        return [self.constant(np.array(bound, dtype)) for bound in (low, high) if bound != np.inf]

    def set_output(self, stored: str, order: Order = FILE_ORDER, slot: int = 0) -> None:
        """Make a tensor, already in the stored type, the operator's output `slot`."""
        translation, output = self._translation, self.outputs[slot]
        found = translation.tensors[stored]
        if output in translation.forms:
            raise ValueError(f"tensor {output.name!r} is written twice")
        if found.dtype != output.dtype:
            raise ValueError(f"its output is declared as {output.dtype}, but is {found.dtype}")
        if not found.is_static:
            translation.tensors[stored] = _completed(found, output.shape, order)
        translation.forms[output], translation.producers[output] = {order: stored}, self
        if output in translation.outputs:
            self.arranged(output, FILE_ORDER)

    def _held(self, tensor: FileTensor) -> tuple[Order, str]:
        """The axis order and graph name with which a tensor was produced."""
        return next(iter(self._translation.forms_of(tensor).items()))

    def _linear(self, op: str, name: str, quantization: Quantization, dtype: Any) -> str:
        scale = np.array(quantization.scale, np.float32)
        zero_point = np.array(quantization.zero_point, dtype)
        axis = {} if quantization.axis is None else {"axis": quantization.axis}
        return self.helper(op, name, scale, zero_point, **axis)


Rule = Callable[[Node], None]
"""Writes one operator's layers. It raises ValueError for operands that make no sense."""


def place(axis: int, rank: int, order: Order) -> int:
    """The position of one of the file's axes in a tensor of this axis order."""
    axis = axis_of(axis, rank)
    return order.index(axis) if order else axis


def onnx_type(dtype: Any) -> int:
    return int(np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _completed(found: Tensor, declared: tuple[int | None, ...], order: Order) -> Tensor:
    """Fill in the sizes that shape inference left unknown from the file, for later rules."""
    if order and len(declared) == len(order):
        declared = tuple(declared[axis] for axis in order)
    if found.shape is None:
        return replace(
            found, shape=(None,) * len(order) if len(declared) < len(order) else declared
        )
    if len(declared) != len(found.shape):
        return found
    pairs = zip(found.shape, declared, strict=True)
    return replace(found, shape=tuple(a if isinstance(a, int) else b for a, b in pairs))
