"""Optimises the subgraphs of a control-flow layer, for what is known of their inputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace

import numpy as np

from ...errors import ModelError, UnsupportedOperatorError
from ..graph import Graph, Layer, Tensor, TensorInfo, Tensors
from .optimized import ControlFlowLayer, OptimizedNetwork
from .subgraphs import SUBGRAPHS, subgraph_of

Optimise = Callable[[Graph], OptimizedNetwork]

_MAX_GUESSING_DEPTH = 3
"""A wrong guess optimises a body again, with all the bodies inside it."""


def with_optimised_subgraphs(
    layer: Layer, tensors: Tensors, optimise: Optimise, depth: int
) -> ControlFlowLayer:
    """The layer as the runtime runs it. Raises if no backend can run a layer inside it."""
    subgraphs: list[OptimizedNetwork | ModelError] = []
    for index in range(len(SUBGRAPHS[layer.op])):
        graph = subgraph_of(layer, index)
        try:
            subgraphs.append(_optimised(layer, graph, tensors, optimise, depth))
        except UnsupportedOperatorError:
            raise
        except ModelError as error:  # exporters write branches for ranks that never occur
            subgraphs.append(error.with_traceback(None))
    own = {field.name: getattr(layer, field.name) for field in fields(Layer)}
    return ControlFlowLayer(**own, subgraphs=tuple(subgraphs))


def carried_by(layer: Layer) -> list[tuple[str, int, int]]:
    """The values that pass between iterations: the first value, and the body's input and output."""
    if layer.op == "Loop":
        return [(name, i + 2, i + 1) for i, name in enumerate(layer.inputs[2:])]
    if layer.op == "Scan" and layer.version > 8:
        held = layer.inputs[: -layer.attributes["num_scan_inputs"]]
        return [(name, i, i) for i, name in enumerate(held)]
    return []


def _optimised(
    layer: Layer, graph: Graph, tensors: Tensors, optimise: Optimise, depth: int
) -> OptimizedNetwork:
    """Optimise a subgraph, guessing that its carried values keep the ranks that they start with.

    If its outputs show the guess to be wrong, optimise it again for unknown ranks.
    """
    taken, carried = _taken_by_subgraph(layer, graph, tensors), carried_by(layer)
    if carried and depth < _MAX_GUESSING_DEPTH:
        with suppress(ModelError):
            guessed = optimise(_closed(layer, graph, taken, tensors))
            given = [guessed.tensors[info.name] for info in guessed.graph.outputs]
            if all(taken[i].rank in (None, given[o].rank) for _, i, o in carried):
                return guessed
    for _, slot, _ in carried:
        taken[slot] = replace(taken[slot], shape=None)
    return optimise(_closed(layer, graph, taken, tensors))


def _taken_by_subgraph(layer: Layer, graph: Graph, tensors: Tensors) -> list[Tensor]:
    """What is known of the inputs that a subgraph declares, in its first iteration."""
    has_lengths = layer.op == "Scan" and layer.version < 9
    operands = [tensors[name] for name in layer.inputs[has_lengths:] if name]
    if layer.op == "Loop":
        counters = [Tensor((), np.dtype(np.int64)), Tensor(None, np.dtype(bool))]
        known = counters + [_of_any_size(tensors[name]) for name in layer.inputs[2:]]
    elif layer.op == "Scan" and layer.version > 8:
        held = len(carried_by(layer))
        axes = layer.attributes.get("scan_input_axes") or [0] * len(operands[held:])
        known = [*map(_of_any_size, operands[:held]), *map(_item_of, operands[held:], axes)]
    else:
        known = [] if layer.op == "If" else [Tensor(None, x.dtype) for x in operands]
    if len(known) != len(graph.inputs):
        raise ModelError(f"{graph.name} takes {len(graph.inputs)} inputs, not {len(known)}")
    # The declared type decides whether a value is a tensor: an optional may hold one.
    return [
        Tensor(None, info.dtype, onnx_type=info.onnx_type)
        if info.onnx_type is not None or (info.dtype is not None and tensor.dtype is None)
        else tensor
        for info, tensor in zip(graph.inputs, known, strict=True)
    ]


def _of_any_size(tensor: Tensor) -> Tensor:
    shape = None if tensor.shape is None else (None,) * len(tensor.shape)
    return Tensor(shape, tensor.dtype, onnx_type=tensor.onnx_type)


def _item_of(sequence: Tensor, axis: int) -> Tensor:
    if not (shape := sequence.shape):
        return Tensor(None, sequence.dtype)
    return Tensor(tuple(n for i, n in enumerate(shape) if i != axis % len(shape)), sequence.dtype)


def _closed(layer: Layer, subgraph: Graph, taken: Sequence[Tensor], tensors: Tensors) -> Graph:
    """A copy of a subgraph that has the outer tensors as its own constants and further inputs."""
    graph = subgraph.copy()
    inputs = {info.name: tensor for info, tensor in zip(graph.inputs, taken, strict=True)}
    read = {name for x in graph.layers for name in x.reads} | {x.name for x in graph.outputs}
    for name in filter(read.__contains__, layer.captures):
        if (value := tensors[name].value) is None:
            inputs[name] = tensors[name]
        else:
            graph.constants[name] = value
    graph.inputs = [
        TensorInfo(name, x.shape, x.dtype, onnx_type=x.onnx_type) for name, x in inputs.items()
    ]
    return graph
