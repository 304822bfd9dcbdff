"""Captures, as the API and the rest of the collector use them."""

import asyncio
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from warpwatch_collector.audit import Audit
from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.auth.enrolments import Enrolments
from warpwatch_collector.control.captures import job_captures, thinning
from warpwatch_collector.control.captures.analyser import Analyser
from warpwatch_collector.control.captures.changes import QUEUE, Changes, Topic
from warpwatch_collector.control.captures.deletion import Deletion
from warpwatch_collector.control.captures.dispatch import Dispatch
from warpwatch_collector.control.captures.files import CaptureFiles, FileKey, files_folder
from warpwatch_collector.control.captures.host_reports import HostReports, too_large
from warpwatch_collector.control.captures.models import (
    HOST_TIMEOUT,
    SCHEDULED,
    CapturedWindow,
    CaptureFilter,
    CaptureRequest,
    Origin,
    StoredCapture,
    new_id,
)
from warpwatch_collector.control.captures.offers import Offers
from warpwatch_collector.control.captures.results import Results
from warpwatch_collector.control.captures.schedule_warnings import ScheduleWarnings
from warpwatch_collector.control.captures.schedules import Schedules
from warpwatch_collector.control.captures.service import CapturesService
from warpwatch_collector.control.captures.shared_files import SharedFiles
from warpwatch_collector.control.captures.store import CaptureStore
from warpwatch_collector.control.captures.targeting import Targeting
from warpwatch_collector.control.captures.uploads import Uploads
from warpwatch_collector.control.captures.views import DiffsAndTimelines
from warpwatch_collector.control.captures.worker_pool import Workers
from warpwatch_collector.fleet import Fleet
from warpwatch_collector.settings import MIB, CollectorSettings
from warpwatch_collector.store import capture_tables
from warpwatch_collector.store.database import Database
from warpwatch_collector.store.retention_clock import drop_old_months
from warpwatch_collector.times import now
from warpwatch_proto.api.captures import Capture
from warpwatch_runtime.errors import InputError, NotFoundError, UnavailableError, WarpwatchError

log = logging.getLogger(__name__)

MAX_UNFINISHED = 20_000
_TICK_S = 1  # How often deadlines are checked. A change to a capture wakes the loop at once.


class Captures:
    """Safe on any thread. Methods that are not coroutines block, so keep them off the event loop."""

    def __init__(
        self,
        settings: CollectorSettings,
        database: Database,
        authority: Authority,
        enrolments: Enrolments,
        fleet: Fleet,
        audit: Audit,
    ) -> None:
        self._database, self._audit = database, audit
        self._limits = limits = settings.captures
        self.max_file_bytes = min(limits.max_file_mib, limits.disk_budget_mib) * MIB
        self.offers, self.results = Offers(database), Results(database)
        self._changes = Changes()
        self._store = store = CaptureStore(database, self._changes)
        self._receiving: set[str] = set()
        self._files = CaptureFiles(
            files_folder(settings.data, settings.shared),
            limits.disk_budget_mib * MIB,
            self._in_use,
            SharedFiles(database, authority) if settings.shared else None,
        )
        self.workers = Workers(limits, settings.data / "captures" / "scratch")
        self._analyser = Analyser(store, self._files, self.results, self.workers, limits.analyses_at_once)
        self._views = DiffsAndTimelines(self.workers)
        self._targeting = Targeting(fleet, self.offers)
        self._dispatch = Dispatch(store, self.offers, limits.max_at_once)
        warnings = ScheduleWarnings(fleet, self.offers, self._targeting)
        self.schedules = Schedules(database, store, self.offers, self._targeting, warnings, audit)
        reports = HostReports(store, audit, self.max_file_bytes, self.schedules.repeat)
        uploads = Uploads(store, self._files, self.max_file_bytes)
        self._deletion = Deletion(store, uploads, self.results, audit)
        self.service = CapturesService(
            enrolments, self._changes, self.offers, self._dispatch, reports, uploads
        )

    async def run(self) -> None:
        try:
            with self._changes.watching(QUEUE) as watch:
                while True:
                    try:
                        await asyncio.to_thread(self._advance)
                    except (WarpwatchError, OSError) as error:
                        log.warning("Captures are held up: %s", error)
                        await asyncio.sleep(10 * _TICK_S)
                    await watch.changed(_TICK_S)
        finally:
            self.service.close()
            self._analyser.close()

    def request(self, request: CaptureRequest, by: str, origin: Origin = "person") -> list[Capture]:
        """Queue one capture for each host. Raises `WarpwatchError` if no host can be asked."""
        captures = self._targeting.plan(request, by, origin)
        if sum(not each.is_host_watch for each in self._store.unsettled()) + len(captures) > MAX_UNFINISHED:
            raise UnavailableError(f"{MAX_UNFINISHED:,} captures are waiting already. Try again later.")
        self._audit.note_captures(by, "capture", captures)
        return [self._shown(capture) for capture in self._store.put(captures)]

    def offered(self, host: str, workload: str | None = None, gpu_uuid: str | None = None) -> bool:
        """Whether the host would now accept an incident's request for this capture. It does not block."""
        offer = self.offers.get(host)
        if not (offer and offer.connected and offer.automatic):
            return False
        return any(not target.obstacle for target in offer.matching(workload, gpu_uuid=gpu_uuid))

    def cancel(self, id: str, by: str) -> Capture:
        """A capture that has ended is left unchanged."""

        def cancelled(capture: StoredCapture) -> StoredCapture:
            if capture.finished:
                return capture
            self._audit.note_captures(by, "cancel", [capture])
            return capture.ended("cancelled", "cancelled", f"Cancelled by {by}.").but(last_asked_by=by)

        capture = self._store.change(id, cancelled)
        parts = job_captures.parts_of(self._store, capture) if capture.is_whole_job else []
        for each in (capture, *(self._store.change(part.id, cancelled) for part in parts)):
            if each.state == "cancelled":
                self._analyser.abandon(each)
        return self._shown(capture)

    def delete(self, id: str, by: str) -> list[Capture]:
        """Returns what was deleted: the capture and, for a whole job, its hosts' captures."""
        return [self._shown(capture) for capture in self._deletion.delete(id, by)]

    def full_id(self, given: str) -> str:
        """Complete an abbreviated id. Raises `InputError` if several captures start with it."""
        return self._store.full_id(given)

    def get(self, id: str) -> Capture:
        return self._shown(self._store.get(id))

    def group(self, group: str) -> list[Capture]:
        if captures := self._store.group(group):
            return [self._shown(capture) for capture in captures]
        raise NotFoundError(f"There is no group of captures {group[:100]!r}.")

    def search(self, wanted: CaptureFilter) -> list[Capture]:
        return [self._shown(capture) for capture in self._store.search(wanted)]

    def windows(self, start: datetime, end: datetime, host: str | None = None) -> list[CapturedWindow]:
        """The capture windows that overlap the time range, including those of failed captures."""
        return self._store.windows(start, end, host)

    async def follow(
        self, topic: Topic, read: Callable[[], list[Capture]], after: int, wait_s: float
    ) -> list[Capture]:
        """Return `read()` once its revisions add up to more than `after`, or after `wait_s` seconds."""
        deadline_s = time.monotonic() + wait_s
        with self._changes.watching(topic) as watch:
            while True:
                captures, left_s = await asyncio.to_thread(read), deadline_s - time.monotonic()
                if left_s <= 0 or sum(capture.revision for capture in captures) > after:
                    return captures
                await watch.changed(left_s)

    def report_json(self, id: str) -> str:
        """The diagnosis, as `warpwatch analyze --json` prints it."""
        if report := self.results.report_json(self._done(id).id):
            return report
        raise NotFoundError(
            f"The diagnosis of capture {id} is older than history_days, and has been deleted."
        )

    def diff_json(self, before: str, after: str) -> bytes:
        """The output of `warpwatch diff --json`. Raises `InputError` if the two cannot be compared."""
        if self._done(after).origin == "incident" and self._done(before).origin in SCHEDULED:
            self._store.change(before, lambda capture: capture.but(is_incident_baseline=True))
        return self._views.diff_json(*(self._path(FileKey(self._done(id).id)) for id in (before, after)))

    def timeline_json(self, id: str, start_ns: int | None, end_ns: int | None, width_px: int) -> bytes:
        return self._views.window_json(self._trace_path(id, "timeline"), start_ns, end_ns, width_px)

    def flame_graphs_json(self, id: str) -> bytes:
        return self._views.flame_graphs_json(self._trace_path(id, "stacks"))

    def speedscope_json(self, id: str) -> bytes:
        return self._views.speedscope_json(self._trace_path(id, "stacks"))

    def _trace_path(self, id: str, wanted: str) -> Path:
        if not self._done(id).is_trace:
            raise InputError(f"Capture {id} is not a trace, so it has no {wanted}.")
        return self._path(FileKey(id))

    def download(self, id: str, by: str, raw: bool = False) -> tuple[Path, str]:
        """The file, and a name to save it under."""
        capture = self._store.get(id)
        if raw and capture.raw_report != "stored":
            raise WarpwatchError(f"The raw report of capture {id} is not on the collector. Fetch it first.")
        if not raw and capture.cause not in ("unreadable", "analysis_failed"):
            self._done(id)
        path = self._path(FileKey(id, "raw" if raw else "result"))
        self._audit.note_captures(by, "download_raw" if raw else "download", [capture])
        return path, id + (capture.raw_suffix if raw else capture.suffix)

    def fetch_raw_report(self, id: str, by: str) -> Capture:
        """Ask the host for the raw report. Its policy decides whether `raw_report` becomes "stored"."""

        def requested(capture: StoredCapture) -> StoredCapture:
            if capture.raw_report == "requested" or self._files.has(FileKey(id, "raw")):
                return capture
            if not capture.raw_report:
                raise WarpwatchError(
                    f"Capture {id} has no raw report: its host kept none. Only nsys and ncu write one."
                )
            if not capture.finished:
                raise WarpwatchError(f"Capture {id} is still {capture.state}. Ask again when it is done.")
            if not self.offers.connected(capture.host):
                raise WarpwatchError(
                    f"The raw report is on {capture.host}, which is offline. Ask again later."
                )
            self._audit.note_captures(by, "fetch_raw", [capture])
            asked = {"raw_report": "requested", "raw_report_message": None, "last_asked_by": by}
            return capture.but(**asked, expires=now() + HOST_TIMEOUT)

        return self._shown(self._store.change(id, requested))

    @contextmanager
    def receiving(self, size_bytes: int) -> Iterator[tuple[str, BinaryIO]]:
        """Give a new capture's id and file. Call `received` inside the block, or the file is discarded."""
        if size_bytes > self.max_file_bytes:
            raise InputError(too_large(size_bytes, self.max_file_bytes))
        key = FileKey(new_id())
        self._receiving.add(key.capture)
        try:
            with self._files.reserve(key, size_bytes).open("wb", buffering=0) as file:
                yield key.capture, file
        except BaseException as error:
            self._files.discard(key)
            if isinstance(error, OSError):
                raise UnavailableError(f"The collector cannot store the file: {error.strerror}.") from error
            raise
        finally:
            self._receiving.remove(key.capture)

    def received(
        self,
        id: str,
        by: str,
        name: str,
        host: str | None,
        workload: str | None,
        taken: datetime | None = None,
    ) -> Capture:
        suffix = re.search(r"(\.[\w-]{1,12})?(\.(gz|bz2|xz))?$", name, re.ASCII)
        capture = StoredCapture(
            id=id,
            group=id,
            host=host,
            workload=workload,
            file_name=name,
            state="analysing",
            origin="file",
            requested_by=by,
            created=taken or now(),
            updated=now(),
            window_start=taken,
            size_bytes=self._files.keep(FileKey(id)),
            suffix=suffix[0] if suffix else "",
        )
        self._audit.note_captures(by, "upload", [capture])
        return self._shown(self._store.put([capture])[0])

    def add_file(
        self,
        path: Path,
        by: str,
        host: str | None = None,
        workload: str | None = None,
        taken: datetime | None = None,
    ) -> Capture:
        """Make a capture from a profiler's file. Its state is "analysing" until `run` has finished it."""
        with path.open("rb") as source, self.receiving(path.stat().st_size) as (id, file):
            shutil.copyfileobj(source, file)
            return self.received(id, by, path.name, host, workload, taken)

    def expire(self, trusted_now: datetime) -> None:
        self._files.expire(self._limits.file_days * 86_400, trusted_now.timestamp())
        oldest = trusted_now - timedelta(days=self._limits.history_days)
        for table in capture_tables.TABLES:
            drop_old_months(self._database, table.name, oldest)
        self._store.expire_deleted(oldest)
        with_files = trusted_now - timedelta(days=self._limits.file_days)
        thinning.thin(self._database, self._store, self._files, with_files, trusted_now)

    def _advance(self) -> None:
        self._dispatch.advance(now())
        job_captures.advance(self._store)
        self._analyser.advance()

    def _in_use(self) -> set[str]:
        return {capture.id for capture in self._store.unsettled()} | self._receiving.copy()

    def _done(self, id: str) -> StoredCapture:
        capture = self._store.get(id)
        if capture.state != "done":
            why = capture.message if capture.finished else "Ask again when it is done."
            raise WarpwatchError(f"Capture {id} has no result: its state is {capture.state}. {why}")
        return capture

    def _path(self, key: FileKey) -> Path:
        if path := self._files.path(key):
            return path
        if self._store.get(key.capture).is_whole_job:
            raise InputError(
                f"Capture {key.capture} is a whole job's diagnosis, and has no file. Use the capture of"
                " one of its hosts, which `warpwatch captures` lists beside it."
            )
        raise NotFoundError(
            f"The file of capture {key.capture} is no longer kept. To keep files for longer, "
            "raise file_days or disk_budget_mib in [collector.captures]."
        )

    def _shown(self, capture: StoredCapture) -> Capture:
        fields = {name: getattr(capture, name) for name in Capture.__dataclass_fields__}
        result, raw = FileKey(capture.id), FileKey(capture.id, "raw")
        fields["downloadable"] = capture.finished and self._files.has(result)
        if capture.state == "uploading" or capture.raw_report == "requested":
            fields["received_bytes"] = self._files.received_bytes(raw if capture.finished else result)
        on_host = capture.host and capture.state in ("queued", "running", "uploading")
        if capture.state == "queued" and capture.not_before and capture.not_before > now():
            start = f"{capture.not_before:%Y-%m-%d %H:%M:%S} UTC"
            fields["message"] = f"It starts at {start}, because its schedule spreads out each run."
        elif on_host and not self.offers.connected(capture.host):
            fields["message"] = "Waiting for the host, which is offline."
        elif capture.state == "queued" and not capture.pending_on_host:
            fields["message"] = "Waiting for its turn."
        return Capture(**fields)
