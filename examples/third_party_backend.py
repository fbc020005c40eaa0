"""A complete third-party backend: it compiles chains of elementwise layers into one function.

To offer it to every runtime, name the class in your package's metadata:

    [project.entry-points."layertap.backends"]
    Pointwise = "your_package:Pointwise"

or put this file into the folder given as `CreationOptions(dynamic_backends_path=...)`.
"""

import numpy as np

from layertap.pipe import ProfilingService
from layertap.runtime import Graph, InferenceSession
from layertap.runtime.backends import (
    Backend,
    BackendContext,
    BackendSettings,
    Layer,
    LayerwiseFactory,
    PreCompiledLayer,
    Tensors,
    Workload,
)

FUNCTIONS = {"Add": np.add, "Mul": np.multiply, "Sin": np.sin, "Tanh": np.tanh}


class Pointwise(Backend):
    name = "Pointwise"
    interface_version = (1, 0)
    needs_static_shapes = False
    compiles_subgraphs = True  # without this, the factory would be given one layer at a time

    def __init__(self, settings: BackendSettings | None = None) -> None:
        super().__init__(settings)
        self.context = Context()

    def describe(self) -> str:
        return "elementwise chains on numpy"

    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        if layer.domain or layer.op not in FUNCTIONS:
            return "not an elementwise operator that it knows"
        if any(tensors[name].dtype != np.float32 for name in layer.reads):
            return "only float32 is supported"
        return None

    def compile_subgraph(self, subgraph: Graph) -> Workload:
        def run(*inputs: np.ndarray) -> tuple[np.ndarray, ...]:
            names = (info.name for info in subgraph.inputs)
            values = subgraph.constants | dict(zip(names, inputs, strict=True))
            for layer in subgraph.layers:
                values[layer.outputs[0]] = FUNCTIONS[layer.op](*map(values.get, layer.inputs))
            return tuple(values[info.name] for info in subgraph.outputs)

        return run

    def create_workload_factory(self, network_id: int) -> LayerwiseFactory:
        return Factory()

    def create_context(self) -> BackendContext:
        return self.context

    def register_counters(self, service: ProfilingService) -> None:
        service.register_counter(
            "Pointwise",
            "Networks",
            "The networks that list this backend",
            absolute=True,
            read=lambda: len(self.context.networks),
        )


class Factory(LayerwiseFactory):
    def create_workload(self, layer: Layer, tensors: Tensors) -> Workload:
        assert isinstance(layer, PreCompiledLayer)
        return layer.pre_compiled_object


class Context(BackendContext):
    def __init__(self) -> None:
        self.networks: set[int] = set()

    def after_load_network(self, network_id: int) -> None:
        self.networks.add(network_id)

    def after_unload_network(self, network_id: int) -> None:
        self.networks.discard(network_id)


def main() -> None:
    graph = Graph("wave")
    x = graph.add_input("x", ["batch", 8])
    wave = graph.add_layer("Sin", graph.add_layer("Mul", x, 3.0, name="faster"), name="wave")
    mixed = graph.add_layer("Add", wave, x, name="mixed")
    graph.add_output(graph.add_layer("Softmax", mixed, name="softmax"))

    with InferenceSession(graph, backends=[Pointwise, "CpuRef"]) as session:
        session.run(None, {"x": np.ones((2, 8), np.float32)})
        for row in session.profiler.statistics().layers:
            print(f"{row.backend:10} {row.op:12} {', '.join(row.sources)}")


if __name__ == "__main__":
    main()
