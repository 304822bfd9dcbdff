"""Memory whose floor keeps climbing, and when it will run out.

The floor is the least use in each of six blocks of time, which hides a saw-tooth. It must rise from each
block to the next, without one step making most of the rise (a bigger job) and without levelling off (a
cache that fills). The further off the end, the longer the blocks must be. Half an hour could be one
tooth of a saw, so it counts only if the end is an hour away at most and memory has not been so high before.
"""

from collections.abc import Iterator
from datetime import datetime, timezone

import numpy as np

from warpwatch_analysis.telemetry.anomalies.fleet import Floats, Mask
from warpwatch_analysis.telemetry.anomalies.history import HOUR_S, IDLE_PCT, FleetView, History
from warpwatch_analysis.telemetry.anomalies.series import (
    carried,
    delayed,
    mean,
    quantile,
    trailing_mean,
    trailing_sum,
)
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import Detector, Symptom, symptom
from warpwatch_analysis.telemetry.evidence import memory_size
from warpwatch_runtime.duration import duration

KIND: Kind = "memory_leak"
_BLOCKS = 6  # Five rises in a row are unlikely by chance.
_HORIZON_FACTOR = 8  # The end may be this many times as far off as the climb has been long.
_EVERY_MINUTES = 15  # A slow leak takes hours, so a look this often is enough.
_SHORT_MINUTES = 5  # The length of a fast leak's blocks.
_SHORT_HORIZON_FACTOR = 2  # A short climb is weak evidence, so its end must be nearer.
_SCREEN_MINUTES = 45  # A mean over this time hides a saw-tooth from the screen.
_FAST_ROOM_PARTS = 5  # A fast leak has lately taken one such part of the memory that is left.
_FAST_EVERY_MINUTES = 2  # A fast leak leaves little time, so it is looked for this often.
_PEAK_MINUTES = 30  # Memory runs out at its peaks, which are taken from this time.
_RECOVERY_BLOCK_MINUTES = (30, 55)  # Three of the longest blocks still fit in the recent minutes.
_SLOWEST_RATE = 0.2  # A rise at less than this multiple of the leak's rate has levelled off.
_FASTEST_RATE = 3  # A rise at more than this multiple is a step, such as a new job.
_PEAK_RISE_MINUTES = 60  # The peaks of two spans of this length are compared.
_PEAK_QUANTILE = 0.9  # A high quantile stands for the peaks, without a single spike.
_PEAK_RISE_SHARE = 0.4  # The peaks must climb at this share of the floor's rate.
_SMOOTH_PARTS = 4  # A smooth climb never falls back by one such part of its rise.
_NEW_PEAK_SHARE = 0.05  # A new peak passes the old one by this share of all memory.
_FULL_SHARE = 0.95  # At this share of all memory, the job ran out.
_BLOCK_MINUTES = (15, 28)  # Six of the longest blocks still fit in the recent minutes.
_BLOCK_HOURS = (1, 2, 4, 8)  # Longer blocks find slower leaks.
_LARGEST_STEP = 2.2  # A step over this multiple of the mean step is a bigger job.
_LATE_STEPS_SHARE = 0.7  # If the last steps are under this share of the first, a cache is filling.
_LAST_STEP_SHARE = 0.3  # If the last step is under this share of the mean, the climb has stopped.
_CYCLE_HOURS = 30  # This covers a daily cycle, with a margin.
_RESTART_SHARE = 0.2  # A floor under this share of the present one marks a restart.
_DENSE_VALUES = 18  # With three values to a block, a floor sees the dips between jobs.
_SETTLED_MINUTES = 15  # A job whose memory has stood still for this long has finished loading.
_IDLE_SHARE = 0.3  # A GPU that is found idle this often is not running one job.


def screen(view: FleetView) -> Mask:
    level = carried(trailing_mean(view["mem_used_mib"], _SCREEN_MINUTES))
    earlier = delayed(level, _SCREEN_MINUTES)
    rising = (level > earlier + 1) & ~(earlier < delayed(level, 2 * _SCREEN_MINUTES))
    memory = view["mem_used_mib"]
    # A fast leak is well above the mean of the last minutes, measured by the room that is left.
    fast = memory - level > np.maximum((view["mem_total_mib"] - memory) / _FAST_ROOM_PARTS, 1)
    if fast.any():
        memory = carried(memory)
        fast &= trailing_sum(memory < delayed(memory, 2 * _SHORT_MINUTES), 3 * _SHORT_MINUTES) == 0
    return rising & view.first_of_every(_EVERY_MINUTES) | fast & view.first_of_every(_FAST_EVERY_MINUTES)


def examine(history: History, early: bool) -> Symptom | None:
    limits, now_s = history.thresholds, history.moment.now_s
    total_mib = quantile(history["mem_total_mib"][-5:], 1)
    for floors, block_s, short in _floors(history):
        if not _climbs(floors[1:] if early else floors, limits.leak_min_mib):
            continue
        span_s = _BLOCKS * block_s
        mib_per_s = float(floors[-1] - floors[1]) / ((_BLOCKS - 2) * block_s)
        peak_mib = quantile(history["mem_used_mib"][-history.count(_PEAK_MINUTES) :], 1)
        # Where the size is unknown, it must be on the way to doubling.
        left_s = max(total_mib - peak_mib if total_mib > 0 else peak_mib, 0) / mib_per_s
        factor = (_SHORT_HORIZON_FACTOR if short else _HORIZON_FACTOR) * (2 if early else 1)
        if not left_s <= min(factor * span_s, limits.leak_horizon_hours * HOUR_S):
            continue
        if _has_been_there(history, now_s - span_s, float(floors[-1])) or _are_other_jobs(history, span_s):
            continue
        if not (_is_new_peak(history, span_s, total_mib) if short else _all_rises(history, mib_per_s)):
            continue
        if short and _is_loading(history, span_s):
            continue
        clause = f"leaks memory: its floor has climbed {memory_size(mib_per_s * HOUR_S)} an hour for "
        clause += f"{duration(span_s, 's', rough=True)}, to {floors[-1] / 1024:.1f} GiB."
        if peak_mib - floors[-1] > floors[-1] - floors[0]:  # The time left would not follow from the floor.
            clause += f" It peaks at {memory_size(peak_mib)}."
        runs_out = None
        if total_mib > 0:
            clause += f" It will run out in about {duration(left_s, 's', rough=True)}."
            runs_out = f"{datetime.fromtimestamp(now_s + left_s, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
        return symptom(
            KIND,
            history,
            now_s - span_s,
            clause,
            badness=-left_s,
            metric="mem_used_mib",
            value=float(floors[-1]),
            expected=float(floors[0]),
            mib_per_hour=mib_per_s * HOUR_S,
            hours_left=left_s / HOUR_S if total_mib > 0 else None,
            runs_out=runs_out,
        )
    return None


def persists(history: History, found: Symptom) -> bool | None:
    """A restart frees the memory but not the leak, so this asks only whether the floor still rises."""
    if not history.fresh:
        return None
    if found.has_left(history):
        return False
    memory = history["mem_used_mib"]
    for minutes in (
        _SHORT_MINUTES,
        *_RECOVERY_BLOCK_MINUTES,
    ):  # the longer blocks see through a slow saw-tooth
        count = history.count(minutes, least=2)
        if len(memory) >= 3 * count:
            floors = np.fmin.reduce(memory[-3 * count :].reshape(3, count), axis=1)
            shares = np.diff(floors) / (found.evidence["mib_per_hour"] * minutes / 60)
            if ((shares >= _SLOWEST_RATE) & (shares <= _FASTEST_RATE)).all():
                return True
    return False


def _all_rises(history: History, mib_per_s: float) -> bool:
    """Whether its peaks climb too. A floor also rises when a busy server's dips become rarer."""
    count = min(len(history) // 3, history.count(_PEAK_RISE_MINUTES))
    memory = history["mem_used_mib"][history.same_workload][-3 * count :]
    if len(memory) < 3 * count or not count:
        return False
    rise_mib = quantile(memory[-count:], _PEAK_QUANTILE) - quantile(
        memory[-2 * count : -count], _PEAK_QUANTILE
    )
    return bool(
        rise_mib >= _PEAK_RISE_SHARE * mib_per_s * (history.times_s[-1] - history.times_s[-1 - count])
    )


def _are_other_jobs(history: History, span_s: float) -> bool:
    """Whether jobs that come and go explain the climb. A leak needs one job that works throughout.

    Sparse polls may miss every dip between the jobs, but they also catch the GPU empty or idle.
    """
    recent = history.moment.now_s - history.times_s < span_s
    memory, util = history["mem_used_mib"][recent], history["util_pct"][recent]
    if (memory < _RESTART_SHARE * quantile(memory, 0.5)).any() and len(memory) < _DENSE_VALUES:
        return True
    return len(memory) < _DENSE_VALUES and not history.workload and mean(util <= IDLE_PCT) >= _IDLE_SHARE


def _is_loading(history: History, span_s: float) -> bool:
    """Whether the job is still starting, as in a long compile: it mostly idles, and has never settled."""
    if not quantile(history["util_pct"][history.moment.now_s - history.times_s < span_s], 0.5) <= IDLE_PCT:
        return False
    memory, apart = history["mem_used_mib"][history.same_workload], history.count(_SETTLED_MINUTES)
    loaded = memory[apart:] >= history.thresholds.idle_min_mib
    return not (loaded & (np.abs(memory[apart:] - memory[:-apart]) < history.thresholds.leak_min_mib)).any()


def _is_new_peak(history: History, span_s: float, total_mib: float) -> bool:
    """Whether it rose smoothly to well above where it turned back before. Running out was no turning back."""
    memory, age_s = history["mem_used_mib"], history.moment.now_s - history.times_s
    if not _is_smooth(memory[age_s < span_s]):
        return False
    peak_mib = quantile(memory[history.same_workload & (age_s >= span_s)], 1)
    return total_mib > 0 and not memory[-1] - _NEW_PEAK_SHARE * total_mib < peak_mib < _FULL_SHARE * total_mib


def _floors(history: History) -> Iterator[tuple[Floats, float, bool]]:
    """The floors of the last blocks, a block's length, and whether it is the short one."""
    memory = np.where(history.same_workload, history["mem_used_mib"], np.nan)
    for minutes in (_SHORT_MINUTES, *_BLOCK_MINUTES):
        size = history.count(minutes, least=1)
        if len(memory) >= _BLOCKS * size:
            block_s = float(history.times_s[-1] - history.times_s[-1 - (_BLOCKS - 1) * size]) / (_BLOCKS - 1)
            yield _block_floors(memory, size), block_s, minutes == _SHORT_MINUTES
    hourly = history.hourly("mem_used_mib")
    for size in _BLOCK_HOURS:
        # Among floors that jump up and down from hour to hour, long blocks find a climb by chance.
        if len(hourly) >= _BLOCKS * size and _is_smooth(hourly[-_BLOCKS * size :]):
            yield _block_floors(hourly, size), size * HOUR_S, False


def _is_smooth(climb: Floats) -> bool:
    rise = climb[-1] - np.fmin.reduce(climb)
    return not (np.fmax.accumulate(climb) - climb > rise / _SMOOTH_PARTS).any()


def _block_floors(values: Floats, size: int) -> Floats:
    floors: Floats = np.fmin.reduce(values[-_BLOCKS * size :].reshape(_BLOCKS, size), axis=1)
    return floors


def _climbs(floors: Floats, least_mib: float) -> bool:
    rise = floors[-1] - floors[0]
    if not rise >= least_mib:
        return False
    steps = floors[1:] - floors[:-1]
    even = steps.min() > 0 and steps.max() <= _LARGEST_STEP * rise / len(steps)
    return bool(
        even
        and steps[-2:].sum() >= _LATE_STEPS_SHARE * steps[:2].sum()
        and steps[-1] >= _LAST_STEP_SHARE * rise / len(steps)
    )


def _has_been_there(history: History, before_s: float, floor_mib: float) -> bool:
    """Whether the same job's floor climbed as high before and came down, as with a cache or a daily cycle."""
    earlier = history.hourly("mem_used_mib")[history.hour_starts_s + HOUR_S <= before_s][-_CYCLE_HOURS:]
    (restarts,) = (~(earlier >= _RESTART_SHARE * floor_mib)).nonzero()
    since_restart = earlier[restarts[-1] + 1 :] if len(restarts) else earlier
    climbed = (np.diff(since_restart) > history.thresholds.leak_min_mib / _BLOCKS).sum() >= 2
    return bool(climbed and quantile(since_restart, 1) >= floor_mib)


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Memory leak",
    headline="leak memory",
    of_workload=True,
    together_s=HOUR_S,
    restate=lambda history, _: examine(history, False),
    recovery_factor=12,
)
