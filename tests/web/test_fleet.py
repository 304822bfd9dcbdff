"""What the pages of the fleet and its incidents claim, in a browser. The tests run in order."""

import math
import re
import time
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from tests.support.browser import press, settled, tab, visit
from tests.support.capture_fleet import LocalCollector
from tests.support.store import delivery
from warpwatch.client import Client
from warpwatch.main import cli
from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly
from warpwatch_analysis.telemetry.anomalies.fleet import GpuId
from warpwatch_collector.control.incidents import models
from warpwatch_collector.control.incidents.store import from_anomaly
from warpwatch_proto.catalog import GPU, PROCESS
from warpwatch_proto.packing import split
from warpwatch_proto.samples import Sample, Subject
from warpwatch_proto.v1 import agent_pb2
from warpwatch_runtime.errors import InputError

LONG_NAME = "gke-production-europe-west4-gpu-pool-a100-highmem-5f3c9b1e-xk9p"
LONG_AGO = datetime.now(timezone.utc).replace(minute=0, second=0, microsecond=0) - timedelta(days=40)


@pytest.fixture(scope="module")
def collector(browser, tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("fleet")) as collector:
        collector.parts.detection._pass_due_s = math.inf  # A test runs the detectors, at times of its own.
        yield collector


@pytest.fixture(scope="module")
def page(browser, collector):
    with tab(browser, collector.url, collector.token("operator", "day-shift")) as page:
        yield page


def refresh(page):
    """What the page does by itself every few seconds."""
    page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")


def command(collector, *args):
    env = {"WARPWATCH_URL": collector.url, "WARPWATCH_TOKEN": collector.token("operator", "on-call")}
    result = CliRunner().invoke(cli, args, env=env)
    assert result.exit_code == 0, result.output
    return result.output


@contextmanager
def rollups_held(collector):
    samples = collector.parts.samples
    with samples._rolling:
        yield
    samples.roll_up_minutes()
    samples.roll_up_hours()


def store(collector, host, samples, **labels):
    status = agent_pb2.Status(host=host, time_ms=time.time_ns() // 10**6, labels=labels)
    collector.parts.fleet.record_heartbeat(status)
    collector.parts.batcher.write([delivery(host, run) for run in split(samples)])


def report(collector, id, kind, members, minutes_ago, evidence=None, **fields):
    """Register an anomaly as if the detectors had found it then."""
    gpus, then_s = tuple(GpuId(*each) for each in members), time.time() - 60 * minutes_ago
    subject = f"{kind}-{id}", kind, gpus[0].host, gpus[0].gpu, None
    found = Anomaly(*subject, then_s, then_s, f"About {id}.", evidence or {}, gpus, (), **fields)
    collector.parts.incidents.follow([from_anomaly(found)])


def test_an_empty_collector_claims_nothing(page):
    main = page.locator("main")
    expect(main).to_contain_text("No samples yet")
    expect(main).to_contain_text("Waste is not known")
    expect(main).to_contain_text("No host runs an agent")
    expect(main).not_to_contain_text("Nothing was wasted")


def test_an_import_is_pending_until_it_is_summed_up(page, collector, tmp_path):
    rows = (
        f"{LONG_AGO + timedelta(minutes=minute):%FT%TZ},{LONG_NAME},{gpu},2\n"
        for minute in range(120)
        for gpu in range(2)
    )
    (log := tmp_path / "log.csv").write_text("time,host,gpu,util_pct\n" + "".join(rows))
    with rollups_held(collector):
        collector.client.import_log(log)
        visit(page, f"/?from={LONG_AGO:%FT%TZ}&to={LONG_AGO + timedelta(days=1):%FT%TZ}")
        main = page.locator("main")
        expect(main).to_contain_text("Samples of 1 host are still being summed up")
        expect(main).to_contain_text("Incomplete: still being counted")
        expect(main).not_to_contain_text("No samples")
        assert "incomplete" in command(collector, "waste", "--since", "60d")
        assert collector.client.coverage().pending_hosts == 0  # of the last six hours
    refresh(page)
    expect(page.locator(".heat")).to_be_visible()
    expect(page.locator(".pending")).to_have_count(0)
    expect(page.locator(".tile", has_text="Wasted").locator(".value")).to_have_text("4")
    visit(
        page, f"/?from={LONG_AGO + timedelta(minutes=20):%FT%TZ}&to={LONG_AGO + timedelta(minutes=35):%FT%TZ}"
    )
    start, end = (f"{(LONG_AGO + timedelta(hours=n)).astimezone():%H:%M}" for n in (0, 1))
    for part in (".tile", ".card"):
        expect(page.locator(part, has_text="Wasted")).to_contain_text(re.compile(f"{start} to .*{end}"))


@pytest.mark.parametrize(
    "route", ["/", "/workloads", f"/hosts/{LONG_NAME}", "/?from=2020-01-01&to=2020-01-02"]
)
def test_a_range_without_samples_offers_the_nearest(page, route):
    visit(page, route)
    page.get_by_role("link", name="Jump to them").click()
    assert f"from={LONG_AGO:%FT%TZ}&to={LONG_AGO + timedelta(minutes=119, seconds=1):%FT%TZ}" in page.url
    shown = page.locator(".heat, .chart").or_(page.get_by_text("name no workload"))
    expect(shown.first).to_be_visible()
    settled(page)


@pytest.mark.parametrize("width", [375, 1280])
def test_a_long_name_leaves_the_gpus_number_in_view(page, width):
    page.set_viewport_size({"width": width, "height": 720})
    labels = page.locator(".labels").bounding_box()
    end = page.locator(".labels .row").last.get_by_text("xk9p · 1").bounding_box()
    assert labels["x"] <= end["x"] and end["x"] + end["width"] <= labels["x"] + labels["width"]
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width


def test_an_imported_host_does_not_claim_that_nothing_runs(page):
    visit(page, f"/hosts/{LONG_NAME}")
    expect(page.locator(".card", has_text="Processes")).to_contain_text("samples come from a file")


def test_an_imported_hosts_incident_promises_no_capture_and_no_changes(page, collector):
    report(collector, "imported", "low_vs_peers", [(LONG_NAME, 1)], 1)
    visit(page, "/incidents/imported")
    expect(page.locator(".card", has_text="What changed")).to_contain_text("Changes are not known")
    collector.parts.causes.advance(datetime.now(timezone.utc))
    refresh(page)
    expect(page.locator(".verdict")).to_contain_text("come from a file, so nothing can be captured")
    expect(page.get_by_role("button", name="Capture", exact=True)).to_have_count(0)


def test_a_silent_host_needs_attention_under_each_of_its_workloads(page, collector):
    """Two workloads have a GPU each, and a third shares the first one's."""
    now_ms, samples = time.time_ns() // 10**6, []
    for time_ms in range(now_ms - 10 * 60_000, now_ms, 10_000):
        for gpu, workload in enumerate(["ranker", "embedder"]):
            subject = Subject(f"GPU-{gpu}", gpu, model="L4", workload=workload)
            samples.append(Sample(GPU, subject, time_ms, {"util_pct": 80 + time_ms % 7}))
        sidecar = Subject("GPU-0", 0, pid=7, workload="sidecar")
        samples.append(Sample(PROCESS, sidecar, time_ms, {"mem_used_mib": 100}))
    with rollups_held(collector):
        store(collector, "quiet", samples)
    for second in range(0, 601, 120):
        collector.parts.detection.run_pass(now_ms / 1000 + second)
    for workload in ("ranker", "embedder", "sidecar"):
        visit(page, f"/?workload={workload}")
        expect(page.locator(".incidents")).to_contain_text("quiet")
    visit(page, "/?workload=another")
    expect(page.locator(".calm")).to_contain_text("No incident needs attention under these filters")


def test_the_most_severe_come_first_and_filters_are_kept(page, collector):
    now_ms = time.time_ns() // 10**6
    for host, model, site in (("lab", "L4", "oslo"), ("big", "H100", "oslo"), ("far", "H100", "lima")):
        gpus = [
            Sample(GPU, Subject(f"GPU-{host}{n}", n, model=model), now_ms, {"util_pct": 0}) for n in range(16)
        ]
        store(collector, host, gpus, site=site)
    report(collector, "lost", "hardware", [("far", 0)], 90, severity="critical")
    report(collector, "wide", "fleet_regression", [("big", n) for n in range(16)], 80, severity="critical")
    for n in range(5):
        report(collector, f"notebook{n}", "idle_allocated", [("lab", n)], n)
    headlines = page.locator(".incidents .headline")

    visit(page, "/")
    assert headlines.all_inner_texts()[:2] == ["About wide.", "About lost."] and headlines.count() == 5
    expect(page.locator(".incidents .badge.bad")).to_have_text(["Critical"] * 2)
    expect(page.locator("main")).to_contain_text("The 5 most severe of")
    visit(page, "/?model=H100")
    expect(headlines).to_have_text(["About wide.", "About lost."])
    visit(page, "/?model=H100&label=site%3Dlima")
    expect(headlines).to_have_text(["About lost."])
    page.get_by_role("link", name="All incidents").click()
    expect(page.get_by_role("heading", name="Incidents", exact=True)).to_be_visible()
    expect(headlines).to_have_text(["About lost."])
    page.get_by_label("Remove the filter site=lima").click()
    expect(headlines).to_have_text(["About wide.", "About lost."])

    listed = command(collector, "anomalies", "--label", "site=oslo", "--order", "severity", "--limit", "1")
    assert "wide" in listed and "notebook" not in listed


def test_a_second_person_is_told_and_every_note_keeps_its_author(page, collector):
    visit(page, "/incidents/lost")
    press(page, "Acknowledge")
    other = Client(collector.url, collector.token("operator", "night-shift"))
    assert other.acknowledge("lost", "Draining the host").notice is None
    page.get_by_role("textbox").fill("Ticket opened")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog", name="already")).to_contain_text("night-shift")
    press(page, "Close")
    said = command(collector, "anomalies", "silence", "lost", "--note", "Card on order")
    assert "night-shift" in said and "Ticket opened (day-shift" in said
    press(page, "Add a note")
    page.get_by_role("textbox").fill("Card arrived")
    page.keyboard.press("Enter")

    written = [
        ("Draining the host", "night-shift"),
        ("Ticket opened", "day-shift"),
        ("Card on order", "on-call"),
        ("Card arrived", "day-shift"),
    ]
    expect(page.locator(".notes p")).to_have_text([text for text, _ in written])
    expect(page.locator(".notes small")).to_contain_text([by for _, by in written])
    expect(page.locator(".card", has_text="Details")).to_contain_text("Acknowledgedby night-shift")
    shown = command(collector, "anomalies", "show", "lost")
    assert all(f"{text} ({by}" in shown for text, by in written)
    assert "replaces that of on-call" in other.silence("lost", 60).notice


def test_an_incidents_id_can_be_abbreviated(collector):
    assert "About lost." in command(collector, "anomalies", "show", "lo")
    assert "Acknowledged lost." in command(collector, "anomalies", "acknowledge", "lo")
    assert "Silenced lost " in command(collector, "anomalies", "silence", "lo")
    with pytest.raises(InputError, match="ambiguous: it is the start of notebook0, notebook1"):
        collector.client.incident("note")


def test_a_silence_that_expires_shows_without_a_reload(page, collector, monkeypatch):
    collector.client.silence("wide", 3600)
    visit(page, "/incidents/wide")
    expect(page.locator(".about")).to_contain_text("Silenced")
    monkeypatch.setattr(models, "now", lambda: datetime.now(timezone.utc) + timedelta(hours=2))
    refresh(page)
    expect(page.locator(".about")).to_contain_text("Open")
    expect(page.get_by_role("button", name="Silence", exact=True)).to_be_visible()


def test_evidence_is_in_words_and_units(page, collector):
    evidence = {"metric": "ecc_uncorrected", "value": 1318, "expected": 0, "xids": [79], "temp_c": 88.0}
    report(collector, "ecc", "hardware", [("far", 1)], 1, evidence | {"mem_used_mib": 57_508})
    visit(page, "/incidents/ecc")
    card = page.locator(".card", has_text="Evidence")
    facts = {
        "Uncorrectable ECC errors": "1,318",
        "All driver errors": "Xid 79: the GPU has fallen off the bus",
        "Temperature": "88 °C",
        "GPU memory in use": "56.2 GiB",
    }
    expect(card.locator("dt")).to_have_text(list(facts))
    expect(card.locator("dd")).to_have_text(list(facts.values()))
    expect(card.locator("h3")).to_have_text("Uncorrectable ECC errors")
    shown = command(collector, "anomalies", "show", "ecc")
    assert all(f"{label}: {text}" in shown for label, text in facts.items())


def test_a_table_shows_the_gpu_of_a_host_with_a_long_name(page, collector):
    subject = Subject("GPU-long", 3, model="L4", workload="render")
    with rollups_held(collector):
        store(collector, LONG_NAME + "2", [Sample(GPU, subject, time.time_ns() // 10**6, {"util_pct": 9})])
    visit(page, "/workloads/render")
    cell = page.get_by_role("cell", name="GPU 3")
    assert cell.evaluate("(cell) => cell.scrollWidth <= cell.clientWidth")
