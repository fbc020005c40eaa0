"""`layertap record` as a launcher, and the other two ways in."""

import os
import signal
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy
import pytest

from layertap.errors import ConfigurationError
from layertap.pipe import Collector, read_capture
from layertap.pipe.statistics import Statistics
from layertap.taps import install
from tests.support.networks import floats, parsed
from tests.support.outside import ROOT, eventually, layertap
from tests.support.taps import installed, record, write_program

PROGRAM = """
    import numpy as np, onnxruntime as ort
    session = ort.InferenceSession("dense.onnx")
    for _ in range(9):
        session.run(None, {"x": np.ones((1, 8), "f")})
"""


@pytest.fixture
def folder(tmp_path):
    model = parsed("g (float[1,8] x) => (float[1,4] y) { y = MatMul (x, w) }", w=floats(8, 4))
    (tmp_path / "dense.onnx").write_bytes(model.SerializeToString())
    return tmp_path


def test_the_command_keeps_its_streams_options_and_status(folder):
    script = 'cat; echo "$@"; echo oops >&2; exit 7'
    done = layertap("record", "sh", "-c", script, "sh", "--budget", input="in\n", cwd=folder)
    assert (done.returncode, done.stdout) == (7, "in\n--budget\n")
    assert done.stderr.startswith("oops\nlayertap: no model was seen: no Python process")
    assert [path.name for path in folder.iterdir()] == ["dense.onnx"]


@pytest.mark.parametrize("to_group", [False, True])
def test_a_signal_reaches_the_command_once_and_its_death_is_ours(folder, to_group):
    program = """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
        print("ready", flush=True)
        signal.sigwait([signal.SIGUSR1]), print("first", flush=True)
        signal.sigwait([signal.SIGUSR2]), print(signal.sigpending(), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
    """
    command = "-m", "layertap", "record", sys.executable, write_program(folder, program)
    with subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.PIPE, text=True, cwd=folder, process_group=0
    ) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        (os.killpg if to_group else os.kill)(launcher.pid, signal.SIGUSR1)
        assert launcher.stdout.readline() == "first\n"
        launcher.send_signal(signal.SIGUSR2)
        assert launcher.stdout.readline() == "set()\n"
    assert launcher.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["no-such-command"], 127, "cannot run no-such-command"),
        (["--budget", "0.01", "true"], 2, "percentage"),
        (["--output", "dense.onnx", "true"], 1, "not a folder"),
    ],
)
def test_a_mistake_is_named(folder, arguments, status, message):
    done = layertap("record", *arguments, cwd=folder)
    assert done.returncode == status and message in done.stderr


def bare_python(folder):
    """The Python of another environment, which has only numpy and onnxruntime."""
    venv.create(folder / "other", symlinks=True)
    (site,) = folder.glob("other/lib/*/site-packages")
    for name in "numpy", "numpy.libs", "onnxruntime":
        (site / name).symlink_to(Path(numpy.__file__).parents[1] / name)
    return "other/bin/python"


def test_a_program_with_only_numpy_and_its_own_sitecustomize_is_tapped(folder):
    (folder / "hooks").mkdir()
    (folder / "hooks/sitecustomize.py").write_text("print('theirs'); MARK = 1")
    ending = "import sitecustomize; print(sitecustomize.MARK)"
    path = os.pathsep.join(filter(None, ["hooks", os.environ.get("PYTHONPATH")]))
    done = record(folder, PROGRAM, ending, python=bare_python(folder), PYTHONPATH=path).done
    assert done.stdout == "theirs\ntheirs\n1\n"  # the launcher is a Python too
    assert "dense: 9 calls" in done.stderr and "most in" in done.stderr


@pytest.mark.parametrize(
    ("taps", "why"), [("off", "LAYERTAP_TAPS is off"), ("litert, pytorch", "none of litert, torch")]
)
def test_taps_can_be_chosen(folder, taps, why):
    recorded = record(folder, PROGRAM, LAYERTAP_TAPS=taps)
    assert why in recorded.done.stderr and not list(recorded.folder.iterdir())


def test_a_program_in_another_environment_can_be_moved_to_our_runtime(folder):
    options, python = ["--runtime", "layertap"], bare_python(folder)
    network = record(folder, PROGRAM, options=options, python=python).networks["dense"]
    assert network.inferences == 9
    assert network.layers[0].backend.startswith("Cpu") and network.layers[0].measured == 9


def test_gevent_may_patch_threads_after_a_model_has_loaded(folder):
    installed("gevent", "gevent")
    patching = "import gevent.monkey; gevent.monkey.patch_all(ssl=False)"
    recorded = record(folder, PROGRAM, patching, 'session.run(None, {"x": np.ones((1, 8), "f")})')
    assert recorded.networks["dense"].inferences == 10
    assert "Traceback" not in recorded.done.stderr


def test_calls_reach_a_collector(folder):
    statistics, address = Statistics(), str(folder / "collector.sock")
    with Collector(address, sinks=[statistics]):
        command = sys.executable, write_program(folder, PROGRAM)
        assert layertap("record", "--connect", address, *command, cwd=folder).returncode == 0
        eventually(lambda: [network.inferences for network in statistics.networks()] == [9])


def run_alone(folder, *parts, **variables):
    command = sys.executable, write_program(folder, *parts)
    subprocess.run(command, cwd=folder, check=True, env=os.environ | variables)


def count(capture):
    return sum(len(runs) for batch in read_capture(capture) for runs in batch.inferences)


def test_install_taps_a_session_that_exists_already(folder):
    later = """
        from layertap import taps
        from layertap.pipe import ProfilingOptions
        taps.install(ProfilingOptions(record="later.ltap"))
        session.run(None, {"x": np.ones((1, 8), "f")})
    """
    run_alone(folder, PROGRAM, later)
    assert count(folder / "later.ltap") == 1
    with pytest.raises(ConfigurationError, match="from 0 to 1"):
        install(budget=5)


def test_a_wrapper_that_hides_our_sitecustomize_finds_our_entry_point(folder):
    """As opentelemetry-instrument does."""
    (folder / "hooks").mkdir()
    (folder / "hooks/sitecustomize.py").write_text(
        "from importlib.metadata import entry_points\n"
        "for each in entry_points(group='opentelemetry_instrumentor'): each.load()().instrument()"
    )
    script = f"PYTHONPATH=hooks:$PYTHONPATH {bare_python(folder)} {write_program(folder, PROGRAM)}"
    assert "dense: 9 calls" in layertap("record", "sh", "-c", script, cwd=folder).stderr


def test_opentelemetry_s_entry_point_starts_the_taps(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    entry = EntryPoint("", project["entry-points"]["opentelemetry_instrumentor"]["layertap"], "")
    opening = f"from {entry.module} import {entry.attr} as loaded; loaded().instrument(skip=True)"
    (folder / "captures").mkdir()
    run_alone(folder, opening, PROGRAM, LAYERTAP_OUTPUT="captures")
    assert count(folder / "captures") == 9
