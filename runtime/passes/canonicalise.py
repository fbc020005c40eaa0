"""The first pass: validates a graph, upgrades its operators, infers shapes and folds constants."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...errors import ModelError
from ..graph import Graph, Layer, Tensor
from ..graph.graph import reserve_name
from ..graph.opsets import upgrade_opset
from ..graph.shape_inference import check_size
from ..limits import MAX_LAYERS
from .assignment import BackendPreference
from .classical import expand_classical
from .contrib import expand_contrib, is_contrib
from .editor import Editor, Preferred, is_op
from .folding import FoldBudget, can_fold, fold
from .functions import expand_function
from .half_precision import Widener, needs_widening
from .quantised import expand_qlinear
from .subgraphs import subgraph_of
from .symbolic import SymbolicSizes


class Names(NamedTuple):
    """The names that are taken, in all the graphs of one network."""

    tensors: dict[str, int]
    layers: dict[str, int]


def canonicalise_graph(original: Graph, preference: BackendPreference, names: Names) -> Editor:
    """Canonicalise a copy of the graph, and return an editor on it.

    DequantizeLinear of a constant stays unfolded, for the quantised passes to find.
    """
    graph, is_preferred = original.copy(), preference.is_preferred
    graph._taken = names.tensors
    if not graph.outputs:
        raise ModelError("it has no outputs")
    if len(graph.layers) > MAX_LAYERS:
        raise ModelError(f"it has more layers than the limit, {MAX_LAYERS:,}")
    tensors = {name: Tensor.constant(value) for name, value in graph.constants.items()}
    symbols = SymbolicSizes(tensors)
    for info in graph.inputs:
        if info.name in tensors:
            raise ModelError(f"its input {info.name!r} already has a value")
        tensors[info.name] = Tensor(info.shape, info.dtype, onnx_type=info.onnx_type)
        check_size(info.name, tensors[info.name])
        symbols.name_unknown_sizes(info.name, forget=True)
    kept, budget = [], FoldBudget.for_weights(graph.constants.values())
    widener = Widener(graph, tensors) if needs_widening(original, is_preferred) else None
    for source in _with_branches_inlined(original.layers, tensors, budget):
        for layer in _canonical_layers(source, graph, tensors, widener, is_preferred):
            tensors.update(preference.infer(layer, tensors))
            if not is_op(layer, "DequantizeLinear") and _fold_into(tensors, layer, budget):
                continue
            if (value := symbols.refine(layer)) is not None:
                tensors[layer.outputs[0]] = Tensor.constant(value)
                continue
            name = reserve_name(names.layers, layer.name or layer.op)
            layer = symbols.deduplicate(layer)
            kept.append(layer if name == layer.name else _renamed(layer, name))
    if missing := [info.name for info in graph.outputs if info.name not in tensors]:
        raise ModelError(f"nothing makes its output {missing[0]!r}")
    graph.layers = kept
    editor = Editor(graph, tensors, budget, is_preferred)
    editor.prune()
    return editor


def _with_branches_inlined(
    layers: Iterable[Layer], tensors: dict[str, Tensor], budget: FoldBudget
) -> Iterator[Layer]:
    """Yield the layers, but for an If with a constant condition those of its branch.

    It is lazy, since a condition is known only once the layers before it have been folded.
    """
    for layer in layers:
        _check_connections(layer, tensors)
        condition = tensors[layer.input(0)].value if is_op(layer, "If") and layer.input(0) else None
        if condition is None or condition.size != 1 or condition.dtype != bool:
            yield layer
            continue
        branch = subgraph_of(layer, not condition.item())
        tensors.update((name, Tensor.constant(x)) for name, x in branch.constants.items())
        budget.bytes += sum(x.nbytes for x in branch.constants.values())
        yield from _with_branches_inlined(branch.layers, tensors, budget)


def _canonical_layers(
    layer: Layer,
    graph: Graph,
    tensors: dict[str, Tensor],
    widener: Widener | None,
    is_preferred: Preferred,
) -> Iterator[Layer]:
    """Yield the layer's canonical form: in the graph's opset, in float32, and expanded.

    It is lazy, since each layer may need the types of those before it.
    """
    expand = expand_classical if layer.domain == "ai.onnx.ml" else expand_qlinear
    for step in expand(layer, graph, tensors):
        for upgraded in upgrade_opset(step, graph, tensors):
            if is_contrib(upgraded) and is_preferred(upgraded, tensors):
                yield upgraded
                continue
            for wide in widener.rewrite(upgraded) if widener else [upgraded]:
                expand = expand_contrib if is_contrib(wide) else expand_function
                for part in expand(wide, graph, tensors):
                    yield from [part] if part is wide else upgrade_opset(part, graph, tensors)


def fold_remaining(editor: Editor) -> None:
    """Fold the layers that earlier passes have left with only constant inputs."""
    for layer in editor.layers():
        if _fold_into(editor.tensors, layer, editor.budget):
            editor.replace([layer], [])
    editor.prune()


def _fold_into(tensors: dict[str, Tensor], layer: Layer, budget: FoldBudget) -> bool:
    folded = fold(layer, tensors, budget) if can_fold(layer, tensors) else None
    tensors.update(folded or {})
    return folded is not None


def _renamed(layer: Layer, name: str) -> Layer:
    """Rename a layer whose name is taken, and its source too, so that rows can be told apart."""
    sources = (name,) if layer.sources == (layer.name,) else layer.sources
    return layer.clone(name=name, sources=sources)


def _check_connections(layer: Layer, tensors: dict[str, Tensor]) -> None:
    for name in layer.reads:
        if name not in tensors:
            raise ModelError(f"{layer!r} reads {name!r}, which nothing before it makes")
    for name in layer.writes:
        if name in tensors or layer.writes.count(name) > 1:
            raise ModelError(f"{layer!r} writes {name!r}, which already has a value")
