"""The way to machine code: the cache, its faults, and processors that are not this one."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from layertap.runtime.backends.cpu_acc.jit import INSTRUCTION_SETS, compiler
from layertap.runtime.backends.cpu_acc.kernels.product import multiply

SCRIPT = """
import logging, sys
import numpy as np
from layertap.runtime import Graph, InferenceSession
logging.basicConfig(level="INFO", format="%(message)s", stream=sys.stdout)
graph = Graph()
graph.add_output(graph.add_layer("Softmax", graph.add_input("x", [4])))
(y,) = InferenceSession(graph, backends=["CpuAcc"]).run(None, {"x": np.ones(4, "f4")})
assert y.tolist() == [0.25] * 4
assert "numba" not in sys.modules, "importing it would double the time to a first result"
"""


def start(cache, stderr=None):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
    )


def output_of(process):
    text, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return text


def test_two_first_runs_at_once_fill_a_cache_that_survives_damage(tmp_path):
    both = [start(tmp_path) for _ in range(2)]
    said = [output_of(process) for process in both]
    assert "compiling the softmax kernel" in "".join(said)
    assert max(each.count("compiling the executor") for each in said) == 1
    assert "compiling" not in output_of(start(tmp_path))
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.write_bytes(file.read_bytes()[:100])
    assert "compiling the softmax kernel" in output_of(start(tmp_path))


def test_an_install_that_can_write_nowhere_runs_and_shows_its_progress(tmp_path):
    """A file where the folder should be stops root too, which permissions would not."""
    (blocked := tmp_path / "blocked").touch()
    terminal, its_end = pty.openpty()
    process = start(blocked, its_end)
    assert "kernels cannot be kept" in output_of(process)
    shown = os.read(terminal, 1 << 16)
    os.close(terminal), os.close(its_end)
    assert b"Compiling the executor" in shown
    assert b"Compiling the softmax kernel" in shown


def test_a_kernel_is_renamed_by_an_edit_to_what_it_imports_and_by_no_other(tmp_path):
    package = tmp_path / "edited"
    package.mkdir()
    (package / "kernel.py").write_text("from . import used\ndef body(): return used.SIZE\n")
    script = (
        "from layertap.runtime.backends.cpu_acc.jit.disk_cache import fingerprint\n"
        "from edited import kernel, unused; print(fingerprint(kernel.body))"
    )

    def name_with(used, unused):
        (package / "used.py").write_text(f"SIZE = {used}")
        (package / "unused.py").write_text(f"SIZE = {unused}")
        return subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path)

    assert name_with(1, 1) == name_with(1, 2) != name_with(2, 2)


@pytest.mark.parametrize(
    ("name", "triple", "processor", "fma", "stack"),
    [
        ("neon", "aarch64-linux-gnu", "neoverse-n1", r"\bfmla\b", r"\b[qd]\d+\b.*\[(sp|x29)"),
        ("avx2", "x86_64-linux-gnu", "znver3", r"vfmadd.*ymm", r"ymm.*%rsp|%rsp.*ymm"),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", r"vfmadd.*zmm", r"zmm.*%rsp|%rsp.*zmm"),
    ],
)
def test_the_inner_loop_keeps_its_tile_in_registers(name, triple, processor, fma, stack):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    isa = INSTRUCTION_SETS[name]
    machine = binding.Target.from_triple(triple).create_target_machine(processor, opt=2)
    assembly = machine.emit_assembly(compiler.optimised(multiply.emit("f", isa, {}), machine))
    loops = [x for x in re.split(r"^\.LBB\w+:", assembly, flags=re.M) if re.search(fma, x)]
    assert max(len(re.findall(fma, loop)) for loop in loops) == 4 * isa.tile_rows * isa.tile_vectors
    assert not [line for loop in loops for line in re.findall(f".*(?:{stack}).*", loop)]
