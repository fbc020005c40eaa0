"""The rows of a page: each layer on each backend that ran it, then the parts outside layers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ....analysis.groups import folded_paths, free_views
from ....analysis.history.setups import Row
from ....pipe.model import Column
from ....pipe.statistics import LayerStatistics, NetworkStatistics
from ....pipe.statistics.attribution import OVERHEAD_PARTS
from ....pipe.statistics.summary import outside_layers

_PARTS = (*OVERHEAD_PARTS, "not timed")
_FIGURES = ("total_ns", "count", "p50_ns", "p99_ns", "flops", "bytes")


class Rows:
    """Gives every row its place in the page's matrices and lists."""

    def __init__(self, layers: Iterable[Row | LayerStatistics]) -> None:
        self._layers = {(layer.name, layer.backend): layer for layer in layers}
        self._places = {key: place for place, key in enumerate(self._layers)}

    def __len__(self) -> int:
        return len(self._layers) + len(_PARTS)

    def places(self, layers: Iterable[Row | LayerStatistics]) -> Column:
        return np.array([self._places[layer.name, layer.backend] for layer in layers], np.int64)

    def place_of_part(self, part: str) -> int:
        return len(self._layers) + _PARTS.index(part)

    def to_json(self, totals_ns: Sequence[float | None]) -> list[dict[str, Any]]:
        """Describe the rows. Their `totals_ns` tell which are views that cost nothing."""
        layers: list[dict[str, Any]] = [
            {
                "name": layer.name,
                "op": layer.op,
                "backend": layer.backend,
                "module": layer.module,
                "parent": layer.parent,
                "sources": [node for node in layer.sources if node != layer.name],
                "fallbacks": [f"{f.backend} declined it: {f.reason}" for f in layer.fallbacks],
                "total_ns": total_ns,
            }
            for layer, total_ns in zip(self._layers.values(), totals_ns, strict=False)
        ]
        folded = {module: ".".join(path) for module, path in folded_paths(layers).items()}
        free = free_views(layers)
        described = (
            layer | {"block": folded.get(layer["module"]), "free": id(layer) in free}
            for layer in layers
        )
        return [
            *({k: v for k, v in row.items() if v and k != "total_ns"} for row in described),
            *({"name": f"({part})", "part": True} for part in _PARTS),
        ]

    def exact_figures(self, network: NetworkStatistics) -> dict[str, Any]:
        """Return a network's exact figures, with a list of each over the rows."""
        columns: Mapping[str, list[int | None]] = {name: [None] * len(self) for name in _FIGURES}
        for place, layer in zip(self.places(network.layers).tolist(), network.layers, strict=True):
            for name, column in columns.items():
                column[place] = getattr(layer, name)
        whole = {
            name: getattr(network, name)
            for name in ("inferences", "failures", "total_ns", "p50_ns", "p99_ns", "remainder_ns")
        }
        layers = [{"total_ns": layer.total_ns} for layer in network.layers]
        parts = outside_layers(whole | {"overhead_ns": network.overhead_ns, "layers": layers})
        for part, total_ns in parts.items():
            columns["total_ns"][self.place_of_part(part)] = total_ns
        facts = {name: fact.value for name, fact in network.facts.items()}
        return whole | {"rows": columns, "facts": facts}
