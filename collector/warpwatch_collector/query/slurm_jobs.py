"""Finds a Slurm job by its id, in the samples of its processes."""

from datetime import datetime, timedelta

from warpwatch_collector.query.reader import Reader
from warpwatch_collector.store.database import literal
from warpwatch_collector.store.sample_tables import HOUR, MINUTE, table_name
from warpwatch_collector.times import at, now
from warpwatch_proto.api.views import SlurmJob
from warpwatch_proto.catalog import PROCESS
from warpwatch_proto.slurm import job_in

_MAX_WORKLOADS = 20
_HOUR_LAG = timedelta(minutes=15)  # The hours of a large fleet are computed this late.


def find(reader: Reader, id: str) -> list[SlurmJob]:
    """One entry for each of the job's workloads, the latest first."""
    rows = reader.select(f"""
        SELECT workload, any(user) AS user, uniqExact(host) AS hosts, uniqExact(host, uuid) AS gpus,
            toUnixTimestamp(min(time)) AS start_s, toUnixTimestamp64Milli(max(last_time)) / 1000 AS end_s
        FROM ({_rows_sql(id)}) GROUP BY workload ORDER BY end_s DESC LIMIT {_MAX_WORKLOADS}""").to_pylist()
    return [
        SlurmJob(id, start=_first_minute(reader, id, at(row.pop("start_s"))), end=at(row.pop("end_s")), **row)
        for row in rows
    ]


def meant_by(reader: Reader, workload: str | None) -> SlurmJob | None:
    """The job that `slurm/ID` stands for, unless that is its workload's own name."""
    jobs = find(reader, named) if (named := job_in(workload)) else []
    return None if any(job.workload == workload for job in jobs) else next(iter(jobs), None)


def workload_of(reader: Reader, name: str) -> str:
    return job.workload if (job := meant_by(reader, name)) else name


def gpus_sql(reader: Reader, job: SlurmJob) -> str:
    """A condition that holds for the job's GPUs in the job's hours."""
    rows = reader.select(f"SELECT DISTINCT host, gpu FROM ({_rows_sql(job.id)})").to_pylist()
    first, last = job.start.replace(minute=0), job.end + timedelta(minutes=1)
    return f"""(t.host, t.gpu) IN {literal([(row["host"], row["gpu"]) for row in rows])}
        AND t.time BETWEEN {literal(first)} AND {literal(last)}"""


def _first_minute(reader: Reader, id: str, hour: datetime) -> datetime:
    rows = reader.select(f"""
        SELECT toUnixTimestamp(min(time)) AS first_s FROM {table_name(PROCESS, MINUTE)}
        WHERE job = {literal(id)} AND time >= {literal(hour)}
            AND time < {literal(hour + timedelta(hours=1))}""")
    return max(at(rows["first_s"][0].as_py()), hour)


def _rows_sql(id: str) -> str:
    return " UNION ALL ".join(
        f"""SELECT host, gpu, uuid, workload, user, time, last_time FROM {table_name(PROCESS, level)}
        WHERE job = {literal(id)} AND {recent}"""
        for level, recent in ((HOUR, "true"), (MINUTE, f"time >= {literal(now() - _HOUR_LAG)}"))
    )
