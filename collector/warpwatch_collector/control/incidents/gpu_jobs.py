"""Which Slurm job a GPU ran at each time. Only the samples of its processes name the job."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from warpwatch_collector.store.database import Database
from warpwatch_collector.store.sample_tables import Level, table_name
from warpwatch_proto.catalog import PROCESS

Place = tuple[str, str, str]  # a host, a GPU's or an instance's UUID, and a workload


class GpuJobs:
    def __init__(self, level: Level) -> None:
        self._level = level
        self._spans: dict[Place, dict[str, tuple[int, int]]] = defaultdict(dict)  # first and last bucket

    def fetch(self, database: Database, condition: str) -> None:
        bucket = f"intDiv(toUnixTimestamp(time), {self._level.seconds})"
        rows = database.select(f"""
            SELECT host, uuid, workload, job, min({bucket}) AS first, max({bucket}) AS last
            FROM {table_name(PROCESS, self._level)} WHERE job != '' AND {condition}
            GROUP BY host, uuid, workload, job ORDER BY min(last_time) SETTINGS max_threads = 1""")
        for host, uuid, workload, job, first, last in zip(*rows.to_pydict().values(), strict=True):
            spans = self._spans[host, uuid, workload]
            known = spans.get(job, (first, last))
            spans[job] = min(first, known[0]), max(last, known[1])

    def during(self, place: Place, buckets: NDArray[np.integer]) -> list[str] | None:
        """The job of each bucket. None if the workload is no job's.

        Processes are sampled less often than GPUs, so a bucket that lacks them takes the nearest job. Of two
        jobs in one bucket, the later one counts, as it does for the bucket's workload.
        """
        if not (spans := self._spans.get(place)):
            return None
        jobs = sorted(spans, key=lambda job: spans[job][0])[::-1]
        if len(jobs) == 1:
            return jobs * len(buckets)
        firsts, lasts = np.array([spans[job] for job in jobs]).T[:, :, None]
        return [jobs[i] for i in np.maximum(firsts - buckets, buckets - lasts).clip(0).argmin(axis=0)]

    def forget_before(self, bucket: int) -> None:
        for place, spans in list(self._spans.items()):
            self._spans[place] = {job: span for job, span in spans.items() if span[1] >= bucket}
            if not self._spans[place]:
                del self._spans[place]
