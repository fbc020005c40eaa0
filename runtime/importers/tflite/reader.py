"""Reads a TFLite file into plain values. Past this module nothing touches the FlatBuffer."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite
from numpy.typing import NDArray

from ....errors import ModelError
from ...graph import Quantization
from ...limits import MAX_WEIGHT_EXPANSION, SPARE_BYTES
from .encodings import SparseAxis, densify, unpack_nibbles

SCHEMA_VERSION = 3
MAX_RANK = 16

_NODE_BYTES = 16
_DESCRIPTION_FACTOR = 8
"""How many vector items may be read for each byte of the file.

Tables may share a vector, so a small file could describe a vast model. No converter's does.
"""


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_OPERATORS = _names(tflite.BuiltinOperator)
_TYPES = _names(tflite.TensorType)
_OPTIONS = {code: name for name, code in vars(tflite.BuiltinOptions).items() if "Options" in name}
_DTYPES = {
    name: np.dtype(name.lower())
    for name in _TYPES.values()
    if name == "BOOL" or (name.startswith(("FLOAT", "INT", "UINT")) and name != "INT4")
} | {"INT4": np.dtype(np.int8)}


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor as the file declares it."""

    name: str
    shape: tuple[int | None, ...]
    """None stands for a size that the caller may choose."""
    dtype: np.dtype[Any]
    quantization: Quantization | None
    value: NDArray[Any] | None


@dataclass(frozen=True)
class Operator:
    """One node. An input that is left out is None."""

    op: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: Mapping[str, Any]
    """By the names of the schema's accessors, such as `StrideW`. Empty if the file has none."""


@dataclass(frozen=True)
class Subgraph:
    """A TFLite subgraph: its inputs, outputs and operators."""

    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    operators: tuple[Operator, ...]


class Reader:
    """Reads the first subgraph of a file, and checks every index and length."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._items_left = _DESCRIPTION_FACTOR * len(data)
        self._bytes_left = SPARE_BYTES + MAX_WEIGHT_EXPANSION * len(data)
        self._tensors: dict[int, FileTensor] = {}
        self._ops: dict[int, str] = {}
        self._model = tflite.Model.GetRootAs(data)
        if (version := self._model.Version()) != SCHEMA_VERSION:
            raise ModelError(f"TFLite schema version {version} is not {SCHEMA_VERSION}")
        self._graph = _entry(self._model, "Subgraphs", 0)

    def operator_names(self, everywhere: bool = False) -> list[str]:
        """Each node's builtin name or `custom NAME`; with `everywhere`, in all subgraphs."""
        count = self._model.SubgraphsLength() if everywhere else 1
        return [self._op(node) for i in range(count) for node in self._nodes(i)]

    def subgraph(self) -> Subgraph:
        inputs, outputs = (
            tuple(map(self._tensor, self._vector(self._graph, end).tolist()))
            for end in ("Inputs", "Outputs")
        )
        return Subgraph(inputs, outputs, tuple(map(self._operator, self._nodes(0))))

    def _nodes(self, subgraph: int) -> list[Any]:
        graph = self._model.Subgraphs(subgraph)
        self._charge_items(_NODE_BYTES * (graph.OperatorsLength() + 1))
        return [graph.Operators(i) for i in range(graph.OperatorsLength())]

    def _op(self, node: Any) -> str:
        if (index := node.OpcodeIndex()) not in self._ops:
            entry = _entry(self._model, "OperatorCodes", index)
            code = max(entry.DeprecatedBuiltinCode(), _wide_code(entry))
            name = _OPERATORS.get(code, f"builtin operator {code}")
            self._ops[index] = (
                f"custom {self._text(entry.CustomCode())}" if name == "CUSTOM" else name
            )
        return self._ops[index]

    def _operator(self, node: Any) -> Operator:
        reads, writes = (self._vector(node, end).tolist() for end in ("Inputs", "Outputs"))
        inputs = tuple(None if index == -1 else self._tensor(index) for index in reads)
        if self._op(node) == "DEQUANTIZE":  # each makes a copy in float32
            self.charge_bytes(sum(4 * x.value.size for x in inputs if x and x.value is not None))
        return Operator(
            self._op(node), inputs, tuple(map(self._tensor, writes)), self._options(node)
        )

    def _options(self, node: Any) -> dict[str, Any]:
        kind, table = _OPTIONS.get(node.BuiltinOptionsType()), node.BuiltinOptions()
        if kind is None or table is None:
            return {}
        options = getattr(tflite, kind)()
        options.Init(table.Bytes, table.Pos)
        scalars, vectors = _fields(kind)
        return {name: getattr(options, name)() for name in scalars} | {
            name: self._vector(options, name).tolist() for name in vectors
        }

    def _tensor(self, index: int) -> FileTensor:
        if index not in self._tensors:
            table = _entry(self._graph, "Tensors", index)
            name = self._text(table.Name()) or f"tensor_{index}"
            try:
                self._tensors[index] = self._read_tensor(name, table)
            except ValueError as error:
                raise ModelError(f"tensor {name!r}: {error}") from error
        return self._tensors[index]

    def _read_tensor(self, name: str, table: Any) -> FileTensor:
        kind = _TYPES.get(table.Type(), f"number {table.Type()}")
        if kind not in _DTYPES:
            raise ValueError(f"type {kind} is not supported")
        shape = tuple(self._vector(table, "Shape").tolist())
        if len(shape) > MAX_RANK:
            raise ValueError(f"a rank of {len(shape)} is past the limit of {MAX_RANK}")
        dtype, value = _DTYPES[kind], self._value(table, kind, shape)
        signature = self._vector(table, "ShapeSignature").tolist()
        if value is not None or len(signature) != len(shape):
            signature = shape
        sizes = tuple(None if size < 0 else size for size in signature)
        quantization = self._quantization(table.Quantization(), dtype, shape)
        return FileTensor(name, sizes, dtype, quantization, value)

    def _value(self, table: Any, kind: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
        stored, dtype = self._buffer(table.Buffer()), _DTYPES[kind]
        if not len(stored):
            return np.zeros(shape, dtype) if 0 in shape else None
        if min(shape, default=1) < 0:
            raise ValueError(f"a constant cannot have shape {shape}")
        self.charge_bytes(max(len(stored), math.prod(shape) * dtype.itemsize))
        if kind == "INT4":
            stored = unpack_nibbles(stored)[: math.prod(shape)]
        values = stored[: len(stored) // dtype.itemsize * dtype.itemsize].view(dtype)
        values = values != 0 if kind == "BOOL" else np.require(values, requirements="A")
        if (sparsity := table.Sparsity()) is not None:
            order, blocks = (self._vector(sparsity, v) for v in ("TraversalOrder", "BlockMap"))
            axes = [
                self._sparse_axis(_entry(sparsity, "DimMetadata", i)) for i in range(len(order))
            ]
            return densify(values, shape, order.tolist(), blocks.tolist(), axes)
        if len(values) < math.prod(shape):
            raise ValueError(f"{len(stored)} bytes do not fill a {dtype} tensor of shape {shape}")
        return values[: math.prod(shape)].reshape(shape)

    def _buffer(self, index: int) -> NDArray[Any]:
        if index == 0:  # by convention, the empty one
            return np.zeros(0, np.uint8)
        buffer = _entry(self._model, "Buffers", index)
        start, size = buffer.Offset(), buffer.Size()
        if start <= 1:  # 1 is the converter's placeholder
            return buffer.DataAsNumpy() if buffer.DataLength() else np.zeros(0, np.uint8)
        if start + size > len(self._data):
            raise ValueError("its data lies past the end of the file, which may be cut short")
        return np.frombuffer(self._data, np.uint8, size, start)

    def _sparse_axis(self, axis: Any) -> SparseAxis:
        if axis.Format() == tflite.DimensionType.DENSE:
            return int(axis.DenseSize())
        vectors = []
        for name in ("ArraySegments", "ArrayIndices"):
            kinds = tflite.Int32Vector, tflite.Uint16Vector, tflite.Uint8Vector
            vector, table = kinds[getattr(axis, f"{name}Type")() - 1](), getattr(axis, name)()
            vector.Init(table.Bytes, table.Pos)
            vectors.append(self._vector(vector, "Values").astype(np.int64))
        return vectors[0], vectors[1]

    def _quantization(
        self, table: Any, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> Quantization | None:
        if table is None or dtype.kind not in "iu" or dtype.itemsize > 2:  # a bias's is implied
            return None
        if table.DetailsType():
            raise ValueError("only quantisation per tensor or per channel is supported")
        scales, zeros = self._vector(table, "Scale"), self._vector(table, "ZeroPoint")
        if not scales.any():
            return None
        zeros = np.broadcast_to(zeros if len(zeros) else 0, scales.shape)
        limits = np.iinfo(dtype)
        if not np.isfinite(scales).all() or scales.min() < 0:
            raise ValueError("a scale is negative or not finite")
        if zeros.min() < limits.min or zeros.max() > limits.max:
            raise ValueError(f"a zero point does not fit into {dtype}")
        if len(scales) == 1:
            return Quantization(scales.item(), zeros.item())
        axis = table.QuantizedDimension() if len(shape) > 1 else 0
        if axis < 0 or shape[axis : axis + 1] != scales.shape:
            raise ValueError(f"{len(scales)} scales do not suit axis {axis} of shape {shape}")
        return Quantization(tuple(scales.tolist()), tuple(zeros.tolist()), axis)

    def _vector(self, table: Any, field: str) -> NDArray[Any]:
        length = getattr(table, f"{field}Length")()
        self._charge_items(length + 1)
        return getattr(table, f"{field}AsNumpy")() if length else np.zeros(0, np.int32)

    def _text(self, text: bytes | None) -> str:
        self._charge_items(len(text or b""))
        return (text or b"").decode(errors="replace")

    def charge_bytes(self, size: int) -> None:
        """Count bytes against the weight budget: tensors may be sparse or share a buffer."""
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ValueError(
                f"the weights take {MAX_WEIGHT_EXPANSION} times more than the file holds"
            )

    def _charge_items(self, items: int) -> None:
        """Count items read against the limit that `_DESCRIPTION_FACTOR` sets."""
        self._items_left -= items
        if self._items_left < 0:
            raise ValueError("it describes more than a file of its size can hold")


READ_ERRORS = (struct.error, AttributeError, IndexError, OverflowError, TypeError, ValueError)
"""The exceptions that the schema's accessors raise for a bad offset."""


def _entry(table: Any, field: str, index: int) -> Any:
    length = getattr(table, f"{field}Length")()
    if not 0 <= index < length:
        raise IndexError(f"entry {index} of {field} is wanted, and there are {length}")
    return getattr(table, field)(index)


def _wide_code(entry: Any) -> int:
    """The newer of the two opcode fields, which the package's accessor ignores below 127."""
    table, offset = entry._tab, entry._tab.Offset(10)
    return int(struct.unpack_from("<i", table.Bytes, table.Pos + offset)[0]) if offset else 0


@cache
def _fields(kind: str) -> tuple[list[str], list[str]]:
    """The scalar and the vector fields of a table of options."""
    members = vars(getattr(tflite, kind))
    vectors = [name.removesuffix("AsNumpy") for name in members if name.endswith("AsNumpy")]
    others = ("_", "Init", "GetRootAs", kind, *vectors)
    return [name for name in members if not name.startswith(others)], vectors
