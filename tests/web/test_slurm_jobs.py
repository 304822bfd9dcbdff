"""Finding a Slurm job by its id: in the dashboard, and with the commands."""

import time

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

import warpwatch
from tests.support.browser import press, settled, tab
from tests.support.capture_fleet import LocalCollector
from tests.support.slurm_samples import TRAIN, job_samples
from tests.support.store import delivery
from tests.support.waiting import until
from warpwatch.main import cli
from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly
from warpwatch_analysis.telemetry.anomalies.fleet import GpuId
from warpwatch_collector.control.incidents.store import from_anomaly
from warpwatch_collector.times import now
from warpwatch_proto.packing import split
from warpwatch_proto.v1 import capture_pb2 as pb


def target(job, workload=TRAIN, listed="", gpus=()):
    ids = {"slurm_job": job, "slurm_listed_id": listed}
    return pb.CaptureTarget(workload=workload, tool="watch", gpu_uuids=gpus, **ids)


OFFERS = {
    "gpu-1": [target("812"), target("813", gpus=["GPU-gpu-1-1"]), target("820", "slurm/ml/sweep/7", "815_7")],
    "gpu-2": [target("812"), target("900", "slurm/ml/mixed", "900+0")],
    "gpu-3": [target("901", "slurm/ml/mixed", "900+1"), pb.CaptureTarget(workload="7", job="7", tool="nsys")],
    "old": [pb.CaptureTarget(workload="slurm/812", tool="watch")],
}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("slurm")) as collector:
        for host, targets in OFFERS.items():
            collector.host(host, targets=targets)
        times_s = range(int(time.time()) - 600, int(time.time()), 60)
        runs = [("812", "gpu-1", [0], TRAIN), ("812", "gpu-2", [0], TRAIN), ("813", "gpu-1", [1], TRAIN)]
        for job, host, gpus, workload in [*runs, ("820", "gpu-1", [2], "slurm/ml/sweep/7")]:
            samples = list(job_samples(job, host, gpus, times_s, workload))
            collector.parts.batcher.write([delivery(host, run) for run in split(samples)])
        collector.parts.samples.roll_up_minutes()
        collector.parts.samples.roll_up_hours()
        yield collector


def asked(collector, host=None, **request):
    captures = collector.client.request_captures(host, **request)
    for capture in captures:
        collector.client.cancel_capture(capture.id)
    return [(each.host, each.workload, each.slurm_job) for each in captures if each.host]


def test_the_search_leads_to_a_job_and_its_capture(collector, browser):
    with tab(browser, collector.url, collector.token("operator")) as page:
        page.keyboard.press("/")
        box, results = page.get_by_role("searchbox"), page.get_by_role("dialog").get_by_role("link")
        box.fill("99")
        expect(page.get_by_text("Nothing has that in its name.")).to_be_visible()
        box.fill("815_7")
        expect(results.first).to_have_text("Job 815_7slurm/ml/sweep/7, on 1 GPU")
        box.fill("812")
        expect(results).to_have_text([f"Job 812{TRAIN}, on 2 GPUs", f"{TRAIN}all of its runs"])
        box.press("Enter")
        expect(page.get_by_role("heading", name="slurm/812")).to_be_visible()
        settled(page)
        replicas = page.get_by_role("table", name="replicas").get_by_role("link")
        expect(replicas).to_have_count(2)
        assert sorted(each.get_attribute("href").split("/")[2][:11] for each in replicas.all()) == [
            "gpu-1?gpu=0",
            "gpu-2?gpu=0",
        ]
        press(page, "Capture")
        expect(page.get_by_label("Program").locator("option").first).to_have_text(
            f"{TRAIN} (job 812) on gpu-1"
        )
        press(page, "Start")
        request = collector.hosts[0].told("request")
        assert (request.workload, request.slurm_job) == (TRAIN, "812")


@pytest.mark.parametrize("request_", [{"job": "812"}, {"workload": "slurm/812"}, {"slurm_job": "812"}])
def test_each_host_of_a_job_is_asked_in_its_own_terms(collector, request_):
    expected = [("gpu-1", TRAIN, "812"), ("gpu-2", TRAIN, "812"), ("old", "slurm/812", "812")]
    assert asked(collector, **request_, all_ranks=True) == expected
    assert {each.host for each in collector.client.captures(workload="slurm/812")} >= {
        "gpu-1",
        "gpu-2",
        "old",
    }


def test_the_ids_that_squeue_shows(collector):
    assert asked(collector, job="815_7") == [("gpu-1", "slurm/ml/sweep/7", "820")]
    assert asked(collector, job="900+1") == [("gpu-3", "slurm/ml/mixed", "901")]
    for request in ({"job": "900"}, {"workload": "slurm/ml/mixed"}):
        assert [job for _, _, job in asked(collector, **request, all_ranks=True)] == ["900", "901"]


def test_a_job_of_the_policy_keeps_its_name(collector):
    assert asked(collector, job="7") == [("gpu-3", None, None)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workload", TRAIN, "--all-ranks"], "runs as 2 Slurm jobs: 812, 813. Choose one with --job."),
        (["--job", "99"], "while it has a process on a GPU"),
        (["gpu-2", "--job", "813"], "gpu-2 does not offer the job 813"),
    ],
)
def test_a_request_that_names_no_one_job_says_why(collector, arguments, message):
    env = {"WARPWATCH_URL": collector.url, "WARPWATCH_TOKEN": collector.token("operator")}
    error = CliRunner().invoke(cli, ["capture", *arguments], env=env).exception
    assert isinstance(error, warpwatch.WarpwatchError) and message in str(error)


def test_an_incident_captures_only_its_own_job(collector):
    members, now_s = (GpuId("gpu-1", 1),), time.time()
    evidence = {"metric": "power_w", "value": 130, "expected": 600, "held_back": 3}
    subject = "hung-1", "hung", "gpu-1", 1, TRAIN, now_s - 600, now_s, "It hangs.", evidence, members
    collector.parts.incidents.follow([from_anomaly(Anomaly(*subject, slurm_jobs=("813",)))])

    def capture():
        collector.parts.causes.advance(now())
        return collector.parts.incidents.get("1").diagnosis.capture

    _, *parts = collector.client.capture_group(collector.client.capture(until(capture)).group)
    assert [(part.host, part.slurm_job) for part in parts] == [("gpu-1", "813")]
