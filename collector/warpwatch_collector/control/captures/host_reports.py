"""Applies a host's reports on its captures. A host can change only its own, and cannot reopen one."""

import logging
import re
from collections.abc import Callable
from datetime import timedelta

from warpwatch_collector.audit import Audit
from warpwatch_collector.control.captures.models import HOST_TIMEOUT, WATCH, State, StoredCapture
from warpwatch_collector.control.captures.store import CaptureStore
from warpwatch_collector.control.captures.wire_values import instant, length_s, text, texts
from warpwatch_collector.settings import MIB
from warpwatch_collector.times import now
from warpwatch_proto.api.captures import OPEN_STATES
from warpwatch_proto.limits import wire_text
from warpwatch_proto.v1 import capture_pb2 as pb

log = logging.getLogger(__name__)

MAX_OPEN_ON_A_HOST = 2_000  # This allows for weeks of a schedule's backlog.
_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_BELIEVABLE_AGE = timedelta(days=90)  # A board with no clock battery starts in 1970.
_STATES: dict[int, State] = {
    pb.HOST_CAPTURE_STATE_QUEUED: "queued",
    pb.HOST_CAPTURE_STATE_RUNNING: "running",
    pb.HOST_CAPTURE_STATE_UPLOADING: "uploading",
    pb.HOST_CAPTURE_STATE_FAILED: "failed",
    pb.HOST_CAPTURE_STATE_REFUSED: "refused",
    pb.HOST_CAPTURE_STATE_CANCELLED: "cancelled",
}


class HostReports:
    def __init__(
        self,
        store: CaptureStore,
        audit: Audit,
        max_file_bytes: int,
        repeat: Callable[[str, str], None] = lambda host, capture_id: None,
    ) -> None:
        self._store, self._audit, self._max_file_bytes = store, audit, max_file_bytes
        self._repeat = repeat

    def take(self, host: str, report: pb.CaptureReport) -> None:
        with self._store.lock:
            capture = self._store.find(report.request.id)
            if capture is None and (_was_thinned(report) or self._store.was_deleted(report.request.id)):
                return
            capture = capture or self._adopt(host, report)
            if capture is None or capture.host != host or capture.origin == "file":
                log.warning("Ignored a report from %s on the capture %r.", host, report.request.id[:64])
            elif report.revision > capture.host_revision and capture.state not in ("analysing", "done"):
                self._store.put([self._updated(capture, report)])
        # This must be outside the store's lock: `Schedules` takes its own lock first, so the two would
        # deadlock.
        if report.worth_repeating:
            self._repeat(host, report.request.id)

    def take_refusal(self, host: str, refusal: pb.RawReportRefusal) -> None:
        with self._store.lock:
            capture = self._store.find(refusal.id)
            if capture and capture.host == host and capture.raw_report == "requested":
                self._store.put([capture.but(raw_report="refused", raw_report_message=text(refusal.message))])

    def _adopt(self, host: str, report: pb.CaptureReport) -> StoredCapture | None:
        """Record a capture that the host's own schedule started, and this collector never requested."""
        id, by = report.request.id, wire_text(report.request.requested_by)
        if (
            not _ID.fullmatch(id)
            or sum(e.host == host for e in self._store.unsettled()) >= MAX_OPEN_ON_A_HOST
        ):
            return None
        created = instant(report.created_ms)
        capture = StoredCapture(
            id=id,
            group=f"host-{id}",
            origin="host",
            requested_by=f"{by} on {host}",
            schedule=by.removeprefix("schedule:") if report.host_scheduled else None,
            host=host,
            created=created if created and now() - _BELIEVABLE_AGE < created < now() else now(),
            updated=now(),
        )
        # The host's watches would bury what people did. Their summaries and the host's own log record them.
        if not (described := _described(capture, report)).is_host_watch:
            self._audit.note_captures(capture.requested_by, "capture", [described])
        return capture

    def _updated(self, capture: StoredCapture, report: pb.CaptureReport) -> StoredCapture:
        state = _STATES.get(report.state)
        capture = _described(capture, report).but(
            host_revision=report.revision, pending_on_host=state in OPEN_STATES
        )
        if capture.finished:  # The capture's window is still recorded, and the host is told to stop.
            return capture.but(expires=now() + HOST_TIMEOUT)
        if state is None:
            message = "The host has finished the capture, but the collector has no result. Capture again."
            return capture.ended("failed", "result_lost", message)
        if state not in OPEN_STATES:
            message = (
                text(report.message) or f"The host reported {state!r} with no reason. See its agent's log."
            )
            return capture.ended(state, text(report.cause) or state, message)
        capture = capture.but(state=state, message=text(report.message), expires=now() + HOST_TIMEOUT)
        return self._expecting(capture, report.result) if state == "uploading" else capture

    def _expecting(self, capture: StoredCapture, result: pb.UploadFile) -> StoredCapture:
        if result.size_bytes > self._max_file_bytes:
            return capture.ended("failed", "too_large", too_large(result.size_bytes, self._max_file_bytes))
        suffix = ".csv" if result.kind == pb.UPLOAD_KIND_KERNELS else ".wwtrace"
        return capture.but(size_bytes=result.size_bytes, sha256=result.sha256[:32].hex(), suffix=suffix)


def too_large(size_bytes: int, limit_bytes: int) -> str:
    return (
        f"The file is {size_bytes / MIB:,.1f} MiB, and the collector's limit is {limit_bytes // MIB:,} MiB. "
        "Capture a shorter window, or raise max_file_mib and disk_budget_mib in [collector.captures]."
    )


def _was_thinned(report: pb.CaptureReport) -> bool:
    """A host that went offline just after an upload may say so only when the capture has been deleted."""
    request = report.request
    return report.state == pb.HOST_CAPTURE_STATE_UPLOADED and request.automatic and request.tool == WATCH


def _described(capture: StoredCapture, report: pb.CaptureReport) -> StoredCapture:
    chosen = report.request
    return capture.but(
        **{
            name: text(getattr(chosen, name)) or getattr(capture, name)
            for name in ("tool", "workload", "job", "slurm_job", "preset")
        },
        seconds=length_s(chosen.seconds) or capture.seconds,
        user=text(report.user),
        gpu_uuids=texts(report.gpu_uuids),
        window_start=instant(report.window_start_ms),
        window_end=instant(report.window_end_ms),
        warnings=texts(report.warnings),
        raw_report=capture.raw_report or ("on_host" if report.raw_report_bytes else None),
        raw_report_bytes=report.raw_report_bytes or None,
    )
