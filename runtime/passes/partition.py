"""Orders layers so that each backend gets long runs, and makes PreCompiled layers of such runs.

A run is contiguous in an order in which the network can run, so merging it never makes a cycle.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ...errors import BackendError, LayertapError, one_line
from ...pipe.module_paths import common_module
from ..backends import Backend
from ..graph import Graph, Layer, PreCompiledLayer, TensorInfo, Tensors
from ..stopwatch import timed
from .assignment import Placement
from .editor import mentioned, sources_of

_MAX_FALLBACKS = 8


def runs_of(placements: Sequence[Placement]) -> list[list[Placement]]:
    """Reorder the layers topologically into runs, staying with one backend as long as possible.

    Shape arithmetic, which has no backend, joins the current run.
    """
    producer = {name: i for i, x in enumerate(placements) for name in x.layer.writes}
    waiting = [{producer[n] for n in x.layer.reads if n in producer} for x in placements]
    followers: dict[int, list[int]] = defaultdict(list)
    ready: dict[Backend | None, list[int]] = defaultdict(list)
    for i, earlier in enumerate(waiting):
        for j in earlier:
            followers[j].append(i)
        if not earlier:
            ready[placements[i].backend].append(i)
    runs: list[list[Placement]] = []
    while heads := [queue[0] for queue in ready.values() if queue]:
        current, run = None if ready[None] else placements[min(heads)].backend, []
        while queue := ready[None] or ready[current]:
            done = heapq.heappop(queue)
            run.append(placements[done])
            for i in followers[done]:
                waiting[i].remove(done)
                if not waiting[i]:
                    heapq.heappush(ready[placements[i].backend], i)
        runs.append(run)
    return runs


def _accepted(run: list[Placement], tensors: Tensors) -> Iterator[list[Placement]]:
    """Cut a compiling backend's run at any shape arithmetic that the backend declines."""
    backend = run[0].backend
    if backend is None or not backend.compiles_subgraphs:
        yield run
        return
    part: list[Placement] = []
    for placement in run:
        if placement.backend or (part and backend.decline(placement.layer, tensors) is None):
            part.append(placement)
        else:
            yield from filter(None, (part, [placement]))
            part = []
    yield from filter(None, [part])


def partition(graph: Graph, placements: Sequence[Placement], tensors: Tensors) -> list[Placement]:
    """Reorder the placements into runs. A compiling backend's run becomes a PreCompiled layer."""
    reads = Counter(name for x in placements for name in x.layer.reads)
    reads.update(info.name for info in graph.outputs)
    result = []
    for run in (part for whole in runs_of(placements) for part in _accepted(whole, tensors)):
        backend = run[0].backend
        if backend is None or not backend.compiles_subgraphs:
            result += run
            continue
        layers = [x.layer for x in run]
        inner = Counter(name for layer in layers for name in layer.reads)
        outputs = [name for layer in layers for name in layer.writes if reads[name] > inner[name]]
        fallbacks = tuple(dict.fromkeys(why for x in run for why in x.fallbacks))
        layer = pre_compile(backend, layers, outputs, tensors, graph.opset)
        result.append(Placement(layer, backend, fallbacks[:_MAX_FALLBACKS]))
    return result


def pre_compile(
    backend: Backend, layers: Sequence[Layer], outputs: Sequence[str], tensors: Tensors, opset: int
) -> PreCompiledLayer:
    """Have the backend compile `layers`, and wrap the result in a PreCompiled layer."""
    made = {name for layer in layers for name in layer.writes}
    values = {name: tensors[name].value for name in mentioned(layers) if name not in made}
    constants = {name: value for name, value in values.items() if value is not None}
    read = (name for layer in layers for name in layer.reads)
    inputs = tuple(dict.fromkeys(n for n in read if n not in made and n not in constants))

    def described(name: str) -> TensorInfo:
        tensor = tensors[name]
        return TensorInfo(name, tensor.shape, tensor.dtype, onnx_type=tensor.onnx_type)

    ends = list(map(described, inputs)), list(map(described, outputs))
    try:
        with timed("compiling"):
            compiled = backend.compile_subgraph(
                Graph(layers[0].name, *ends, list(layers), constants, opset)
            )
    except LayertapError:
        raise
    except Exception as error:
        raise BackendError(
            f"{backend.name} could not compile the subgraph at {layers[0]!r}: {one_line(error)}"
        ) from error
    return PreCompiledLayer(
        layers[0].name,
        "PreCompiled",
        inputs,
        tuple(outputs),
        domain=backend.name,
        version=1,
        sources=sources_of(*layers),
        parts=tuple(layers),
        module=common_module(layer.module for layer in layers),
        backend=backend.name,
        pre_compiled_object=compiled,
    )
