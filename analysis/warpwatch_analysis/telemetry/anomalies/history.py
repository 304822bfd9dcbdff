"""How detectors see a fleet. A `History` ends at its `Moment`, so nothing that reads one can look ahead."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from statistics import median
from typing import Any, TypeVar

import numpy as np

from warpwatch_analysis.telemetry.anomalies.fleet import (
    HOURS,
    MINUTES,
    Card,
    Fleet,
    Floats,
    Ints,
    Mask,
    Rollups,
    Tags,
)
from warpwatch_analysis.telemetry.anomalies.series import last_true
from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds

T = TypeVar("T")

HOUR_S = 3600
DAY_S = 24 * HOUR_S
IDLE_PCT = 3  # monitoring and a desktop alone can cause this much utilisation
WORKING_PCT = 20  # a GPU must have reached this for a fall to mean anything
DENSE_INTERVAL_S = 5  # at or under this, one minute's mean is evidence by itself
_DISTURBED_BY_CAPTURES = ("util_pct", "sm_active_pct", "tensor_active_pct", "sm_clock_mhz", "power_w")
_FACTS = (
    "mem_total_mib",
    "power_w_max",
    "power_limit_w",
    "pcie_width",
    "nvlinks_up",
    "nvlink_errors",
)  # no sign of life
_GAUGES = (*_DISTURBED_BY_CAPTURES, "mem_used_mib", "temp_c")
_FRESH_S = 600  # A GPU whose last sample is older than this, and than three intervals, is not judged.


class FleetView:
    """A fleet with its captured windows blanked, and indexes into it."""

    def __init__(self, fleet: Fleet, thresholds: Thresholds) -> None:
        self.fleet = fleet
        self.thresholds = thresholds
        self.rows = {gpu: row for row, gpu in enumerate(fleet.gpus)}
        self.rows_of_host: dict[str, list[int]] = defaultdict(list)
        for row, gpu in enumerate(fleet.gpus):
            self.rows_of_host[gpu.host].append(row)
        self.sampled: Mask = (fleet.minutes.samples > 0) & ~_emptied(fleet)
        self.last_sampled = last_true(self.sampled)
        # Each Slurm job has a code of its own. Only `earlier_runs` compares the jobs of one workload.
        codes = {("", ""): 0}
        self.workload_of_tags = np.array(
            [codes.setdefault((t.workload, t.job), len(codes)) for t in fleet.tags], int
        )
        self._minutes = self._without_captures(fleet.minutes, 60, least_s=0)
        self._hours = self._without_captures(fleet.hours, HOUR_S, least_s=HOUR_S / 10)
        self._no_minutes = np.broadcast_to(np.float32("nan"), fleet.minutes.samples.shape)
        self._no_hours = np.broadcast_to(np.float32("nan"), fleet.hours.samples.shape)

    def __getitem__(self, metric: str) -> Floats:
        return self._minutes.get(metric, self._no_minutes)

    def __contains__(self, metric: str) -> bool:
        return metric in self._minutes

    @cached_property
    def tags_of_workload(self) -> dict[str, list[int]]:
        """The codes of the tags that have a Slurm job, by its workload."""
        codes = defaultdict(list)
        for code, tags in enumerate(self.fleet.tags):
            if tags.job:
                codes[tags.workload].append(code)
        return dict(codes)

    def hourly(self, metric: str) -> Floats:
        return self._hours.get(metric, self._no_hours)

    def first_of_every(self, minutes: int) -> Mask:
        """Each GPU's first sampled minute in each such period, for checks that need not run more often."""
        first = self.fleet.minutes.start_s // 60
        period = (first + np.arange(self.sampled.shape[1])) // minutes
        result = self.sampled.copy()
        result[:, 1:] &= (first + self.last_sampled[:, :-1]) // minutes != period[1:]
        return result

    def _without_captures(self, rollups: Rollups, bucket_s: int, least_s: float) -> dict[str, Floats]:
        values = dict(rollups.values)
        blank = np.zeros(rollups.samples.shape, bool)
        for host, start_s, end_s in self.fleet.captured:
            if end_s - start_s >= least_s and end_s >= rollups.start_s:
                first, last = (int((time_s - rollups.start_s) // bucket_s) for time_s in (start_s, end_s))
                blank[self.rows_of_host.get(host, []), max(first, 0) : last + 1] = True
        if blank.any():
            for metric in values.keys() & _DISTURBED_BY_CAPTURES:
                values[metric] = np.where(blank, np.float32("nan"), values[metric])
        return values


def _emptied(fleet: Fleet) -> Mask:
    """The minutes whose samples have no values, of GPUs whose samples had values before."""
    minutes, hours = fleet.minutes, fleet.hours
    empty: Mask = minutes.samples > 0
    for metric, values in minutes.values.items():
        if metric not in _FACTS:
            empty &= np.isnan(values) if metric in _GAUGES else ~(values > 0)
        if not empty.any():
            return empty
    had_values = np.logical_or.accumulate((minutes.samples > 0) & ~empty, axis=1)
    earlier = max(math.ceil((minutes.start_s - hours.start_s) / HOUR_S), 0)
    for values in hours.values.values():
        had_values |= (values[:, :earlier] >= 0).any(axis=1, keepdims=True)
    return empty & had_values


class Moment:
    """The fleet as it was known at one time."""

    def __init__(self, view: FleetView, now_s: float) -> None:
        self.view = view
        self.fleet = fleet = view.fleet
        self.thresholds = view.thresholds
        self.now_s = now_s
        end = min(math.ceil((now_s - fleet.minutes.start_s) / 60), fleet.minutes.samples.shape[1])
        self.minutes = slice(max(end - MINUTES, 0), end)
        end = min(max(int((now_s - fleet.hours.start_s) // HOUR_S), 0), fleet.hours.samples.shape[1])
        self.hours = slice(max(end - HOURS, 0), end)
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Computes once what many GPUs need."""
        if key not in self._shared:
            self._shared[key] = compute()
        result: T = self._shared[key]
        return result

    def clear_cache(self) -> None:
        """Cached values refer back to the moment, which would keep its arrays until a garbage collection."""
        self._shared.clear()

    def history(self, row: int) -> "History":
        return self.shared(row, lambda: History(self, row))

    @cached_property
    def tags(self) -> Ints:
        """Each GPU's latest tags, or -1 if it has no recent sample."""
        last = self.view.last_sampled[:, self.minutes.stop - 1]
        return np.where(last >= self.minutes.start, self.fleet.minutes.tags[np.arange(len(last)), last], -1)

    @cached_property
    def hour_starts_s(self) -> Floats:
        return self.fleet.hours.start_s + float(HOUR_S) * np.arange(self.hours.start, self.hours.stop)

    def running(self, workload: int) -> Ints:
        """The rows whose latest sample has this workload's code."""
        return np.flatnonzero((self.tags >= 0) & (self.view.workload_of_tags[self.tags] == workload))


class History:
    """One GPU's past. Indexing it by a metric gives the values of the minutes that have samples."""

    def __init__(self, moment: Moment, row: int) -> None:
        self.moment = moment
        self.view = moment.view
        self.thresholds = moment.thresholds
        self.row = row
        self.gpu = moment.fleet.gpus[row]
        self.columns = self.view.sampled[row, moment.minutes].nonzero()[0] + moment.minutes.start
        self.cards: list[Card] = [
            card for card in moment.fleet.cards.get(self.gpu, ()) if card.since_s < moment.now_s
        ]
        if len(self.cards) > 1:  # What another card did under this index says nothing about this one.
            first = (self.cards[-1].since_s - moment.fleet.minutes.start_s) // 60
            self.columns = self.columns[self.columns >= first]

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, metric: str) -> Floats:
        values: Floats = self.view[metric][self.row]
        return values[self.columns]

    @cached_property
    def samples(self) -> Ints:
        return np.take(self.moment.fleet.minutes.samples[self.row], self.columns)

    @cached_property
    def times_s(self) -> Floats:
        """Of each minute's last sample."""
        minutes = self.moment.fleet.minutes
        starts = minutes.start_s + 60.0 * self.columns
        offsets = minutes.last_offset_s
        return starts if offsets is None else starts + offsets[self.row][self.columns]

    def start_s(self, index: int) -> float:
        """When the samples of that minute began."""
        time_s = float(self.times_s[index])
        return time_s if self.samples[index] == 1 else time_s - time_s % 60

    @cached_property
    def interval_s(self) -> float:
        """The usual time between its recent samples."""
        if len(self) < 3:
            return 60 / int(self.samples.max(initial=1))
        times_s, counts = self.times_s[-10:].tolist(), self.samples[-10:].tolist()
        return float(median((times_s[i] - times_s[i - 1]) / counts[i] for i in range(1, len(counts))))

    @property
    def dense(self) -> bool:
        return self.interval_s <= DENSE_INTERVAL_S

    @property
    def fresh(self) -> bool:
        age_s = self.moment.now_s - float(self.times_s[-1]) if len(self) else math.inf
        return age_s <= _FRESH_S or (len(self) > 0 and age_s <= 3 * self.interval_s)

    def count(self, minutes: float, least: int = 3) -> int:
        """How many values span that time."""
        return max(round(minutes * 60 / max(self.interval_s, 60)), least)

    @cached_property
    def tag_codes(self) -> Ints:
        return np.take(self.moment.fleet.minutes.tags[self.row], self.columns)

    @property
    def tags(self) -> Tags:
        return self.moment.fleet.tags[self.tag_codes[-1]] if len(self) else Tags()

    @cached_property
    def workload(self) -> int:
        """The code of its latest workload; 0 is none."""
        return int(self.view.workload_of_tags[self.tag_codes[-1]]) if len(self) else 0

    @cached_property
    def same_workload(self) -> Mask:
        result: Mask = self.view.workload_of_tags[self.tag_codes] == self.workload
        return result

    def hourly(self, metric: str) -> Floats:
        """Every whole hour, with NaN for those in which it ran another workload."""
        return np.where(self._same_hours, self.view.hourly(metric)[self.row, self.moment.hours], np.nan)

    @cached_property
    def _same_hours(self) -> Mask:
        tags = self.moment.fleet.hours.tags[self.row, self.moment.hours]
        result: Mask = self.view.workload_of_tags.take(tags) == self.workload
        return result & (self.hour_starts_s >= self.cards[-1].since_s) if len(self.cards) > 1 else result

    @property
    def hour_starts_s(self) -> Floats:
        return self.moment.hour_starts_s
