"""Checks a caller's arrays against a network's inputs and outputs, and converts what is safe to."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, one_line
from ...text import listed
from ..backends import Backend
from ..graph import Graph, Shape, TensorInfo
from ..planning.sizes import InputShapes

Binding = str | int
"""An input's or output's name, or its position among the network's inputs or outputs."""

C_ALIGNED_FLAGS = 0x101
"""numpy's flags for C order and alignment."""


class Signature:
    """A network's inputs and outputs, and the checks of a caller's arrays against them."""

    def __init__(self, graph: Graph, backends: Sequence[Backend]) -> None:
        self.inputs, self.outputs = tuple(graph.inputs), tuple(graph.outputs)
        self.output_names = tuple(info.name for info in self.outputs)
        self._expected = tuple((info.name, info.dtype) for info in self.inputs)
        self._backends = backends
        self._positions = [
            {info.name: position for position, info in reversed(list(enumerate(infos)))}
            for infos in (self.inputs, self.outputs)
        ]

    def position(self, binding: Binding, *, output: bool) -> int:
        """Where an input or output stands in the network's order."""
        if isinstance(binding, str) and binding in (known_names := self._positions[output]):
            return known_names[binding]
        names = [info.name for info in (self.outputs if output else self.inputs)]
        if isinstance(binding, int | np.integer) and 0 <= binding < len(names):
            return int(binding)
        kind = "output" if output else "input"
        known = listed([repr(name) for name in names], most=8) or "none"
        raise InputError(f"there is no {kind} {binding!r}; the {kind}s are: {known}")

    def by_position(self, given: Mapping[Binding, Any], *, output: bool) -> dict[int, Any]:
        """Re-key a caller's dict from names or binding ids to positions."""
        if type(given) is dict and given.keys() <= (known := self._positions[output]).keys():
            return {known[name]: value for name, value in given.items()}
        if not isinstance(given, Mapping):
            raise InputError(f"arrays go in a dict by name, not in a {type(given).__name__}")
        found = {self.position(key, output=output): value for key, value in given.items()}
        if len(found) < len(given):
            raise InputError("one tensor is given twice, by its name and by its binding id")
        return found

    def fast_inputs(self, feeds: Mapping[Any, Any]) -> tuple[list[Any], InputShapes] | None:
        """The fast path: the inputs and their shapes; None if any needs a check or conversion."""
        if type(feeds) is not dict or len(feeds) != len(self._expected):
            return None
        arrays, shapes = [], []
        for name, dtype in self._expected:
            x = feeds.get(name)
            if (
                type(x) is not np.ndarray
                or x.dtype is not dtype
                or x.flags.num & C_ALIGNED_FLAGS != C_ALIGNED_FLAGS
            ):
                return None
            arrays.append(x)
            shapes.append(x.shape)
        return arrays, tuple(shapes)

    def convert_inputs(self, given: Mapping[int, Any]) -> tuple[list[Any], InputShapes]:
        """Check and convert the inputs for the backends. Return them and their shapes."""
        values, shapes = [], []
        for position, info in enumerate(self.inputs):
            if position not in given and not info.type.startswith("optional"):
                raise InputError(f"input {info.name!r} is missing")
            value: Any = given.get(position)
            if self.owner(value) is not None:
                _require_type("input", info, value.dtype)
            elif info.dtype is not None:
                value = _converted(info, value, info.dtype)
            values.append(value)
            shapes.append(None if info.dtype is None else tuple(value.shape))
        return values, tuple(shapes)

    def owner(self, value: object) -> Backend | None:
        """The backend on whose device an array lies; None for anything on the host."""
        if isinstance(value, np.ndarray):
            return None
        for backend in self._backends:
            if backend.owns(value):
                return backend
        return None

    def check_shapes(self, shapes: InputShapes) -> None:
        for info, shape in zip(self.inputs, shapes, strict=True):
            if shape is not None and not fits(shape, info):
                raise InputError(
                    f"input {info.name!r} has shape {list(shape)}; "
                    f"the model wants {format_shape(info)}"
                )

    def check_destination(self, position: int, array: Any, shape: Shape | None) -> None:
        """Refuse an array that cannot take an output of the planned `shape`."""
        info = self.outputs[position]
        on_host = isinstance(array, np.ndarray)
        if not (array.flags.writeable if on_host else self.owner(array)):
            raise InputError(f"output {info.name!r} needs a writable array")
        _require_type("output", info, array.dtype)
        if shape is not None and tuple(array.shape) != shape:
            raise InputError(
                f"the array for output {info.name!r} has shape {list(array.shape)}; "
                f"the result has {list(shape)}"
            )


def fits(shape: Shape, info: TensorInfo) -> bool:
    """Whether a shape has the rank and the fixed sizes that the model asks for."""
    if info.shape is None:
        return True
    pairs = zip(shape, info.shape, strict=False)
    return len(shape) == len(info.shape) and all(n == m for n, m in pairs if isinstance(m, int))


def format_shape(info: TensorInfo) -> str:
    """Format a declared shape, such as `[batch, 3, 224, 224]`."""
    return f"[{', '.join('?' if size is None else str(size) for size in info.shape or ())}]"


def _require_type(kind: str, info: TensorInfo, dtype: np.dtype[Any]) -> None:
    if info.dtype is not None and dtype != info.dtype:
        hint = f", quantised with {info.quantization}" if info.quantization else ""
        raise InputError(f"{kind} {info.name!r} is {dtype}; the model wants {info.dtype}{hint}")


def _converted(info: TensorInfo, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert an input to an aligned, C-ordered array of the model's type.

    Floats become the model's floats, and integers its integers if they fit. An integer array is
    refused for floats: it is more likely an image that was never scaled.
    """
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input {info.name!r} is not an array: {one_line(error)}") from error
    kinds, plain = array.dtype.kind + dtype.kind, not hasattr(value, "dtype")
    if kinds in ("ii", "iu", "ui", "uu"):
        limits = np.iinfo(dtype)
        if array.size and not limits.min <= array.min() <= array.max() <= limits.max:
            raise InputError(f"input {info.name!r} has values that do not fit into {dtype}")
    elif kinds not in ("ff", "UO", "cc") and not (plain and (kinds == "if" or not array.size)):
        _require_type("input", info, array.dtype)
    with np.errstate(over="ignore"):
        return np.require(array, dtype, ["C", "A"])
