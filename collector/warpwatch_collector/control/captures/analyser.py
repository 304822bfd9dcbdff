"""Diagnoses what has arrived, from a host or from a person, and stores the result."""

import json
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from warpwatch_collector.control.captures.files import CaptureFiles, FileKey
from warpwatch_collector.control.captures.job_captures import parts_of
from warpwatch_collector.control.captures.models import StoredCapture
from warpwatch_collector.control.captures.results import Json, Results
from warpwatch_collector.control.captures.store import CaptureStore
from warpwatch_collector.control.captures.worker_pool import Worker, WorkerError, Workers
from warpwatch_proto.limits import wire_text
from warpwatch_runtime.errors import InputError, WarpwatchError

log = logging.getLogger(__name__)

_RETRY_S = 15
_FRACTIONS = ("busy_fraction", "compute_fraction", "communication_fraction", "copy_fraction")
_TOOLS = {"kernels": "ncu", "benchmark": "trtexec"}


class Analyser:
    def __init__(
        self, store: CaptureStore, files: CaptureFiles, results: Results, workers: Workers, at_once: int
    ) -> None:
        self._store, self._files, self._results, self._workers = store, files, results, workers
        self._at_once = at_once
        self._threads = ThreadPoolExecutor(at_once, "capture-analysis")
        self._lock = threading.Lock()
        self._taken: dict[str, Worker | None] = {}  # by capture
        self._closing = threading.Event()

    def advance(self) -> None:
        """Start the waiting analyses, including those that a restart interrupted. Scheduled ones go last."""
        captures = self._store.unsettled()
        waiting = [capture for capture in captures if capture.state == "analysing"]
        with self._lock:
            for capture in sorted(waiting, key=lambda e: (e.origin in ("schedule", "host"), e.created)):
                if len(self._taken) < self._at_once and capture.id not in self._taken:
                    self._taken[capture.id] = None
                    self._threads.submit(self._work_on, capture.id)
        if any(
            capture.pending_on_host and capture.origin in ("person", "incident") and not capture.finished
            for capture in captures
        ):
            self._workers.warm_up()

    def abandon(self, capture: StoredCapture) -> None:
        """Stop the analysis of a capture that has been stored as cancelled."""
        if worker := self._taken.get(capture.id):
            worker.kill()
        self._discard_upload(capture)

    def close(self) -> None:
        self._closing.set()
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)

    def _work_on(self, id: str) -> None:
        try:
            if capture := self._wanted(id):
                self._analyse(capture)
        except (WarpwatchError, OSError) as error:  # The store or the disk has failed.
            if any(each.id == id and not each.finished for each in self._store.unsettled()):
                log.warning("Cannot store the diagnosis of capture %s yet: %s", id, error)
                self._closing.wait(_RETRY_S)
        except Exception:
            log.exception("The analysis of capture %s failed.", id)
            self._fail(
                id,
                "analysis_failed",
                "The analysis failed. The collector's log has the details: please report it.",
            )
        finally:
            with self._lock:
                del self._taken[id]
        if not self._closing.is_set():
            self.advance()

    def _wanted(self, id: str) -> StoredCapture | None:
        """The capture, unless it has ended. A person may cancel and delete it during its analysis."""
        capture = self._store.find(id)
        return capture if capture and capture.state == "analysing" else None

    def _analyse(self, capture: StoredCapture) -> None:
        try:
            report_json = self._diagnose(capture)
        except InputError as error:
            self._fail(capture.id, "unreadable", str(error))
        except WorkerError as error:
            if not self._closing.is_set():
                self._fail(capture.id, "analysis_failed", str(error))
        else:
            self._keep(capture, report_json)

    def _keep(self, capture: StoredCapture, report_json: bytes) -> None:
        report = json.loads(report_json)
        size_bytes = self._keep_reduced(capture, report)
        self._results.store(_diagnosed(capture, report), report_json, report)
        with self._store.lock:
            if latest := self._wanted(capture.id):
                self._store.put([_diagnosed(latest, report).but(size_bytes=size_bytes, has_summary=True)])
                return
        self._results.delete([capture.id])
        self._discard_upload(capture)

    def _ask(self, id: str, task: str, names: Mapping[Path, str], /, **arguments: object) -> bytes:
        with closing(self._workers.take()) as worker:
            self._taken[id] = worker
            if not self._wanted(id):  # `abandon` came too early to find the worker.
                worker.kill()
            return worker.ask(task, names, **arguments)

    def _diagnose(self, capture: StoredCapture) -> bytes:
        if capture.is_whole_job:
            return self._diagnose_job(capture)
        key = FileKey(capture.id)
        if not (path := self._files.path(key)):
            raise InputError("The capture's file is missing from the collector's data folder. Capture again.")
        # A profiler's own report holds the program's environment, so only the reduced trace is kept.
        reduced: Path | None = self._files.reserve(key, 0) if capture.origin == "file" else None
        names = {path: capture.file_name or "The capture"}
        return self._ask(
            capture.id, "analyse", names, path=path, warnings=capture.warnings, reduce_to=reduced
        )

    def _diagnose_job(self, job: StoredCapture) -> bytes:
        parts = [part for part in parts_of(self._store, job) if part.state == "done"]
        hosts = {path: part.host or "" for part in parts if (path := self._files.path(FileKey(part.id)))}
        if not hosts:
            raise InputError("The hosts' files are missing from the collector's data folder. Capture again.")
        names = {path: f"the capture of {host}" for path, host in hosts.items()}
        by_name = {str(path): host for path, host in hosts.items()}
        return self._ask(job.id, "job", names, hosts=by_name, warnings=job.warnings)

    def _keep_reduced(self, capture: StoredCapture, report: Json) -> int | None:
        if capture.origin == "file" and capture.but(kind=report["kind"]).is_trace:
            return self._files.keep(FileKey(capture.id))
        return capture.size_bytes

    def _fail(self, id: str, cause: str, message: str) -> None:
        with self._store.lock:
            if capture := self._wanted(id):
                self._discard_upload(capture)
                self._store.put([capture.ended("failed", cause, wire_text(message))])

    def _discard_upload(self, capture: StoredCapture) -> None:
        """A person's file that was not reduced may hold the program's environment."""
        if capture.origin == "file":
            self._files.discard(FileKey(capture.id))


def _diagnosed(capture: StoredCapture, report: Json) -> StoredCapture:
    gpus, kind = report["gpus"], report["kind"]
    capture = capture.but(kind=kind)
    if capture.window_start and not capture.window_end:
        span_ms = max((gpu["span_ms"] or 0 for gpu in gpus), default=0)
        capture = capture.but(window_end=capture.window_start + timedelta(milliseconds=span_ms))
    return capture.but(
        state="done",
        outcome=report.get("outcome"),
        tool=capture.tool or report.get("tool") or _TOOLS.get(kind),
        suffix=".wwtrace" if capture.is_trace else capture.suffix,
        verdict=wire_text(report["verdict"]),
        problem=next((each["cause"] for each in report["findings"] if each["severity"] == "problem"), None),
        gpu_model=next((gpu["name"] for gpu in gpus if gpu["name"]), None),
        **{name: _mean([gpu.get(name) for gpu in gpus]) for name in _FRACTIONS},
    )


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
