"""Decides when a queued capture is sent to its host, and when waiting for a host times out.

A capture is durably marked `pending_on_host` before it is sent. It is sent again only until the host first
reports on it, and the host ignores an id that it has seen. So no capture runs twice, whichever side restarts.
"""

from collections import defaultdict
from datetime import datetime, timedelta

from warpwatch_collector.control.captures.models import StoredCapture
from warpwatch_collector.control.captures.offers import Offers
from warpwatch_collector.control.captures.store import CaptureStore
from warpwatch_collector.times import now
from warpwatch_proto.v1 import capture_pb2 as pb

# After this much silence, a host's capture no longer counts towards `max_at_once`.
_SLOT_HELD = timedelta(minutes=15)
# A host answers at once, unless it died without closing its stream.
_ANSWER_TIMEOUT = timedelta(seconds=60)
_RECONNECTING = timedelta(seconds=90)


class Dispatch:
    def __init__(self, store: CaptureStore, offers: Offers, max_at_once: int) -> None:
        self._store, self._offers, self._max_at_once = store, offers, max_at_once
        self._started = now()

    def advance(self, now: datetime) -> None:
        with self._store.lock:
            overdue = [capture for capture in self._store.unsettled() if self._overdue(capture, now)]
            self._store.put([self._timed_out(capture) for capture in overdue])
            self._store.put(
                [_too_old(each) for each in self._store.unsettled() if self._would_ignore_pid(each)]
            )
            self._store.put([_dispatched(capture, now) for capture in self._admitted(now)])

    def orders(self, host: str) -> dict[tuple[str, str], pb.CaptureDownlink]:
        """Every message that the host should have been sent, by capture and kind. It never blocks."""
        orders = {}
        for capture in (capture for capture in self._store.unsettled() if capture.host == host):
            asked = {"id": capture.id, "requested_by": capture.last_asked_by or "the collector"}
            if capture.pending_on_host and capture.finished:
                orders[capture.id, "cancel"] = pb.CaptureDownlink(cancel=pb.CaptureCancel(**asked))
            elif capture.pending_on_host and not (capture.host_revision or self._would_ignore_pid(capture)):
                orders[capture.id, "request"] = pb.CaptureDownlink(request=_request(capture))
            elif capture.raw_report == "requested":
                orders[capture.id, f"fetch {capture.expires}"] = pb.CaptureDownlink(
                    fetch=pb.RawReportFetch(**asked)
                )
        return orders

    def _would_ignore_pid(self, capture: StoredCapture) -> bool:
        """Whether the capture is yet to reach an agent that would take another process in its place."""
        if not capture.pid or capture.finished or capture.host_revision:
            return False
        offer = self._offers.get(capture.host or "")
        return bool(offer and offer.connected and not offer.takes_pid)

    def _admitted(self, now: datetime) -> list[StoredCapture]:
        reachable = [capture for capture in self._store.unsettled() if self._offers.connected(capture.host)]
        busy = [
            capture.host
            for capture in reachable
            if capture.pending_on_host
            and not capture.is_host_watch
            and capture.state in ("queued", "running")
            and now - capture.updated < _SLOT_HELD
        ]
        admitted: list[StoredCapture] = []
        for together in self._waiting(now):
            hosts = [capture.host for capture in together]
            if not all(map(self._offers.connected, hosts)):
                continue
            if together[0].origin == "schedule" and hosts[0] in busy:
                continue  # The capture would only hold a slot while it waits on the busy host.
            if busy and len(busy) + len(together) > self._max_at_once:
                break
            admitted += together
            busy += hosts
        return admitted

    def _waiting(self, now: datetime) -> list[list[StoredCapture]]:
        """People's requests go first, then incidents' requests. A baseline and a job's hosts go together."""
        rank = {"person": 0, "incident": 1}
        pairs = defaultdict(list)
        for capture in sorted(self._store.unsettled(), key=lambda e: (rank.get(e.origin, 2), e.created)):
            if (
                capture.state == "queued"
                and not capture.pending_on_host
                and (capture.not_before or now) <= now
            ):
                pairs[capture.group if capture.all_ranks else capture.baseline or capture.id].append(capture)
        return list(pairs.values())

    def _overdue(self, capture: StoredCapture, now: datetime) -> bool:
        if (
            capture.pending_on_host
            and capture.updated < self._started
            and now < self._started + _RECONNECTING
        ):
            return False  # The host may have finished the capture while the collector was down.
        return bool(capture.expires and capture.expires <= now and capture.state != "analysing")

    def _timed_out(self, capture: StoredCapture) -> StoredCapture:
        if capture.raw_report == "requested":
            message = f"{capture.host} did not send the raw report in time. Ask again when it is online."
            return capture.but(raw_report="refused", raw_report_message=message, pending_on_host=False)
        if capture.finished:
            return capture.but(pending_on_host=False)
        if capture.host_revision:
            message = f"{capture.host} has not reported for a day. Check its agent's log, and ask again."
            return capture.ended("expired", "host_lost", message)
        if capture.pending_on_host or not self._offers.connected(capture.host):
            message = f"{capture.host} did not answer the request in time. Check that its agent is running."
            return capture.ended("expired", "host_offline", message)
        message = (
            f"The capture waited too long: the fleet runs {self._max_at_once} captures at once, "
            "and a comparison or a job waits for all of its hosts. "
            "Ask again, or raise max_at_once in [collector.captures]."
        )
        return capture.ended("expired", "fleet_busy", message)


def _too_old(capture: StoredCapture) -> StoredCapture:
    message = f"The agent on {capture.host} is too old to capture by pid. Upgrade it, or name a workload."
    return capture.ended("refused", "agent_too_old", message)


def _dispatched(capture: StoredCapture, now: datetime) -> StoredCapture:
    soon = now + _ANSWER_TIMEOUT
    return capture.but(
        pending_on_host=True,
        expires=max(soon, capture.expires or soon) if capture.waits_for_offline_host else soon,
    )


def _request(capture: StoredCapture) -> pb.CaptureRequest:
    names = ("id", "tool", "workload", "job", "slurm_job", "preset", "seconds", "requested_by", "all_ranks")
    return pb.CaptureRequest(
        **{name: getattr(capture, name) for name in names},
        gpu_uuid=capture.wanted_gpu or "",
        pid=capture.pid or 0,
        automatic=capture.origin != "person",
    )
