"""What a person may ask of a schedule, and when a schedule runs."""

import re
from dataclasses import replace
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import Field, field_validator

from warpwatch_collector.control.captures.models import MAX_QUEUE_S, Subject
from warpwatch_proto.api.captures import Schedule
from warpwatch_runtime.errors import InputError

# A schedule has at most one of each pair.
_ALTERNATIVES = (("every_s", "cron"), ("host", "selector"), ("workload", "job"))


class ScheduleSettings(Subject, frozen=True, str_strip_whitespace=True):
    every_s: float | None = Field(default=None, ge=1, le=366 * 86_400)
    cron: str | None = Field(default=None, max_length=200)
    timezone: str = Field(default="UTC", max_length=64, description="Of the cron expression.")
    jitter_s: float | None = Field(
        default=None, ge=0, le=MAX_QUEUE_S, description="By default a tenth of the period."
    )

    def applied_to(self, schedule: Schedule) -> Schedule:
        """Change the fields that were given. A cron expression takes the place of an interval, and so on."""
        changes: dict[str, Any] = self.model_dump(exclude_unset=True)
        for pair in _ALTERNATIVES:
            for name, other in (pair, pair[::-1]):
                if changes.get(name):
                    changes.setdefault(other, getattr(self, other))
        return replace(schedule, **changes)


class ScheduleRequest(ScheduleSettings, frozen=True):
    """With no host, selector, workload or job, it covers the whole fleet."""

    name: str = Field(description="Up to 64 letters, digits, dots, dashes and underscores.")

    @field_validator("name")
    @classmethod
    def _plain(cls, name: str) -> str:
        if re.fullmatch(r"\w[\w.-]{0,63}", name):
            return name
        raise ValueError(
            "A schedule's name has up to 64 letters, digits, dots, dashes and underscores, "
            "and does not start with a dot or a dash."
        )


def zone_of(name: str) -> tzinfo:
    try:
        return timezone.utc if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(f"{name!r} is not a time zone, such as Europe/Berlin.") from error


def next_run(schedule: ScheduleSettings | Schedule, last: datetime, now: datetime) -> datetime:
    """The first run after `now`. An interval keeps in step with the `last` one, so it does not drift."""
    if schedule.every_s:
        period = timedelta(seconds=schedule.every_s)
        return last + ((now - last) // period + 1) * period
    cron, zone = schedule.cron or "", zone_of(schedule.timezone)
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


def period_s(schedule: Schedule, run: datetime) -> float:
    """The time from the run at `run` to the one after it."""
    return (next_run(schedule, run, run) - run).total_seconds()
