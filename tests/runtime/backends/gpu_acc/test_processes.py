"""What needs a process of its own: no OpenCL, fork, Ctrl-C, and the cache on disk."""

import os
import subprocess
import sys

from tests.support.opencl import OCLGRIND, need_device
from tests.support.outside import ROOT, missing

PREAMBLE = """
import os, signal, sys, threading
from layertap.errors import LayertapError
from layertap.runtime import InferenceSession
from tests.support.networks import assert_close
from tests.support.opencl import Net, dense_net, gpu_session
net = dense_net()
expected = net.expected()
"""


def python(script, **environment):
    command, environment = [sys.executable, "-c", PREAMBLE + script], os.environ | environment
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=environment, cwd=ROOT
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.splitlines()


def test_with_no_driver_or_no_pyopencl_it_says_why_and_the_next_backend_runs():
    lines = python("""
assert "pyopencl" not in sys.modules
from unittest import mock

def attempt():
    try:
        InferenceSession(net, backends=["GpuAcc"])
    except LayertapError as error:
        print(error)
    assert_close(InferenceSession(net, backends=["GpuAcc", "CpuRef"]).run(None, net.feed), expected)

with mock.patch.dict(sys.modules, pyopencl=None):
    attempt()
import pyopencl
os.environ.pop("OCL_ICD_FILENAMES", None)
os.environ["OCL_ICD_VENDORS"] = "/no/such/folder"
os.environ["PYOPENCL_HOME"] = "/no/such/folder"
attempt()
""")
    assert "GpuAcc is unavailable: pyopencl cannot be imported" in lines[0]
    assert "GpuAcc is unavailable: no OpenCL driver is installed" in lines[1]
    assert "set OCL_ICD_FILENAMES to its library" in lines[1]


def test_a_driver_that_is_not_registered_is_found_as_the_message_says(tmp_path):
    if not OCLGRIND.exists():
        missing("needs Oclgrind: apt-get install oclgrind")
    script = "from tests.support.opencl import need_device; print(need_device().name)"
    (name,) = python(script, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES=str(OCLGRIND))
    assert "Oclgrind" in name


def test_a_child_forked_before_opencl_works_and_one_forked_after_is_told_why_not():
    need_device()
    lines = python("""
def in_child(work):
    if not (pid := os.fork()):
        work()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0

def early():
    assert_close(gpu_session(net).run(None, net.feed), expected)

def late():
    load = lambda: InferenceSession(net, backends=["GpuAcc"])
    for attempt in (lambda: session.run(None, net.feed), load):
        try:
            attempt()
        except LayertapError as error:
            print(error, flush=True)
    assert_close(InferenceSession(net, backends=["GpuAcc", "CpuRef"]).run(None, net.feed), expected)
    session.close()

def keep_busy():
    while not stop.is_set():
        assert_close(session.run(None, net.feed), expected)

in_child(early)
session, stop = gpu_session(net), threading.Event()
(thread := threading.Thread(target=keep_busy)).start()
for _ in range(3):
    in_child(late)
stop.set()
thread.join()

# Ctrl-C, wherever it lands, leaves the session fit to run; and the process ends without a close.
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(20):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            session.run(None, net.feed)
    except KeyboardInterrupt:
        pass
    assert_close(session.run(None, net.feed), expected)
""")
    assert len(lines) == 6 and all("'spawn'" in line for line in lines)


def test_it_runs_where_the_cache_folder_cannot_be_made(tmp_path):
    need_device()
    (tmp_path / "file").touch()
    script = """
net = Net()
net.giving(net.add_layer("Transpose", net.random(3, 5)))
print(gpu_session(net, tuning_file=True).run(None, net.feed)[0].shape)
"""
    folders = {"XDG_CACHE_HOME": tmp_path / "file" / "cache", "POCL_CACHE_DIR": tmp_path}
    assert python(script, **{name: str(path) for name, path in folders.items()}) == ["(5, 3)"]


def test_compiled_programs_are_kept_on_disk(tmp_path):
    need_device()

    def load_and_list():
        script = (
            "net = Net(); net.giving(net.add_layer('Transpose', net.random(3, 5)))\n"
            "gpu_session(net).run(None, net.feed)"
        )
        python(
            script,
            **dict.fromkeys(("XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"), str(tmp_path)),
        )
        files = (x for x in tmp_path.rglob("*") if x.is_file() and x.stat().st_size > 1000)
        return {x: x.stat().st_mtime_ns for x in files if "pytools" not in x.parts}

    first = load_and_list()
    assert first and load_and_list().items() <= first.items()
