"""`optimize`: runs the graph passes in order, then assigns the layers to backends."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import ModelError, one_line
from ..backends.control_flow import RUNTIME
from ..device_spec import BackendChoice, DeviceSpec
from ..fork_barrier import delaying_forks
from ..graph import Graph, TensorInfo, Tensors
from ..graph.shape_inference import BAD_OPERAND_ERRORS
from ..stopwatch import Stopwatch, timed
from .activations import recognise_activations
from .assignment import BackendPreference, Placement, require_backends
from .attention import recognise_attention
from .batch_norm import fold_batch_norms
from .canonicalise import Names, canonicalise_graph, fold_remaining
from .classical import weights_in_attributes
from .control_flow import with_optimised_subgraphs
from .decoders import (
    fuse_cache_updates,
    recognise_gates,
    recognise_rms_norms,
    recognise_rotary_embeddings,
)
from .editor import Editor
from .epilogues import fuse_convolutions, fuse_products, share_projections
from .folding import is_foldable, reads_only_shape
from .grouped_attention import group_attention
from .layer_norm import recognise_layer_norms
from .layout import absorb_padding, merge_transposes, remove_identities, unflatten_transposes
from .omitted import omitted_nodes
from .optimized import ControlFlowLayer, OptimizedNetwork, subgraphs_in
from .partition import partition
from .quantised import fuse_quantised
from .softmax import recognise_softmaxes
from .subgraphs import SUBGRAPHS, is_control_flow, with_unique_names

__all__ = ["PASSES", "OptimizedNetwork", "optimize"]

PASSES: tuple[Callable[[Editor], None], ...] = (
    remove_identities,
    recognise_layer_norms,
    recognise_softmaxes,
    recognise_rms_norms,
    recognise_rotary_embeddings,
    unflatten_transposes,
    merge_transposes,
    recognise_activations,
    recognise_attention,
    group_attention,
    fuse_cache_updates,
    recognise_gates,
    fuse_quantised,
    fold_remaining,
    absorb_padding,
    fold_batch_norms,
    fuse_convolutions,
    fuse_products,
    share_projections,
)


@delaying_forks()
def optimize(
    graph: Graph,
    backends: Sequence[BackendChoice] | None = None,
    device_spec: DeviceSpec | None = None,
) -> OptimizedNetwork:
    """Fold, fuse and assign the layers to `backends`, an order of preference.

    `graph` is left as it is. Raises ModelError for one that cannot run.
    """
    if not isinstance(graph, Graph):
        raise ModelError(f"a Graph is needed, not {type(graph).__name__}; `load_model` makes one")
    with Stopwatch(graph._preparation) as watch:
        preference = BackendPreference((device_spec or DeviceSpec())._choose(backends))
        with timed("optimising"):
            scope = graph.copy()
            scope.layers = [
                with_unique_names(x, scope) if is_control_flow(x) else x for x in graph.layers
            ]
            scope._unique_name("")  # reserves every name, those that will be folded away too
            optimized = _optimize(preference, Names(scope._taken, {}), 0, scope)
            weights_hash = _weights_hash(graph)
        return replace(optimized, weights_hash=weights_hash, _preparation=watch.read())


def _optimize(
    preference: BackendPreference, names: Names, depth: int, graph: Graph
) -> OptimizedNetwork:
    """Optimise a network's graph, or a subgraph that lies `depth` levels inside it."""
    try:
        editor = canonicalise_graph(graph, preference, names)
        _rewrite(editor)
        result, tensors = editor.finish(), editor.tensors
        inner = partial(_optimize, preference, names, depth + 1)
        result.layers = [
            with_optimised_subgraphs(x, tensors, inner, depth)
            if is_control_flow(x) and not preference.is_preferred(x, tensors)
            else x
            for x in result.layers
        ]
        placements = partition(result, _assign(result, tensors, preference), tensors)
    except ModelError as error:
        raise type(error)(f"{graph.name}: {error}") from error
    result.layers = [x.layer for x in placements]
    result.outputs = [_completed(info, tensors) for info in result.outputs]
    assignment = {x.layer: x.backend.name for x in placements if x.backend}
    fallbacks = {x.layer: x.fallbacks for x in placements if x.fallbacks}
    for subgraph in subgraphs_in(result):  # a plan may put a branch's layers among these
        assignment.update(subgraph.assignment)
        fallbacks.update(subgraph.fallbacks)
        tensors.update({n: x for n, x in subgraph.tensors.items() if n not in tensors})
    return OptimizedNetwork(
        result,
        tuple(backend.name for backend, _ in preference.backends),
        assignment,
        fallbacks,
        tensors,
        weights_hash="",
        _omitted=omitted_nodes(graph, (x.layer for x in placements if x.backend)),
    )


def _rewrite(editor: Editor) -> None:
    """Run every pass, and report invalid operands as a ModelError.

    After an operator of unknown types, a pass may be the first to see a layer's operands.
    """
    try:
        with np.errstate(all="ignore"):  # a weight may overflow here, as it would in a run
            for rewrite in PASSES:
                rewrite(editor)
    except BAD_OPERAND_ERRORS as error:
        raise ModelError(f"a layer has operands that make no sense: {one_line(error)}") from error


def _assign(graph: Graph, tensors: Tensors, preference: BackendPreference) -> list[Placement]:
    """Place each layer on a backend. Shape arithmetic gets none, since each plan folds it."""
    known, placements, running = set(graph.constants), [], []
    for layer in graph.layers:
        follows_shapes = not known.isdisjoint(layer.reads) and known.issuperset(layer.reads)
        if reads_only_shape(layer) or (
            follows_shapes and is_foldable(layer) and not graph.constants.keys() >= {*layer.reads}
        ):
            known.update(layer.writes)
            placements.append(Placement(layer, None, ()))
        elif isinstance(layer, ControlFlowLayer):
            placements.append(Placement(layer, RUNTIME, ()))
        else:
            running += (assigned := preference.assign(layer, tensors))
            placements += assigned
    require_backends(running)
    return placements


def _completed(info: TensorInfo, tensors: Tensors) -> TensorInfo:
    """An output with its inferred type and fixed sizes, and the model's symbols for the rest."""
    tensor = tensors[info.name]
    shape = info.shape
    if tensor.shape is not None:
        stated = shape if shape and len(shape) == len(tensor.shape) else [None] * len(tensor.shape)
        shape = tuple(
            size if isinstance(size, int) else claim if isinstance(claim, str) else None
            for size, claim in zip(tensor.shape, stated, strict=True)
        )
    return replace(info, shape=shape, dtype=info.dtype if tensor.dtype is None else tensor.dtype)


def _weights_hash(graph: Graph) -> str:
    """Hash the weights as imported, so that the hash does not depend on the backends."""
    digest = hashlib.sha256()
    for value in (*graph.constants.values(), *weights_in_attributes(graph)):
        if value.dtype.kind == "O":
            digest.update(repr(value.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    for layer in filter(is_control_flow, graph.layers):
        for inner in map(layer.attributes.get, SUBGRAPHS[layer.op]):
            digest.update(inner.SerializeToString(deterministic=True) if inner else b"")
    return digest.hexdigest()[:16]
