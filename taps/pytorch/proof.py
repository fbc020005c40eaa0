"""Shows that the tap sees a model's modules, and changes nothing that Dynamo does."""

from types import ModuleType
from typing import Any

import torch
from torch import nn

from ...pipe import ProfilingOptions
from ...pipe.statistics import Statistics
from ..injection.proofs import require
from ..recording.tap_service import tap_service
from .tap import Tap


class _Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.dense, self.act = nn.Linear(4, 4), nn.Tanh()
        self.act.register_forward_hook(lambda *_: None)  # so Dynamo must trace its `__call__`

    def forward(self, x: torch.Tensor) -> Any:
        return self.act(self.dense(x))


def _compiled_graphs(model: nn.Module, x: torch.Tensor) -> list[list[str]]:
    """The operations of each graph that compiling the model gives."""
    graphs = []

    def backend(graph: Any, _: object) -> Any:
        graphs.append([node.op for node in graph.graph.nodes])
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    require(all(torch.equal(compiled(x), model(x)) for _ in range(2)), "compiling changed a result")
    return graphs


def prove(_: ModuleType) -> None:
    """Raise unless a sampled call has the same result and its modules, and compiles the same."""
    torch.set_num_threads(1)
    model, x = _Model(), torch.linspace(-1, 1, 8).reshape(2, 4)
    expected, graphs = model(x), _compiled_graphs(model, x)
    statistics = Statistics()
    service = tap_service.start(ProfilingOptions(sinks=[statistics]), 1)
    Tap(None).install()
    require(torch.equal(model(x), expected), "timing changed a result")
    service.flush()
    found = [layer.name for network in statistics.networks() for layer in network.layers]
    require(found == ["_Model", "dense", "act"], "a sample does not list the model's modules")
    require(_compiled_graphs(model, x) == graphs, "the tap changes what torch.compile does")
