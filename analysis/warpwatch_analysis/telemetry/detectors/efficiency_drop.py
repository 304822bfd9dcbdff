"""A workload that gets less done at the same utilisation.

Its SM or tensor activity has stepped down, or the scheduled captures show longer steps. Evaluation and
other phases look the same for a while, so the wait is long, and a fall must outlast the earlier ones.
"""

from collections.abc import Sequence

import numpy as np

from warpwatch_analysis.telemetry.anomalies.falls import earlier_level, lasting_fall
from warpwatch_analysis.telemetry.anomalies.fleet import Mask, StepTime
from warpwatch_analysis.telemetry.anomalies.history import DAY_S, WORKING_PCT, FleetView, History
from warpwatch_analysis.telemetry.anomalies.series import mean, median, quantile
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Detector, Symptom, symptom
from warpwatch_runtime.duration import duration

KIND: Kind = "efficiency_drop"
_METRICS = {"tensor_active_pct": "tensor activity", "sm_active_pct": "SM activity"}
_LEAST_ACTIVE_PCT = 10  # Under this, activity is too small to fall.
_SAME_UTIL_PCT = 10  # If utilisation moved by more, the load changed and not the efficiency.
_SAME_MEMORY_SHARE = 0.05  # An unnamed job whose memory changed by more is another job.
_WORK_MINUTES = 20  # This much work shows the old level.
_EARLY_SHARE = 0.6  # An early symptom needs this share of the wait.
_SCREEN_EVERY_MINUTES = 3
_RECOVERY_MINUTES = 20
_AT_WORK_QUANTILE = 0.85  # This is the level at work, above evaluation and checkpoints.
_SLOW_STEPS = 3  # One or two captures can fall into evaluation.
_USUAL_STEPS = 4  # This many earlier captures show the usual step.
_USUAL_STEP_QUANTILE = 0.8  # Slow steps must be slower than nearly all earlier ones.
_CURRENT_STEP_S = 45 * 60  # An older capture says nothing about the present.
_NOTABLE_SHARE = 0.1  # A function or kernel that gained this much of the window is worth naming.


def screen(view: FleetView) -> Mask:
    util = np.where(view["util_pct"] >= WORKING_PCT, view["util_pct"], np.nan)
    fallen = np.zeros_like(view.sampled)
    for metric in filter(view.__contains__, _METRICS):
        share = view[metric] / util
        fallen |= share <= (1 + view.thresholds.efficiency_ratio) / 2 * earlier_level(share)
    for (host, _), steps in view.fleet.steps.items():
        if host in view.rows_of_host and _slow_steps(steps, view.thresholds.efficiency_ratio):
            fallen[view.rows_of_host[host]] = True
    return fallen & (util > 0) & view.first_of_every(_SCREEN_EVERY_MINUTES)


def examine(history: History, early: bool) -> Symptom | None:
    falls = (_less_active(history, metric, early) for metric in _METRICS)
    return next(filter(None, falls), None) or _longer_steps(history)


def persists(history: History, found: Symptom) -> bool | None:
    if not history.fresh:
        return None
    count = history.count(_RECOVERY_MINUTES)
    util = history["util_pct"][-count:]
    if found.has_left(history) or not mean(util) >= WORKING_PCT:
        return None if found.workload else False  # a named workload may well run again
    metric, middle = found.evidence["metric"], (found.evidence["value"] + found.evidence["expected"]) / 2
    if metric is None:
        steps = _steps(history)
        return steps[-1].step_ms >= middle if steps else None
    busy = util >= WORKING_PCT
    share = quantile(history[metric][-count:][busy] / util[busy], _AT_WORK_QUANTILE)
    return None if np.isnan(share) else bool(share * found.evidence["util_pct"] <= middle)


def _less_active(history: History, metric: str, early: bool) -> Symptom | None:
    limits, util, active = history.thresholds, history["util_pct"], history[metric]
    working, power = (util >= WORKING_PCT) & (active >= 0) & history.same_workload, history["power_w"]
    spins = power <= limits.hung_ratio * quantile(power[working], _AT_WORK_QUANTILE)  # left to `hung`
    (busy,) = (working & ~spins).nonzero()
    wait = history.count(limits.efficiency_minutes * (_EARLY_SHARE if early else 1), least=4)
    work = history.count(_WORK_MINUTES, least=5)
    if not (fall := lasting_fall(active[busy] / util[busy], limits.efficiency_ratio, wait, work)):
        return None
    before, after = busy[: fall.first][-2 * work :], busy[fall.first :]
    util_pct, usual_pct, active_pct = median(util[after]), median(active[before]), median(active[after])
    if usual_pct < _LEAST_ACTIVE_PCT or abs(util_pct - median(util[before])) > _SAME_UTIL_PCT:
        return None
    usual_mib, held_mib = (quantile(history["mem_used_mib"][part], 1) for part in (before, after))
    if not history.workload and not abs(held_mib - usual_mib) <= _SAME_MEMORY_SHARE * usual_mib:
        return None
    onset_s = history.start_s(int(after[0]))
    return symptom(
        KIND,
        history,
        onset_s,
        f"has shown {active_pct:.0f}% {_METRICS[metric]} for {SO_FAR}, down from {usual_pct:.0f}%, "
        f"at the same {util_pct:.0f}% utilisation.{_what_grew(_steps(history), onset_s)}",
        badness=1 - fall.after / fall.before,
        metric=metric,
        value=active_pct,
        expected=usual_pct,
        util_pct=util_pct,
    )


def _longer_steps(history: History) -> Symptom | None:
    steps = _steps(history)
    if not (slow := _slow_steps(steps, history.thresholds.efficiency_ratio)):
        return None
    # A service's steps are its requests, which come less often when the load falls.
    util, onset_s = history["util_pct"], steps[-slow].time_s
    before, after = (
        util[history.same_workload & part]
        for part in (history.times_s < steps[-slow - 1].time_s, history.times_s >= onset_s)
    )
    if not abs(median(after) - median(before)) <= _SAME_UTIL_PCT:
        return None
    step_ms, usual_ms = (
        median(np.array([s.step_ms for s in part])) for part in (steps[-slow:], steps[:-slow])
    )
    return symptom(
        KIND,
        history,
        onset_s,
        f"has taken {duration(step_ms, 'ms')} per step for {SO_FAR}, up from {duration(usual_ms, 'ms')}, "
        f"at the same {median(after):.0f}% utilisation.{_what_grew(steps, onset_s)}",
        badness=1 - usual_ms / step_ms,
        metric=None,
        value=step_ms,
        expected=usual_ms,
    )


def _steps(history: History) -> Sequence[StepTime]:
    steps = history.moment.fleet.steps.get((history.gpu.host, history.tags.workload), ())
    if not steps or history.moment.now_s - steps[-1].time_s > _CURRENT_STEP_S:
        return ()
    return _since_other_jobs(history, steps) if history.tags.job else steps


def _since_other_jobs(history: History, steps: Sequence[StepTime]) -> Sequence[StepTime]:
    """Steps are known by host and workload, so they are this job's only while the host has no other such."""
    moment, fleet = history.moment, history.moment.fleet
    codes = history.view.tags_of_workload[history.tags.workload]
    others = [code for code in codes if fleet.tags[code].job != history.tags.job]
    cells = history.view.rows_of_host[history.gpu.host], moment.minutes
    shared = np.flatnonzero(
        (np.isin(fleet.minutes.tags[cells], others) & history.view.sampled[cells]).any(axis=0)
    )
    first = moment.minutes.start + (int(shared[-1]) + 1 if len(shared) else 0)
    return [step for step in steps if step.time_s >= fleet.minutes.start_s + 60 * first] if others else steps


def _slow_steps(steps: Sequence[StepTime], ratio: float) -> int:
    """How many of the last captures show clearly longer steps than those before them. 0 if too few do."""
    times_ms = np.array([step.step_ms for step in steps])
    for count in range(min(2 * _SLOW_STEPS, len(steps) - _USUAL_STEPS), _SLOW_STEPS - 1, -1):
        if ratio * times_ms[-count:].min() >= quantile(times_ms[:-count], _USUAL_STEP_QUANTILE):
            return count
    return 0


def _what_grew(steps: Sequence[StepTime], onset_s: float) -> str:
    """A sentence about the function or kernel that has gained the most time since the onset, if any has."""
    before, after = [s for s in steps if s.time_s < onset_s], [s for s in steps if s.time_s >= onset_s]
    if not (before and after):
        return ""

    def share(name: str, some: Sequence[StepTime]) -> float:
        return median(np.array([step.shares.get(name, 0.0) for step in some]))

    # Of a function and its callers, which gain alike, the innermost has the smallest share.
    gains = {name: round(share(name, after) - share(name, before), 2) for name in after[-1].shares}
    name = max(gains, key=lambda name: (gains[name], -share(name, after)), default="")
    if gains.get(name, 0) < _NOTABLE_SHARE:
        return ""
    return f" `{name}` now takes {share(name, after):.0%} of the time, up from {share(name, before):.0%}."


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Efficiency fell",
    own_measure="step_ms",
    headline="get less done at the same utilisation",
    triggers_capture=True,
    captures_job=True,
    of_workload=True,
    rollout_s=DAY_S,
    explained_on_gpu_by=(
        *("hardware", "frozen", "throttled", "power_mode", "saturated", "hung", "hollow_busy"),
        *("utilization_drop", "low_vs_peers", "straggler"),
    ),
    explained_in_job_by=(
        *("hardware", "throttled", "hung", "hollow_busy"),
        *("utilization_drop", "low_vs_peers", "straggler"),
    ),
    recurs=True,
)
