"""One GPU of a job holds back the rest, though all show full utilisation.

Ranks that wait spin in a collective, so their SM activity and power fall, all at once, while the slow
rank's stay up. A GPU whose clock is far under its peers' is the slow one whatever they show. Heat and
hardware slowdowns are left to `throttled`.

Of two GPUs, the one that fell may wait for the other, or may be a replica that has lost efficiency. Both
are named unless something else tells which.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from warpwatch_analysis.telemetry.anomalies.falls import earlier_level, lasting_fall
from warpwatch_analysis.telemetry.anomalies.fleet import Floats, Ints, Mask
from warpwatch_analysis.telemetry.anomalies.history import FleetView, History
from warpwatch_analysis.telemetry.anomalies.peers import alike, group_key
from warpwatch_analysis.telemetry.anomalies.series import carried, mean, median, medians, trailing_stretch
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Detector, Symptom, symptom
from warpwatch_analysis.telemetry.detectors.throttled import SLOWDOWN, has_reason

KIND: Kind = "straggler"
_BUSY_PCT = 80  # Under this, ranks are not spinning, and `low_vs_peers` can tell which is slow.
_BUSY_SHARE = 0.9  # A minute counts if this share of the ranks is busy, which leaves out checkpoints.
_LEAST_RANKS = 3  # Of fewer, no majority shows which is the odd one.
_STANDING_SHARE = 1 / 4  # Ranks with this share of their SM activity left only spin.
_MOST_SLOW_SHARE = 1 / 4  # More slow ranks than this are no stragglers, but a job in two parts.
_DENSE_SHARE = 3 / 8  # Dense samples need only this share of the wait.
_WORK_MINUTES = 10  # This much work shows the job's level.
_SCREEN_EVERY_MINUTES = 2
_ROUTINE_MINUTES = 30  # A rank that was slow from the start shows no change, so all are looked at this often.
_TOGETHER_SHARE = 0.8  # This share of the waiting ranks fall at once. A rollout comes in stages.
_CONSISTENT_SHARE = 0.85  # The slow rank must stand out in this share of the minutes.
_SPREADS = 4  # It must stand out by this many times the others' median deviation.
_SLOW_CLOCK_SHARE = 0.8  # Healthy GPUs under one load differ by less.
_LESS_POWER_SHARE = 0.95  # A low clock at under this share of the peers' power is not due to more work.
_HOTTER_C = 8  # A GPU that draws less than its peers and is this much hotter has a cooling fault.
_FROM_START_RANKS = 6  # With no better time to compare with, it takes this many ranks,
_FROM_START_GAP = 1.25  # a rank this far above them,
_FROM_START_WAIT_FACTOR = 3  # and this much longer.
_RECOVERY_MINUTES = 6
_UNITS = {"sm_active_pct": "% SM activity", "power_w": " W"}


class _Job:
    """The ranks' values, in the minutes at which the examined GPU was sampled and nearly all were busy."""

    def __init__(self, history: History, rows: Ints) -> None:
        self.history, self.rows = history, rows
        self._indexes = np.flatnonzero(history.same_workload)
        self._indexes = self._indexes[(self["util_pct"] >= _BUSY_PCT).mean(axis=0) >= _BUSY_SHARE]

    def __len__(self) -> int:
        return len(self._indexes)

    def __getitem__(self, metric: str) -> Floats:
        """By rank and minute. A rank that is polled at other minutes gives its latest value."""
        minutes = self.history.moment.minutes
        values = carried(self.history.view[metric][self.rows, minutes])
        return values[:, self.history.columns[self._indexes] - minutes.start]

    @cached_property
    def wait(self) -> int:
        share = _DENSE_SHARE if self.history.dense else 1
        return self.history.count(self.history.thresholds.straggler_minutes * share, least=4)

    @cached_property
    def metric(self) -> str:
        return "sm_active_pct" if (self["sm_active_pct"][:, -1] >= 0).all() else "power_w"

    @cached_property
    def gap_ratio(self) -> float:
        """The waiting ranks over the slow one. A slow rank draws less too, which halves the gap in power."""
        ratio = self.history.thresholds.straggler_ratio
        return (1 + ratio) / 2 if self.metric == "power_w" else ratio

    def are_few(self, slow: Mask) -> bool:
        return bool(0 < slow.sum() <= max(_MOST_SLOW_SHARE * len(self.rows), 1))

    def start_s(self, index: int) -> float:
        return self.history.start_s(int(self._indexes[index]))

    def rank(self, index: int) -> History:
        return self.history.moment.history(int(self.rows[index]))


def screen(view: FleetView) -> Mask:
    busy: Mask = view["util_pct"] >= _BUSY_PCT
    changed = np.zeros_like(busy)
    ratio = (1 + view.thresholds.straggler_ratio) / 2
    for metric in filter(view.__contains__, ("sm_active_pct", "power_w")):
        changed |= view[metric] <= ratio * earlier_level(np.where(busy, view[metric], np.nan))
    return busy & (
        changed & view.first_of_every(_SCREEN_EVERY_MINUTES) | view.first_of_every(_ROUTINE_MINUTES)
    )


def examine_job(history: History) -> Sequence[Symptom]:
    def examine() -> Sequence[Symptom]:
        job = _job(history)
        if job is None or len(job) < job.wait:
            return ()
        if len(job.rows) < _LEAST_RANKS:
            return _of_two(job)
        return _with_slow_clock(job) or _with_waiting_peers(job) or _slow_from_the_start(job)

    found: Sequence[Symptom] = history.moment.shared((KIND, group_key(history)), examine)
    return found


def persists(history: History, found: Symptom) -> bool | None:
    if not history.fresh:
        return None
    if found.has_left(history) or (job := _job(history)) is None or not len(job):
        return None if found.workload else False  # a named workload may well run again
    metric, value, expected = (found.evidence[name] for name in ("metric", "value", "expected"))
    recent = slice(-history.count(_RECOVERY_MINUTES), None)
    levels = history.moment.shared(
        (KIND, group_key(history), metric), lambda: medians(job[metric][:, recent], 1)
    )
    if len(levels) < _LEAST_RANKS:
        return bool(levels.max() / max(levels.min(), 1) - 1 >= 0.5 * (value / expected - 1))
    # A rank that waits does so for as long as any rank stands out.
    gaps = (levels if found.waits else levels[job.rows == history.row]) / max(median(levels), 1) - 1
    return bool((gaps / (value / expected - 1) >= 0.5).any())


def _job(history: History) -> _Job | None:
    def build() -> _Job | None:
        rows = alike(history)
        return _Job(history, rows) if len(rows) > 1 else None

    return history.moment.shared((KIND, "job", group_key(history)), build)


def _with_slow_clock(job: _Job) -> Sequence[Symptom]:
    clocks = job["sm_clock_mhz"]
    low = clocks <= _SLOW_CLOCK_SHARE * medians(clocks, 0)
    slow = (low[:, -job.wait :].mean(axis=1) >= _CONSISTENT_SHARE) & low[:, -1]
    if not slow.any():
        return ()
    clock_mhz, power_w, temp_c = (
        medians(job[metric][:, -job.wait :], 1) for metric in ("sm_clock_mhz", "power_w", "temp_c")
    )
    slow &= power_w <= _LESS_POWER_SHARE * median(power_w[~slow])
    # Heat is the likely cause, unless the driver gives other reasons or the power limit is lower.
    limit_w = job["power_limit_w"][:, -1]
    hot = temp_c >= min(job.history.thresholds.throttle_temp_c, median(temp_c[~slow]) + _HOTTER_C)
    capped = limit_w < _LESS_POWER_SHARE * median(limit_w[~slow])
    slow &= ~hot | capped | (job["clock_events"][:, -1] >= 0)
    slow &= ~has_reason(job["clock_events"][:, -job.wait :], SLOWDOWN).any(axis=1)
    if not job.are_few(slow):
        return ()
    usual_mhz, usual_w, usual_limit_w = (median(each[~slow]) for each in (clock_mhz, power_w, limit_w))
    found = []
    for i in np.flatnonzero(slow).tolist():
        clause = (
            f"has run at {clock_mhz[i]:.0f} MHz and {power_w[i]:.0f} W for {SO_FAR}, against its peers' "
            f"{usual_mhz:.0f} MHz and {usual_w:.0f} W. "
        )
        if limit_w[i] < _LESS_POWER_SHARE * usual_limit_w:
            clause += f"Its power limit is {limit_w[i]:.0f} W, and theirs is {usual_limit_w:.0f} W."
        else:
            clause += "Check its power supply, and whether its clock is locked."
        onset_s = job.start_s(-max(trailing_stretch(low[i]), 1))
        found.append(_symptom(job.rank(i), onset_s, clause, "sm_clock_mhz", clock_mhz[i], usual_mhz))
    # Replicas of a service go on as before. The ranks of a job do less.
    peers = medians(job[job.metric][~slow], 0)
    before = median(peers[: -trailing_stretch(low[slow.argmax()]) or None])
    held_back = median(peers[-job.wait :]) <= job.history.thresholds.straggler_ratio * before
    return _and_the_rest(job, found, slow) if held_back else found


def _with_waiting_peers(job: _Job) -> Sequence[Symptom]:
    if (first := _fall(job)) is None:
        return ()
    values, ratio = job[job.metric], job.history.thresholds.straggler_ratio
    shares = values[:, first:] / np.fmax(medians(values[:, :first], 1), 1)[:, None]  # of its own old level
    kept, typical = medians(shares, 1), medians(shares, 0)
    usual = median(kept)
    if not 0 < usual <= (1 + ratio) / 2:  # One rank does more, and the others no less.
        return ()
    ratio = job.gap_ratio if usual <= ratio else ratio  # A small gap counts only after a clear fall.
    slow = kept >= max(usual / ratio, usual + _SPREADS * median(np.abs(kept - usual)))
    slow &= (shares >= typical * (1 + 1 / ratio) / 2).mean(axis=1) >= _CONSISTENT_SHARE
    # The second value is the first that lies wholly after the onset, for every rank.
    together = mean(shares[~slow, 1] <= typical[1] * (1 + 1 / usual) / 2) >= _TOGETHER_SHARE
    if not (together and job.are_few(slow)):
        return ()
    # If the others stand still, one rank evaluates or the job hangs, and `hung` knows how long to wait.
    limits = job.history.thresholds
    standing = usual <= (limits.hung_ratio if job.metric == "power_w" else _STANDING_SHARE)
    if standing and len(job) - first <= job.history.count(limits.straggler_minutes):
        return ()
    return _above_the_rest(job, slow, first, f", down from {median(values[~slow, :first]):.0f}")


def _of_two(job: _Job) -> Sequence[Symptom]:
    history, active = job.history, job["sm_active_pct"]
    limits = history.thresholds
    if not (active > 0).any() or np.isnan(active).any():
        return ()
    # This takes in every fall for which `efficiency_drop` would blame the rank that waits.
    ratio = (limits.efficiency_ratio + limits.straggler_ratio) / 2
    wait = history.count(limits.straggler_minutes, least=4)
    fell = int(medians(active[:, -wait:], 1).argmin())
    kept = 1 - fell
    against = active[fell] / np.fmax(active[kept], 1)
    if not (fall := lasting_fall(against, ratio, wait, history.count(_WORK_MINUTES, least=5))):
        return ()

    def share(metric: str) -> Floats:
        values = job[metric]
        return medians(values[:, fall.first :], 1) / np.fmax(medians(values[:, : fall.first], 1), 1)

    if not (share("sm_active_pct")[fell] <= ratio and share("sm_active_pct")[kept] >= limits.straggler_ratio):
        return ()
    # Only the ranks of one job lose progress together.
    if share("sm_clock_mhz")[kept] <= _SLOW_CLOCK_SHARE or 0 < share("tensor_active_pct")[kept] <= ratio:
        return _above_the_rest(job, np.arange(2) == kept, fall.first, "")
    levels, other = medians(active[:, fall.first :], 1), job.rank(fell).gpu
    if levels[fell] <= limits.hollow_ratio * median(job["util_pct"][fell, fall.first :]):
        return ()  # `hollow_busy` raises it, and says that it may be waiting.
    clause = (
        f"has kept {levels[kept]:.0f}% SM activity for {SO_FAR}, while {other.host} GPU {other.gpu} has "
        f"fallen to {levels[fell]:.0f}%. If they are ranks of one job, the second waits for the first. If "
        "they work separately, the second has lost efficiency."
    )
    onset_s, usual = job.start_s(fall.first), max(float(levels[fell]), 1)
    found = _symptom(job.rank(kept), onset_s, clause, "sm_active_pct", levels[kept], usual)
    return [found, replace(found, gpu=other, badness=0)]


def _slow_from_the_start(job: _Job) -> Sequence[Symptom]:
    wait = job.history.count(job.history.thresholds.straggler_minutes * _FROM_START_WAIT_FACTOR, least=8)
    if len(job.rows) < _FROM_START_RANKS or len(job) < wait or job.metric != "sm_active_pct":
        return ()
    values = job[job.metric]
    high = values > _FROM_START_GAP * medians(values, 0)
    slow = high.mean(axis=1) >= _CONSISTENT_SHARE
    if not job.are_few(slow):
        return ()
    # Ranks that wait for one rank all show the same. Replicas with their own loads do not.
    levels = medians(values[:, -wait:], 1)
    alike_enough = _SPREADS * np.ptp(levels[~slow]) <= levels[slow].min() - median(levels[~slow])
    return _above_the_rest(job, slow, 0, "") if alike_enough else ()


def _fall(job: _Job) -> int | None:
    """Where the typical rank fell against the one that gained most on it. Shared phases cancel out."""
    values, ratio = job[job.metric], job.gap_ratio
    if len(job) <= job.wait:
        return None
    against = medians(values, 0) / np.where(values > 0, values, np.nan)
    against[against == 0] = np.nan
    change = medians(against[:, -job.wait :], 1) / medians(against[:, : -job.wait], 1)
    if not (change <= (1 + ratio) / 2).any():
        return None
    series = np.nan_to_num(against[np.nanargmin(change)], nan=1)
    fall = lasting_fall(series, ratio, job.wait, job.history.count(_WORK_MINUTES, least=5))
    return fall.first if fall else None


def _above_the_rest(job: _Job, slow: Mask, first: int, change: str) -> Sequence[Symptom]:
    levels, unit = medians(job[job.metric][:, first:], 1), _UNITS[job.metric]
    usual, found = median(levels[~slow]), []
    if not 0 < usual < job.gap_ratio**0.5 * levels[slow].min():
        return ()
    for i in np.flatnonzero(slow).tolist():
        clause = (
            f"has kept its job waiting for {SO_FAR}: it shows {levels[i]:.0f}{unit}, while the other ranks "
            f"spin at full utilisation with {usual:.0f}{unit}{change}."
        )
        found.append(_symptom(job.rank(i), job.start_s(first), clause, job.metric, levels[i], usual))
    return _and_the_rest(job, found, slow)


def _and_the_rest(job: _Job, found: Sequence[Symptom], slow: Mask) -> Sequence[Symptom]:
    gpus = job.history.moment.fleet.gpus
    return [*found, *(replace(found[0], gpu=gpus[row], waits=True) for row in job.rows[~slow].tolist())]


def _symptom(rank: History, onset_s: float, clause: str, metric: str, value: float, usual: float) -> Symptom:
    badness = abs(value / usual - 1)
    return symptom(
        KIND, rank, onset_s, clause, badness=badness, metric=metric, value=float(value), expected=usual
    )


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine_job=examine_job,
    persists=persists,
    title="Straggler",
    expected_is="on the other ranks",
    headline="are out of step",
    triggers_capture=True,
    captures_job=True,
    of_workload=True,
    explained_on_gpu_by=("hardware", "frozen", "throttled", "hung", "utilization_drop", "low_vs_peers"),
    explained_in_job_by=("hardware", "throttled"),
    recurs=True,
    longest_episode_s=30 * 60,
)
