"""Schedules, by interval or by cron. A run captures every matching workload that can be captured."""

import hashlib
import json
import random
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from warpwatch_collector.audit import Audit
from warpwatch_collector.control.captures import targeting
from warpwatch_collector.control.captures.models import StoredCapture
from warpwatch_collector.control.captures.offers import Offers
from warpwatch_collector.control.captures.schedule_requests import (
    ScheduleRequest,
    ScheduleSettings,
    next_run,
    period_s,
    zone_of,
)
from warpwatch_collector.control.captures.schedule_warnings import ScheduleWarnings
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


class Schedules:
    def __init__(
        self,
        database: Database,
        store: CaptureStore,
        offers: Offers,
        where: targeting.Targeting,
        warnings: ScheduleWarnings,
        audit: Audit,
    ) -> None:
        self._records = Records(database, "capture schedule", Schedule)
        self._store, self._offers, self._where, self._audit = store, offers, where, audit
        self._warnings, self._started = warnings, now()

    def all(self) -> list[Schedule]:
        return [schedule for _, schedule in sorted(self._records.all().items())]

    def shown(self, schedule: Schedule) -> Schedule:
        """With its warnings, and with how far its last run has come."""
        starts = (each.not_before for each in self._waiting(schedule.name) if each.not_before)
        return replace(
            self._tallied(schedule),
            warnings=self._warnings.of(schedule),
            next_start=min((start for start in starts if start > now()), default=None),
        )

    def add(self, request: ScheduleRequest, by: str) -> Schedule:
        """A schedule with an interval first runs at once."""
        self._check(request)
        _check_timing(request)
        first = next_run(request, now(), now()) if request.cron is not None else now()
        schedule = Schedule(**dict(request), created=now(), created_by=by, paused=False, next_run=first)
        with self._records.lock:
            if self._records.get(request.name):
                raise WarpwatchError(
                    f"There is a schedule {request.name!r} already. Edit it, or choose another name."
                )
            if len(self._records.all()) >= MAX_SCHEDULES:
                raise WarpwatchError(f"There are {MAX_SCHEDULES} schedules already. Remove one first.")
            self._audit.note(by, "schedule_add", request.model_dump_json(exclude_defaults=True), request.host)
            self._records.put(schedule.name, schedule)
        return schedule

    def edit(self, name: str, changes: ScheduleSettings, by: str) -> Schedule:
        """It starts no run. Captures that still wait take the new settings, or are withdrawn."""
        self._check(changes)
        zone_of(changes.timezone)
        with self._records.lock:
            before = self._get(name)
            schedule = replace(changes.applied_to(before), edited=now(), edited_by=by)
            _check_timing(schedule)
            if _timing(schedule) != _timing(before):
                schedule = replace(schedule, next_run=next_run(schedule, before.last_run or now(), now()))
            detail = {"name": name, **changes.model_dump(exclude_unset=True)}
            self._audit.note(by, "schedule_edit", json.dumps(detail, ensure_ascii=False), schedule.host)
            self._records.put(name, schedule)
            retime = (_timing(schedule), schedule.jitter_s) != (_timing(before), before.jitter_s)
            self._revise_waiting(schedule, by, retime)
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
            self._record_ended_runs()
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
                self._records.put(schedule.name, replace(schedule, last_states=None, last_message=None))

    def _check(self, settings: ScheduleSettings) -> None:
        targeting.check(settings)
        if settings.host:
            self._where.known(settings.host)

    def _run(self, schedule: Schedule, now: datetime) -> None:
        following = next_run(schedule, schedule.next_run, now)
        between_s = period_s(schedule, following)
        # The group's id derives from the run's time, so a crash before the run is recorded does not repeat
        # it.
        group = _derived_id(f"{schedule.name} {schedule.created} {schedule.next_run}")
        if not (captures := self._store.group(group)):
            for i, capture in enumerate(self._drafts(schedule, group)):
                created = now + timedelta(milliseconds=i)
                captures.append(_timed(capture.but(created=created), schedule.jitter_s, between_s, now))
            self._queue(schedule, captures)
        ran = replace(
            schedule,
            next_run=following,
            last_run=captures[0].created if captures else now,
            last_captures=len(captures),
            last_states=None if captures else {},
            last_message=None if captures else self._why_nothing(schedule),
        )
        self._records.put(schedule.name, ran)

    def _why_nothing(self, schedule: Schedule) -> str | None:
        if any(not capture.finished for capture in self._own(schedule.name)):
            return "The captures of an earlier run had not ended."
        return next(iter(self._warnings.of(schedule)), None)

    def _record_ended_runs(self) -> None:
        """A run's outcome is stored when its last capture ends, because the captures may be thinned later."""
        running = {e.schedule for e in self._store.unsettled() if e.origin == "schedule" and not e.finished}
        ended = (e for e in self.all() if e.last_run and e.last_states is None and e.name not in running)
        self._records.put_all({schedule.name: self._tallied(schedule) for schedule in ended})

    def _tallied(self, schedule: Schedule) -> Schedule:
        if not schedule.last_run or schedule.last_states is not None:
            return schedule
        states, failure = self._store.tally(schedule.name, schedule.last_run)
        return replace(schedule, last_states=states, last_message=failure)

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
            why = f"{by} stopped the capture's schedule."
            self._store.put([each.ended("cancelled", "cancelled", why) for each in self._waiting(name)])

    def _revise_waiting(self, schedule: Schedule, by: str, retime: bool) -> None:
        hosts, between_s = set(self._where.labelled(schedule)), period_s(schedule, schedule.next_run)

        def revised(capture: StoredCapture) -> StoredCapture:
            same_work = capture.job == schedule.job and schedule.workload in (None, capture.workload)
            if capture.host not in hosts or not same_work:
                return capture.ended("cancelled", "cancelled", f"{by} changed the capture's schedule.")
            if retime and capture.not_before and capture.not_before > now():
                capture = _timed(capture, schedule.jitter_s, between_s, now())
            how = {name: getattr(schedule, name) for name in ("tool", "preset", "seconds")}
            return capture.but(**how, requested_by=_who(schedule))

        with self._store.lock:
            self._store.put([revised(capture) for capture in self._waiting(schedule.name)])

    def _waiting(self, name: str) -> list[StoredCapture]:
        return [each for each in self._own(name) if each.state == "queued" and not each.pending_on_host]

    def _own(self, name: str) -> list[StoredCapture]:
        return [e for e in self._store.unsettled() if e.origin == "schedule" and e.schedule == name]

    def _get(self, name: str) -> Schedule:
        if schedule := self._records.get(name):
            return schedule
        hint = suggestion(name, names) if (names := self._records.all()) else "The collector has none."
        raise NotFoundError(
            f"There is no schedule {name[:100]!r}. {hint} A host's own schedules are in its policy file."
        )


def _check_timing(schedule: ScheduleSettings | Schedule) -> None:
    if (schedule.every_s is None) == (schedule.cron is None):
        raise InputError("Give either an interval or a cron expression.")


def _timing(schedule: Schedule) -> object:
    return schedule.every_s or (schedule.cron, schedule.timezone)


def _timed(capture: StoredCapture, jitter_s: float | None, between_s: float, now: datetime) -> StoredCapture:
    """Give it a random start in what is left of its jitter, and a time to wait from then."""
    if jitter_s is None:
        jitter_s = min(between_s * _USUAL_JITTER, _LONGEST_USUAL_JITTER_S)
    left_s = jitter_s - max((now - capture.created).total_seconds(), 0)
    start = now + timedelta(seconds=random.uniform(0, max(left_s, 0)))
    timeout = timedelta(seconds=min(max(between_s, _QUEUE_S[0]), _QUEUE_S[1]))
    return capture.but(not_before=start, expires=start + timeout)


def _draft(schedule: Schedule, host: str, group: str, workload: str | None) -> StoredCapture:
    capture = targeting.draft(schedule, host, group, _who(schedule), "schedule")
    return capture.but(schedule=schedule.name, workload=None if schedule.job else workload)


def _derived_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _who(schedule: Schedule) -> str:
    return f"schedule {schedule.name} of {schedule.edited_by or schedule.created_by}"
