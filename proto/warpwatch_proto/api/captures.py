"""Captures, what hosts offer to capture, schedules and the audit log."""

from dataclasses import dataclass, field
from datetime import datetime, timezone

from warpwatch_proto.slurm import job_in

OPEN_STATES = ("queued", "running", "uploading", "analysing")


def _now() -> datetime:
    """To the millisecond, as it is stored. Otherwise paging by `created` could list a capture twice."""
    time = datetime.now(timezone.utc)
    return time.replace(microsecond=time.microsecond // 1000 * 1000)


@dataclass(frozen=True)
class Capture:
    id: str
    group: str  # shared by the captures of one request
    revision: int = 0  # counts up with each change
    state: str = "queued"  # one of OPEN_STATES; then done, failed, refused, expired or cancelled
    cause: str | None = None  # why it did not end as done: a stable word
    message: str | None = None  # that cause and its remedy, or what the capture is doing
    origin: str = "person"  # or incident, schedule, host or file
    requested_by: str = ""
    schedule: str | None = None
    baseline: str | None = None  # the capture of the healthy peer
    host: str | None = None  # only a file and a whole job have none
    workload: str | None = None
    job: str | None = None
    tool: str | None = None
    preset: str | None = None
    seconds: float | None = None
    user: str | None = None
    gpu_uuids: list[str] = field(default_factory=list)
    created: datetime = field(default_factory=_now)
    updated: datetime = field(default_factory=_now)
    window_start: datetime | None = None  # by the host's clock, like its samples
    window_end: datetime | None = None
    file_name: str | None = None  # of a file that a person uploaded
    size_bytes: int | None = None
    received_bytes: int | None = None  # of the result or the raw report, while one is on its way
    downloadable: bool = False  # files are kept for less long than diagnoses
    raw_report: str | None = None  # on_host, requested, stored or refused
    raw_report_bytes: int | None = None
    raw_report_message: str | None = None
    warnings: list[str] = field(default_factory=list)
    kind: str | None = None  # of the report: "trace", "job", "kernels" or "benchmark"
    verdict: str | None = None
    problem: str | None = None  # the cause of the largest problem found
    gpu_model: str | None = None
    busy_fraction: float | None = None
    pid: int | None = None  # the process that was asked for
    all_ranks: bool = False  # one host's part of a job or, with no host, the whole job
    outcome: str | None = None  # of a trace or a job, as in its report
    # Parts of `busy_fraction`. Like it, they are means over the GPUs.
    compute_fraction: float | None = None
    communication_fraction: float | None = None
    copy_fraction: float | None = None
    slurm_job: str | None = None
    not_before: datetime | None = None  # a schedule's jitter holds it back until then

    @property
    def is_whole_job(self) -> bool:
        return self.all_ranks and not self.host

    @property
    def is_trace(self) -> bool:
        return self.kind in ("trace", "job")

    @property
    def can_be_baseline(self) -> bool:
        """A trace that could not have shown a problem says nothing about how the work should run."""
        judged = self.outcome not in ("inconclusive", "no_gpu_work") and self.busy_fraction is not None
        return self.is_trace and self.downloadable and judged

    @property
    def finished(self) -> bool:
        return self.state not in OPEN_STATES


@dataclass(frozen=True)
class Target:
    workload: str
    job: str | None = None
    tool: str | None = None
    pids: list[int] = field(default_factory=list)
    user: str | None = None
    gpu_uuids: list[str] = field(default_factory=list)
    obstacle: str | None = None  # why it cannot be captured, and how to make it so
    slurm_job: str | None = None
    slurm_listed_id: str | None = None  # as squeue shows that job, where that differs: "120_7" or "120+1"

    def is_of_slurm_job(self, id: str | None) -> bool:
        """A heterogeneous job's id stands for all of its components."""
        listed = self.slurm_listed_id or ""
        return bool(id) and (id in (self.slurm_job, listed) or listed.startswith(f"{id}+"))


@dataclass(frozen=True)
class OfferedTool:
    name: str
    presets: list[str]
    obstacle: str | None


@dataclass(frozen=True)
class HostSchedule:
    name: str
    every_s: float | None
    cron: str | None
    tool: str | None
    workload: str | None
    job: str | None
    seconds: float | None


@dataclass(frozen=True)
class Offer:
    host: str
    connected: bool = False
    targets: list[Target] = field(default_factory=list)
    tools: list[OfferedTool] = field(default_factory=list)
    schedules: list[HostSchedule] = field(default_factory=list)
    policy_problem: str | None = None
    max_seconds: float | None = None
    raw_reports: bool = False
    automatic: bool = False  # whether incidents and the collector's schedules may ask
    takes_pid: bool = False  # an older agent ignores a request's pid

    def matching(
        self,
        workload: str | None = None,
        tool: str | None = None,
        job: str | None = None,
        gpu_uuid: str | None = None,
    ) -> list[Target]:
        """The matching targets, even those with an obstacle. A job matches only when it is named."""
        return [
            target
            for target in self.targets
            if target.job == job
            and (workload in (None, target.workload) or target.is_of_slurm_job(job_in(workload)))
            and (tool is None or target.tool in (tool, None))
            and (gpu_uuid is None or gpu_uuid in target.gpu_uuids)
        ]


@dataclass(frozen=True)
class Schedule:
    name: str
    every_s: float | None
    cron: str | None
    timezone: str
    jitter_s: float | None
    host: str | None
    selector: dict[str, str]
    workload: str | None
    job: str | None
    tool: str | None
    preset: str | None
    seconds: float | None
    max_hosts: int | None
    created: datetime
    created_by: str
    paused: bool
    next_run: datetime
    last_run: datetime | None = None
    last_captures: int | None = None  # how many that run asked for
    last_states: dict[str, int] | None = None  # how many of them are in each state; "done" ones were taken
    last_message: str | None = None  # why that run asked for none, or why one of them has no result
    next_start: datetime | None = None  # of the first capture that still waits out the jitter
    warnings: list[str] = field(default_factory=list)  # what would keep a run from capturing now
    edited: datetime | None = None
    edited_by: str | None = None


@dataclass(frozen=True)
class AuditEntry:
    time: datetime
    who: str
    action: str
    host: str | None
    capture: str | None
    detail: str


@dataclass(frozen=True)
class StepLine:
    name: str  # a host, or a model of GPU
    tool: str
    step_ms: list[float | None]  # the median of the captures in each interval


@dataclass(frozen=True)
class StepChart:
    """A workload's step time, in `intervals` of `interval_s` from `start`."""

    start: datetime
    interval_s: int
    intervals: int
    by: str  # what a line is: "host" or, if there are many, "model"
    lines: list[StepLine]
    captures: int
    timed_captures: int  # those whose rhythm was clear
