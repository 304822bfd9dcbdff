"""The policy's own schedules, which need no collector."""

import math
import random
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence

from warpwatch_agent.capture.policy import Policy, Schedule
from warpwatch_agent.capture.targets import WATCH, is_among
from warpwatch_proto.v1 import capture_pb2 as pb

_WARM_UP_S = 300  # a program's first minutes say little about it
_MAX_JITTER_S = 600
_CRON_JITTER_S = 30


class Timetable:
    """When each schedule is next due for each workload. A run that was missed is not repeated."""

    def __init__(self, worth_repeating: Callable[[str], bool] = lambda capture_id: False) -> None:
        self._worth_repeating = worth_repeating
        self._last_ids: dict[tuple[str, Schedule, str], str] = {}
        self._due_s: dict[tuple[str, Schedule, str], float] = {}

    def due(
        self,
        now_s: float,
        policy: Policy,
        offered: Sequence[pb.CaptureTarget],
        history: Iterable[pb.CaptureReport],
    ) -> list[pb.CaptureRequest]:
        """`history` is read only for a workload that is new here, as all are after a restart."""
        keys = [
            (name, schedule, workload)
            for name, schedule in policy.schedules.items()
            for workload in dict.fromkeys(_workloads(schedule, offered))
        ]
        last_s = _last_runs_s(history) if any(key not in self._due_s for key in keys) else {}
        due_s, requests = {}, []
        for key in keys:
            name, schedule, workload = key
            due_s[key] = self._due_s.get(key) or _first_s(
                schedule, now_s, last_s.get((_asker(name), workload))
            )
            if due_s[key] <= now_s:
                due_s[key] = _next_s(schedule, now_s)
            elif not self._worth_repeating(self._last_ids.get(key, "")):
                continue
            requests.append(_request(name, schedule, workload))
            self._last_ids[key] = requests[-1].id
        self._due_s = due_s
        self._last_ids = {key: id for key, id in self._last_ids.items() if key in due_s}
        return requests

    def soonest_s(self) -> float:
        return min(self._due_s.values(), default=math.inf)


def _workloads(schedule: Schedule, offered: Sequence[pb.CaptureTarget]) -> Iterator[str]:
    if schedule.job:
        yield schedule.job
        return
    for target in offered:
        usable = not target.job and not target.obstacle and schedule.tool in (None, target.tool)
        if usable and is_among(target, [schedule.workload]):
            yield target.workload


def _last_runs_s(history: Iterable[pb.CaptureReport]) -> dict[tuple[str, str], float]:
    return {
        (report.request.requested_by, report.request.workload): report.created_ms / 1000
        for report in history
        if report.host_scheduled
    }


def _first_s(schedule: Schedule, now_s: float, last_s: float | None) -> float:
    if schedule.cron:
        return _next_s(schedule, now_s)
    soonest_s = now_s + min(schedule.every_s, _WARM_UP_S)
    due_s = max(soonest_s, min(last_s or 0, now_s) + schedule.every_s)
    if schedule.tool == WATCH and schedule.jitter_seconds is None and due_s == soonest_s:
        # A job starts on all of its hosts at once, and their watches would then keep arriving together.
        return due_s + random.uniform(0, min(schedule.every_s, _MAX_JITTER_S))
    return due_s + _jitter_s(schedule)


def _next_s(schedule: Schedule, after_s: float) -> float:
    if schedule.cron:
        from warpwatch_agent.capture.cron import next_match_s

        return next_match_s(schedule.cron, after_s) + _jitter_s(schedule)
    return after_s + schedule.every_s + _jitter_s(schedule)


def _jitter_s(schedule: Schedule) -> float:
    usual_s = _CRON_JITTER_S if schedule.cron else min(schedule.every_s / 10, _MAX_JITTER_S)
    return random.uniform(0, usual_s if schedule.jitter_seconds is None else schedule.jitter_seconds)


def _asker(name: str) -> str:
    return f"schedule:{name}"


def _request(name: str, schedule: Schedule, workload: str) -> pb.CaptureRequest:
    return pb.CaptureRequest(
        id=secrets.token_hex(8),
        tool=schedule.tool or "",
        workload=workload,
        job=schedule.job or "",
        preset=schedule.preset,
        seconds=schedule.seconds,
        requested_by=_asker(name),
        automatic=True,
    )
