"""`optimize`: runs the graph passes in order, then assigns the layers to backends."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...errors import ModelError, one_line
from ...pipe.model import Fallback, Preparation
from ..device_spec import BackendChoice, DeviceSpec
from ..fork_barrier import delaying_forks
from ..graph import Graph, Layer, TensorInfo, Tensors
from ..graph.shape_inference import BAD_OPERAND_ERRORS
from ..stopwatch import Stopwatch, timed
from .activations import recognise_activations
from .assignment import BackendPreference, Placement, require_backends
from .attention import recognise_attention
from .batch_norm import fold_batch_norms
from .canonicalise import canonicalise_graph, fold_remaining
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
from .partition import partition
from .quantised import fuse_quantised

PASSES: tuple[Callable[[Editor], None], ...] = (
    remove_identities,
    recognise_layer_norms,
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


@dataclass(frozen=True, eq=False, repr=False)
class OptimizedNetwork:
    """A graph that is ready to load, any number of times and into any runtime."""

    graph: Graph
    backends: tuple[str, ...]
    """The order of preference."""
    assignment: Mapping[Layer, str]
    """Each layer's backend, which may still decline it for some shapes. Shape arithmetic has
    none: it is worked out once for each set of input shapes."""
    fallbacks: Mapping[Layer, tuple[Fallback, ...]]
    tensors: Tensors
    weights_hash: str
    _preparation: Preparation | None = None
    """The time that importing and optimising it took."""
    _omitted: tuple[tuple[str, str], ...] = ()
    """The nodes that no backend runs, each with the reason."""

    def __repr__(self) -> str:
        return f"<OptimizedNetwork {self.graph.name!r} for {', '.join(self.backends)}>"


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
        return replace(_optimize(graph, preference), _preparation=watch.read())


@timed("optimising")
def _optimize(graph: Graph, preference: BackendPreference) -> OptimizedNetwork:
    try:
        editor = canonicalise_graph(graph, preference.is_preferred)
        _rewrite(editor)
        result, tensors = editor.finish(), editor.tensors
        placements = partition(result, _assign(result, tensors, preference), tensors)
    except ModelError as error:
        raise type(error)(f"{graph.name}: {error}") from error
    result.layers = [x.layer for x in placements]
    result.outputs = [_completed(info, tensors) for info in result.outputs]
    return OptimizedNetwork(
        result,
        tuple(backend.name for backend, _ in preference.backends),
        {x.layer: x.backend.name for x in placements if x.backend},
        {x.layer: x.fallbacks for x in placements if x.fallbacks},
        tensors,
        _weights_hash(graph),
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
    for value in graph.constants.values():
        if value.dtype.kind == "O":
            digest.update(repr(value.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
