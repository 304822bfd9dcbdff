"""Samples as the dashboard's charts and tables get them."""

from dataclasses import dataclass
from datetime import datetime

Values = list[float | None]  # one for each of a chart's `times`; None where nothing is known
Lines = dict[str, Values]  # by metric, without those of which nothing is known


@dataclass(frozen=True)
class HeatRow:
    gpus: int  # above 1 it is a band, and has no host or GPU
    host: str | None
    gpu: int | None
    values: Values


@dataclass(frozen=True)
class HeatGroup:
    name: str | None  # None for GPUs that have no such thing, and for the rest
    groups: int  # above 1 it holds the rest: all the groups that there was no room for
    gpus: int
    mean: float | None
    rows: list[HeatRow]


@dataclass(frozen=True)
class HeatMap:
    metric: str
    unit: str
    step_s: int
    times: list[datetime]
    gpus: int
    hosts: int
    groups: list[HeatGroup]
    util_pct: Values  # the mean over all GPUs
    sm_active_pct: Values  # over those that report it
    sm_gpus: int
    mean_util_pct: float | None = None  # over all GPUs, and exactly the period
    mean_sm_active_pct: float | None = None


@dataclass(frozen=True)
class GpuLines:
    gpu: int
    metrics: Lines


@dataclass(frozen=True)
class PeerBand:
    """Other GPUs of the same model, workload and power mode: their 10th, 50th and 90th percentiles."""

    gpus: int
    model: str
    workload: str
    low: Lines
    median: Lines
    high: Lines


@dataclass(frozen=True)
class HostCharts:
    step_s: int
    times: list[datetime]
    gpus: list[GpuLines]
    host: Lines
    rails_w: Lines
    peers: PeerBand | None  # None where there are none, or the GPUs shown are not alike


@dataclass(frozen=True)
class Mark:
    kind: str  # "incident", "capture", "throttling", or that of an event, such as "xid"
    start: datetime
    end: datetime | None  # None while it lasts
    gpu: int | None
    text: str
    id: str | None = None  # of the incident or the capture


@dataclass(frozen=True)
class Means:
    """Of one GPU, over the period."""

    util_pct: float | None
    sm_active_pct: float | None
    mem_used_mib: float | None
    power_w: float | None
    temp_c: float | None
    sm_clock_mhz: float | None


@dataclass(frozen=True)
class WorkloadSummary(Means):
    workload: str
    gpus: int
    hosts: int
    models: list[str]


@dataclass(frozen=True)
class Replica(Means):
    host: str
    gpu: int
    model: str | None


@dataclass(frozen=True)
class Facets:
    models: list[str]
    workloads: list[str]
    labels: dict[str, list[str]]
    agents: int
    agents_online: int


@dataclass(frozen=True)
class SlurmJob:
    id: str
    workload: str
    user: str
    hosts: int
    gpus: int
    start: datetime  # to the minute while minutes are kept, and then to the hour
    end: datetime  # when it was last seen on a GPU


@dataclass(frozen=True)
class Coverage:
    """Whether a period has samples. Without any, `nearest_*` give up to a week of the nearest ones."""

    sampled: bool
    pending_hosts: int  # whose samples of the period are stored, but not yet in the charts and figures
    nearest_since: datetime | None = None
    nearest_until: datetime | None = None


@dataclass(frozen=True)
class Agent:
    name: str
    online: bool
    revoked: bool
    last_seen: datetime | None
    version: str | None
    labels: dict[str, str]
    facts: dict[str, str]
    problems: list[str]
    clock_offset_s: float | None
    spooled_samples: int
    lost_samples: int
    replaying: bool
    stopped: bool = False
