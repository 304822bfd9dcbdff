"""Sends receivers the events of each incident that they have not yet been sent.

It looks at an incident's state and not at its changes, so an alert that a crash or a silence held back is
sent later.
"""

import logging
import secrets
from datetime import datetime
from typing import cast

from warpwatch_collector.audit import Audit
from warpwatch_collector.control.alerts.formats import Alert
from warpwatch_collector.control.alerts.outbox import Outbox
from warpwatch_collector.control.incidents.models import Event, StoredIncident
from warpwatch_collector.control.incidents.reach import labels_of, models_of, users_of
from warpwatch_collector.control.incidents.recent_changes import recent_changes
from warpwatch_collector.control.incidents.store import IncidentStore
from warpwatch_collector.fleet import Fleet
from warpwatch_collector.store.database import Database, QueryError
from warpwatch_proto.api.incidents import Incident, Trial
from warpwatch_runtime.text import printable

log = logging.getLogger(__name__)


class Announcer:
    def __init__(
        self, database: Database, store: IncidentStore, fleet: Fleet, outbox: Outbox, audit: Audit, url: str
    ) -> None:
        self._database, self._store, self._outbox, self._url = database, store, outbox, url
        self._fleet, self._audit = fleet, audit

    def send_due(self, now: datetime) -> None:
        try:
            self.advance(now)
        finally:  # Alerts that are already in the outbox can be sent even while the store is down.
            self._outbox.dispatch(lambda: self.firing(now), now)

    def advance(self, now: datetime) -> None:
        for incident in sorted(self._store.all(), key=lambda each: each.detected):
            incident = self._with_context(incident)
            if events := _unsent_events(incident, now):
                self._announce(incident, events, now)

    def firing(self, now: datetime) -> list[Alert]:
        """An alert for each open incident, for receivers that must be reminded of them."""
        incidents = (each for each in self._store.all() if each.state == "open" and "opened" in each.told)
        return [self._alert(each, "opened", now) for each in incidents if not each.silenced(now)]

    def send_test(self, receiver: str | None, by: str, now: datetime) -> list[Trial]:
        self._audit.note(by, "test_alert", f"receiver={receiver}" if receiver else "")
        text = f"This is a test of warpwatch's alerts, sent by {by}. Nothing is wrong."
        id = secrets.token_hex(6)
        incident = Incident(
            id=id,
            kind="test",
            state="open",
            host=None,
            gpu=None,
            workload=None,
            start=now,
            detected=now,
            end=None,
            merged_into=None,
            summary=text,
            headline=text,
            evidence={},
            gpus=0,
            hosts=0,
            members=[],
            peers=[],
        )
        alert = Alert(id=f"{id}-test", event="test", time=now, url=f"{self._url}/", incident=incident)
        return self._outbox.send_test(alert, receiver)

    def _with_context(self, incident: StoredIncident) -> StoredIncident:
        if incident.looked_at_gpus == incident.gpus:
            return incident
        try:
            workloads, namespaces = users_of(incident, self._database)
            changes = recent_changes(self._database, incident)
        except QueryError as error:  # The alert matters more than these.
            log.warning("Cannot tell what ran or changed before incident %s: %s", incident.id, error)
            workloads, namespaces, changes = set(), set(), incident.changes
        return self._store.change(
            incident.id,
            lambda fresh: fresh.but(
                changes=changes,
                workloads=sorted(workloads.union(fresh.workloads)),
                namespaces=sorted(namespaces.union(fresh.namespaces)),
                labels=labels_of(fresh, self._fleet),
                models=sorted(models_of(fresh, self._fleet).union(fresh.models)),
                looked_at_gpus=incident.gpus,
            ),
        )

    def _announce(self, incident: StoredIncident, events: list[Event], now: datetime) -> None:
        # The outbox is written first, so a crash between the two writes repeats an alert and never loses one.
        self._outbox.add([self._alert(incident, event, now) for event in events])
        told = list(dict.fromkeys(incident.told + events))
        size = {"told_gpus": incident.gpus, "told_severity": incident.severity}
        size = size if {"opened", "updated"} & set(events) else {}
        self._store.change(incident.id, lambda fresh: fresh.but(told=told, **size))
        log.info("Incident %s %s: %s", incident.id, " and ".join(events), printable(incident.headline))

    def _alert(self, incident: StoredIncident, event: Event, now: datetime) -> Alert:
        id = f"{incident.id}-{event}" + (
            f"-{incident.gpus}-{incident.severity}" if event == "updated" else ""
        )
        return Alert(
            id=id,
            event=event,
            time=now,
            url=f"{self._url}/#/incidents/{incident.id}",
            incident=incident.brief(),
            escalated=event == "updated" and incident.told_severity not in (None, incident.severity),
        )


def _unsent_events(incident: StoredIncident, now: datetime) -> list[Event]:
    """Receivers that were told of an incident are told of its end, even while it is silenced."""
    ending: list[Event] = [] if incident.state == "open" else [cast(Event, incident.state)]
    if "opened" not in incident.told:
        ended_in_silence = ending and incident.silenced_until
        return (
            []
            if incident.silenced(now) or ended_in_silence or incident.state == "merged"
            else ["opened", *ending]
        )
    if ending:
        return [] if incident.state in incident.told else ending
    if incident.silenced(now):
        return []
    if incident.told_severity not in (None, incident.severity):  # Other receivers may now want it.
        return ["updated"]
    if incident.diagnosis and incident.diagnosis.cause and "diagnosed" not in incident.told:
        return ["diagnosed"]
    return ["updated"] if incident.gpus >= 2 * incident.told_gpus and not incident.acknowledged else []
