"""Jobs that share a workload, from their samples in a real store to incidents and waste."""

import pytest

from tests.support.incident_rig import Rig
from tests.support.slurm_samples import job_samples
from tests.support.store import open_store
from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_collector.control.incidents.models import IncidentFilter
from warpwatch_collector.query.waste import WasteQuery, waste
from warpwatch_collector.settings import Prices
from warpwatch_collector.times import at
from warpwatch_proto.api.captures import Capture
from warpwatch_proto.catalog import PROCESS

HOUR = 3600


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """Each case has a workload of its own."""
    folder = tmp_path_factory.mktemp("runs")
    with open_store(folder) as database:
        rig = Rig(database, folder)
        rig.hour_s = rig.zero_s // HOUR * HOUR - 30 * HOUR

        def run(name, job, host, first_s, stop_s=0, gpus=range(4), **levels):
            times_s = range(rig.zero_s + first_s, rig.zero_s + stop_s, 60)
            samples = job_samples(str(job), host, gpus, times_s, f"slurm/ml/{name}", **levels)
            # The newest minute has no sample of a process yet.
            rig.store(
                host, [s for s in samples if s.scope is not PROCESS or s.time_ms < (rig.zero_s - 60) * 1000]
            )

        def late(early, then):
            return lambda gpu, time_s: early if time_s < rig.zero_s - 1500 else then

        run("slower", 1, "a", -28 * HOUR, -24 * HOUR)
        run("slower", 2, "b", -2700, util_pct=35)
        run("in-place", 3, "c", -6000, -2700)
        run("in-place", 4, "c", -2700, util_pct=35)
        run("same", 5, "d", -28 * HOUR, -24 * HOUR, util_pct=40)
        run("same", 6, "d", -9000, -2700)
        run("same", 7, "d", -2700, util_pct=35)
        run("sweep", 8, "e", -5400, gpus=range(7))
        run("sweep", 9, "e", -2700, gpus=[7], util_pct=35)
        run("ranks", 10, "f", -5400)
        run("ranks", 10, "g", -5400, util_pct=lambda gpu, time_s: 35 if gpu == 2 else 90)
        run("hangs", 11, "h", -5400, util_pct=100, power_w=late(600, 130))
        run("hangs", 12, "i", -5400, gpus=[0], util_pct=100)
        run("hangs", 13, "j", -5400, util_pct=100, power_w=late(600, 130))
        start_s = rig.hour_s - rig.zero_s
        run("idle", 14, "k", start_s, start_s + 900, gpus=[0], util_pct=0)
        run("idle", 15, "k", start_s + 900, start_s + HOUR, gpus=[0], util_pct=0)
        run("steps", 16, "l", -9000, gpus=[0])
        run("steps", 17, "l", -3000, gpus=[1])
        run("steps", 18, "m", -9000, gpus=[0])
        for host in "lm":
            for quarter, step_ms in enumerate([100] * 6 + [200] * 3, -9):
                about = {"host": host, "workload": "slurm/ml/steps", "created": rig.at(900 * quarter + 200)}
                capture = Capture(f"{host}{quarter}", "", origin="host", tool="watch", kind="trace", **about)
                report = {"kind": "trace", "step_ms": step_ms}
                report |= {table: [] for table in ("gpus", "findings", "kernels", "stages")}
                rig.parts.captures.results.store(capture, b"{}", report)
        for host in "abcdefghijlm":
            rig.heartbeat(host)
        rig.found = rig.detect(*range(-600, 1, 60))
        yield rig


def incidents(rig, name):
    return [each for each in rig.found if f"slurm/ml/{name}" in each.workloads]


@pytest.mark.parametrize(("name", "job", "host"), [("slower", "2", "b"), ("in-place", "4", "c")])
def test_a_rerun_is_compared_with_its_earlier_runs_on_any_host(rig, name, job, host):
    (incident,) = incidents(rig, name)
    assert (incident.kind, incident.host, incident.slurm_jobs) == ("utilization_drop", host, [job])
    assert f"(job {job})" in incident.summary and "against its earlier runs' 90%" in incident.summary
    assert [each.id for each in rig.incidents.search(IncidentFilter(workload=f"slurm/{job}"))] == [
        incident.id
    ]


def test_a_rerun_that_is_like_one_earlier_run_is_healthy(rig):
    assert not incidents(rig, "same")


def test_a_jobs_ranks_are_peers_and_the_jobs_of_a_sweep_are_not(rig):
    assert [(each.kind, each.host, each.gpu) for each in incidents(rig, "ranks")] == [
        ("low_vs_peers", "g", 2)
    ]
    assert not incidents(rig, "sweep")


def test_each_job_of_a_name_hangs_by_itself(rig):
    found = sorted((each.kind, each.host, each.gpus, each.slurm_jobs) for each in incidents(rig, "hangs"))
    assert found == [("hung", "h", 4, ["11"]), ("hung", "j", 4, ["13"])]


def test_longer_steps_count_only_where_they_are_surely_one_jobs(rig):
    assert [(each.kind, each.host) for each in incidents(rig, "steps")] == [("efficiency_drop", "m")]


def test_jobs_that_follow_each_other_share_their_hours_waste(rig):
    def wasted(by):
        query = WasteQuery(by=by, since=at(rig.hour_s), until=at(rig.hour_s + HOUR))
        report = waste(rig.database, query, Thresholds(), Prices(), rig.at(0))
        return {row.name: row.gpu_hours for row in report.rows}

    assert wasted("job") == {"14": 0.25, "15": 0.75}
    assert [wasted(by) for by in ("workload", "user", "namespace")] == [
        {"slurm/ml/idle": 1},
        {"ml": 1},
        {None: 1},
    ]
