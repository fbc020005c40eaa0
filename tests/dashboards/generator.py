"""A text generator for test_live.py. It reports set times, and its head soon becomes slower."""

import itertools
import select
import sys

import numpy as np

from layertap.pipe import ProfilingOptions, ProfilingService
from layertap.pipe.model import RowTimes, facts, now_ns
from tests.support import batches

STEADY_CALLS = 500


def main(address):
    plan = batches.symbolic_plan(["embed", "attention", "mlp", "norm", "head"], "writer")
    rng = np.random.default_rng(0)
    with ProfilingService(ProfilingOptions(address=address)) as service:
        service.report_network(plan.network)
        service.report_plan(plan)
        recorder = service.recorder(plan)
        assert service.wait_for_profiler(60)
        for count in itertools.count():
            prompt = 0 if count % 10 else 4
            usual_ns = np.array([1, 2, 3, 1, 2 if count < STEADY_CALLS else 8]) * 10_000
            times_ns = (usual_ns * (prompt or 1) * rng.lognormal(0, 0.02, 5)).astype(int)
            recorder.note(facts.size_fact("n"), prompt or 1)
            recorder.note(facts.PREFILL_TOKENS, prompt)
            recorder.note(facts.DECODE_TOKENS, int(not prompt))
            edges_ns = now_ns() + np.cumsum([0, *times_ns])
            recorder.report(edges_ns[0], edges_ns[-1], RowTimes(edges_ns[:-1], times_ns))
            if select.select([sys.stdin], [], [], 0.002)[0]:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
