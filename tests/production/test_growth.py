"""Ten times the layers cost ten times the work and memory, from loading to reading the capture."""

import cProfile
import tracemalloc

import numpy as np

from layertap.pipe import ProfilingOptions, read_capture
from layertap.runtime import Graph, InferenceSession


def chain(layers):
    graph = Graph("chain")
    x = graph.add_input("x", [1, 16])
    for _ in range(layers // 2):
        x = graph.add_layer("Softmax", graph.add_layer("MatMul", x, np.eye(16, dtype=np.float32)))
    graph.add_output(x)
    return graph


def use(graph, capture):
    profiling = ProfilingOptions(record=capture)
    with InferenceSession(graph, backends=["CpuAcc"], threads=1, profiling=profiling) as session:
        session.run(None, {"x": np.ones((1, 16), np.float32)})
    (runs,) = (runs for batch in read_capture(capture) for runs in batch.inferences)
    assert len(runs.plan.workloads) >= len(graph.layers)


def cost(graph, capture):
    """Calls stand for time, which a busy machine would blur. `benchmarks.runtime` times it."""
    with cProfile.Profile() as profile:
        use(graph, capture)
    tracemalloc.start()
    try:
        use(graph, capture)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return np.array([sum(entry.callcount for entry in profile.getstats()), peak])


def test_calls_and_memory_grow_linearly_with_the_layers(tmp_path):
    use(chain(2), capture := tmp_path / "capture")  # imports and kernels are paid for once
    usual, large = (cost(chain(layers), capture) for layers in (40, 400))
    assert (large < 10.5 * usual).all(), large / usual
