"""Incidents, the receivers of their alerts, and waste."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True, slots=True)
class IncidentGpu:
    host: str
    gpu: int
    mig: str = ""


@dataclass(frozen=True)
class RecentChange:
    """Something that changed on an incident's hosts near its onset."""

    what: str  # "image", "command", "power_mode", or a fact of the host, such as "driver"
    before: str
    after: str
    time: datetime  # on the first host
    hosts: int
    summary: str


@dataclass(frozen=True)
class Diagnosis:
    """How far the search for the cause has come."""

    state: str = "waiting"  # then "capturing", and "done", "skipped" or "failed"
    message: str | None = None  # why it waits, was skipped, failed, or compared with nothing
    capture: str | None = None
    baseline: str | None = None  # the capture that it is compared with
    compared_with: str | None = None  # "peer" or "earlier"
    cause: str | None = None  # in words
    problem: str | None = None  # the largest in the capture, as `warpwatch analyze` names it
    advice: str | None = None
    requested: datetime | None = None  # of the latest capture
    attempts: int = 0


@dataclass(frozen=True)
class Fact:
    """A piece of an incident's evidence, in words and units."""

    label: str
    text: str
    time: datetime | None = None  # where the text is a time, so that it can be shown in another zone


@dataclass(frozen=True)
class IncidentNote:
    """What someone wrote on an incident. Of a note from an earlier release, only the text is known."""

    text: str
    by: str | None = None
    time: datetime | None = None
    action: str | None = None  # what it came with: "acknowledge" or "silence"


@dataclass(frozen=True)
class Incident:
    id: str
    kind: str
    state: str  # "open", "resolved" or "merged"
    host: str | None  # None where it is wider than that
    gpu: int | None
    workload: str | None
    start: datetime  # the estimated onset
    detected: datetime
    end: datetime | None
    merged_into: str | None  # the wider incident that it turned out to be part of
    summary: str  # what the detectors saw
    headline: str  # the summary, with the cause once it is known
    evidence: dict[str, Any]  # always `metric`, `value` and `expected`, each of which may be null
    gpus: int
    hosts: int
    members: list[IncidentGpu]  # the worst first; a list or an alert has only the first 20
    peers: list[IncidentGpu]  # healthy GPUs like the first member
    changes: list[RecentChange] = field(default_factory=list)
    diagnosis: Diagnosis | None = None  # None for a kind that a trace cannot explain
    acknowledged: datetime | None = None
    acknowledged_by: str | None = None  # the first who did
    silenced_until: datetime | None = None
    silenced_by: str | None = None
    note: str | None = None  # the text of the last of `notes`
    severity: str = "warning"  # or "critical", by its kind and the number of GPUs that it affects
    workloads: list[str] = field(default_factory=list)  # all that it touches
    namespaces: list[str] = field(default_factory=list)  # of the processes on its GPUs
    labels: dict[str, list[str]] = field(default_factory=dict)  # the values that its hosts have
    slurm_jobs: list[str] = field(default_factory=list)  # the ids of all that it touches
    models: list[str] = field(default_factory=list)  # of its GPUs
    notes: list[IncidentNote] = field(default_factory=list)  # the oldest first
    facts: list[Fact] = field(default_factory=list)  # `evidence`, for people
    is_silenced: bool = False  # now, by the collector's clock
    notice: str | None = None  # in the answer to an acknowledgement or a silence: who had acted already


@dataclass(frozen=True)
class Receiver:
    name: str
    format: str
    kinds: list[str]  # none means all
    waiting: int
    delivered: int
    dropped: int  # because too many were waiting
    last_delivered: datetime | None
    error: str | None  # of the last attempt


@dataclass(frozen=True)
class Trial:
    receiver: str
    error: str | None


@dataclass(frozen=True)
class Hang:
    """A time in which a job hung, as `warpwatch import` found it in a log."""

    start: datetime
    end: datetime
    members: list[IncidentGpu]  # those to blame, and those that waited


@dataclass(frozen=True)
class WasteRow:
    name: str | None  # None for time that has no such name
    gpu_hours: float  # idle and under-used together
    idle_gpu_hours: float
    underused_gpu_hours: float
    observed_gpu_hours: float
    energy_kwh: float | None  # drawn in the wasted hours
    cost: float | None
    hung_gpu_hours: float = 0  # a part of the idle ones
    reserved_gpu_hours: float = 0  # likewise: a workload had the GPU, and no process on it
    hollow_gpu_hours: float = 0  # a part of the under-used ones: busy with few SMs


@dataclass(frozen=True)
class WasteReport:
    by: str  # "workload", "user", "host", "namespace", "job" or "label:NAME"
    since: datetime
    until: datetime
    idle_pct: float  # an hour's mean utilisation under this is idle
    underused_pct: float
    currency: str
    total: WasteRow  # of all rows, whatever the limit
    rows: list[WasteRow]  # the largest first
    pending_hosts: int = 0  # whose history has just arrived, and is not yet counted in full
