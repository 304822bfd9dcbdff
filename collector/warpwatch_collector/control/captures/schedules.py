"""Schedules, by interval or by cron. A run captures every matching workload that can be captured."""

import hashlib
import random
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import Field

from warpwatch_collector.audit import Audit
from warpwatch_collector.control.captures import targeting
from warpwatch_collector.control.captures.models import MAX_QUEUE_S, StoredCapture, Subject
from warpwatch_collector.control.captures.offers import Offers
from warpwatch_collector.control.captures.store import CaptureStore
from warpwatch_collector.store.database import Database
from warpwatch_collector.store.records import Records
from warpwatch_collector.times import now
from warpwatch_proto.api.captures import Schedule
from warpwatch_runtime.config import suggestion
from warpwatch_runtime.errors import InputError, NotFoundError, WarpwatchError

MAX_SCHEDULES = 200
_USUAL_JITTER = 0.1  # of the period
_LONGEST_USUAL_JITTER_S = 900
_QUEUE_S = (60, 6 * 3600)  # A capture may wait for one period, within these bounds.
_CLOCK_STEP = timedelta(minutes=5)
_RECONNECT_S = 30
_REPEAT_TIMEOUT = timedelta(minutes=10)


class ScheduleRequest(Subject, frozen=True):
    """With no host, selector, workload or job, it covers the whole fleet."""

    name: str = Field(pattern=r"^\w[\w.-]{0,63}$")
    every_s: float | None = Field(default=None, ge=1, le=366 * 86_400)
    cron: str | None = Field(default=None, max_length=200)
    timezone: str = Field(default="UTC", max_length=64, description="Of the cron expression.")
    jitter_s: float | None = Field(
        default=None, ge=0, le=MAX_QUEUE_S, description="By default a tenth of the period."
    )


class Schedules:
    def __init__(
        self,
        database: Database,
        store: CaptureStore,
        offers: Offers,
        where: targeting.Targeting,
        audit: Audit,
    ) -> None:
        self._records = Records(database, "capture schedule", Schedule)
        self._store, self._offers, self._where, self._audit = store, offers, where, audit
        self._started = now()

    def all(self) -> list[Schedule]:
        return [schedule for _, schedule in sorted(self._records.all().items())]

    def add(self, request: ScheduleRequest, by: str) -> Schedule:
        """A schedule with an interval first runs at once."""
        targeting.check(request)
        if (request.every_s is None) == (request.cron is None):
            raise InputError("Give either an interval or a cron expression.")
        if request.host:
            self._where.known(request.host)
        first = next_run(request, now(), now()) if request.cron is not None else now()
        schedule = Schedule(**dict(request), created=now(), created_by=by, paused=False, next_run=first)
        with self._records.lock:
            if self._records.get(request.name):
                raise WarpwatchError(
                    f"There is a schedule {request.name!r} already. Remove it, or choose another name."
                )
            if len(self._records.all()) >= MAX_SCHEDULES:
                raise WarpwatchError(f"There are {MAX_SCHEDULES} schedules already. Remove one first.")
            self._audit.note(by, "schedule_add", request.model_dump_json(exclude_defaults=True), request.host)
            self._records.put(schedule.name, schedule)
        return schedule

    def remove(self, name: str, by: str) -> Schedule:
        with self._records.lock:
            schedule = self._get(name)
            self._audit.note(by, "schedule_remove", name, schedule.host)
            self._records.delete([name])
            self._withdraw(name, by)
        return schedule

    def set_paused(self, name: str, paused: bool, by: str) -> Schedule:
        with self._records.lock:
            schedule = self._get(name)
            self._audit.note(by, "schedule_pause" if paused else "schedule_resume", name, schedule.host)
            due = (
                schedule.next_run
                if schedule.next_run > now()
                else next_run(schedule, schedule.next_run, now())
            )
            schedule = replace(schedule, paused=paused, next_run=due)
            self._records.put(name, schedule)
            if paused:
                self._withdraw(name, by)
        return schedule

    def run_due(self, now: datetime) -> None:
        """Runs missed while the collector was down become one, once hosts have had time to reconnect."""
        with self._records.lock:
            for schedule in self.all():
                grace = timedelta(seconds=min(_RECONNECT_S, schedule.every_s or _RECONNECT_S))
                too_soon = schedule.created < self._started and now < self._started + grace
                if schedule.next_run > (latest := next_run(schedule, now, now)) + _CLOCK_STEP:
                    schedule = replace(schedule, next_run=latest)  # It was set while the clock was ahead.
                    self._records.put(schedule.name, schedule)
                if not schedule.paused and schedule.next_run <= now and not too_soon:
                    self._run(schedule, now)

    def repeat(self, host: str, capture_id: str) -> None:
        """Repeat a refused capture that its host would now accept, unless a later run has begun."""
        with self._records.lock:
            refused = self._store.find(capture_id)
            if not refused or (refused.host, refused.origin, refused.state) != (host, "schedule", "refused"):
                return
            schedule = self._records.get(refused.schedule or "")
            if not schedule or schedule.paused or not schedule.last_run:
                return
            id = _derived_id(refused.id)  # The host may send the same report twice.
            if refused.created >= schedule.last_run and not self._store.find(id):
                capture = _draft(schedule, host, refused.group, refused.workload)
                self._queue(schedule, [capture.but(id=id, expires=now() + _REPEAT_TIMEOUT)])

    def _run(self, schedule: Schedule, now: datetime) -> None:
        following = next_run(schedule, schedule.next_run, now)
        period_s = schedule.every_s or (next_run(schedule, following, following) - following).total_seconds()
        jitter_s = schedule.jitter_s
        jitter_s = min(period_s * _USUAL_JITTER, _LONGEST_USUAL_JITTER_S) if jitter_s is None else jitter_s
        timeout = timedelta(seconds=min(max(period_s, _QUEUE_S[0]), _QUEUE_S[1]))
        # The group's id derives from the run's time, so a crash before the run is recorded does not repeat
        # it.
        group = _derived_id(f"{schedule.name} {schedule.created} {schedule.next_run}")
        if not (captures := self._store.group(group)):
            for i, capture in enumerate(self._drafts(schedule, group)):
                start = now + timedelta(seconds=random.uniform(0, jitter_s))
                created = now + timedelta(milliseconds=i)
                captures.append(capture.but(created=created, not_before=start, expires=start + timeout))
            self._queue(schedule, captures)
        ran = replace(schedule, next_run=following, last_run=now, last_captures=len(captures))
        self._records.put(schedule.name, ran)

    def _drafts(self, schedule: Schedule, group: str) -> Iterator[StoredCapture]:
        behind = {(e.host, e.workload) for e in self._own(schedule.name) if not e.finished}
        workloads = {
            host: {
                (t.workload, t.slurm_job or "") for t in self._where.targets(host, schedule) if not t.obstacle
            }
            for host in self._where.labelled(schedule)
            if (offer := self._offers.get(host)) and offer.connected and offer.automatic
        }
        for host in targeting.some([host for host in workloads if workloads[host]], schedule.max_hosts):
            for workload, slurm_job in sorted(workloads[host]):
                if (host, workload) not in behind and (host, None) not in behind:
                    yield _draft(schedule, host, group, workload).but(slurm_job=slurm_job or None)

    def _queue(self, schedule: Schedule, captures: list[StoredCapture]) -> None:
        self._audit.note_captures(_who(schedule), "capture", captures)
        self._store.put(captures)

    def _withdraw(self, name: str, by: str) -> None:
        with self._store.lock:
            waiting = [
                capture
                for capture in self._own(name)
                if capture.state == "queued" and not capture.pending_on_host
            ]
            self._store.put(
                [e.ended("cancelled", "cancelled", f"{by} stopped the capture's schedule.") for e in waiting]
            )

    def _own(self, name: str) -> list[StoredCapture]:
        return [e for e in self._store.unsettled() if e.origin == "schedule" and e.schedule == name]

    def _get(self, name: str) -> Schedule:
        if schedule := self._records.get(name):
            return schedule
        hint = suggestion(name, names) if (names := self._records.all()) else "The collector has none."
        raise NotFoundError(
            f"There is no schedule {name[:100]!r}. {hint} A host's own schedules are in its policy file."
        )


def next_run(schedule: ScheduleRequest | Schedule, last: datetime, now: datetime) -> datetime:
    """The first run after `now`. An interval keeps in step with the `last` one, so it does not drift."""
    if schedule.every_s:
        period = timedelta(seconds=schedule.every_s)
        return last + ((now - last) // period + 1) * period
    cron = schedule.cron or ""
    try:
        zone = timezone.utc if schedule.timezone == "UTC" else ZoneInfo(schedule.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(f"{schedule.timezone!r} is not a time zone, such as Europe/Berlin.") from error
    try:
        if len(cron.split()) != 5:
            raise CronSimError("it needs five fields")
        matches = (match.astimezone(timezone.utc) for match in CronSim(cron, now.astimezone(zone)))
        return next(match for match in matches if match > now)
    except (CronSimError, StopIteration) as error:
        reason = str(error) or "it matches no date"
        raise InputError(
            f'The cron expression {cron!r} is wrong: {reason}. Write it like "0 3 * * *".'
        ) from error


def _draft(schedule: Schedule, host: str, group: str, workload: str | None) -> StoredCapture:
    capture = targeting.draft(schedule, host, group, _who(schedule), "schedule")
    return capture.but(schedule=schedule.name, workload=None if schedule.job else workload)


def _derived_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _who(schedule: Schedule) -> str:
    return f"schedule {schedule.name} of {schedule.created_by}"
