"""Pages on a fleet with awkward names: text stays text, roles hold, and errors are explained."""

import csv
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.browser import press, settled, tab, visit
from tests.support.capture_fleet import LocalCollector, pipeline
from tests.support.paths import DATA
from tests.support.store import delivery
from tests.support.timeline_gap import check_longest_gap, crowded_trace
from warpwatch_analysis.profiles.trace import archive
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS
from warpwatch_proto.catalog import GPU
from warpwatch_proto.samples import Sample, Subject
from warpwatch_proto.v1 import capture_pb2 as pb

HOST = """=1+1 <img src=x onerror="alert('h')">/?#%"""
WORKLOAD = """<b>"it's"</b>, \\ <a href=//x>"""
KERNEL = """=cmd|' /C calc'!A0 gemm<float, "x"><script>alert(1)</script>"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("pages")) as collector:
        now_ms = int(time.time() * 1000)
        subject = Subject(model=WORKLOAD, workload=WORKLOAD)
        samples = [Sample(GPU, subject, now_ms - ago * 60_000, {"util_pct": 50}) for ago in range(30, 0, -1)]
        collector.parts.batcher.write([delivery(HOST, samples), delivery("plain", samples)])
        collector.parts.samples.roll_up_minutes()
        collector.parts.samples.roll_up_hours()
        yield collector


@pytest.fixture
def page(browser, collector):
    with tab(browser, collector.url, collector.token("admin")) as page:
        yield page


def exported(page, table):
    with page.expect_download() as download:
        press(page, f"Export {table} as CSV")
    with download.value.path().open(newline="") as file:
        return list(csv.DictReader(file))


def shows_as_text(page, *names):
    for name in names:
        expect(page.locator("main")).to_contain_text(name)
    settled(page)
    assert not page.locator("main :is(img, script, a[href='//x'])").count()


def test_names_stay_text_on_pages_and_in_csv(page):
    shows_as_text(page, HOST, WORKLOAD)
    page.locator(".labels a.row", has_text="=1+1").click()
    expect(page.locator("h1")).to_have_text(f"{HOST} · GPU 0")
    shows_as_text(page, WORKLOAD)
    page.get_by_role("link", name=WORKLOAD).click()
    expect(page.locator("h1")).to_have_text(WORKLOAD)
    shows_as_text(page, HOST)
    assert {(row["Replica"], row["Model"]) for row in exported(page, "replicas")} == {
        (f"'{HOST} 0", WORKLOAD),
        ("plain 0", WORKLOAD),
    }

    sql = "SELECT time, host, util_pct, -1 AS minus FROM samples ORDER BY host"
    visit(page, f"/query?sql={quote(sql)}")
    page.get_by_label("SQL").press("Control+Enter")
    expect(page.locator(".chart .legend")).to_contain_text(HOST)
    shows_as_text(page, HOST)
    rows = exported(page, "query")
    assert len(rows) == 60 and (rows[0]["host"], rows[0]["minus"]) == (f"'{HOST}", "-1")


def test_a_dropped_trace_is_analysed(page):
    page.evaluate(
        """(bytes) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "<i>mine.wwtrace"));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        list(pipeline(kernel=KERNEL)),
    )
    expect(page.locator(".verdict")).to_contain_text("tracker")
    shows_as_text(page, KERNEL, "<i>mine.wwtrace")
    assert [row["Kernel"] for row in exported(page, "kernels")] == [f"'{KERNEL}"]


def switch_theme(page):
    """Changes the system's theme, as dusk does, and checks that the page keeps its nodes."""
    content = page.locator("main > *").last.element_handle()
    theme = "light" if page.locator("html").get_attribute("data-theme") == "dark" else "dark"
    page.emulate_media(color_scheme=theme)
    expect(page.locator("html")).to_have_attribute("data-theme", theme)
    settled(page)
    assert content.evaluate("(node) => node.isConnected")


def test_the_longest_gap_is_shown_with_its_thread_and_outlasts_a_change_of_theme(page):
    visit(page, "/captures")
    file = {"name": "crowded.wwtrace", "mimeType": "", "buffer": archive.dumps(crowded_trace())}
    page.locator("input[type=file]").set_input_files(file)
    check_longest_gap(page)
    page.wait_for_url("**ns=*")
    status = page.locator(".timeline").get_by_role("status")
    before, canvas = status.inner_text(), page.locator(".timeline canvas").first.element_handle()
    switch_theme(page)
    assert status.inner_text() == before and "ns=" in page.url
    assert canvas.evaluate("(canvas) => canvas.isConnected"), "the timeline was rebuilt"


def test_a_change_of_theme_discards_nothing_and_recolours_the_charts(page):
    pictures = "(canvases) => canvases.map((canvas) => canvas.toDataURL())"
    light = page.locator(".heat canvas").evaluate_all(pictures)
    switch_theme(page)
    dark = page.locator(".heat canvas").evaluate_all(pictures)
    assert len(dark) == 2 and not set(light) & set(dark)

    visit(page, "/settings")
    press(page, "Make the line")
    line = page.locator(".copyable pre").inner_text()
    press(page, "New token")
    page.get_by_role("dialog").get_by_label("Name").fill("half typed")
    switch_theme(page)
    expect(page.get_by_role("dialog").get_by_label("Name")).to_have_value("half typed")
    expect(page.locator(".copyable pre")).to_have_text(line)

    visit(page, f"/query?sql={quote('SELECT time, avg(util_pct) FROM samples GROUP BY time')}")
    press(page, "Run")
    expect(page.locator(".js-line")).to_have_css("stroke", "rgb(0, 114, 178)")
    page.get_by_label("SQL").fill("SELECT 'not run yet'")
    press(page, "Switch between light and dark")
    expect(page.locator(".js-line")).to_have_css("stroke", "rgb(86, 180, 233)")
    expect(page.locator(".swatch")).to_have_css("border-top-color", "rgb(86, 180, 233)")
    expect(page.get_by_label("SQL")).to_have_value("SELECT 'not run yet'")
    expect(page.locator("tbody tr")).to_have_count(30)


def test_ncu_and_trtexec_files_have_their_own_reports(page):
    for name, shown in (("ncu/compute-bound.raw.csv.gz", ".plot .point"), ("trtexec/trt10.log", ".tiles")):
        visit(page, "/captures")
        page.locator("input[type=file]").set_input_files(DATA / name)
        expect(page.locator(shown).first).to_be_visible()


def test_every_example_query_runs(page):
    visit(page, "/query")
    for example in page.locator(".aside button").all():
        with page.expect_response("**/query") as answer:
            example.click()
        assert answer.value.ok, answer.value.text()


def test_an_admin_makes_tokens_schedules_and_the_line_for_a_host(page, collector):
    visit(page, "/settings")
    press(page, "Make the line")
    expect(page.locator(".copyable")).to_contain_text("ww1_agent_")
    press(page, "New token")
    page.get_by_label("Name").fill("wall display")
    press(page, "Create")
    assert collector.parts.tokens.verify(page.locator("dialog pre").inner_text()).name == "wall display"

    visit(page, "/schedules")
    press(page, "New schedule")
    page.get_by_label("Name").fill("nightly")
    page.get_by_label("Or by cron").fill("0 3 * * *")
    press(page, "Add")
    press(page, "Pause")
    expect(page.get_by_role("table", name="schedules")).to_contain_text("Paused")
    assert [(each.cron, each.paused) for each in collector.client.schedules()] == [("0 3 * * *", True)]


def test_a_viewer_is_told_what_the_role_cannot_do(browser, collector):
    with tab(browser, collector.url, collector.token("viewer")) as page:
        visit(page, "/hosts/plain")
        page.get_by_role("button", name="Capture (operators only)").press("Enter")
        expect(page.locator(".toast")).to_contain_text("needs the operator role")
        for route in ("/query", "/settings"):
            visit(page, route)
            expect(page.locator("main")).to_contain_text("needs the admin role")


def test_a_shared_link_survives_signing_in_and_errors_are_explained(browser, collector):
    with tab(browser, collector.url, allowed_errors=("401", "404")) as page:
        page.goto("/#/hosts/nobody?range=1h")
        page.get_by_label("Token").fill("wrong")
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_contain_text("mistyped")
        assert not page.locator(".banner.demo").count()
        page.get_by_label("Token").fill(collector.token("viewer", "leaver"))
        press(page, "Sign in")
        expect(page.locator("main")).to_contain_text("There is no host named 'nobody'")
        assert page.evaluate("() => document.cookie") == ""

        collector.client.revoke_token(next(t.id for t in collector.client.tokens() if t.name == "leaver"))
        page.goto("/#/workloads")
        expect(page.locator(".sign-in .problem")).to_contain_text("revoked")
        expect(page.get_by_label("Token")).to_be_visible()


def test_the_kinds_of_incident_have_their_detectors_titles(page):
    visit(page, "incidents")
    titles = [detector.title for detector in DETECTORS.values()]
    expect(page.get_by_label("Kind").locator("option")).to_have_text(["Any kind", *titles])


def test_a_program_with_two_tools_is_listed_once_and_either_can_be_chosen(page, collector):
    names = ("probe", "watch", "nsys")
    targets = [pb.CaptureTarget(workload="detector", tool=name) for name in names[:2]]
    tools = [pb.CaptureTool(name=name, presets=["full"]) for name in names]
    with ThreadPoolExecutor() as pool:  # Enrolling needs an event loop, and Playwright holds this thread's.
        host = pool.submit(collector.host, targets=targets, tools=tools).result()
    visit(page, f"/hosts/{host.name}")
    press(page, "Capture")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("[name=choice] option")).to_have_text([f"detector on {host.name}"])
    expect(dialog.locator("[name=preset] option")).to_have_text(
        ["The host's choice", "probe, full", "watch, full"]
    )
    dialog.locator("[name=preset]").select_option("watch:full")
    press(page, "Start")
    assert host.told("request").tool == "watch"
    host.hang_up()
