"""What is on this host to be captured, and whether the policy allows it."""

import json
import math
import os
import pwd
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from warpwatch_agent.capture.policy import Job, PolicyFile
from warpwatch_agent.capture.tool import GpuProcess, Target, Tool
from warpwatch_agent.listed_processes import still_listed
from warpwatch_agent.slurm import listed_id
from warpwatch_agent.sources.source import Reading
from warpwatch_proto import slurm
from warpwatch_proto.catalog import GPU
from warpwatch_proto.limits import wire_text
from warpwatch_proto.samples import Sample
from warpwatch_proto.v1 import capture_pb2 as pb

WATCH = "watch"  # the tool that needs nothing of a program
JOB_TOOLS = ("nsys", "ncu")
MAX_OFFERED = 512
NOT_STARTED_FOR_IT = (
    "It was not started for capture. Start it with 'warpwatch run -- COMMAND', "
    "or give it the variables that 'warpwatch run --print-env' prints."
)
_OUT_OF_SIGHT = "The agent cannot see its process. Run the agent in the host's PID namespace."
_FRESH_S = 1.5  # an older sample says nothing about what a GPU is doing now


class Targets:
    def __init__(
        self, tools: Sequence[Tool], policy_file: PolicyFile, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.policy_file = policy_file
        self.processes: list[GpuProcess] = []
        self.listeners: list[Callable[[], None]] = []
        self._latest: dict[tuple[int, str], Sample] = {}
        self._seen: set[tuple[int, str, str]] = set()
        self._clock = clock
        self._readings: tuple[float, Sequence[Reading]] = (-math.inf, ())

    def changed(self) -> None:
        for listener in self.listeners:
            listener()

    def observe(self, samples: Sequence[Sample]) -> None:
        listed = still_listed(list(self._latest.values()), samples)
        self._latest = {(sample.subject.pid, sample.subject.uuid): sample for sample in listed}
        seen = {(*key, sample.subject.workload) for key, sample in self._latest.items()}
        if seen == self._seen:
            return
        uuids = defaultdict(list)
        for pid, uuid in sorted(self._latest):
            uuids[pid].append(uuid)
        subjects = {pid: sample.subject for (pid, _), sample in self._latest.items()}
        self.processes = [
            GpuProcess(pid, s.workload, tuple(uuids[pid]), s.user, s.job) for pid, s in subjects.items()
        ]
        self._seen = seen
        self.changed()

    def note_readings(self, readings: Sequence[Reading]) -> None:
        """The sampler's thread calls this at every tick, so it only keeps a reference."""
        self._readings = self._clock(), readings

    def fresh_gpu_samples(self) -> list[Sample]:
        read_s, readings = self._readings
        if self._clock() - read_s > _FRESH_S:
            return []
        return [sample for reading in readings for sample in reading.samples if sample.scope is GPU]

    def programs(self) -> list[Target]:
        return [target for tool in self.tools.values() for target in tool.discover(self.processes)]

    def watched(self, processes: Sequence[GpuProcess]) -> Sequence[Target]:
        """What `watch` would capture if only these processes were on the GPUs."""
        return self.tools[WATCH].discover(processes) if WATCH in self.tools else ()

    def jobs(self) -> list[Target]:
        jobs = self.policy_file.policy.jobs
        return [_job_target(tool, name, job) for name, job in jobs.items() for tool in JOB_TOOLS]

    def gpu_uuids(self, target: Target) -> list[str]:
        return sorted({uuid for pid, uuid in self._latest if pid in target.pids and uuid})

    def busyness(self, target: Target) -> tuple[float, float, int]:
        values = [sample.values for (pid, _), sample in self._latest.items() if pid in target.pids]
        util_pct, memory_mib = (
            sum(v.get(name) or 0 for v in values) for name in ("util_pct", "mem_used_mib")
        )
        return util_pct, memory_mib, len(values)

    def tool_obstacle(self, tool: str) -> str:
        if self.policy_file.problem or tool in self.policy_file.policy.tools:
            return self.policy_file.problem
        return self._not_allowed(tool, "tools", tool)

    def policy_obstacle(self, target: Target) -> str:
        policy, user = self.policy_file.policy, user_name(target.uid)
        if (obstacle := self.tool_obstacle(target.tool)) or target.job:
            return obstacle
        if not is_among(target, policy.workloads):
            return self._not_allowed(f"the workload {target.workload}", "workloads", target.workload)
        if not matches(user, policy.users):
            return self._not_allowed(f"programs of the user {user}", "users", user)
        if os.geteuid() not in (0, target.uid):
            return f"The program belongs to {user}, but the agent runs as another user. Run it as root."
        return ""

    def late_attach_obstacle(self, target: Target) -> str:
        return self._not_allowed("loading the probe into it as it runs", "late_attach", target.workload)

    def why_no_tool(self, process: GpuProcess) -> str:
        """For a GPU process that no tool has discovered."""
        if WATCH not in self.tools:
            return NOT_STARTED_FOR_IT
        return "It has exited." if process.workload else _OUT_OF_SIGHT

    def offer(self) -> pb.CaptureOffer:
        policy = self.policy_file.policy
        return pb.CaptureOffer(
            targets=list(self._offered())[:MAX_OFFERED],
            tools=[
                pb.CaptureTool(name=name, presets=tool.presets, obstacle=wire_text(self.tool_obstacle(name)))
                for name, tool in self.tools.items()
            ],
            policy_problem=wire_text(self.policy_file.problem),
            max_seconds=policy.max_seconds,
            raw_reports=policy.raw_reports,
            automatic=policy.automatic and bool(policy.tools),
            takes_pid=True,
            schedules=[
                pb.HostCaptureSchedule(
                    name=wire_text(name),
                    every_s=schedule.every_s,
                    cron=schedule.cron or "",
                    tool=schedule.tool or "",
                    workload="" if schedule.job else wire_text(schedule.workload),
                    job=schedule.job or "",
                    seconds=schedule.seconds,
                )
                for name, schedule in policy.schedules.items()
            ],
        )

    def _offered(self) -> Iterator[pb.CaptureTarget]:
        programs = self.programs()
        covered = {pid for target in programs for pid in target.pids}
        if self.tool_obstacle(WATCH):  # It is worth a mention only where no other tool can step in.
            started = {target.program for target in programs if target.tool != WATCH}
            programs = [t for t in programs if t.tool != WATCH or t.program not in started]
        for target in (*self.jobs(), *programs):
            yield pb.CaptureTarget(
                workload=wire_text(target.workload),
                job=wire_text(target.workload) if target.job else "",
                tool=target.tool,
                pids=target.pids,
                user=target.job.user if target.job else user_name(target.uid),
                gpu_uuids=self.gpu_uuids(target),
                obstacle=wire_text(self.policy_obstacle(target) or target.obstacle),
                slurm_job=target.slurm_job,
                slurm_listed_id=listed_id(target.slurm_job),
            )
        others = defaultdict(list)
        for process in self.processes:
            if process.pid not in covered:
                others[process.workload, process.user, process.slurm_job].append(process)
        for (workload, user, slurm_job), processes in others.items():
            yield pb.CaptureTarget(
                workload=wire_text(workload),
                pids=[process.pid for process in processes],
                user=wire_text(user),
                gpu_uuids=sorted({uuid for process in processes for uuid in process.gpu_uuids}),
                obstacle=self.why_no_tool(processes[0]),
                slurm_job=slurm_job,
                slurm_listed_id=listed_id(slurm_job),
            )

    def _not_allowed(self, what: str, key: str, value: str) -> str:
        line = json.dumps([*getattr(self.policy_file.policy, key), value], ensure_ascii=False)
        path = self.policy_file.path
        return f"The host's policy does not allow {what}. To allow it, set in {path}: {key} = {line}"


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def is_among(target: Target | pb.CaptureTarget, patterns: Sequence[str]) -> bool:
    """A policy may also name a Slurm job as `slurm/ID`, unless the job has been given another name."""
    ids = (target.slurm_job, listed_id(target.slurm_job)) if target.workload.startswith(slurm.PREFIX) else ()
    names = (target.workload, *(slurm.PREFIX + id for id in ids if id))
    return any(matches(name, patterns) for name in names)


def user_name(uid: int) -> str:
    try:
        return wire_text(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)


def _job_target(tool: str, name: str, job: Job) -> Target:
    try:
        user = pwd.getpwnam(job.user)
    except (KeyError, ValueError):
        obstacle = f"The job's user {job.user} does not exist on the host. Create it, or correct the policy."
        return Target(tool, name, uid=-1, gid=-1, job=job, obstacle=obstacle)
    able = os.geteuid() in (0, user.pw_uid)
    obstacle = "" if able else f"Only an agent that runs as root can start a job as {job.user}."
    return Target(tool, name, user.pw_uid, user.pw_gid, job=job, obstacle=obstacle)
