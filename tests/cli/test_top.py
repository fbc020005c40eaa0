import io
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import closing
from dataclasses import replace

import pytest
from rich.console import Console

from layertap.analysis.top import SECONDS, Activity
from layertap.cli.output.top_screen import Screen, sparkline
from layertap.exporters.report.live import LiveViews
from layertap.exporters.server import Server
from layertap.pipe import ProfilingOptions, ProfilingService, Stages
from tests.support import batches
from tests.support.outside import eventually, free_port, layertap
from tests.support.whole_calls import at_lengths, generation, looping_calls

PLAN = batches.plan(["small", "[bold]\x1b[2J", "large"])


class Session:
    """Ten seconds of two processes, on a clock of its own, and a screen that looks at them."""

    def __init__(self):
        self.now, self.screen = 0, Screen("test")
        self.activity = Activity(lambda: self.now)
        for self.now in range(10):
            for pid, count in ((1, 10), (2, 200)):
                runs = batches.inferences(PLAN, [1e5, 3e5, 6e5], count)
                self.activity.write(batches.batch(runs, process=batches.process(pid, f"app{pid}")))
        self.now = 10

    def lines(self, *keys, width=100, height=20):
        for key in keys:
            self.screen.press(key, self.activity.read(self.screen.network))
        output = Console(file=io.StringIO(), width=width)
        output.print(self.screen.render(self.activity.read(self.screen.network), width, height))
        return output.file.getvalue().splitlines()

    def rows(self, *keys, **size):
        return [line.split() for line in self.lines(*keys, **size)[3:-2]]


def test_keys_lead_from_process_to_network_to_layer_and_back():
    session = Session()
    assert [row[:4] for row in session.rows()] == [
        ["app2", "2", "200", "20.0%"],
        ["app1", "1", "10.0", "1.0%"],
    ]
    assert session.rows("down", "open")[0][:4] == ["net", "10.0", "1.00", "ms"]
    layers = session.rows("open")
    assert layers[0] == ["large", "Conv", "CpuAcc", "600", "µs", "60.0%", "▇" * 10]
    assert layers[1][0] == r"[bold]\x1b[2J"
    assert session.lines("end", "open")[1] == "all > app1 > net > small"
    assert session.lines("back", "back", "back", "back", "open")[1] == "all > app1"


def test_sorting_goes_through_the_columns_and_reverses():
    session = Session()
    assert [row[0][0] for row in session.rows("open", "open", "s")] == ["[", "l", "s"]
    assert [row[0][0] for row in session.rows("r")] == ["s", "l", "["]


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_screen_fits_and_scrolls_to_the_cursor(width):
    lines = Session().lines("open", "open", "end", width=width, height=7)
    assert len(lines) == 7
    assert lines[-3].startswith("small")


def test_a_process_that_has_gone_is_marked_and_then_forgotten():
    session = Session()
    session.activity.write(batches.batch(process=batches.process(2), last=True))
    assert session.lines("open")[1] == "all > app2 (ended)"
    session.now += SECONDS
    assert [row[0] for row in session.rows()] == ["app1"]


def test_only_the_latest_of_many_ended_processes_stay():
    session, runs = Session(), batches.inferences(PLAN, 1)
    for pid in range(100, 200):
        session.activity.write(batches.batch(runs, process=batches.process(pid), last=True))
    session.now += 1
    shown = {process["pid"] for process in session.activity.read()["processes"]}
    assert shown == {1, 2, *range(136, 200)}


def test_the_layers_of_an_idle_network_have_no_share():
    session = Session()
    session.now += 10
    assert {tuple(row[3:5]) for row in session.rows("open", "open")} == {("-", "-")}
    assert "0.0%" not in "".join(session.lines("open"))


def showing(*stream):
    session = Session()
    session.now, session.activity = 9, Activity(lambda: session.now)
    for batch in stream:
        session.activity.write(batch)
    session.now = 10
    return session


def test_the_parts_outside_layers_are_rows_with_their_shares():
    session = showing(batches.batch(looping_calls()))
    shares = [(row[0], row[-2]) for row in session.rows("open", "open")[:3]]
    assert shares == [("body", "40.0%"), ("(inputs)", "20.0%"), ("(planning)", "15.0%")]
    assert "2.00 µs a call, 20.0%" in "".join(session.lines("down", "open"))


def test_a_layer_over_symbols_shows_its_latest_shape_and_its_mean_rate():
    session = showing(batches.batch(at_lengths(batches.symbolic_plan("a"), [10, 30], 500)))
    details = " ".join(" ".join(session.lines("open", "open", "open")).split())
    assert "Inputs 30x8" in details
    assert "Compute 2 GFLOP/s" in details


def test_the_sessions_of_one_process_are_one_row_named_for_its_service():
    one = replace(batches.process(), instance="same", service="checkout")
    runs = batches.inferences(PLAN, 5)
    session = showing(*(batches.batch(runs, process=replace(one, runtime_id=i)) for i in "abc"))
    assert [row[:3] for row in session.rows()] == [["checkout", "100", "3.0"]]


def test_a_sparkline_starts_at_zero_and_shows_gaps():
    assert sparkline([7, None, 4, 0.01]) == "▇ ▄▁"


def test_in_a_pipe_it_listens_and_prints_every_level(tmp_path):
    address = tmp_path / "socket"
    command = [sys.executable, "-m", "layertap", "top", "--listen", address]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as top,
        ProfilingService(
            ProfilingOptions(address=eventually(address.exists) and address)
        ) as service,
    ):
        stages = Stages(service, "pipeline", ["decode"])
        while top.poll() is None:
            with stages.run() as lap:
                select.select([], [], [], 0.01)
                lap()
        assert "decode" in top.stdout.read()


@pytest.mark.parametrize("leave", ["q", signal.SIGINT, signal.SIGTERM])
def test_on_a_terminal_it_takes_keys_and_leaves_it_as_it_was(leave):
    views, (ours, theirs), shown = LiveViews(), pty.openpty(), bytearray()
    views.write(batches.batch(batches.inferences(PLAN, 5)))
    settings, environment = termios.tcgetattr(theirs), os.environ | {"TERM": "xterm"}

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    with closing(Server("127.0.0.1:0", lambda _: ("text/plain", b""), views.routes())) as server:
        command = [sys.executable, "-m", "layertap", "top", server.url]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as top:
            try:
                eventually(lambda: shows(b"worker"))
                os.write(ours, b"\r\x1b[C")
                eventually(lambda: shows(b"large"))
                os.write(ours, b"q") if leave == "q" else top.send_signal(leave)
                eventually(lambda: shows(b"\x1b[?1049l"))
                assert top.wait(60) == 0
            finally:
                top.kill()
    assert termios.tcgetattr(theirs) == settings
    os.close(ours)
    os.close(theirs)


def test_with_no_collector_it_says_what_to_do():
    done = layertap("top", f"127.0.0.1:{free_port()}")
    assert (done.returncode, "start layertap collect" in done.stderr) == (1, True)


def test_a_generator_has_a_line_for_each_phase_and_its_layers_add_up_by_group():
    session = Session()
    session.activity = Activity(lambda: session.now)
    session.activity.write(batches.batch(generation()))
    session.now += 1
    assert [row[:5] for row in session.rows("open")] == [
        ["net", "(prefill)", "2.0", "660", "µs"],
        ["net", "(decode)", "18.0", "33.5", "µs"],
    ]
    assert session.rows("down", "open", "g")[0][:4] == ["MatMul", "26.0", "µs", "77.6%"]
    assert session.rows("g")[0][:3] == ["model.layers.*.mlp.up", "12.0", "µs"]
    assert "Layers    up0, up1, up2" in session.lines("open")
