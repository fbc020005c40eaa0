"""The kernels that share local memory, under Oclgrind. PoCL runs a group's work-items in turn, and
so hides a missing barrier. Oclgrind also enforces a small device's limits."""

import os
import subprocess
import sys

from tests.support.opencl import OCLGRIND
from tests.support.outside import ROOT, missing

PROGRAM = """
import sys
from unittest import mock
from layertap.runtime.backends.gpu_acc import programs
from layertap.runtime.backends.gpu_acc.tiles import Config, Tile
from tests.support.opencl import Checker, Net

gpu, net = Checker(), Net()
assert "Oclgrind" in gpu.backend.device.name
x = net.add_layer("Conv", net.random(1, 20, 5, 4), net.weights(9, 20, 3, 3), pads=[1] * 4)
rows, quads = net.random(3, 70), net.random(3, 72)
q, k, v = net.random(1, 2, 35, 8), net.random(1, 2, 8, 70), net.random(1, 2, 70, 8)
weights = net.add_layer("Softmax", net.add_layer("MatMul", q, k), axis=-1)
net.giving(
    net.add_layer("GlobalAveragePool", x),
    net.add_layer("Softmax", rows),
    net.add_layer("LayerNormalization", rows, net.weights(70)),
    net.add_layer("LayerNormalization", quads, net.weights(72)),
    net.add_layer("MatMul", weights, v),
)
gpu.check(net)
sliced = Config(Tile(16, 16, 32, 4, 4, slices=8, pipeline_depth=3), 2)
with mock.patch.object(gpu.backend.context.tuner, "choose", return_value=sliced):
    gpu.check(net)
assert any("attention" in program.files for program in gpu.backend.context.programs.built)
print("== without barriers", file=sys.stderr, flush=True)

gpu.backend.context.programs.clear()
source = programs.Program.source.fget
programs.Program.source = property(lambda self: "#define barrier(x)\\n" + source(self))
net = Net()
gpu.run(net.giving(net.add_layer("Softmax", net.random(1, 9))), net.feed)
"""


def test_no_work_item_races_another_or_strays_from_local_memory(tmp_path):
    if not OCLGRIND.exists():
        missing("needs Oclgrind: apt-get install oclgrind")
    (tmp_path / "oclgrind.icd").write_text(f"{OCLGRIND}\n")
    settings = {
        "OCL_ICD_VENDORS": str(tmp_path),
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_MAX_WGSIZE": "64",
        "OCLGRIND_LOCAL_MEM_SIZE": "32768",
        "OCLGRIND_NUM_THREADS": "1",
        "OCLGRIND_MAX_ERRORS": "3",
        "PYOPENCL_NO_CACHE": "1",
    }
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | settings,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    as_they_are, without_barriers = done.stderr.split("== without barriers")
    assert "Kernel:" not in as_they_are, as_they_are
    assert "data race" in without_barriers and "Kernel:" in without_barriers
