"""Reads a TFLite file into plain values. Past this module nothing touches the FlatBuffer."""

import math
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from ....errors import ModelError, UnsupportedOperatorError
from ...graph import Quantization
from ...limits import MAX_LAYERS, MAX_NESTING, MAX_WEIGHT_EXPANSION, SPARE_BYTES
from .encodings import SparseAxis, densify, unpack_nibbles

SCHEMA_VERSION = 3
MAX_RANK = 16
RESOURCE = np.dtype(object)
"""The type of a tensor that refers to a variable."""

_NODE_BYTES = 16
_DESCRIPTION_FACTOR = 8
"""How many vector items may be read for each byte of the file.

Tables may share a vector, so a small file could describe a vast model. No converter's does.
"""


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_OPERATORS = _names(tflite.BuiltinOperator)
_TYPES = _names(tflite.TensorType)
_OPTIONS = {
    field: {code: name for name, code in vars(getattr(tflite, field)).items() if "Options" in name}
    for field in ("BuiltinOptions", "BuiltinOptions2")
}
_CALLERS = ("CALL_ONCE", "IF", "STABLEHLO_COMPOSITE", "WHILE")
_DTYPES = {
    name: np.dtype(name.lower())
    for name in _TYPES.values()
    if name == "BOOL" or (name.startswith(("FLOAT", "INT", "UINT")) and name != "INT4")
} | {"BFLOAT16": np.dtype(bfloat16), "INT4": np.dtype(np.int8), "RESOURCE": RESOURCE}


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor as the file declares it."""

    name: str
    shape: tuple[int | None, ...]
    """None stands for a size that the caller may choose."""
    dtype: np.dtype[Any]
    steps: Quantization | None
    """The scale and zero point that the file states."""
    value: NDArray[Any] | None
    is_variable: bool

    @property
    def quantization(self) -> Quantization | None:
        """The steps that operators heed. Most take 32 or 64 bits as plain integers."""
        return self.steps if self.dtype.itemsize <= 2 else None


@dataclass(frozen=True)
class Operator:
    """One node. An input that is left out is None."""

    op: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: Mapping[str, Any]
    """By the names of the schema's accessors, such as `StrideW`; or bytes, under `Custom`."""


@dataclass(frozen=True)
class Subgraph:
    """A TFLite subgraph: its inputs, outputs and operators."""

    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    operators: tuple[Operator, ...]


class Reader:
    """Reads the subgraphs of a file, and checks every index and length."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._items_left = _DESCRIPTION_FACTOR * len(data)
        self._bytes_left = SPARE_BYTES + MAX_WEIGHT_EXPANSION * len(data)
        self._tensors: dict[int, FileTensor] = {}
        self._ops: dict[int, str] = {}
        self._model = tflite.Model.GetRootAs(data)
        if (version := self._model.Version()) != SCHEMA_VERSION:
            raise ModelError(f"TFLite schema version {version} is not {SCHEMA_VERSION}")
        self._subgraphs: dict[int, Subgraph] = {}

    def called_subgraphs(self) -> list[int]:
        """The first subgraph, then all that it calls. Their calls are held to the limits."""
        sizes: dict[int, tuple[int, int]] = {}

        def visit(index: int, depth: int) -> tuple[int, int]:
            """Count the operators and levels of a subgraph, with each call written out."""
            if index not in sizes and depth <= MAX_NESTING:
                nodes = self._nodes(index)
                callers = (self._options(x) for x in nodes if self._op(x) in _CALLERS)
                below = [visit(i, depth + 1) for options in callers for i in _callees(options)]
                levels = 1 + max((levels for _, levels in below), default=0)
                sizes[index] = len(nodes) + sum(count for count, _ in below), levels
            if index not in sizes or depth + sizes[index][1] > MAX_NESTING:
                raise ModelError(f"its subgraphs nest deeper than the limit of {MAX_NESTING}")
            if sizes[index][0] > MAX_LAYERS:
                raise ModelError(f"it has more layers than the limit, {MAX_LAYERS:,}")
            return sizes[index]

        visit(0, 0)
        return sorted(sizes)

    def operator_names(self, subgraphs: Iterable[int] = ()) -> list[str]:
        """Each node's builtin name or `custom NAME`, in these subgraphs or else in all."""
        chosen = subgraphs or range(self._model.SubgraphsLength())
        return [self._op(node) for index in chosen for node in self._nodes(index)]

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            self._graph, self._tensors = _entry(self._model, "Subgraphs", index), {}
            inputs, outputs = (
                tuple(map(self._tensor, self._vector(self._graph, end).tolist()))
                for end in ("Inputs", "Outputs")
            )
            operators = tuple(map(self._operator, self._nodes(index)))
            self._subgraphs[index] = Subgraph(inputs, outputs, operators)
        return self._subgraphs[index]

    def _nodes(self, subgraph: int) -> list[Any]:
        graph = _entry(self._model, "Subgraphs", subgraph)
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
        for field, kinds in _OPTIONS.items():
            kind, table = kinds.get(getattr(node, f"{field}Type")()), getattr(node, field)()
            if kind is not None and table is not None:
                options = getattr(tflite, kind)()
                options.Init(table.Bytes, table.Pos)
                scalars, vectors = _fields(kind)
                return {name: getattr(options, name)() for name in scalars} | {
                    name: self._vector(options, name).tolist() for name in vectors
                }
        return {"Custom": self._vector(node, "CustomOptions").tobytes()}

    def _tensor(self, index: int) -> FileTensor:
        if index not in self._tensors:
            table = _entry(self._graph, "Tensors", index)
            name = self._text(table.Name()) or f"tensor_{index}"
            try:
                self._tensors[index] = self._read_tensor(name, table)
            except NotImplementedError as error:
                raise UnsupportedOperatorError(
                    f"tensor {name!r}: {error} is not supported"
                ) from error
            except ValueError as error:
                raise ModelError(f"tensor {name!r}: {error}") from error
        return self._tensors[index]

    def _read_tensor(self, name: str, table: Any) -> FileTensor:
        kind = _TYPES.get(table.Type(), f"number {table.Type()}")
        if kind not in _DTYPES:
            raise NotImplementedError(f"type {kind}")
        shape = tuple(self._vector(table, "Shape").tolist())
        if len(shape) > MAX_RANK:
            raise ValueError(f"a rank of {len(shape)} is past the limit of {MAX_RANK}")
        dtype, is_variable = _DTYPES[kind], bool(table.IsVariable())
        value = None if is_variable or kind == "RESOURCE" else self._value(table, kind, shape)
        signature = self._vector(table, "ShapeSignature").tolist()
        if value is not None or is_variable or len(signature) != len(shape):
            signature = shape
        sizes = tuple(None if size < 0 else size for size in signature)
        try:
            steps = self._quantization(table.Quantization(), dtype, shape)
        except ValueError:
            if dtype.itemsize <= 2:
                raise
            steps = None  # a bias's scales are implied, so converters are careless with them
        return FileTensor(name, sizes, dtype, steps, value, is_variable)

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
        if table is None or dtype.kind not in "iu":
            return None
        if table.DetailsType():
            raise NotImplementedError("quantisation other than per tensor or per channel")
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


def _callees(options: Mapping[str, Any]) -> list[int]:
    """The subgraphs that an operator calls. A loop's condition is written out twice."""
    names = [name for name in options if name.endswith("SubgraphIndex")]
    return [options[name] for name in names + [x for x in names if x.startswith("Cond")]]


def _wide_code(entry: Any) -> int:
    """The newer of the two opcode fields, which the package's accessor ignores below 127."""
    table, offset = entry._tab, entry._tab.Offset(10)
    return int(struct.unpack_from("<i", table.Bytes, table.Pos + offset)[0]) if offset else 0


@cache
def _fields(kind: str) -> tuple[list[str], list[str]]:
    """The scalar and the vector fields of a table of options."""
    members = vars(getattr(tflite, kind))
    vectors = [name.removesuffix("AsNumpy") for name in members if name.endswith("AsNumpy")]
    others = ("_", "GetRootAs", kind, *vectors)
    return [x for x in members if x != "Init" and not x.startswith(others)], vectors
