"""What becomes of an incident when one of its captures is deleted: it keeps its cause, and loses the link."""

from collections.abc import Collection
from dataclasses import replace

from warpwatch_collector.control.incidents.models import StoredIncident
from warpwatch_collector.control.incidents.store import IncidentStore


def unlink_captures(incidents: IncidentStore, ids: Collection[str], by: str) -> None:
    def unlinked(incident: StoredIncident) -> StoredIncident:
        if not (diagnosis := incident.diagnosis):
            return incident
        if diagnosis.capture in ids:
            state = "skipped" if diagnosis.state == "capturing" else diagnosis.state
            diagnosis, what = replace(diagnosis, state=state, capture=None), "Its capture"
        elif diagnosis.baseline in ids:
            what = "The capture that it was compared with"
        else:
            return incident
        message = f"{diagnosis.message or ''} {what} was deleted by {by}.".lstrip()
        baseline = None if diagnosis.baseline in ids else diagnosis.baseline
        return incident.but(diagnosis=replace(diagnosis, baseline=baseline, message=message))

    for incident in incidents.all():
        if unlinked(incident) is not incident:
            incidents.change(incident.id, unlinked)
