"""Incidents, and the receivers of their alerts."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Depends, Query

from warpwatch_analysis.telemetry.detectors.registry import DETECTORS
from warpwatch_collector.api.access import Operator, Viewer
from warpwatch_collector.api.parts import TheAnnouncer, TheDatabase, TheFleet, TheIncidents, TheOutbox
from warpwatch_collector.audit import who
from warpwatch_collector.control.incidents.chart import EvidenceChart, evidence_chart
from warpwatch_collector.control.incidents.models import Acknowledgement, IncidentFilter, Silence
from warpwatch_collector.control.incidents.reach import is_from_file
from warpwatch_collector.times import now
from warpwatch_proto.api.incidents import Incident, Receiver, Trial

router = APIRouter(tags=["incidents"])


def _complete_id(id: str, incidents: TheIncidents, _: Viewer) -> str:
    return incidents.complete_id(id)


Id = Annotated[str, Depends(_complete_id)]


@router.get("/incidents")
def list_incidents(
    wanted: Annotated[IncidentFilter, Query()], incidents: TheIncidents, _: Viewer
) -> list[Incident]:
    """Open incidents come first, in the `order` that is asked for. Each lists only its first 20 members."""
    return incidents.search(wanted)


@router.get("/incident-kinds")
async def list_incident_kinds(_: Viewer) -> dict[str, str]:
    """The title of each kind of incident."""
    return {kind: detector.title for kind, detector in DETECTORS.items()}


@router.get("/incidents/{id}")
def get_incident(id: Id, incidents: TheIncidents, _: Viewer) -> Incident:
    return incidents.get(id).shown()


@router.get("/incidents/{id}/chart")
def chart_incident(
    id: Id, database: TheDatabase, fleet: TheFleet, incidents: TheIncidents, _: Viewer
) -> EvidenceChart:
    """The incident's metric on its five worst GPUs and on their peers, from well before the onset."""
    incident = incidents.get(id)
    return evidence_chart(database, incident, now(), is_from_file(incident, fleet))


@router.post("/incidents/{id}/acknowledge")
def acknowledge_incident(
    id: Id, incidents: TheIncidents, caller: Operator, body: Acknowledgement | None = None
) -> Incident:
    """Record that someone is handling the incident. Receivers are then told only its cause and its end.

    A second acknowledgement only adds its note, and the answer's `notice` says who was first.
    """
    return incidents.acknowledge(id, who(caller), body.note if body else None)


@router.post("/incidents/{id}/silence")
def silence_incident(id: Id, body: Silence, incidents: TheIncidents, caller: Operator) -> Incident:
    """Hold back the incident's alerts and captures for a time, even if it resolves and comes back."""
    return incidents.silence(id, who(caller), timedelta(seconds=body.seconds), body.note)


@router.delete("/incidents/{id}/silence")
def unsilence_incident(id: Id, incidents: TheIncidents, caller: Operator) -> Incident:
    return incidents.unsilence(id, who(caller), now()).shown()


@router.get("/receivers")
def list_receivers(outbox: TheOutbox, _: Viewer) -> list[Receiver]:
    return outbox.statuses()


@router.post("/receivers/test")
def try_receivers(announcer: TheAnnouncer, caller: Operator, name: str | None = None) -> list[Trial]:
    """Send a test alert to one receiver, or to all, and report whether each accepted it."""
    return announcer.send_test(name, who(caller), now())
