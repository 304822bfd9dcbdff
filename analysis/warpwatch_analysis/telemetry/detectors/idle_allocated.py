"""A GPU that was working steadily, has stopped, and still holds its memory: a hung job.

A job that ends frees its memory. A server that waits for requests does not, but it was idle between
them before, or stops like this at the same time each day, or often.
"""

import math
from dataclasses import dataclass

import numpy as np

from warpwatch_analysis.telemetry.anomalies.earlier_days import earlier_falls, usual_at
from warpwatch_analysis.telemetry.anomalies.fleet import Floats, Mask
from warpwatch_analysis.telemetry.anomalies.history import HOUR_S, IDLE_PCT, WORKING_PCT, FleetView, History
from warpwatch_analysis.telemetry.anomalies.series import (
    delayed,
    highest,
    longest_run,
    mean,
    median,
    quantile,
    trailing_mean,
    trailing_run,
    trailing_sum,
)
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Detector, Symptom, symptom
from warpwatch_analysis.telemetry.detectors.frozen import host_may_be_frozen

KIND: Kind = "idle_allocated"
_WORKING_SHARE = 0.65  # Steady work fills this share of the values before a stop.
_SURPRISE = 12  # The chance of so many idle values must be under e to the minus this.
_RESIDUAL_PCT = 5  # A hung job's GPU can still show a few percent now and then.
_SCREEN_SHARE = 0.8  # The screen waits for this share of the wait, so that it misses nothing.
_BEFORE_MINUTES = 60  # The time before a stop that shows how the GPU worked.
_LOOK_BACK_MINUTES = 100  # With sparse samples, a stop is confirmed as late as this.
_SCREEN_SLACK = 0.75  # The screen's hour may include some idle minutes.
_SCREEN_EVERY_MINUTES = 3  # The wait is long, so a look this often is enough.
_EARLY_SHARE = 0.7  # An early symptom needs this share of the evidence.
_HELD_QUANTILE = 0.1  # A low quantile is the memory that it held throughout.
_SHORT_WORK_MINUTES = 10  # Hard work without a pause proves a job in this time.
_FADED_SHARE = 0.4  # Work that had sunk to this share of its level faded out, and did not hang.
_KEPT_MEMORY_SHARE = 0.8  # A hung job keeps nearly all of its memory.
_WORKING_MEMORY_QUANTILE = 0.25  # A low quantile leaves out the peaks of its memory at work.
_HABIT_STOPS = 3  # This many stops in a week are a habit.
_JOB_MEMORY_SHARE = 0.25  # With less of its present memory, the job had not started.
_WORK_MINUTES = 20  # Work with pauses proves a job in this time.
_SPARSE_S = 720  # With polls further apart, an hour has too few to show how a GPU works.
_BURSTY_VARIATION = 0.2  # Work whose deviation is over this share of its mean comes in bursts.
_LEAST_BURSTY_VALUES = 10  # Fewer values cannot show the pauses between bursts.
_BURSTY_HOURS = 6  # These last hours show how much of the time bursty work pauses.
_OUTLAST_FACTOR = 2  # The stop must be this many times as long as any earlier pause.
_RECOVERY_MINUTES = 5  # Work or freed memory over this time ends the symptom.
_FREED_SHARE = 0.5  # With less of the memory that it held, the job has ended.


@dataclass(frozen=True)
class Stop:
    onset_s: float
    before_pct: float
    after_pct: float
    held_mib: float  # NaN where memory is not recorded


def screen(view: FleetView) -> Mask:
    return screen_stops(view, view["mem_used_mib"] >= view.thresholds.idle_min_mib)


def screen_stops(view: FleetView, wanted: Mask) -> Mask:
    """Those of the wanted minutes at which a GPU that worked has long been idle."""
    util, minutes = view["util_pct"], math.ceil(view.thresholds.idle_minutes * _SCREEN_SHARE)
    stopped = wanted & (util <= _RESIDUAL_PCT)
    if not stopped.any():
        return stopped
    stopped &= trailing_sum(util > _RESIDUAL_PCT, minutes) == 0
    hour = trailing_mean(util, _BEFORE_MINUTES)
    worked = np.fmax(delayed(hour, minutes), delayed(hour, _LOOK_BACK_MINUTES)) >= WORKING_PCT * _SCREEN_SLACK
    result: Mask = stopped & worked & view.first_of_every(_SCREEN_EVERY_MINUTES)
    return result


def examine(history: History, early: bool) -> Symptom | None:
    stop = sudden_stop(history, early)
    if stop is None or not stop.held_mib >= history.thresholds.idle_min_mib:
        return None
    return symptom(
        KIND,
        history,
        stop.onset_s,
        f"has done no work for {SO_FAR}, after running at "
        f"{stop.before_pct:.0f}%, and still holds {stop.held_mib / 1024:.1f} GiB. Its job may have hung.",
        badness=stop.held_mib,
        metric="util_pct",
        value=stop.after_pct,
        expected=stop.before_pct,
        mem_used_mib=stop.held_mib,
    )


def sudden_stop(history: History, early: bool) -> Stop | None:
    """A stop that is unlike its habits, with no sign that its job has ended."""
    util, memory = history["util_pct"], history["mem_used_mib"]
    idle = trailing_run(~(util > _RESIDUAL_PCT))
    if idle < history.count(history.thresholds.idle_minutes * (_EARLY_SHARE if early else 1)):
        return None
    before = slice(max(len(util) - idle - history.count(_BEFORE_MINUTES, least=6), 0), len(util) - idle)
    held_mib = quantile(memory[-idle:], _HELD_QUANTILE)
    # What ran before the memory was last free is another job.
    freed = memory < _JOB_MEMORY_SHARE * held_mib
    job = (_in_the_job(history, held_mib) & (np.arange(len(util)) >= len(util) - trailing_run(~freed)))[
        before
    ]
    worked = util[before][job]
    if not _has_worked(history, worked) or not job[-1] or not mean(util[-idle:]) <= IDLE_PCT:
        return None
    level_pct = mean(worked)
    if not _is_unlike_its_pauses(history, idle, held_mib, early):
        return None
    if mean(worked[-history.count(_SHORT_WORK_MINUTES, least=2) :]) < _FADED_SHARE * level_pct:
        return None  # it faded out, as traffic does
    if held_mib < _KEPT_MEMORY_SHARE * quantile(
        memory[before][job], _WORKING_MEMORY_QUANTILE
    ) or host_may_be_frozen(history, idle):
        return None
    onset_s = history.start_s(-idle)
    if usual_at(history, history.moment.now_s, onset_s) <= 2 * IDLE_PCT:
        return None
    if earlier_falls(history, onset_s, level_pct / 2, IDLE_PCT) >= _HABIT_STOPS:
        return None
    return Stop(onset_s, level_pct, mean(util[-idle:]), held_mib)


def _in_the_job(history: History, held_mib: float) -> Mask:
    return history.same_workload & (
        (history["mem_used_mib"] >= _JOB_MEMORY_SHARE * held_mib) | math.isnan(held_mib)
    )


def _has_worked(history: History, util: Floats) -> bool:
    """For twenty minutes with pauses, or for ten at least, hard and without one."""
    if len(util) >= history.count(_WORK_MINUTES):
        # A few polls of light work cannot tell a job from a server.
        least_pct = WORKING_PCT * (2 if history.interval_s > _SPARSE_S else 1)
        return mean(util) >= least_pct and mean(util > _RESIDUAL_PCT) >= _WORKING_SHARE
    return trailing_run(util >= 2 * WORKING_PCT) >= history.count(_SHORT_WORK_MINUTES)


def _is_unlike_its_pauses(history: History, idle: int, held_mib: float, early: bool) -> bool:
    util = history["util_pct"][:-idle][_in_the_job(history, held_mib)[:-idle]]
    util = util[int((util > _RESIDUAL_PCT).argmax()) :]  # loading, before it first worked, is no pause
    paused, active = util <= _RESIDUAL_PCT, util[util > _RESIDUAL_PCT]
    chance = (paused.sum() + 1) / (len(paused) + 2)
    if active.std() > _BURSTY_VARIATION * active.mean():
        if len(util) < _LEAST_BURSTY_VALUES:
            return False
        # It works in bursts, so a few samples may have missed its pauses. Its earlier hours show them.
        hours = history.hour_starts_s + HOUR_S <= history.times_s[-idle]
        hours &= (history.hourly("mem_used_mib") >= _JOB_MEMORY_SHARE * held_mib) | math.isnan(held_mib)
        chance = highest(
            chance, 1 - mean(history.hourly("util_pct")[hours][-_BURSTY_HOURS:]) / float(active.mean())
        )
    share = _EARLY_SHARE if early else 1
    return (
        idle >= _OUTLAST_FACTOR * share * longest_run(paused)
        and idle * -math.log(chance) >= _SURPRISE * share
    )


def persists(history: History, found: Symptom) -> bool | None:
    if not history.fresh:
        return None
    count = history.count(_RECOVERY_MINUTES, least=2)
    freed = median(history["mem_used_mib"][-count:]) < _FREED_SHARE * found.evidence["mem_used_mib"]
    resumed = mean(history["util_pct"][-count:]) > _RESIDUAL_PCT
    return not (freed or resumed or found.has_left(history))


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Idle, holding memory",
    headline="have stopped and still hold their memory",
    of_workload=True,
    explained_on_gpu_by=("hardware", "frozen", "hung"),
    explained_in_job_by=("hardware", "frozen"),
    recurs=True,
)
