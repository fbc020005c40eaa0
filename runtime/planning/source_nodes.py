"""Merges layers imported from the same model node, so that the node is timed as one row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ..graph import FUSED_DOMAIN, Graph, Layer, Tensors
from ..passes.assignment import Placement
from ..passes.editor import sources_of


def join_source_nodes(
    graph: Graph, placements: Sequence[Placement], tensors: Tensors
) -> list[Placement]:
    """Make a FusedSteps of consecutive layers of one node, if their backend takes that.

    It has no arithmetic of its own: its parts, which the backend has accepted, run in turn.
    """
    reads = Counter(name for x in placements for name in x.layer.reads)
    reads.update(info.name for info in graph.outputs)
    result: list[Placement] = []
    for (backend, _), grouped in groupby(placements, lambda x: (x.backend, _node(x.layer))):
        run = list(grouped)
        is_plain = len(run) > 1 and all(_is_plain(x.layer, tensors) for x in run)
        if is_plain and backend and backend.takes_fused_layers:
            main = next((x for x in run if x.layer.name == _node(x.layer)), run[0])
            steps = _joined([x.layer for x in run], main.layer, reads)
            if backend.decline(steps, tensors) is None:
                run = [replace(main, layer=steps)]
        result += run
    return result


def _node(layer: Layer) -> str:
    return layer.sources[0] if layer.sources else layer.name


def _is_plain(layer: Layer, tensors: Tensors) -> bool:
    return not layer.captures and all(tensors[name].is_static for name in layer.writes)


def _joined(parts: list[Layer], main: Layer, reads: Counter[str]) -> Layer:
    inner = Counter(name for part in parts for name in part.reads)
    made = dict.fromkeys(name for part in parts for name in part.writes)
    return Layer(
        main.name,
        "FusedSteps",
        tuple(name for name in inner if name not in made),
        tuple(name for name in made if reads[name] > inner[name] or not inner[name]),
        domain=FUSED_DOMAIN,
        version=1,
        sources=sources_of(main, *parts),
        source_op=main.shown_op,
        parts=tuple(parts),
        module=main.module,
    )
