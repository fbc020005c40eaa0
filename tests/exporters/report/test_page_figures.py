"""The page's figures, groups and timelines in a real browser, against `report --json`."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from layertap.analysis.groups import groups
from layertap.exporters.report.document import document
from layertap.pipe import read_capture
from layertap.pipe.model.inferences import Failure
from tests.support import batches
from tests.support.incidents import HOSTILE, NAMES, history_of, in_turn, noisy
from tests.support.outside import ROOT, eventually
from tests.support.page import address, figures, frames, near, number, points, table
from tests.support.whole_calls import at_lengths, generation, looping_calls, token_ns, transformer


def reported(*runs):
    return document(history_of([batches.batch(*runs)]).snapshot())["networks"][0]


def test_groups_have_the_reports_totals_and_the_flame_graph_zooms(page, show, user):
    runs = at_lengths(transformer(), [1, 2, 3] * 10, token_ns())
    network = reported(runs)
    show([batches.batch(runs)])
    assert "view0" not in table(page) and "3 views, each at almost no cost" in table(page)
    for by, caption in ("op", "Operator"), ("backend", "Backend"), ("module", "Module"):
        user.pick("Group by", caption)
        shares = {
            g["name"]: g["subtotal_ns"] / network["total_ns"] for g in groups(network["layers"], by)
        }
        name = {"op": "MatMul", "backend": "CpuAcc", "module": "model"}[by]
        assert number(table(page)[name]["Share"]) == near(shares[name])
    assert number(table(page)["mlp"]["p50"]) == near(2 * 21_000)
    user.press(page.get_by_label("Open model.layers.*.mlp.up"))
    assert number(table(page)["up1"]["Share"]) == near(4 / 33)

    blocks = page.evaluate("Chart.getChart('timelines').data.blocks.filter(({y}) => y)")
    assert [block["names"][0] for block in blocks] == ["layers.0", "layers.1", "layers.2"]

    assert frames(page)["model.layers.*.mlp"][0] == near(shares["model.layers.*.mlp"])
    user.press(page.locator("#flame").get_by_label("model.layers.*.mlp:"))
    assert frames(page)["model.layers.*.mlp.up"][0] == near(4 / 7) and "head" not in frames(page)
    for key in ("ArrowDown", "ArrowRight", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#latency-title")).to_have_text("down0 over time")
    page.keyboard.press("Escape")
    page.get_by_label("Fold repeated blocks").press("Space")
    assert frames(page)["model.layers.2.mlp"][0] == near(7 / 33)


def test_every_figure_follows_a_shape_however_rare(page, show, user):
    """The shape's layers cost more the later they run, and there are more than fit the table."""
    plan = batches.symbolic_plan([f"layer{i}" for i in range(600)])
    each_ns, lengths = np.arange(100, 700), [*range(1, 11)] * 3
    show([batches.batch(at_lengths(plan, [*lengths, 90, 90, *lengths], each_ns))])
    network = reported(at_lengths(plan, [90, 90], each_ns))
    user.pick("Input All", "input 90x8")
    (shown,) = figures(page)
    assert (shown["Inferences"], number(shown["Median"])) == ("2", near(network["p50_ns"], 0.02))
    expect(page.locator("#inference-facts dd").first).to_have_text("input 90x8")
    assert [point["x"] for point in points(page, "latency")] == [30, 31]
    assert number(table(page)["500 more"]["Share"]) == near(each_ns[:500].sum() / each_ns.sum())
    assert table(page)["layer599"]["Order"] == "600"

    page.get_by_label("Search layers").fill("LAYER7 cpuacc")
    shown, layer = table(page)["layer7"], network["layers"][7]
    assert number(shown["p50"]) == near(layer["p50_ns"], 0.02)
    assert number(shown["FLOP/s"]) == near(layer["flops_per_second"])
    user.press(page.get_by_role("button", name="Order"))
    assert list(table(page))[:2] == ["layer7", "layer70"]


def test_the_median_of_two_samples_is_between_them(page, show):
    runs = batches.inferences(batches.plan("a"), np.array([[1000], [3000]] * 12))
    show([batches.batch(runs)])
    assert {point["y"] for point in points(page, "latency")} == {2000}
    assert set(reported(runs)["windows"]["p50_ns"][:-1]) == {2000}


def test_prefill_and_decode_are_apart_and_latency_is_drawn_against_size(page, show, user):
    runs = generation(prompts=range(10, 90, 10))
    phases = reported(runs)["phases"]
    show([batches.batch(runs)])
    for shown, (name, phase) in zip(figures(page)[1:], phases.items(), strict=True):
        assert number(shown["Total"]) == near(phase["total_ns"])
        head_ns = phase["layers"][-1]["total_ns"] / phase["inferences"]
        assert number(table(page)["head"][name.title()]) == near(head_ns)
    assert frames(page)["prefill"][0] == near(
        phases["prefill"]["total_ns"] / runs.duration_ns.sum()
    )
    assert page.locator("#latency-legend button").all_inner_texts() == [
        "prefill median",
        "decode median",
    ]
    fitted = {point["x"]: point["y"] for point in points(page, "sizes", 2)}
    assert [fitted[20], fitted[60]] == near([20 * 33_000, 60 * 33_000], 0.05)

    dot = page.evaluate("(({x, y}) => ({x, y}))(Chart.getChart('sizes').getDatasetMeta(0).data[3])")
    page.locator("#sizes").click(position=dot)
    expect(page.locator("#timelines-note")).to_contain_text("Inference 30, a prefill, took")

    user.pick("Phase", "Decode")
    assert figures(page)[0]["Inferences"] == "72"
    assert number(figures(page)[0]["Tokens a second"]) == near(1e9 / 33_500)
    assert {point["x"] for point in points(page, "sizes")} == {1}


def test_the_whole_call_is_in_the_table_and_the_timelines(page, show):
    show([batches.batch(looping_calls())], "#sort=order")
    shown = table(page)
    assert [f"{name} {line['Share']}" for name, line in shown.items()][3:] == [
        "(inputs) 20.0%", "(planning) 15.0%", "(resume) 10.0%", "(other) 5.0%",
    ]  # fmt: skip
    assert [shown[name]["Calls"] for name in ("loop", "body", "branch")] == ["1", "4", "0"]
    lefts = [name.bounding_box()["x"] for name in page.locator("#layers .label").all()]
    assert lefts[0] < lefts[1] < lefts[2]
    bars = {bar["name"]: bar["x"] for bar in points(page, "timelines")}
    ends = [end for name in ("(inputs)", "(planning)", "loop", "(resume)") for end in bars[name]]
    assert ends == near([0, 2000, 2000, 3500, 3500, 4500, 9000, 10_000])
    expect(page.locator("#inference-facts")).to_contain_text("minor_faults 3")
    expect(page.locator("#layers .name").first).to_contain_text("loop own time")
    expect(page.locator("#longest li").first).to_have_text("body4.00 µs usually 4.00 µs")


def test_a_failure_has_its_layer_and_reason_and_a_node_without_a_row_is_found(page, show):
    plan = batches.plan(network=replace(batches.plan().network, omitted=(("/Shape", "folded"),)))
    runs = batches.inferences(plan, 1000, 5, errors={2: Failure("ExecutionError", "index 9 of 8")})
    runs.layer_ns[2, 0], runs.layer_start_ns[2, 0] = 1000, runs.start_ns[2]
    show([batches.batch(runs)], "#inference=2&search=shape")
    for place in ("#errors", "#timelines-note"):
        expect(page.locator(place)).to_contain_text("with ExecutionError in relu: index 9 of 8.")
    expect(page.locator("#nodes")).to_have_text("/Shape: folded.")


def test_names_stay_text_on_the_page_and_in_the_address(page, show):
    names = [*HOSTILE, "a&by=op#%41 +", "__proto__", "\ud800"]
    times_ns = noisy(0, 600)
    times_ns[300:, 0] *= 3
    plan = batches.tree_plan(dict.fromkeys([*names, *NAMES[len(names) :]]), HOSTILE[1])
    show(in_turn((plan, times_ns)), f"#search={HOSTILE[0][:-1]}x&range=x&by=y&zoom=z&sort=-&size=%")
    assert page.title() == f"{HOSTILE[0]} · layertap"
    expect(page.locator("#findings")).to_contain_text(HOSTILE[0])
    page.get_by_label("Search layers").fill("")
    spelt = [*names[:4], r"\u001b]0;title\u0007\u001b[2J", *names[5:-1], r"\ud800"]
    assert set(spelt) < table(page).keys()
    for name in spelt[0], spelt[-3], spelt[-1]:
        page.locator("#layers").get_by_role("button", name=name, exact=True).click()
        assert address(page)["layer"] == name
        page.reload()
        expect(page.locator("#latency-title")).to_have_text(f"{name} over time")
    for chart in page.locator("canvas:visible").all():  # draws the tooltips
        for x in (100, 400):
            chart.hover(position={"x": x, "y": 40})


def test_on_a_phone_names_wrap_at_separators_and_the_backend_is_in_view(page, show):
    page.set_viewport_size({"width": 390, "height": 700})
    names = ["/encoder/layer.0/attention/output/LayerNorm/ReduceMean", "x" * 300]
    show(in_turn((batches.plan(names, network="n" * 200), noisy(0, 50)[:, :2])), "#sort=order")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator(".scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
    expect(page.locator("#layers small:visible").first).to_have_text("Conv · CpuAcc")
    lines_of_each_word = page.locator("#layers .label span").first.evaluate(
        """name => [...name.childNodes].filter(node => node.data).map(node => {
            const range = new Range();
            range.selectNode(node);
            return range.getClientRects().length;
        })"""
    )
    assert lines_of_each_word == [1] * 8


@pytest.mark.parametrize(
    ("stream", "text"),
    [
        (list, "No inference has been seen"),
        (
            lambda: [batches.batch(batches.inferences(batches.plan(), 5, errors={0: "Oops"}))],
            "failed with Oops",
        ),
        (
            lambda: [batches.batch(batches.inferences(batches.plan(), 5, untimed=[0]))],
            "(not timed)",
        ),
        (
            lambda: read_capture(ROOT / "tests/pipe/recordings/armnn/simple.runtime.bin"),
            "does not say",
        ),
    ],
    ids=["empty", "one failure", "none timed", "Arm NN"],
)
def test_thin_data_is_drawn_as_far_as_it_goes(page, show, stream, text):
    show(stream())
    expect(page.locator("main")).to_contain_text(text)
    page.evaluate("location.hash = 'range=7-9&baseline=90-99&shape=none&inference=8'")
    eventually(lambda: page.evaluate("view.shape") == "none")
