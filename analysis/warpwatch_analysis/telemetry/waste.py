"""Wasted GPU-hours in a file, by host and workload. The collector follows the same rules, in SQL.

A hung job's time is idle, whatever utilisation it shows, and so is the time in which a workload has a GPU and
no process on it. The rest of each hour of each GPU and workload is judged by its means, so that the pauses
within a busy hour are not waste. Samples without utilisation do not count.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly
from warpwatch_analysis.telemetry.anomalies.fleet import Floats, Ints, Mask
from warpwatch_analysis.telemetry.anomalies.rollups import RolledUp
from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_analysis.telemetry.coverage import HOUR_MS, MINUTE_MS, sample_hours
from warpwatch_analysis.telemetry.detectors import hollow_busy, hung
from warpwatch_proto import slurm

NO_PROCESS_MIB = 64  # A CUDA context alone takes more memory than this.
# What a workload's name says, in the forms that the agent and the readers of logs give it.
NAME_PATTERNS = {"job": "^slurm/([^/]+)$", "namespace": "^([^/]+)/"}


@dataclass(frozen=True)
class Waste:
    host: str
    workload: str | None
    gpu_hours: float  # idle and under-used together
    idle_gpu_hours: float
    underused_gpu_hours: float
    observed_gpu_hours: float
    energy_kwh: float | None  # drawn in the wasted hours
    hung_gpu_hours: float  # a part of the idle ones
    reserved_gpu_hours: float  # likewise
    hollow_gpu_hours: float  # a part of the under-used ones


def named_by(workload: str | None, part: str) -> str | None:
    """The "job" or the "namespace" that a workload's name gives."""
    found = re.search(NAME_PATTERNS[part], workload or "")
    return found[1] if found and found[0] != slurm.PREFIX else None


def waste(file: RolledUp, thresholds: Thresholds, anomalies: Iterable[Anomaly] = ()) -> list[Waste]:
    """An entry for each host and workload, even if it wasted nothing."""
    if "util_pct" not in file.metrics:
        return []
    util, active, memory, power_w = (
        file.metrics.get(name, np.full(len(file.row), np.nan))
        for name in ("util_pct", "sm_active_pct", "mem_used_mib", "power_w")
    )
    whole_gpu = np.array([not gpu.mig for gpu in file.gpus])[file.row]
    sampled = sample_hours(file.row, file.time_ms) * whole_gpu
    hosts, host_of_row = np.unique([gpu.host for gpu in file.gpus], return_inverse=True)
    workloads, workload_of_tags = np.unique([tags.workload for tags in file.tags], return_inverse=True)
    workload = workload_of_tags[file.tag_codes]

    stuck = _is_hung(file, anomalies)
    reserved = ~stuck & (workloads != "")[workload] & (util == 0) & (memory < NO_PROCESS_MIB)
    apart = stuck | reserved
    gpu_hour = np.cumsum(np.r_[0, (np.diff(file.time_ms // HOUR_MS) != 0) | (np.diff(file.row) != 0)])
    bucket = np.unique((gpu_hour * len(workloads) + workload) * 2 + apart, return_inverse=True)[1]
    level = np.where(apart, 0, _means(bucket, util))
    idle = level < thresholds.waste_idle_pct
    hollow = ~idle & (level >= thresholds.hollow_util_pct) & (hollow_busy.KIND not in thresholds.disabled)
    hollow &= _means(bucket, active) <= thresholds.hollow_ratio * level
    wasted = hollow | (level < thresholds.waste_underused_pct)
    metered = wasted & ~np.isnan(power_w)

    pairs, pair = np.unique(host_of_row[file.row] * len(workloads) + workload, return_inverse=True)
    hours = sampled * ~np.isnan(util)
    parts = {"": wasted, "idle_": idle, "underused_": wasted & ~idle, "observed_": np.ones_like(idle)}
    parts |= {"hung_": stuck, "reserved_": reserved, "hollow_": hollow}
    totals = {f"{name}gpu_hours": np.bincount(pair, hours * part).round(4) for name, part in parts.items()}
    energy_kwh = np.bincount(pair, np.where(metered, power_w, 0) * sampled) / 1000
    known = np.bincount(pair, metered) > 0
    return [
        Waste(
            str(hosts[code // len(workloads)]),
            str(workloads[code % len(workloads)]) or None,
            energy_kwh=round(float(energy_kwh[i]), 4) if known[i] else None,
            **{name: float(column[i]) for name, column in totals.items()},
        )
        for i, code in enumerate(pairs)
    ]


def _means(bucket: Ints, values: Floats) -> Floats:
    """For each sample, the mean of the known values in its bucket."""
    counts = np.bincount(bucket, ~np.isnan(values))
    means: Floats = np.bincount(bucket, np.nan_to_num(values)) / np.where(counts, counts, np.nan)
    return means[bucket]


def _is_hung(file: RolledUp, anomalies: Iterable[Anomaly]) -> Mask:
    """It goes by whole minutes, as the collector's rollups do."""
    stuck, rows = np.zeros(len(file.row), bool), {gpu: row for row, gpu in enumerate(file.gpus)}
    for anomaly in filter(None, map(hung.hang_of, anomalies)):
        stop = anomaly.end_s // 60 if anomaly.end_s else np.inf
        for gpu in rows.keys() & {*anomaly.members, *anomaly.held_back}:
            own = slice(*np.searchsorted(file.row, (rows[gpu], rows[gpu] + 1)))
            minute = file.time_ms[own] // MINUTE_MS
            stuck[own] |= (minute >= anomaly.start_s // 60) & (minute < stop)
    return stuck
