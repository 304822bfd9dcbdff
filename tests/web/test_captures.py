"""The pages of captures and schedules say what is so, also after an outage."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.browser import press, tab, visit
from tests.support.capture_fleet import LocalCollector, pipeline
from warpwatch_analysis.profiles.diagnoses.measures.idle_spans import Cause

OUTAGE_ERRORS = ("net::ERR_", "503", "Failed to fetch")


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("captures")) as collector:
        yield collector


@pytest.fixture(scope="module")
def page(browser, collector):
    with tab(browser, collector.url, collector.token("admin", "ada"), (*OUTAGE_ERRORS, "400", "404")) as page:
        yield page


@pytest.fixture
def new_host(collector):
    with ThreadPoolExecutor() as pool:  # Enrolling needs an event loop, and Playwright holds this thread's.
        yield lambda *args, **offer: pool.submit(collector.host, *args, **offer).result()
    collector.clear()


def check_readable(page, cell, *widths):
    """All of the cell is on the screen without scrolling sideways, and nothing covers it."""
    is_uncovered = """(cell) => {
        scrollBy(0, cell.getBoundingClientRect().top - innerHeight / 2);
        const { left, right, top } = cell.getBoundingClientRect();
        return [left + 2, right - 2].every((x) => cell.contains(document.elementFromPoint(x, top + 4)));
    }"""
    usual = page.viewport_size
    for width in widths:
        page.set_viewport_size(usual | {"width": width})
        assert cell.evaluate(is_uncovered), width
    page.set_viewport_size(usual)


def test_a_schedule_is_warned_of_edited_and_shows_its_last_run(page, collector, new_host):
    host = new_host(labels={"site": "New York"}, max_seconds=5)
    visit(page, "/schedules")
    press(page, "New schedule")
    typed = {"Name": "daily ", "Workload": "detectr", "Labels": "site = New York", "Hosts each time": "2"}
    for label, text in (typed | {"Seconds": "5000"}).items():
        page.get_by_label(label, exact=True).fill(text)
    press(page, "Add")
    dialog, row = page.get_by_role("dialog"), page.get_by_role("row").last
    expect(dialog.get_by_role("alert")).to_have_text("The number of seconds must be at most 3,600.")
    page.get_by_label("Seconds").fill("8")
    press(page, "Add")
    expect(page.locator(".toast")).to_contain_text("daily is saved, but check it. None of its hosts offers")
    expect(page.locator("main")).to_contain_text(re.compile("Did you mean 'detector'.*allows up to 5 s"))
    expect(row).to_contain_text(re.compile("Nothing captured.*'detectr'.*site=New York, 2 each time8"))
    check_readable(page, row.locator("[data-title='Last run']"), 1100, 1360)

    press(page, "Edit")
    expect(page.get_by_label("Hosts each time")).to_have_value("2")
    collector.client.edit_schedule("daily", jitter_s=6 * 86_400)  # someone else's change, meanwhile
    page.get_by_label("Workload", exact=True).fill("detector ")
    page.get_by_label("Seconds").fill("4")
    press(page, "Save")
    expect(dialog).to_have_count(0)
    (schedule,) = collector.client.schedules()
    assert (schedule.workload, schedule.seconds, schedule.max_hosts) == ("detector", 4, 2)
    assert (schedule.selector, schedule.every_s, schedule.jitter_s) == ({"site": "New York"}, 86_400, 518_400)

    collector.captures.schedules.run_due(schedule.next_run)
    visit(page, "/captures?schedule=daily")
    expect(page.get_by_role("row").last).to_contain_text(re.compile(r"^Starts at .*Queued"))
    visit(page, "/schedules")
    expect(row).to_contain_text(re.compile("1 queued.*The next capture starts at"))
    expect(row).not_to_contain_text("taken")

    collector.client.add_schedule("now", every_s=3600, jitter_s=0, host=host.name)
    host.report(host.told("request"), "refused", message="Not today.")
    expect(row).to_contain_text(re.compile("1 refused.*Not today"))


def test_a_capture_is_followed_through_an_outage_and_compared_when_its_peer_is_done(
    page, collector, new_host
):
    slow, peer = new_host(), new_host()
    ours, theirs = collector.client.request_captures(slow.name, compare_with=peer.name)
    request, peers_request = slow.told("request"), peer.told("request")
    slow.report(request, "running")
    visit(page, f"/captures/{ours.id[:8]}")
    expect(page.locator(".about")).to_contain_text("Running")
    page.context.set_offline(True)
    expect(page.get_by_text("Cannot reach the collector")).to_be_visible()
    start_ms = time.time_ns() // 10**6
    slow.deliver(request, window_start_ms=start_ms)
    page.context.set_offline(False)
    expect(page.locator(".verdict")).to_contain_text(f"its peer {peer.name} is still queued")
    expect(page.get_by_text("Cannot reach the collector")).to_have_count(0)
    expect(page.get_by_role("link", name="Compare with")).to_have_count(0)
    page.get_by_text("Evidence").first.click()
    expect(page.locator(".finding .facts").first).to_contain_text(re.compile(r"Time lost[\d.]+ ms.*\d%"))

    visit(page, f"/compare/{ours.id}?baseline={theirs.id}")
    expect(page.locator(".verdict")).to_have_text("The comparison appears when both captures are done.")
    collector.restart()
    peer.connect().deliver(peers_request, pipeline(tracker_us=10), window_start_ms=start_ms + 24_000)
    expect(page.locator(".verdict")).to_contain_text("The two were taken 24 s apart.")
    expect(page.get_by_role("table", name="idle time")).to_contain_text("CPU stage: tracker")
    expect(page.locator("table", has_text="cpu_stage")).to_have_count(0)
    check_readable(page, page.locator("[data-title=Verdict]").first, 390)
    visit(page, f"/captures/{ours.id}")
    expect(page.locator(".verdict")).to_contain_text(
        "Compare with its healthy peerThe two were taken 24 s apart"
    )
    collector.client.delete_capture(theirs.id)
    expect(page.locator(".verdict")).to_contain_text("The capture of its peer was deleted.")


@pytest.mark.parametrize(
    ("cut", "route", "shown"),
    [
        ("**/api/v1/info", "/settings", ".facts"),  # a part that is drawn once
        ("**/static/pages/workloads.js", "/workloads", "h1"),  # a page's own script
    ],
)
def test_a_page_that_is_opened_in_an_outage_recovers(page, cut, route, shown):
    for pattern in (cut, "**/api/v1/session"):
        page.route(pattern, lambda request: request.abort())
    with page.expect_event("requestfailed", lambda request: request.url.endswith(("/info", "/session"))):
        visit(page, route)
    expect(page.locator("main")).to_contain_text(re.compile("Check that (it|the collector) is running"))
    page.unroute_all()
    expect(page.locator(f"main {shown}").first).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("is running")


def test_an_analysis_is_cancelled(page, collector, tmp_path):
    collector.captures.workers.warm_up()
    os.kill(collector.captures.workers._spare._process.pid, signal.SIGSTOP)  # an analysis that takes long
    (path := tmp_path / "long.wwtrace").write_bytes(pipeline())
    visit(page, f"/captures/{collector.client.upload_capture(path).id}")
    press(page, "Cancel")
    expect(page.locator(".verdict")).to_contain_text("Cancelled by ada")


def test_several_files_are_taken_at_once_and_one_is_compared_and_deleted(page, collector, tmp_path):
    paths = [tmp_path / name for name in ("first.wwtrace", "empty.wwtrace", "junk.txt", "last.wwtrace")]
    for path, data in zip(paths, (pipeline(), b"", b"junk", pipeline()), strict=True):
        path.write_bytes(data)
    visit(page, "/captures")
    page.locator("input[type=file]").set_input_files(paths)
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile("first.* is uploaded.*is empty.*last.* is uploaded"))
    expect(dialog).to_contain_text("junk.txt could not be analysed.")
    other = collector.client.upload_capture(paths[0], host="edge-9", workload="ranker")
    collector.reaches(other, "done")
    dialog.get_by_role("link", name="last.wwtrace").click()
    press(page, "Compare")
    expect(page.get_by_label("Baseline")).to_contain_text("ranker on edge-9, first.wwtrace")
    press(page, "Cancel")

    id = re.search(r"captures/(\w+)", page.url)[1]
    press(page, "Delete")
    dialog.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("table", name="captures")).to_contain_text("first.wwtrace")
    expect(page.locator("main")).not_to_contain_text("last.wwtrace")
    check_readable(page, page.locator("[data-title=Verdict]").first, 390)
    visit(page, f"/captures/{id}")
    expect(page.locator("main")).to_contain_text("was deleted by ada")
    expect(page.get_by_role("button", name="Try again")).to_have_count(0)

    page.locator(".toast").evaluate_all("(toasts) => toasts.forEach((each) => each.remove())")
    held = []
    visit(page, f"/captures/{other.id}")
    page.route(f"**/captures/{other.id}", lambda route: held.append(route), times=1)
    press(page, "Delete")
    dialog.get_by_role("button", name="Delete").click()
    expect(dialog.get_by_role("button", name="Cancel")).to_be_disabled()
    visit(page, "/schedules")
    held[0].continue_()
    expect(page.locator(".toast")).to_contain_text("The capture is deleted.")
    assert page.url.endswith("/schedules")


def test_each_cause_of_idle_time_has_its_own_colour(page):
    colours = page.evaluate("async () => (await import('/static/timeline/look.js')).CAUSES")
    assert len({colours[cause.name.lower()] for cause in Cause}) == len(Cause)
