"""What each host says can be captured on it, and whether it is listening for requests."""

from collections import Counter
from dataclasses import replace

from warpwatch_collector.control.captures.wire_values import length_s, text, texts
from warpwatch_collector.store.database import Database
from warpwatch_collector.store.records import Records
from warpwatch_proto.api.captures import HostSchedule, Offer, OfferedTool, Target
from warpwatch_proto.limits import wire_text
from warpwatch_proto.slurm import job_in
from warpwatch_proto.v1 import capture_pb2

_MAX_TARGETS = 500
_MAX_ITEMS = 64  # in any other list


class Offers:
    """Written by the event loop; any thread may read."""

    def __init__(self, database: Database) -> None:
        self._records = Records(database, "capture offer", Offer)
        self._offers = self._records.all()
        self._streams: Counter[str] = Counter()

    def connected(self, host: str | None) -> bool:
        return bool(host and self._streams[host])

    def get(self, host: str) -> Offer | None:
        offer = self._offers.get(host)
        return replace(offer, connected=self.connected(host)) if offer else None

    def all(self) -> list[Offer]:
        return [offer for host in sorted(self._offers.copy()) if (offer := self.get(host))]

    def count_stream(self, host: str, change: int) -> None:
        self._streams[host] += change

    def record(self, host: str, offer: capture_pb2.CaptureOffer) -> None:
        self._offers[host] = Offer(
            host=host,
            targets=[_target(target) for target in offer.targets[:_MAX_TARGETS]],
            tools=[
                OfferedTool(name=wire_text(t.name), presets=texts(t.presets), obstacle=text(t.obstacle))
                for t in offer.tools[:_MAX_ITEMS]
            ],
            schedules=[_schedule(schedule) for schedule in offer.schedules[:_MAX_ITEMS]],
            policy_problem=text(offer.policy_problem),
            max_seconds=length_s(offer.max_seconds),
            raw_reports=offer.raw_reports,
            automatic=offer.automatic,
            takes_pid=offer.takes_pid,
        )

    def save(self) -> None:
        saved = self._records.all()
        self._records.put_all(
            {host: new for host, new in self._offers.copy().items() if saved.get(host) != new}
        )


def _target(target: capture_pb2.CaptureTarget) -> Target:
    return Target(
        workload=wire_text(target.workload),
        job=text(target.job),
        tool=text(target.tool),
        pids=target.pids[:_MAX_ITEMS],
        user=text(target.user),
        gpu_uuids=texts(target.gpu_uuids),
        obstacle=text(target.obstacle),
        slurm_job=text(target.slurm_job) or job_in(target.workload),
        slurm_listed_id=text(target.slurm_listed_id),
    )


def _schedule(schedule: capture_pb2.HostCaptureSchedule) -> HostSchedule:
    return HostSchedule(
        name=wire_text(schedule.name),
        every_s=length_s(schedule.every_s),
        cron=text(schedule.cron),
        tool=text(schedule.tool),
        workload=text(schedule.workload),
        job=text(schedule.job),
        seconds=length_s(schedule.seconds),
    )
