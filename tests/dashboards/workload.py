"""A worker for test_live.py: it runs, and now and then fails, until its input closes."""

import contextlib
import itertools
import json
import select
import sys

import numpy as np

from layertap.errors import ExecutionError
from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession
from tests.support.batches import AWKWARD_NAMES


class Durations(list):
    def write(self, batch):
        for runs in batch.inferences:
            self.extend(runs.duration_ns.tolist())

    def close(self):
        pass


def network():
    graph = Graph("live")
    x = graph.add_input("x", ("n", 8, 8))
    for name in AWKWARD_NAMES:
        x = graph.add_layer("MatMul", x, np.eye(8, dtype=np.float32), name=name)
    x = graph.add_layer("Det", x, name="falls back")
    graph.add_output(graph.add_layer("Gather", x, graph.add_input("i", (1,), np.int64)))
    return graph


def main(address, rows):
    durations, x = Durations(), np.ones((int(rows), 8, 8), np.float32)
    profiling = ProfilingOptions(address=address, sinks=[durations])
    with InferenceSession(network(), threads=1, profiling=profiling) as session:
        service = session.runtime.profiling_service
        service.register_counter("Worker", "Rows", "In a batch", absolute=True, read=lambda: len(x))
        assert service.wait_for_profiler(60)
        for count in itertools.count(1):
            with contextlib.suppress(ExecutionError):
                session.run(None, {"x": x, "i": np.array([0 if count % 20 else 10**6])})
            if count == 20:
                print("running", flush=True)
            if select.select([sys.stdin], [], [], 0.002)[0]:
                break
    assert len(durations) == count
    print(json.dumps(durations))


if __name__ == "__main__":
    main(*sys.argv[1:])
