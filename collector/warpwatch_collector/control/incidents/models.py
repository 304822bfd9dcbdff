"""What an incident is, to the API and to the rest of the collector."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, cast

from pydantic import BaseModel, Field, model_validator

from warpwatch_analysis.telemetry.detectors import Kind, Severity
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS
from warpwatch_analysis.telemetry.evidence import facts
from warpwatch_collector.times import Time, now
from warpwatch_proto.api.incidents import Incident, IncidentGpu, IncidentNote
from warpwatch_proto.limits import MAX_LABELS
from warpwatch_runtime.errors import InputError

State = Literal["open", "resolved", "merged"]
Event = Literal["opened", "updated", "diagnosed", "resolved", "merged", "test"]

BRIEF_MEMBERS = 20
MAX_NOTES = 100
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
    def _from_earlier_release(cls, stored: Any) -> Any:
        """Severity followed from the kind alone. There was one note, and its author was not recorded."""
        if not isinstance(stored, dict):
            return stored
        if "severity" not in stored:
            stored = stored | {"severity": DETECTORS[stored["kind"]].severity}
        if stored.get("note") and not stored.get("notes"):
            stored = stored | {"notes": [{"text": stored["note"]}]}
        return stored

    def but(self, **changes: Any) -> "StoredIncident":
        changed = replace(self, **changes)
        cause = changed.diagnosis.cause if changed.diagnosis else None
        return replace(
            changed, headline=f"{changed.summary.rstrip('.')}: {cause}" if cause else changed.summary
        )

    def silenced(self, now: datetime) -> bool:
        return self.silenced_until is not None and now < self.silenced_until

    def with_notes(self, *notes: IncidentNote) -> "StoredIncident":
        if not notes:
            return self
        if len(self.notes) + len(notes) > MAX_NOTES:
            raise InputError(f"An incident holds at most {MAX_NOTES} notes. Try again without the note.")
        return self.but(notes=[*self.notes, *notes], note=notes[-1].text)

    def shown(self, **changes: Any) -> Incident:
        """As the API gives it, with the fields that are derived and not stored."""
        fields = {name: getattr(self, name) for name in Incident.__dataclass_fields__}
        fields["facts"] = list(facts(DETECTORS[cast(Kind, self.kind)], self.evidence))
        fields["is_silenced"] = self.silenced(now())
        return Incident(**fields | changes)

    def brief(self) -> Incident:
        return self.shown(members=self.members[:BRIEF_MEMBERS])


class IncidentFilter(BaseModel, frozen=True, extra="forbid"):
    """Selects incidents. The open ones come first."""

    state: State | None = None
    kind: Kind | None = None
    severity: Severity | None = None
    host: str | None = Field(default=None, description="Any member's host.")
    workload: str | None = Field(default=None, description="Any workload that it touches.")
    model: str | None = Field(default=None, description="The model of any GPU that it affects.")
    label: list[str] = Field(
        default=[], max_length=MAX_LABELS, description="NAME=VALUE. One of its hosts must have them all."
    )
    since: Time | None = Field(default=None, description="Only those that had not ended by then.")
    until: Time | None = Field(default=None, description="Only those that had started by then.")
    order: Literal["newest", "severity"] = Field(
        default="newest",
        description="By severity, of the open ones: those that nobody has acknowledged or silenced, "
        "the critical ones, and those that affect the most GPUs.",
    )
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=100, ge=1, le=10_000)

    def admits(self, incident: Incident) -> bool:
        """By all but the workload, model and labels, for which `reach.concerns` asks the fleet too."""
        return (
            self.state in (None, incident.state)
            and self.kind in (None, incident.kind)
            and self.severity in (None, incident.severity)
            and not (self.since and incident.end and incident.end < self.since)
            and not (self.until and incident.start >= self.until)
            and (self.host is None or any(member.host == self.host for member in incident.members))
        )

    def rank(self, incident: StoredIncident, now: datetime) -> tuple[object, ...]:
        """The highest comes first."""
        is_open = incident.state == "open"
        if not (is_open and self.order == "severity"):
            return is_open, incident.detected, incident.id
        unattended = not (incident.acknowledged or incident.silenced(now))
        gpus = incident.gpus + len(incident.held_back)
        return is_open, unattended, incident.severity == "critical", gpus, incident.start, incident.id


class Acknowledgement(BaseModel, frozen=True, extra="forbid"):
    note: str | None = Field(None, max_length=MAX_NOTE_CHARS)


class Silence(Acknowledgement, frozen=True):
    seconds: float = Field(gt=0, le=MAX_SILENCE_S)
