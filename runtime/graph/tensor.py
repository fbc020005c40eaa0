"""Describes tensors before the network runs: shape, type, quantisation and constant value."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from .sizes import Size

Dim = int | str | None
"""A size, the name of a size that the caller chooses, or an unknown one."""

Shape = tuple[int, ...]
"""In a plan over symbols, a `sizes.Size` may stand for any of the numbers."""

_KNOWN = {int, Size}


@dataclass(frozen=True, slots=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair a tensor or one along `axis`."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """One input or output of a network, as its user sees it."""

    name: str
    shape: tuple[Dim, ...] | None
    """None if not even the rank is known."""
    dtype: np.dtype[Any] | None
    """None for a value that is not a tensor: a sequence, a map or an optional."""
    quantization: Quantization | None = None
    onnx_type: Any = field(default=None, repr=False, compare=False)
    """The TypeProto of a value that is not a tensor."""

    @property
    def type(self) -> str:
        """The type as onnxruntime spells it, such as `tensor(float)`."""
        if self.dtype is None:
            return _format_type(self.onnx_type) if self.onnx_type else "unknown"
        spellings = {"float32": "float", "float64": "double", "object": "string"}
        return f"tensor({spellings.get(self.dtype.name, self.dtype.name)})"


def _format_type(described: Any) -> str:
    """A TypeProto in onnxruntime's notation."""

    def element(number: int) -> str:
        return str(TensorProto.DataType.Name(number)).lower()

    match described.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(described.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_format_type(described.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_format_type(described.optional_type.elem_type)})"
        case "map_type":
            entry = described.map_type
            return f"map({element(entry.key_type)},{_format_type(entry.value_type)})"
    return "unknown"


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """Any tensor of a graph, as passes and backends see it."""

    shape: tuple[Dim, ...] | None
    dtype: np.dtype[Any] | None
    value: NDArray[Any] | None = None
    """Set for a constant. It may be a strided view, and is never to be written."""
    per_plan: bool = False
    """Whether the value follows from the input shapes. If so, it must not be cached by name.

    In a plan over symbols, such a tensor may have no `value`.
    """
    onnx_type: Any = None
    _formula: NDArray[np.object_] | None = field(default=None, repr=False, kw_only=True)
    """The elements of a small tensor that follows from symbolic sizes."""
    is_static: bool = field(init=False, repr=False)
    """Whether the type and every size are known."""
    size: int = field(init=False, repr=False)
    """The element count of a static tensor; likewise `nbytes`."""
    nbytes: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        size, shape = 0, self.shape
        static = (
            shape is not None and self.dtype is not None and _KNOWN.issuperset(map(type, shape))
        )
        if static:
            size = math.prod(self.dims)
        object.__setattr__(self, "is_static", static)
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "nbytes", size * np.dtype(self.dtype).itemsize if static else 0)

    @classmethod
    def constant(cls, value: NDArray[Any], per_plan: bool = False) -> Self:
        return cls(value.shape, value.dtype, value, per_plan)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def dims(self) -> Shape:
        """The shape of a tensor that is known to be static."""
        return cast(Shape, self.shape)


Tensors = Mapping[str, Tensor]
