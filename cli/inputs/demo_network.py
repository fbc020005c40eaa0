"""The demo's built-in network: a small residual image classifier with seeded weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime import Graph

Feeds = dict[str, NDArray[Any]]

_WIDTHS = (32, 64, 128)
_CLASSES = 100


def classifier(unfrozen: str | None = None) -> tuple[Graph, Feeds]:
    """Build the network and its inputs.

    The weights of the convolution named `unfrozen` become an input, as after a careless export.
    """
    graph, random = Graph("classifier"), np.random.default_rng(0)
    feeds: Feeds = {}

    def random_tensor(*shape: int) -> NDArray[np.float32]:
        return random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)

    def add_input(name: str, value: NDArray[np.float32]) -> str:
        feeds[name] = value
        return graph.add_input(name, value.shape)

    def convolve(name: str, x: str, ins: int, outs: int, stride: int = 1) -> str:
        value = random_tensor(outs, ins, 3, 3)
        weights = add_input(f"{name}.weight", value) if name == unfrozen else value
        window = {"strides": [stride] * 2, "pads": [1] * 4}
        return graph.add_layer("Conv", x, weights, random_tensor(outs), name=name, **window)

    x, ins = add_input("image", random_tensor(1, 3, 96, 96)), 3
    for number, width in enumerate(_WIDTHS, 1):
        block = f"block{number}"
        x = convolve(f"{block}.reduce", x, ins, width, stride=2)
        y = x = graph.add_layer("Relu", x, name=f"{block}.relu0")
        y = graph.add_layer(
            "Relu", convolve(f"{block}.conv1", y, width, width), name=f"{block}.relu1"
        )
        y = graph.add_layer(
            "Add", convolve(f"{block}.conv2", y, width, width), x, name=f"{block}.add"
        )
        x, ins = graph.add_layer("Relu", y, name=f"{block}.relu2"), width
    x = graph.add_layer(
        "Flatten", graph.add_layer("GlobalAveragePool", x, name="pool"), name="flatten"
    )
    x = graph.add_layer("Gemm", x, random_tensor(_CLASSES, ins), name="dense", transB=1)
    graph.add_output(graph.add_layer("Softmax", x, name="softmax"))
    return graph, feeds
