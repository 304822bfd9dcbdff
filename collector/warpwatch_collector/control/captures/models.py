"""What a capture is, to the API and to the rest of the collector."""

import secrets
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from warpwatch_collector.times import Time, now
from warpwatch_proto.api.captures import Capture
from warpwatch_proto.limits import MAX_LABELS, MAX_TEXT_CHARS

Tool = Literal["watch", "probe", "nsys", "ncu"]
State = Literal[
    "queued", "running", "uploading", "analysing", "done", "failed", "refused", "expired", "cancelled"
]
Origin = Literal["person", "incident", "schedule", "host", "file"]
SCHEDULED: tuple[Origin, ...] = ("schedule", "host")  # by the collector's schedules, or by a host's own
WATCH = "watch"

Name = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS)]

MAX_QUEUE_S = 7 * 86_400
# How long a host may be silent about a capture that it has accepted. Edge devices are often offline.
HOST_TIMEOUT = timedelta(days=1)


def new_id() -> str:
    return secrets.token_hex(6)


class Subject(BaseModel, frozen=True, extra="forbid"):
    """What to capture, where and how. The host chooses whatever is left out."""

    host: Name | None = None
    selector: dict[Name, Name] = Field(
        default={}, max_length=MAX_LABELS, description="Labels that a host must have."
    )
    workload: Name | None = None
    job: Name | None = Field(default=None, description="A job of the host's policy, in place of a workload.")
    tool: Tool | None = None
    preset: Name | None = None
    seconds: float | None = Field(default=None, gt=0, le=3600)
    max_hosts: int | None = Field(
        default=None, ge=1, description="Take this many of the matching hosts, at random."
    )


class CaptureRequest(Subject, frozen=True):
    gpu: int | Name | None = Field(
        default=None, description="Only a workload on this GPU: its index or its UUID."
    )
    pid: int | None = Field(
        default=None,
        ge=1,
        lt=2**31,
        description="Only this process and its children, by the host's numbering.",
    )
    slurm_job: Name | None = Field(
        default=None, description="Only this Slurm job. `job` takes its id too, if no policy has such a job."
    )
    all_ranks: bool = Field(
        default=False,
        description="One window on every rank. The first capture is then the job's, with its diagnosis.",
    )
    compare_with: Name | None = Field(
        default=None, description="A healthy host to capture at the same moment."
    )
    queue_s: float | None = Field(
        default=None,
        gt=0,
        le=MAX_QUEUE_S,
        description="How long it may wait to start, even for an offline host.",
    )


@dataclass(frozen=True)
class StoredCapture(Capture):
    """A capture as it is stored, with what only the collector needs to know."""

    wanted_gpu: str | None = None
    expires: datetime | None = None  # when waiting for the host ends
    # The aliases are the names in stored captures.
    waits_for_offline_host: Annotated[bool, Field(alias="patient")] = False
    # The request has been sent to the host, which may still be working on it.
    pending_on_host: Annotated[bool, Field(alias="with_host")] = False
    host_revision: int = 0
    sha256: str | None = None
    suffix: str = ""
    raw_suffix: str = ""
    last_asked_by: str = ""  # who cancelled it, or asked for the raw report
    has_summary: bool = False  # False if an older release analysed it
    is_incident_baseline: bool = False  # The incident's page links to it, so it is never thinned.

    @property
    def is_host_watch(self) -> bool:
        """A watch that the host's own schedule took. Nobody waits for it, and there are many."""
        return self.origin == "host" and self.schedule is not None and self.tool == WATCH

    @property
    def settled(self) -> bool:
        """Whether nothing more is expected of the host or the collector."""
        return self.finished and not self.pending_on_host and self.raw_report != "requested"

    def audit_fields(self) -> dict[str, str]:
        names = ("workload", "job", "slurm_job", "pid", "all_ranks", "tool", "preset", "seconds", "file_name")
        detail = " ".join(f"{name}={value}" for name in names if (value := getattr(self, name)))
        return {"host": self.host or "", "capture": self.id, "detail": detail}

    def but(self, **changes: Any) -> "StoredCapture":
        return replace(self, **changes)

    def ended(self, state: State, cause: str, message: str) -> "StoredCapture":
        return self.but(state=state, cause=cause, message=message, expires=now() + HOST_TIMEOUT)


class CaptureFilter(BaseModel, frozen=True, extra="forbid"):
    """Selects captures, newest first. For the next page, give the last one's `created` as `until`."""

    host: str | None = None
    workload: str | None = None
    tool: str | None = None
    state: State | None = None
    origin: Origin | None = None
    schedule: str | None = None
    kind: str | None = None
    problem: str | None = None
    since: Time | None = None
    until: Time | None = None  # exclusive
    limit: int = Field(default=100, ge=1, le=10_000)


class CapturedWindow(BaseModel, frozen=True):
    """A time in which a profiler recorded on a host. Every tool but `watch` disturbs the program."""

    capture: str
    host: str
    tool: str = ""  # empty if the host has not said
    routine: bool = False  # a watch that a schedule took
    gpu_uuids: list[str]  # empty if unknown: then any of the host's
    start: datetime
    end: datetime


class DeletedCapture(BaseModel, frozen=True):
    """All that is kept of a capture that a person deleted."""

    time: datetime
    by: str
    window: CapturedWindow | None  # The detectors must still ignore it.
