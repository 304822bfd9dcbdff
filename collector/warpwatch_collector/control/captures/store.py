"""Every capture's durable state. Only unfinished and recent captures are also held in memory."""

import json
import threading
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

import pyarrow as pa
from pydantic import TypeAdapter

from warpwatch_collector.control.captures.changes import QUEUE, Changes
from warpwatch_collector.control.captures.models import (
    SCHEDULED,
    WATCH,
    CapturedWindow,
    CaptureFilter,
    DeletedCapture,
    StoredCapture,
)
from warpwatch_collector.store import layout
from warpwatch_collector.store.capture_ids import complete_id
from warpwatch_collector.store.capture_tables import CAPTURES
from warpwatch_collector.store.database import TIME, Database, literal
from warpwatch_collector.store.records import Records
from warpwatch_collector.times import now
from warpwatch_proto.slurm import job_in
from warpwatch_runtime.errors import NotFoundError

_RECENT = 1_000
_ALL = 2**31
_LONGEST_WAIT_DAYS = 16  # The longest time from a request to its window, including jitter and queues.
_SELECTABLE = ("host", "workload", "tool", "state", "origin", "schedule", "kind", "problem")
# A window whose end was never reported is taken to last this much longer than was requested.
_UNCLOSED_WINDOW = timedelta(minutes=10)
STORED = TypeAdapter(StoredCapture)


class CaptureStore:
    """Safe on any thread. Every method except `unsettled` may block."""

    def __init__(self, database: Database, changes: Changes) -> None:
        self._database, self._changes = database, changes
        self.lock = threading.RLock()  # Hold it to read, decide and write as one step.
        self._unsettled = {capture.id: capture for capture in self._search("NOT settled", _ALL)}
        self._recent: dict[str, StoredCapture] = {}
        self._deleted = Records(database, "deleted capture", DeletedCapture)

    def unsettled(self) -> list[StoredCapture]:
        return list(self._unsettled.copy().values())

    def full_id(self, given: str) -> str:
        if given in self._unsettled or given in self._recent or self.was_deleted(given):
            return given
        return complete_id(self._database, f"SELECT id FROM {CAPTURES.name}", given)

    def was_deleted(self, id: str) -> bool:
        return self._deleted.get(id) is not None

    def find(self, id: str) -> StoredCapture | None:
        known = self._unsettled.get(id) or self._recent.get(id)
        return known or next(iter(self._select(f"id = {literal(id)}")), None)

    def get(self, id: str) -> StoredCapture:
        if capture := self.find(id):
            return capture
        if deleted := self._deleted.get(id):
            raise NotFoundError(
                f"Capture {id} was deleted by {deleted.by} at {deleted.time:%Y-%m-%d %H:%M} UTC."
            )
        raise NotFoundError(
            f"There is no capture {id[:100]!r}. `warpwatch captures` lists them. "
            "Of most scheduled watches, only a row in capture_summaries is kept."
        )

    def group(self, group: str) -> list[StoredCapture]:
        """The captures of a group, in the order in which they were requested."""
        return self._select(f"group = {literal(group)}")[::-1]

    def search(self, wanted: CaptureFilter) -> list[StoredCapture]:
        equal = {
            name: f"{name} = {literal(value)}" for name in _SELECTABLE if (value := getattr(wanted, name))
        }
        if job := job_in(wanted.workload):
            equal["workload"] = (
                f"({equal['workload']} OR JSONExtractString(body, 'slurm_job') = {literal(job)})"
            )
        conditions = list(equal.values())
        if wanted.since:
            conditions.append(f"time >= {literal(wanted.since)}")
        if wanted.until:
            conditions.append(f"time < {literal(wanted.until)}")
        return self._search(" AND ".join(conditions) or "true", wanted.limit)

    def tally(self, schedule: str, since: datetime) -> tuple[dict[str, int], str | None]:
        """How many of a schedule's captures are in each state, and why one of them has no result."""
        rows = self._database.select(f"""
            SELECT state, count() AS captures,
                min(concat('On ', host, ': ', JSONExtractString(body, 'message'))) AS message
            FROM {CAPTURES.name} FINAL
            WHERE time >= {literal(since)} AND origin = 'schedule' AND schedule = {literal(schedule)}
            GROUP BY state ORDER BY captures DESC, state""").to_pylist()
        failures = [row["message"] for row in rows if row["state"] in ("failed", "refused", "expired")]
        failures += [row["message"] for row in rows if row["state"] == "cancelled"]
        return {row["state"]: row["captures"] for row in rows}, next(iter(failures), None)

    def windows(self, start: datetime, end: datetime, host: str | None) -> list[CapturedWindow]:
        hosts = f"host = {literal(host)}" if host else "notEmpty(host)"
        rows = self._database.select(f"""
            SELECT id AS capture, host, tool, gpu_uuids_json, window_start AS start, window_end AS end,
                tool = {literal(WATCH)} AND origin IN {literal(list(SCHEDULED))} AS routine
            FROM {CAPTURES.name} FINAL
            WHERE time > {literal(start)} - INTERVAL {_LONGEST_WAIT_DAYS} DAY
                AND window_start < {literal(end)} AND window_end > {literal(start)}
                AND {hosts}""")
        windows = [
            CapturedWindow(**row, gpu_uuids=json.loads(row["gpu_uuids_json"])) for row in rows.to_pylist()
        ]
        deleted = (each.window for each in self._deleted.all().values() if each.window)
        windows += (w for w in deleted if w.start < end and w.end > start and host in (None, w.host))
        return sorted(windows, key=lambda window: window.start)

    def change(self, id: str, decide: Callable[[StoredCapture], StoredCapture]) -> StoredCapture:
        with self.lock:
            before = self.get(id)
            after = decide(before)
            return before if after == before else self.put([after])[0]

    def put(self, captures: Sequence[StoredCapture]) -> list[StoredCapture]:
        """Store each capture as its next revision, and wake whoever waits for it."""
        if not captures:
            return []
        captures = [capture.but(revision=capture.revision + 1, updated=now()) for capture in captures]
        with self.lock:
            self._database.insert(CAPTURES.name, _rows(captures))
            for capture in captures:
                self._remember(capture)
        topics = {(kind, getattr(capture, kind)) for capture in captures for kind in ("id", "group", "host")}
        self._changes.announce([QUEUE, *topics])
        return captures

    def delete(self, ids: list[str], since: datetime) -> None:
        """Forget settled captures. None of them may be older than `since`, which spares the older months."""
        condition = f"time >= {literal(since)} AND id IN {literal(ids)}"
        layout.delete_rows(self._database, CAPTURES.name, condition)
        with self.lock:
            for id in ids:
                self._recent.pop(id, None)
                self._unsettled.pop(id, None)

    def delete_with_record(self, captures: Sequence[StoredCapture], by: str) -> None:
        """Forget finished captures, and record who deleted them."""
        records = {each.id: DeletedCapture(time=now(), by=by, window=_window(each)) for each in captures}
        with self.lock:  # A revision that was stored meanwhile would bring its capture back.
            self._deleted.put_all(records)
            self.delete(list(records), min(capture.created for capture in captures))

    def expire_deleted(self, before: datetime) -> None:
        self._deleted.delete(id for id, deleted in self._deleted.all().items() if deleted.time < before)

    def _remember(self, capture: StoredCapture) -> None:
        self._recent[capture.id] = capture
        if capture.settled:
            self._unsettled.pop(capture.id, None)
        else:
            self._unsettled[capture.id] = capture
        if len(self._recent) > _RECENT:
            del self._recent[next(iter(self._recent))]

    def _search(self, condition: str, limit: int) -> list[StoredCapture]:
        """The ids are selected first, because FINAL would otherwise read every body."""
        chosen = f"""SELECT time, id FROM {CAPTURES.name} FINAL WHERE {condition}
            ORDER BY time DESC, id LIMIT {limit}"""
        return self._select(f"(time, id) IN ({chosen})")

    def _select(self, condition: str) -> list[StoredCapture]:
        """The newest come first. The condition may use only columns that never change for a capture."""
        rows = self._database.select(f"""
            SELECT argMax(body, revision) AS latest FROM {CAPTURES.name} WHERE {condition}
            GROUP BY time, id ORDER BY time DESC, id""")
        return [STORED.validate_json(body) for body in rows["latest"].to_pylist()]


def _rows(captures: Sequence[StoredCapture]) -> pa.Table:
    return pa.table(
        {
            "time": pa.array([capture.created for capture in captures], TIME),
            "window_start": pa.array([capture.window_start for capture in captures], TIME),
            "window_end": pa.array([_window_end(capture) for capture in captures], TIME),
            **{name: [getattr(e, name) for e in captures] for name in ("id", "group", "revision", "settled")},
            **{name: [getattr(capture, name) or "" for capture in captures] for name in _SELECTABLE},
            "gpu_uuids_json": [json.dumps(capture.gpu_uuids) for capture in captures],
            "body": [
                STORED.dump_json(capture, by_alias=True, exclude_none=True).decode() for capture in captures
            ],
        }
    )


def _window(capture: StoredCapture) -> CapturedWindow | None:
    if not (capture.host and capture.window_start and (end := _window_end(capture))):
        return None
    return CapturedWindow(
        capture=capture.id,
        host=capture.host,
        tool=capture.tool or "",
        routine=capture.tool == WATCH and capture.origin in SCHEDULED,
        gpu_uuids=capture.gpu_uuids,
        start=capture.window_start,
        end=end,
    )


def _window_end(capture: StoredCapture) -> datetime | None:
    if capture.window_end or not capture.window_start:
        return capture.window_end
    return capture.window_start + timedelta(seconds=capture.seconds or 0) + _UNCLOSED_WINDOW
