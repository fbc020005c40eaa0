"""`Node`: the calls with which the rule of a TFLite operator writes layers.

A quantised operator becomes DequantizeLinear, the float operator, QuantizeLinear. That says what
it means; `passes.quantised` turns such groups back into integer layers.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx.helper import np_dtype_to_tensor_dtype

from ....errors import ModelError
from ....pipe.module_paths import module_of_tflite_tensor
from ...graph import Layer, Quantization, Tensor
from ...graph.graph import reserve_name
from ...graph.operands import axis_of
from ...graph.shape_inference import infer
from .encodings import flat_map
from .reader import FileTensor, Operator
from .translation import CHANNELS_FIRST, FILE_ORDER, Order, Translation

_CLIPS = {1: (0.0, np.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_NO_ACTIVATION, _TANH = 0, 4


class Node:
    """One operator of the file, and the calls with which its rule writes layers."""

    def __init__(self, translation: Translation, operator: Operator) -> None:
        self.translation, self._operator = translation, operator
        self.outputs, self.input_count = operator.outputs, len(operator.inputs)
        self.options = dict(operator.options)
        # The converter names a tensor after all the nodes that it fused, the last one first.
        tensor = self.outputs[0].name if self.outputs else operator.op.lower()
        self.name = reserve_name(translation.layer_names, tensor.split(";")[0] or "node")
        self.is_named = False
        """Whether a layer has taken the operator's name."""
        self._module = module_of_tflite_tensor(tensor, operator.op)

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self._operator.op})"

    def option(self, name: str, default: Any = 0) -> Any:
        return self.options.get(name, default)

    def custom_options(self) -> dict[str, Any]:
        """The options of a custom operator that has them in a FlexBuffer."""
        return flat_map(self.option("Custom", b""))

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
        return self.translation.tensors[name].shape or ()

    def dtype_of(self, name: str) -> Any:
        return self.translation.tensors[name].dtype

    def size(self, slot: int, axis: int) -> int:
        if not isinstance(size := self.shape(slot)[axis], int):
            raise NotImplementedError(f"a free size on axis {axis} of input {slot}")
        return size

    def value(self, slot: int) -> NDArray[Any] | None:
        """An input's stored values, if it is a constant."""
        return self.translation.tensors[self._held(self.input(slot))[1]].value

    def integers(self, slot: int) -> list[int]:
        """The values of an input that must be a constant, flat."""
        if (value := self.value(slot)) is None:
            raise NotImplementedError(f"an input {slot} that is not a constant")
        if value.dtype.kind not in "iu":
            raise ValueError(f"input {slot} must be of integers")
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
        forms, (held, name) = self.translation.forms_of(tensor), self._held(tensor)
        if order not in forms:
            if (value := self.translation.tensors[name].value) is not None:
                widened = value.reshape((1,) * (len(order) - value.ndim) + value.shape)
                forms[order] = self.constant(widened.transpose(order) if value.ndim else value)
            else:
                axes = range(len(order or held))
                perm = [(held or axes).index(axis) for axis in order or axes]
                forms[order] = self.helper("Transpose", name, perm=perm)
        return forms[order]

    def constant(self, value: ArrayLike) -> str:
        return self.translation.add_constant(value, f"{self.name}.constant")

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
        translation = self.translation
        translation.reader.charge_bytes(sum(x.nbytes for x in inputs if isinstance(x, np.ndarray)))
        reads = tuple(x if isinstance(x, str) else self.constant(x) for x in inputs)
        writes = tuple(translation.graph._unique_name(f"{self.name}:{op}") for _ in range(count))
        layer = self.layer(op, reads, writes, attributes, main)
        try:
            translation.tensors |= infer(layer, translation.tensors)
        except ModelError as error:
            if lacking := re.search(r"unsupported type: tensor\((\w+)", str(error)):
                raise NotImplementedError(f"an operand in {lacking[1]}") from error
            raise
        translation.scope.layers.append(layer)
        return writes

    def layer(
        self,
        op: str,
        reads: tuple[str, ...],
        writes: tuple[str, ...],
        attributes: dict[str, Any],
        main: bool = False,
    ) -> Layer:
        names, self.is_named = self.translation.layer_names, self.is_named or main
        name = self.name if main else reserve_name(names, f"{self.name}/{op}")
        shown = self._operator.op.removeprefix("custom ")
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
        layers = self.translation.scope.layers
        layers[-1] = layers[-1].clone(name=self.name)

    def finish(self, real: str, order: Order = FILE_ORDER) -> None:
        """Apply the fused activation, quantise, and make that the output."""
        self.set_output(self.quantised(self.activated(real)), order)

    def activated(self, real: str) -> str:
        """Apply the operator's fused activation, if it has one."""
        if (code := self.option("FusedActivationFunction")) in _CLIPS:
            return self.helper("Clip", real, *self.bounds(real, *_CLIPS[code]))
        if code not in (_NO_ACTIVATION, _TANH):
            raise NotImplementedError(f"fused activation {code}")
        return self.helper("Tanh", real) if code == _TANH else real

    def bounds(self, like: str, low: float, high: float) -> list[str]:
        """Clip's bounds, as constants of the type of the tensor `like`."""
        dtype = self.dtype_of(like)
        return [self.constant(np.array(bound, dtype)) for bound in (low, high) if bound != np.inf]

    def set_output(self, stored: str, order: Order = FILE_ORDER, slot: int = 0) -> None:
        """Make a tensor, already in the stored type, the operator's output `slot`."""
        translation, output = self.translation, self.outputs[slot]
        found = translation.tensors[stored]
        if output in translation.frame.forms:
            raise ValueError(f"tensor {output.name!r} is written twice")
        if found.dtype != output.dtype:
            raise NotImplementedError(f"a result in {output.dtype} from operands in {found.dtype}")
        if not found.is_static:
            translation.tensors[stored] = _completed(found, output.shape, order)
        translation.frame.forms[output], translation.producers[output] = {order: stored}, self
        if output in translation.output_names:
            self.arranged(output, FILE_ORDER)

    def update(self, slot: int, real: str) -> None:
        """Give an input that is a variable, such as an LSTM's state, a new value."""
        if not (tensor := self.input(slot)).is_variable:
            raise ValueError(f"input {slot} must be a variable")
        if tensor.quantization:
            real = self._linear("QuantizeLinear", real, tensor.quantization, tensor.dtype)
        self.translation.assign(tensor, real)

    def _held(self, tensor: FileTensor) -> tuple[Order, str]:
        """The axis order and graph name with which a tensor was produced."""
        return next(iter(self.translation.forms_of(tensor).items()))

    def _linear(self, op: str, name: str, quantization: Quantization, dtype: Any) -> str:
        scale = np.array(quantization.scale, np.float32)
        zero_point = np.array(quantization.zero_point, dtype)
        axis = {} if quantization.axis is None else {"axis": quantization.axis}
        return self.helper(op, name, scale, zero_point, **axis)


Rule = Callable[[Node], None]
"""Writes one operator's layers.

It raises ValueError for operands that make no sense, and NotImplementedError for valid ones that
it cannot import.
"""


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
