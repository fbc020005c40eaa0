"""The parts of a load and of a plan, and the caches' hits and misses."""

import json
import os
import subprocess
import sys
import threading

import pytest

from layertap.pipe.model import facts
from layertap.runtime import InferenceSession, load_model, optimize, stopwatch
from layertap.runtime.stopwatch import Stopwatch, count_lookup, timed
from tests.support.networks import floats, parsed, small_network
from tests.support.opencl import dense_net, gpu_session


@pytest.fixture
def spend(monkeypatch):
    """Moves a clock that otherwise stands still."""
    spent = []
    monkeypatch.setattr(stopwatch, "now_ns", lambda: sum(spent))
    return spent.append


def parts(preparation):
    return {name: time_ns for name, time_ns in preparation.parts_ns if time_ns}


def test_each_moment_is_in_the_innermost_part_of_every_running_stopwatch(spend):
    with Stopwatch() as load:
        spend(1)
        with Stopwatch() as plan, timed("tuning"):
            spend(10)
            with pytest.raises(KeyError), timed("compiling"):
                spend(100)
                raise KeyError
            spend(1000)
            assert parts(plan.read()) == {"tuning": 1010, "compiling": 100}
        spend(2)
        assert parts(load.read()) == {"tuning": 1010, "compiling": 100, "other": 3}


def test_another_thread_s_work_is_not_counted(spend):
    @timed("compiling")
    def work():
        spend(5)
        count_lookup("kernels", "theirs", hit=False)

    with Stopwatch() as watch:
        (thread := threading.Thread(target=work)).start()
        thread.join()
        for key, hit in ("a", False), ("a", True), ("b", True):
            count_lookup("kernels", key, hit)
        assert (parts(watch.read()), watch.read().caches) == ({"other": 5}, (("kernels", 1, 1),))


def test_a_load_includes_parsing_and_optimising_and_its_parts_add_up(runtime):
    model = parsed("g (float[1,64] x) => (float[1,64] y) { y = MatMul (x, w) }", w=floats(64, 64))
    optimized = optimize(load_model(model).copy(), ["CpuAcc"], runtime.device_spec)
    first, second = (runtime.get_structure(runtime.load_network(optimized)) for _ in range(2))
    split = parts(first.preparation)
    assert split.keys() - {"compiling"} == {"parsing", "optimising", "packing", "other"}
    assert sum(split.values()) == first.load_ns
    assert parts(second.preparation)["parsing"] == split["parsing"]


def test_a_call_that_makes_a_plan_has_its_parts():
    with InferenceSession(small_network(), threads=1) as session:
        capture = session.profiler.capture(2)
        for _ in range(2):
            session.run(None, {"x": floats(3, 3, 8, 8)})
        blocks = capture.inferences(60)
    new, repeated = (
        (runs.fact(facts.PLANNING)[i], runs.fact(facts.COMPILING)[i], runs.fact(facts.PACKING)[i])
        for runs in blocks
        for i in range(len(runs))
    )
    assert min(new) >= 0 and new[0] > new[1] + new[2] and new[2] > 0
    assert repeated == (0, -1, -1)
    assert sum(parts(blocks[0].plan.preparation).values()) == blocks[0].plan.prepare_ns


LOAD = """
import dataclasses, json
from layertap.runtime import Graph, InferenceSession
graph = Graph()
graph.add_output(graph.add_layer("Relu", graph.add_input("x", [8])))
with InferenceSession(graph, threads=1) as session:
    print(json.dumps(dataclasses.asdict(session.runtime.get_structure(0).preparation)))
"""


def test_a_second_process_finds_the_kernels_on_disk(tmp_path):
    def load():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        found = json.loads(subprocess.check_output([sys.executable, "-c", LOAD], env=environment))
        assert dict(found["parts_ns"])["compiling"] > 0
        return {name: (hits, misses) for name, hits, misses in found["caches"]}

    cold, warm = load(), load()
    assert cold["cpu_kernels"][::-1] == warm["cpu_kernels"] and warm["cpu_kernels"] >= (1, 0)
    assert warm["cpu_kernels"][1] == 0


def test_gpu_programs_and_the_tuning_file_are_counted(tmp_path):
    def load():
        options = {"tuning_level": "rapid", "tuning_file": tmp_path / "tuning.json"}
        with gpu_session(dense_net(8, 16, 8), **options) as session:
            found = session.runtime.get_structure(session.network_id).preparation
        return parts(found), {name: (hits, misses) for name, hits, misses in found.caches}

    (first, cold), (_, warm) = load(), load()
    assert first.keys() >= {"tuning", "compiling", "packing"}
    assert (cold["tuning_file"], warm["tuning_file"]) == ((0, 1), (1, 0))
    assert cold["gpu_programs"][1] > warm["gpu_programs"][1] > 0
