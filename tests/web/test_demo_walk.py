"""A person's way through the demo fleet, in a real browser. Any console error fails a test."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import press, settled, tab, visit
from tests.support.demo import Up
from tests.support.waiting import until


@pytest.fixture(scope="module")
def demo(browser, tmp_path_factory):
    with Up(tmp_path_factory.mktemp("demo"), "--demo", "--data", tmp_path_factory.mktemp("unused")) as up:

        def diagnosed():
            found = up.client.incidents(host="edge-17")
            return any(each.diagnosis and each.diagnosis.state == "done" for each in found)

        until(diagnosed, "the diagnosis of edge-17", 240)
        yield up


@pytest.fixture
def page(browser, demo):
    with tab(browser, demo.url, demo.token) as page:
        yield page


def test_three_clicks_lead_from_the_fleet_to_an_idle_gap(page):
    assert "token" not in page.url
    expect(page.locator(".banner.demo")).to_be_visible()
    page.locator(".incidents a", has_text="edge-17").click()
    expect(page.locator(".chart svg").first).to_be_visible()
    page.get_by_role("link", name="Open the capture").click()
    expect(page.locator(".finding").first).to_contain_text("CPU stage")
    expect(page.locator(".timeline")).to_contain_text("Idle: CPU stage")
    press(page, "Go to the longest gap")
    chosen = re.compile(r"A gap of 30.* ms.*mostly CPU stage: tracker \(GPU 0 .*Idle")
    expect(page.locator(".timeline").get_by_role("status")).to_have_text(chosen)
    expect(page.get_by_role("application")).to_be_focused()
    page.wait_for_url(window := re.compile(r"ns=(\d+)_(\d+)"))
    start_ns, end_ns = map(int, window.search(page.url).groups())
    assert 30e6 < end_ns - start_ns < 200e6  # of a trace of a second

    with page.expect_download() as download:
        page.get_by_role("link", name="Download the trace").click()
    assert download.value.path().stat().st_size > 1000
    page.get_by_role("link", name="Compare with its healthy peer").click()
    expect(page.get_by_role("table", name="in all")).to_contain_text("Slower")


def test_a_capture_is_followed_to_its_verdict(page, demo):
    visit(page, "/hosts/serve-02")
    press(page, "Capture")
    page.get_by_label("Seconds").fill("2")
    press(page, "Start")
    expect(page.locator(".verdict.good")).to_be_visible()
    (capture,) = demo.client.captures(host="serve-02")
    assert capture.id in page.url and capture.seconds == 2


def test_an_incident_is_acknowledged_and_silenced(page, demo):
    expect(page.locator(".incidents")).to_contain_text("lab-02")
    (incident,) = demo.client.incidents(host="lab-02")
    visit(page, f"/incidents/{incident.id}")
    press(page, "Acknowledge")
    page.get_by_label("Note").fill("<b>a fan</b>")
    page.keyboard.press("Enter")
    expect(page.locator(".notes")).to_contain_text("<b>a fan</b>")
    press(page, "Silence")
    press(page, "Silence")
    expect(page.locator(".about")).to_contain_text("Silenced")
    assert demo.client.incident(incident.id).silenced_until
    visit(page, "/")
    expect(page.locator(".incidents")).not_to_contain_text("lab-02")


def test_charts_share_a_cursor_and_zoom_into_the_address(page):
    page.keyboard.press("/")
    expect(page.locator(".results a").first).to_be_visible()
    page.keyboard.type("edge-15\n")
    expect(page.locator(".chart", has_text="Supply rails")).to_contain_text("VDD_GPU_SOC")
    settled(page)
    page.locator(".scrub").first.press("ArrowLeft")
    expect(page.locator(".chart .at").last).not_to_be_empty()

    box = page.locator(".scrub").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 20)
    page.mouse.up()
    page.wait_for_url(re.compile(r"from=.*to="))
    expect(page.get_by_role("link", name="Fleet")).to_have_attribute("href", re.compile(r"from=.*to="))


def test_every_page_fits_a_dark_phone(browser, demo):
    incident, capture = demo.client.incidents()[0], demo.client.captures(state="done")[0]
    routes = (
        "/incidents /hosts /hosts/train-02 /workloads /workloads/video-analytics /captures /schedules /query"
    )
    phone = {"viewport": {"width": 375, "height": 700}, "color_scheme": "dark"}
    with tab(browser, demo.url, demo.token, **phone) as page:
        for route in (
            *routes.split(),
            "/settings",
            f"/incidents/{incident.id}",
            f"/captures/{capture.id}",
            "/",
        ):
            visit(page, route)
            assert page.evaluate("() => document.documentElement.scrollWidth") <= 375, route
            assert not page.locator(".problem:not(:empty)").all_inner_texts(), route


def test_a_hung_job_is_not_called_a_straggler(page, demo):
    (hung,) = until(lambda: demo.client.captures(host="train-03", state="done"))
    visit(page, f"/captures/{hung.id}")
    expect(page.locator(".about .badge")).to_have_text("Hang")
    expect(page.locator("main :is(.badge, h3)", has_text="Straggler")).to_have_count(0)
    assert hung.problem == "straggler"


def test_the_demo_says_that_it_ignores_a_data_folder(demo):
    assert "does not use --data" in demo.output


def test_the_sign_in_page_says_that_it_is_a_demo(browser, demo):
    with tab(browser, demo.url) as page:
        page.goto("/")
        expect(page.get_by_label("Token")).to_be_visible()
        expect(page.locator(".banner.demo")).to_be_visible()
