"""`OptimizedNetwork`, the result of `optimize`, and the control-flow layers inside it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...errors import ModelError
from ...pipe.model import Fallback, Preparation
from ..graph import Graph, Layer, Tensors


@dataclass(frozen=True, eq=False, repr=False)
class OptimizedNetwork:
    """A graph that is ready to load, any number of times and into any runtime."""

    graph: Graph
    backends: tuple[str, ...]
    """The order of preference."""
    assignment: Mapping[Layer, str]
    """Each layer's backend, which may still decline it for some shapes. Shape arithmetic has
    none: it is worked out once for each set of input shapes.
    The layers of subgraphs are included."""
    fallbacks: Mapping[Layer, tuple[Fallback, ...]]
    tensors: Tensors
    weights_hash: str
    _preparation: Preparation | None = None
    """The time that importing and optimising it took."""
    _omitted: tuple[tuple[str, str], ...] = ()
    """The nodes that no backend runs, each with the reason."""

    def __repr__(self) -> str:
        return f"<OptimizedNetwork {self.graph.name!r} for {', '.join(self.backends)}>"


@dataclass(frozen=True, eq=False, repr=False)
class ControlFlowLayer(Layer):
    """An If, Loop, Scan or SequenceMap that the runtime runs itself, with a plan for each subgraph.

    A subgraph's inputs are those that it declares, and then the outer tensors that it reads.
    """

    subgraphs: tuple[OptimizedNetwork | ModelError, ...] = ()
    """One that is faulty stands as its error, which is raised only if it has to run."""


def subgraphs_in(graph: Graph) -> Iterator[OptimizedNetwork]:
    """The subgraphs of a graph's own layers, without those that are faulty."""
    for layer in graph.layers:
        if isinstance(layer, ControlFlowLayer):
            yield from (x for x in layer.subgraphs if isinstance(x, OptimizedNetwork))


def networks_in(network: OptimizedNetwork) -> Iterator[OptimizedNetwork]:
    """The network, and its subgraphs at every depth."""
    yield network
    for subgraph in subgraphs_in(network.graph):
        yield from networks_in(subgraph)
