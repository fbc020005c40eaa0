"""A real browser for the page's tests."""

from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from layertap.exporters.report.page import PageData, render_html
from tests.support.incidents import HOSTILE, history_of
from tests.support.outside import program
from tests.support.page import Keyboard, Mouse

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium", "chromium"))


@pytest.fixture
def page(browser):
    """A tab that must end with nothing on its console, and with no name having run."""
    with closing(browser.new_page(viewport={"width": 1240, "height": 900})) as page:
        complaints, page.requests = [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
        assert [text for text in complaints if "net::ERR_" not in text] == []
        assert page.evaluate("window.hit") is None


@pytest.fixture
def show(page, tmp_path):
    """Opens the page of some batches, as a file."""

    def show(stream, address=""):
        path = tmp_path / "report.html"
        path.write_bytes(render_html(PageData(history_of(stream).snapshot()).whole(), HOSTILE[0]))
        page.goto(path.as_uri() + address)
        assert page.requests == [path.as_uri()]

    return show


@pytest.fixture(params=[Mouse, Keyboard])
def user(request, page):
    return request.param(page)
