"""HTML reports, in a real browser where there is one."""

import json
import os
import shutil
import time
from contextlib import closing

import pytest

from llmtop.engine.monitor.keeper import Keeper
from scripts.made_up_history import MadeUpServer
from tests.helpers import DATA, run

MARKUP = '<img src=x onerror="window.ran=1"></script><a href="https://example.invalid">x</a>'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = os.environ.get("LLMTOP_TEST_BROWSER") or shutil.which("chromium")
    if not program:
        pytest.skip("There is no browser. Install chromium, or set LLMTOP_TEST_BROWSER.")
    with playwright.sync_playwright() as driver, closing(driver.chromium.launch(executable_path=program)) as browser:
        yield browser


def opened(browser, path, scheme="light"):
    """Opens a page at a phone's width, and checks that it asks for nothing, runs nothing foreign, and fits."""
    page = browser.new_page(viewport={"width": 360, "height": 740}, color_scheme=scheme)
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-drawn]", timeout=120_000)
    assert not trouble
    assert page.evaluate("window.ran") is None
    assert not page.locator("main img, main a[href], main a[*|href]").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    return page


@pytest.fixture
def history_page(tmp_path):
    server = MadeUpServer(time.time() - 600, name=MARKUP)
    with closing(Keeper(tmp_path / "history.sqlite", 86400, print)) as keeper:
        for update in (*server.serve(30), *server.serve(10, slowdown=4), server.stop()):
            keeper.add(update.rows)
    run("history", "--store", keeper.path, "-o", tmp_path / "page.html")
    return tmp_path / "page.html"


def test_a_name_that_is_markup_is_escaped(history_page):
    text = history_page.read_text()
    assert "Clients waited" in text and "&lt;img src=x" in text and "<img" not in text


def test_a_history_draws_its_requests_its_incident_and_its_stages(browser, history_page):
    page = opened(browser, history_page, "dark")
    assert MARKUP in page.inner_text("main")
    assert page.locator(".scatterlayer .point").count() == 40
    assert {"incident", "mostly decode"} <= set(page.locator(".legendtext").all_text_contents())
    assert page.locator(".iciclelayer .slice").count() > 20
    page.locator(".scatterlayer .point").nth(10).hover(force=True)
    assert "4 out" in page.wait_for_selector(".hovertext").text_content()


def test_a_stage_whose_name_is_markup_stays_text_in_a_profile_and_a_diff(browser, tmp_path):
    recording = tmp_path / "a.json"
    recording.write_text((DATA / "recording-v1.json").read_text().replace('"ffn_up"', json.dumps(MARKUP)))
    for words in (("profile", recording), ("diff", recording, recording)):
        run(*words, "-o", tmp_path / "page.html")
        assert MARKUP in opened(browser, tmp_path / "page.html").locator(".ytick text").all_text_contents()
