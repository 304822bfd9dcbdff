"""What a page is about: its period, its GPUs, and its steps in time."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from warpwatch_collector.fleet import Fleet
from warpwatch_collector.query import labels, slurm_jobs
from warpwatch_collector.query.reader import Reader
from warpwatch_collector.store.database import at_ms, literal
from warpwatch_collector.store.sample_tables import HOUR, MINUTE, RAW, Level, table_name
from warpwatch_collector.times import Time, at, now, time_range
from warpwatch_proto.catalog import Scope
from warpwatch_proto.limits import MAX_LABELS

_USUAL_RANGE = timedelta(hours=6)
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)


class Period(BaseModel, frozen=True, extra="forbid"):
    since: Time | None = Field(None, description="By default, six hours before `until`.")
    until: Time | None = Field(None, description="By default, now.")

    def edges(self) -> tuple[datetime, datetime]:
        return time_range(self.since, self.until or now(), _USUAL_RANGE)


@dataclass(frozen=True)
class Span:
    """From `start_ms` to before `end_ms`."""

    start_ms: int
    end_ms: int

    @classmethod
    def of(cls, period: Period) -> "Span":
        since_ms, until_ms = (round(edge.timestamp() * 1000) for edge in period.edges())
        return cls(since_ms, max(until_ms, since_ms + 1))

    @property
    def seconds(self) -> float:
        return (self.end_ms - self.start_ms) / 1000

    @property
    def sql(self) -> str:
        return f"t.time >= {at_ms(self.start_ms)} AND t.time < {at_ms(self.end_ms)}"

    def widened(self, level: Level) -> "Span":
        """To the buckets that it touches."""
        size_ms = level.seconds * 1000 or 1
        return Span(self.start_ms // size_ms * size_ms, -(-self.end_ms // size_ms) * size_ms)


@dataclass(frozen=True)
class Axis:
    start_s: int
    step_s: int
    steps: int
    level: Level  # the coarsest whose buckets fit in a step

    @classmethod
    def over(cls, span: Span, points: int, finest: Level = RAW) -> "Axis":
        """About `points` steps at most, none of which is shorter than a bucket of `finest`."""
        least_s = max(span.seconds / points, finest.seconds)
        step_s = next((step for step in _STEPS_S if step >= least_s), 86_400 * math.ceil(least_s / 86_400))
        first = span.start_ms // (step_s * 1000)
        level = next(level for level in (HOUR, MINUTE, RAW) if level.seconds <= step_s)
        return cls(first * step_s, step_s, math.ceil(span.end_ms / (step_s * 1000)) - first, level)

    @property
    def end_s(self) -> int:
        return self.start_s + self.steps * self.step_s

    @property
    def times(self) -> list[datetime]:
        """When each step starts."""
        return [at(s) for s in range(self.start_s, self.end_s, self.step_s)]

    @property
    def span(self) -> Span:
        return Span(self.start_s * 1000, self.end_s * 1000)

    @property
    def step_sql(self) -> str:
        return (
            f"toUInt16(intDiv(toUnixTimestamp64Milli(t.time) - {self.start_s * 1000}, {self.step_s * 1000}))"
        )

    def table_sql(self, scope: Scope) -> str:
        """FINAL can double the cost of reading the finer tables, so only the hour table is read with it.

        Until ClickHouse merges them, a resent sample or an old version of a minute counts twice in the mean
        of its step. An hour has many old versions, which differ widely, so those must be dropped.
        """
        return f"{table_name(scope, self.level)} AS t{' FINAL' if self.level is HOUR else ''}"


@dataclass(frozen=True)
class GpuFilter:
    hosts_sql: str = "true"
    details_sql: str = "true"  # on the GPU's index, model and power mode
    workload: str | None = None

    def sql(self, workload_column: str) -> str:
        named = "" if self.workload is None else f" AND {workload_column} = {literal(self.workload)}"
        return f"{self.hosts_sql} AND {self.details_sql}{named}"

    @property
    def divided_sql(self) -> str:
        """For the rollups that list the workloads of a bucket in an array."""
        named = "" if self.workload is None else f" AND has(t.workload, {literal(self.workload)})"
        return f"{self.hosts_sql} AND {self.details_sql}{named}"


class Selection(Period, frozen=True):
    host: str | None = None
    model: str | None = None
    workload: str | None = None
    label: list[str] = Field([], max_length=MAX_LABELS, description="NAME=VALUE. A host must have them all.")

    def gpus(self, reader: Reader, fleet: Fleet) -> GpuFilter:
        hosts = ["true" if self.host is None else f"t.host = {literal(self.host)}"]
        if self.label:
            hosts.append(labels.having_sql(reader, fleet, self.label))
        model = "true" if self.model is None else f"t.model = {literal(self.model)}"
        if job := slurm_jobs.meant_by(reader, self.workload):
            return GpuFilter(
                " AND ".join(hosts), f"{model} AND {slurm_jobs.gpus_sql(reader, job)}", job.workload
            )
        return GpuFilter(" AND ".join(hosts), model, self.workload)
