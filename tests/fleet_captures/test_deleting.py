"""Deleting captures, cancelling their analysis, and abbreviating their ids."""

import json
import os
import signal
from datetime import timedelta

import pytest

from tests.support.capture_fleet import described, pipeline
from tests.support.waiting import until
from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly
from warpwatch_collector.control.incidents.store import from_anomaly
from warpwatch_collector.store.capture_tables import TABLES
from warpwatch_collector.times import now
from warpwatch_proto.api.incidents import Diagnosis
from warpwatch_proto.v1 import capture_pb2 as pb
from warpwatch_runtime.errors import InputError, NotFoundError, WarpwatchError

HOUR = timedelta(hours=1)


def remains(fleet, id):
    """The tables and files that still hold something of a capture."""

    def has_rows(table):
        key = "capture" if "capture" in table.columns else "id"
        return len(fleet.parts.database.select(f"SELECT 1 FROM {table.name} WHERE {key} = '{id}'"))

    files = (fleet.folder / "data/captures/files").glob(f"{id}.*")
    return {table.name for table in TABLES if has_rows(table)} | {path.suffix for path in files}


def test_a_capture_goes_with_its_files_and_rows_and_what_named_it_carries_on(fleet, command):
    slow, peer = fleet.host(), fleet.host()
    fleet.client.request_captures(slow.name, compare_with=peer.name)
    ours, request = slow.deliver(slow.told("request")), peer.told("request")
    theirs, raw = peer.deliver(request, raw_report_bytes=3), b"raw"
    fleet.captures.fetch_raw_report(theirs.id, "ada")
    peer.upload(theirs.id, described(raw, pb.UPLOAD_KIND_RAW_REPORT), raw)
    assert {".result", ".raw", "capture_kernel_rows", "capture_summary_rows"} <= remains(fleet, theirs.id)
    times_s = (now().timestamp(),) * 2
    incident = from_anomaly(Anomaly("slow-1", "throttled", slow.name, 0, None, *times_s, "Slow.", {}, ()))
    diagnosis = Diagnosis("done", capture=ours.id, baseline=theirs.id, cause="the tracker is slow.")
    fleet.parts.incidents.follow([incident.but(diagnosis=diagnosis)])

    assert "operator role" in str(command("captures", "delete", theirs.id, role="viewer").exception)
    assert isinstance(command("captures", "delete", theirs.id, "nothing").exception, NotFoundError)
    assert command("captures", "delete", theirs.id[:8]).stdout == f"Deleted capture {theirs.id}.\n"
    assert not remains(fleet, theirs.id)
    (entry,) = fleet.client.audit(capture=theirs.id[:8], action="delete")
    assert (entry.who[:5], entry.host) == ("grace", peer.name)
    assert command("captures", "show", ours.id).exit_code == 0 and ".result" in remains(fleet, ours.id)
    diagnosis = fleet.client.incident(incident.id).diagnosis
    assert (diagnosis.capture, diagnosis.baseline) == (ours.id, None) and "by grace" in diagnosis.message

    fleet.client.delete_capture(ours.id)
    incident = fleet.client.incident(incident.id)
    assert incident.diagnosis.capture is None and incident.headline.endswith("the tracker is slow.")

    fleet.restart()
    peer.connect().report(request, "uploaded")  # A late report does not bring it back.
    with pytest.raises(NotFoundError, match="was deleted by grace"):
        fleet.client.capture(theirs.id)
    (window,) = fleet.captures.windows(now() - HOUR, now() + HOUR, peer.name)
    assert (window.start, window.end) == (theirs.window_start, theirs.window_end)


def test_a_job_takes_its_hosts_captures_along_and_outlasts_one_of_them(fleet):
    hosts = [fleet.host(workloads=["trainer"]) for _ in range(3)]
    job, *parts = fleet.client.request_captures(workload="trainer", all_ranks=True)
    requests = [host.told("request") for host in hosts]
    hosts[0].report(requests[0], "refused")
    with pytest.raises(WarpwatchError, match="Cancel it first"):
        fleet.client.delete_capture(job.id)
    with pytest.raises(WarpwatchError, match=f"part of capture {job.id}"):
        fleet.client.delete_capture(parts[0].id)
    hosts[1].deliver(requests[1])
    hosts[2].report(requests[2], "failed")
    fleet.reaches(job, "done")
    assert [each.id for each in fleet.client.delete_capture(parts[1].id)] == [parts[1].id]
    assert fleet.client.capture_report(job.id).findings
    assert [each.id for each in fleet.client.delete_capture(job.id)] == [job.id, parts[0].id, parts[2].id]
    assert not any(remains(fleet, each.id) for each in (job, *parts))


def test_a_capture_that_is_cancelled_in_mid_upload_can_be_deleted_at_once(fleet):
    host, data = fleet.host(), pipeline()
    host.report(request := host.asked(), "uploading", result=described(data))
    host.chunk(request.id, described(data), 0, data[:10])
    fleet.client.cancel_capture(request.id)
    fleet.client.delete_capture(request.id)
    host.report(request, "cancelled")
    assert not remains(fleet, request.id) and not fleet.client.captures(host=host.name)


def test_a_cancel_stops_the_analysis(fleet, command, tmp_path):
    fleet.captures.workers.warm_up()
    worker = fleet.captures.workers._spare
    os.kill(worker._process.pid, signal.SIGSTOP)  # an analysis that takes long
    (path := tmp_path / "mine.wwtrace").write_bytes(pipeline())
    capture = fleet.client.upload_capture(path)
    until(lambda: worker.busy)
    assert command("captures", "cancel", capture.id[:8]).stdout == f"Cancelled capture {capture.id}.\n"
    until(lambda: not fleet.captures._analyser._taken)
    assert not worker.alive and fleet.client.capture(capture.id).state == "cancelled"
    assert remains(fleet, capture.id) == {"capture_ledger"}


def test_a_cancel_while_the_diagnosis_is_being_stored_leaves_none_of_it(fleet, monkeypatch):
    store = fleet.captures.results.store

    def cancel_and_store(capture, *report):
        fleet.captures.cancel(capture.id, "ada")
        fleet.captures.delete(capture.id, "ada")
        store(capture, *report)

    monkeypatch.setattr(fleet.captures.results, "store", cancel_and_store)
    host, data = fleet.host(), pipeline()
    host.report(request := host.asked(), "uploading", result=described(data))
    host.upload(request.id, described(data), data)
    until(lambda: fleet.client.audit(capture=request.id, action="delete"))
    until(lambda: not fleet.captures._analyser._taken)
    assert not remains(fleet, request.id)


def test_ids_can_be_abbreviated(fleet, command, tmp_path):
    host = fleet.host()
    for id in ("twin-1", "twin-2-b"):
        host.deliver(pb.CaptureRequest(id=id))
    host.report(pb.CaptureRequest(id="twin-10"), "failed")
    assert json.loads(command("captures", "show", "twin-2", "--json").stdout)["capture"]["id"] == "twin-2-b"
    assert command("captures", "diff", "twin-2", "twin-1").exit_code == 0  # A whole id is never ambiguous.
    assert command("captures", "download", "twin-2", "-o", tmp_path).stdout.endswith("twin-2-b.wwtrace\n")
    assert "twin-2-b" in command("audit", "--capture", "twin-2").stdout
    for args in (
        *(("captures", verb, "twin") for verb in ("show", "download", "cancel", "delete")),
        ("captures", "download", "twin", "--raw"),
        ("captures", "diff", "twin", "twin-1"),
        ("captures", "diff", "twin-1", "twin"),
        ("audit", "--capture", "twin"),
    ):
        error = command(*args).exception
        assert isinstance(error, InputError) and "start of twin-1, twin-10, twin-2-b." in str(error), args
    for id in ("%", "twin_", "'"):
        with pytest.raises(NotFoundError, match="There is no capture"):
            fleet.client.capture(id)
