"""What the detectors read, held in memory. Each refresh fetches only the buckets that have changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from warpwatch_analysis.telemetry.anomalies.fleet import (
    HOUR_METRICS,
    HOURS,
    MINUTE_METRICS,
    MINUTES,
    Aggregate,
    Fleet,
    GpuId,
    Tags,
    Xid,
    source_of,
)
from warpwatch_collector.control.incidents.cards import Cards
from warpwatch_collector.control.incidents.gpu_jobs import GpuJobs
from warpwatch_collector.control.incidents.grid import LAST_OFFSET, MOST_SAMPLES, BucketArrays
from warpwatch_collector.store.database import Database, at_ms, literal
from warpwatch_collector.store.sample_tables import EVENTS, HOUR, MINUTE, RAW, Level, table_name
from warpwatch_proto.catalog import GPU, Rollup

_HOSTS_PER_FETCH = 64  # This bounds the memory of the first fetch.
# The detectors ignore these metrics at 0. Fetching 0 as unknown saves their arrays on a healthy fleet.
_NOTHING_AT_ZERO = (
    *("xid", "remap_failed", "remap_pending", "reset_required", "gpu_lost"),
    *("dec_util_pct", "enc_util_pct", "dla_util_pct", "vic_util_pct"),
)


@dataclass
class _Layer:
    level: Level
    grid: BucketArrays
    columns: Mapping[str, str]  # name to SQL
    jobs: GpuJobs
    rolled_up_ms: int = 0  # The arrays hold every row that was received before this time.


class Window:
    _minutes: _Layer
    _hours: _Layer
    _xids: dict[GpuId, list[Xid]]
    _xids_revision: int

    def __init__(self, database: Database, rolled_up_ms: Callable[[Level], int]) -> None:
        self._database, self._rolled_up_ms = database, rolled_up_ms
        self._revision = 0
        self._clear()

    def refresh(self, now_s: float, hosts: Collection[str]) -> Fleet:
        """The rollups of these hosts, valid until the next call. A call that fails can be repeated."""
        minute_stop, hour_stop = math.floor(now_s / 60) + 1, math.floor(now_s / 3600)
        if minute_stop < self._minutes.grid.stop:  # The clock has been set back.
            self._clear()
        if hour_stop != self._hours.grid.stop or self._hosts.difference(hosts):
            self._hosts.intersection_update(hosts)
            self._drop_unused()
        self._catch_up(self._minutes, minute_stop)
        self._catch_up(self._hours, hour_stop)
        new = sorted(set(hosts) - self._hosts)
        for some in (new[i : i + _HOSTS_PER_FETCH] for i in range(0, len(new), _HOSTS_PER_FETCH)):
            for layer in (self._minutes, self._hours):
                self._take(layer, self._fetch(layer, f"host IN {literal(some)}"))
            self._hosts.update(some)
        minutes, hours = self._minutes.grid.rollups(), self._hours.grid.rollups()
        if self._xids_revision != self._revision:
            self._xids, self._xids_revision = self._fetch_xids(), self._revision
        return Fleet(
            list(self._rows),
            list(self._tags),
            minutes,
            hours,
            xids=self._xids,
            cards=self._cards.by_gpu(),
            revision=self._revision,
        )

    def _fetch_xids(self) -> dict[GpuId, list[Xid]]:
        """An agent sends every Xid as an event, and one in each sample. An imported file has only samples."""
        grid = self._minutes.grid
        if (highest := grid.rollups().values.get("xid")) is None:
            return {}
        gpus = list(self._rows)
        hosts = sorted({gpus[row].host for row in np.flatnonzero((highest > 0).any(axis=1))})
        recent = f"host IN {literal(hosts)} AND time >= {at_ms(grid.first * 60_000)}"
        rows = self._database.select(f"""
            SELECT host, gpu, code, toUnixTimestamp64Milli(min(time)) / 1000 AS time_s FROM (
                SELECT host, gpu, code, time FROM {EVENTS.name} WHERE {recent} AND kind = 'xid' AND code > 0
                UNION ALL
                SELECT host, toInt64(gpu), xid, time FROM {table_name(GPU, RAW)} WHERE {recent} AND xid > 0)
            GROUP BY host, gpu, code, toStartOfMinute(time) ORDER BY time_s, code""")
        xids = defaultdict(list)
        for row in rows.to_pylist():
            xids[GpuId(row["host"], row["gpu"])].append(Xid(row["time_s"], row["code"]))
        return dict(xids)

    def _clear(self) -> None:
        self._revision += 1
        self._hosts: set[str] = set()
        self._rows: dict[GpuId, int] = {}
        self._tags = {Tags(): 0}
        self._cards = Cards()
        self._xids, self._xids_revision = {}, 0
        offset = {LAST_OFFSET: "(toUnixTimestamp64Milli(last_time) - toUnixTimestamp64Milli(time)) / 1000"}
        self._minutes = _Layer(
            MINUTE, BucketArrays(60, MINUTES), _columns(MINUTE_METRICS) | offset, GpuJobs(MINUTE)
        )
        self._hours = _Layer(HOUR, BucketArrays(3600, HOURS), _columns(HOUR_METRICS), GpuJobs(HOUR))

    def _catch_up(self, layer: _Layer, stop: int) -> None:
        grid, rolled_up_ms = layer.grid, self._rolled_up_ms(layer.level)
        before = grid.stop
        grid.slide(stop)
        try:
            for condition in _missing_conditions(layer, before, rolled_up_ms) if self._hosts else ():
                groups = self._fetch(layer, condition)
                wanted = [host in self._hosts for host in groups["host"].to_pylist()]
                self._take(layer, groups if all(wanted) else groups.filter(pa.array(wanted)))
        except BaseException:
            self._clear()  # The arrays have moved past buckets that were never fetched.
            raise
        layer.rolled_up_ms = rolled_up_ms

    def _fetch(self, layer: _Layer, condition: str) -> pa.Table:
        """Fetch a row for each GPU and set of tags, with lists of values, so that each text is sent once.

        The query has no FINAL, which would merge far more than these rows. `BucketArrays.put` picks the
        version.
        """
        grid, bucket_ms = layer.grid, layer.grid.bucket_s * 1000
        values = (
            f"groupArray(toFloat32(ifNull({sql}, nan))) AS {name}_list" for name, sql in layer.columns.items()
        )
        held = f"time >= {at_ms(grid.first * bucket_ms)} AND time < {at_ms(grid.stop * bucket_ms)}"
        layer.jobs.fetch(self._database, f"{held} AND {condition}")
        return self._database.select(f"""
            SELECT host, gpu, mig, model, workload, power_mode, uuid,
                toUnixTimestamp(min({"time" if layer.level is MINUTE else "last_time"})) AS first_s,
                toUnixTimestamp(max(last_time)) AS last_s,
                groupArray(toInt32(intDiv(toUnixTimestamp64Milli(time), {bucket_ms}))) AS bucket_list,
                groupArray(toInt16(least(samples, {MOST_SAMPLES}))) AS samples_list, {", ".join(values)}
            FROM {table_name(GPU, layer.level)}
            WHERE {held} AND {condition}
            GROUP BY host, gpu, mig, model, workload, power_mode, uuid
            SETTINGS max_threads = 1""")

    def _take(self, layer: _Layer, groups: pa.Table) -> None:
        if not groups.num_rows:
            return
        gpus, tags = (
            list(zip(*(groups[name].to_pylist() for name in names), strict=True))
            for names in (GpuId._fields, ("model", "workload", "power_mode"))
        )
        ids = list(map(GpuId._make, gpus))
        for seen in zip(ids, *(groups[n].to_pylist() for n in ("uuid", "first_s", "last_s")), strict=True):
            self._cards.note(*seen)
        rows = [self._rows.setdefault(gpu, len(self._rows)) for gpu in ids]
        for grid in (self._minutes.grid, self._hours.grid):
            grid.grow(len(self._rows))
        lists = {
            name: groups[f"{name}_list"].combine_chunks() for name in ("bucket", "samples", *layer.columns)
        }
        lengths = lists["bucket"].value_lengths().to_numpy()
        values = {name: column.flatten().to_numpy() for name, column in lists.items()}
        buckets, samples = values.pop("bucket"), values.pop("samples")
        codes = np.repeat([self._code(Tags(*each)) for each in tags], lengths)
        places = zip(*(groups[name].to_pylist() for name in ("host", "uuid", "workload")), strict=True)
        for place, each, length, stop in zip(places, tags, lengths, lengths.cumsum(), strict=True):
            if jobs := layer.jobs.during(place, buckets[stop - length : stop]):
                by_job = {job: self._code(Tags(*each)._replace(job=job)) for job in set(jobs)}
                codes[stop - length : stop] = [by_job[job] for job in jobs]
        if layer.grid.put(np.repeat(rows, lengths), buckets, samples, codes, values):
            self._revision += 1

    def _code(self, tags: Tags) -> int:
        return self._tags.setdefault(tags, len(self._tags))

    def _drop_unused(self) -> None:
        """Drop the GPUs that have left, and the tags that no bucket uses any more."""
        self._revision += 1
        grids = self._minutes.grid, self._hours.grid
        kept = np.array([gpu.host in self._hosts for gpu in self._rows], bool)
        kept &= grids[0]["samples"].any(axis=1) | grids[1]["samples"].any(axis=1)
        gpus = [gpu for gpu, keep in zip(self._rows, kept, strict=True) if keep]
        self._rows = {gpu: row for row, gpu in enumerate(gpus)}
        self._cards.keep(self._rows)
        for layer in (self._minutes, self._hours):
            layer.jobs.forget_before(layer.grid.first)
        used = np.arange(len(self._tags)) == 0
        for grid in grids:
            grid.keep(kept)
            used[grid["tags"]] = True
        if not used.all():
            for grid in grids:
                grid["tags"][:] = (np.cumsum(used, dtype=np.int32) - 1)[grid["tags"]]
            tags = [each for each, keep in zip(self._tags, used, strict=True) if keep]
            self._tags = {each: code for code, each in enumerate(tags)}


def _missing_conditions(layer: _Layer, before: int, rolled_up_ms: int) -> Iterator[str]:
    """SQL conditions for the rows that the arrays lack. They are separate so that each can use an index."""
    if rolled_up_ms != layer.rolled_up_ms or layer.grid.stop > before:
        yield f"received >= {at_ms(layer.rolled_up_ms)}"
    if layer.grid.stop > before:  # These rows were rolled up before their bucket entered the window.
        start = at_ms(before * layer.grid.bucket_s * 1000)
        yield f"received < {at_ms(layer.rolled_up_ms)} AND time >= {start}"


def _columns(metrics: Mapping[str, Aggregate]) -> dict[str, str]:
    columns = {}
    for name, aggregate in metrics.items():
        metric = GPU.by_name[source_of(name)]
        if metric.rollup is not Rollup.MEAN:
            stored = name
        else:
            stored = f"{name}_sum / {name}_count" if aggregate == "mean" else f"{metric.name}_{aggregate}"
        columns[name] = f"{f'nullIf({stored}, 0)' if name in _NOTHING_AT_ZERO else stored} / {metric.scale}"
    return columns
