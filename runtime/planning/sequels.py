"""Ends a plan where the data decide a size. The layers after that are its sequel.

A sequel is planned like a network whose inputs are what the earlier layers left. So a size that
the data decide is an ordinary symbol there, and a guard on it is checked before anything needs it.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..graph import Dim, Graph, Layer, Tensor, TensorInfo, Tensors
from ..graph.sizes import Size, is_symbolic
from ..passes import OptimizedNetwork
from .sizes import InputShapes, axis_name

_MAX_NUMBERS = 32
"""The most elements of an operand that holds sizes."""

_MOST = (1 << 63) - 1

_SIZE_OPERANDS = {
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (3,),
    "Slice": (1, 2),
}
"""The input slots whose values decide the shape of a layer's output."""


@dataclass(frozen=True, eq=False)
class Sequel:
    """The layers that a plan leaves for later, as a network."""

    network: OptimizedNetwork
    holds_sizes: frozenset[str]
    """The inputs whose elements are symbols. In place of a shape, each has `_signed` of them."""
    declared: tuple[TensorInfo, ...]
    """The inputs as `shapes_of` sees them."""
    depth: int
    """How many plans run before it. At 0 it is a form of the whole network: see `choices`."""

    def shapes_of(self, values: Sequence[Any]) -> InputShapes:
        """The shapes that a plan must admit, to run on these inputs."""
        return tuple(
            [
                None
                if info.dtype is None
                else _signed(value.ravel().tolist())
                if info.name in self.holds_sizes
                else value.shape
                for info, value in zip(self.declared, values, strict=True)
            ]
        )

    def given(self, shapes: InputShapes) -> tuple[OptimizedNetwork, InputShapes]:
        """The network with the inputs that hold sizes filled in, and the shapes of the others."""
        tensors, others = dict(self.network.tensors), list(shapes)
        for index, (info, sizes) in enumerate(zip(self.network.graph.inputs, shapes, strict=True)):
            if info.name in self.holds_sizes and sizes is not None:
                numbers = [a - b for a, b in zip(sizes[::2], sizes[1::2], strict=True)]
                tensors[info.name], others[index] = _holding(numbers, tensors[info.name]), None
        return replace(self.network, tensors=tensors), tuple(others)


class Postponed:
    """Collects the layers that cannot be placed well until earlier ones have run."""

    def __init__(self, network: OptimizedNetwork, static_backends: Sequence[str]) -> None:
        self._network, self._needs_shapes = network, {None, *static_backends}
        self.layers: list[Layer] = []
        self._written: set[str] = set()
        self._holds_sizes: set[str] = set()

    def takes(self, layer: Layer, tensors: Tensors) -> bool:
        """Postpone the layer if it follows a postponed one, or if it would lack its shapes."""
        if self._written.isdisjoint(layer.reads):
            if self._network.assignment.get(layer) not in self._needs_shapes:
                return False
            inputs = (tensors[name] for name in layer.reads)
            if all(x.is_static or x.dtype is None for x in inputs):
                if not (awaited := _awaited_sizes(layer, tensors)):
                    return False
                self._holds_sizes.update(awaited)
        self.layers.append(layer)
        self._written.update(layer.writes)
        return True

    def reads(self) -> list[str]:
        """What the postponed layers need from the others."""
        names = dict.fromkeys(name for layer in self.layers for name in layer.reads)
        return [name for name in names if name not in self._written]

    def split(self, tensors: Tensors, depth: int) -> tuple[Graph, Sequel]:
        """The graph with the outputs that the other layers must give, and the sequel."""
        graph, reads = self._network.graph, self.reads()
        constants = {name: tensors[name] for name in reads if tensors[name].value is not None}
        inputs = {name: tensors[name] for name in reads if name not in constants}
        formulas = {name for name, tensor in inputs.items() if _has_whole_formula(tensor)}
        holds_sizes = frozenset(formulas | self._holds_sizes)
        names: dict[Size, str] = {}
        declared = tuple(_declared(n, x, n in holds_sizes, names) for n, x in inputs.items())
        plain = {name: _without_symbols(tensor) for name, tensor in inputs.items()}
        rest = replace(
            graph,
            inputs=[TensorInfo(name, x.shape, x.dtype) for name, x in plain.items()],
            outputs=[info for info in graph.outputs if info.name in self._written],
            layers=self.layers,
        )
        typed = {**self._network.tensors, **constants, **plain}
        sequel = Sequel(
            replace(self._network, graph=rest, tensors=typed), holds_sizes, declared, depth
        )
        at_hand = {info.name for info in (*graph.inputs, *graph.outputs)}
        at_hand.update(name for name in formulas if np.dtype(tensors[name].dtype).kind == "i")
        outputs = [info for info in graph.outputs if info.name not in self._written]
        outputs += [info for info in rest.inputs if info.name not in at_hand]
        return replace(graph, outputs=outputs), sequel


def identity(sequel: Sequel) -> Hashable:
    """A value that is equal for sequels that can share their plans."""
    graph, tensors = sequel.network.graph, sequel.network.tensors
    reads = dict.fromkeys(name for layer in graph.layers for name in layer.reads)
    folded = tuple(
        (name, x.shape, x.value.tobytes())
        for name in reads
        if (x := tensors[name]).per_plan and x.value is not None
    )
    return tuple(graph.layers), tuple(graph.inputs), sequel.declared, sequel.holds_sizes, folded


def formulas_for(sequel: Sequel, tensors: Tensors, given: Graph) -> Mapping[str, Any]:
    """The elements of each input of the sequel that no layer makes, as it follows from sizes."""
    at_hand = {info.name for info in (*given.inputs, *given.outputs)}
    return {x.name: tensors[x.name]._formula for x in sequel.declared if x.name not in at_hand}


def _awaited_sizes(layer: Layer, tensors: Tensors) -> list[str]:
    """The layer's operands that hold sizes which are not known yet, if symbols can stand in."""
    operands = filter(None, map(layer.input, _SIZE_OPERANDS.get(layer.qualified_op, ())))
    awaited = [n for n in operands if tensors[n].value is None and tensors[n]._formula is None]
    fits = (
        x.dtype in (np.int32, np.int64) and not is_symbolic(x.dims) and x.size <= _MAX_NUMBERS
        for x in map(tensors.__getitem__, awaited)
    )
    return awaited if all(fits) else []


def _has_whole_formula(tensor: Tensor) -> bool:
    formula = tensor._formula
    return formula is not None and {int, Size}.issuperset(map(type, formula.flat))


def _signed(numbers: Sequence[Any]) -> tuple[int, ...]:
    """Split each number into its positive and its negative part, since no symbol is negative."""
    return tuple([part for n in map(int, numbers) for part in (max(n, 0), min(-min(n, 0), _MOST))])


def _holding(numbers: list[Any], tensor: Tensor) -> Tensor:
    """The tensor with these elements: as a constant, or as a formula if any is symbolic."""
    if not is_symbolic(numbers):
        return Tensor.constant(np.array(numbers, tensor.dtype).reshape(tensor.dims), per_plan=True)
    formula = np.fromiter(numbers, object, len(numbers)).reshape(tensor.dims)
    return Tensor(tensor.shape, tensor.dtype, per_plan=True, _formula=formula)


def _without_symbols(tensor: Tensor) -> Tensor:
    shape = tensor.shape and tuple(n if type(n) is int else None for n in tensor.shape)
    return Tensor(shape, tensor.dtype, onnx_type=tensor.onnx_type)


def _declared(name: str, tensor: Tensor, holds_sizes: bool, names: dict[Size, str]) -> TensorInfo:
    """An input of a sequel. Sizes that were one expression get one name, and a symbol its own."""

    def dim(axis: int, size: Any) -> Dim:
        if type(size) is not Size:
            return size if type(size) is int else None
        symbols = size.symbols
        own = (x for i, x in enumerate(symbols.names) if size.terms == (((i,), 1),))
        return names.get(size) or names.setdefault(size, next(own, axis_name(name, axis)))

    sizes: Any = tensor.shape
    if holds_sizes:
        elements = [None] * tensor.size if tensor._formula is None else tensor._formula.flat
        sizes = [part for x in elements for part in _parts(x)]
    shape = None if sizes is None else tuple(dim(*x) for x in enumerate(sizes))
    return TensorInfo(name, shape, tensor.dtype)


def _parts(element: Any) -> tuple[Any, ...]:
    """The positive and the negative part of a formula's element; None for both if unknown."""
    if type(element) is int:
        return _signed([element])
    return (element, 0) if element is not None and element.low >= 0 else (None, None)
