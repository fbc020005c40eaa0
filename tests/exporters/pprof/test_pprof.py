"""`layertap export --pprof`, read by the real pprof."""

import re
import subprocess
from dataclasses import replace

import pytest

from layertap.exporters.pprof import PprofProfile
from layertap.pipe.statistics import Statistics
from tests.support import batches
from tests.support.incidents import HOSTILE, recorded
from tests.support.outside import layertap, program
from tests.support.whole_calls import generation


def top(path, *options):
    """Each frame's own and cumulative value, as pprof prints them."""
    command = [program("go", "golang-go"), "tool", "pprof", "-top", "-nodefraction=0", *options]
    done = subprocess.run([*command, path], capture_output=True, text=True, check=True)
    rows = re.findall(r"^ *(\d+)\S* +\S+% +\S+% +(\d+)\S* +\S+%  (.*)$", done.stdout, re.M)
    return {name: (int(own), int(total)) for own, total, name in rows}


def test_pprof_gives_the_reports_totals(tmp_path):
    shop = replace(batches.process(), service="shop")
    batch, path = batches.batch(generation(), process=shop), tmp_path / "out.pb.gz"
    result = layertap("export", recorded(tmp_path / "run.ltap", [batch]), "--pprof", path)
    assert result.returncode == 0, result.stderr
    statistics = Statistics()
    statistics.write(batch)
    (network,) = statistics.networks()

    frames = top(path, "-unit=ns")
    assert frames["net"] == (0, network.total_ns)
    assert frames["decode"][1] == network.phases["decode"].total_ns == 18 * 33_500
    assert frames["model.layers.*.mlp"][1] == 58 * 3 * 7000
    assert frames["(inputs)"][0] == network.overhead_ns["inputs"]
    assert all(frames[x.name][0] == x.total_ns for x in network.layers if x.total_ns)
    chosen = "-tagfocus=service=shop", "-tagignore=op=MatMul", "-sample_index=calls"
    assert top(path, *chosen)["net"][1] == 20 * 7


@pytest.mark.parametrize("names", [[*HOSTILE, "畳み込み", "f<int>(x)", "\ud800"], []])
def test_any_names_and_an_empty_capture_can_be_read(tmp_path, names):
    profile, path = PprofProfile(), tmp_path / "out.pb.gz"
    if names:
        profile.write(batches.batch(batches.inferences(batches.plan(names), 1000), anchor=None))
    path.write_bytes(profile.render())
    shown = {name.replace("\x1b", r"\x1b").replace("\x07", r"\x07") for name in names}
    expected = {name.replace("\ud800", r"\ud800") for name in shown}
    assert {name for name, (own, _) in top(path, "-unit=ns").items() if own == 1000} == expected
