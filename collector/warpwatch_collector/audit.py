"""The audit log. An entry is written before the action is taken, and is never changed."""

import logging
import secrets
from collections import Counter, deque
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Protocol

import pyarrow as pa
from pydantic import BaseModel, Field

from warpwatch_collector.auth.people import ID_PREFIX, Person, is_person
from warpwatch_collector.store.capture_ids import complete_id
from warpwatch_collector.store.database import TIME, Database, literal
from warpwatch_collector.store.retention_clock import drop_old_months
from warpwatch_collector.store.schema import AUDIT
from warpwatch_collector.times import Time, now
from warpwatch_proto.api.captures import AuditEntry
from warpwatch_proto.api.fleet import Token
from warpwatch_proto.limits import wire_text
from warpwatch_runtime.errors import WarpwatchError

log = logging.getLogger(__name__)

MAX_REFUSALS_A_MINUTE = 30  # for each caller
_MAX_POSTPONED = 1000


class AuditFilter(BaseModel, frozen=True, extra="forbid"):
    who: str | None = Field(default=None, description="A part of the name.")
    action: str | None = None
    host: str | None = None
    capture: str | None = None
    since: Time | None = None
    until: Time | None = None
    limit: int = Field(default=100, ge=1, le=100_000)


class AuditedCapture(Protocol):
    def audit_fields(self) -> dict[str, str]:
        """The `host`, `capture` and `detail` of an entry about this capture."""


class Audit:
    def __init__(self, database: Database) -> None:
        self._database = database
        # The refusals of each caller in the minute that started at `_minute`.
        self._refusals: Counter[str] = Counter()
        self._minute = now()
        self._postponed: deque[tuple[dict[str, str], datetime]] = deque(maxlen=_MAX_POSTPONED)

    def note(self, who: str, action: str, detail: str, host: str | None = None) -> None:
        self._write([{"who": who, "action": action, "host": host or "", "capture": "", "detail": detail}])

    def note_or_postpone(self, who: str, action: str, detail: str) -> None:
        """For an action that must work on a full disk. Its entry is then logged, and waits in memory."""
        row = {"who": who, "action": action, "host": "", "capture": "", "detail": detail}
        try:
            self._write([row])
        except WarpwatchError as error:
            log.warning("The audit log cannot yet take %s by %r (%r): %s", action, who, detail, error)
            self._postponed.append((row, now()))

    def write_postponed(self) -> None:
        while self._postponed:
            row, time = self._postponed[0]
            self._write([row], time)
            self._postponed.popleft()

    def note_captures(self, who: str, action: str, captures: Sequence[AuditedCapture]) -> None:
        self._write([{"who": who, "action": action, **capture.audit_fields()} for capture in captures])

    def note_refusal(self, who: str, detail: str, host: str = "", capture: str = "") -> None:
        """Any token can cause refusals, so they are rate-limited. A failure to write one is only logged."""
        if abs(now() - self._minute) > timedelta(minutes=1):
            self._minute, self._refusals = now(), Counter()
        self._refusals[who] += 1
        if (count := self._refusals[who]) > MAX_REFUSALS_A_MINUTE:
            return
        if count == MAX_REFUSALS_A_MINUTE:
            detail += " Further refusals of this caller in this minute are not logged."
        about = {"host": wire_text(host), "capture": wire_text(capture), "detail": wire_text(detail)}
        try:
            self._write([{"who": who, "action": "refused", **about}])
        except WarpwatchError as error:
            log.warning("A refusal of %r could not be written to the audit log: %s", who, error)

    def search(self, wanted: AuditFilter) -> list[AuditEntry]:
        """Newest first."""
        ids_sql = "SELECT capture AS id FROM audit WHERE action != 'refused'"  # A refused id may be any text.
        tests = {
            "position(who, {}) > 0": wanted.who,
            "action = {}": wanted.action,
            "host = {}": wanted.host,
            "capture = {}": wanted.capture and complete_id(self._database, ids_sql, wanted.capture),
            "time >= {}": wanted.since,
            "time < {}": wanted.until,
        }
        condition = " AND ".join(test.format(literal(value)) for test, value in tests.items() if value)
        rows = self._database.select(
            f"SELECT * FROM audit WHERE {condition or 'true'} ORDER BY time DESC LIMIT {wanted.limit}"
        )
        return [
            AuditEntry(**row | {"host": row["host"] or None, "capture": row["capture"] or None})
            for row in rows.to_pylist()
        ]

    def expire(self, before: datetime) -> None:
        drop_old_months(self._database, AUDIT.name, before)

    def _write(self, rows: list[dict[str, str]], time: datetime | None = None) -> None:
        if rows:
            table = pa.Table.from_pylist([{"id": secrets.token_hex(6), **row} for row in rows])
            self._database.insert(
                AUDIT.name, table.append_column("time", pa.array([time or now()] * len(rows), TIME))
            )


def who(caller: Token | Person) -> str:
    """The caller's name in the audit log. It includes an id, since two tokens or people may share a name."""
    kind = "sso" if is_person(caller) else "token"
    return f"{caller.name} ({kind} {caller.id.removeprefix(ID_PREFIX)[:8]})"
