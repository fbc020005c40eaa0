"""Real Arm NN against `layertap collect`, in a network namespace, as its address is fixed."""

import subprocess
import sys
from pathlib import Path

import pytest

from layertap.pipe import read_capture
from tests.support.outside import missing, program
from tests.support.pipe import Kept
from tests.support.prometheus import Samples

INSIDE = """
import subprocess, sys, urllib.request
ip, client, folder, mode, *programs = sys.argv[1:]
subprocess.run([ip, "link", "set", "lo", "up"], check=True)
options = ["--listen", "gatord", "--record", folder, "--armnn", mode]
command = [sys.executable, "-m", "layertap", "collect", *options]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as collector:
    try:
        next(line for line in collector.stderr if "/metrics" in line)
        for arguments in programs:
            subprocess.run([client, *arguments.split()], check=True, stdout=sys.stderr)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        print(opener.open("http://127.0.0.1:9464/metrics").read().decode())
    finally:
        collector.terminate()
"""
ROWS = "input", "sigmoid0", "sigmoid1", "output"


@pytest.fixture(scope="module")
def collect(tmp_path_factory):
    """Runs programs, which must not fail. Returns the metrics and the recording."""
    unshare = [program("unshare", "util-linux"), "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("needs leave to make a network namespace")
    if not Path("/usr/include/armnn/ArmNN.hpp").exists():
        missing("needs Arm NN: apt-get install libarmnn-dev libarmnn-cpuref-backend22")
    client = tmp_path_factory.mktemp("armnn") / "chain"
    source = Path(__file__).with_name("armnn_chain.cpp")
    subprocess.run([program("g++", "g++"), "-pthread", source, "-o", client, "-larmnn"], check=True)

    def collect(mode, *programs):
        inside = [sys.executable, "-c", INSIDE, program("ip", "iproute2"), client]
        command = [*unshare, *inside, folder := client.with_name(mode), mode, *programs]
        page = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout
        return Samples.parse(page), Kept(read_capture(folder))

    return collect


def test_its_layers_and_exact_count_appear_on_the_metrics_page(collect):
    page, recorded = collect("timeline", "2 20 30")
    assert page.total("inference_duration_seconds_count", network="chain-0") == 20
    layers = page.named("layer_duration_seconds_count", network="chain-0")
    assert {sample.labels["layer"]: sample.value for sample in layers} == dict.fromkeys(ROWS, 20)
    assert (recorded.count, recorded.total("Network loads"), recorded.dropped) == (20, 1, {})


def test_by_default_a_burst_and_a_large_load_are_unharmed_and_a_calm_program_is_timed(collect):
    page, recorded = collect("auto", "5 300 0", "400 0 0", "2 20 30")
    assert [tuple(x.layer.name for x in plan.workloads) for plan in recorded.all("plans")] == [ROWS]
    assert 0 < recorded.count < 20
    assert recorded.dropped == {"timeline_off": 320 - recorded.count}
    assert page.total("pipe_increase_total", counter="Inferences run") == 320
