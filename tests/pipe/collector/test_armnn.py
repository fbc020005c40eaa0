"""Real Arm NN against `layertap collect`, in a network namespace, as its address is fixed."""

import subprocess
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from layertap.pipe import read_capture
from tests.support.outside import missing, program
from tests.support.pipe import Kept

INSIDE = """
import subprocess, sys, urllib.request
ip, client, folder = sys.argv[1:]
subprocess.run([ip, "link", "set", "lo", "up"], check=True)
command = [sys.executable, "-m", "layertap", "collect", "--listen", "gatord", "--record", folder]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as collector:
    try:
        next(line for line in collector.stderr if "/metrics" in line)
        subprocess.run([client, "20"], check=True, stdout=sys.stderr)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        print(opener.open("http://127.0.0.1:9464/metrics").read().decode())
    finally:
        collector.terminate()
"""


def test_its_layers_and_exact_count_appear_on_the_metrics_page(tmp_path):
    unshare = [program("unshare", "util-linux"), "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("needs leave to make a network namespace")
    if not Path("/usr/include/armnn/ArmNN.hpp").exists():
        missing("needs Arm NN: apt-get install libarmnn-dev libarmnn-cpuref-backend22")
    client, source = tmp_path / "chain", Path(__file__).with_name("armnn_chain.cpp")
    subprocess.run([program("g++", "g++"), "-pthread", source, "-o", client, "-larmnn"], check=True)

    inside = [sys.executable, "-c", INSIDE, program("ip", "iproute2"), client, tmp_path / "record"]
    page = subprocess.run(
        [*unshare, *inside], stdout=subprocess.PIPE, check=True, timeout=120
    ).stdout

    samples = [
        s for family in text_string_to_metric_families(page.decode()) for s in family.samples
    ]
    counts = {
        (sample.labels["network"], sample.labels.get("layer")): sample.value
        for sample in samples
        if sample.name in (f"layertap_{of}_duration_seconds_count" for of in ("inference", "layer"))
    }
    assert counts == {
        ("chain-0", row): 20 for row in (None, "input", "sigmoid", "softmax", "output")
    }
    recorded = Kept(read_capture(tmp_path / "record"))
    assert (recorded.count, recorded.total("Network loads"), recorded.dropped) == (20, 1, {})
