"""Deletes a capture at a person's request.

The ledger's row goes last. A deletion that was interrupted leaves the capture listed, and can be repeated.
"""

from warpwatch_collector.audit import Audit
from warpwatch_collector.control.captures.job_captures import parts_of
from warpwatch_collector.control.captures.models import StoredCapture
from warpwatch_collector.control.captures.results import Results
from warpwatch_collector.control.captures.store import CaptureStore
from warpwatch_collector.control.captures.uploads import Uploads
from warpwatch_runtime.errors import WarpwatchError


class Deletion:
    def __init__(self, store: CaptureStore, uploads: Uploads, results: Results, audit: Audit) -> None:
        self._store, self._uploads, self._results, self._audit = store, uploads, results, audit

    def delete(self, id: str, by: str) -> list[StoredCapture]:
        """Returns what was deleted: the capture and, for a whole job, its hosts' captures."""
        with self._store.lock:
            capture = self._store.get(id)
            captures = [capture, *(parts_of(self._store, capture) if capture.is_whole_job else ())]
            group = self._store.group(capture.group)
            _require_finished(capture, group)
            self._audit.note_captures(by, "delete", captures)
            # From here on, no upload is accepted for them, and no other capture names them.
            self._store.put(
                [each.but(pending_on_host=False, raw_report=None) for each in captures if not each.settled]
            )
            self._store.put([each.but(baseline=None) for each in group if each.baseline == id])
        ids = [each.id for each in captures]
        self._uploads.erase(ids)
        self._results.delete(ids)
        self._store.delete_with_record(captures, by)
        return captures


def _require_finished(capture: StoredCapture, group: list[StoredCapture]) -> None:
    if not capture.finished:
        raise WarpwatchError(f"Capture {capture.id} is still {capture.state}. Cancel it first.")
    for job in group:
        if job.is_whole_job and not job.finished:
            raise WarpwatchError(
                f"Capture {capture.id} is a part of capture {job.id}, which is still {job.state}. "
                "Wait for that one, or cancel it."
            )
