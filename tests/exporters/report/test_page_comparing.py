"""Ranges, comparisons and the address, in a real browser, against the commands' JSON."""

import re

import numpy as np
from playwright.sync_api import expect

from layertap.exporters.report.page import data
from layertap.pipe.model import Fallback
from tests.cli.test_investigating import answer, command
from tests.support import batches
from tests.support.incidents import HEAVIEST, NAMES, USUAL_NS, in_turn, recorded
from tests.support.page import address, figures, frames, near, number, points, table

SLOW = NAMES[HEAVIEST]


def jittered(count):
    return USUAL_NS * np.random.default_rng(0).lognormal(0, 0.03, (count, len(USUAL_NS)))


def fallback():
    """200 inferences, and 200 more in which one layer is on CpuRef and 4 times as slow."""
    before = batches.plan(NAMES)
    moved = {SLOW: {"backend": "CpuRef", "fallbacks": (Fallback("CpuAcc", "dilated"),)}}
    times_ns = jittered(400)
    times_ns[200:, HEAVIEST] *= 4
    after = batches.plan(network=before.network, rows=moved)
    return list(in_turn((before, times_ns[:200]), (after, times_ns[200:])))


def test_every_figure_follows_a_range_and_back_undoes_it(page, show, user, tmp_path):
    show(stream := fallback())
    user.span("range", 150, 260)
    first, last = map(int, address(page)["range"].split("-"))
    assert abs(first - 150) <= 1 and abs(last - 260) <= 1
    starts_ns = (
        np.concatenate([x.inferences[0].start_ns for x in stream]) + batches.ANCHOR.offset_ns
    )
    since, until = (f"{ns // 10**9}.{ns % 10**9:09}" for ns in starts_ns[[first, last + 1]])
    capture = recorded(tmp_path / "run.ltap", stream)
    (network,) = answer("report", capture, "--since", since, "--until", until)["networks"]

    (shown,) = figures(page)
    assert number(shown["Inferences"]) == network["inferences"]
    assert number(shown["Total"]) == near(network["total_ns"])
    assert number(shown["99th percentile"]) == near(network["p99_ns"], 0.02)
    slow_ns = sum(layer["total_ns"] for layer in network["layers"] if layer["name"] == SLOW)
    assert number(table(page)[SLOW]["Share"]) == near(slow_ns / network["total_ns"])
    assert frames(page)[SLOW][0] == near(slow_ns / network["total_ns"])
    offered = page.locator("#choose-inference option").evaluate_all("all => all.map(x => +x.value)")
    assert first <= min(offered) and max(offered) <= last

    user.span("baseline", 20, 100)
    assert [number(side["Inferences"]) for side in figures(page)] == near(
        [81, last + 1 - first], 0.03
    )
    while address(page):
        page.go_back()
    assert [side["Inferences"] for side in figures(page)] == ["400"]


def test_a_finding_opens_the_comparison_around_its_onset_and_the_address_holds_it(page, show, user):
    show(fallback())
    assert page.evaluate("Chart.getChart('latency').onsetLabels[0].text") == "1 Backend fallback"
    user.press(page.get_by_role("button", name="Compare before and after").first)
    assert address(page) == {
        "network": "net",
        "baseline": "0-199",
        "range": "200-399",
        "layer": SLOW,
    }
    inference = page.locator("#choose-inference option").nth(1).inner_text()
    user.pick("Inference of the timeline", inference)
    page.reload()

    name, line = next(iter(table(page).items()))
    assert (name, line["Backend"]) == (SLOW, "CpuAcc → CpuRef")
    assert number(line["Change"]) == near(3 * USUAL_NS[HEAVIEST], 0.3)
    assert line["Change"] in frames(page)[SLOW][1]
    red, green, *_ = (
        page.locator("#flame")
        .get_by_label(f"{SLOW}:")
        .evaluate(r"frame => frame.style.backgroundColor.match(/\d+/g).map(Number)")
    )
    assert red > 2 * green
    medians_ns = [point["y"] for point in points(page, "latency")]
    assert None not in medians_ns and medians_ns[-1] > 3 * medians_ns[0]
    expect(page.locator("#choose-inference option:checked")).to_have_text(inference)


def test_stalls_that_no_layers_median_shows_are_pointed_out(page, show, user):
    times_ns = np.full((200, 5), 1000)
    times_ns[np.arange(100, 200), np.arange(100) % 5] += 9000
    show(in_turn((batches.plan("abcde"), times_ns)), "#baseline=0-99&range=100-199")
    expect(page.locator("#figures-note")).to_contain_text("medians changed by only 0 ns")
    user.pick("Compare Medians", "Means")
    assert number(table(page)["a"]["Change"]) == near(9000 / 5)


def test_onsets_that_are_close_share_a_label(page, show):
    times_ns = jittered(600)
    times_ns[300:, np.argsort(USUAL_NS)[-2:]] *= 5
    show(in_turn((batches.plan(NAMES), times_ns)))
    (label,) = page.evaluate("Chart.getChart('latency').onsetLabels")
    assert sorted(re.findall(r"(\d) Slower layer", label["text"])) == ["1", "2"]
    assert page.locator(".finding .number").all_inner_texts() == ["1", "2"]


def test_diff_writes_the_same_comparison_of_two_captures(page, tmp_path):
    a, b = (recorded(tmp_path / f"{n}.ltap", [batch]) for n, batch in enumerate(fallback()))
    command("diff", a, b, "--html", tmp_path / "diff.html", "--fail-above", "5%", status=3)
    page.goto((tmp_path / "diff.html").as_uri())
    expect(page.locator("#findings")).to_contain_text("dilated")
    shown = table(page)
    for layer in answer("diff", a, b)["networks"][0]["layers"]:
        sides = [number(shown[layer["name"]][side]) for side in "AB"]
        assert sides == near([layer["before_ns"], layer["after_ns"]])
    assert shown[SLOW]["Backend"] == "CpuAcc → CpuRef"


def test_a_history_too_long_for_the_page_is_estimated_and_says_so(page, show, monkeypatch):
    monkeypatch.setattr(data, "_MAX_CELLS", 2 * 22 * 100)  # 100 samples of 22 rows
    show(fallback(), "#range=200-399")
    (shown,) = figures(page)
    assert number(shown["Inferences"].removeprefix("about ")) == near(200, 0.03)
    expect(page.locator("#figures-note")).to_have_text("Estimated from 50 sampled inferences.")


def seldom_timed():
    """As from a tap: twice 200 calls, of which one in 20 has layer times. Then a layer triples."""
    plan, times_ns = batches.plan(NAMES), jittered(400)
    times_ns[200:, HEAVIEST] *= 3
    untimed = {"untimed": [index for index in range(200) if index % 20 != 5]}
    return list(in_turn((plan, times_ns[:200], untimed), (plan, times_ns[200:], untimed)))


def test_calls_without_layer_times_are_in_the_charts_and_in_no_layer_s_figures(page, show):
    show(seldom_timed(), "#baseline=0-199&range=200-399&inference=300")
    assert [side["Inferences"] for side in figures(page)] == ["200", "200"]
    medians_ns = {point["first"]: point["y"] for point in points(page, "latency")}
    assert medians_ns[200] - medians_ns[191] == near(2 * USUAL_NS[HEAVIEST], 0.1)
    assert number(table(page)[SLOW]["Change"]) == near(2 * USUAL_NS[HEAVIEST], 0.1)
    expect(page.locator("#layers-note")).to_contain_text("come from 20 inferences")
    expect(page.locator("#timelines-note")).to_contain_text("Its layers were not timed.")


def test_diff_s_page_compares_the_layers_of_seldom_timed_captures(page, tmp_path):
    a, b = (recorded(tmp_path / f"{n}.ltap", [batch]) for n, batch in enumerate(seldom_timed()))
    command("diff", a, b, "--html", tmp_path / "diff.html")
    page.goto((tmp_path / "diff.html").as_uri())
    name, line = next(iter(table(page).items()))
    assert name == SLOW and number(line["A"]) == near(USUAL_NS[HEAVIEST], 0.05)
    assert [number(side["Outside layers"]) for side in figures(page)] == [0, 0]
