"""What an incident is, to the API and to the rest of the collector."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from warpwatch_analysis.telemetry.detectors import Kind, Severity
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS
from warpwatch_collector.times import Time
from warpwatch_proto.api.incidents import Incident, IncidentGpu
from warpwatch_proto.slurm import job_in

State = Literal["open", "resolved", "merged"]
Event = Literal["opened", "updated", "diagnosed", "resolved", "merged", "test"]

BRIEF_MEMBERS = 20
MAX_NOTE_CHARS = 1000
MAX_SILENCE_S = 366 * 86_400


@dataclass(frozen=True)
class StoredIncident(Incident):
    """An incident as it is stored, with what receivers have been told of it."""

    told: list[Event] = field(default_factory=list)
    told_gpus: int = 0
    told_severity: str | None = None
    looked_at_gpus: int = 0  # how many it had when `changes` was looked up
    held_back: list[IncidentGpu] = field(default_factory=list)  # Waste counts them while a job hangs.

    @model_validator(mode="before")
    @classmethod
    def _with_severity(cls, stored: Any) -> Any:
        """Earlier releases stored none: it followed from the kind alone."""
        if isinstance(stored, dict) and "severity" not in stored:
            return stored | {"severity": DETECTORS[stored["kind"]].severity}
        return stored

    def but(self, **changes: Any) -> "StoredIncident":
        changed = replace(self, **changes)
        cause = changed.diagnosis.cause if changed.diagnosis else None
        return replace(
            changed, headline=f"{changed.summary.rstrip('.')}: {cause}" if cause else changed.summary
        )

    def silenced(self, now: datetime) -> bool:
        return self.silenced_until is not None and now < self.silenced_until

    def brief(self) -> Incident:
        fields = {name: getattr(self, name) for name in Incident.__dataclass_fields__}
        fields["members"] = self.members[:BRIEF_MEMBERS]
        return Incident(**fields)


class IncidentFilter(BaseModel, frozen=True, extra="forbid"):
    """Selects incidents: the open ones first, and then the newest."""

    state: State | None = None
    kind: Kind | None = None
    severity: Severity | None = None
    host: str | None = Field(default=None, description="Any member's host.")
    workload: str | None = Field(default=None, description="Any workload that it touches.")
    since: Time | None = Field(default=None, description="Only those that had not ended by then.")
    until: Time | None = Field(default=None, description="Only those that had started by then.")
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=100, ge=1, le=10_000)

    def admits(self, incident: Incident) -> bool:
        return (
            self.state in (None, incident.state)
            and self.kind in (None, incident.kind)
            and self.severity in (None, incident.severity)
            and (
                self.workload in (None, incident.workload, *incident.workloads)
                or job_in(self.workload) in incident.slurm_jobs
            )
            and not (self.since and incident.end and incident.end < self.since)
            and not (self.until and incident.start >= self.until)
            and (self.host is None or any(member.host == self.host for member in incident.members))
        )


class Acknowledgement(BaseModel, frozen=True, extra="forbid"):
    note: str | None = Field(None, max_length=MAX_NOTE_CHARS)


class Silence(Acknowledgement, frozen=True):
    seconds: float = Field(gt=0, le=MAX_SILENCE_S)
