"""What a Slurm job's earlier runs say is normal for it. They may have run on any GPUs of its model."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from warpwatch_analysis.telemetry.anomalies.fleet import Floats, Mask, Rollups
from warpwatch_analysis.telemetry.anomalies.history import HOUR_S, History, Moment
from warpwatch_analysis.telemetry.anomalies.series import median

_LEAST_WORK_S = 1200  # A shorter run was a trial, or failed as it started.


class Run(NamedTuple):
    job: str
    start_s: float
    end_s: float
    util_pct: float  # NaN if too little of it is known
    starting_s: float  # how long it took to get up to speed


def earlier_runs(history: History) -> list[Run]:
    """The finished runs of its workload. A name that two jobs have had at once is a sweep's, and has none."""
    if not history.tags.job:
        return []
    moment, own = history.moment, history.tags
    runs = moment.shared(("runs", own._replace(job="")), lambda: _runs(history))
    if any(later.start_s < one.end_s for one, later in pairwise(runs)):
        return []
    return [run for run in runs[:-1] if run.util_pct >= 0] if runs and runs[-1].job == own.job else []


def _runs(history: History) -> list[Run]:
    moment, own = history.moment, history.tags
    codes = moment.view.tags_of_workload[own.workload]
    alike = (code for code in codes if moment.fleet.tags[code]._replace(job=own.job) == own)
    return sorted(filter(None, (_run(moment, code) for code in alike)), key=lambda run: run.start_s)


def _run(moment: Moment, code: int) -> Run | None:
    """By its minutes, and by its hours where those reach further back."""
    view, fleet = moment.view, moment.fleet
    rows = moment.shared(("rows of tags",), lambda: _rows_of_tags(moment)).get(code, [])
    minutes_s, by_minute = _levels(fleet.minutes, view["util_pct"], rows, moment.minutes, code, 60)
    hours_s, by_hour = _levels(fleet.hours, view.hourly("util_pct"), rows, moment.hours, code, HOUR_S)
    # An hour has the tags of its end, so the job ran when each of these ended, and through all but the first.
    old = hours_s + HOUR_S <= (minutes_s[0] if len(minutes_s) else np.inf)
    ends_s = np.r_[hours_s[old] + HOUR_S, minutes_s + 60]
    if not len(ends_s):
        return None
    levels = np.r_[np.repeat(by_hour[old][1:], 60), by_minute[1:]]
    util_pct = median(levels) if 60 * len(levels) >= _LEAST_WORK_S else np.nan
    starting_s = 60.0 * int(np.argmax(levels >= util_pct / 2)) if len(levels) else 0
    return Run(fleet.tags[code].job, float(ends_s[0]), float(ends_s[-1]), util_pct, starting_s)


def _rows_of_tags(moment: Moment) -> dict[int, list[int]]:
    """One pass over the fleet, after which a run costs only as much as it has GPUs."""
    fleet, found = moment.fleet, set()
    for rollups, buckets in ((fleet.minutes, moment.minutes), (fleet.hours, moment.hours)):
        tags = np.where(rollups.samples[:, buckets] > 0, rollups.tags[:, buckets], -1)
        rows, columns = np.diff(tags, prepend=-1).nonzero()
        found |= set(zip(tags[rows, columns].tolist(), rows.tolist(), strict=True))
    by_code: dict[int, list[int]] = {}
    for code, row in sorted(found):
        by_code.setdefault(code, []).append(row)
    return by_code


def _levels(
    rollups: Rollups, util: Floats, rows: list[int], buckets: slice, code: int, bucket_s: int
) -> tuple[Floats, Floats]:
    """The starts of the buckets in which the job ran, and its GPUs' mean utilisation in each."""
    ran: Mask = (rollups.tags[rows, buckets] == code) & (rollups.samples[rows, buckets] > 0)
    values = np.where(ran, util[rows, buckets], np.nan)
    counts, columns = (values >= 0).sum(axis=0), np.flatnonzero(ran.any(axis=0))
    means = np.nansum(values, axis=0) / np.where(counts, counts, np.nan)
    return rollups.start_s + float(bucket_s) * (buckets.start + columns), means[columns]
