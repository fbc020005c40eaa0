"""What a process holds when its collector stalls or is absent, while its shapes keep changing."""

import gc
import os
import socket
import tracemalloc

import numpy as np
import pytest

from layertap.pipe.model import Fact
from layertap.pipe.service.delivery.footprint import held_bytes
from layertap.pipe.service.recording.records import Layout, to_inferences
from layertap.pipe.wire.armnn.commands import Command
from layertap.pipe.wire.packets import Kind
from tests.support import batches as make
from tests.support.outside import eventually
from tests.support.pipe import run

RING_BYTES = 256 << 10
LAYERS = [f"encoder.layer.{index}" for index in range(100)]


@pytest.mark.parametrize("reloading", [False, True], ids=["new shapes", "new networks"])
@pytest.mark.parametrize(("stalled", "rings"), [(True, 5), (False, 1.5)], ids=["stalled", "absent"])
def test_memory_stays_within_the_stated_bound(start, profiler, stalled, rings, reloading):
    service = start(address=profiler.path, ring_bytes=RING_BYTES)
    if stalled:
        profiler.accept().send(Command(Kind.COMPACT_VERSION, 2), Command(Kind.ACKNOWLEDGE))
        assert service.wait_for_profiler(60)
        service.report_plan(make.plan([os.urandom(1 << 20).hex()]))  # more than the socket takes
        eventually(lambda: len(profiler.connection.recv(9999, socket.MSG_PEEK)) == 9999)
    network = make.plan(LAYERS).network

    def serve(lengths):
        for length in lengths:
            plan = make.plan(LAYERS, "net" if reloading else network, shape=(1, length, 384))
            run(service, plan)
            service.retire_plan(plan)
            if reloading:
                service.report_unload(plan.network)
            service.accounting()

    tracemalloc.start()
    try:
        serve(range(1000, 1060))
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    counts = service.accounting()[str(profiler.path)]
    profiler.close()
    assert (counts.dropped > 0) == stalled
    assert held < rings * RING_BYTES


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize("row_groups", [(1,), (100,), (50, 49, 1), (1,) * 100])
def test_a_queue_is_charged_for_all_that_its_inferences_hold(row_groups, count):
    plan = make.plan(LAYERS[: sum(row_groups)])
    layout = Layout(tuple(Fact(f"fact_{index}") for index in range(8)), row_groups)
    tracemalloc.start()
    try:
        blocks = [
            to_inferences(plan, layout, np.zeros((count, layout.words), np.int64), [], [], {})
            for _ in range(20)
        ]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held <= held_bytes(blocks, (), ()) < 2 * held
