"""The live page of a real collector, to which real services report."""

import signal
from contextlib import ExitStack

import numpy as np
from playwright.sync_api import expect

from layertap.pipe import ProfilingOptions, ProfilingService
from layertap.pipe.model import RowTimes
from layertap.pipe.model.facts import size_fact
from tests.cli.test_investigating import answer, command
from tests.support import batches
from tests.support.collect import collecting
from tests.support.outside import eventually, free_port
from tests.support.page import address, figures, near, number, table


class Application:
    """A service with one network, whose two layers take 1 and 3 µs for each of `n`."""

    def __init__(self, stack, socket, name):
        self.plan, self.count = batches.symbolic_plan("ab", name), 0
        self.service = stack.enter_context(ProfilingService(ProfilingOptions(address=socket)))
        self.service.report_network(self.plan.network)
        self.service.report_plan(self.plan)
        self.recorder = self.service.recorder(self.plan)
        assert self.service.wait_for_profiler(60)

    def run(self, lengths, url):
        for n in lengths:
            start_ns, times_ns = 10**9 + self.count * 10**6, np.array([1000, 3000]) * n
            self.recorder.note(size_fact("n"), n)
            rows = RowTimes([start_ns, start_ns + times_ns[0]], times_ns)
            self.recorder.report(start_ns, start_ns + 4000 * n, rows)
            self.count += 1
        self.service.flush()
        wanted = self.plan.network.name, self.count

        def counts():
            return [(x["name"], x["inferences"]) for x in answer("report", url)["networks"]]

        eventually(lambda: wanted in counts())


def until(page, condition):
    """Let the page's clock run on to its next renewals, until `condition()` holds."""
    eventually(lambda: page.clock.fast_forward(1000) or condition())


def test_a_renewal_keeps_the_readers_choices_and_focus(page, tmp_path):
    socket = str(tmp_path / "socket")
    with collecting("--listen", socket) as collector, ExitStack() as stack:
        first = Application(stack, socket, "zebra")
        first.run([1, 2] * 10, collector.url)
        page.clock.install()
        page.goto(collector.url)
        shapes = page.get_by_label("Input All")
        shapes.select_option("input 2x8")
        inference = page.get_by_label("Inference of the timeline").select_option(index=1)[0]
        page.get_by_role("button", name="90th percentile").press("Enter")
        shapes.focus()

        Application(stack, socket, "aardvark").run([1], collector.url)
        first.run([2, 3] * 10, collector.url)
        until(page, lambda: figures(page)[0]["Inferences"] == "20")
        expect(page.locator("#network-name")).to_have_text("zebra")
        expect(shapes).to_be_focused()
        assert shapes.locator("option").count() == 4 and shapes.input_value() == "input 2x8"
        assert page.get_by_label("Inference of the timeline").input_value() == inference
        assert not page.evaluate("Chart.getChart('latency').isDatasetVisible(1)")
        expect(page.locator("#profiler-title")).to_contain_text("over all 2 networks")

        shapes.select_option("")
        (layer := page.locator("#layers").get_by_role("button", name="b", exact=True)).press(
            "Enter"
        )
        first.run([4], collector.url)
        until(page, lambda: figures(page)[0]["Inferences"] == "41")
        expect(layer).to_be_focused()
        network = answer("report", collector.url)["networks"][1]
        assert number(figures(page)[0]["Total"]) == near(network["total_ns"])
        assert number(table(page)["b"]["p50"]) == near(network["layers"][1]["p50_ns"])

        page.locator("#choose-network").select_option("aardvark")
        expect(page.locator("#network-name")).to_have_text("aardvark")
        page.go_back()
        expect(page.locator("#latency-title")).to_have_text("b over time")
        assert address(page)["network"] == "zebra"

        command("report", collector.url, "--html", tmp_path / "saved.html")
        page.goto((tmp_path / "saved.html").as_uri() + "#network=zebra")
        assert figures(page)[0]["Inferences"] == "41"


def test_ranges_and_groups_outlast_renewals_and_reloads(page, user, tmp_path):
    socket = str(tmp_path / "socket")
    with collecting("--listen", socket) as collector, ExitStack() as stack:
        application = Application(stack, socket, "net")
        application.run([1] * 20 + [2] * 20, collector.url)
        page.clock.install()
        page.goto(collector.url)
        user.pick("Group by", "Backend")
        user.span("range", 22, 38)
        user.span("baseline", 2, 18)
        chosen = address(page)

        application.run([5] * 10, collector.url)
        until(page, lambda: "50 of 50" in page.locator("#versions").inner_text())
        page.reload()
        assert address(page) == chosen
        shapes = answer("report", collector.url)["networks"][0]["shapes"]
        means_ns = {shape["shape"]: shape["total_ns"] / shape["sampled"] for shape in shapes}
        sides = [number(table(page)["CpuAcc"][side]) for side in "AB"]
        assert sides == near([means_ns["input 1x8"], means_ns["input 2x8"]])
        while "range" in address(page):
            page.go_back()
        assert figures(page)[0]["Inferences"] == "50" and "CpuAcc" in table(page)


def test_the_status_says_when_the_page_is_not_live(page, tmp_path):
    socket, http = str(tmp_path / "socket"), f"127.0.0.1:{free_port()}"

    def says(text):
        until(page, lambda: text in page.locator("#status").inner_text())

    with collecting("--listen", socket, http=http) as collector:
        with ExitStack() as stack:
            Application(stack, socket, "net").run([1], collector.url)
            second = Application(stack, socket, "net")
            second.count = 1  # it adds to the first one's
            second.run([1], collector.url)
            page.clock.install()
            page.goto(collector.url)
            says("Live, as of")
            expect(page.locator("#versions dd").first).not_to_contain_text("more")  # one process
            page.locator("#timelines-note").select_text()
            says("Paused while text is selected")
            page.evaluate("getSelection().empty()")
            collector.send_signal(signal.SIGSTOP)
            says("The collector is not answering")
            collector.send_signal(signal.SIGCONT)
            says("Live, as of")
        says("No process is connected")
    with collecting("--listen", socket, http=http):
        says("The collector restarted at")
        page.goto("about:blank")
