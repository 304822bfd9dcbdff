"""A job that is stuck in a collective: its GPUs show full utilisation, and draw little more than idle power.

A collective's kernel spins while it waits for a peer. The rank to blame is the one that differs: it has
stopped, or it alone still works. The latter is also what evaluation on one rank looks like, so it takes
longer to be sure. Ranks wait like this at checkpoints too, so a spin must outlast the job's earlier ones.
A spin that ended in a restart was no checkpoint.

Where the job has hardly worked yet, or drew little at work, the evidence is weaker. Then the power must lie
flat on several ranks, and for longer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly
from warpwatch_analysis.telemetry.anomalies.falls import earlier_level
from warpwatch_analysis.telemetry.anomalies.fleet import Floats, Ints, Mask
from warpwatch_analysis.telemetry.anomalies.history import WORKING_PCT, FleetView, History
from warpwatch_analysis.telemetry.anomalies.peers import alike
from warpwatch_analysis.telemetry.anomalies.series import mean, median, quantile, trailing_run
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Detector, Symptom, symptom
from warpwatch_analysis.telemetry.detectors.frozen import may_be_frozen

KIND: Kind = "hung"
_SPINNING_PCT = 95  # A kernel that never ends shows 100%, and a minute's mean a little less.
_STOPPED_PCT = 5  # A rank that is stuck on the CPU can still show a few percent.
_DENSE_SHARE = 1 / 4  # Dense samples need only this share of the wait.
_WORKER_WAIT_FACTOR = 2  # The wait is this much longer while some ranks work, however dense the samples.
_WITH_SM_SLACK = 1.4  # Where SM activity shows the collapse too, the power may be this much higher.
# Of the activity at work. A collective spins on a few of the SMs, and uses no tensor cores.
_SPIN_SHARES = {"sm_active_pct": 0.3, "tensor_active_pct": 0.08}
_SCREEN_SLACK = 1.6  # The screen's level is a mean, which pauses pull down.
_WORK_MINUTES = 10  # This much work shows what the job draws. Dense samples need half of it.
_WORK_QUANTILE = 0.85  # This is the power at work, even when most values come after the onset.
_BEFORE_MINUTES = 60  # The power at work is taken from this much work before the onset.
_CLEARLY_MORE = 1.4  # Work draws at least this multiple of a spin's power.
# A single sample can fall into a healthy collective. The chance of so many must be under e to the minus this.
_SURPRISE = 12
_FLAT_SHARE = 0.1  # A spin's power typically varies by less than this, as the chip cools.
_OUTLAST_FACTOR = 1.5  # A spin must outlast the job's earlier ones by this factor.
_SAME_MEMORY_FACTOR = 2  # If its memory differed by more, another job ran then.
_LEAST_CLOCK_SHARE = 0.8  # A GPU that spins keeps its clock.
_WORKING_SHARE = 1 / 4  # A rank that evaluates works for this much of the time, and may then save.
_TOGETHER_S = 180  # Ranks of one job stop within this time of each other.
_WEAK_WAIT_FACTOR = 4  # Weak evidence must outlast evaluation. With SM activity, half of this is enough.
_WEAK_SPINNING_PCT = 99  # Light work can show 95%, and a kernel that never ends shows no less than this.
_WEAK_FLAT_SHARE = 0.02  # Only the sensor's noise moves a spin's power, and by less than this.
_CALMER_SHARE = (
    0.5  # Lighter work varies by the same share of its power. A spin varies by half of it at most.
)
_SPIN_LIMIT_SHARE = 0.3  # A server's GPU that spins draws less than this share of its power limit.
_WITNESSES = 4  # While the job hangs, one of this many ranks is sure to spin.


@dataclass(frozen=True)
class _Spin:
    onset_s: float
    values: int
    power_w: float
    usual_w: float
    earlier_values: int  # the length of its longest earlier barrier
    wait_minutes: float
    certain: bool  # its own samples rule chance out, which those of its peers then need not
    weak: bool = False  # too little work or too small a fall precedes it


def screen(view: FleetView) -> Mask:
    util, power = view["util_pct"], view["power_w"]
    pinned: Mask = (util >= _SPINNING_PCT) & (power > 0)
    if not pinned.any():
        return pinned
    usual_w = earlier_level(np.where(util >= WORKING_PCT, power, np.nan))
    return pinned & (power <= _SCREEN_SLACK * view.thresholds.hung_ratio * usual_w)


def examine_job(history: History) -> Sequence[Symptom]:
    limits = history.thresholds
    spin = _spin(history)
    if not (spin and spin.certain and _has_lasted(history, spin, spin.wait_minutes)):
        return ()
    key = KIND, history.workload, spin.onset_s // 60
    spinning, stopped, working, unclear = history.moment.shared(key, lambda: _ranks(history, spin))
    if spin.weak and (working or len(spinning) + len(stopped) < 2):
        return ()
    evaluating = 0 < len(working) <= len(spinning)
    # If most ranks draw only a little more than those that seem to spin, all may be in a light phase.
    if (evaluating or unclear > len(spinning)) and not _has_lasted(
        history, spin, limits.hung_minutes * _WORKER_WAIT_FACTOR
    ):
        return ()
    power = f"at {spin.power_w:.0f} W, against {spin.usual_w:.0f} W at work"
    others = f"while the job's other GPUs wait for it at full utilisation, {power}"
    if 0 < len(stopped) <= len(spinning):
        blamed, clause = stopped, f"has done no work for {SO_FAR}, {others}."
    elif evaluating and len(working) < len(spinning):
        blamed, clause = working, f"has worked alone for {SO_FAR}, {others}."
    else:
        blamed = spinning
        clause = f"has shown full utilisation for {SO_FAR} {power}. Its kernel waits for something."

    def found(rank: History) -> Symptom:
        return symptom(
            KIND,
            rank,
            spin.onset_s,
            clause,
            badness=0,
            metric="power_w",
            value=spin.power_w,
            expected=spin.usual_w,
        )

    waiting = [] if blamed is spinning else spinning
    return [*map(found, blamed), *(replace(found(rank), waits=True) for rank in waiting)]


def hang_of(anomaly: Anomaly) -> Anomaly | None:
    """The hang that it is, or that it has caused, as when a job waits for a GPU that is lost."""
    if span_s := anomaly.hung_s():
        return replace(anomaly, start_s=span_s[0], end_s=span_s[1], members=())
    return anomaly if anomaly.kind == KIND else None


def persists(history: History, found: Symptom) -> bool | None:
    """The rank to blame may show nothing itself, so its peers are asked too."""
    if not history.fresh:
        return None
    if found.has_left(history):
        return False
    return any(rank.fresh and _spins_on(rank, found)[-2:].all() for rank in _witnesses(history, found))


def ended_s(history: History, found: Symptom) -> float:
    """The first sample after the spin, so that waste counts none of the work that follows."""
    ends_s = []
    for rank in _witnesses(history, found):
        (spun,) = (_spins_on(rank, found) & (rank.times_s >= found.onset_s)).nonzero()
        if len(spun) and spun[-1] + 1 < len(rank):
            ends_s.append(float(rank.times_s[spun[-1] + 1]))
    return max(ends_s, default=history.moment.now_s)


def _witnesses(history: History, found: Symptom) -> list[History]:
    rows = alike(history) if found.workload else np.array(history.view.rows_of_host[history.gpu.host])
    rows = rows[:: max(len(rows) // _WITNESSES, 1)] if found.workload else rows
    return [history, *map(history.moment.history, rows.tolist())]


def _spins_on(rank: History, found: Symptom) -> Mask:
    spins: Mask = rank["power_w"] <= _CLEARLY_MORE * found.evidence["value"]
    return spins & (rank["util_pct"] >= _SPINNING_PCT)


def passed_by_itself(history: History, found: Symptom) -> bool:
    """Whether the job has gone back to work without a restart."""
    (since,) = (history.times_s >= found.onset_s).nonzero()
    if not len(since):
        return False
    works = history["power_w"][-1] > _CLEARLY_MORE * found.evidence["value"]
    return bool(works) and not _restarted(history, int(since[0]), len(history))


def _restarted(history: History, first: int, stop: int) -> bool:
    """Whether the job of the first of those values gave up its memory or its GPU during the rest."""
    memory, workloads = history["mem_used_mib"], history.view.workload_of_tags[history.tag_codes[first:stop]]
    return bool((memory[first:stop] < memory[first] / _SAME_MEMORY_FACTOR).any() or np.ptp(workloads))


def _longest_barrier(history: History, judged: Ints, spins: Mask, works: Mask) -> int:
    """Of the spins after which the job went back to work. The masks are over the values `judged`."""
    longest = 0
    for first, stop in np.flatnonzero(np.diff(spins, prepend=False, append=False)).reshape(-1, 2).tolist():
        if stop - first > longest and works[stop:].any():
            resumed = judged[stop + int(works[stop:].argmax())]
            if not _restarted(history, int(judged[first]), int(resumed) + 1):
                longest = stop - first
    return longest


def _has_lasted(history: History, spin: _Spin, minutes: float) -> bool:
    least = history.count(minutes, least=2 if history.dense else 3)
    # The present minute may have only just begun.
    partial = history.dense and history.moment.now_s % 60 > 0
    return spin.values - partial >= max(least, _OUTLAST_FACTOR * spin.earlier_values)


def _spin(history: History) -> _Spin | None:
    (judged,) = ((history["util_pct"] >= 0) & (history["power_w"] > 0) & history.same_workload).nonzero()
    if not len(judged):
        return None
    clear = _clear_spin(history, judged)
    return clear if clear and clear.certain else _weak_spin(history, judged) or clear


def _clear_spin(history: History, judged: Ints) -> _Spin | None:
    util, power, limits = history["util_pct"], history["power_w"], history.thresholds
    busy = util[judged] >= WORKING_PCT
    ratio = limits.hung_ratio * (_WITH_SM_SLACK if (history["sm_active_pct"] > 0).any() else 1)
    low_w = ratio * quantile(power[judged[busy]], _WORK_QUANTILE)
    # By its peak, a minute counts only if the GPU spun for all of it.
    spins = (util[judged] >= _SPINNING_PCT) & (history["power_w_max"][judged] <= low_w)
    spins &= _is_inactive(history, judged, judged[busy])
    if not (length := trailing_run(spins)):
        return None
    during, busy_before = judged[-length:], judged[:-length][busy[:-length]]
    busy_before = busy_before[busy_before >= _job_start(history)]
    work = busy_before[power[busy_before] > low_w][-history.count(_BEFORE_MINUTES, least=12) :]
    if len(work) < history.count(_WORK_MINUTES / (2 if history.dense else 1)):
        return None
    latest = power[during[-history.count(limits.hung_minutes) :]]
    power_w, usual_w = median(latest), median(power[work])
    chance = ((power[busy_before] < _CLEARLY_MORE * power_w).sum() + 1) / (len(busy_before) + 2)
    certain = history.dense or length * -math.log(chance) >= _SURPRISE
    collapsed = power_w <= ratio * usual_w and _spread(latest) <= _FLAT_SHARE
    if not collapsed or _has_lower_clock(history, during, work):
        return None
    barrier = _longest_barrier(history, judged, spins, busy & (power[judged] > low_w))
    wait_minutes = limits.hung_minutes * (_DENSE_SHARE if history.dense else 1)
    return _Spin(history.start_s(during[0]), length, power_w, usual_w, barrier, wait_minutes, certain)


def _weak_spin(history: History, judged: Ints) -> _Spin | None:
    util, power, limits = history["util_pct"][judged], history["power_w"], history.thresholds
    power_w = median(power[judged[-3:]])
    flat = (np.abs(power[judged] - power_w) <= _FLAT_SHARE * power_w) & (util >= _WEAK_SPINNING_PCT)
    works = (util >= WORKING_PCT) & (_WITH_SM_SLACK * limits.hung_ratio * power[judged] >= power_w)
    work = judged[works & (judged >= _job_start(history))][-history.count(_BEFORE_MINUTES, least=12) :]
    if not (flat[-1] and len(work)):
        return None
    spins = flat & (history["power_w_max"][judged] < _CLEARLY_MORE * power_w)
    spins &= _is_inactive(history, judged, work)
    if not (length := trailing_run(spins)):
        return None
    during = judged[-length:]
    power_w, usual_w, spread = median(power[during]), median(power[work]), _spread(power[during])
    with_sm = bool(history["sm_active_pct"][during[-1]] >= 0)
    unlike_work = (
        with_sm
        or power_w <= limits.hung_ratio * usual_w
        or power_w <= _SPIN_LIMIT_SHARE * history["power_limit_w"][during[-1]]
        or spread <= _CALMER_SHARE * _spread(power[work])
    )
    if spread > _WEAK_FLAT_SHARE or not unlike_work or _has_lower_clock(history, during, work):
        return None
    before = power[judged[(util >= WORKING_PCT) & (judged >= _job_start(history)) & (judged < during[0])]]
    chance = mean(before < _CLEARLY_MORE * power_w)
    certain = (history.dense or chance**length <= math.exp(-_SURPRISE)) and not may_be_frozen(history, length)
    barrier = _longest_barrier(history, judged, spins, works)
    wait_minutes = limits.hung_minutes * _WEAK_WAIT_FACTOR / (2 if with_sm else 1)
    return _Spin(history.start_s(during[0]), length, power_w, usual_w, barrier, wait_minutes, certain, True)


def _is_inactive(history: History, judged: Ints, work: Ints) -> Mask:
    """Where the SMs do no more than spin, or their activity is unknown."""
    inactive = np.ones(len(judged), bool)
    for metric, share in _SPIN_SHARES.items():
        active = history[metric]
        inactive &= ~(active[judged] > share * quantile(active[work], _WORK_QUANTILE) + 1)
    return inactive


def _has_lower_clock(history: History, during: Ints, work: Ints) -> bool:
    """At a lower clock or power limit, less power alone is no sign of less work."""
    clock, by_power_alone = history["sm_clock_mhz"], not history["sm_active_pct"][during[-1]] >= 0
    return by_power_alone and median(clock[during]) < _LEAST_CLOCK_SHARE * median(clock[work])


def _spread(power: Floats) -> float:
    """The median deviation, as a share of the level."""
    level = median(power)
    return median(np.abs(power - level)) / level


def _job_start(history: History) -> int:
    """Since when it has held memory much like the present amount."""
    memory = history["mem_used_mib"]
    other = (memory < memory[-1] / _SAME_MEMORY_FACTOR) | (memory > memory[-1] * _SAME_MEMORY_FACTOR)
    return len(memory) - trailing_run(~other)


def _ranks(history: History, spin: _Spin) -> tuple[list[History], list[History], list[History], int]:
    """Those of its job that spin with it, those that stopped at that time, and those that still work;
    and the number of the other busy ones.

    Without a workload's name, GPUs that began to spin together are taken for one job.
    """
    moment, reach_s = history.moment, _TOGETHER_S + history.interval_s
    ranks = [rank for row in moment.running(history.workload).tolist() if (rank := moment.history(row)).fresh]
    spinning = {
        rank.row: rank
        for rank in ranks
        if (other := _spin(rank)) and abs(other.onset_s - spin.onset_s) <= reach_s
    }
    peers = set() if history.workload else {row for rank in spinning.values() for row in alike(rank).tolist()}
    stopped, working, unclear, work_w = [], [], 0, _CLEARLY_MORE * spin.power_w
    for rank in (r for r in ranks if r.row not in spinning and (history.workload or r.row in peers)):
        util, during = rank["util_pct"], slice(-spin.values, None)
        idle = trailing_run(~(util > _STOPPED_PCT))
        if 0 < idle < len(util) and abs(rank.start_s(-idle) - spin.onset_s) <= reach_s:
            stopped.append(rank)
        elif mean((util >= WORKING_PCT)[during] & (rank["power_w"][during] >= work_w)) >= _WORKING_SHARE:
            working.append(rank)
        elif util[-1] >= _SPINNING_PCT:
            unclear += 1
    return list(spinning.values()), stopped, working, unclear


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine_job=examine_job,
    persists=persists,
    title="Hung",
    expected_is="at work",
    headline="have hung",
    severity="critical",
    triggers_capture=True,
    captures_job=True,
    halts_job=True,
    of_workload=True,
    explained_on_gpu_by=("hardware",),
    explained_in_job_by=("hardware", "silent"),
    review_s=60,
    ended_s=ended_s,
    recovery_factor=1 / 3,
    joins_relapses=False,  # Waste counts all of its time, so it must not span the work between two hangs.
    recurs=True,
    passed_by_itself=passed_by_itself,
    longest_episode_s=20 * 60,
)
