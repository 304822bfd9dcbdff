"""Turns a request into one capture for each matching host.

It decides only which hosts to ask. Each host's policy decides whether the capture is allowed.
"""

import random
from collections import defaultdict
from datetime import timedelta

from warpwatch_collector.control.captures.models import CaptureRequest, Origin, StoredCapture, Subject, new_id
from warpwatch_collector.control.captures.offers import Offers
from warpwatch_collector.fleet import Fleet, HostStatus
from warpwatch_collector.times import now
from warpwatch_proto.api.captures import Schedule, Target
from warpwatch_proto.catalog import GPU
from warpwatch_proto.slurm import is_job_id, job_in
from warpwatch_runtime.config import did_you_mean
from warpwatch_runtime.errors import InputError, NotFoundError, WarpwatchError

_QUEUE_S = 600
_QUEUE_EACH_S = 10  # Each host of a request adds this much, since only a few captures run at once.
_RECONNECT_S = 20  # An agent that is up gets this long to open its stream for requests.
_RECENTLY = timedelta(minutes=2)
_NAMES_TOLD = 10
_ON_A_GPU = "A Slurm job is offered while it has a process on a GPU. `warpwatch hosts` lists them."


def check(subject: Subject) -> None:
    if subject.workload and subject.job:
        raise InputError("Name a workload or a job, not both.")
    if subject.host and subject.selector:
        raise InputError("Name a host or give labels, not both.")


def _check_all_ranks(request: CaptureRequest) -> None:
    if not (request.workload or request.slurm_job or request.host):
        raise InputError("To capture all ranks of a job, name its workload, or give its Slurm id.")
    if request.job or request.pid or request.compare_with or request.max_hosts or request.gpu is not None:
        raise InputError(
            "All ranks are captured together: give no job, pid, GPU, peer or limit on the hosts."
        )
    if request.tool == "ncu":
        raise InputError(
            "ncu holds up each kernel, which would stall the other ranks. Use watch or the probe."
        )


def draft(
    subject: Subject | Schedule, host: str | None, group: str, by: str, origin: Origin
) -> StoredCapture:
    what = {name: getattr(subject, name) for name in ("workload", "job", "tool", "preset", "seconds")}
    return StoredCapture(
        id=new_id(),
        group=group,
        origin=origin,
        requested_by=by,
        host=host,
        **what,
    )


def some(hosts: list[str], most: int | None) -> list[str]:
    return sorted(random.sample(hosts, most)) if most and most < len(hosts) else hosts


class Targeting:
    def __init__(self, fleet: Fleet, offers: Offers) -> None:
        self._fleet, self._offers = fleet, offers
        self._started = now()

    def plan(self, request: CaptureRequest, by: str, origin: Origin) -> list[StoredCapture]:
        """With `compare_with`, the peer's capture comes second. With `all_ranks`, the job's comes first."""
        request = self._with_slurm_id(request)
        check(request)
        if request.all_ranks:
            _check_all_ranks(request)
        if not request.host and (request.compare_with or request.gpu is not None):
            raise InputError("To compare with a peer or to choose a GPU, name one host.")
        if request.pid and (request.job or request.compare_with or not request.host):
            raise InputError("A pid is one process of one host. Name that host, and no job or peer.")
        if request.host:
            hosts = [request.host, *filter(None, [request.compare_with])]
            for host in hosts:
                self._require(host, may_be_offline=bool(request.queue_s))
        else:
            hosts = self._matching_hosts(request)
        if request.all_ranks and request.workload and not request.slurm_job:
            request = self._with_only_job(request, hosts)
        if request.compare_with:
            request = self._alike(request, *hosts, unattended=origin != "person")
        group = new_id()
        captures = [
            self._timed(capture, request.queue_s, len(hosts))
            for host in hosts
            for capture in self._by_slurm_job(draft(request, host, group, by, origin), request)
        ]
        captures[0] = captures[0].but(
            pid=request.pid,
            wanted_gpu=self._gpu_uuid(hosts[0], request.gpu),
            baseline=captures[1].id if request.compare_with else None,
        )
        if request.all_ranks:
            job = draft(request, None, group, by, origin).but(
                state="running", message="Waiting for the hosts.", slurm_job=captures[0].slurm_job
            )
            captures = [capture.but(all_ranks=True) for capture in (job, *captures)]
        # The times are a millisecond apart, so that the captures keep their order and can be paged by time.
        first = captures[0].created
        return [capture.but(created=first + timedelta(milliseconds=i)) for i, capture in enumerate(captures)]

    def labelled(self, subject: Subject | Schedule) -> list[str]:
        """The hosts with an agent that fit the subject's host and selector."""
        return [
            status.name
            for status in self._fleet.statuses()
            if status.last_seen
            and subject.host in (None, status.name)
            and subject.selector.items() <= status.labels.items()
        ]

    def targets(self, host: str, subject: Subject | Schedule) -> list[Target]:
        offer = self._offers.get(host)
        targets = offer.matching(subject.workload, subject.tool, subject.job) if offer else []
        id = subject.slurm_job if isinstance(subject, CaptureRequest) else None
        return [target for target in targets if not id or target.is_of_slurm_job(id)]

    def known(self, host: str) -> HostStatus:
        if status := self._fleet.status(host):
            return status
        hint = did_you_mean(host, [status.name for status in self._fleet.statuses()])
        raise NotFoundError(f"There is no host named {host!r}. {hint or '`warpwatch hosts` lists them.'}")

    def _with_slurm_id(self, request: CaptureRequest) -> CaptureRequest:
        """A `job` that no host's policy has may be a Slurm job's id, and so may the workload `slurm/ID`."""
        if not (request.slurm_job or is_job_id(request.job) or job_in(request.workload)):
            return request
        targets = [target for offer in self._offers.all() for target in offer.targets]
        if is_job_id(request.job) and all(target.job != request.job for target in targets):
            request = request.model_copy(update={"job": None, "slurm_job": request.job})
        if (id := job_in(request.workload)) and any(target.is_of_slurm_job(id) for target in targets):
            request = request.model_copy(update={"workload": None, "slurm_job": request.slurm_job or id})
        if request.job and request.slurm_job:
            raise InputError("Name a job of the host's policy or a Slurm job, not both.")
        return request

    def _with_only_job(self, request: CaptureRequest, hosts: list[str]) -> CaptureRequest:
        """Jobs that share a workload, as those of a sweep do, are not ranks of one job."""
        targets = [target for host in hosts for target in self.targets(host, request)]
        listed = {t.slurm_listed_id or t.slurm_job or "" for t in targets}
        jobs = sorted({id.partition("+")[0] for id in listed} - {""})
        if len(jobs) > 1:
            raise InputError(
                f"{request.workload} runs as {len(jobs)} Slurm jobs: {', '.join(jobs[:_NAMES_TOLD])}. "
                "Choose one with --job."
            )
        return request if "" in listed or not jobs else request.model_copy(update={"slurm_job": jobs[0]})

    def _by_slurm_job(self, capture: StoredCapture, request: CaptureRequest) -> list[StoredCapture]:
        """Each host is asked in its own terms, since an older agent knows a job only by its workload."""
        if not request.slurm_job:
            return [capture]
        workloads = defaultdict(set)
        for target in self.targets(capture.host or "", request):
            workloads[target.slurm_job].add(target.workload)
        if not workloads:
            raise NotFoundError(f"{capture.host} does not offer the job {request.slurm_job}. {_ON_A_GPU}")
        captures = [
            capture.but(slurm_job=id, workload=names.pop() if len(names) == 1 else None)
            for id, names in workloads.items()
        ]
        return captures[:1] if request.compare_with or request.pid or request.gpu is not None else captures

    def _require(self, host: str, may_be_offline: bool) -> None:
        if self._offers.connected(host):
            return
        status = self.known(host)
        if status.replaying or not status.last_seen:
            raise WarpwatchError(
                f"The samples of {host} come from a file, so there is no program to capture. "
                "Start `warpwatch agent` on the host itself."
            )
        if not (may_be_offline or self._reachable(host)):
            raise WarpwatchError(self._offline(host))

    def _reachable(self, host: str) -> bool:
        if self._offers.connected(host):
            return True
        status = self.known(host)
        return not status.replaying and (self._fleet.online(host) or self._due_back(status))

    def _due_back(self, status: HostStatus) -> bool:
        """Just after the collector has started, the hosts that were up before have yet to reconnect."""
        was_up = status.last_seen and self._started - _RECENTLY < status.last_seen < self._started
        return bool(was_up) and (now() - self._started).total_seconds() < _RECONNECT_S

    def _offline(self, host: str) -> str:
        seen = self.known(host).last_seen
        return (
            f"{host} is offline: its agent was last heard at {seen:%Y-%m-%d %H:%M:%S} UTC. "
            "Start the agent, or let the request wait for it, as with --queue 1h."
        )

    def _matching_hosts(self, request: CaptureRequest) -> list[str]:
        if not (request.selector or request.workload or request.job or request.slurm_job):
            raise InputError("Say what to capture: a host, a workload, a job or a selector of labels.")
        hosts = self.labelled(request)
        if request.selector and not hosts:
            labels = ",".join(f"{key}={value}" for key, value in request.selector.items())
            raise NotFoundError(f"No host has the labels {labels}. `warpwatch hosts` shows each host's.")
        if name := request.slurm_job or request.workload or request.job:
            offered = {
                host: self.targets(host, request)
                for host in hosts
                if request.queue_s or self._reachable(host)
            }
            hosts = [host for host, targets in offered.items() if any(not t.obstacle for t in targets)]
            if not hosts:
                for host, targets in offered.items():
                    if targets:
                        raise WarpwatchError(f"{name!r} cannot be captured on {host}. {targets[0].obstacle}")
                how = f" for {request.tool}" if request.tool else ""
                hint = _ON_A_GPU if request.slurm_job else "`warpwatch hosts` shows what can be captured."
                raise NotFoundError(f"No online host offers {name!r}{how}. {hint}")
        if request.max_hosts:
            hosts = [host for host in hosts if self._reachable(host)] or hosts
        return some(hosts, request.max_hosts)

    def _alike(self, request: CaptureRequest, host: str, peer: str, *, unattended: bool) -> CaptureRequest:
        """Choose one workload and tool for both hosts, which might otherwise choose differently."""
        if host == peer:
            raise InputError(
                f"{host} cannot be compared with itself. Name another host that runs the workload."
            )
        ours, theirs = (
            [(t.workload, t.tool) for t in self.targets(name, request) if not t.obstacle]
            for name in (host, peer)
        )
        # As on a host, `watch` is the first choice of an unattended capture, and a person's last.
        shared = sorted(
            (pair for pair in ours if pair in theirs), key=lambda pair: (pair[1] == "watch") != unattended
        )
        if len(workloads := sorted({workload for workload, _ in shared})) > 1:
            raise InputError(
                f"Both hosts run {', '.join(workloads[:_NAMES_TOLD])}. Choose one with --workload."
            )
        if not shared or request.job:
            return request
        return request.model_copy(update={"workload": shared[0][0], "tool": shared[0][1]})

    def _timed(self, capture: StoredCapture, queue_s: float | None, hosts: int) -> StoredCapture:
        host = capture.host or ""
        if not (queue_s or self._reachable(host)):
            return capture.ended("expired", "host_offline", self._offline(host))
        usual_s = _QUEUE_S + hosts * _QUEUE_EACH_S if self._offers.connected(host) else _RECONNECT_S
        return capture.but(
            expires=now() + timedelta(seconds=queue_s or usual_s), waits_for_offline_host=bool(queue_s)
        )

    def _gpu_uuid(self, host: str, gpu: int | str | None) -> str | None:
        if not isinstance(gpu, int):
            return gpu
        uuids = {s.subject.gpu: s.subject.uuid for s in self._fleet.latest(host, GPU) if not s.subject.mig}
        if gpu not in uuids:
            raise NotFoundError(f"{host} has no GPU {gpu}. It has: {', '.join(map(str, uuids)) or 'none'}.")
        return uuids[gpu] or None
