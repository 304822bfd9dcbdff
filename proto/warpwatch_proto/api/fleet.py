"""Hosts, tokens, the results of SQL, and the collector itself."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the one in `typing`.

Metrics = dict[str, int | float | None]


@dataclass(frozen=True)
class Gpu:
    gpu: int
    uuid: str | None
    mig: str | None
    model: str | None
    workload: str | None
    power_mode: str | None
    time: datetime
    metrics: Metrics


@dataclass(frozen=True)
class Process:
    pid: int
    gpu: int
    uuid: str | None
    name: str | None
    workload: str | None
    user: str | None
    container: str | None
    image: str | None
    pod: str | None
    namespace: str | None
    job: str | None
    unit: str | None
    time: datetime
    metrics: Metrics


@dataclass(frozen=True)
class Host:
    name: str
    online: bool
    revoked: bool
    replaying: bool
    last_seen: datetime | None
    version: str | None
    labels: dict[str, str]
    facts: dict[str, str]
    problems: list[str]
    clock_offset_s: float | None
    spooled_samples: int
    lost_samples: int
    metrics: Metrics
    rails_w: Metrics
    gpus: list[Gpu]
    mig_instances: list[Gpu]
    processes: list[Process]
    stopped: bool = False  # its agent was told to stop, as at a clean shutdown


@dataclass(frozen=True)
class Token:
    id: str
    role: str  # agent, viewer, operator or admin
    name: str  # who or what it is for, as audit logs show it
    created: datetime
    expires: datetime | None = None
    revoked: bool = False
    secret: str | None = field(default=None, repr=False)  # only when it has just been made


class RetentionDays(TypedDict):
    raw_days: int
    minute_days: int
    hour_days: int


@dataclass(frozen=True)
class Info:
    version: str
    demo: bool
    grpc: str
    retention: RetentionDays
    caller: Token
    problem: str | None  # why samples cannot be stored
    warnings: list[str] = field(default_factory=list)  # stalled jobs, damage, and a clock that has jumped


@dataclass(frozen=True)
class Metric:
    scope: str
    name: str
    unit: str
    help: str


@dataclass(frozen=True)
class Rows:
    """A result whose cells are all JSON values. Times are ISO 8601, in UTC."""

    columns: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class InstallCommand:
    command: str = field(repr=False)  # it holds a join token
    expires: datetime | None
    warnings: list[str]
    token_name: str | None = None  # as the list of tokens shows it
