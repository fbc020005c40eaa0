"""Three hosts with a collector each, and one Prometheus."""

import subprocess
import sys

from tests.support.outside import ROOT, missing, program


def test_totals_are_exact_and_survive_a_host_being_cut_off(tmp_path):
    program("ip", "iproute2")
    program("prometheus", "prometheus")
    isolated = [program("unshare", "util-linux"), "-rnmp", "--mount-proc", "--kill-child"]
    if subprocess.run([*isolated, "ip", "link", "add", "type", "veth"]).returncode:
        missing("needs user and network namespaces, with veth")
    command = [sys.executable, "-m", "tests.exporters.prometheus.three_hosts", tmp_path]
    assert subprocess.run([*isolated, *command], cwd=ROOT, timeout=300).returncode == 0
