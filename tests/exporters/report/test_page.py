"""The report in a real browser."""

from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from layertap.exporters.report.document import document
from layertap.exporters.report.live import LiveViews
from layertap.exporters.report.page import render_html
from layertap.exporters.server import Server
from layertap.pipe import read_capture
from tests.support import batches
from tests.support.incidents import HOSTILE, NAMES, USUAL_NS, history_of, in_turn, noisy
from tests.support.outside import ROOT, program
from tests.support.whole_calls import at_lengths, looping_calls

PLAN = batches.plan([*HOSTILE, *NAMES[len(HOSTILE) :]], network=HOSTILE[1])
NAME_CELLS = "#layers tbody td:first-child"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium", "chromium"))


@pytest.fixture
def page(browser):
    """A tab that must end with nothing on its console, and with no name having run."""
    with closing(browser.new_page()) as page:
        complaints, page.requests = [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
        assert complaints == []
        assert page.evaluate("window.hit") is None


@pytest.fixture
def show(page, tmp_path):
    def show(stream):
        path = tmp_path / "report.html"
        path.write_bytes(render_html(document(history_of(stream).snapshot()), HOSTILE[0]))
        page.goto(path.as_uri())
        assert page.requests == [path.as_uri()]

    return show


def incident():
    times_ns = noisy(0, 600)
    times_ns[300:, 0] *= 3
    return in_turn(
        (PLAN, times_ns), (batches.plan(network=PLAN.network, shape=(2, 8)), noisy(1, 50))
    )


def points(page, chart):
    return page.evaluate("id => Chart.getChart(id).data.datasets[0].data", chart)


def test_findings_come_first_and_names_stay_text(page, show):
    show(incident())
    expect(page.locator("main > section").first).to_contain_text(f"{HOSTILE[0]} on CpuAcc became")
    assert page.title() == f"{HOSTILE[0]} · layertap"
    escaped = r"\u001b]0;title\u0007\u001b[2J"
    assert {*HOSTILE[:4], escaped, HOSTILE[5]} < set(page.locator(NAME_CELLS).all_inner_texts())
    assert [len(points(page, c)) for c in ("latency", "timelines", "roofline")] == [48, 34, 16]
    expect(page.locator("#profiler")).to_contain_text("Inferences lost")
    for chart in page.locator("canvas").all():  # draws the tooltips
        for x in range(100, 500, 100):
            chart.hover(position={"x": x, "y": 40})


def test_the_table_sorts_searches_and_charts_a_layer(page, show):
    show(incident())
    names = page.locator(NAME_CELLS)
    expect(names.first).to_have_text(NAMES[USUAL_NS.argmax()])
    page.get_by_role("button", name="Order").click()
    expect(names.first).to_have_text(HOSTILE[0])
    page.get_by_role("button", name="Order").click()
    expect(names.first).to_have_text(NAMES[-1])

    page.get_by_label("Search layers").fill("SCRIPT> cpuacc")
    expect(names).to_have_text([HOSTILE[0]])
    names.get_by_role("button").click()
    medians_ns = [point["y"] for point in points(page, "latency")]
    assert medians_ns[35] > 2 * medians_ns[10]
    page.locator("#choose-shape").select_option("input 2x8")
    assert min(point["x"] for point in points(page, "latency")) >= 600


def test_a_plan_over_symbols_has_figures_for_each_shape(page, show):
    lengths = [16, 16, 128] * 20
    show([batches.batch(at_lengths(batches.symbolic_plan("ab"), lengths, [1000, 3000]))])
    shapes = page.locator("#choose-shape")
    expect(shapes.locator("option")).to_have_text(["All shapes", "input 16x8", "input 128x8"])
    for shape, median in ("input 16x8", "48.0 µs"), ("input 128x8", "384 µs"):
        shapes.select_option(shape)
        cells = page.locator("#layers tbody tr").first.locator("td:visible").all_inner_texts()
        assert [cells[i] for i in (0, 1, 3, 7)] == ["b", "75.0%", median, "667 M"]
    expect(page.locator("#timelines-note")).to_contain_text("Its input was input 128x8.")


def test_the_whole_call_is_in_the_table_and_the_timelines(page, show):
    show([batches.batch(looping_calls())])
    parts = page.locator("#layers tfoot td:nth-child(-n+2)").all_inner_texts()
    assert " ".join(parts) == "(inputs) 20.0% (planning) 15.0% (resume) 10.0% (other) 5.0%"
    expect(page.locator(NAME_CELLS).first).to_have_text("body in loop")
    page.get_by_role("button", name="Order").click()
    assert page.locator("#layers td.calls").all_inner_texts() == ["1", "4", "0"]
    lefts = [name.bounding_box()["x"] for name in page.locator(f"{NAME_CELLS} button").all()]
    assert lefts[0] < lefts[1] < lefts[2]
    bars = {bar["name"]: bar["x"] for bar in points(page, "timelines")}
    assert [bars[name] for name in ("(inputs)", "(planning)", "loop", "(resume)")] == [
        [0, 2000], [2000, 3500], [3500, 4500], [9000, 10_000],
    ]  # fmt: skip
    expect(page.locator("#timelines-note")).to_contain_text("Facts: minor_faults 3.")


def test_a_phone_need_not_scroll_sideways(page, show):
    page.set_viewport_size({"width": 360, "height": 700})
    show(in_turn((batches.plan(["x" * 300, "b"], network="n" * 200), noisy(0, 50)[:, :2])))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize(
    ("stream", "text"),
    [
        (list, "No inference has been seen"),
        (
            lambda: [batches.batch(batches.inferences(PLAN, 5, errors={0: "Oops"}))],
            "failed with Oops",
        ),
        (
            lambda: read_capture(ROOT / "tests/pipe/recordings/armnn/simple.runtime.bin"),
            "does not say",
        ),
    ],
    ids=["empty", "one failure", "Arm NN"],
)
def test_thin_data_is_drawn_as_far_as_it_goes(page, show, stream, text):
    show(stream())
    expect(page.locator("main")).to_contain_text(text)


def test_a_collectors_page_keeps_up_and_keeps_the_readers_choices(page):
    views, (first, second) = LiveViews(), incident()
    views.write(first)
    with closing(Server("127.0.0.1:0", lambda _: ("text/plain", b""), views.routes())) as server:
        page.goto(server.url)
        expect(page.locator("#figures")).to_contain_text("600")
        page.get_by_label("Search layers").fill("layer9")
        views.write(second)
        expect(page.locator("#figures")).to_contain_text("650")
        expect(page.locator(NAME_CELLS)).to_have_text(["layer9"])
        page.goto("about:blank")
