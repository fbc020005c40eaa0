"""report, explain, diff and demo, on captures and on a collector's live routes."""

import csv
import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from layertap.cli.main import build_app
from layertap.errors import LayertapError
from layertap.exporters.report.live import LiveViews
from layertap.exporters.server import Server
from tests.support import batches
from tests.support.incidents import HOSTILE, MIDDLING, NAMES, USUAL_NS, in_turn, noisy, recorded
from tests.support.outside import ROOT, free_port, layertap

PLAN = batches.plan(NAMES)


def command(*arguments, status=0):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def answer(*arguments):
    return json.loads(command(*arguments, "--json"))


def regression(plan=PLAN, columns=(MIDDLING,)):
    times_ns = noisy(0, 400)
    times_ns[200:, columns] *= 8
    return list(in_turn((plan, times_ns, {"parents": {250: (0xABC, 1, 1)}})))


def serving(routes):
    return closing(Server("127.0.0.1:0", lambda _: ("text/plain", b""), routes))


@pytest.fixture(params=["capture", "collector"])
def source(request, tmp_path):
    if request.param == "capture":
        yield recorded(tmp_path / "a run é.ltap", regression())
        return
    views = LiveViews()
    views.write(*regression())
    with serving(views.routes()) as server:
        yield server.url


def test_report_has_the_fixed_json_and_a_table(source):
    report = answer("report", source)
    (network,) = report["networks"]
    assert (report["dropped_inferences"], network["name"], network["inferences"]) == (0, "net", 400)
    keys = {"name", "op", "backend", "count", "total_ns", "p50_ns", "p99_ns"}
    assert all(layer.keys() >= keys and layer["count"] == 400 for layer in network["layers"])
    assert len(network["slowest"][0]["layers"]) == len(NAMES)
    assert "net: 400 inferences" in command("report", source)


def test_explain_has_the_fixed_json_and_a_sentence(source):
    (finding,) = answer("explain", source)["findings"]
    fixed = "cause", "network", "layer", "backend", "onset_inference"
    assert [finding[key] for key in fixed] == [
        "layer_slower",
        "net",
        NAMES[MIDDLING],
        "CpuAcc",
        200,
    ]
    assert finding["delta_ns"] == pytest.approx(7 * USUAL_NS[MIDDLING], rel=0.2)
    assert finding["summary"] in command("explain", source)


def test_explain_shows_the_inference_of_a_trace(source):
    (found,) = answer("explain", source, "--trace", f"{0xABC:032x}")["inferences"]
    assert (found["inference"], [layer["name"] for layer in found["layers"]]) == (250, NAMES)
    assert f"{0xABC:032x}" in command("explain", source, "--trace", "250")
    with pytest.raises(LayertapError, match="has no inference"):
        command("explain", source, "--trace", "f" * 32)


def test_diff_is_a_gate(source, tmp_path):
    faster = recorded(tmp_path / "faster.ltap", in_turn((PLAN, [USUAL_NS / 2] * 100)))
    assert "net: median" in command("diff", faster, source, "--fail-above", "5%", status=3)
    command("diff", faster, source, "--fail-above", " 900 %")
    command("diff", source, faster, "--fail-above", "5")
    assert answer("diff", source, source)["findings"] == []
    for unclear in ("0.05", "-5%", "nan", "five"):
        command("diff", source, source, "--fail-above", unclear, status=2)


def test_names_stay_text_in_the_terminal_and_in_a_spreadsheet(tmp_path):
    plan = batches.plan([*HOSTILE, *NAMES[len(HOSTILE) :]], network="[red]@net")
    capture = recorded(tmp_path / "run.ltap", regression(plan, [3, 4]))
    for arguments in (
        ["report"],
        ["explain"],
        ["explain", "--trace", "7"],
        ["diff", "--rows=0", capture],
    ):
        text = command(*arguments, capture)
        assert "\x1b" not in text
        assert all(name in text for name in ("[bold]", r"\x1b[2J", "[red]@net"))

    command("report", capture, "--csv", tmp_path / "layers.csv")
    with (tmp_path / "layers.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["layer"] for row in rows[2:5]] == ["'=1+1", "[bold]", r"\x1b]0;title\x07\x1b[2J"]
    assert int(rows[0]["flops_per_second"]) == pytest.approx(1000e9 / USUAL_NS[0], rel=0.3)


def test_arm_nn_is_reported_as_far_as_its_data_goes():
    capture = ROOT / "tests/pipe/recordings/armnn/simple.runtime.bin"
    (network,) = answer("report", capture)["networks"]
    assert {(x["op"], x["flops_per_second"], x["count"]) for x in network["layers"]} == {
        (None, None, 3)
    }
    assert "too few runs to tell" in command("explain", capture)
    assert "too few inferences" in command("diff", capture, capture)


def test_a_report_never_overwrites_its_capture(tmp_path):
    capture = recorded(tmp_path / "run.ltap", regression())
    content = capture.read_bytes()
    for target, cause in (
        (capture, "is a capture"),
        (tmp_path / "no/page.html", "cannot write"),
    ):
        with pytest.raises(LayertapError, match=cause):
            command("report", capture, "--html", target)
    with pytest.raises(LayertapError, match="is a capture"):
        command("report", tmp_path, "--csv", capture)
    assert capture.read_bytes() == content


def test_a_report_replaces_an_older_one_or_goes_to_the_standard_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    capture, table = recorded(tmp_path / "run.ltap", regression()), tmp_path / "layers.csv"
    table.write_text("older")
    command("report", capture, "--csv", table)
    assert command("report", capture, "--csv", "-") == table.read_text()
    command("report", capture, "--csv", "-", "--json", status=2)


def test_a_slip_in_a_captures_name_is_pointed_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    capture = recorded(tmp_path / "run.ltap", regression())
    for name, cause in (("", "name is empty"), ("localhost:1", "no collector answers")):
        with pytest.raises(LayertapError, match=cause):
            command("diff", name, capture, "--fail-above", "5%")


def test_the_gate_gives_no_verdict_on_a_few_inferences(tmp_path):
    few, slower = (
        recorded(tmp_path / f"{n}.ltap", in_turn((PLAN, [USUAL_NS * n] * 3))) for n in (1, 2)
    )
    for pair in ((few, slower), (slower, few)):
        with pytest.raises(LayertapError, match="cannot judge net"):
            command("diff", *pair, "--fail-above", "5%")


def test_the_gates_verdict_outlives_its_reader(tmp_path):
    pair = [recorded(tmp_path / f"{n}", in_turn((PLAN, [USUAL_NS * n] * 50))) for n in (1, 2)]
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as gone:
        gate = [sys.executable, "-m", "layertap", "diff", *pair, "--fail-above", "5%"]
        done = subprocess.run(gate, stdout=gone, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (3, "net is 100.0% slower, and the limit is 5%\n")


def test_units_stay_legible_in_ascii(tmp_path):
    capture = str(recorded(tmp_path / "run.ltap", regression()))
    text = CliRunner(charset="ascii").invoke(build_app(), ["diff", capture, capture]).stdout
    assert " us" in text and "+-" in text and "?" not in text


def test_what_is_no_collector_is_named_as_such():
    with pytest.raises(LayertapError, match="no collector answers"):
        command("explain", f"http://127.0.0.1:{free_port()}")
    with serving({"/explain.json": lambda _: ("text/html", b"<html>")}) as server:
        with pytest.raises(LayertapError, match="is not a layertap collector"):
            command("explain", server.url)
        with pytest.raises(LayertapError, match="answered 404"):
            command("report", server.url)


def test_the_demo_stages_a_regression_explains_it_and_leaves_a_report(tmp_path):
    done = layertap("demo", "--iterations", 40, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "classifier: 40 inferences" in done.stdout
    assert "block2.conv1 moved from CpuAcc to CpuRef" in done.stdout
    assert "backend_fallback" in (tmp_path / "layertap-demo/report.html").read_text()
    findings = answer("explain", tmp_path / "layertap-demo")["findings"]
    (finding,) = (f for f in findings if f["cause"] == "backend_fallback")
    assert (finding["layer"], finding["onset_inference"]) == ("block2.conv1", 40)
