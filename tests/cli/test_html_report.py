"""The HTML report in a real browser, under its own Content-Security-Policy and without a network."""

import re
import shutil

import pytest

from tests.support.browser import chromium, tab
from tests.support.pipeline_trace import analysis_of, pipeline
from tests.support.timeline_gap import check_longest_gap, crowded_trace
from warpwatch.render.html import html_report

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium")
NAME = "</script><img src=x onerror=alert(1)>"
PATIENCE_MS = 60_000
KERNEL_PIXELS = """() => {
  const canvas = document.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, at) => at % 4 === 0 && red === 0 && data[at + 1] === 0x72).length;
}"""


def test_the_timeline_draws_zooms_and_works_by_keyboard(tmp_path):
    path = tmp_path / "report.html"
    path.write_text(html_report(analysis_of(pipeline(12, tracker=25_000, name=NAME)), NAME), encoding="utf-8")
    complaints, requests = [], []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        status = page.get_by_role("status")
        expect(status).to_contain_text("Point at an event", timeout=PATIENCE_MS)
        expect(page.locator("img")).to_have_count(0)
        expect(page.locator("h1 code").first).to_have_text("tracker")

        page.get_by_role("application").focus()
        for key in ("ArrowDown", "ArrowDown", "n", "Enter"):
            page.keyboard.press(key)
        expect(status).to_contain_text(f"{NAME}: 1.99 ms", timeout=PATIENCE_MS)
        zoomed = drawn_kernel_pixels(page)
        page.keyboard.press("0")
        assert zoomed > 2 * drawn_kernel_pixels(page) > 0

        page.get_by_role("button", name="Show", exact=True).first.click()
        expect(status).to_contain_text(re.compile(r"A gap of 2\d.* ms.*mostly CPU stage: tracker"))
        box = page.locator("canvas").bounding_box()
        page.mouse.move(box["x"] + 150 + (box["width"] - 150) / 2, box["y"] + 60)
        expect(status).to_contain_text(re.compile("^CPU stage: tracker"), timeout=PATIENCE_MS)
    assert (complaints, requests) == ([], [path.as_uri()])


def test_the_longest_gap_is_shown_with_its_launching_thread(tmp_path):
    path = tmp_path / "report.html"
    path.write_text(html_report(analysis_of(crowded_trace()), "crowded"), encoding="utf-8")
    with chromium() as browser, tab(browser, path.as_uri(), offline=True) as page:
        page.goto(path.as_uri())
        check_longest_gap(page)


def drawn_kernel_pixels(page):
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate(KERNEL_PIXELS)
