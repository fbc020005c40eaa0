"""`Editor`: rewrites a graph while keeping each tensor's producer and readers up to date."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ...errors import ModelError
from ...pipe.module_paths import common_module, merged_module
from ..graph import FUSED_DOMAIN, Graph, Layer, Tensor, Tensors
from ..graph.shape_inference import infer
from ..limits import SPARE_BYTES
from .folding import FoldBudget

Preferred = Callable[[Layer, Tensors], bool]
"""Tells whether the first available backend takes a layer as it is."""


class Editor:
    """The editing operations that passes use. `finish` writes the result back to `graph`."""

    def __init__(
        self, graph: Graph, tensors: dict[str, Tensor], budget: FoldBudget, is_preferred: Preferred
    ) -> None:
        self.is_preferred = is_preferred
        self.graph, self.tensors, self.budget = graph, tensors, budget
        self.outputs = {info.name for info in graph.outputs}
        held = sum(x.nbytes for x in tensors.values() if x.value is not None)
        self._bytes_left = SPARE_BYTES + 4 * held
        self._transposes: dict[str, str] = {}
        self._places: dict[Layer, tuple[int, ...]] = {}
        self._producers: dict[str, Layer] = {}
        self._readers: dict[str, dict[Layer, None]] = defaultdict(dict)
        for index, layer in enumerate(graph.layers):
            self._insert(layer, (index,))

    def layers(self, *ops: str) -> Iterator[Layer]:
        """The layers (of `ops`) in running order, less those that edits remove meanwhile."""
        chosen = [x for x in self._places if not ops or is_op(x, *ops)]
        return (x for x in sorted(chosen, key=self._places.__getitem__) if x in self._places)

    def producer(self, tensor: str) -> Layer | None:
        return self._producers.get(tensor)

    def readers(self, tensor: str) -> list[Layer]:
        return list(self._readers[tensor])

    def sole_reader(self, tensor: str) -> Layer | None:
        """The tensor's only reader; None if it has another number, or is a network output."""
        readers = self._readers[tensor]
        return next(iter(readers)) if len(readers) == 1 and tensor not in self.outputs else None

    def constant(self, tensor: str) -> NDArray[Any] | None:
        return self.tensors[tensor].value if tensor else None

    def scalar(self, tensor: str) -> float | None:
        """The value of a constant that is one floating-point number."""
        value = self.constant(tensor)
        if value is None or value.size != 1 or value.dtype.kind != "f":
            return None
        return float(value.item())

    def has_room(self, nbytes: int) -> bool:
        """Whether an optional rewrite may add such a constant, leaving room for required ones."""
        return self._bytes_left - nbytes > SPARE_BYTES // 2

    def add_constant(self, value: NDArray[Any], name: str) -> str:
        """Add a constant and return its name.

        Its bytes count against a budget, since any number of layers may each copy one weight.
        """
        self._bytes_left -= value.nbytes
        if self._bytes_left < 0:
            raise ModelError("its layers need many times more constants than it has")
        return self._store(value, name)

    def transposed(self, weights: str, value: NDArray[Any]) -> str:
        """The name of a matrix's transpose. All its users share one, so it is packed only once."""
        if self._transposes.get(weights) not in self.tensors:
            self._transposes[weights] = self._store(value.T, f"{weights}.T")
        return self._transposes[weights]

    def is_closed(self, layers: Iterable[Layer], *results: str) -> bool:
        """Whether only `layers` read the tensors that they write, apart from `results`."""
        group = set(layers)
        inner = (name for layer in group for name in layer.writes if name not in results)
        return all(n not in self.outputs and group.issuperset(self._readers[n]) for n in inner)

    def in_order(self, layers: Iterable[Layer]) -> list[Layer]:
        return sorted(set(layers), key=self._places.__getitem__)

    def replace(self, old: Iterable[Layer], new: Sequence[Layer], *, early: bool = False) -> None:
        """Put `new` where the last of `old` stood or, if `early`, the first."""
        places = [self._remove(layer) for layer in set(old)]
        place = min(places) if early else max(places)
        for index, layer in enumerate(new):
            self._insert(layer, place if len(new) == 1 else (*place, index))
            self._type(layer)

    def fuse(
        self,
        layers: Iterable[Layer],
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, Any] | None = None,
        *,
        main: Layer,
        shown_op: str | None = None,
        early: bool = False,
        peers: bool = False,
    ) -> Layer:
        """Replace `layers` by one fused layer, which takes the name and module of `main`.

        If they are `peers`, with equal shares of the work, its module is named for them all.
        """
        group = self.in_order(layers)
        modules = [layer.module for layer in group]
        fused = Layer(
            main.name,
            op,
            tuple(inputs),
            tuple(outputs),
            attributes or {},
            FUSED_DOMAIN,
            version=1,
            sources=sources_of(main, *group),
            source_op=shown_op or main.shown_op,
            parts=tuple(part for layer in group for part in layer.parts or (layer,)),
            module=merged_module(modules) if peers else main.module or common_module(modules),
        )
        self.replace(group, [fused], early=early)
        return fused

    def bypass(self, layer: Layer) -> None:
        """Remove a no-op layer, unless the names of its input and output must both be kept."""
        source, result = layer.inputs[0], layer.outputs[0]
        maker = self.producer(source)
        if not self._is_pinned(result):
            self._remove(layer)
            self._rename(result, source, self.readers(result))
        elif maker is not None and not self._is_pinned(source):
            self._remove(layer)
            self._rename(source, result, [maker, *self.readers(source)])

    def prune(self) -> None:
        """Drop the layers and constants that no output needs."""
        for layer in list(self.layers())[::-1]:
            if not any(name in self.outputs or self._readers[name] for name in layer.writes):
                self._remove(layer)
        needed = {*self.outputs, *(info.name for info in self.graph.inputs)}
        needed.update(mentioned(self._places))
        for name in self.tensors.keys() - needed:
            del self.tensors[name]
        self.graph.constants = {n: t.value for n, t in self.tensors.items() if t.value is not None}

    def finish(self) -> Graph:
        """Prune the graph, store its layers in running order, and return it."""
        self.prune()
        self.graph.layers = list(self.layers())
        return self.graph

    def _store(self, value: NDArray[Any], name: str) -> str:
        name = self.graph._unique_name(name)
        self.tensors[name] = Tensor.constant(value)
        return name

    def _is_pinned(self, tensor: str) -> bool:
        """Whether a tensor must keep its name: it is an output, or a subgraph captures it."""
        return tensor in self.outputs or any(tensor in x.captures for x in self._readers[tensor])

    def _rename(self, old: str, new: str, layers: list[Layer]) -> None:
        for layer in dict.fromkeys(layers):
            self._insert(_renamed(layer, old, new), self._remove(layer))

    def _type(self, layer: Layer) -> None:
        """Infer the outputs of a new layer, or of its parts."""
        for part in layer.parts:
            self._type(part)
        if not layer.parts and not all(name in self.tensors for name in layer.writes):
            self.tensors.update(infer(layer, self.tensors))

    def _insert(self, layer: Layer, place: tuple[int, ...]) -> None:
        self._places[layer] = place
        self._producers.update(dict.fromkeys(layer.writes, layer))
        for name in layer.reads:
            self._readers[name][layer] = None

    def _remove(self, layer: Layer) -> tuple[int, ...]:
        for name in layer.writes:
            del self._producers[name]
        for name in layer.reads:
            self._readers[name].pop(layer, None)
        return self._places.pop(layer)


def is_op(layer: Layer | None, *ops: str) -> bool:
    """Whether a layer is one of these standard or fused operators, not a custom one so named."""
    return layer is not None and layer.op in ops and layer.domain in ("", FUSED_DOMAIN)


def other_operand(layer: Layer, operand: str) -> str:
    """The input of a layer of two inputs that is not `operand`, unless both are."""
    first, second = layer.inputs
    return second if first == operand else first


def sources_of(*layers: Layer) -> tuple[str, ...]:
    """All the source nodes of the layers, each once."""
    return tuple(dict.fromkeys(source for layer in layers for source in layer.sources))


def mentioned(layers: Iterable[Layer]) -> Iterator[str]:
    """Every tensor that the layers, or their parts, read or write."""
    for layer in layers:
        yield from (*layer.reads, *layer.writes, *mentioned(layer.parts))


def _renamed(layer: Layer, old: str, new: str) -> Layer:
    return layer.clone(
        inputs=tuple(new if name == old else name for name in layer.inputs),
        outputs=tuple(new if name == old else name for name in layer.outputs),
        parts=tuple(_renamed(part, old, new) for part in layer.parts),
    )
