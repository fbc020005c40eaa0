"""Reads the report's page, and works it as a person would."""

from urllib.parse import parse_qsl, urlsplit

import pytest

_UNITS = {"ns": 1, "µs": 1e3, "ms": 1e6, "s": 1e9, "k": 1e3, "M": 1e6, "G": 1e9}


def number(text):
    """A figure as the page writes it: a time in ns, a rate, a count, or a share from 0 to 1."""
    value, _, unit = text.replace("\N{MINUS SIGN}", "-").replace(",", "").partition(" ")
    return float(value[:-1]) / 100 if value[-1] == "%" else float(value) * _UNITS.get(unit, 1)


def near(value, tolerance=0.006):
    """Equal to three figures. A quantile of `report --json` needs a `tolerance` of 0.02."""
    return pytest.approx(value, rel=tolerance, abs=0.0006)


def table(page):
    """The table's cells, by the line's name and the column's title."""
    titles, *rows = page.locator("#layers tr").evaluate_all(
        """rows => rows.map(row => [...row.cells].map(
            cell => (cell.querySelector(".label") ?? cell).textContent))"""
    )
    return {row[0]: dict(zip(titles, row, strict=True)) for row in rows}


def figures(page):
    """The headline figures: a dictionary for each side or phase."""
    return page.locator("#figures dl").evaluate_all(
        """lists => lists.map(list => Object.fromEntries(
            [...list.children].map(pair => [...pair.children].map(part => part.textContent))))"""
    )


def points(page, chart, dataset=0):
    return page.evaluate("([id, n]) => Chart.getChart(id).data.datasets[n].data", [chart, dataset])


def frames(page):
    """The flame graph's frames by name, each with its share of the width and its description."""
    found = page.locator("#flame button").evaluate_all(
        "nodes => nodes.map(node => [node.ariaLabel, parseFloat(node.style.width) / 100])"
    )
    return {text.rpartition(": ")[0]: (width, text.rpartition(": ")[2]) for text, width in found}


def address(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def drag(page, first, last):
    """Drag over the latency chart, from one inference to another."""
    page.locator("#latency").scroll_into_view_if_needed()
    box = page.locator("#latency").bounding_box()
    for inference, then in ((first, page.mouse.down), (last, page.mouse.up)):
        x = page.evaluate("n => Chart.getChart('latency').scales.x.getPixelForValue(n)", inference)
        page.mouse.move(box["x"] + x, box["y"] + 100, steps=2)
        then()


class Mouse:
    def __init__(self, page):
        self.page = page

    def press(self, control):
        control.click()

    def pick(self, label, caption):
        self.page.get_by_label(label).select_option(label=caption)

    def span(self, which, first, last):
        if which == "baseline":
            self.page.keyboard.down("Shift")
        drag(self.page, first, last)
        self.page.keyboard.up("Shift")


class Keyboard(Mouse):
    def press(self, control):
        control.focus()
        self.page.keyboard.press("Enter")

    def pick(self, label, caption):
        choices = self.page.get_by_label(label)
        steps = choices.locator("option").all_inner_texts().index(caption)
        steps -= choices.evaluate("list => list.selectedIndex")
        for _ in range(abs(steps)):
            choices.press("ArrowDown" if steps > 0 else "ArrowUp")

    def span(self, which, first, last):
        if which == "baseline":
            self.press(self.page.get_by_role("button", name="Compare with earlier"))
        self.page.get_by_label(f"First inference of the {which}").select_text()
        for end, key in (first, "Tab"), (last, "Enter"):
            self.page.keyboard.insert_text(str(end))
            self.page.keyboard.press(key)
