"""What a detector is: three pure functions about single GPUs, and the traits that all other code goes by."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warpwatch_analysis.telemetry.anomalies.fleet import GpuId, Ints, Mask
from warpwatch_analysis.telemetry.anomalies.history import DAY_S, HOUR_S, FleetView, History, Moment
from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_analysis.telemetry.detectors import Kind, Severity
from warpwatch_proto.slurm import job_in

SO_FAR = "{so far}"  # In a clause, this stands for the time since the onset, so that the sentence stays true.


@dataclass(frozen=True)
class Symptom:
    """Something wrong with one GPU."""

    kind: Kind
    gpu: GpuId
    workload: str
    onset_s: float
    clause: str  # follows the GPU's name to make a sentence
    evidence: Mapping[str, Any]
    badness: float  # ranks the GPUs of one anomaly
    waits: bool = False  # it is a rank that waits for the one to blame
    severity: Severity | None = None  # where it is not that of its kind
    job: str = ""  # Slurm's

    @property
    def program(self) -> str:
        """The workload, and the job if there is one. Only GPUs with the same text work together."""
        named = job_in(self.workload) or not self.job
        return self.workload if named else f"{self.workload} (job {self.job})"

    def has_left(self, history: History) -> bool:
        """Whether its GPU runs something else now."""
        return history.tags.workload != self.workload or self.job not in ("", history.tags.job)


@dataclass(frozen=True, kw_only=True)
class Detector:
    kind: Kind

    # Marks the minutes at which a GPU is worth examining. It only saves time, and may not look ahead.
    screen: Callable[[FleetView], Mask]
    # With `early` set, a shorter stretch is enough. That finds the GPUs that will soon follow another.
    examine: Callable[[History, bool], Symptom | None] = lambda _history, _early: None
    # In place of `examine`, for a fault that shows only across ranks: the symptoms of this GPU's whole job.
    examine_job: Callable[[History], Sequence[Symptom]] | None = None
    # Whether a symptom goes on. None where that cannot be told, as with a throttled GPU between jobs.
    persists: Callable[[History, Symptom], bool | None]

    # How people see it.
    title: str
    headline: str  # follows "12 GPUs on 3 hosts"
    expected_is: str = "before"  # follows the evidence's "38%, against 81%"
    own_measure: str = ""  # what the evidence's `value` is, where its `metric` is None
    describe: Callable[[Moment, Sequence[Symptom]], tuple[str, dict[str, object]]] | None = None
    speaks_of_host: bool = False  # when several GPUs of one host have it, the summary names the host alone
    severity: Severity = "warning"
    # Where a sentence can go out of date: the symptom as it stands at a review.
    restate: Callable[[History, Symptom], Symptom | None] | None = None
    collects: tuple[str, ...] = ()  # lists in the evidence that gather the values of all GPUs and all times
    # The job gets nothing done. The anomaly that explains it says so, and it absorbs its own effects.
    halts_job: bool = False
    triggers_capture: bool = False  # a trace can explain it
    captures_job: bool = False  # of a job, all ranks are captured together

    # How a pass runs it.
    examines_gpus: bool = True  # False for a verdict that grouping gives on other detectors' symptoms
    needs_one_sample: bool = False  # it marks an event, which explains only what begins at that time
    # For a detector of missing samples: the GPUs to screen now, even if no rollup has changed.
    overdue: Callable[[Moment], Ints] | None = None
    # For a screen that needs every GPU at once: how many recent minutes the screen reads.
    fleet_screen_minutes: Callable[[Thresholds], float] | None = None

    # How its symptoms are grouped.
    family: Kind | None = None  # a GPU has one symptom of a family at a time; by default, its own kind
    of_workload: bool = False  # one cause spreads over a workload, rather than over a host or a site
    together_s: float = 600  # onsets this close may have one cause
    rollout_s: float = HOUR_S  # a named workload's GPUs can join a wide anomaly for this long
    two_hosts_are_wide: bool = False  # otherwise, two hosts at once can be chance
    shows_spread: Callable[[Symptom], bool] = lambda _: True  # whether a symptom's host counts as affected
    variant: Callable[[Symptom], str] = lambda _: ""  # only hosts with the same variant share an anomaly
    explained_on_gpu_by: tuple[Kind, ...] = ()
    explained_in_job_by: tuple[Kind, ...] = ()  # on another GPU of the same workload
    gradual: bool = False  # its effects can show before it is confirmed, and long after it began

    # How it ends.
    review_s: int = 300  # how often it is checked for recovery
    ended_s: Callable[[History, Symptom], float] | None = None  # where the samples show the end exactly
    recovery_factor: float = 1  # multiplies the setting `recovery_minutes`
    forget_s: float = DAY_S  # ends a symptom of which nothing could be told for this long
    joins_relapses: bool = True  # each relapse lengthens the wait for recovery
    recurs: bool = False  # a short episode may be a phase of the job, so a repeat is not raised
    passed_by_itself: Callable[[History, Symptom], bool] = lambda _history, _found: True  # as a phase does
    longest_episode_s: float = 80 * 60  # a longer symptom is neither a phase nor a habit
    flaps: bool = False  # short episodes can be a host's habit, and after two only a longer one is raised
    inflates_utilization: bool = False  # utilisation falls when it ends
    follows_recovery: bool = False  # such a fall in utilisation would be mistaken for this symptom


def symptom(
    kind: Kind,
    history: History,
    onset_s: float,
    clause: str,
    *,
    badness: float,
    metric: str | None,
    value: float | None,
    expected: float | None,
    **details: Any,
) -> Symptom:
    evidence = {"metric": metric, "value": value, "expected": expected} | details
    evidence = {name: _plain(item) for name, item in evidence.items()}
    workload, job = history.tags.workload, history.tags.job
    return Symptom(kind, history.gpu, workload, float(onset_s), clause, evidence, float(badness), job=job)


def _plain(item: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(item, float):
        return round(float(item), 2) if item == item else None
    return item
