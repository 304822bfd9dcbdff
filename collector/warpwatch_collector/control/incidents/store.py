"""The stored incidents: how they follow the detectors' changes, and what people may do to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial

from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS
from warpwatch_collector.audit import Audit
from warpwatch_collector.control.incidents.models import IncidentFilter, StoredIncident
from warpwatch_collector.control.incidents.reach import concerns
from warpwatch_collector.fleet import Fleet
from warpwatch_collector.settings import IncidentSettings
from warpwatch_collector.store.capture_ids import only_id
from warpwatch_collector.store.database import Database
from warpwatch_collector.store.records import Records
from warpwatch_collector.times import CLOCK_FLOOR, at, now
from warpwatch_proto.api.incidents import Diagnosis, Incident, IncidentGpu, IncidentNote
from warpwatch_runtime.duration import duration
from warpwatch_runtime.errors import InputError, NotFoundError

_FROM_DETECTORS = (
    *("state", "end", "merged_into", "summary", "severity", "evidence"),
    *("gpus", "hosts", "members", "peers", "held_back"),
)


def from_anomaly(anomaly: Anomaly) -> StoredIncident:
    return StoredIncident(
        id=_id(anomaly.key),
        kind=anomaly.kind,
        state="merged" if anomaly.merged_into else "open" if anomaly.end_s is None else "resolved",
        host=anomaly.host,
        gpu=anomaly.gpu,
        workload=anomaly.workload,
        start=at(anomaly.start_s),
        detected=at(anomaly.detected_s),
        end=None if anomaly.end_s is None else at(anomaly.end_s),
        merged_into=_id(anomaly.merged_into) if anomaly.merged_into else None,
        summary=anomaly.summary,
        headline=anomaly.summary,
        severity=anomaly.severity,
        workloads=list(anomaly.workloads),
        slurm_jobs=list(anomaly.slurm_jobs),
        evidence=dict(anomaly.evidence),
        gpus=len(anomaly.members),
        hosts=len({gpu.host for gpu in anomaly.members}),
        members=[IncidentGpu(*gpu) for gpu in anomaly.members],
        peers=[IncidentGpu(*gpu) for gpu in anomaly.peers],
        held_back=[IncidentGpu(*gpu) for gpu in anomaly.held_back],
        diagnosis=Diagnosis() if DETECTORS[anomaly.kind].triggers_capture else None,
    )


def _id(key: str) -> str:
    return key.rpartition("-")[2]


class IncidentStore:
    """Safe on any thread. Reads never block."""

    def __init__(self, database: Database, audit: Audit, fleet: Fleet) -> None:
        self._audit, self._fleet = audit, fleet
        self._records = Records(database, "incident", StoredIncident)

    def all(self) -> list[StoredIncident]:
        return list(self._records.all().values())

    def get(self, id: str) -> StoredIncident:
        if incident := self._records.get(id):
            return incident
        raise NotFoundError(f"There is no incident {id[:100]!r}. `warpwatch anomalies` lists them.")

    def complete_id(self, given: str) -> str:
        """The one id that starts with `given`. With none, it is `given` itself."""
        return only_id(given, sorted(id for id in self._records.all() if id.startswith(given)))

    def search(self, wanted: IncidentFilter) -> list[Incident]:
        if any("=" not in label for label in wanted.label):
            raise InputError("Give each label as NAME=VALUE.")
        found = [each for each in self.all() if wanted.admits(each) and concerns(each, wanted, self._fleet)]
        found.sort(key=partial(wanted.rank, now=now()), reverse=True)
        return [incident.brief() for incident in found[wanted.offset :][: wanted.limit]]

    def change(self, id: str, decide: Callable[[StoredIncident], StoredIncident]) -> StoredIncident:
        with self._records.lock:
            before = self.get(id)
            if (after := decide(before)) != before:
                self._records.put(id, after)
            return after

    def follow(self, reported: Sequence[StoredIncident]) -> None:
        """Store what one detector pass found. Storing the same findings again changes nothing."""
        with self._records.lock:
            incidents = self._records.all()
            silences = [incident for incident in incidents.values() if incident.silenced_until]
            for found in reported:
                known = incidents.get(found.id) or _silenced_like(found, silences)
                incidents[found.id] = known.but(
                    **{name: getattr(found, name) for name in _FROM_DETECTORS},
                    workloads=sorted({*known.workloads, *found.workloads}),
                    slurm_jobs=sorted({*known.slurm_jobs, *found.slurm_jobs}),
                )
            self._records.put_all({found.id: incidents[found.id] for found in reported})

    def acknowledge(self, id: str, by: str, note: str | None) -> Incident:
        """The first acknowledgement stands. A later one only adds its note."""
        with self._records.lock:
            is_first = not self.get(id).acknowledged
            changes = {"acknowledged": now(), "acknowledged_by": by} if is_first else {}
            return self._act(id, by, "acknowledge", note, changes)

    def silence(self, id: str, by: str, length: timedelta, note: str | None) -> Incident:
        changes = {"silenced_until": now() + length, "silenced_by": by}
        return self._act(id, by, "silence", note, changes, f"seconds={length.total_seconds():.0f}")

    def unsilence(self, id: str, by: str, now: datetime) -> StoredIncident:
        """End the incident's silence, and that of the other incidents that share it."""
        self._log_action(id, by, "unsilence", None)
        with self._records.lock:
            if (incident := self.get(id)).silenced(now):
                sharing = (each for each in self.all() if each.silenced_until == incident.silenced_until)
                self._records.put_all({each.id: each.but(silenced_until=now) for each in sharing})
            return self.get(id)

    def expire(self, settings: IncidentSettings, now: datetime) -> None:
        with self._records.lock:
            ended = [(each.end, each.id) for each in self.all() if each.end and not each.silenced(now)]
            ended.sort(reverse=True)
            cutoff = now - timedelta(days=settings.keep_days)
            self._records.delete(
                id
                for rank, (end, id) in enumerate(ended)
                if CLOCK_FLOOR <= end < cutoff or rank >= settings.keep_most
            )

    def _act(
        self, id: str, by: str, action: str, note: str | None, changes: Mapping[str, object], *details: str
    ) -> Incident:
        note = note and note.strip()
        with self._records.lock:
            before, time = self.get(id), now()
            after = before.but(**changes).with_notes(
                *([IncidentNote(note, by, time, action)] if note else [])
            )
            self._log_action(id, by, action, note, *details)
            self.change(id, lambda _: after)
        return after.shown(notice=" ".join(_earlier_actions(before, by, action, time)) or None)

    def _log_action(self, id: str, by: str, action: str, note: str | None, *details: str) -> None:
        detail = " ".join([f"incident={id}", *details, *([f"note={note}"] if note else [])])
        self._audit.note(by, action, detail, self.get(id).host)


def _earlier_actions(incident: StoredIncident, by: str, action: str, now: datetime) -> Iterator[str]:
    """What whoever takes this action should know. People may share a token, so any repeat is told."""

    def rough(length: timedelta) -> str:
        return duration(max(length.total_seconds(), 2), "s", rough=True)

    if incident.acknowledged and (action == "acknowledge" or incident.acknowledged_by != by):
        ago = rough(now - incident.acknowledged)
        yield f"{incident.acknowledged_by} had already acknowledged this incident, {ago} ago."
    if incident.silenced_until and incident.silenced(now):
        left = rough(incident.silenced_until - now)
        if action == "silence":
            yield f"Your silence replaces that of {incident.silenced_by}, which had {left} left."
        elif incident.silenced_by != by:
            yield f"{incident.silenced_by} has silenced it for another {left}."


def _silenced_like(new: StoredIncident, silences: Sequence[StoredIncident]) -> StoredIncident:
    """A silence also covers an incident that comes back, unless it has spread to other GPUs."""
    for old in silences:
        same = (old.kind, old.workload) == (new.kind, new.workload) and set(new.members) <= set(old.members)
        if same and old.silenced(new.detected):
            notes = (note for note in old.notes if note.action != "acknowledge")
            return new.but(silenced_until=old.silenced_until, silenced_by=old.silenced_by).with_notes(*notes)
    return new
