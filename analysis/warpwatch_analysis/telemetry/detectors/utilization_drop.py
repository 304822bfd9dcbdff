"""A lasting fall in utilisation against the same job's own past.

A sharp fall is a change point in the recent minutes, after which nearly every sample is low and before
which few were, so checkpoints and bursts do not count. A slow one shows in the last hours against earlier
days. Neither counts if it is usual at this time of day. A fall to nothing is a job that ended or hung,
and memory tells which. Where memory is not recorded, it is a drop if the workload is still named. A Slurm
job that is low from its start is compared with its earlier runs.
"""

import math
from dataclasses import dataclass

import numpy as np

from warpwatch_analysis.telemetry.anomalies.earlier_days import (
    earlier_falls,
    ends_a_surge,
    usual_at,
    was_already_low,
)
from warpwatch_analysis.telemetry.anomalies.earlier_runs import earlier_runs
from warpwatch_analysis.telemetry.anomalies.fleet import Floats, Ints, Mask
from warpwatch_analysis.telemetry.anomalies.history import (
    DAY_S,
    DENSE_INTERVAL_S,
    HOUR_S,
    IDLE_PCT,
    WORKING_PCT,
    FleetView,
    History,
)
from warpwatch_analysis.telemetry.anomalies.series import (
    delayed,
    deviation,
    highest,
    known,
    mean,
    median,
    quantile,
    trailing_mean,
    trailing_run,
    trailing_stretch,
    trailing_sum,
)
from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Detector, Symptom, symptom
from warpwatch_analysis.telemetry.detectors.frozen import may_be_frozen
from warpwatch_analysis.telemetry.detectors.idle_allocated import screen_stops, sudden_stop

KIND: Kind = "utilization_drop"
_PAUSED_PCT = 10  # A level this low may be a checkpoint, however dense the samples.
_DENSE_SHARE = 4 / 14  # Dense samples need only this share of the wait.
_PAUSE_SHARE = 0.4  # A value under this share of the new level is a pause in that level.
_SURPRISE = 13  # The chance of so many low values must be under e to the minus this.
_SIGMAS = 7  # A fall of this many standard errors stands clear of the noise.
# The screen's waits and levels are this share of the real ones, so that it misses nothing.
_SCREEN_SLACK = 0.8
_BEFORE_MINUTES = 60  # The time before a fall that sets the old level.
_LOOK_BACK_MINUTES = 45  # With sparse samples, a fall is confirmed as late as this.
_SCREEN_HIGH_SHARE = 0.2  # The screen allows this share of the low minutes to be high.
_SCREEN_WORKING_SHARE = 0.4  # With less work in the low minutes, the GPU has stopped and not slowed.
_SCREEN_DEPTH_SHARE = 0.75  # The screen asks for this share of the least fall.

# Levels and recovery.
_RECENT_MINUTES = 10  # These last minutes give the present level and memory.
_UPPER_QUANTILE = 0.75  # An upper quantile is the level between checkpoints and dips.
_FREED_SHARE = 0.25  # With less of the memory that it held, the job has ended.
_UNMOVED_SHARE = 0.2  # A level that changed by less than this share has not moved.

# A sharp fall.
_DENSE_BEFORE_MINUTES = 3  # With dense samples, this many minutes show the old level.
_LEAST_BEFORE_MINUTES = 8  # Other samples need at least this long, even if they number twenty sooner.
_SPARSE_BEFORE_MINUTES = 20  # Samples a minute or more apart need this long.
_OLDEST_ONSET_SHARE = 0.85  # An onset further back in the searched span may really lie before that span.
_JOB_MEMORY_SHARE = 0.1  # With less of its present memory, the job had not started.
_TYPICAL_QUANTILE = 0.6  # A little above the median, which dips pull down.
_EDGE_MINUTES = 15  # The levels on both sides of a step are taken from this time.
_STEP_SHARE = 0.6  # This share of the fall must come at once.
_SLOPE_QUANTILE = 0.7  # The slope is measured above the dips.
_SLOPE_SHARE = 0.45  # The earlier slope may explain at most this share of the fall.
_LOW_SHARE = 0.85  # This share of the values after a fall must be low.
_PRECEDENT_SHARE = 0.8  # An earlier stretch with this share of equally low values is a precedent.
_RARE_DIPS_SHARE = 0.2  # Dips in up to this share of the values are checkpoints.
_SMALL_SAMPLE_VALUES = 4  # The spread of this many values is doubled, since few values understate it.
_EARLY_DISCOUNT = 4  # An early symptom of a clear fall needs the surprise divided by this.
_CLEAR_DISCOUNT = 2.2  # A fall that stands clear of the noise needs the surprise divided by this.
_LEAST_NOISY_VALUES = 10  # Noisy work needs this many values before a fall.
_RARE_PAUSE_SHARE = 0.05  # Pauses in less than this share of the values are rare.
_LEAST_MEMORY_RATIO = 0.96  # An unnamed job whose memory shrank to less than this is another job.
_LOWER_QUANTILE = 0.1  # A low quantile is the floor, without a single dip.
_MOST_MEMORY_RATIO = 1.05  # An unnamed job whose memory grew to more than this is another job.
_HABIT_FALLS = 4  # This many such falls in a week are a habit.

# A slow fall.
_LEAST_HOURS = 15  # A slow fall needs a steady level and an hour after it.
_COMPARED_HOURS = 48  # A slow fall is sought against the last two days.
_SAME_MEMORY_SHARE = 0.1  # Hours whose memory differs by less than this share ran the same unnamed job.
_SLOW_RECENT_MINUTES = 30  # A slow fall must also show over these last minutes.
_LATEST_MINUTES = 5  # A recovery in these last minutes cancels a slow fall.
_WEEKLY_CYCLE_HOURS = 168  # Near a weekend, only last week shows what is usual.
_DAILY_CYCLE_HOURS = 50  # Two days, with a margin, show a daily cycle.
_HOURLY_STEPS = 4  # A slow fall must be this many times the usual change from hour to hour.
_OLDEST_ONSET_HOURS = 12  # A slow fall has no clear onset, so none is dated further back than this.
_SLIDE_SHARE = 0.9  # The slide began when the hours went under this share of the level.
_STEADY_HOURS = 14  # A daily cycle does not keep one level for this long.
_LONGEST_SLIDE_HOURS = 24  # After this long, the lower level is the normal one.
_STEADY_SHARE = 0.85  # Nearly all steady hours reach this share of the level.

# A rerun that is slow from its start.
_RERUN_MINUTES = 30  # It must be low for this long, after the longest start of the earlier runs.
_RERUN_SCREEN_MINUTES = 5  # It is compared this often.
_RERUN_SCREEN_SPAN_MINUTES = 150  # An older job has been compared often enough.


@dataclass(frozen=True)
class _Fall:
    onset_s: float
    before_pct: float
    after_pct: float


def is_low(value_pct: float, expected_pct: float, limits: Thresholds) -> bool:
    return value_pct <= min(limits.drop_ratio * expected_pct, expected_pct - limits.drop_min_pct)


def screen(view: FleetView) -> Mask:
    long = math.ceil(view.thresholds.drop_minutes * _SCREEN_SLACK)
    dense = view.fleet.minutes.samples >= 60 / DENSE_INTERVAL_S - 1
    dense[:, 1:] |= dense[:, :-1].copy()
    hour = trailing_mean(np.where(view["util_pct"] > IDLE_PCT, view["util_pct"], np.nan), _BEFORE_MINUTES)
    sharp = _has_been_low(view, hour, long)
    if dense.any():
        sharp |= dense & _has_been_low(view, hour, math.ceil(long * _DENSE_SHARE * _SCREEN_SLACK))
    named = (view.workload_of_tags > 0)[view.fleet.minutes.tags]
    stopped = screen_stops(view, named & np.isnan(view["mem_used_mib"]))
    return sharp | stopped | (view.first_of_every(60) & _last_hour_is_low(view)) | _may_be_slow_rerun(view)


def _may_be_slow_rerun(view: FleetView) -> Mask:
    """The young jobs whose workload has had another, and that are low against a GPU at full load."""
    if not view.tags_of_workload:
        return np.zeros_like(view.sampled)
    rerun, tags = np.zeros(len(view.fleet.tags), bool), view.fleet.minutes.tags
    rerun[[code for codes in view.tags_of_workload.values() if len(codes) > 1 for code in codes]] = True
    young = np.ones_like(view.sampled)
    young[:, _RERUN_SCREEN_SPAN_MINUTES:] = (
        tags[:, _RERUN_SCREEN_SPAN_MINUTES:] != tags[:, :-_RERUN_SCREEN_SPAN_MINUTES]
    ) | ~view.sampled[:, :-_RERUN_SCREEN_SPAN_MINUTES]
    low = (view["util_pct"] > IDLE_PCT) & (view["util_pct"] <= 100 * view.thresholds.drop_ratio)
    result: Mask = rerun[tags] & young & low & view.first_of_every(_RERUN_SCREEN_MINUTES)
    return result


def _has_been_low(view: FleetView, hour: Floats, minutes: int) -> Mask:
    """Whether most of those minutes were low, but not idle, against the mean of an `hour` of work before."""
    util, limits = view["util_pct"], view.thresholds
    working = util > IDLE_PCT
    earlier = np.fmax(delayed(hour, minutes), delayed(hour, _LOOK_BACK_MINUTES))
    ceiling = np.minimum(earlier * (2 + limits.drop_ratio) / 3, earlier - limits.drop_min_pct / 2)
    count = trailing_sum(util >= 0, minutes)
    mostly = (trailing_sum(util > ceiling, minutes) <= _SCREEN_HIGH_SHARE * count) & (
        trailing_sum(working, minutes) >= _SCREEN_WORKING_SHARE * count
    )
    deep = trailing_mean(util, minutes) <= earlier - _SCREEN_DEPTH_SHARE * np.maximum(
        limits.drop_min_pct, earlier * (1 - limits.drop_ratio)
    )
    result: Mask = mostly & deep & working & (earlier >= WORKING_PCT * _SCREEN_SLACK)
    return result


def _last_hour_is_low(view: FleetView) -> Mask:
    """For each minute, whether the last whole hour lies well under some earlier one."""
    hourly, fleet = view.hourly("util_pct"), view.fleet
    best = np.fmax.accumulate(hourly, axis=1)
    low = np.pad(hourly <= view.thresholds.drop_ratio * best, ((0, 0), (1, 0)))
    ends_s = fleet.minutes.start_s + 60 * np.arange(1, view.sampled.shape[1] + 1)
    return low[:, np.clip((ends_s - fleet.hours.start_s) // HOUR_S, 0, hourly.shape[1])]


def examine(history: History, early: bool) -> Symptom | None:
    fall = _sharp_fall(history, early) or _fall_to_nothing(history, early) or _slow_fall(history)
    usual = "its usual"
    if fall is None:
        fall, usual = _below_earlier_runs(history), "its earlier runs'"
    if fall is None:
        return None
    return symptom(
        KIND,
        history,
        fall.onset_s,
        f"has been at {fall.after_pct:.0f}% utilisation for "
        f"{SO_FAR}, against {usual} {fall.before_pct:.0f}%.",
        badness=fall.before_pct - fall.after_pct,
        metric="util_pct",
        value=fall.after_pct,
        expected=fall.before_pct,
        mem_used_mib=median(history["mem_used_mib"][-history.count(_RECENT_MINUTES) :]),
    )


def persists(history: History, found: Symptom) -> bool | None:
    count = history.count(_RECENT_MINUTES, least=4)
    level_pct = quantile(history["util_pct"][-count:], _UPPER_QUANTILE)  # a checkpoint is no relapse
    if not history.fresh or math.isnan(level_pct):
        return None
    freed = median(history["mem_used_mib"][-count:]) < _FREED_SHARE * (found.evidence["mem_used_mib"] or 0)
    if max(level_pct, found.evidence["value"]) <= IDLE_PCT:
        return not found.has_left(history)
    if freed or found.has_left(history) or level_pct <= IDLE_PCT:
        moved_on = history.workload and found.has_left(history)
        return None if found.workload and not moved_on else False  # a named workload may well run again
    recovered = (1 + history.thresholds.drop_ratio) / 2
    if level_pct >= recovered * found.evidence["expected"]:
        return False
    # By night, a healthy GPU may be lower than the slow one was by day, so its level must also have moved.
    usual_pct = usual_at(history, history.moment.now_s, found.onset_s)
    if usual_pct > WORKING_PCT / 2 and level_pct >= recovered * usual_pct:
        return None if abs(level_pct / found.evidence["value"] - 1) < _UNMOVED_SHARE else False
    return True


def _level(util: Floats) -> float:
    """Dips pull a mean down, and the pauses between bursts a median."""
    return max(mean(util), median(util))


def _sharp_fall(history: History, early: bool) -> _Fall | None:
    limits = history.thresholds
    wait_minutes = limits.drop_minutes * (_DENSE_SHARE if history.dense else 1)
    needed = history.count(wait_minutes / 3, least=2) if early else history.count(wait_minutes)
    job = _job(history)
    util = history["util_pct"][job].astype(float)
    least_before = (
        _DENSE_BEFORE_MINUTES
        if history.dense
        else history.count(
            min(max(history.interval_s / 3, _LEAST_BEFORE_MINUTES), _SPARSE_BEFORE_MINUTES), least=5
        )
    )
    if len(util) < needed + least_before or job[-1] < len(history) - 2:
        return None
    most_before, most_after = (
        history.count(_BEFORE_MINUTES, least=10),
        history.count(_BEFORE_MINUTES + limits.drop_minutes, least=14),
    )
    split = _onset(util, median(util[-needed:]), least_before, most_after, most_before)
    before, after = util[max(split - most_before, 0) : split], util[split:]
    if not needed <= len(after) <= _OLDEST_ONSET_SHARE * most_after:
        return None
    before_pct, after_pct = _level(before), _level(after)
    if mean(before) < WORKING_PCT or not is_low(after_pct, before_pct, limits):
        return None
    if median(after) <= IDLE_PCT or after[-2:].max() <= IDLE_PCT:
        return None
    if median(after) < _PAUSED_PCT and len(after) < history.count(limits.drop_minutes, least=6) and not early:
        return None
    midway_pct = (before_pct + after_pct) / 2
    if not (_is_step(history, before, after) and _stands_out(util, split, before, midway_pct, early)):
        return None
    if not _same_job(history, job[split - len(before) : split], job[split:]):
        return None
    fall = _Fall(history.start_s(job[split]), before_pct, after_pct)
    return None if may_be_frozen(history, len(after)) or _is_habit(history, fall) else fall


def _fall_to_nothing(history: History, early: bool) -> _Fall | None:
    if not history.workload or not np.isnan(history["mem_used_mib"]).all():
        return None
    stop = sudden_stop(history, early)
    return _Fall(stop.onset_s, stop.before_pct, stop.after_pct) if stop else None


def _below_earlier_runs(history: History) -> _Fall | None:
    if not history.tags.job:
        return None
    job, needed = _job(history), history.count(_RERUN_MINUTES)
    if len(job) < needed or not (runs := earlier_runs(history)):
        return None
    onset_s, util = history.start_s(job[0]), history["util_pct"][job]
    if history.times_s[job[-needed]] < onset_s + max(run.starting_s for run in runs):
        return None
    # The slowest run counts, so a job whose runs differ anyway raises nothing.
    usual_pct, level_pct = min(run.util_pct for run in runs), _level(util[-needed:])
    best_pct = highest(quantile(util, _UPPER_QUANTILE), _level(util[-history.count(_LATEST_MINUTES) :]))
    low = usual_pct >= WORKING_PCT and is_low(max(level_pct, best_pct), usual_pct, history.thresholds)
    if not low or median(util[-needed:]) <= IDLE_PCT or may_be_frozen(history, needed):
        return None
    return _Fall(onset_s, usual_pct, level_pct)


def _job(history: History) -> Ints:
    """The values that belong to the present job. A named workload may restart and stay the same."""
    memory = history["mem_used_mib"]
    running = history.same_workload & ~(memory < _JOB_MEMORY_SHARE * quantile(memory[-5:], 1))
    if not history.workload:
        running[: len(running) - trailing_run(running)] = False
    return np.flatnonzero(running & (history["util_pct"] >= 0))


def _onset(util: Floats, present_pct: float, least_before: int, most_after: int, most_before: int) -> int:
    """The change point, kept clear of a checkpoint that came shortly before the fall."""
    split = _change_point(np.maximum(util, present_pct), least_before, most_after, most_before)
    earlier_pct = quantile(util[max(split - most_before, 0) : split], _TYPICAL_QUANTILE)
    split = max(split, len(util) - trailing_stretch(util <= (earlier_pct + present_pct) / 2))
    return split + trailing_run(util[split:][::-1] < _PAUSE_SHARE * present_pct)


def _change_point(util: Floats, least_before: int, most_after: int, most_before: int) -> int:
    """The index from which the values lie most clearly under those just before."""
    totals = np.concatenate(([0], util.cumsum()))
    splits = np.arange(max(least_before, len(util) - most_after), len(util))
    before, after = np.minimum(splits, most_before), len(util) - splits
    fall = (totals[splits] - totals[splits - before]) / before - (totals[-1] - totals[splits]) / after
    return int(splits[np.argmax(fall * np.sqrt(before * after / (before + after)))])


def _is_step(history: History, before: Floats, after: Floats) -> bool:
    """Whether most of the fall came at once, and is more than the slope it was on, as of a daily cycle."""
    edge, half, fall_pct = history.count(_EDGE_MINUTES), len(before) // 2, _level(before) - _level(after)
    if quantile(before[-edge:], _TYPICAL_QUANTILE) - _level(after[: 2 * edge]) < _STEP_SHARE * fall_pct:
        return False
    slope = (quantile(before[:half], _SLOPE_QUANTILE) - quantile(before[half:], _SLOPE_QUANTILE)) / half
    return slope * (len(before) + len(after)) / 2 < _SLOPE_SHARE * fall_pct


def _stands_out(util: Floats, split: int, before: Floats, midway_pct: float, early: bool) -> bool:
    after = util[split:]
    low_share = mean(after <= midway_pct)
    if low_share < _LOW_SHARE or after[-2:].min() > midway_pct:
        return False
    alike = (util[:split] <= midway_pct) & (util[:split] > max(IDLE_PCT, _PAUSE_SHARE * median(after)))
    lows = np.concatenate(([0], alike.cumsum()))
    # Low minutes before it first got up to speed are no precedent.
    lows = lows[int(np.argmax(util > midway_pct)) :]
    if (lows[len(after) :] - lows[: -len(after)]).max(initial=0) >= _PRECEDENT_SHARE * len(after):
        return False
    chance = ((before <= midway_pct).sum() + 1) / (len(before) + 2)
    surprise = low_share * math.log(low_share / chance)
    if low_share < 1:
        surprise += (1 - low_share) * math.log((1 - low_share) / (1 - chance))
    # Rare dips, such as checkpoints, are not spread. Few samples understate it.
    usual = before[before > midway_pct] if mean(before <= midway_pct) <= _RARE_DIPS_SHARE else before
    spread = deviation(usual) * (1 + _SMALL_SAMPLE_VALUES / len(usual))
    error = max(spread, deviation(after), 1) * math.sqrt(1 / len(after) + 1 / len(before))
    if mean(before) - mean(after) >= _SIGMAS * error:
        return len(after) * surprise >= _SURPRISE / (_EARLY_DISCOUNT if early else _CLEAR_DISCOUNT)
    return len(before) >= _LEAST_NOISY_VALUES and len(after) * surprise >= _SURPRISE


def _same_job(history: History, before: Ints, after: Ints) -> bool:
    """Without a name, a job is known by the memory that it holds."""
    memory = history["mem_used_mib"]
    now_mib = median(memory[after])
    if history.workload:
        return not now_mib < _FREED_SHARE * median(memory[before])
    if math.isnan(now_mib):  # then a rare pause at the very change is the gap between two jobs
        idle = history["util_pct"] <= IDLE_PCT
        return not (idle[before[-1] : after[0] + 1].any() and mean(idle[before]) < _RARE_PAUSE_SHARE)
    return not (
        now_mib < _LEAST_MEMORY_RATIO * quantile(memory[before], _LOWER_QUANTILE)
        or now_mib > _MOST_MEMORY_RATIO * quantile(memory[before], 1)
    )


def _is_habit(history: History, fall: _Fall) -> bool:
    usual_pct = usual_at(history, history.moment.now_s, fall.onset_s)
    usual = usual_pct > IDLE_PCT and fall.after_pct > (1 + history.thresholds.drop_ratio) / 2 * usual_pct
    if usual and not was_already_low(history, fall.onset_s, fall.before_pct, fall.after_pct):
        return True
    if ends_a_surge(history, fall.onset_s, fall.before_pct, fall.after_pct):
        return True
    third = (fall.before_pct - fall.after_pct) / 3
    return (
        earlier_falls(history, fall.onset_s, fall.before_pct - third, fall.after_pct + third) >= _HABIT_FALLS
    )


def _slow_fall(history: History) -> _Fall | None:
    limits, now_s = history.thresholds, history.moment.now_s
    hourly = history.hourly("util_pct")
    if len(hourly) < _LEAST_HOURS or not is_low(
        hourly[-1], quantile(hourly[-_COMPARED_HOURS:], _UPPER_QUANTILE), limits
    ):
        return None
    memory = history.hourly("mem_used_mib")
    same = ~np.isnan(hourly) & (
        bool(history.workload) | ~(np.abs(memory - memory[-1]) > _SAME_MEMORY_SHARE * memory[-1])
    )
    hourly = hourly[len(hourly) - trailing_run(same) :]
    if len(hourly) < _LEAST_HOURS:
        return None
    recent = known(history["util_pct"][-history.count(_SLOW_RECENT_MINUTES) :])
    after_pct = highest(
        float(hourly[-2:].max()), _level(recent), _level(recent[-history.count(_LATEST_MINUTES) :])
    )
    expected_pct = _steady_level(hourly)
    cycle_known = len(hourly) >= (_WEEKLY_CYCLE_HOURS if _near_weekend(now_s) else _DAILY_CYCLE_HOURS) and (
        history.workload or memory[-1] > 0
    )
    if math.isnan(expected_pct) and cycle_known:
        expected_pct = min(usual_at(history, now_s - hours * HOUR_S, now_s) for hours in (0, 1, 2))
    if not (
        min(median(recent), hourly[-2:].min()) > max(IDLE_PCT, after_pct / 2) and expected_pct >= WORKING_PCT
    ):
        return None
    if not is_low(after_pct, expected_pct, limits) or may_be_frozen(history, len(recent)):
        return None
    if expected_pct - after_pct < _HOURLY_STEPS * quantile(np.abs(np.diff(hourly)), _TYPICAL_QUANTILE):
        return None  # its hours differ this much anyway
    low_hours = min(trailing_run(hourly < expected_pct * (1 + limits.drop_ratio) / 2), _OLDEST_ONSET_HOURS)
    return _Fall(float(history.hour_starts_s[-low_hours]), expected_pct, mean(recent))


def _steady_level(hourly: Floats) -> float:
    """The level that it kept until its present slide, if for longer than a daily cycle keeps one."""
    level_pct = quantile(hourly, _UPPER_QUANTILE)
    held = hourly[: len(hourly) - trailing_run(hourly < _SLIDE_SHARE * level_pct)]
    steady = (
        len(held) >= _STEADY_HOURS
        and len(hourly) - len(held) <= _LONGEST_SLIDE_HOURS
        and quantile(held, _LOWER_QUANTILE) >= _STEADY_SHARE * level_pct
    )
    return level_pct if steady else math.nan


def _near_weekend(time_s: float) -> bool:
    """Whether it is Saturday or Sunday anywhere. The epoch was a Thursday."""
    return 1.4 <= time_s / DAY_S % 7 <= 4.5


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Utilisation fell",
    headline="have slowed down",
    triggers_capture=True,
    family=KIND,
    of_workload=True,
    explained_on_gpu_by=(
        "hardware",
        "frozen",
        "throttled",
        "saturated",
        "hung",
        "idle_allocated",
        "hollow_busy",
    ),
    explained_in_job_by=("hardware", "throttled"),
    recurs=True,
    follows_recovery=True,
)
