"""A load warns, once, when much of the work falls to CpuRef."""

import numpy as np
import pytest

from layertap.runtime import Graph, InferenceSession


def network(dtype, width=128, tail=None):
    graph = Graph("dense")
    x = graph.add_input("x", ["batch", "length", 128], dtype)
    y = graph.add_layer("Tanh", graph.add_layer("MatMul", x, np.ones((128, width), dtype)))
    graph.add_output(graph.add_layer(tail, y) if tail else y)
    return graph


def warnings_of(caplog, graph, backends=None):
    with InferenceSession(graph, backends=backends, threads=1) as session:
        for length in (1, 2):
            session.run(None, {"x": np.ones((1, length, 128), graph.inputs[0].dtype)})
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_one_warning_names_the_operators_the_reason_and_the_remedy(caplog):
    (message,) = warnings_of(caplog, network(np.float64))
    for part in ("dense: ", "100% of the work", "MatMul", "Tanh", "float64", "OnnxRuntime before"):
        assert part in message


@pytest.mark.parametrize(
    ("graph", "backends"),
    [
        (network(np.float32), None),
        (network(np.float32, 512, tail="Hardmax"), None),
        (network(np.float64), ["CpuRef"]),
        (network(np.float64), ["CpuAcc", "OnnxRuntime", "CpuRef"]),
    ],
    ids=["all fast", "a small share", "chosen", "remedied"],
)
def test_there_is_none_without_cause(caplog, graph, backends):
    assert warnings_of(caplog, graph, backends) == []
